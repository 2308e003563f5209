"""The table of rules that give a run its state. The first that fits holds.

docs/reference/states.md is generated from it.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

from runfold.projections.fold.calls import Call
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.spans import has_standing_failure, successes
from runfold.schemas import Access, Ending, Kind, Outcome, Reason, State, ToolStatus
from runfold.schemas.vocabulary import BAD_STATES, SEVERITY

UNENDED_STATES: Final = frozenset({State.IN_PROGRESS, State.CREATED})


class Rule(NamedTuple):
    when: str
    state: State
    reason: Reason
    fits: Callable[[Evidence], bool]


def is_unended(state: str, evidence: Evidence) -> bool:
    """Returns whether silence would mean that a writer has died."""
    waits = state in (State.WAITING_FOR_APPROVAL, State.WAITING_FOR_TOOL)
    return state in UNENDED_STATES or (waits and bool(evidence.unfinished()))


def _a_use_is(status: ToolStatus) -> Callable[[Evidence], bool]:
    return lambda evidence: evidence.has_use(status)


def _is_in_doubt(evidence: Evidence) -> bool:
    doubts = [use for use in evidence.uses if use.standing and use.status == ToolStatus.IN_DOUBT]
    if doubts and all(use.is_unclaimed for use in doubts):  # The call's own failure says more, and is an ending.
        return not any(call.standing and call.outcome.state in BAD_STATES for call in evidence.calls)
    return bool(doubts)


def _is_stopped(evidence: Evidence) -> bool:
    unknowns = (timed.fact.detail.unknown for timed in evidence.unreleased if not evidence.only_flags(timed))
    return evidence.consequential and any(unknown and unknown.allowed_by is None for unknown in unknowns)


def _has_expired(evidence: Evidence) -> bool:
    expiries = (timed.fact.detail.expiry for timed in evidence.facts(Kind.RUN_EXPIRED))
    if not any(expiry and expiry.events >= evidence.progress for expiry in expiries):
        return False
    return is_unended(_first_that_fits(_UNLESS_EXPIRED, evidence)[0], evidence)


def _rests_on_spans(evidence: Evidence) -> bool:
    return _rests_on_embeddings(evidence) and not evidence.embeddings


def _waits_for_span(evidence: Evidence) -> bool:
    """Returns whether only an open span keeps the run from ending well. It must not hide a bad call."""
    return any(span.is_open for span in evidence.spans) and _of_calls(evidence)[0] == State.COMPLETED


def _has_failed_span(evidence: Evidence) -> bool:
    return _rests_on_spans(evidence) and has_standing_failure(evidence.spans, evidence.history.spans, evidence.timeline)


def _has_nothing(evidence: Evidence) -> bool:
    """Returns whether nothing shows work done. A span of an entry that went on to raise or to die does not."""
    if not _rests_on_spans(evidence):
        return False
    active, past = {each.stream.id: each for each in evidence.entry_states}, evidence.history.entries.by_id
    entry_ids = (entry_id_of(start.stream) for start in successes(evidence.spans, evidence.history.spans))
    entry_states = (active.get(name) or past.get(name) for name in entry_ids)
    return not any(each is not None and each.ending == Ending.RETURNED for each in entry_states)


def _embeddings_not_made_good(evidence: Evidence) -> list[Outcome]:
    """Returns the bad outcomes of embeddings. The same request, answered at any time, makes a bad one good."""
    ends = [(each.request.fingerprint, each.outcome) for each in evidence.embeddings if each.request and each.outcome]
    answered = {fingerprint for fingerprint, outcome in ends if outcome.state == State.COMPLETED}
    return [outcome for fingerprint, outcome in ends if fingerprint not in answered]


def _was_capped(evidence: Evidence) -> bool:
    """Returns whether a spend cap stopped a request that is no model call. A call says so itself."""
    is_capped = any(outcome.reason == Reason.SPEND_CAP for outcome in _embeddings_not_made_good(evidence))
    return is_capped and evidence.verdict != "accepted"


def _counts(call: Call) -> bool:
    """Returns whether a call bears on the run's state. A warm-up that went well shows no work."""
    return not call.request.warm_up or (call.standing and call.outcome.state != State.COMPLETED)


def _rests_on_embeddings(evidence: Evidence) -> bool:
    has_write = evidence.history.uses.has_write or any(use.proposal.access != Access.READ for use in evidence.uses)
    has_call = any(map(_counts, evidence.calls))
    return not (has_call or has_write or evidence.verdict)


