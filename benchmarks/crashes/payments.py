"""A payments service in a process of its own, with its own database. It pays as often as it is asked."""

import contextlib
import http.client
import json
import multiprocessing
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple


class Payment(NamedTuple):
    id: int
    order: str
    cents: int
    operation_id: str
    attempt: int
    """Like `operation_id`, a note that the service keeps and never looks at."""
    received_at: float


@dataclass(frozen=True)
class Payments:
    """The client of the payments service."""

    port: int

    def pay(self, order: str, cents: int, on_sent: Callable[[], None], **fields: object) -> Payment:
        """Asks for a payment.

        The service commits no earlier than `not_before`, and drops what it could not by `not_after`. Both are
        monotonic.
        """
        return Payment(*self._ask("POST", order, {"cents": cents, **fields}, on_sent))

    def of(self, order: str) -> list[Payment]:
        return [Payment(*row) for row in self._ask("GET", order, None, lambda: None)["paid"]]

    def is_holding(self, order: str) -> bool:
        """Returns whether a request has arrived that is neither committed nor dropped."""
        return bool(self._ask("GET", order, None, lambda: None)["held"])

    def _ask(self, method: str, order: str, body: object, on_sent: Callable[[], None]) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, f"/{order}", None if body is None else json.dumps(body))
            on_sent()
            reply = connection.getresponse()
            if reply.status != 200:
                raise ConnectionError(f"The payments service answered {reply.status}.")
            return json.load(reply)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, path: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock, self.held = threading.Lock(), Counter[str]()
        self.repeated: set[str] = set()
        """Orders that were sent again while a request was held. Holding it longer would show nothing more."""
        self.db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self.db.execute("PRAGMA journal_mode=WAL")
        self.db.execute("CREATE TABLE payments (id INTEGER PRIMARY KEY, order_id, cents, operation, attempt, at)")


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        with self.server.lock:
            rows = self.server.db.execute("SELECT * FROM payments WHERE order_id = ?", [self.path[1:]]).fetchall()
            held = self.server.held[self.path[1:]]
        self._answer(200, {"paid": rows, "held": held})

    def do_POST(self) -> None:
        if not (body := self.rfile.read(int(self.headers["content-length"]))):
            return  # The client was killed after the headers.
        asked, now = json.loads(body), time.time()
        with self.server.lock:
            self.server.held[self.path[1:]] += 1
            if self.server.held[self.path[1:]] > 1:
                self.server.repeated.add(self.path[1:])
        while time.monotonic() < asked["not_before"] and self.path[1:] not in self.server.repeated:
            time.sleep(0.05)
        row, found = (self.path[1:], asked["cents"], asked["operation_id"], asked["attempt"], now), []
        with self.server.lock:
            self.server.held[self.path[1:]] -= 1
            if time.monotonic() < asked["not_after"]:
                found = self.server.db.execute(
                    "INSERT INTO payments VALUES (NULL,?,?,?,?,?) RETURNING *", row
                ).fetchall()
        self._answer(200 if found else 504, found[0] if found else None)

    def _answer(self, status: int, value: object) -> None:
        with contextlib.suppress(ConnectionError):  # The client was killed.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _serve(path: Path, parent: Connection) -> None:
    server = _Server(path)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    parent.send(server.server_port)
    parent.poll(None)  # Until the parent closes its end, or dies.


@contextlib.contextmanager
def serving(path: Path) -> Iterator[Payments]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("forkserver").Process(target=_serve, args=(path, theirs))
    process.start()
    theirs.close()
    try:
        yield Payments(ours.recv())
    finally:
        ours.close()
        process.join()
