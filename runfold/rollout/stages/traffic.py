"""Reports on a step with traffic: the candidate's runs against its bar."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.ops.lag import lag
from runfold.projections.store import tables
from runfold.projections.store.authority_tables import pins
from runfold.projections.store.database import among
from runfold.projections.times import in_utc
from runfold.projections.views.conditions import within
from runfold.projections.views.filters import RunFilter
from runfold.projections.views.models import RunSummary, View
from runfold.projections.views.queries import rows_of
from runfold.rollout.stages.assignment import STEP_LABEL
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.outcomes import WORKING, Outcome, is_shadow, outcomes_of
from runfold.rollout.stages.state import Candidate, ScoreBar, Stage, Step, TrafficCriteria
from runfold.runtime.runtime import Runtime
from runfold.schemas import Reason, State
from runfold.schemas.scores import JUDGES_SOURCES, ScoreSource
from runfold.workflows.authority.pins import MOVED_LABEL, ROLE_LABEL

LATEST_RUNS: Final = 1000
STUCK_MINUTES: Final = 5
_MOST_NAMED: Final = 5
_MOST_UNSCORED_PERCENT: Final = 10
_SLACK: Final = timedelta(hours=1)
"""Clocks differ, and an application learns of a change a moment late."""
_runs = tables.runs.c
_Actors = Collection[str]
"""The judges' current versions, which alone vouch for a run. Failing them, the last version to score it decides."""


class ScoreCount(View):
    name: str
    judge: str | None
    """function or model, for a judge's score."""
    scored: int
    below: int
    errors: dict[str, int] = {}
    """How many runs the judge has failed to score, by cause."""

    def objections(self, bar: ScoreBar) -> Iterator[str]:
        failed, most = sum(self.errors.values()), bar.max_below_percent
        if most is not None and self.below * 100 > most * self.scored:
            yield f"{self.below:,} of {self.scored:,} runs fail {bar.title}, over the {most:g}% allowed."
        if self.scored < bar.min_count:
            yield f"{self.scored:,} of the {bar.min_count:,} runs that this step needs have {bar.title}."
        if failed * 100 > _MOST_UNSCORED_PERCENT * (failed + self.scored):  # They may be the worst.
            yield f"The judge {bar.name} could not score {failed:,} runs: {', '.join(self.errors)}."


class TrafficReport(View):
    sound: list[str]
    """Run ids, the latest first."""
    faults: dict[str, str]
    """What went wrong, by run id."""
    pending: int
    """Runs that have not ended, whose twin has not, or that a required judge has not scored."""
    idle: int = 0
    """Runs without a fault that never called the candidate's model, and so say nothing of it."""
    alarms: list[str]
    """What stops a rollout however rare it is."""
    excused: dict[str, str] = {}
    """What went wrong in the runs that count neither for the candidate nor against it, by run id."""
    unexplained: dict[str, int] = {}
    """By cause, the excused or stuck runs beyond the stable side's rate. They can block a step, and stop nothing."""
    carried: list[str] = []
    """Judged runs of earlier steps that went on in this one. They can count against it, and are never in `sound`."""
    scores: list[ScoreCount] = []
    """One for each score of the bar that this stage's runs can get."""
    warnings: list[str] = []
    """That no watcher is alive, or that none runs the judges."""

    def objections(self, bar: TrafficCriteria) -> list[str]:
        found, judged = list(self.alarms), len(self.sound) + (own := len(self.faults.keys() - self.carried))
        bad, runs = max((own, judged), (len(self.faults), judged + len(self.carried)), key=_share)
        if bad * 100 > bar.max_fault_percent * runs:
            named = "; ".join(f"{run_id}: {fault}" for run_id, fault in list(self.faults.items())[:_MOST_NAMED])
            found.append(f"{bad:,} of {runs:,} runs had a fault, over the {bar.max_fault_percent:g}% allowed. {named}.")
        elif (bad + (more := sum(self.unexplained.values()))) * 100 > bar.max_fault_percent * (runs + more):
            said = f"{more:,} more runs failed than the stable bundle's rate explains ({', '.join(self.unexplained)})."
            found.append(f"{said} As faults they would break the bar. If it is chance, more runs of both will tell.")
        if judged < bar.min_runs:
            idle = f" {self.idle:,} more never called the candidate's model." if self.idle else ""
            found.append(f"{judged:,} of the {bar.min_runs:,} runs that this step needs have been judged.{idle}")
        bars = {each.name: each for each in bar.scores}
        return found + [each for count in self.scores for each in count.objections(bars[count.name])]


def _share(counts: tuple[int, int]) -> float:
    return counts[0] / max(counts[1], 1)


