"""From a portable request to the arguments of an SDK's method, or to every reason why not.

A provider's own options add to a rendered request, and may take nothing from it.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from runfold.producers.adapters.portable.form import Capability, PortableForm
from runfold.producers.adapters.portable.parts import ID_FOR_ALL, Message, Part, Text, ToolCall, ToolOutput, own_items
from runfold.producers.adapters.portable.settings import HARMLESS, capability_of
from runfold.producers.adapters.portable.transcript import MOVED
from runfold.producers.adapters.registry import portable_form
from runfold.producers.adapters.wire.shapes import Json, dig, objects
from runfold.rollout.portable.request import Request, UnsupportedError
from runfold.rollout.targets import Target
from runfold.schemas import Api
from runfold.util.config_files import digest

REMOVE: Final = "remove"
"""The one option that no SDK gets. It lists those that a bundle takes out of an application's request."""

_NEVER: Final = ("model", "agent", "stream", "request", "config.automatic_function_calling")
_BRINGING: Final = ("tools", "config.tools", "mcp_servers", "prompt", "container", "config.cached_content")


class Support(NamedTuple):
    modalities: frozenset[str]
    capabilities: frozenset[Capability]


def supported(api: Api | str) -> Support:
    """Returns what the API can express at all. Whether a model and an account have it is for `verify` to show."""
    form = portable_form(Api(api))
    return Support(frozenset({"text", *form.media_types}), form.capabilities)


def unsupported(request: Request, target: Target) -> list[str]:
    """Returns every reason why this target cannot take the request."""
    form, options = portable_form(target.api), options_of(request, target)
    reasons = [f"{target.api} {each}" for each in (*_lacks(form, request, options), *form.limits(request, options))]
    rendered = form.arguments(request.model_copy(update={"messages": ()}), target.model)
    return list(dict.fromkeys([*reasons, *_conflicts(form, request, rendered, options)]))


def caveats(request: Request, target: Target) -> list[str]:
    """Returns what is weaker on this target than the request or its recording was, and yet no reason to refuse."""
    if own_items(request.messages, target.api):
        request = request.but(messages=(), left_behind=[note for note in request.left_behind if note == MOVED])
    return [*request.left_behind, *portable_form(target.api).caveats(request)]


def render(request: Request, target: Target) -> dict[str, Any]:
    """Returns the arguments of the SDK's method. Raises `UnsupportedError`."""
    messages, faults = arranged(request.messages, continues=request.continues is not None)
    if not (items := own_items(request.messages, target.api)):
        return _arguments(request.model_copy(update={"messages": tuple(messages)}), target, messages, faults)
    arguments, key = _arguments(request, target, faults=faults), portable_form(target.api).key
    return arguments | {key: [*arguments.get(key, ()), *items]}


def settings(request: Request, target: Target) -> Json:
    """Returns the arguments other than the conversation."""
    arguments = _arguments(request.model_copy(update={"messages": ()}), target)
    return {name: value for name, value in arguments.items() if name != portable_form(target.api).key}


def _arguments(request: Request, target: Target, messages: Sequence[Message] = (), faults: Sequence[str] = ()) -> Json:
    if reasons := [*unsupported(request, target), *faults]:
        raise UnsupportedError(reasons)
    form, said = portable_form(target.api), request.model_copy(update={"messages": tuple(messages)})
    return _applied(form, copy.deepcopy(form.arguments(said, target.model)), options_of(request, target))


def options_of(request: Request, target: Target) -> Json:
    """Returns the target's options, with the request's on top."""
    form = portable_form(target.api)
    return dict(merged(form.normalized(target.options), form.normalized(request.options.get(target.api, {}))))


