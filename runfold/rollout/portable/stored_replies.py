"""Continues, from the log, a reply that a caller names by its id, and that the request's address does not hold."""

import re
from typing import TYPE_CHECKING, Final

from runfold.consumers.jobs.owners import creator_of
from runfold.producers.adapters import Route
from runfold.producers.adapters.portable.reply_writer import MADE_UP
from runfold.producers.adapters.registry import conversation_form, portable_form
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.recording.entry import OpenEntry
from runfold.rollout.portable.history import RunHistory
from runfold.rollout.portable.native import application_instructions
from runfold.rollout.portable.renderer import render
from runfold.rollout.portable.request import Request, UnsupportedError, refusing
from runfold.rollout.targets import Target
from runfold.runtime.access import runtime_of
from runfold.schemas import Api, RunfoldError
from runfold.workflows import CannotResumeError

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.rollout.bundles import Bundle

OWN_ID: Final = re.compile(rf"[a-z_]*{MADE_UP}((?:[0-9a-f]{{2}})+)")


def id_for(run_id: str, call_id: str) -> str:
    """Returns the end of a translated reply's id. The caller may name it in another run, so it says where it lies."""
    return f"{call_id} {run_id}".encode().hex()


def unchained(
    ledger: "Ledger", entry: OpenEntry, api: str, body: Json, host: str | None, bundles: list["Bundle"]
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
    try:
        earlier = RunHistory(
            runtime.tool_context, run.model_copy(update={"calls": run.calls[: places[-1] + 1]})
        ).request
    except CannotResumeError as error:
        raise UnsupportedError([str(error)]) from None
    replaced = earlier.instructions in [bundle.instructions_for(None) for bundle in bundles]
    said = form.instructions_in(body) or (None if replaced else application_instructions(earlier.instructions, bundles))
    with refusing():
        request = Request(messages=earlier.messages).then(body.get(form.key) or []).but(instructions=said)
    rendered = form.body(render(request, Target(api=Api(api), model=str(body.get("model")))))
    kept = {name: value for name, value in body.items() if name != link}
    return kept | {name: rendered[name] for name in (form.key, form.instructions_at) if name in rendered}
