"""Lets one entry at a time continue a run's conversation from the ledger, whichever process it is in."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable
from typing import Final

import sqlalchemy as sa

from runfold.log.local import liveness
from runfold.log.records import LogError
from runfold.producers.recording.entry import OpenEntry
from runfold.projections.store.conversation_tables import leases
from runfold.projections.store.database import DatabaseError
from runfold.schemas import Kind
from runfold.workflows.context import ToolContext
from runfold.workflows.errors import WorkflowError
from runfold.workflows.loop.resume import CannotResumeError

LEASE_S: float = 15.0
"""How long a holder that has died on another machine keeps the next one waiting."""
MAX_WAIT_S: float = 600.0
_LONGEST_POLL_S: Final = 0.25
_LEFT_OVER_US: Final = 86_400_000_000


class ConversationLease:
    def __init__(self, tool_context: ToolContext, entry: OpenEntry) -> None:
        self._tool_context, self._entry, self._run_id = tool_context, entry, entry.owner.run_id
        self._run = hashlib.sha256(self._run_id.encode()).hexdigest()
        self._holder = ""
        self._stop_living: Callable[[], None] | None = None
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._renewed_at = 0.0, 0.0
        self.lapsed_entry: str | None = None
        """The entry that held it last, if that died or fell silent."""

    def acquire(self) -> None:
        """Waits for the lease. Once all that this entry has written is folded, so is all that earlier holders wrote."""
        deadline, pause = time.monotonic() + MAX_WAIT_S, 0.01
        while not self._take():
            if time.monotonic() > deadline or self._is_over.wait(pause):
                raise CannotResumeError(
                    f"Another entry has been continuing the conversation of the run {self._run_id!r} for "
                    f"{MAX_WAIT_S:g} s. Try again when it has ended."
                )
            pause = min(pause * 2, _LONGEST_POLL_S)
        threading.Thread(target=self._keep, name="runfold-conversation", daemon=True).start()
        self._entry.append(Kind.HEARTBEAT)  # It lies behind their events in the run's partition.

    def _take(self) -> bool:
        authority, folder = self._tool_context.authority, self._tool_context.folder
        with self._lock:
            if self._is_over.is_set():
                return False
            if self._stop_living is None:
                self._holder, self._stop_living = liveness.hold(folder)
            self._renewed_at = _clocks()
            with authority.transaction(writes=True, synced=False) as (db, now):
                db.execute(leases.delete().where(leases.c.held_until < now - _LEFT_OVER_US))
                ours = {"entry_id": self._entry.id, "holder": self._holder, "held_until": now + int(LEASE_S * 1e6)}
                insert = authority.database.insert(leases).values(run=self._run, **ours).on_conflict_do_nothing()
                if db.execute(insert.returning(leases.c.run)).first():
                    return True
                if (held := db.execute(leases.select().filter_by(run=self._run).with_for_update()).first()) is None:
                    return False
                if held.held_until < now or liveness.is_alive(folder, held.holder) is False:
                    db.execute(leases.update().filter_by(run=self._run).values(ours))
                    self.lapsed_entry = held.entry_id
                    return True
        if held.entry_id == self._entry.id:
            raise WorkflowError("This entry is already continuing the run's conversation, and cannot do so twice.")
        return False

    def _keep(self) -> None:
        while not self._is_over.wait(LEASE_S / 5):
            with contextlib.suppress(DatabaseError):
                self._renew()

    def _renew(self) -> bool:
        began = _clocks()
        with self._tool_context.authority.transaction(writes=True, synced=False) as (db, now):
            is_held = db.execute(leases.update().where(self._own).values(held_until=now + int(LEASE_S * 1e6))).rowcount
        if is_held:
            self._renewed_at = began
        return bool(is_held)

    @property
    def _own(self) -> sa.ColumnElement[bool]:
        return sa.and_(leases.c.run == self._run, leases.c.holder == self._holder)

    def check(self) -> None:
        """Raises if another entry has taken the lease, as when this process was frozen."""
        age = max(now - then for now, then in zip(_clocks(), self._renewed_at, strict=True))
        if age > LEASE_S / 2 and not self._renew():
            raise WorkflowError(
                f"This entry was silent for over {LEASE_S:g} s, and another has continued the conversation of the run "
                f"{self._run_id!r}. This one stops here."
            )

    def release(self) -> None:
        """Lets go, once the log of record has what the next holder must see. Failing that, the lease runs out."""
        try:
            with self._lock, contextlib.suppress(DatabaseError, LogError):
                self._is_over.set()
                if self._stop_living is not None:
                    self._tool_context.runtime.make_durable("Ending a turn")
                    with self._tool_context.authority.transaction(writes=True, synced=False) as (db, _):
                        db.execute(leases.delete().where(self._own))
        finally:
            if self._stop_living is not None:
                self._stop_living()


def _clocks() -> tuple[float, float]:
    """A monotonic clock stands still while its machine sleeps, and a wall clock can be set back."""
    return time.monotonic(), time.time()
