"""The queues of work that waits for a person: open approvals, writes to settle, and handlers that gave up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from runfold.ops.errors import NotFoundError
from runfold.projections.store.authority_tables import approvals, needs_operator, operations, waits, watchers
from runfold.projections.store.resumption_tables import resumptions
from runfold.projections.store.tables import runs
from runfold.projections.times import to_datetime
from runfold.projections.views.pagination import cursor_at, place_of
from runfold.runtime.runtime import Runtime


@dataclass(frozen=True)
class Queue:
    """A table of which some rows wait for a person. A `tenant` of None stands for all tenants."""

    noun: str
    table: sa.FromClause
    time: sa.ColumnElement[int]
    waits: Callable[[int], sa.ColumnElement[bool]]
    """Given the time, returns the condition for the rows that need a person."""

    def size(self, runtime: Runtime, tenant: str | None) -> int:
        with runtime.tool_context.authority.transaction() as (db, now):
            counted = sa.select(sa.func.count()).select_from(self.table).where(self.waits(now), self._of(tenant))
            return db.execute(counted).scalar_one()

    def page(
        self, runtime: Runtime, tenant: str | None, run_id: str | None, everything: bool, cursor: str | None, limit: int
    ) -> tuple[list[str], str | None]:
        """Returns ids and the next cursor: those that wait, oldest first, or with `everything` all, latest first."""
        order = self.time, self.table.c.id
        query = sa.select(*order).where(self._of(tenant)).limit(limit + 1)
        if run_id is not None:
            query = query.where(self.table.c.id.in_(sa.select(watchers.c.subject_id).filter_by(run_id=run_id)))
        if cursor is not None:
            at, id = place_of(cursor)
            place = (at - to_datetime(0)) // at.resolution, id
            query = query.where(sa.tuple_(*order) < place if everything else sa.tuple_(*order) > place)
        with runtime.tool_context.authority.transaction() as (db, now):
            latest_first = query.order_by(*(column.desc() for column in order))
            rows = db.execute(latest_first if everything else query.where(self.waits(now)).order_by(*order)).all()
        more = cursor_at(to_datetime(rows[limit - 1][0]), rows[limit - 1][1]) if len(rows) > limit else None
        return [row.id for row in rows[:limit]], more

    def check_visible(self, runtime: Runtime, tenant: str | None, id: str) -> None:
        """Raises NotFoundError if there is no such row, or it is another tenant's."""
        with runtime.database.transaction() as db:
            if not db.scalar(sa.select(self.table.c.id).where(self.table.c.id == id, self._of(tenant))):
                raise NotFoundError(f"There is no {self.noun} {id!r}.")

    def _of(self, tenant: str | None) -> sa.ColumnElement[bool]:
        return sa.true() if tenant is None else self.table.c.tenant == tenant


APPROVALS: Final = Queue("approval", approvals, approvals.c.opened_at, waits)
OPERATIONS: Final = Queue("operation", operations, operations.c.updated_at, needs_operator)

_GIVEN_UP: Final = (
    sa.select(resumptions.c.run_id.label("id"), resumptions.c.gave_up_at, runs.c.tenant)
    .join(runs, runs.c.run_id == resumptions.c.run_id)
    .where(resumptions.c.gave_up_at.is_not(None))
    .subquery()
)
GIVEN_UP: Final = Queue("run", _GIVEN_UP, _GIVEN_UP.c.gave_up_at, lambda now: sa.true())
