"""Folds the log again beside the live projections, and switches to the result.

1. The usual pipeline folds into a scratch SQLite database what only the archive holds, and then the log. Nothing
   expires, joins or fetches.
2. Every run is compared with its live rows, and both steps are repeated for what has arrived meanwhile.
3. One transaction holds off consumers, folds up to their positions, replaces the runs that differ and fences them.

So the live projections are written only in 3, which takes as long as the differences need and not as long as the log.
"""

import contextlib
import functools
import gc
import hashlib
import itertools
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal, NamedTuple

import sqlalchemy as sa

from runfold.consumers.decoder import MAX_COPY_BYTES, Record
from runfold.consumers.messages import copy_message, run_message
from runfold.consumers.pipeline import Pipeline, checksum
from runfold.consumers.rebuild.archived import DAMAGED_BLOCK, ArchiveFold
from runfold.consumers.rebuild.dropped import DroppedBlocks
from runfold.consumers.rebuild.losses import Losses
from runfold.consumers.rebuild.merge import MergedRun, Row, Rows, merge_run
from runfold.consumers.rebuild.sources import Log, open_log
from runfold.consumers.rebuild.switch import (
    Switch,
    copy_in,
    ids_in,
    missing_strays,
    positions_in,
    removed_among,
    runs_in,
    switch_transaction,
)
from runfold.consumers.retention.markers import apply_markers
from runfold.consumers.retention.removed import RemovedRuns
from runfold.projections.analytics.price_file import load_prices
from runfold.projections.analytics.pricing import Prices
from runfold.projections.analytics.stored_prices import prices_in_force, store_prices
from runfold.projections.archive import losses
from runfold.projections.archive.kept_files import compare_markers
from runfold.projections.archive.reader import Archive
from runfold.projections.archive.unfolded import adopt_all
from runfold.projections.authority.restore import restore_from
from runfold.projections.fold.status import RunStatus
from runfold.projections.store import tables
from runfold.projections.store.database import Database, storable
from runfold.projections.store.increments import DAMAGE, is_readable
from runfold.projections.store.outbox import OutboxMessage
from runfold.projections.store.positions import positions_of
from runfold.projections.store.snapshots import with_cost
from runfold.projections.store.writer import Store
from runfold.projections.views.queries import rows_of
from runfold.schemas import RunfoldError
from runfold.schemas.decoding import Decoder, SchemaLookup
from runfold.settings import Settings
from runfold.util.private_files import make_private_folder

Stage = Literal["restoring", "folding", "comparing", "switching"]
Progress = Callable[[Stage, int, int], None]
"""Is called with how much is done, of how much: offsets while folding, and otherwise runs."""
Loss = Literal["all", "part", "start", "damaged"]
_Read = Callable[[int, int, int], Sequence[Record]]

_RUNS_AT_ONCE: Final = 200
_ROUNDS: Final = 5
"""How often it catches up before the switch, unless a round finds little to do."""


class RebuildError(RunfoldError):
    """The rebuild failed, and the live projections are as they were."""


class RunState(NamedTuple):
    state: str
    reason: str | None


class ChangedRun(NamedTuple):
    before: RunState | None
    after: RunState | None
    rewritten: bool
    loss: Loss | None
    """What the log and the archive both lack of the run.

    The live tables had `all` or `part`; nobody has its `start`; a block of it is `damaged`.
    """


@dataclass(frozen=True)
class RebuildReport:
    source: str
    generation: int | None
    """None after a dry run."""
    records: int
    archived_records: int
    """How many of `records` came from the archive."""
    runs: int
    starts: dict[int, int]
    """The first offset of each partition whose beginning has been removed."""
    findings: dict[str, ChangedRun]
    """The runs that differ, or that the log and the archive do not hold whole."""
    paused_s: float
    """How long consumers were held off."""
    holds: list[str]
    """The losses because of which writes without `reconcile` are held."""