class JudgedRun(NamedTuple):
    run: RunSummary
    outcome: Outcome
    marks: dict[str, tuple[datetime, bool]]
    """When each score of the bar was first given, and whether any of its actors has the run fail."""
    errors: dict[str, str]
    """Why a judge gave no score, by its name."""
    is_to_be_scored: bool


def behind_since(runtime: Runtime, began: float) -> str | None:
    """Returns what is amiss, unless all that the log held at that monotonic time is folded."""
    waited, behind = time.monotonic() - began, lag(runtime) if runtime.settings.kafka else None
    is_folded = behind is None or behind.events == 0 or (behind.seconds is not None and behind.seconds < waited)
    return None if is_folded else str(behind)


def await_fold(runtime: Runtime) -> str | None:
    """Waits until all that the log held at the start is folded. Returns what is amiss if that takes too long."""
    runtime.refresh()
    began = time.monotonic()
    while (behind := behind_since(runtime, began)) and time.monotonic() - began < runtime.settings.log_timeout:
        time.sleep(0.2)
    return behind


def runs_in(step: Step, workflow: str, tenant: str | None = None) -> RunFilter:
    """Returns the filter of the candidate's runs. Its times keep a list from reading any other period's."""
    since, until, labels = step.since - _SLACK, step.until and step.until + _SLACK, {STEP_LABEL: step.candidate.step}
    return RunFilter(workflow=workflow, tenant=tenant, labels=labels, since=since, until=until)


def judged_runs(
    log: RolloutLog, candidate: Candidate, since: datetime | None = None, limit: int = LATEST_RUNS, actors: _Actors = ()
) -> list[JudgedRun]:
    """Returns the latest runs of the candidate's step, or of its steps with users `since` then, the latest first.

    After them come the earlier runs that have called it in the same period, without what went wrong before.
    """
    queries, state, runs, calls = log.runtime.queries, log.cached(), list[RunSummary](), tables.calls.c
    steps = {id: each for id, each in state.steps.items() if each.candidate.version == candidate.version}
    if (own := steps.get(candidate.step)) is None:
        return []
    for step in reversed(steps.values()):
        if len(runs) < limit and (step is own or (since and step.candidate.stage != Stage.SHADOW)):
            page = queries.runs(limit=limit - len(runs), **runs_in(step, log.workflow))
            runs += [run for run in page if not since or run.started_at >= since]
    began, ids = runs[-1].started_at if len(runs) == limit else since or own.since, [run.run_id for run in runs]
    model, bars, given = log.bundle(state, candidate.version).target.model, candidate.bar.scores, defaultdict(list)
    asked = calls.workflow == log.workflow, calls.requested_model.endswith(model.rpartition("/")[2], autoescape=True)
    active = sa.select(calls.run_id).where(*asked, *within(calls.started_at, began, own.until))
    earlier = sa.select(tables.runs).where(_runs.run_id.in_(active), _runs.labels[STEP_LABEL].as_string().in_(steps))
    with queries.database.reading() as db:
        rows = rows_of(db, earlier.where(~among(db, _runs.run_id, ids)).order_by(_runs.started_at.desc()).limit(limit))
        runs, carried = [*runs, *map(RunSummary.model_validate, rows)], {row["run_id"]: began for row in rows}
        scores = sa.select(tables.scores).where(among(db, tables.scores.c.run_id, [*ids, *carried]))
        for row in db.execute(scores.order_by(tables.scores.c.scored_at.desc())) if bars else ():
            is_earlier = row.run_id in carried and in_utc(row.scored_at) < began
            if not is_earlier and (row.source != ScoreSource.SCRIPTED or log.scripted):
                given[row.run_id].append(row)
    outcomes = zip(runs, outcomes_of(log.runtime, runs, model, carried), strict=True)
    return [_with_scores(run, outcome, bars, given[run.run_id], actors) for run, outcome in outcomes]


