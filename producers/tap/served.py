"""Sends a bundle's attempts at a call through the tap, and makes one response of them for the application."""

import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from contextvars import ContextVar
from typing import Any, Final

import anyio
import httpx2

from runfold.producers.adapters import route
from runfold.producers.recording.request import OutgoingRequest
from runfold.producers.recording.serving import Attempt, Call, Destination, without
from runfold.producers.tap.boto_bodies import Chunks
from runfold.producers.tap.http_libraries import library_of, stream_type
from runfold.producers.tap.network import Network
from runfold.producers.tap.retrying_sdks import response_type
from runfold.schemas import RunfoldError

ON_BEGIN: Final = "runfold_on_begin"
"""The extension that the tap calls with the id of the exchange which it has begun for an attempt's request."""
_TRIES: Final = 3
_TIMEOUT_S: Final = 600
"""Both as the SDKs have them."""
_OF_THE_RUN: Final = tuple(f"runfold-{each}" for each in ("session", "user", "labels", "order", "operation", "hold"))
_NETWORK: Final = Network()

is_building: Final = ContextVar("runfold_is_building", default=False)
"""While it is set, a tap sends nothing, and raises `BuiltRequest`."""


class BuiltRequest(BaseException):
    """Takes the request that an SDK has built and signed out of it. An `Exception` would be retried."""

    def __init__(self, request: Any, transport: Any) -> None:
        self.request, self.transport = request, transport


def built_by(method: Callable[[], Any], upstream: str, *, is_async: bool) -> tuple[OutgoingRequest, Destination]:
    """Returns the request that a tapped client's method would send. If it `is_async`, call this in anyio's thread."""

    async def begin() -> None:
        is_building.set(True)
        try:
            await anext(aiter(await method()))  # Google's streams send nothing until they are read.
        except BuiltRequest as built:
            found.append(built)

    found: list[BuiltRequest] = []
    token = is_building.set(True)
    try:
        anyio.from_thread.run(begin) if is_async else next(iter(method()))
    except BuiltRequest as built:
        found.append(built)
    finally:
        is_building.reset(token)
    if not found:
        raise RunfoldError(f"Your client for the upstream {upstream} is not tapped. Give it ledger.http_client().")
    request = found[0].request
    outgoing = outgoing_of(request)
    outgoing.body = request.read()
    origin = f"{request.url.scheme}://{outgoing.host}"
    return outgoing, Destination(origin, found[0].transport, library_of(request), upstream)


def outgoing_of(request: Any) -> OutgoingRequest:
    path, _, query = request.url.raw_path.decode("ascii").partition("?")
    found, host = route(request.method, path, query), request.url.netloc.decode("ascii")
    return OutgoingRequest(found, request.method, host, path, query, dict(request.headers.items()))


def send_again(call: Call, tapped: Callable[[Any], Any], run_headers: Callable[[], dict[str, str]]) -> None:
    """Sends a call again for another run, as an SDK would, and reads the reply. `tapped` puts a tap on a transport.

    The caller may close its own connections meanwhile, so others are used where they can be.
    """
    outgoing, transport, library = call.outgoing, call.destination.transport, call.destination.library or httpx2
    if isinstance(transport, Network) or not hasattr(transport, "handle_request"):
        transport = (transport if isinstance(transport, Network) else _NETWORK).spare
    headers = without(outgoing.headers, *_OF_THE_RUN)
    if "runfold-run" in outgoing.headers:
        headers |= {name.lower(): value for name, value in run_headers().items()}
    client = library.Client(transport=tapped(transport), follow_redirects=True, timeout=_TIMEOUT_S, trust_env=False)
    for number in range(_TRIES):
        time.sleep(number / 2)
        sent = _encoded({**headers, "x-stainless-retry-count": str(number)}.items())
        with contextlib.suppress(library.TransportError, httpx2.TransportError):
            reply = client.post(call.destination.origin + outgoing.target, headers=sent, content=outgoing.body)
            if reply.status_code < 500 and reply.status_code not in (408, 409, 429):
                return


def _encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[str, bytes]]:
    return [(name, value.encode(errors="replace")) for name, value in headers]


Send = Callable[[Attempt, Any], Any]


def respond(request: Any, attempt: Attempt, send: Send) -> Any:
    """Returns the response to the application's request. `send` records and sends an attempt's."""
    if attempt.reply is None:
        return send(attempt, _request_for(request, attempt))
    attempts = _Attempts(request, attempt)
    pieces = attempts.pieces(send)
    first = next(pieces)
    return attempts.response(lambda: itertools.chain([first], pieces), pieces.close)


async def arespond(request: Any, attempt: Attempt, send: Callable[[Attempt, Any], Awaitable[Any]]) -> Any:
    if attempt.reply is None:
        return await send(attempt, _request_for(request, attempt))
    attempts = _Attempts(request, attempt)
    pieces = attempts.apieces(send)
    first = await anext(pieces)

    async def body() -> AsyncGenerator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    return attempts.response(body, pieces.aclose)


def _request_for(request: Any, attempt: Attempt) -> Any:
    """Returns the attempt's request. Of the caller's extensions, only the timeout is meant for another address."""
    outgoing, (origin, _, library, upstream) = attempt.outgoing, attempt.destination
    extensions = {name: value for name, value in request.extensions.items() if not upstream or name == "timeout"}
    extensions[ON_BEGIN] = attempt.reply and attempt.reply.restart
    url, headers = origin + outgoing.target, _encoded(outgoing.headers.items())
    return library.Request(outgoing.method, url, headers=headers, content=outgoing.body, extensions=extensions)


class _Attempts:
    """Its pieces are what the application may have. Another attempt can follow only until the first of them."""

    def __init__(self, request: Any, attempt: Attempt) -> None:
        self._request, self._attempt = request, attempt

    def pieces(self, send: Send) -> Generator[bytes]:
        while reply := self._attempt.reply:
            sent, error = _request_for(self._request, self._attempt), None
            try:
                with contextlib.closing(send(self._attempt, sent)) as response:
                    if (passed := reply.begin(response.status_code, response.headers.multi_items())) is not None:
                        yield passed
                    for chunk in response.iter_bytes():
                        if (passed := reply.feed(chunk)) is not None:
                            yield passed
            except Exception as raised:
                error = raised
            if isinstance(rest := reply.end(error), bytes):
                yield rest
                return
            self._attempt = rest

    async def apieces(self, send: Callable[[Attempt, Any], Awaitable[Any]]) -> AsyncGenerator[bytes]:
        while reply := self._attempt.reply:
            sent, error = _request_for(self._request, self._attempt), None
            try:
                async with contextlib.aclosing(await send(self._attempt, sent)) as response:
                    if (passed := reply.begin(response.status_code, response.headers.multi_items())) is not None:
                        yield passed
                    async for chunk in response.aiter_bytes():
                        if (passed := reply.feed(chunk)) is not None:
                            yield passed
            except Exception as raised:
                error = raised
            rest = await anyio.to_thread.run_sync(reply.end, error)
            if isinstance(rest, bytes):
                yield rest
                return
            self._attempt = rest

    def response(self, body: Callable[[], Any], close: Callable[[], Any]) -> Any:
        assert self._attempt.reply is not None
        status, headers = self._attempt.reply.head
        stream = stream_type(Chunks, library_of(self._request))(body, close)
        return response_type(self._request)(status, headers=_encoded(headers), stream=stream)
