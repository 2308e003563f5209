"""Folds records into a batch: all that one transaction saves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from runfold.consumers.archiving.live import LiveArchiver
from runfold.consumers.cache import CachedRun, RunCache
from runfold.consumers.decoder import Record, RecordDecoder
from runfold.consumers.judging import fold_run
from runfold.consumers.messages import messages_of
from runfold.consumers.notifications.news import news_in
from runfold.consumers.retention.removed import RemovedRuns, drop_pruned
from runfold.projections.analytics.pricing import Prices
from runfold.projections.analytics.run_rows import RunRows
from runfold.projections.authority.restore import AuthorityFact, UnfoldedEvents, authority_facts_in, restore_operations
from runfold.projections.fold.facts import RunFacts, StreamFacts
from runfold.projections.store.removal import PRUNED_STREAM, Forgotten
from runfold.projections.store.writer import Batch, PartitionBatch, Store
from runfold.schemas import Quarantined, RunSnapshot

Misplaced = Callable[[int, Sequence[str]], dict[str, str]]
"""Takes a partition and the ids of runs found on it. Returns those that belong elsewhere, each with the cause."""


@dataclass(slots=True)
class Share:
    """What one transaction folds of one partition."""

    partition: int
    last: Record | None
    """The last record that was read, or None if the position stays."""
    by_run: dict[str, list[Record]] = field(default_factory=dict)
    strays: list[Quarantined] = field(default_factory=list)


def _is_covered(forgotten: Forgotten, run: RunSnapshot, part: PartitionBatch) -> bool:
    """Returns whether the run that was just folded into `part` is forgotten, though no marker names it."""
    if forgotten.covers(run.tenant, run.started_at, run.parent_run_id):
        return True
    if not (forgotten.users and run.user and part.increments and part.increments[-1].run_id == run.run_id):
        return False
    facts = (fact for stream in part.increments[-1].facts for fact in stream.facts)
    return any(forgotten.covers_user(run.tenant, entry.user, fact.at) for fact in facts if (entry := fact.detail.entry))


@dataclass(slots=True)
class BatchBuilder:
    """Fills batches, and commits none. Its cache runs ahead of the database, so clear that if one is not saved."""

    store: Store
    removed: RemovedRuns
    cache: RunCache
    decoder: RecordDecoder
    archiver: LiveArchiver | None
    misplaced: Misplaced | None
    prices: Prices
    publishes: bool
    restores: bool
    met_conflict: bool = False

    def fold(
        self, batch: Batch, shares: list[Share], forgotten: Forgotten
    ) -> tuple[dict[str, str | None], list[AuthorityFact]]:
        """Returns the tenants of further runs that proved to be forgotten, and what the records show of writes."""
        run_ids = (run_id for share in shares for run_id in share.by_run)
        loaded = self.store.load([each for each in run_ids if each not in self.cache and each not in forgotten.runs])
        gaps, more = self.removed.gaps(loaded), {}
        authority_facts: list[AuthorityFact] = []
        for part, share in zip(batch.parts, shares, strict=True):
            if self.archiver is not None:
                self.archiver.begin(part.partition, part.before)
            for run_id, records in share.by_run.items():  # One run's events at a time stay in the processor's cache.
                if run_id in forgotten.runs:
                    part.forgotten[run_id] = forgotten.runs[run_id]
                    continue
                cached = self.cache.take(run_id) or self._new_cached_run(loaded.pop(run_id))
                snapshot = self._fold_run(batch, part, cached, records, gaps.get(run_id), authority_facts)
                if snapshot and _is_covered(forgotten, snapshot, part):
                    more[run_id] = snapshot.tenant
        return more, authority_facts

    def finish(
        self, batch: Batch, shares: list[Share], authority_facts: list[AuthorityFact], *, everything: bool
    ) -> None:
        """Adds the messages, news and archive's progress to a batch to be committed, and restores its writes."""
        for part, share in zip(batch.parts, shares, strict=True):
            part.quarantined += self._copies_of_misplaced(part, share)
            batch.news += news_in(part)
            if self.publishes:
                part.messages = messages_of(part)
            if self.archiver is not None:
                part.archived = self.archiver.end(part.partition, part.after, batch.archive, everything=everything)
        if authority_facts:
            fresh = {
                each.run_id: UnfoldedEvents(each.facts, each.content)
                for part in batch.parts
                for each in part.increments
            }
            restore_operations(self.store.database, authority_facts, fresh)

    def _fold_run(
        self,
        batch: Batch,
        part: PartitionBatch,
        cached: CachedRun,
        records: list[Record],
        gap: StreamFacts | None,
        authority_facts: list[AuthorityFact],
    ) -> RunSnapshot | None:
        """Adds a run's records to the batch. Returns its snapshot, or None if it was pruned and they are all old."""
        run, count = cached.run, len(part.increments)
        run_events = self.decoder.read(part.partition, run, records)
        if pruned := run.streams.get(PRUNED_STREAM) or gap:
            drop_pruned(run_events, pruned)
            if not (run_events.events or run.streams):
                return None
        snapshot = fold_run(batch, part, cached, run_events, gap)
        self.cache.keep(cached)
        increment = part.increments[-1] if len(part.increments) > count else None
        if self.restores and increment is not None:
            authority_facts += authority_facts_in(run, increment.facts)
        if self.archiver is not None:
            is_open, is_cached = cached.expects_more, run.run_id in self.cache
            self.archiver.add(
                part.partition, run_events, records, increment, batch.archive, is_open=is_open, is_cached=is_cached
            )
        return snapshot

    def _new_cached_run(self, run: RunFacts) -> CachedRun:
        """Wraps a run that was just loaded. A conflict may have come from rows that outlived the run's facts."""
        return CachedRun(run, RunRows(self.prices, may_have_rows=run.revision > 0 or self.met_conflict))

    def _copies_of_misplaced(self, part: PartitionBatch, share: Share) -> list[Quarantined]:
        """Returns a quarantine copy for each run that belongs on another partition.

        Its events are folded all the same: to hold back a rejection or a failure would let a run complete.
        """
        copied = {copy.offset for copy in part.quarantined}
        firsts = {each.run_id: each.offsets[0] for each in part.increments if not copied.issuperset(each.offsets)}
        if not (self.misplaced and (causes := self.misplaced(part.partition, list(firsts)))):
            return []
        at = {record.offset: record for run_id in causes for record in share.by_run[run_id]}
        return [
            self.decoder.misplaced(part.partition, at[firsts[run_id]], run_id, cause)
            for run_id, cause in causes.items()
        ]
