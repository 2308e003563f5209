"""Passes one WebSocket to an upstream, message by message, recording both ways."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Callable
from typing import Final

import aiohttp
import anyio
from starlette.types import Message, Receive, Scope, Send

from runfold.producers.gateway import limits
from runfold.producers.gateway.bodies import most_values, too_large
from runfold.producers.gateway.errors import GatewayError, provider_at
from runfold.producers.gateway.proxy import REFUSALS, Enter, refusal_of, text_of
from runfold.producers.gateway.replies import ReplyTooLargeError, reply_over_limit
from runfold.producers.gateway.threads import off_loop
from runfold.producers.gateway.upstream import Connections, Headers, UpgradeRefusedError, UpstreamSocket, end_to_end
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.gateway_mark import mark_header
from runfold.producers.recording.headers import RunHeaders, encoded
from runfold.producers.recording.recorder import Recorder
from runfold.producers.recording.request import SOCKET_KEY_HEADER, OutgoingRequest, SanitizedRequest
from runfold.producers.recording.sockets import ClientMessage, SocketRecorder, WithheldEventError
from runfold.producers.recording.spend import NEVER_SENT, Hold
from runfold.producers.tap.transport import begin_async, hold_other_async
from runfold.schemas import Ending

Admit = Callable[[], contextlib.AbstractContextManager[object]]
"""Counts a call among its caller's requests for as long as it is open, or raises a `GatewayError`."""

_INLINE_BYTES: Final = 64 << 10
_NORMAL, _GOING_AWAY, _POLICY_VIOLATION, _INTERNAL_ERROR = 1000, 1001, 1008, 1011
_TOO_BIG, _RESTARTING = 1009, 1012
_RESERVED_CODES: Final = (1004, 1005, 1006, 1015)
"""No close frame may carry these."""


async def refuse_upgrade(scope: Scope, send: Send, refusal: GatewayError) -> None:
    headers = {"content-type": "application/json", **refusal.headers}
    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    await _answer(send, refusal.status, fields, refusal.body(provider_at(scope["raw_path"])))


async def _answer(send: Send, status: int, headers: Headers, body: bytes) -> None:
    await send({"type": "websocket.http.response.start", "status": status, "headers": headers})
    await send({"type": "websocket.http.response.body", "body": body})


def _crossing(headers: Headers) -> Headers:
    """Each side of the gateway makes its own handshake."""
    return [each for each in end_to_end(headers) if not each[0].startswith((b"sec-websocket-", b"content-length"))]


def _close_code(code: int | None, otherwise: int) -> int:
    return code if code and code not in _RESERVED_CODES and (1000 <= code <= 1014 or 3000 <= code < 5000) else otherwise


