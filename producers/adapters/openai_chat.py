"""Chat Completions, from OpenAI and from the servers that imitate it."""

from dataclasses import dataclass, field
from typing import Any, Final, Literal

import msgspec

from runfold.producers.adapters import stops, usage
from runfold.producers.adapters.adapter import HEARTBEATS, MARKER, REASONING, TEXT_DELTA, Adapter, SecondReply
from runfold.producers.adapters.choices import Choices
from runfold.producers.adapters.jsontext import dump, parses
from runfold.producers.adapters.requests import Body, alternatives, needs_no_arguments
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.shapes import (
    Json,
    WrongShape,
    array,
    dig,
    label,
    mapping,
    objects,
    position,
    record,
    string,
    type_of,
)
from runfold.producers.adapters.stops import Stop
from runfold.schemas import Api, Draft, Kind, Tool
from runfold.schemas.text import joined
from runfold.schemas.vocabulary import BAD_STATES

FINISH_REASONS: Final = {
    "stop": stops.DONE,
    "tool_calls": stops.WANTS_TOOL,
    "function_call": stops.WANTS_TOOL,
    "length": stops.TOKEN_LIMIT,
    "content_filter": stops.FILTERED,
    "error": stops.FAILED,
}
TOOL_TYPES: Final = frozenset({"function", "custom"})

_QUIET_PARTS: Final = frozenset({"image_url", "reference"})
_LEGACY_CALL: Final = "function_call"


