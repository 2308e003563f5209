"""The probes of background jobs and stored replies."""

import time
from typing import Any, Final

from runfold.projections.views import CallView
from runfold.rollout import portable
from runfold.rollout.portable import Capability
from runfold.rollout.verifying import samples
from runfold.rollout.verifying.bench import Bench, Shortfall, Shown, echo, expect, says
from runfold.rollout.verifying.records import Status
from runfold.schemas import Api, Reason, State

_STORING: Final = (Api.OPENAI_RESPONSES, Api.GEMINI_INTERACTIONS)
_LONG_TASK: Final = "Count from 1 to 300 in words."


def _job(bench: Bench, prompt: str, capability: Capability) -> dict[str, Any]:
    arguments = portable.render(bench.request(prompt, [capability]), bench.target)
    if bench.target.api not in _STORING:
        raise portable.UnsupportedError([f"{bench.target.api} cannot fetch a reply by its id."])
    return arguments


def _begun(bench: Bench, prompt: str, capability: Capability) -> str:
    arguments = _job(bench, prompt, capability)
    with bench.stored_replies() as replies:
        return str(replies.create(**arguments).id)


def _fetch(bench: Bench, object_id: str, **options: Any) -> CallView:
    with bench.stored_replies() as replies:
        fetched = (replies.retrieve if bench.target.provider == "openai" else replies.get)(object_id, **options)
        for _ in fetched if options else ():
            pass
    return bench.latest()


def _awaited(bench: Bench, object_id: str) -> CallView:
    deadline, pause = time.monotonic() + bench.patience, 0.25
    while _fetch(bench, object_id).reason == Reason.BACKGROUND:
        if time.monotonic() + pause > deadline:
            raise Shortfall(Status.INCONCLUSIVE, f"The job {object_id:.80} had not ended after {bench.patience:g} s.")
        time.sleep(pause)
        pause = min(pause * 2, 4)
    return bench.answered()


def background(bench: Bench) -> Shown:
    word = samples.codeword()
    object_id = _begun(bench, echo(word), Capability.BACKGROUND)
    expect(bench.answered().reason == Reason.BACKGROUND, "The provider answered at once, and began no job.")
    says(_awaited(bench, object_id), word)
    return Shown("A job outlived its request, and its result was fetched.")


def fetch(bench: Bench) -> Shown:
    word = samples.codeword()
    object_id = _begun(bench, echo(word), Capability.SERVER_STATE)
    bench.answered()
    expect(says(_fetch(bench, object_id), word).exchanges > 1, "The fetch did not join the call.")
    return Shown("A stored reply was fetched by its id.")


def cancel(bench: Bench) -> Shown:
    object_id = _begun(bench, _LONG_TASK, Capability.BACKGROUND)
    expect(bench.answered().reason == Reason.BACKGROUND, "The provider answered at once, and began no job.")
    refusal = None
    try:
        with bench.stored_replies() as replies:
            replies.cancel(object_id)
    except Shortfall as shortfall:
        refusal = shortfall
    call = bench.latest() if bench.latest().state == State.CANCELLED else _fetch(bench, object_id)
    if call.state == State.CANCELLED:
        return Shown("A running job was cancelled.")
    if call.reason != Reason.BACKGROUND:
        raise Shortfall(Status.INCONCLUSIVE, "The job ended before it could be cancelled.")
    raise refusal or Shortfall(Status.UNPROVEN, "The job went on after it was cancelled.")


def resume_stream(bench: Bench) -> Shown:
    word = samples.codeword()
    arguments = _job(bench, echo(word), Capability.BACKGROUND)
    with bench.stored_replies() as replies, replies.create(**arguments, stream=True) as stream:
        first = next(iter(stream))
    if bench.target.provider == "openai":
        cursor = {"starting_after": getattr(first, "sequence_number", None)}
    else:
        cursor = {"last_event_id": getattr(first, "event_id", None)}
    object_id = bench.latest().provider_object_id
    if object_id is None or None in cursor.values():
        raise Shortfall(Status.UNPROVEN, "The stream's first event has no cursor to resume from.")
    _fetch(bench, object_id, stream=True, **cursor)
    expect(says(bench.answered(), word).exchanges > 1, "The resumed stream did not join the call.")
    return Shown("A stream was dropped after its first event, and resumed to its end.")
