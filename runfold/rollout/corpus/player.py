"""Builds a fixture's request, and takes it through its conversation as the application, the approver and the faults."""

import contextlib
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Final

from runfold.producers.adapters.registry import portable_form
from runfold.projections.views.models import RunView
from runfold.rollout import portable
from runfold.rollout.corpus.expectations import matching
from runfold.rollout.corpus.fake_tools import FakeTools
from runfold.rollout.corpus.fixtures import Fixture, FixtureKind
from runfold.rollout.corpus.loader import MEDIA_TYPES
from runfold.rollout.portable import (
    Audio,
    Document,
    Image,
    Message,
    Part,
    Request,
    Text,
    ToolCall,
    ToolOutput,
    ToolSpec,
)
from runfold.rollout.portable.client import for_client
from runfold.rollout.targets import Clients, Target
from runfold.run import Run, open_entry_of
from runfold.runtime.access import runtime_of
from runfold.schemas import Approval, Attempt, Detail, Draft, Kind, Receipt, State, ToolStatus
from runfold.workflows import HostedPolicy, ToolResult
from runfold.workflows.authority.approvals import Approvals
from runfold.workflows.context import ToolContext

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.rollout.bundles import Bundle

ACTOR: Final = "runfold-trial"
HOSTED: Final = HostedPolicy(
    tools=["web_search", "web_fetch", "code_execution", "file_search", "image_generation", "tool_search"]
)
"""What a trial may offer. It has no MCP server, agent or stored prompt, since those can act on real systems."""

_MOST_RESUMPTIONS: Final = 10


@dataclass(frozen=True)
class FixturePlayer:
    run: Run
    clients: Clients
    target: Target
    fixture: Fixture
    request: portable.Request
    fake_tools: FakeTools
    tool_context: ToolContext

    def play(self) -> None:
        asking = self.run, self.clients, self.target
        if self.fixture.kind == FixtureKind.INTERRUPTED_STREAM:
            self._cut()
            # The loop takes whole replies, so only an answer that needs no tool is streamed again.
            if (
                not self.fixture.calls
                and portable.send(*asking, self.request, stream=True).state != State.WAITING_FOR_TOOL
            ):
                return
        outcome = portable.converse(*asking, self.request)
        for _ in range(_MOST_RESUMPTIONS):
            if outcome.waiting_on is None:
                return
            self._resolve(outcome.waiting_on)
            outcome = portable.converse(*asking, self.request.but(messages=()))

    def _cut(self) -> None:
        """Begins a stream and abandons it.

        A short reply may have come whole by the time that it is left. The next is then left before it is read.
        """
        for events in (portable_form(self.target.api).events_to_first_delta, 0):
            with self._stream() as stream:
                for _ in zip(range(events), stream, strict=False):
                    pass
            if open_entry_of(self.run).latest_turns()[-1].state not in (State.COMPLETED, State.WAITING_FOR_TOOL):
                return

    def _stream(self) -> contextlib.closing[Any]:
        client = self.clients.client(self.target)
        arguments = for_client(client, portable.render(self.request, self.target))
        stream = self.clients.method(self.target, stream=True)(**arguments)
        return contextlib.closing(stream)

    def _resolve(self, waiting: ToolResult) -> None:
        self.fake_tools.is_reachable = True
        if waiting.status == ToolStatus.WAITING_FOR_APPROVAL and waiting.approval_id and waiting.request:
            approvals = Approvals(self.tool_context)
            if matching(self.fixture.calls, waiting.tool, waiting.request.arguments):
                approvals.grant(waiting.approval_id, actor=ACTOR, reason="The fixture expects it.")
            else:
                approvals.deny(waiting.approval_id, actor=ACTOR, reason="The fixture does not expect it.")


def close_out(ledger: "Ledger", run_id: str) -> RunView:
    """Ends whatever a trial's run waits for. It needs only the log, since a trial's claims die with its process."""
    view = ledger.wait(run_id)
    if any(entry.closed_at is None and not entry.taken_over for entry in view.entries):
        with ledger.run(view.workflow or ACTOR, run_id=run_id, takes_over=True):
            pass
        view = ledger.wait(run_id)
    unsettled = {use.operation_id for use in view.tools if use.status in (ToolStatus.IN_DOUBT, ToolStatus.UNCONFIRMED)}
    details = [
        (Kind.APPROVAL_DECIDED, Detail(approval=Approval(id=use.approval_id, state="denied", actor=ACTOR)))
        for use in view.tools
        if use.status == ToolStatus.WAITING_FOR_APPROVAL and use.approval_id
    ]
    for _, fact in runtime_of(ledger).reader(run_id).facts(Kind.TOOL_INTENDED) if unsettled else ():
        if (sent := fact.detail.attempt) and sent.operation_id in unsettled:
            absent = Attempt(
                operation_id=sent.operation_id,
                number=sent.number,
                digest=sent.digest,
                receipt=Receipt.ABSENT,
                source="operator",
                actor=ACTOR,
            )
            details.append((Kind.TOOL_RECEIPT, Detail(attempt=absent)))
    if not details:
        return view
    drafts = [Draft(kind, "The trial ended, and no trial has an effect.", detail) for kind, detail in details]
    runtime_of(ledger).append(runtime_of(ledger).owner(run_id), drafts, verbatim=True)
    return ledger.wait(run_id)


def request_for(bundle: "Bundle", fixture: Fixture) -> Request:
    """Returns the bundle's own request, with the tools that it lacks and the fixture's output schema."""
    request = bundle.request(_messages(fixture), instructions=fixture.instructions)
    tools = {spec.name: spec for spec in request.tools}
    for name in fixture.tool_names:
        tool = fixture.settings.tools[name]
        parameters = tool.parameters or {"type": "object", "properties": {}, "additionalProperties": True}
        tools.setdefault(name, ToolSpec(name=name, description=tool.description, parameters=parameters))
    return request.but(tools=tuple(tools.values()), output_schema=fixture.output_schema or request.output_schema)


def _messages(fixture: Fixture) -> list[Message]:
    messages: list[Message] = []

    def add(role: str, parts: list[Part]) -> None:
        earlier = messages.pop().parts if messages and messages[-1].role == role else ()
        messages.append(Message.model_validate({"role": role, "parts": [*earlier, *parts]}))

    for place, turn in enumerate(fixture.turns):
        calls = {f"call_{place}_{number}": call for number, call in enumerate(turn.calls)}
        parts = [_attached(name, fixture.files[name]) for name in turn.attachments]
        parts += [Text(text=turn.text.strip())] if turn.text.strip() else []
        parts += [ToolCall(id=key, name=call.tool, arguments=call.arguments) for key, call in calls.items()]
        add(turn.role, parts)
        if calls:
            outputs = calls.items()
            add("user", [ToolOutput(call_id=key, content=it.content, is_error=bool(it.error)) for key, it in outputs])
    return messages


def _attached(name: str, content: str | bytes) -> Part:
    path = PurePath(name)
    if isinstance(content, str):
        return Text(text=f"Attached file {path.name}:\n\n{content}")
    media_type = MEDIA_TYPES[path.suffix.lower()]
    if media_type.startswith("image/"):
        return Image(data=content, url=None, media_type=media_type)
    if media_type.startswith("audio/"):
        return Audio(data=content, url=None, media_type=media_type)
    return Document(data=content, url=None, media_type=media_type, name=path.name)
