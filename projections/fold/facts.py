"""What the fold keeps of a run, and `RunFacts.apply`, the one function that folds events into it.

For each stream it keeps which events it has seen, and a fact for each that bears on state. Facts only accumulate, and
merging them is a set union. An event's least offset is among them, so neither batching nor a redelivery can matter.
They hold no content. Everything else is derived from them (`status.py`).
"""

import bisect
import functools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Final, NamedTuple

from msgspec import Struct, structs

from runfold.projections.fold.content import TRACEBACK_KINDS, Content, pieces_of, tracebacks_in
from runfold.schemas import Detail, Event
from runfold.schemas.kinds import KindRole, kinds_with

_OUTPUT_KINDS: Final = kinds_with(KindRole.OUTPUT)
_CONTENT_KINDS: Final = kinds_with(KindRole.CONTENT)
_by_seq: Final = attrgetter("seq")


class Fact(Struct, array_like=True, frozen=True, gc=False):
    """An event that says more than its content, without that content. The order of these fields is stored."""

    seq: int
    kind: str
    at: int
    detail: Detail
    offset: int | None = None
    """Where the log first has it."""


class TimedFact(NamedTuple):
    """A fact with its stream. These sort by time, and the same way on every machine."""

    at: int
    stream_id: str
    seq: int
    fact: Fact


class StreamFacts(Struct, array_like=True, frozen=True, gc=False):
    """The facts of some events of one stream. The order of these fields is stored."""

    id: str
    spans: list[tuple[int, int]]
    """The seqs, as sorted ranges that do not touch. A range includes its start and not its stop."""
    first_at: int
    last_at: int
    first_output_at: int | None
    facts: list[Fact]
    last_offset: int | None = None

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def last_seq(self) -> int:
        return self.spans[-1][1] - 1

    @property
    def has_gap(self) -> bool:
        return len(self.spans) > 1 or self.spans[0][0] > 0

    def holds(self, seq: int) -> bool:
        place = bisect.bisect_right(self.spans, seq, key=lambda span: span[0])
        return place > 0 and seq < self.spans[place - 1][1]

    def is_continued_by(self, other: "StreamFacts") -> bool:
        """Returns whether `other` is just this stream's next deltas: no fact, no gap and no first output."""
        if other.facts or len(other.spans) > 1 or other.spans[0][0] != self.last_seq + 1:
            return False
        return other.first_at >= self.last_at and (other.first_output_at is None or self.first_output_at is not None)

    def merged(self, other: "StreamFacts") -> "StreamFacts":
        """Returns these facts together with those of other events of the same stream."""
        outputs = [at for at in (self.first_output_at, other.first_output_at) if at is not None]
        offsets = [offset for offset in (self.last_offset, other.last_offset) if offset is not None]
        return StreamFacts(
            self.id,
            _joined(sorted(self.spans + other.spans)),
            min(self.first_at, other.first_at),
            max(self.last_at, other.last_at),
            min(outputs, default=None),
            _in_order(self.facts, other.facts),
            max(offsets, default=None),
        )


Mark = tuple[int, str | None, str | None]
"""A step of an increment, and the run's state and reason from there on. A state of None has not been worked out."""


class Outline(Struct):
    """How an increment's records make the steps of a replay. See `outline.py`."""

    steps: list[int]
    """For each record: one, one for each frame of a joined event, or none for a repeat."""
    large: dict[int, int]
    """The KiB of content of the large records, by their place in the increment."""
    is_filtered: bool
    """Whether the run's tenant or terms may have taken something from its events."""
    marks: list[Mark]
    """Where the state changes. Before the first, it is what the increment before left."""


class Increment(Struct):
    """What one batch of events added to one run."""

    run_id: str
    base_revision: int
    """The run's revision before it."""
    offsets: Sequence[int]
    """The offsets of the run's records in the batch, so that the run can be replayed without a scan."""
    facts: list[StreamFacts]
    content: Content
    only_deltas: bool = False
    """Whether it holds nothing but the next deltas of streams that the run already had. This is not stored."""
    outline: Outline | None = None


