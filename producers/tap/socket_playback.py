"""Plays a Responses WebSocket back: the far end of a socket pair asks the playback for each call's reply."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from typing import Any

import httpx2
from websockets.exceptions import WebSocketException
from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from runfold.producers.adapters import parse_json
from runfold.producers.adapters.openai_responses.types import TERMINAL_EVENTS
from runfold.producers.adapters.wire.framing import Framer
from runfold.producers.adapters.wire.shapes import Json, dig
from runfold.producers.recording.request import OutgoingRequest
from runfold.producers.recording.sockets import SocketRecorder
from runfold.producers.tap.playback import PlaybackError, PlaybackTransport


def played_socket(playback: PlaybackTransport, reader: SocketRecorder) -> socket.socket:
    """Returns a connected socket on which to make the handshake."""
    near, far = socket.socketpair()
    threading.Thread(target=_serve, args=(far, playback, reader), name="runfold-playback", daemon=True).start()
    return near


def _serve(far: socket.socket, playback: PlaybackTransport, reader: SocketRecorder) -> None:
    protocol = ServerProtocol(max_size=None)
    # A transport error is the recorded connection breaking, so this one breaks too.
    with far, contextlib.suppress(WebSocketException, OSError, httpx2.TransportError):
        for message in _messages(far, protocol):
            if protocol.state is not State.OPEN or (asked := reader.read(message)) is None:
                continue
            named, kind = {} if asked.lane is None else {"stream_id": asked.lane}, None
            for event in _events(playback, asked.outgoing):
                event.pop("stream_id", None)
                kind = event.get("type")
                protocol.send_text(json.dumps(event | named).encode())
                _flush(far, protocol)
            if kind != "error" and kind not in TERMINAL_EVENTS:
                protocol.send_close(1000)
                _flush(far, protocol)


def _messages(far: socket.socket, protocol: ServerProtocol) -> Iterator[bytes]:
    message = b""
    while data := far.recv(1 << 16):
        protocol.receive_data(data)
        for event in protocol.events_received():
            if isinstance(event, Request):
                protocol.send_response(protocol.accept(event))
            elif isinstance(event, Frame) and event.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                message += event.data
                if event.fin:
                    yield message
                    message = b""
        _flush(far, protocol)


def _flush(far: socket.socket, protocol: ServerProtocol) -> None:
    for data in protocol.data_to_send():
        if data:
            far.sendall(data)
        else:
            far.shutdown(socket.SHUT_WR)


def _events(playback: PlaybackTransport, call: OutgoingRequest) -> Iterator[Json]:
    if call.route.api is None:
        yield _refusal("A playback answers only `response.create`.")
        return
    request = httpx2.Request("POST", f"http://playback{call.path}", params=call.query, content=call.body)
    request.headers.update(call.headers)
    try:
        response = playback.handle_request(request)
    except PlaybackError as error:
        yield _refusal(str(error))
        return
    with contextlib.closing(response):
        if response.status_code >= 300:
            yield {"type": "error", "status": response.status_code, "error": dig(parse_json(response.read()), "error")}
            return
        framer = Framer()
        for chunk in response.iter_bytes():
            events: Iterator[Any] = (parse_json(data) for *_, data in framer.feed(chunk) if data.startswith(b"{"))
            yield from events


def _refusal(message: str) -> Json:
    return {"type": "error", "status": 409, "error": {"type": "playback_error", "message": f"runfold: {message}"}}
