"""Passes one request to an upstream and its reply back, recording both."""

import asyncio
import contextlib
import dataclasses
import functools
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Final, TypeVar

import aiohttp
import anyio
import httpx2
from starlette.types import Receive, Scope, Send

from runfold.log.records import LogError
from runfold.producers.adapters import Route, route
from runfold.producers.adapters.registry import APIS
from runfold.producers.adapters.wire import eventstream
from runfold.producers.errors import HostedToolError, UnknownEventError
from runfold.producers.gateway import limits
from runfold.producers.gateway.bodies import BodyReservation, too_large
from runfold.producers.gateway.errors import GatewayError
from runfold.producers.gateway.redirects import Redirects, changes_origin, without_ticket
from runfold.producers.gateway.replies import ReplyFeed
from runfold.producers.gateway.threads import off_loop
from runfold.producers.gateway.upstream import Connections, Headers, end_to_end, next_chunk
from runfold.producers.recording.batches.exchanges import BatchCreation, BatchExchange
from runfold.producers.recording.batches.wire import created_by
from runfold.producers.recording.embeddings import sanitized_of
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.gateway_mark import mark_header
from runfold.producers.recording.headers import RunHeaders, encoded
from runfold.producers.recording.recorder import Recorder
from runfold.producers.recording.redirects import REDIRECTS, Redirect
from runfold.producers.recording.reply_gate import ReplyGate
from runfold.producers.recording.request import HOLD_HEADER, OutgoingRequest, SanitizedRequest, body_of
from runfold.producers.recording.serving import BUNDLE_HEADER, Attempt, Call, Destination
from runfold.producers.tap.batches import BatchFeed
from runfold.producers.tap.transport import begin_async, hold_other_async
from runfold.schemas import Ending, Purpose, RunfoldError
from runfold.schemas.names import InvalidNameError

Result = TypeVar("Result")
Enter = Callable[[RunHeaders], Awaitable[OpenEntry]]
"""Opens an entry for the caller, or raises a `GatewayError`."""

_INLINE_BYTES: Final = 16 << 10
_UPSTREAM_FAULTS: Final = (aiohttp.ClientError, TimeoutError, httpx2.DecodingError)
_NEVER_LEFT: Final = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)

REFUSALS: Final = (InvalidNameError, UnknownEventError, HostedToolError, LogError, GatewayError)


def refusal_of(error: Exception) -> GatewayError:
    """Returns what the client is told of an error, which is usually one of `REFUSALS`."""
    match error:
        case GatewayError():
            return error
        case InvalidNameError():
            return GatewayError(400, "invalid_header", str(error))
        case UnknownEventError():
            return GatewayError(422, "unknown_event", str(error))
        case HostedToolError():
            return GatewayError(422, "hosted_tool", str(error))
        case LogError():
            return GatewayError(503, "log_unavailable", "A consequential run needs the log, which is down.")
    return GatewayError(500, "internal_error", f"The reply could not be judged ({type(error).__name__}).")


def text_of(headers: Headers) -> dict[str, str]:
    joined: dict[str, str] = {}
    for name, value in ((name.decode("latin-1"), value.decode("latin-1")) for name, value in headers):
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    return joined


def _as_bytes(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in headers]


async def _of_rollout(status: int, step: Callable[..., Result], *arguments: object) -> Result:
    """Takes a rollout's step in a thread. Its error gets this status, which an SDK retries only if nothing was sent."""
    try:
        return await anyio.to_thread.run_sync(step, *arguments)
    except REFUSALS:
        raise
    except RunfoldError as error:
        raise GatewayError(status, "bundle_unavailable", str(error)) from error


