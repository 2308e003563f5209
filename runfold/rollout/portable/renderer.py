"""From a portable request to the arguments of an SDK's method, or to every reason why not."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from runfold.producers.adapters.portable.form import Capability, PortableForm
from runfold.producers.adapters.portable.parts import own_items
from runfold.producers.adapters.portable.transcript import MOVED
from runfold.producers.adapters.registry import portable_form
from runfold.producers.adapters.wire.shapes import Json, dig
from runfold.rollout.portable.options import applied, conflicts, foreign_option_faults, merged
from runfold.rollout.portable.request import Request, UnsupportedError
from runfold.rollout.portable.turns import arranged
from runfold.rollout.targets import Target
from runfold.schemas import Api


class Support(NamedTuple):
    modalities: frozenset[str]
    capabilities: frozenset[Capability]


def supported(api: Api | str) -> Support:
    """Returns what the API can express at all.

    Whether a model and an account have it is for `runfold verify` to show.
    """
    form = portable_form(Api(api))
    return Support(frozenset({"text", *form.media_types}), form.capabilities)


def unsupported(request: Request, target: Target) -> list[str]:
    """Returns every reason why this target cannot take the request."""
    form, options = portable_form(target.api), options_of(request, target)
    reasons = [f"{target.api} {each}" for each in (*_lacks(form, request, options), *form.limits(request, options))]
    rendered = form.arguments(request.model_copy(update={"messages": ()}), target.model)
    return list(dict.fromkeys([*reasons, *conflicts(form, request, rendered, options)]))


def caveats(request: Request, target: Target) -> list[str]:
    """Returns what is weaker on this target than the request or its recording was, and yet no reason to refuse."""
    if own_items(request.messages, target.api):
        request = request.but(messages=(), left_behind=[note for note in request.left_behind if note == MOVED])
    return [*request.left_behind, *portable_form(target.api).caveats(request)]


def render(request: Request, target: Target) -> dict[str, Any]:
    """Returns the arguments of the SDK's method. Raises `UnsupportedError`."""
    messages, faults = arranged(request.messages, continues=request.continues is not None)
    if not (items := own_items(request.messages, target.api)):
        return _rendered(request.model_copy(update={"messages": tuple(messages)}), target, faults)
    arguments, key = _rendered(request, target, faults, with_messages=False), portable_form(target.api).key
    return arguments | {key: [*arguments.get(key, ()), *items]}


def settings(request: Request, target: Target) -> Json:
    """Returns the arguments other than the conversation."""
    arguments = _rendered(request.model_copy(update={"messages": ()}), target, [])
    return {name: value for name, value in arguments.items() if name != portable_form(target.api).key}


def _rendered(request: Request, target: Target, faults: list[str], *, with_messages: bool = True) -> Json:
    if reasons := unsupported(request, target) + faults:
        raise UnsupportedError(reasons)
    form, said = portable_form(target.api), request if with_messages else request.model_copy(update={"messages": ()})
    return applied(form, copy.deepcopy(form.arguments(said, target.model)), options_of(request, target))


def options_of(request: Request, target: Target) -> Json:
    """Returns the target's options, with the request's on top."""
    form = portable_form(target.api)
    options: Json = merged(form.normalized(target.options), form.normalized(request.options.get(target.api, {})))
    return options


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
    yield from foreign_option_faults(request, form.api)
    if Capability.CITATIONS in asked and request.messages and not _can_cite(form, request, options):
        sources = "hosted_search, or a document" if form.cites_documents else "hosted_search"
        yield f"has nothing to cite. Citations need {sources}."


def _can_cite(form: PortableForm, request: Request, options: Json) -> bool:
    return bool(
        request.capabilities & {Capability.HOSTED_SEARCH, Capability.MANAGED_AGENTS}
        or dig(options, *form.tools_at.split("."))
        or (form.cites_documents and "document" in request.modalities)
    )
