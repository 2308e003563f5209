"""`Window`, which reads a stretch of one run, and more of it only where a call or a tool use needs that."""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from runfold.conversation.models import Absence
from runfold.log.parts import join_parts
from runfold.log.records import LogError
from runfold.producers.adapters.messages import Input
from runfold.producers.adapters.registry import spec_of
from runfold.producers.adapters.wire.json_text import JsonError, parse_long_json
from runfold.projections.archive.objects import StoreError
from runfold.projections.fold.calls import Call, ExchangeState, calls_of
from runfold.projections.fold.content import Content
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.facts import Fact, RunFacts, StreamFacts
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.status import RunStatus
from runfold.projections.fold.tools import ToolUse
from runfold.projections.store.increments import DAMAGE, content_in
from runfold.runtime.run_reader import PIECE_BYTES, DamagedRunError, Location, StoredIncrement
from runfold.runtime.runtime import Runtime
from runfold.schemas import Event, Kind, Purpose, Request, ToolStatus
from runfold.schemas.vocabulary import BATCH_APIS

logger: Final = logging.getLogger("runfold")

_INCREMENTS_AT_ONCE: Final = 16
_INPUTS_KEPT: Final = 20
_BEGINNINGS: Final = (Kind.CALL_STARTED, Kind.CALL_ANSWERED, Kind.TOOL_PROPOSED)
_FINAL: Final = (ToolStatus.SUCCEEDED, ToolStatus.REFUSED, ToolStatus.FAILED)
_UNSEEN: Final = Request()

Place = tuple[int, int]
"""An increment's base revision, and a number among what begins in it. Only a rebuild changes it."""


class Beginning(NamedTuple):
    """The start of an exchange, or of a tool use that answers a model's request."""

    place: Place
    stream_id: str
    fact: Fact

    @property
    def request(self) -> Request:
        return self.fact.detail.request or _UNSEEN


class Recorded(NamedTuple):
    """A request's input, or why there is none."""

    input: Input | None
    absent: Absence | None = None
    may_lack_texts: bool = False
    """The redaction hook may have emptied a text, so its pieces are not those that were digested."""


