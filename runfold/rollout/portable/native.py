"""A request in an API's own form, under a bundle: patched if that is on the same API, and translated if not.

`given` is the body on the wire or the arguments of the SDK's method, which may hold the SDK's objects.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Final

from runfold.producers.adapters.portable.any_form import plain, without_reasoning
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.settings import settings_of
from runfold.producers.adapters.portable.transcript import Transcript
from runfold.producers.adapters.registry import conversation_form, portable_form
from runfold.producers.adapters.wire.shapes import Json
from runfold.rollout.portable.options import at, nested, overlaid, used_by
from runfold.rollout.portable.renderer import options_of, settings, unsupported
from runfold.rollout.portable.request import Request, UnsupportedError, refusing

if TYPE_CHECKING:
    from runfold.rollout.bundles import Bundle

_CONTRACT: Final = ("output_schema", "max_output_tokens")


def translated(api: str, given: Json, bundle: "Bundle") -> Request:
    """Returns the request for the bundle's target, with the application's tools. It need hold no conversation.

    Raises `UnsupportedError` if its meaning would change. What is harmless to leave out is in `left_behind`.
    """
    form, transcript = portable_form(api), Transcript()
    with refusing():
        body = form.body(given, plain)
        held = ("agent", *conversation_form(api).links)
        transcript.lost += [f"Only {api} holds what {name} names." for name in held if body.get(name)]
        form.read(transcript, body)
        fields = settings_of(form, body, transcript, with_controls=True)
        if transcript.lost:
            raise UnsupportedError(list(dict.fromkeys(transcript.lost)))
        own = bundle.request(instructions=transcript.opening)
        fields["capabilities"] |= own.capabilities & {Capability.PROMPT_CACHING}
        fields["capabilities"] |= used_by(portable_form(bundle.target.api), options_of(own, bundle.target))
        fields |= {name: value for name in _CONTRACT if (value := getattr(own, name))}
        request = own.but(
            **fields,
            instructions=transcript.instructions_after(own.instructions),
            messages=transcript.messages,
            left_behind=tuple(dict.fromkeys(transcript.left_behind)),
        )
    if reasons := unsupported(request, bundle.target):
        raise UnsupportedError(reasons)
    return request


def patched(
    given: Json,
    bundle: "Bundle",
    *,
    is_body: bool = False,
    instructions: str | None = None,
    keeps_reasoning: bool = True,
) -> Json:
    """Returns `given` with the bundle's model, instructions, options, schema and limit. If it has them, it is no copy.

    `instructions` are the application's, where `given` holds another bundle's. Signed reasoning is bound to its
    account, and Anthropic's to what came before it, so a conversation that began elsewhere or under other instructions
    cannot keep it. Raises `UnsupportedError`.
    """
    target, form = bundle.target, portable_form(bundle.target.api)
    if isinstance(given.get(form.key), Iterator):
        given = given | {form.key: list(given[form.key])}
    with refusing():
        result = given if is_body else form.unpacked(given)
        unchanged, said = result, form.instructions_in(result)
        own = application_instructions(said, [bundle]) if instructions is None else instructions
        if (wanted := bundle.instructions_for(own)) != said:
            result = form.with_instructions(result, said or "", wanted or "", is_body=is_body)
        if "model" in given and str(given["model"]).removeprefix("models/") != target.model.removeprefix("models/"):
            result = result | {"model": target.model}
        if not keeps_reasoning and (items := without_reasoning(result.get(form.key))) is not result.get(form.key):
            result = result | {form.key: items}
        for changes in _changes(given, bundle):
            if is_body and (names := form.outside_body(changes)):
                raise UnsupportedError([f"The option {name} is no part of a request's body." for name in names])
            result = overlaid(result, form.body(changes) if is_body else changes)
    return given if result is unchanged else result


def application_instructions(said: str | None, bundles: Iterable["Bundle"]) -> str | None:
    """Returns the instructions without what one of these bundles put around them in an earlier turn.

    Those that a bundle replaced cannot be told from its own, which are then returned.
    """
    for bundle in bundles:
        before, *others = around = (bundle.instructions_for("\0") or "").split("\0")
        if said and others:
            inner = said[len(before) :][: (len(said) - sum(map(len, around))) // len(others)]
            if inner != said and inner.join(around) == said:
                return inner
    return said


def _changes(given: Json, bundle: "Bundle") -> Iterator[Json]:
    """Yields what the bundle sets, as tables of the SDK's arguments in which None removes one."""
    if not (bundle.output_schema or bundle.max_output_tokens or bundle.target.options or bundle.own_rendering.options):
        return
    form, own = portable_form(bundle.target.api), bundle.request().but(tools=())
    rendered = settings(own, bundle.target)
    asked = form.body({name: each for name, each in given.items() if name not in (form.key, "tools")}, plain)
    had = settings_of(form, asked, Transcript(), with_controls=False)
    for field in _CONTRACT:
        if getattr(own, field) not in (None, had[field]):
            paths = [path for path, reserved in form.reserved.items() if reserved == field]
            yield from (nested(path, None) for path in paths)
            yield from (nested(path, at(rendered, path)) for path in paths)
    yield options_of(own, bundle.target)
