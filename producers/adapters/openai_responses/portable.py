"""Portable requests in OpenAI Responses."""

import mimetypes
from collections.abc import Iterator

from runfold.producers.adapters.openai_responses.reply_writer import ResponsesWriter
from runfold.producers.adapters.portable.form import (
    COMMON_IMAGES,
    Capability,
    PortableRequest,
    function_of,
    given,
    url_of,
)
from runfold.producers.adapters.portable.parts import (
    Document,
    Image,
    Message,
    Part,
    Text,
    ToolCall,
    ToolOutput,
)
from runfold.producers.adapters.portable.shared_forms import OpenAIForm
from runfold.producers.adapters.portable.transcript import (
    Transcript,
)
from runfold.producers.adapters.wire.shapes import Json


class ResponsesForm(OpenAIForm):
    writer = ResponsesWriter
    capabilities = frozenset(Capability) - {Capability.MANAGED_AGENTS}
    media_types = {"image": COMMON_IMAGES, "document": None}
    hosted = {
        Capability.HOSTED_SEARCH: {"type": "web_search"},
        Capability.CODE_EXECUTION: {"type": "code_interpreter", "container": {"type": "auto"}},
    }
    reserved = {
        "instructions": "instructions",
        "text.format": "output_schema",
        "max_output_tokens": "max_output_tokens",
        "previous_response_id": "continues",
    }
    gated = {
        "store": Capability.SERVER_STATE,
        "conversation": Capability.SERVER_STATE,
        "background": Capability.BACKGROUND,
    }
    undoing = {"truncation": ("auto",), "tool_choice": ("none",)}
    instructions_at = "instructions"
    max_stop_sequences = 0
    events_to_first_delta = 5

    def arguments(self, request: PortableRequest, model: str) -> Json:
        functions = [{"type": "function", **function_of(tool), "strict": False} for tool in request.tools]
        schema = request.output_schema
        return given(
            model=model,
            instructions=request.instructions or None,
            input=[item for message in request.messages for item in self._items(message)],
            tools=[*functions, *self.hosted_tools(request)],
            text=None if schema is None else {"format": {"type": "json_schema", **self.output_format(schema)}},
            max_output_tokens=request.max_output_tokens,
            store=request.is_stored,
            previous_response_id=request.continues and request.continues.id,
            background=Capability.BACKGROUND in request.capabilities or None,
            **self.controls(request, {"name": request.required_tool}),
        )

    def limits(self, request: PortableRequest, options: Json) -> Iterator[str]:
        yield from super().limits(request, options)
        if (request.max_output_tokens or 16) < 16:
            yield "needs max_output_tokens of at least 16."

    def _items(self, message: Message) -> Iterator[Json]:
        for part in message.parts:
            if isinstance(part, ToolCall):
                # Without the item's own id, the provider does not ask for the reasoning item that came with it.
                arguments = self.arguments_text(part)
                yield {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments}
            elif isinstance(part, ToolOutput):
                yield {"type": "function_call_output", "call_id": part.call_id, "output": self.output_text(part)}
            elif isinstance(part, Text) and message.role == "assistant":
                yield {"role": "assistant", "content": part.text}
        if message.role == "user" and (content := list(filter(None, map(_content, message.parts)))):
            yield {"role": "user", "content": content}

    def read(self, transcript: Transcript, body: Json) -> None:
        transcript.set_instructions(body.get("instructions"))
        transcript.read_items(body.get("input"))


def _content(part: Part) -> Json | None:
    match part:
        case Text():
            return {"type": "input_text", "text": part.text}
        case Image():
            return {"type": "input_image", "image_url": url_of(part), "detail": "auto"}
        case Document(url=None):
            name = part.name or f"document{mimetypes.guess_extension(part.media_type or '') or ''}"
            return {"type": "input_file", "filename": name, "file_data": url_of(part)}
        case Document():
            return {"type": "input_file", "file_url": part.url}
    return None