class ProxiedRequest:
    """One request on its way through the gateway.

    `target` is what follows the upstream's name in the URL, as it was sent.
    """

    def __init__(self, upstream: str, origin: str, target: str, scope: Scope, receive: Receive, send: Send) -> None:
        target, self._ticket = without_ticket(target)
        self._upstream, self._origin, self._target = upstream, origin, target
        self._follows: Redirect | None = None
        self._receive, self._send = receive, send
        self.headers = text_of(scope["headers"])
        self._forwarded = end_to_end(scope["headers"])
        if changes_origin(self._ticket):  # The client would have dropped these, had it seen where it was sent.
            self._forwarded = [each for each in self._forwarded if each[0] not in (b"authorization", b"cookie")]
        path, _, query = target.partition("?")
        method, host = scope["method"], origin.partition("://")[2]
        self._outgoing = OutgoingRequest(
            route(method, path, query), method, host, path, query, text_of(self._forwarded)
        )
        if operation := self.headers.get("runfold-operation"):  # It is not forwarded, but tells equal requests apart.
            self._outgoing.headers = {**self._outgoing.headers, "runfold-operation": operation}
        if hold_id := self.headers.get(HOLD_HEADER):
            self._outgoing.headers = {**self._outgoing.headers, HOLD_HEADER: hold_id}
        self._ours: Headers = []
        self._has_started = self._is_sse = self._is_binary = self._client_left = False
        self._body_read = asyncio.Event()
        self._timed_out: GatewayError | None = None
        self.alongside: Callable[[], Awaitable[None]] | None = None
        """Work that starts when a call has been recorded and sent, and ends before its reply is passed on."""
        self.may_use_keys = False
        """Whether a rollout's bundle may spend the server's own keys for this caller."""
        self.has_rollout: Callable[[RunHeaders], bool] = lambda _: False
        """Only a hint, which saves sanitizing a request that a bundle then replaces."""
        self._attempt: Attempt | None = None

    async def run(self, recorder: Recorder, connections: Connections, enter: Enter) -> None:
        """Passes the request on, and its reply back.

        A client that leaves cancels the work, which closes the upstream.
        """
        work = asyncio.create_task(self._pass(recorder, connections, enter))
        watch = asyncio.create_task(self._until_client_leaves())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._client_left = watch.done()
            watch.cancel()
            work.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await work

    async def _until_client_leaves(self) -> None:
        await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass

    @property
    def route(self) -> Route:
        return self._outgoing.route

    async def _pass(self, recorder: Recorder, connections: Connections, enter: Enter) -> None:
        try:
            if recorder.playback:
                raise GatewayError(503, "playing_back", "With RUNFOLD_REPLAY the gateway passes nothing on. Unset it.")
            run_headers, header_error = self._run_headers()
            if (follows := connections.redirects.take(self._ticket)) is not None:
                self._follows, self._outgoing.route = follows, follows.route_of(self._outgoing.route)
            if not self._outgoing.route.is_read:
                await self._pass_other(recorder, connections, enter, run_headers)
            else:
                with connections.bodies.reservation() as reservation:
                    await self._pass_call(recorder, connections, enter, run_headers, header_error, reservation)
        except REFUSALS as error:
            await self.refuse(refusal_of(error))
        except _UPSTREAM_FAULTS as error:
            if not self._has_started:  # Else the connection is broken off, as the upstream's was.
                cause = f"The upstream {self._upstream} gave no usable reply ({type(error).__name__})."
                await self.refuse(self._timed_out or GatewayError(502, "upstream_unreachable", cause))
        except _ClientLeft:
            pass

    def _run_headers(self) -> tuple[RunHeaders, GatewayError | None]:
        """Returns the run's headers, and the error if one is malformed.

        A call with a malformed header is refused. If its run can be told, that is a failed call of the run.
        """
        try:
            return RunHeaders.of(self.headers), None
        except InvalidNameError as error:
            sound = {name: self.headers.get(name, "") for name in ("runfold-run", "runfold-tenant")}
            run_headers = RunHeaders.of(sound)
            if run_headers.run_id is None or not self._outgoing.route.is_read:
                raise
            for name in ("runfold-user", "runfold-session"):  # Or `forget` would not find the refused request.
                with contextlib.suppress(InvalidNameError):
                    run_headers = RunHeaders.of(more := sound | {name: self.headers.get(name, "")})
                    sound = more
            return run_headers, GatewayError(400, "invalid_header", str(error))

    @contextlib.asynccontextmanager
    async def _entered(self, recorder: Recorder, enter: Enter, run_headers: RunHeaders) -> AsyncIterator[OpenEntry]:
        """Yields the entry that admits the request.

        The entry is closed as soon as the request is recorded, so nothing stays open but the exchange itself.
        """
        earlier = self._follows.entry if self._follows else None
        entry = earlier or await enter(run_headers)
        self._ours = [(b"runfold-run", encoded(entry.owner.run_id).encode())]
        try:
            recorder.admit(self._outgoing, entry)
            yield entry
        finally:
            if earlier is None:
                recorder.leave(entry, None)

    def _mark(self, entry: OpenEntry) -> None:
        """Tells a tap that the request is recorded here."""
        if "runfold-run" in self.headers:
            self._ours.append(mark_header(entry.recorder_context, entry.owner.run_id))

    async def _pass_other(
        self, recorder: Recorder, connections: Connections, enter: Enter, run_headers: RunHeaders
    ) -> None:
        has_body = self.headers.get("content-length", "0") != "0" or "transfer-encoding" in self.headers
        if not has_body:
            self._body_read.set()
        if created_by(self._outgoing.method, self._outgoing.path or "", self._outgoing.headers):
            await self._pass_batch(recorder, connections, enter, run_headers)
            return
        upload = recorder.upload_for_batch(self._outgoing)

        async def body() -> AsyncIterator[bytes]:
            async for chunk in self._chunks(limits.FILE_UPLOAD_S):
                if upload is not None:
                    upload.sent(chunk)
                yield chunk

        async with contextlib.AsyncExitStack() as stack:
            answered, guards = None, False
            may_count = run_headers.terms.spend_cap is not None or recorder.counts_other(
                self._outgoing, None, for_anyone=True
            )
            if run_headers.run_id is not None or run_headers.consequential or may_count:
                entry = await stack.enter_async_context(self._entered(recorder, enter, run_headers))
                hold = await hold_other_async(recorder, self._outgoing, entry)
                answered = stack.enter_context(recorder.other(self._outgoing, entry, hold))
                guards = entry.entry.consequential
                self._mark(entry)
            response = await self._request(connections, body() if has_body else None)
            if answered is not None:
                answered(response.status, text_of(end_to_end(response.raw_headers)))
        async with response:
            if fetch := upload or recorder.fetch_of_batch(self._outgoing):
                await self._relay_batch(response, fetch, guards=guards)
                return
            await self._start(response.status, end_to_end(response.raw_headers))
            while chunk := await next_chunk(response):
                await self._write(chunk)
            await self._write(b"", is_last=True)

    async def _pass_batch(
        self, recorder: Recorder, connections: Connections, enter: Enter, run_headers: RunHeaders
    ) -> None:
        """Passes on a request that creates a batch. Its body is streamed, as it may be larger than any call's."""

        async def body(creation: BatchCreation) -> AsyncIterator[bytes]:
            async for chunk in self._chunks(limits.FILE_UPLOAD_S):
                creation.sent(chunk)
                yield chunk

        async with self._entered(recorder, enter, run_headers) as entry:
            hold = await hold_other_async(recorder, self._outgoing, entry)
            if (creation := recorder.begin_batch(self._outgoing, entry, hold)) is None:
                raise GatewayError(503, "shutting_down", "The gateway is shutting down.")
            creation.request.credential = self._upstream
            self._mark(entry)
            try:
                async with await self._request(connections, body(creation)) as response:
                    await self._relay_batch(response, creation)
            except BaseException as error:
                creation.end(Ending.BROKEN if isinstance(error, Exception) else self._why_given_up(), error)
                raise

    async def _relay_batch(
        self, response: aiohttp.ClientResponse, exchange: BatchExchange, *, guards: bool = False
    ) -> None:
        """Passes on a reply about a batch. Its last chunk waits until it is recorded, for the next request's sake.

        With `guards` that chunk never comes if the exchange has an error.
        """
        headers = end_to_end(response.raw_headers)
        feed, held = BatchFeed(exchange, response.status, text_of(headers)), b""
        await self._start(response.status, headers)
        while chunk := await next_chunk(response):
            await asyncio.to_thread(feed.read, chunk)
            await self._write(held)
            held = chunk
        await asyncio.to_thread(feed.read, None)
        if guards and exchange.error is not None:
            raise exchange.error
        await self._write(held, is_last=True)

    async def _pass_call(
        self,
        recorder: Recorder,
        connections: Connections,
        enter: Enter,
        run_headers: RunHeaders,
        refusal: GatewayError | None,
        reservation: BodyReservation,
    ) -> None:
        sanitized = None
        try:
            self._outgoing.body = await self._whole_body(reservation)
            if self.route.purpose is Purpose.CREATE and self.has_rollout(run_headers):
                await reservation.prepare(self._outgoing, body_of)  # Its bundle may send another, which is recorded.
            else:
                sanitized = await reservation.prepare(self._outgoing, self._sanitize)
        except GatewayError as unread:
            if unread.status != 413:  # It never was a whole request, and its SDK sends it again.
                raise
            self._outgoing.body, refusal = b"", unread.with_traceback(None)
            sanitized = self._sanitize(self._outgoing)
            sanitized.fault = refusal
        if refusal and run_headers.run_id is None and not run_headers.consequential:
            raise refusal
        async with self._entered(recorder, enter, run_headers) as entry:
            attempt = await self._first_attempt(entry) if not refusal else None
            if attempt is not None:
                sanitized = await self._take(attempt, reservation)
            sanitized = sanitized or await reservation.prepare(self._outgoing, self._sanitize)
            exchange = await self._begin(recorder, sanitized, entry)
            self._mark(entry)
        if refusal:  # The run must not read as its other calls do.
            exchange.answered(refusal.status, {"content-type": "application/json"})
            exchange.feed(refusal.body(None))
            exchange.end(Ending.EOF)
            raise refusal
        if attempt is None or attempt.reply is None:
            await self._exchange(connections, exchange)
            return
        while reply := attempt.reply:
            error = None
            reply.restart(exchange.turn.stream_id)
            try:
                await self._exchange(connections, exchange)
            except Exception as raised:
                error = raised
            if isinstance(rest := await _of_rollout(422, reply.end, error), bytes):
                await self._pass_filtered(reply, rest, is_last=True)
                return
            attempt, self._follows = rest, None
            exchange = await self._begin(recorder, await self._take(attempt, reservation), entry)

    async def _first_attempt(self, entry: OpenEntry) -> Attempt | None:
        call = Call(self._outgoing, Destination(self._origin), may_use_keys=self.may_use_keys)
        if self._follows:
            return self._follows.attempt and self._follows.attempt.redirected(call)
        return await _of_rollout(503, entry.serving.calls.first_attempt, entry, call) if entry.serving else None

    async def _take(self, attempt: Attempt, reservation: BodyReservation) -> SanitizedRequest:
        """Makes the attempt what is sent, and returns its record."""
        self._attempt = attempt
        self._ours = [each for each in self._ours if each[0] != BUNDLE_HEADER.encode()]
        self._ours.append((BUNDLE_HEADER.encode(), encoded(attempt.bundle).encode()))
        return await reservation.prepare(attempt.outgoing, self._sanitize)

    async def _begin(self, recorder: Recorder, sanitized: SanitizedRequest, entry: OpenEntry) -> ExchangeRecorder:
        sanitized.request.credential = (self._attempt and self._attempt.destination.upstream) or self._upstream
        return await begin_async(recorder, sanitized, entry, self._why_given_up)

    async def _exchange(self, connections: Connections, exchange: ExchangeRecorder) -> None:
        feed, alongside = ReplyFeed(exchange), self.alongside and asyncio.ensure_future(self.alongside())
        try:
            outgoing = self._attempt.outgoing if self._attempt else self._outgoing
            body = None if self._follows and outgoing.method == "GET" else outgoing.body or None
            async with await self._request(connections, body) as response:
                if alongside:
                    await alongside
                await self._relay(response, exchange, feed, connections.redirects)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                await feed.end(self._why_given_up())
            else:
                never_left = isinstance(error, _NEVER_LEFT)
                await feed.end(Ending.BROKEN, httpx2.ConnectError(str(error)) if never_left else error)
            raise

    def _sanitize(self, outgoing: OutgoingRequest) -> SanitizedRequest:
        return self._follows.sanitized_of(outgoing) if self._follows else sanitized_of(outgoing)

    def _why_given_up(self) -> Ending:
        return Ending.CLOSED if self._client_left else Ending.CANCELLED

    async def _relay(
        self, response: aiohttp.ClientResponse, exchange: ExchangeRecorder, feed: ReplyFeed, redirects: Redirects
    ) -> None:
        """Passes the reply on.

        An ordinary run gets each chunk as it came. A consequential one gets whole frames, once they are judged.
        """
        headers = end_to_end(response.raw_headers)
        named = text_of(headers)
        exchange.answered(response.status, named)
        exchange.idle_since = None  # A slow client has not abandoned its reply: the connection would tell.
        attempt = self._attempt
        if response.status in REDIRECTS and "location" in named and not (attempt and attempt.destination.upstream):
            headers = [each for each in headers if each[0] != b"location"]
            headers.append((b"location", self._location(named["location"], exchange, redirects).encode("latin-1")))
        self._is_sse = "event-stream" in named.get("content-type", "")
        self._is_binary = eventstream.CONTENT_TYPE in named.get("content-type", "")
        feed.expect(named)
        if attempt and attempt.reply:
            exchange.guards = True  # So the feed gives whole frames, decompressed.
            await self._filter(response, headers, exchange, feed, attempt.reply)
            return
        if not exchange.guards:
            await self._start(response.status, headers)
        elif "content-encoding" in named or self._is_sse or self._is_binary:
            headers = [each for each in headers if each[0] not in (b"content-encoding", b"content-length")]

        is_over = False
        while not is_over:
            chunk = await next_chunk(response)
            is_over = not chunk
            if chunk and not exchange.guards:
                async for _ in feed.read(chunk):
                    pass
                await feed.count(is_last=response.content.at_eof())
                await self._write(chunk)
                continue
            async for judged in feed.read(chunk):
                if not self._has_started:  # Until now, a refusal could still have its own status.
                    await self._start(response.status, headers)
                await feed.count()
                await self._write(judged)
            if exchange.error is not None:
                raise exchange.error
        if not self._has_started:
            await self._start(response.status, headers)
        await self._write(b"", is_last=True)

    async def _filter(
        self,
        response: aiohttp.ClientResponse,
        headers: Headers,
        exchange: ExchangeRecorder,
        feed: ReplyFeed,
        reply: ReplyGate[Attempt],
    ) -> None:
        named = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        await self._pass_filtered(reply, reply.begin(response.status, named))
        is_over = False
        while not is_over:
            is_over = not (chunk := await next_chunk(response))
            async for judged in feed.read(chunk):
                await feed.count()
                is_little = len(judged) < _INLINE_BYTES
                passed = reply.feed(judged) if is_little else await off_loop(functools.partial(reply.feed, judged))
                await self._pass_filtered(reply, passed)
            if exchange.error is not None:
                raise exchange.error
        await feed.count()

    async def _pass_filtered(self, reply: ReplyGate[Attempt], passed: bytes | None, *, is_last: bool = False) -> None:
        if passed is None:
            return
        if not self._has_started:
            status, headers = reply.head
            self._is_binary, self._is_sse = False, "event-stream" in dict(headers).get("content-type", "")
            await self._start(status, _as_bytes(headers))
        await self._write(passed, is_last=is_last)

    def _location(self, given: str, exchange: ExchangeRecorder, redirects: Redirects) -> str:
        """Returns a Location that leads back through the gateway, if there is one.

        A client that followed a redirect past the gateway would get a reply that nobody records or judges.
        """
        redirect, url = Redirect.of(self._outgoing, exchange), self._origin + self._target
        if self._attempt is not None:
            redirect = dataclasses.replace(Redirect.of(self._attempt.outgoing, exchange), attempt=self._attempt)
        ours = redirects.location(redirect, self._upstream, url, given, self._ticket)
        if ours is None and exchange.guards:
            cause = f"The upstream {self._upstream} redirects this call to a host that is no upstream."
            raise GatewayError(422, "redirected", f"{cause} Name that host in RUNFOLD_UPSTREAM_NAME_URL.")
        return ours or given

    async def _request(
        self, connections: Connections, body: bytes | AsyncIterator[bytes] | None
    ) -> aiohttp.ClientResponse:
        if (attempt := self._attempt) is not None:
            sent, headers = attempt.outgoing, end_to_end(_as_bytes(attempt.outgoing.headers.items()))
            return await connections.send(attempt.destination.origin, sent.method, sent.target, headers, body)
        return await connections.send(self._origin, self._outgoing.method, self._target, self._forwarded, body)

    async def _chunks(self, seconds: float) -> AsyncIterator[bytes]:
        """Yields the request's body, within a time limit. Only the time for which it waits for the client counts."""
        clock, left = asyncio.get_running_loop().time, seconds
        while not self._body_read.is_set():
            began = clock()
            try:
                async with asyncio.timeout(min(left, limits.UPLOAD_SILENCE_S)):
                    message = await self._receive()
            except TimeoutError:
                cause = f"This body may take {seconds:,} s to arrive, and pause for {limits.UPLOAD_SILENCE_S} s."
                # It is kept, because aiohttp raises an error of its own for it.
                self._timed_out = GatewayError(408, "request_timeout", cause)
                raise self._timed_out from None
            left -= clock() - began
            if message["type"] == "http.disconnect":
                raise _ClientLeft
            if not message.get("more_body"):
                self._body_read.set()
            yield message.get("body", b"")

    async def _whole_body(self, reservation: BodyReservation) -> bytes:
        declared = self.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() else 0
        if size > limits.MAX_BODY_BYTES:
            raise too_large()
        await reservation.grow_to(size)
        body = io.BytesIO()
        async for chunk in self._chunks(limits.CALL_UPLOAD_S):
            if body.tell() + len(chunk) > limits.MAX_BODY_BYTES:
                raise too_large()
            await reservation.grow_to(body.tell() + len(chunk))
            body.write(chunk)
        return body.getvalue()

    async def _start(self, status: int, headers: Headers) -> None:
        self._has_started = True
        if status in (204, 304):  # uvicorn would wait for a body of that length, and then drop the connection.
            headers = [each for each in headers if each[0] != b"content-length"]
        await self._send({"type": "http.response.start", "status": status, "headers": headers + self._ours})

    async def _write(self, chunk: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})

    async def refuse(self, refusal: GatewayError) -> None:
        api = self._outgoing.route.api
        if not self._has_started:
            body = refusal.body(api.partition(".")[0] if api else self._upstream)
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            headers += [(name.encode(), value.encode()) for name, value in refusal.headers.items()]
            await self._start(refusal.status, headers)
            await self._write(body, is_last=True)
        elif self._is_binary:
            await self._write(eventstream.exception("validationException", f"runfold: {refusal}"), is_last=True)
        elif api is not None and self._is_sse:
            await self._write(refusal.frame(api), is_last=APIS[api].error_event.is_raised)


class _ClientLeft(Exception):
    """The client left before its request was complete."""
