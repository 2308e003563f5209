"""Follows the application's tools, which change with its code while the bundles on the log stay as they are.

A bundle serves with whatever tools the application has, as a new version. The rollout goes on knowing it by its first,
so keys, pins, kills and the stage stay. Each change is one record, named by what it is from and to, so any number of
processes with old and new code write it once. Runs' labels, and no record, say which tools are in use.
"""

import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Final, NamedTuple

from runfold.ledger import Ledger
from runfold.rollout.bundles import Bundle, ToolSchema, shape_of, tool_changes
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import RolloutAction, RolloutEvent
from runfold.schemas import RunfoldError
from runfold.util.config_files import digest
from runfold.workflows.invocation import in_thread

Tools = Mapping[str, ToolSchema]

KIND: Final = "rollout_tools"
"""It is apart from the rollout's own events, so that a deploy voids no operator's action."""
ORIGIN_LABEL: Final = "rollout.bundle"
TOOLS_LABEL: Final = "rollout.tools"
RECENT_RUNS: Final = 20
MOST_A_DAY: Final = 20
"""An application may word its tools anew for each request, and the control log is kept for ever."""

_WAIT_S: Final = 1
_RETRY_S: Final = 60
_ACCEPT: Final = "runfold rollout accept-tools"

logger: Final = logging.getLogger("runfold")


class Fitted(NamedTuple):
    bundle: Bundle
    labels: dict[str, str]
    """The run's labels, in place of `bundle.labels`."""
    new_shape: str | None
    """The shape of the tools, if they differ from the bundle's in more than wording."""


