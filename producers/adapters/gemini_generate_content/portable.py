"""Portable requests in Gemini generateContent."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

from pydantic import BaseModel, TypeAdapter
from pydantic.alias_generators import to_camel, to_snake

from runfold.producers.adapters.conversation import UNSIGNED
from runfold.producers.adapters.gemini_generate_content.reply_writer import GenerateContentWriter
from runfold.producers.adapters.portable.form import (
    Capability,
    PortableRequest,
    choice_of,
    given,
)
from runfold.producers.adapters.portable.instructions import rewritten, text_in
from runfold.producers.adapters.portable.parts import (
    Message,
    Part,
    Text,
    ToolCall,
    ToolOutput,
)
from runfold.producers.adapters.portable.shared_forms import GeminiForm
from runfold.producers.adapters.portable.strictness import for_gemini
from runfold.producers.adapters.portable.transcript import (
    HOSTED,
    REASONING,
    NotPortableError,
    Role,
    Transcript,
    as_items,
    as_text,
    media_part,
    snake,
)
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.wire.shapes import Json, dig, objects

_BESIDE_GENERATION: Final = (
    *("systemInstruction", "tools", "toolConfig", "safetySettings", "labels", "cachedContent", "serviceTier"),
    *("store", "cacheControl", "continuationToken", "modelArmorConfig"),
)
"""The fields of the SDK's `config` that lie at the top of the body. The others lie in its `generationConfig`."""
_CLIENT_CONFIG: Final = (
    *("http_options", "automatic_function_calling", "automatic_continuation", "should_return_http_response"),
)
_USERS_KEYS: Final = (
    *("args", "response", "labels", "parameters", "parametersJsonSchema"),
    *("schema", "jsonSchema", "responseSchema", "responseJsonSchema"),
)


class GenerateContentForm(GeminiForm):
    writer = GenerateContentWriter
    capabilities = frozenset(
        {Capability.HOSTED_SEARCH, Capability.CODE_EXECUTION, Capability.CITATIONS, Capability.PROMPT_CACHING}
    )
    hosted = {Capability.HOSTED_SEARCH: {"google_search": {}}, Capability.CODE_EXECUTION: {"code_execution": {}}}
    reserved = {
        "config.system_instruction": "instructions",
        **dict.fromkeys(
            (f"config.response_{name}" for name in ("mime_type", "schema", "json_schema", "format")), "output_schema"
        ),
        "config.max_output_tokens": "max_output_tokens",
    }
    gated = {"config.cached_content": Capability.PROMPT_CACHING}
    undoing = {"config.tool_config.function_calling_config.mode": ("none",)}
    tools_at = "config.tools"
    extra_body_replaces = False

    def arguments(self, request: PortableRequest, model: str) -> Json:
        declared = [
            {"name": tool.name, "description": tool.description, "parameters_json_schema": tool.parameters}
            for tool in request.tools
        ]
        hosted, mode = self.hosted_tools(request), {"required": "ANY", "none": "NONE"}.get(choice_of(request) or "")
        calling = given(mode=mode, allowed_function_names=request.required_tool and [request.required_tool])
        config = given(
            system_instruction=request.instructions or None,
            tools=[*([{"function_declarations": declared}] if declared else []), *hosted],
            tool_config=given(
                function_calling_config=calling,
                # The API refuses functions beside its own tools without this.
                include_server_side_tool_invocations=bool(declared and hosted) or None,
            ),
            stop_sequences=list(request.stop),
            max_output_tokens=request.max_output_tokens,
            automatic_function_calling={"disable": True},
        )
        if request.output_schema is not None:
            config |= {
                "response_mime_type": "application/json",
                "response_json_schema": for_gemini(request.output_schema),
            }
        contents = [each for message in request.messages for each in _contents(message)]
        return given(model=model, contents=contents, config=config)

    def read(self, transcript: Transcript, body: Json) -> None:
        transcript.set_instructions(_system_parts(snake(body).get("system_instruction")))
        for content in as_items(body.get("contents")):
            read_content(transcript, content)

    def body(self, arguments: Json, as_json: Callable[[Json], Json] = dict) -> Json:
        config = self.unpacked(arguments).get("config") or {}
        sent = {name: value for name, value in config.items() if name not in _CLIENT_CONFIG}
        if not isinstance(schema := sent.get("response_schema"), Mapping | BaseModel | None):
            sent |= {"response_schema": None, "response_json_schema": TypeAdapter(schema).json_schema()}
        if parts := _system_parts(sent.get("system_instruction")):
            sent["system_instruction"] = {"role": "user", "parts": parts}
        rest = {name: value for name, value in arguments.items() if name not in ("config", "model")}
        generation = _camel(as_json(sent))
        beside = {name: generation.pop(name) for name in _BESIDE_GENERATION if name in generation}
        extra = dig(_table(config.get("http_options")), "extra_body") or {}
        return {**_camel(as_json(rest)), **beside, **given(generationConfig=generation), **extra}

    def streams_as_array(self, route: Route, query: str) -> bool:
        return route.streamed and "alt=sse" not in query

    def outside_body(self, arguments: Json) -> list[str]:
        return [name for name in _http_settings(arguments) or () if name not in ("extra_body", "timeout")]

    def for_other_client(self, arguments: Json) -> Json:
        config = self.unpacked(arguments).get("config") or {}
        kept = given(extra_body=dig(_snake(_table(config.get("http_options")), 1), "extra_body"))
        return arguments | {"config": config | {"http_options": kept or None}}

    def unpacked(self, arguments: Json) -> Json:
        config = arguments.get("config")
        return self.normalized(arguments | {"config": _table(config)}) if config else arguments

    def instructions_in(self, given: Json) -> str | None:
        return text_in([_system_parts(snake(given.get("config") or given).get("system_instruction"))])

    def with_instructions(self, given: Json, old: str, new: str, *, is_body: bool) -> Json:
        table = given if is_body else given.get("config") or {}
        name = "systemInstruction" if is_body and "system_instruction" not in table else "system_instruction"
        changed = {key: value for key, value in table.items() if key != name}
        if content := rewritten([_system_parts(table.get(name))], old, new):
            changed[name] = {"role": "user", "parts": _system_parts(content)}
        return changed if is_body else given | {"config": changed}

    def functions_in(self, tool: Json) -> list[Json]:
        return list(map(snake, objects(snake(tool).get("function_declarations"))))

    def normalized(self, options: Json) -> Json:
        """Returns the options with `config` in snake case. Google's SDK takes its fields in camel case too."""
        config = options.get("config")
        return options | {"config": _snake(config, 3)} if isinstance(config, dict) else options

    def unsafe_options(self, options: Json) -> Iterator[str]:
        if dig(_http_settings(options), "base_url"):
            yield "The option config.http_options.base_url would send the key elsewhere. Give the target an upstream."

    def extra_body(self, options: Json) -> Any:
        if not isinstance(body := _snake(dig(_http_settings(options), "extra_body"), 3), dict):
            return None
        inner = body.pop("generation_config", None)
        return body | {"config": body | (inner if isinstance(inner, dict) else {})}


