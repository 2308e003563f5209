"""A connection to an MCP server, for any thread. It connects when it is needed, and never sends a call twice."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import Any, Final, TypeVar, cast

import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.types import RequestParamsMeta

from runfold.producers.recording.withholding import masked_in, secrets_in_use
from runfold.workflows.mcp.address import Address
from runfold.workflows.mcp.http_client import SingleSendClient
from runfold.workflows.mcp.results import Json, McpError, NotSentError

_Result = TypeVar("_Result")

CONNECT_TIMEOUT_S: Final = 60.0
MAX_PAGES: Final = 100
MAX_EVENT_BYTES: Final = 32 << 20
_CLOSE_TIMEOUT_S: Final = 10.0

_open: Final[set["_Loop"]] = set()
"""A forked child keeps its parent's here. If they were collected, they would close pipes that the parent polls."""


class Connection:
    """Every method blocks. Each process that uses it has its own session, and over stdio its own server."""

    def __init__(self, address: Address) -> None:
        self._address, self._is_closed = address, False
        self._loops: dict[int, _Loop] = {}

    def _run(self, work: Callable[["_Loop"], Coroutine[Any, Any, _Result]]) -> _Result:
        if self._is_closed:
            raise NotSentError(f"The connection to {self._address} is closed.")
        loop = self._loops.get(os.getpid()) or self._loops.setdefault(os.getpid(), _Loop(self._address))
        return loop.run(work)

    def masked(self, value: Any) -> Any:
        """Returns JSON from the server without its credentials, or the secret arguments of the tool in use."""
        return masked_in(self._address.masked(value), secrets_in_use())

    def list_tools(self, timeout: float) -> dict[str, Json]:
        """Returns the server's tools as they are now, by name. Raises NotSentError."""
        return self._run(lambda loop: loop.listing(timeout))[1]

    def call(
        self,
        tool: str,
        arguments: Json,
        deadline: float,
        *,
        meta: Json | None = None,
        accept: Callable[[Mapping[str, Json]], object] | None = None,
    ) -> Json:
        """Sends one call, before a `time.time()` deadline or never. Its result is not masked. Raises McpError.

        `accept` is first given a new listing from the session that will carry the call, and may raise. That also
        finds a server that has gone while the call can still be held back.
        """
        return self._run(lambda loop: loop.call(tool, arguments, deadline, meta, accept))

    def close(self) -> None:
        self._is_closed = True
        if loop := self._loops.get(os.getpid()):
            loop.close()

    def reopen(self) -> None:
        if self._is_closed:
            self._loops.pop(os.getpid(), None)
            self._is_closed = False


class _Session:
    """One handshake's life. A task of its own holds the client, which must be left in the task that entered it."""

    def __init__(self, address: Address) -> None:
        self._address, self._done, self._ready = address, asyncio.Event(), asyncio.Event()
        self._client: Client | None = None
        self._failure, self._status = "It was closed", 0
        self.users, self._is_retired = 0, False
        self.task = asyncio.create_task(self._hold())

    @property
    def is_usable(self) -> bool:
        return not (self._is_retired or self.task.done())

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    async def _hold(self) -> None:
        try:
            async with (
                asyncio.timeout(CONNECT_TIMEOUT_S) as limit,
                _transport(self._address, self._note_status) as transport,
                Client(transport, cache=None, validate_tool_results=False) as self._client,
            ):
                limit.reschedule(None)
                self._ready.set()
                await self._done.wait()
        except Exception as error:
            is_refused = self._status >= 400 and not isinstance(error, TimeoutError)
            self._failure = f"It answered HTTP {self._status}" if is_refused else _described(error)
        finally:
            self._client = None
            self._ready.set()

    async def _note_status(self, response: httpx2.Response) -> None:
        """Keeps the status, since the package's own error does not tell a 401 from a 500."""
        if response.request.method == "POST":
            self._status = response.status_code

    async def client(self) -> Client:
        await self._ready.wait()
        if self._client is None:
            raise McpError(self._failure)
        return self._client

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if self._is_retired:
                self.retire()

    def retire(self) -> None:
        """Ends the session once its calls have: to stop a server in mid-call would leave a write in doubt."""
        self._is_retired = True
        if not self.users:
            self.end()

    def end(self) -> None:
        self._done.set()
        if not self._ready.is_set():
            self.task.cancel()


