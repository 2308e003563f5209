"""A WebSocket on the scripted provider: each message is a `Request`, and each frame of its answer a message."""

import contextlib
import dataclasses
import io
import json
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol

from runfold.schemas import Api
from runfold.schemas.vocabulary import SCRIPTED_HEADER, SOCKET_METHOD
from runfold.testing.request import Request
from runfold.testing.script import Raw, Stall

_ENDINGS: Final = ("response.completed", "response.incomplete", "response.failed", "error")


class ScriptedSocket:
    """Serves one socket. Calls with the same `stream_id` are answered in order, and others side by side."""

    def __init__(
        self,
        connection: socket.socket,
        handshake: Request,
        answer: Callable[[Request], Raw],
        wait: Callable[[Stall | float], None],
    ) -> None:
        self._connection, self._handshake, self._answer, self._wait = connection, handshake, answer, wait
        self._protocol, self._lock = ServerProtocol(max_size=None), threading.Lock()
        self._lanes: dict[str | None, ThreadPoolExecutor] = {}

    def serve(self, source: io.BufferedIOBase) -> None:
        fields = "".join(f"{name}: {value}\r\n" for name, value in self._handshake.headers.items())
        self._protocol.receive_data(f"GET / HTTP/1.1\r\n{fields}\r\n".encode("latin-1"))
        opening: Any = self._protocol.events_received()[0]
        response = self._protocol.accept(opening)
        response.headers[SCRIPTED_HEADER] = "true"
        self._write(lambda: self._protocol.send_response(response))
        try:
            for message in self._messages(source):
                self._take(message)
        finally:
            for lane in self._lanes.values():
                lane.shutdown(wait=False, cancel_futures=True)

    def _messages(self, source: io.BufferedIOBase) -> Iterator[bytes]:
        message = b""
        while data := source.read1(1 << 16):
            with self._lock:
                self._protocol.receive_data(data)
                frames = [each for each in self._protocol.events_received() if isinstance(each, Frame)]
            self._write(lambda: None)
            for frame in frames:
                if frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                    message += frame.data
                    if frame.fin:
                        yield message
                        message = b""

    def _take(self, message: bytes) -> None:
        request = dataclasses.replace(self._handshake, method=SOCKET_METHOD, body=message)
        event = request.json if isinstance(request.json, dict) else {}
        if is_call := request.api == Api.OPENAI_RESPONSES and event.get("type") == "response.create":
            request = dataclasses.replace(request, is_socket_call=True)
        lane = event.get("stream_id") if is_call else None
        worker = self._lanes.get(lane) or self._lanes.setdefault(lane, ThreadPoolExecutor(1, "scripted-socket"))
        worker.submit(self._reply, self._answer(request), lane, is_call)

    def _reply(self, raw: Raw, lane: str | None, is_call: bool) -> None:
        named, has_ended = {} if lane is None else {"stream_id": lane}, not is_call
        for chunk in [raw.body] if isinstance(raw.body, bytes) else raw.body:
            if not isinstance(chunk, bytes):
                self._wait(chunk)
            elif raw.status >= 300:
                has_ended = True
                self._send(json.dumps(json.loads(chunk) | {"type": "error", "status": raw.status} | named).encode())
            elif not chunk.startswith((b"event:", b"data:")):
                has_ended = True
                self._send(chunk)
            else:
                for event in (json.loads(line[5:]) for line in chunk.splitlines() if line.startswith(b"data:")):
                    has_ended |= event.get("type") in _ENDINGS
                    self._send(json.dumps(event | named).encode())
        if raw.drop:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
        elif not has_ended:
            self._write(lambda: self._protocol.send_close(1000))

    def _send(self, message: bytes) -> None:
        if self._protocol.state is State.OPEN:
            self._write(lambda: self._protocol.send_text(message))

    def _write(self, prepare: Callable[[], None]) -> None:
        with self._lock, contextlib.suppress(OSError):  # Tests hang up on purpose.
            prepare()
            for data in self._protocol.data_to_send():
                if data:
                    self._connection.sendall(data)
                else:
                    self._connection.shutdown(socket.SHUT_WR)
