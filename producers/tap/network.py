"""The transport beneath the tap, when the user names none: the one that an SDK would have built for itself.

Giving httpx2 a transport turns off its reading of HTTP_PROXY and NO_PROXY. So an ordinary client is built here,
and asked which of its transports a URL takes.
"""

import asyncio
import functools
import os
import socket
import threading
from typing import Any, Final

import httpx2

from runfold.producers.tap.http_libraries import library_of, transport_for, with_socket_options

_SDK_LIMITS: Final = {"max_connections": 1000, "max_keepalive_connections": 100}

NETWORK_OPTIONS: Final = ("verify", "cert", "trust_env", "http1", "http2", "limits", "proxy", "mounts")
"""The arguments of an httpx2 client that shape its transports."""

# As Anthropic's SDK does: a reply may be silent for minutes, and middleboxes drop idle connections.
_KEEPALIVE: Final = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPALIVE", 60), ("TCP_KEEPINTVL", 60), ("TCP_KEEPCNT", 5))
        if hasattr(socket, name)
    ),
)


class Network(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Sends requests as an SDK's own client would.

    Connections belong to one process, one event loop and one library, so each of those gets its own pool.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._sync: dict[object, httpx2.Client] = {}
        self._async: dict[asyncio.AbstractEventLoop | None, dict[object, httpx2.AsyncClient]] = {}
        self._pid = os.getpid()

    @functools.cached_property
    def spare(self) -> "Network":
        """One like it, with connections of its own."""
        return Network(**self._options)

    def _client(self, library: Any, client: type, transport: type) -> Any:
        keeping_alive = with_socket_options(client, transport, _KEEPALIVE)
        return keeping_alive(**{"limits": library.Limits(**_SDK_LIMITS)} | self._options)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._pid != os.getpid():
            self._start_afresh()
        library = library_of(request)
        with self._lock:
            if (routes := self._sync.get(library)) is None:
                routes = self._sync[library] = self._client(library, library.Client, library.HTTPTransport)
        transport: httpx2.BaseTransport = transport_for(routes, request.url)
        return transport.handle_request(request)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._pid != os.getpid():
            self._start_afresh()
        library, loop = library_of(request), running_loop()
        with self._lock:
            if loop not in self._async:
                self._async = {each: pool for each, pool in self._async.items() if not (each and each.is_closed())}
            pools = self._async.setdefault(loop, {})
            if (routes := pools.get(library)) is None:
                routes = pools[library] = self._client(library, library.AsyncClient, library.AsyncHTTPTransport)
        transport: httpx2.AsyncBaseTransport = transport_for(routes, request.url)
        return await transport.handle_async_request(request)

    def close(self) -> None:
        pools, self._sync = self._sync, {}
        for routes in pools.values() if self._pid == os.getpid() else ():
            routes.close()

    async def aclose(self) -> None:
        for routes in self._async.pop(running_loop(), {}).values():
            await routes.aclose()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:  # Trio.
        return None
