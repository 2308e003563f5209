"""A trial's fake tools, and the context that authorizes them.

The guard and the policy are real, and nothing else is.
"""

import contextlib
import functools
import json
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runfold.projections.store.database import Database
from runfold.rollout.corpus.expectations import matching
from runfold.rollout.corpus.fixtures import FakeTool, Fixture, FixtureKind
from runfold.rollout.corpus.loader import CorpusError
from runfold.rollout.portable import ToolSpec
from runfold.workflows import Answer, CedarPolicy, Operation, Policy, Question, Rejected, Resource, current_operation
from runfold.workflows.authority.store import Authority
from runfold.workflows.context import ToolContext
from runfold.workflows.guard import ToolOptions, tool
from runfold.workflows.policy import NoPolicy


@contextlib.contextmanager
def trial_tool_context(tool_context: ToolContext, fixture: Fixture, workflow: str) -> Iterator[ToolContext]:
    """Yields the ledger's log and policy, with claims, approvals, budgets and blocks that last for one trial."""
    policy = tool_context.policy
    if isinstance(policy, NoPolicy) and fixture.fallback_policy:
        policy = CedarPolicy(fixture.fallback_policy)
    if isinstance(policy, NoPolicy) and fixture.calls:
        raise CorpusError(
            f"The fixture {fixture.id} uses tools, and without a policy none may run. Set RUNFOLD_POLICY, or "
            "fallback_policy in corpus.toml."
        )
    with _database(_empty_tables()) as database:
        asked = _ProductionPolicy(policy, workflow, fixture.settings.tenant)
        yield replace(tool_context, authority=Authority(database), policy=asked, is_shared=True, catch_up=None)


@contextlib.contextmanager
def _database(content: bytes) -> Iterator[Database]:
    with tempfile.TemporaryDirectory(prefix="runfold-trial-") as folder:
        (path := Path(folder, "authority.db")).write_bytes(content)
        with contextlib.closing(Database(f"sqlite:///{path}")) as database:
            yield database


@functools.cache
def _empty_tables() -> bytes:
    """Returns the bytes of an empty database, so that the migrations run once, and not on a trial's clock."""
    with _database(b"") as database:
        with database.transaction():
            pass
        database.close()
        return Path(database.url.database or "").read_bytes()


@dataclass(frozen=True)
class _ProductionPolicy:
    """Asks the policy about production's workflow and tenant, since no rule knows those of a trial's run."""

    policy: Policy
    workflow: str
    tenant: str | None

    def decide(self, question: Question) -> Answer:
        return self.policy.decide(replace(question, workflow=self.workflow, tenant=self.tenant))


class FakeTools:
    """The systems of record of one trial, in memory."""

    def __init__(self, fixture: Fixture, run_id: str) -> None:
        self._fixture, self._run_id = fixture, run_id
        self._effects: dict[str, Any] = {}
        self._served: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._loses_reply = fixture.kind == FixtureKind.UNCERTAIN_EFFECT
        self.is_reachable = True
        """False from a reply that was lost, until the trial sets it again."""

    def tool(self, spec: ToolSpec, version: str) -> Callable[..., Any]:
        declared_tool = self._fixture.settings.tools.get(spec.name) or FakeTool(access="write")

        def key(asked: Any) -> list[Any]:
            given = vars(asked)
            return [given.get(name) for name in declared_tool.key] or [json.dumps(given, sort_keys=True)]

        def resource(asked: Any) -> Resource:
            parts = [each if isinstance(each, str) else json.dumps(each) for each in key(asked)]
            usual = spec.name if declared_tool.access == "read" else parts[0] if len(parts) == 1 else json.dumps(parts)
            name = vars(asked).get(declared_tool.resource) if declared_tool.resource else usual
            return Resource(str(name), declared_tool.resource_type, declared_tool.resource_attributes)

        def fake(**arguments: Any) -> Any:
            return self._answer(spec.name, arguments)

        options = ToolOptions(name=spec.name, description=spec.description, schema=spec.parameters, resource=resource)
        options.update({"version": version.partition("+")[0], "max_output": 1 << 20})
        if declared_tool.access == "write":
            # With the run's id in the key, no other run has this operation's id, in the log or in analytics.
            options["key"] = lambda asked: [self._run_id, *key(asked)]
            options["amount"] = lambda asked: vars(asked).get(declared_tool.amount or "", 0)
            options["reconcile"] = self._find
        return tool(declared_tool.access, **options)(fake)

    def _answer(self, name: str, arguments: Mapping[str, Any]) -> Any:
        if (best := matching(self._fixture.calls, name, arguments)) is None:
            raise Rejected("Nothing matches these arguments.")
        alike = [call for call in self._fixture.calls if (call.tool, call.arguments) == (name, best.arguments)]
        with self._lock:
            call = alike[min(self._served[id(best)], len(alike) - 1)]
            self._served[id(best)] += 1
        if call.error:
            raise Rejected(call.error)
        if not self._fixture.writes(name):
            return call.value
        # None and False are how `reconcile` says that there was no effect.
        result = call.content if call.value is None or call.value is False else call.value
        self._effects[current_operation().id] = result
        if self._loses_reply:
            self._loses_reply = self.is_reachable = False
            raise ConnectionError("The trial lost this reply on purpose.")
        return result

    def _find(self, operation: Operation) -> Any:
        if not self.is_reachable:
            raise ConnectionError("The trial keeps the system of record out of reach.")
        return self._effects.get(operation.id)