class Window:
    """Starts at the increment with this base revision. An open call, a job or an agent session makes it read all."""

    def __init__(self, runtime: Runtime, run_id: str, start: int = 0, *, at_once: int = _INCREMENTS_AT_ONCE) -> None:
        self.run_id, self._at_once = run_id, at_once
        self._reader, self._backend = runtime.reader(run_id), runtime.backend
        self._run = RunFacts(self.run_id)
        self._increments: list[StoredIncrement] = []
        self._holding: defaultdict[str, list[StoredIncrement]] = defaultdict(list)
        self._beginnings: list[Beginning] = []
        self._listed = 0
        self._first, self._next, self._has_end = start, start, False
        self._contents: dict[int, Content] = {}
        self._requests: dict[str, Event | Absence] = {}
        self._inputs: dict[str, Recorded] = {}
        self._is_unavailable = False

    def beginning(self, number: int) -> Beginning | None:
        """Returns what began in this place in the log's order, from the window's start."""
        while number >= len(self._beginnings):
            if self._listed == len(self._increments) and not self._read_on():
                return None
            self._beginnings += self._begun_in(self._increments[self._listed])
            self._listed += 1
        return self._beginnings[number]

    def beginnings(self, start: int = 0) -> Iterator[tuple[int, Beginning]]:
        number = start
        while found := self.beginning(number):
            yield number, found
            number += 1

    def calls_after(self, number: int, limit: int) -> Iterator[Beginning]:
        calls = (each for _, each in self.beginnings(number + 1) if each.fact.kind == Kind.CALL_STARTED)
        return itertools.islice(calls, limit)

    def _begun_in(self, increment: StoredIncrement) -> list[Beginning]:
        firsts = (
            (stream.id, next((fact for fact in stream.facts if fact.kind in _BEGINNINGS), None))
            for stream in increment.streams.values()
        )
        found = sorted(((fact.offset or 0, name, fact) for name, fact in firsts if fact), key=lambda each: each[:2])
        return [
            Beginning((increment.base_revision, number), stream_id, fact)
            for number, (_, stream_id, fact) in enumerate(found)
            if (fact.kind == Kind.CALL_STARTED and (fact.detail.request or _UNSEEN).api not in BATCH_APIS)
            or (fact.detail.use and fact.detail.use.request)
            or (fact.kind == Kind.CALL_ANSWERED and self._lacks_request(stream_id))
        ]

    def _lacks_request(self, stream_id: str) -> bool:
        while self._run.streams[stream_id].spans[0][0] and self._read_back():
            pass
        return not any(fact.kind == Kind.CALL_STARTED for fact in self._run.streams[stream_id].facts)

    def _read_on(self) -> bool:
        limit = max(self._at_once, len(self._increments) // 2)
        found = [] if self._has_end else self._reader.increments_from(self._next, limit)
        self._has_end = len(found) < limit
        self._add(found)
        self._increments += found
        self._next = found[-1].base_revision + 1 if found else self._next
        return bool(found)

    def _read_back(self, limit: int = _INCREMENTS_AT_ONCE) -> bool:
        found = self._reader.increments_before(self._first, limit) if self._first else []
        self._add(found)
        self._first = found[0].base_revision if found else 0
        return bool(found)

    def _add(self, increments: list[StoredIncrement]) -> None:
        for increment in increments:
            for stream in increment.streams.values():
                self._run.add(stream)
                self._holding[stream.id].append(increment)

    def _stream(self, stream_id: str, closing: str) -> StreamFacts:
        """Returns a stream, read from its start up to its closing event, if the run has those."""
        while self._run.streams[stream_id].spans[0][0] and self._read_back():
            pass
        while True:
            stream = self._run.streams[stream_id]
            is_closed = any(fact.kind == closing for fact in stream.facts[-2:])
            if (is_closed and not stream.has_gap) or not self._read_on():
                return stream

    @functools.cached_property
    def whole(self) -> RunStatus:
        while self._read_on() or self._read_back(1000):
            pass
        return RunStatus(self._run)

    @functools.cached_property
    def _calls(self) -> dict[str, Call]:
        return {exchange.stream.id: call for call in self.whole.evidence.calls for exchange in call.exchanges}

    @functools.cached_property
    def _uses(self) -> dict[str, ToolUse]:
        uses = self.whole.evidence.uses
        last = {use.proposal.request: use for use in uses}
        return {use.stream.id: use for use in uses if use.status in _FINAL or last[use.proposal.request] is use}

    def call(self, stream_id: str) -> tuple[Call, str, str | None] | None:
        """Returns the call that an exchange belongs to, with its state and reason."""
        if stream_id in self._run.streams:
            exchange = ExchangeState(self._stream(stream_id, Kind.CALL_CLOSED))
            if _stands_alone(exchange):
                return calls_of([exchange])[0], exchange.outcome.state, exchange.outcome.reason
        call = self._calls.get(stream_id)
        return (call, *self.whole.state_of_call(call)) if call else None

    def use(self, begun: Beginning) -> ToolUse | None:
        """Returns a tool use, unless it only waited and a later use has taken up the same request."""
        stream = self._stream(begun.stream_id, Kind.TOOL_CLOSED)
        for use in Evidence(RunFacts(self.run_id, {stream.id: stream})).uses:
            if use.closing and use.status == use.closing.how and use.status in _FINAL and not stream.has_gap:
                return use
        return self._uses.get(stream.id)

    def content(self, stream_ids: Iterable[str]) -> Content:
        return {
            name: [piece for each in self._holding[name] for piece in self._content_of(each).get(name, ())]
            for name in stream_ids
        }

    def _content_of(self, increment: StoredIncrement) -> Content:
        if increment.base_revision not in self._contents:
            try:
                self._contents[increment.base_revision] = content_in(increment.content)
            except DAMAGE:
                raise DamagedRunError(self.run_id) from None
        return self._contents[increment.base_revision]

    def why_absent(self, stream_id: str) -> Absence:
        """Returns why a stream's events were written without their content."""
        details = [fact.detail for fact in self._run.streams[stream_id].facts]
        has_hook = any(each.request and each.request.redacting for each in details)
        if not (has_hook or any(each.redacted for each in details)):
            return "not_captured"
        opening = self.whole.run.streams.get(entry_id_of(self._run.streams[stream_id]))
        entry = opening.facts[0].detail.entry if opening and opening.facts else None
        if entry and entry.capture != "full":
            return "not_captured"
        return "redacted" if has_hook or (entry and entry.terms and entry.terms.redacted) else "damaged"

    def input(self, stream_id: str, likely_next: Iterable[str] = ()) -> Recorded:
        """Returns an exchange's request. If that must be fetched, so are the first few of `likely_next`."""
        if (found := self._inputs.pop(stream_id, None)) is None:
            if stream_id not in self._requests:
                self._fetch_requests(itertools.chain([stream_id], likely_next))
            found = self._recorded(stream_id, self._requests.pop(stream_id))
        self._inputs[stream_id] = found
        if len(self._inputs) > _INPUTS_KEPT:
            del self._inputs[next(iter(self._inputs))]
        return found

    def _recorded(self, stream_id: str, event: Event | Absence) -> Recorded:
        if isinstance(event, str):
            return Recorded(None, event)
        if event.raw is None or event.detail is None or event.detail.request is None:
            return Recorded(None, self.why_absent(stream_id))
        try:
            body = parse_long_json(event.raw)
        except JsonError:
            body = None
        if not isinstance(body, dict) or (spec := spec_of(event.detail.request.api)) is None:
            return Recorded(None, "redacted" if event.detail.request.redacting else "damaged")
        return Recorded(Input(spec, body), may_lack_texts=event.detail.redacted and b'""' in event.raw)

    def _fetch_requests(self, stream_ids: Iterable[str]) -> None:
        wanted: dict[str, list[Location]] = {}
        room = PIECE_BYTES >> 10
        for stream_id in stream_ids:
            wanted[stream_id] = self._request_locations(stream_id)
            if (room := room - sum(each.large.get(place, 0) for each, place in wanted[stream_id])) <= 0:
                break
        fetched = iter(self._fetch([each for locations in wanted.values() for each in locations]))
        self._requests = {}
        for stream_id, locations in wanted.items():
            events = list(itertools.islice(fetched, len(locations)))
            own = [each for each in events if each and each.stream_id == stream_id]
            started = next((each for each in join_parts(own) if each.kind == Kind.CALL_STARTED), None)
            if started and started.detail and sum(each.seq <= started.seq for each in own) > started.detail.parts:
                self._requests[stream_id] = started
            elif any(each and each.kind == Kind.UNKNOWN for each in events):
                self._requests[stream_id] = "damaged"
            else:
                self._requests[stream_id] = self._why_lacking(locations)

    def _why_lacking(self, locations: list[Location]) -> Absence:
        if self._is_unavailable:
            return "unavailable"
        is_damaged = any(self._backend.is_damaged(each.source, each.offsets[place]) for each, place in locations)
        return "damaged" if is_damaged else "gone"

    def _request_locations(self, stream_id: str) -> list[Location]:
        if self._lacks_request(stream_id):
            return []
        fact = next(each for each in self._run.streams[stream_id].facts if each.kind == Kind.CALL_STARTED)
        found: list[Location] = []
        for increment in self._holding[stream_id]:
            if increment.streams[stream_id].spans[0][0] > fact.seq:
                continue
            if not increment.facts_by_place:
                found += [(increment, place) for place in range(len(increment.offsets))]
                continue
            places = increment.likely_places(stream_id)
            if fact.detail.parts:
                found += [(increment, each) for each in places if increment.offsets[each] <= (fact.offset or 0)]
            else:
                found += [(increment, each) for each in places if increment.offsets[each] == fact.offset]
        return found

    def has_large_frames(self, stream: StreamFacts) -> bool:
        """Returns whether a reply may have a large frame, without fetching any."""
        start, stop = (stream.facts[0].offset or 0) if stream.facts else 0, stream.last_offset or 0
        return any(
            start < each.offsets[place] <= stop and each.facts_by_place.get(place, (stream.id,))[0] == stream.id
            for each in self._holding[stream.id]
            for place in each.large
        )

    def frames(self, stream_id: str) -> list[bytes]:
        """Returns the frames of an exchange's reply that can still be had."""
        skipped = set(self._request_locations(stream_id))
        locations = [(each, place) for each in self._holding[stream_id] for place in each.likely_places(stream_id)]
        wanted = [each for each in locations if each not in skipped or not each[0].facts_by_place]
        events = join_parts(each for each in self._fetch(wanted) if each and each.stream_id == stream_id)
        return [each.raw for each in events if each.raw and each.kind != Kind.CALL_STARTED]

    def _fetch(self, locations: list[Location]) -> list[Event | None]:
        """Returns the events. Once the log or the archive has failed to answer, it is not kept waiting for again."""
        try:
            if not self._is_unavailable:
                return [each.event if each else None for each in self._reader.fetch(locations)]
        except (LogError, StoreError) as error:
            logger.warning("The requests of the run %r cannot be read now. %s", self.run_id, error)
            self._is_unavailable = True
        return [None] * len(locations)


def _stands_alone(exchange: ExchangeState) -> bool:
    """Returns whether an exchange is a whole call, which nothing else in its run can change."""
    request, spec = exchange.request, spec_of(exchange.request.api)
    is_redirected = request.redirected_from or (exchange.reply and 300 <= exchange.reply.status < 400)
    is_job = request.background or exchange.outcome.running or request.purpose != Purpose.CREATE
    is_whole = exchange.closing is not None and not exchange.stream.has_gap
    return is_whole and not (is_redirected or is_job or (spec and spec.session))
