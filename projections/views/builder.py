"""Builds a run's view from its facts and its content."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Final

from msgspec import structs

from runfold.projections.analytics.bills import bill_of_call, bill_of_request, billed_requests_in, call_id_of
from runfold.projections.analytics.costs import Charge, summed
from runfold.projections.analytics.hosted_uses import session_hosted
from runfold.projections.analytics.pricing import BUNDLED, Prices
from runfold.projections.analytics.totals import totals_of, with_missing_costs
from runfold.projections.fold.calls import Call, ExchangeState
from runfold.projections.fold.content import Piece, WholeText, traceback_among, whole_texts
from runfold.projections.fold.entries import EntryState
from runfold.projections.fold.facts import Fact, RunFacts, TimedFact
from runfold.projections.fold.reducer import apply_without_offsets
from runfold.projections.fold.scores import GivenScore, scores_in
from runfold.projections.fold.session_items import SessionItem
from runfold.projections.fold.sessions import Session
from runfold.projections.fold.spans import SpanState, span_around
from runfold.projections.fold.status import RunStatus, total
from runfold.projections.fold.tools import ToolUse
from runfold.projections.store.rows import summary_fields
from runfold.projections.times import to_datetime
from runfold.projections.views import models
from runfold.projections.views.verdicts import verdict_revision
from runfold.schemas import Event, HostedTool, Kind, Purpose, Role, SpanStatus, Tool, ToolStatus
from runfold.schemas.events import LATEST_TIME
from runfold.schemas.kinds import KindRole, kinds_with
from runfold.schemas.text import joined, well_formed
from runfold.schemas.vocabulary import BAD_STATES

_MAX_DEPTH: Final = 200
_SUMMARY: Final = frozenset(models.RunSummary.model_fields)
_REQUEST_KINDS: Final = kinds_with(KindRole.REQUEST)


def view_of_events(run_id: str, events: Iterable[Event], prices: Prices = BUNDLED) -> models.RunView:
    """Folds a run from nothing. There must be at least one event."""
    run = RunFacts(run_id)
    increment = apply_without_offsets(run, events)
    return view_of(run, increment.content, prices=prices)


class _Texts:
    def __init__(self, content: Mapping[str, list[Piece]]) -> None:
        self._content = content
        self._by_stream = {stream_id: whole_texts(pieces) for stream_id, pieces in content.items()}
        self._by_seq = {(name, seq): text for name, body in self._by_stream.items() for seq, _, text in body}

    def of_stream(self, stream_id: str) -> list[WholeText]:
        return self._by_stream.get(stream_id, [])

    def at(self, stream_id: str, seq: int) -> str | None:
        return self._by_seq.get((stream_id, seq))

    def traceback(self, stream_id: str) -> str | None:
        return traceback_among(self._content.get(stream_id, ()))


def view_of(
    run: RunFacts,
    content: Mapping[str, list[Piece]],
    saved: Mapping[str, Charge] | None = None,
    *,
    prices: Prices = BUNDLED,
) -> models.RunView:
    """Builds a run's view. `saved` has, by call id, the cost that the fold gave each call. `prices` price any other."""
    status, texts = RunStatus(run), _Texts(content)
    evidence = status.evidence
    verdict = evidence.verdicts.holding
    children = (timed.fact.detail.child_run_id for timed in evidence.facts(Kind.CHILD_STARTED))
    standing = {entry_state.stream.id for entry_state in (*evidence.raised, *evidence.suspended)}
    summary = summary_fields(status.snapshot())
    summary["labels"] = evidence.labels()  # A snapshot may lack room for them all.
    # A view shows the tokens of every reply that the run read. Snapshots and tables count only those that it made.
    usages = [call.usage for call in evidence.calls if call.usage and not call.is_in_gateway]
    usages += [each.usage for each in evidence.embeddings if each.usage]
    summary["input_tokens"] = total(usage.input_tokens for usage in usages)
    summary["output_tokens"] = total(usage.output_tokens for usage in usages)
    charges = _charges(status, saved or {}, prices)
    costs = [charge.cost for charge in charges.values()]
    view = models.RunView(
        **summary,
        **{name: value for name, value in totals_of(status, costs)._asdict().items() if name in _SUMMARY},
        cost=models.CostView(**summed(with_missing_costs(status, costs))._asdict()),
        verdict_reason=texts.at(verdict.stream_id, verdict.seq) if verdict else None,
        verdicts=[
            models.VerdictView(
                value=act.value,
                actor=act.actor,
                reason=texts.at(timed.stream_id, timed.seq),
                at=to_datetime(timed.at),
                holds=timed == verdict,
            )
            for timed in evidence.facts(Kind.VERDICT)
            if (act := timed.fact.detail.act)
        ],
        cancelled=bool(evidence.facts(Kind.RUN_CANCELLED)),
        child_run_ids=list(dict.fromkeys(filter(None, children))),
        entries=[
            _entry(entry_state, texts, standing=entry_state.stream.id in standing)
            for entry_state in evidence.entry_states
        ],
        calls=[_call(call, status, texts, charges[call.exchanges[0].stream.id]) for call in evidence.calls],
        tools=[_tool(use, texts) for use in evidence.uses],
        spans=[_span(span, texts) for span in evidence.spans],
        operations_in_doubt=evidence.in_doubt,
        operations_duplicated=evidence.duplicated,
        scores=[_score(given, texts) for given in scores_in(run.streams.values())],
        unknown_events=[
            models.UnknownView(
                **structs.asdict(unknown),
                stream_id=timed.stream_id,
                seq=timed.seq,
                at=to_datetime(timed.at),
                cause=texts.at(timed.stream_id, timed.seq),
                released=(timed.stream_id, timed.seq) in evidence.released,
            )
            for timed in evidence.facts(Kind.UNKNOWN)
            if (unknown := timed.fact.detail.unknown)
        ],
        other_requests=[
            _other_request(timed, charges.get(call_id_of(timed))) for timed in evidence.facts(Kind.OTHER_REQUEST)
        ],
        webhooks=[
            models.WebhookView.model_validate(
                structs.asdict(webhook)
                | {"received_at": to_datetime(min(max(webhook.received_at, 0), timed.at))}
                | {"known": timed.fact.kind != Kind.UNKNOWN}
            )
            for timed in evidence.facts(Kind.WEBHOOK_LINKED, Kind.UNKNOWN)
            if (webhook := timed.fact.detail.webhook)
        ],
    )
    return view.model_copy(update={"verdict_revision": verdict_revision(view)})


