"""The transport beneath the tap, when the user names none: the one that an SDK would have built for itself.

Giving httpx2 a transport turns off its reading of HTTP_PROXY and NO_PROXY. So an ordinary client is built here,
and asked which of its transports a URL takes.
"""

import asyncio
import os
import socket
import threading
from typing import Any, Final

import httpx2

SDK_CLIENT_OPTIONS: Final[dict[str, Any]] = {"timeout": httpx2.Timeout(600, connect=5), "follow_redirects": True}
_SDK_LIMITS: Final = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)

NETWORK_OPTIONS: Final = ("verify", "cert", "trust_env", "http1", "http2", "limits", "proxy", "mounts")
"""The arguments of an httpx2 client that shape its transports."""

# As Anthropic's SDK does: a reply may be silent for minutes, and middleboxes drop idle connections.
_KEEPALIVE: Final = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPALIVE", 60), ("TCP_KEEPINTVL", 60), ("TCP_KEEPCNT", 5))
        if hasattr(socket, name)
    ),
]


class _Routes(httpx2.Client):
    def _init_transport(self, **options: Any) -> httpx2.BaseTransport:  # type: ignore[override]
        del options["transport"]
        return httpx2.HTTPTransport(socket_options=_KEEPALIVE, **options)


class _AsyncRoutes(httpx2.AsyncClient):
    def _init_transport(self, **options: Any) -> httpx2.AsyncBaseTransport:  # type: ignore[override]
        del options["transport"]
        return httpx2.AsyncHTTPTransport(socket_options=_KEEPALIVE, **options)


class Network(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Connections belong to one process and one event loop, so each of those gets its own pool."""

    def __init__(self, **options: Any) -> None:
        self._options: dict[str, Any] = {"limits": _SDK_LIMITS} | options
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._sync: _Routes | None = None
        self._async: dict[asyncio.AbstractEventLoop | None, _AsyncRoutes] = {}
        self._pid = os.getpid()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._pid != os.getpid():
            self._start_afresh()
        with self._lock:
            routes = self._sync = self._sync or _Routes(**self._options)
        return routes._transport_for_url(request.url).handle_request(request)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._pid != os.getpid():
            self._start_afresh()
        loop = running_loop()
        with self._lock:
            if loop not in self._async:
                self._async = {each: pool for each, pool in self._async.items() if not (each and each.is_closed())}
                self._async[loop] = _AsyncRoutes(**self._options)
            routes = self._async[loop]
        return await routes._transport_for_url(request.url).handle_async_request(request)

    def close(self) -> None:
        routes, self._sync = self._sync, None
        if routes is not None and self._pid == os.getpid():
            routes.close()

    async def aclose(self) -> None:
        if (routes := self._async.pop(running_loop(), None)) is not None:
            await routes.aclose()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:  # Trio.
        return None
