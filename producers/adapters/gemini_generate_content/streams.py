"""Puts a stream of generateContent chunks back together as one reply."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Final

from runfold.producers.adapters.wire.partial_args import PartialArguments
from runfold.producers.adapters.wire.shapes import Json, WrongShape, dig, objects
from runfold.producers.adapters.wire.streamed import extend, finished, stated

_SIGNATURE: Final = "thoughtSignature"
_OF_TEXT: Final = frozenset({"text", "thought", _SIGNATURE})
_OF_FRAGMENT: Final = ("args", "partialArgs", "willContinue")


def assemble(frames: Sequence[Json]) -> Json:
    reply: Json = {}
    candidate: Json = {}
    parts: list[Json] = []
    for frame in frames:
        reply |= stated(frame)
        for each in objects(frame.get("candidates"))[:1]:
            candidate |= stated(each)
            parts += objects(dig(each, "content", "parts"))
    content = {"role": "model", "parts": _with_whole_texts(_with_whole_calls(parts))}
    whole: Json = finished(reply | {"candidates": [candidate | {"content": content}]} if candidate else reply)
    return whole


def _with_whole_texts(parts: Iterable[Json]) -> list[Json]:
    """Joins the pieces of each text. Its signature may come with any piece, and a second one begins another text."""
    joined: list[Json] = []
    for part in parts:
        last = joined[-1] if joined else {}
        goes_on = _is_text(part) and _is_text(last) and bool(part.get("thought")) == bool(last.get("thought"))
        if goes_on and not (_SIGNATURE in part and _SIGNATURE in last):
            extend(last, "text", part["text"])
            last |= {_SIGNATURE: part[_SIGNATURE]} if _SIGNATURE in part else {}
        elif not _is_text(part) or part["text"] or _SIGNATURE in part:
            joined.append(dict(part))
    return joined


def _is_text(part: Json) -> bool:
    return "text" in part and part.keys() <= _OF_TEXT


def _with_whole_calls(parts: Iterable[Json]) -> list[Json]:
    """Joins each call that comes as a name, then partial arguments, then a part without `willContinue`."""
    joined: list[Json] = []
    call: tuple[Json, PartialArguments] | None = None
    for part in parts:
        if not isinstance(wire := part.get("functionCall"), dict):
            joined.append(part)
            continue
        if wire.get("name"):
            named = {name: value for name, value in wire.items() if name not in _OF_FRAGMENT}
            call = part | {"functionCall": named}, PartialArguments()
            joined.append(call[0])
        if call is None:
            continue
        whole, arguments = call
        whole |= {_SIGNATURE: part[_SIGNATURE]} if _SIGNATURE in part else {}
        with contextlib.suppress(WrongShape):  # The adapter has judged such a call invalid.
            arguments.whole |= wire["args"] if isinstance(wire.get("args"), dict) else {}
            for partial in objects(wire.get("partialArgs")):
                arguments.add(partial)
            if not wire.get("willContinue"):
                call = None
                if (built := arguments.build()) or "args" in wire:
                    whole["functionCall"]["args"] = built
    return joined
