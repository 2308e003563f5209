"""Digests of what a request gives the model, which are the same for every API, model and sampling option.

By these the fold tells a retry, a fallback or a hedge from an unrelated call, without reading content. What `pieces.py`
does not recognise is digested as it is, so two inputs that differ never pass for one.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, Final

from runfold.producers.adapters.pieces import ASSISTANT, as_bytes, ends_input, pieces_of
from runfold.producers.adapters.registry import spec_of
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.requests import requested_output
from runfold.producers.adapters.wire.shapes import dig, label, objects
from runfold.schemas import Purpose, Request

EARLIER_INPUTS: Final = 8

_SETTING: Final = ("prompt", "cachedContent", "cached_content", "documents", "container", "agent", "environment")
"""Beside the conversation, these too say what the model works on."""


def describe_input(request: Request, body: Body, raw: bytes) -> None:
    """Sets the request's digests. `raw` stands in for a body in which no conversation is found."""
    is_create = request.purpose == Purpose.CREATE
    spec = spec_of(request.api)
    pieces = list(pieces_of(body, spec.input_fields)) if body and spec and not spec.session and is_create else []
    if not pieces:
        raw += (request.model or "").encode() if ":prompt/" in (request.model or "") else b""
        request.input_digest = hashlib.sha256(raw if is_create else repr(request.target_id).encode()).hexdigest()[:32]
        return
    is_compaction = (request.path or "").partition("?")[0].endswith("/compact")
    setting = [request.continues, is_compaction, *filter(None, (dig(body, name) for name in _SETTING))]
    if ":prompt/" in (request.model or ""):  # Bedrock names a stored prompt in place of the model.
        setting += [request.model, dig(body, "promptVariables")]
    digest = hashlib.sha256(as_bytes(setting))
    points: list[str] = []
    for place, (role, kind, value, _) in enumerate(pieces, 1):
        data = as_bytes(value)
        digest.update(f"{role}/{kind}/{len(data)}/".encode("utf-8", "replace") + data)
        if place < len(pieces) and ends_input(role, pieces[place][0]):
            points.append(digest.hexdigest()[:32])
    request.input_digest, request.earlier_inputs = digest.hexdigest()[:32], points[-EARLIER_INPUTS:]
    request.prefilled = pieces[-1][0] == ASSISTANT
    request.conversation = label(dig(body, "conversation")) or label(dig(body, "conversation", "id"))
    if task := _task(request.api, body):
        request.output_digest = hashlib.sha256(as_bytes(task)).hexdigest()[:32]


def _task(api: str | None, body: Body) -> list[Any]:
    """Returns what tells two tasks on one conversation apart: the fields or tool asked for, and the files to use."""
    offer = spec.tool_fields(body) if (spec := spec_of(api)) else body
    choice, tools = dig(offer, "tool_choice"), objects(dig(offer, "tools"))
    forced = dig(choice, "name") or dig(choice, "function", "name")
    wanted = requested_output(api, body)
    schemas = [wanted.schema] if wanted else []
    for tool in (dig(each, "function") or each for each in tools):
        if forced and dig(tool, "name") == forced:
            schemas.append(dig(tool, "parameters") or dig(tool, "input_schema"))
    fields = [sorted(found) for schema in schemas if isinstance(found := dig(schema, "properties"), Mapping)]
    files = (dig(each, "container", "file_ids") or dig(each, "vector_store_ids") for each in tools)
    return [*(filter(None, fields) if any(fields) else filter(None, [forced])), *filter(None, files)]
