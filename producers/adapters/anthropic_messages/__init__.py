"""The spec of Anthropic Messages, which Vertex and Bedrock serve too."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

from runfold.producers.adapters.anthropic_messages.adapter import MessagesAdapter, read_usage
from runfold.producers.adapters.anthropic_messages.streams import assemble
from runfold.producers.adapters.conversation import ConversationForm, SdkMethod, ToolAnswer, call_ids, last_message
from runfold.producers.adapters.output_schema.output import JSON_FORMATS, OutputFormat
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.spec import ApiSpec, ErrorEvent, ReplySigns, RequestSigns
from runfold.producers.adapters.wire.shapes import Json, dig, label, objects
from runfold.schemas import Api, Request
from runfold.schemas.text import joined

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.form import PortableForm

_CREATE_PATHS: Final = (
    # Threads, sessions and chat services all have a /messages below an id, so the segment before it must fit.
    re.compile(r"(?:^|/v\d+(?:(?:alpha|beta)\d*)?|/anthropic)/messages$"),
    re.compile(r"/anthropic/models/(?P<model>[^/]+):(?:rawPredict|(?P<streamed>streamRawPredict))$"),
    # Bedrock serves every maker's format at this path. A profile's or a provisioned model's ARN names no maker.
    re.compile(
        r"/model/(?P<model>(?:arn:[^/]+/)?(?:[\w-]+\.)?anthropic\.[^/]+"
        r"|arn:[^/]+:(?:application-inference-profile|provisioned-model)/[^/]+)"
        r"/invoke(?P<streamed>-with-response-stream)?$"
    ),
)


def _is_reply(value: Json) -> bool:
    kind = label(value.get("type")) or ""
    return kind == "message" or kind.startswith(("message_", "content_block_"))


def _is_error(value: Json) -> bool:
    error = value.get("error")
    is_openais = "sequence_number" in value or not isinstance(error, dict) or "code" in error
    return value.get("type") == "error" and not is_openais


def _describe(request: Request, route: Route, body: Body) -> None:
    request.continues = label(dig(body, "thread", "previous_message_id"))
    request.stored = isinstance(dig(body, "thread"), Mapping)


def _continuation_token(body: Body) -> Any:
    """Returns "" for a paused thread, which is continued without a token."""
    if dig(body, "thread", "previous_message_id") and not dig(body, "messages"):
        return dig(body, "resumption", "token") or ""
    return None


def _output_format(body: Body) -> OutputFormat | None:
    form = dig(body, "output_config", "format") or dig(body, "output_format")
    if dig(form, "type") not in JSON_FORMATS:
        return None
    preface, lead = _text_so_far(body)
    is_rest = bool(dig(body, "resumption", "token"))
    return OutputFormat(dig(form, "schema"), preface=preface, lead=lead, is_rest=is_rest)


def _text_so_far(body: Body) -> tuple[str, str]:
    """Returns a prefill, or the text of a paused turn: before its last tool call or result, and after."""
    turn = itertools.takewhile(lambda each: each.get("role") == "assistant", reversed(objects(dig(body, "messages"))))
    pieces: list[str] = []
    start = 0
    for message in reversed(list(turn)):
        content = message.get("content")
        for block in [{"text": content}] if isinstance(content, str) else objects(content):
            if isinstance(text := block.get("text"), str):
                pieces.append(text)
            elif str(block.get("type")).endswith(("tool_use", "tool_result")):
                start = len(pieces)
    return joined(pieces[:start]), joined(pieces[start:])


def _batch_calls(body: Body) -> list[Any] | None:
    items = dig(body, "requests")
    return None if items is None else [dig(item, "params") for item in (items if isinstance(items, list) else [items])]


class MessagesConversation(ConversationForm):
    api, key, links = Api.ANTHROPIC_MESSAGES, "messages", ("container", "thread")
    sdk_method = SdkMethod("messages.create", "anthropic.", "Messages")
    pause_continued_by = "loop"

    def declare_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def reply_items(self, body: Json) -> list[Json]:
        return [{"role": "assistant", "content": body["content"]}] if body.get("content") else []

    def with_call(self, items: list[Any], call_id: str, name: str, arguments: Json) -> list[Any]:
        earlier, last = last_message(items, "assistant")
        content = last.get("content") or []
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        return [*earlier, last | {"content": [*blocks, call]}]

    def assemble(self, frames: Sequence[Json]) -> Json:
        return assemble(frames)

    def answer_items(self, items: list[Json], results: Sequence[ToolAnswer]) -> list[Json]:
        calls = [block for block in objects(items[-1]["content"]) if block.get("type") == "tool_use"]
        blocks = [
            {"type": "tool_result", "tool_use_id": call_id, "content": result.content, "is_error": result.is_error}
            for call_id, result in zip(call_ids(calls, "id"), results, strict=True)
        ]
        return [{"role": "user", "content": blocks}]

    def next_links(self, links: Json, body: Json) -> tuple[Json, bool]:
        if container := dig(body, "container", "id"):
            given = links.get("container")
            links = links | {"container": {**given, "id": container} if isinstance(given, Mapping) else container}
        if links.get("thread"):
            return links | {"thread": {"type": "continue", "previous_message_id": body.get("id")}}, True
        return links, False


def _portable() -> type["PortableForm"]:
    from runfold.producers.adapters.anthropic_messages.portable import MessagesForm

    return MessagesForm


SPEC: Final = ApiSpec(
    api=Api.ANTHROPIC_MESSAGES,
    revision="5",
    adapter=MessagesAdapter,
    read_usage=read_usage,
    create_paths=_CREATE_PATHS,
    request_signs=RequestSigns(common_path=re.compile(r"/messages$")),
    reply_signs=ReplySigns(_is_reply, is_error=_is_error),
    describe=_describe,
    output_format=_output_format,
    continuation_token=_continuation_token,
    batch_calls=_batch_calls,
    shows_mcp_calls=True,
    litellm_stops_early=True,
    error_event=ErrorEvent(is_named=True),
    conversation=MessagesConversation(),
    portable=_portable,
)
