"""Amazon Bedrock's Converse and ConverseStream."""

import json
import re
from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.wire import eventstream
from runfold.schemas import Api
from runfold.testing.dialects.base import Delta, Dialect, Json, arguments_text, arguments_value, encode, halves
from runfold.testing.script import UNKNOWN_TYPE, Stop

_STOP_REASONS: Final[dict[str, str]] = {Stop.TOKEN_LIMIT: "max_tokens"}
_ERROR_TYPES: Final = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}


class BedrockConverse(Dialect):
    api = Api.BEDROCK_CONVERSE
    path = re.compile(r"/model/(?P<model>.+)/converse(?:-stream)?$")
    id_prefix = ""
    call_prefix = "tooluse_"
    request_id_header = "x-amzn-requestid"
    stream_type = eventstream.CONTENT_TYPE

    def body(self) -> Json:
        message = {"role": "assistant", "content": [block for block, _, _ in self._blocks()]}
        return {"output": {"message": message}, "stopReason": self._stop_reason()} | self._metadata()

    def opening(self) -> list[Json]:
        return [{"messageStart": {"role": "assistant"}}]

    def content(self) -> Iterator[Json]:
        for index, (_, start, deltas) in enumerate(self._blocks()):
            if start:
                yield {"contentBlockStart": {"contentBlockIndex": index, "start": start}}
            for delta in deltas:
                event = {"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}
                yield Delta(event) if isinstance(delta, Delta) else event
            yield {"contentBlockStop": {"contentBlockIndex": index}}

    def ending(self) -> list[Json]:
        return [{"messageStop": {"stopReason": self._stop_reason()}}, {"metadata": self._metadata()}]

    def failure(self, message: str) -> list[Json]:
        return [{"modelStreamErrorException": {"message": message}}]

    def unknown_event(self) -> Json:
        return {UNKNOWN_TYPE: {}}

    def frame(self, event: Json, position: int) -> bytes:
        ((name, payload),) = event.items()
        if name.endswith("Exception"):
            return eventstream.exception(name, payload["message"])
        headers = {":event-type": name, ":content-type": "application/json", ":message-type": "event"}
        return eventstream.wrap(headers, encode(payload))

    @staticmethod
    def error_body(status: int, message: str) -> Json:
        return {"message": message}

    @staticmethod
    def error_headers(status: int) -> dict[str, str]:
        otherwise = "InternalServerException" if status >= 500 else "ValidationException"
        return {"x-amzn-errortype": _ERROR_TYPES.get(status, otherwise)}

    def _blocks(self) -> Iterator[tuple[Json, Json | None, list[Json]]]:
        """Yields each finished block, with its start if it has one, and the deltas that build it."""
        reply, search = self.reply, self.reply.search
        deltas: list[Json]
        if reply.unknown == "item":
            yield {UNKNOWN_TYPE: {}}, {UNKNOWN_TYPE: {}}, []
        if self.reasoning_deltas:
            deltas = [Delta(reasoningContent={"text": delta}) for delta in self.reasoning_deltas]
            deltas.append({"reasoningContent": {"signature": reply.signature}})
            thought = {"text": self.reasoning, "signature": reply.signature}
            yield {"reasoningContent": {"reasoningText": thought}}, None, deltas
        if search:
            use_id, query = f"tooluse_search_{self.serial}", {"query": search.query}
            use: Json = {"toolUseId": use_id, "name": "nova_grounding", "type": "server_tool_use"}
            yield {"toolUse": use | {"input": query}}, {"toolUse": use}, [{"toolUse": {"input": json.dumps(query)}}]
            result: Json = {"toolUseId": use_id, "type": "nova_grounding_result", "status": "success"}
            found = [{"text": "[HIDDEN]"}]
            yield {"toolResult": result | {"content": found}}, {"toolResult": result}, [{"toolResult": found}]
        if texts := [*self.text_deltas, *filter(None, [reply.refusal])]:
            block: Json = {"text": "".join(texts)}
            deltas = [Delta(text=text) for text in texts]
            if search:
                citation = {"title": search.title, "location": {"web": {"url": search.url}}}
                block = {"citationsContent": {"content": [block], "citations": [citation]}}
                deltas.insert(0, {"citation": citation})
            yield block, None, deltas
        for index, call in enumerate(reply.tool_calls):
            use = {**self.call_id(index, "toolUseId"), "name": call.name}
            deltas = [Delta(toolUse={"input": half}) for half in halves(arguments_text(call))]
            yield {"toolUse": use | {"input": arguments_value(call)}}, {"toolUse": use}, deltas

    def _stop_reason(self) -> str:
        reply = self.reply
        if reply.stop:
            return _STOP_REASONS.get(reply.stop, reply.stop)
        return "content_filtered" if reply.refusal is not None else "tool_use" if reply.tool_calls else "end_turn"

    def _metadata(self) -> Json:
        metadata: Json = {"metrics": {"latencyMs": 1}}
        if usage := self.reply.usage:
            metadata["usage"] = {
                "inputTokens": usage.input - usage.cached,
                "cacheReadInputTokens": usage.cached,
                "outputTokens": usage.output,
                "totalTokens": usage.input + usage.output,
            }
        return metadata
