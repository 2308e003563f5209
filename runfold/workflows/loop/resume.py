"""Reads a run's latest model call back from the ledger."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Final

from runfold.producers.adapters import JsonError, parse_json
from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.adapters.wire.streamed import frames_in
from runfold.producers.privacy.credentials import URL_FIELDS
from runfold.producers.privacy.scrubber import TOOL_KINDS
from runfold.producers.privacy.secret_patterns import MASK
from runfold.producers.recording.request import fingerprint_of
from runfold.projections.fold.calls import Call, ExchangeState
from runfold.projections.views.models import CallView, EntryView, RunView
from runfold.schemas import Event, Kind, Reason, State
from runfold.schemas.causes import Cause
from runfold.workflows.errors import WorkflowError
from runfold.workflows.loop.call_events import reply_bytes
from runfold.workflows.recorded_run import RecordedRun, entry_of, sdk_continues, was_answered

_CUT: Final = (Reason.STREAM_CUT, Reason.CONNECTION_LOST)
_TOOL_DATA: Final = ("args", "arguments", "response", "result")
_LOST_MESSAGE: Final = "an entry after its last answer failed, and may have had a message to send"


class CannotResumeError(WorkflowError):
    """The ledger does not hold the conversation as it was. Nothing was sent or run."""

    def __init__(self, message: str, lack: str | None = None) -> None:
        super().__init__(message)
        self.lack = lack
        """What the log lacks for good, in words that hold no content. None if a later try may succeed."""


class MissingFromLogError(Exception):
    """The log lacks part of a conversation. The message says which."""


@dataclass(frozen=True)
class Restored:
    call: CallView
    carried: Json
    """The conversation and its links, as the call's request held them."""
    bodies: list[Json]
    """The reply, which Gemini may give over several calls. Empty if there is none."""
    is_job: bool
    is_running: bool
    """It is a background job, and the log does not show its end."""
    is_masked: bool
    """A mask stands for a credential in its text."""


def restore(run: RecordedRun, form: ConversationForm, dead: Collection[str] = ()) -> Restored:
    """Reads only the latest call's records. One that an entry among the `dead` left open counts as cut."""
    try:
        latest = run.call(run.calls[-1]) if run.calls else None
        is_running = latest is not None and latest.may_be_running
        if latest and is_running and not _is_being_read(latest):
            dead = [*dead, entry_of(run.calls[-1].id)]
        views = latest_calls(run.view, run.calls, form.api, dead)
        hops = _with_cut_hops(run, views)
        replies = [_reply_exchanges(call) for call in hops] if was_answered(views[-1]) else []
        first = hops[0].exchanges[0].stream.id
        streams = run.streams({first, *(each.stream.id for exchanges in replies for each in exchanges)})
        if first not in streams or streams[first][0].kind != Kind.CALL_STARTED:
            raise MissingFromLogError("its latest call has left the log")
        carried = carried_by(streams[first][0], form)
        bodies = [_reply(exchanges, streams, form, has_hook=_has_hook(run, exchanges)) for exchanges in replies]
        is_masked = _was_masked(run) and MASK in dump([carried, bodies])
        if is_masked and _needs_masked_value([carried, bodies]):
            raise MissingFromLogError("a credential that the provider needs was removed from its conversation")
    except MissingFromLogError as lack:
        raise CannotResumeError(
            f"The run {run.view.run_id!r} cannot be resumed from the ledger: {lack}. "
            f"Pass the conversation as `{form.key}`.",
            str(lack),
        ) from None
    is_job = hops[-1].is_job and hops[-1].object_id is not None
    return Restored(views[-1], carried, bodies, is_job, is_running, is_masked)


def _has_hook(run: RecordedRun, exchanges: list[ExchangeState]) -> bool:
    """Returns whether a redaction hook may have changed these. Without one, only credentials are removed."""
    writers = {entry_of(each.stream.id) for each in exchanges}
    entries = [each.entry for each in run.evidence.entry_states if each.stream.id in writers]
    return len(entries) < len(writers) or any(not (each and each.terms) or each.terms.redacted for each in entries)


def _was_masked(run: RecordedRun) -> bool:
    """Returns whether anything was removed from any request. Later ones carry the mask as plain text."""
    return any(each.stream.facts[0].detail.redacted for each in run.evidence.exchanges if each.stream.facts)


def _needs_masked_value(value: Any, name: str = "") -> bool:
    """Returns whether a mask stands where the provider would fetch, log in or check a signature."""
    if isinstance(value, dict):
        if "server_url" in value or "domain_secrets" in value:
            return MASK in dump(value)
        return any(_needs_masked_value(member, key) for key, member in value.items() if key not in _TOOL_DATA)
    if isinstance(value, list):
        return any(_needs_masked_value(member, name) for member in value)
    return isinstance(value, str) and (name in URL_FIELDS or name == "thinking") and MASK in value


def _is_being_read(job: Call) -> bool:
    return any(exchange.is_open for exchange in job.exchanges)


