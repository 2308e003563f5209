"""Records the HTTP exchanges that create, poll, cancel and download a batch, whoever sends them.

Their bodies can be larger than memory. Each waits in a temporary file without a name, and is read once it is whole.
"""

import contextlib
import dataclasses
import hashlib
import logging
import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from msgspec import structs

from runfold.log.records import LogError, RunKey
from runfold.producers.adapters.wire.shapes import dig, label
from runfold.producers.errors import stop_error, unretried
from runfold.producers.recording.batches import wire
from runfold.producers.recording.batches.known import KnownBatch, KnownBatches
from runfold.producers.recording.batches.results import ResultsRecorder, lines_of, unknown_in
from runfold.producers.recording.clock import current_clock
from runfold.producers.recording.entry import OpenEntry, new_id
from runfold.producers.recording.exceptions import message_of
from runfold.producers.recording.exchange import reply_of
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.recording.spend import Hold
from runfold.producers.recording.writer import StreamWriter
from runfold.schemas import (
    Closing,
    Detail,
    Draft,
    Ending,
    Entry,
    Fault,
    Kind,
    Outcome,
    Purpose,
    Reason,
    Reply,
    RunfoldError,
    State,
    Unknown,
)
from runfold.schemas.batches import BatchProgress
from runfold.schemas.payloads import Span
from runfold.schemas.vocabulary import RECORDED_HEADER, BatchApi

logger: Final = logging.getLogger("runfold")

_JOB_TIMEOUT_MS: Final = Entry(workflow="").job_timeout_ms
_BATCH_TIMEOUT_MS: Final = 72 * 3600 * 1000
"""In place of the default for jobs, which would give up just as a provider's own 24 hours end."""
_MAX_ERROR_BYTES: Final = 1 << 16


