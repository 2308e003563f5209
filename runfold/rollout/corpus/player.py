"""Plays all of a trial but the model: the application, its tools, the approver and the faults.

The guard and the policy are real, and nothing else is.
"""

import contextlib
import functools
import json
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from runfold.producers.adapters.portable.transcript import media_part
from runfold.producers.adapters.registry import portable_form
from runfold.projections.store.database import Database
from runfold.rollout import portable
from runfold.rollout.bundles import Bundle
from runfold.rollout.corpus.fixtures import MEDIA_TYPES, FakeTool, Fixture, FixtureKind, matching
from runfold.rollout.corpus.loader import CorpusError
from runfold.rollout.portable import Message, Request, Text, ToolCall, ToolOutput, ToolSpec
from runfold.rollout.portable.client import prepared
from runfold.rollout.targets import Clients, Target
from runfold.run import Run, open_entry_of
from runfold.schemas import State
from runfold.schemas.vocabulary import ToolStatus
from runfold.workflows import CedarPolicy, Operation, Rejected, Resource, ToolResult, current_operation
from runfold.workflows.authority.approvals import Approvals
from runfold.workflows.authority.store import Authority
from runfold.workflows.context import ToolContext
from runfold.workflows.guard import ToolOptions, tool
from runfold.workflows.policy import Answer, NoPolicy, Question

ACTOR: Final = "runfold-trial"
_MOST_RESUMPTIONS: Final = 10


class FixturePlayer:
    def __init__(self, fixture: Fixture, workflow: str, production: ToolContext) -> None:
        self._fixture, self._workflow, self._production, self._policy = fixture, workflow, production, production.policy
        if isinstance(self._policy, NoPolicy) and fixture.fallback_policy:
            self._policy = CedarPolicy(fixture.fallback_policy)
        if isinstance(self._policy, NoPolicy) and fixture.calls:
            remedy = "Set RUNFOLD_POLICY, or fallback_policy in corpus.toml."
            raise CorpusError(f"The fixture {fixture.id} uses tools, and without a policy none may run. {remedy}")
        self._effects: dict[str, Any] = {}
        self._served, self._lock = set[int](), threading.Lock()
        self._loses_reply, self._is_reachable = fixture.kind == FixtureKind.UNCERTAIN_EFFECT, True

    def decide(self, question: Question) -> Answer:
        """Asks the policy about production's workflow and tenant, since no rule knows those of a trial's run."""
        return self._policy.decide(replace(question, workflow=self._workflow, tenant=self._fixture.settings.tenant))

    def play(self, run: Run, clients: Clients, bundle: Bundle, request: Request, database: Database) -> None:
        """Holds the conversation, with its claims, approvals, budgets and blocks in `database`."""
        context = replace(self._production, authority=Authority(database), policy=self, is_shared=True, catch_up=None)
        run.tools = tuple(self._tool(spec, bundle, run.run_id) for spec in request.tools)
        open_entry_of(run).trial_context, asking = context, (run, clients, bundle.target)
        if self._fixture.kind == FixtureKind.INTERRUPTED_STREAM:
            _cut_stream(*asking, request)
            # The loop takes whole replies, so only an answer that needs no tool is streamed again.
            if not self._fixture.calls and portable.send(*asking, request, stream=True).state != State.WAITING_FOR_TOOL:
                return
        outcome = portable.converse(*asking, request)
        for _ in range(_MOST_RESUMPTIONS):
            if outcome.waiting_on:
                self._resolve(outcome.waiting_on, Approvals(context))
                outcome = portable.converse(*asking, request.but(messages=()))

    def _resolve(self, waiting: ToolResult, approvals: Approvals) -> None:
        self._is_reachable = True
        if waiting.status == ToolStatus.WAITING_FOR_APPROVAL and waiting.approval_id and waiting.request:
            if matching(self._fixture.calls, waiting.tool, waiting.request.arguments):
                approvals.grant(waiting.approval_id, actor=ACTOR, reason="The fixture expects it.")
            else:
                approvals.deny(waiting.approval_id, actor=ACTOR, reason="The fixture does not expect it.")

    def _tool(self, spec: ToolSpec, bundle: Bundle, run_id: str) -> Callable[..., Any]:
        declared = self._fixture.settings.tools.get(spec.name) or FakeTool(access="write")
        version = bundle.tools[spec.name].version if spec.name in bundle.tools else "1"

        def key(asked: Any) -> list[Any]:
            return [vars(asked).get(name) for name in declared.key] or [json.dumps(vars(asked), sort_keys=True)]

        def resource(asked: Any) -> Resource:
            parts = [each if isinstance(each, str) else json.dumps(each) for each in key(asked)]
            usual = spec.name if declared.access == "read" else parts[0] if len(parts) == 1 else json.dumps(parts)
            name = vars(asked).get(declared.resource) if declared.resource else usual
            return Resource(str(name), declared.resource_type, declared.resource_attributes)

        options = ToolOptions(name=spec.name, description=spec.description, schema=spec.parameters, resource=resource)
        options.update({"version": version.partition("+")[0], "max_output": 1 << 20})
        if declared.access == "write":
            # With the run's id in the key, no other run has this operation's id, in the log or in analytics.
            options["key"] = lambda asked: [run_id, *key(asked)]
            options["amount"] = lambda asked: vars(asked).get(declared.amount or "", 0)
            options["reconcile"] = self._find
        return tool(declared.access, **options)(lambda **arguments: self._answer(spec.name, arguments))

    def _answer(self, name: str, arguments: dict[str, Any]) -> Any:
        if (best := matching(self._fixture.calls, name, arguments)) is None:
            raise Rejected("Nothing matches these arguments.")
        alike = self._fixture.calls_like(best)
        with self._lock:
            call = next((each for each in alike if id(each) not in self._served), alike[-1])
            self._served.add(id(call))
        if call.error:
            raise Rejected(call.error)
        if not self._fixture.writes(name):
            return call.value
        # None and False are how `reconcile` says that there was no effect.
        result = call.content if call.value is None or call.value is False else call.value
        self._effects[current_operation().id] = result
        if self._loses_reply:
            self._loses_reply = self._is_reachable = False
            raise ConnectionError("The trial lost this reply on purpose.")
        return result

    def _find(self, operation: Operation) -> Any:
        if not self._is_reachable:
            raise ConnectionError("The trial keeps the system of record out of reach.")
        return self._effects.get(operation.id)


