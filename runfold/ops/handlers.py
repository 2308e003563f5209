"""The runs whose handler has given up: listing them, and having it try again."""

import json
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from runfold.ops.errors import NotFoundError
from runfold.ops.queues import GIVEN_UP
from runfold.ops.runs import act_of
from runfold.projections.store.database import among, storable
from runfold.projections.store.resumption_hints import hint
from runfold.projections.store.resumption_tables import handlers, resumptions
from runfold.projections.store.tables import runs
from runfold.projections.times import to_datetime
from runfold.projections.views.models import View
from runfold.projections.views.pagination import Page
from runfold.runtime.runtime import Runtime
from runfold.schemas import Draft, Kind


class ResumptionView(View):
    """How far a run's handler has got."""

    run_id: str
    workflow: str
    tenant: str | None
    causes: list[str]
    """What the tries were for, each as KIND:ID."""
    tries: int
    error: str | None
    """The class of what the last try raised, with the cause if it cannot pass. Null if it died, or got no further."""
    is_due: bool
    """Whether a resuming process has yet to look at the run."""
    gave_up_at: datetime | None


def given_up(
    runtime: Runtime, tenant: str | None, *, run_id: str | None = None, cursor: str | None = None, limit: int = 50
) -> Page[ResumptionView]:
    """Returns the queue, the oldest first. A `tenant` of None stands for all tenants."""
    ids, more = ([run_id], None) if run_id else GIVEN_UP.page(runtime, tenant, None, False, cursor, limit)
    with runtime.database.transaction() as db:
        found = _views(db, ids)
    items = [view for id in ids if (view := found.get(id)) and view.gave_up_at and tenant in (None, view.tenant)]
    return Page[ResumptionView](items=items, next=more)


def retry(runtime: Runtime, run_id: str, tenant: str | None, *, actor: str) -> ResumptionView:
    """Takes a run out of the queue, and gives its handler all its tries again. It is safe to repeat.

    The log has the actor first, so no handler is retried without a record.
    """
    detail = act_of(actor)
    with runtime.database.transaction() as db:
        view = _views(db, [run_id]).get(run_id)
    if view is None or tenant not in (None, view.tenant):
        raise NotFoundError(f"No handler has given up on the run {run_id!r}.")
    if view.gave_up_at is None:
        return view
    runtime.append(run_id, [Draft(Kind.HANDLER_RETRIED, None, detail)])
    runtime.make_durable("Retrying a handler")
    with runtime.database.transaction(writes=True) as db:
        waits = resumptions.update().where(resumptions.c.run_id == run_id, resumptions.c.gave_up_at.is_not(None))
        if db.execute(waits.values(gave_up_at=None, tries=0, retry_at=0, holder=None, held_until=0)).rowcount:
            hint(runtime.database, db, [run_id])
        return _views(db, [run_id]).get(run_id, view)


def resumption_of(runtime: Runtime, run_id: str, workflow: str | None) -> ResumptionView | None:
    """Returns how far the run's handler has got, or None if no process has ever resumed its workflow."""
    with runtime.database.transaction() as db:
        if workflow is None or db.scalar(sa.select(handlers.c.since).filter_by(workflow=storable(workflow))) is None:
            return None
        idle: dict[str, Any] = {
            "tenant": None,
            "causes": [],
            "tries": 0,
            "error": None,
            "is_due": False,
            "gave_up_at": None,
        }
        return _views(db, [run_id]).get(run_id) or ResumptionView.model_validate(
            idle | {"run_id": run_id, "workflow": workflow}
        )


def _views(db: sa.Connection, run_ids: list[str]) -> dict[str, ResumptionView]:
    query = sa.select(resumptions, runs.c.tenant).join(runs, runs.c.run_id == resumptions.c.run_id)
    rows = db.execute(query.where(among(db, resumptions.c.run_id, list(map(storable, run_ids)))))
    return {row.run_id: _view(row) for row in rows}


def _view(row: sa.Row[Any]) -> ResumptionView:
    return ResumptionView(
        run_id=row.run_id,
        workflow=row.workflow,
        tenant=row.tenant,
        causes=json.loads(row.causes),
        tries=row.tries,
        error=row.error,
        is_due=row.due_at is not None,
        gave_up_at=row.gave_up_at and to_datetime(row.gave_up_at),
    )
