"""Deduplicate, quarantine and fold a batch of records, and commit the result. Both logs go through this.

Delivery is at least once. What makes that safe:

1. Records before the partition's SQL position are skipped, and the fold skips events that a run already holds.
2. One transaction saves the rows, the archive's blocks, the outbox and the new position, if the old one is still there.
3. If it is not, another consumer has been at work: all that is in memory is dropped, and the records are read again.
"""

import contextlib
import math
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Final

from runfold.consumers.archiving.live import LiveArchiver
from runfold.consumers.batches import BatchBuilder, Misplaced, Share
from runfold.consumers.cache import RunCache
from runfold.consumers.decoder import Record, RecordDecoder
from runfold.consumers.deferral import EARLY_S, DeferredRecords
from runfold.consumers.retention.removed import RemovedRuns
from runfold.projections.analytics.pricing import BUNDLED, Prices
from runfold.projections.analytics.stored_prices import adopt_prices
from runfold.projections.store.folded_news import note_refolds
from runfold.projections.store.positions import Position
from runfold.projections.store.writer import Batch, ConflictError, PartitionBatch, Store
from runfold.schemas import RunfoldError
from runfold.schemas.decoding import Decoder

_ATTEMPTS: Final = 20


class BehindError(RunfoldError):
    """The batch starts after the SQL position, as with a new or a restored database. Read from `position`."""

    def __init__(self, source: str, partition: int, position: int) -> None:
        super().__init__(f"The projections have {source}:{partition} only up to offset {position}.")
        self.position = position


def checksum(record: Record) -> int:
    return zlib.crc32(record.value or b"")


