"""Which calls and verdicts still count towards a run's state, and which a later one has made up for."""

import bisect
import heapq
from collections.abc import Iterable, Iterator
from itertools import chain

from runfold.projections.fold.calls import Call, beginning
from runfold.projections.fold.facts import TimedFact
from runfold.projections.fold.order import Point, Timeline
from runfold.schemas import Act, Reason, State
from runfold.schemas.vocabulary import BAD_STATES


class Verdicts:
    """A run's verdicts, and which of them holds.

    `facts` are in order of time. `entry_ids` identify the verdicts that a program gave from inside the run.
    """

    def __init__(self, facts: list[TimedFact], entry_ids: set[str], timeline: Timeline) -> None:
        self._timeline = timeline
        acts = [(timed, timed.fact.detail.act or Act()) for timed in reversed(facts)]
        accepted = [(timed, act) for timed, act in acts if act.value == "accepted"]
        self._accepted = [timeline.point(timed) for timed, _ in accepted]
        # A program that was already at work when an operator rejected the run does not overturn that.
        not_by_writers = [
            timeline.entry_start(timed) if timed.fact.detail.order else timeline.point(timed)
            for timed, act in accepted
            if not act.by_writer
        ]
        self.by_operators = [
            timed for timed, act in acts if not act.by_writer and timed.stream_id.partition(".")[0] not in entry_ids
        ]
        """The verdicts of operators, the latest first."""
        protected = {timed.stream_id for timed in self.by_operators}
        self.rejections = [
            timed
            for timed, act in acts
            if act.value == "rejected"
            and not timeline.any_after(
                not_by_writers if timed.stream_id in protected else self._accepted, timeline.point(timed)
            )
        ]
        """The rejections that still stand."""
        self.holding = next(iter(self.rejections or [timed for timed, _ in accepted]), None)
        self.value = "rejected" if self.rejections else "accepted" if accepted else None

    def accept(self, point: Point) -> bool:
        """Returns whether the run is accepted, by a verdict that came after this."""
        return not self.rejections and self._timeline.any_after(self._accepted, point)


class _Index:
    """The calls by each thing that can tie one to an earlier call."""

    def __init__(self, calls: Iterable[Call] = (), past: "_Index | None" = None) -> None:
        self._calls: dict[tuple[str, str], list[Call]] = {}
        self._past = past._calls if past else {}
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        request, earlier = call.request, call.earlier_written_inputs
        ties = [
            ("input", call.written_input),
            # A session also takes the place of a request that failed to create it.
            ("input", request.input_digest if request.input_digest != call.input_digest else None),
            ("continues", request.continues),
            ("replaces", request.replaces),
            ("conversation", request.conversation),
            ("prefills", earlier[-1] if request.prefilled and earlier else None),
            *(("earlier", digest) for digest in earlier),
        ]
        for name, value in ties:
            if value is not None:
                _insert(self._calls.setdefault((name, value), []), call)

    def tied(self, to: Call, name: str, value: str | None) -> Iterator[Call]:
        """Yields the other calls that are tied to this value, the latest first."""
        key = name, value or ""
        calls: Iterable[Call] = reversed(self._calls.get(key, ()))
        if past := self._past.get(key):
            calls = heapq.merge(calls, reversed(past), key=beginning, reverse=True)
        return (call for call in calls if call.may_replace(to))


def _insert(calls: list[Call], call: Call) -> None:
    if calls and beginning(call) < beginning(calls[-1]):
        bisect.insort(calls, call, key=beginning)
    else:
        calls.append(call)


class PastCalls:
    """The retired calls of a run. None of them stands, but each may still replace another. See `History`."""

    def __init__(self) -> None:
        self.all: list[Call] = []
        """In the order they began."""
        self.index = _Index()
        self._by_clock: dict[str | None, list[Call]] = {}

    def add(self, call: Call, clock: str | None) -> None:
        _insert(self.all, call)
        _insert(self._by_clock.setdefault(clock, []), call)
        self.index.add(call)

    def starts(self, against: Point, timeline: Timeline) -> Iterator[Point]:
        """Yields the starts that may follow a point. On the point's own clock, the latest speaks for all."""
        if not self.all or timeline.is_beyond_retired(against):
            return
        for clock, calls in self._by_clock.items():
            is_own = clock == timeline.clock_of(against.stream)
            yield from (call.start for call in (calls[-1:] if is_own else reversed(calls)))


