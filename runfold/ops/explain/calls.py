"""Explains the states that a run has from its calls."""

import shlex
from collections.abc import Callable

from runfold.ops.explain.context import NAMED_AT_MOST, ExplanationContext, command_line, count, error_of, excerpt, when
from runfold.producers.recording.spend import REFUSAL_STATUS
from runfold.projections.views.models import CallView
from runfold.schemas import Reason
from runfold.schemas.vocabulary import BAD_STATES


def describe_call(context: ExplanationContext, call: CallView) -> None:
    run = context.run
    release = next((each.release for each in run.entries if each.id == call.id.partition(".")[0]), None)
    asked = [each.name or "a tool" for each in (*call.tool_requests, *call.approval_requests)]
    lacks_reason = call.reason == Reason.UNKNOWN_STOP and not call.provider_status
    context.add_detail(
        f"Call {run.calls.index(call) + 1} of {len(run.calls)}, to {call.model or call.requested_model or 'a model'}"
        f" by {call.api}, began at {when(call.started_at)}{f' in the release {release}' if release else ''}.",
        f"It was retry {call.attempt}." if call.attempt else None,
        f"The HTTP status was {call.http_status}." if (call.http_status or 0) >= 300 else None,
        f"The provider says {call.provider_status}." if call.provider_status not in (None, "completed") else None,
        "The server ended the reply without a finish reason." if lacks_reason else None,
        f"{count(len(call.text), 'character')} of text arrived." if call.text else None,
        f"The refusal is {excerpt(call.refusal)}" if call.refusal else None,
        f"It asks for {', '.join(asked[:NAMED_AT_MOST])}." if asked else None,
        error_of(call.error),
        f"The provider's request id is {call.request_id}." if call.request_id else None,
    )


def call_explainer(advice: str, words: str = "replay") -> Callable[[ExplanationContext], None]:
    """Returns the explainer of a reason that a run has from its calls, or else from its embeddings."""

    def explainer(context: ExplanationContext) -> None:
        run = context.run
        for call in context.first_few([call for call in run.calls if call.standing and call.reason == run.reason]):
            describe_call(context, call)
        for each in context.first_few(
            [each for each in run.other_requests if each.state == run.state and not run.calls]
        ):
            context.add_detail(f"Its request to {each.path} at {when(each.at)} got the HTTP status {each.http_status}.")
        context.add_step(advice, command_line(words, run.run_id))
        if run.state in BAD_STATES:
            if run.calls:
                context.add_detail(
                    "A good call with the same input, a continuation or a verdict makes up for a bad call.",
                    None if run.consequential else "So does a call whose conversation goes on from it.",
                )
            context.suggest_resuming()
            context.suggest_accepting()

    return explainer


def spend_cap(context: ExplanationContext) -> None:
    describe_refusals(context)
    context.suggest_resuming()
    context.suggest_accepting()


def describe_refusals(context: ExplanationContext) -> None:
    """Says which requests a spend cap has refused, and what can be done about that."""
    run = context.run
    for call in context.first_few([call for call in run.calls if call.standing and call.reason == Reason.SPEND_CAP]):
        refusal = call.error.message if call.error else None
        context.add_detail(
            f"Call {run.calls.index(call) + 1} of {len(run.calls)} was refused by a spend cap",
            f"at {when(call.started_at)}.",
            refusal,
        )
    for each in context.first_few([each for each in run.other_requests if each.http_status == REFUSAL_STATUS]):
        context.add_detail(f"Its request to {each.path} was refused at {when(each.at)}.")
    context.add_detail("A run's own cap cannot be raised, so what is left of its work then needs a new run.")
    context.add_step(
        "If it was its tenant's cap, raise that, or wait for the next day in UTC.",
        command_line("caps list", options=f"--tenant={shlex.quote(run.tenant)}" if run.tenant else ""),
    )
