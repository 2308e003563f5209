"""The parts of an open ledger, wired together. `Ledger` and `Run` are its public face."""

import contextlib
import functools
import logging
import operator
import socket
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Protocol, TypeVar

from msgspec import structs

from runfold.consumers.decoder import Record
from runfold.consumers.jobs.stored_batches import stored_batch
from runfold.log.control import ALLOWANCE, Controls
from runfold.log.records import EventBatch, LogError, RunKey
from runfold.log.writer import Writer
from runfold.producers.privacy.redaction import Redactor
from runfold.producers.recording.batches.known import KnownBatch
from runfold.producers.recording.entry import RecorderContext, RequestGuard, new_id
from runfold.producers.recording.recorder import Recorder
from runfold.producers.recording.writer import StreamWriter
from runfold.producers.tap.playback import PlaybackTransport
from runfold.projections.archive.reader import Archive, UnreachableBlocksError
from runfold.projections.store.database import Database, DatabaseError
from runfold.projections.store.writer import Store
from runfold.projections.views.models import RunSummary, RunView
from runfold.projections.views.queries import Queries
from runfold.runtime.attachment import Attachment
from runfold.runtime.backend import Backend
from runfold.runtime.embedded import EmbeddedBackend
from runfold.runtime.known_runs import KnownRun, KnownRuns
from runfold.runtime.live.tails import Tails
from runfold.runtime.live.tokens import ReplyTokens
from runfold.runtime.lookups import Lookups
from runfold.runtime.run_reader import RunReader
from runfold.runtime.spend.meter import SpendMeter
from runfold.schemas import Draft, Entry, Event, Reason, RunfoldError, Terms, Unknown
from runfold.schemas.decoding import Decoder
from runfold.schemas.names import clipped
from runfold.settings import Settings
from runfold.util import process

if TYPE_CHECKING:
    from runfold.consumers.notifications.notifier import Notifier
    from runfold.workflows.context import ToolContext
    from runfold.workflows.policy import Policy

logger: Final = logging.getLogger("runfold")

ADHOC_WORKFLOW: Final = "adhoc"

_COMMIT_TIMEOUT_S: Final = 2.0
_SIGTERM_TIMEOUT_S: Final = 5.0
_CONTROL_AGE_S: Final = 5.0
"""Nothing consequential begins on controls that were last read longer ago."""
_NOTIFY_ON_KAFKA_EVERY_S: Final = 3.0
"""A fleet of applications shares one database, and workers look more often."""

_Answer = TypeVar("_Answer")


class LedgerClosedError(RunfoldError):
    """The ledger takes no more events."""


class UnknownRunError(RunfoldError, LookupError):
    """The projections hold no run of that id."""


@dataclass(frozen=True)
class Remaining:
    """Events that the log of record does not have. It is false when there are none."""

    buffered: int
    """Events only in this process's memory."""
    spooled: int
    """Events on this machine's disk, waiting for Kafka. They outlive the process."""
    lost: int
    """Events given up since the ledger was opened."""
    cause: str | None

    def __bool__(self) -> bool:
        return bool(self.buffered or self.spooled or self.lost)

    def __str__(self) -> str:
        counts = f"{self.buffered} events are only in memory, {self.spooled} wait in the spool, {self.lost} were lost."
        return f"{counts} {self.cause or ''}".strip()


class Subscriber(Protocol):
    def close(self) -> None: ...

    def disown(self) -> None: ...


