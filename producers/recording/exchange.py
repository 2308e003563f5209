"""Records one HTTP exchange with a provider. It does no I/O: the tap and `ingest` bring it the bytes."""

import itertools
import logging
import os
import re
import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from typing import Any, Final

from msgspec import structs

from runfold.producers.adapters import ReplyReader
from runfold.producers.adapters.output_schema.output import OutputFormat
from runfold.producers.adapters.requests import continuation_token
from runfold.producers.errors import stop_error
from runfold.producers.privacy.credentials import kept_headers
from runfold.producers.privacy.redaction import redact
from runfold.producers.privacy.scrubber import scrub
from runfold.producers.recording import continuations
from runfold.producers.recording.clock import Clock
from runfold.producers.recording.entry import ExchangeObserver, OpenEntry
from runfold.producers.recording.exceptions import message_of
from runfold.producers.recording.gateway_mark import is_marked
from runfold.producers.recording.joining import may_join
from runfold.producers.recording.request import SanitizedRequest
from runfold.producers.recording.spend import Hold, is_refusal
from runfold.producers.recording.turns import Turn, listener
from runfold.schemas import Closing, Detail, Draft, Ending, Kind, Reason, Reply, Unknown
from runfold.schemas.kinds import KindRole, kinds_with
from runfold.schemas.vocabulary import RECORDED_HEADER

logger: Final = logging.getLogger("runfold")

_MARKER: Final = Kind.MARKER
_SHARE_A_TIME_S: Final = 0.001
_LOCK_WAIT_S: Final = 0.05
"""The log's thread must not wait long: a lock's holder may be a signal handler that waits for that thread."""
_MAX_UNREAD_BYTES: Final = 128 << 10
OPENING_EVENT: Final = re.compile(rb'"(?:event_)?type"\s*:\s*"(?:response\.created|interaction\.(?:created|start))"')
_REQUEST_ID_HEADERS: Final = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")


def reply_of(status: int, headers: Mapping[str, str], entry: OpenEntry | None = None) -> Reply:
    """With an `entry`, the reply says whether a gateway has recorded the request in that entry's run."""
    kept = kept_headers(headers.items())
    if entry is not None and is_marked(headers, entry):
        kept[RECORDED_HEADER] = "gateway"
    request_id = next((kept[name] for name in _REQUEST_ID_HEADERS if name in kept), None)
    return Reply(status=status, request_id=request_id, headers=kept)


_EVIDENCE_KINDS: Final = kinds_with(KindRole.HOSTED_EVIDENCE)


def _stamp(drafts: list[Draft], times: list[float], chunks: list[bytes], held: int, at: int, clock: Clock) -> int:
    """Gives each draft the time of the chunk that completed its frame, from `at` on, and returns the last.

    Chunks that came within a millisecond share a time. `held` bytes of the first frame came before these chunks.
    """
    epoch, ends = clock.now() - int(time.monotonic() * 1e6), list(itertools.accumulate(map(len, chunks)))
    read, shared_up_to = -held, -held - 1
    for draft in drafts:
        if (read := read + len(draft.raw or b"")) > shared_up_to:
            came = times[first := bisect_left(ends, read)]
            at = max(epoch + int(came * 1e6), at)
            shared_up_to = ends[bisect_right(times, came + _SHARE_A_TIME_S, first) - 1]
        draft.at = at
    return at


def _timed(drafts: list[Draft], at: int) -> list[Draft]:
    """Gives this time to the drafts that have none, since they are written later."""
    for draft in drafts:
        draft.at = draft.at or at
    return drafts


