"""One reader of each partition's tail for all the followers in a process. It sorts records by key, and decodes none."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from runfold.consumers.retention.hidden_runs import HiddenRuns
from runfold.log.control import Controls
from runfold.log.feeds import Fetched
from runfold.log.offset_log import OffsetLog, Place, Stretch
from runfold.log.records import LogError
from runfold.util.process import start_daemon

WINDOW_BYTES: Final = 8 << 20
"""How much of a partition's latest records is kept. Followers have no queues, so a slow one costs no more."""

_RECORD_BYTES: Final = 250
"""What holding a record costs, besides its value."""
_FARTHEST_START: Final = 10_000
"""A new tail starts at most this many offsets before the end, since its window would not hold more."""
_IDLE_S: Final = 30.0


@dataclass(eq=False)
class Watch:
    """One follower's place in a tail."""

    key: bytes
    offset: int
    wake: Callable[[], None]
    has_missed: bool = False
    """Whether a record left the window before it was taken."""


class PartitionTail:
    """Reads on a thread of its own, until the log fails or changes, or nobody has watched it for a while."""

    def __init__(self, log: OffsetLog, partition: int, start: int) -> None:
        self.start = start
        """It holds every record from here on."""
        self._reached = -1
        self.has_stopped = False
        self._error: LogError | None = None
        self._window: deque[Fetched] = deque()
        self._by_key: dict[bytes | None, deque[Fetched]] = {}
        self._size = 0
        self._watches: dict[bytes | None, set[Watch]] = {}
        self._watched_at = time.monotonic()
        self._moved = threading.Condition()
        if not start_daemon("runfold-partition", lambda: self._read(log, partition)):
            raise LogError("No thread could be started to follow the log.")

    def _read(self, log: OffsetLog, partition: int) -> None:
        try:
            with contextlib.closing(log.read(partition, self.start)) as stretches:
                for stretch in stretches:
                    with self._moved:
                        if self._watches:
                            self._watched_at = time.monotonic()
                        if self.has_stopped or time.monotonic() - self._watched_at > _IDLE_S:
                            return self.stop()
                        self._add(stretch)
        except LogError as error:
            self._error = error
        finally:
            self.stop()

    def _add(self, stretch: Stretch) -> None:
        for record in stretch.records:
            self._window.append(record)
            self._by_key.setdefault(record.key, deque()).append(record)
            self._size += len(record.value or b"") + _RECORD_BYTES
        while self._size > WINDOW_BYTES:
            self._drop_oldest()
        self._reached = stretch.reached
        self._moved.notify_all()
        for key in {record.key for record in stretch.records}:
            for watch in self._watches.get(key, ()):
                watch.wake()

    def _drop_oldest(self) -> None:
        record = self._window.popleft()
        (of_key := self._by_key[record.key]).popleft()
        if not of_key:
            del self._by_key[record.key]
        self._size, self.start = self._size - len(record.value or b"") - _RECORD_BYTES, record.offset + 1
        for watch in self._watches.get(record.key, ()):
            watch.has_missed |= watch.offset <= record.offset

    def add_watch(self, watch: Watch) -> bool:
        """Returns False, and adds nothing, if the watch's offset lies before the window."""
        with self._moved:
            if watch.offset < self.start and not self.has_stopped:
                return False
            self._watches.setdefault(watch.key, set()).add(watch)
            return True

    def remove_watch(self, watch: Watch) -> None:
        with self._moved:
            (watches := self._watches.get(watch.key, set())).discard(watch)
            if not watches:
                self._watches.pop(watch.key, None)

    def has_reached(self, offset: int, timeout: float) -> bool:
        """Waits until it has read up to the offset, or has stopped, and returns whether it has."""
        with self._moved:
            self._moved.wait_for(lambda: self._reached >= offset or self.has_stopped, timeout)
            return self._reached >= offset or self.has_stopped

    def take(self, watch: Watch) -> list[Fetched] | None:
        """Returns the watch's new records, or None if it has missed some. Raises LogError once the tail has stopped."""
        with self._moved:
            if self.has_stopped:
                raise LogError(str(self._error or "The log's tail is no longer read."))
            if watch.has_missed:
                return None
            latest = reversed(self._by_key.get(watch.key, ()))
            records = list(itertools.takewhile(lambda record: record.offset >= watch.offset, latest))
            watch.offset = max(watch.offset, self._reached)
            return records[::-1]

    def stop(self) -> None:
        with self._moved:
            self.has_stopped = True
            self._window.clear()
            self._by_key.clear()
            self._moved.notify_all()
            for watch in itertools.chain.from_iterable(self._watches.values()):
                watch.wake()


class Tails:
    """What a ledger's followers share. Nothing is opened before the first."""

    def __init__(self, open_log: Callable[[], OffsetLog], controls: Controls) -> None:
        self._open_log, self._controls = open_log, controls
        self._lock = threading.RLock()
        self._log: OffsetLog | None = None
        self._hidden: HiddenRuns | None = None
        self._tails: dict[tuple[str, int], PartitionTail] = {}
        self._is_closed = False

    @property
    def log(self) -> OffsetLog:
        with self._lock:
            if self._is_closed:
                raise LogError("The ledger is closed.")
            self._log = self._log or self._open_log()
            return self._log

    @property
    def hidden(self) -> HiddenRuns:
        with self._lock:
            self._hidden = self._hidden or HiddenRuns(self._controls)
            return self._hidden

    def tail_of(self, place: Place, start: int) -> PartitionTail:
        """Returns the partition's tail. A new one begins at `start`, unless that is far from the end."""
        with self._lock:
            tail = self._tails.get(place[:2])
            if tail is None or tail.has_stopped:
                start = max(start, place.end - _FARTHEST_START)
                tail = self._tails[place[:2]] = PartitionTail(self.log, place.partition, start)
            return tail

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for tail in self._tails.values():
            tail.stop()
        if self._log is not None:
            self._log.close()

    def successor_in_child(self) -> "Tails":
        """Returns the tails for a forked child, which has none of the parent's threads."""
        self._is_closed = True
        if self._log is not None:
            self._log.disown()
        successor = Tails(self._open_log, self._controls)
        successor._hidden = self._hidden
        return successor
