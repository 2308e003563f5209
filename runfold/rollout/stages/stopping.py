"""Decides whether a candidate that answers users must be stopped, by all its runs since it started or was revived."""

import operator
import statistics
from datetime import datetime
from typing import Final, Literal

import sqlalchemy as sa

from runfold.projections.store import tables
from runfold.projections.store.authority_tables import attempts, operations, pins
from runfold.projections.views.models import View
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.outcomes import is_shadow
from runfold.rollout.stages.sequential import SCORE_ERROR, breach, first_runs
from runfold.rollout.stages.state import RolloutAction, RolloutState, Stage
from runfold.rollout.stages.traffic import judged_runs
from runfold.runtime.access import runtime_of
from runfold.schemas import Reason
from runfold.workflows.authority.store import Phase

_WITH_USERS: Final = (Stage.READ_ONLY, Stage.CANARY, Stage.CAPABILITIES)
_MOST_RUNS: Final = 10_000


class Stop(View):
    """The evidence of an automatic rollback. It names no run, since the control log forgets nothing."""

    rule: Literal["faults", "score", "gate"]
    name: str | None = None
    """Of the score or the gate. Of faults, what most of them were."""
    bad: int | None = None
    runs: int | None = None

    def __str__(self) -> str:
        if self.rule == "gate":
            return f"A run breached the hard gate {self.name}."
        what = f"fail {self.name}" if self.rule == "score" else f"had a fault, most often that {self.name}"
        return f"{self.bad:,} of {self.runs:,} runs {what}."


def stop_for(rollout_log: RolloutLog, state: RolloutState) -> Stop | None:
    candidate = state.candidate
    if candidate is None or candidate.stage not in _WITH_USERS or candidate.version in state.stopped:
        return None
    events = [each for each in state.history if each.version == candidate.version and not each.void]
    since = [each for each in events if each.act in (RolloutAction.START, RolloutAction.REVIVE)][-1].at
    if gate := _breached_gate(rollout_log, candidate.version, since):
        return Stop(rule="gate", name=gate)
    began = max(place for place, each in enumerate(events) if each.stage == Stage.READ_ONLY)
    allowed, model = candidate.bar.max_fault_percent, rollout_log.bundle(state, candidate.version).target.model
    limit = min(10 * first_runs(allowed), _MOST_RUNS)
    latest = judged_runs(rollout_log, candidate, model, [each.id for each in events[began:]], limit)
    runs = [each for each in reversed(latest) if each.run.started_at >= since]
    runs, are_first = [each for each in runs if not is_shadow(each.run)], len(runs) < limit
    faults = [each.outcome for each in runs if each.outcome.kind == "fault"]
    if any(each.cause and each.cause.what == Reason.HOSTED_POLICY for each in faults):
        return Stop(rule="gate", name="data_policy")
    # In the order of their starts, with those that are pending as good ones: failures end sooner than the rest.
    counted = [each.outcome.kind == "fault" for each in runs if each.outcome.kind not in ("excused", "idle")]
    if found := breach(counted, allowed, are_first=are_first):
        return Stop(rule="faults", name=statistics.mode(each.why for each in faults), bad=found[0], runs=found[1])
    allowances = [
        (bar, most) for bar in candidate.bar.scores if not bar.pair and (most := bar.max_below_percent) is not None
    ]
    for bar, allowed in allowances:
        marks = [each.marks.get(bar.name) for each in runs if bar.name in each.marks or each.is_to_be_scored]
        if not bar.judge:  # Few runs get feedback, so it is taken as it comes.
            marks = [*sorted(filter(None, marks), key=operator.attrgetter("at"))]
        are_bad = [mark is not None and not mark.passes for mark in marks]
        if found := breach(are_bad, allowed, SCORE_ERROR / len(allowances), are_first=are_first):
            return Stop(rule="score", name=bar.title, bad=found[0], runs=found[1])
    return None


def _breached_gate(rollout_log: RolloutLog, version: str, since: datetime) -> str | None:
    """Returns a gate that one of the bundle's runs breached, by a tool or a type of event that no other run has.

    A write in doubt is none: it is the tool's trouble, and a rollback would not settle it.
    """
    runs, unknown = tables.runs.c, tables.quarantine.c
    duplicated = sa.select(operations.c.tool, attempts.c.run_id).join(
        attempts, attempts.c.operation_id == operations.c.id
    )
    unread = sa.select(unknown.type, unknown.run_id).join(tables.runs, runs.run_id == unknown.run_id)
    unread = unread.where(unknown.at >= since, unknown.allowed_by.is_(None), runs.quarantined > 0)
    troubles = {
        "duplicate_effect": duplicated.where(operations.c.state == Phase.DUPLICATED).subquery(),
        "missing_evidence": unread.where(unknown.category.not_in(["webhook", "kind", "record"])).subquery(),
    }
    with runtime_of(rollout_log.ledger).database.reading() as db:
        for gate, rows in troubles.items():
            kind, run_id = rows.c
            is_ours = sa.exists().where(pins.c.run_id == run_id, pins.c.scope == rollout_log.scope(version))
            recent = sa.select(kind).where(sa.exists().where(runs.run_id == run_id, runs.started_at >= since))
            if db.execute(recent.where(is_ours).except_(recent.where(~is_ours))).first():
                return gate
    return None