class ExchangeRecorder:
    """Records one exchange.

    Call `answered`, `feed` for each decompressed chunk, and `end`. Creating one writes the request's event.

    If it `guards`, hand the application only what `feed` and `end` return, and raise `error` once that is set.

    An ordinary run's chunks are only queued, and read together just before the log's next commit. Reading each as it
    comes costs four times as much, because the SDK's work between two chunks empties the processor's caches.
    One that guards reads each at once, and only the writing of its deltas waits. Either way they are joined.
    """

    hold: Hold | None = None
    """Set if it counts against a spend cap."""
    _is_capped = False

    def __init__(
        self,
        entry: OpenEntry,
        sanitized: SanitizedRequest,
        on_end: Callable[["ExchangeRecorder"], None],
        observer: ExchangeObserver | None = None,
    ) -> None:
        self.entry, self.sanitized, self._on_end = entry, sanitized, on_end
        self._observer, self.guards = observer, entry.entry.consequential or observer is not None
        self.error: Exception | None = None
        self.status: int | None = None
        self.stopped_by: Unknown | None = None
        self.ended = False
        self.idle_since: float | None = None
        """Since when the application has not been waiting for bytes. Whoever brings them keeps this current."""
        self._stream = entry.new_stream()
        self._stream.shows_secret = sanitized.credentials.are_in
        self.turn = Turn(self._stream.id)
        self._listener = listener.get()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._reader: ReplyReader | None = None
        self._was_read = self._reads_closed = self._is_deferred = self._has_deferred_write = False
        self._unread: list[Any] = []
        """Each queued chunk, after the `time.monotonic()` at which it came."""
        self._unread_bytes = self._latest_at = 0
        self._held: list[Draft] = []
        """What the redaction hook has yet to see."""
        self._redactor = entry.recorder_context.redactor if entry.entry.capture == "full" else None

        sanitized.request.service, sanitized.request.release = entry.entry.service, entry.entry.release
        sanitized.request.credential = sanitized.request.credential or entry.entry.credential
        sanitized.request.redacting = self._redactor is not None
        if sanitized.request.background:
            sanitized.request.job_timeout_ms = entry.entry.job_timeout_ms
        self._reported_end = False
        self.object_id: str | None = None
        self._hides_job = sanitized.request.background and self._redactor is not None
        self._beginning = self._find_beginning()
        self._write([sanitized.draft])
        self._release_held()
        entry.live.add(self)
        entry.turns.append(self.turn)

    def _find_beginning(self) -> OutputFormat | None:
        if (token := continuation_token(self.sanitized.request.api, self.sanitized.json)) is None:
            return None
        paused = [turn.paused for turn in self.entry.latest_turns() if turn.paused is not None]
        return continuations.find_beginning(self.entry.owner.run_id, self.sanitized, token, paused)

    def _note_pause(self, reader: ReplyReader) -> None:
        if reader.unfinished is not None and self.turn.paused is None:
            run_id = self.entry.owner.run_id
            self.turn.paused = continuations.remember(run_id, self.sanitized, self.object_id, reader.unfinished)

    def answered(self, status: int, headers: Mapping[str, str]) -> None:
        with self._lock:
            if not self.ended:
                self.status, self.idle_since = status, time.monotonic()
                self._is_capped = is_refusal(status, headers)
                self.entry.was_capped |= self._is_capped
                self._reader = ReplyReader(
                    self.sanitized.route, self.sanitized.json, status, headers.get("content-type")
                )
                if self._beginning is not None:
                    self._reader.continue_from(self._beginning)
                # The usage of a job or a session comes later, and to only one of the two records.
                is_later = self.sanitized.request.background or self.sanitized.route.session
                reply = reply_of(status, headers, None if is_later else self.entry)
                self._write([Draft(Kind.CALL_ANSWERED, None, detail := Detail(reply=reply))])
                if self.hold is not None:
                    self.hold.see(Kind.CALL_ANSWERED, detail)

    def go_on_with(self, reader: ReplyReader, text: str) -> None:
        """Continues a resumed stream, after `answered`.

        `reader` has read the stream up to the cursor, and found this text.
        """
        with self._lock:
            if not self.ended:
                self._reader = reader
                self._write([Draft(Kind.TEXT_SNAPSHOT, text)])

    def feed(self, chunk: bytes) -> bytes:
        if not self.guards:
            self.queue(chunk)
            return b""
        with self._lock:
            if (reader := self._reader) is None:
                return b""
            self._was_read = True
            passed = self._take(reader.feed(chunk))
            self._note_pause(reader)
            if self.error is not None:
                self.end(Ending.STOPPED)
            return passed

    def queue(self, chunk: bytes) -> bytes:
        """Queues a chunk of an exchange that does not guard.

        Returns the chunk, which the application may have at once.
        """
        self._unread += (time.monotonic(), chunk)
        self._unread_bytes += len(chunk)
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self.catch_up()
        elif not self._is_deferred:
            self._is_deferred = True
            self.entry.recorder_context.defer(self.entry.owner.run_id, self._catch_up_for_commit)
        return chunk

    def _catch_up_for_commit(self) -> None:
        self._is_deferred = False
        if self._lock.acquire(timeout=_LOCK_WAIT_S):
            try:
                self.catch_up()
            finally:
                self._lock.release()
        elif self._unread:
            self.entry.recorder_context.defer(self.entry.owner.run_id, self._catch_up_for_commit)

    def catch_up(self) -> None:
        """Reads the chunks that are queued."""
        if self._pid != os.getpid():
            self._unread.clear()
            return
        with self._lock:
            self._unread_bytes, count = 0, len(self._unread)
            times, chunks = self._unread[:count:2], self._unread[1:count:2]
            del self._unread[:count]
            if not chunks or (reader := self._reader) is None:
                return
            self._was_read = True
            try:
                held, drafts = reader.held_bytes, reader.feed(b"".join(chunks))
                self._take(drafts, _stamp(drafts, times, chunks, held, self._latest_at, self.entry.clock))
                self._note_pause(reader)
            except Exception as error:
                logger.exception("The rest of a reply is not recorded.")
                self._reader = None
                self.end(Ending.BROKEN, error)

    def end(self, how: Ending, error: BaseException | None = None) -> bytes:
        """Ends the exchange, and returns the last bytes that the application may have. Only the first call counts."""
        if self.ended or self._pid != os.getpid():  # A forked child drops its copy of the parent's reply.
            return b""
        with self._lock:
            self.catch_up()
            if self.ended:
                return b""
            self.ended, reader, self._reader = True, self._reader, None
            passed = self._take(reader.finish(how == Ending.EOF)) if reader else b""
            if reader is not None:
                self._note_pause(reader)
            self.turn.close(was_stopped=self.error is not None)
            if self.error is not None:
                how = Ending.STOPPED if self.stopped_by else Ending.WITHHELD
            if self._held or not (self._reads_closed and how in (Ending.CLOSED, Ending.ABANDONED)):
                self._write_closing(how, error)
            if self.hold is not None:
                self.hold.end(self.status, type(error).__name__)
        self.entry.live.discard(self)
        self._on_end(self)
        return passed

    def reported_end(self) -> bool:
        """Returns whether the reply to a poll, resume or cancel said how the job ended, as against how the request
        failed.
        """
        return self._reported_end

    def abandon_if_idle(self, seconds: float, *, unread_too: bool) -> None:
        """Records an unread reply as abandoned.

        A loop that breaks closes nothing. If the application does read on, the events after this one void it.
        """
        if self._pid != os.getpid():
            return
        with self._lock:
            self.catch_up()
            idle = self.idle_since is not None and time.monotonic() - self.idle_since >= seconds
            if idle and (self._was_read or unread_too) and not (self.ended or self._reads_closed):
                # The rest of a text that the redaction hook must see whole may yet come, so its start stays held.
                held, self._held = ([], self._held) if self.turn.has_terminal else (self._held, [])
                self._write_closing(Ending.ABANDONED, None)
                self._held = held

    def _write_closing(self, how: Ending, error: BaseException | None) -> None:
        closing = Closing(how=how, error_type=None if error is None else type(error).__name__[:256])
        drafts = [Draft(Kind.CALL_CLOSED, message_of(error), Detail(closing=closing))]
        self.sanitized.credentials.scrub(drafts)
        self._write(drafts)
        self._release_held()
        self._reads_closed = True
        if self._observer is not None:
            self._observer.ended(self.turn, self.status, how, error)

    def _take(self, drafts: list[Draft], at: int | None = None) -> bytes:
        if not drafts:
            return b""
        frame = safe = 0
        was_stopped, observer = self.error is not None, self._observer
        for place, draft in enumerate(drafts):
            if draft.raw is not None:
                frame = place
            if observer is not None and draft.kind in _EVIDENCE_KINDS and self.error is None:
                self.error, safe = observer.inspect(draft), frame
            if (detail := draft.detail) is None:
                if draft.kind is _MARKER and draft.text is not None:
                    self.turn.has_fragment = True
            elif (unknown := detail.unknown) is None:
                if self.sanitized.route.cursor is not None and detail.outcome and draft.kind is Kind.STATUS:
                    replayed = bool(OPENING_EVENT.search(drafts[frame].raw or b""))
                    detail.outcome = structs.replace(detail.outcome, replayed=replayed)
                if draft.kind is Kind.TERMINAL and (outcome := detail.outcome):
                    is_whole = outcome.provider_status is not None and outcome.reason != Reason.GAP
                    is_named = is_whole if self.sanitized.route.streamed else bool(is_whole or outcome.object_id)
                    self._reported_end = is_named and outcome.reason != Reason.HTTP_ERROR
                self.object_id = (detail.outcome and detail.outcome.object_id) or self.object_id
                if self._is_capped and detail.outcome is not None:
                    detail.outcome = structs.replace(detail.outcome, reason=Reason.SPEND_CAP)
                if self.hold is not None:
                    self.hold.see(draft.kind, detail)
                tokens = self.turn.tokens
                self.turn.update(draft, detail)
                if self.turn.tokens != tokens:
                    self.entry.add_tokens(self.turn.tokens - tokens)
            else:
                if allowed_by := self.entry.recorder_context.allowed_by(unknown):
                    draft.detail = structs.replace(detail, unknown=structs.replace(unknown, allowed_by=allowed_by))
                elif self.guards and self.entry.entry.consequential and self.stopped_by is None:
                    self.stopped_by = self.entry.stopped_by = unknown
                    if self.error is None:
                        self.error, safe = stop_error(self.entry.owner.run_id, unknown), frame
        passed = b""
        if self.guards and not was_stopped:
            passed = b"".join([draft.raw for draft in (drafts[:safe] if self.error else drafts) if draft.raw])
        self.sanitized.credentials.scrub(drafts)
        if self._hides_job:
            drafts = self._name_job(drafts, at)
        if drafts:
            self._write(drafts, at)
        return passed

    def _name_job(self, drafts: list[Draft], at: int | None) -> list[Draft]:
        """Writes a job's id at once.

        A redaction hook holds a reply back until its end, but a job's id must outlive a crash. Returns the rest.
        """
        for place, draft in enumerate(drafts):
            if draft.text is not None:
                self._hides_job = False
                break
            if draft.kind is Kind.STATUS:
                self._hides_job = False
                self._write(drafts[: place + 1], at)
                self._release_held()
                return drafts[place + 1 :]
        return drafts

    def _write(self, drafts: list[Draft], at: int | None = None) -> None:
        self._reads_closed = False
        at = self._latest_at = max(at or self.entry.clock.now(), self._latest_at)
        if self._listener is not None:
            self._listener(self._stream.id, drafts, at)
        if self._pid != os.getpid():  # The stream, with any deltas that wait, is the parent's to write.
            return
        if self._redactor is not None:
            self.sanitized.credentials.drop_encoded_frames(drafts)
            scrub(drafts, self._stream.secrets)
            self._held += _timed(drafts, at)
        elif self.guards and all(map(may_join, drafts)):
            self._stream.add(_timed(drafts, at))
            if not self._has_deferred_write:
                self._has_deferred_write = True
                self.entry.recorder_context.defer(self.entry.owner.run_id, self._write_for_commit)
        else:
            self._stream.write(drafts, at)

    def _write_for_commit(self) -> None:
        """Writes the deltas that wait. It leaves the exchange's lock alone, which is held while a policy judges."""
        self._has_deferred_write = False
        try:
            if self._stream.has_waiting and not self._stream.write_waiting(_LOCK_WAIT_S):
                self.entry.recorder_context.defer(self.entry.owner.run_id, self._write_for_commit)
        except Exception:  # The log's thread must go on. They still wait, so the next write raises in the application.
            logger.exception("Some deltas could not be written.")

    def _release_held(self) -> None:
        if self._redactor is not None:
            held, self._held = self._held, []
            redact(held, self._redactor)
            self._stream.write(held)
