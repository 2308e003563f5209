"""The SQL of a rebuild: reading whole runs, and replacing them in the one transaction that is the switch.

Rows are replaced and tables never are, so grants, views and indexes that others have added stay.
"""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Final

import msgspec
import sqlalchemy as sa

from runfold.consumers.rebuild.merge import MergedRun, Row, Rows
from runfold.projections.store import tables
from runfold.projections.store.archive_tables import unfolded
from runfold.projections.store.database import Database, among
from runfold.projections.store.outbox import OutboxMessage
from runfold.projections.store.removal import count_removal, forget_runs, forgotten_in, pruned_among
from runfold.projections.store.removal_tables import forgotten
from runfold.projections.store.resumption_hints import copy_hints
from runfold.projections.store.writer import generation_in
from runfold.projections.times import to_datetime, to_micros
from runfold.projections.views.queries import rows_of
from runfold.schemas import Quarantined, Unknown

_IDS_PER_PAGE: Final = 5000
_MESSAGES_PER_ROW: Final = 100


def ids_in(database: Database, table: sa.Table) -> Iterator[str]:
    """Yields the ids of the runs that have a row in the table. No transaction stays open between pages."""
    query = sa.select(table.c.run_id).distinct().order_by(table.c.run_id).limit(_IDS_PER_PAGE)
    later: sa.ColumnElement[bool] = table.c.run_id.is_not(None)
    while True:
        with database.transaction() as connection:
            page = list(connection.scalars(query.where(later)))
        if not page:
            return
        yield from page
        later = table.c.run_id > page[-1]


def runs_in(connection: sa.Connection, run_ids: Collection[str]) -> dict[str, Rows]:
    projected = tables.of_runs()
    found: dict[str, Rows] = {run_id: {table.name: [] for table in projected} for run_id in run_ids}
    for table in projected:
        for row in rows_of(connection, sa.select(table).where(among(connection, table.c.run_id, run_ids))):
            found[row["run_id"]][table.name].append(row)
    return found


def removed_among(connection: sa.Connection, live: Mapping[str, Rows]) -> tuple[set[str], dict[str, datetime]]:
    """Returns the forgotten runs among these, and the time of the last event of each that was pruned."""
    gone = set(connection.scalars(sa.select(forgotten.c.run_id).where(among(connection, forgotten.c.run_id, live))))
    absent = [run_id for run_id, rows in live.items() if not rows[tables.increments.name]]
    return gone, {run_id: to_datetime(gap.last_at) for run_id, gap in pruned_among(connection, absent).items()}


def positions_in(connection: sa.Connection, source: str) -> dict[int, Row]:
    query = sa.select(tables.positions).where(tables.positions.c.source == source)
    return {row["partition"]: row for row in rows_of(connection, query)}


def missing_strays(live: sa.Connection, fresh: sa.Connection) -> Iterator[Row]:
    """Yields the new quarantine copies that belong to no run."""
    table = tables.quarantine
    strays = sa.select(table.c.id).where(table.c.run_id.is_(None))
    for copy_id in sorted(set(fresh.scalars(strays)) - set(live.scalars(strays))):
        yield from rows_of(fresh, sa.select(table).where(table.c.id == copy_id))


def copy_in(row: Row) -> Quarantined:
    unknown = {name: row[name] for name in Unknown.__struct_fields__}
    rest = {name: row[name] for name in Quarantined.__struct_fields__ if name not in ("unknown", "at")}
    return Quarantined(**rest, unknown=Unknown(**unknown), at=to_micros(row["at"]))


class Switch:
    """The writes to the live tables that a rebuild makes in its one transaction."""

    def __init__(self, database: Database, connection: sa.Connection, source: str) -> None:
        self._database, self.connection, self._source = database, connection, source
        self._replaced: set[str] = set()

    def replace(self, merged_runs: Sequence[MergedRun]) -> None:
        run_ids, projected = [merged.run_id for merged in merged_runs], tables.of_runs()
        self._replaced.update(merged.run_id for merged in merged_runs if merged.rows.get(tables.runs.name))
        for table in reversed(projected):
            self.connection.execute(table.delete().where(among(self.connection, table.c.run_id, run_ids)))
        for table in projected:
            if rows := [row for merged in merged_runs for row in merged.rows.get(table.name, ())]:
                self.connection.execute(table.insert(), rows)

    def copy_hints(self, fresh: sa.Connection) -> None:
        """Has handlers look at the replaced runs that may hold a cause, which no consumer will now see arrive."""
        copy_hints(self._database, self.connection, fresh, self._replaced)

    def copy_forgotten(self, fresh: sa.Connection) -> None:
        """Forgets the runs that the new fold found to be forgotten, though no marker names them."""
        known = forgotten_in(self.connection).runs
        if more := {run_id: tenant for run_id, tenant in forgotten_in(fresh).runs.items() if run_id not in known}:
            forget_runs(self._database, self.connection, more, time.time_ns() // 1000)
            count_removal(self.connection, "forgets")

    def add_copy(self, row: Row) -> None:
        self.connection.execute(self._database.insert(tables.quarantine).on_conflict_do_nothing(), row)

    def enqueue(self, partition: int, messages: Sequence[OutboxMessage]) -> None:
        """Adds messages behind all that the outbox holds, so that the partition's publisher sends them last."""
        rest = iter(messages)
        while some := list(itertools.islice(rest, _MESSAGES_PER_ROW)):
            row = {"source": self._source, "partition": partition, "messages": msgspec.msgpack.encode(some)}
            self.connection.execute(tables.outbox.insert(), row)

    def finish(self, positions: dict[int, Row]) -> int:
        """Takes over the new fold's positions, and fences every consumer. Returns the new generation."""
        table = tables.positions
        if positions:
            ours = table.delete().where(table.c.source == self._source, table.c.partition.in_(positions))
            self.connection.execute(ours)
            self.connection.execute(table.insert(), list(positions.values()))
        self.connection.execute(unfolded.delete())
        generation = generation_in(self.connection) + 1
        row = {"generation": generation, "source": self._source, "switched_at": datetime.now(UTC)}
        self.connection.execute(tables.rebuilds.insert(), row)
        return generation


@contextlib.contextmanager
def switch_transaction(database: Database, source: str) -> Iterator[Switch]:
    """Opens the switch. Consumers wait until it ends. Readers do not, and see the old rows until then."""
    with database.transaction(writes=True, synced=True) as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL lock_timeout = '30s'")
            # The positions first, as a consumer takes them, so that the two cannot deadlock.
            names = ", ".join(table.name for table in (tables.positions, *tables.of_runs()))
            connection.exec_driver_sql(f"LOCK TABLE {names} IN EXCLUSIVE MODE")
        yield Switch(database, connection, source)
