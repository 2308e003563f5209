"""The spec of Gemini Interactions."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

from runfold.producers.adapters.conversation import UNSIGNED, ConversationForm, SdkMethod, ToolAnswer, call_ids
from runfold.producers.adapters.gemini_interactions.adapter import InteractionsAdapter, read_usage
from runfold.producers.adapters.gemini_interactions.streams import assemble
from runfold.producers.adapters.output_schema.output import JSON_MEDIA_TYPES, OutputFormat, google_token
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.spec import ApiSpec, ErrorEvent, ReplyFiles, ReplySigns, RequestSigns
from runfold.producers.adapters.wire.shapes import Json, dig, label, objects
from runfold.producers.providers import GEMINI
from runfold.schemas import Api, Request

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.form import PortableForm


def _is_reply(value: Json) -> bool:
    return "event_type" in value or value.get("object") == "interaction"


def _resembles_reply(value: Json) -> bool:
    return "status" in value and bool(value.keys() & {"steps", "outputs"})


def _is_error(value: Json) -> bool:
    if value.get("type") == "error" or not isinstance(error := value.get("error"), dict):
        return False
    return error.keys() == {"code", "message"} and isinstance(error["code"], str)


def _describe(request: Request, route: Route, body: Body) -> None:
    request.continues = label(dig(body, "previous_interaction_id"))
    request.stored = dig(body, "store") is not False


def _output_format(body: Body) -> OutputFormat | None:
    given = dig(body, "response_format")
    for form in [given, *objects(given)]:
        if dig(form, "mime_type") in JSON_MEDIA_TYPES:
            return OutputFormat(dig(form, "schema"), is_google=True)
    kind = dig(given, "type")
    is_format = not isinstance(given, dict) or kind in ("text", "image", "audio", "video")
    if kind in ("object", "array", "OBJECT", "ARRAY") or dig(body, "response_mime_type") in JSON_MEDIA_TYPES:
        return OutputFormat(dig(given, "schema") if is_format else given, is_google=True)
    return None


def _error_data(body: Json, code: str) -> Json:
    return {"event_type": "error", "error": {"code": code, "message": body["error"]["message"]}}


def _files_in(frame: Json) -> list[Json]:
    whole = frame.get("interaction") or frame
    steps = objects([frame.get("step"), frame.get("delta")]) + objects(dig(whole, "steps") or dig(whole, "outputs"))
    parts = (objects(step.get("content")) if step.get("type") == "model_output" else [step] for step in steps)
    return [part for some in parts for part in some if part.get("type") in ("image", "audio", "video", "document")]


class InteractionsConversation(ConversationForm):
    api, key, links = Api.GEMINI_INTERACTIONS, "input", ("previous_interaction_id",)
    answerable = ("function_call",)
    _CONTENTS: Final = (None, "text", "image", "audio", "video", "document")
    sdk_method = SdkMethod("interactions.create", "google.genai.", "Interactions", polling="get")
    pause_continued_by = "sdk"

    def declare_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "name": name, "description": description, "parameters": schema}

    def with_tools(self, settings: Json, tools: list[Json]) -> Json:
        return {"automatic_continuation": True} | super().with_tools(settings, tools)

    def wire_body(self, settings: Json) -> Json:
        """Returns the body with `schema` in place of `schema_`, which is its name in the SDK's request types."""
        body = super().wire_body(settings)
        if forms := objects([body.get("response_format")]) or objects(body.get("response_format")):
            named = [{"schema" if key == "schema_" else key: each for key, each in form.items()} for form in forms]
            body["response_format"] = named if isinstance(body["response_format"], list) else named[0]
        return body

    def as_items(self, conversation: Any) -> list[Any]:
        if isinstance(conversation, str):
            conversation = {"type": "text", "text": conversation}
        given = conversation if isinstance(conversation, list | tuple) else [conversation]
        items = [item if isinstance(item, Mapping) else self.dump(item) for item in given]
        if items and all(item.get("type") in self._CONTENTS and "content" not in item for item in items):
            return [{"type": "user_input", "content": [{"type": "text", **item} for item in items]}]
        return items

    def reply_items(self, body: Json) -> list[Json]:
        steps = objects(body.get("steps") or body.get("outputs"))
        # A stored interaction may repeat its input. The SDK wraps a step that it does not know.
        start = max(
            (n for n, s in enumerate(steps, 1) if s.get("type") in ("user_input", "function_result")), default=0
        )
        return [step["raw"] if step.get("type") == "UNKNOWN" else step for step in steps[start:]]

    def with_call(self, items: list[Any], call_id: str, name: str, arguments: Json) -> list[Any]:
        call = {"type": "function_call", "id": call_id, "name": name, "arguments": arguments, "signature": UNSIGNED}
        return [*items, call]

    def assemble(self, frames: Sequence[Json]) -> Json:
        return assemble(frames)

    def answer_items(self, items: list[Json], results: Sequence[ToolAnswer]) -> list[Json]:
        calls = [step for step in items if step.get("type") == "function_call"]
        return [
            {"type": "function_result", "call_id": call_id, "name": result.tool, "result": result.content}
            | ({"is_error": True} if result.is_error else {})
            for call_id, result in zip(call_ids(calls, "id"), results, strict=True)
        ]

    def next_links(self, links: Json, body: Json) -> tuple[Json, bool]:
        is_held = bool(links.get("previous_interaction_id"))
        return {"previous_interaction_id": body.get("id")} if is_held else links, is_held


def _portable() -> type["PortableForm"]:
    from runfold.producers.adapters.gemini_interactions.portable import InteractionsForm

    return InteractionsForm


SPEC: Final = ApiSpec(
    api=Api.GEMINI_INTERACTIONS,
    revision="4",
    adapter=InteractionsAdapter,
    read_usage=read_usage,
    create_paths=(re.compile(r"/interactions$"),),
    jobs=GEMINI.jobs,
    request_signs=RequestSigns(common_path=re.compile(r"/interactions$"), key_header=GEMINI.key_header),
    reply_signs=ReplySigns(_is_reply, _resembles_reply, _is_error),
    describe=_describe,
    output_format=_output_format,
    continuation_token=google_token,
    shows_mcp_calls=True,
    error_event=ErrorEvent(is_named=True, data=_error_data, is_raised=False),
    conversation=InteractionsConversation(),
    portable=_portable,
    reply_files=ReplyFiles(_files_in),
)
