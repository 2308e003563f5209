"""Deduplicate, quarantine and fold a batch of records, and commit the result. Both logs go through this.

Delivery is at least once. What makes that safe:

1. Records before the partition's SQL position are skipped, and the fold skips events that a run already holds.
2. One transaction saves the rows, the outbox and the new position, provided the old position is still there.
3. If it is not, another consumer has been at work: all that is cached is dropped, and the batch is tried again.
"""

import contextlib
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from msgspec import structs

from runfold.consumers.intake import Arrivals, Intake, Record
from runfold.consumers.removed import Removed, drop_pruned
from runfold.projections.analytics.pricing import BUNDLED, Prices
from runfold.projections.analytics.tabulating import Tabulation
from runfold.projections.content import pieces_of
from runfold.projections.facts import Run, Stream, facts_of
from runfold.projections.increments import Increment
from runfold.projections.judgement import Judgement
from runfold.projections.objects import StoredObject, objects_of
from runfold.projections.outbox import tombstone
from runfold.projections.removing import PRUNED_STREAM
from runfold.projections.store import Batch, ConflictError, Message, Store
from runfold.schemas import Quarantined, RunfoldError, RunSnapshot, State
from runfold.schemas.codec import encode
from runfold.schemas.decoding import Decoder

CACHED_STREAMS: Final = 20_000
"""The facts of about this many streams stay in memory, some 3 kB each. Other runs are loaded when they are needed."""

_ATTEMPTS: Final = 20

Misplaced = Callable[[int, Sequence[str]], dict[str, str]]
"""From a partition and the ids of runs found on it, to those that belong elsewhere, each with the cause."""


class BehindError(RunfoldError):
    """The batch starts after the SQL position, as with a new or a restored database. Read from `position`."""

    def __init__(self, source: str, partition: int, position: int) -> None:
        super().__init__(f"The projections have {source}:{partition} only up to offset {position}.")
        self.position = position


def checksum(record: Record) -> int:
    return zlib.crc32(record.value or b"")


