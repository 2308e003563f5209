"""Explains the states that a run has from its entries, verdicts and cancellations."""

import shlex
from typing import Final

from runfold.ops.explain.calls import call_explainer, describe_call, describe_refusals
from runfold.ops.explain.context import (
    ACTOR_AND_REASON,
    NAMED_AT_MOST,
    ExplanationContext,
    command_line,
    count,
    error_of,
    excerpt,
    when,
)
from runfold.ops.explain.spans import describe_open_spans
from runfold.schemas import Access, Purpose, Reason, SpanStatus, State
from runfold.schemas.vocabulary import BAD_STATES

_REPLIED: Final = frozenset({State.COMPLETED, State.WAITING_FOR_TOOL, State.WAITING_FOR_APPROVAL})
"""In a completed run, a call that asked for a tool or an approval waits for nothing any more."""


def without_reason(context: ExplanationContext) -> None:
    run = context.run
    if run.state != State.COMPLETED:
        call_explainer("Look again later.", "why")(context)
        return
    good = sum(call.state in _REPLIED or call.reason == Reason.PAUSED for call in run.calls)
    returned = sum(span.status == SpanStatus.SUCCEEDED for span in run.spans)
    writes = {use.operation_id for use in run.tools if use.access == Access.WRITE and use.status == "succeeded"}
    context.add_detail(
        "Every entry has left, and no event is missing.",
        f"{good:,} of {count(len(run.calls), 'call')} completed." if run.calls else None,
        f"The system of record confirms {count(len(writes), 'write')}." if writes else None,
        f"{returned:,} of {count(len(run.spans), 'span')} returned." if run.spans else None,
        f"Its verdict is {run.verdict}." if run.verdict else None,
    )


def unknown_event(context: ExplanationContext) -> None:
    run, this_run = context.run, f"--run {shlex.quote(context.run.run_id)}"
    stopping = [each for each in run.unknown_events if not (each.released or each.allowed_by)]
    for each in context.first_few(stopping or run.unknown_events):
        where = f" from {each.api}" if each.api else ""
        what = f"At {when(each.at)} it met the unknown {each.category} {each.type}{where}."
        context.add_detail(what, "That has been released." if each.released else None)
    if run.state != State.FAILED:
        context.add_detail("What was stopped there has not been done since, and a release does not do it.")
        context.suggest_resuming(", and send the same request")
        context.suggest_accepting()
        return
    context.add_detail("Until that is released, the run sends no request and runs no tool.")
    context.add_step("Find its records, and read each one's frame.", f"runfold quarantine list {this_run}")
    for name in list(dict.fromkeys(e.type for e in stopping if e.category not in ("record", "kind")))[:NAMED_AT_MOST]:
        allow = command_line("quarantine allow", name, options=ACTOR_AND_REASON)
        context.add_step(f"If {name} is harmless, keep it from stopping any more runs.", allow)
    context.add_step(
        "Release this run. That runs nothing.", f"runfold quarantine release {this_run} {ACTOR_AND_REASON}"
    )
    context.suggest_resuming()


def owner_cancelled(context: ExplanationContext) -> None:
    run = context.run
    context.add_detail("That is for good: no further tool runs in it, so the work needs a new run.")
    context.suggest_replay("See who cancelled it, and why.")
    if any(call.reason == Reason.BACKGROUND for call in run.calls):
        context.add_step(
            "Cancel its jobs, which may still be running.", command_line("cancel", run.run_id, options=ACTOR_AND_REASON)
        )


def entry_raised(context: ExplanationContext) -> None:
    run = context.run
    entry = next(each for each in reversed(run.entries) if each.standing and each.error)
    context.add_detail(
        f"The workflow {entry.workflow} left it at {when(entry.closed_at or run.updated_at)}.", error_of(entry.error)
    )
    if run.unknown_events and all(each.released for each in run.unknown_events):
        context.add_detail("Its unknown events have been released, which does not do the work that they stopped.")
    bad = [call for call in run.calls if call.standing and call.state in BAD_STATES]
    for call in context.first_few([call for call in bad if call.reason != Reason.SPEND_CAP]):
        describe_call(context, call)
    if any(call.reason == Reason.SPEND_CAP for call in bad):
        describe_refusals(context)
    context.suggest_replay("See what led up to the exception.")
    context.suggest_resuming()


