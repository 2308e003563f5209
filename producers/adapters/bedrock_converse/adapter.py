"""Bedrock Converse: numbered content blocks, then `messageStop`, then `metadata` with the usage and the trace."""

from dataclasses import dataclass, field
from typing import Any, Final

from runfold.producers.adapters import hosted_tools, stops
from runfold.producers.adapters.base import Adapter
from runfold.producers.adapters.bedrock_converse.streams import events_in
from runfold.producers.adapters.draft_writer import DraftWriter, HostedCall
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.usage import MAX_ENTRIES, count_at, plus, units_of
from runfold.producers.adapters.wire.json_text import JsonError, dump, parse_text
from runfold.producers.adapters.wire.shapes import (
    Json,
    WrongShape,
    array,
    dig,
    label,
    mapping,
    objects,
    piece,
    position,
    record,
    string,
)
from runfold.schemas import Kind, Tool, Usage
from runfold.schemas.text import joined

EVENTS: Final = frozenset(
    {"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop", "metadata"}
)
STARTS: Final = frozenset({"toolUse", "toolResult", "image"})
DELTAS: Final = frozenset({"text", "toolUse", "toolResult", "reasoningContent", "citation", "image"})
REASONING_PARTS: Final = frozenset({"reasoningText", "text", "signature", "redactedContent"})
BLOCKS: Final = frozenset(
    {"text", "toolUse", "toolResult", "reasoningContent", "citationsContent"}
    | {"image", "document", "video", "audio", "searchResult", "guardContent", "cachePoint"}
    | {"toolAddition", "toolRemoval"}
)
SERVER_TOOL: Final = "server_tool_use"
SERVER_TOOLS: Final = {"nova_grounding": hosted_tools.WEB_SEARCH, "nova_code_interpreter": hosted_tools.SANDBOX}
INTERVENED: Final = "guardrail_intervened"
STOP_REASONS: Final = {
    "end_turn": stops.DONE,
    "stop_sequence": stops.DONE,
    "tool_use": stops.WANTS_TOOL,
    "max_tokens": stops.TOKEN_LIMIT,
    "model_context_window_exceeded": stops.TOKEN_LIMIT,
    "content_filtered": stops.FILTERED,
    "malformed_model_output": stops.INVALID_OUTPUT,
    "malformed_tool_use": stops.INVALID_ARGUMENTS,
    INTERVENED: stops.DONE,  # The writer's guardrail makes it a block, unless the reply shows that it only masked.
}


@dataclass(slots=True, eq=False)
class _Block:
    type: str
    start: Json
    pieces: list[Any] = field(default_factory=list)
    call: HostedCall | None = None


