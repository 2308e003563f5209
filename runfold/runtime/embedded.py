"""The embedded backend: the local log is the log of record, and whichever process uses the ledger folds it."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from runfold.consumers.archiving.embedded import LogArchiver
from runfold.consumers.pipeline import BehindError, Pipeline, checksum
from runfold.consumers.retention.markers import FORGET
from runfold.consumers.retention.pruner import Pruner
from runfold.consumers.retention.removed import RemovedRuns
from runfold.consumers.run_expiry import expiry_batches, sweep
from runfold.log.control import ControlLog, LocalControlLog, LogName, local_controls
from runfold.log.feeds import Feed, FeedOptions, LocalFeed
from runfold.log.local.compaction import give_back_pages, pack
from runfold.log.local.erasure import EmbeddedFiles, scrub
from runfold.log.local.log import LocalLog
from runfold.log.local.patching import LogPatcher
from runfold.log.offset_log import LocalOffsetLog, OffsetLog
from runfold.log.records import LogError, LogPosition, Record
from runfold.log.writer import pause_after
from runfold.projections.analytics.price_file import load_prices
from runfold.projections.archive.losses import note_gap
from runfold.projections.archive.reader import Archive
from runfold.projections.archive.unfolded import require_folded
from runfold.projections.authority.restore import UnfoldedEvents
from runfold.projections.store.folded_news import note_refolds
from runfold.projections.store.writer import Store
from runfold.runtime.snapshot_feed import SnapshotFeed
from runfold.schemas import RunfoldError
from runfold.schemas.decoding import Decoder, SchemaLookup
from runfold.settings import Settings
from runfold.util.process import idle_for_ever, start_daemon

logger: Final = logging.getLogger("runfold")

FOLD_EVERY_S: Final = 1.0
"""Readers fold before they read. This is for those who query the tables, and keeps a reader's share small."""

_SWEEP_EVERY_S: Final = 10.0
_POLL_S: Final = 0.1
_PACKING_STEPS: Final = 32
"""The most in one turn, so that closing does not wait for all of a large log that was never patched."""


