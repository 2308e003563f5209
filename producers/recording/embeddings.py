"""Records a request for embeddings as one event: model, usage and outcome, and never the input or the vectors."""

import contextlib
import dataclasses
import hashlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Final

from msgspec import structs

from runfold.producers.adapters import stops
from runfold.producers.adapters.embeddings import EmbeddingsReader, requested_model
from runfold.producers.recording.compression import EncodingError, decompressed
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exchange import ExchangeRecorder, reply_of
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.recording.spend import is_refusal
from runfold.schemas import Detail, Draft, Ending, Kind, Outcome, Purpose, Reason, Reply, State
from runfold.schemas.vocabulary import RECORDED_HEADER

_NO_REPLY: Final = stops.Stop(State.FAILED, Reason.CONNECTION_FAILED)


def sanitized_of(outgoing: OutgoingRequest) -> SanitizedRequest:
    """Sanitizes any request that is recorded with its reply. The input of embeddings is neither parsed nor kept."""
    if outgoing.route.purpose is not Purpose.EMBED:
        return SanitizedRequest(outgoing)
    sanitized = SanitizedRequest(dataclasses.replace(outgoing, body=b""))
    request = sanitized.request
    body = outgoing.body
    with contextlib.suppress(EncodingError):
        body = decompressed(body, outgoing.content_encoding)
    sanitized.body_bytes = len(body)
    request.model = request.model or requested_model(body)
    digest = hashlib.sha256(repr((request.purpose, request.model)).encode())
    digest.update(body)
    request.fingerprint = digest.hexdigest()
    return sanitized


class EmbeddingsExchange(ExchangeRecorder):
    """An exchange that is driven like a model call's, but is no turn of a conversation, and guards nothing.

    Until its one event is written, the run lacks a stream and so cannot read completed.
    """

    def __init__(
        self, entry: OpenEntry, sanitized: SanitizedRequest, on_end: Callable[[ExchangeRecorder], None]
    ) -> None:
        self.entry, self.sanitized, self._on_end = entry, sanitized, on_end
        self.guards = self.ended = self._was_read = False
        self.error = self.status = self.stopped_by = self.idle_since = self.object_id = None
        self._stream, self._pid, self._lock = entry.new_stream(), os.getpid(), threading.RLock()
        self._found, self._began_at = EmbeddingsReader(), entry.clock.now()
        self._reply: Reply | None = None
        entry.live.add(self)

    def answered(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.idle_since, self._reply = status, time.monotonic(), reply_of(status, headers, self.entry)
        self._is_capped = is_refusal(status, headers)
        self.entry.was_capped |= self._is_capped

    def feed(self, chunk: bytes) -> bytes:
        self._was_read = True
        self._found.feed(chunk)
        return b""

    def catch_up(self) -> None:
        """Does nothing, since no chunk is ever queued."""

    def abandon_if_idle(self, seconds: float, *, unread_too: bool) -> None:
        since = self.idle_since
        if since is not None and time.monotonic() - since >= seconds and (self._was_read or unread_too):
            self.end(Ending.ABANDONED)

    def end(self, how: Ending, error: BaseException | None = None) -> bytes:
        if self._pid != os.getpid():
            return b""
        with self._lock:
            if self.ended:
                return b""
            self.ended = True
        found, stop = self._found, self._stop(how)
        is_error = stop is stops.HTTP_ERROR
        reason = Reason.SPEND_CAP if self._is_capped else stop.reason
        detail = Detail(
            request=structs.replace(self.sanitized.request, headers={}),
            reply=self._reply,
            outcome=Outcome(state=stop.state, reason=reason, model=None if is_error else found.model),
            usage=None if is_error else found.usage(final=stop is stops.DONE),
            span=(self.sanitized.draft.detail or Detail()).span,
        )
        is_copy = self._reply is not None and RECORDED_HEADER in self._reply.headers
        stored = structs.replace(detail, usage=None) if is_copy else detail
        self._stream.write([Draft(Kind.OTHER_REQUEST, None, stored)], self._began_at)
        if self.hold is not None:
            self.hold.see(Kind.OTHER_REQUEST, detail)
            self.hold.end(self.status, type(error).__name__)
        self.entry.live.discard(self)
        self._on_end(self)
        return b""

    def _stop(self, how: Ending) -> stops.Stop:
        if self.status is None and how == Ending.BROKEN:
            return _NO_REPLY
        if self.status is not None and self.status >= 300:
            return stops.HTTP_ERROR
        if how != Ending.EOF or not self._found.is_closed:
            return stops.CUT
        return stops.DONE if self._found.has_vectors else stops.UNKNOWN
