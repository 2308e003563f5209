"""Moves ended streams into a run's `History`, so that judging a long run costs no more than judging a short one.

There is one set of rules. A stream retires only if no other stream can change what it adds to the result, apart from
the cases that `Retirement.admits` and `Retirement.holds` look for. Then the history is dropped, and all is judged.

- A call retires once it no longer stands because of ended calls on its own clock. More calls cannot undo that.
- A tool use retires if it succeeded or was a mere read, and nothing outside the uses of its operation speaks of that.
- A span retires once it has closed. The history keeps the little that a run of spans alone asks of it.
- An entry retires with its last stream, if it cannot stand and an earlier, active entry was opened with equal options.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Final

import msgspec

from runfold.projections.fold.calls import Call
from runfold.projections.fold.entries import EntryState, is_entered_after
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.facts import Fact, RunFacts, StreamFacts
from runfold.projections.fold.history import History
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.sessions import Session
from runfold.projections.fold.spans import SpanState
from runfold.projections.fold.standing import replaced_for_good
from runfold.projections.fold.state_rules import UNENDED_STATES
from runfold.projections.fold.tools import ToolUse
from runfold.schemas import Access, Ending, Kind, Purpose, ToolStatus
from runfold.schemas.kinds import CALL_KINDS
from runfold.schemas.scores import is_score_stream
from runfold.schemas.vocabulary import BAD_STATES

_PLAIN_ID: Final = re.compile(r"[\w.-]{1,200}", re.ASCII)
"""No other stream's rows can have the key of one with such an id."""
_ENTRY_KINDS: Final = frozenset({Kind.ENTRY_OPENED, Kind.LABELLED, Kind.CHILD_STARTED, Kind.ENTRY_CLOSED})
_AFTER_PROPOSAL: Final = frozenset(
    {Kind.POLICY_DECIDED, Kind.TOOL_INTENDED, Kind.TOOL_RECEIPT, Kind.TOOL_CONFIRMED, Kind.TOOL_CLOSED}
)
_SELF_CONTAINED: Final = (Access.READ, Access.HOSTED)
"""Such a use takes its status from its own stream."""


