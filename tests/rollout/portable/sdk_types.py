"""Checks arguments against the installed SDKs' own request types.

pydantic would not do for the TypedDicts: it ignores unknown keys, and checks an `Iterable` only when that is read.
"""

import collections.abc
import functools
import types
import typing

import pydantic
import typing_extensions as extensions
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from google.genai import interactions
from google.genai import types as genai
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from runfold.schemas import Api

_TYPED = {
    Api.OPENAI_RESPONSES: ResponseCreateParamsNonStreaming,
    Api.OPENAI_CHAT: CompletionCreateParamsNonStreaming,
    Api.ANTHROPIC_MESSAGES: MessageCreateParamsNonStreaming,
    Api.GEMINI_INTERACTIONS: interactions.CreateModelInteractionParam | interactions.CreateAgentInteractionParam,
}
_WRAPPERS = (typing.Annotated, extensions.Required, extensions.NotRequired)


class _Config(genai.GenerateContentConfig):
    tools: list[genai.Tool] | None = None


class _GenerateContent(pydantic.BaseModel, extra="forbid"):
    """The SDK's models, which forbid unknown keys, without the unions that take nearly anything."""

    model: str
    contents: list[genai.Content]
    config: _Config


def misfits(api, arguments):
    if api == Api.GEMINI_INTERACTIONS and "response_format" in arguments:  # Its union takes any dict.
        form = _misfits(interactions.TextResponseFormatParam, arguments["response_format"], ".response_format")
        return form + _misfits(_TYPED[api], arguments, "")
    if api != Api.GEMINI_GENERATE_CONTENT:
        return _misfits(_TYPED[api], arguments, "")
    try:
        _GenerateContent.model_validate(arguments)
    except pydantic.ValidationError as error:
        return [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    return []


@functools.cache
def _fields(kind):
    """Each field's type, and whether it is required. Under postponed annotations `__required_keys__` is wrong."""
    fields = {}
    for name, hint in extensions.get_type_hints(kind, include_extras=True).items():
        marker = typing.get_origin(typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Annotated else hint)
        is_required = name in kind.__required_keys__ and marker is not extensions.NotRequired
        fields[name] = hint, is_required or marker is extensions.Required
    return fields


def _misfits(kind, value, path):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (typing.Any, object):
        return []
    if getattr(kind, "__name__", None) == "UnrecognizedStr":  # Google's open enums.
        return _misfits(str, value, path)
    if isinstance(kind, extensions.TypeAliasType):
        return _misfits(kind.__value__, value, path)
    if origin in _WRAPPERS:
        return _misfits(arguments[0], value, path)
    if origin in (typing.Union, types.UnionType):
        # The nearest branch is one of the right shape and tag.
        branches = [_misfits(each, value, path) for each in arguments]
        return min(
            branches,
            key=lambda found: (
                any(m.startswith((f"{path}:", f"{path}.type:", f"{path}.role:")) for m in found),
                len(found),
            ),
        )
    if origin in (typing.Literal, extensions.Literal):
        fits = any(type(each) is type(value) and each == value for each in arguments)
    elif extensions.is_typeddict(kind):
        if fits := isinstance(value, dict):
            return _of_table(_fields(kind), value, path)
    elif origin in (dict, collections.abc.Mapping):
        if fits := isinstance(value, dict):
            return [m for key, each in value.items() for m in _misfits(arguments[1], each, f"{path}.{key}")]
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        if fits := isinstance(value, list):
            return [m for n, each in enumerate(value) for m in _misfits(arguments[0], each, f"{path}[{n}]")]
    else:
        fits = type(value) is kind or (kind is float and type(value) is int)
    return [] if fits else [f"{path}: {value!r:.40} does not fit"]


def _of_table(fields, value, path):
    if "type" in value and "type" in fields and (other := _misfits(fields["type"][0], value["type"], f"{path}.type")):
        return other
    found = [
        f"{path}.{name} is missing" for name, (_, is_required) in fields.items() if is_required and name not in value
    ]
    for name, each in value.items():
        found += _misfits(fields[name][0], each, f"{path}.{name}") if name in fields else [f"{path}.{name} is unknown"]
    return found