def settle_standing(
    calls: list[Call], past: PastCalls, verdicts: Verdicts, timeline: Timeline, *, consequential: bool
) -> None:
    """Marks the calls that another call or an accepted verdict has replaced."""
    index: _Index | None = None
    spent: set[int] = set()
    latest = next((call for call in reversed(calls) if not call.request.warm_up), None)
    for call in calls:
        if (end := call.end) is None:
            continue
        state, has_digest = call.outcome.state, call.input_digest is not None
        is_bad = state in BAD_STATES
        if verdicts.value == "accepted" and (points := call.accepted_after()) and all(map(verdicts.accept, points)):
            call.standing = False
        elif state == State.COMPLETED:  # No state rests on this, so the clocks will do.
            call.standing = latest is None or latest.started_at <= end.at
        elif is_bad and has_digest:
            index = index or _Index(calls, past.index)
            call.standing = not (
                _is_made_up_for(call, end, index, timeline, consequential=consequential)
                or _lost_a_hedge(call, index, timeline)
            )
        elif is_bad and consequential:
            call.standing = not _is_taken_up(call, end, heapq.merge(past.all, calls, key=beginning), spent, timeline)
        else:
            call.standing = not timeline.any_after(chain(_starts(calls, but=call), past.starts(end, timeline)), end)


def replaced_for_good(ended: list[Call], timeline: Timeline, *, consequential: bool) -> list[Call]:
    """Returns those of some ended calls that `settle_standing` will find replaced, whatever other streams arrive.

    That leaves out what a verdict, another clock or a further call could undo. The latest call is never among them.
    """
    by_clock: dict[str | None, list[Call]] = {}
    for call in ended:
        by_clock.setdefault(timeline.clock_of(call.deciding.stream), []).append(call)
    replaced = []
    for calls in by_clock.values():
        index: _Index | None = None
        for call in calls:
            if (end := call.end) is None or call is ended[-1]:
                continue
            if call.outcome.state == State.COMPLETED:
                is_replaced = ended[-1].started_at > end.at
            elif call.outcome.state in BAD_STATES and call.input_digest is not None:
                index = index or _Index(calls)
                is_replaced = _is_made_up_for(call, end, index, timeline, consequential=consequential) or (
                    not call.request.attempt and _lost_a_hedge(call, index, timeline)
                )
            else:
                needs_own_retry = call.outcome.state in BAD_STATES and consequential
                is_replaced = not needs_own_retry and timeline.any_after(_starts(calls, but=call), end)
            if is_replaced:
                replaced.append(call)
    return replaced


def _starts(calls: list[Call], *, but: Call) -> Iterator[Point]:
    return (each.start for each in reversed(calls) if each.may_replace(but))


def _same_input(call: Call, index: _Index) -> Iterator[Call]:
    for each in index.tied(call, "input", call.written_input):
        if len({call.request.output_digest, each.request.output_digest} - {None}) < 2:
            yield each


def _is_made_up_for(call: Call, end: Point, index: _Index, timeline: Timeline, *, consequential: bool) -> bool:
    """Returns whether a later call has replaced a bad one. A successor that is bad itself stands in its place."""
    request, earlier = call.request, call.earlier_written_inputs

    def successors() -> Iterable[Call]:
        yield from _same_input(call, index)
        yield from index.tied(call, "prefills", call.written_input)
        if request.prefilled and earlier and call.outcome.reason == Reason.TOKEN_LIMIT:
            yield from index.tied(call, "prefills", earlier[-1])
        if not consequential:
            yield from index.tied(call, "earlier", call.written_input)
            yield from index.tied(call, "conversation", request.conversation)

    # These name the call, so they came after it. But a provider may give the same id again.
    if any(index.tied(call, "replaces", call.exchanges[0].stream.id)):
        return True
    if any(not timeline.is_after(call.start, each.start) for each in index.tied(call, "continues", call.object_id)):
        return True
    return timeline.any_after((each.start for each in successors()), end)


def _lost_a_hedge(call: Call, index: _Index, timeline: Timeline) -> bool:
    """Returns whether a good call with the same input, which may have begun first, was not over when this one began."""
    rivals = (each for each in _same_input(call, index) if each.outcome.state not in BAD_STATES)
    return timeline.any_after(
        (each.last_read(until_closed=call.was_left) for each in rivals), _first_try(call, index).start
    )


def _first_try(call: Call, index: _Index) -> Call:
    """Returns the first attempt of a retried call. An SDK retries the loser of a hedge after the winner has ended."""
    for earlier in index.tied(call, "input", call.written_input) if call.request.attempt else ():
        same = (earlier.request.fingerprint, earlier.request.host) == (call.request.fingerprint, call.request.host)
        is_before = earlier.started_at < call.started_at and earlier.request.attempt == call.request.attempt - 1
        if same and is_before and earlier.outcome.state in BAD_STATES:
            call = earlier
    return call


def _is_taken_up(call: Call, end: Point, calls: Iterable[Call], spent: set[int], timeline: Timeline) -> bool:
    """Returns whether a later call makes up for one whose input has no digest.

    Each retry, continuation or failover makes up for one such call.
    """
    for place, later in enumerate(calls):
        request = later.request
        retries = request.fingerprint is not None and request.fingerprint == call.request.fingerprint
        continues = request.continues is not None and request.continues == call.object_id
        takes_up = retries or continues or request.replaces == call.exchanges[0].stream.id
        if takes_up and later.may_replace(call) and place not in spent and timeline.any_after([later.start], end):
            spent.add(place)
            return True
    return False
