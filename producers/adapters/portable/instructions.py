"""Rewrites the instructions of a request in an API's own form, and keeps what else lies among them."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from runfold.producers.adapters.portable.transcript import text_of
from runfold.producers.adapters.wire.shapes import dig


def opening_messages(conversation: Any) -> list[Any]:
    """Returns the system and developer messages that a conversation begins with."""
    items = conversation if isinstance(conversation, list | tuple) else []
    return list(
        takewhile(
            lambda each: dig(each, "role") in ("system", "developer") or dig(each, "type") == "system_input", items
        )
    )


def text_in(contents: list[Any]) -> str | None:
    """Returns the text of several contents, each of which is a string or a list of blocks."""
    texts = [text_of(list(each) if isinstance(each, tuple) else each) for each in contents if each]
    return "\n\n".join(filter(None, texts)) or None


def rewritten(contents: list[Any], old: str, new: str) -> Any:
    """Returns one content that says `new`, in place of these, which say `old`.

    Blocks keep their cache markers if `new` only adds to them. If not, one replaces them, with their last marker.
    """
    lists = [each for each in contents if each and isinstance(each, list | tuple)]
    if not (new and old and lists):
        return new
    kind = {"type": lists[0][0]["type"]} if "type" in lists[0][0] else {}
    blocks: list[Mapping[str, Any]] = []
    for content in filter(None, contents):
        blocks += [kind | {"text": content}] if isinstance(content, str) else content
    before, found, after = new.partition(old)
    if not found:
        markers = {name: value for block in blocks for name, value in block.items() if "cache" in name and value}
        return [kind | markers | {"text": new}]
    blocks[0] = {**blocks[0], "text": before + blocks[0]["text"]}
    return [*blocks[:-1], {**blocks[-1], "text": blocks[-1]["text"] + after}]
