"""A proxy that makes a real broker refuse what managed services are documented to refuse."""

import contextlib
import io
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Final

from aiokafka.protocol import admin, produce

_PRODUCE, _METADATA, _FIND_COORDINATOR, _CREATE_TOPICS = 0, 3, 10, 19
_POLICY_VIOLATION: Final = 44
_CODECS: Final = ("none", "gzip", "snappy", "lz4", "zstd")
_CODEC_AT: Final = 22
"""The byte of a record batch whose low three bits name its compression."""


class RefusingProxy(socketserver.ThreadingTCPServer):
    """Stands before one plaintext broker. It reads the versions of the protocol that aiokafka sends.

    `codecs` has the error code for each compression to refuse, on the topics whose names end with `suffix`. A request
    to create a topic with one of `topic_settings` breaks the policy, and is not told which.
    """

    daemon_threads = True

    def __init__(self, broker: str) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.host, _, port = broker.rpartition(":")
        self.broker_port, self.port = int(port), self.server_address[1]
        self.bootstrap = f"127.0.0.1:{self.port}"
        self.codecs: Mapping[str, int] = {}
        self.suffix: str | tuple[str, ...] = ""
        self.topic_settings: set[str] = set()
        self.passed: set[tuple[str, str]] = set()
        """The topics and compressions of the batches that reached the broker."""

    @contextlib.contextmanager
    def running(self) -> Iterator["RefusingProxy"]:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield self
        finally:
            self.shutdown()
            self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    server: RefusingProxy

    def handle(self) -> None:
        with (
            contextlib.suppress(OSError, EOFError),
            socket.create_connection((self.server.host, self.server.broker_port)) as self._broker,
        ):
            while True:
                _write(self.request, self._answer(_read(self.request)))

    def _forward(self, request: bytes) -> bytes:
        _write(self._broker, request)
        return _read(self._broker)

    def _answer(self, request: bytes) -> bytes:
        api, version, _, client_id_bytes = struct.unpack_from(">hhih", request)
        body_at = 10 + max(client_id_bytes, 0)
        body = io.BytesIO(request[body_at:])
        if api == _PRODUCE:
            return self._produce(request, getattr(produce, f"ProduceRequest_v{version}").decode(body))
        if api == _CREATE_TOPICS:
            return self._create(request[:body_at], getattr(admin, f"CreateTopicsRequest_v{version}").decode(body))
        reply = self._forward(request)
        if api in (_METADATA, _FIND_COORDINATOR):  # They give out the broker's address.
            host = self.server.host.encode()
            return reply.replace(host + self.server.broker_port.to_bytes(4), host + self.server.port.to_bytes(4))
        return reply

    def _produce(self, request: bytes, asked: Any) -> bytes:
        used = {(topic, _CODECS[batch[_CODEC_AT] & 7]) for topic, batches in asked.topics for _, batch in batches}
        codes = (self.server.codecs.get(codec) for topic, codec in used if topic.endswith(self.server.suffix))
        if (code := next(filter(None, codes), None)) is None:
            self.server.passed |= used
            return self._forward(request)
        refused = [(topic, [(number, code, -1, -1, -1) for number, _ in batches]) for topic, batches in asked.topics]
        return request[4:8] + bytes(asked.RESPONSE_TYPE(refused, 0).encode())

    def _create(self, head: bytes, asked: Any) -> bytes:
        topics = asked.create_topic_requests
        refused = [each[0] for each in topics if self.server.topic_settings & dict(each[-1]).keys()]
        asked.create_topic_requests = [each for each in topics if each[0] not in refused]
        reply = asked.RESPONSE_TYPE.decode(self._forward(head + asked.encode())[4:])
        reply.topic_errors += [(name, _POLICY_VIOLATION, "A setting is not allowed.") for name in refused]
        return head[4:8] + bytes(reply.encode())


def _read(connection: socket.socket) -> bytes:
    def exactly(count: int) -> bytes:
        if len(data := connection.recv(count, socket.MSG_WAITALL)) < count:
            raise EOFError
        return data

    return exactly(int.from_bytes(exactly(4)))


def _write(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(4) + message)
