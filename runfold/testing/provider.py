"""The provider that tests hold: a queue of answers in front of a server."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Self
from urllib.parse import unquote

from runfold.schemas.vocabulary import SCRIPTED_HEADER
from runfold.testing.batches import Routes, start, upload
from runfold.testing.renderer import to_raw
from runfold.testing.request import Request
from runfold.testing.script import Answer, Batch, HttpError, Raw
from runfold.testing.server import Server


class ScriptedProvider:
    """Serves all five APIs at `url`, from construction until `close`.

    Each request takes the next scripted answer, else what `responder` makes of it. The responder runs on the
    connection's thread. With neither, the request gets a 400 that says so, which no SDK retries.
    """

    def __init__(self, responder: Callable[[Request], Answer] | None = None, *, port: int = 0) -> None:
        self.responder = responder
        self.requests: list[Request] = []
        self._script: deque[Answer] = deque()
        self._batch_routes: Routes = {}
        self._serial = 0
        self._lock = threading.Lock()
        self._server = Server(port, self._answer)
        self.sockets = self._server.sockets
        """The handshake of each WebSocket. Its messages are in `requests`."""
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"

    def script(self, *answers: Answer) -> None:
        """Queues answers, one for each request to come, an SDK's retries included."""
        self._script.extend([_checked(answer) for answer in answers])

    def close(self) -> None:
        """Stops listening, breaks open connections and releases stalls."""
        self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, request: Request) -> Raw:
        raw = self._next(request)
        return replace(raw, headers={**raw.headers, SCRIPTED_HEADER: "true"})

    def _next(self, request: Request) -> Raw:
        with self._lock:
            self.requests.append(request)
            self._serial += 1
            serial, served = self._serial, self._batch_routes.get((request.method, unquote(request.path)))
            if self._script and isinstance(self._script[0], Batch) and (raw := upload(request, serial, self.url)):
                return raw
            answer = self._script.popleft() if self._script and not served else None
        try:
            if served:
                return served()
            if answer is None and self.responder:
                answer = _checked(self.responder(request))
            if isinstance(answer, Batch):
                raw, routes = start(answer, request, serial, self.url)
                self._batch_routes.update(routes)
                return raw
            if answer is not None:
                return to_raw(answer, request, serial)
            cause = "nothing is scripted. Call script(), or set a responder."
        except Exception as error:  # On this thread nobody would see it, so it goes to the caller.
            cause = f"{type(error).__name__}: {error}"
        message = f"ScriptedProvider cannot answer request {serial} ({request.method} {request.path}): {cause}"
        return to_raw(HttpError(400, message, headers={"x-should-retry": "false"}), request, serial)


def _checked(answer: object) -> Answer:
    if not isinstance(answer, Answer):
        raise TypeError(f"An answer is a Reply, Embeddings, a Batch, an HttpError or a Raw, not {answer!r}.")
    return answer
