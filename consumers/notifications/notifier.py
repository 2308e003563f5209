"""The thread that sends a ledger's notifications. Nothing else ever waits for the receiver, but `close`."""

import logging
import threading
import time
from typing import Final

import sqlalchemy as sa

from runfold.consumers.notifications.news import troubled_writes
from runfold.consumers.notifications.queue import Queue, now_in
from runfold.consumers.notifications.receiver import TIMEOUT_S, Receiver
from runfold.projections.store.database import Database
from runfold.projections.store.notification_tables import notifier
from runfold.projections.store.notifications import KEPT, KEPT_DAYS, queue
from runfold.schemas import RunfoldError
from runfold.settings import Settings
from runfold.util.process import start_daemon, turns

logger: Final = logging.getLogger("runfold")

LOOK_EVERY_S: Final = 1.0
DOUBT_GRACE_S: Final = 5.0
"""A write that reconciles within this time is not announced."""
CLOSE_S: Final = 3.0
"""The most that closing waits for the receiver."""

_KEEP_ON_EVERY_S: Final = 3600.0
_LEASE_POLL_S: Final = 0.05
_LAST_WRITE_S: Final = 0.5


class Notifier:
    """Creating one does no I/O. From then on, this process turns notifications on if it finds them off."""

    def __init__(self, settings: Settings, database: Database, every: float | None = None) -> None:
        self._settings, self._database, self._every = settings, database, every
        database.notifies_since = time.time_ns() // 1000
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets the thread and the lease, as a forked child must."""
        self._receiver = Receiver(self._settings)
        self._queue = Queue(self._database, self._receiver.digest, self._receiver.format.grouping)
        self._starting, self._closing = threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._is_wanted = False
        self._deadline = self._keep_on_at = 0.0
        self._queued: set[str] = set()
        """The troubled writes that are known to be in the queue."""
        self._trouble: str | None = None

    def start(self) -> None:
        if self._is_wanted:
            return
        with self._starting:
            if not (self._is_wanted or self._closing.is_set()):
                self._is_wanted = True
                self._thread = start_daemon("runfold-notifier", self._run)  # Without one, `close` will send.

    def close(self) -> None:
        """Sends what is queued, for up to `CLOSE_S`. The rest is left to the next process."""
        with self._starting:
            self._deadline = time.monotonic() + CLOSE_S
            self._closing.set()
        if self._thread is not None:
            self._thread.join(CLOSE_S)
            self._receiver.cut_off()
            self._thread.join(_LAST_WRITE_S)
        elif self._is_wanted:
            self._try_turn(is_last=True)

    def _run(self) -> None:
        for _ in turns(lambda: self._closing, self._every or LOOK_EVERY_S):
            self._try_turn(is_last=False)
        self._try_turn(is_last=True)

    def _try_turn(self, *, is_last: bool) -> None:
        try:
            self._look(is_last)
            self._send(is_last)
        except Exception as error:
            is_ours = isinstance(error, RunfoldError)
            self._report(str(error) if is_ours else f"The notifier raised {type(error).__name__}.", trace=not is_ours)

    def _look(self, is_last: bool) -> None:
        """Keeps notifications on, and queues the writes that are in trouble."""
        began, grace = time.time_ns() // 1000, 0 if is_last else round(DOUBT_GRACE_S * 1e6)
        with self._database.reading() as connection:
            since, now = connection.scalar(sa.select(notifier.c.since)), now_in(self._database, connection)
            earliest = max(since or self._database.notifies_since or 0, now - KEPT)
            writes = {each.id: each for each in troubled_writes(connection, now, grace, earliest)}
        if since is None or time.monotonic() >= self._keep_on_at:
            if dropped := self._queue.keep_on():
                logger.error("%d notifications could not be sent in %d days, and were dropped.", dropped, KEPT_DAYS)
            self._keep_on_at = time.monotonic() + _KEEP_ON_EVERY_S
        self._database.notifies_since = began  # If the database is lost, what it had announced is history.
        if new := [each for id, each in writes.items() if id not in self._queued]:
            with self._database.transaction(writes=True) as connection:
                queue(self._database, connection, *new)
        self._queued = set(writes)

    def _send(self, is_last: bool) -> None:
        """Sends until nothing is due or an attempt fails. A long backlog is interrupted to look for writes again."""
        deadline, tried = self._deadline if is_last else time.monotonic() + DOUBT_GRACE_S, set()
        while (left := deadline - time.monotonic()) > 0 and (is_last or not self._closing.is_set()):
            message, is_taken = self._queue.take(is_last=is_last)
            if message is None:
                if not (is_last and is_taken):
                    return
                time.sleep(_LEASE_POLL_S)
                continue
            failure = self._receiver.post(message, left if is_last else TIMEOUT_S)
            self._queue.finish(message, failure)
            self._report(failure and failure.error)
            if failure and (not failure.is_of_the_message or message.id in tried):
                return
            tried.add(message.id)

    def _report(self, trouble: str | None, *, trace: bool = False) -> None:
        if trouble and trouble != self._trouble:
            logger.warning("Notifications stay queued. %s See `runfold notifications list`.", trouble, exc_info=trace)
        elif self._trouble and not trouble:
            logger.info("Notifications are being delivered again.")
        self._trouble = trouble
