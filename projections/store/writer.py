"""`Store`, through which consumers load facts and commit a batch together with its position and outbox."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Final

import sqlalchemy as sa

from runfold.projections.fold.facts import Increment, RunFacts
from runfold.projections.store import removal_tables, tables
from runfold.projections.store.analytics_writer import Changes
from runfold.projections.store.archive_tables import NewBlocks
from runfold.projections.store.arguments import argument_rows
from runfold.projections.store.database import Database, among_ids
from runfold.projections.store.folded_news import FoldedNews, queue_folded
from runfold.projections.store.increments import add_stored, packed, packed_outline
from runfold.projections.store.outbox import OutboxMessage, delete_through, oldest_messages, outbox_rows
from runfold.projections.store.positions import Archived, Move, Position, move, positions_of
from runfold.projections.store.provider_objects import StoredObject
from runfold.projections.store.removal import Removals, count_removal, forget_runs, pruned_among
from runfold.projections.store.resumption_hints import hint_folded
from runfold.projections.store.row_writes import RowWrites, named
from runfold.projections.store.rows import Totals, quarantine_row, run_row
from runfold.projections.times import to_datetime
from runfold.schemas import Quarantined, RunfoldError, RunSnapshot

OUTBOX_READ_BYTES: Final = 8 << 20
"""The most that is read for one Kafka transaction, unless a single batch has more."""

_IDS_PER_QUERY: Final = 5000
_GENERATION: Final = sa.select(sa.func.max(tables.rebuilds.c.generation))
_FENCES: Final = sa.select(
    _GENERATION.scalar_subquery(), removal_tables.removals.c.forgets, removal_tables.removals.c.prunes
)
_FACTS: Final = {
    is_sqlite: sa.select(tables.increments.c.run_id, tables.increments.c.facts).where(
        among_ids(tables.increments.c.run_id, is_sqlite=is_sqlite)
    )
    for is_sqlite in (False, True)
}
_DUE: Final = (
    sa.select(tables.runs.c.run_id)
    .where(tables.runs.c.sweep_at <= sa.bindparam("now"), tables.runs.c.source == sa.bindparam("source"))
    .where(tables.runs.c.partition.in_(sa.bindparam("partitions", expanding=True)))
    .order_by(tables.runs.c.sweep_at)
    .limit(sa.bindparam("limit"))
)
_EVICT_FROZEN: Final = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE datname = current_database() AND usename = current_user AND wait_event_type = 'Client'"
    " AND query ~ '^(COPY|INSERT INTO|UPDATE|DELETE FROM|WITH) runfold_'"
    " AND query_start < now() - make_interval(secs => :seconds)"
    " AND pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity WHERE wait_event_type = 'Lock')"
)


class ConflictError(RunfoldError):
    """Another consumer got there first. Nothing was saved; what was loaded before is stale."""


@dataclass(slots=True)
class PartitionBatch:
    """What a batch has of one partition, between two positions."""

    partition: int
    before: Position | None
    """None if the partition has no position yet."""
    after: Position
    archived: Archived | None = None
    increments: list[Increment] = field(default_factory=list)
    snapshots: list[tuple[RunSnapshot, Totals, int | None]] = field(default_factory=list)
    """Each snapshot with its totals and the time at which its run would expire."""
    quarantined: list[Quarantined] = field(default_factory=list)
    messages: list[OutboxMessage] = field(default_factory=list)
    forgotten: dict[str, str | None] = field(default_factory=dict)
    """Runs whose records were passed over, each with its tenant."""


@dataclass(slots=True)
class Batch:
    """Everything that one transaction saves. No run is in two of its parts."""

    source: str
    parts: list[PartitionBatch]
    """The batch's parts in order of partition, so that rivals take their locks in the same order."""
    generation: int
    """`Store.generation`, from before anything that the batch rests on was loaded."""
    removals: Removals
    """The counts of removals, from the same moment as `generation`."""
    analytics: Changes = field(default_factory=Changes)
    objects: list[StoredObject] = field(default_factory=list)
    hints: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The runs that a handler may have to resume: see `hint_folded`."""
    archive: NewBlocks = field(default_factory=NewBlocks)
    news: list[FoldedNews] = field(default_factory=list)
    forgets_more: bool = False
    """Some of the forgotten runs are not yet known to the database."""

    def __str__(self) -> str:
        return f"{self.source}:{','.join(str(part.partition) for part in self.parts)}"


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    def positions(self, source: str) -> dict[int, int]:
        """Returns, by partition, the offset of the first record that has not been folded."""
        return {partition: position.resume for partition, (position, _) in self.progress(source).items()}

    def progress(self, source: str) -> dict[int, tuple[Position, int]]:
        """Returns each partition's whole position, and the offset below which it is archived."""
        with self.database.reading() as connection:
            return positions_of(connection, source)

    def generation(self) -> int:
        """Returns how many rebuilds have switched."""
        with self.database.transaction() as connection:
            return generation_in(connection)

    def last_folded(self, source: str, partition: int) -> tuple[int, int] | None:
        """Returns the offset and checksum of the last record that was folded."""
        table = tables.positions
        with self.database.transaction() as connection:
            row = connection.execute(sa.select(table).where(_at(table, source, partition))).first()
        return (row.next_offset - 1, row.last_checksum) if row else None

    def rewind(self, source: str, partition: int) -> None:
        """Has the partition folded again from its start, which is always safe: events that runs hold are skipped."""
        with self.database.transaction(writes=True) as connection:
            connection.execute(tables.positions.delete().where(_at(tables.positions, source, partition)))

    def load(self, run_ids: Collection[str]) -> dict[str, RunFacts]:
        """Loads the facts of runs. A run that has no event yet is empty."""
        runs, ids = {run_id: RunFacts(run_id) for run_id in run_ids}, list(run_ids)
        if ids:
            with self.database.reading() as connection:
                for start in range(0, len(ids), _IDS_PER_QUERY):
                    wanted = {"ids": ids[start : start + _IDS_PER_QUERY]}
                    for run_id, facts in connection.execute(_FACTS[self.database.is_sqlite], wanted):
                        add_stored(runs[run_id], facts)
        return runs

    def commit(self, batch: Batch) -> bool:
        """Saves the whole batch, or raises ConflictError and saves nothing.

        The positions move first, so that a rival waits on their rows and then finds them changed. Returns False if runs
        have been removed meanwhile, though none of these: then what is cached may be stale.
        """
        source, parts = batch.source, batch.parts
        increments = [
            (
                each.run_id,
                each.base_revision,
                source,
                part.partition,
                each.offsets[0],
                each.offsets[-1],
                *packed(each),
                *packed_outline(each.outline),
            )
            for part in parts
            for each in part.increments
        ]
        runs = [
            run_row(*each) | {"source": source, "partition": part.partition}
            for part in parts
            for each in part.snapshots
        ]
        arguments = [
            row
            for part in parts
            for each in part.increments
            if not each.only_deltas
            for row in argument_rows(each.run_id, each.facts, each.content)
        ]
        try:
            with self.database.transaction(writes=True) as connection:
                if not move(connection, source, [Move(p.partition, p.before, p.after, p.archived) for p in parts]):
                    raise ConflictError(f"A position of {batch} has moved.")
                is_current = _check_fences(connection, batch)  # After the move, which waits out a switch or a removal.
                if not batch.archive.save(self.database, connection):
                    raise ConflictError("The archive has lost a block that a new one copies from.")
                queue_folded(self.database, connection, source, batch.news)
                writes = RowWrites(self.database, connection)
                writes.append(tables.increments, increments)
                writes.insert(tables.runs, runs, replaces=True)
                batch.analytics.save(writes)
                writes.insert(tables.arguments, arguments, replaces=True)
                writes.insert(tables.objects, named(tables.objects, batch.objects), replaces=True)
                messages = {part.partition: part.messages for part in parts if part.messages}
                writes.insert(tables.outbox, outbox_rows(source, messages))
                writes.send()
                if batch.hints:
                    hint_folded(self.database, connection, batch.hints)
                if copies := [quarantine_row(each) for part in parts for each in part.quarantined]:
                    connection.execute(self.database.insert(tables.quarantine).on_conflict_do_nothing(), copies)
                if forgotten := {run_id: tenant for part in parts for run_id, tenant in part.forgotten.items()}:
                    forget_runs(self.database, connection, forgotten, time.time_ns() // 1000)
                if batch.forgets_more:
                    count_removal(connection, "forgets")
        except sa.exc.IntegrityError as error:
            raise ConflictError(f"Another consumer has folded a run of {batch}.") from error
        return is_current and not batch.forgets_more

    def unpublished(self, source: str, partition: int, limit: int = 20) -> tuple[int, list[OutboxMessage]] | None:
        """Returns a token to give `published`, and the messages of the oldest batches in the outbox, in order."""
        with self.database.reading() as connection:
            return oldest_messages(connection, source, partition, limit, OUTBOX_READ_BYTES)

    def published(self, source: str, partition: int, token: int) -> None:
        """Deletes the outbox's rows up to the one with this token."""
        with self.database.writing_once() as connection:
            delete_through(connection, source, partition, token)

    def due(self, source: str, partitions: Collection[int], now: int, limit: int) -> list[str]:
        """Returns the ids of runs that may have expired."""
        wanted = {"source": source, "partitions": list(partitions), "now": to_datetime(now), "limit": limit}
        with self.database.reading() as connection:
            return list(connection.scalars(_DUE, wanted))

    def postpone(self, now: int, until: dict[str, int | None]) -> set[str]:
        """Sets when the sweeper next looks at each run. Of rival sweepers, one gets each id back."""
        table, won = tables.runs, set()
        with self.database.transaction(writes=True) as connection:
            for run_id, at in sorted(until.items()):
                still_due = table.update().where(table.c.run_id == run_id, table.c.sweep_at <= to_datetime(now))
                if connection.execute(still_due.values(sweep_at=None if at is None else to_datetime(at))).rowcount:
                    won.add(run_id)
        return won

    def evict_frozen(self, after_s: float) -> int:
        """Ends the PostgreSQL sessions of consumers that froze inside a write and now block another. Returns how many.

        The server times out a client that is idle in a transaction, but not one that stops within a COPY or a pipeline.
        """
        if self.database.is_sqlite:
            return 0
        with self.database.transaction() as connection:
            return sum(connection.scalars(_EVICT_FROZEN, {"seconds": after_s}))


def _check_fences(connection: sa.Connection, batch: Batch) -> bool:
    """Raises ConflictError after a rebuild or a removal. Returns whether nothing at all has been pruned.

    Pruning goes on all the time, so it refuses only a batch that holds one of its runs.
    """
    generation, forgets, prunes = connection.execute(_FENCES).one()
    if (generation or 0) != batch.generation:
        raise ConflictError("The projections have been rebuilt.")
    if forgets != batch.removals.forgets:
        raise ConflictError("Runs have been forgotten.")
    if prunes == batch.removals.prunes:
        return True
    run_ids = [each.run_id for part in batch.parts for each in part.increments]
    if pruned_among(connection, run_ids, after=batch.removals.prunes):
        raise ConflictError("A run has been pruned.")
    return False


def generation_in(connection: sa.Connection) -> int:
    return connection.scalar(_GENERATION) or 0


def _at(table: sa.Table, source: str, partition: int) -> sa.ColumnElement[bool]:
    return (table.c.source == source) & (table.c.partition == partition)
