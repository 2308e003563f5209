"""Puts a stream of Messages events back together as the message."""

from collections.abc import Sequence
from typing import Final

from runfold.producers.adapters.wire.shapes import Json, count, objects
from runfold.producers.adapters.wire.streamed import extend, finished, name_of, parsed_or, stated

_APPENDED: Final = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def assemble(frames: Sequence[Json]) -> Json:
    message: Json = {}
    blocks: list[Json] = []
    by_index: dict[int, Json] = {}
    for frame in frames:
        index = count(frame.get("index")) or 0
        match name_of(frame):
            case "message_start":
                message = stated(frame.get("message"))
                blocks = objects(message.get("content"))
            case "content_block_start" if isinstance(frame.get("content_block"), dict):
                by_index[index] = dict(frame["content_block"])
                blocks.append(by_index[index])
            case "content_block_delta" if index in by_index:
                _apply(by_index[index], stated(frame.get("delta")))
            case "content_block_stop" if frame.get("incomplete") is True and index in by_index:
                by_index.pop(index).clear()  # It is retracted, and a later block may take its index.
            case "message_delta":
                usage = stated(message.get("usage")) | stated(frame.get("usage"))
                message |= stated(frame.get("delta")) | {"usage": usage}
    for block in blocks:
        if pieces := block.pop("partial_json", None):
            block["input"] = parsed_or(pieces, block.get("input", {}))
    return message | {"content": [finished(block) for block in blocks if block]}


def _apply(block: Json, delta: Json) -> None:
    kind = str(delta.pop("type", None))
    if field := _APPENDED.get(kind):
        extend(block, field, delta.get(field))
    elif kind == "citations_delta":
        block["citations"] = [*(block.get("citations") or ()), delta.get("citation")]
    elif kind in ("signature_delta", "compaction_delta"):
        block |= delta