class _Loop:
    """The thread on which one process's sessions live."""

    def __init__(self, address: Address) -> None:
        self._address, self._pid, self._lock = address, os.getpid(), threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="runfold-mcp", daemon=True)
        self._sessions: list[_Session] = []
        self._closing, self._is_closed = asyncio.Event(), False

    def run(self, work: Callable[["_Loop"], Coroutine[Any, Any, _Result]]) -> _Result:
        with self._lock:
            if self._is_closed:
                raise NotSentError(f"The connection to {self._address} is closed.")
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                _open.add(self)
                self._thread.start()
            # In an empty context, as a session outlives the run that first needed it.
            future = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work(self), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise McpError(f"The connection to {self._address} was closed.") from None
        finally:
            future.cancel()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: cast(asyncio.AbstractEventLoop, self._loop)) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closing.wait()
        for session in self._sessions:
            session.end()
        if self._sessions:
            await asyncio.wait([session.task for session in self._sessions], timeout=_CLOSE_TIMEOUT_S)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            if self._loop and not self._is_closed:
                self._loop.call_soon_threadsafe(self._closing.set)
            self._is_closed = True
        if self._loop:
            self._thread.join(2 * _CLOSE_TIMEOUT_S)
        _open.discard(self)

    def _session(self) -> _Session:
        if self._closing.is_set():
            raise NotSentError(f"The connection to {self._address} is closed.")
        if not (self._sessions and self._sessions[-1].is_usable):
            self._sessions = [*(each for each in self._sessions if not each.task.done()), _Session(self._address)]
        return self._sessions[-1]

    async def listing(self, timeout: float) -> tuple[_Session, dict[str, Json]]:
        """Lists the tools. A session that has gone stale is replaced, since a listing is safe to repeat."""
        deadline, may_reconnect = asyncio.get_running_loop().time() + timeout, True
        while True:
            session = self._session()
            may_reconnect &= session.is_connected
            try:
                with session.in_use():
                    async with asyncio.timeout_at(deadline):
                        return session, await _tools_of(await session.client())
            except TimeoutError as error:
                if may_reconnect and not session.users:  # Else it is still starting, or busy with a call.
                    session.retire()
                cause = _described(error)
            except Exception as error:
                session.retire()
                if may_reconnect:
                    may_reconnect = False
                    continue
                cause = _described(error)
            raise NotSentError(self._address.masked(f"Cannot list the tools of {self._address}. {cause}."))

    async def call(
        self,
        tool: str,
        arguments: Json,
        deadline: float,
        meta: Json | None,
        accept: Callable[[Mapping[str, Json]], object] | None,
    ) -> Json:
        session = self._session()
        if accept or not session.is_connected:  # It gives up early enough to say that nothing was sent.
            session, tools = await self.listing(0.8 * (deadline - time.time()))
            if accept:
                accept(tools)
        if (left := deadline - time.time()) <= 0 or not session.is_connected:
            raise NotSentError(f"{self._address} was not ready in time.")
        try:
            with session.in_use():
                async with asyncio.timeout(left):
                    # Not `Client.call_tool`, which sends a call again after some errors and requests for input.
                    client = await session.client()
                    result = await client.session.call_tool(tool, arguments, meta=cast(RequestParamsMeta | None, meta))
            return result.model_dump(mode="json", by_alias=True, exclude_none=True)
        except Exception as error:
            if isinstance(error, ConnectionClosedError):
                session.retire()
            code, cause = error.code if type(error) is MCPError else None, _described(error)
        raise McpError(self._address.masked(f"{tool} on {self._address} gave no result. {cause}."), code)


async def _tools_of(client: Client) -> dict[str, Json]:
    tools: dict[str, Json] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in page.tools}
        if not (cursor := page.next_cursor):
            return tools
    raise McpError(f"Its tools take more than {MAX_PAGES} pages")


@contextlib.asynccontextmanager
async def _transport(address: Address, on_response: Callable[[httpx2.Response], object]) -> AsyncIterator[Any]:
    if address.url is None:
        program, *arguments = address.command
        server = StdioServerParameters(command=program, args=arguments, env=address.env, cwd=address.cwd)
        yield stdio_client(server, errlog=sys.__stderr__ or sys.stderr)
        return
    timeout, hooks = httpx2.Timeout(30, read=None), {"response": [on_response]}
    async with SingleSendClient(headers=address.headers, timeout=timeout, event_hooks=hooks) as http:
        yield streamable_http_client(
            address.url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
        )


def _described(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "It did not answer in time"
    is_plain = isinstance(error, MCPError | McpError | OSError)  # Others may quote a header or a whole reply.
    return str(error)[:500].rstrip(".") if is_plain else f"Its reply could not be used ({type(error).__name__})"


@atexit.register
def _close_all() -> None:
    for loop in _open.copy():
        loop.close()
