"""Explains a run's state in plain words, from its own facts, and says what to do next."""

import shlex
from collections.abc import Callable
from typing import Final

from runfold.ops.explain import runs, spans, tools
from runfold.ops.explain.calls import call_explainer, spend_cap
from runfold.ops.explain.context import ExplanationContext, NextStep, count
from runfold.ops.explain.exceptions import RaisedException, exceptions_of
from runfold.ops.explain.handlers import describe_handler
from runfold.ops.handlers import ResumptionView
from runfold.projections.views.models import RunView, View
from runfold.schemas import Reason, State, ToolStatus
from runfold.schemas.vocabulary import BAD_STATES, REASONS

__all__ = ["Explanation", "NextStep", "explain"]


class Explanation(View):
    run_id: str
    state: str
    reason: str | None
    headline: str
    details: list[str]
    steps: list[NextStep]
    exceptions: list[RaisedException] = []
    """The latest few of its entries, tools and spans, whether or not they bear on the state."""


def explain(view: RunView, resumption: ResumptionView | None = None) -> Explanation:
    context, reason = ExplanationContext(view, resumption), view.reason
    describe_handler(context)
    if reason not in (Reason.EFFECT_IN_DOUBT, Reason.TOOL_RUNNING):  # Whatever the state, these come first.
        for operation in context.first_few(view.operations_in_doubt):
            context.add_detail(f"The operation {operation} has no receipt, so its write may or may not have happened.")
            tools.suggest_settling(context, operation)
    if reason is None:
        runs.without_reason(context)
    elif reason in EXPLAINERS:
        EXPLAINERS[reason](context)
    else:
        context.add_detail(f"This version does not know the reason {reason!r}, which a later one has written.")
        context.suggest_replay()
    _add_other_findings(context)
    state = view.state.replace("_", " ").replace("for tool", "for a tool")
    headline = f"The run {view.run_id} {'' if state in (State.COMPLETED, State.FAILED) else 'is '}{state}."
    if reason in REASONS:
        headline += " " + REASONS[reason].replace("`", "")
    return Explanation(
        run_id=view.run_id,
        state=view.state,
        reason=reason,
        headline=headline,
        details=context.details,
        steps=context.steps,
        exceptions=exceptions_of(view),
    )


def _add_other_findings(context: ExplanationContext) -> None:
    """Adds what the run's state does not show."""
    run = context.run
    if replaced := sum(call.state in BAD_STATES and not call.standing for call in run.calls):
        calls = f"{count(replaced, 'call')} that ended badly"
        if any(call.standing and call.state in BAD_STATES for call in run.calls):  # It may be one of those others.
            context.add_detail(f"Others have taken the place of {calls}.")
        elif run.verdict != "accepted":
            context.add_detail(f"Another call made up for {calls}.")
        elif replaced == len(run.calls):
            context.add_detail(f"The verdict made up for {calls}.")
        else:
            context.add_detail(f"Another call or a verdict made up for {calls}.")
    tools.other_decisions(context)
    if run.quarantined and run.reason != Reason.UNKNOWN_EVENT:
        context.add_detail(f"It holds {count(run.quarantined, 'unknown event')} that did not stop it.")
        context.add_step("See what is in quarantine.", f"runfold quarantine list --run {shlex.quote(run.run_id)}")


