"""A provider's own options: they add to a rendered request, and may take nothing from it."""

import copy
from collections.abc import Iterator
from typing import Any, Final

from pydantic.alias_generators import to_snake

from runfold.producers.adapters.portable.form import Capability, PortableForm
from runfold.producers.adapters.portable.settings import HARMLESS, capability_of
from runfold.producers.adapters.wire.shapes import Json, dig, objects
from runfold.rollout.portable.request import Request

REMOVE: Final = "remove"
"""The one option that no SDK gets. It lists those that a bundle takes out of an application's request."""

_NEVER: Final = ("model", "agent", "stream", "request", "config.automatic_function_calling")
_CHOICES: Final = ("n", "config.candidate_count")


def at(options: Json, path: str) -> Any:
    return dig(options, *path.split("."))


def nested(path: str, value: Any) -> Json:
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


def used_by(form: PortableForm, options: Json) -> set[Capability]:
    """Returns the capabilities that a request must name in order to have these options."""
    switched = {capability for path, capability in form.gated.items() if at(options, path) not in (None, False)}
    return switched | set(filter(None, map(capability_of, objects(at(options, form.tools_at)))))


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


def applied(form: PortableForm, arguments: Json, options: Json) -> Json:
    """Returns the arguments with the options on top. A tool that gives a capability replaces the default for it."""
    result: Json = merged(arguments, {name: value for name, value in options.items() if name != REMOVE})
    if (theirs := at(options, form.tools_at)) is not None:
        covered = set(map(capability_of, objects(theirs))) - {None}
        ours = [tool for tool in objects(at(arguments, form.tools_at)) if capability_of(tool) not in covered]
        result = merged(result, nested(form.tools_at, [*ours, *theirs]))
    return result


def conflicts(form: PortableForm, request: Request, rendered: Json, options: Json, place: str = "") -> Iterator[str]:
    tables = [name for name, value in rendered.items() if isinstance(value, dict) and value]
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
    for name in tables:
        if not isinstance(options.get(name, {}), dict):
            yield f"The option {name}{place} would replace the request's. Give it as a table."
        elif name in options and place and form.extra_body_replaces:
            yield f"The option {name}{place} would replace the request's. Give it as an option of its own."
    tools = at(options, form.tools_at)
    if _is_set(options, form.tools_at) and (place or objects(tools) != tools):
        yield f"The option {form.tools_at}{place} would replace the request's tools. Give it as a plain list of tables."
    for tool in objects(tools):
        if (used := capability_of(tool)) and used not in request.capabilities:
            yield f"A tool in the options uses {used}. Name that among the request's capabilities."
        declared = objects(tool.get("function_declarations") or tool.get("functionDeclarations"))
        names = [dig(each, "name") for each in (tool, tool.get("function"), *declared)]
        for spec in (each for each in request.tools if each.name in names):
            yield f"The tool {spec.name} is both in the request and in the options. Give it once."
    paths = options.get(REMOVE, [])
    if not isinstance(paths, list) or any(str(path).rpartition(".")[2] not in HARMLESS for path in paths):
        yield f'The option remove is {paths!r:.80}. It can only list those that tune a model, such as ["temperature"].'
    if not place:
        yield from form.unsafe_options(options)
        if isinstance(body := form.extra_body(options), dict):
            yield from conflicts(form, request, rendered, body, " in extra_body")


def _is_set(options: Json, path: str) -> bool:
    *way, key = path.split(".")
    return isinstance(table := dig(options, *way), dict) and key in table
