"""Another API's reply, as Gemini generateContent spells it."""

from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.conversation import UNSIGNED
from runfold.producers.adapters.portable.reply_writer import ReplyWriter
from runfold.producers.adapters.wire.shapes import Json

_FINISH: Final = {"done": "STOP", "tools": "STOP", "limit": "MAX_TOKENS", "blocked": "SAFETY"}


class GenerateContentWriter(ReplyWriter):
    id_prefix = ""

    def body(self) -> Json:
        return self._last(self.text)

    def delta(self, text: str, *, is_first: bool) -> Iterator[Json]:
        yield self._chunk([{"text": text}])

    def closing(self) -> Iterator[Json]:
        yield self._last("")

    def _last(self, text: str) -> Json:
        calls = [
            {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}
            | {"thoughtSignature": UNSIGNED}  # So that Gemini itself takes the conversation back.
            for call in self.calls
        ]
        sent, cached, _, made, reasoning = self.counts()
        usage = {
            "promptTokenCount": sent,
            "cachedContentTokenCount": cached,
            "candidatesTokenCount": max(made - reasoning, 0),
            "thoughtsTokenCount": reasoning,
            "totalTokenCount": sent + made,
        }
        # The SDK's chat forgets a turn that has a chunk without parts.
        chunk = self._chunk([{"text": text}] * bool(text or not calls) + calls, finishReason=_FINISH[self.end])
        return chunk | ({"usageMetadata": usage} if self.usage else {})

    def _chunk(self, parts: list[Json], **ending: str) -> Json:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **ending}
        return {"candidates": [candidate], "modelVersion": self.model, "responseId": self.id}
