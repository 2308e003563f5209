"""The tool calls of one choice in Chat Completions, put together from their fragments."""

from dataclasses import dataclass, field
from typing import Any, Final

from runfold.producers.adapters.draft_writer import DraftWriter
from runfold.producers.adapters.request_body import Body, needs_no_arguments
from runfold.producers.adapters.wire.json_text import dump, parses, same_json
from runfold.producers.adapters.wire.shapes import label, mapping, position, record, string
from runfold.schemas import Tool
from runfold.schemas.text import joined

TOOL_TYPES: Final = frozenset({"function", "custom"})


@dataclass(slots=True, eq=False)
class _Call:
    tool: Tool
    fragments: list[str] = field(default_factory=list)
    is_pending: bool = False
    """It awaits a finish reason."""
    requested: str | None = None
    """The arguments with which it was drafted as a request."""
    has_conflict: bool = False


class ToolCalls:
    def __init__(self, out: DraftWriter, request: Body) -> None:
        self.by_index: dict[int | str | None, _Call] = {}
        """The call that each index last named."""
        self._out, self._request = out, request
        self._all: list[_Call] = []
        self._pending: list[_Call] = []

    def read(self, wire: Any, key: int | str | None) -> None:
        if key is None and record(wire).get("index") is not None:
            key = position(wire["index"])
        tool, fragment = parts_of(wire)
        call = self.by_index.get(key)
        if call is None or starts_another(call.tool, call.fragments, tool, fragment):
            call = self.by_index[key] = _Call(tool)
            tool.type = tool.type or "function"
            if tool.type not in TOOL_TYPES:
                self._out.unknown("item", tool.type)
                return
            self._all.append(call)
            self._await_finish(call)
        elif fragment and call.tool.type in TOOL_TYPES and not call.is_pending:
            if call.requested is None and not call.has_conflict:
                self._out.bad_arguments -= 1  # It was rejected at a finish reason that came too early.
            self._await_finish(call)
        call.tool.call_id, call.tool.name = call.tool.call_id or tool.call_id, call.tool.name or tool.name
        if fragment:
            call.fragments.append(self._out.argument_piece(fragment))

    def compare(self, final: list[Any]) -> None:
        """Compares the streamed calls with those of the whole message, which some servers add to a stream."""
        by_id = {call.tool.call_id: call for call in self._all if call.tool.call_id}
        by_id = by_id if len(by_id) == len(self._all) else {}
        for place, (tool, given) in enumerate(map(parts_of, final)):
            call = by_id.get(tool.call_id or "") or (self._all[place] if place < len(self._all) else None)
            if call is None or call.has_conflict or not given:
                continue
            streamed, given = _as_json(call, joined(call.fragments)) or "{}", _as_json(call, given)
            if tool.name not in (None, call.tool.name) or not same_json(streamed, given):
                call.has_conflict = True
                self._out.conflict([(call.tool, streamed), (tool if tool.name else call.tool, given)])

    def finish(self, *, is_last_whole: bool) -> None:
        """Drafts the pending calls, at a finish reason."""
        for call in self._pending:
            call.is_pending, text = False, joined(call.fragments)
            arguments = _as_json(call, text) or ("{}" if needs_no_arguments(self._request, call.tool.name) else "")
            if call.has_conflict:
                continue
            if call.requested is not None:
                if not same_json(call.requested, arguments):
                    call.has_conflict = True
                    self._out.conflict([(call.tool, call.requested), (call.tool, arguments)])
            # Free text and empty arguments show no sign of a cut, so only the stop can vouch for the last call.
            elif not is_last_whole and call is self._pending[-1] and (call.tool.type == "custom" or not text):
                self._out.reject(text)
            elif self._out.request(call.tool, arguments):
                call.requested = arguments
        self._pending.clear()

    def abandon(self) -> None:
        """Rejects the pending calls, since no finish reason will come."""
        for call in self._pending:
            call.is_pending = False
            self._out.reject(joined(call.fragments))
        self._pending.clear()

    def _await_finish(self, call: _Call) -> None:
        call.is_pending = True
        self._pending.append(call)


def parts_of(wire: Any) -> tuple[Tool, str]:
    kind = string(record(wire).get("type")) or ("custom" if wire.get("custom") else "")
    inner = mapping(wire.get("custom") or wire.get("function"))
    given = inner.get("input" if "input" in inner else "arguments")
    tool = Tool(call_id=label(wire.get("id")), name=label(inner.get("name")), type=label(kind))
    return tool, dump(given) if isinstance(given, dict) else string(given)


def _as_json(call: _Call, text: str) -> str:
    return dump(text) if call.tool.type == "custom" else text


def starts_another(open_tool: Tool, fragments: list[str], tool: Tool, fragment: str) -> bool:
    """Returns whether a fragment begins a new call.

    Some servers give every call the same index or none, and some repeat the name with every fragment.
    """
    if tool.type not in (None, "function", open_tool.type):
        return True
    if tool.name is None or open_tool.name is None:
        return open_tool.type not in TOOL_TYPES and tool.name is not None
    if tool.name != open_tool.name or (tool.call_id and open_tool.call_id and tool.call_id != open_tool.call_id):
        return True
    may_open = fragment.startswith("{") or (not fragment and tool.call_id is None)
    is_closed = bool(fragments) and fragments[-1].rstrip().endswith("}")
    return may_open and is_closed and parses(joined(fragments))
