"""The Kafka backend: Kafka is the log of record, the local log is its spool, and workers fold it.

aiokafka is slow to import, so the modules that need it are loaded on first use, and by the relay's thread if possible.
"""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Final

from runfold.consumers.decoder import Record
from runfold.log.control import ControlLog, LogName
from runfold.log.feeds import Feed, FeedOptions
from runfold.log.kafka.loop import LoopThread
from runfold.log.local.spool import Spool
from runfold.log.offset_log import OffsetLog
from runfold.log.records import LogError, LogPosition
from runfold.projections.authority.restore import UnfoldedEvents
from runfold.projections.store.writer import Store
from runfold.schemas.decoding import Decoder, SchemaLookup
from runfold.settings import Settings

if TYPE_CHECKING:
    from runfold.log.kafka.relay import Relay
    from runfold.runtime.kafka_tail import Tail

_SPOOL_POLL_S: Final = 0.02
"""Our own relay says when it has sent something. Another process's cannot."""


class KafkaBackend:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.log = Spool(settings.dir / f"spool-{settings.topic_prefix}.db", settings.spool_max_mb)
        self._settings, self._store = settings, store
        self._is_closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._importing = threading.RLock()  # A child would wait for ever on a module that was half imported.
        self._thread: LoopThread | None = None
        self._readers: set[LoopThread] = set()
        self._relay: Relay | None = None
        self._tail: Tail | None = None
        self._failure: str | None = None
        self._wakeup = asyncio.Event()
        self._sent = threading.Event()
        self._began = time.time()
        self._answered = LogPosition("", 0)
        """`undelivered` has accounted for the offsets before this one."""

    def committed(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            if self._thread is None:
                try:
                    self._thread = LoopThread("runfold-relay")
                except (RuntimeError, OSError) as error:
                    self._failure = f"The relay could not start: {error}."
                    return
                self._failure = None
                self._thread.submit(self._run_relay())
            self._thread.call_soon(self._wakeup.set)

    async def _run_relay(self) -> None:
        try:
            with self._importing:
                from runfold.log.kafka.relay import Relay
            self._relay = Relay(self._settings, self.log, self._wakeup, self._announce)
            await self._relay.run()
        except Exception as error:
            self._failure = f"The relay could not start: {error!r}."

    def _announce(self) -> None:
        sent, self._sent = self._sent, threading.Event()
        sent.set()

    def undelivered(self, end: int, deadline: float) -> tuple[int, str | None]:
        """Waits for the relay, as `Backend.undelivered` says.

        A ledger that wrote nothing waits for what it found in the spool.
        """
        try:
            if not self.log.file.path.exists() and self.log.settled.get(self._answered.log, 0) >= end:
                return 0, None
            return self._await_delivery(end or self.log.end(), deadline)
        except LogError as error:
            return max(end - self._answered.offset, 0), str(error)

    def _await_delivery(self, end: int, deadline: float) -> tuple[int, str | None]:
        """Returns how many events Kafka lacks by the deadline, and why.

        A refused event is reported once, so that it does not stop every later consequential run.
        """
        name = self.log.head().log
        unanswered = range(self._answered.offset if self._answered.log == name else 0, end)
        while True:
            sent, backlog = self._sent, self.log.backlog()
            if not LogPosition(name, end).is_reached_by(self.log.head()):
                return max(len(unanswered), 1), f"The spool {self.log.file.path} was deleted, replaced or cut back."
            if self._thread is None and (backlog or self.log.next_refused(0)):
                self.committed()
            remaining = deadline - time.monotonic()
            is_hopeless = self._failure or self._is_closed or (self._relay and self._relay.outage.is_denied)
            if backlog.start >= end or remaining <= 0 or is_hopeless:
                break
            if self._settings.kafka_linger and self._thread and self._relay:
                self._thread.call_soon(functools.partial(self._relay.hurry, end))
            sent.wait(min(remaining, _SPOOL_POLL_S))
        refused, cause = self.log.refusals(unanswered, self._began)
        self._answered = LogPosition(name, max(unanswered.start, min(end, backlog.start)))
        if waiting := max(end - backlog.start, 0):
            cause = self._failure or (self._relay.outage.cause if self._relay else None)
            cause = cause or f"Kafka at {self._settings.kafka} has not acknowledged them yet."
        return waiting + refused, cause

    def await_folded(self, run_id: str, deadline: float) -> None:
        if (acknowledgement := self.log.acknowledgement()) is None:
            return
        with self._importing:
            from runfold.runtime.kafka_wait import FoldWaiter
        FoldWaiter(self._settings, self._store, self.log, run_id, acknowledgement).wait(deadline)

    def refresh(self) -> None:
        """Starts the relay for what a dead process left in the spool. Workers do the folding."""
        if self._thread is None and self.log.file.path.exists():
            with contextlib.suppress(LogError):
                if self.log.backlog():
                    self.committed()

    def catch_up(self, operation_id: str) -> Mapping[str, UnfoldedEvents]:
        with self._importing:
            from runfold.runtime.kafka_tail import Tail

            if self._is_closed:
                raise LogError("The ledger is closed.")
            tail = self._tail = self._tail or Tail(self._settings, self._store.database, self.decoder())
        return tail.catch_up(operation_id)

    def restore_claims(self) -> bool:
        """Returns False, because with Kafka no write is claimed in SQLite."""
        return False

    def decoder(self, first: SchemaLookup | None = None) -> Decoder:
        with self._importing:
            from runfold.log.kafka.schemas import SchemaTopic
        return Decoder(first, SchemaTopic(self._settings))

    def control_log(self, name: LogName = "control") -> ControlLog:
        with self._importing:
            from runfold.log.kafka.control import ControlTopic
        return ControlTopic(self._settings, name)

    def feed(self, options: FeedOptions) -> Feed:
        with self._importing:
            from runfold.log.kafka.feed import KafkaFeed
        return KafkaFeed(self._settings, options)

    def offset_log(self) -> OffsetLog:
        with self._importing:
            from runfold.log.kafka.offset_log import KafkaOffsetLog
        return KafkaOffsetLog(self._settings)

    def read(self, *, from_start: bool, follow: bool) -> Iterator[Record]:
        with self._importing:
            from runfold.log.kafka.reader import scan
            from runfold.log.kafka.topics import ensure_topics
        batches = scan(self._settings, "events", from_start=from_start, follow=follow)

        async def next_batch() -> list[Record] | None:
            return await anext(batches, None)

        with LoopThread("runfold-reader") as loop:
            self._readers.add(loop)
            try:
                loop.submit(ensure_topics(self._settings, ["events"])).result()
                while loop in self._readers and (records := loop.submit(next_batch()).result()) is not None:
                    yield from records
            finally:
                self._readers.discard(loop)

    def is_damaged(self, source: str, offset: int) -> bool:
        return False

    def fetch(self, source: str, partition: int, offsets: Sequence[int]) -> Sequence[Record]:
        if source != self._settings.topic("events"):
            return []
        with self._importing:
            from runfold.log.kafka.reader import records_at
        with LoopThread("runfold-reader") as loop:
            found: list[Record] = loop.submit(records_at(self._settings, "events", partition, offsets)).result()
            return found

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._readers.clear()
        if self._tail is not None:
            self._tail.disconnect()
        if self._thread is not None:
            self._thread.stop()
        self.log.file.close()

    def before_fork(self) -> None:
        self._importing.acquire()
        self.log.file.before_fork()

    def after_fork(self, *, in_child: bool) -> None:
        self.log.file.after_fork(in_child=in_child)
        if not in_child:
            self._importing.release()
            return
        for loop in filter(None, (self._thread, self._tail.loop if self._tail else None, *self._readers)):
            loop.disown(self._tail)
        self._start_afresh()
