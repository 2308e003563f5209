"""Takes a message that the provider refuses out of a conversation, or every later request would be refused too."""

import re
from typing import Any, Final

from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.pieces import USER, pieces_in
from runfold.projections.views.models import CallView
from runfold.schemas import Api, Kind, Reason
from runfold.workflows.loop.resume import MissingFromLogError, carried_by
from runfold.workflows.recorded_run import RecordedRun, entry_of, was_answered

_REFUSING_STATUSES: Final = (400, 413, 422)
_REFUSING_CODES: Final = re.compile(r"context_length|invalid_prompt|invalid_request|content_(filter|policy)|too_large")
_ABOUT_THE_ACCOUNT: Final = re.compile(r"credit balance|billing|quota|usage limit|api.key|failed_precondition", re.I)
"""Some providers answer 400 to a bad key or an empty account, which is no fault of the message."""


def without_refused(run: RecordedRun, form: ConversationForm, history: list[Any], given: list[Any]) -> list[Any]:
    """Returns the latest call's conversation, less the messages at its end if the provider refused that call.

    What the application has `given` as its beginning stays. So do messages whose call just before failed for a passing
    reason, though not through a second refusal, since they may be its cause.
    """
    last = run.calls[-1]
    if not _was_refused(run, last):
        return history
    before = next((call for call in reversed(run.calls) if entry_of(call.id) != entry_of(last.id)), None)
    beginnings = [given]
    if before and before.api == last.api and not (was_answered(before) or _was_refused(run, before)):
        beginnings.append(_conversation_of(run, before, form))
    kept = max((len(each) for each in beginnings if history[: len(each)] == each), default=0)
    end = len(history)
    while end > kept and {role for role, *_ in pieces_in(USER, history[end - 1])} == {USER}:
        end -= 1
    return history[:end]


def _was_refused(run: RecordedRun, call: CallView) -> bool:
    if call.reason == Reason.CONTENT_FILTER or (call.reason, call.api) == (Reason.REFUSAL, Api.ANTHROPIC_MESSAGES):
        return True  # Anthropic's refusal is a classifier's, and recurs while the message stays.
    codes = f"{call.error.type} {call.error.code}" if call.error else ""
    if call.reason == Reason.PROVIDER_ERROR:
        return bool(_REFUSING_CODES.search(codes))
    if call.reason != Reason.HTTP_ERROR or call.http_status not in _REFUSING_STATUSES:
        return False
    said = [event.text or "" for event in run.streams([call.id]).get(call.id, ()) if event.kind == Kind.ERROR]
    return not _ABOUT_THE_ACCOUNT.search(" ".join([codes, *said]))


def _conversation_of(run: RecordedRun, call: CallView, form: ConversationForm) -> list[Any]:
    try:
        conversation = carried_by(run.streams([call.id])[call.id][0], form)[form.key]
    except (KeyError, MissingFromLogError):
        return []
    return form.as_items(conversation) if conversation else []
