"""One pass over a run's events: what is folded by the run's own offsets, and then the tail of its partition.

It folds the tail itself, as a worker will. So it needs no worker, and holds each event to the run's tenant and terms.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa

from runfold.consumers.decoder import Record, RecordDecoder
from runfold.consumers.retention.removed import drop_pruned
from runfold.log.offset_log import Place
from runfold.projections.fold.calls import ExchangeState
from runfold.projections.fold.facts import RunFacts
from runfold.projections.fold.status import RunStatus
from runfold.projections.store import tables
from runfold.projections.store.positions import Position, positions_of
from runfold.projections.store.removal import PRUNED_STREAM, pruned_among
from runfold.runtime.live.position import Tally
from runfold.runtime.live.tails import PartitionTail, Watch
from runfold.runtime.run_reader import Location, RunReader
from runfold.runtime.runtime import Runtime
from runfold.schemas import Entry, Event, Kind, ModelEvent, Reason, RunSnapshot, State
from runfold.schemas.vocabulary import BAD_STATES

_FINAL_STATES: Final = BAD_STATES | {State.COMPLETED}
_EXPIRE_AFTER_MS: Final = Entry(workflow="").expire_after_ms
_PAGE_EVENTS: Final = 200
_PIECE_BYTES: Final = 2 << 20
_TAIL_WAIT_S: Final = 0.5


class Located(NamedTuple):
    event: Event
    partition: int
    offset: int


class Judged(NamedTuple):
    status: RunStatus
    snapshot: RunSnapshot


class RunSource:
    """Gives a run's events in the log's order, some of them twice. Make another once it has fallen behind or raised.

    It fetches no increment whose events are all in `had`. Without `requests`, a stored `call_started` has no body.
    """

    def __init__(self, runtime: Runtime, run_id: str, had: Tally, wake: Callable[[], None], *, requests: bool) -> None:
        self._runtime, self._run_id, self._had, self._wants_requests = runtime, run_id, had, requests
        self._watch = Watch(run_id.encode(), 0, wake)
        self._tail: PartitionTail | None = None
        self._place = Place("", 0, 0)
        self._decoder = RecordDecoder(runtime.decoder(), "")
        self._run, self._stored_revision = RunFacts(run_id), 0
        self._closed_exchanges: dict[str, ExchangeState] = {}
        self._judged: Judged | None = None
        self.is_pruned = False
        self.is_current = False
        """Whether it has given all that the log held when it began."""

    @property
    def judged(self) -> Judged | None:
        """Returns what the fold says of all that was read, which may be more than was given. None before any event."""
        if self._judged is None and len(self._run.streams) > (PRUNED_STREAM in self._run.streams):
            status = RunStatus(self._run, self._closed_exchanges)
            self._judged = Judged(status, status.snapshot())
        return self._judged

    def pages(self, reader: Callable[[], RunReader] | None = None) -> Generator[list[Located], None, None]:
        """Yields pages, which may be empty, until it falls behind the tail. It does not wait for new events.

        `reader` must read the run's facts when it is called. Of what is folded, only its increments are given.
        """
        runtime = self._runtime
        runtime.refresh()
        self._place = place = runtime.tails.log.place_of(self._watch.key)
        folded = self._folded_position()  # Before the increments, so that they hold all that lies below it.
        start = 0 if folded is None or self._is_of_earlier_topic(folded) else folded.resume
        yield from self._stored(reader() if reader else runtime.reader(self._run_id))
        self._watch.offset, self._tail = start, (tail := runtime.tails.tail_of(place, start))
        try:
            yield from self._join(tail)
            while not tail.has_reached(place.end, _TAIL_WAIT_S):
                yield []
            if folded and start and self._is_of_earlier_topic(folded):  # From here on the tail would notice.
                return
            while (records := tail.take(self._watch)) is not None:
                page, self.is_current = self._folded(records), True
                yield page
        finally:
            self.close()

    def _folded_position(self) -> Position | None:
        with self._runtime.database.reading() as connection:
            return positions_of(connection, self._place.source).get(self._place.partition, (None, 0))[0]

    def _is_of_earlier_topic(self, folded: Position) -> bool:
        return self._runtime.tails.log.differs(self._place.partition, folded.offset - 1, folded.checksum)

    def _stored(self, reader: RunReader) -> Iterator[list[Located]]:
        self._run = reader.run
        self._stored_revision = self._run.revision
        if not self._run.streams:
            with self._runtime.database.reading() as connection:
                for gap in pruned_among(connection, [self._run_id]).values():
                    self._run.add(gap)
                    self.is_pruned = True
        locations = [
            (increment, place)
            for increment in reader.increments
            if not all(self._had.has_all(each.id, *span) for each in increment.streams.values() for span in each.spans)
            for place in range(len(increment.offsets))
        ]
        fetched = reader.fetch((each for each in locations if self._request_at(each) is None), _PIECE_BYTES)
        page: list[Located] = []
        size = 0
        for increment, place in locations:
            if (event := self._request_at((increment, place))) is None and (found := next(fetched)):
                event, size = found.event, size + len(found.record.value or b"")
            if event is not None:
                page.append(Located(event, increment.partition, increment.offsets[place]))
            if len(page) >= _PAGE_EVENTS or size >= _PIECE_BYTES:
                yield page
                page, size = [], 0
        yield page

    def _request_at(self, location: Location) -> Event | None:
        """Returns a `call_started` made from its fact, if its body is not wanted. Bodies are most of a run's bytes."""
        if self._wants_requests or (found := location[0].facts_by_place.get(location[1])) is None:
            return None
        stream_id, fact = found
        if fact.kind != Kind.CALL_STARTED:
            return None
        return ModelEvent(self._run_id, stream_id, fact.seq, fact.kind, fact.at, None, None, fact.detail)

    def _join(self, tail: PartitionTail) -> Iterator[list[Located]]:
        """Watches the tail. What is unfolded and older than its window, as when no worker runs, is read here first."""
        watch = self._watch
        with contextlib.closing(self._runtime.tails.log.read(self._place.partition, watch.offset)) as stretches:
            while not tail.add_watch(watch):
                records, reached = next(stretches)
                watch.offset = max(watch.offset, reached)
                yield self._folded([record for record in records if record.key == watch.key])

    def _folded(self, records: Sequence[Record]) -> list[Located]:
        if not records:
            return []
        partition, run = self._place.partition, self._run
        read = self._decoder.read(partition, run, records)
        if gap := run.streams.get(PRUNED_STREAM):
            drop_pruned(read, gap)
        increment = run.apply(read.events, read.offsets)
        if not (increment.only_deltas and self._judged and self._judged.snapshot.state == State.IN_PROGRESS):
            self._judged = None
        return list(map(Located, read.events, itertools.repeat(partition), read.offsets))

    def has_events_elsewhere(self) -> bool:
        """Returns whether a worker has folded events that the tail did not show, as from a wrong partitioner."""
        column, (source, partition, _) = tables.increments.c, self._place
        query = sa.select(column.base_revision).where(
            column.run_id == self._run_id,
            column.base_revision >= self._stored_revision,
            sa.or_(column.source != source, column.partition != partition, column.base_revision >= self._run.revision),
        )
        with self._runtime.database.reading() as connection:
            return connection.execute(query.limit(1)).first() is not None

    def has_ended(self) -> bool:
        """Returns whether the run has a final state, and nobody is still writing to it.

        A run that failed or was cancelled never expires, so silence stands in for the end of a writer that died.
        """
        if (judged := self.judged) is None:
            return self.is_pruned
        status, evidence = judged.status, judged.status.evidence
        if status.state not in _FINAL_STATES:
            return False
        if status.reason == Reason.EXPIRED or not (evidence.unfinished() or evidence.lacks_events()):
            return True
        silence_ms = max((entry.expire_after_ms for entry in evidence.entries), default=_EXPIRE_AFTER_MS)
        return time.time_ns() // 1000 > status.updated_at + silence_ms * 1000

    def close(self) -> None:
        """Leaves the tail. Any thread may call it."""
        if self._tail is not None:
            self._tail.remove_watch(self._watch)

    def disown(self) -> None:
        self._tail = None
