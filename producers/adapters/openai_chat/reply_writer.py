"""Another API's reply, as Chat Completions spells it."""

from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.portable.reply_writer import ReplyWriter
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json, dig

_FINISH: Final = {"done": "stop", "tools": "tool_calls", "limit": "length", "blocked": "content_filter"}


class ChatWriter(ReplyWriter):
    id_prefix, trailer, has_refusals = "chatcmpl-", b"data: [DONE]\n\n", True

    def body(self) -> Json:
        content = self.text or (None if self.calls or self.refusal else "")
        message = {"role": "assistant", "content": content, "refusal": self.refusal or None}
        calls = {"tool_calls": self._calls()} if self.calls else {}
        return self._frame("chat.completion", {"message": message | calls}, self._finish()) | self._usage()

    def opening(self) -> Iterator[Json]:
        yield self._chunk({"role": "assistant"})

    def delta(self, text: str, *, is_first: bool) -> Iterator[Json]:
        yield self._chunk({"content": text})

    def closing(self) -> Iterator[Json]:
        if self.refusal:
            yield self._chunk({"refusal": self.refusal})
        for index, call in enumerate(self._calls()):
            yield self._chunk({"tool_calls": [call | {"index": index}]})
        yield self._chunk({}, self._finish())
        if self.usage and dig(self.request, "stream_options", "include_usage"):
            yield self._chunk({}) | {"choices": []} | self._usage()

    def _finish(self) -> str:
        return "stop" if self.refusal and self.end == "blocked" else _FINISH[self.end]

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        return self._frame("chat.completion.chunk", {"delta": delta}, finish)

    def _frame(self, kind: str, said: Json, finish: str | None) -> Json:
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish}
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": [choice]}

    def _calls(self) -> list[Json]:
        return [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": dump(call.arguments)}}
            for call in self.calls
        ]

    def _usage(self) -> Json:
        sent, cached, written, made, reasoning = self.counts()
        usage = {
            "prompt_tokens": sent,
            "completion_tokens": made,
            "total_tokens": sent + made,
            "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
        return {"usage": usage} if self.usage else {}