class ConverseAdapter(Adapter):
    def __init__(self, route: Route, request: Body, out: DraftWriter) -> None:
        super().__init__(route, request, out)
        self._open: dict[int, _Block] = {}
        """Text, reasoning and citations have no start, and are not here."""
        self._has_content = self._has_metadata = self._awaits_trace = False
        self._unproven: _Block | None = None
        """A tool call that streamed no input. Only what follows shows that it was not cut short."""

    def event(self, event: Json, name: str) -> None:
        for kind, payload in events_in(event):
            if kind in EVENTS:
                self._event(kind, record(payload))
            elif kind == "error" or kind.endswith("Exception"):
                self.out.fail({"type": kind} | payload if isinstance(payload, dict) else payload)
            else:
                self.out.unknown("event", kind)

    def _event(self, kind: str, event: Json) -> None:
        index = position(event.get("contentBlockIndex"))
        if kind == "messageStart":
            self.expect_opening(is_harmless=not self._has_content)
            self.out.progress()
        elif kind == "contentBlockStart":
            for name, start in _members(event.get("start")):
                self._note_content()
                self._start_block(index, name, start)
        elif kind == "contentBlockDelta":
            for name, delta in _members(event.get("delta")):
                self._extend_block(index, name, delta)
        elif kind == "contentBlockStop":
            self._stop_block(index)
        elif kind == "messageStop":
            self._stop(string(event.get("stopReason")))
        else:
            self._read_metadata(event, is_body=False)
            if self._awaits_trace:
                self._end(INTERVENED)

    def body(self, body: Json) -> None:
        if "output" not in body and "stopReason" not in body:
            if not (error := body.get("error") or body.get("message") or body.get("Message")):
                raise WrongShape("the body is no Converse reply, since it has no `output`")
            self.out.fail(error)
            return
        self.out.progress()
        for kind, message in _members(body.get("output")):
            if kind != "message":
                self.out.unknown("item", kind)
                continue
            for block in array(record(message).get("content")):
                self.attempt(self._read_block, block)
        self._read_metadata(body, is_body=True)
        if (word := string(body.get("stopReason"))) == INTERVENED:
            self.out.guardrail.report(None, intervened=True, is_body=True)
        self._end(word)

    def finish(self, *, whole: bool) -> None:
        if self._awaits_trace:
            self._end(INTERVENED)
        self._abandon_blocks(is_whole=False)

    def _read_block(self, block: Any) -> None:
        for kind, value in _members(record(block)):
            if kind == "text":
                self.out.say(piece(value))
            elif kind == "reasoningContent":
                self._reason(value)
            elif kind == "citationsContent":
                for part in array(record(value).get("content")):
                    self.out.say(string(record(part).get("text")))
                for citation in array(value.get("citations")):
                    self._cite(record(citation))
            elif kind == "toolUse":
                self._use_tool(record(value))
            elif kind == "toolResult":
                self._take_result(record(value), value.get("content"))
            elif kind not in BLOCKS:
                self.out.unknown("item", kind)
            else:
                self._check_media(value)

    def _use_tool(self, use: Json) -> None:
        given = use.get("input")
        if use.get("type") == SERVER_TOOL:
            self._start_hosted(use, given)
        elif not self._is_for_application(use):
            return
        elif isinstance(given, dict | None):
            self.out.request(_tool(use), dump(given or {}))
        else:
            self.out.reject(given if isinstance(given, str) else dump(given))

    def _is_for_application(self, use: Json) -> bool:
        if (kind := string(use.get("type"))) not in ("", "tool_use"):
            self.out.unknown("item", f"toolUse.{kind}")
            return False
        return True

    def _start_hosted(self, use: Json, evidence: Any) -> HostedCall:
        name = string(use.get("name"))
        profile = SERVER_TOOLS.get(name, hosted_tools.UNLISTED)
        return self.out.start_hosted(use.get("toolUseId"), name, profile, "in_progress", evidence or None)

    def _take_result(self, result: Json, content: Any) -> None:
        kind = label(result.get("type")) or "toolResult"
        self.out.hosted_result(result.get("toolUseId"), kind, content, is_error=result.get("status") == "error")

    def _reason(self, content: Any) -> None:
        for kind, value in _members(content):
            if kind not in REASONING_PARTS:
                self.out.unknown("item", f"reasoningContent.{kind}", once_per="call")
            elif kind in ("text", "reasoningText"):
                self.out.say(string(value if kind == "text" else record(value).get("text")), Kind.REASONING)

    def _cite(self, citation: Json) -> None:
        kind, place = next(iter(_members(citation.get("location"))), (None, None))
        quoted = [text for part in objects(citation.get("sourceContent")) if isinstance(text := part.get("text"), str)]
        source = {"type": kind, "url": dig(place, "url"), "title": citation.get("title")}
        source |= {"text": joined(quoted) or None, "source": citation.get("source")}
        source |= {"document_index": dig(place, "documentIndex")}
        self.out.cite(source | {"start_index": dig(place, "start"), "end_index": dig(place, "end")})

    def _check_media(self, media: Any) -> None:
        """Notes a file that the model could not make, which leaves the stop reason as it was."""
        if dig(media, "error") is not None:
            self.out.block = self.out.block or stops.INVALID_OUTPUT

    def _note_content(self) -> None:
        self._has_content = True
        if self._awaits_trace:
            self._end(INTERVENED)
        self.out.go_on()
        self._settle_unproven(is_whole=True)

    def _start_block(self, index: int, kind: str, start: Any) -> None:
        if index in self._open:
            self._abandon(self._open.pop(index))
        block = _Block(kind, mapping(start) if kind in STARTS else {})
        if kind not in STARTS:
            self.out.unknown("item", kind)
        elif kind == "toolUse" and block.start.get("type") == SERVER_TOOL:
            block.call = self._start_hosted(block.start, None)
        elif kind == "toolUse" and not self._is_for_application(block.start):
            block.type = "unknown"
        self._open[index] = block

    def _extend_block(self, index: int, kind: str, delta: Any) -> None:
        block = self._open.get(index)
        if delta:
            self._note_content()
        if block is not None and block.type not in STARTS:
            return
        if kind not in DELTAS:
            self.out.unknown("delta", kind, once_per=block or index)
        elif kind == "text":
            self.out.say(piece(delta))
        elif kind == "reasoningContent":
            self._reason(delta)
        elif kind == "citation":
            self._cite(record(delta))
        elif kind == "image":
            self._check_media(delta)
        elif block is None or block.type != kind:
            raise WrongShape(f"block {index} has a delta of {kind}, but is not open as one")
        elif kind == "toolUse":
            block.pieces.append(self.out.argument_piece(string(record(delta).get("input"))))
        else:
            block.pieces += array(delta)

    def _stop_block(self, index: int) -> None:
        if (block := self._open.pop(index, None)) is None:
            return
        if block.type == "toolResult":
            self._take_result(block.start, block.pieces)
        if block.type != "toolUse":
            return
        arguments = joined(block.pieces)
        if block.call is None and arguments:
            self.out.request(_tool(block.start), arguments)
        elif block.call is None:
            self._settle_unproven(is_whole=True)
            self._unproven = block
        elif arguments:
            try:
                self.out.update_hosted(block.call, evidence=parse_text(arguments))
            except JsonError:
                self.out.update_hosted(block.call, "incomplete", arguments)

    def _settle_unproven(self, *, is_whole: bool) -> None:
        block, self._unproven = self._unproven, None
        if block is not None and is_whole:
            self.out.request(_tool(block.start), "{}")
        elif block is not None:
            self.out.reject("")

    def _abandon_blocks(self, *, is_whole: bool) -> None:
        self._settle_unproven(is_whole=is_whole)
        for block in self._open.values():
            self._abandon(block)
        self._open.clear()

    def _abandon(self, block: _Block) -> None:
        if block.type == "toolUse" and block.call is None:
            self.out.reject(joined(block.pieces))

    def _stop(self, word: str) -> None:
        if word == INTERVENED:
            self.out.guardrail.report(None, intervened=True, is_body=False)
        if word == INTERVENED and not self._has_metadata:
            self._awaits_trace = True
        else:
            self._end(word)

    def _end(self, word: str) -> None:
        self._awaits_trace = False
        stop = self.stop_for(word, STOP_REASONS, borrows=True) if word else stops.UNKNOWN
        self._abandon_blocks(is_whole=stop in (stops.DONE, stops.WANTS_TOOL))
        self.out.end(stop, word)

    def _read_metadata(self, metadata: Json, *, is_body: bool) -> None:
        self._has_metadata = True
        self.out.identify(None, dig(metadata, "trace", "promptRouter", "invokedModelId"))
        self.out.guardrail.report(dig(metadata, "trace", "guardrail"), intervened=False, is_body=is_body)
        if isinstance(counts := metadata.get("usage"), dict):
            self.out.counts = counts | {name: metadata.get(name) for name in ("serviceTier", "performanceConfig")}
            self.out.report_usage(final=True)