def latest_calls(
    run: RunView, calls: list[CallView], api: str | None = None, dead: Collection[str] = ()
) -> list[CallView]:
    """Returns the latest of a conversation's calls, after any that were paused and that its SDK continued."""
    if not calls:
        raise MissingFromLogError("it holds no model call")
    *before, last = calls
    if api not in (None, last.api):
        raise MissingFromLogError(f"its latest call was to {last.api}, not {api}")
    if last.reason == Reason.EVENTS_MISSING or (last.reason == Reason.CALL_OPEN and entry_of(last.id) not in dead):
        raise CannotResumeError(
            f"The latest model call of the run {run.run_id!r} is still open, or not all of it has reached the log. "
            "If its process has died, enter the run with takes_over=True."
        )
    if any(entry.capture != "full" for entry in run.entries if entry.id == entry_of(last.id)):
        raise MissingFromLogError("its content was not captured")
    earlier = (call for call in reversed(before) if entry_of(call.id) == entry_of(last.id) and call.http_status == 200)
    hops = itertools.takewhile(lambda call: sdk_continues(call) and call.reason == Reason.PAUSED, earlier)
    return [*reversed(list(hops)), last]


def _with_cut_hops(run: RecordedRun, views: list[CallView]) -> list[Call]:
    """Returns the calls, after a stream that broke at a checkpoint and that its SDK continued from there."""
    hops = [run.call(view) for view in views]
    for view in reversed(run.calls[: run.calls.index(views[0])]):
        earlier, request = run.call(view), hops[0].request
        is_hop = sdk_continues(view) and view.streamed and view.reason in (*_CUT, Reason.PAUSED)
        is_continued = request.continues is not None and request.continues == earlier.object_id
        if not (is_hop and is_continued and entry_of(view.id) == entry_of(views[0].id)):
            break
        hops.insert(0, earlier)
    return hops


def check_answer_is_latest(call: CallView, run: RunView) -> None:
    """Raises if the call ended the conversation and a later entry raised or died. Its answer would hide that.

    A handler's entry does not count, since it has no message of its own.
    """
    later = list(itertools.dropwhile(lambda entry: entry.id != entry_of(call.id), run.entries))[1:]
    if call.state == State.COMPLETED and any((each.error or each.taken_over) and not each.causes for each in later):
        raise _message_lost(run)


def lost_turn(run: RecordedRun) -> CannotResumeError | None:
    """Returns the error for a turn that died before its first model call, if only handlers have called since.

    A handler's entry takes that one's place, and cannot send its message.
    """
    callers, entries = {entry_of(call.id) for call in run.calls}, run.view.entries
    named = {Cause.parse(text).id for entry in entries for text in entry.causes}
    own = (entry for entry in reversed(entries) if not entry.causes)
    silent = itertools.takewhile(lambda entry: entry.id not in callers, own)
    return _message_lost(run.view) if any(each.taken_over or each.id in named for each in silent) else None


def _message_lost(run: RunView) -> CannotResumeError:
    return CannotResumeError(
        f"The run {run.run_id!r} cannot be resumed from the ledger: {_LOST_MESSAGE}. Pass the conversation again.",
        _LOST_MESSAGE,
    )


def was_read(run: RecordedRun, call: CallView, entry_id: str) -> bool:
    """Returns whether an entry has had this reply already, whatever then became of it. A job's may be new to all."""
    return bool(_readers(run, call, entry_id))


def was_handed_on(run: RecordedRun, call: CallView, entry_id: str) -> bool:
    """Returns whether an entry that did not fail has had the end of this call, before the entry that asks now."""
    readers = _readers(run, call, entry_id)
    return any(not each.error and (each.closed_at is not None or each.id == entry_id) for each in readers)


def _readers(run: RecordedRun, call: CallView, entry_id: str) -> list[EntryView]:
    reader = entry_of(run.call(call).deciding.stream.id)
    ended_at = call.ended_at or run.view.updated_at
    return [
        each for each in run.view.entries if each.id == reader or (each.id != entry_id and each.opened_at > ended_at)
    ]


def carried_by(started: Event, form: ConversationForm) -> Json:
    request = started.detail.request if started.detail else None
    if request is None or not started.raw:
        raise MissingFromLogError("its latest request was not kept whole")
    if fingerprint_of(request, started.raw) != request.fingerprint:
        raise MissingFromLogError("its latest request was redacted")
    body = parse_json(started.raw)
    carried = {name: body[name] for name in (form.key, *form.links) if name in body}
    return {form.key: []} | carried


def _is_masked_text(event: Event) -> bool:
    """Returns whether a changed event only has a credential masked, outside a tool's arguments, and lost no frame."""
    return event.kind not in TOOL_KINDS and (bool(event.raw) or MASK in (event.text or ""))


def _reply_exchanges(call: Call) -> list[ExchangeState]:
    """Returns the exchanges that hold the reply: one body, or a stream and the resumes that went on from it."""
    if not call.deciding.request.streamed:
        return [call.deciding]
    return [each for each in call.output_exchanges if each.request.streamed]


def _reply(
    exchanges: list[ExchangeState], streams: dict[str, list[Event]], form: ConversationForm, *, has_hook: bool
) -> Json:
    if any(each.stream.id not in streams for each in exchanges):
        raise MissingFromLogError("its latest reply has left the log")
    own = [streams[each.stream.id] for each in exchanges]
    changed = (event for stream in own for event in stream[1:] if event.detail and event.detail.redacted)
    if any(has_hook or not _is_masked_text(event) for event in changed):
        raise MissingFromLogError("its latest reply was redacted")
    raws = list(map(reply_bytes, own))
    if not raws[-1]:  # As when a follower without the run's redaction hook fetched it.
        raise MissingFromLogError("its latest reply was not captured")
    if exchanges[-1].request.streamed:
        return form.assemble([frame for raw in raws for frame in frames_in(raw)])
    try:
        body: Json = parse_json(raws[0])
    except JsonError:
        raise MissingFromLogError("its latest reply has left the log") from None
    return body
