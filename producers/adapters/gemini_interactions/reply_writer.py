"""Another API's reply, as Gemini Interactions spells it."""

from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.conversation import UNSIGNED
from runfold.producers.adapters.portable.reply_writer import ReplyWriter
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json

_STATUS: Final = {"done": "completed", "tools": "requires_action", "limit": "incomplete", "blocked": "incomplete"}
"""The API has no status for a refusal."""


class InteractionsWriter(ReplyWriter):
    id_prefix, name_key, trailer = "", "event_type", b"event: done\ndata: [DONE]\n\n"

    def body(self) -> Json:
        said = {"type": "model_output", "content": [{"type": "text", "text": self.text}]}
        calls = [
            {"type": "function_call", "id": call.id, "name": call.name, "arguments": call.arguments}
            | {"signature": UNSIGNED}  # So that Gemini itself takes the conversation back.
            for call in self.calls
        ]
        sent, cached, _, made, reasoning = self.counts()
        usage = {
            "total_input_tokens": sent,
            "total_cached_tokens": cached,
            "total_output_tokens": max(made - reasoning, 0),
            "total_thought_tokens": reasoning,
            "total_tokens": sent + made,
        }
        return (
            self._interaction(_STATUS[self.end])
            | {"steps": [said] * bool(self.text) + calls}
            | ({"usage": usage} if self.usage else {})
        )

    def opening(self) -> Iterator[Json]:
        yield {"event_type": "interaction.created", "interaction": self._interaction("in_progress")}

    def delta(self, text: str, *, is_first: bool) -> Iterator[Json]:
        if is_first:
            yield {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}}
        yield {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": text}}

    def closing(self) -> Iterator[Json]:
        interaction = self.body()
        for index, step in enumerate(interaction.pop("steps")):
            if step["type"] == "function_call":
                yield {"event_type": "step.start", "index": index, "step": step | {"arguments": {}}}
                delta = {"type": "arguments_delta", "arguments": dump(step["arguments"])}
                yield {"event_type": "step.delta", "index": index, "delta": delta}
            yield {"event_type": "step.stop", "index": index}
        yield {"event_type": "interaction.completed", "interaction": interaction}

    def _interaction(self, status: str) -> Json:
        return {"id": self.id, "object": "interaction", "model": self.model, "status": status}
