"""Puts a stream of Chat Completions chunks back together as the completion."""

from collections.abc import Sequence
from typing import Any, Final

from runfold.producers.adapters.openai_chat.tool_calls import parts_of, starts_another
from runfold.producers.adapters.wire.shapes import Json, WrongShape, count, objects
from runfold.producers.adapters.wire.streamed import Pieces, extend, finished, stated
from runfold.schemas import Tool

_APPENDED: Final = frozenset(
    {"content", "refusal", "reasoning", "reasoning_content", "thinking", "text", "summary", "transcript", "data"}
    | {"arguments"}
)
"""The fields that come in pieces. Any other string is repeated, like `role`, or comes once, like a signature."""
_ONLY_IN_STREAMS: Final = ("tool_calls", "channel")


def assemble(frames: Sequence[Json]) -> Json:
    completion: Json = {}
    choice: Json = {}
    message: Json = {}
    calls = _Calls()
    for frame in frames:
        completion |= {name: value for name, value in frame.items() if value not in (None, "")}
        for each in objects(frame.get("choices"))[:1]:
            choice |= {name: value for name, value in stated(each).items() if name not in ("delta", "logprobs")}
            delta = stated(each.get("delta"))
            for wire in objects(delta.get("tool_calls")):
                calls.read(wire)
            _merge(message, {name: value for name, value in delta.items() if name not in _ONLY_IN_STREAMS})
    message = finished(message) or stated(choice.get("message"))
    if isinstance(legacy := message.get("function_call"), dict):
        legacy["arguments"] = legacy.get("arguments") or "{}"
    if calls.all:
        message["tool_calls"] = finished(calls.all)
    choices = [choice | {"message": {"role": "assistant"} | message}] if choice else []
    whole: Json = finished(completion | {"object": "chat.completion", "choices": choices})
    return whole


def _merge(target: Json, delta: Json) -> None:
    for name, value in stated(delta).items():
        held = target.get(name)
        if value == "":
            continue
        if name == "content" and (isinstance(value, list) or type(held) is list):  # Some servers send typed parts.
            target[name] = _merged_list(_as_parts(held), _as_parts(value))
        elif name in _APPENDED and isinstance(value, str):
            extend(target, name, value)
        elif isinstance(value, list):
            target[name] = _merged_list(held if type(held) is list else [], value)
        elif isinstance(value, dict):
            target[name] = held if isinstance(held, dict) else {}
            _merge(target[name], value)
        else:
            target[name] = value


def _as_parts(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str | Pieces) else content or []


def _merged_list(held: list[Any], items: list[Any]) -> list[Any]:
    """Adds items to a list. One goes on from the last if it has the same type and index, and can come in pieces."""
    for item in items:
        last = held[-1] if held else None
        if isinstance(item, dict) and isinstance(last, dict) and _goes_on(last, item):
            _merge(last, item)
        else:
            held.append(item)
    return held


def _goes_on(last: Json, item: Json) -> bool:
    is_same = all(last.get(name) == item.get(name) for name in ("type", "index"))
    return is_same and item.get("type") in ("text", "thinking", "reasoning.text", "reasoning.summary")


class _Calls:
    """Divides the fragments of tool calls as the adapter does, so that each call meets its own result."""

    def __init__(self) -> None:
        self._calls: list[tuple[Tool, Pieces, Json]] = []
        self._by_index: dict[int | None, tuple[Tool, Pieces, Json]] = {}

    def read(self, wire: Json) -> None:
        try:
            tool, fragment = parts_of(wire)
        except WrongShape:
            return
        call = self._by_index.get(index := count(wire.get("index")))
        if call is None or starts_another(call[0], call[1], tool, fragment):
            call = self._by_index[index] = tool, Pieces(), {}
            tool.type = tool.type or "function"
            self._calls.append(call)
        first, fragments, extra = call
        first.call_id, first.name = first.call_id or tool.call_id, first.name or tool.name
        fragments += [fragment] if fragment else []
        # Gemini's thought signature is among these, and so is an id that is too long for a label.
        extra |= {name: value for name, value in wire.items() if value and name not in (*extra, "index", first.type)}

    @property
    def all(self) -> list[Json]:
        calls = []
        for tool, fragments, extra in self._calls:
            given = {"input": fragments} if tool.type == "custom" else {"arguments": fragments or "{}"}
            calls.append(extra | {"type": tool.type, str(tool.type): {"name": tool.name, **given}})
        return calls