class Drift:
    def __init__(self, rollout_log: RolloutLog) -> None:
        self._log, self._retry_at = rollout_log, 0.0
        self._latest: dict[str, tuple[tuple[Bundle, Tools], Fitted]] = {}
        """By a bundle's name. The tools seldom change, and comparing them costs far less than a digest."""

    def fit(self, bundle: Bundle, tools: Tools) -> Fitted:
        """Returns the bundle with the application's tools, and records a change that is new.

        It never raises. It waits up to a second for that record, and for nothing else.
        """
        fitted = self._fitted(bundle, tools)
        name, is_due = fitted.labels[TOOLS_LABEL], time.monotonic() > self._retry_at
        if fitted.bundle != bundle and is_due and name not in (each.id for each in self.events()):
            self._retry_at = time.monotonic() + _RETRY_S
            with contextlib.suppress(RuntimeError):  # No thread to be had.
                concurrent.futures.wait([in_thread(lambda: self._record(name, bundle, fitted.bundle))], _WAIT_S)
        return fitted

    def _fitted(self, bundle: Bundle, tools: Tools) -> Fitted:
        if (latest := self._latest.get(bundle.name)) is None or latest[0] != (bundle, tools):
            before, after, shape = self._id(bundle.tools), self._id(tools), shape_of(tools)
            made = bundle if before == after else bundle.with_tools(tools)
            labels = made.labels | {ORIGIN_LABEL: bundle.version, TOOLS_LABEL: f"{before}-{after}"}
            fitted = Fitted(made, labels, None if shape == shape_of(bundle.tools) else shape)
            latest = self._latest[bundle.name] = (bundle, tools), fitted
        return latest[1]

    def accept(self, stable: Bundle, tools: Tools, actor: str, reason: str) -> RolloutEvent:
        return self._log.append(self._change("accept_tools", stable, stable.with_tools(tools)), actor, reason, KIND)

    def events(self) -> list[RolloutEvent]:
        return self._log.events(KIND)

    def current(self, bundle: Bundle) -> Bundle:
        """Returns the bundle with the newest of the tools that are in use, which are what a verdict must cover."""
        newest = next((each for each in reversed(self._in_use(bundle).values()) if each is not None), bundle.tools)
        return self._fitted(bundle, newest).bundle

    def objections(self, candidate: Bundle) -> Iterator[str]:
        for where, tools in self._in_use(candidate).items():
            if tools is None:
                yield f"The run {where} had tools that could not be recorded. See: {_ACCEPT} --run {where}"
            elif not self.allows(self._fitted(candidate, tools)):
                changes = " ".join(tool_changes(candidate.tools, tools))
                yield f"{changes} The stable bundle serves all runs with those tools. See: {_ACCEPT}"

    def _in_use(self, bundle: Bundle) -> dict[str, Tools | None]:
        """Returns the tools that stand for the bundle's, the newest last, and None under a run whose are unknown.

        In use are those of the latest runs and those recorded since, but none from before the latest exception. Tools
        stand for those that they were served in place of, so a candidate with tools of its own has its own changes.
        """
        ledger, events, own = self._log.ledger, self.events(), self._id(bundle.tools)
        runs = [run for run in ledger.runs(workflow=bundle.workflow, limit=200) if TOOLS_LABEL in run.labels]
        seen = [(run.started_at, run.labels[TOOLS_LABEL].split("-"), run.run_id) for run in runs]
        recorded = [(each.at, str(each.evidence["tools"]).split("-"), "") for each in events]
        related = {own}
        while more := {end for _, ends, _ in seen + recorded if related & {*ends} for end in ends} - related:
            related |= more
        since = [at for at, ends, _ in seen if ends[-1] in related][RECENT_RUNS - 1 : RECENT_RUNS]
        since += [each.at for each in events if each.act == "accept_tools"]
        used = {ends[-1]: run_id for at, ends, run_id in recorded + seen if not since or at >= max(since)}
        known: dict[str, Tools] = {own: bundle.tools}
        stored: list[Any] = [*self._log.cached().bundles.values(), *(each.bundle for each in events)]
        for each in stored:
            tools = {name: ToolSchema.model_construct(**tool) for name, tool in each["tools"].items()}
            known.pop(name := self._id(tools), None)
            known[name] = tools
        unknown = {run_id: None for name, run_id in used.items() if name in related - known.keys()}
        return {name: tools for name, tools in known.items() if name in related & used.keys()} | unknown

    def allows(self, fitted: Fitted) -> bool:
        accepted = (each.evidence["shape"] for each in self.events() if each.act == "accept_tools")
        return fitted.new_shape is None or fitted.new_shape in accepted

    def _id(self, tools: Tools) -> str:
        offered = {name: [tool.description, tool.parameters] for name, tool in tools.items()}
        return digest([self._log.workflow, self._log.scripted, offered])

    def _record(self, name: str, bundle: Bundle, fitted: Bundle) -> None:
        change, yesterday = self._change("new_tools", bundle, fitted), datetime.now(UTC) - timedelta(1)
        try:
            self._log.current()
            times = {each.id: each.at for each in self.events()}
            if name not in times and sum(at > yesterday for at in times.values()) < MOST_A_DAY:
                self._log.append(change, "runfold", str(change.evidence["changes"]), KIND, name)
                self._retry_at = 0
        except RunfoldError as error:
            logger.warning("The tools of %s have changed, which is not recorded yet. %s", bundle.workflow, error)

    def _change(self, act: RolloutAction, before: Bundle, after: Bundle) -> RolloutEvent:
        evidence = {
            "changes": " ".join(tool_changes(before.tools, after.tools))[:1000] or "They are the stable bundle's.",
            "tools": f"{self._id(before.tools)}-{self._id(after.tools)}",
            "shape": shape_of(after.tools),
        }
        whose = {"workflow": self._log.workflow, "scripted": self._log.scripted, "after": 0}
        return RolloutEvent.model_validate(whose | after.as_logged() | {"act": act, "evidence": evidence})


def as_served(ledger: Ledger, bundle: Bundle, *, scripted: bool) -> Bundle:
    """Returns the bundle with the tools that the application has now, so that a retest needs no edit of its file.

    It goes by the real rollout or by the rehearsal, as `scripted` says, and by the other where that one has not begun.
    """
    logs = [RolloutLog(ledger, bundle.workflow, scripted=each) for each in (scripted, not scripted)]
    return next((Drift(each).current(bundle) for each in logs if each.current().stable), bundle)