def _charges(status: RunStatus, saved: Mapping[str, Charge], prices: Prices) -> dict[str, Charge]:
    charges = {}
    for call in status.evidence.calls:
        call_id = call.exchanges[0].stream.id
        charges[call_id] = saved.get(call_id) or bill_of_call(call, prices).charge
    for timed in billed_requests_in(status.evidence):
        call_id = call_id_of(timed)
        charges[call_id] = saved.get(call_id) or bill_of_request(timed, prices).charge
    return charges


def _tool(use: ToolUse, texts: _Texts) -> models.ToolUseView:
    stream, receipt, approval = use.stream, use.receipt, use.approval
    attempt = receipt.fact.detail.attempt if receipt else None
    result = texts.at(receipt.stream_id, receipt.seq) if receipt and use.status == ToolStatus.SUCCEEDED else None
    fields: dict[str, Any] = structs.asdict(use.proposal) | {"amount": use.paid_amount}
    return models.ToolUseView(
        **fields,
        asked_amount=use.proposal.amount,
        from_record=use.from_record,
        span_id=span_around(stream),
        id=stream.id,
        status=str(use.status),
        standing=use.standing,
        started_at=to_datetime(stream.first_at),
        ended_at=to_datetime(stream.last_at) if use.closing else None,
        arguments=parsed(texts.at(stream.id, stream.facts[0].seq)),
        result=parsed(result) if attempt and attempt.source != "operator" else None,
        external_id=attempt.external_id if attempt else None,
        error=_tool_error(use, texts),
        approval_id=approval.id if approval else None,
        approval_state=approval.state if approval else None,
        decided_by=approval.actor if approval else None,
        approval_expires_at=_datetime_or_none(approval.expires_at if approval else None),
        approval_decisions=[
            models.ApprovalDecisionView(
                approval_id=found.id,
                state=found.state,
                actor=None if found.state == "expired" else found.actor,
                at=to_datetime(timed.fact.at),
                reason=texts.at(timed.stream_id, timed.seq),
            )
            for timed in use.approval_decisions
            if (found := timed.fact.detail.approval)
        ],
        settles_at=_datetime_or_none(_settles_at(use)),
        decisions=[
            models.DecisionView(
                **structs.asdict(decision), at=to_datetime(fact.at), reason=texts.at(stream.id, fact.seq)
            )
            for fact in stream.facts
            if (decision := fact.detail.decision)
        ],
        receipts=[
            models.ReceiptView(
                **structs.asdict(each),
                at=to_datetime(timed.at),
                reason=texts.at(timed.stream_id, timed.seq) if each.source == "operator" else None,
            )
            for timed in use.receipts
            if (each := timed.fact.detail.attempt)
        ],
    )