class ProxiedSocket:
    """One WebSocket through the gateway. The headers of its handshake name the run of all that it carries.

    Each way takes its next message only once the last has been written, so a slow reader holds back the sender.
    """

    def __init__(
        self, recorder: Recorder, connections: Connections, enter: Enter, admit: Admit, scope: Scope, send: Send
    ) -> None:
        self._recorder, self._connections, self._enter, self._admit = recorder, connections, enter, admit
        self._scope, self._send = scope, send
        self._entry: OpenEntry | None = None
        """Of a socket that is not read. It stays open for as long as the socket does."""
        self._hold: Hold | None = None
        self._held: dict[ExchangeRecorder, contextlib.ExitStack] = {}
        """What each open call holds of the server's limits."""

    async def run(self, name: str, origin: str, target: str, receive: Receive) -> None:
        self._name, forwarded = name, _crossing(self._scope["headers"])
        headers, recorded = text_of(self._scope["headers"]), text_of(forwarded)
        if operation := headers.get("runfold-operation"):
            recorded["runfold-operation"] = operation
        recorded[SOCKET_KEY_HEADER] = headers.get(SOCKET_KEY_HEADER, "")
        self._socket = SocketRecorder(self._recorder, origin.partition("://")[2], target, recorded, reply_over_limit)
        await receive()
        async with contextlib.AsyncExitStack() as stack:
            try:
                if self._recorder.playback:
                    raise GatewayError(503, "playing_back", "With RUNFOLD_REPLAY the gateway passes nothing on.")
                self._run_headers = RunHeaders.of(headers)
                if not self._socket.is_read:
                    await self._admit_unread(stack)
                protocols = self._scope.get("subprotocols", ())
                upstream, given = await self._connections.open_socket(origin, target, forwarded, protocols)
            except UpgradeRefusedError as refused:
                await _answer(self._send, refused.status, _crossing(refused.headers), refused.body)
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = f"The upstream {name} opened no WebSocket ({type(error).__name__})."
                await refuse_upgrade(self._scope, self._send, GatewayError(502, "upstream_unreachable", cause))
            except REFUSALS as error:
                await refuse_upgrade(self._scope, self._send, refusal_of(error))
            else:
                stack.push_async_callback(upstream.close)
                await self._relay(upstream, _crossing(given), receive)

    async def _admit_unread(self, stack: contextlib.AsyncExitStack) -> None:
        handshake = self._socket.handshake
        self._entry = await stack.enter_async_context(self._entered_if_counted(handshake))
        self._socket.admit_unread(handshake, self._entry)
        self._hold = await hold_other_async(self._recorder, handshake, self._entry)
        if self._hold is not None:  # It counts for nothing unless the socket opens.
            stack.callback(self._hold.end, None, NEVER_SENT)

    async def _relay(self, upstream: UpstreamSocket, headers: Headers, receive: Receive) -> None:
        socket = self._socket
        socket.reply_headers = text_of(headers)
        socket.note_unread(socket.handshake, self._entry, self._hold)
        socket.count_reader(1)  # A slow client has not abandoned its reply: the connection would tell.
        if run_id := self._entry.owner.run_id if self._entry else self._run_headers.run_id:
            headers = [
                *headers,
                (b"runfold-run", encoded(run_id).encode()),
                mark_header(self._recorder.recorder_context, run_id),
            ]
        await self._send({"type": "websocket.accept", "subprotocol": upstream.protocol, "headers": headers})
        up, down = asyncio.create_task(self._up(upstream, receive)), asyncio.create_task(self._down(upstream))
        try:
            done, _ = await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except REFUSALS as error:
            socket.end(Ending.BROKEN, error)
            await self._close(_POLICY_VIOLATION, f"runfold: {refusal_of(error).code}")
        except (aiohttp.ClientError, OSError) as error:
            socket.end(Ending.BROKEN, error)
            await self._close(_INTERNAL_ERROR, "runfold: the upstream's connection broke")
        finally:
            up.cancel()
            down.cancel()
            try:
                await asyncio.gather(up, down, return_exceptions=True)
            finally:
                socket.end(Ending.CANCELLED)
                self._release_ended()

    async def _close(self, code: int, reason: str) -> None:
        with contextlib.suppress(OSError):
            await self._send({"type": "websocket.close", "code": code, "reason": reason})

    @contextlib.asynccontextmanager
    async def _entered(self) -> AsyncIterator[OpenEntry]:
        entry = await self._enter(self._run_headers)
        try:
            yield entry
        finally:
            self._recorder.leave(entry, None)

    def _entered_if_named(self) -> contextlib.AbstractAsyncContextManager[OpenEntry | None]:
        """Traffic that is no call gets no run of its own, unless it has terms that may refuse it."""
        headers = self._run_headers
        is_named = headers.run_id is not None or headers.consequential or headers.read_only or headers.terms.hosted
        return self._entered() if is_named else contextlib.nullcontext()

    def _entered_if_counted(
        self, outgoing: OutgoingRequest
    ) -> contextlib.AbstractAsyncContextManager[OpenEntry | None]:
        has_cap = self._run_headers.terms.spend_cap is not None
        may_count = has_cap or self._recorder.counts_other(outgoing, None, for_anyone=True)
        return self._entered() if may_count else self._entered_if_named()

    async def _up(self, upstream: UpstreamSocket, receive: Receive) -> None:
        while (message := await receive())["type"] == "websocket.receive":
            data: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
            if not self._socket.is_read:
                self._socket.admit_unread(self._socket.handshake, self._entry)
            elif not await self._take(data.encode() if isinstance(data, str) else data):
                continue
            await (upstream.send_str(data) if isinstance(data, str) else upstream.send_bytes(data))
        self._socket.end(Ending.CANCELLED if message.get("code") == _RESTARTING else Ending.CLOSED)
        if message.get("code") == _TOO_BIG and self._socket.is_read:
            await self._record_unparsed(too_large())
        code = _close_code(message.get("code"), _GOING_AWAY)
        await upstream.close(code=code, message=(message.get("reason") or "").encode())

    async def _take(self, data: bytes) -> bool:
        """Records a client's message, and returns whether it may be sent. If not, the client gets an error event."""
        read: ClientMessage | None = None

        def sanitized_of(outgoing: OutgoingRequest) -> SanitizedRequest:
            nonlocal read
            read = self._socket.read(outgoing.body)
            return read.sanitized() if read else SanitizedRequest(self._socket.handshake)

        with contextlib.ExitStack() as held:
            try:
                reservation = held.enter_context(self._connections.bodies.reservation())
                sanitized = await reservation.prepare(OutgoingRequest(self._socket.route, body=data), sanitized_of)
                if read is None:
                    return True
                held.enter_context(self._admit())
                if read.outgoing.route.api is None:
                    async with self._entered_if_counted(read.outgoing) as named:
                        await anyio.to_thread.run_sync(self._socket.pass_unread, read, named)
                    return True
                async with self._entered() as entry:
                    self._recorder.admit(read.outgoing, entry)
                    sanitized.request.credential = self._name
                    exchange = await begin_async(self._recorder, sanitized, entry)
                    self._socket.expect(read.lane, exchange)
                self._held[exchange] = held.pop_all()
            except REFUSALS as error:
                if read is None:  # It was not parsed, so no error event could name its lane.
                    await self._record_unparsed(refusal_of(error))
                    raise
                await self._report(error, read.lane)
                return False
        return True

    async def _record_unparsed(self, refusal: GatewayError) -> None:
        """Records a failed call, since the run must not read as its other calls do."""
        async with self._entered_if_named() as entry:
            if entry is not None and (call := self._socket.read(b'{"type": "response.create"}')):
                exchange = await begin_async(self._recorder, call.sanitized(), entry)
                exchange.answered(refusal.status, {"content-type": "application/json"})
                exchange.feed(refusal.body(None))
                exchange.end(Ending.EOF)

    async def _report(self, error: Exception, lane: str | None) -> None:
        refusal = refusal_of(error)
        event = json.loads(refusal.body("openai")) | {"type": "error", "status": refusal.status}
        await self._pass_on(json.dumps(event if lane is None else event | {"stream_id": lane}))

    async def _down(self, upstream: UpstreamSocket) -> None:
        while (message := await upstream.receive()).type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            try:
                if not self._socket.is_read or await self._passes(message.data):
                    await self._pass_on(message.data)
            except WithheldEventError as withheld:
                await self._report(withheld.error, withheld.lane)
            self._release_ended()
        if message.type is aiohttp.WSMsgType.CLOSE:
            self._socket.end(Ending.EOF)
            await self._close(_close_code(message.data, _NORMAL), message.extra or "")
        elif message.type is not aiohttp.WSMsgType.CLOSING:  # Else the client has left.
            raise aiohttp.ServerDisconnectedError

    async def _passes(self, message: str | bytes) -> bool:
        data = message.encode() if isinstance(message, str) else message
        if len(data) <= _INLINE_BYTES:
            return self._socket.received(data)
        if most_values(data) > limits.MAX_JSON_VALUES:
            raise ReplyTooLargeError(f"The gateway reads a message of up to {limits.MAX_JSON_VALUES:,} JSON values.")
        return await off_loop(functools.partial(self._socket.received, data))

    async def _pass_on(self, data: str | bytes) -> None:
        message: Message = {"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data}
        with contextlib.suppress(OSError):  # The client has left, which the other way is about to read.
            await self._send(message)

    def _release_ended(self) -> None:
        for exchange in [each for each in self._held if each.ended]:
            self._held.pop(exchange).close()