class Retirement:
    """Keeps the history of one run. Show `admits` all that is added to the run, and `holds` each new `Evidence`."""

    def __init__(self, evidence: Evidence) -> None:
        self._active = dict.fromkeys(stream.id for stream in evidence.streams)
        self.history = History(self._active)
        self._premises = _premises_of(evidence)
        self._retired = 0
        self._scores = set(evidence.run.streams.keys() - self._active.keys())
        """The streams of scores, which are neither active nor retired."""
        self._final: set[str] = set()
        """The streams that are retired, or because of which another may be."""
        self._object_ids: set[str] = set()
        """Those of the final calls."""
        self._writers: set[str] = set()
        """The entries, and streams that stand alone, whose clock has been relied on."""
        self._operations: dict[str | None, list[ToolUse]] = {}
        """Retired uses that are judged again, together, whenever their operation is named."""

    def admits(self, run: RunFacts, fresh: Iterable[StreamFacts]) -> bool:
        """Takes note of what was just added to the run. Returns False if the history may no longer be right."""
        for stream in fresh:
            if is_score_stream(stream.id):
                self._scores.add(stream.id)
                continue
            writer = entry_id_of(stream)
            if stream.id in self._final or writer in self.history.entries.by_id:
                return False
            self._active[stream.id] = None
            for fact in stream.facts:
                if self._upsets(fact, writer):
                    return False
                self._revive_for(fact)
        return len(self._active) + self._retired + len(self._scores) == len(run.streams)

    def _upsets(self, fact: Fact, writer: str) -> bool:
        request, order = fact.detail.request, fact.detail.order
        if request and (request.target_id in self._object_ids or request.redirected_from in self._final):
            return True
        if writer not in self._writers:
            return False
        changes_clock = order is not None and order.clock != self.history.orders.clocks.get(writer)
        return changes_clock or fact.kind == Kind.ENTRY_OPENED

    def _revive_for(self, fact: Fact) -> None:
        """Makes active again the uses that the fact bears on, or whose receipts bear on it."""
        use, past = fact.detail.use, self.history.uses
        for named in (use, fact.detail.attempt):
            if named is None:
                continue
            revived = self._operations.pop(named.operation_id, [])
            if use and named is use and use.access not in _SELF_CONTAINED and use.operation_id is not None:
                revived = past.of_operation(use.operation_id)
            for each in revived:
                past.remove(each)
                del self.history.entries.streams[entry_id_of(each.stream)][each.stream.id]
                self._final.remove(each.stream.id)
                self._active[each.stream.id] = None
                self._retired -= 1
                self.history.progress -= each.stream.count

    def holds(self, evidence: Evidence) -> bool:
        """Returns whether evidence that was gathered with the history is that of the whole run."""
        return _premises_of(evidence) == self._premises and not evidence.timeline.has_copied_clock

    def retire(self, evidence: Evidence) -> tuple[list[Call], list[ToolUse], list[SpanState]]:
        """Retires what it can, and returns the calls, uses and spans among that.

        `can_retire` must be true of the evidence, which is of no use afterwards.
        """
        calls, uses, spans = self._retire_calls(evidence), self._retire_uses(evidence), self._retire_spans(evidence)
        entries = self._ended_entries(evidence)
        history = self.history
        self._writers.update(map(entry_id_of, evidence.streams))
        evidence.timeline.retire(
            history.orders, [*(each.stream for each in entries), *(call.deciding.stream for call in calls)]
        )
        for entry_state in entries:
            history.entries.add(entry_state)
            self._move(entry_state.stream, entry_state.stream.last_at)
        for timed in evidence.facts(Kind.ENTRY_OPENED, Kind.LABELLED):
            for name in (timed.fact.detail.labels or ()) if timed.stream_id not in self._active else ():
                first, last = history.labels.get(name, (timed, timed))
                history.labels[name] = min(first, timed), max(last, timed)
        for entry_state in evidence.entry_states:
            self._abridge(entry_state)
        return calls, uses, spans

    def _move(self, stream: StreamFacts, ended_at: int) -> None:
        history = self.history
        del self._active[stream.id]
        self._final.add(stream.id)
        self._retired += 1
        history.entries.streams.setdefault(entry_id_of(stream), {})[stream.id] = stream
        history.progress += stream.count
        history.first_at = [min([stream.first_at, *history.first_at])]
        history.last_at = [max([stream.last_at, *history.last_at])]
        history.ended_at = [max([ended_at, *history.ended_at])]

    def _retire_calls(self, evidence: Evidence) -> list[Call]:
        history, requests = self.history, [each.request for each in evidence.exchanges]
        targets, redirects = {each.target_id for each in requests} - {None}, {each.redirected_from for each in requests}
        ended = [
            call
            for call in evidence.calls
            if _is_plain_call(call, evidence) and call.object_id not in targets
            if call.deciding.stream.id not in redirects
        ]
        self._final.update(call.deciding.stream.id for call in ended)
        self._object_ids.update(call.object_id for call in ended if call.object_id)
        retiring = replaced_for_good(ended, evidence.timeline, consequential=evidence.consequential)
        for call in retiring:
            stream, usage = call.deciding.stream, call.usage_spent
            history.calls.add(call, evidence.timeline.clock_of(stream))
            history.bad_calls += call.outcome.state in BAD_STATES
            if call.request.api:
                history.imported.add(call.request.imported)
            if usage and usage.input_tokens is not None:
                history.input_tokens = [usage.input_tokens + sum(history.input_tokens)]
            if usage and usage.output_tokens is not None:
                history.output_tokens = [usage.output_tokens + sum(history.output_tokens)]
            self._move(stream, call.ended_at or stream.last_at)
        return retiring

    def _retire_uses(self, evidence: Evidence) -> list[ToolUse]:
        ended = {use.stream.id for use in evidence.uses if _is_plain_use(use, evidence)}
        unsettled: set[str | None] = {*evidence.in_doubt, *evidence.duplicated}
        for stream in evidence.streams:
            if stream.id not in ended:
                named = (each for fact in stream.facts for each in (fact.detail.use, fact.detail.attempt) if each)
                unsettled.update(each.operation_id for each in named)
        written = {use.proposal.operation_id for use in evidence.uses if use.proposal.access not in _SELF_CONTAINED}
        retiring, history = [], self.history
        for use in evidence.uses:
            operation_id = use.proposal.operation_id
            is_shared = operation_id is not None and (operation_id in written or _reports_effect(use))
            if use.stream.id not in ended or (is_shared and operation_id in unsettled):
                continue
            if is_shared:
                self._operations.setdefault(operation_id, []).append(use)
            history.uses.add(use)
            self._move(use.stream, use.stream.last_at)
            retiring.append(use)
        confirmed = [each.at for each in evidence.facts(Kind.TOOL_CONFIRMED)]
        history.confirmed_at = sorted(confirmed + history.confirmed_at)[-1:]
        return retiring

    def _retire_spans(self, evidence: Evidence) -> list[SpanState]:
        retiring = [span for span in evidence.spans if _is_plain_span(span, evidence)]
        for span in retiring:
            self.history.spans.add(span, evidence.timeline.clock_of(span.stream))
            self._move(span.stream, span.stream.last_at)
        return retiring

    def _ended_entries(self, evidence: Evidence) -> list[EntryState]:
        busy = {entry_id_of(each) for each in evidence.streams if "." in each.id and each.id not in self._final}
        ended = [
            each for each in evidence.entry_states if each.stream.id not in busy and _is_plain_entry(each, evidence)
        ]
        ended_ids, timeline = {each.stream.id for each in ended}, evidence.timeline
        self._final |= ended_ids

        def is_followed(entry_state: EntryState) -> bool:
            clock = timeline.clock_of(entry_state.stream)
            others = (each for each in reversed(ended) if timeline.clock_of(each.stream) == clock)
            return is_entered_after(entry_state, others, evidence.run, timeline)

        retiring, options = [], set[bytes]()
        for each in evidence.entry_states:
            own = msgspec.msgpack.encode(each.entry)
            if own in options and each.stream.id in ended_ids and (each.ending == Ending.RETURNED or is_followed(each)):
                retiring.append(each)
            options.add(own)
        return retiring

    def _abridge(self, entry_state: EntryState) -> None:
        """Spares later judgements the part of an active entry that is behind it."""
        stream, history = entry_state.stream, self.history
        if stream.id not in self._active:
            history.abridged.pop(stream.id, None)
            history.arrived.pop(stream.id, None)
            return
        facts, count = history.abridged.get(stream.id, ([], 0))
        history.abridged[stream.id] = list(_that_matter(facts + stream.facts[count:])), len(stream.facts)
        if entry_state.closed and (closing := entry_state.closed.detail.closing):
            history.arrived[stream.id] = max(closing.streams, 0)


