"""Remembers the facts of the runs that tools were last called in, so that a call reads only what its run has gained."""

import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from runfold.log.records import LogError
from runfold.projections.fold.facts import RunFacts
from runfold.projections.store.increments import DAMAGE, add_stored
from runfold.runtime.live.position import Tally
from runfold.runtime.live.source import RunSource
from runfold.runtime.run_reader import DamagedRunError, RunReader, StoredIncrement, increments_of
from runfold.runtime.runtime import Runtime
from runfold.schemas import Detail, Event, Kind, Purpose

_REQUESTING_CALLS: Final = 8
_MAX_RUNS: Final = 1024
_MAX_STREAMS: Final = 50_000
"""Over all remembered runs. The run in use is kept whatever its size."""


class FoldedCalls(NamedTuple):
    reader: RunReader
    """It has all of the run's facts, and only the increments of the wanted calls."""
    unwanted: set[str]
    """All folded streams but the latest call, and the latest that asked for tools or are open."""
    digests: dict[str, str | None]
    """By a request's id, the digest of the arguments of the use that took it up."""


def is_call(detail: Detail | None) -> bool:
    request = detail and detail.request
    return bool(request and request.purpose not in (Purpose.OTHER, Purpose.EMBED, Purpose.UNREAD))


def events_to_end(runtime: Runtime, run_id: str, reader: Callable[[], RunReader]) -> Iterator[Event]:
    """Yields the reader's events, and then those that no worker has folded yet. Raises LogError."""
    timeout = runtime.settings.log_timeout
    deadline, remaining = time.monotonic() + timeout, runtime.flush(timeout, deferred_of=[run_id])
    if remaining.buffered or remaining.spooled:
        raise LogError(f"The run's model calls cannot be read. {remaining}")
    source = RunSource(runtime, run_id, Tally(), lambda: None, requests=False)
    with contextlib.closing(source.pages(reader)) as pages:
        while not source.is_current:
            if (page := next(pages, None)) is None or time.monotonic() > deadline:
                raise LogError("The run's model calls could not be read to the log's end.")
            yield from (event for event, _, _ in page)


class _RememberedRun:
    """It holds no content."""

    def __init__(self, run_id: str) -> None:
        self.lock, self.counted = threading.Lock(), 0
        self._clear(run_id)

    def _clear(self, run_id: str) -> None:
        self.facts = RunFacts(run_id)
        self._last: StoredIncrement | None = None
        self._increments: dict[str, list[StoredIncrement]] = {}
        self._latest: list[str] = []
        self._requesting: list[str] = []
        self._digests: dict[str, str | None] = {}

    def read(self, runtime: Runtime) -> FoldedCalls:
        run_id, streams = self.facts.run_id, self._catch_up(runtime).streams
        wanted = {*self._requesting, *self._latest[-1:]}
        wanted |= {each for each in self._latest if streams[each].facts[-1].kind != Kind.CALL_CLOSED}
        increments = {increment for each in wanted for increment in self._increments[each]}
        reader = runtime.reader(run_id)
        reader.run, reader.increments = self.facts.copy(), sorted(increments, key=lambda each: each.base_revision)
        return FoldedCalls(reader, streams.keys() - wanted, self._digests.copy())

    def _catch_up(self, runtime: Runtime) -> RunFacts:
        """Starts again if the last increment is no longer there, as after a rebuild, a restore or `forget`."""
        run_id, last = self.facts.run_id, self._last
        with runtime.database.reading() as connection:
            fresh = increments_of(connection, run_id, last.base_revision if last else 0)
            if last and not (fresh and _identity(fresh.pop(0)) == _identity(last)):
                self._clear(run_id)
                fresh = increments_of(connection, run_id)
        try:
            for increment in fresh:
                self._add(increment)
        except (*DAMAGE, DamagedRunError):
            self._clear(run_id)
            raise DamagedRunError(run_id) from None
        return self.facts

    def _add(self, increment: StoredIncrement) -> None:
        add_stored(self.facts, increment.facts)
        self._last, increment.content = increment, b""
        for stream_id, added in increment.streams.items():
            uses = (fact.detail.use for fact in added.facts if fact.kind == Kind.TOOL_PROPOSED)
            self._digests |= {use.request: use.digest for use in uses if use and use.request}
            self._increments.setdefault(stream_id, []).append(increment)
            facts = self.facts.streams[stream_id].facts
            if facts and is_call(facts[0].detail):
                self._latest = self._with(self._latest, stream_id)
                if any(fact.kind == Kind.TOOL_REQUEST for fact in facts):
                    self._requesting = self._with(self._requesting, stream_id)

    def _with(self, calls: list[str], call: str) -> list[str]:
        ordered = sorted(dict.fromkeys([*calls, call]), key=lambda each: self.facts.streams[each].first_at)
        return ordered[-_REQUESTING_CALLS:]


def _identity(increment: StoredIncrement) -> tuple[object, ...]:
    return increment.base_revision, increment.source, increment.partition, list(increment.offsets), increment.facts


class RecentCalls:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._lock, self._streams = runtime, threading.Lock(), 0
        self._runs: OrderedDict[str, _RememberedRun] = OrderedDict()

    def of(self, run_id: str) -> FoldedCalls:
        """Returns what is folded of the run now."""
        with self._lock:
            run = self._runs[run_id] = self._runs.get(run_id) or _RememberedRun(run_id)
            self._runs.move_to_end(run_id)
            self._streams += (size := len(run.facts.streams)) - run.counted
            run.counted = size
            while len(self._runs) > _MAX_RUNS or (self._streams > _MAX_STREAMS and len(self._runs) > 1):
                self._streams -= self._runs.popitem(last=False)[1].counted
        with run.lock:
            return run.read(self.runtime)
