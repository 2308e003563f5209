"""The spec of OpenAI Responses."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final

from runfold.producers.adapters.conversation import APPROVAL_REQUEST, ConversationForm, SdkMethod, ToolAnswer, call_ids
from runfold.producers.adapters.openai_responses.adapter import ResponsesAdapter, read_usage
from runfold.producers.adapters.openai_responses.streams import assemble
from runfold.producers.adapters.output_schema.output import JSON_FORMATS, OutputFormat
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.spec import ApiSpec, ErrorEvent, ReplyFiles, ReplySigns, RequestSigns
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json, dig, label, objects
from runfold.producers.providers import OPENAI
from runfold.schemas import Api, Request

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.form import PortableForm


def _is_reply(value: Json) -> bool:
    is_event = (label(value.get("type")) or "").startswith("response.")
    return is_event or value.get("object") in ("response", "response.compaction")


def _resembles_reply(value: Json) -> bool:
    return "status" in value and "output" in value


def _is_error(value: Json) -> bool:
    """Returns True for Chat's errors too, which have the same form."""
    error = value.get("error")
    if value.get("type") == "error":
        return "sequence_number" in value or not isinstance(error, dict) or "code" in error
    is_googles = isinstance(dig(error, "status"), str)
    return isinstance(error, dict) and not is_googles and bool(error.keys() & {"type", "param"})


def _describe(request: Request, route: Route, body: Body) -> None:
    conversation = label(dig(body, "conversation")) or label(dig(body, "conversation", "id"))
    request.continues = label(dig(body, "previous_response_id")) or conversation
    request.stored = None if route.compaction else dig(body, "store") is not False


def _output_format(body: Body) -> OutputFormat | None:
    form = dig(body, "text", "format")
    return OutputFormat(dig(form, "schema")) if dig(form, "type") in JSON_FORMATS else None


def _error_data(body: Json, code: str) -> Json:
    """Returns both forms at once: the documented event is flat, and the SDKs raise only for a nested error."""
    return body | {"type": "error", "code": code, "message": body["error"]["message"], "param": None}


def _images_in(frame: Json) -> Iterator[Json]:
    for item in objects([frame.get("item")]) + objects(dig(frame.get("response") or frame, "output")):
        if item.get("type") == "image_generation_call" and item.get("result"):
            yield {"type": "image", "data": item["result"], "mime_type": f"image/{item.get('output_format') or 'png'}"}


class ResponsesConversation(ConversationForm):
    api, key, links = Api.OPENAI_RESPONSES, "input", ("previous_response_id", "conversation")
    answerable = ("function_call", "custom_tool_call", APPROVAL_REQUEST)
    sdk_method = SdkMethod("responses.create", "openai.", "Responses", polling="retrieve")

    def declare_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "name": name, "description": description, "parameters": schema, "strict": False}

    def reply_items(self, body: Json) -> list[Json]:
        return objects(body.get("output"))

    def with_call(self, items: list[Any], call_id: str, name: str, arguments: Json) -> list[Any]:
        return [*items, {"type": "function_call", "call_id": call_id, "name": name, "arguments": dump(arguments)}]

    def assemble(self, frames: Sequence[Json]) -> Json:
        return assemble(frames)

    def answer_items(self, items: list[Json], results: Sequence[ToolAnswer]) -> list[Json]:
        answers = []
        for call, result in zip([item for item in items if item.get("type") in self.answerable], results, strict=True):
            if call["type"] == APPROVAL_REQUEST:
                verdict = {"approve": False, "reason": result.message} if result.is_error else {"approve": True}
                answers.append({"type": "mcp_approval_response", "approval_request_id": call.get("id"), **verdict})
            else:
                (call_id,) = call_ids([call], "call_id")
                answers.append({"type": f"{call['type']}_output", "call_id": call_id, "output": result.content})
        return answers

    def next_links(self, links: Json, body: Json) -> tuple[Json, bool]:
        if links.get("previous_response_id"):
            return {"previous_response_id": body.get("id")}, True
        return links, bool(links.get("conversation"))


def _portable() -> type["PortableForm"]:
    from runfold.producers.adapters.openai_responses.portable import ResponsesForm

    return ResponsesForm


SPEC: Final = ApiSpec(
    api=Api.OPENAI_RESPONSES,
    revision="4",
    adapter=ResponsesAdapter,
    read_usage=read_usage,
    create_paths=(re.compile(r"/responses(?P<compaction>/compact)?$"),),
    jobs=OPENAI.jobs,
    request_signs=RequestSigns(common_path=re.compile(r"/responses$"), id_prefix="resp_"),
    reply_signs=ReplySigns(_is_reply, _resembles_reply, _is_error),
    describe=_describe,
    output_format=_output_format,
    shows_mcp_calls=True,
    error_event=ErrorEvent(is_named=True, data=_error_data),
    conversation=ResponsesConversation(),
    portable=_portable,
    stored_inputs=("prompt",),
    reply_files=ReplyFiles(_images_in, tool="image_generation"),
)
