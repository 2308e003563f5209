"""The spec of Chat Completions, from OpenAI and from the servers that imitate it."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final

from runfold.producers.adapters.conversation import ConversationForm, SdkMethod, ToolAnswer, call_ids, last_message
from runfold.producers.adapters.openai_chat.adapter import ChatAdapter, read_usage
from runfold.producers.adapters.openai_chat.streams import assemble
from runfold.producers.adapters.output_schema.output import JSON_FORMATS, OutputFormat
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.spec import ApiSpec, ReplyFiles, ReplySigns
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json, dig, label, objects
from runfold.schemas import Api, Request

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.form import PortableForm

_SEARCH_MODEL: Final = re.compile(r"-search-(?:preview|api)")


def _is_reply(value: Json) -> bool:
    tag = label(value.get("object")) or ""
    return tag.startswith("chat.completion") or ("choices" in value and tag != "text_completion")


def _describe(request: Request, route: Route, body: Body) -> None:
    request.stored = store if isinstance(store := dig(body, "store"), bool) else None


def _output_format(body: Body) -> OutputFormat | None:
    form = dig(body, "response_format")
    if dig(form, "type") not in JSON_FORMATS:
        return None
    schema = dig(form, "json_schema", "schema")
    return OutputFormat(dig(form, "schema") if schema is None else schema)


def _always_searches(body: Body) -> bool:
    return bool(_SEARCH_MODEL.search(str(dig(body, "model"))))


def _files_in(frame: Json) -> Iterator[Json]:
    for choice in objects(frame.get("choices"))[:1]:
        yield from objects(dig(choice.get("message") or choice.get("delta"), "images"))
        if data := dig(choice, "message", "audio", "data"):
            yield {"type": "audio", "data": data}


class ChatConversation(ConversationForm):
    api, key = Api.OPENAI_CHAT, "messages"
    sdk_method = SdkMethod("chat.completions.create", "openai.resources.chat.", "Completions")

    def declare_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}

    def reply_items(self, body: Json) -> list[Json]:
        messages = [choice.get("message") or {} for choice in objects(body.get("choices"))[:1]]
        # Strict servers refuse the nulls and empty lists that they themselves sent.
        return [{"role": "assistant"} | {k: v for k, v in each.items() if v not in (None, [])} for each in messages]

    def with_call(self, items: list[Any], call_id: str, name: str, arguments: Json) -> list[Any]:
        earlier, last = last_message(items, "assistant")
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": dump(arguments)}}
        return [*earlier, last | {"tool_calls": [*(last.get("tool_calls") or ()), call]}]

    def stream_arguments(self, settings: Json) -> Json:
        return {"stream_options": {"include_usage": True, **(settings.get("stream_options") or {})}}

    def assemble(self, frames: Sequence[Json]) -> Json:
        return assemble(frames)

    def answer_items(self, items: list[Json], results: Sequence[ToolAnswer]) -> list[Json]:
        if not (calls := objects(items[-1].get("tool_calls"))):
            return [{"role": "function", "name": result.tool, "content": result.content} for result in results]
        pairs = zip(call_ids(calls, "id"), results, strict=True)
        return [{"role": "tool", "tool_call_id": call_id, "content": result.content} for call_id, result in pairs]


def _portable() -> type["PortableForm"]:
    from runfold.producers.adapters.openai_chat.portable import ChatForm

    return ChatForm


SPEC: Final = ApiSpec(
    api=Api.OPENAI_CHAT,
    revision="4",
    adapter=ChatAdapter,
    read_usage=read_usage,
    create_paths=(
        re.compile(r"/chat/completions$"),
        re.compile(r"/mistralai/models/(?P<model>[^/]+):(?:rawPredict|(?P<streamed>streamRawPredict))$"),
        re.compile(
            r"/model/(?P<model>(?:arn:[^/]+/)?(?:[\w-]+\.)?openai\.[^/]+)"
            r"/invoke(?P<streamed>-with-response-stream)?$"
        ),
    ),
    reply_signs=ReplySigns(_is_reply),
    describe=_describe,
    output_format=_output_format,
    always_searches=_always_searches,
    continues_after_terminal=True,
    conversation=ChatConversation(),
    portable=_portable,
    reply_files=ReplyFiles(_files_in),
)