def _score(given: GivenScore, texts: _Texts) -> models.ScoreView:
    own = {"id": given.stream_id, "at": to_datetime(given.at), "comment": texts.at(given.stream_id, 0)}
    return models.ScoreView.model_validate(given._asdict() | own)


def _tool_error(use: ToolUse, texts: _Texts) -> models.ErrorView | None:
    stream, closing = use.stream, use.closing
    if not (closing and closing.error_type) or use.status == ToolStatus.SUCCEEDED:
        return None
    # The words of a use that ended in doubt say so, which is untrue once a receipt has settled it.
    is_settled = closing.how in (ToolStatus.IN_DOUBT, ToolStatus.UNCONFIRMED) and use.status != closing.how
    told, traceback = texts.at(stream.id, stream.last_seq), texts.traceback(stream.id)
    message = None if is_settled else told
    # A use that was stored with its content and no traceback, as by 0.1.0 or in a playback, shows what was told.
    if closing.exception is None or (told is not None and traceback is None):
        return models.ErrorView(type=None, code=closing.error_type, message=message)
    # The closing has what the model was told. The exception's own words are in the attempt's receipt.
    receipts = (fact for fact in reversed(stream.facts) if fact.kind == Kind.TOOL_RECEIPT)
    own = next((fact for fact in receipts if (each := fact.detail.attempt) and each.source == "executor"), None)
    is_unclassified = own is not None and own.detail.attempt is not None and own.detail.attempt.error == "exception"
    if own is not None and is_unclassified and (said := texts.at(stream.id, own.seq)):
        is_only_the_class = (closing.how, closing.error_type) == (ToolStatus.FAILED, "exception")
        message = said if is_only_the_class or message is None else f"{said}\n{message}"
    name = closing.exception.rpartition(".")[2]
    return models.ErrorView(type=name, code=closing.error_type, message=message, traceback=traceback)


def _span(span: SpanState, texts: _Texts) -> models.SpanView:
    stream, closed = span.stream, span.closed
    output = next((text for _, kind, text in texts.of_stream(stream.id) if kind == Kind.SPAN_OUTPUT), None)
    return models.SpanView(
        id=stream.id,
        name=span.span.name,
        parent_id=span.span.parent,
        status=str(span.status),
        started_at=to_datetime(stream.first_at),
        ended_at=to_datetime(closed.at) if closed else None,
        input=parsed(texts.at(stream.id, span.opened.seq)),
        output=parsed(output),
        error=_exception(stream.id, closed, texts) if span.status is SpanStatus.FAILED else None,
    )


def _exception(stream_id: str, closed: Fact | None, texts: _Texts) -> models.ErrorView | None:
    if closed is None or (closing := closed.detail.closing) is None:
        return None
    message = texts.at(stream_id, closed.seq)
    return models.ErrorView(type=closing.error_type, code=None, message=message, traceback=texts.traceback(stream_id))


def _settles_at(use: ToolUse) -> int | None:
    last = max(use.attempts, default=None)
    found = (each for fact in use.stream.facts if (each := fact.detail.attempt) and each.number == last)
    return max((each.settles_at for each in found if each.settles_at is not None), default=None)


def _datetime_or_none(micros: int | None) -> datetime | None:
    return None if micros is None else to_datetime(max(min(micros, LATEST_TIME), 0))


def _other_request(timed: TimedFact, charge: Charge | None) -> models.OtherRequestView:
    request, reply = timed.fact.detail.request, timed.fact.detail.reply
    outcome, usage = timed.fact.detail.outcome, timed.fact.detail.usage
    return models.OtherRequestView(
        purpose=request.purpose if request else Purpose.OTHER,
        state=str(outcome.state) if outcome else None,
        model=(outcome.model if outcome else None) or (request.model if request else None),
        usage=models.UsageView.model_validate(structs.asdict(usage) if usage else {}) if outcome else None,
        cost=models.CostView(**charge.cost._asdict()) if charge else None,
        at=to_datetime(timed.at),
        method=request.method if request else "",
        host=request.host if request else None,
        path=request.path if request else None,
        http_status=reply.status if reply else None,
    )


