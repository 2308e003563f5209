"""What a request's body says: for the input packet, and for judging the reply."""

from collections.abc import Mapping
from typing import Any, Final

from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.shapes import count, dig, label, objects
from runfold.schemas import Api, Purpose, Request

Body = Mapping[str, Any] | None

REVISIONS: Final = {
    Api.OPENAI_RESPONSES: "2",
    Api.OPENAI_CHAT: "2",
    Api.ANTHROPIC_MESSAGES: "2",
    Api.GEMINI_INTERACTIONS: "2",
    Api.GEMINI_GENERATE_CONTENT: "2",
}
"""Raise an API's revision when the same bytes would give other drafts."""

_JSON_FORMATS: Final = ("json_schema", "json_object")
_JSON_MEDIA_TYPES: Final = ("application/json", "APPLICATION_JSON")


def describe(route: Route, body: Body) -> Request:
    """The part of the input packet that the route and the body tell."""
    request = Request(
        purpose=route.purpose.value,
        model=route.model,
        streamed=route.streamed,
        target_id=route.target_id,
        cursor=route.cursor,
    )
    if route.api is None:
        return request
    request.api, request.adapter_revision = route.api.value, REVISIONS[route.api]
    if route.purpose is not Purpose.CREATE:
        request.state_owner, request.stored = "provider", True
        return request

    request.model = route.model or label(dig(body, "model")) or label(dig(body, "agent"))
    request.streamed = route.streamed or dig(body, "stream") is True
    request.background = dig(body, "background") is True
    match route.api:
        case Api.OPENAI_RESPONSES:
            conversation = label(dig(body, "conversation")) or label(dig(body, "conversation", "id"))
            request.continues = label(dig(body, "previous_response_id")) or conversation
            request.stored = None if route.compaction else dig(body, "store") is not False
        case Api.OPENAI_CHAT:
            request.stored = store if isinstance(store := dig(body, "store"), bool) else None
        case Api.ANTHROPIC_MESSAGES:
            request.continues = label(dig(body, "thread", "previous_message_id"))
            request.stored = isinstance(dig(body, "thread"), Mapping)
        case Api.GEMINI_INTERACTIONS:
            request.continues = label(dig(body, "previous_interaction_id"))
            request.stored = dig(body, "store") is not False
        case Api.GEMINI_GENERATE_CONTENT:
            request.stored = False
    if request.continues or dig(body, "thread", "type") == "create":
        request.state_owner = "provider"
    return request


def asks_for_json(api: Api, body: Body) -> bool:
    """Whether the reply's text must be one JSON text. The rest of a turn that began earlier need not be."""
    match api:
        case Api.OPENAI_RESPONSES:
            return dig(body, "text", "format", "type") in _JSON_FORMATS
        case Api.OPENAI_CHAT:
            return dig(body, "response_format", "type") in _JSON_FORMATS
        case Api.ANTHROPIC_MESSAGES:
            wanted = dig(body, "output_config", "format") or dig(body, "output_format")
            goes_on = any(last.get("role") == "assistant" for last in objects(dig(body, "messages"))[-1:])
            return dig(wanted, "type") in _JSON_FORMATS and not goes_on and not dig(body, "resumption", "token")
        case Api.GEMINI_INTERACTIONS:
            wanted = dig(body, "response_format")
            media_types = [dig(body, "response_mime_type"), *(dig(f, "mime_type") for f in [wanted, *objects(wanted)])]
            is_schema = dig(wanted, "type") in ("object", "array")
            asked = is_schema or any(media_type in _JSON_MEDIA_TYPES for media_type in media_types)
            return asked and not dig(body, "continuation_token")
        case Api.GEMINI_GENERATE_CONTENT:
            config = _either(body, "generationConfig", "generation_config")
            asked = _either(config, "responseMimeType", "response_mime_type") in _JSON_MEDIA_TYPES
            return asked and not any(_either(at, "continuationToken", "continuation_token") for at in (body, config))


def alternatives(body: Body) -> int:
    """How many choices or candidates were asked for."""
    config = _either(body, "generationConfig", "generation_config")
    return count(dig(body, "n")) or count(_either(config, "candidateCount", "candidate_count")) or 1


def needs_no_arguments(body: Body, name: str | None) -> bool:
    """Whether the request offers a function of this name that has no required parameter."""
    tools = objects(dig(body, "tools")) + objects(dig(body, "functions"))
    functions = (tool.get("function", tool) for tool in tools)
    return any(dig(each, "name") == name and not dig(each, "parameters", "required") for each in functions)


def _either(value: Any, camel: str, snake: str) -> Any:
    """Google's servers take a field under both spellings."""
    return dig(value, camel) or dig(value, snake)