_UNLESS_EXPIRED: Final = (
    Rule(
        "An approval is open",
        State.WAITING_FOR_APPROVAL,
        Reason.APPROVAL_OPEN,
        _a_use_is(ToolStatus.WAITING_FOR_APPROVAL),
    ),
    Rule(
        "A write is in doubt. An ordinary run's request to an MCP server counts only once no bad call stands",
        State.WAITING_FOR_TOOL,
        Reason.EFFECT_IN_DOUBT,
        _is_in_doubt,
    ),
    Rule(
        "A write is unconfirmed", State.WAITING_FOR_TOOL, Reason.EFFECT_UNCONFIRMED, _a_use_is(ToolStatus.UNCONFIRMED)
    ),
    Rule("A tool is running", State.WAITING_FOR_TOOL, Reason.TOOL_RUNNING, _a_use_is(ToolStatus.RUNNING)),
    Rule(
        "A tool was approved and has not run",
        State.WAITING_FOR_TOOL,
        Reason.APPROVAL_GRANTED,
        _a_use_is(ToolStatus.APPROVED),
    ),
    Rule(
        "An approval or its grant expired before its tool ran",
        State.WAITING_FOR_TOOL,
        Reason.APPROVAL_EXPIRED,
        _a_use_is(ToolStatus.APPROVAL_EXPIRED),
    ),
    Rule(
        "An entry is open",
        State.IN_PROGRESS,
        Reason.ENTRY_OPEN,
        lambda evidence: any(entry_state.is_open for entry_state in evidence.entry_states),
    ),
    Rule(
        "A stream has a gap, one that another names has not arrived, or there are only acts about the run",
        State.IN_PROGRESS,
        Reason.EVENTS_MISSING,
        Evidence.lacks_events,
    ),
    Rule(
        "An HTTP exchange is open",
        State.IN_PROGRESS,
        Reason.CALL_OPEN,
        lambda evidence: any(exchange.is_open for exchange in evidence.exchanges),
    ),
    Rule(
        "A spend cap stopped embeddings that were not sent since, or another request that is no model call, and no "
        "verdict accepts the run",
        State.FAILED,
        Reason.SPEND_CAP,
        _was_capped,
    ),
    Rule(
        "A write was refused, and no verdict accepts that",
        State.INCOMPLETE,
        Reason.WRITE_DENIED,
        _a_use_is(ToolStatus.REFUSED),
    ),
    Rule(
        "A write failed, and no verdict accepts that",
        State.INCOMPLETE,
        Reason.WRITE_FAILED,
        _a_use_is(ToolStatus.FAILED),
    ),
    Rule(
        "A request to an unknown endpoint was held back and not sent since, and no later verdict accepts that",
        State.INCOMPLETE,
        Reason.UNKNOWN_EVENT,
        Evidence.owes_request,
    ),
    Rule(
        "An entry left in order to wait, and no entry or accepted verdict has followed",
        State.WAITING_FOR_TOOL,
        Reason.NOT_RESUMED,
        lambda evidence: bool(evidence.suspended),
    ),
    Rule(
        "A span is open, and no call or embeddings give another state than completed",
        State.IN_PROGRESS,
        Reason.SPAN_OPEN,
        _waits_for_span,
    ),
    Rule(
        "It had model traffic that nobody read, no later verdict accepts that, and no call gives another state",
        State.INCOMPLETE,
        Reason.UNREAD_TRAFFIC,
        lambda evidence: evidence.has_unread_traffic() and _of_calls(evidence)[0] == State.COMPLETED,
    ),
    Rule(
        "It has no call, embeddings, write or verdict, and an outermost span failed, with no retry that returned",
        State.INCOMPLETE,
        Reason.SPAN_FAILED,
        _has_failed_span,
    ),
    Rule(
        "It has none of those four, and no outermost span that returned in an entry that returned",
        State.INCOMPLETE,
        Reason.NO_EVIDENCE,
        _has_nothing,
    ),
)

RULES: Final = (
    Rule(
        "A write had more than one effect, and no operator has dealt with that",
        State.FAILED,
        Reason.EFFECT_DUPLICATED,
        lambda evidence: bool(evidence.duplicated),
    ),
    Rule(
        "It is consequential and holds an unknown event that is neither released nor allowed",
        State.FAILED,
        Reason.UNKNOWN_EVENT,
        _is_stopped,
    ),
    Rule(
        "Its owner cancelled it",
        State.CANCELLED,
        Reason.OWNER_CANCELLED,
        lambda evidence: bool(evidence.facts(Kind.RUN_CANCELLED)),
    ),
    Rule(
        "An entry raised, and none has taken its place since",
        State.FAILED,
        Reason.ENTRY_RAISED,
        lambda evidence: Reason.ENTRY_RAISED in evidence.failures(disputed=False),
    ),
    Rule(
        "A verdict rejected it, and none has accepted it since",
        State.FAILED,
        Reason.REJECTED,
        lambda evidence: Reason.REJECTED in evidence.failures(disputed=False),
    ),
    Rule(
        "Either of those, by the clocks or by the log's order but not by both",
        State.FAILED,
        Reason.ORDER_UNPROVEN,
        lambda evidence: bool(evidence.failures(disputed=True)),
    ),
    Rule("It expired before it ended, and has gone no further", State.INCOMPLETE, Reason.EXPIRED, _has_expired),
    *_UNLESS_EXPIRED,
)

OTHERWISE: Final = (
    "The worst state among the calls that still stand, or the embeddings of a run that has nothing else; "
    "completed if none stands"
)


def _of_standing_calls(evidence: Evidence) -> list[Outcome]:
    """Returns the outcomes of the calls that stand.

    Those whose order is disputed come last, so that an equally bad one whose fault is plain gives the reason.
    """
    plain, disputed = [], []
    for call in evidence.calls:
        if (
            call.standing
            and call.outcome.state in BAD_STATES
            and (end := call.end)
            and evidence.timeline.is_disputed(end)
        ):
            disputed.append(Outcome(state=call.outcome.state, reason=Reason.ORDER_UNPROVEN))
        elif call.standing:
            plain.append(call.outcome)
    return plain + disputed


def _first_that_fits(rules: tuple[Rule, ...], evidence: Evidence) -> tuple[str, str | None]:
    for rule in rules:
        if rule.fits(evidence):
            return rule.state, rule.reason
    return _of_calls(evidence)


def _of_calls(evidence: Evidence) -> tuple[str, str | None]:
    outcomes = _of_standing_calls(evidence)
    if _rests_on_embeddings(evidence):
        outcomes = _embeddings_not_made_good(evidence)
    worst = max(outcomes, key=lambda outcome: SEVERITY[outcome.state], default=None)
    return (worst.state, worst.reason) if worst else (State.COMPLETED, None)


def state_of(evidence: Evidence) -> tuple[str, str | None]:
    """Returns the run's state, and the reason."""
    return _first_that_fits(RULES, evidence)