def _entry(entry_state: EntryState, texts: _Texts, *, standing: bool) -> models.EntryView:
    entry, closed = entry_state.entry, entry_state.closed
    error = _exception(entry_state.stream.id, closed, texts) if entry_state.raised else None
    return models.EntryView(
        id=entry_state.stream.id,
        principal=entry.principal if entry else None,
        session=entry.session if entry else None,
        user=entry.user if entry else None,
        taken_over=entry_state.is_dead,
        causes=entry.causes if entry else [],
        standing=standing,
        workflow=entry.workflow if entry else None,
        service=entry.service if entry else None,
        release=entry.release if entry else None,
        capture=entry.capture if entry else None,
        opened_at=to_datetime(entry_state.stream.first_at),
        closed_at=to_datetime(closed.at) if closed else None,
        error=error,
    )


def _with_sound_keys(members: dict[str, Any]) -> dict[str, Any]:
    return {well_formed(key): member for key, member in members.items()}


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal} would be dumped as null")
    return number


def parsed(text: str | None) -> Any:
    """Parses JSON.

    JSON that redaction has broken, or that pydantic could not dump as it is, is returned as its text.
    """
    if text is None:
        return None
    try:
        value = json.loads(text, object_hook=_with_sound_keys, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        return text
    level = [value]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := list(itertools.chain.from_iterable(inner))):
            return value
    return text


@dataclass
class Output:
    """What a call has produced, over one exchange and the resumes that went on from it."""

    appended: dict[str, list[str]] = field(default_factory=dict)
    structured: Any = None
    requests: dict[tuple[str, object], models.ToolRequestView] = field(default_factory=dict)
    hosted: dict[str, tuple[HostedTool, Any]] = field(default_factory=dict)
    results: list[tuple[Tool, Any]] = field(default_factory=list)
    citations: list[models.CitationView] = field(default_factory=list)

    def read(self, exchange: ExchangeState, texts: _Texts) -> None:
        stream = exchange.stream
        for _, kind, text in texts.of_stream(stream.id):
            if kind == Kind.TEXT_SNAPSHOT:
                self.appended[Kind.TEXT_DELTA] = [text or ""]
            elif kind == Kind.STRUCTURED_PAYLOAD:
                self.structured = parsed(text)
            elif kind == Kind.CITATION:
                fields = parsed(text)
                self.citations.append(models.CitationView.model_validate(fields if isinstance(fields, dict) else {}))
            else:
                self.appended.setdefault(kind, []).append(text or "")
        earlier = {(kind, request.call_id) for (kind, _), request in self.requests.items() if request.call_id}
        request_seqs = [fact.seq for fact in stream.facts if fact.kind in _REQUEST_KINDS]
        for fact in stream.facts:
            tool, hosted = fact.detail.tool, fact.detail.hosted
            if not (tool or hosted):
                continue
            body = parsed(texts.at(stream.id, fact.seq))
            if hosted:
                _, before = self.hosted.get(hosted.call_id, (None, None))
                self.hosted[hosted.call_id] = hosted, before if body is None else body
            elif tool and fact.kind == Kind.TOOL_RESULT:
                self.results.append((tool, body))
            elif tool and fact.seq in request_seqs and (fact.kind, tool.call_id) not in earlier:
                self.requests[fact.kind, (stream.id, fact.seq)] = models.ToolRequestView(
                    id=f"{stream.id}/{request_seqs.index(fact.seq)}",
                    call_id=tool.call_id,
                    name=tool.name,
                    arguments=body,
                    redacted=fact.detail.redacted,
                    type=tool.type,
                    server=tool.server,
                )

    def text(self, kind: str) -> str:
        return joined(self.appended.get(kind, []))

    def requests_of(self, kind: str) -> list[models.ToolRequestView]:
        return [request for (each, _), request in self.requests.items() if each == kind]

    def hosted_calls(self) -> list[models.HostedToolView]:
        return [
            models.HostedToolView(
                **structs.asdict(hosted),
                is_error=any(tool.is_error for tool, _ in results),
                evidence=[each for each in (evidence, *(body for _, body in results)) if each is not None],
            )
            for hosted, evidence in self.hosted.values()
            for results in [[result for result in self.results if result[0].call_id == hosted.call_id]]
        ]


