"""Reads what a request's body asks for besides the conversation. The APIs' names for these things do not collide."""

import copy
from typing import Any, Final

from pydantic.alias_generators import to_snake

from runfold.producers.adapters.portable.form import Capability, PortableForm
from runfold.producers.adapters.portable.strictness import nodes
from runfold.producers.adapters.portable.transcript import Transcript, snake
from runfold.producers.adapters.requests import requested_output
from runfold.producers.adapters.wire.shapes import Json, dig, objects

_LIMITS: Final = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_TABLES: Final = ("generation_config", "output_config", "text")
_READ: Final = frozenset(
    {"model", "agent", "input", "messages", "contents", "instructions", "system", "system_instruction", "tools"}
    | {"stream", "stream_options", "store", "previous_response_id", "previous_interaction_id", "thread"}
    | {"format", "output_format", "response_format", "response_mime_type", "response_schema", "response_json_schema"}
    | {*_LIMITS, *_TABLES}
)
_OF_FUNCTION: Final = ("type", "name", "description", "parameters", "input_schema", "parameters_json_schema")
HARMLESS: Final = frozenset(
    # How one model is tuned. Another model has options of its own.
    {"temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "verbosity", "prediction"}
    | {"reasoning", "reasoning_effort", "effort", "thinking", "thinking_config", "thinking_level", "thinking_summaries"}
    # How one provider caches, bills and attributes a call.
    | {"cache_control", "prompt_cache_key", "prompt_cache_retention", "service_tier", "speed", "anthropic_version"}
    | {"user", "metadata", "labels", "safety_identifier", "anthropic_beta", "stream_function_call_arguments"}
)
_DEFAULTS: Final[Json] = {
    **dict.fromkeys(("logprobs", "top_logprobs", "response_logprobs", "background"), False),
    **dict.fromkeys(("n", "candidate_count"), 1),
    "truncation": "disabled",
    "modalities": ["text"],
    "response_modalities": ["TEXT"],
    "include": ["reasoning.encrypted_content"],
}
_CHOICES: Final = {"auto": "auto", "validated": "auto", "none": "none"} | dict.fromkeys(
    ("required", "any", "function", "tool"), "required"
)
_HOSTED_PREFIXES: Final = {
    Capability.HOSTED_SEARCH: ("web_search", "google_search", "enterprise_web_search"),
    Capability.CODE_EXECUTION: ("code_interpreter", "code_execution"),
}


def settings_of(form: PortableForm, body: Json, transcript: Transcript, *, with_controls: bool) -> Json:
    """Returns the fields of a portable request, other than what was said. The transcript gets notes on the rest.

    The controls are the choice of tool, one call at a time, and stop sequences.
    """
    flat = snake(body)
    for table in _TABLES:
        flat |= snake(flat[table]) if isinstance(flat.get(table), dict) else {}
    fields = _tools(form, flat, transcript)
    fields |= _controls(flat) if with_controls else {}
    others = [name for name, value in flat.items() if name not in _READ and value not in ({}, [])]
    if others:
        transcript.left_behind.append(f"These options of {form.api} are left out: {', '.join(others)}.")
    transcript.lost += [
        f"The option {name} of {form.api} has no portable form."
        for name in others
        if name not in HARMLESS and flat[name] != _DEFAULTS.get(name)
    ]
    wanted = requested_output(form.api, body)
    if wanted and wanted.schema is None:
        transcript.lose("The demand for JSON without a schema is left out.")
    elif not wanted and flat.get("response_mime_type") not in (None, "text/plain"):
        transcript.lose(f"The demand for {flat['response_mime_type']} is left out.")
    return fields | {
        "max_output_tokens": next((flat[name] for name in _LIMITS if name in flat), None),
        "output_schema": wanted and wanted.schema and _standard(wanted.schema),
    }


def capability_of(tool: Json) -> Capability | None:
    """Returns the capability that a tool gives, in any API's spelling."""
    names = [str(tool["type"])] if "type" in tool else [to_snake(key) for key in tool]
    return next((each for each, starts in _HOSTED_PREFIXES.items() if any(n.startswith(starts) for n in names)), None)


def functions_of(form: PortableForm, body: Json) -> list[Json]:
    """Returns the application's tools as `settings_of` does, whatever else the body holds."""
    tools = copy.deepcopy(objects(body.get("tools")))  # Their schemas are rewritten in place.
    return [_function(each) for tool in tools for each in form.functions_in(tool)]


def _tools(form: PortableForm, flat: Json, transcript: Transcript) -> Json:
    tools: list[Json] = []
    capabilities: set[Capability] = set()
    for tool in objects(flat.get("tools")):
        tools += map(_function, functions := form.functions_in(tool))
        unread = {name for each in functions for name, value in each.items() if value and name not in _OF_FUNCTION}
        transcript.left_behind += [f"The setting {name} of a tool is left out." for name in sorted(unread)]
        rest = {name: value for name, value in snake(tool).items() if name != "function_declarations"}
        if capability := capability_of(tool):
            capabilities.add(capability)
            if rest != form.hosted.get(capability):
                transcript.lose(f"The settings of the tool for {capability} are left out.")
        elif rest and (not functions or rest.keys() != snake(tool).keys()):
            transcript.lose(f"The tool {tool.get('type') or ', '.join(rest)} is the provider's own, and is left out.")
    for name, capability in (
        ("web_search_options", Capability.HOSTED_SEARCH),
        ("cache_control", Capability.PROMPT_CACHING),
    ):
        if isinstance(flat.get(name), dict):
            capabilities.add(capability)
            flat[name] = {key: value for key, value in flat[name].items() if key != "type"}
    return {"tools": tools, "capabilities": capabilities}


def _function(declared: Json) -> Json:
    schema = declared.get("parameters") or declared.get("input_schema") or declared.get("parameters_json_schema")
    shape = {"parameters": {"type": "object"} | _standard(schema)} if schema else {}
    return {"name": declared.get("name"), "description": declared.get("description") or "", **shape}


def _controls(flat: Json) -> Json:
    """Returns the controls that have a portable form, and takes them out of `flat`."""
    stop = flat.pop("stop", None) or flat.pop("stop_sequences", None) or ()
    config = snake(flat.pop("tool_config", {}))
    config.pop("include_server_side_tool_invocations", None)
    given = flat.pop("tool_choice", None) or snake(config.pop("function_calling_config", {}))
    choice: Any = {"type": given} if isinstance(given, str) else given.get("allowed_tools", given)
    mode = _CHOICES.get(str(choice.get("mode") or choice.get("type") or "auto").lower())
    named = choice.get("name") or dig(choice, "function", "name")
    names = [named] if named else choice.get("tools") or choice.get("allowed_function_names") or []
    is_parallel = flat.pop("parallel_tool_calls", True) and not choice.get("disable_parallel_tool_use")
    flat["tool_config"] = config
    controls = {"stop": [stop] if isinstance(stop, str) else stop, "parallel_tool_calls": is_parallel}
    if mode is None or (names and (mode != "required" or len(names) > 1 or not isinstance(names[0], str))):
        flat["tool_choice"] = given
        return controls
    return controls | {"tool_choice": mode, "required_tool": next(iter(names), None)}


def _standard(schema: Any) -> Any:
    """Rewrites a schema as standard JSON Schema.

    Google's own dialect has types in capitals, `nullable`, an order of properties, bounds as strings and no `$`.
    """
    for _, node in nodes(schema):
        node.pop("propertyOrdering", None)
        node.pop("property_ordering", None)
        if "defs" in node:
            node["$defs"] = node.pop("defs")
        if str(node.get("ref")).startswith("#/defs/"):
            node["$ref"] = node.pop("ref").replace("#/defs/", "#/$defs/", 1)
        for name in [name for name in node if name.startswith(("any_", "min_", "max_", "additional_"))]:
            first, _, second = name.partition("_")
            node[first + second.title()] = node.pop(name)
        for name, value in node.items():
            if name.startswith(("min", "max")) and isinstance(value, str) and value.isdecimal():
                node[name] = int(value)
        if isinstance(kind := node.get("type"), str):
            node["type"] = [kind.lower(), "null"] if node.pop("nullable", False) else kind.lower()
    return schema
