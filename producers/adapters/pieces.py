"""Cuts what a request gives the model into pieces that are the same in every API, whose type names do not collide.

Input digests are made of these and are stored, so a change to a role, a kind or a value parts new calls from old ones.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

import msgspec

from runfold.producers.adapters.bedrock_blocks import typed_parts
from runfold.producers.adapters.request_body import either
from runfold.producers.adapters.wire.json_text import JsonError, dump, parse_text
from runfold.producers.adapters.wire.shapes import dig, label

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
Piece = tuple[str, str, Any, Any]
"""A role, the kind of what it says, the value, and the object on the wire that it was read from, if any."""

REASONING_TYPES: Final = ("reasoning", "thinking", "redacted_thinking", "thought")
MEDIA_PATHS: Final = (
    *(("image_url", "url"), ("image_url",), ("file", "file_data"), ("file_data",), ("file_url",)),
    *(("input_audio", "data"), ("source", "data"), ("source", "url"), ("data",), ("uri",)),
    *(("inlineData", "data"), ("inline_data", "data"), ("fileData", "fileUri"), ("fileData", "file_uri")),
    ("file_data", "file_uri"),
)
_INSTRUCTIONS: Final = ("instructions", "system", "system_instruction", "systemInstruction")
_ROLES: Final = {
    "developer": SYSTEM,
    "model": ASSISTANT,
    "model_output": ASSISTANT,
    "user_input": USER,
    "function": TOOL,
}
_TEXTS: Final = (None, "text", "input_text", "output_text")
_CALLS: Final = ("function_call", "tool_use")
_RESULTS: Final = {"function_call_output": "output", "tool_result": "content", "function_result": "result"}
_ABOUT_MEDIA: Final = ("context", "videoMetadata", "video_metadata")
_SIGNATURE: Final = re.compile(r"(?<=[?&])(?:x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|sig|se|st)=[^&]*&?", re.I)
_URL_SAFE: Final = str.maketrans("-_", "+/", "=")
_encode_sorted: Final = msgspec.json.Encoder(order="sorted").encode


def ends_input(role: str, next_role: str) -> bool:
    """Returns whether an earlier request may have ended between two pieces of these roles."""
    return role not in (SYSTEM, ASSISTANT) and not role == next_role == TOOL


def as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    try:
        return _encode_sorted(value)
    except UnicodeEncodeError:
        return dump(value).encode()


def instructions_in(body: Mapping[str, Any]) -> list[Any]:
    """Returns the instructions that a request gives apart from its messages."""
    return [dig(given, "parts") or given for name in _INSTRUCTIONS if (given := body.get(name)) is not None]


def pieces_of(body: Mapping[str, Any], input_fields: tuple[str, ...]) -> Iterator[Piece]:
    yield from pieces_in(SYSTEM, instructions_in(body))
    for name in input_fields:
        yield from pieces_in(USER, body.get(name))


def pieces_in(role: str, value: Any) -> Iterator[Piece]:
    """Yields the pieces of a text, a part, a message, or a list of those."""
    if isinstance(value, list):
        for each in value:
            yield from pieces_in(role, each)
    elif isinstance(value, dict):
        yield from _of_object(role, value)
    elif value not in (None, ""):
        yield role, "text", value, None


def _of_object(role: str, part: dict[str, Any]) -> Iterator[Piece]:
    kind = label(part.get("type"))
    if kind in REASONING_TYPES or part.get("thought") is True:
        return
    if (typed := typed_parts(part)) is not None:
        yield from pieces_in(role, typed)
    elif kind in _CALLS:
        yield _call(part, part)
    elif kind in _RESULTS:
        yield _result(part.get(_RESULTS[kind]), part)
    elif kind in (None, "message", "user_input", "model_output") and part.keys() & {"role", "content", "parts"}:
        named = label(part.get("role")) or (kind if kind in _ROLES else role)
        yield from _of_message(_ROLES.get(named, named), part)
    elif kind in _TEXTS and isinstance(text := part.get("text"), str):
        yield from pieces_in(role, text)
    elif call := either(part, "functionCall", "function_call"):
        yield _call(call, call)
    elif response := either(part, "functionResponse", "function_response"):
        yield _result(dig(response, "response"), response)
    elif media := next((found for path in MEDIA_PATHS if isinstance(found := dig(part, *path), str)), None):
        data = media.partition(",")[2] if media.startswith("data:") else media
        yield role, "media", _unsigned(data) if "://" in data[:32] else data.translate(_URL_SAFE), part
        yield from ((role, "about", part[name], part) for name in _ABOUT_MEDIA if part.get(name))
    else:
        yield role, "other", {name: value for name, value in part.items() if name != "cache_control"}, part


def _unsigned(url: str) -> str:
    """Returns an object store's URL without its signature, which is new for each try."""
    return _SIGNATURE.sub("", url) if re.search(r"[?&](?:[\w-]*signature|sig)=", url, re.I) else url


def _of_message(role: str, message: dict[str, Any]) -> Iterator[Piece]:
    if role == TOOL and "content" in message:
        yield _result(message["content"], message)
        return
    yield from pieces_in(role, message.get("content") or message.get("parts"))
    calls = message.get("tool_calls")
    for call in [*(calls if isinstance(calls, list) else ()), *filter(None, [message.get("function_call")])]:
        yield _call(dig(call, "function") or call, call)


def _call(call: Any, source: Any) -> Piece:
    if dig(call, "name") is None:
        return ASSISTANT, "other", call, source
    arguments = dig(call, "arguments") or dig(call, "input") or dig(call, "args") or {}
    return ASSISTANT, "call", [call["name"], json_value(arguments)], source


def _result(result: Any, source: Any) -> Piece:
    return TOOL, "result", unwrapped(result), source


def unwrapped(result: Any) -> Any:
    """Returns a tool's result without its wrapping.

    Gemini wraps a result in an object, and the others may give it as one text part.
    """
    if isinstance(result, list) and len(result) == 1 and dig(result[0], "type") in _TEXTS[1:]:
        result = result[0].get("text")
    result = json_value(result)
    if isinstance(result, dict) and len(result) == 1 and result.keys() <= {"output", "result", "content", "error"}:
        result = json_value(*result.values())
    return result


def json_value(value: Any) -> Any:
    """Parses a value that is a JSON text. One API gives as a JSON text what another gives as an object."""
    try:
        return parse_text(value) if isinstance(value, str) and value.lstrip()[:1] in ("{", "[") else value
    except JsonError:
        return value