class Pipeline:
    """Folds one source's records into a store. Only one thread may use it at a time.

    With `publishes`, snapshots and quarantine copies also go to the outbox. With `restores`, the authority tables get
    what a batch shows of writes and they lack, before it is committed. Whoever gives `defers` or an `archiver` must
    call `flush` at `due_at`.
    """

    def __init__(
        self,
        store: Store,
        source: str,
        decoder: Decoder | None = None,
        *,
        publishes: bool = False,
        restores: bool = True,
        defers: bool = False,
        archiver: LiveArchiver | None = None,
        misplaced: Misplaced | None = None,
        prices: Prices = BUNDLED,
        removed: RemovedRuns | None = None,
    ) -> None:
        self.store, self.source = store, source
        self.removed = removed or RemovedRuns(store.database)
        self._record_decoder = RecordDecoder(decoder or Decoder(), source)
        self._given_prices = prices
        """These replace the ledger's prices once. From then on the ledger's hold, whoever set them."""
        self._publishes, self._defers, self._archiver = publishes, defers, archiver
        self.records = self.quarantined = 0
        """How many it has folded, and how many it has copied to quarantine."""
        self._positions: dict[int, Position] | None = None
        self._committed: dict[int, int] = {}
        """How far each partition is known to have been folded. A database that is behind that has been restored."""
        self._deferred: dict[int, DeferredRecords] = {}
        self._generation = 0
        self._cache = RunCache()
        self._builder = BatchBuilder(
            store, self.removed, self._cache, self._record_decoder, archiver, misplaced, prices, publishes, restores
        )

    def position(self, partition: int) -> int:
        """Returns where to read from, as far as this consumer knows."""
        return self.reached(partition, self._known_positions().get(partition))

    def reached(self, partition: int, saved: Position | None) -> int:
        """Returns where to read from if the database has this position: there, or after what is deferred."""
        if (deferred := self._deferred.get(partition)) and deferred.saved == saved:
            return deferred.last.offset + 1
        return saved.resume if saved else 0

    def invalidate_cache(self) -> None:
        """Drops what is cached, so that the next batch starts from the database."""
        self._positions = None
        self._cache.clear()

    def start_over(self, partition: int) -> None:
        """Drops what is deferred of a partition that has been rewound. It may not have had a position to lose."""
        self._deferred.pop(partition, None)
        self._committed.pop(partition, None)
        self.invalidate_cache()

    def fold(self, partition: int, records: Sequence[Record], *, start: int) -> int:
        """Folds all the records that the log holds from offset `start` to the last one given; returns the position.

        If it raises, nothing was saved that a second try would repeat.
        """
        for attempt in range(_ATTEMPTS):
            self._builder.met_conflict = attempt > 0
            with contextlib.suppress(ConflictError):
                return self._fold(partition, records, start)
        raise ConflictError(f"Other consumers keep folding {self.source}:{partition} first.")

    def fold_together(self, by_partition: Mapping[int, Sequence[Record]]) -> bool:
        """Folds several partitions together, if each begins at its position and nothing unusual comes up.

        Otherwise it returns False, and each is left to `fold`.
        """
        self._builder.met_conflict = False
        if any(records[0].offset != self.position(partition) for partition, records in by_partition.items()):
            return False
        try:
            self._fold_all(by_partition)
        except ConflictError:
            return False
        return True

    @property
    def due_at(self) -> float:
        """The `time.monotonic()` at which something that is held back must be saved. It may be infinite."""
        return min(self._due_times().values(), default=math.inf)

    def count_deferred_runs(self) -> int:
        return sum(each.count_runs() for each in list(self._deferred.values()))

    def flush(self, *, everything: bool = False) -> None:
        """Saves what is due of the records that are held back. After a conflict they are read again instead."""
        self._builder.met_conflict = False
        self._known_positions()
        with contextlib.suppress(ConflictError):
            self._fold_all({}, is_flush=True, everything=everything)

    def skip(self, partition: int, *, start: int, end: int) -> None:
        """Moves the position over offsets whose records have all been erased, unless another consumer is at work."""
        if self.position(partition) == start:
            part = PartitionBatch(partition, self._known_positions().get(partition), Position(end, 0, end))
            batch = Batch(self.source, [part], self._generation, self.removed.counts)
            self.invalidate_cache()
            with contextlib.suppress(ConflictError):
                self.store.commit(batch)

    def _known_positions(self) -> dict[int, Position]:
        if self._positions is None:
            forgets = self.removed.counts.forgets
            self.removed.load()
            if self._archiver is not None and self.removed.counts.forgets != forgets:
                self._archiver.reset()
            self._builder.prices = adopt_prices(self.store.database, self._given_prices)
            self._given_prices = BUNDLED
            self._generation = self.store.generation()
            positions = {partition: each for partition, (each, _) in self.store.progress(self.source).items()}
            offsets = {partition: each.offset for partition, each in positions.items()}
            note_refolds(self.store.database, self.source, offsets, self._committed)
            self._committed = offsets
            self._deferred = {at: each for at, each in self._deferred.items() if each.saved == positions.get(at)}
            self._positions = positions
        return self._positions

    def _due_times(self) -> dict[int, float]:
        times = self._archiver.waiting() if self._archiver else {}
        for partition, deferred in self._deferred.items():
            if (due_at := deferred.due_at) is not None:
                times[partition] = min(due_at, times.get(partition, due_at))
        return times

    def _fold(self, partition: int, records: Sequence[Record], start: int) -> int:
        if start > self.position(partition):
            self.invalidate_cache()
        position = self.position(partition)
        if start > position:
            raise BehindError(self.source, partition, position)
        if not records or records[-1].offset < position:
            return position
        if records[0].offset < position:
            records = [record for record in records if record.offset >= position]
        self._fold_all({partition: records})
        return records[-1].offset + 1

    def _fold_all(
        self, by_partition: Mapping[int, Sequence[Record]], *, is_flush: bool = False, everything: bool = False
    ) -> None:
        """Folds what cannot wait of these records. If it fails, all that was held back of its partitions is dropped."""
        shares: dict[int, Share] = {}
        try:
            for partition, records in by_partition.items():
                shares[partition] = share = Share(partition, records[-1])
                self._take_in(share, records)
            if is_flush or any(share.by_run or share.strays for share in shares.values()):
                self._add_due(shares, everything)
                self._save_all([shares[partition] for partition in sorted(shares)], everything)
        except BaseException:
            self.invalidate_cache()
            for partition in shares:
                self._deferred.pop(partition, None)
            if self._archiver is not None:
                self._archiver.reset()
            raise

    def _take_in(self, share: Share, records: Sequence[Record]) -> None:
        share.by_run, share.strays = self._record_decoder.split(share.partition, records)
        if self._defers:
            if (deferred := self._deferred.get(share.partition)) is None:
                saved = self._known_positions().get(share.partition)
                deferred = self._deferred[share.partition] = DeferredRecords(saved, records[-1])
            deferred.last, share.by_run = records[-1], deferred.exchange(share.by_run)

    def _add_due(self, shares: dict[int, Share], everything: bool) -> None:
        """Adds the deferred runs that are due, and leaves out the partitions that have nothing to save."""
        soon = math.inf if everything else time.monotonic() + EARLY_S
        due = {partition for partition, due_at in self._due_times().items() if due_at <= soon}
        for partition in due:
            deferred = self._deferred.get(partition)
            share = shares.setdefault(partition, Share(partition, deferred.last if deferred else None))
            share.by_run |= deferred.take_due(everything=everything) if deferred else {}
        for partition, share in list(shares.items()):
            if not (share.by_run or share.strays or partition in due):
                del shares[partition]

    def _save_all(self, shares: list[Share], everything: bool) -> None:
        """Saves the shares in one transaction, or in one each if a run has records in two of them."""
        runs = [share.by_run for share in shares]
        if len(runs) > 1 and len(set[str]().union(*runs)) < sum(map(len, runs)):
            for share in shares:
                self._save([share], {}, everything)
        elif shares:
            self._save(shares, {}, everything)

    def _part_of(self, share: Share) -> PartitionBatch:
        before, last = self._known_positions().get(share.partition), share.last
        deferred = self._deferred.get(share.partition)
        if last is None or (self._defers and deferred is None):  # Then the database has not the position that it had.
            if before is None or last is not None:
                raise ConflictError(f"The position of {self.source}:{share.partition} has moved.")
            return PartitionBatch(share.partition, before, before)
        resume = deferred.resume if deferred else last.offset + 1
        if before is not None and last.offset < before.offset:  # It is reading again what a predecessor deferred.
            after = before._replace(resume=resume)
        else:
            after = Position(last.offset + 1, checksum(last), resume)
        return PartitionBatch(share.partition, before, after, quarantined=list(share.strays))

    def _save(self, shares: list[Share], found: Mapping[str, str | None], everything: bool) -> None:
        """Folds and commits the shares.

        `found` has the runs that an earlier try showed to be forgotten, though no marker names them.
        """
        parts = list(map(self._part_of, shares))
        batch = Batch(self.source, parts, self._generation, self.removed.counts, forgets_more=bool(found))
        forgotten = self.removed.forgotten
        if found:
            forgotten = forgotten._replace(runs=forgotten.runs | dict(found))
        more, authority_facts = self._builder.fold(batch, shares, forgotten)
        if more:  # Again without them, so that nothing of theirs is ever written.
            self.invalidate_cache()
            if self._archiver is not None:
                self._archiver.reset()
            if any(self._known_positions().get(part.partition) != part.before for part in parts):
                raise ConflictError(f"A position of {batch} has moved.")
            return self._save(shares, {**found, **more}, everything)
        self._builder.finish(batch, shares, authority_facts, everything=everything)
        self._commit(batch)
        if self._archiver is not None:
            self._archiver.committed()
        self.records += sum(len(share.strays) + sum(map(len, share.by_run.values())) for share in shares)

    def _commit(self, batch: Batch) -> None:
        if self.store.commit(batch):
            self._known_positions().update((part.partition, part.after) for part in batch.parts)
        else:
            self.invalidate_cache()
        for part in batch.parts:
            self._committed[part.partition] = part.after.offset
            if deferred := self._deferred.get(part.partition):
                deferred.saved = part.after
            self.quarantined += len(part.quarantined)
            if not self._publishes:
                self.removed.run_ids.update(part.forgotten)
        self._cache.trim()
