"""Another API's reply, as OpenAI Responses spells it."""

from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.portable.reply_writer import ReplyWriter
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json

_INCOMPLETE: Final = {"limit": "max_output_tokens", "blocked": "content_filter"}
_ECHOED: Final[Json] = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "text": None, "metadata": None}


class ResponsesWriter(ReplyWriter):
    id_prefix, name_key, has_refusals = "resp_", "type", True
    _sent = 0

    def body(self) -> Json:
        reason = None if self.refusal and self.end == "blocked" else _INCOMPLETE.get(self.end)
        status = "incomplete" if reason else "completed"
        parts = [_text(self.text)] * bool(self.text) + [_refusal(self.refusal)] * bool(self.refusal)
        calls = [
            {"type": "function_call", "id": f"fc_{self.token}{index}", "status": "completed"}
            | {"call_id": call.id, "name": call.name, "arguments": dump(call.arguments)}
            for index, call in enumerate(self.calls)
        ]
        sent, cached, written, made, reasoning = self.counts()
        usage = {
            "input_tokens": sent,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": sent + made,
        }
        return self._response(status) | {
            "output": [self._message(status, parts)] * bool(parts) + calls,
            "incomplete_details": reason and {"reason": reason},
            "usage": usage if self.usage else None,
        }

    def opening(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress")}

    def delta(self, text: str, *, is_first: bool) -> Iterator[Json]:
        if is_first:
            yield _of_item("output_item.added", 0, item=self._message("in_progress", []))
            yield self._of_part("content_part.added", 0, part=_text(""))
        yield self._of_part("output_text.delta", 0, delta=text, logprobs=[])

    def closing(self) -> Iterator[Json]:
        response = self.body()
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from self._message_ending(item)
            else:
                yield _of_item("output_item.added", index, item=item | {"arguments": "", "status": "in_progress"})
                yield _of_item("function_call_arguments.delta", index, item_id=item["id"], delta=item["arguments"])
                yield _of_item("function_call_arguments.done", index, item_id=item["id"], arguments=item["arguments"])
            yield _of_item("output_item.done", index, item=item)
        yield {"type": f"response.{response['status']}", "response": response}

    def numbered(self, frame: Json) -> Json:
        self._sent += 1
        return frame | {"sequence_number": self._sent - 1}

    def _message_ending(self, message: Json) -> Iterator[Json]:
        if not self.text:
            yield _of_item("output_item.added", 0, item=self._message("in_progress", []))
        for index, part in enumerate(message["content"]):
            if part["type"] == "refusal":
                yield self._of_part("content_part.added", index, part=_refusal(""))
                yield self._of_part("refusal.delta", index, delta=self.refusal)
                yield self._of_part("refusal.done", index, refusal=self.refusal)
            else:
                yield self._of_part("output_text.done", index, text=self.text, logprobs=[])
            yield self._of_part("content_part.done", index, part=part)

    def _response(self, status: str) -> Json:
        echoed = {name: self.request.get(name, default) for name, default in _ECHOED.items()}
        about = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model}
        return about | echoed | {"status": status, "error": None, "output": [], "store": False}

    def _message(self, status: str, parts: list[Json]) -> Json:
        return {"type": "message", "id": f"msg_{self.token}", "role": "assistant", "status": status, "content": parts}

    def _of_part(self, kind: str, index: int, **fields: object) -> Json:
        return _of_item(kind, 0, item_id=f"msg_{self.token}", content_index=index, **fields)


def _of_item(kind: str, index: int, **fields: object) -> Json:
    return {"type": f"response.{kind}", "output_index": index, **fields}


def _text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _refusal(text: str) -> Json:
    return {"type": "refusal", "refusal": text}
