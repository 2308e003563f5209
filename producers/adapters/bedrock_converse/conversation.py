"""How Converse spells a conversation."""

import base64
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Final

from runfold.producers.adapters.bedrock_converse.adapter import SERVER_TOOL
from runfold.producers.adapters.bedrock_converse.streams import assemble
from runfold.producers.adapters.conversation import ConversationForm, SdkMethod, ToolAnswer, call_ids, last_message
from runfold.producers.adapters.wire.shapes import Json, dig, objects
from runfold.schemas import Api

_BLOBS: Final = ("bytes", "redactedContent")
_DOCUMENTS: Final = ("input", "json")
"""These hold any JSON, in which a blob's name means nothing."""


class ConverseConversation(ConversationForm):
    api, key = Api.BEDROCK_CONVERSE, "messages"
    sdk_method = SdkMethod("converse", ("botocore.", "aiobotocore."), "BedrockRuntime", streaming="converse_stream")

    def declare_tool(self, name: str, description: str, schema: Json) -> Json:
        described = {"description": description} if description else {}  # An empty one is refused.
        return {"toolSpec": {"name": name, **described, "inputSchema": {"json": schema}}}

    def with_tools(self, settings: Json, tools: list[Json]) -> Json:
        config = settings.get("toolConfig") or {}
        offered = [*(config.get("tools") or ()), *tools]
        return settings | {"toolConfig": {**config, "tools": offered}} if offered else settings

    def as_items(self, conversation: Any) -> list[Any]:
        if isinstance(conversation, str):
            return [{"role": "user", "content": [{"text": conversation}]}]
        return list(_for_wire(list(conversation)))

    def is_reply(self, reply: Any) -> bool:
        return isinstance(reply, Mapping)

    def dump(self, reply: Any) -> Json:
        return {name: _for_wire(value) for name, value in reply.items() if name != "ResponseMetadata"}

    def sdk_arguments(self, request: Json) -> Json:
        return request | {self.key: _for_sdk(self.as_items(request[self.key]))} if request.get(self.key) else request

    def stream_of(self, reply: Any) -> Any:
        return reply.get("stream", reply) if isinstance(reply, Mapping) else reply

    def reply_items(self, body: Json) -> list[Json]:
        content = [block for block in objects(dig(body, "output", "message", "content")) if block != {"text": ""}]
        return [{"role": "assistant", "content": list(map(_sendable, content))}] if content else []

    def with_call(self, items: list[Any], call_id: str, name: str, arguments: Json) -> list[Any]:
        earlier, last = last_message(items, "assistant")
        call = {"toolUse": {"toolUseId": call_id, "name": name, "input": arguments}}
        return [*earlier, last | {"content": [*(last.get("content") or ()), call]}]

    def assemble(self, frames: Sequence[Json]) -> Json:
        return assemble(frames)

    def answer_items(self, items: list[Json], results: Sequence[ToolAnswer]) -> list[Json]:
        uses = objects([block.get("toolUse") for block in objects(items[-1]["content"])])
        ids = call_ids([use for use in uses if use.get("type") != SERVER_TOOL], "toolUseId")
        blocks = []
        for call_id, result in zip(ids, results, strict=True):
            # Only some models take a status, and none takes a blank text.
            status = {"status": "error"} if result.is_error else {}
            text = result.content if result.content.strip() else '""'
            blocks.append({"toolResult": {"toolUseId": call_id, "content": [{"text": text}], **status}})
        return [{"role": "user", "content": blocks}]


def _sendable(block: Json) -> Json:
    """Returns a block without the type `tool_use`, which replies have and the service model does not."""
    if dig(block, "toolUse", "type") != "tool_use":
        return block
    return {"toolUse": {name: value for name, value in block["toolUse"].items() if name != "type"}}


def _for_wire(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {name: _for_wire(each) for name, each in value.items()}
    return [_for_wire(each) for each in value] if isinstance(value, list | tuple) else value


def _for_sdk(value: Any, name: str = "") -> Any:
    """Returns JSON with its blobs as bytes, since boto3 would encode a text in base64 once more."""
    if name in _BLOBS and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return base64.b64decode(value, validate=True)
    if isinstance(value, dict) and name not in _DOCUMENTS:
        return {key: _for_sdk(each, key) for key, each in value.items()}
    return [_for_sdk(each) for each in value] if isinstance(value, list) and name not in _DOCUMENTS else value
