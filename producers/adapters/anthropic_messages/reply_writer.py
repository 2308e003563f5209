"""Another API's reply, as Anthropic Messages spells it."""

from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.portable.reply_writer import ReplyWriter
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json

_STOP: Final = {"done": "end_turn", "tools": "tool_use", "limit": "max_tokens", "blocked": "refusal"}


class MessagesWriter(ReplyWriter):
    id_prefix, name_key = "msg_", "type"

    def body(self) -> Json:
        calls = [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in self.calls]
        sent, cached, written, made, reasoning = self.counts()
        usage = {
            "input_tokens": max(sent - cached - written, 0),
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": written,
            "output_tokens": made,
            "output_tokens_details": {"thinking_tokens": reasoning},
        }
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [{"type": "text", "text": self.text}] * bool(self.text) + calls,
            "stop_reason": _STOP[self.end],
            "stop_sequence": None,
            "usage": usage,
        }

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.body() | {"content": [], "stop_reason": None}}

    def delta(self, text: str, *, is_first: bool) -> Iterator[Json]:
        if is_first:
            yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}

    def closing(self) -> Iterator[Json]:
        message = self.body()
        for index, block in enumerate(message["content"]):
            if block["type"] == "tool_use":
                yield {"type": "content_block_start", "index": index, "content_block": block | {"input": {}}}
                delta = {"type": "input_json_delta", "partial_json": dump(block["input"])}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop, "usage": message["usage"]}
        yield {"type": "message_stop"}