def _members(union: Any) -> list[tuple[str, Any]]:
    """Returns the members that a union sets. AWS allows a `__type` beside them."""
    return [(name, value) for name, value in mapping(union).items() if value is not None and name != "__type"]


def _tool(use: Json) -> Tool:
    return Tool(call_id=label(use.get("toolUseId")), name=label(use.get("name")), type="tool_use")


def read_usage(counts: Json) -> Usage:
    read, written = count_at(counts, "cacheReadInputTokens"), count_at(counts, "cacheWriteInputTokens")
    for_an_hour = (each for each in objects(counts.get("cacheDetails"))[:MAX_ENTRIES] if each.get("ttl") == "1h")
    tier = label(dig(counts, "serviceTier", "type"))
    if (latency := label(dig(counts, "performanceConfig", "latency"))) not in (None, "standard"):  # It costs more.
        tier = latency if tier in (None, "default") else f"{tier}_{latency}"
    return Usage(
        input_tokens=plus(count_at(counts, "inputTokens"), read, written),
        output_tokens=count_at(counts, "outputTokens"),
        cached_input_tokens=read,
        cache_write_tokens=written,
        service_tier=tier,
        units=units_of(cache_write_1h_tokens=sum(count_at(each, "inputTokens") or 0 for each in for_an_hour)),
    )
