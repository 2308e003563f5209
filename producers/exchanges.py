"""Records one HTTP exchange with a provider. It does no I/O: the tap and `ingest` bring it the bytes."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Final

from msgspec import structs

from runfold.producers.adapters import ReplyReader
from runfold.producers.credentials import kept_headers
from runfold.producers.entries import OpenEntry, message_of
from runfold.producers.packet import Packet
from runfold.producers.redaction import redact
from runfold.producers.streams import now
from runfold.producers.turns import Turn
from runfold.schemas import Closing, Detail, Draft, Ending, Kind, Reply, Unknown

_REQUEST_ID_HEADERS: Final = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")


def reply_of(status: int, headers: Mapping[str, str]) -> Reply:
    kept = kept_headers(headers.items())
    request_id = next((kept[name] for name in _REQUEST_ID_HEADERS if name in kept), None)
    return Reply(status=status, request_id=request_id, headers=kept)


class Exchange:
    """Call `answered`, `feed` for each decompressed chunk, and `end`. Creating one writes the input packet.

    In a consequential run, hand the application only what `feed` and `end` return, and nothing more once
    `stopped_by` is set.
    """

    def __init__(self, entry: OpenEntry, packet: Packet, on_end: Callable[["Exchange"], None]) -> None:
        self.entry, self.packet, self._on_end = entry, packet, on_end
        self.guards = entry.entry.consequential
        self.status: int | None = None
        self.stopped_by: Unknown | None = None
        self.ended = False
        self.idle_since: float | None = None
        """Since when the application has not been waiting for bytes. Whoever brings them keeps this current."""
        self._stream = entry.new_stream()
        self.turn = Turn(self._stream.id)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._reader: ReplyReader | None = None
        self._was_read = self._reads_closed = False
        self._held: list[tuple[int, list[Draft]]] = []
        self._redactor = entry.desk.redactor if entry.entry.capture == "full" else None

        packet.request.service, packet.request.release = entry.entry.service, entry.entry.release
        self._write([packet.draft])
        self._release_held()
        entry.live.add(self)
        entry.turns.append(self.turn)

    def answered(self, status: int, headers: Mapping[str, str]) -> None:
        with self._lock:
            if not self.ended:
                self.status, self.idle_since = status, time.monotonic()
                self._reader = ReplyReader(self.packet.route, self.packet.json, status, headers.get("content-type"))
                self._write([Draft(Kind.CALL_ANSWERED, None, Detail(reply=reply_of(status, headers)))])

    def feed(self, chunk: bytes) -> bytes:
        with self._lock:
            if self._reader is None:
                return b""
            self._was_read = True
            passed = self._take(self._reader.feed(chunk))
            if self.stopped_by is not None:
                self.end(Ending.STOPPED)
            return passed

    def end(self, how: Ending, error: BaseException | None = None) -> bytes:
        """Only the first call counts."""
        if self.ended or self._pid != os.getpid():  # A forked child drops its copy of the parent's reply.
            return b""
        with self._lock:
            if self.ended:
                return b""
            self.ended, reader, self._reader = True, self._reader, None
            passed = self._take(reader.finish(how == Ending.EOF)) if reader else b""
            self.turn.close(was_stopped=self.stopped_by is not None)
            if not (self._reads_closed and how in (Ending.CLOSED, Ending.ABANDONED)):
                self._write_closing(Ending.STOPPED if self.stopped_by else how, error)
        self.entry.live.discard(self)
        self._on_end(self)
        return passed

    def abandon_if_idle(self, seconds: float, *, unread_too: bool) -> None:
        """A loop that breaks closes nothing. If the application does read on, the events after this one void it."""
        if self._pid != os.getpid():
            return
        with self._lock:
            idle = self.idle_since is not None and time.monotonic() - self.idle_since >= seconds
            if idle and (self._was_read or unread_too) and not (self.ended or self._reads_closed):
                self._write_closing(Ending.ABANDONED, None)

    def _write_closing(self, how: Ending, error: BaseException | None) -> None:
        closing = Closing(how=how, error_type=None if error is None else type(error).__name__[:256])
        drafts = [Draft(Kind.CALL_CLOSED, message_of(error), Detail(closing=closing))]
        self.packet.credentials.scrub(drafts)
        self._write(drafts)
        self._release_held()
        self._reads_closed = True

    def _take(self, drafts: list[Draft]) -> bytes:
        if not drafts:
            return b""
        frame = safe = 0
        was_stopped = self.stopped_by is not None
        for place, draft in enumerate(drafts):
            if draft.raw is not None:
                frame = place
            if (detail := draft.detail) is None:
                if draft.kind is Kind.MARKER and draft.text is not None:
                    self.turn.has_fragment = True
            elif (unknown := detail.unknown) is None:
                tokens = self.turn.tokens
                self.turn.hear(draft, detail)
                if self.turn.tokens != tokens:
                    self.entry.add_tokens(self.turn.tokens - tokens)
            else:
                if allowed_by := self.entry.desk.allowed_by(unknown):
                    draft.detail = structs.replace(detail, unknown=structs.replace(unknown, allowed_by=allowed_by))
                elif self.guards and self.stopped_by is None:
                    self.stopped_by = self.entry.stopped_by = unknown
                    safe = frame
        passed = b""
        if self.guards and not was_stopped:
            passed = b"".join([draft.raw for draft in (drafts[:safe] if self.stopped_by else drafts) if draft.raw])
        self.packet.credentials.scrub(drafts)
        self._write(drafts)
        return passed

    def _write(self, drafts: list[Draft]) -> None:
        self._reads_closed = False
        if self._redactor is None:
            self._stream.write(drafts, now())
        else:
            self._held.append((now(), drafts))

    def _release_held(self) -> None:
        if self._redactor is not None:
            held, self._held = self._held, []
            redact([draft for _, drafts in held for draft in drafts], self._redactor)
            for at, drafts in held:
                self._stream.write(drafts, at)
