"""The leases that say which resuming process may look at a run, and call its handler."""

import json
import math
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Final

import sqlalchemy as sa

from runfold.log.local import liveness
from runfold.producers.errors import LeaseLostError, unretried
from runfold.projections.store.clock import time_in
from runfold.projections.store.database import Database, DatabaseError, storable
from runfold.projections.store.resumption_tables import handlers, resumptions
from runfold.projections.store.tables import runs
from runfold.projections.times import to_datetime
from runfold.schemas import State
from runfold.workflows.leases import RowLease, clocks

LOOK_BACK_S: Final = 86_400.0
"""A handler that is deployed for the first time takes up causes of this age, and none older."""

_TRUSTED_SHARE: Final = 0.8
_ROW: Final = resumptions.c


class Lease(RowLease):
    """One process's hold on one run. Durations are seconds."""

    def __init__(self, database: Database, row: sa.Row[Any], lasts: float, taken_at: tuple[float, float]) -> None:
        super().__init__(database, _ROW.run_id, row.run_id, lasts)
        self._holder, self._renewed_at = row.holder, taken_at
        self.run_id: str = row.run_id
        self.workflow: str = row.workflow
        self.causes: set[str] = set(json.loads(row.causes))
        """All that the tries so far were for."""
        self.tries: int = row.tries
        self.error: str | None = row.error
        self.has_given_up = row.gave_up_at is not None
        self.has_lasting_error = False
        """Whether the last try raised what no further try can get past."""
        self.retry_at: float = taken_at[0] + (row.retry_at - row.now) / 1e6
        """When the back-off ends, by the monotonic clock."""
        self.is_lost = False
        self._hints = row.hints
        self._renewing = threading.Lock()

    def _change(self, **values: object) -> bool:
        with self._database.transaction(writes=True) as connection:
            return bool(connection.execute(resumptions.update().where(self._own).values(values)).rowcount)

    def renew(self) -> None:
        with self._renewing:
            if self.is_lost or not self._renew():
                self.is_lost = True

    def holds(self) -> bool:
        """Returns whether the lease is sure to hold. It asks the database only if it may have lapsed."""
        if not self.is_lost and self._is_older_than(_TRUSTED_SHARE):
            try:
                self.renew()
            except DatabaseError:
                self.is_lost = True
        return not self.is_lost

    def check(self) -> None:
        if not self.holds():
            raise unretried(LeaseLostError)(
                f"This process no longer holds the run {self.run_id!r}, so its handler stops."
            )

    def start_afresh(self) -> None:
        """Begins the count again, for a new cause. The old ones stay known, or two could take turns for ever."""
        self.tries, self.retry_at, self.error, self.has_given_up = 0, -math.inf, None, False
        self.has_lasting_error = False

    def count_try(self, causes: Collection[str], pause: float) -> None:
        """Counts a try before it is made, so that one which kills the process counts too."""
        self.causes, self.tries = self.causes.union(causes), self.tries + 1
        values = {"causes": json.dumps(sorted(self.causes)), "tries": self.tries, "gave_up_at": None, "error": None}
        self.is_lost |= not self._change(**values, retry_at=time_in(self._database, pause))
        self.check()

    def end_try(self, error: str | None, pause: float) -> None:
        self.error, self.retry_at = error, time.monotonic() + pause
        self.is_lost |= not self._change(error=storable(error), retry_at=time_in(self._database, pause))

    def _released(self, due_at: sa.ColumnElement[Any]) -> dict[str, object]:
        """Returns the columns of a lease that is given up. A hint that came meanwhile keeps the run due."""
        return {
            "holder": None,
            "held_until": 0,
            "due_at": sa.case((_ROW.hints > self._hints, _ROW.due_at), else_=due_at),
        }

    def release(self, due_in: float) -> None:
        self._change(**self._released(time_in(self._database, due_in)))

    def finish(self) -> None:
        """Drops the run's row, as it has no cause left."""
        with self._database.transaction(writes=True) as connection:
            if not connection.execute(resumptions.delete().where(self._own, _ROW.hints == self._hints)).rowcount:
                fresh = {"causes": "[]", "tries": 0, "retry_at": 0, "error": None, "gave_up_at": None}
                connection.execute(resumptions.update().where(self._own).values(holder=None, held_until=0, **fresh))

    def give_up_in(self, connection: sa.Connection, revision: int) -> int | None:
        """Puts the run in the operators' queue until it has grown. Returns since when, if the lease still held."""
        since = sa.func.coalesce(_ROW.gave_up_at, time_in(self._database))
        values = self._released(sa.null()) | {"gave_up_at": since, "revision": revision}
        at: int | None = connection.scalar(
            resumptions.update().where(self._own).values(values).returning(_ROW.gave_up_at)
        )
        return at