def rejected(context: ExplanationContext) -> None:
    given = context.run.verdict_reason
    context.add_detail(f"The reason given is {excerpt(given)}" if given else "No reason for it is recorded.")
    context.suggest_replay("See what was judged, and by whom.")
    if not context.run.operations_in_doubt:  # No verdict accepts a doubt.
        context.suggest_accepting()


def order_unproven(context: ExplanationContext) -> None:
    run = context.run
    for entry in context.first_few([each for each in run.entries if each.standing and each.error]):
        context.add_detail(
            f"The workflow {entry.workflow} left it at {when(entry.closed_at or run.updated_at)}.",
            error_of(entry.error),
        )
    if run.verdict == "rejected":
        context.add_detail("A verdict rejected it.")
    for call in context.first_few([call for call in run.calls if call.standing and call.state in BAD_STATES]):
        describe_call(context, call)
    context.add_detail(
        "What would make up for that came from another machine. Either a clock is wrong, or a spool was behind."
    )
    context.suggest_replay("Compare the order of its events with their times.")
    if any(each.standing and each.error for each in run.entries):
        context.suggest_resuming()
    else:
        context.suggest_accepting()


def _describe_open_parts(context: ExplanationContext) -> None:
    for entry in context.first_few([each for each in context.run.entries if not (each.closed_at or each.taken_over)]):
        who = entry.service or entry.workflow or "A program"
        context.add_detail(f"{who} entered it at {when(entry.opened_at)}, and has not left.")
    for call in context.first_few([call for call in context.run.calls if call.ended_at is None]):
        describe_call(context, call)
    describe_open_spans(context)


def expired(context: ExplanationContext) -> None:
    if _describe_unopened(context):
        return
    _describe_open_parts(context)
    context.suggest_replay("See how far it got.")
    context.suggest_resuming(", and do its work")


def still_open(context: ExplanationContext) -> None:
    _describe_open_parts(context)
    context.add_detail(
        f"Its latest event is from {when(context.run.updated_at)}. If its writer has died, it will expire."
    )
    context.suggest_looking_again("Look again once it has ended.")


def _describe_unopened(context: ExplanationContext) -> bool:
    """Says so if all that the run holds was given from outside it, and returns whether it is so."""
    run = context.run
    if run.entries or run.calls or run.tools or run.spans or not (run.scores or run.verdict):
        return False
    context.add_detail(f"It has {'a verdict' if run.verdict else 'a score'}, but no program has entered this run.")
    context.add_step("Check the run id that was given. If the run does not arrive, it expires.", "runfold runs")
    return True


def events_missing(context: ExplanationContext) -> None:
    if _describe_unopened(context):
        return
    context.add_detail(f"The projections hold {count(context.run.revision, 'event')} of it, and those name others.")
    context.add_step("Check for a spool that is not draining, or a worker that is behind.", "runfold doctor")
    context.suggest_replay("See which events it has.")


def no_evidence(context: ExplanationContext) -> None:
    run = context.run
    context.add_detail(
        f"It holds {count(len(run.other_requests), 'other request')} and {count(len(run.tools), 'tool use')}.",
        "Only an outermost span that succeeded counts, in an entry that returned." if run.spans else None,
    )
    context.add_step(
        "Check that its client has ledger.http_client(), and that queued work is wrapped in runfold.carry."
    )
    context.suggest_accepting()


def unread_traffic(context: ExplanationContext) -> None:
    unread = (each for each in context.run.other_requests if each.purpose == Purpose.UNREAD)
    for each in context.first_few([each for each in unread if each.http_status or each.method == "POST"]):
        where = f"{each.host or ''}{each.path or ''}"
        if each.method == "POST":
            answer = f"HTTP {each.http_status}" if each.http_status else "no reply"
            context.add_detail(f"At {when(each.at)} it called a model at {where}, and got {answer}.")
        else:
            context.add_detail(f"From {when(each.at)} it used the WebSocket {where}.")
    context.add_detail("Its output, tools, usage and ending there are not recorded.")
    context.suggest_accepting()