class _Spool:
    """A body on disk. A fault in keeping it must not reach the application, so it is raised by `view`."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(_MAX_ERROR_BYTES)  # noqa: SIM115
        self._fault: OSError | None = None
        weakref.finalize(self, self.file.close)  # The application may drop a reply without closing it.

    def write(self, chunk: bytes) -> None:
        try:
            if self._fault is None:
                self.file.write(chunk)
        except OSError as error:
            self._fault = error

    def rewind(self) -> int:
        """Returns its size."""
        if self._fault is not None:
            raise self._fault
        size = self.file.seek(0, 2)
        self.file.seek(0)
        return size

    def view(self) -> Any:
        if self.rewind() <= _MAX_ERROR_BYTES:
            return self.file.read()
        return mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)


class BatchExchange:
    """Call `answered`, `feed` for each decompressed chunk, and `end`, which may take long. None of them raises."""

    def __init__(self, batches: KnownBatches, outgoing: OutgoingRequest) -> None:
        self._batches, self._outgoing = batches, outgoing
        self._sanitized = SanitizedRequest(dataclasses.replace(outgoing, body=b""))
        self._body, self._unended = _Spool(), threading.Lock()
        self._reply: Reply | None = None
        self.error: RunfoldError | None = None
        """After `end`, what a consequential reader gets in place of the body."""

    def answered(self, status: int, headers: Mapping[str, str]) -> None:
        self._reply = reply_of(status, headers)

    def feed(self, chunk: bytes) -> None:
        self._body.write(chunk)

    def end(self, how: Ending, error: BaseException | None = None) -> None:
        """Records the exchange. Only the first call counts."""
        if not self._unended.acquire(blocking=False):
            return
        try:
            self._record(how, error)
        except Exception as fault:
            trace = None if isinstance(fault, RunfoldError | OSError) else fault
            logger.warning("A reply about a batch is not recorded. %s", fault, exc_info=trace)
            withheld = f"A reply about a batch is withheld from a consequential run, as it is not recorded. {fault}"
            self.error = self.error or unretried(LogError)(withheld)
        finally:
            self._release()

    def _release(self) -> None:
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            self._body.file.close()

    def _record(self, how: Ending, error: BaseException | None) -> None:
        raise NotImplementedError


def _status_drafts(status: wire.Status) -> list[Draft]:
    """Returns the events of a status. Whether the batch has ended is for the fold to say, once its results are read."""
    outcome = Outcome(
        state=State.IN_PROGRESS,
        reason=Reason.BACKGROUND,
        provider_status=status.batch.status,
        object_id=status.batch_id,
        running=True,
    )
    drafts = [Draft(Kind.STATUS, None, Detail(outcome=outcome, batch=status.batch))]
    return [*drafts, _error_draft(status.error)] if status.error else drafts


def _error_draft(error: Any) -> Draft:
    fault = Fault(code=label(dig(error, "code")), type=label(dig(error, "type") or dig(error, "status")))
    return Draft(
        Kind.ERROR, message if isinstance(message := dig(error, "message"), str) else None, Detail(error=fault)
    )


def _closing_draft(how: Ending, error: BaseException | None) -> Draft:
    closing = Closing(how=how, error_type=None if error is None else type(error).__name__[:256])
    return Draft(Kind.CALL_CLOSED, message_of(error), Detail(closing=closing))


class BatchCreation(BatchExchange):
    """The request that creates a batch, which is a call of its entry. Give its body to `sent`."""

    def __init__(
        self,
        batches: KnownBatches,
        outgoing: OutgoingRequest,
        api: BatchApi,
        entry: OpenEntry,
        span: Span | None,
        hold: Hold | None,
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(batches, outgoing)
        self._api, self._entry, self._span, self._on_end = api, entry, span, on_end
        self._hold = hold
        self._stream, self._at = entry.new_stream(), entry.clock.now()
        self._sent, self._digest = _Spool(), hashlib.sha256((outgoing.path or "").encode())
        timeout = entry.entry.job_timeout_ms
        self.request = structs.replace(
            self._sanitized.request,
            api=api.value,
            purpose=Purpose.CREATE.value,
            model=wire.model_in(outgoing.path or ""),
            background=True,
            service=entry.entry.service,
            release=entry.entry.release,
            credential=entry.entry.credential,
            job_timeout_ms=_BATCH_TIMEOUT_MS if timeout == _JOB_TIMEOUT_MS else timeout,
            redacting=entry.entry.capture == "full" and entry.recorder_context.redactor is not None,
        )

    def answered(self, status: int, headers: Mapping[str, str]) -> None:
        self._reply = reply_of(status, headers, self._entry)

    def sent(self, chunk: bytes) -> None:
        self._sent.write(chunk)
        self._digest.update(chunk)

    def _release(self) -> None:
        super()._release()
        with contextlib.suppress(OSError):
            self._sent.file.close()
        self._on_end()

    def _record(self, how: Ending, error: BaseException | None) -> None:
        request, reply, entry = self.request, self._reply, self._entry
        request.fingerprint, request.input_digest = self._digest.hexdigest(), self._digest.hexdigest()[:32]
        body = self._sent.view()
        uploaded = self._batches.input(self._outgoing.host, wire.input_file_in(self._api, body))
        progress, status = BatchProgress(uploaded or wire.asked_in(self._api, body)), None
        drafts = [
            Draft(Kind.CALL_STARTED, None, Detail(request=request, batch=progress.asked, span=self._span), at=self._at)
        ]
        if reply is not None:
            drafts.append(Draft(Kind.CALL_ANSWERED, None, Detail(reply=reply)))
            if reply.status >= 300:
                refusal = Outcome(state=State.FAILED, reason=Reason.HTTP_ERROR)
                drafts += [
                    _error_draft(wire.error_in(self._body.view())),
                    Draft(Kind.TERMINAL, None, Detail(outcome=refusal)),
                ]
            elif status := wire.status_in(self._api, self._body.view()):
                drafts += _status_drafts(status)
        if self._hold is not None:
            for draft in drafts:
                self._hold.see(draft.kind, draft.detail or Detail())
            self._hold.end(reply.status if reply else None, type(error).__name__ if error else None)
        if reply is not None and RECORDED_HEADER in reply.headers:  # The gateway's record is the batch.
            detail = Detail(request=structs.replace(self._sanitized.request, headers={}), reply=reply, span=self._span)
            self._stream.write([Draft(Kind.OTHER_REQUEST, None, detail)], self._at)
            return
        drafts.append(_closing_draft(how, error))
        self._sanitized.credentials.scrub(drafts)
        entry.recorder_context.clean(drafts)
        self._stream.write(drafts)
        if status and status.batch_id:
            progress.add(status.batch)
            run_id = entry.owner.run_id
            self._batches.remember(
                KnownBatch(run_id, self._stream.id, status.batch_id, request, self._at, entry.entry, progress)
            )
            self._batches.runtime.commit_or_raise("The id of a batch")  # Without it nobody could follow the batch.


class BatchFetch(BatchExchange):
    """A poll, a cancel or a download. It is recorded in the batch's own run, and only if it tells something new.

    A follower names the `batch`, and its request is an errand. Otherwise the path shows which batch it is, if any.
    """

    def __init__(
        self,
        batches: KnownBatches,
        outgoing: OutgoingRequest,
        batch: KnownBatch | None = None,
        actor: str | None = None,
    ) -> None:
        super().__init__(batches, outgoing)
        self._batch, self._is_errand, self._actor = batch, batch is not None, actor
        self.stop = threading.Event()
        """Set it to have `end` give up soon."""

    def _record(self, how: Ending, error: BaseException | None) -> None:
        outgoing, path = self._outgoing, (self._outgoing.path or "").replace("%3A", ":")
        if how != Ending.EOF or self._reply is None or self._reply.status != 200:
            return
        if (batch := self._batch or self._batches.find(outgoing.host, wire.object_in(path) or "")) is None:
            return
        latest, paths = batch.progress.latest, batch.paths
        if (outgoing.method, path) in (("GET", paths.status), ("POST", paths.cancel)):
            self._record_status(batch)
        elif outgoing.method == "GET":
            for source in (name for name, file_id in latest.sources.items() if paths.serves(path, file_id)):
                self._body.rewind()
                self._record_results(batch, wire.Status(batch.batch_id, latest), source, lines_of(self._body.file))

    def _record_status(self, batch: KnownBatch) -> None:
        status, latest = wire.status_in(batch.paths.api, self._body.view()), batch.progress.latest
        is_cancel = self._outgoing.method == "POST"
        if status is None and is_cancel:  # Google answers with an empty object.
            status = wire.Status(batch.batch_id, structs.replace(latest, results=None))
        if status is None or status.batch_id != batch.batch_id:
            return
        if is_cancel or (latest.ending is None and status.batch.status != latest.status):
            self._write(batch, status)
        if status.inline is not None:
            self._record_results(batch, status, wire.OUTPUT, map(bytes, status.inline))

    def _record_results(self, batch: KnownBatch, status: wire.Status, source: str, lines: Iterable[bytes]) -> None:
        progress, runtime = batch.progress, self._batches.runtime
        if (results := progress.results.get(source)) is None or not (progress.has_every_item or progress.unread):
            recorder = ResultsRecorder(runtime, batch, source, self._sanitized.credentials, self.stop)
            try:
                results = recorder.record(lines, by_place=status.inline is not None)
            finally:
                if batch.entry.consequential and recorder.unknown:
                    self._stop_run(batch, recorder.unknown)
        else:
            may_be_unknown = batch.entry.consequential and results.good < results.items
            if may_be_unknown and (unknown := unknown_in(runtime, batch, lines)):
                self.error = stop_error(batch.run_id, unknown)
            if status.inline is not None:  # Each later poll brings them again.
                return
        self._write(batch, status._replace(batch=structs.replace(status.batch, results=results)))

    def _stop_run(self, batch: KnownBatch, unknown: Unknown) -> None:
        """Stops the batch's own run, since that is the one which would act on the item."""
        self.error, entry = stop_error(batch.run_id, unknown), batch.entry
        owner = RunKey(batch.run_id, entry.workflow, entry.tenant, entry.consequential)
        draft = Draft(Kind.UNKNOWN, "An item of a batch has it. Its child run holds the item.", Detail(unknown=unknown))
        at = max(current_clock().now(), batch.created_at + 1)
        StreamWriter(self._batches.runtime.put, owner, new_id(), keeps_content=False).write([draft], at)
        self._batches.stop_run(batch.run_id, unknown)

    def _write(self, batch: KnownBatch, status: wire.Status) -> None:
        runtime, entry = self._batches.runtime, batch.entry
        request = structs.replace(
            self._sanitized.request,
            api=batch.created.api,
            purpose=(Purpose.CANCEL if self._outgoing.method == "POST" else Purpose.POLL).value,
            target_id=batch.batch_id,
            credential=batch.created.credential,
            errand=self._is_errand,
            actor=self._actor,
        )
        drafts = [
            Draft(Kind.CALL_STARTED, None, Detail(request=request)),
            Draft(Kind.CALL_ANSWERED, None, Detail(reply=self._reply)),
            *_status_drafts(status),
            _closing_draft(Ending.EOF, None),
        ]
        self._sanitized.credentials.scrub(drafts)
        runtime.clean(drafts)
        keeps = bool(status.error) and entry.capture == "full" and runtime.allows_content(batch.run_id)
        owner = RunKey(batch.run_id, entry.workflow, entry.tenant, entry.consequential)
        at = max(current_clock().now(), batch.created_at + 1)  # On a slower clock it would not join its batch.
        StreamWriter(runtime.put, owner, new_id(), keeps_content=keeps).write(drafts, at)
        batch.progress.add(status.batch)
        self._batches.remember(batch)
        runtime.commit_or_raise("A reply about a batch")