class Runtime(RecorderContext):
    """Holds a ledger's log, database, recorder and controls. It is also the `ToolRuntime` of the ledger's tools."""

    def __init__(
        self,
        settings: Settings,
        redactor: Redactor | None,
        policy: "Policy | None" = None,
        playback: PlaybackTransport | None = None,
        *,
        is_command: bool = False,
    ) -> None:
        """A command sends notifications only once it has written, so one that only reads never waits for them."""
        self.settings, self.redactor, self.policy = settings, redactor, policy or _policy_in(settings)
        self.database = Database(settings.projections_url)
        self.queries, self.archive = Queries(self.database), Archive.at(self.database, settings.archive_url)
        self.backend = _backend(settings, Store(self.database))
        self.writer = Writer(self.backend.log, self.backend.committed)
        self.controls = Controls(self.backend.control_log, settings.log_timeout)
        self.evaluations = Controls(lambda: self.backend.control_log("evaluations"), settings.log_timeout)
        """Trials and reviews. Nothing is read of them before the first use."""
        self.subscriptions: set[Subscriber] = set()
        self.attached: dict[str, Attachment] = {}
        """The attached rollouts, by workflow."""
        self.before_closing: set[Callable[[], None]] = set()
        """Each ends work of runfold's own that still records, such as shadows."""
        self.tails = Tails(self.backend.offset_log, self.controls)
        secret = settings.reply_secret
        self.reply_tokens = ReplyTokens(secret.get_secret_value() if secret else None, self.database)
        template = Entry(
            workflow=ADHOC_WORKFLOW,
            capture=settings.capture,
            expire_after_ms=round(settings.expire_after * 1000),
            approval_timeout_ms=round(settings.approval_timeout * 1000) if settings.approval_timeout else None,
            service=settings.service,
            release=settings.release,
            terms=Terms(
                metadata_only=settings.capture != "full", redacted=redactor is not None, spend_cap=settings.run_cap
            ),
        )
        self.spend = SpendMeter(settings, self.database, self.controls, is_playback=playback is not None)
        self.recorder = Recorder(self, template, self.commit, playback, str(settings.dir.resolve()))
        self._remaining: Remaining | None = None
        self._is_closing = self._warned_of_late_events = False
        self.known_runs = KnownRuns(settings, self.recorder, self.backend.log, self.database, self.queries)
        self._stalled_at: int | None = None
        self._notifier = None if playback else _notifier(settings, self.database)
        process.register(self)
        if self._notifier is not None and not is_command:
            self._notifier.start()
            if not settings.kafka:
                self.backend.committed()  # So that it also folds what a dead process left, and announces that.

    def put(self, batch: EventBatch) -> None:
        if self._remaining is None:
            self.writer.put(batch)
            if not self._is_closing:
                self.controls.start()
            if self._notifier is not None:
                self._notifier.start()
        elif not self._warned_of_late_events:
            self._warned_of_late_events = True
            logger.warning("The ledger is closed, so calls through its clients are no longer recorded.")

    def defer(self, run_id: str, work: Callable[[], None]) -> None:
        if self._remaining is None:
            self.writer.defer(run_id, work)

    def allowed_by(self, unknown: Unknown) -> str | None:
        if unknown.type in self.settings.allow:
            return "RUNFOLD_ALLOW"
        if (playback := self.recorder.playback) and unknown.type in playback.allowed:
            return playback.allowed[unknown.type]
        allowance = self.controls.get(ALLOWANCE, unknown.type)
        return None if allowance is None else clipped(allowance.actor) or ALLOWANCE

    @functools.cached_property
    def tool_context(self) -> "ToolContext":
        """Returns what this ledger's tools share. A ledger without tools never pays for importing that."""
        from runfold.workflows.authority.store import Authority
        from runfold.workflows.context import ToolContext
        from runfold.workflows.policy import NoPolicy

        return ToolContext(
            runtime=self,
            authority=Authority(self.database, self.backend.restore_claims),
            policy=self.policy or NoPolicy(),
            is_shared=not (self.settings.kafka and self.database.is_sqlite),
            keeps_content=self.settings.capture == "full",
            folder=self.settings.dir,
            catch_up=None if self.recorder.playback else self.backend.catch_up,
            playback=self.recorder.playback,
        )

    @functools.cached_property
    def log_name(self) -> str:
        if self.settings.kafka:
            return f"{self.settings.kafka} {self.settings.topic_prefix}"
        folder, inode = self.settings.dir.resolve(), None
        with contextlib.suppress(OSError):  # Two containers of a pod may each have their own folder at one path.
            inode = operator.attrgetter("st_dev", "st_ino")(folder.stat())
        return f"{socket.gethostname()} {folder} {inode}"

    @property
    def spend_guard(self) -> SpendMeter:
        return self.spend

    @property
    def request_guard(self) -> RequestGuard:
        from runfold.workflows.hosted.guard import HostedRequestGuard

        return HostedRequestGuard(self.tool_context)

    def block(self, run_id: str, cause: str, *, waits: bool = True) -> None:
        """Blocks a run's tools in the database, so that no other process runs one while the projections lag."""
        try:
            block = functools.partial(self.tool_context.authority.block, f"run:{run_id}", cause)
            self.known_runs.lookups.ask(block, waits=waits, must_run=True)
        except DatabaseError as error:
            logger.warning("Other processes learn of this (%s) only once run %r is folded. %s", cause, run_id, error)

    def on_stop(self, run_id: str) -> None:
        self.block(run_id, Reason.UNKNOWN_EVENT)

    def refresh(self) -> None:
        """Commits, and folds an embedded log. That also gives the authority tables back what they have lost."""
        self.commit()
        self.backend.refresh()

    def stored_batch(self, host: str | None, object_id: str) -> KnownBatch | None:
        """Returns the batch at that host which has this id or a file with it, after a `refresh`."""
        self.refresh()
        return stored_batch(self.database, host, object_id)

    def summary(self, run_id: str) -> RunSummary | None:
        """Returns the run's row after a `refresh`. On Kafka it may lag."""
        self.refresh()
        return self.queries.summary(run_id)

    def wait(self, run_id: str, timeout: float) -> RunView:
        """Returns the run once all that this ledger appended to it is folded, or raises TimeoutError."""
        self._await_folded(run_id, timeout)
        if (view := self.queries.view(run_id)) is None:
            raise UnknownRunError(f"There is no run {run_id!r} in {self.database}.")
        return view

    def _await_folded(self, run_id: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self.recorder.abandon_idle(run_id)
        remaining = self.flush(timeout, deferred_of=[run_id])
        if remaining.buffered or remaining.spooled or self.writer.owes_gap(run_id):
            raise TimeoutError(f"The run {run_id!r} did not reach the log of record. {remaining}")
        self.backend.await_folded(run_id, deadline)

    def folded(self, run_id: str) -> RunReader:
        """Waits as `view` does, and returns a reader. It builds no view, and so unpacks no content."""
        self._await_folded(run_id, self.settings.log_timeout)
        return self.reader(run_id)

    def view(self, run_id: str) -> RunView:
        """Returns what `wait` does, within `log_timeout`."""
        return self.wait(run_id, self.settings.log_timeout)

    def reader(self, run_id: str) -> RunReader:
        """Returns a reader of what has been folded of the run, which fetches only what it is asked for."""
        return RunReader(run_id, self.database, self.records, self.decoder())

    def decoder(self) -> Decoder:
        """Returns a decoder for stored records. With the archive's writer schemas it needs no broker or registry."""
        return self.backend.decoder(self.archive.schema)

    def events(self, run_id: str, streams: Collection[str] | None = None) -> list[Event]:
        """Returns the folded events that can still be had, of these streams or else of the whole run."""
        return self.reader(run_id).events(streams)

    def records(self, run_id: str, source: str, partition: int, offsets: Sequence[int]) -> Sequence[Record]:
        """Returns those of the run's records at these ascending offsets that the archive or the log has.

        It raises UnreachableBlocksError if the log lacks some that the archive's object store cannot give.
        """
        unreachable = None
        try:
            found: list[Record] = [*self.archive.records(run_id, source, partition, offsets)]
        except UnreachableBlocksError as error:
            found, unreachable = [*error.found], error
        if rest := sorted(set(offsets).difference(record.offset for record in found)):
            found += [each for each in self.backend.fetch(source, partition, rest) if each.key == run_id.encode()]
            found.sort(key=operator.attrgetter("offset"))
            if unreachable and not {record.offset for record in found}.issuperset(rest):
                raise unreachable
        return found

    def check_open(self) -> None:
        if self._is_closing:
            raise LedgerClosedError("The ledger is closed. Open a new one.")

    def commit(self) -> None:
        """Commits to the local log, if that is quick. A log in trouble has been reported, and is tried again."""
        writer, end = self.writer, self.writer.end
        if writer.error is None and self._remaining is None and self._stalled_at != end:
            try:
                writer.commit(_COMMIT_TIMEOUT_S, deferred_of=())
            except LogError:
                self._stalled_at = end  # Nobody waits for it again until it has moved.

    def commit_or_raise(self, what: str) -> None:
        """Returns once what the caller has put is in the local log, or raises LogError."""
        if self._remaining is not None:
            raise LogError(f"{what} was not recorded, as the ledger is closed.")
        lost = self.writer.lost_before_awaited()
        try:
            self.writer.commit(self.settings.log_timeout, verified=True, deferred_of=())
        except LogError as error:
            raise LogError(f"{what} is not in the log, and is lost if this process ends first. {error}") from error
        if self.writer.lost > lost:
            raise LogError(f"{what} may not be in the log, as events were lost meanwhile. {self.writer.loss}")

    def flush(self, timeout: float, *, synced: bool = False, deferred_of: Collection[str] | None = None) -> Remaining:
        """Waits until the log of record has all that was recorded so far, and returns what it lacks.

        With `deferred_of`, the replies that other runs are streaming may stay in memory until their usual commit.
        """
        if self._remaining is not None:
            return self._remaining
        deadline, writer = time.monotonic() + timeout, self.writer
        buffered, cause = self._commit_all(timeout, synced=synced, deferred_of=deferred_of)
        while True:
            spooled, why = self.backend.undelivered(writer.end, deadline)
            if cause or not writer.is_exposed():
                break
            buffered, cause = self._commit_all(deadline - time.monotonic())  # The file went while we waited.
        return Remaining(buffered, spooled, writer.lost, cause or why)

    def _commit_all(
        self, timeout: float, *, synced: bool = False, deferred_of: Collection[str] | None = None
    ) -> tuple[int, str | None]:
        """Commits, and returns how many events stay in memory, and why."""
        try:
            self.writer.commit(timeout, synced=synced, verified=True, deferred_of=deferred_of)
        except LogError as error:
            return self.writer.buffered, str(error)
        return 0, None

    def make_durable(self, what: str) -> None:
        """Waits until the log of record has all that was written and the controls are current, or raises LogError."""
        if self._is_closing:
            raise LogError(f"{what} needs the log of record, and the ledger is closed.")
        lost = self.writer.lost_before_awaited()
        remaining = self.flush(self.settings.log_timeout, synced=not self.settings.kafka, deferred_of=())
        if remaining.lost > lost:
            raise LogError(f"{what} needs the log of record. {self.writer.loss}")
        if remaining.buffered or remaining.spooled or remaining.cause:
            raise LogError(f"{what} needs the log of record. {remaining.cause or remaining}")
        try:
            self.controls.sync(within=_CONTROL_AGE_S)
        except LogError as error:
            raise LogError(f"{what} needs current controls. {error}") from error

    def stop_of(self, run_id: str) -> Unknown | None:
        """Returns the unknown event that has stopped a run, as far as the projections know."""
        with contextlib.suppress(DatabaseError, LogError):
            if self.settings.database_url or not self.settings.kafka:
                run = self.summary(run_id)
                view = self.queries.view(run_id) if run and run.reason == Reason.UNKNOWN_EVENT else None
                for each in view.unknown_events if view else ():
                    if not (each.released or each.allowed_by):
                        return Unknown(category=each.category, type=each.type, api=each.api)
        return None

    def owner(self, run_id: str) -> RunKey:
        """Returns the run's workflow and tenant, and whether it is consequential, as far as they are known."""
        return self.known_runs.get(run_id).owner

    def allows_content(self, run_id: str) -> bool:
        """Returns whether what this process writes about a run from outside it may have content. It may wait."""
        return self.known_runs.allows_content(self.known_runs.get(run_id, waits=True))

    def look_up(self, query: Callable[[], _Answer], *, waits: bool = False) -> _Answer:
        """Runs a query of the database. Unless it `waits`, it raises DatabaseError when the answer is slow."""
        return self.known_runs.lookups.ask(query, waits=waits)

    def append(
        self,
        run: str | RunKey | KnownRun,
        drafts: Sequence[Draft],
        stream_id: str | None = None,
        at: int | None = None,
        *,
        verbatim: bool = False,
    ) -> None:
        """Writes events about a run from outside its entries, as a stream of their own. It does not commit them.

        It names the run's tenant in each act, applies the redaction hook, and keeps only the content that the run's
        terms allow. `verbatim` skips those three, and is only for trials and for events without text.
        A run that is given by its id is looked up. An act that comes before its run keeps no content.
        """
        if isinstance(run, str):
            run = self.known_runs.get(run, waits=any(draft.text for draft in drafts))
        elif isinstance(run, RunKey):
            run = KnownRun(run)
        copies = [structs.replace(draft) for draft in drafts]
        if not verbatim:
            for draft in copies:
                if draft.detail and draft.detail.act:
                    act = structs.replace(draft.detail.act, tenant=run.owner.tenant)
                    draft.detail = structs.replace(draft.detail, act=act)
            self.clean(copies)
        is_early = run.terms is None and any(draft.detail and draft.detail.act for draft in drafts)
        keeps_content = verbatim or (not is_early and self.known_runs.allows_content(run))
        StreamWriter(self.put, run.owner, stream_id or new_id(), keeps_content=keeps_content).write(copies, at)

    def close(self, cause: BaseException | None = None, *, from_signal: bool = False) -> Remaining:
        """Ends what is open, flushes and closes.

        With `from_signal`, the interrupted code may hold anything, so nothing is folded or closed.
        """
        if self._remaining is not None:
            return self._remaining
        for end in () if from_signal else self.before_closing.copy():
            end()
        self._is_closing = True
        self.recorder.close(cause or LedgerClosedError("The ledger was closed while the run was open."))
        timeout = self.settings.log_timeout
        self._remaining = remaining = self.flush(min(timeout, _SIGTERM_TIMEOUT_S) if from_signal else timeout)
        if remaining:
            logger.warning("The ledger is closed. %s", remaining)
        if not from_signal:
            self.spend.close()
            self.writer.stop()
            self.controls.close()
            self.evaluations.close()
            for subscription in self.subscriptions.copy():
                subscription.close()
            self.tails.close()
            self.backend.close()
            if self._notifier is not None:
                self._notifier.close()
            self.database.close()
            if self.recorder.playback:
                self.recorder.playback.disconnect()
            process.unregister(self)
        return remaining

    def before_fork(self) -> None:
        self.database.before_fork()
        self.backend.before_fork()

    def after_fork(self, *, in_child: bool) -> None:
        self.backend.after_fork(in_child=in_child)
        self.database.after_fork(in_child=in_child)
        if in_child:
            self.writer = self.writer.successor_in_child()
            self.controls.after_fork_in_child()
            self.evaluations.after_fork_in_child()
            self.known_runs.lookups = Lookups()
            while self.subscriptions:
                self.subscriptions.pop().disown()
            self.tails = self.tails.successor_in_child()
            self.recorder.start_afresh()
            self.spend.start_afresh()
            if self._notifier is not None:
                self._notifier.start_afresh()


def _policy_in(settings: Settings) -> "Policy | None":
    if settings.policy is None:
        return None
    from runfold.workflows.cedar import CedarPolicy

    return CedarPolicy(settings.policy, settings.policy_entities)


def _notifier(settings: Settings, database: Database) -> "Notifier | None":
    if settings.notify_url is None or settings.replay or (settings.kafka and not settings.database_url):
        return None
    from runfold.consumers.notifications.notifier import Notifier

    return Notifier(settings, database, _NOTIFY_ON_KAFKA_EVERY_S if settings.kafka else None)


def _backend(settings: Settings, store: Store) -> Backend:
    if not settings.kafka:
        return EmbeddedBackend(settings, store)
    from runfold.runtime.kafka import KafkaBackend

    return KafkaBackend(settings, store)
