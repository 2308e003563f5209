"""Which headers cross the proxy, and the connection to an upstream."""

import asyncio
import io
import urllib.request
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Final
from urllib.parse import urlsplit

import aiohttp
import yarl

from runfold.producers.gateway import limits
from runfold.producers.gateway.bodies import BodyBudget
from runfold.producers.gateway.redirects import Redirects

Headers = list[tuple[bytes, bytes]]
UpstreamSocket = aiohttp.ClientWebSocketResponse

_ONE_HOP: Final = frozenset(
    {
        *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
        *(b"te", b"trailer", b"transfer-encoding", b"upgrade", b"expect", b"host"),
    }
)
_READABLE_ENCODINGS: Final = (b"gzip", b"deflate", b"identity")
_CONNECT_S: Final = 10
_SILENCE_S: Final = 3600
_MAX_HEADER_BYTES: Final = 65_536
_MAX_REFUSAL_BYTES: Final = 65_536
_WRITE_BYTES: Final = 1 << 20
"""A larger body is sent in pieces, so that the transport keeps no copy of it."""

_accepted_with: Final[ContextVar[Headers]] = ContextVar("runfold_accepted_with")


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Returns the headers that cross the proxy, with names in lower case and without runfold's own."""
    lowered = [(name.lower(), value) for name, value in headers]
    named = {each.strip().lower() for name, value in lowered if name == b"connection" for each in value.split(b",")}
    dropped = _ONE_HOP | named
    return [(name, value) for name, value in lowered if name not in dropped and not name.startswith(b"runfold-")]


def _offered(name: bytes, value: bytes) -> bytes:
    """Returns the value to forward. The upstream may compress only in ways that the adapters' side can undo."""
    if name != b"accept-encoding":
        return value
    kept = [each.strip() for each in value.split(b",") if each.partition(b";")[0].strip() in _READABLE_ENCODINGS]
    return b", ".join(kept) or b"identity"


async def next_chunk(response: aiohttp.ClientResponse) -> bytes:
    """Returns the next bytes of a reply, or none at the end.

    When a connection breaks, aiohttp raises at once and would drop what came just before.
    """
    try:
        return await response.content.readany()
    except aiohttp.ClientError:
        if rest := response.content._read_nowait(-1):
            return rest
        raise


class UpgradeRefusedError(Exception):
    """An upstream's answer to a WebSocket handshake that it did not accept."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        self.status, self.headers, self.body = status, headers, body


async def _check_upgrade(session: aiohttp.ClientSession, context: object, step: Any) -> None:
    response: aiohttp.ClientResponse = step.response
    if response.status == 101:
        _accepted_with.get().extend(response.raw_headers)
        return
    async with response:
        if response.status < 400:  # A client that followed a redirect would leave the gateway.
            raise aiohttp.ClientConnectionError
        body = b""
        while len(body) < _MAX_REFUSAL_BYTES and (chunk := await next_chunk(response)):
            body += chunk
        raise UpgradeRefusedError(response.status, list(response.raw_headers), body)


def _sent(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), _offered(name, value).decode("utf-8", "replace")) for name, value in headers]


def _new_session(traces: list[aiohttp.TraceConfig]) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S, sock_read=_SILENCE_S),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        read_bufsize=1 << 16,
        max_field_size=_MAX_HEADER_BYTES,
        trace_configs=traces,
    )


class Connections:
    """Sends requests to the upstreams, on one event loop.

    It follows no redirect, keeps no cookie, and sends a POST once.

    `origins` are those of the upstreams, by name.
    """

    def __init__(self, origins: Mapping[str, str] | None = None) -> None:
        self.redirects = Redirects(origins or {})
        self.bodies = BodyBudget()
        self._session: aiohttp.ClientSession | None = None
        self._socket_session: aiohttp.ClientSession | None = None
        self._proxies: dict[str, str | None] = {}

    async def send(
        self, origin: str, method: str, target: str, headers: Headers, body: bytes | AsyncIterator[bytes] | None
    ) -> aiohttp.ClientResponse:
        if self._session is None:
            self._session = _new_session([])
        return await self._session.request(
            method,
            yarl.URL(origin + target, encoded=True),
            headers=_sent(headers),
            data=io.BytesIO(body) if isinstance(body, bytes) and len(body) > _WRITE_BYTES else body,
            allow_redirects=False,
            proxy=self._proxy_for(origin),
        )

    async def open_socket(
        self, origin: str, target: str, headers: Headers, protocols: Collection[str]
    ) -> tuple[UpstreamSocket, Headers]:
        """Returns a WebSocket with the headers that accepted it, or raises `UpgradeRefusedError`."""
        if self._socket_session is None:
            trace = aiohttp.TraceConfig()  # `ws_connect` would follow a redirect, and drop a refusal's body.
            trace.on_request_redirect.append(_check_upgrade)
            trace.on_request_end.append(_check_upgrade)
            self._socket_session = _new_session([trace])
        given: Headers = []
        _accepted_with.set(given)
        async with asyncio.timeout(limits.HEAD_S):
            socket = await self._socket_session.ws_connect(
                yarl.URL(origin + target, encoded=True),
                headers=_sent(headers),
                protocols=protocols,
                proxy=self._proxy_for(origin),
                max_msg_size=limits.MAX_BODY_BYTES,
            )
        return socket, given

    def _proxy_for(self, origin: str) -> str | None:
        if origin not in self._proxies:  # aiohttp's own `trust_env` would also send credentials from ~/.netrc.
            parts, proxies = urlsplit(origin), urllib.request.getproxies()
            is_direct = urllib.request.proxy_bypass(parts.netloc)
            self._proxies[origin] = None if is_direct else proxies.get(parts.scheme) or proxies.get("all")
        return self._proxies[origin]

    async def close(self) -> None:
        for session in filter(None, (self._session, self._socket_session)):
            await session.close()