def _lacks(form: PortableForm, request: Request, options: Json) -> Iterator[str]:
    asked = request.capabilities
    yield from (f"has no {capability}." for capability in sorted(asked - form.capabilities))
    for part in request.media:
        if part.type not in form.media_types:
            yield f"takes no {part.type}."
        elif (known := form.media_types[part.type]) and part.media_type not in (None, *known):
            yield f"takes no {part.media_type}, only {', '.join(known)}."
        if (part.url or "").startswith("gs:") and not form.fetches_gs_urls:
            yield "cannot fetch a gs:// URL. Give the data."
    if request.continues is not None:
        if request.continues.api != form.api:
            yield f"cannot continue what {request.continues.api} holds. Pass the conversation from recorded()."
        if Capability.SERVER_STATE not in asked:
            yield "continues a stored reply only with server_state among the request's capabilities."
    yield from form.refused_controls(request)
    for other, given in request.options.items():  # What only tunes another API is passed over.
        foreign = portable_form(other).normalized(given) if other != form.api else {}
        if foreign.get("conversation") or foreign.get("thread"):
            yield f"cannot continue a conversation that {other} holds."
        if form.api not in request.options and (brought := ", ".join(path for path in _BRINGING if at(foreign, path))):
            yield f"would lack the {brought} in the options for {other}. Give it options of its own, even if empty."
    searches = asked & {Capability.HOSTED_SEARCH, Capability.MANAGED_AGENTS} or at(options, form.tools_at)
    reads_document = form.cites_documents and "document" in request.modalities
    if Capability.CITATIONS in asked and request.messages and not (searches or reads_document):
        yield f"has nothing to cite. Citations need hosted_search{', or a document' if form.cites_documents else ''}."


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


def _applied(form: PortableForm, arguments: Json, options: Json) -> Json:
    """Returns the arguments with the options on top. A tool that gives a capability replaces the default for it."""
    result: Json = merged(arguments, {name: value for name, value in options.items() if name != REMOVE})
    if (theirs := at(options, form.tools_at)) is not None:
        covered = set(map(capability_of, objects(theirs))) - {None}
        ours = [tool for tool in objects(at(arguments, form.tools_at)) if capability_of(tool) not in covered]
        result = merged(result, nested(form.tools_at, [*ours, *theirs]))
    return result


def _conflicts(form: PortableForm, request: Request, rendered: Json, options: Json, place: str = "") -> Iterator[str]:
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
    for path in ("n", "config.candidate_count"):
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
            yield from _conflicts(form, request, rendered, body, " in extra_body")


def _is_set(options: Json, path: str) -> bool:
    *way, key = path.split(".")
    return isinstance(table := dig(options, *way), dict) and key in table


def arranged(messages: Sequence[Message], *, continues: bool) -> tuple[list[Message], list[str]]:
    """Returns the messages in the order that every API accepts, and what is wrong with them.

    Roles alternate, no text is blank, and outputs lead their message in the order of their calls. Each output has its
    tool's name, and each call an id of its own that any API takes. Outputs of calls that a provider holds stay.
    """
    result: list[Message] = []
    faults: list[str] = []
    taken: set[str] = set()
    asked: list[tuple[str, ToolCall]] = []
    every = ((each.role, part) for each in messages for part in each.parts)
    said = ((role, part) for role, part in every if not isinstance(part, Text) or part.text.strip())
    for role, group in itertools.groupby(said, key=lambda each: each[0]):
        parts = [part for _, part in group]
        if role == "assistant":
            calls = [(part.id, _with_fit_id(part, taken)) for part in parts if isinstance(part, ToolCall)]
            renamed, asked = (call for _, call in calls), calls
            parts = [next(renamed) if isinstance(part, ToolCall) else part for part in parts]
        elif result or not continues:
            parts = [*_outputs(asked, parts, faults), *(part for part in parts if not isinstance(part, ToolOutput))]
            asked = []
        result.append(Message.model_construct(role=role, parts=tuple(parts)))
    _outputs(asked, [], faults)
    if not result:
        faults.append("The request has no message that says anything.")
    elif result[-1].role == "assistant" and not asked:
        faults.append("The conversation ends with the assistant's message. Add the user's next one.")
    if result and result[0].tool_calls and not continues:
        faults.append("The conversation begins with a tool call. Put the user's message before it.")
    return result, faults


def _with_fit_id(call: ToolCall, taken: set[str]) -> ToolCall:
    """A new id depends only on what came before, so that a longer conversation keeps its cached prefix."""
    if call.id in taken or not ID_FOR_ALL.fullmatch(call.id):
        call = call.model_copy(update={"id": f"call_{digest([call.id, len(taken)])}"})
    taken.add(call.id)
    return call


def _outputs(asked: list[tuple[str, ToolCall]], parts: Sequence[Part], faults: list[str]) -> list[ToolOutput]:
    given, ordered = [part for part in parts if isinstance(part, ToolOutput)], []
    for known_as, call in asked:
        if output := next((each for each in given if each.call_id == known_as), None):
            given.remove(output)
            ordered.append(output.model_copy(update={"call_id": call.id, "name": call.name}))
        else:
            faults.append(f"The call {known_as!r:.60} of {call.name} has no output. Put one in the next message.")
    faults += [f"The output for {each.call_id!r:.60} answers no call of the message before it." for each in given]
    return ordered
