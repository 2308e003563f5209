"""Converse's content blocks, which are named by their one key, as the typed parts that `pieces.py` reads."""

import mimetypes
from typing import Any, Final

from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json, dig, label, objects

_MEDIA: Final = ("image", "document", "video", "audio")
_MEDIA_TYPES: Final = mimetypes.types_map.copy()
"""Python's own table, before the machine's is read."""


def typed_parts(block: Json) -> list[Json] | None:
    """Returns the parts that a block stands for, or None if it is no block of Converse's but a plain text."""
    if len(block) != 1:
        return None
    ((kind, value),) = block.items()
    if not isinstance(value, dict):
        return None
    match kind:
        case "cachePoint" | "reasoningContent":
            return []
        case "toolUse":
            call = {"id": value.get("toolUseId"), "name": value.get("name"), "input": value.get("input")}
            return [{"type": value.get("type") or "tool_use", **call}]
        case "toolResult":
            content = [part for each in objects(value.get("content")) for part in _result_parts(each)]
            result = {"tool_use_id": value.get("toolUseId"), "is_error": value.get("status") == "error"}
            return [{"type": value.get("type") or "tool_result", "content": content, **result}]
        case "citationsContent":
            return objects(value.get("content"))
        case "guardContent":
            return [{"text": text}] if (text := dig(value, "text", "text")) else typed_parts(value)
    return _file(kind, value) if kind in _MEDIA else None


def _result_parts(block: Json) -> list[Json]:
    if block.keys() == {"json"}:
        return [{"type": "text", "text": dump(block["json"])}]
    return [{"type": "text", **block}] if block.keys() == {"text"} else typed_parts(block) or [block]


def _file(kind: str, media: Json) -> list[Json] | None:
    given, form = media.get("source"), label(media.get("format"))
    source: dict[str, Any]
    if data := dig(given, "bytes"):
        source = {"type": "base64", "data": data}
    elif uri := dig(given, "s3Location", "uri"):
        source = {"type": "url", "url": uri}
    elif text := dig(given, "text"):
        source = {"type": "text", "data": text}
    else:
        return None
    media_type = form and (_MEDIA_TYPES.get(f".{form}") if kind == "document" else f"{kind}/{form}")
    described = {"title": media.get("name"), "context": media.get("context")}
    return [{"type": kind, "source": source | {"media_type": media_type}, **described}]
