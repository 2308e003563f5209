"""Both sides' figures in one step of a rollout, which only the console shows."""

from datetime import datetime
from typing import Final

import sqlalchemy as sa

from runfold.projections.store import tables
from runfold.projections.store.authority_tables import pins
from runfold.projections.views.conditions import Conditions
from runfold.projections.views.models import View
from runfold.projections.views.queries import rows_of
from runfold.projections.views.sides import Side, side_of
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.outcomes import twin_of
from runfold.rollout.stages.state import Stage, Step
from runfold.rollout.stages.traffic import LATEST_RUNS, runs_in
from runfold.workflows.authority.pins import MOVED_LABEL, ROLE_LABEL

MAX_STABLE_RUNS: Final = 5000
_runs = tables.runs.c


class Sides(View):
    step: Step
    since: datetime
    """Later than the step's if a side had too many runs to count. Both sides then begin here."""
    stable: Side
    """The runs that were shadowed, or in any other stage all of the period's."""
    candidate: Side


def sides_of(rollout_log: RolloutLog, step: Step, tenant: str | None = None) -> Sides:
    """Returns both sides' figures, as far as the runs are folded."""
    runtime, state = rollout_log.runtime, rollout_log.cached()
    page = runtime.queries.page(limit=LATEST_RUNS, **(wanted := runs_in(step, rollout_log.workflow, tenant)))
    since, theirs = page.items[-1].started_at if page.next else step.since, list(map(twin_of, page.items))
    old, new = (rollout_log.bundle(state, each).target.model for each in (step.stable_version, step.candidate.version))
    with runtime.database.reading() as db:
        if step.candidate.stage != Stage.SHADOW:
            wanted |= {"labels": {ROLE_LABEL: "stable"}, "since": since, "until": step.until}
            # Only its pin tells a rehearsal's run from a real one.
            is_pinned = sa.exists().where(pins.c.run_id == _runs.run_id, pins.c.scope.startswith(rollout_log.scope("")))
            query = sa.select(_runs.run_id, _runs.started_at).where(*Conditions(wanted).of_runs(db), is_pinned)
            rows = rows_of(db, query.order_by(_runs.started_at.desc()).limit(MAX_STABLE_RUNS))
            since = rows[-1]["started_at"] if len(rows) == MAX_STABLE_RUNS else since
            theirs = [row["run_id"] for row in rows]
        ours = [run.run_id for run in page.items if since == step.since or run.started_at >= since]
        stable, candidate = side_of(db, theirs, old, new, MOVED_LABEL), side_of(db, ours, new, old, MOVED_LABEL)
    return Sides(step=step, since=since, stable=stable, candidate=candidate)
