"""Decides which run a request belongs to, and keeps the entries of this process alive."""

import contextlib
import logging
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Final

from msgspec import structs

from runfold.producers.adapters.routes import is_unread_model_call
from runfold.producers.context import current, processes, spans, threads
from runfold.producers.errors import stop_error
from runfold.producers.recording import admission
from runfold.producers.recording.batches import wire
from runfold.producers.recording.batches.exchanges import BatchCreation, BatchFetch
from runfold.producers.recording.batches.known import BatchRuntime, KnownBatches
from runfold.producers.recording.batches.uploads import BatchUpload, is_upload
from runfold.producers.recording.embeddings import EmbeddingsExchange
from runfold.producers.recording.entry import ExchangeObserver, OpenEntry, RecorderContext
from runfold.producers.recording.exchange import ExchangeRecorder, reply_of
from runfold.producers.recording.failover import failover_in
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.recording.spans import Content, OpenSpan
from runfold.producers.recording.spend import NEVER_SENT, BothHolds, Hold, SpendRefusal, call_limit, is_refusal
from runfold.producers.tap.playback import PlaybackTransport
from runfold.schemas import Detail, Draft, Ending, Entry, Kind, Outcome, Purpose, Reason, RunfoldError, State, Unknown
from runfold.schemas.terms import terms_of

logger: Final = logging.getLogger("runfold")

ABANDON_AFTER_S: Final = 5.0
"""A reply that nobody has read for this long, in a run that the program has left, counts as abandoned."""

_WARN_EVERY_S: Final = 60.0
_RETRY_WITHIN_S: Final = 180.0
_REMEMBERED_FAILURES: Final = 1000
_REMEMBERED_JOBS: Final = 10_000


Answered = Callable[[int, Mapping[str, str]], None]


class ContextLostError(RunfoldError):
    """The cause that is recorded for an entry whose calls may have gone unseen."""


