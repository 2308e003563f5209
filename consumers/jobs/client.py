"""Sends runfold's own requests about a job, and records them in its run through the application's adapters."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Final
from urllib.parse import parse_qsl, quote, urlencode

import httpx2

from runfold.consumers.jobs.cursors import Cursor, request_of
from runfold.consumers.jobs.job import JOB_ROUTES, Job, JobRuntime
from runfold.consumers.retry_after import retry_after
from runfold.producers.adapters import route
from runfold.producers.providers import PROVIDERS
from runfold.producers.recording.entry import SystemEntry
from runfold.producers.recording.exchange import OPENING_EVENT, ExchangeRecorder
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.tap.http_libraries import RECORDED
from runfold.projections.store.terms import terms_in
from runfold.schemas import Ending, Entry, Purpose, RunfoldError
from runfold.schemas.terms import allows_content, strictest, terms_of
from runfold.upstreams import Upstream

_TIMEOUT: Final = httpx2.Timeout(30, connect=5)
_LONGEST_FETCH_S: Final = 120.0
_PEEKED_BYTES: Final = 1 << 20
PLAIN_PATH: Final = re.compile(r"(?:/(?!\.+(?:/|$))[\w.~%:@=-]+)+", re.ASCII)
_FIRST_EVENT: Final = re.compile(rb"data:[^\r\n]*[\r\n]")
_REPEATED_HEADERS: Final = (
    *("openai-beta", "api-revision", "anthropic-version", "anthropic-beta"),
    *("anthropic-workspace-id", "openai-organization", "openai-project"),  # Where the job lives.
)


class UnreachableError(RunfoldError):
    """No request can be made about this job."""


@dataclass(frozen=True)
class ProviderReply:
    status: int | None
    """None if no reply came."""
    retry_after: float
    state: str | None
    """The job's state, if the reply says that it has ended."""


def new_client() -> httpx2.AsyncClient:
    """Returns a client that follows no redirect, which would carry a key to a host that settings do not name."""
    return httpx2.AsyncClient(timeout=_TIMEOUT, follow_redirects=False, limits=httpx2.Limits(max_connections=None))


async def send(
    runtime: JobRuntime,
    client: httpx2.AsyncClient,
    job: Job,
    upstream: Upstream,
    purpose: Purpose,
    *,
    cursor: Cursor | None = None,
    actor: str | None = None,
) -> ProviderReply:
    """Polls, resumes or cancels a job. A resume needs a `cursor`, and is read until the job expires at the latest."""
    outgoing = _outgoing(job, upstream, purpose, cursor)
    url = upstream.url + f"{outgoing.path}?{outgoing.query}".removesuffix("?")
    request = client.build_request(outgoing.method, url, headers=outgoing.headers, extensions={RECORDED: True})
    sanitized = SanitizedRequest(outgoing)
    sanitized.json = await asyncio.to_thread(request_of, runtime, job)
    sanitized.request.errand, sanitized.request.actor, sanitized.request.credential = True, actor, upstream.name
    context, created = runtime.recorder.recorder_context, job.call.request
    entry = SystemEntry(context, job.run_id, _entry(runtime, job))
    observer = context.request_guard.observe_job(entry, sanitized, created) if created.hosted_policy else None
    exchange = ExchangeRecorder(entry, sanitized, lambda _: None, observer)
    exchange.hold = spend.follow(sanitized) if (spend := context.spend_guard) else None
    wait = 0.0
    try:
        async with asyncio.timeout(job.call.expires_at / 1e6 - time.time() if cursor else _LONGEST_FETCH_S):
            response = await client.send(request, stream=True)
            try:
                wait = retry_after(response.headers)
                exchange.answered(response.status_code, response.headers)
                await _read(response.aiter_bytes(), exchange, cursor if response.is_success else None)
            finally:
                await response.aclose()
    except (httpx2.HTTPError, TimeoutError) as error:
        exchange.end(Ending.BROKEN, error)
    finally:
        exchange.end(Ending.CLOSED)
    if exchange.stopped_by is not None:
        await asyncio.to_thread(runtime.recorder.recorder_context.on_stop, job.run_id)
    return ProviderReply(exchange.status, wait, exchange.turn.state if exchange.reported_end() else None)


async def _read(chunks: AsyncIterator[bytes], exchange: ExchangeRecorder, cursor: Cursor | None) -> None:
    if cursor is not None:
        start = b""
        async for chunk in chunks:
            start += chunk
            if _FIRST_EVENT.search(start) or len(start) > _PEEKED_BYTES:
                break
        if (first := _FIRST_EVENT.search(start)) and not OPENING_EVENT.search(first[0]):
            exchange.go_on_with(cursor.reader, cursor.text)
        exchange.feed(start)
    async for chunk in chunks:
        if exchange.ended:
            return
        exchange.feed(chunk)
    exchange.end(Ending.EOF)


def _entry(runtime: JobRuntime, job: Job) -> Entry:
    """Returns the request's entry. It keeps content only if every writer does, and if redacted only with a hook."""
    run, own = job.status.snapshot(), runtime.recorder.template
    terms = strictest([terms_of(own), terms_in(job.status.run.streams.values())])
    keeps = allows_content(terms, has_hook=runtime.recorder.recorder_context.redactor is not None)
    return Entry(
        workflow=run.workflow or own.workflow,
        tenant=run.tenant,
        consequential=run.consequential,
        capture="full" if keeps and job.status.evidence.entries else "metadata",
        service=own.service,
        release=own.release,
    )


def _outgoing(job: Job, upstream: Upstream, purpose: Purpose, cursor: Cursor | None) -> OutgoingRequest:
    """Builds the request. The path comes from the log, since APIs are mounted in many places. The host never does."""
    created = job.call.request
    collection, _, query = (created.path or "").partition("?")
    path = f"{collection.rstrip('/')}/{quote(job.object_id, safe='')}"
    options = {name: value for name, value in parse_qsl(query) if name == "api-version"}
    method = "POST" if purpose is Purpose.CANCEL else "GET"
    if purpose is Purpose.CANCEL:
        path += "/cancel"
    elif cursor is not None:
        options |= {"stream": "true", JOB_ROUTES[job.provider].cursor_parameter: cursor.value}
    found = route(method, path, query := urlencode(options))
    if not PLAIN_PATH.fullmatch(path) or (found.api, found.target_id) != (created.api, job.object_id):
        raise UnreachableError(f"The call's path and the id {job.object_id!r} do not name a job at the provider.")
    headers = headers_for(job, upstream, is_azure="api-version" in options)
    headers["accept"] = "text/event-stream" if cursor else "application/json"
    return OutgoingRequest(found, method, upstream.host, path, query, headers)


def headers_for(job: Job, upstream: Upstream, *, is_azure: bool) -> dict[str, str]:
    """Returns the headers that present the upstream's key, and that choose the version in which the job began."""
    created, key, provider = job.call.request, upstream.key or "", PROVIDERS[job.provider]
    if not (key.isascii() and key.isprintable()):
        raise UnreachableError(f"The key of the upstream {upstream.name} holds characters that no header can carry.")

    repeated = {name: created.headers.get(name, "") for name in _REPEATED_HEADERS}
    headers = {name: value for name, value in repeated.items() if value and value.isascii() and value.isprintable()}
    return {**provider.required_headers, **headers, **provider.auth_headers(key, is_azure=is_azure)}