class Leases:
    """One resuming process's access to the table. Others on its machine can tell at once that it has died."""

    def __init__(self, database: Database, folder: Path, lasts: float) -> None:
        self._database, self._folder, self._lasts = database, folder, lasts
        self._holder, self.close = liveness.hold(folder)

    def register(self, workflow: str) -> int:
        """Notes that the workflow has a handler, and returns the time before which its causes do not count."""
        database = self._database
        with database.transaction(writes=True) as connection:
            first = database.insert(handlers).values(workflow=workflow, since=time_in(database, -LOOK_BACK_S))
            is_first = connection.scalar(first.on_conflict_do_nothing().returning(handlers.c.since)) is not None
            since: int = connection.execute(sa.select(handlers.c.since).filter_by(workflow=workflow)).scalar_one()
            connection.execute(resumptions.delete().where(_ROW.workflow == workflow, _ROW.due_at < since))
            if is_first:  # A version without handlers may have folded these.
                waiting = sa.select(runs.c.run_id, runs.c.workflow, time_in(database)).filter_by(workflow=workflow)
                waiting = waiting.where(runs.c.state.in_([State.WAITING_FOR_TOOL, State.INCOMPLETE]))
                waiting = waiting.where(runs.c.updated_at >= to_datetime(since)).order_by(runs.c.run_id)
                seed = database.insert(resumptions).from_select(["run_id", "workflow", "due_at"], waiting)
                connection.execute(seed.on_conflict_do_nothing())
        return since

    def claim(self, workflows: Collection[str], limit: int, *, but: Collection[str]) -> list[Lease]:
        """Leases due runs, the longest due first. If processes compete for a run, one gets it."""
        now = time_in(self._database)
        is_held = _ROW.held_until > now
        due = sa.select(_ROW.run_id, _ROW.holder, is_held.label("is_held"))
        due = due.where(_ROW.workflow.in_(workflows), _ROW.due_at <= now).order_by(_ROW.due_at)
        with self._database.reading() as connection:
            rows = connection.execute(due.limit(limit + len(but))).all()
            # Other processes' runs must not hide the free ones behind them.
            if len(rows) == limit + len(but) and any(row.is_held for row in rows):
                rows = [*connection.execute(due.where(is_held)), *connection.execute(due.where(~is_held).limit(limit))]
        free = [
            row
            for row in rows
            if row.run_id not in but and (not row.is_held or liveness.is_alive(self._folder, row.holder) is False)
        ]
        taken = (self._take(row.run_id, row.holder if row.is_held else None) for row in free[:limit])
        return [lease for lease in taken if lease]

    def _take(self, run_id: str, dead_holder: str | None) -> Lease | None:
        database, began = self._database, clocks()
        is_free = _ROW.holder == dead_holder if dead_holder else _ROW.held_until <= time_in(database)
        take = resumptions.update().where(_ROW.run_id == run_id, is_free, _ROW.due_at <= time_in(database))
        take = take.values(holder=self._holder, held_until=time_in(database, self._lasts))
        with database.transaction(writes=True) as connection:
            row = connection.execute(take.returning(resumptions, time_in(database).label("now"))).first()
        return None if row is None else Lease(database, row, self._lasts, began)

    def grown_since_given_up(self, workflows: Collection[str]) -> list[str]:
        """Returns the runs in the operators' queue that have new events, as when someone has dealt with one."""
        revision = sa.select(runs.c.revision).where(runs.c.run_id == _ROW.run_id).scalar_subquery()
        grown = sa.select(_ROW.run_id).where(_ROW.gave_up_at.is_not(None), _ROW.due_at.is_(None))
        with self._database.reading() as connection:
            return list(connection.scalars(grown.where(_ROW.workflow.in_(workflows), revision > _ROW.revision)))
