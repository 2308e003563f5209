"""Groups appends in memory and commits them from one thread, so that recording never waits for the disk."""

import contextlib
import itertools
import logging
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Final, NamedTuple, cast

from runfold.log.local.gaps import could_undo_completion, could_vanish, gap_in
from runfold.log.local.log import LocalLog
from runfold.log.local.spool import Spool, SpoolFullError
from runfold.log.local.unconfirmed import UnconfirmedEvents
from runfold.log.records import EventBatch, LogError, RunKey
from runfold.schemas.kinds import KindRole, kinds_with
from runfold.util.process import idle_for_ever

logger: Final = logging.getLogger("runfold")

GROUP_S: Final = 0.08
"""How long an event may wait for others. With the commit itself, a kill -9 loses at most the last 100 ms."""

MAX_HELD_BYTES: Final = 64 << 20
"""While the log cannot be written, this much is kept for another try. Beyond it the oldest events are lost."""

_RETRY_S: Final = 0.5
_MAX_HELD_GAPS: Final = 100_000
_QUIET_S: Final = 60.0
"""Losses that are less than this apart are reported once."""

_AWAITED: Final = kinds_with(KindRole.AWAITED)
_lost_when_put: Final[ContextVar[int | None]] = ContextVar("runfold_lost_when_put", default=None)


def pause_after(cpu_s: float, least_s: float) -> float:
    """Returns the pause before failed work is tried again, so that the tries take 0.5 % of a core, up to a minute."""
    return min(max(cpu_s * 200, least_s), 60.0)


class _CommitRequest:
    """A request that everything put so far be committed."""

    def __init__(self, synced: bool, deferred_of: Collection[str] | None = None) -> None:
        self.synced, self.deferred_of = synced, deferred_of
        self.error: LogError | None = None
        self.answered = threading.Lock()
        self.answered.acquire()


class _Deferred(NamedTuple):
    due_at: float
    run_id: str
    work: Callable[[], None]


