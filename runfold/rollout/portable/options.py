"""A provider's own options: they add to a rendered request, and may take nothing from it."""

import copy
from collections.abc import Iterator
from typing import Any, Final

from pydantic.alias_generators import to_snake

from runfold.producers.adapters.portable.form import Capability, PortableForm
from runfold.producers.adapters.portable.settings import capability_of
from runfold.producers.adapters.registry import portable_form
from runfold.producers.adapters.wire.shapes import Json, dig, objects
from runfold.rollout.portable.request import Request
from runfold.schemas import Api

_NEVER: Final = ("model", "agent", "stream", "request", "config.automatic_function_calling")
_CHOICES: Final = ("n", "config.candidate_count")
_HELD: Final = ("conversation", "thread")
_BRINGING: Final = ("tools", "config.tools", "mcp_servers", "prompt", "container", "config.cached_content")


def used_by(form: PortableForm, options: Json) -> set[Capability]:
    """Returns the capabilities that a request must name in order to have these options."""
    switched = {capability for path, capability in form.gated.items() if at(options, path) not in (None, False)}
    return switched | set(filter(None, map(capability_of, objects(at(options, form.tools_at)))))


def foreign_option_faults(request: Request, api: Api) -> Iterator[str]:
    """Yields why the options for other APIs keep the request from this one.

    Other APIs' options tune those APIs, and are passed over. What they give the model to work with is not.
    """
    for other, given in request.options.items():
        options = portable_form(other).normalized(given) if other != api else {}
        if any(at(options, path) for path in _HELD):
            yield f"cannot continue a conversation that {other} holds."
        if api not in request.options and (brought := [path for path in _BRINGING if at(options, path)]):
            yield (
                f"would lack the {', '.join(brought)} in the options for {other}. "
                "Give it options of its own, which may be empty."
            )


def merged(under: Any, over: Any) -> Any:
    """Returns `over` on top of `under`. Tables are merged key by key. Of other values the upper one holds."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return copy.deepcopy(over)
    return under | {key: merged(under.get(key), value) for key, value in over.items()}


def overlaid(given: Json, changes: Json) -> Json:
    """Returns an application's arguments with these changes, or `given` itself if they change nothing.

    None removes a key, tools are added once, and a key keeps the spelling that it has: Google takes two.
    """
    result, spellings = dict(given), {to_snake(key): key for key in given}
    for name, value in changes.items():
        had = given.get(key := spellings.get(to_snake(name), name))
        if isinstance(value, dict) and (isinstance(had, dict) or any(each is None for each in value.values())):
            if dig(had, "type") == value.get("type", dig(had, "type")):  # Tables of two types have other keys.
                value = overlaid(had, value) if isinstance(had, dict) else overlaid({}, value) or had
        elif name == "tools" and had:
            value = [*had, *(tool for tool in value if tool not in had)]
        if value is None and had is not None:
            del result[key]
        elif value is not None:
            result[key] = value
    return given if result == given else result


def nested(path: str, value: Any) -> Json:
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


def applied(form: PortableForm, arguments: Json, options: Json) -> Json:
    """Returns the arguments with the options on top.

    The options' tools come after the request's. One that gives a capability replaces the default for it.
    """
    *way, key = form.tools_at.split(".")
    result: Json = merged(arguments, options)
    if (theirs := dig(options, *way, key)) is not None:
        covered = set(map(capability_of, objects(theirs))) - {None}
        ours = [tool for tool in objects(dig(arguments, *way, key)) if capability_of(tool) not in covered]
        dig(result, *way)[key] = [*ours, *copy.deepcopy(theirs)]
    return result


def conflicts(form: PortableForm, request: Request, rendered: Json, options: Json) -> Iterator[str]:
    yield from _conflicts(form, request, rendered, options, "")
    yield from form.unsafe_options(options)
    if isinstance(body := form.extra_body(options), dict):
        yield from _conflicts(form, request, rendered, body, " in extra_body")
        for name in body if form.extra_body_replaces else ():
            if isinstance(rendered.get(name), dict) and rendered[name]:
                yield f"The option {name} in extra_body would replace the request's. Give it as an option of its own."


def _conflicts(form: PortableForm, request: Request, rendered: Json, options: Json, place: str) -> Iterator[str]:
    for path in (*_NEVER, form.key):
        if _is_set(options, path):
            yield f"The option {path}{place} is set by the target, the request or the call. Remove it."
    for path, field in form.reserved.items():
        if _is_set(options, path) and (getattr(request, field) is not None or field == "continues"):
            yield f"The option {path}{place} would replace the request's {field}. Set only that."
    for path, capability in form.gated.items():
        value, ours = at(options, path), at(rendered, path)
        if value is not None and value is not False and not ours and capability not in request.capabilities:
            yield f"The option {path}{place} uses {capability}. Name that among the request's capabilities."
        elif _is_set(options, path) and ours is not None and (value is None or (ours is False) != (value is False)):
            yield f"The option {path}{place} contradicts the request's capabilities. Remove it."
    for path, values in form.undoing.items():
        if str(value := at(options, path)).lower() in values and value is not None:
            yield f"The option {path} = {value!r}{place} would take away part of the request. Remove it."
    for path in _CHOICES:
        if at(options, path) not in (None, 1):
            yield f"The option {path}{place} asks for several replies, and a portable reply is one. Remove it."
    for name, value in options.items():
        if isinstance(rendered.get(name), dict) and rendered[name] and not isinstance(value, dict):
            yield f"The option {name}{place} would replace the request's. Give it as a table."
    if _is_set(options, form.tools_at):
        yield from _tool_conflicts(request, at(options, form.tools_at), form.tools_at, place)


def _tool_conflicts(request: Request, tools: Any, path: str, place: str) -> Iterator[str]:
    if place or not isinstance(tools, list) or len(objects(tools)) < len(tools):
        yield f"The option {path}{place} would replace the request's tools. Give it as a plain list of tables."
        return
    for tool in tools:
        if (capability := capability_of(tool)) and capability not in request.capabilities:
            yield f"A tool in the options uses {capability}. Name that among the request's capabilities."
        declared = objects(tool.get("function_declarations") or tool.get("functionDeclarations"))
        for each in (tool, tool.get("function"), *declared):
            if any(dig(each, "name") == spec.name for spec in request.tools):
                yield f"The tool {dig(each, 'name')} is both in the request and in the options. Give it once."


def at(options: Json, path: str) -> Any:
    return dig(options, *path.split("."))


def _is_set(options: Json, path: str) -> bool:
    *way, key = path.split(".")
    table = dig(options, *way)
    return isinstance(table, dict) and key in table
