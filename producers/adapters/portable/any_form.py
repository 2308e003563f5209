"""Reads a conversation whose API is not named. Each item shows its own form, so one list may mix them."""

import base64
import mimetypes
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, Final

from pydantic import BaseModel

from runfold.producers.adapters.conversation import UNSIGNED
from runfold.producers.adapters.gemini_generate_content.portable import read_content
from runfold.producers.adapters.gemini_interactions.adapter import CONTENTS, STEPS
from runfold.producers.adapters.openai_chat.portable import read_message
from runfold.producers.adapters.pieces import REASONING_TYPES
from runfold.producers.adapters.portable.instructions import opening_messages
from runfold.producers.adapters.portable.parts import Message, OwnMessages, Value
from runfold.producers.adapters.portable.transcript import NotPortableError, Transcript, as_items, as_text
from runfold.producers.adapters.wire.shapes import Json, dig, objects
from runfold.schemas import Api

_OF_CHAT: Final = frozenset({"text", "image_url", "input_audio", "file", "refusal"})
_OF_RESPONSES: Final = frozenset({"input_text", "output_text", "input_image", "input_file", "refusal"})


def plain(value: Any) -> Any:
    """Returns a copy of an SDK's arguments as JSON, without those that the SDK's own markers leave out."""
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel):
        # Field by field, because a field may hold a class or a function, which pydantic cannot dump.
        names = {name: field.alias for name, field in type(value).model_fields.items() if field.alias}
        return plain({names.get(name, name): each for name, each in value if each is not None})
    if isinstance(value, Mapping):
        omitted = ("Omit", "NotGiven", "Unset")
        return {name: plain(each) for name, each in value.items() if type(each).__name__ not in omitted}
    if isinstance(value, list | tuple | Iterator):
        return [plain(each) for each in value]
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    raise NotPortableError(f"an object of type {type(value).__name__}")


def is_portable(item: Any) -> bool:
    """Returns whether an item is meant as a portable message. Gemini's have `parts` too, but those have no `type`."""
    if not isinstance(item, Mapping) or "parts" not in item or item.get("role") == "model":
        return isinstance(item, Message)
    parts = item["parts"] if isinstance(item["parts"], list | tuple) else []
    return all(isinstance(part, str | Value) or dig(part, "type") for part in parts)


def read_any(conversation: Any) -> tuple[Transcript, tuple[Message, ...]]:
    """Reads one item, or a list of them, as JSON or as an SDK's objects. Raises `NotPortableError`.

    If the items are in the form of exactly one API, the messages are `OwnMessages`.
    """
    transcript, apis, kept = Transcript(), set(Api), []
    for given in conversation if isinstance(conversation, list | tuple | Iterator) else [conversation]:
        if is_portable(given):
            message, apis = Message.model_validate(given), set()
            for part in message.parts:
                transcript.add(message.role, part)
            continue
        for item in as_items(whole := plain(given)):
            _read_item(transcript, item)
        if not opening_messages([whole]):
            apis &= _apis_of(whole) if isinstance(whole, dict) else set()
            kept.append(given)
    if len(apis) != 1:
        return transcript, transcript.messages
    messages = OwnMessages(transcript.messages)
    messages.api, messages.items = apis.pop(), kept
    return transcript, messages


def _read_item(transcript: Transcript, item: Json) -> None:
    if "type" in item:
        transcript.read_item(item)
    elif "parts" in item or not item.keys() & {"role", "content"}:
        read_content(transcript, item)
    elif any("type" not in block for block in objects(item.get("content"))):
        transcript.read_item(item | {"content": list(map(_from_converse, as_items(item["content"])))})
    else:
        read_message(transcript, item)


def _apis_of(item: Json) -> set[Api]:
    """Returns the APIs that take an item of a conversation as it is."""
    kind, blocks = item.get("type", "message"), objects(item.get("content"))
    if "parts" in item:
        return {Api.GEMINI_GENERATE_CONTENT} if objects(item["parts"]) == item["parts"] else set()
    if kind in STEPS - CONTENTS and (kind != "function_call" or "call_id" not in item):
        return {Api.GEMINI_INTERACTIONS}
    if kind != "message":
        return {Api.OPENAI_RESPONSES} if kind == "reasoning" or "call" in kind else set()
    kinds, is_bare = {block.get("type") for block in blocks}, item.keys() == {"role", "content"}
    is_marked = any(block.keys() & {"cache_control", "citations"} for block in blocks)
    fits = {
        Api.OPENAI_CHAT: "type" not in item and kinds <= _OF_CHAT and not is_marked and "role" in item,
        Api.OPENAI_RESPONSES: (is_bare or "type" in item) and kinds <= _OF_RESPONSES and "usage" not in item,
        Api.ANTHROPIC_MESSAGES: is_bare and not kinds & ({None, *_OF_CHAT, *_OF_RESPONSES} - {"text"}),
    }
    return {api for api, does in fits.items() if does}


def _from_converse(block: Json) -> Json:
    """Returns a block of Bedrock's Converse as Messages spells it."""
    match block:
        case {"type": _} | {"text": str()}:
            return block
        case {"json": value}:
            return {"text": as_text(value)}
        case {"toolUse": use}:
            return {**use, "type": "tool_use", "id": use.get("toolUseId")}
        case {"toolResult": result}:
            content, is_error = list(map(_from_converse, result["content"])), result.get("status") == "error"
            return {"type": "tool_result", "tool_use_id": result["toolUseId"], "content": content, "is_error": is_error}
        case {"reasoningContent": _}:
            return {"type": "thinking"}
        case {"cachePoint": _}:
            return {"text": ""}
    for kind in block.keys() & {"image", "audio", "document"}:
        media_type, data = mimetypes.guess_type(f"a.{block[kind]['format']}")[0], dig(block[kind], "source", "bytes")
        return {"type": kind, "source": {"media_type": media_type, "data": data}, "title": block[kind].get("name")}
    raise NotPortableError(f"a block with {', '.join(block)}")


def without_reasoning(items: Any) -> Any:
    """Returns a conversation in any API's form without the reasoning that a provider signed, or itself if it has none.

    A function call of Gemini's keeps the placeholder for a signature.
    """
    if isinstance(items, str | None) or (kept := _unsigned(listed := as_items(plain(items)))) == listed:
        return items
    # Responses asks for the reasoning that came with an item which has its id.
    return [{k: v for k, v in each.items() if k != "id" or not str(v).startswith(("fc_", "msg_"))} for each in kept]


def _unsigned(items: list[Json]) -> list[Json]:
    kept = []
    for item in items:
        inner = {key: _unsigned(objects(item[key])) for key in ("content", "parts") if objects(item.get(key))}
        if item.get("type") not in REASONING_TYPES and not item.get("thought") and all(inner.values()):
            is_call = item.get("type") == "function_call" or item.keys() & {"functionCall", "function_call"}
            signed = item.keys() & {"thoughtSignature", "thought_signature", *(["signature"] if is_call else [])}
            rest = {key: value for key, value in item.items() if key not in signed}
            kept.append(rest | inner | dict.fromkeys(signed if is_call else (), UNSIGNED))
    return kept