class Pipeline:
    """For one thread at a time. With `publishes`, snapshots and quarantine copies also go to the outbox."""

    def __init__(
        self,
        store: Store,
        source: str,
        decoder: Decoder | None = None,
        *,
        publishes: bool = False,
        misplaced: Misplaced | None = None,
        prices: Prices = BUNDLED,
        removed: Removed | None = None,
    ) -> None:
        self.store, self.source = store, source
        self.removed = removed or Removed(store.database)
        self._intake = Intake(decoder or Decoder(), source)
        self._publishes, self._misplaced, self._prices = publishes, misplaced, prices
        self.records = self.quarantined = 0
        """How many it has folded, and how many it has copied to quarantine."""
        self._positions: dict[int, int] | None = None
        self._generation = 0
        self._cache: OrderedDict[str, tuple[Run, RunSnapshot]] = OrderedDict()
        self._cached_streams = 0
        self._objects: dict[str, frozenset[StoredObject]] = {}
        """Of cached runs, the rows that are known to be saved."""
        self._tabulations: dict[str, Tabulation] = {}
        """Likewise, of the tables for analysts."""
        self._met_conflict = False

    def position(self, partition: int) -> int:
        """Where to read from, as far as this consumer knows."""
        return self._known_positions().get(partition, 0)

    def forget(self) -> None:
        """Drops what is cached, so that the next batch starts from the database."""
        self._positions = None
        self._cache.clear()
        self._objects.clear()
        self._tabulations.clear()
        self._cached_streams = 0

    def fold(self, partition: int, records: Sequence[Record], *, start: int) -> int:
        """Folds all the records that the log holds from offset `start` to the last one given; returns the position.

        If it raises, nothing was saved that a second try would repeat.
        """
        for attempt in range(_ATTEMPTS):
            self._met_conflict = attempt > 0
            try:
                return self._fold(partition, records, start, {})
            except ConflictError:
                self.forget()
            except BaseException:
                self.forget()
                raise
        raise ConflictError(f"Other consumers keep folding {self.source}:{partition} first.")

    def skip(self, partition: int, *, start: int, end: int) -> None:
        """Moves the position over offsets whose records have all been erased, unless another consumer is at work."""
        if self.position(partition) == start:
            batch = Batch(self.source, partition, self._known_positions().get(partition), end, 0)
            batch.generation, batch.removals = self._generation, self.removed.counts
            self.forget()
            with contextlib.suppress(ConflictError):
                self.store.commit(batch)

    def _known_positions(self) -> dict[int, int]:
        if self._positions is None:
            self.removed.load()
            self._generation = self.store.generation()
            self._positions = self.store.positions(self.source)
        return self._positions

    def _fold(self, partition: int, records: Sequence[Record], start: int, found: Mapping[str, str | None]) -> int:
        """`found` has the runs that an earlier try showed to be forgotten, though no marker names them."""
        if start > self.position(partition):
            self.forget()
        position = self.position(partition)
        if start > position:
            raise BehindError(self.source, partition, position)
        if not records or records[-1].offset < position:
            return position
        if records[0].offset < position:
            records = [record for record in records if record.offset >= position]

        batch = Batch(
            self.source,
            partition,
            self._known_positions().get(partition),
            records[-1].offset + 1,
            checksum(records[-1]),
        )
        shares, batch.quarantined = self._intake.split(partition, records)
        forgotten = self.removed.forgotten
        if found:
            forgotten, batch.forgets_more = forgotten._replace(runs=forgotten.runs | dict(found)), True
        if gone := forgotten.runs:
            batch.forgotten = {run_id: gone[run_id] for run_id in shares if run_id in gone}
            shares = {run_id: share for run_id, share in shares.items() if run_id not in gone}
        loaded = self.store.load([run_id for run_id in shares if run_id not in self._cache])
        gaps, more = self.removed.gaps(loaded), {}
        for run_id, share in shares.items():  # One run's events at a time stay in the processor's cache.
            arrivals = self._intake.read(partition, run_id, share)
            run, before = self._cache.pop(run_id, None) or (loaded[run_id], None)
            self._cached_streams -= len(run.streams) if before else 0
            if gap := run.streams.get(PRUNED_STREAM) or gaps.get(run.run_id):
                drop_pruned(arrivals, gap)
                if not (arrivals.events or run.streams):
                    continue
            snapshot = self._fold_run(batch, run, before, arrivals, gaps.get(run.run_id))
            self._keep(run, snapshot)
            if forgotten.covers(snapshot.tenant, snapshot.started_at, snapshot.parent_run_id):
                more[run.run_id] = snapshot.tenant
        if more:  # Again without them, so that nothing of theirs is ever written.
            self.forget()
            return self._fold(partition, records, start, {**found, **more})
        batch.quarantined += self._copies_of_misplaced(batch, records)
        if self._publishes:
            batch.messages = [*map(copy_message, batch.quarantined), *(run_message(s) for s, *_ in batch.snapshots)]
            batch.messages += map(tombstone, batch.forgotten)
        batch.generation, batch.removals = self._generation, self.removed.counts
        if self.store.commit(batch):
            self._known_positions()[partition] = batch.after
        else:
            self.forget()

        if not self._publishes:
            self.removed.run_ids.update(batch.forgotten)
        self.records += len(records)
        self.quarantined += len(batch.quarantined)
        while self._cached_streams > CACHED_STREAMS:
            run_id, (run, _) = self._cache.popitem(last=False)
            self._cached_streams -= len(run.streams)
            self._objects.pop(run_id, None)
            self._tabulations.pop(run_id, None)
        return batch.after

    def _keep(self, run: Run, snapshot: RunSnapshot) -> None:
        """Most runs are over when their first entry is. One that has come back is likely to do so again."""
        if snapshot.state == State.IN_PROGRESS or sum("." not in stream_id for stream_id in run.streams) > 1:
            self._cache[run.run_id] = run, snapshot
            self._cached_streams += len(run.streams)
        else:
            self._objects.pop(run.run_id, None)
            self._tabulations.pop(run.run_id, None)

    def _copies_of_misplaced(self, batch: Batch, records: Sequence[Record]) -> list[Quarantined]:
        """Their events are folded all the same: to hold back a rejection or a failure would let a run complete."""
        copied = {copy.offset for copy in batch.quarantined}
        firsts = {each.run_id: each.offsets[0] for each in batch.increments if not copied.issuperset(each.offsets)}
        if not (self._misplaced and (causes := self._misplaced(batch.partition, list(firsts)))):
            return []
        at = {record.offset: record for record in records}
        return [
            self._intake.misplaced(batch.partition, at[firsts[run_id]], run_id, cause)
            for run_id, cause in causes.items()
        ]

    def _fold_run(
        self, batch: Batch, run: Run, before: RunSnapshot | None, arrivals: Arrivals, gap: Stream | None
    ) -> RunSnapshot:
        increment = Increment(run.run_id, run.revision, arrivals.offsets, [], {})
        tabulation = self._tabulations.get(run.run_id) if before else None
        if tabulation is None:  # A conflict may have come from rows that were left when a run's facts were deleted.
            tabulation = Tabulation(self._prices, may_have_rows=run.revision > 0 or self._met_conflict)
            self._tabulations[run.run_id] = tabulation
        only_deltas = gap is None
        if gap is not None:
            run.add(gap)
            increment.facts.append(gap)
        for events in list(run.unseen(arrivals.events)):
            facts = facts_of(events)
            only_deltas = only_deltas and tabulation.is_unmoved_by(facts, run)
            run.add(facts)
            increment.facts.append(facts)
            increment.content[facts.id] = pieces_of(events)
            batch.quarantined += [
                copy for mark in facts.marks if (copy := arrivals.suspects.get((facts.id, mark.seq))) is not None
            ]
        if increment.facts:
            batch.increments.append(increment)
        if only_deltas and before is not None and before.state == State.IN_PROGRESS:
            return before
        judgement = Judgement(run)
        snapshot = judgement.snapshot()
        if increment.facts:
            objects, saved = objects_of(run.run_id, judgement.evidence.calls), self._objects.get(run.run_id, ())
            batch.objects += (changed := [each for each in objects if each not in saved])
            self._objects[run.run_id] = frozenset(objects)
            earlier, totals = tabulation.totals, tabulation.update(judgement, snapshot, batch.analytics)
            if before is None or changed or totals != earlier or _is_news(snapshot, before):
                batch.snapshots.append((snapshot, totals, judgement.expires_at()))
        return snapshot


def _is_news(snapshot: RunSnapshot, before: RunSnapshot) -> bool:
    """More deltas in a run that is in progress are not."""
    if snapshot.state != State.IN_PROGRESS:
        return True
    return structs.replace(before, revision=snapshot.revision, updated_at=snapshot.updated_at) != snapshot


def _headers(**values: str | None) -> list[tuple[str, bytes]]:
    return [(name, value.encode()) for name, value in values.items() if value is not None]


def run_message(snapshot: RunSnapshot) -> Message:
    headers = _headers(state=snapshot.state, workflow=snapshot.workflow, tenant=snapshot.tenant)
    return Message("runs", snapshot.run_id.encode(), encode(snapshot), headers)


def copy_message(copy: Quarantined) -> Message:
    headers = _headers(category=copy.unknown.category, type=copy.unknown.type)
    return Message("quarantine", (copy.run_id or copy.id).encode(), encode(copy), headers)
