"""Portable requests in Anthropic Messages."""

from collections.abc import Iterator
from typing import Final

from runfold.producers.adapters.anthropic_messages.reply_writer import MessagesWriter
from runfold.producers.adapters.portable.form import (
    COMMON_IMAGES,
    Capability,
    PortableForm,
    PortableRequest,
    choice_of,
    given,
    is_serial,
)
from runfold.producers.adapters.portable.parts import (
    Document,
    Media,
    Part,
    Text,
    ToolCall,
    ToolOutput,
    own_items,
)
from runfold.producers.adapters.portable.strictness import beyond_anthropic, beyond_anthropic_tools, closed
from runfold.producers.adapters.portable.transcript import (
    Transcript,
)
from runfold.producers.adapters.wire.shapes import Json, dig

DEFAULT_MAX_TOKENS: Final = 4096
"""The API has no default of its own."""


class MessagesForm(PortableForm):
    writer = MessagesWriter
    capabilities = frozenset(
        {Capability.HOSTED_SEARCH, Capability.CODE_EXECUTION, Capability.CITATIONS, Capability.PROMPT_CACHING}
    )
    media_types = {"image": COMMON_IMAGES, "document": ("application/pdf", "text/plain")}
    hosted = {
        Capability.HOSTED_SEARCH: {"type": "web_search_20250305", "name": "web_search"},
        Capability.CODE_EXECUTION: {"type": "code_execution_20250825", "name": "code_execution"},
    }
    reserved = {
        "system": "instructions",
        "output_config.format": "output_schema",
        "output_format": "output_schema",
        "max_tokens": "max_output_tokens",
    }
    gated = {"thread": Capability.SERVER_STATE, "cache_control": Capability.PROMPT_CACHING}
    undoing = {"tool_choice.type": ("none",)}
    cites_documents = True
    instructions_at = "system"
    client_arguments = (*PortableForm.client_arguments, "betas", "user_profile_id", "workspace_id")
    events_to_first_delta = 3

    def arguments(self, request: PortableRequest, model: str) -> Json:
        cites, schema = Capability.CITATIONS in request.capabilities, request.output_schema
        tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools]
        return given(
            model=model,
            max_tokens=request.max_output_tokens or DEFAULT_MAX_TOKENS,
            system=request.instructions or None,
            messages=[{"role": m.role, "content": [_block(part, cites) for part in m.parts]} for m in request.messages],
            tools=[*tools, *self.hosted_tools(request)],
            tool_choice=_tool_choice(request),
            stop_sequences=list(request.stop),
            output_config=None if schema is None else {"format": {"type": "json_schema", "schema": closed(schema)}},
            cache_control={"type": "ephemeral"} if Capability.PROMPT_CACHING in request.capabilities else None,
        )

    def limits(self, request: PortableRequest, options: Json) -> Iterator[str]:
        if request.output_schema is not None:
            if found := beyond_anthropic(closed(request.output_schema)):
                yield f"refuses an output schema with {'; '.join(found[:10])}. Say that in a description instead."
            if Capability.CITATIONS in request.capabilities:
                yield "cannot give citations together with an output schema."
        yield from self.refused_tools(request, ("oneOf", "anyOf", "allOf"), beyond_anthropic_tools)
        for part in request.media:
            if part.media_type == "text/plain" and _text_of(part) is None:
                yield "takes a text document only as data in UTF-8."
        if choice_of(request) == "required" and dig(options, "thinking", "type") == "enabled":
            yield "cannot think when it must call a tool."
        is_in_turn = any(isinstance(part, ToolOutput) for last in request.messages[-1:] for part in last.parts)
        if is_in_turn and dig(options, "thinking", "type") == "enabled" and not own_items(request.messages, self.api):
            yield (
                "cannot think in the middle of a tool turn whose signed thinking it does not get back. "
                "Use adaptive thinking, or let converse hold the whole turn."
            )

    def for_other_client(self, arguments: Json) -> Json:
        return super().for_other_client(arguments) | given(betas=arguments.get("betas"))

    def read(self, transcript: Transcript, body: Json) -> None:
        transcript.set_instructions(body.get("system"))
        transcript.read_items(body.get("messages"))


def _tool_choice(request: PortableRequest) -> Json | None:
    if (choice := choice_of(request)) == "none":
        return {"type": "none"}
    kind = "tool" if request.required_tool else "any" if choice else "auto"
    table = given(type=kind, name=request.required_tool, disable_parallel_tool_use=is_serial(request) or None)
    return None if table == {"type": "auto"} else table


def _text_of(part: Media) -> str | None:
    try:
        return part.data.decode("utf-8-sig") if part.data else None
    except UnicodeDecodeError:
        return None


def _block(part: Part, cites: bool) -> Json:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case ToolCall():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
        case ToolOutput():
            content = part.content or ("Error" if part.is_error else None)  # An error may not be empty.
            return given(type="tool_result", tool_use_id=part.call_id, content=content, is_error=part.is_error or None)
    if part.url:
        source = given(type="url", url=part.url)
    elif part.media_type == "text/plain":
        source = given(type="text", media_type="text/plain", data=_text_of(part))
    else:
        source = given(type="base64", media_type=part.media_type, data=part.base64)
    if isinstance(part, Document):
        return given(type="document", source=source, title=part.name, citations={"enabled": True} if cites else None)
    return {"type": "image", "source": source}
