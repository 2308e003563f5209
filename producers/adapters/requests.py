"""What a request says, as the spec of its API reads it: its route, its facts and the output that it asks for."""

import re
from dataclasses import replace
from urllib.parse import parse_qsl, unquote

from runfold.producers.adapters.output_schema.output import OutputFormat
from runfold.producers.adapters.registry import APIS, spec_of
from runfold.producers.adapters.request_body import Body
from runfold.producers.adapters.routes import Route, SessionPath, other_post
from runfold.producers.adapters.spec import SessionRoutes
from runfold.producers.adapters.wire.shapes import dig, label
from runfold.schemas import Purpose, Request


def route(method: str, path: str, query: str = "") -> Route:
    """Returns a request's route. Whatever is no model call has no `api`, and the purpose `embed` or `other`."""
    method, path = method.upper(), "/" + unquote(path).strip("/")
    found = _session_route(method, path, query)
    if found is None and method == "POST":
        found = other_post(path) or _create_route(path)
    return found or _job_route(method, path, query) or Route(harmless=method != "POST")


def _create_route(path: str) -> Route | None:
    for spec in APIS.values():
        for pattern in spec.create_paths:
            if match := pattern.search(path):
                found = match.groupdict()
                return Route(
                    spec.api,
                    Purpose.CREATE,
                    model=label(found.get("model")),
                    streamed=bool(found.get("streamed")),
                    compaction=bool(found.get("compaction")),
                )
    return None


def _job_route(method: str, path: str, query: str) -> Route | None:
    specs = {spec.jobs.collection: (spec.api, spec.jobs) for spec in APIS.values() if spec.jobs}
    stored = rf"/(?P<collection>{'|'.join(specs)})/(?!(?:input_tokens|compact)$)(?P<id>[^/:]+)(?P<cancel>[/:]cancel)?$"
    if not (match := re.search(stored, path)):
        return None
    (api, jobs), target_id = specs[match["collection"]], label(match["id"])
    if method == "POST" and match["cancel"]:
        return Route(api, Purpose.CANCEL, target_id=target_id)
    if method != "GET" or match["cancel"]:
        return None
    options = dict(parse_qsl(query))
    if options.get("stream", "").lower() not in ("true", "1") and options.get("alt") != "sse":
        return Route(api, Purpose.POLL, target_id=target_id, harmless=True)
    cursor = label(options.get(jobs.cursor_parameter))
    return Route(api, Purpose.RESUME, target_id=target_id, cursor=cursor, streamed=True, harmless=True)


def _session_route(method: str, path: str, query: str) -> Route | None:
    for spec in APIS.values():
        if spec.session and (match := spec.session.path.search(path)):
            if (asked := _session_path(spec.session, method, label(match["id"]), match["rest"] or "", query)) is None:
                return None
            streamed, harmless = asked.action == "stream", method == "GET"
            return Route(
                spec.api, asked.purpose, cursor=asked.cursor, streamed=streamed, harmless=harmless, session=asked
            )
    return None


def _session_path(
    routes: SessionRoutes, method: str, session_id: str | None, rest: str, query: str
) -> SessionPath | None:
    if session_id is None:
        return SessionPath("create") if method == "POST" else None
    if method != "GET":
        return SessionPath("send", session_id) if (method, rest) == ("POST", "/events") else None
    if not rest:
        return SessionPath("retrieve", session_id)
    if rest == routes.stream:
        return SessionPath("stream", session_id)
    return routes.read_list(session_id, rest, dict(parse_qsl(query)))


def describe(route: Route, body: Body) -> Request:
    """Returns the facts of a request that its route and its body give."""
    request = Request(
        purpose=route.purpose.value,
        model=route.model,
        streamed=route.streamed,
        target_id=route.target_id,
        cursor=route.cursor,
    )
    if route.api is None:
        return request
    spec = APIS[route.api]
    request.api, request.adapter_revision = str(spec.api), spec.revision
    if route.session is not None:
        request.target_id = route.session.session_id
        request.streamed |= dig(body, "stream") is True
        request.model = label(dig(body, "agent", "model")) or label(dig(body, "agent_id") or dig(body, "agent"))
    if route.purpose is not Purpose.CREATE or route.session is not None:
        request.state_owner, request.stored = "provider", True
        return request

    request.model = route.model or label(dig(body, "model")) or label(dig(body, "agent"))
    request.streamed = route.streamed or dig(body, "stream") is True
    request.background = dig(body, "background") is True
    if dig(body, "generate") is False or dig(body, "prompt_cache_options", "prewarm") is True:
        request.warm_up = True
    spec.describe(request, route, body)
    if request.continues or dig(body, "thread", "type") == "create":
        request.state_owner = "provider"
    return request


def continuation_token(api: str | None, body: Body) -> str | None:
    """Returns the token, if the request continues a reply that it does not hold. It is "" where none is needed."""
    token = spec.continuation_token(body) if (spec := spec_of(api)) else None
    return token if isinstance(token, str) else None


def requested_output(api: str | None, body: Body) -> OutputFormat | None:
    """Returns the structured output that a request asks for, if any."""
    wanted = spec.output_format(body) if (spec := spec_of(api)) else None
    if wanted is None or continuation_token(api, body) is None:
        return wanted
    return replace(wanted, lead=None, is_rest=True)
