"""Shows one run, for a person to read."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import field, quotation
from runfold.cli.output.phrases import listed
from runfold.cli.render.conversation import print_conversation
from runfold.cli.render.spans import print_spans
from runfold.schemas.vocabulary import Reason, State, ToolStatus

if TYPE_CHECKING:
    from runfold.conversation.models import Turn
    from runfold.projections.views.figures import Descendants
    from runfold.projections.views.models import (
        CallView,
        ErrorView,
        HostedToolView,
        RunView,
        ToolRequestView,
        ToolUseView,
    )

_JUDGEMENTS: Final = {"model": "(a model's judgement)", "scripted": "(a scripted judgement)"}
_EVIDENCE_CHARS: Final = 300


def print_run(
    run: "RunView", turns: Sequence["Turn"] = (), *, is_whole: bool = False, descendants: "Descendants | None" = None
) -> None:
    """Prints a run. With `turns`, they follow its state, and its calls do not repeat what was said."""
    terminal.say(("Run ", "bold"), (run.run_id, "bold"))
    field("state", phrases.outcome(run.state, run.reason))
    field("calls", f"{run.call_count:,}, of which {run.bad_calls:,} ended badly")
    for operation_id in run.operations_in_doubt:
        field("in doubt", [(operation_id, "bold yellow"), f", see: runfold operations show {operation_id}"])
    for operation_id, ids in run.operations_duplicated.items():
        field("duplicated", [(operation_id, "bold red"), f" had the effects {listed(*ids)}"])
    print_unknown_events(run)
    if turns:
        print_conversation(turns, is_whole=is_whole)
        terminal.say()
        terminal.say(("Details", "bold"))
    field("workflow", listed(run.workflow, run.consequential and "(consequential)", between=" "))
    field("tenant", run.tenant)
    field("session", run.session)
    field("user", run.user)
    field("labels", listed(*(f"{name}={value}" for name, value in run.labels.items())))
    field("started", phrases.timestamp(run.started_at))
    field("updated", f"{phrases.timestamp(run.updated_at)}, {phrases.age(run.updated_at)} ago")
    field("tokens", phrases.tokens(run.input_tokens, run.output_tokens))
    field("cost", listed(phrases.cost(run.cost), run.cost.price_version and f"prices {run.cost.price_version}"))
    if descendants and descendants.runs:
        spent = phrases.summed_cost(descendants.cost_usd, descendants.unpriced_calls)
        field("children", f"{spent} more, in {phrases.count(descendants.runs, 'run')} at any depth")
    field("verdict", listed(run.verdict, run.verdict_reason, between=": "))
    for score in run.scores:
        said = f"{score.name}={phrases.score(score.value)}"
        kind = None if isinstance(score.value, str) else _JUDGEMENTS.get(score.source)  # Or it says why there is none.
        given = listed(said, kind, score.actor and f"by {score.actor}", between=" ")
        field("score", listed(given, score.comment, between=": "))
    field("parent", run.parent_run_id)
    for child in run.child_run_ids:
        field("child", child)
    for service in dict.fromkeys(listed(entry.service, entry.release, between=" ") for entry in run.entries):
        field("service", service)
    if any(entry.capture == "metadata" for entry in run.entries):
        field("capture", "metadata: text, arguments and error messages were not recorded")
    for entry in run.entries:
        field("raised", _error(entry.error))
        quotation("traceback", entry.error.traceback if entry.error else None)
    for other in run.other_requests:
        what = f"{other.method} {other.host or ''}{other.path or ''}"
        if other.purpose == "unread" and other.method == "POST":
            field("unread", f"{what}, {_http(other.http_status)}")
        elif other.purpose == "unread":
            field("unread", what if other.http_status else f"{what}, refused")
        else:
            field("request", f"{what}, {_http(other.http_status)}")
        if other.usage and other.usage.input_tokens is not None:
            field("embedded", listed(other.model, f"{other.usage.input_tokens:,} tokens"))
    for delivery in run.webhooks:
        field("webhook", listed(delivery.type, delivery.id))
    _print_calls_and_uses(run, with_output=not turns)
    print_spans(run)


def _print_calls_and_uses(run: "RunView", *, with_output: bool) -> None:
    """Prints the calls and the uses of tools in the order they began."""
    calls, uses = list(enumerate(run.calls, 1)), list(enumerate(run.tools, 1))
    while calls or uses:
        terminal.say()
        if calls and (not uses or calls[0][1].started_at <= uses[0][1].started_at):
            number, call = calls.pop(0)
            terminal.say((f"Call {number}", "bold"), "  ", provider_of(call))
            _print_call(call, with_output=with_output)
        else:
            number, use = uses.pop(0)
            terminal.say(
                (f"Tool {number}", "bold"), "  ", listed(use.tool, use.access, use.version and f"version {use.version}")
            )
            _print_use(use)


def _print_use(use: "ToolUseView") -> None:
    is_replaced = not use.standing and use.status != ToolStatus.SUCCEEDED
    field("status", [*phrases.use_status(use), (" [does not count towards the run's state]" * is_replaced, "dim")])
    if not (use.approval_decisions and use.error and use.error.code in ("approval_required", "approval_denied")):
        field("error", _error(use.error))  # Otherwise the decisions below say it, and say what holds now.
    quotation("traceback", use.error.traceback if use.error else None)
    if use.asked_amount and not use.from_record:
        field("amount", f"{use.amount:,} paid of {use.asked_amount:,} asked")
    field("arguments", None if use.arguments is None else phrases.as_json(use.arguments))
    field("operation", listed(use.operation_id, use.compensates and f"undoes {use.compensates}"))
    for each in use.decisions:
        rules = each.rules and f"rules {' '.join(each.rules)}"
        about = listed(
            f" at {each.stage}", each.principal and f"for {each.principal}", f"policy {each.policy_version}", rules
        )
        field("decision", [phrases.state(each.answer), listed(about, each.reason, between=": ")])
    field(
        "approval", listed(use.approval_id, use.approval_state, use.decided_by and f"by {use.decided_by}", between=" ")
    )
    for decision in use.approval_decisions:
        field("", phrases.approval_decision(decision))
    own = {attempt.number for attempt in use.receipts if attempt.source != "earlier"}
    for attempt in use.receipts:
        if attempt.source == "earlier" and attempt.number in own:
            continue  # A repeat's copy of that receipt, which would read as a second effect.
        told = listed(f"attempt {attempt.number}", phrases.receipt(attempt), attempt.reason, between=": ")
        field("on record" if use.from_record else "receipt", told)
    field("result", None if use.result is None else phrases.clipped(phrases.as_json(use.result), _EVIDENCE_CHARS))


def print_unknown_events(run: "RunView") -> None:
    for each in run.unknown_events:
        status = "released" if each.released else f"allowed by {each.allowed_by}" if each.allowed_by else "quarantined"
        field("unknown", [(f"{each.category} {each.type}", "yellow"), ", ", listed(each.api, status)])


def provider_of(call: "CallView") -> str:
    return listed(call.api, call.model or call.requested_model, call.attempt and f"retry {call.attempt}")


def _print_call(call: "CallView", *, with_output: bool) -> None:
    field("state", _call_state(call))
    field("error", _error(call.error))
    if with_output:
        quotation("reasoning", call.reasoning)
        print_output(call)
    else:
        for tool in call.hosted_tool_calls:
            field("hosted", listed(tool.name, _hosted_terms(tool), between=": "))
    field("usage", phrases.usage(call.usage))
    field("cost", phrases.cost(call.cost))
    reply = listed(
        _http(call.http_status),
        call.host and f"from {call.host}",
        call.host and call.ended_at and f"in {phrases.duration(call.started_at, call.ended_at)}",
        between=" ",
    )
    field("reply", listed(reply, call.provider_status and f"provider status {call.provider_status}"))
    field("ids", listed(call.provider_object_id, call.request_id and f"request {call.request_id}"))
    field("custom id", call.custom_id)
    field("trace", call.trace_id)


def _call_state(call: "CallView") -> list[terminal.Span]:
    if call.standing or call.state == State.COMPLETED:
        return phrases.outcome(call.state, call.reason)
    if call.reason in (Reason.TOOL_REQUESTED, Reason.APPROVAL_REQUESTED):  # It waits only while it stands.
        return [
            ("finished", "green"),
            f": it asked for {'a tool' if call.reason == Reason.TOOL_REQUESTED else 'an approval'}",
        ]
    return [*phrases.outcome(call.state, call.reason), (" [replaced by a later call or a verdict]", "dim")]


def print_output(call: "CallView") -> None:
    """Prints what the model said and did."""
    for request in call.tool_requests:
        field("tool", _request(request))
    for request in call.approval_requests:
        field("approval", _request(request))
    for tool in call.hosted_tool_calls:
        _print_hosted(tool)
    quotation("text", call.text)
    if call.structured_output is not None and not call.text:
        field("output", phrases.as_json(call.structured_output))
    quotation("refusal", call.refusal)
    for cited in call.citations:
        source = listed(cited.title, cited.url or cited.source_id, between=" ")
        field("citation", source or listed(cited.quote or cited.type) or "not recorded")


def _request(request: "ToolRequestView") -> str:
    arguments = None if request.arguments is None else phrases.as_json(request.arguments)
    return listed(listed(request.server, request.name, between="."), arguments, between=" ")


def _print_hosted(tool: "HostedToolView") -> None:
    field("hosted", [listed(tool.name, tool.status), (", with an error" if tool.is_error else "", "red")])
    field("", _hosted_terms(tool))
    for evidence in tool.evidence:
        field("evidence", phrases.clipped(phrases.as_json(evidence), _EVIDENCE_CHARS))


def _hosted_terms(tool: "HostedToolView") -> str:
    return f"executor {tool.executor}, authority {tool.authority}, billable unit {tool.billable_unit}"


def _http(status: int | None) -> str:
    return "no reply" if status is None else f"HTTP {status}"


def _error(error: "ErrorView | None") -> str | None:
    if error is None:
        return None
    return listed(listed(*dict.fromkeys((error.type, error.code))), error.message, between=": ")