def can_retire(evidence: Evidence) -> bool:
    """Returns whether all that the run's streams name has arrived, and each clock is what it says it is."""
    return not (evidence.lacks_events() or evidence.timeline.has_copied_clock)


def _premises_of(evidence: Evidence) -> tuple[bool, str | None, str | None]:
    """Returns what decides how a bad call is made up for, and what each of the analysts' rows repeats."""
    entries = evidence.entries
    tenant = next((entry.tenant for entry in entries if entry.tenant), None)
    return evidence.consequential, entries[0].workflow if entries else None, tenant


def _is_plain_stream(stream: StreamFacts, evidence: Evidence) -> bool:
    is_work = stream.id not in evidence.system_streams and stream.id not in evidence.mere_acts
    return is_work and _PLAIN_ID.fullmatch(stream.id) is not None


def _is_plain_call(call: Call, evidence: Evidence) -> bool:
    """Returns whether the call is one request, whose reply has ended."""
    exchange, request = call.deciding, call.request
    if isinstance(call, Session) or len(call.exchanges) > 1 or request.redirected_from:
        return False
    return (
        request.purpose == Purpose.CREATE
        and not request.warm_up
        and call.end is not None
        and call.outcome.state not in UNENDED_STATES
        and evidence.is_whole_exchange(exchange.stream)
        and _is_plain_stream(exchange.stream, evidence)
    )


def _is_plain_use(use: ToolUse, evidence: Evidence) -> bool:
    """Returns whether the use has ended in a way that no rule asks about, and speaks only of its own operation."""
    stream, proposal = use.stream, use.proposal
    is_mere_read = proposal.access == Access.READ and use.status in (ToolStatus.REFUSED, ToolStatus.FAILED)
    if use.closing is None or use.approval is not None or not (is_mere_read or use.status == ToolStatus.SUCCEEDED):
        return False
    attempts = (fact.detail.attempt for fact in stream.facts)
    return (
        stream.first_output_at is None
        and (proposal.operation_id is not None or proposal.access in _SELF_CONTAINED)
        and all(fact.kind in _AFTER_PROPOSAL for fact in stream.facts[1:])
        and all(attempt is None or attempt.operation_id == proposal.operation_id for attempt in attempts)
        and _is_plain_stream(stream, evidence)
    )


def _is_plain_span(span: SpanState, evidence: Evidence) -> bool:
    stream = span.stream
    return (
        [fact.kind for fact in stream.facts] == [Kind.SPAN_OPENED, Kind.SPAN_CLOSED]
        and stream.first_output_at is None
        and _is_plain_stream(stream, evidence)
    )


def _reports_effect(use: ToolUse) -> bool:
    """Returns whether the use says anything from which a duplicated effect could follow."""
    attempts = (fact.detail.attempt for fact in use.stream.facts)
    return any(each and (each.external_id or each.duplicates or each.source == "operator") for each in attempts)


def _is_plain_entry(entry_state: EntryState, evidence: Evidence) -> bool:
    stream, entry = entry_state.stream, entry_state.entry
    if entry is None or entry.takes_over or entry.starts_over or entry_state.closed is None or "." in stream.id:
        return False
    facts = evidence.facts_to_read(stream)
    return (
        stream.first_output_at is None
        and all(fact.kind in _ENTRY_KINDS for fact in facts)
        and sum(fact.kind == Kind.ENTRY_OPENED for fact in facts) == 1
        and _is_plain_stream(stream, evidence)
    )


def _that_matter(facts: list[Fact]) -> Iterator[Fact]:
    """Yields an entry's facts, less the starts of children and the labels that are set both earlier and later."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for fact in facts:
        for name in (fact.detail.labels or ()) if fact.kind == Kind.LABELLED else ():
            first.setdefault(name, fact.seq)
            last[name] = fact.seq
    needed = {*first.values(), *last.values()}
    for fact, following in itertools.pairwise(facts):
        is_idle = fact.kind in (Kind.LABELLED, Kind.CHILD_STARTED) and fact.detail.webhook is None
        if not is_idle or fact.seq in needed or fact.at > following.at or following.kind in CALL_KINDS:
            yield fact
    yield from facts[-1:]
