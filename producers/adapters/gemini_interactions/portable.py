"""Portable requests in Gemini Interactions."""

from collections.abc import Iterator

from runfold.producers.adapters.conversation import UNSIGNED
from runfold.producers.adapters.gemini_interactions.reply_writer import InteractionsWriter
from runfold.producers.adapters.portable.form import (
    Capability,
    PortableRequest,
    choice_of,
    function_of,
    given,
)
from runfold.producers.adapters.portable.parts import (
    Media,
    Message,
    Text,
    ToolCall,
    ToolOutput,
)
from runfold.producers.adapters.portable.shared_forms import GeminiForm
from runfold.producers.adapters.portable.strictness import for_gemini
from runfold.producers.adapters.portable.transcript import (
    Transcript,
)
from runfold.producers.adapters.wire.shapes import Json


class InteractionsForm(GeminiForm):
    writer = InteractionsWriter
    capabilities = frozenset(Capability)
    hosted = {
        Capability.HOSTED_SEARCH: {"type": "google_search"},
        Capability.CODE_EXECUTION: {"type": "code_execution"},
    }
    reserved = {
        "system_instruction": "instructions",
        "response_format": "output_schema",
        "response_mime_type": "output_schema",
        "generation_config.max_output_tokens": "max_output_tokens",
        "previous_interaction_id": "continues",
    }
    gated = {
        "store": Capability.SERVER_STATE,
        "background": Capability.BACKGROUND,
        "agent_config": Capability.MANAGED_AGENTS,
    }
    undoing = {
        "generation_config.tool_choice": ("none",),
        "generation_config.tool_choice.allowed_tools.mode": ("none",),
    }
    events_to_first_delta = 3

    def arguments(self, request: PortableRequest, model: str) -> Json:
        schema = request.output_schema
        return given(
            **{"agent" if Capability.MANAGED_AGENTS in request.capabilities else "model": model},
            system_instruction=request.instructions or None,
            input=[step for message in request.messages for step in _steps(message)],
            tools=[*({"type": "function", **function_of(tool)} for tool in request.tools), *self.hosted_tools(request)],
            response_format=None
            if schema is None
            else {"type": "text", "mime_type": "application/json", "schema_": for_gemini(schema)},
            generation_config=given(
                max_output_tokens=request.max_output_tokens,
                stop_sequences=list(request.stop),
                tool_choice=_tool_choice(request),
            ),
            store=request.is_stored,
            previous_interaction_id=request.continues and request.continues.id,
            background=Capability.BACKGROUND in request.capabilities or None,
        )

    def limits(self, request: PortableRequest, options: Json) -> Iterator[str]:
        yield from super().limits(request, options)
        if Capability.MANAGED_AGENTS in request.capabilities and request.max_output_tokens:
            yield "takes no max_output_tokens for an agent."
        if Capability.PROMPT_CACHING in request.capabilities and options.get("cache_control") == "off":
            yield "would not cache, because the option cache_control is off."

    def read(self, transcript: Transcript, body: Json) -> None:
        transcript.set_instructions(body.get("system_instruction"))
        transcript.read_items(body.get("input"))


def _tool_choice(request: PortableRequest) -> Json | str | None:
    if request.required_tool:
        return {"allowed_tools": {"mode": "any", "tools": [request.required_tool]}}
    return "any" if (choice := choice_of(request)) == "required" else choice


def _steps(message: Message) -> Iterator[Json]:
    first = next(iter(message.tool_calls), None)
    for part in message.parts:
        if isinstance(part, ToolCall):
            signed = {"signature": UNSIGNED} if part is first else {}
            yield {"type": "function_call", "id": part.id, "name": part.name, "arguments": part.arguments, **signed}
        elif isinstance(part, ToolOutput):
            about = given(name=part.name, is_error=part.is_error or None)
            yield {"type": "function_result", "call_id": part.call_id, "result": part.content, **about}
        elif isinstance(part, Text) and message.role == "assistant":
            yield {"type": "model_output", "content": [_content(part)]}
    if message.role == "user" and (content := [_content(p) for p in message.parts if isinstance(p, Text | Media)]):
        yield {"type": "user_input", "content": content}


def _content(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return given(type=part.type, mime_type=part.media_type, uri=part.url, data=part.base64 or None)
