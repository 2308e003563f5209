"""A request in an API's own form, under a bundle: patched if that is on the same API, and translated if not.

`given` is the body on the wire or the arguments of the SDK's method, which may hold the SDK's objects.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Final

from pydantic.alias_generators import to_snake

from runfold.consumers.jobs.owners import creator_of
from runfold.ledger import Ledger
from runfold.producers.adapters import Route
from runfold.producers.adapters.portable.any_form import plain, without_reasoning
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.reply_writer import MADE_UP
from runfold.producers.adapters.portable.settings import settings_of
from runfold.producers.adapters.portable.transcript import Transcript
from runfold.producers.adapters.registry import conversation_form, portable_form
from runfold.producers.adapters.wire.shapes import Json, dig
from runfold.producers.recording.entry import OpenEntry
from runfold.rollout.bundles import Bundle
from runfold.rollout.portable.history import RunHistory
from runfold.rollout.portable.renderer import REMOVE, at, nested, options_of, render, settings, unsupported, used_by
from runfold.rollout.portable.request import Request, UnsupportedError, refusing
from runfold.rollout.targets import Target
from runfold.runtime.access import runtime_of
from runfold.schemas import Api, RunfoldError
from runfold.workflows import CannotResumeError

OWN_ID: Final = re.compile(rf"[a-z_]*{MADE_UP}((?:[0-9a-f]{{2}})+)")
_CONTRACT: Final = ("output_schema", "max_output_tokens")


def translated(api: str, given: Json, bundle: Bundle) -> Request:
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
        request = own.but(**fields, **transcript.fields(own.instructions))
    if reasons := unsupported(request, bundle.target):
        raise UnsupportedError(reasons)
    return request


def patched(
    given: Json, bundle: Bundle, *, is_body: bool = False, instructions: str | None = None, keeps_reasoning: bool = True
) -> Json:
    """Returns `given` with the bundle's model, instructions, options, schema and limit. If it has them, it is no copy.

    `instructions` are the application's, where `given` holds another bundle's. Signed reasoning is bound to its
    account, and Anthropic's to what came before it, so a conversation that began elsewhere or under other instructions
    cannot keep it. Raises `UnsupportedError`.
    """
    target, form = bundle.target, portable_form(bundle.target.api)
    with refusing():
        unchanged = given if is_body else form.unpacked(given)
        if instructions is None:
            instructions = application_instructions(form.instructions_in(unchanged), [bundle])
        result = form.saying(unchanged, bundle.instructions_for(instructions), is_body=is_body)
        if "model" in given and str(given["model"]).removeprefix("models/") != target.model.removeprefix("models/"):
            result = result | {"model": target.model}
        if not keeps_reasoning and (items := without_reasoning(result.get(form.key))) is not result.get(form.key):
            result = result | {form.key: items}
        for changes in _changes(given, bundle):
            if is_body and (names := form.outside_body(changes)):
                raise UnsupportedError([f"The option {name} is no part of a request's body." for name in names])
            result = _overlaid(result, form.body(changes) if is_body else changes)
    return given if result is unchanged else result


def application_instructions(said: str | None, bundles: Iterable[Bundle]) -> str | None:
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


def _changes(given: Json, bundle: Bundle) -> Iterator[Json]:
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
    options = options_of(own, bundle.target)
    yield from (nested(path, None) for path in options.pop(REMOVE, ()))
    yield options


def _overlaid(given: Json, changes: Json) -> Json:
    """Returns an application's arguments with these changes, or `given` itself if they change nothing.

    None removes a key, tools are added once, and a key keeps the spelling that it has: Google takes two.
    """
    result, spellings = dict(given), {to_snake(key): key for key in given}
    for name, value in changes.items():
        had = given.get(key := spellings.get(to_snake(name), name))
        if isinstance(value, dict) and (isinstance(had, dict) or any(each is None for each in value.values())):
            if dig(had, "type") == value.get("type", dig(had, "type")):  # Tables of two types have other keys.
                value = _overlaid(had, value) if isinstance(had, dict) else _overlaid({}, value) or had
        elif name == "tools" and had:
            value = [*had, *(tool for tool in value if tool not in had)]
        if value is None and had is not None:
            del result[key]
        elif value is not None:
            result[key] = value
    return given if result == given else result


def id_for(run_id: str, call_id: str) -> str:
    """Returns the end of a translated reply's id. The caller may name it in another run, so it says where it lies."""
    return f"{call_id} {run_id}".encode().hex()


def unchained(
    ledger: Ledger, entry: OpenEntry, api: str, body: Json, host: str | None, bundles: list[Bundle]
) -> Json | None:
    """Returns the body with the conversation in place of the id that it continues, unless `host` gave that reply.

    Returns None if the workflow and tenant have no such reply, or the ledger cannot say.
    """
    form, runtime, owner = portable_form(api), runtime_of(ledger), entry.owner
    reply_id = str(body.get(link := conversation_form(api).links[0]))
    if own := OWN_ID.fullmatch(reply_id):
        reply_id, _, run_id = bytes.fromhex(own[1]).decode(errors="replace").partition(" ")
    else:
        run_id = creator_of(runtime, Route(Api(api), target_id=reply_id), owner.workflow or "", owner.tenant) or ""
    try:
        run = runtime.view(run_id or owner.run_id)
    except (RunfoldError, TimeoutError):
        return None
    places = [place for place, call in enumerate(run.calls) if reply_id in (call.id, call.provider_object_id)]
    if not places or (run.workflow, run.tenant) != (owner.workflow, owner.tenant):
        return None
    if not own and run.calls[places[-1]].host == host:
        return body
    until_then = run.model_copy(update={"calls": run.calls[: places[-1] + 1]})
    try:
        earlier = RunHistory(runtime.tool_context, until_then).request
    except CannotResumeError as error:
        raise UnsupportedError([str(error)]) from None
    replaced = earlier.instructions in [bundle.instructions_for(None) for bundle in bundles]
    said = form.instructions_in(body) or (None if replaced else application_instructions(earlier.instructions, bundles))
    with refusing():
        request = Request(messages=earlier.messages).then(body.get(form.key) or []).but(instructions=said)
    rendered = form.body(render(request, Target(api=Api(api), model=str(body.get("model")))))
    kept = {name: value for name, value in body.items() if name != link}
    return kept | {name: rendered[name] for name in (form.key, form.instructions_at) if name in rendered}
