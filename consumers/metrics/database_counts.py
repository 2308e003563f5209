"""Counts from the database for /metrics. On PostgreSQL none of them reads more rows as the history grows."""

import time
from typing import Any, Final

import sqlalchemy as sa

from runfold.consumers.metrics.server import Metric
from runfold.consumers.notifications.status import delivery_status
from runfold.projections.store import authority_tables, tables
from runfold.projections.store.authority_tables import is_in_doubt
from runfold.projections.store.database import Database
from runfold.projections.store.resumption_tables import resumptions
from runfold.schemas import State

EXACT_UP_TO: Final = 100_000
"""A number of rows. Runs are sampled beyond it, and other counts stop at it."""


def count_in_database(database: Database, source: str) -> list[Metric]:
    operation = authority_tables.operations.c
    with database.transaction() as connection:

        def count(table: sa.Table, *conditions: Any) -> int:
            rows = sa.select(sa.literal(1)).select_from(table).where(*conditions).limit(EXACT_UP_TO).subquery()
            return connection.scalar(sa.select(sa.func.count()).select_from(rows)) or 0

        delivery = delivery_status(connection)
        return [
            Metric("runfold_runs", "Runs by state.", _runs_by_state(database, connection), "state"),
            Metric(
                "runfold_outbox_batches",
                "Batches whose snapshots are not yet published.",
                count(tables.outbox, tables.outbox.c.source == source),
            ),
            Metric("runfold_quarantine_records", "Records in quarantine, released or not.", count(tables.quarantine)),
            Metric(
                "runfold_operations_in_doubt",
                "Writes of which nobody knows whether they happened.",
                count(authority_tables.operations, is_in_doubt(time.time_ns() // 1000)),
            ),
            Metric(
                "runfold_operations_duplicated",
                "Writes that had more than one effect, with which no operator has dealt.",
                count(authority_tables.operations, operation.state == "duplicated"),
            ),
            Metric(
                "runfold_handlers_given_up",
                "Runs whose handler has used all its tries.",
                count(resumptions, resumptions.c.gave_up_at.is_not(None)),
            ),
            Metric("runfold_notifications_unsent", "Notifications that no receiver has taken.", delivery.unsent),
            Metric(
                "runfold_notifications_oldest_unsent_seconds",
                "The age of the oldest unsent notification.",
                delivery.oldest_unsent_s,
            ),
        ]


def oldest_in_outbox(database: Database, source: str) -> dict[int, int]:
    """Returns the id of each partition's oldest row. While it stays the same, nothing is being published."""
    column = tables.outbox.c
    query = sa.select(column.partition, sa.func.min(column.id)).where(column.source == source)
    with database.transaction() as connection:
        return dict(connection.execute(query.group_by(column.partition)).all())


def _runs_by_state(database: Database, connection: sa.Connection) -> dict[str, float]:
    runs: sa.FromClause = tables.runs
    share = 1.0
    if not database.is_sqlite:
        estimate = sa.text("SELECT reltuples FROM pg_class WHERE oid = to_regclass(:name)")
        if (rows := connection.scalar(estimate, {"name": tables.runs.name}) or 0) > EXACT_UP_TO:
            share = EXACT_UP_TO / rows
            runs = sa.tablesample(tables.runs, sa.func.system(100 * share), seed=sa.literal(0))
    counts = connection.execute(sa.select(runs.c.state, sa.func.count()).group_by(runs.c.state))
    return {str(state): 0.0 for state in State} | {state: round(count / share) for state, count in counts}