EXPLAINERS: Final[dict[str, Callable[[ExplanationContext], None]]] = {
    Reason.HTTP_ERROR: call_explainer(
        "Read the provider's answer. A 429 or a 5xx may pass; others need a change.", "show"
    ),
    Reason.SPEND_CAP: spend_cap,
    Reason.PROVIDER_ERROR: call_explainer(
        "Read the provider's error, and quote the request id to the provider.", "show"
    ),
    Reason.CONNECTION_FAILED: call_explainer(
        "Check the way to the host: its name, the proxy and the timeouts.", "show"
    ),
    Reason.PROVIDER_CANCELLED: call_explainer("See whether the cancel was sent from here."),
    Reason.TOKEN_LIMIT: call_explainer("Compare the usage with the limit, then raise it or shorten the input.", "show"),
    Reason.PROVIDER_LIMIT: call_explainer("See which limit it was, then raise it or split the work.", "show"),
    Reason.REFUSAL: call_explainer("Read what was asked. The same prompt is likely to be refused again."),
    Reason.CONTENT_FILTER: call_explainer("Read what was asked, and what had come when it was blocked."),
    Reason.INVALID_ARGUMENTS: call_explainer(
        "Read the arguments as they came. They were cut, or came in two versions."
    ),
    Reason.INVALID_OUTPUT: call_explainer("Compare the output with the schema that was asked for.", "show"),
    Reason.PROVIDER_STOPPED: call_explainer("Look the provider's word up in its documentation.", "show"),
    Reason.UNKNOWN_STOP: call_explainer(
        "Read the last frames. A server or a proxy left the reason out, or gave a new one."
    ),
    Reason.ITEMS_FAILED: call_explainer(
        "Find the failed items in its child runs, and send exactly those in a new batch.", "show"
    ),
    Reason.ITEMS_MISSING: call_explainer("Compare the items in its child runs with the batch's input.", "show"),
    Reason.GAP: call_explainer("See where the reply breaks. A proxy may drop or join frames."),
    Reason.STREAM_CUT: call_explainer("See where it ends. A proxy's idle or size limit is the usual cause."),
    Reason.CONNECTION_LOST: call_explainer(
        "See when it broke, and compare that with the client's and proxies' timeouts."
    ),
    Reason.READER_LEFT: call_explainer("See where the application stopped. Look for a break or a return in its loop."),
    Reason.READER_CANCELLED: call_explainer("See when it was. Look for a deadline, or a caller that went away."),
    Reason.PAUSED: call_explainer("Have the application send this reply back, so that the turn goes on.", "show"),
    Reason.BACKGROUND: call_explainer("Look again later. The application or a follower must fetch the job.", "why"),
    Reason.TOOL_REQUESTED: call_explainer("Have the application run what is asked for, and send the result.", "show"),
    Reason.APPROVAL_REQUESTED: call_explainer("Have the application decide with run.approve, and answer.", "show"),
    Reason.HOSTED_POLICY: call_explainer("Compare the hosted tool's evidence with the run's HostedPolicy.", "show"),
    Reason.WRITER_DIED: call_explainer("See how far the call had got. The provider may have finished it."),
    Reason.UNKNOWN_EVENT: runs.unknown_event,
    Reason.OWNER_CANCELLED: runs.owner_cancelled,
    Reason.ENTRY_RAISED: runs.entry_raised,
    Reason.REJECTED: runs.rejected,
    Reason.ORDER_UNPROVEN: runs.order_unproven,
    Reason.EXPIRED: runs.expired,
    Reason.ENTRY_OPEN: runs.still_open,
    Reason.CALL_OPEN: runs.still_open,
    Reason.EVENTS_MISSING: runs.events_missing,
    Reason.NO_EVIDENCE: runs.no_evidence,
    Reason.UNREAD_TRAFFIC: runs.unread_traffic,
    Reason.SPAN_OPEN: spans.span_open,
    Reason.SPAN_FAILED: spans.span_failed,
    Reason.APPROVAL_OPEN: tools.approval_open,
    Reason.APPROVAL_GRANTED: tools.approval_granted,
    Reason.APPROVAL_EXPIRED: tools.approval_expired,
    Reason.EFFECT_IN_DOUBT: tools.unsettled(ToolStatus.IN_DOUBT, "no receipt says what came of it"),
    Reason.EFFECT_UNCONFIRMED: tools.unsettled(ToolStatus.UNCONFIRMED, "was sent, but has no confirmation"),
    Reason.EFFECT_DUPLICATED: tools.effect_duplicated,
    Reason.TOOL_RUNNING: tools.tool_running,
    Reason.NOT_RESUMED: tools.not_resumed,
    Reason.WRITE_DENIED: tools.unsuccessful_write(ToolStatus.REFUSED, "was refused"),
    Reason.WRITE_FAILED: tools.unsuccessful_write(ToolStatus.FAILED, "failed"),
}