class Recorder:
    """Opens entries and begins exchanges.

    `template` is the entry of a call that is made outside any run. `commit` waits briefly for the local log.
    """

    def __init__(
        self,
        recorder_context: BatchRuntime,
        template: Entry,
        commit: Callable[[], None],
        playback: PlaybackTransport | None = None,
        directory: str = "",
    ) -> None:
        self.recorder_context: RecorderContext = recorder_context
        self._batch_runtime, self.template, self.commit = recorder_context, template, commit
        self.directory = directory
        """The local log's folder. By it a pool's process finds the ledger that a task's run belongs to."""
        self._metadata_template = structs.replace(
            template, capture="metadata", terms=structs.replace(terms_of(template), metadata_only=True)
        )
        self.playback = playback
        """If there is one, every tap sends its requests there."""
        self._warns_again_at = 0.0
        self._last_escape_at = 0
        processes.recorders.add(self)
        threads.install()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Resets its state, also in a forked child, whose parent goes on looking after what was open."""
        self._watched: set[OpenEntry] = set()
        self._spans: set[OpenSpan] = set()
        self._failures: OrderedDict[tuple[str | None, str | None], tuple[OpenEntry, int, float]] = OrderedDict()
        self._jobs: OrderedDict[tuple[str | None, str | None], OpenEntry] = OrderedDict()
        """By API and id, the jobs begun outside any run, so that their polls join them."""
        self.batches = KnownBatches(self._batch_runtime, self._stop_run)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def current(self) -> OpenEntry | None:
        return current.current(self.recorder_context)

    def outer(self) -> OpenEntry | None:
        """Returns the entry from which a run that is entered here inherits."""
        return current.outer(self.recorder_context)

    def defaults(self) -> Entry:
        """Returns what a run without an outer entry inherits.

        It may be the late work of a run that stores no content.
        """
        restricting = current.restricting(self.recorder_context)
        return self._metadata_template if restricting and restricting.entry.capture == "metadata" else self.template

    def open(
        self, run_id: str, entry: Entry, labels: dict[str, str], *, before: Callable[[OpenEntry], None] | None = None
    ) -> OpenEntry:
        """Opens an entry. `before` is given the new entry before its opening is written."""
        opened = OpenEntry(self.recorder_context, run_id, entry)
        if before is not None:
            before(opened)
        if not opened.keeps_values:
            for earlier in (*self._watched.copy(), *(span.entry for span in self._spans.copy())):
                earlier.keeps_values &= earlier.owner.run_id != run_id
        opened.open(labels)
        self._watch(opened)
        return opened

    def entries_of(self, run_id: str) -> list[OpenEntry]:
        """Returns the run's entries that are open in this process, or that still have an exchange open."""
        return [entry for entry in self._watched.copy() if entry.owner.run_id == run_id]

    def make_current(self, entry: OpenEntry) -> None:
        current.enter(entry)
        threads.install_for_entry()

    def leave(self, entry: OpenEntry, error: BaseException | None) -> None:
        """Closes an entry, and ends its being current.

        It may be called in another context than `make_current` was, as when a generator is finalized.
        """
        if current.leave(entry, self._last_escape_at) and error is None:
            error = ContextLostError(
                f"The run {entry.owner.run_id!r} was left in another context than it was entered in, and meanwhile "
                "calls were made outside it that may be its own, so it cannot complete. Enter and leave it in the "
                "task or thread that does its work."
            )
            logger.warning("%s", error)
        entry.hand_on(error)
        entry.close(error)
        self._unwatch_if_done(entry)

    def open_span(self, name: str, input: Content) -> tuple[OpenSpan, spans.SpanScope] | None:
        """Opens a span in the current run, and makes it current. Outside any run it does nothing."""
        if self._closed.is_set() or (entry := current.for_span(self.recorder_context)) is None:
            return None
        span = OpenSpan(entry, name, spans.parent_in(entry), input)
        self._spans.add(span)
        self._start_watching()
        return span, self.resume_span(span)

    def resume_span(self, span: OpenSpan) -> spans.SpanScope:
        """Makes an open span current for the code that runs now."""
        generator = current.holding_generator()
        span.may_idle = generator is not None
        spans.enter(scope := spans.SpanScope(span.id, generator))
        if generator is not None:
            threads.install_for_entry()
        return scope

    def end_span(self, span: OpenSpan, how: Ending, output: Content, error: BaseException | None) -> None:
        try:
            span.end(how, output, error)
        finally:
            self._spans.discard(span)

    def begin(self, sanitized: SanitizedRequest, entry: OpenEntry | None) -> ExchangeRecorder:
        """Begins to record a model call, or embeddings, that is about to be sent.

        Without an entry, it gets a run of its own. If a spend cap stops it, that is recorded as its reply, and
        `SpendRefusal` is raised.
        """
        payer = self._payer(entry)
        if entry is None:
            self._note_escape()
        else:
            current.note_call(entry)
        failure = None
        if sanitized.request.redirected_from:  # It is no retry, so it keeps its attempt.
            self._failures.pop(self._failure_key(entry, sanitized), None)
        elif sanitized.request.attempt or not sanitized.counts_retries:  # Google's SDK does not mark its retries.
            failure = self._failures.pop(self._failure_key(entry, sanitized), None)
        if failure is not None and time.monotonic() - failure[2] < _RETRY_WITHIN_S:
            entry = entry or failure[0]
            sanitized.request.attempt = sanitized.request.attempt or failure[1] + 1
        entry = entry or self._jobs.get((sanitized.request.api, sanitized.request.target_id))
        own_run = entry is None
        entry = entry or self._open_own_run()
        if (span := spans.span_detail(entry)) and sanitized.draft.detail:
            sanitized.draft.detail.span = span
        observer: ExchangeObserver | None = None
        is_judged = admission.needs_guard(sanitized, entry)
        hold, refusal = None, None
        try:
            if (limit := call_limit.get()) and sanitized.is_new_work:
                hold = limit(sanitized)
            if (spend := self.recorder_context.spend_guard) and (cap := spend.admit_call(payer or entry, sanitized)):
                hold = BothHolds(cap, hold) if hold else cap
            if is_judged or sanitized.mcp_servers:
                observer = self.recorder_context.request_guard.observe(entry, sanitized)
        except SpendRefusal as error:
            refusal = error
        except BaseException as error:
            if hold is not None:
                hold.end(None, NEVER_SENT)
            if own_run:
                entry.close(error)
                self._unwatch_if_done(entry)
            raise
        if sanitized.route.purpose is Purpose.EMBED:
            exchange: ExchangeRecorder = EmbeddingsExchange(entry, sanitized, self._ended)
        else:
            if (failover := failover_in(entry)) and not failover.sent:
                sanitized.request.replaces = failover.replaces
            exchange = ExchangeRecorder(entry, sanitized, self._ended, observer)
            if observer is not None and not is_judged:
                # It only watches, so the application gets each chunk as it comes.
                exchange.guards = entry.entry.consequential
            if failover:
                failover.sent.append((sanitized, exchange.turn))
        if own_run:
            entry.close(None)
        self._watch(entry)
        exchange.hold = hold
        if refusal is not None:
            headers, body = refusal.reply(sanitized)
            exchange.answered(refusal.status, headers)
            exchange.feed(body)
            exchange.end(Ending.EOF)
            raise refusal
        return exchange

    def may_wait(self, sanitized: SanitizedRequest, entry: OpenEntry | None) -> bool:
        """Returns whether `begin` may wait for the database or the log."""
        spend = self.recorder_context.spend_guard
        is_counted = spend is not None and spend.counts_call(self._payer(entry), sanitized)
        return is_counted or call_limit.get() is not None or admission.needs_guard(sanitized, entry)

    def _payer(self, entry: OpenEntry | None) -> OpenEntry | None:
        """Returns the entry whose caps hold. A thread that has outlived a run still has that run's."""
        return entry or current.restricting(self.recorder_context)

    def counts_other(self, outgoing: OutgoingRequest, entry: OpenEntry | None, *, for_anyone: bool = False) -> bool:
        """Returns whether a request that is no model call counts against a spend cap, and so needs `hold_other`."""
        spend = self.recorder_context.spend_guard
        return spend is not None and spend.counts_other(self._payer(entry), outgoing, for_anyone=for_anyone)

    def hold_other(self, outgoing: OutgoingRequest, entry: OpenEntry | None) -> Hold:
        """Counts such a request, or records its refusal and raises `SpendRefusal`. It waits for the database."""
        spend = self.recorder_context.spend_guard
        assert spend is not None
        try:
            return spend.admit_other(self._payer(entry), outgoing)
        except SpendRefusal as refusal:
            with self.other(outgoing, entry) as answered:
                answered(refusal.status, refusal.headers)
            raise

    def begin_batch(
        self, outgoing: OutgoingRequest, entry: OpenEntry | None, hold: Hold | None
    ) -> BatchCreation | None:
        """Begins to record a request that creates a batch, or returns None if it is no such request.

        Without an entry, it gets a run of its own.
        """
        api = wire.created_by(outgoing.method, outgoing.path or "", outgoing.headers)
        if api is None or self.playback or self._closed.is_set():
            return None
        if entry is not None:
            current.note_call(entry)
            return BatchCreation(self.batches, outgoing, api, entry, spans.span_detail(entry), hold, lambda: None)
        self._note_escape()
        own = self._open_own_run()

        def leave() -> None:
            own.close(None)
            self._unwatch_if_done(own)

        return BatchCreation(self.batches, outgoing, api, own, None, hold, leave)

    def upload_for_batch(self, outgoing: OutgoingRequest) -> BatchUpload | None:
        """Returns what notes the ids in a file, if the request may upload a batch's input."""
        return BatchUpload(self.batches, outgoing) if is_upload(outgoing) and not self.playback else None

    def fetch_of_batch(self, outgoing: OutgoingRequest) -> BatchFetch | None:
        """Returns what records the reply, if the request may poll, cancel or download a batch."""
        if self.playback or self._closed.is_set() or wire.object_in(outgoing.path or "") is None:
            return None
        return BatchFetch(self.batches, outgoing)

    def _open_own_run(self) -> OpenEntry:
        """Opens a run for a call outside any run.

        A thread that has outlived a run still has that run's restrictions.
        """
        entry = self.open(uuid.uuid4().hex, self.defaults(), {})
        if (ended := current.restricting(self.recorder_context)) is not None:
            entry.hosted, entry.restrictions = ended.hosted, ended.restrictions if ended.is_read_only else ()
        return entry

    def _is_own_run(self, entry: OpenEntry) -> bool:
        return entry.entry is self.template or entry.entry is self._metadata_template

    def _note_escape(self) -> None:
        self._last_escape_at = current.note_call(None)
        guarded = next((each for each in self._watched.copy() if each.entry.consequential and not each.closed), None)
        if guarded is not None and time.monotonic() >= self._warns_again_at:
            self._warns_again_at = time.monotonic() + _WARN_EVERY_S
            logger.warning(
                "A model call was made outside any run while the consequential run %r is open. If it belongs to that "
                "run, it is neither counted nor guarded there: put runfold.carry(function) on a worker's queue.",
                guarded.owner.run_id,
            )

    def _failure_key(self, entry: OpenEntry | None, sanitized: SanitizedRequest) -> tuple[str | None, str | None]:
        return None if entry is None or self._is_own_run(entry) else entry.id, sanitized.request.fingerprint

    def _ended(self, exchange: ExchangeRecorder) -> None:
        entry, sanitized = exchange.entry, exchange.sanitized
        if sanitized.request.fingerprint and (exchange.status is None or exchange.status >= 300):
            self._failures[self._failure_key(entry, sanitized)] = entry, sanitized.request.attempt, time.monotonic()
            if len(self._failures) > _REMEMBERED_FAILURES:
                self._failures.popitem(last=False)
        if sanitized.request.background and exchange.object_id and self._is_own_run(entry):
            self._jobs[sanitized.request.api, exchange.object_id] = entry
            if len(self._jobs) > _REMEMBERED_JOBS:
                self._jobs.popitem(last=False)
        if exchange.stopped_by is not None:
            self._stop(entry, exchange.stopped_by)
        self._unwatch_if_done(entry)

    def _stop(self, entry: OpenEntry, unknown: Unknown) -> None:
        entry.stopped_by = entry.stopped_by or unknown
        self._stop_run(entry.owner.run_id, unknown)

    def _stop_run(self, run_id: str, unknown: Unknown) -> None:
        for each in self.entries_of(run_id):
            each.stopped_by = each.stopped_by or unknown
        self.recorder_context.on_stop(run_id)

    def admit(self, outgoing: OutgoingRequest, entry: OpenEntry | None) -> None:
        """Raises if the run may not send this."""
        if entry is not None:
            admission.admit(outgoing, entry, self._stop)
        elif (ended := current.restricting(self.recorder_context)) is not None and ended.is_read_only:
            self.recorder_context.request_guard.admit_read_only(ended, outgoing)

    @contextlib.contextmanager
    def other(self, outgoing: OutgoingRequest, entry: OpenEntry | None, hold: Hold | None = None) -> Iterator[Answered]:
        """Records a request that is no model call. Give the reply's status and headers to what it yields.

        Outside any run it is only counted.
        """
        statuses: list[int] = []
        error_type = None
        with self._recording_other(outgoing, entry) if entry else contextlib.nullcontext() as record:

            def answered(status: int, headers: Mapping[str, str]) -> None:
                statuses.append(status)
                if record is not None:
                    record(status, headers)

            try:
                yield answered
            except BaseException as error:
                error_type = type(error).__name__
                raise
            finally:
                if hold is not None:
                    hold.end(next(iter(statuses), None), error_type)

    @contextlib.contextmanager
    def _recording_other(self, outgoing: OutgoingRequest, entry: OpenEntry) -> Iterator[Answered]:
        detail, at = Detail(request=structs.replace(SanitizedRequest(outgoing).request, headers={})), entry.clock.now()
        detail.span, stream = spans.span_detail(entry), entry.new_stream()

        def answered(status: int, headers: Mapping[str, str]) -> None:
            detail.reply = reply_of(status, headers, entry)
            if is_refusal(status, headers):
                entry.was_capped = True
                detail.outcome = Outcome(state=State.FAILED, reason=Reason.SPEND_CAP)

        try:
            yield answered
        finally:
            if detail.request and detail.outcome is None and is_unread_model_call(outgoing.method, outgoing.path or ""):
                detail.request.purpose = Purpose.UNREAD.value
            stream.write([Draft(Kind.OTHER_REQUEST, None, detail)], at)

    def meet_unknown(self, entry: OpenEntry, unknown: Unknown, cause: str) -> None:
        """Records an unknown event that is part of no reply. Raises if that stops the run."""
        unknown = structs.replace(unknown, allowed_by=self.recorder_context.allowed_by(unknown))
        entry.new_stream().write([Draft(Kind.UNKNOWN, cause, Detail(unknown=unknown))])
        if entry.entry.consequential and unknown.allowed_by is None:
            self._stop(entry, unknown)
            raise stop_error(entry.owner.run_id, unknown)

    def abandon_idle(self, run_id: str) -> None:
        for entry in self.entries_of(run_id):
            for exchange in list(entry.live) if entry.closed else ():
                exchange.abandon_if_idle(0, unread_too=True)

    def close(self, cause: BaseException) -> None:
        """Ends whatever is still open, so that no run has to wait for its expiry."""
        self._closed.set()
        for span in self._spans.copy():
            span.end(Ending.ABANDONED)
        for entry in self._watched.copy():
            for exchange in list(entry.live):
                exchange.end(Ending.ABANDONED)
            entry.close(cause)
        self._watched.clear()

    def _watch(self, entry: OpenEntry) -> None:
        self._watched.add(entry)
        self._start_watching()

    def _start_watching(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._keep_watch, name="runfold-watch", daemon=True)
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                self._thread.start()

    def _unwatch_if_done(self, entry: OpenEntry) -> None:
        if (entry.closed or entry.is_inherited) and not entry.live:
            self._watched.discard(entry)

    def _keep_watch(self) -> None:
        beat_every = self.template.expire_after_ms * 1000 // 3
        while not self._closed.wait(min(1.0, beat_every / 2e6)):
            for entry in self._watched.copy():
                for exchange in list(entry.live) if entry.closed else ():
                    exchange.abandon_if_idle(ABANDON_AFTER_S, unread_too=True)
                is_at_work = not entry.closed or any(exchange.idle_since is None for exchange in list(entry.live))
                if is_at_work:
                    entry.beat_if_due()
            for span in self._spans.copy():
                if (span.entry.closed or span.entry.is_inherited) and not span.may_idle:
                    span.entry.beat_if_due()
