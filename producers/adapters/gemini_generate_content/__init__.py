"""The spec of Gemini generateContent."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

from runfold.producers.adapters.conversation import UNSIGNED, ConversationForm, SdkMethod, ToolAnswer, last_message
from runfold.producers.adapters.gemini_generate_content.adapter import GenerateContentAdapter, read_usage
from runfold.producers.adapters.gemini_generate_content.streams import assemble
from runfold.producers.adapters.output_schema.output import JSON_MEDIA_TYPES, OutputFormat, google_token
from runfold.producers.adapters.request_body import Body, either
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.spec import ApiSpec, ReplyFiles, ReplySigns
from runfold.producers.adapters.wire.json_text import parse_text
from runfold.producers.adapters.wire.shapes import Json, dig, objects
from runfold.schemas import Api, Request

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.form import PortableForm


def _is_reply(value: Json) -> bool:
    return bool(value.keys() & {"candidates", "promptFeedback", "usageMetadata"})


def _is_error(value: Json) -> bool:
    return value.get("type") != "error" and isinstance(dig(value, "error", "status"), str)


def _describe(request: Request, route: Route, body: Body) -> None:
    request.stored = dig(body, "store") is True


def _output_format(body: Body) -> OutputFormat | None:
    config = either(body, "generationConfig", "generation_config")
    given = either(config, "responseFormat", "response_format")
    for form in (dig(each, "text") for each in [given, *objects(given)]):
        if either(form, "mimeType", "mime_type") in JSON_MEDIA_TYPES:
            return OutputFormat(dig(form, "schema") or either(form, "jsonSchema", "json_schema"), is_google=True)
    if either(config, "responseMimeType", "response_mime_type") not in JSON_MEDIA_TYPES:
        return None
    schema = either(config, "responseJsonSchema", "response_json_schema")
    return OutputFormat(schema or either(config, "responseSchema", "response_schema"), is_google=True)


def _offered_tools(tool: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
    """Returns the item's fields, each of which is a tool."""
    return tool.items()


def _batch_calls(body: Body) -> list[Any] | None:
    if (source := either(dig(body, "batch"), "inputConfig", "input_config")) is None:
        return None
    items = None if either(source, "fileName", "file_name") else dig(source, "requests", "requests")
    return [dig(item, "request") for item in (items if isinstance(items, list) else [items])]


def _files_in(frame: Json) -> list[Json]:
    parts = (part for each in objects(frame.get("candidates"))[:1] for part in objects(dig(each, "content", "parts")))
    return [part for part in parts if part.keys() & {"inlineData", "fileData"}]


class GenerateContentConversation(ConversationForm):
    """The form as JSON. `runfold.workflows.loop.sdks` adds what needs the SDK's own types."""

    api, key = Api.GEMINI_GENERATE_CONTENT, "contents"
    sdk_method = SdkMethod("models.generate_content", "google.genai.", "Models", streaming="generate_content_stream")
    pause_continued_by = "sdk"

    def declare_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"function_declarations": [{"name": name, "description": description, "parameters_json_schema": schema}]}

    def dump(self, reply: Any) -> Json:
        body: Json = reply.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"parsed"}, warnings=False)
        return body

    def reply_items(self, body: Json) -> list[Json]:
        contents = [each.get("content") or {} for each in objects(body.get("candidates"))[:1]]
        return [each for each in contents if each.get("parts")]

    def with_call(self, items: list[Any], call_id: str, name: str, arguments: Json) -> list[Any]:
        earlier, last = last_message(items, "model")
        call = {"functionCall": {"name": name, "args": arguments}, "thoughtSignature": UNSIGNED}
        return [*earlier, last | {"parts": [*last.get("parts", ()), call]}]

    def with_result(self, items: list[Any], call_id: str, arguments: Json, answer: ToolAnswer) -> list[Any]:
        """Gives the call no id. A result finds its call by name and order."""
        return super().with_result(items, "", arguments, answer)

    def assemble(self, frames: Sequence[Json]) -> Json:
        return assemble(frames)

    def answer_items(self, items: list[Json], results: Sequence[ToolAnswer]) -> list[Json]:
        parts = []
        for result in results:
            value = result.content if result.output_json is None else parse_text(result.output_json)
            response = {"error" if result.is_error else "output": value}
            named = {"id": result.call_id} if result.call_id else {}
            parts.append({"functionResponse": {**named, "name": result.tool, "response": response}})
        return [{"role": "user", "parts": parts}]


def _portable() -> type["PortableForm"]:
    from runfold.producers.adapters.gemini_generate_content.portable import GenerateContentForm

    return GenerateContentForm


SPEC: Final = ApiSpec(
    api=Api.GEMINI_GENERATE_CONTENT,
    revision="4",
    adapter=GenerateContentAdapter,
    read_usage=read_usage,
    create_paths=(re.compile(r"/(?P<model>[^/]+):(?:generateContent|(?P<streamed>streamGenerateContent))$"),),
    reply_signs=ReplySigns(_is_reply, is_error=_is_error),
    describe=_describe,
    output_format=_output_format,
    continuation_token=google_token,
    offered_tools=_offered_tools,
    batch_calls=_batch_calls,
    streams_json_array=True,
    conversation=GenerateContentConversation(),
    portable=_portable,
    stored_inputs=("cachedContent", "cached_content"),
    reply_files=ReplyFiles(_files_in),
)