class _Function(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    arguments: str
    name: None = None


class _Fragment(msgspec.Struct, gc=False):
    index: int
    function: _Function
    id: None = None
    type: Literal["function"] | None = None
    custom: None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[_Fragment] | None = None
    refusal: None = None
    function_call: None = None
    annotations: None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta
    index: int = 0
    finish_reason: None = None
    error: None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: tuple[_Choice]
    id: str | None = None
    model: str | None = None
    usage: None = None
    x_groq: None = None
    error: None = None


_decode_chunk: Final = msgspec.json.Decoder(_Chunk).decode


@dataclass(slots=True, eq=False)
class _Call:
    tool: Tool
    fragments: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Calls:
    """One choice's tool calls that await its finish reason, and the call that each index last named."""

    pending: list[_Call] = field(default_factory=list)
    by_index: dict[int | str | None, _Call] = field(default_factory=dict)


class ChatAdapter(Adapter):
    api = Api.OPENAI_CHAT
    read_usage = staticmethod(usage.of_chat)

    def __init__(self, route: Route, request: Body) -> None:
        super().__init__(route, request)
        self._choices = Choices(alternatives(request))
        self._calls: dict[int, _Calls] = {}
        self._has_new_stop = False
        self._keeps_id: bool | None = None
        """Whether this server gives all its chunks one id. The second chunk tells."""

    def delta(self, data: bytes, raw: bytes) -> Draft | None:
        chunk, out, choices = _decode_chunk(data), self.out, self._choices
        (choice,) = chunk.choices
        if choice.index != choices.lead or choice.index not in choices.open or (chunk.model and not out.model):
            return None
        if chunk.id and self._keeps_id is not False:
            if chunk.id != out.object_id:
                return None
            self._keeps_id = True  # As `event` would find.
        delta = choice.delta
        text, reasoning = delta.content, delta.reasoning_content or delta.reasoning
        if delta.tool_calls is not None:
            return None if text or reasoning else self._fragment(choice.index, delta.tool_calls[0], raw)
        if text and not reasoning:
            out.said.append(text)
            return Draft(TEXT_DELTA, text, None, raw)
        return Draft(REASONING, reasoning, None, raw) if reasoning and not text else None

    def _fragment(self, choice: int, wire: _Fragment, raw: bytes) -> Draft | None:
        call = self._calls[choice].by_index.get(wire.index) if choice in self._calls else None
        if call is None or not wire.function.arguments:
            return None
        call.fragments.append(wire.function.arguments)
        return Draft(MARKER, None, None, raw)

    def event(self, event: Json, name: str) -> None:
        if event.keys() & {"choices", "usage", "error"} or str(event.get("object")).startswith("chat.completion"):
            self._read(event, is_body=False)
        elif event.get("object") == "error":
            self.out.fail(event)
        elif (kind := label(event.get("type")) or name or label(event.get("object")) or "") not in HEARTBEATS:
            self.out.unknown("event", kind)

    def body(self, body: Json) -> None:
        if body.get("object") == "error":
            self.out.fail(body)
        elif "choices" not in body and not body.get("error"):
            raise WrongShape("the body is no completion, since it has no `choices`")
        else:
            self._read(body, is_body=True)

    def finish(self, *, whole: bool) -> None:
        for calls in self._calls.values():
            for call in calls.pending:
                self.out.reject(joined(call.fragments))
        if (outcome := self.out.outcome) is not None and self._choices.open:
            self.out.end(stops.CUT, outcome.provider_status)

    def _read(self, chunk: Json, *, is_body: bool) -> None:
        out = self.out
        self._expect_same_reply(chunk)
        # Some servers give each chunk an id of its own, so the first one holds.
        out.identify(out.object_id or chunk.get("id"), out.model or chunk.get("model"))
        out.progress()
        error = chunk.get("error")
        for place, choice in enumerate(array(chunk.get("choices"))):
            self.attempt(self._read_choice, choice, place, is_body)
            error = error or dig(choice, "error")
        ending = self._choices.ending(all_present=is_body)
        if chunk.get("usage") or dig(chunk, "x_groq", "usage"):
            if ending is None:
                out.meter(chunk)
            else:
                out.counts = chunk
                out.report_usage(final=True)
        if error:
            out.fail(error)
        elif ending is not None and self._has_new_stop:
            self._has_new_stop = False
            out.end(*ending)

    def _expect_same_reply(self, chunk: Json) -> None:
        """Chat has no opening event. Another reply shows as text after the finish, or as a role under a new id."""
        choices = objects(chunk.get("choices"))
        object_id = label(chunk.get("id"))
        is_renamed = bool(object_id and self.out.object_id and object_id != self.out.object_id)
        if self._keeps_id and is_renamed and any(dig(choice, "delta", "role") for choice in choices):
            raise SecondReply
        # Some servers put a finish reason on every chunk.
        goes_on = any(dig(choice, "delta", "content") and not choice.get("finish_reason") for choice in choices)
        if goes_on and self._choices.ending() is not None:
            raise SecondReply
        if self._keeps_id is None and object_id and self.out.object_id:
            self._keeps_id = not is_renamed

    def _read_choice(self, choice: Any, place: int, is_body: bool) -> None:
        index = place if is_body else position(record(choice).get("index"))
        self._choices.meet(index)
        # Perplexity sends both: the piece as `delta`, and the text so far as `message`.
        delta, message = record(choice).get("delta"), choice.get("message")
        is_whole = message is not None and (is_body or (delta is None and not self.out.said))
        message = mapping(message if is_whole else delta)
        self.attempt(self._read_content, message, index == self._choices.lead)
        for number, call in enumerate(array(message.get("tool_calls"))):
            self.attempt(self._read_call, index, call, number if is_whole else None)
        if legacy := message.get("function_call"):
            self._read_call(index, {"function": legacy}, _LEGACY_CALL)
        if word := string(choice.get("finish_reason")):
            stop = self.stop_for(word, FINISH_REASONS)
            self._finish_calls(index, stop)
            self._choices.close(index, stop, word)
            self._has_new_stop = True

    def _read_content(self, message: Json, is_lead: bool) -> None:
        out, content = self.out, message.get("content")
        out.say(string(message.get("refusal")), Kind.REFUSAL)
        if not is_lead:
            return
        if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str):
            out.say(reasoning, Kind.REASONING)
        if isinstance(content, list):
            for part in content:
                self._read_part(part)
        else:
            out.say(string(content))
        for annotation in objects(message.get("annotations")):
            inner = annotation.get(label(annotation.get("type")) or "")
            out.cite(annotation | inner if isinstance(inner, dict) else annotation)

    def _read_part(self, part: Any) -> None:
        match type_of(part):
            case "text":
                self.out.say(string(part.get("text")))
            case "refusal":
                self.out.say(string(part.get("refusal")), Kind.REFUSAL)
            case "thinking":
                thinking = part.get("thinking")
                for text in (
                    [each.get("text") for each in objects(thinking)] if isinstance(thinking, list) else [thinking]
                ):
                    self.out.say(string(text), Kind.REASONING)
            case kind if kind not in _QUIET_PARTS:
                self.out.unknown("item", kind, once_per="content")

    def _read_call(self, choice: int, wire: Any, key: int | str | None) -> None:
        if key is None and record(wire).get("index") is not None:
            key = position(wire["index"])
        kind = string(record(wire).get("type")) or ("custom" if wire.get("custom") else "")
        inner = mapping(wire.get("custom") or wire.get("function"))
        given = inner.get("input" if "input" in inner else "arguments")
        fragment = dump(given) if isinstance(given, dict) else string(given)
        tool = Tool(call_id=label(wire.get("id")), name=label(inner.get("name")), type=label(kind))

        calls = self._calls.setdefault(choice, _Calls())
        call = calls.by_index.get(key)
        if call is None or _starts_another(call, tool, fragment):
            call = calls.by_index[key] = _Call(tool)
            tool.type = tool.type or "function"
            if tool.type not in TOOL_TYPES:
                self.out.unknown("item", kind)
                return
            calls.pending.append(call)
            self._choices.reopen(choice)
        elif fragment and call.tool.type in TOOL_TYPES and choice not in self._choices.open:
            raise WrongShape("a tool call's arguments go on after its finish reason")
        call.tool.call_id, call.tool.name = call.tool.call_id or tool.call_id, call.tool.name or tool.name
        if fragment:
            call.fragments.append(fragment)

    def _finish_calls(self, choice: int, stop: Stop) -> None:
        pending = self._calls.setdefault(choice, _Calls()).pending
        for call in pending:
            text = joined(call.fragments)
            # Free text and empty arguments show no sign of a cut, so only the stop can vouch for the last call.
            may_be_cut = stop.state in BAD_STATES and call is pending[-1]
            if may_be_cut and (call.tool.type == "custom" or not text):
                self.out.reject(text)
            elif call.tool.type == "custom":
                self.out.request(call.tool, dump(text))
            else:
                self.out.request(call.tool, text or ("{}" if needs_no_arguments(self.request, call.tool.name) else ""))
        pending.clear()


def _starts_another(call: _Call, tool: Tool, fragment: str) -> bool:
    """Some servers give every call the same index or none, and some repeat the name with every fragment."""
    if tool.type not in (None, "function", call.tool.type):
        return True
    if tool.name is None or call.tool.name is None:
        return call.tool.type not in TOOL_TYPES and tool.name is not None
    if tool.name != call.tool.name or (tool.call_id and call.tool.call_id and tool.call_id != call.tool.call_id):
        return True
    may_open = fragment.startswith("{") or (not fragment and tool.call_id is None)
    is_closed = bool(call.fragments) and call.fragments[-1].rstrip().endswith("}")
    return may_open and is_closed and parses(joined(call.fragments))
