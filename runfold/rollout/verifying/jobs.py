"""The probes of background jobs and stored replies."""

import contextlib
import time
from typing import Any, Final

from runfold.projections.views.models import CallView
from runfold.rollout import portable
from runfold.rollout.portable import Capability
from runfold.rollout.verifying import samples
from runfold.rollout.verifying.context import ProbeContext, ProbeEvidence, ProbeFailure, echo, expect, says
from runfold.rollout.verifying.records import Status
from runfold.schemas import Reason, State

_LONG_TASK: Final = "Count from 1 to 300 in words."


def _job(context: ProbeContext, prompt: str, capability: Capability) -> dict[str, Any]:
    return portable.render(context.request(prompt, [capability]), context.target)


def _begun(context: ProbeContext, prompt: str, capability: Capability) -> str:
    arguments = _job(context, prompt, capability)
    with context.stored_replies() as replies:
        return str(replies.create(**arguments).id)


def _fetch(context: ProbeContext, object_id: str, **options: Any) -> CallView:
    with context.stored_replies() as replies:
        fetched = getattr(replies, context.job_routes().sdk_fetch)(object_id, **options)
        with fetched if options else contextlib.nullcontext(()) as events:
            for _ in events:
                context.check_time()
    return context.latest()


def _awaited(context: ProbeContext, object_id: str) -> CallView:
    pause = 0.25
    while _fetch(context, object_id).reason == Reason.BACKGROUND:
        context.check_time()
        time.sleep(pause := min(pause * 2, 4))
    return context.answered()


def cancel_running(context: ProbeContext) -> None:
    """Cancels the job that a probe leaves running, which would go on being billed."""
    with contextlib.suppress(ProbeFailure):
        if (call := context.latest()).reason == Reason.BACKGROUND:
            with context.stored_replies() as replies:
                replies.cancel(call.provider_object_id)


def background(context: ProbeContext) -> ProbeEvidence:
    word = samples.codeword()
    object_id = _begun(context, echo(word), Capability.BACKGROUND)
    expect(context.answered().reason == Reason.BACKGROUND, "The provider answered at once, and began no job.")
    says(_awaited(context, object_id), word)
    return ProbeEvidence("A job outlived its request, and its result was fetched.")


def fetch(context: ProbeContext) -> ProbeEvidence:
    word = samples.codeword()
    object_id = _begun(context, echo(word), Capability.SERVER_STATE)
    context.answered()
    expect(says(_fetch(context, object_id), word).exchanges > 1, "The fetch did not join the call.")
    return ProbeEvidence("A stored reply was fetched by its id.")


def cancel(context: ProbeContext) -> ProbeEvidence:
    object_id = _begun(context, _LONG_TASK, Capability.BACKGROUND)
    expect(context.answered().reason == Reason.BACKGROUND, "The provider answered at once, and began no job.")
    refusal = None
    try:
        with context.stored_replies() as replies:
            replies.cancel(object_id)
    except ProbeFailure as failure:
        refusal = failure
    call = context.latest() if context.latest().state == State.CANCELLED else _fetch(context, object_id)
    if call.state == State.CANCELLED:
        return ProbeEvidence("A running job was cancelled.")
    if call.reason != Reason.BACKGROUND:
        raise ProbeFailure(Status.INCONCLUSIVE, "The job ended before it could be cancelled.")
    raise refusal or ProbeFailure(Status.UNPROVEN, "The job went on after it was cancelled.")


def resume_stream(context: ProbeContext) -> ProbeEvidence:
    word = samples.codeword()
    arguments = _job(context, echo(word), Capability.BACKGROUND)
    with context.stored_replies() as replies, replies.create(**arguments, stream=True) as stream:
        first = next(iter(stream))
    routes = context.job_routes()
    cursor = {routes.cursor_parameter: getattr(first, routes.cursor_field, None)}
    object_id = context.latest().provider_object_id
    if object_id is None or None in cursor.values():
        raise ProbeFailure(Status.UNPROVEN, "The stream's first event has no cursor to resume from.")
    _fetch(context, object_id, stream=True, **cursor)
    expect(says(context.answered(), word).exchanges > 1, "The resumed stream did not join the call.")
    return ProbeEvidence("A stream was dropped after its first event, and resumed to its end.")
