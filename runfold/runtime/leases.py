"""A lease on a chore that one process should do at a time. Two may overlap, so the chore must be safe to do twice."""

import hashlib
import math
import time
from typing import Final

import sqlalchemy as sa

from runfold.log.local import liveness
from runfold.projections.store.clock import time_in
from runfold.projections.store.conversation_tables import leases
from runfold.runtime.runtime import Runtime

LEASE_S: Final = 15.0


class ChoreLease:
    """Making one does no I/O. A forked child must make its own."""

    def __init__(self, runtime: Runtime, chore: str) -> None:
        self._database, self._folder = runtime.database, runtime.settings.dir
        self._key = hashlib.sha256(f"chore/{chore}".encode()).hexdigest()
        self._holder, self._renewed_at = "", -math.inf

    def _row(self) -> tuple[str | None, bool]:
        """Returns the holder, and whether it is alive."""
        query = sa.select(leases.c.holder, leases.c.held_until > time_in(self._database)).filter_by(run=self._key)
        with self._database.reading() as connection:
            holder, is_current = connection.execute(query).first() or (None, False)
        return holder, bool(is_current) and liveness.is_alive(self._folder, holder or "") is not False

    def is_taken(self) -> bool:
        return self._row()[1]

    def take(self) -> bool:
        """Takes or renews it, and returns whether this process has it."""
        if time.monotonic() - self._renewed_at < LEASE_S / 3:
            return True
        holder, is_alive = self._row()
        if is_alive and holder != self._holder:
            return False
        if not self._holder:
            self._holder, self._stop_living = liveness.hold(self._folder)
        ours = {"holder": self._holder, "held_until": time_in(self._database, LEASE_S)}
        take = self._database.insert(leases).values(run=self._key, entry_id="", **ours)
        take = take.on_conflict_do_update(index_elements=["run"], set_=ours, where=leases.c.holder == holder)
        with self._database.transaction(writes=True) as connection:
            is_ours = connection.execute(take.returning(leases.c.run)).first() is not None
        self._renewed_at = time.monotonic() if is_ours else -math.inf
        return is_ours

    def release(self) -> None:
        holder, self._holder, self._renewed_at = self._holder, "", -math.inf
        if holder:
            self._stop_living()
            with self._database.transaction(writes=True) as connection:
                connection.execute(leases.delete().filter_by(run=self._key, holder=holder))
