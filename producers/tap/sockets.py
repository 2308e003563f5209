"""Taps the WebSockets that tapped clients open, through the `create_connection` option of `websockets`.

Any other socket of the process is opened as if this were not here.
"""

import asyncio
import contextlib
import functools
import re
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import Any, Final
from urllib.parse import urlsplit

from runfold.producers.errors import unretried
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.recorder import Recorder
from runfold.producers.recording.request import SOCKET_KEY_HEADER
from runfold.producers.recording.sockets import ClientMessage, SocketRecorder, WithheldEventError
from runfold.producers.tap import _socket_owners
from runfold.producers.tap.playback import PREFIX, PlaybackError, misdirected
from runfold.producers.tap.transport import Tap, begin_async
from runfold.schemas import Ending

_PROVIDER_PATH: Final = re.compile(r"/(?:v1|openai)/(?:responses|realtime)$|/google\.(?:ai|cloud)\.\S+Bidi")
"""Frameworks such as the OpenAI Agents SDK open these without an SDK."""

_PLAYBACK_OPTIONS: Final = ("create_connection", "max_size", "max_queue")

_lock: Final = threading.Lock()
_is_installed = False
instrumenting: Recorder | None = None
"""The recorder of `ledger.instrument()`, which takes the sockets of clients without a tap."""


def install() -> None:
    """Wraps the ways to connect, once for the process."""
    global _is_installed
    with _lock:
        if _is_installed:
            return
        from websockets.asyncio import client as async_client
        from websockets.sync import client as sync_client

        _wrap(async_client.connect, "__init__", 1, async_client.ClientConnection, _AsyncSocket)
        if reconnect := getattr(sync_client, "reconnect", None):
            _wrap(reconnect, "__init__", 1, sync_client.ClientConnection, _SyncSocket)
        else:
            original = sync_client.connect
            _wrap(sync_client, "connect", 0, sync_client.ClientConnection, _SyncSocket)
            _socket_owners.rebind_sync_connect(original, sync_client.connect)
        _is_installed = True


def _wrap(owner: Any, name: str, uri_at: int, default: Any, tapped: "type[_Socket]") -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def connect(*arguments: Any, **options: Any) -> Any:
        uri = str(arguments[uri_at] if len(arguments) > uri_at else options.get("uri"))
        if (recorder := _recorder_for(uri)) is not None:
            _admit(recorder, unopened := _socket_recorder(recorder, uri, options))
            create, given = options.get("create_connection") or default, dict(options)

            def create_connection(*arguments: Any, **options: Any) -> Any:
                connection = create(*arguments, **options)
                tapped(connection, recorder, _socket_recorder(recorder, uri, given))
                return connection

            options["create_connection"] = create_connection
            if recorder.playback is not None:
                from runfold.producers.tap.socket_playback import played_socket

                arguments = (*arguments[:uri_at], "ws://playback/")
                options = {name: options[name] for name in _PLAYBACK_OPTIONS if name in options}
                options["sock"] = played_socket(recorder.playback, unopened)
        return original(*arguments, **options)

    setattr(owner, name, connect)


def _recorder_for(uri: str) -> Recorder | None:
    owner = _socket_owners.owner_of_new_socket()
    if owner is not None and isinstance(owner.transport, Tap):
        return owner.transport.recorder
    return instrumenting if owner is not None or _PROVIDER_PATH.search(uri.partition("?")[0]) else None


def _socket_recorder(recorder: Recorder, uri: str, options: dict[str, Any]) -> SocketRecorder:
    from websockets.datastructures import Headers

    parts, given = urlsplit(uri), Headers(options.get("additional_headers") or {})
    # A socket outlives the trace in which it was opened.
    headers = {name.lower(): value for name, value in given.raw_items() if name.lower() != "traceparent"}
    return SocketRecorder(recorder, parts.netloc.rpartition("@")[2], f"{parts.path}?{parts.query}", headers)


def _admit(recorder: Recorder, socket: SocketRecorder) -> None:
    """Raises, before any connection is made, if the socket may not be opened."""
    entry = recorder.current()
    if recorder.playback is not None and not socket.is_read:
        raise unretried(PlaybackError)("A playback serves no WebSocket but that of Responses, so none was opened.")
    if recorder.playback is None and (socket.handshake.path or "").startswith(PREFIX):
        if entry is not None:
            entry.met_playback = True
        raise misdirected()
    if not socket.is_read:
        socket.admit_unread(socket.handshake, entry)


def _bytes_of(message: Any) -> bytes:
    return message.encode("utf-8", "surrogatepass") if isinstance(message, str) else bytes(message)


def _whole(fragments: list[Any]) -> Any:
    return "".join(fragments) if all(isinstance(each, str) for each in fragments) else b"".join(fragments)


