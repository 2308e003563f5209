"""A run's entries: which have ended and how, and which belong to a writer that has died."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from runfold.projections.fold.facts import Fact, RunFacts, StreamFacts, TimedFact
from runfold.projections.fold.order import Point, Timeline, end_of, entry_id_of, start_of
from runfold.schemas import Ending, Entry, Kind, Order, Purpose
from runfold.schemas.causes import Cause, CauseKind


@dataclass(slots=True)
class EntryState:
    """What the facts of one entry's stream say."""

    stream: StreamFacts
    entry: Entry | None
    order: Order | None
    closed: Fact | None
    is_dead: bool = False
    """Whether another entry has taken over from it."""

    @property
    def is_open(self) -> bool:
        return self.closed is None and not self.is_dead

    @property
    def ending(self) -> str | None:
        closing = self.closed.detail.closing if self.closed else None
        return closing.how if closing else None

    @property
    def raised(self) -> bool:
        return self.ending not in (None, Ending.RETURNED, Ending.SUSPENDED)

    @property
    def left(self) -> Point:
        closed = self.closed
        return Point(self.stream, max(closed.at, self.stream.first_at), closed.seq) if closed else end_of(self.stream)


@dataclass(slots=True)
class PastEntries:
    """The retired entries of a run. See `History`."""

    by_id: dict[str, EntryState] = field(default_factory=dict)
    reporters: dict[str, list[EntryState]] = field(default_factory=dict)
    """By the id of an entry, those that found its writer dead."""
    streams: dict[str, dict[str, StreamFacts]] = field(default_factory=dict)
    """The retired streams of every entry, active or not."""

    def add(self, entry_state: EntryState) -> None:
        self.by_id[entry_state.stream.id] = entry_state
        for name in entry_state.order.dead if entry_state.order else ():
            self.reporters.setdefault(name, []).append(entry_state)

    def after(self, active: list[EntryState]) -> Iterable[EntryState]:
        """Returns all the run's entries: the active ones and then these, the latest of each first."""
        return chain(reversed(active), reversed(self.by_id.values()))


def is_entered_after(
    entry_state: EntryState, entry_states: Iterable[EntryState], run: RunFacts, timeline: Timeline
) -> bool:
    """Returns whether another entry began after this one left, and is not a late part of it or a side request.

    A handler makes up for the application's own exception only if it was called for that entry's death.
    """
    is_own_raise = entry_state.raised and not _causes_of(entry_state, run)
    death = str(Cause(CauseKind.WRITER_DIED, entry_state.stream.id))

    def counts(later: EntryState) -> bool:
        if later is entry_state or later.entry is None:
            return later is not entry_state
        if is_own_raise and (causes := _causes_of(later, run)) and death not in causes:
            return False
        if later.entry.proxied:
            request = run.streams.get(f"{later.stream.id}.1")
            if request is None or not any(map(_is_work, request.facts)):
                return False
        return later.entry.takes_over or not timeline.is_within(later.stream.id, entry_state.stream.id)

    return timeline.any_after((start_of(each.stream) for each in entry_states if counts(each)), entry_state.left)


def _causes_of(entry_state: EntryState, run: RunFacts) -> list[str]:
    """Returns the causes of the handler that the entry belongs to, or is nested in. The application's own has none."""
    outer = (run.streams.get(name) for name in (entry_state.order.within if entry_state.order else ()))
    entries = [entry_state.entry, *(stream.facts[0].detail.entry for stream in outer if stream and stream.facts)]
    return [cause for entry in entries if entry for cause in entry.causes]


def _is_work(fact: Fact) -> bool:
    """Returns whether the fact is of a model call, embeddings, the use of a tool, or a verdict."""
    request = fact.detail.request
    return request.purpose != Purpose.OTHER if request else fact.kind in (Kind.TOOL_PROPOSED, Kind.VERDICT)


def streams_by_entry(streams: Iterable[StreamFacts]) -> dict[str, list[StreamFacts]]:
    by_entry: dict[str, list[StreamFacts]] = {}
    for stream in streams:
        by_entry.setdefault(entry_id_of(stream), []).append(stream)
    return by_entry


def mark_dead(
    streams: Iterable[StreamFacts],
    entry_states: list[EntryState],
    past: PastEntries,
    expiries: list[TimedFact],
    timeline: Timeline,
) -> set[str]:
    """Marks the open entries that another has taken over from. Returns the ids of the streams of dead writers."""
    if len(entry_states) + len(past.by_id) < 2:
        return set()
    successors = [
        entry_state for entry_state in reversed(entry_states) if entry_state.entry and entry_state.entry.takes_over
    ]
    reporters: dict[str, list[EntryState]] = {}
    for entry_state in entry_states:
        for name in entry_state.order.dead if entry_state.order else ():
            reporters.setdefault(name, []).append(entry_state)
    if not (successors or reporters or past.reporters or expiries):
        return set()
    active, dead = streams_by_entry(streams), set[str]()

    def own(entry_state: EntryState) -> Iterable[StreamFacts]:
        name = entry_state.stream.id
        return chain(active.get(name, [entry_state.stream]), past.streams.get(name, {}).values())

    def follows(later: EntryState, entry_state: EntryState) -> bool:
        start, ends = start_of(later.stream), map(end_of, own(entry_state))
        return all(timeline.is_after(start, end, ignoring_overlap=True) for end in ends)

    def found_alive(later: EntryState, name: str, expiry: Point) -> bool:
        """Returns whether the later entry saw it alive. A hung writer looks alive, so an expiry overrules that."""
        overlaps = later.order is not None and name in later.order.overlaps
        return overlaps and not timeline.is_after(start_of(later.stream), expiry)

    def redoes(later: EntryState, entry_state: EntryState) -> bool:
        return (
            later is not entry_state
            and any(_is_work(fact) for stream in own(later) for fact in stream.facts)
            and not timeline.is_within(later.stream.id, entry_state.stream.id)
        )

    def has_died(entry_state: EntryState) -> bool:
        name = entry_state.stream.id
        if any(each is not entry_state and follows(each, entry_state) for each in successors):
            return True
        if name in reporters or name in past.reporters:
            # Both wrote through one local log, so the log's order says whether the old one wrote again.
            last = max(each.last_offset or 0 for each in own(entry_state))
            reporting = chain(reporters.get(name, ()), past.reporters.get(name, ()))
            if any(redoes(each, entry_state) and last < (each.stream.facts[0].offset or 0) for each in reporting):
                return True
        naming = [(each, detail) for each in expiries if (detail := each.fact.detail.expiry) and name in detail.entries]
        count = sum(each.count for each in own(entry_state)) if naming else 0
        expired = [each for each, detail in naming if detail.entries[name] == count]
        return bool(expired) and any(
            redoes(each, entry_state)
            and follows(each, entry_state)
            and not found_alive(each, name, timeline.point(expired[0]))
            for each in past.after(entry_states)
        )

    for entry_state in entry_states:
        if has_died(entry_state):
            entry_state.is_dead = entry_state.closed is None
            dead.update(stream.id for stream in active.get(entry_state.stream.id, [entry_state.stream]))
    return dead