class Writer:
    """Commits events to the local log.

    `put` takes no lock, so it may be called from a finalizer or a signal handler.
    """

    def __init__(self, log: LocalLog, on_commit: Callable[[], None], *, starts_on_use: bool = False) -> None:
        self._log, self._on_commit = log, on_commit
        self._unconfirmed = UnconfirmedEvents(log)
        self.lost = 0
        """How many events were given up."""
        self.loss: str | None = None
        """Why the latest of them was."""
        self._lost_at = -_QUIET_S
        self._gaps: dict[str, RunKey] = {}
        """Runs that lost events while the log could not be written, or with its file."""
        self.error: LogError | None = None
        """Why the latest commit failed, if it did."""
        self._retry_s = _RETRY_S
        self._arrived: deque[EventBatch] = deque()
        self._held: deque[EventBatch] = deque()
        self._deferred: deque[_Deferred] = deque()
        self._requests: queue.SimpleQueue[_CommitRequest | None] = queue.SimpleQueue()
        self._idle = True
        self._stopping = self._is_disowned = False
        self._thread: threading.Thread | None = None
        self._unstarted = threading.Lock()
        """Whoever gets it starts the thread, or does its work. Nobody waits for it in `put`."""
        if not starts_on_use:
            self._start()

    def _start(self) -> None:
        if self._thread is None and self._unstarted.acquire(blocking=False):
            # Not `start_daemon`: `commit` must know the thread from its first instruction, for a finalizer's sake.
            self._thread = threading.Thread(target=self._work, name="runfold-writer", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # The interpreter is exiting.
                self._thread = None
            finally:
                self._unstarted.release()

    def successor_in_child(self) -> "Writer":
        """Returns the writer for a forked child.

        What is buffered is the parent's to write. Under gevent this one's thread is a greenlet, and lives on.
        """
        self._is_disowned = True
        return Writer(self._log, self._on_commit, starts_on_use=True)

    @property
    def end(self) -> int:
        """Returns the log's end after this writer's latest commit, or 0 if it has made none to the present file."""
        return self._unconfirmed.end.offset

    def put(self, batch: EventBatch) -> None:
        if not _AWAITED.isdisjoint(batch.kinds):
            _lost_when_put.set(self.lost)
        self._arrived.append(batch)
        self._wake()

    def lost_before_awaited(self) -> int:
        """Returns `lost` as it was before the caller put its latest entry, intent or decision, which may be dropped by
        now.
        """
        lost = _lost_when_put.get()
        _lost_when_put.set(None)
        return self.lost if lost is None else min(lost, self.lost)

    def defer(self, run_id: str, work: Callable[[], None]) -> None:
        """Has `work`, which may `put` and must not raise, done within `GROUP_S`, or before the run's next commit.

        Other runs' commits leave it alone. In a busy process they come so often that no deltas would be joined.
        """
        self._deferred.append(_Deferred(time.monotonic() + GROUP_S, run_id, work))
        self._wake()

    def _wake(self) -> None:
        if self._idle:
            self._idle = False
            self._requests.put(None)
            self._start()

    @property
    def buffered(self) -> int:
        """Returns how many events are only in memory."""
        return sum(len(batch.values) for batch in (*self._arrived.copy(), *self._held.copy()))

    def owes_gap(self, run_id: str) -> bool:
        """Returns whether the run has lost events, and the log does not show it yet."""
        return run_id in self._gaps

    def commit(
        self,
        timeout: float,
        *,
        synced: bool = False,
        verified: bool = False,
        deferred_of: Collection[str] | None = None,
    ) -> None:
        """Returns once all that was put is in the log, and raises LogError as soon as that fails.

        It does all deferred work first, or only that of the runs in `deferred_of` and of those that have put events.
        If `verified`, `lost` then also counts the earlier commits that have gone with the log's file.
        """
        is_due = self._deferred or self._arrived or self._held or self.error or synced or not self._idle
        if not (is_due or (verified and self.is_exposed())):
            return
        if threading.current_thread() is self._thread:  # A finalizer may run anywhere, even here.
            raise LogError("The log's own thread cannot wait for the log.")
        if self._stopping:
            raise LogError(f"The log {self._log.file.path} has been closed.")
        request = _CommitRequest(synced, deferred_of)
        self._requests.put(request)
        self._start()
        if self._thread is None and self._unstarted.acquire(blocking=False):
            try:
                self._take_turn()
            finally:
                self._unstarted.release()
        if not request.answered.acquire(timeout=max(timeout, 0)):
            raise LogError(f"The log {self._log.file.path} took no write within {timeout:g} s.")
        if request.error:
            raise LogError(str(request.error))

    def is_exposed(self) -> bool:
        """Returns whether the file may have taken commits with it."""
        end = self._unconfirmed.end
        with contextlib.suppress(LogError):
            if not end.offset or self._log.file.inodes.is_gone():
                return bool(end.offset and self._unconfirmed)
            return not end.is_reached_by(self._log.head())
        return True

    def stop(self) -> None:
        """Stops the thread, after one last try to commit."""
        self._stopping = True
        self._requests.put(_CommitRequest(synced=False))
        if self._thread is not None:
            self._thread.join(1)

    def _work(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        """Waits for work and commits it. Returns whether there will be another turn."""
        requests = self._await_turn()
        if self._is_disowned:
            idle_for_ever()
        stopping = self._stopping
        self._do_deferred(requests)
        self._write(synced=any(request.synced for request in requests), is_asked=bool(requests))
        self._idle = not (self._held or self._gaps)
        if self._arrived or self._deferred:  # They came while `_idle` was false, so nobody woke this thread.
            self._wake()
        for request in requests:
            request.error = self.error
            request.answered.release()
        return not stopping

    def _await_turn(self) -> list[_CommitRequest]:
        """Waits for a request, or until the first event that arrived has waited long enough."""
        deadline = time.monotonic() + self._retry_s if self._held or self._gaps or self._unconfirmed else math.inf
        deadline = min(deadline, self._deferred[0].due_at) if self._deferred else deadline
        requests: list[_CommitRequest] = []
        try:
            while True:
                wait = 0 if requests else None if deadline == math.inf else max(deadline - time.monotonic(), 0)
                if request := self._requests.get(timeout=wait):
                    requests.append(request)
                else:
                    deadline = min(deadline, time.monotonic() + GROUP_S)
        except queue.Empty:
            return requests

    def _do_deferred(self, requests: list[_CommitRequest]) -> None:
        if not (waiting := self._deferred):
            return
        is_all_due = not requests or waiting[0].due_at <= time.monotonic()
        is_all_due |= any(request.deferred_of is None for request in requests)
        run_ids = {run_id for request in requests for run_id in request.deferred_of or ()}
        run_ids.update(batch.owner.run_id for batch in self._arrived.copy())
        later = []
        for _ in range(len(waiting)):
            if is_all_due or waiting[0].run_id in run_ids:
                waiting[0].work()
            else:
                later.append(waiting[0])
            waiting.popleft()
        waiting.extendleft(reversed(later))

    def _write(self, *, synced: bool, is_asked: bool) -> None:
        groups: dict[RunKey, EventBatch] = {}
        for _ in range(len(self._arrived)):
            owner, kinds, values = self._arrived[0]
            if (group := groups.get(owner)) is None:
                self._held.append(group := groups.setdefault(owner, EventBatch(owner, [], [])))
            group.kinds.extend(kinds)
            group.values.extend(values)
            self._arrived.popleft()
        self._unconfirmed.drop_settled()
        is_due = self._held or self._gaps or self.error or synced
        if not (is_due or ((is_asked or self._unconfirmed) and self.is_exposed())):
            return
        began = time.thread_time()
        try:
            # After a failure it starts small, so that a try on a full disk does not compress all that is held.
            most = 1 if self.error else sys.maxsize
            while self._write_oldest(most, synced=synced):
                most *= 2
        except Exception as error:
            self._keep_for_retry(error if isinstance(error, LogError) else LogError(f"The log failed: {error!r}"))
            self._retry_s = pause_after(time.thread_time() - began, _RETRY_S)
            return
        if self.error:
            logger.warning("The log can be written again. Events lost so far: %d.", self.lost)
        self.error, self._retry_s = None, _RETRY_S

    def _write_oldest(self, most: int, *, synced: bool) -> bool:
        """Commits that many gaps and batches. Returns whether more are held."""
        head = self._log.head()
        self._mark_lost(*self._unconfirmed.lost_by(head))
        owners = list(itertools.islice(self._gaps.values(), most))
        held = list(itertools.islice(self._held, most - len(owners)))
        batches = [*map(gap_in, owners), *held]
        try:
            end = self._log.append(batches, synced=synced)
        except SpoolFullError as error:
            end = cast(Spool, self._log).drop(batches)
            self._count_lost(sum(len(batch.values) for batch in held), error)
        self._unconfirmed.add(batches, head._replace(offset=end))
        for owner in owners:
            del self._gaps[owner.run_id]
        for _ in held:
            self._held.popleft()
        try:
            self._on_commit()
        except Exception:  # The events are safe, and later ones need this thread.
            logger.exception("The log was written, but its reader could not be told.")
        return bool(self._held or self._gaps)

    def _mark_lost(self, owners: list[RunKey], count: int) -> None:
        if owners or count:
            self._gaps.update((owner.run_id, owner) for owner in owners)
            self._count_lost(count, LogError(f"The log {self._log.file.path} was deleted, replaced or cut back."))

    def _count_lost(self, count: int, error: LogError) -> None:
        self.loss = str(error)
        self.lost += count
        if time.monotonic() - self._lost_at >= _QUIET_S:
            logger.error("Events are being lost, and their runs will show a gap. %s", error)
        self._lost_at = time.monotonic()

    def _keep_for_retry(self, error: LogError) -> None:
        if not self.error:
            logger.warning("%s Events wait in memory, up to %d MiB.", error, MAX_HELD_BYTES >> 20)
        self.error = error
        size = sum(sum(map(len, batch.values)) for batch in self._held)
        while size > MAX_HELD_BYTES:
            owner, kinds, values = batch = self._held.popleft()
            size -= sum(map(len, values))
            if could_vanish(kinds) if len(self._gaps) < _MAX_HELD_GAPS else could_undo_completion(batch):
                self._gaps[owner.run_id] = owner
            self._count_lost(len(values), error)
