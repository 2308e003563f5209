"""The spec of Amazon Bedrock's Converse and ConverseStream."""

import re
from collections.abc import Iterator
from typing import Any, Final

from runfold.producers.adapters.bedrock_blocks import typed_parts
from runfold.producers.adapters.bedrock_converse.adapter import EVENTS, ConverseAdapter, read_usage
from runfold.producers.adapters.bedrock_converse.conversation import ConverseConversation
from runfold.producers.adapters.bedrock_converse.streams import events_in
from runfold.producers.adapters.output_schema.output import JSON_FORMATS, OutputFormat
from runfold.producers.adapters.pieces import json_value
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.spec import ApiSpec, ReplyFiles, ReplySigns
from runfold.producers.adapters.wire.shapes import Json, count, dig, objects
from runfold.schemas import Api
from runfold.schemas.text import joined

_MODELS_OWN: Final = "additionalModelRequestFields"


def _is_reply(value: Json) -> bool:
    if "stopReason" in value and "output" in value:
        return True
    return any(kind in EVENTS and kind != "metadata" for kind, _ in events_in(value))


def _output_limit(body: Body) -> int | None:
    return count(dig(body, "inferenceConfig", "maxTokens"))


def _output_format(body: Body) -> OutputFormat | None:
    last = next(reversed(objects(dig(body, "messages"))), {})
    prefill = objects(last.get("content")) if last.get("role") == "assistant" else []
    lead = joined([text for block in prefill if isinstance(text := block.get("text"), str)])
    if dig(form := dig(body, "outputConfig", "textFormat"), "type") in JSON_FORMATS:
        return OutputFormat(json_value(dig(form, "structure", "jsonSchema", "schema")), lead=lead)
    if dig(form := dig(body, _MODELS_OWN, "output_config", "format"), "type") in JSON_FORMATS:
        return OutputFormat(dig(form, "schema"), lead=lead)
    return None


def _tool_fields(body: Body) -> Body:
    own = dig(body, _MODELS_OWN)
    tools = [typed for tool in objects(dig(body, "toolConfig", "tools")) for typed in _typed_tools(tool)]
    is_stored = dig(body, "promptVariables") is not None or (bool(body) and not dig(body, "messages"))
    return {
        "tools": tools + objects(dig(own, "tools")),
        "tool_choice": dig(body, "toolConfig", "toolChoice", "tool") or dig(own, "tool_choice"),
        "mcp_servers": dig(own, "mcp_servers"),
        "prompt": {"id": is_stored},
    }


def _typed_tools(tool: Json) -> Iterator[Json]:
    for kind, value in tool.items():
        if kind == "toolSpec":
            described = {name: dig(value, name) for name in ("name", "description")}
            yield described | {"input_schema": dig(value, "inputSchema", "json")}
        elif kind != "cachePoint":
            yield {"type": (dig(value, "name") if kind == "systemTool" else None) or kind}


def _files_in(frame: Json) -> Iterator[Json]:
    blocks: list[Any] = [dig(payload, "delta") for _, payload in events_in(frame)]
    for block in objects(blocks) + objects(dig(frame, "output", "message", "content")):
        yield from (part for part in typed_parts(block) or () if "source" in part)


SPEC: Final = ApiSpec(
    api=Api.BEDROCK_CONVERSE,
    revision="1",
    adapter=ConverseAdapter,
    read_usage=read_usage,
    create_paths=(re.compile(r"/model/(?P<model>[^/]+(?:/[^/]+){0,3})/converse(?P<streamed>-stream)?$"),),
    reply_signs=ReplySigns(_is_reply),
    input_fields=("messages",),
    output_limit=_output_limit,
    output_format=_output_format,
    tool_fields=_tool_fields,
    continues_after_terminal=True,
    conversation=ConverseConversation(),
    stored_inputs=("promptVariables",),
    reply_files=ReplyFiles(_files_in),
)
