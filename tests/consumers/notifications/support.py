"""A receiver on loopback, and runs that are worth a notification."""

import base64
import contextlib
import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from standardwebhooks import Webhook

from runfold.runtime.access import runtime_of
from runfold.workflows import ToolError
from tests.log.kafka.support import eventually

SECRET = "whsec_" + base64.b64encode(b"0123456789abcdef0123456789abcdef").decode()
PATH = "/hooks/T0-hunter2"


class Post(NamedTuple):
    path: str
    headers: dict
    body: bytes
    status: int

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def verified(self):
        return Webhook(SECRET).verify(self.body, self.headers)

    @property
    def text(self):
        return json.loads(self.body)["text"]


class Inbox:
    """Answers with `answers` in turn and then with `status`. An answer is a status, one with headers, or a function."""

    def __init__(self, tls=None):
        self.posts, self.answers, self.status, self.over = [], deque(), 200, threading.Event()
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                answer = inbox.answers.popleft() if inbox.answers else inbox.status
                status, headers = answer if isinstance(answer, tuple) else (answer, {})
                inbox.posts.append(Post(self.path, {k.lower(): v for k, v in self.headers.items()}, body, status))
                with contextlib.suppress(OSError):
                    if callable(status):
                        return status(self.wfile)
                    self.send_response(status)
                    for name, value in ({"content-length": "0"} | headers).items():
                        self.send_header(name, value)
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}{PATH}"
        self.settings = {"notify_url": self.url, "notify_secret": SECRET}
        self.variables = {f"RUNFOLD_{name.upper()}": value for name, value in self.settings.items()}
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.over.set()
        self._server.shutdown()
        self._server.server_close()

    def drip(self, stream):
        stream.write(b"HTTP/1.1 200 OK\r\nx-slow: ")
        while not self.over.wait(0.02):
            stream.write(b"a")

    def items(self, type=None):
        """The notifications that it has taken, each verified."""
        bodies = [post.verified for post in self.posts if post.status == 200]
        return [{"type": b["type"]} | item for b in bodies if type in (None, b["type"]) for item in b["data"]["items"]]

    def heard(self):
        return sorted((item["type"], item["run_id"]) for item in self.items())

    def await_run(self, run_id):
        eventually(lambda: any(item["run_id"] == run_id for item in self.items()))


def fail(ledger, run_id, workflow="support", **options):
    with pytest.raises(KeyError), ledger.run(workflow, run_id=run_id, **options):
        raise KeyError("the customer's secret")


def refund(ledger, tool, run_id, order="order-secret", cents=9000):
    """Asks for a refund, which above 5000 needs an approval. Returns the result that it raised with, if any."""
    try:
        with ledger.run("refunds", run_id=run_id, tenant="acme", principal="agent"):
            tool(order, cents)
    except ToolError as error:
        return error.result


def rows(ledger, table):
    with runtime_of(ledger).database.transaction() as connection:
        return connection.execute(table.select()).all()


def now():
    return time.time_ns() // 1000