def _contents(message: Message) -> Iterator[Json]:
    """Yields a message's turns. A turn of function responses holds nothing else."""
    first = next(iter(message.tool_calls), None)
    for is_output in (True, False):
        parts = [part for part in message.parts if isinstance(part, ToolOutput) == is_output]
        spelled = [_part(part) | ({"thought_signature": UNSIGNED} if part is first else {}) for part in parts]
        if spelled:
            yield {"role": "model" if message.role == "assistant" else "user", "parts": spelled}


def _part(part: Part) -> Json:
    match part:
        case Text():
            return {"text": part.text}
        case ToolCall():
            return {"function_call": {"id": part.id, "name": part.name, "args": part.arguments}}
        case ToolOutput():
            response = {"error" if part.is_error else "output": part.content}
            return {"function_response": {"id": part.call_id, "name": part.name, "response": response}}
    if part.url:
        return {"file_data": {"mime_type": part.media_type, "file_uri": part.url}}
    return {"inline_data": {"mime_type": part.media_type, "data": part.base64}}


def read_content(transcript: Transcript, content: Json) -> None:
    role: Role = "assistant" if content.get("role") == "model" else "user"
    for part in map(snake, as_items(content.get("parts")) or [content]):
        is_signed = part.pop("thought_signature", UNSIGNED) != UNSIGNED
        transcript.left_behind += [REASONING] * bool(is_signed or part.get("thought"))
        if call := part.get("function_call"):
            transcript.add_call(call.get("id"), call.get("name"), call.get("args"))
        elif answer := part.get("function_response"):
            if answer.get("parts"):
                raise NotPortableError("a tool's output that is not text")
            said = answer.get("response") or {}
            is_wrapped = list(said) in (["output"], ["error"])
            value = next(iter(said.values())) if is_wrapped else said
            transcript.add_output(answer.get("id"), answer.get("name"), as_text(value), list(said) == ["error"])
        elif blob := snake(part.get("inline_data") or part.get("file_data") or {}):
            transcript.add_media(role, media_part(None, blob.get("mime_type"), blob.get("data"), blob.get("file_uri")))
        elif part.keys() & {"executable_code", "code_execution_result", "tool_call", "tool_response"}:
            transcript.left_behind.append(HOSTED)
        elif "text" in part and not part.get("thought"):
            transcript.add(role, Text(text=part["text"]))
        elif part.keys() - {"text", "thought", "role", "parts"}:
            raise NotPortableError(f"a part with {', '.join(part)}")


def _table(value: Any) -> Any:
    """Returns the fields that are set in an object of the SDK, and anything else as it is."""
    return {name: each for name, each in value if each is not None} if isinstance(value, BaseModel) else value


def _system_parts(instruction: Any) -> list[Any]:
    """Returns the parts of a system instruction, which the SDK takes as text, parts or a content."""
    parts = dig(table := _table(instruction), "parts") or table or []
    listed = parts if isinstance(parts, list | tuple) else [parts]
    return [{"text": part} if isinstance(part, str) else _table(part) for part in listed]


def _camel(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_camel, value))
    if not isinstance(value, dict):
        return value
    named = ((to_camel(key) if "_" in key else key, each) for key, each in value.items())
    return {key: each if key in _USERS_KEYS else _camel(each) for key, each in named}


def _http_settings(options: Json) -> Any:
    return _snake(dig(options, "config", "http_options"), 1)


def _snake(value: Any, levels: int) -> Any:
    if not (levels and isinstance(value, dict)):
        return value
    settings = ("tool_config", "function_calling_config", "generation_config")
    return {
        to_snake(key): _snake(each, levels - 1) if to_snake(key) in settings else each for key, each in value.items()
    }
