"""Lets one entry at a time continue a run's conversation from the ledger, whichever process it is in."""

import contextlib
import hashlib
import threading
import time
from typing import Final

from runfold.log.local import liveness
from runfold.log.records import LogError
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.turns import Turn
from runfold.projections.store.conversation_tables import leases
from runfold.projections.store.database import DatabaseError
from runfold.schemas import Kind
from runfold.workflows.context import ToolContext
from runfold.workflows.errors import WorkflowError
from runfold.workflows.leases import RowLease, clocks
from runfold.workflows.loop.resume import CannotResumeError
from runfold.workflows.recorded_run import entry_of

LEASE_S: float = 15.0
"""How long a holder that has died on another machine keeps the next one waiting."""
MAX_WAIT_S: float = 600.0
SPOOL_WAIT_S: float = 10.0
"""How long it waits for a turn that has ended, and is still in another machine's spool."""
_SPOOLED: Final = "spooled"
_LONGEST_POLL_S: Final = 0.25
_LEFT_OVER_US: Final = 86_400_000_000


class ConversationLease(RowLease):
    def __init__(self, tool_context: ToolContext, entry: OpenEntry) -> None:
        self._tool_context, self._entry, self._run_id = tool_context, entry, entry.owner.run_id
        name = hashlib.sha256(self._run_id.encode()).hexdigest()
        super().__init__(tool_context.authority.database, leases.c.run, name, LEASE_S)
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._is_released = threading.Event()
        self._spooled_call: str | None = None
        """The last call of a turn that ended before the log had it."""
        self.lapsed_entry: str | None = None
        """The entry that held it last, if that died or fell silent."""

    def acquire(self) -> None:
        """Waits for the lease. Once all that this entry has written is folded, so is all that earlier holders wrote."""
        deadline, pause = time.monotonic() + MAX_WAIT_S, 0.01
        arrived = None
        while not self._take(arrived):
            if self._spooled_call not in (None, arrived):
                arrived = self._await_spooled()
            if time.monotonic() > deadline or self._is_over.wait(pause):
                raise CannotResumeError(
                    f"Another entry has been continuing the conversation of the run {self._run_id!r} for "
                    f"{MAX_WAIT_S:g} s. Try again when it has ended."
                )
            pause = min(pause * 2, _LONGEST_POLL_S)
        threading.Thread(target=self._keep, name="runfold-conversation", daemon=True).start()
        self._entry.append(Kind.HEARTBEAT)  # It lies behind their events in the run's partition.

    def _await_spooled(self) -> str | None:
        """Returns the spooled call once the log has its end. An application that takes the run over does not wait."""
        deadline, entry = time.monotonic() + SPOOL_WAIT_S, self._entry.entry
        while not entry.takes_over or entry.causes:
            call = self._tool_context.runtime.folded(self._run_id).run.streams.get(self._spooled_call or "")
            if call and any(fact.kind == Kind.CALL_CLOSED for fact in call.facts):
                break
            if time.monotonic() > deadline or self._is_over.wait(_LONGEST_POLL_S):
                raise CannotResumeError(
                    f"The last turn of the run {self._run_id!r} has not reached the log, and is probably in another "
                    "machine's spool. Nothing was sent. Try again later, or enter the run with takes_over=True to go "
                    "on without that turn."
                )
        return self._spooled_call

    def _take(self, arrived: str | None) -> bool:
        authority, folder = self._tool_context.authority, self._tool_context.folder
        with self._lock:
            if self._is_over.is_set():
                return False
            if not self._holder:
                self._holder, self._stop_living = liveness.hold(folder)
            self._renewed_at = clocks()
            with authority.transaction(writes=True, synced=False) as (db, now):
                db.execute(leases.delete().where(leases.c.held_until < now - _LEFT_OVER_US))
                ours = {"entry_id": self._entry.id, "holder": self._holder, "held_until": now + int(LEASE_S * 1e6)}
                insert = authority.database.insert(leases).values(run=self._name, **ours).on_conflict_do_nothing()
                if db.execute(insert.returning(leases.c.run)).first():
                    return True
                if (held := db.execute(leases.select().filter_by(run=self._name).with_for_update()).first()) is None:
                    return False
                is_spooled = held.holder == _SPOOLED
                if is_spooled and held.entry_id != arrived:
                    self._spooled_call = held.entry_id
                    return False
                if is_spooled or held.held_until < now or liveness.is_alive(folder, held.holder) is False:
                    db.execute(leases.update().filter_by(run=self._name).values(ours))
                    self.lapsed_entry = entry_of(held.entry_id)
                    return True
        if held.entry_id == self._entry.id:
            raise WorkflowError("This entry is already continuing the run's conversation, and cannot do so twice.")
        return False

    def _keep(self) -> None:
        while not self._is_released.wait(LEASE_S / 5):
            with contextlib.suppress(DatabaseError):
                self._renew()

    def check(self) -> None:
        """Raises if another entry has taken the lease, as when this process was frozen."""
        if self._is_older_than(1 / 2) and not self._renew():
            raise WorkflowError(
                f"This entry was silent for over {LEASE_S:g} s, and another has continued the conversation of the run "
                f"{self._run_id!r}. This one stops here."
            )

    def release(self) -> None:
        """Lets go, once the log of record has what the next holder must see. Else the row says what it lacks."""
        try:
            with self._lock, contextlib.suppress(DatabaseError):
                self._is_over.set()
                if self._holder:
                    self._let_go()
        finally:
            self._is_released.set()
            if self._holder:
                self._stop_living()

    def _let_go(self) -> None:
        turns: list[Turn] = []
        try:
            self._tool_context.runtime.make_durable("Ending a turn")
        except LogError:
            turns = list(self._entry.latest_turns())
        with self._tool_context.authority.transaction(writes=True, synced=False) as (db, now):
            if turns:
                spooled = {"holder": _SPOOLED, "entry_id": turns[-1].stream_id, "held_until": now}
                db.execute(leases.update().where(self._own).values(spooled))
            else:
                db.execute(leases.delete().where(self._own))