def _with_scores(
    run: RunSummary, outcome: Outcome, bars: Sequence[ScoreBar], given: list[sa.Row[Any]], actors: _Actors
) -> JudgedRun:
    """Returns the run as its scores leave it. They can give it a fault or hold it back, and never clear one."""
    marks, errors, has_moved = {}, dict[str, str](), MOVED_LABEL in run.labels
    is_open = outcome.kind == "excused" or (outcome.kind == "pending" and not is_shadow(run))  # A pair needs both.
    is_to_be_scored = outcome.kind == "sound" or (is_open and outcome.has_spoken)
    for bar in (each for each in bars if outcome.callers and each.applies(to_shadow=is_shadow(run))):
        if has_moved and not bar.judge:  # Feedback may be about the stable bundle's words.
            continue
        its = [it for it in given if not bar.judge or it.source in JUDGES_SOURCES]  # No application has such a source.
        failures = (each for each in its if each.name == f"{bar.name}.error" and outcome.basis in each.score_id)
        error, its = next((each.category for each in failures), None), [each for each in its if each.name == bar.name]
        current = [each for each in its if each.actor in actors or not actors]
        its = (current or its)[:1] if bar.judge else its
        passes = all(each.category in bar.passing if each.value is None else each.value >= bar.at_least for each in its)
        is_old = bar.judge and not any(outcome.basis in each.score_id for each in current)  # A chat may have gone on.
        if its and not (passes and is_old):
            marks[bar.name] = in_utc(min(each.scored_at for each in its)), not passes
            if not passes and bar.max_below_percent is None and outcome.kind != "fault":
                outcome = outcome._replace(kind="fault", why=f"it fails {bar.title}")
        elif bar.judge and is_to_be_scored and not (error == "no_answer" and (bar.pair or has_moved)):
            outcome = outcome._replace(kind="pending") if outcome.kind == "sound" else outcome
            errors |= {bar.name: error} if error else {}
    return JudgedRun(run, outcome, marks, errors, is_to_be_scored)


def traffic_of(rollout_log: RolloutLog, candidate: Candidate, runs: Sequence[JudgedRun] | None = None) -> TrafficReport:
    runs = judged_runs(rollout_log, candidate) if runs is None else runs
    of_kind, counts = defaultdict[str, dict[str, str]](dict), []
    own = {each.run.run_id for each in runs if each.run.labels[STEP_LABEL] == candidate.step}
    for each in runs:
        of_kind[each.outcome.kind][each.run.run_id] = each.outcome.why
    are_shadows = all(is_shadow(each.run) for each in runs) if runs else candidate.stage == Stage.SHADOW
    for bar in (each for each in candidate.bar.scores if each.applies(to_shadow=are_shadows)):
        fails = {each.run.run_id: each.marks[bar.name][1] for each in runs if bar.name in each.marks}
        below, scored = max(((sum(fails[id] for id in ids), len(ids)) for ids in (own & {*fails}, fails)), key=_share)
        errors = Counter(each.errors[bar.name] for each in runs if bar.name in each.errors)
        counts.append(ScoreCount(name=bar.name, judge=bar.judge, scored=scored, below=below, errors=errors))
    return TrafficReport(
        sound=[id for id in of_kind["sound"] if id in own],
        carried=[id for id in (*of_kind["sound"], *of_kind["fault"]) if id not in own],
        faults=of_kind["fault"],
        excused=of_kind["excused"],
        unexplained=_unexplained(rollout_log, runs),
        pending=len(of_kind["pending"]),
        idle=len(of_kind["idle"]),
        alarms=_alarms(rollout_log.runtime, rollout_log.scope(candidate.version)),
        scores=counts,
    )


def _unexplained(log: RolloutLog, runs: Sequence[JudgedRun]) -> Counter[str]:
    """A run is stuck if it hangs, or its caller never answered a request for a tool, as when that made it crash."""
    long_ago, states = datetime.now(UTC) - timedelta(minutes=STUCK_MINUTES), (*WORKING, State.WAITING_FOR_TOOL)
    stable = log.ledger.runs(workflow=log.workflow, labels={ROLE_LABEL: "stable"}, until=long_ago, limit=LATEST_RUNS)
    own = [it.run for it in runs if it.outcome.kind != "fault" and not is_shadow(it.run)]
    ours, theirs = (sum(it.state in states and it.updated_at < long_ago for it in side) for side in (own, stable))
    stuck = Counter({"it hangs or waits for a tool": round(ours - theirs * len(own) / (len(stable) or 1))})
    return stuck + Counter(it.outcome.excess for it in runs if it.outcome.excess and it.outcome.kind != "fault")


def _alarms(runtime: Runtime, scope: str) -> list[str]:
    """Returns the alarms among all the bundle's runs and their children, so that a new step drops none."""
    ours = sa.select(_runs.run_id).where(_runs.run_id.in_(sa.select(pins.c.run_id).filter_by(scope=scope)))
    ours = ours.order_by(_runs.run_id).limit(_MOST_NAMED)
    is_at_rest = _runs.reason.is_distinct_from(Reason.TOOL_RUNNING)
    troubles = {
        "has a write in doubt. Resume it, or see: runfold operations": (_runs.in_doubt > 0) & is_at_rest,
        "has a write that is not confirmed. See: runfold operations": _runs.reason == Reason.EFFECT_UNCONFIRMED,
        "has a write with more than one effect. See: runfold operations": _runs.reason == Reason.EFFECT_DUPLICATED,
        "met an unknown event. See: runfold quarantine list": _runs.quarantined > 0,
    }
    with runtime.database.transaction() as db:
        return [f"The run {id} {what}" for what, has_it in troubles.items() for id in db.scalars(ours.where(has_it))]
