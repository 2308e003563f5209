"""Judges the candidate's runs since the last step, by the ledger."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING, Final

import sqlalchemy as sa

from runfold.ops.lag import lag
from runfold.projections.store import tables
from runfold.projections.store.authority_tables import pins
from runfold.projections.views.models import RunSummary, RunView, View
from runfold.rollout.stages.assignment import STEP_LABEL
from runfold.rollout.stages.bar import TrafficCriteria
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import Candidate
from runfold.runtime.access import runtime_of
from runfold.runtime.runtime import Runtime
from runfold.schemas import Access, Reason, State
from runfold.schemas.names import TWIN_LABEL
from runfold.workflows.authority.pins import ROLE_LABEL, twin_id
from runfold.workflows.authority.store import READ_ONLY

if TYPE_CHECKING:
    from runfold.ledger import Ledger

LATEST_RUNS: Final = 1000
_MOST_NAMED: Final = 5
IN_FLIGHT: Final = (State.CREATED, State.IN_PROGRESS, State.WAITING_FOR_APPROVAL, State.WAITING_FOR_TOOL)


class ScoreCount(View):
    name: str
    judge: str | None
    """function or model, for a judge's score."""
    scored: int
    below: int


class TrafficReport(View):
    sound: list[str]
    """Run ids, the latest first."""
    faults: dict[str, str]
    """What went wrong, by run id."""
    pending: int
    """Runs that have not ended, or whose twin has not."""
    idle: int = 0
    """Runs without a fault that never called the candidate's model, and so say nothing of it."""
    alarms: list[str]
    """What stops a rollout however rare it is."""
    excused: dict[str, str] = {}
    """What went wrong in the runs that count neither for the candidate nor against it, by run id."""
    scores: list[ScoreCount] = []
    """One for each score of the bar."""
    warnings: list[str] = []
    """That no watcher is alive, or that a judge gives no scores."""

    def objections(self, bar: TrafficCriteria) -> list[str]:
        found, judged = list(self.alarms), len(self.sound) + len(self.faults)
        if len(self.faults) * 100 > bar.max_fault_percent * judged:
            named = "; ".join(f"{run_id}: {fault}" for run_id, fault in list(self.faults.items())[:_MOST_NAMED])
            found.append(
                f"{len(self.faults):,} of {judged:,} runs had a fault, over the {bar.max_fault_percent:g}% allowed. "
                f"{named}."
            )
        if judged < bar.min_runs:
            idle = f" {self.idle:,} more never called the candidate's model." if self.idle else ""
            found.append(f"{judged:,} of the {bar.min_runs:,} runs that this step needs have ended.{idle}")
        return found


def await_fold(runtime: Runtime) -> str | None:
    """Waits until all that the log held at the start is folded. Returns what is amiss if that takes too long."""
    runtime.refresh()
    began = time.monotonic()
    while runtime.settings.kafka:
        waited, behind = time.monotonic() - began, lag(runtime)
        if behind.events == 0 or (behind.seconds is not None and behind.seconds < waited):
            break
        if waited > runtime.settings.log_timeout:
            return str(behind)
        time.sleep(0.2)
    return None


def traffic_of(rollout_log: RolloutLog, candidate: Candidate, model: str) -> TrafficReport:
    ledger, sound, faults, pending, idle = rollout_log.ledger, [], {}, 0, 0
    runs = ledger.runs(labels={STEP_LABEL: candidate.step}, limit=LATEST_RUNS)
    callers = callers_of(ledger, candidate.step, model)
    for run in runs:
        try:
            fault = _fault_of(ledger, run)
        except _Pending:
            pending += 1
            continue
        if fault:
            faults[run.run_id] = fault
        elif run.run_id in callers:
            sound.append(run.run_id)
        else:
            idle += 1
    alarms = _alarms(ledger, rollout_log.scope(candidate.version))
    return TrafficReport(sound=sound, faults=faults, pending=pending, idle=idle, alarms=alarms)


