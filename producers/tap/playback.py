"""The application's end of a playback: a transport that reaches `runfold replay --serve`, and nothing else."""

import contextlib
import json
import os
import re
import ssl
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Final, TypedDict

import httpx2

from runfold.producers.adapters import route
from runfold.producers.errors import unretried
from runfold.producers.privacy.redaction import Redactor, redact
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.tap.http_libraries import RECORDED, library_of, stream_type
from runfold.producers.tap.network import Network
from runfold.schemas import RunfoldError

PREFIX: Final = "/runfold-playback"
"""A playback's path is this and a random key. A ledger tells it from a provider's by the first, and the key keeps out
other users of the machine."""

BASE_URL_VARIABLES: Final = {
    "OPENAI_BASE_URL": "/v1",
    "ANTHROPIC_BASE_URL": "",
    "GOOGLE_GEMINI_BASE_URL": "",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "",
}

SESSION_PATH: Final = "/runfold/session"
TOOL_PATH: Final = "/runfold/tool"
OPERATIONS_PATH: Final = "/runfold/operations"

OUTCOME_HEADER: Final = "runfold-playback"
"""The header of every reply of a playback: `played`, `refused`, or `unanswered` where the provider gave no reply."""
FINGERPRINT: Final = "runfold-fingerprint"
"""The header with the fingerprint of a request that a ledger has sanitized."""
BREAKS_WITH: Final = "runfold-breaks-with"
"""The class of the error that broke the recorded connection."""
ALLOWED: Final = "runfold-allowed"
"""A JSON object of the reply's unknown types that were allowed, and by whom."""

LOOPBACK: Final = re.compile(r"(?:127\.0\.0\.1|localhost)(?::\d{1,5})?")
_BASE_PATH: Final = re.compile(rf"^{PREFIX}/[0-9a-f]+")
_ADDRESS: Final = re.compile(rf"(?:http://)?({LOOPBACK.pattern})({PREFIX}/[0-9a-f]+)(?:/v1)?/?")
_TIMEOUT: Final = httpx2.Timeout(30, connect=5).as_dict()


class PlaybackError(RunfoldError):
    """A playback has no answer, or cannot be reached. No provider was called, and no tool ran."""

    def __reduce__(self) -> tuple[object, ...]:
        return PlaybackError, self.args


class ServedRun(TypedDict):
    """A recorded run that a rollout began, with its bundle as JSON if the control log had that."""

    run_id: str
    workflow: str | None
    labels: dict[str, str]
    bundle: dict[str, object] | None


def address_in_base_urls() -> str | None:
    """Returns the playback's address, if an SDK's base URL names one.

    An application that was given only the SDKs' variables must not run its tools on recorded replies.
    """
    return next((url for name in BASE_URL_VARIABLES if PREFIX in (url := os.environ.get(name, ""))), None)


def misdirected() -> PlaybackError:
    return unretried(PlaybackError)(
        "The client's base URL is a playback, but its ledger records for real and would run tools again. "
        "Set RUNFOLD_REPLAY as `runfold replay --serve` printed it, before the ledger is opened."
    )


class PlaybackTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """The transport to a playback, which all the clients of a ledger share.

    It sends a request as it would be recorded, so no key leaves.
    """

    def __init__(self, address: str, redactor: Redactor | None) -> None:
        match = _ADDRESS.fullmatch(address.strip())
        if match is None or int(match[1].partition(":")[2] or 0) > 65535:
            raise PlaybackError(
                f"RUNFOLD_REPLAY is the address that `runfold replay --serve` prints: http://127.0.0.1:PORT{PREFIX}/KEY."
            )
        self.url, self._redactor = f"http://{match[1]}{match[2]}", redactor
        # No proxy, and no certificates to load for plain HTTP on loopback.
        self._network = Network(trust_env=False, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self.allowed: dict[str, str] = {}
        session = self.ask(SESSION_PATH, {})
        self.run_id: str = session["run_id"]
        self.served: list[ServedRun] = session.get("served", [])
        self.offered: dict[str, dict[str, Any]] = session.get("offered", {})
        """The description and schema of each function that the recorded requests offered, by name."""
        self.dir = Path(session["dir"])
        """The folder for the ledgers of all the processes of this playback, so that one can resume what another began.
        """

    def ask(self, path: str, question: object) -> Any:
        content = json.dumps(question).encode()
        request = httpx2.Request("POST", self.url + path, content=content, extensions={"timeout": _TIMEOUT})
        with self._reaching(), contextlib.closing(self._network.handle_request(request)) as response:
            response.read()
        self._raise_unless_played(response)
        return response.json()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        with self._reaching():
            response = self._network.handle_request(self._sanitized(request))
            if response.headers.get(OUTCOME_HEADER) != "played":
                response.read()
        return self._handed_on(response, library_of(request))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        with self._reaching():
            response = await self._network.handle_async_request(self._sanitized(request))
            if response.headers.get(OUTCOME_HEADER) != "played":
                await response.aread()
        return self._handed_on(response, library_of(request))

    def _sanitized(self, request: httpx2.Request) -> httpx2.Request:
        path, _, query = _BASE_PATH.sub("", request.url.raw_path.decode("ascii")).partition("?")
        found = route(request.method, path, query)
        body = request.content if found.api else b""  # The tap has read it.
        sanitized = SanitizedRequest(
            OutgoingRequest(found, request.method, None, path, query, dict(request.headers.items()), body)
        )
        if self._redactor:
            redact([sanitized.draft], self._redactor)
        sent: httpx2.Request = library_of(request).Request(
            request.method,
            self.url + (sanitized.request.path or "/"),
            headers={FINGERPRINT: sanitized.request.fingerprint or "none"},
            content=sanitized.draft.raw,
            extensions={"timeout": request.extensions.get("timeout", _TIMEOUT), RECORDED: True},
        )
        return sent

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, library_of(error).TransportError):
                raise
            raise unretried(PlaybackError)(
                f"The playback at {self.url} does not answer ({type(error).__name__}), so nothing was sent or run. "
                "Start `runfold replay RUN --serve`, or unset the variables that it printed."
            ) from error

    def _raise_unless_played(self, response: httpx2.Response, library: Any = httpx2) -> None:
        outcome = response.headers.get(OUTCOME_HEADER)
        if outcome == "refused":
            raise unretried(PlaybackError)(response.json()["error"]["message"])
        if outcome == "unanswered":
            raise _recorded_error(response, library)
        if outcome != "played":
            raise unretried(PlaybackError)(f"What answers at {self.url} is not `runfold replay --serve`.")

    def _handed_on(self, response: httpx2.Response, library: Any) -> httpx2.Response:
        self._raise_unless_played(response, library)
        self.allowed |= json.loads(response.headers.get(ALLOWED, "{}"))
        if BREAKS_WITH in response.headers:
            response.stream = stream_type(_BrokenStream, library)(response.stream, _recorded_error(response, library))
        return response

    def disconnect(self) -> None:
        """Closes the connections. `close` does not, because each of the clients calls that."""
        self._network.close()


def _recorded_error(response: httpx2.Response, library: Any) -> Exception:
    kind: Any = getattr(library, response.headers.get(BREAKS_WITH, ""), None)
    if not (isinstance(kind, type) and issubclass(kind, library.TransportError)):
        kind = library.ReadError
    error: Exception = kind("The connection failed here in the recorded run.")
    return error


class _BrokenStream:
    """A body that ends with the recorded error.

    The server can only hang up, and an application may tell a timeout from that.
    """

    def __init__(self, source: Any, error: Exception) -> None:
        self._source, self._error = source, error

    def __iter__(self) -> Iterator[bytes]:
        with contextlib.suppress(library_of(self._error).TransportError):
            yield from self._source
        raise self._error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with contextlib.suppress(library_of(self._error).TransportError):
            async for chunk in self._source:
                yield chunk
        raise self._error

    def close(self) -> None:
        self._source.close()

    async def aclose(self) -> None:
        await self._source.aclose()