def _cut_stream(run: Run, clients: Clients, target: Target, request: Request) -> None:
    """Begins a stream and abandons it. If a short reply had come whole by then, the next is left before it is read."""
    for events in (portable_form(target.api).events_to_first_delta, 0):
        with contextlib.closing(prepared(clients, target, request, stream=True)()) as stream:
            list(zip(range(events), stream, strict=False))
        if open_entry_of(run).latest_turns()[-1].state not in (State.COMPLETED, State.WAITING_FOR_TOOL):
            return


@contextlib.contextmanager
def temporary_database(content: bytes | None = None) -> Iterator[Database]:
    with tempfile.TemporaryDirectory(prefix="runfold-trial-") as folder:
        (path := Path(folder, "authority.db")).write_bytes(_empty_tables() if content is None else content)
        with contextlib.closing(Database(f"sqlite:///{path}")) as database:
            yield database


@functools.cache
def _empty_tables() -> bytes:
    """Returns the bytes of an empty database, so that the migrations run once, and not on a trial's clock."""
    with temporary_database(b"") as database:
        with database.transaction():
            pass
        database.close()
        return Path(database.url.database or "").read_bytes()


def supported_request(bundle: Bundle, fixture: Fixture) -> Request:
    """Returns the bundle's own request, with the tools that it lacks and the fixture's output schema.

    Raises UnsupportedError if the bundle's target cannot take it.
    """
    request = bundle.request(list(_messages(fixture)), instructions=fixture.instructions)
    tools = {spec.name: spec for spec in request.tools}
    for name in (*fixture.tools, *(call.tool for call in (*fixture.calls, *fixture.past_calls))):
        declared = fixture.settings.tools[name]
        parameters = declared.parameters or {"type": "object", "properties": {}, "additionalProperties": True}
        tools.setdefault(name, ToolSpec(name=name, description=declared.description, parameters=parameters))
    request = request.but(tools=tuple(tools.values()), output_schema=fixture.output_schema or request.output_schema)
    if reasons := portable.unsupported(request, bundle.target):
        lead = f"The fixture {fixture.id} cannot be tried on {bundle.target_name}."
        raise portable.UnsupportedError([lead, *reasons])
    return request


def _messages(fixture: Fixture) -> Iterator[Message]:
    """Yields the conversation. Rendering joins the messages of one role, and leaves out blank text."""
    for place, turn in enumerate(fixture.turns):
        calls = {f"call_{place}_{number}": call for number, call in enumerate(turn.calls)}
        parts = [_attached(Path(name), fixture.files[name]) for name in turn.attachments]
        parts += [Text(text=turn.text.strip())]
        parts += [ToolCall(id=key, name=call.tool, arguments=call.arguments) for key, call in calls.items()]
        yield Message(role=turn.role, parts=tuple(parts))
        if told := [ToolOutput(call_id=key, content=it.content, is_error=bool(it.error)) for key, it in calls.items()]:
            yield Message(role="user", parts=tuple(told))


def _attached(path: Path, content: str | bytes) -> Any:
    if isinstance(content, str):
        return Text(text=f"Attached file {path.name}:\n\n{content}")
    return media_part(None, MEDIA_TYPES[path.suffix.lower()], content, None, path.name)