def callers_of(ledger: "Ledger", step: str, model: str) -> defaultdict[str, list[str]]:
    """Returns, for each run of the step that asked the model, itself or those of its children that did."""
    runs, calls, labels = tables.runs.c, tables.calls.c, tables.labels.c
    asked = sa.select(labels.run_id, calls.run_id, calls.requested_model).distinct()
    asked = asked.where(labels.name == STEP_LABEL, labels.value == step)
    own = asked.where(calls.run_id == labels.run_id)
    childrens = asked.where(runs.parent_run_id == labels.run_id, calls.run_id == runs.run_id)
    callers: defaultdict[str, list[str]] = defaultdict(list)
    with runtime_of(ledger).database.transaction() as db:
        for run_id, caller, requested in (*db.execute(own), *db.execute(childrens)):
            if (requested or "").rpartition("/")[2] == model.rpartition("/")[2]:  # An SDK may add or drop a path.
                callers[run_id].append(caller)
    return callers


class _Pending(Exception):
    """The run cannot be judged yet."""


def _fault_of(ledger: "Ledger", run: RunSummary) -> str | None:
    if run.state in IN_FLIGHT:
        raise _Pending
    ending = None if run.state == State.COMPLETED else f"it reads {run.state} ({run.reason})"
    role, queries = run.labels.get(ROLE_LABEL), runtime_of(ledger).queries
    if role == "canary" or (role == "read_only" and not ending):
        return ending
    view = queries.view(run.run_id)
    if view is None:
        raise _Pending
    held = [use for use in view.tools if use.error and use.error.code == READ_ONLY.code]
    if ending and not (held and (run.reason == Reason.WRITE_DENIED or _raised_the_refusal(view))):
        return ending
    if any(use.operation_id is None for use in held):  # Nothing of the candidate's was seen after that.
        return "a request of its own was held back, so it shows nothing"
    twin = queries.view(run.labels[TWIN_LABEL] if role == "shadow" else twin_id(run.run_id, "stable"))
    if twin is None or twin.state in (State.CREATED, State.IN_PROGRESS):
        raise _Pending
    ours, theirs = _writes(view), _writes(twin)
    if twin.state == State.FAILED and not theirs:  # The stable bundle never got as far.
        return None
    if ours - theirs:
        return f"it wanted a {min(ours - theirs)[0]} that the stable bundle did not"
    return f"it left out the stable bundle's {min(theirs)[0]}" if theirs and not held else None


def _raised_the_refusal(run: RunView) -> bool:
    raised = {each.error.type for each in run.entries if each.standing and each.error}
    return run.reason == Reason.ENTRY_RAISED and raised == {"ToolRefusedError"}


def _writes(run: RunView) -> set[tuple[str, str, int]]:
    """Returns the run's writes. Two writes agree if they have one business key and one amount. Free text may differ."""
    writes = (use for use in run.tools if use.access == Access.WRITE)
    return {(use.tool, use.operation_id, use.asked_amount) for use in writes if use.operation_id}


def _alarms(ledger: "Ledger", scope: str) -> list[str]:
    """Returns the alarms among all the bundle's runs and their children, so that a new step drops none."""
    runs = tables.runs.c
    ours = runs.run_id.in_(sa.select(pins.c.run_id).filter_by(scope=scope))
    troubles = {
        "has a write in doubt. Resume it, or see: runfold operations": sa.and_(
            runs.in_doubt > 0, runs.reason.is_distinct_from(Reason.TOOL_RUNNING)
        ),
        "has a write that is not confirmed. See: runfold operations": runs.reason == Reason.EFFECT_UNCONFIRMED,
        "met an unknown event. See: runfold quarantine list": runs.quarantined > 0,
    }
    with runtime_of(ledger).database.transaction() as db:
        return [
            f"The run {run_id} {trouble}"
            for trouble, has_it in troubles.items()
            for run_id in db.scalars(
                sa.select(runs.run_id).where(ours, has_it).order_by(runs.run_id).limit(_MOST_NAMED)
            )
        ]
