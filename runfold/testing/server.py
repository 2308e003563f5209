"""HTTP/1.1 on loopback: reads a `Request`, writes a `Raw`, and knows nothing of providers."""

import contextlib
import socket
import socketserver
import threading
import zlib
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from runfold.testing.request import Request
from runfold.testing.script import Raw, Stall
from runfold.testing.sockets import ScriptedSocket


class Server(socketserver.ThreadingTCPServer):
    """A thread for each connection, all of which `stop` ends at once."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, port: int, answer: Callable[[Request], Raw]) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self.sockets: list[Request] = []
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._connections: set[socket.socket] = set()
        self._stalls: set[Stall] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), name="scripted-provider", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        with self._lock:
            self.stopped.set()
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            for stall in self._stalls:
                stall.release()

    def hold(self, stall: Stall) -> None:
        with self._lock:
            if self.stopped.is_set():
                return
            self._stalls.add(stall)
        stall.hold()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._connections.discard(request)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # Tests hang up on purpose.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing: `ScriptedProvider.requests` is the log."""

    def _exchange(self) -> None:
        target = urlsplit(self.path)
        query = dict(parse_qsl(target.query, keep_blank_values=True))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, target.path, query, headers, self._read_body())
        if headers.get("upgrade", "").lower() == "websocket":
            self.server.sockets.append(request)
            self.close_connection = True
            ScriptedSocket(self.connection, request, self.server.answer, self._wait).serve(self.rfile)
        else:
            self._write(self.server.answer(request))

    def _wait(self, pause: Stall | float) -> None:
        if isinstance(pause, Stall):
            self.server.hold(pause)
        else:
            self.server.stopped.wait(pause)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _exchange

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = bytearray()
        while size := int(self.rfile.readline().partition(b";")[0] or b"0", 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return bytes(body)

    def _write(self, raw: Raw) -> None:
        chunks = [raw.body] if isinstance(raw.body, bytes) else raw.body
        unsent_head = self._head(raw, next((chunk for chunk in chunks if isinstance(chunk, bytes)), b""))
        packer = zlib.compressobj(wbits=31) if raw.gzip else None
        for chunk in chunks:
            if not isinstance(chunk, bytes):
                self._wait(chunk)
            else:
                data = packer.compress(chunk) + packer.flush(zlib.Z_SYNC_FLUSH) if packer else chunk
                self.wfile.write(unsent_head + _http_chunk(data))
                unsent_head = b""
        if raw.drop:
            self.close_connection = True
        elif raw.status in (204, 304):  # These have no body, so nothing may mark its end.
            self.wfile.write(unsent_head)
        else:
            self.wfile.write(unsent_head + _http_chunk(packer.flush() if packer else b"") + b"0\r\n\r\n")

    def _head(self, raw: Raw, first: bytes) -> bytes:
        is_sse = first.removeprefix(b"\xef\xbb\xbf").startswith((b"event:", b"data:", b"id:", b":"))
        headers = {"content-type": "text/event-stream" if is_sse else "application/json"}
        headers |= {name.lower(): value for name, value in raw.headers.items()}
        headers.pop("content-length", None)
        headers["transfer-encoding"] = "chunked"
        if raw.gzip:
            headers["content-encoding"] = "gzip"
        phrase, _ = self.responses.get(raw.status, ("Unknown", ""))
        lines = [f"HTTP/1.1 {raw.status} {phrase}", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode("latin-1", "backslashreplace")


def _http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""
