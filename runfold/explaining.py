"""A run's state in plain words, from its own facts, and what to do next."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, TypeVar

from runfold.projections.views import CallView, ErrorView, RunView, ToolUseView, View
from runfold.schemas import Access, Reason, State, ToolStatus
from runfold.schemas.vocabulary import BAD_STATES, REASONS

_T = TypeVar("_T")

_NAMED_AT_MOST: Final = 5
_QUOTED_CHARS: Final = 300
_SIGNED: Final = '--actor "$USER" --reason "$REASON"'


class NextStep(View):
    text: str
    command: str | None = None
    """For a POSIX shell. One that changes something reads $USER and $REASON."""


class Explanation(View):
    run_id: str
    state: str
    reason: str | None
    headline: str
    details: list[str]
    steps: list[NextStep]


@dataclass
class _Story:
    run: RunView
    details: list[str] = field(default_factory=list)
    steps: list[NextStep] = field(default_factory=list)

    def say(self, *sentences: str | None) -> None:
        self.details.append(" ".join(filter(None, sentences)))

    def step(self, text: str, command: str | None = None) -> None:
        if (step := NextStep(text=text, command=command)) not in self.steps:
            self.steps.append(step)

    def some(self, things: Sequence[_T]) -> Sequence[_T]:
        if len(things) > _NAMED_AT_MOST:
            self.say(f"These are the first {_NAMED_AT_MOST} of {len(things):,}.")
        return things[:_NAMED_AT_MOST]

    def uses(self, status: str) -> Sequence[ToolUseView]:
        return self.some([use for use in self.run.tools if use.standing and use.status == status])

    def replay(self, text: str = "Step through what it did.") -> None:
        self.step(text, _command("replay", self.run.run_id))

    def look_again(self, text: str) -> None:
        self.step(text, _command("why", self.run.run_id))

    def resume(self, how: str = "") -> None:
        self.step(f"Have the application enter the run again, with run_id={self.run.run_id!r}{how}.")

    def or_accept(self) -> None:
        self.step(f"If this outcome is right, say so in Python: ledger.verdict({self.run.run_id!r}, 'accepted').")


def explain(view: RunView) -> Explanation:
    story, reason = _Story(view), view.reason
    if reason not in (Reason.EFFECT_IN_DOUBT, Reason.TOOL_RUNNING):  # Whatever the state, these come first.
        for operation in story.some(view.operations_in_doubt):
            story.say(f"The operation {operation} has no receipt, so its write may or may not have happened.")
            _settle(story, operation)
    if reason is None:
        _without_reason(story)
    elif reason in EXPLAINERS:
        EXPLAINERS[reason](story)
    else:
        story.say(f"This version does not know the reason {reason!r}, which a later one has written.")
        story.replay()
    _besides(story)
    state = view.state.replace("_", " ").replace("for tool", "for a tool")
    headline = f"The run {view.run_id} {'' if state in (State.COMPLETED, State.FAILED) else 'is '}{state}."
    if reason in REASONS:
        headline += " " + REASONS[reason].replace("`", "")
    return Explanation(
        run_id=view.run_id, state=view.state, reason=reason, headline=headline, details=story.details, steps=story.steps
    )


def _command(words: str, *arguments: str, options: str = "") -> str:
    """An argument that begins with a dash goes after `--`."""
    quoted = shlex.join(arguments)
    parts = (options, "--", quoted) if any(each.startswith("-") for each in arguments) else (quoted, options)
    return " ".join(filter(None, ("runfold", words, *parts)))


def _time(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def _quoted(text: str) -> str:
    return f'"{text[:_QUOTED_CHARS]}{"..." * (len(text) > _QUOTED_CHARS)}"'


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _error(error: ErrorView | None) -> str | None:
    if error is None:
        return None
    names = ", ".join(dict.fromkeys(filter(None, (error.type, error.code)))) or "not named"
    return f"The error is {names}{f': {_quoted(error.message)}' if error.message else '.'}"


def _use(use: ToolUseView) -> str:
    return f"The tool {use.tool}" + (f" (operation {use.operation_id})" if use.operation_id else "")


def _tell_of_call(story: _Story, call: CallView) -> None:
    run = story.run
    release = next((each.release for each in run.entries if each.id == call.id.partition(".")[0]), None)
    asked = [each.name or "a tool" for each in (*call.tool_requests, *call.approval_requests)]
    story.say(
        f"Call {run.calls.index(call) + 1} of {len(run.calls)}, to {call.model or call.requested_model or 'a model'}"
        f" by {call.api}, began at {_time(call.started_at)}{f' in the release {release}' if release else ''}.",
        f"It was retry {call.attempt}." if call.attempt else None,
        f"The HTTP status was {call.http_status}." if (call.http_status or 0) >= 300 else None,
        f"The provider says {call.provider_status}." if call.provider_status not in (None, "completed") else None,
        f"{_count(len(call.text), 'character')} of text arrived." if call.text else None,
        f"The refusal is {_quoted(call.refusal)}" if call.refusal else None,
        f"It asks for {', '.join(asked[:_NAMED_AT_MOST])}." if asked else None,
        _error(call.error),
        f"The provider's request id is {call.request_id}." if call.request_id else None,
    )


def _by_calls(advice: str, words: str = "replay") -> Callable[[_Story], None]:
    """For a reason that the run has from its calls, or else from its embeddings."""

    def tell(story: _Story) -> None:
        run = story.run
        for call in story.some([call for call in run.calls if call.standing and call.reason == run.reason]):
            _tell_of_call(story, call)
        for each in story.some([each for each in run.other_requests if each.state == run.state and not run.calls]):
            story.say(f"Its request to {each.path} at {_time(each.at)} got the HTTP status {each.http_status}.")
        story.step(advice, _command(words, run.run_id))
        if run.state in BAD_STATES:
            if run.consequential and run.calls:
                story.say("In a consequential run, only a retry, a continuation or a verdict makes up for a bad call.")
            story.resume()
            story.or_accept()

    return tell


def _without_reason(story: _Story) -> None:
    run = story.run
    if run.state != State.COMPLETED:
        _by_calls("Look again later.", "why")(story)
        return
    good = sum(call.state == State.COMPLETED for call in run.calls)
    writes = {use.operation_id for use in run.tools if use.access == Access.WRITE and use.status == "succeeded"}
    story.say(
        "Every entry has left, and no event is missing.",
        f"{good:,} of {_count(len(run.calls), 'call')} completed." if run.calls else None,
        f"The system of record confirms {_count(len(writes), 'write')}." if writes else None,
        f"Its verdict is {run.verdict}." if run.verdict else None,
    )


def _unknown_event(story: _Story) -> None:
    run, this_run = story.run, f"--run {shlex.quote(story.run.run_id)}"
    stopping = [each for each in run.unknown_events if not (each.released or each.allowed_by)]
    for each in story.some(stopping or run.unknown_events):
        where = f" from {each.api}" if each.api else ""
        what = f"At {_time(each.at)} it met the unknown {each.category} {each.type}{where}."
        story.say(what, "That has been released." if each.released else None)
    if run.state != State.FAILED:
        story.say("What was stopped there has not been done since, and a release does not do it.")
        story.resume(", and send the same request")
        story.or_accept()
        return
    story.say("Until that is released, the run sends no request and runs no tool.")
    story.step("Find its records; `quarantine show` has each one's frame.", f"runfold quarantine list {this_run}")
    for name in list(dict.fromkeys(e.type for e in stopping if e.category not in ("record", "kind")))[:_NAMED_AT_MOST]:
        allow = _command("quarantine allow", name, options=_SIGNED)
        story.step(f"If {name} is harmless, keep it from stopping any more runs.", allow)
    story.step("Release this run. That runs nothing.", f"runfold quarantine release {this_run} {_SIGNED}")
    story.resume()


def _owner_cancelled(story: _Story) -> None:
    run = story.run
    story.say("That is for good: no further tool runs in it, so the work needs a new run.")
    story.replay("See who cancelled it, and why.")
    if any(call.reason == Reason.BACKGROUND for call in run.calls):
        story.step("Cancel its jobs, which may still be running.", _command("cancel", run.run_id, options=_SIGNED))


def _entry_raised(story: _Story) -> None:
    run, entry = story.run, story.run.entries[-1]
    story.say(
        f"The workflow {entry.workflow} left it at {_time(entry.closed_at or run.updated_at)}.", _error(entry.error)
    )
    if run.unknown_events and all(each.released for each in run.unknown_events):
        story.say("Its unknown events have been released, which does not do the work that they stopped.")
    for call in story.some([call for call in run.calls if call.standing and call.state in BAD_STATES]):
        _tell_of_call(story, call)
    story.replay("See what led up to the exception.")
    story.resume()


def _rejected(story: _Story) -> None:
    given = story.run.verdict_reason
    story.say(f"The reason given is {_quoted(given)}" if given else "No reason for it is recorded.")
    story.replay("See what was judged, and by whom.")
    story.or_accept()


def _tell_of_open_parts(story: _Story) -> None:
    for entry in story.some([each for each in story.run.entries if not (each.closed_at or each.taken_over)]):
        who = entry.service or entry.workflow or "A program"
        story.say(f"{who} entered it at {_time(entry.opened_at)}, and has not left.")
    for call in story.some([call for call in story.run.calls if call.ended_at is None]):
        _tell_of_call(story, call)


def _expired(story: _Story) -> None:
    _tell_of_open_parts(story)
    story.replay("See how far it got.")
    story.resume(" and takes_over=True")


def _open(story: _Story) -> None:
    _tell_of_open_parts(story)
    story.say(f"Its latest event is from {_time(story.run.updated_at)}. If its writer has died, it will expire.")
    story.look_again("Look again once it has ended.")


def _events_missing(story: _Story) -> None:
    story.say(f"The projections hold {_count(story.run.revision, 'event')} of it, and those name others.")
    story.step("Check for a spool that is not draining, or a worker that is behind.", "runfold doctor")
    story.replay("See which events it has.")


def _no_evidence(story: _Story) -> None:
    run = story.run
    story.say(f"It holds {_count(len(run.other_requests), 'other request')} and {_count(len(run.tools), 'tool use')}.")
    story.step("Check that its client has ledger.http_client(), and that threads are given runfold.carry(function).")
    story.or_accept()


def _approval_open(story: _Story) -> None:
    for use in story.uses(ToolStatus.WAITING_FOR_APPROVAL):
        approval = use.approval_id or ""
        story.say(f"{_use(use)} has waited for the approval {approval} since {_time(use.started_at)}.")
        story.step("See exactly what it would do.", _command("approvals show", approval))
        story.step("Grant it. That runs nothing.", _command("approvals grant", approval, options=_SIGNED))
        story.step("Or deny it.", _command("approvals deny", approval, options=_SIGNED))
    story.resume()


def _approval_granted(story: _Story) -> None:
    for use in story.uses(ToolStatus.APPROVED):
        story.say(f"{_use(use)} was approved by {use.decided_by}.")
        story.step("See when the grant expires.", _command("approvals show", use.approval_id or ""))
    story.resume()


def _settle(story: _Story, operation: str) -> None:
    story.step("See its attempts, then look it up in the system of record.", _command("operations show", operation))
    story.step("If it is there, say so.", _command("operations settle", operation, "done", options=_SIGNED))
    absent = _command("operations settle", operation, "absent", options=_SIGNED)
    story.step("If it is not, say that. The next call then sends it again.", absent)


def _unsettled(status: str, news: str) -> Callable[[_Story], None]:
    def tell(story: _Story) -> None:
        for use in story.uses(status):
            effect = f"Its id there is {use.external_id}." if use.external_id else None
            story.say(f"{_use(use)} began at {_time(use.started_at)}, and {news}.", effect, _error(use.error))
            _settle(story, use.operation_id or "")
        story.resume()

    return tell


def _tool_running(story: _Story) -> None:
    for use in story.uses(ToolStatus.RUNNING):
        story.say(f"{_use(use)} began at {_time(use.started_at)}, and has not ended.")
    story.look_again("Look again once it has.")


def _not_resumed(story: _Story) -> None:
    entry = story.run.entries[-1]
    story.say(f"The workflow {entry.workflow} left at {_time(entry.closed_at or story.run.updated_at)} to wait.")
    for use in story.run.tools[-1:]:
        story.say(f"{_use(use)} now stands as {use.status}.")
    story.resume()
    story.or_accept()


def _write_that(status: str, news: str) -> Callable[[_Story], None]:
    def tell(story: _Story) -> None:
        for use in story.uses(status):
            decision = use.decisions[-1] if use.decisions and use.decisions[-1].answer == "denied" else None
            rules = f", by {', '.join(decision.rules)}" if decision and decision.rules else ""
            story.say(
                f"{_use(use)} {news} at {_time(use.ended_at or use.started_at)}.",
                decision and f"The policy {decision.policy_version} denied it{rules}.",
                f"{use.decided_by} denied its approval." if use.approval_state == "denied" else None,
                _error(use.error),
            )
        story.step("See its arguments, decisions and receipts.", _command("show", story.run.run_id))
        story.or_accept()

    return tell


def _besides(story: _Story) -> None:
    """What the state does not show."""
    run = story.run
    if replaced := sum(call.state in BAD_STATES and not call.standing for call in run.calls):
        story.say(f"A later call or a verdict made up for {_count(replaced, 'call')} that ended badly.")
    if run.quarantined and run.reason != Reason.UNKNOWN_EVENT:
        story.say(f"It holds {_count(run.quarantined, 'unknown event')} that did not stop it.")
        story.step("See what is in quarantine.", f"runfold quarantine list --run {shlex.quote(run.run_id)}")


EXPLAINERS: Final[dict[str, Callable[[_Story], None]]] = {
    Reason.HTTP_ERROR: _by_calls("Read the provider's answer. A 429 or a 5xx may pass; others need a change.", "show"),
    Reason.PROVIDER_ERROR: _by_calls("Read the provider's error, and quote the request id to the provider.", "show"),
    Reason.CONNECTION_FAILED: _by_calls("Check the way to the host: its name, the proxy and the timeouts.", "show"),
    Reason.PROVIDER_CANCELLED: _by_calls("See whether the cancel was sent from here."),
    Reason.TOKEN_LIMIT: _by_calls("Compare the usage with the limit, then raise it or shorten the input.", "show"),
    Reason.PROVIDER_LIMIT: _by_calls("See which limit it was, then raise it or split the work.", "show"),
    Reason.REFUSAL: _by_calls("Read what was asked. The same prompt is likely to be refused again."),
    Reason.CONTENT_FILTER: _by_calls("Read what was asked, and what had come when it was blocked."),
    Reason.INVALID_ARGUMENTS: _by_calls("Read the arguments as they came. The output limit may have cut them."),
    Reason.INVALID_OUTPUT: _by_calls("Compare the output with the schema that was asked for.", "show"),
    Reason.PROVIDER_STOPPED: _by_calls("Look the provider's word up in its documentation.", "show"),
    Reason.UNKNOWN_STOP: _by_calls("Read the last frame. A later version of runfold may know it."),
    Reason.GAP: _by_calls("See where the reply breaks. A proxy may drop or join frames."),
    Reason.STREAM_CUT: _by_calls("See where it ends. A proxy's idle or size limit is the usual cause."),
    Reason.CONNECTION_LOST: _by_calls("See when it broke, and compare that with the client's and proxies' timeouts."),
    Reason.READER_LEFT: _by_calls("See where the application stopped. Look for a break or a return in its loop."),
    Reason.READER_CANCELLED: _by_calls("See when it was. Look for a deadline, or a caller that went away."),
    Reason.PAUSED: _by_calls("Have the application send this reply back, so that the turn goes on.", "show"),
    Reason.BACKGROUND: _by_calls("Look again later. The application or `runfold follow` must fetch the job.", "why"),
    Reason.TOOL_REQUESTED: _by_calls("Have the application run what is asked for, and send the result.", "show"),
    Reason.APPROVAL_REQUESTED: _by_calls("Have the application decide with run.approve, and answer.", "show"),
    Reason.HOSTED_POLICY: _by_calls("Compare the hosted tool's evidence with the run's HostedPolicy.", "show"),
    Reason.WRITER_DIED: _by_calls("See how far the call had got. The provider may have finished it."),
    Reason.UNKNOWN_EVENT: _unknown_event,
    Reason.OWNER_CANCELLED: _owner_cancelled,
    Reason.ENTRY_RAISED: _entry_raised,
    Reason.REJECTED: _rejected,
    Reason.EXPIRED: _expired,
    Reason.ENTRY_OPEN: _open,
    Reason.CALL_OPEN: _open,
    Reason.EVENTS_MISSING: _events_missing,
    Reason.NO_EVIDENCE: _no_evidence,
    Reason.APPROVAL_OPEN: _approval_open,
    Reason.APPROVAL_GRANTED: _approval_granted,
    Reason.EFFECT_IN_DOUBT: _unsettled(ToolStatus.IN_DOUBT, "no receipt says what came of it"),
    Reason.EFFECT_UNCONFIRMED: _unsettled(ToolStatus.UNCONFIRMED, "was sent, but has no confirmation"),
    Reason.TOOL_RUNNING: _tool_running,
    Reason.NOT_RESUMED: _not_resumed,
    Reason.WRITE_DENIED: _write_that(ToolStatus.REFUSED, "was refused"),
    Reason.WRITE_FAILED: _write_that(ToolStatus.FAILED, "failed"),
}
