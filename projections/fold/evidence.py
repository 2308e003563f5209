"""Everything that the rules ask about a run, gathered from its facts in one pass."""

from collections.abc import Collection
from itertools import chain, filterfalse
from typing import Final

from runfold.projections.fold.batches import decide_batch, is_batch, settle_retries
from runfold.projections.fold.calls import DIED, Call, ExchangeState
from runfold.projections.fold.entries import EntryState, is_entered_after, mark_dead
from runfold.projections.fold.facts import Fact, RunFacts, StreamFacts, TimedFact
from runfold.projections.fold.history import NO_HISTORY, History
from runfold.projections.fold.order import Point, Timeline, start_of
from runfold.projections.fold.sessions import calls_with_sessions
from runfold.projections.fold.spans import SpanState
from runfold.projections.fold.standing import Verdicts, settle_standing
from runfold.projections.fold.tools import SETTLING_KINDS, ToolUse, duplicated_among, settle_uses
from runfold.schemas import Ending, Kind, Purpose, Reason
from runfold.schemas.kinds import CALL_KINDS, KindRole, kinds_with
from runfold.schemas.names import clipped
from runfold.schemas.scores import is_score_stream
from runfold.schemas.vocabulary import SOCKET_METHOD

_ACT_KINDS: Final = kinds_with(KindRole.ACT)
_REQUEST_KINDS: Final = kinds_with(KindRole.REQUEST)


def _answers(call: Call, outputs: set[str], *taken_up: set[str | None]) -> bool:
    """Returns whether the call asks for an output tool, and for nothing else that has not reached a guard."""
    stream = call.deciding.stream
    asked = [fact.detail.tool for fact in stream.facts if fact.kind in _REQUEST_KINDS]
    others = {f"{stream.id}/{number}" for number, tool in enumerate(asked) if not (tool and tool.name in outputs)}
    are_taken_up = all(any(request in each for each in taken_up) for request in others)
    return call.outcome.reason == Reason.TOOL_REQUESTED and len(others) < len(asked) and are_taken_up


