"""Decides whether a candidate that answers users must be stopped, by all its runs since it started or was revived.

The test of whether too many runs are bad holds however often it is looked at. To tell the allowed share from three
times as much within the first runs takes nearly all the error there is. So those get an exact boundary, and later ones
a CUSUM, to which a long good record gives no credit.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Final, Literal

import sqlalchemy as sa

from runfold.projections.store import tables
from runfold.projections.store.authority_tables import attempts, operations, pins
from runfold.projections.views.models import View
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.outcomes import is_shadow
from runfold.rollout.stages.state import RolloutState, Stage
from runfold.rollout.stages.traffic import judged_runs
from runfold.schemas import Reason
from runfold.workflows.authority.store import Phase

FAULT_ERROR: Final = 0.047
SCORE_ERROR: Final = 0.003
"""The chances to stop a sound candidate: for its faults, and for all the scores with an allowance of their own."""
UNJUDGED_RUNS, UNJUDGED_AMONG, UNJUDGED_MINUTES, UNJUDGED_BEHIND = 10, 30, 5, 900

_EARLY_SHARE: Final = 45 / 47
_HORIZONS: Final = 100
"""The error holds for this many times the first runs."""
_WITH_USERS: Final = (Stage.READ_ONLY, Stage.CANARY, Stage.CAPABILITIES)
_MOST_RUNS: Final = 10_000


class Stop(View):
    """The evidence of an automatic rollback. It names no run, since the control log forgets nothing."""

    rule: Literal["faults", "score", "gate", "unjudged"]
    name: str | None = None
    """Of the score or the gate. Of faults, what most of them were."""
    bad: int | None = None
    runs: int | None = None

    def __str__(self) -> str:
        if self.rule == "gate":
            return f"A run breached the hard gate {self.name}."
        if self.rule == "unjudged":
            return (
                f"The judge {self.name} gave no score to {self.bad} of the latest {self.runs} runs that were due one."
            )
        what = f"fail {self.name}" if self.rule == "score" else f"had a fault, most often that {self.name}"
        return f"{self.bad:,} of {self.runs:,} runs {what}."


def stop_for(rollout_log: RolloutLog, state: RolloutState) -> Stop | None:
    candidate = state.candidate
    if candidate is None or candidate.stage not in _WITH_USERS or candidate.version in state.stopped:
        return None
    rollout_log.runtime.refresh()
    events = (each for each in state.history if each.version == candidate.version and not each.void)
    since = [each for each in events if each.act in ("start", "revive")][-1].at
    if gate := _breached_gate(rollout_log, candidate.version, since):
        return Stop(rule="gate", name=gate)
    limit = min(10 * first_runs(allowed := candidate.bar.max_fault_percent), _MOST_RUNS)
    runs = judged_runs(rollout_log, candidate, since, limit)[::-1]
    runs, are_first = [each for each in runs if not is_shadow(each.run)], len(runs) < limit
    faults = [each.outcome for each in runs if each.outcome.kind == "fault"]
    if any(each.cause == Reason.HOSTED_POLICY for each in faults):
        return Stop(rule="gate", name="data_policy")
    # In the order of their starts, with those that are pending as good ones: failures end sooner than the rest.
    counted = [each.outcome.kind == "fault" for each in runs if each.outcome.kind not in ("excused", "idle")]
    if found := breach(counted, allowed, are_first=are_first):
        return Stop(rule="faults", name=statistics.mode(each.why for each in faults), bad=found[0], runs=found[1])
    allowances = [bar for bar in candidate.bar.scores if not bar.pair and bar.max_below_percent is not None]
    for bar in allowances:
        marks = [each.marks.get(bar.name) for each in runs if bar.name in each.marks or each.is_to_be_scored]
        if not bar.judge:  # Few runs get feedback, so it is taken as it comes.
            marks = [*sorted(filter(None, marks), key=lambda mark: mark[0])]
        are_bad, allowed = [mark is not None and mark[1] for mark in marks], bar.max_below_percent or 0
        if found := breach(are_bad, allowed, SCORE_ERROR / len(allowances), are_first=are_first):
            return Stop(rule="score", name=bar.title, bad=found[0], runs=found[1])
    times = sorted(each.run.updated_at for each in runs)  # Under heavy traffic, none of these runs grows old.
    long_ago = max([datetime.now(UTC) - timedelta(minutes=UNJUDGED_MINUTES), *times[:-UNJUDGED_BEHIND]])
    due = [each for each in runs if each.is_to_be_scored and state.history[-1].at < each.run.updated_at < long_ago]
    for name in (bar.name for bar in candidate.bar.scores if bar.judge and not bar.pair and state.is_on):
        heard = max([since, *(each.marks[name][0] for each in runs if name in each.marks)])  # It may only be slow.
        tried = [each for each in due if name in each.marks or name in each.errors or heard < each.run.updated_at]
        lacks = [name not in each.marks and each.outcome.kind != "sound" for each in tried[-UNJUDGED_AMONG:]]
        if sum(lacks) >= UNJUDGED_RUNS:
            return Stop(rule="unjudged", name=name, bad=sum(lacks), runs=len(lacks))
    return None


def _breached_gate(rollout_log: RolloutLog, version: str, since: datetime) -> str | None:
    """Returns a gate that one of the bundle's runs breached, by a tool or a type of event that no other run has.

    A write in doubt is none: it is the tool's trouble, and a rollback would not settle it.
    """
    runs, unknown = tables.runs.c, tables.quarantine.c
    duplicated = sa.select(operations.c.tool, attempts.c.run_id).where(attempts.c.operation_id == operations.c.id)
    unread = sa.select(unknown.type, unknown.run_id).join(tables.runs, runs.run_id == unknown.run_id)
    unread = unread.where(unknown.at >= since, unknown.allowed_by.is_(None), runs.quarantined > 0)
    troubles = {
        "duplicate_effect": duplicated.where(operations.c.state == Phase.DUPLICATED).subquery(),
        "missing_evidence": unread.where(unknown.category.not_in(["webhook", "kind", "record"])).subquery(),
    }
    with rollout_log.runtime.database.reading() as db:
        for gate, rows in troubles.items():
            kind, run_id = rows.c
            is_ours = sa.exists().where(pins.c.run_id == run_id, pins.c.scope == rollout_log.scope(version))
            recent = sa.select(kind).where(sa.exists().where(runs.run_id == run_id, runs.started_at >= since))
            if db.execute(recent.where(is_ours).except_(recent.where(~is_ours))).first():
                return gate
    return None


def first_runs(allowed_percent: float) -> int:
    """Returns how many runs it takes to tell the allowed share from three times as much, from 100 to 6,000."""
    return 100 if allowed_percent >= 5 else math.ceil(600 / max(allowed_percent, 0.1))


@functools.lru_cache(64)
def boundary(allowed_percent: float, error: float) -> list[int]:
    """Returns how many bad runs stop a candidate, after each of the first runs.

    It follows the distribution of the count among sound candidates that are still going. It cuts the top off as soon
    as the error allows, which is spent by the square of the runs so far.
    """
    rate, runs, going, spent, limits = allowed_percent / 100, first_runs(allowed_percent), [1.0], 0.0, []
    for seen in range(1, runs + 1):
        going = [same * (1 - rate) + fewer * rate for same, fewer in zip([*going, 0], [0, *going], strict=True)]
        if spent + going[-1] <= error * _EARLY_SHARE * (seen / runs) ** 2:
            spent += going.pop()
        limits.append(len(going))
    return limits


def cusum(allowed_percent: float, error: float) -> tuple[float, float, float]:
    """Returns what a good run and a bad one add to the log-likelihood ratio, and the sum that stops a candidate.

    A sum begins only at a bad run. By Ville's inequality, one begins and reaches h with a chance of at most
    worse * exp(-h) for each run.
    """
    rate = allowed_percent / 100
    worse, horizon = min(3 * rate, (1 + rate) / 2), _HORIZONS * first_runs(allowed_percent)
    limit = math.log(horizon * worse / (error * (1 - _EARLY_SHARE)))
    return math.log((1 - worse) / (1 - rate)), math.log(worse / rate), limit


def breach(
    are_bad: Sequence[bool], allowed_percent: float, error: float = FAULT_ERROR, *, are_first: bool = True
) -> tuple[int, int] | None:
    """Returns how many runs of how many in a row were bad, if that is too many.

    To give a bad run as a good one never makes a breach, so a run whose end is not known can be given as good.
    """
    if not allowed_percent:
        return (sum(are_bad), len(are_bad)) if any(are_bad) else None
    bad = 0
    for seen, (is_bad, most) in enumerate(zip(are_bad, boundary(allowed_percent, error), strict=False), 1):
        if (bad := bad + is_bad) >= most and are_first:
            return bad, seen
    if_good, if_bad, limit = cusum(allowed_percent, error)
    bad = seen = 0
    for is_bad in are_bad:
        bad, seen = bad + is_bad, seen + 1
        if (total := bad * if_bad + (seen - bad) * if_good) <= 0:
            bad = seen = 0
        elif total >= limit:
            return bad, seen
    return None