class EmbeddedBackend:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._prices = load_prices(settings.prices)
        self.log = LocalLog(settings.dir / "log.db")
        self._store, self._files, self._retention_days = store, EmbeddedFiles(self.log), settings.retention_days
        self._seen_head: LogPosition | None = None
        self._has_lost_log = False
        self._is_playback = settings.replay is not None
        self._archive_url = None if self._is_playback else settings.archive_url
        self._archive = Archive.at(store.database, self._archive_url) if self._archive_url else None
        self._log_timeout = settings.log_timeout
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pipeline: Pipeline | None = None
        self._pruner: Pruner | None = None
        self._patcher = LogPatcher(self.log)
        self._archiver: LogArchiver | None = None
        if url := self._archive_url:
            self._archiver = LogArchiver(self.log, self._store, url, self._schema, lambda one: one is self._archiver)
        self._folding = threading.RLock()
        self._closed = threading.Event()
        self._has_thread = False
        self._grown = False
        self._folded: tuple[LogPosition, int, int] | None = None
        """The log's end and size, and the database's losses, when it was last folded. If all stay, so has the log."""

    def committed(self) -> None:
        self._grown = True
        if self._archiver is not None:
            self._archiver.start()
        if not self._has_thread:
            self._has_thread = True  # Starting one takes a while, in which another caller would start a second.
            self._has_thread = bool(start_daemon("runfold-fold", self._keep_up))  # Without one, `close` will fold.

    def _keep_up(self) -> None:
        swept, failing, pause = time.monotonic(), False, _SWEEP_EVERY_S
        closed = self._closed
        while not closed.wait(FOLD_EVERY_S):
            if closed is not self._closed:
                idle_for_ever()
            if not self._grown and self.log.file.inodes.is_gone():
                continue
            if (
                self._grown
                or time.monotonic() - swept > pause
                or (not failing and self._pruner and self._pruner.is_due)
            ):
                began = time.thread_time()
                swept, failing = time.monotonic(), not self._try_refresh(quietly=failing)
                pause = pause_after(time.thread_time() - began, _SWEEP_EVERY_S) if failing else _SWEEP_EVERY_S

    def _try_refresh(self, *, quietly: bool = False) -> bool:
        try:
            self.refresh()
            self._remove_what_is_due()
            self._pack()
        except Exception as error:
            if not quietly:
                trace = not isinstance(error, RunfoldError)
                logger.warning("Events are in the log, but could not be folded yet. %s", error, exc_info=trace)
            return False
        return True

    def _remove_what_is_due(self) -> None:
        """Carries out erasures and pruning.

        Only a ledger that writes comes here, so a command that reads never prunes.
        """
        with self._folding:
            if (pipeline := self._pipeline) is None:
                return
            pipeline.removed.apply_markers()
            self._erase_forgotten(pipeline)
            if self._retention_days is not None:
                self._pruner = self._pruner or Pruner(self._store, pipeline.source, self._retention_days, self._files)
                try:
                    self._pruner.maintain([0])
                except RunfoldError as error:
                    logger.warning("Old runs could not be pruned yet. %s", error)

    def _pack(self, *, to_the_end: bool = False) -> None:
        """Packs only what is folded, as only that may be erased. A log that is not packed is merely larger."""
        with contextlib.suppress(RunfoldError):
            for step in range(1, _PACKING_STEPS + 1):
                with self._folding:  # A reader gets its turn between two steps.
                    if self._pipeline is None or (self._closed.is_set() and not to_the_end):
                        return
                    folded = self._pipeline.position(0)
                    if not self._patcher.step(folded) or step == _PACKING_STEPS:
                        [patched] = self.log.file.row("SELECT patched FROM head")
                        pack(self.log, before=min(folded, patched), to_the_end=to_the_end)
                        give_back_pages(self.log, keeps_spare=not to_the_end)
                        return

    def _erase_forgotten(self, pipeline: Pipeline) -> None:
        removed = pipeline.removed
        if removed.run_ids:
            erased = self._files.erase(removed.run_ids, before=self._store.positions(pipeline.source).get(0, 0))
            self._files.erase_deliveries(removed.webhook_keys)
            removed.run_ids, removed.webhook_keys = set(), set()
            if erased:
                with contextlib.suppress(LogError):  # Then later commits overwrite the WAL.
                    scrub(self.log.file.path, rewrite=False, timeout_s=_POLL_S)

    def undelivered(self, end: int, deadline: float) -> tuple[int, str | None]:
        return 0, None

    def await_folded(self, run_id: str, deadline: float) -> None:
        self.refresh()

    def refresh(self) -> None:
        with self._folding:
            self._grown = False
            if self._pipeline is None or self._pipeline.source != self.log.source():
                self._pipeline, self._pruner = self._new_pipeline(), None
            pipeline = self._pipeline
            now = time.time_ns() // 1000
            self._catch_up(pipeline)
            while expiries := sweep(self._store, pipeline.source, [0], now):
                self.log.append(expiry_batches(expiries))
                self._catch_up(pipeline)

    def catch_up(self, operation_id: str) -> Mapping[str, UnfoldedEvents]:
        """Folds the log to its end.

        Whichever process folds a batch has restored what it showed before the position moves.
        """
        self._has_kept_log()
        self.refresh()
        if self._archive is not None:
            require_folded(self._archive, self.log.source(), time.monotonic() + self._log_timeout)
        return {}

    def restore_claims(self) -> bool:
        try:
            self.refresh()
            return self._has_kept_log()
        except RunfoldError:
            return False

    def _has_kept_log(self) -> bool:
        """Returns whether the log has kept its events since a write first relied on it."""
        with self._folding:
            head, earlier = self.log.head(), self._seen_head
            self._has_lost_log |= earlier is not None and not earlier.is_reached_by(head)
            self._seen_head = head
            return earlier is not None and not self._has_lost_log

    def _new_pipeline(self) -> Pipeline:
        source = self.log.source()
        removed = RemovedRuns(self._store.database, lambda: local_controls(self.log, FORGET))
        return Pipeline(
            self._store, source, self.decoder(), removed=removed, prices=self._prices, restores=not self._is_playback
        )

    def _rewind_if_cut_back(self, source: str) -> bool:
        if last := self._store.last_folded(source, 0):
            # A power cut can take the log's last commits and spare the database's; so can restoring a copy.
            found = self.log.at([last[0]])
            if last[0] < self.log.end() and not found:
                return False  # The record has been erased.
            if [(record.offset, checksum(record)) for record in found] != [last]:
                logger.warning("The log %s is not as it was when last folded. Folding it again.", self.log.file.path)
                self._store.rewind(source, 0)
                return True
        return False

    def _catch_up(self, pipeline: Pipeline) -> None:
        position = self._store.positions(pipeline.source).get(0, 0)
        self.log.recover_strays()
        head = self.log.head()
        end, found = head.offset, (head, self.log.size(), self._store.database.inodes.losses)
        if (position != end or found != self._folded) and self._rewind_if_cut_back(pipeline.source):
            position = 0
            pipeline.start_over(0)
        elif position < end and self._folded is None:
            [patched] = self.log.file.row("SELECT patched FROM head")  # Only what was folded is ever patched.
            note_refolds(self._store.database, pipeline.source, {0: position}, {0: patched})
        if position != pipeline.position(0):
            pipeline.invalidate_cache()
        while position < end and (records := self.log.read(position)):
            if records[-1].offset - position >= len(records):
                self._note_gap(pipeline.source, records[-1].offset)
            try:
                position = pipeline.fold(0, records, start=position)
            except BehindError as error:
                position = error.position
        if position < end:
            self._note_gap(pipeline.source, end - 1)
            pipeline.skip(0, start=position, end=end)
        self.log.settled[head.log], self._folded = end, found
        self._erase_forgotten(pipeline)

    def _note_gap(self, source: str, last_offset: int) -> None:
        """Runs were removed that this database never folded, so the next write must ask the store for their claims."""
        if self._archive is not None:
            note_gap(self._store.database, source, 0, last_offset)

    def decoder(self, first: SchemaLookup | None = None) -> Decoder:
        return Decoder(first, self._schema)

    def _schema(self, header: bytes) -> str | None:
        """Looks up a writer schema. As on Kafka, one decoder reads events and webhook deliveries."""
        if (schema := self.log.schema(header)) or not self._files.webhooks.exists():
            return schema
        deliveries = LocalLog(self._files.webhooks)
        with contextlib.closing(deliveries.file):
            return deliveries.schema(header)

    def control_log(self, name: LogName = "control") -> ControlLog:
        return LocalControlLog(self.log, name)

    def feed(self, options: FeedOptions) -> Feed:
        if options.topic == "runs":
            return SnapshotFeed(self.log, options, self._store, self.refresh)
        return LocalFeed(self.log, options)

    def offset_log(self) -> OffsetLog:
        return LocalOffsetLog(self.log)

    def read(self, *, from_start: bool, follow: bool) -> Iterator[Record]:
        name, end = self.log.head()
        position = 0 if from_start else end
        while (follow or position < end) and not self._closed.is_set():
            if not LogPosition(name, position).is_reached_by(head := self.log.head()):
                (name, end), position = head, 0
            if records := self.log.read(position):
                position = records[-1].offset + 1
                yield from records
            elif follow:
                time.sleep(_POLL_S)
            else:
                return

    def fetch(self, source: str, partition: int, offsets: Sequence[int]) -> list[Record]:
        return self.log.at(offsets) if self._holds(source) else []

    def is_damaged(self, source: str, offset: int) -> bool:
        return self._holds(source) and self.log.is_damaged(offset)

    def _holds(self, source: str) -> bool:
        """Returns whether this is the source's log. It makes no file, since a reader may have only the database."""
        return self.log.file.path.exists() and source == self.log.source()

    def close(self) -> None:
        self._closed.set()
        with self._folding:
            has_written = self._grown or self._has_thread
            if self._grown:
                self._try_refresh()
            if self._archiver is not None:
                self._archiver.close()
            if has_written and not self.log.file.inodes.is_gone():
                self._pack(to_the_end=True)
            self.log.file.close()

    def before_fork(self) -> None:
        self.log.file.before_fork()

    def after_fork(self, *, in_child: bool) -> None:
        self.log.file.after_fork(in_child=in_child)
        if in_child:
            self._start_afresh()
