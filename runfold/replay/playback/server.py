"""Serves a playback over HTTP on loopback. It stores nothing of a request, and hands on only what would be recorded."""

import contextlib
import json
import re
import secrets
import socketserver
import tempfile
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any, Final, Self

import msgspec

from runfold.producers.adapters import route
from runfold.producers.adapters.wire.json_text import MAX_FRAME_BYTES
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.tap import playback
from runfold.producers.tap.playback import BASE_URL_VARIABLES, PlaybackError
from runfold.replay.playback.player import PlaybackSummary, Player
from runfold.replay.playback.recording import PlaybackRequest, RecordedCall, offered_in, recording_of, served_in
from runfold.runtime.runtime import Runtime
from runfold.schemas import Ending
from runfold.workflows.playback import PlaybackQuery

_KEY_VARIABLES: Final = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY")

_GRACE_S: Final = 2.0
_LONGEST_HOLD_S: Final = 600.0
_HEADER: Final = re.compile(r"[a-z0-9-]+: [^\0-\x1f\x7f]*")
_FRAMING: Final = ("content-encoding", "content-length", "transfer-encoding")
"""Frames are kept decompressed."""


class Playback:
    """Serves the run at `url`, from construction until `close`. `on_line` gets a line for each request."""

    def __init__(
        self, runtime: Runtime, run_id: str, *, port: int = 0, on_line: Callable[[str], None] | None = None
    ) -> None:
        recording = recording_of(runtime, run_id)
        self._player, served = Player(recording, on_line or (lambda line: None)), served_in(runtime, recording)
        self._dir = tempfile.TemporaryDirectory(prefix="runfold-playback-", ignore_cleanup_errors=True)
        try:
            self._server = PlaybackServer(
                port,
                self._player,
                {"run_id": run_id, "dir": self._dir.name, "served": served, "offered": offered_in(recording)},
            )
        except (OSError, OverflowError) as error:
            self._dir.cleanup()
            raise PlaybackError(f"Nothing can listen on the port {port}: {error}") from None
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}{self._server.base_path}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), name="runfold-playback", daemon=True).start()

    @property
    def environment(self) -> dict[str, str]:
        """The variables to give the application.

        With these keys in place of real ones, a client that ignores its base URL is refused by the provider.
        """
        urls = {name: self.url + end for name, end in BASE_URL_VARIABLES.items()}
        return {"RUNFOLD_REPLAY": self.url, **urls, **dict.fromkeys(_KEY_VARIABLES, "playback")}

    def summary(self) -> PlaybackSummary:
        return self._player.summary()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._dir.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PlaybackServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port: int, player: Player, session: dict[str, Any]) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.player, self.session = player, session
        self.base_path = f"{playback.PREFIX}/{secrets.token_hex(16)}"


class _Handler(BaseHTTPRequestHandler):
    server: PlaybackServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The application may hang up, as it did in the recorded run.
            self.handle_one_request()

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since a request line may hold a key."""

    def _exchange(self) -> None:
        try:
            if "origin" in self.headers or not playback.LOOPBACK.fullmatch(self.headers.get("host", "")):
                raise PlaybackError("A playback answers programs at 127.0.0.1, and no web page.")
            base = self.server.base_path
            if not secrets.compare_digest(self.path[: len(base)].encode(), base.encode()):
                raise PlaybackError("Use the whole address that `runfold replay --serve` printed, with its key.")
            self.path = self.path.removeprefix(base)
            self._answer(self._body())
        except PlaybackError as error:
            fault = {"type": "invalid_request_error", "code": 400, "status": "INVALID_ARGUMENT", "message": str(error)}
            self._json({"type": "error", "error": fault}, "refused")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _exchange

    def _body(self) -> bytes:
        length = self.headers.get("content-length", "0")
        is_sound = "transfer-encoding" not in self.headers and re.fullmatch(r"[0-9]{1,9}", length)
        if not is_sound or int(length) > MAX_FRAME_BYTES:
            self.server.player.refuse(f"A request needs a Content-Length, of at most {MAX_FRAME_BYTES:,} bytes.")
        return self.rfile.read(int(length))

    def _answer(self, body: bytes) -> None:
        player = self.server.player
        if self.path == playback.SESSION_PATH:
            self._json(self.server.session)
        elif self.path == playback.TOOL_PATH:
            self._json(player.tool(_decoded(body, PlaybackQuery)).drafts)
        elif self.path == playback.OPERATIONS_PATH:
            self._json(player.operations(_decoded(body, dict[str, str]).get("run_id", "")))
        else:
            self._play(player.call(self._asked(body)))

    def _asked(self, body: bytes) -> PlaybackRequest:
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        found = route(self.command, path, query)
        sanitized = SanitizedRequest(
            OutgoingRequest(found, self.command, None, path, query, headers, body if found.api else b"")
        )
        fingerprint = headers.get(playback.FINGERPRINT) or sanitized.request.fingerprint
        return PlaybackRequest(self.command, sanitized.request.path or "", fingerprint, sanitized.draft.raw or b"")

    def _play(self, call: RecordedCall) -> None:
        closing, reply = call.closing, call.reply
        is_broken = closing is None or closing.how == Ending.BROKEN
        ours = {} if call.is_whole else {playback.BREAKS_WITH: (closing and closing.error_type) or "ReadError"}
        if reply is not None:
            ours |= {playback.ALLOWED: json.dumps(call.allowed)} if call.allowed else {}
            recorded = {name: value for name, value in reply.headers.items() if name not in _FRAMING}
            self._head(reply.status, recorded | ours | {"transfer-encoding": "chunked"}, "played")
            if reply.status in (204, 304):
                return
            for frame in call.frames:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
            if call.is_whole:
                self.wfile.write(b"0\r\n\r\n")
                return
        if not is_broken:  # The application left, and what the provider would have sent next is not known.
            self.connection.settimeout(min((call.last_at - call.at) / 1e6 + _GRACE_S, _LONGEST_HOLD_S))
            with contextlib.suppress(TimeoutError):
                self.connection.recv(1)
        if reply is None and playback.FINGERPRINT in self.headers:  # A ledger takes silence for a server that is gone.
            self._head(502, ours | {"content-length": "0"}, "unanswered")

    def _json(self, value: object, outcome: str = "played") -> None:
        body = json.dumps(msgspec.to_builtins(value)).encode()
        headers = {"content-type": "application/json", "content-length": str(len(body)), "x-should-retry": "false"}
        self._head(200 if outcome == "played" else 400, headers, outcome)
        self.wfile.write(body)

    def _head(self, status: int, headers: dict[str, str], outcome: str) -> None:
        lines = [
            f"{name}: {value}"
            for name, value in (headers | {playback.OUTCOME_HEADER: outcome, "connection": "close"}).items()
        ]
        phrase, _ = self.responses.get(status, ("Unknown", ""))
        self.wfile.write(
            "\r\n".join([f"HTTP/1.1 {status} {phrase}", *filter(_HEADER.fullmatch, lines), "", ""]).encode()
        )


def _decoded(body: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise PlaybackError(f"The ledger and the playback may be of different versions: {error}") from None