def _session_output(session: Session, texts: _Texts) -> Output:
    """Returns a session's output: each message, request and hosted call once, from its fullest report."""

    def body(each: SessionItem) -> str | None:
        return texts.at(each.exchange.stream.id, each.fact.seq)

    output = Output()
    for kind, roles in ((Kind.TEXT_DELTA, (Role.TEXT, Role.PARTIAL_TEXT)), (Kind.REASONING, (Role.REASONING,))):
        groups = (group for group in session.items(*roles) if not session.is_subagents(group[0]))
        best = (max(group, key=lambda each: (each.item.role == Role.TEXT, len(body(each) or ""))) for group in groups)
        output.appended[kind] = ["\n\n".join(filter(None, map(body, best)))]
    request_seqs = {
        (exchange.stream.id, fact.seq): number
        for exchange in session.exchanges
        for number, fact in enumerate(each for each in exchange.stream.facts if each.kind in _REQUEST_KINDS)
    }
    for role in (Role.TOOL_REQUEST, Role.APPROVAL_REQUEST):
        for first, *_ in session.items(role):
            place, tool = (first.exchange.stream.id, first.fact.seq), first.fact.detail.tool or Tool()
            output.requests[role, place] = models.ToolRequestView(
                id=f"{place[0]}/{request_seqs.get(place, f'answered-{place[1]}')}",
                call_id=tool.call_id,
                name=tool.name,
                arguments=parsed(body(first)),
                redacted=first.fact.detail.redacted,
                type=tool.type,
                server=tool.server,
            )
    results = {first.item.id: first for first, *_ in session.items(Role.RESULT)}
    output.results = [(each.fact.detail.tool or Tool(), parsed(body(each))) for each in results.values()]
    for hosted, _, last in session_hosted(session):
        output.hosted[hosted.call_id] = hosted, parsed(body(last))
    return output


def _output(call: Call, texts: _Texts) -> Output:
    if isinstance(call, Session):
        return _session_output(call, texts)
    output = Output()
    for exchange in call.output_exchanges:
        output.read(exchange, texts)
    return output


def text_of(call: Call, content: Mapping[str, list[Piece]]) -> str:
    """Returns the text that the call's view has."""
    return _output(call, _Texts(content)).text(Kind.TEXT_DELTA)


def _error(exchange: ExchangeState, texts: _Texts) -> models.ErrorView | None:
    stream, fact, closing = exchange.stream, exchange.error, exchange.closing
    if fact and (fault := fact.detail.error):
        return models.ErrorView(type=fault.type, code=fault.code, message=texts.at(stream.id, fact.seq))
    if closing and closing.error_type and not exchange.has_terminal:
        return models.ErrorView(type=closing.error_type, code=None, message=texts.at(stream.id, stream.last_seq))
    return None


def _call(call: Call, status: RunStatus, texts: _Texts, charge: Charge) -> models.CallView:
    first, request, output = call.exchanges[0], call.request, _output(call, texts)
    (state, reason), reply = status.state_of_call(call), call.created.reply
    usage, output_at, ended_at = call.usage, call.first_output_at, call.ended_at
    return models.CallView(
        id=first.stream.id,
        state=str(state),
        reason=reason and str(reason),
        provider_status=call.outcome.provider_status,
        refused=call.outcome.refused,
        standing=call.standing,
        provider=charge.provider,
        api=request.api,
        host=request.host,
        requested_model=request.model,
        model=call.model,
        provider_object_id=call.object_id,
        custom_id=request.custom_id,
        request_id=reply.request_id if reply else None,
        trace_id=request.trace_id,
        http_status=reply.status if reply else None,
        streamed=request.streamed,
        attempt=request.attempt,
        exchanges=len(call.exchanges),
        started_at=to_datetime(call.started_at),
        first_output_at=None if output_at is None else to_datetime(output_at),
        ended_at=None if ended_at is None else to_datetime(ended_at),
        text=output.text(Kind.TEXT_DELTA),
        reasoning=output.text(Kind.REASONING),
        refusal=output.text(Kind.REFUSAL),
        structured_output=None if call.outcome.state in BAD_STATES else output.structured,
        tool_requests=output.requests_of(Kind.TOOL_REQUEST),
        approval_requests=output.requests_of(Kind.APPROVAL_REQUEST),
        hosted_tool_calls=output.hosted_calls(),
        citations=output.citations,
        usage=models.UsageView.model_validate(structs.asdict(usage) if usage else {}),
        cost=models.CostView(**charge.cost._asdict()),
        error=_error(call.deciding, texts),
        span_id=span_around(first.stream),
    )


def output_of(call: Call, content: Mapping[str, list[Piece]]) -> tuple[Output, models.ErrorView | None]:
    """Returns what one call produced, and its error. `content` need only have its exchanges."""
    texts = _Texts(content)
    return _output(call, texts), _error(call.deciding, texts)


def view_of_use(use: ToolUse, content: Mapping[str, list[Piece]]) -> models.ToolUseView:
    """Builds one tool use's view. `content` need only have its stream and those of its receipts."""
    return _tool(use, _Texts(content))
