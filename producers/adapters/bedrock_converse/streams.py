"""Names the events of ConverseStream, and puts a stream of them back together as the reply."""

import base64
from collections.abc import Sequence
from typing import Any

from runfold.producers.adapters.wire import eventstream
from runfold.producers.adapters.wire.shapes import Json, count, dig, objects
from runfold.producers.adapters.wire.streamed import extend, finished, parsed_or, stated


def events_in(frame: Json) -> list[tuple[str, Any]]:
    """Returns the name and payload of a frame's event, from the binary stream or saved as boto3 yields it."""
    if not isinstance(kind := frame.get("type"), str):
        return list(frame.items())
    return [(kind.removeprefix(eventstream.TYPE_PREFIX), frame.get("error" if kind == "error" else "payload"))]


def assemble(frames: Sequence[Json]) -> Json:
    reply: Json = {}
    blocks: dict[int, Json] = {}
    for kind, event in (each for frame in frames for each in events_in(frame)):
        index = count(dig(event, "contentBlockIndex")) or 0
        if kind == "contentBlockStart":
            blocks[index] = {name: stated(start) for name, start in stated(dig(event, "start")).items()}
        elif kind == "contentBlockDelta":
            _apply(blocks.setdefault(index, {}), stated(dig(event, "delta")))
        elif kind in ("messageStop", "metadata"):
            reply |= {name: value for name, value in stated(event).items() if name != "p"}  # `p` is padding.
    content = [whole for block in blocks.values() if (whole := _whole(block))]
    return {"output": {"message": {"role": "assistant", "content": content}}} | reply


def _apply(block: Json, delta: Json) -> None:
    extend(block, "text", delta.get("text"))
    if "citation" in delta:
        block.setdefault("citations", []).append(delta["citation"])
    if "toolUse" in block:
        extend(block["toolUse"], "input", dig(delta, "toolUse", "input"))
    if "toolResult" in block:
        block["toolResult"].setdefault("content", []).extend(objects(delta.get("toolResult")))
    if "image" in delta:
        _extend_blob(block.setdefault("image", {}).setdefault("source", {}), "bytes", dig(delta, "image", "source"))
    for name, value in stated(delta.get("reasoningContent")).items():
        reasoning = block.setdefault("reasoningContent", {})
        if name == "redactedContent":
            _extend_blob(reasoning, name, delta["reasoningContent"])
        else:
            extend(reasoning.setdefault("reasoningText", {}), name, value)


def _extend_blob(target: Json, name: str, delta: Any) -> None:
    """Each piece is base64 on its own, so their texts cannot be joined."""
    if isinstance(piece := dig(delta, name), str):
        target.setdefault(name, bytearray()).extend(base64.b64decode(piece))


def _whole(block: Json) -> Json:
    pieces = block["toolUse"].pop("input", []) if "toolUse" in block else None
    whole: Json = finished(block)
    if pieces is not None:
        whole["toolUse"]["input"] = parsed_or(pieces, {})
    for holder, name in ((whole.get("reasoningContent"), "redactedContent"), (dig(whole, "image", "source"), "bytes")):
        if holder and name in holder:
            holder[name] = base64.b64encode(holder[name]).decode()
    if (thought := dig(whole, "reasoningContent", "reasoningText")) is not None:
        thought.setdefault("text", "")
    text = whole.pop("text", "")
    if citations := whole.pop("citations", None):
        return {"citationsContent": {"content": [{"text": text}] if text else [], "citations": citations}}
    return whole or ({"text": text} if text else {})