class RunFacts(Struct, dict=True):
    """The fold's state: all that is known of one run, apart from its content."""

    run_id: str
    streams: dict[str, StreamFacts] = {}
    revision: int = 0
    """How many distinct events the facts stand for."""

    def apply(self, events: Sequence[Event], offsets: Sequence[int]) -> Increment:
        """Folds validated events into the run, in place, and returns what was new. Every fold goes through this.

        An event that the run already holds is skipped. Give the events in the log's order, each with its offset, so
        that one which is delivered twice keeps the lesser.
        """
        increment = Increment(self.run_id, self.revision, offsets, [], {}, only_deltas=True)
        for fresh, stream in self._unseen(events, offsets):
            known = self.streams.get(stream.id)
            increment.only_deltas = increment.only_deltas and known is not None and known.is_continued_by(stream)
            self.add(stream)
            increment.facts.append(stream)
            increment.content[stream.id] = pieces_of(fresh)
            if stream.facts and any(fact.kind in TRACEBACK_KINDS for fact in stream.facts):
                increment.content[stream.id][:0] = tracebacks_in(fresh)
        return increment

    def _unseen(self, events: Sequence[Event], offsets: Sequence[int]) -> Iterator[tuple[list[Event], StreamFacts]]:
        """Yields, once for each stream, the events that the run does not hold yet, in order, with their facts."""
        by_stream: dict[str, dict[int, int]] = {}
        for place, event in enumerate(events):
            if (group := by_stream.get(event.stream_id)) is None:
                group = by_stream[event.stream_id] = {}
            group.setdefault(event.seq, place)
        for stream_id, group in by_stream.items():
            seqs, known = sorted(group), self.streams.get(stream_id)
            if known is not None and seqs[0] <= known.last_seq:
                seqs = [seq for seq in seqs if not known.holds(seq)]
            if places := [group[seq] for seq in seqs]:
                fresh = [events[place] for place in places]
                yield fresh, facts_of(fresh, [offsets[place] for place in places])

    def add(self, stream: StreamFacts) -> None:
        """Adds, in place, facts that were folded earlier. The run must not hold their events yet."""
        known = self.streams.get(stream.id)
        self.streams[stream.id] = stream if known is None else known.merged(stream)
        self.revision += stream.count
        if stream.facts and "_statements" in self.__dict__:
            self._statements.update(_statements_in(stream))

    def copy(self) -> "RunFacts":
        """Returns facts that can be added to without changing these."""
        copy = RunFacts(self.run_id, self.streams.copy(), self.revision)
        copy.__dict__["_statements"] = self._statements.copy()
        return copy

    def streams_with_terms(self) -> Iterable[StreamFacts]:
        """Returns streams that show whose the run is and what content it may keep. Most runs need only a few."""
        tenants = {each.tenant for each in self._statements} - {None}
        if len(tenants) > 1 or not all(each.opens_stream for each in self._statements if each.tenant):
            return self.streams.values()
        return [self.streams[stream_id] for stream_id in self._statements.values()]

    @functools.cached_property
    def _statements(self) -> dict["_Statement", str]:
        """The id of one stream for each different statement. Once this has been asked for, `add` keeps it current."""
        return dict(pair for stream in self.streams.values() for pair in _statements_in(stream))


class _Statement(NamedTuple):
    """What one fact says of its run's tenant and content."""

    tenant: str | None
    opens_stream: bool
    limits: tuple[object, ...]


def _statements_in(stream: StreamFacts) -> Iterator[tuple[_Statement, str]]:
    for fact in stream.facts:
        if entry := fact.detail.entry:
            terms = entry.terms and (entry.terms.metadata_only, entry.terms.redacted)
            yield _Statement(entry.tenant, fact.seq == 0, (entry.capture, terms)), stream.id
        if (request := fact.detail.request) and request.redacting:
            yield _Statement(None, False, (request.errand,)), stream.id


def _in_order(facts: list[Fact], more: list[Fact]) -> list[Fact]:
    if not more:
        return facts
    return facts + more if not facts or facts[-1].seq < more[0].seq else sorted(facts + more, key=_by_seq)


def facts_of(events: list[Event], offsets: Sequence[int] | None = None) -> StreamFacts:
    """Returns the facts of distinct events of one stream, which must be in order."""
    first, last = events[0], events[-1]
    times = [event.at for event in events]
    unbroken = last.seq - first.seq + 1 == len(events)
    return StreamFacts(
        first.stream_id,
        [(first.seq, last.seq + 1)] if unbroken else _joined((event.seq, event.seq + 1) for event in events),
        min(times),
        max(times),
        min([event.at for event in events if event.kind in _OUTPUT_KINDS], default=None),
        [
            Fact(event.seq, event.kind, event.at, _without_content(event.detail), offsets[place] if offsets else None)
            for place, event in enumerate(events)
            if event.detail is not None and (event.kind not in _CONTENT_KINDS or event.detail.item is not None)
        ],
        max(offsets) if offsets else None,
    )


def _without_content(detail: Detail) -> Detail:
    return detail if detail.exact_text is None else structs.replace(detail, exact_text=None)


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in spans:
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        else:
            joined.append((start, stop))
    return joined