class Evidence:
    """What a run's facts show of its entries, calls, verdicts and tool uses.

    `closed` caches finished exchanges. Pass the same one each time for the same run, and each is read only once.
    With a `history`, the lists here hold only what has not retired into it.
    """

    def __init__(
        self, run: RunFacts, closed: dict[str, ExchangeState] | None = None, history: History = NO_HISTORY
    ) -> None:
        self.run, self.history = run, history
        names = filterfalse(is_score_stream, run.streams) if history.active is None else history.active
        self.streams: Collection[StreamFacts] = [run.streams[name] for name in names]
        """The streams to judge. Those of scores are never among them."""
        self.mere_acts: set[str] = set()
        """The ids of the streams that hold nothing but acts."""
        self._lacks_events: bool | None = None
        self._closed = {} if closed is None else closed
        self.entry_states: list[EntryState] = []
        self._call_streams: list[StreamFacts] = []
        self.progress = history.progress
        """How many events the run holds, apart from errands and acts that stand alone."""
        self._facts: dict[str, list[TimedFact]] = {}
        for stream in self.streams:
            if (known := self._closed.get(stream.id)) is not None and known.stream is stream:
                self._call_streams.append(stream)
                self.progress += stream.last_seq + 1
            else:
                self._read(stream)
        self.entry_states.sort(key=lambda entry_state: (entry_state.stream.first_at, entry_state.stream.id))
        self.entries = [entry_state.entry for entry_state in self.entry_states if entry_state.entry is not None]
        self.consequential = any(entry.consequential for entry in self.entries)
        self.timeline = timeline = Timeline(run, self.facts(Kind.ENTRY_OPENED, Kind.VERDICT), history.orders)
        dead = mark_dead(self.streams, self.entry_states, history.entries, self.facts(Kind.RUN_EXPIRED), timeline)
        self.exchanges = [self._exchange(stream, is_dead=stream.id in dead) for stream in self._call_streams]
        self.system_streams = {exchange.stream.id for exchange in self.exchanges if exchange.request.errand}
        self.progress -= sum(run.streams[errand].count for errand in self.system_streams)
        links = self.facts(Kind.WEBHOOK_LINKED, Kind.UNKNOWN)  # Like an errand, a link is no sign of a writer's life.
        self.system_streams.update(timed.stream_id for timed in links if timed.fact.detail.webhook)

        entry_ids = {entry_state.stream.id for entry_state in self.entry_states}
        self.verdicts = verdicts = Verdicts(self.facts(Kind.VERDICT), entry_ids, timeline)
        self.verdict = verdicts.value
        self.raised = [
            entry_state
            for entry_state in self.entry_states
            if entry_state.raised and not self._is_followed(entry_state)
        ]
        """The entries whose exception stands."""
        self.suspended = [
            entry_state
            for entry_state in self.entry_states
            if entry_state.ending == Ending.SUSPENDED
            and not (self._is_followed(entry_state) or verdicts.accept(entry_state.left))
        ]
        """The entries that left in order to wait. Their remaining work is not done, however the tool was settled."""
        self.calls = calls_with_sessions(self.exchanges, timeline)
        for batch in filter(is_batch, self.calls):
            decide_batch(batch)
        settle_standing(self.calls, history.calls, verdicts, timeline, consequential=self.consequential)
        settle_retries(self.calls, history.calls, timeline)
        self.uses = [
            ToolUse(run.streams[timed.stream_id], use, is_dead=timed.stream_id in dead)
            for timed in self.facts(Kind.TOOL_PROPOSED)
            if (use := timed.fact.detail.use)
        ]
        settling = self.facts(*SETTLING_KINDS) if self.uses or history.uses.has_any else []
        self.in_doubt = settle_uses(self.uses, history.uses, settling, verdicts, timeline) if self.uses else []
        """The ids of the operations that are in doubt."""
        self.duplicated = duplicated_among(settling) if settling else {}
        self._discount_calls()
        self.spans = [
            SpanState(run.streams[timed.stream_id], timed.fact, span, is_dead=timed.stream_id in dead)
            for timed in self.facts(Kind.SPAN_OPENED)
            if (span := timed.fact.detail.span)
        ]

        others = (timed.fact.detail for timed in self.facts(Kind.OTHER_REQUEST))
        self.embeddings = [detail for detail in others if detail.outcome is not None]

        acts = (timed.fact.detail.act for timed in self.facts(Kind.RELEASED))
        self.released = {(act.stream_id, act.seq) for act in acts if act}
        self.unreleased = [each for each in self.facts(Kind.UNKNOWN) if (each.stream_id, each.seq) not in self.released]

    def _is_followed(self, entry_state: EntryState) -> bool:
        past = self.history.entries
        is_beyond = not past.by_id or self.timeline.is_beyond_retired(entry_state.left)
        others = reversed(self.entry_states) if is_beyond else past.after(self.entry_states)
        return is_entered_after(entry_state, others, self.run, self.timeline)

    def facts_to_read(self, stream: StreamFacts) -> list[Fact]:
        """Returns a stream's facts, less any that the history has found not to matter."""
        if (abridged := self.history.abridged.get(stream.id)) is None:
            return stream.facts
        return abridged[0] + stream.facts[abridged[1] :]

    def is_whole_exchange(self, stream: StreamFacts) -> bool:
        """Returns whether the stream is an exchange that its writer has closed, and says nothing of the run."""
        return (known := self._closed.get(stream.id)) is not None and known.stream is stream

    def _read(self, stream: StreamFacts) -> None:
        is_call, is_entry = stream.first_output_at is not None, False
        entry = order = closed = None
        acts = at = 0
        for fact in self.facts_to_read(stream):
            kind = fact.kind
            if kind in CALL_KINDS:
                is_call = True
                continue
            at = max(at, fact.at)  # Within a stream seq gives the order, even if the clock was set back.
            self._facts.setdefault(kind, []).append(TimedFact(at, stream.id, fact.seq, fact))
            if kind == Kind.ENTRY_OPENED:
                is_entry, entry, order = True, fact.detail.entry, fact.detail.order
            elif kind == Kind.ENTRY_CLOSED:
                is_entry, closed = True, fact
            elif kind in _ACT_KINDS or fact.detail.webhook:
                acts += 1 + fact.detail.parts
        if is_call:
            self._call_streams.append(stream)
        if is_entry:
            self.entry_states.append(EntryState(stream, entry, order, closed))
        if acts != (count := stream.count):
            self.progress += count
        else:
            self.mere_acts.add(stream.id)

    def _exchange(self, stream: StreamFacts, *, is_dead: bool) -> ExchangeState:
        """Returns an exchange's state. One that is whole, closed and says nothing of the run is cached."""
        if (known := self._closed.get(stream.id)) is not None and known.stream is stream:
            return known
        exchange = ExchangeState(stream, is_dead=is_dead)
        is_whole = exchange.closing is not None and exchange.closing.how != DIED and not stream.has_gap
        if is_whole and all(fact.kind in CALL_KINDS for fact in stream.facts):
            self._closed[stream.id] = exchange
        return exchange

    def _discount_calls(self) -> None:
        """Ends the standing of calls that an entry has started over from, or that answered through an output tool."""
        restarts = [
            start_of(entry_state.stream)
            for entry_state in reversed(self.entry_states)
            if entry_state.entry and entry_state.entry.starts_over
        ]
        outputs = {name for entry in self.entries for name in entry.output_tools}
        if not self.calls or not (restarts or outputs):
            return
        starts = [call.start for call in reversed(self.calls) if not call.request.warm_up]
        restarts = [
            each
            for each in restarts
            if any(
                self.timeline.is_after(start, each)
                for start in chain(starts, self.history.calls.starts(each, self.timeline))
            )
        ]
        taken_up = {use.proposal.request for use in self.uses}, self.history.uses.requests
        for call in self.calls:
            if call.standing and (end := call.end) is not None:
                call.standing = not (self.timeline.any_after(restarts, end) or _answers(call, outputs, *taken_up))

    def failures(self, *, disputed: bool) -> list[str]:
        """Returns the reason of each standing raise and rejection whose order is, or is not, disputed."""
        failures = [(entry_state.left, Reason.ENTRY_RAISED) for entry_state in self.raised]
        failures += [(self.timeline.point(timed), Reason.REJECTED) for timed in self.verdicts.rejections]
        return [reason for point, reason in failures if self.timeline.is_disputed(point) == disputed]

    def owes_request(self) -> bool:
        """Returns whether a request to an unknown endpoint was held back. A release allows it, and does not send it."""
        for timed in self.facts(Kind.UNKNOWN):
            unknown, point = timed.fact.detail.unknown, self.timeline.point(timed)
            is_held = unknown is not None and unknown.category == "endpoint"
            if unknown and is_held and not (self.verdicts.accept(point) or self._sent(unknown.type, point)):
                return True
        return False

    def has_unread_traffic(self) -> bool:
        """Returns whether a model's traffic went by unread, and no later verdict accepts that."""
        return any(
            (request := timed.fact.detail.request) is not None
            and request.purpose == Purpose.UNREAD
            and (timed.fact.detail.reply is not None or request.method != SOCKET_METHOD)  # Else it was refused.
            and not self.verdicts.accept(self.timeline.point(timed))
            for timed in self.facts(Kind.OTHER_REQUEST)
        )

    def _sent(self, path: str, since: Point) -> bool:
        """Returns whether a later POST to that path was answered well."""
        others = ((each.fact.detail, self.timeline.point(each)) for each in self.facts(Kind.OTHER_REQUEST))
        tries = [(detail.request, detail.reply, point) for detail, point in others]
        exchanges = chain(self.exchanges, (call.deciding for call in self.history.calls.all))
        tries += [(each.request, each.reply, start_of(each.stream)) for each in exchanges]
        return any(
            request.method in ("POST", SOCKET_METHOD)
            and reply.status < 300
            and clipped((request.path or "").partition("?")[0]) == path
            and self.timeline.is_after(point, since)
            for request, reply, point in tries
            if request and reply
        )

    def has_use(self, status: str) -> bool:
        """Returns whether a tool use that counts towards the run's state has this status."""
        return any(use.standing and use.status == status for use in self.uses)

    def facts(self, *kinds: str) -> list[TimedFact]:
        """Returns the facts of these kinds in order of time. It has none of `CALL_KINDS`."""
        found: list[TimedFact] = []
        for kind in kinds:
            found += self._facts.get(kind, ())
        found.sort()
        return found

    def only_flags(self, timed: TimedFact) -> bool:
        """Returns whether an unknown event is a webhook about a call that had ended, and so can mislead nobody."""
        webhook = timed.fact.detail.webhook
        return webhook is not None and all(
            call.ended_at is not None and call.ended_at <= timed.at
            for call in chain(self.calls, self.history.calls.all)
            if call.object_id == webhook.object_id and call.started_at <= timed.at
        )

    def labels(self) -> dict[str, str]:
        labels: dict[str, str] = {}
        facts = self.facts(Kind.ENTRY_OPENED, Kind.LABELLED)
        if past := self.history.labels:
            distinct = {timed[:3]: timed for pair in past.values() for timed in pair}
            facts = sorted([*facts, *distinct.values()])
        for timed in facts:
            labels |= timed.fact.detail.labels or {}
        return labels

    def lacks_events(self) -> bool:
        """Returns whether the run is known to have events that have not arrived.

        That is so if a stream has a gap, an entry or a verdict names what has not arrived, or a stream's entry has not.
        An exchange has not arrived while it holds only the parts of a large request, before its `call_started`. An act
        can overtake the run that it is about, and proves nothing alone.
        """
        if self._lacks_events is None:
            self._lacks_events = self._finds_event_lacking()
        return self._lacks_events

    def _finds_event_lacking(self) -> bool:
        streams = self.run.streams
        if not self.progress or self.timeline.lacks_named_event():
            return True
        for stream in self.streams:
            entry_id, dot, number = stream.id.rpartition(".")
            if stream.has_gap or (dot and (entry_id not in streams or (number.isdecimal() and not stream.facts))):
                return True
        for entry_state in self.entry_states:
            closing = entry_state.closed.detail.closing if entry_state.closed else None
            name = entry_state.stream.id
            numbers = range(self.history.arrived.get(name, 0) + 1, closing.streams + 1) if closing else ()
            if any(f"{name}.{number}" not in streams for number in numbers):
                return True
        return False

    def unfinished(self) -> list[StreamFacts]:
        """Returns the streams of the entries, tool uses and exchanges that are still open."""
        streams = [entry_state.stream for entry_state in self.entry_states if entry_state.is_open]
        streams += [use.stream for use in self.uses if use.is_open]
        return streams + [exchange.stream for exchange in self.exchanges if exchange.is_open]
