"""Builds the analysts' rows for a call, another paid request, a tool use or a span. None of them reads content."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.projections.analytics.bills import Bill, call_id_of
from runfold.projections.analytics.costs import Cost
from runfold.projections.analytics.totals import ms_between, text, time
from runfold.projections.fold.calls import Call
from runfold.projections.fold.facts import TimedFact
from runfold.projections.fold.scores import GivenScore
from runfold.projections.fold.spans import SpanState, span_around
from runfold.projections.fold.tools import ToolUse
from runfold.projections.store import tables
from runfold.projections.store.analytics_writer import TABLES, Row, Rows
from runfold.projections.store.removal import user_digest
from runfold.schemas import Fault, Outcome, Reason, Reply, Request, State, ToolStatus, Usage

_IN_ORDER: Final[dict[sa.Table, tuple[Callable[[dict[str, Any]], Row], int]]] = {
    table: (operator.itemgetter(*table.columns.keys()), len(table.primary_key)) for table in TABLES
}


class RunColumns(NamedTuple):
    """What every row repeats of its run."""

    run_id: str
    tenant: str | None
    workflow: str | None


def _add(rows: Rows, table: sa.Table, values: dict[str, Any]) -> None:
    pick, key_size = _IN_ORDER[table]
    row = pick(values)
    rows[table, row[:key_size]] = row


def of_call(run_columns: RunColumns, call: Call, state: str, reason: str | None, bill: Bill) -> Rows:
    first, deciding = call.exchanges[0], call.deciding
    fault = deciding.error.detail.error if deciding.error else None
    if fault is None and deciding.closing and not deciding.has_terminal:
        fault = Fault(type=deciding.closing.error_type)
    outcome = Outcome(
        state=state, reason=reason, refused=call.outcome.refused, object_id=call.object_id, model=call.model
    )
    times = call.started_at, call.first_output_at, call.ended_at
    rows = _call_rows(
        run_columns,
        first.stream.id,
        call.request,
        call.created.reply,
        outcome,
        fault,
        call.usage_spent,
        times,
        bill,
        span_around(first.stream),
    )
    return rows | of_replies(run_columns, ((each.stream.id, each.reply) for each in call.exchanges[1:]))


def of_replies(run_columns: RunColumns, replies: Iterable[tuple[str, Reply | None]]) -> Rows:
    """Returns the rows of request ids. Each reply comes with the id of its exchange."""
    rows: Rows = {}
    for exchange_id, reply in replies:
        if reply and reply.request_id:
            values = {
                "run_id": run_columns.run_id,
                "exchange_id": text(exchange_id),
                "request_id": text(reply.request_id),
            }
            _add(rows, tables.request_ids, values)
    return rows


def of_request(run_columns: RunColumns, timed: TimedFact, bill: Bill) -> Rows:
    detail = timed.fact.detail
    request, outcome = detail.request or Request(), detail.outcome or _outcome_by_status(detail.reply)
    times = timed.at, None, None
    span_id = detail.span.parent if detail.span else None
    return _call_rows(
        run_columns, call_id_of(timed), request, detail.reply, outcome, None, detail.usage, times, bill, span_id
    )


def _outcome_by_status(reply: Reply | None) -> Outcome:
    if reply is None:
        return Outcome(state=State.FAILED, reason=Reason.CONNECTION_FAILED)
    if reply.status >= 300:
        return Outcome(state=State.FAILED, reason=Reason.HTTP_ERROR)
    return Outcome(state=State.COMPLETED)


def _call_rows(
    run_columns: RunColumns,
    call_id: str,
    request: Request,
    reply: Reply | None,
    outcome: Outcome,
    fault: Fault | None,
    usage: Usage | None,
    times: tuple[int, int | None, int | None],
    bill: Bill,
    span_id: str | None,
) -> Rows:
    rows: Rows = {}
    started_at, first_output_at, ended_at = times
    shared = run_columns._asdict() | {
        "call_id": text(call_id),
        "provider": bill.charge.provider,
        "started_at": time(started_at),
    }
    call = {
        "purpose": text(request.purpose),
        "api": text(request.api),
        "host": text(request.host),
        "requested_model": text(request.model),
        "model": text(outcome.model),
        "state": text(outcome.state),
        "reason": text(outcome.reason),
        "refused": outcome.refused,
        "streamed": request.streamed,
        "attempt": request.attempt,
        "http_status": reply.status if reply else None,
        "error_code": text(fault.code) if fault else None,
        "error_type": text(fault.type) if fault else None,
        "request_id": text(reply.request_id) if reply else None,
        "provider_object_id": text(outcome.object_id),
        "custom_id": text(request.custom_id),
        "trace_id": text(request.trace_id),
        "span_id": text(span_id),
        "service": text(request.service),
        "release": text(request.release),
        "first_output_at": time(first_output_at),
        "ended_at": time(ended_at),
        "ms_to_first_output": ms_between(started_at, first_output_at),
        "ms_to_end": ms_between(started_at, ended_at),
        "input_tokens": usage.input_tokens if usage else None,
        "output_tokens": usage.output_tokens if usage else None,
    }
    _add(rows, tables.calls, shared | call | _of_cost(bill.charge.cost))
    for number, (kind, model, used, cost, units_usd) in enumerate(bill.parts):
        part = {
            "part": number,
            "kind": text(kind),
            "model": text(model),
            "certainty": text(used.certainty),
            "service_tier": text(used.service_tier),
            "input_tokens": used.input_tokens,
            "output_tokens": used.output_tokens,
            "cached_input_tokens": used.cached_input_tokens,
            "cache_write_tokens": used.cache_write_tokens,
            "reasoning_tokens": used.reasoning_tokens,
            "units": json.dumps({text(k): n for k, n in sorted(used.units.items())}) if used.units else None,
            "units_cost_usd": units_usd,
        }
        _add(rows, tables.usage, shared | part | _of_cost(cost))
    for number, (tool, at, is_error) in enumerate(bill.hosted):
        use = {
            "number": number,
            "tool": text(tool.name),
            "provider_call_id": text(tool.call_id),
            "executor": text(tool.executor),
            "authority": text(tool.authority),
            "billable_unit": text(tool.billable_unit),
            "status": text(tool.status),
            "is_error": is_error,
            "started_at": time(at),
        }
        _add(rows, tables.hosted_tool_uses, shared | use)
    return rows


def _of_cost(cost: Cost) -> dict[str, Any]:
    usd, status, note, version = cost
    return {"cost_usd": usd, "cost_status": status, "cost_note": text(note), "price_version": version}


def of_score(run_columns: RunColumns, score: GivenScore) -> Rows:
    values = {
        "score_id": score.stream_id,
        "name": text(score.name),
        "type": text(score.type),
        "value": None if isinstance(score.value, str) else float(score.value),
        "category": text(score.value) if isinstance(score.value, str) else None,
        "actor": text(score.actor),
        "source": text(score.source),
        "scored_at": time(score.at),
    }
    rows: Rows = {}
    _add(rows, tables.scores, run_columns._asdict() | values)
    return rows


def of_users(run_columns: RunColumns, entered_at: Mapping[str, int]) -> Rows:
    rows: Rows = {}
    for user, at in entered_at.items():
        values = {"run_id": run_columns.run_id, "user_digest": user_digest(user), "entered_at": time(at)}
        _add(rows, tables.run_users, values)
    return rows


def of_use(run_columns: RunColumns, use: ToolUse) -> Rows:
    stream, proposal, approval = use.stream, use.proposal, use.approval
    attempt = use.receipt.fact.detail.attempt if use.receipt else None
    answers = [decision.answer for fact in stream.facts if (decision := fact.detail.decision)]
    error = (use.closing.error_type if use.closing else None) or (attempt.error if attempt else None)
    ended_at = stream.last_at if use.closing else None
    values = {
        "use_id": text(stream.id),
        "span_id": text(span_around(stream)),
        "tool": text(proposal.tool),
        "version": text(proposal.version),
        "access": text(proposal.access),
        "status": text(use.status),
        "operation_id": text(proposal.operation_id),
        "external_id": text(attempt.external_id) if attempt else None,
        "attempts": len(use.attempts),
        "amount": use.paid_amount,
        "asked_amount": proposal.amount,
        "from_record": use.from_record,
        "compensates": text(proposal.compensates),
        "policy_answer": text(answers[-1]) if answers else None,
        "approval_state": text(approval.state) if approval else None,
        "decided_by": text(approval.actor) if approval else None,
        "error_code": None if use.status == ToolStatus.SUCCEEDED else text(error),
        "started_at": time(stream.first_at),
        "ended_at": time(ended_at),
        "ms_to_end": ms_between(stream.first_at, ended_at),
    }
    rows: Rows = {}
    _add(rows, tables.tool_uses, run_columns._asdict() | values)
    return rows


def of_span(run_columns: RunColumns, span: SpanState) -> Rows:
    started_at, ended_at = span.stream.first_at, span.closed.at if span.closed else None
    values = {
        "span_id": text(span.stream.id),
        "parent_span_id": text(span.span.parent),
        "name": text(span.span.name),
        "status": text(span.status),
        "error_type": text(span.error_type),
        "started_at": time(started_at),
        "ended_at": time(ended_at),
        "ms_to_end": ms_between(started_at, ended_at),
    }
    rows: Rows = {}
    _add(rows, tables.spans, run_columns._asdict() | values)
    return rows