def rebuild(
    settings: Settings, *, dry_run: bool = False, accepts_loss: bool = False, progress: Progress = lambda *_: None
) -> RebuildReport:
    with contextlib.closing(Database(settings.projections_url)) as live, contextlib.ExitStack() as stack:
        Store(live).generation()  # This connects and migrates.
        if not stack.enter_context(live.rebuild_lock()):
            raise RebuildError(f"Another rebuild of {live} is running. Wait for it to end, or stop it.")
        stack.enter_context(_collecting_seldom())
        archive = Archive.at(live, settings.archive_url)
        if archive.objects is not None and not archive.objects.exists():
            raise RebuildError(
                f"The archive's folder {archive.objects.url} does not exist. Mount or restore it. "
                "If there is no archive, create the folder."
            )
        if accepts_loss and not dry_run:  # Or an empty store would be refused.
            losses.close_gaps(live, settings.topic("events") if settings.kafka else losses.EMBEDDED)
        if settings.kafka:  # First, as the topic may be gone.
            adopt_all(archive, settings.topic("events"))
        log, schemas = stack.enter_context(open_log(settings, live))
        if not settings.kafka:
            adopt_all(archive, log.source)
        scratch = stack.enter_context(_scratch(settings.dir, live))
        listed = Path(scratch.url.database or "").with_name("archive.db")
        dropped = stack.enter_context(contextlib.closing(DroppedBlocks(listed, live)))
        prices = prices_in_force(live, load_prices(settings.prices))
        return _Rebuild(live, scratch, log, schemas, archive, dropped, progress, prices).run(dry_run, accepts_loss)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Makes garbage collection rare. A batch is many small objects without cycles, which it would walk repeatedly."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def _scratch(folder: Path, live: Database) -> Iterator[Database]:
    """Opens a scratch database. Call it under the rebuild lock: it deletes those left by rebuilds that died."""
    prefix = f"rebuild-{hashlib.sha256(str(live).encode()).hexdigest()[:12]}-"
    try:
        make_private_folder(folder)
        for left in folder.glob(f"{prefix}*"):
            shutil.rmtree(left)
        temporary = tempfile.TemporaryDirectory(prefix=prefix, dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise RebuildError(f"A rebuild cannot work in {folder}: {error.strerror}. Set RUNFOLD_DIR.") from error
    with temporary as path:
        url = sa.URL.create("sqlite", database=str(Path(path, "runs.db"))).render_as_string()
        with contextlib.closing(Database(url)) as database:
            yield database


class _Rebuild:
    def __init__(
        self,
        live: Database,
        fresh: Database,
        log: Log,
        schemas: SchemaLookup,
        archive: Archive,
        dropped: DroppedBlocks,
        progress: Progress,
        prices: Prices,
    ) -> None:
        self._prices, self._archive, self._dropped = prices, archive, dropped
        self._live, self._fresh, self._log, self._progress = live, fresh, log, progress
        self._markers = log.markers()
        if archive.objects is not None:
            stored = compare_markers(archive.objects, log.source, self._markers)
            if stored.unreadable:
                raise RebuildError(f"{stored.unreadable[0]} Restore it, or move it away and forget its runs again.")
            self._markers += stored.only_in_store
        removed = RemovedRuns(fresh, lambda: self._markers, live)
        pipeline = functools.partial(Pipeline, Store(fresh), restores=False, prices=prices, removed=removed)
        self._pipeline = pipeline(log.source, Decoder(schemas, archive.schema))
        of_archive = Decoder(archive.schema, schemas)
        self._archived = ArchiveFold(archive, live, fresh, lambda source: pipeline(source, of_archive))
        self._extents = log.extents()
        self._records = 0
        self._seen: set[str] = set()
        self._findings: dict[str, ChangedRun] = {}
        self._deferred: set[str] = set()
        """The runs that differ only by what a worker is deferring. They are replaced, and are no findings."""
        self._resumes: dict[int, int] = {}

    def run(self, dry_run: bool, accepts_loss: bool) -> RebuildReport:
        if not dry_run:
            apply_markers(self._live, self._markers)
        self._dropped.compare_with(self._log, self._extents)
        self._extents = self._log.extents()
        self._fold_archived({partition: range(extent.start) for partition, extent in self._extents.items()})
        self._fold({partition: extent.stop for partition, extent in self._extents.items()}, self._progress)
        if not dry_run:  # The switch may move the live positions over events that no consumer will then see.
            restore_from(self._fresh, self._live)
        held, folded = (
            {run_id for table in tables.of_runs() for run_id in ids_in(database, table)}
            for database in (self._live, self._fresh)
        )
        missing = set() if dry_run else folded - held  # These are sure to be compared in the switch.
        self._compare_in_chunks((held | folded) - missing)
        for _ in range(_ROUNDS):
            progress = Store(self._live).progress(self._log.source)
            touched = self._catch_up({partition: position.offset for partition, (position, _) in progress.items()})
            self._compare_in_chunks(touched)
            if len(touched) < _RUNS_AT_ONCE:
                break

        self._progress("switching", 0, 0)
        known = Losses(self._archive, self._log.source, self._extents)
        with switch_transaction(self._live, self._log.source) as switch:
            began = time.monotonic()
            lost = [*self._gaps(switch), *self._archived.lost]
            holds = known.settle(
                switch.connection, lost, self._archived.damaged, accepts=accepts_loss, saves=not dry_run
            )
            generation = self._switch(switch, missing, dry_run)
        starts = {partition: extent.start for partition, extent in self._extents.items() if extent.start}
        findings, paused_s = dict(sorted(self._findings.items())), time.monotonic() - began
        counts = self._records + self._archived.records, self._archived.records, len(self._seen)
        return RebuildReport(self._log.source, generation, *counts, starts, findings, paused_s, list(map(str, holds)))

    def _gaps(self, switch: Switch) -> Iterator[losses.Loss]:
        """Yields a loss for each partition that has dropped records which the live tables have not folded."""
        reached = {at: row["next_offset"] for at, row in positions_in(switch.connection, self._log.source).items()}
        for partition, extent in self._extents.items():
            if extent.start > reached.get(partition, 0):
                yield losses.Loss(self._log.source, partition, extent.start - 1)

    def _fold_archived(self, offsets: Mapping[int, range]) -> None:
        count, runs = self._dropped.take(self._log.source, offsets)
        if count:
            self._archived.fold(runs, lambda done: self._progress("restoring", done, count))
            self._pipeline.invalidate_cache()

    def _fold(self, ends: Mapping[int, int], progress: Progress) -> None:
        for _ in self._folded(ends, self._read, progress):
            pass

    def _folded(
        self, ends: Mapping[int, int], read: _Read, progress: Progress = lambda *_: None
    ) -> Iterator[set[bytes | None]]:
        """Folds up to those offsets, and yields the keys of each batch."""
        starts = {each: max(self._pipeline.position(each), self._extents[each].start) for each in ends}
        done, total = 0, sum(max(ends[each] - start, 0) for each, start in starts.items())
        progress("folding", done, total)
        for partition, start in starts.items():
            while start < ends[partition] and (records := read(partition, start, ends[partition])):
                reached = self._pipeline.fold(partition, records, start=self._pipeline.position(partition))
                self._records += len(records)
                done, start = done + reached - start, reached
                progress("folding", done, total)
                yield {record.key for record in records}
        progress("folding", total, total)

    def _read(self, partition: int, start: int, end: int) -> Sequence[Record]:
        """Reads the next batch. If retention has overtaken the fold, the archive first makes up for that."""
        records = self._log.read(partition, start, end)
        first = records[0].offset if records else end
        if first > start and (dropped := range(start, min(self._log.extents()[partition].start, first))):
            self._fold_archived({partition: dropped})
        return records

    def _catch_up(self, positions: Mapping[int, int]) -> set[str]:
        """Folds up to the live consumers' positions. Returns the runs that may have changed by it."""
        self._extents = self._log.extents()
        ends = {partition: min(positions.get(partition, 0), extent.stop) for partition, extent in self._extents.items()}
        return {
            storable(key.decode(errors="replace")) for keys in self._folded(ends, self._log.read) for key in keys if key
        }

    def _compare_in_chunks(self, run_ids: Collection[str]) -> None:
        for done, some in _in_chunks(run_ids):
            with self._live.transaction() as connection:
                live = self._unless_removed(connection, some)
            self._compare(live)
            self._progress("comparing", done, len(run_ids))

    def _switch(self, switch: Switch, missing: set[str], dry_run: bool) -> int | None:
        """Replaces the runs that differ, and returns the new generation.

        A run that was compared while it moved, or that is to be replaced, is compared again now that none moves.
        """
        source = self._log.source
        before = positions_in(switch.connection, source)
        reached = {partition: row["next_offset"] for partition, row in before.items()}
        due = self._catch_up(reached) | missing
        if not dry_run:
            due |= {run_id for run_id, finding in self._findings.items() if finding.rewritten} | self._deferred
        for done, some in _in_chunks(due):
            differing = [each for each in self._compare(self._unless_removed(switch.connection, some)) if each.differs]
            if differing and not dry_run:
                switch.replace(differing)
                self._announce(switch, differing)
            self._progress("switching", done, len(due))
        if dry_run:
            return None
        store_prices(self._live, switch.connection, self._prices)
        with self._fresh.transaction() as fresh:
            for copy in missing_strays(switch.connection, fresh):
                switch.add_copy(copy)
                if self._log.publishes:
                    switch.enqueue(copy["partition"], [copy_message(copy_in(copy))])
            positions = positions_in(fresh, source)
            switch.copy_hints(fresh)
            switch.copy_forgotten(fresh)
        for partition, extent in self._extents.items():
            if not extent and extent.start > reached.get(partition, 0):  # No consumer need look for what has gone.
                place = {"source": source, "partition": partition, "next_offset": extent.start}
                positions[partition] = place | {"last_checksum": 0, "resume_offset": None}
        for partition, row in list(positions.items()):
            if row["next_offset"] < reached.get(partition, 0) <= self._extents[partition].start:
                del positions[partition]  # Retention overtook the new fold, and what it missed has been kept.
            else:
                archived = self._archived_offset(partition, before.get(partition))
                row["archived_offset"] = min(archived, row["next_offset"])
        return switch.finish(positions)

    def _archived_offset(self, partition: int, live: Row | None) -> int:
        """Returns the offset from which consumers must archive. The live one holds unless the log was replaced."""
        extent = self._extents[partition]
        if live is None or live["next_offset"] > extent.stop:
            return extent.start
        if live["archived_offset"] > extent.start:
            last = self._log.read(partition, live["next_offset"] - 1, live["next_offset"])
            if last and checksum(last[0]) != live["last_checksum"]:
                return extent.start
        return int(live["archived_offset"])

    def _announce(self, switch: Switch, merged_runs: Iterable[MergedRun]) -> None:
        messages: defaultdict[int, list[OutboxMessage]] = defaultdict(list)
        for merged in merged_runs if self._log.publishes else ():
            for copy in merged.new_copies:
                messages[copy["partition"]].append(copy_message(copy_in(copy)))
            if merged.is_news and merged.run and (row := merged.after) and row["source"] == self._log.source:
                snapshot = with_cost(RunStatus(merged.run).snapshot(), row["cost_usd"], row["unpriced_calls"])
                messages[row["partition"]].append(run_message(snapshot))
        for partition, some in messages.items():
            switch.enqueue(partition, some)

    def _unless_removed(self, connection: sa.Connection, run_ids: Collection[str]) -> dict[str, Rows]:
        """Returns the live rows of the runs that have not been forgotten or pruned since the new fold read them."""
        self._resumes = {at: saved.resume for at, (saved, _) in positions_of(connection, self._log.source).items()}
        live = runs_in(connection, run_ids)
        gone, pruned = removed_among(connection, live)
        if pruned:
            with self._fresh.transaction() as fresh:
                rows = rows_of(fresh, sa.select(tables.runs).where(tables.runs.c.run_id.in_(pruned)))
            gone |= {row["run_id"] for row in rows if row["updated_at"] <= pruned[row["run_id"]]}
        for run_id in gone:
            self._findings.pop(run_id, None)
        return {run_id: rows for run_id, rows in live.items() if run_id not in gone}

    def _compare(self, live: dict[str, Rows]) -> list[MergedRun]:
        with self._fresh.transaction() as connection:
            fresh = runs_in(connection, live.keys())
        table = tables.quarantine.name
        again = {copy["id"] for rows in fresh.values() for copy in rows[table]}
        # Only a worker can tell that a record was misplaced, so such a copy is kept.
        copies = (copy for rows in live.values() for copy in rows[table] if copy["type"] != "wrong_partition")
        unmatched = [copy for copy in copies if copy["id"] not in again]
        reread = self._still_held(unmatched) | {copy["id"] for copy in unmatched if self._is_archived(copy)}
        merged_runs = []
        for run_id, rows in live.items():
            if not any(rows.values()) and not any(fresh[run_id].values()):
                continue  # A record's key that is no run id.
            try:
                merged = merge_run(run_id, rows, fresh[run_id], reread, self._prices)
            except DAMAGE:
                merged = self._merge_despite_damage(run_id, rows, fresh[run_id], reread)
            self._note(merged)
            merged_runs.append(merged)
        return merged_runs

    def _is_in_log(self, row: Row, *offsets: int) -> bool:
        extent = self._extents.get(row["partition"], range(0))
        return row["source"] == self._log.source and all(offset in extent for offset in offsets)

    def _still_held(self, copies: Iterable[Row]) -> set[str]:
        """Returns the ids of the copies whose very record is in the log, and so has been read anew."""
        by_partition: defaultdict[int, dict[int, Row]] = defaultdict(dict)
        for copy in copies:
            if self._is_in_log(copy, copy["offset"]):
                by_partition[copy["partition"]][copy["offset"]] = copy
        return {
            wanted[record.offset]["id"]
            for partition, wanted in by_partition.items()
            for record in self._log.fetch(partition, sorted(wanted))
            if record.offset in wanted
            and (record.value and record.value[:MAX_COPY_BYTES]) == wanted[record.offset]["value"]
        }

    def _is_archived(self, copy: Row) -> bool:
        """Returns whether a copy's record was read anew from the archive, or the block that it stands for was."""
        if copy["run_id"] is None:
            return False
        found = self._archive.records(copy["run_id"], copy["source"], copy["partition"], [copy["offset"]])
        if copy["cause"] == DAMAGED_BLOCK:
            return bool(found) and copy["run_id"] not in self._archived.damaged
        return any((record.value and record.value[:MAX_COPY_BYTES]) == copy["value"] for record in found)

    def _merge_despite_damage(self, run_id: str, live: Rows, fresh: Rows, reread: Collection[str]) -> MergedRun:
        """Merges without the damaged increments. Raises RebuildError if the log and the archive cannot replace one."""
        increments = live[tables.increments.name]
        damaged = [row for row in increments if not is_readable(row["facts"], row["content"])]
        revision = max(
            [row["base_revision"] + 1 for row in increments] + [row["revision"] for row in live[tables.runs.name]]
        )
        for row in damaged:
            increments.remove(row)
        merged = merge_run(run_id, live, fresh, reread, self._prices)
        merged.differs, merged.deferrable_to = True, None
        is_whole = merged.run is not None and merged.run.revision >= revision and run_id not in self._archived.damaged
        for row in damaged:
            gone = sorted(
                {each for each in (row["first_offset"], row["last_offset"]) if not self._is_in_log(row, each)}
            )
            found = self._archive.records(run_id, row["source"], row["partition"], gone)
            if gone and not (is_whole and {record.offset for record in found}.issuperset(gone)):
                raise RebuildError(
                    f"The row of {tables.increments.name} with run_id {row['run_id']!r} and base_revision "
                    f"{row['base_revision']} is damaged, and the log no longer holds its events, nor does the archive. "
                    "Restore it from a backup, or delete it to go on without them."
                )
        return merged

    def _note(self, merged: MergedRun) -> None:
        before, after = (
            RunState(row["state"], row["reason"]) if row else None for row in (merged.before, merged.after)
        )
        is_deferred = before == after and self._is_deferred(merged)
        if is_deferred:
            self._deferred.add(merged.run_id)
        finding = ChangedRun(before, after, merged.differs and not is_deferred, self._loss(merged))
        self._seen.add(merged.run_id)
        self._findings.pop(merged.run_id, None)
        if finding.rewritten or finding.loss:
            self._findings[merged.run_id] = finding

    def _is_deferred(self, merged: MergedRun) -> bool:
        row, last = merged.after, merged.deferrable_to
        if row is None or last is None or row["source"] != self._log.source:
            return False
        return row["partition"] in self._resumes and last >= self._resumes[row["partition"]]

    def _loss(self, merged: MergedRun) -> Loss | None:
        if (row := merged.after) is None:
            return None
        if merged.run_id in self._archived.damaged:
            return "damaged"
        if not merged.is_in_log:
            return "all"
        if merged.lacks_start and not self._is_in_log(row, 0):
            return "start"
        return "part" if merged.has_kept_events else None


def _in_chunks(run_ids: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yields chunks of ids, each after the number of ids that have been given by its end."""
    rest, done = iter(sorted(run_ids)), 0
    while some := list(itertools.islice(rest, _RUNS_AT_ONCE)):
        yield (done := done + len(some)), some
