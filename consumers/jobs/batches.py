"""Sends runfold's own requests about a batch: a poll and then the downloads, or a cancel."""

import asyncio
from typing import Final
from urllib.parse import parse_qsl, urlencode

import httpx2

from runfold.consumers.jobs.client import PLAIN_PATH, ProviderReply, UnreachableError, headers_for
from runfold.consumers.jobs.job import Job, JobRuntime
from runfold.consumers.jobs.stored_batches import known_batch
from runfold.consumers.retry_after import retry_after
from runfold.producers.adapters import Route
from runfold.producers.recording.batches.exchanges import BatchFetch
from runfold.producers.recording.request import OutgoingRequest
from runfold.producers.tap.http_libraries import RECORDED
from runfold.schemas import Ending, Purpose
from runfold.schemas.vocabulary import BatchApi
from runfold.upstreams import Upstream

_LONGEST_FETCH_S: Final = 3600.0


async def send_about_batch(
    runtime: JobRuntime,
    client: httpx2.AsyncClient,
    job: Job,
    upstream: Upstream,
    purpose: Purpose,
    *,
    actor: str | None = None,
) -> ProviderReply:
    """Cancels a batch, or else polls it and reads whatever results nobody has read."""
    batch = known_batch(job.status, job.call)
    progress, paths = batch.progress, batch.paths

    async def fetch(method: str, path: str) -> ProviderReply:
        outgoing = _outgoing(job, upstream, method, path)
        exchange = BatchFetch(runtime.recorder.batches, outgoing, batch, actor)
        return await _fetch(client, upstream, outgoing, exchange)

    if purpose is Purpose.CANCEL:
        reply = await fetch("POST", paths.cancel)
    else:
        reply = ProviderReply(None, 0, None) if progress.latest.ending else await fetch("GET", paths.status)
        for source in progress.unread:
            if not reply.retry_after:
                reply = await fetch("GET", paths.results(progress.latest.sources[source]))
    ended = progress.outcome()
    return ProviderReply(reply.status, reply.retry_after, ended[0] if ended else None)


def _outgoing(job: Job, upstream: Upstream, method: str, path: str) -> OutgoingRequest:
    created = job.call.request
    if not PLAIN_PATH.fullmatch(path):
        raise UnreachableError(f"The path {path!r} does not name a batch or its results at the provider.")
    options = {
        name: value for name, value in parse_qsl((created.path or "").partition("?")[2]) if name == "api-version"
    }
    headers = headers_for(job, upstream, is_azure=bool(options))
    if created.api == BatchApi.GEMINI and path.endswith(":download"):
        options["alt"] = "media"
    return OutgoingRequest(Route(), method, upstream.host, path, urlencode(options), headers)


async def _fetch(
    client: httpx2.AsyncClient, upstream: Upstream, outgoing: OutgoingRequest, exchange: BatchFetch
) -> ProviderReply:
    url = upstream.url + f"{outgoing.path}?{outgoing.query}".removesuffix("?")
    request = client.build_request(outgoing.method, url, headers=outgoing.headers, extensions={RECORDED: True})
    status, wait = None, 0.0
    try:
        async with asyncio.timeout(_LONGEST_FETCH_S):
            response = await client.send(request, stream=True)
            if (following := response.next_request) and _stays_at(request.url, following.url):
                await response.aclose()  # Google redirects its downloads.
                response = await client.send(following, stream=True)
            try:
                status, wait = response.status_code, retry_after(response.headers)
                exchange.answered(status, response.headers)
                async for chunk in response.aiter_bytes():
                    exchange.feed(chunk)
            finally:
                await response.aclose()
        await asyncio.to_thread(exchange.end, Ending.EOF)
    except (httpx2.HTTPError, TimeoutError) as error:
        exchange.end(Ending.BROKEN, error)
    finally:
        exchange.stop.set()
        exchange.end(Ending.CLOSED)
    return ProviderReply(status, wait, None)


def _stays_at(first: httpx2.URL, second: httpx2.URL) -> bool:
    return (first.scheme, first.netloc) == (second.scheme, second.netloc)
