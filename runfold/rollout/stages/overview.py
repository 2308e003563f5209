"""Compares the candidate's runs in a step with the stable bundle's in the same period."""

from datetime import datetime, timedelta
from typing import Final

import sqlalchemy as sa

from runfold.projections.store import tables
from runfold.projections.store.authority_tables import pins
from runfold.projections.views.conditions import Conditions
from runfold.projections.views.filters import RunFilter
from runfold.projections.views.models import View
from runfold.projections.views.queries import rows_of
from runfold.projections.views.sides import Side, side_of
from runfold.rollout.stages.assignment import MOVED_LABEL, STEP_LABEL
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import WITH_TRAFFIC, Candidate, RolloutState, Stage, evolve
from runfold.rollout.stages.traffic import LATEST_RUNS
from runfold.runtime.access import runtime_of
from runfold.schemas.names import TWIN_LABEL
from runfold.workflows.authority.pins import ROLE_LABEL

MAX_STABLE_RUNS: Final = 5000
_SLACK: Final = timedelta(minutes=1)
"""Clocks differ, and an application learns of a change a moment late."""


class Step(View):
    """A period in which a candidate had traffic."""

    candidate: Candidate
    stable_version: str
    since: datetime
    until: datetime | None

    def runs(self, workflow: str, tenant: str | None) -> RunFilter:
        """Returns the filter of the candidate's runs. Its times keep a list from reading any other period's."""
        since, until = self.since - _SLACK, self.until and self.until + _SLACK
        labels = {STEP_LABEL: self.candidate.step}
        return RunFilter(workflow=workflow, tenant=tenant, labels=labels, since=since, until=until)


class Sides(View):
    step: Step
    since: datetime
    """Later than the step's if a side had too many runs to count. Both sides then begin here."""
    stable: Side
    """The runs that were shadowed, or in any other stage all of the period's."""
    candidate: Side


def steps_of(state: RolloutState) -> dict[str, Step]:
    """Returns each step with traffic by its id, the earliest first."""
    steps, then, live = dict[str, Step](), RolloutState(), None
    for event in state.history:
        then = evolve(then, event)
        if live:
            steps[live] = steps[live].model_copy(update={"until": event.at})
        candidate, live = then.candidate, None
        if candidate and candidate.stage in WITH_TRAFFIC and then.is_on and candidate.version not in then.stopped:
            since = steps[live].since if (live := candidate.step) in steps else event.at
            steps[live] = Step(candidate=candidate, stable_version=then.releases[-1].version, since=since, until=None)
    return steps


def sides_of(rollout_log: RolloutLog, state: RolloutState, step: Step, tenant: str | None = None) -> Sides:
    """Returns both sides' figures, as far as the runs are folded."""
    runtime, runs = runtime_of(rollout_log.ledger), tables.runs.c
    ours = runtime.queries.page(limit=LATEST_RUNS, **step.runs(rollout_log.workflow, tenant))
    since, candidates = ours.items[-1].started_at if ours.next else step.since, ours.items
    theirs, stable = [run.labels[TWIN_LABEL] for run in candidates if TWIN_LABEL in run.labels], {ROLE_LABEL: "stable"}
    if step.candidate.stage != Stage.SHADOW:
        wanted = RunFilter(workflow=rollout_log.workflow, tenant=tenant, labels=stable, since=since, until=step.until)
        # Only its pin tells a rehearsal's run from a real one.
        is_pinned = sa.exists().where(pins.c.run_id == runs.run_id, pins.c.scope.startswith(rollout_log.scope("")))
        with runtime.database.transaction() as db:
            query = sa.select(runs.run_id, runs.started_at).where(*Conditions(wanted).of_runs(db), is_pinned)
            rows = rows_of(db, query.order_by(runs.started_at.desc()).limit(MAX_STABLE_RUNS))
        theirs = [row["run_id"] for row in rows]
        if len(rows) == MAX_STABLE_RUNS:
            since = rows[-1]["started_at"]
            candidates = [run for run in candidates if run.started_at >= since]
    old, new = (rollout_log.bundle(state, each).target.model for each in (step.stable_version, step.candidate.version))
    with runtime.database.reading() as db:
        candidate = side_of(db, [run.run_id for run in candidates], new, old, MOVED_LABEL)
        return Sides(step=step, since=since, stable=side_of(db, theirs, old, new, MOVED_LABEL), candidate=candidate)