class _Socket:
    """Takes the place of a connection's methods. A call's run is that of the context in which it is sent."""

    def __init__(self, connection: Any, recorder: Recorder, socket: SocketRecorder) -> None:
        from websockets.exceptions import ConnectionClosed, ConnectionClosedOK

        self._closed, self._closed_well = ConnectionClosed, ConnectionClosedOK
        self._connection, self._recorder, self._socket = connection, recorder, socket
        self._opener = None if socket.is_read else recorder.current()
        self._send, self._recv, self._close = connection.send, connection.recv, connection.close
        for name in ("send", "recv", "recv_streaming", "close"):
            setattr(connection, name, getattr(self, name))

    def _unread_in(self) -> OpenEntry | None:
        """Returns the entry of unread traffic. Outside any run that is the socket's opener, until it ends."""
        return self._recorder.current() or (None if self._opener is None or self._opener.closed else self._opener)

    def _admitted(self, message: Any, entry: OpenEntry | None) -> ClientMessage | None:
        """Returns the message if it is a call. Raises if it may not be sent."""
        socket = self._socket
        if not socket.reply_headers and (response := self._connection.response) is not None:
            socket.reply_headers = {name.lower(): value for name, value in response.headers.raw_items()}
            socket.name_key(self._connection.request.headers[SOCKET_KEY_HEADER])
        if (read := socket.read(_bytes_of(message) if socket.is_read else b"")) is None:
            return None
        if read.outgoing.route.api is None:
            socket.pass_unread(read, self._unread_in())
            return None
        self._recorder.admit(read.outgoing, entry)
        return read

    @contextlib.contextmanager
    def _sending(self, call: ClientMessage, exchange: ExchangeRecorder) -> Iterator[None]:
        self._socket.expect(call.lane, exchange)
        try:
            yield
        except Exception as error:  # A send that is cancelled has been written, so its reply will come.
            self._socket.forget(exchange, error)
            raise

    @contextlib.contextmanager
    def _receiving(self) -> Iterator[None]:
        socket = self._socket
        if not socket.is_read:
            socket.admit_unread(socket.handshake, self._unread_in())
        socket.count_reader(1)
        try:
            yield
        except self._closed_well:
            socket.end(Ending.EOF)
            raise
        except self._closed as error:
            socket.end(Ending.BROKEN, error)
            raise
        finally:
            socket.count_reader(-1)

    def _passes(self, message: Any) -> bool:
        socket = self._socket
        if not socket.is_read:
            socket.note_unread(socket.handshake, self._unread_in())
            return True
        try:
            return socket.received(_bytes_of(message), self._recorder.current)
        except WithheldEventError as withheld:
            raise withheld.error from None


class _SyncSocket(_Socket):
    def __init__(self, connection: Any, recorder: Recorder, socket: SocketRecorder) -> None:
        super().__init__(connection, recorder, socket)
        self._turn = threading.Lock()
        """Calls must leave in the order in which they are expected."""

    def send(self, message: Any, *arguments: Any, **options: Any) -> None:
        if self._socket.is_read and not isinstance(message, str | bytes | bytearray | memoryview):
            message = _whole(list(message))
        if (call := self._admitted(message, entry := self._recorder.current())) is None:
            self._send(message, *arguments, **options)
            return
        exchange = self._recorder.begin(call.sanitized(), entry)
        with self._turn, self._sending(call, exchange):
            self._send(message, *arguments, **options)

    def recv(self, *arguments: Any, **options: Any) -> Any:
        while True:
            with self._receiving():
                message = self._recv(*arguments, **options)
            with self._committing():
                if self._passes(message):
                    return message

    def recv_streaming(self, decode: bool | None = None) -> Iterator[Any]:
        yield self.recv() if decode is None else self.recv(decode=decode)

    def close(self, *arguments: Any, **options: Any) -> None:
        with self._committing():
            self._socket.end(Ending.CLOSED)
        self._close(*arguments, **options)

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        """Nobody will leave a run after a call that ends outside any, and the process may end abruptly."""
        before = self._socket.open_calls
        yield
        if self._socket.open_calls < before and self._recorder.current() is None:
            self._recorder.commit()


class _AsyncSocket(_Socket):
    def __init__(self, connection: Any, recorder: Recorder, socket: SocketRecorder) -> None:
        super().__init__(connection, recorder, socket)
        self._turn = asyncio.Lock()

    async def send(self, message: Any, *arguments: Any, **options: Any) -> None:
        if self._socket.is_read and not isinstance(message, str | bytes | bytearray | memoryview):
            message = _whole([each async for each in message] if isinstance(message, AsyncIterable) else list(message))
        if (call := self._admitted(message, entry := self._recorder.current())) is None:
            await self._send(message, *arguments, **options)
            return
        async with self._turn:
            with self._sending(call, await begin_async(self._recorder, call.sanitized(), entry)):
                await self._send(message, *arguments, **options)

    async def recv(self, *arguments: Any, **options: Any) -> Any:
        while True:
            with self._receiving():
                message = await self._recv(*arguments, **options)
            if self._passes(message):
                return message

    async def recv_streaming(self, decode: bool | None = None) -> AsyncIterator[Any]:
        yield await self.recv(decode)

    async def close(self, *arguments: Any, **options: Any) -> None:
        self._socket.end(Ending.CLOSED)
        await self._close(*arguments, **options)
