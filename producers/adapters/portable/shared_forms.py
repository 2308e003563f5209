"""What the portable forms of OpenAI's two APIs share, and what those of Gemini's two do."""

import json
from collections.abc import Iterator

from runfold.producers.adapters.portable.form import (
    Capability,
    PortableForm,
    PortableRequest,
    choice_of,
    is_serial,
)
from runfold.producers.adapters.portable.parts import (
    Document,
    ToolCall,
    ToolOutput,
)
from runfold.producers.adapters.portable.strictness import beyond_gemini, beyond_openai, beyond_openai_tools, closed
from runfold.producers.adapters.portable.transcript import (
    reports_error,
)
from runfold.producers.adapters.wire.shapes import Json, dig


class OpenAIForm(PortableForm):
    """Both of OpenAI's APIs cache a repeated prefix without being asked."""

    def output_format(self, schema: Json) -> Json:
        is_strict = not beyond_openai(closed(schema))
        return {"name": "output", "schema": closed(schema) if is_strict else schema, "strict": is_strict}

    def limits(self, request: PortableRequest, options: Json) -> Iterator[str]:
        if (
            Capability.PROMPT_CACHING in request.capabilities
            and dig(options, "prompt_cache_options", "mode") == "explicit"
        ):
            yield "would not cache, because the option prompt_cache_options wants breakpoints and the request has none."
        if request.output_schema is not None and request.output_schema.get("type") != "object":
            yield "needs an output schema whose root is an object. Wrap it in one."
        yield from self.refused_tools(request, ("oneOf", "anyOf", "allOf", "enum", "not"), beyond_openai_tools)

    def caveats(self, request: PortableRequest) -> Iterator[str]:
        if request.output_schema is not None and (found := beyond_openai(closed(request.output_schema))):
            yield f"The provider does not enforce the output schema, which has {found[0]}. The ledger checks the reply."

    def controls(self, request: PortableRequest, named: Json) -> Json:
        """Returns the arguments that bound the use of tools. `named` is how the API names the required one."""
        choice = {"type": "function", **named} if request.required_tool else choice_of(request)
        return {"tool_choice": choice, "parallel_tool_calls": False if is_serial(request) else None}

    def output_text(self, output: ToolOutput) -> str:
        """Returns a tool's output as text. These APIs have no flag for an error, so the text must say it."""
        is_plain = output.is_error and not reports_error(output.content)
        return json.dumps({"error": output.content}, ensure_ascii=False) if is_plain else output.content

    def arguments_text(self, call: ToolCall) -> str:
        return json.dumps(call.arguments, ensure_ascii=False)


class GeminiForm(PortableForm):
    """Both of Gemini's APIs cache a repeated prefix without being asked."""

    fetches_gs_urls = True
    instructions_at = "system_instruction"
    max_stop_sequences = 5
    media_types = {"image": None, "audio": None, "document": None}

    def limits(self, request: PortableRequest, options: Json) -> Iterator[str]:
        if any(part.media_type is None for part in request.media):
            yield "needs the media_type of what a URL names."
        if request.output_schema is not None and (found := beyond_gemini(request.output_schema)):
            yield f"refuses an output schema with {'; '.join(found[:10])}."
        if is_serial(request):
            yield "cannot be held to one tool call at a time."

    def caveats(self, request: PortableRequest) -> Iterator[str]:
        if any(message.tool_calls for message in request.messages):
            yield "Earlier tool calls have a placeholder for Gemini's thought signature, which may lower its quality."
        if any(isinstance(part, Document) and part.name for part in request.media):
            yield "Gemini is not told the names of documents."
