"""Leases on rows that have a `holder`, and a `held_until` by the database's clock."""

import hashlib
import time
from pathlib import Path
from typing import Final

import sqlalchemy as sa

from runfold.log.local import liveness
from runfold.projections.store.clock import time_in
from runfold.projections.store.conversation_tables import leases
from runfold.projections.store.database import Database
from runfold.workflows.context import ToolContext

_CHORE_LEASE_S: Final = 15.0


def clocks() -> tuple[float, float]:
    """A monotonic clock stands still while its machine sleeps, and a wall clock can be set back."""
    return time.monotonic(), time.time()


def holder_of(database: Database, folder: Path, key: sa.Column[str], name: str) -> tuple[str | None, bool | None]:
    """Returns a row's holder, and whether that has neither lapsed nor died. Without a row, both are None."""
    query = sa.select(key.table.c.holder, key.table.c.held_until > time_in(database)).where(key == name)
    with database.reading() as connection:
        holder, is_current = connection.execute(query).first() or (None, None)
    return holder, is_current and liveness.is_alive(folder, holder or "") is not False


class RowLease:
    """Renews the row whose `key` is `name`, for `lasts` seconds. Each kind has its own rule for taking it."""

    def __init__(self, database: Database, key: sa.Column[str], name: str, lasts: float) -> None:
        self._database, self._key, self._name, self._lasts = database, key, name, lasts
        self._holder, self._renewed_at = "", (0.0, 0.0)

    @property
    def _own(self) -> sa.ColumnElement[bool]:
        return (self._key == self._name) & (self._key.table.c.holder == self._holder)

    def _renew(self) -> bool:
        began, own = clocks(), sa.update(self._key.table).where(self._own)
        with self._database.transaction(writes=True) as db:  # The time is read after any wait for SQLite's lock.
            is_held = db.execute(own.values(held_until=time_in(self._database, self._lasts))).rowcount
        if is_held:
            self._renewed_at = began
        return bool(is_held)

    def _is_older_than(self, share: float) -> bool:
        """Returns whether that share of its length may have passed since it was taken or renewed."""
        return max(now - then for now, then in zip(clocks(), self._renewed_at, strict=True)) > self._lasts * share


class ChoreLease(RowLease):
    """A lease on a chore that one process should do at a time. Two may overlap, so the chore must be safe to do twice.

    Making one does no I/O. A forked child must make its own.
    """

    def __init__(self, tool_context: ToolContext, chore: str) -> None:
        name = hashlib.sha256(f"chore/{chore}".encode()).hexdigest()
        super().__init__(tool_context.authority.database, leases.c.run, name, _CHORE_LEASE_S)
        self._folder = tool_context.folder

    def is_taken(self) -> bool:
        return bool(holder_of(self._database, self._folder, self._key, self._name)[1])

    def take(self) -> bool:
        """Takes or renews it, and returns whether this process has it."""
        if not self._is_older_than(1 / 3):
            return True
        holder, is_alive = holder_of(self._database, self._folder, self._key, self._name)
        if is_alive and holder != self._holder:
            return False
        if not self._holder:
            self._holder, self._stop_living = liveness.hold(self._folder)
        began, ours = clocks(), {"holder": self._holder, "held_until": time_in(self._database, self._lasts)}
        take = self._database.insert(leases).values(run=self._name, entry_id="", **ours)
        take = take.on_conflict_do_update(index_elements=["run"], set_=ours, where=leases.c.holder == holder)
        with self._database.transaction(writes=True) as db:
            is_ours = db.execute(take.returning(leases.c.run)).first() is not None
        self._renewed_at = began if is_ours else (0.0, 0.0)
        return is_ours

    def release(self) -> None:
        if self._holder:
            own, self._holder, self._renewed_at = self._own, "", (0.0, 0.0)
            self._stop_living()
            with self._database.transaction(writes=True) as db:
                db.execute(leases.delete().where(own))
