"""Turns one line of a batch's results into the events of a call, through the adapter of the item's API."""

from collections.abc import Collection
from typing import Any, Final

from msgspec import structs

from runfold.producers.adapters import ReplyReader, Route, describe, route
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import count, dig, label, objects
from runfold.producers.recording.batches.known import KnownBatch
from runfold.schemas import (
    Api,
    Closing,
    Detail,
    Draft,
    Ending,
    Kind,
    Outcome,
    Purpose,
    Reason,
    Reply,
    Request,
    State,
    Usage,
)
from runfold.schemas.vocabulary import SEVERITY, BatchApi

_TIER: Final = "batch"
_ROUTES: Final[dict[str | None, Route]] = {
    BatchApi.ANTHROPIC: Route(Api.ANTHROPIC_MESSAGES, Purpose.CREATE),
    BatchApi.GEMINI: Route(Api.GEMINI_GENERATE_CONTENT, Purpose.CREATE),
}
_NOT_RUN: Final[dict[str | None, tuple[State, Reason]]] = {
    "expired": (State.INCOMPLETE, Reason.PROVIDER_LIMIT),
    "batch_expired": (State.INCOMPLETE, Reason.PROVIDER_LIMIT),
    "canceled": (State.CANCELLED, Reason.PROVIDER_CANCELLED),
    "batch_cancelled": (State.CANCELLED, Reason.PROVIDER_CANCELLED),
}
"""By the provider's word for an item that it never ran."""


def custom_id_in(api: str | None, line: Any) -> str | None:
    found = (dig(line, "key") or dig(line, "metadata", "key")) if api == BatchApi.GEMINI else dig(line, "custom_id")
    return found if isinstance(found, str) and found else None


def drafts_of(batch: KnownBatch, line: dict[str, Any], digest: str) -> list[Draft]:
    """Returns an item's events. `digest` ties it to nothing else, so no other item of its run makes up for it."""
    created, endpoint = batch.created, batch.progress.latest.endpoint or ""
    found = _ROUTES.get(created.api) or route("POST", endpoint)
    body, status, word = _unwrapped(created.api, line)
    request = structs.replace(
        describe(found, None),
        host=created.host,
        path=endpoint or None,
        model=created.model,
        service=created.service,
        release=created.release,
        trace_id=created.trace_id,
        input_digest=digest,
        fingerprint=digest,
        stored=None,
        custom_id=label(custom_id_in(created.api, line)),
    )
    reply = status and Reply(status=status, request_id=label(dig(line, "response", "request_id")))
    if found.api is None:
        return [_without_adapter(request, reply or None, body, word)]
    drafts = [Draft(Kind.CALL_STARTED, None, Detail(request=request))]
    if reply:
        drafts.append(Draft(Kind.CALL_ANSWERED, None, Detail(reply=reply)))
    if word is not None:
        drafts.append(Draft(Kind.TERMINAL, None, Detail(outcome=_not_run(word)), dump(line).encode()))
    else:
        reader = ReplyReader(found, None, status or 200, "application/json")
        drafts += reader.feed(dump(body).encode()) + reader.finish(True)
    for draft in drafts:
        if draft.detail and (usage := draft.detail.usage):  # A body may name the tier that it would have had alone.
            draft.detail = structs.replace(draft.detail, usage=structs.replace(usage, service_tier=_TIER))
    return [*drafts, Draft(Kind.CALL_CLOSED, None, Detail(closing=Closing(how=Ending.EOF)))]


def _unwrapped(api: str | None, line: dict[str, Any]) -> tuple[Any, int | None, str | None]:
    """Returns the reply as its API would have sent it, its HTTP status, and the word for an item that never ran."""
    if api == BatchApi.ANTHROPIC:
        ending = label(dig(line, "result", "type"))
        if ending == "succeeded":
            return dig(line, "result", "message"), None, None
        if ending == "errored" and dig(line, "result", "error", "error"):
            return line["result"]["error"], None, None
        return None, None, ending or ""
    if error := line.get("error") or (api == BatchApi.GEMINI and line.get("status")):
        code = label(dig(error, "code"))
        return {"error": error}, None, code if code in _NOT_RUN else None
    if api == BatchApi.GEMINI:
        return line.get("response"), None, None
    status = count(dig(line, "response", "status_code"))
    return dig(line, "response", "body"), status if status and status < 1000 else None, None


def _not_run(word: str) -> Outcome:
    state, reason = _NOT_RUN.get(word, (State.INCOMPLETE, Reason.UNKNOWN_STOP))
    return Outcome(state=state, reason=reason, provider_status=word or None)


def _without_adapter(request: Request, reply: Reply | None, body: Any, word: str | None) -> Draft:
    """Returns the one event of an item that is no model call, such as embeddings. It has no content."""
    outcome, usage = Outcome(state=State.COMPLETED, model=label(dig(body, "model"))), None
    if word is not None:
        outcome = _not_run(word)
    elif reply is None or reply.status >= 300 or not isinstance(body, dict) or body.get("error"):
        is_http = reply is not None and reply.status >= 300
        outcome = Outcome(state=State.FAILED, reason=Reason.HTTP_ERROR if is_http else Reason.PROVIDER_ERROR)
    elif any(choice.get("finish_reason") != "stop" for choice in objects(body.get("choices"))):
        outcome = Outcome(state=State.INCOMPLETE, reason=Reason.PROVIDER_STOPPED)
    elif request.purpose == Purpose.EMBED and (tokens := count(dig(body, "usage", "prompt_tokens"))) is not None:
        usage = Usage(certainty="final", input_tokens=tokens, service_tier=_TIER)
    return Draft(Kind.OTHER_REQUEST, None, Detail(request=request, reply=reply, outcome=outcome, usage=usage))


def state_of(drafts: list[Draft], output_tools: Collection[str], *, is_consequential: bool) -> str:
    """Returns the state that an item's events give it."""
    details = [(draft.kind, draft.detail) for draft in drafts if draft.detail]
    if is_consequential and any(each.unknown and each.unknown.allowed_by is None for _, each in details):
        return State.FAILED
    ends = (each.outcome.state for kind, each in details if each.outcome and kind != Kind.STATUS)
    state = max(ends, key=SEVERITY.__getitem__, default=State.INCOMPLETE)
    asked = {each.tool.name for kind, each in details if each.tool and kind == Kind.TOOL_REQUEST}
    return State.COMPLETED if state == State.WAITING_FOR_TOOL and asked and asked <= set(output_tools) else state
