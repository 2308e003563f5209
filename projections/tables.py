"""The SQL tables. A test fails when they and the migrations part."""

import secrets
from typing import Final

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

metadata: Final = sa.MetaData()

_TIME: Final = sa.DateTime(timezone=True)

runs: Final = sa.Table(
    "runfold_runs",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("workflow", sa.Text),
    sa.Column("tenant", sa.Text),
    sa.Column("parent_run_id", sa.Text),
    sa.Column("consequential", sa.Boolean, nullable=False),
    sa.Column("labels", sa.JSON().with_variant(JSONB(), "postgresql"), nullable=False),
    sa.Column("verdict", sa.Text),
    sa.Column("started_at", _TIME, nullable=False),
    sa.Column("updated_at", _TIME, nullable=False),
    sa.Column("call_count", sa.Integer, nullable=False),
    sa.Column("bad_calls", sa.Integer, nullable=False),
    sa.Column("quarantined", sa.Integer, nullable=False),
    sa.Column("in_doubt", sa.Integer, nullable=False),
    sa.Column("input_tokens", sa.BigInteger),
    sa.Column("output_tokens", sa.BigInteger),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("sweep_at", _TIME),
    sa.Index("runfold_runs_by_start", "started_at", "run_id"),
    sa.Index(
        "runfold_runs_to_sweep",
        "sweep_at",
        sqlite_where=sa.text("sweep_at IS NOT NULL"),
        postgresql_where=sa.text("sweep_at IS NOT NULL"),
    ),
)
"""A row is rewritten when more than its revision and time would change, so those two lag while a reply streams."""

increments: Final = sa.Table(
    "runfold_increments",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("base_revision", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("first_offset", sa.BigInteger, nullable=False),
    sa.Column("last_offset", sa.BigInteger, nullable=False),
    sa.Column("facts", sa.LargeBinary, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
)
"""What one batch added to one run. Rows are only ever inserted, so the cost of an event does not grow with its run,
and two consumers that start from the same revision of a run collide on the key."""

objects: Final = sa.Table(
    "runfold_objects",
    metadata,
    sa.Column("provider", sa.Text, primary_key=True),
    sa.Column("object_id", sa.Text, primary_key=True),
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("call_id", sa.Text, nullable=False),
    sa.Column("created_here", sa.Boolean, nullable=False),
    sa.Column("running", sa.Boolean, nullable=False),
    sa.Column("credential", sa.Text),
    sa.Column("host", sa.Text),
    sa.Index("runfold_objects_running", "run_id", sqlite_where=sa.text("running"), postgresql_where=sa.text("running")),
)
"""What providers keep of a run's calls. `objects.StoredObject` describes a row."""

positions: Final = sa.Table(
    "runfold_positions",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("partition", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("next_offset", sa.BigInteger, nullable=False),
    sa.Column("last_checksum", sa.BigInteger, nullable=False),
)
"""The checksum is of the last record folded. It tells when a log has been cut back or replaced under its position."""

quarantine: Final = sa.Table(
    "runfold_quarantine",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("at", _TIME, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("stream_id", sa.Text),
    sa.Column("seq", sa.BigInteger),
    sa.Column("api", sa.Text),
    sa.Column("category", sa.Text, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("allowed_by", sa.Text),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("offset", sa.BigInteger, nullable=False),
    sa.Column("key", sa.LargeBinary),
    sa.Column("value", sa.LargeBinary),
    sa.Index("runfold_quarantine_by_time", "at"),
    sa.Index("runfold_quarantine_by_run", "run_id"),
)

outbox: Final = sa.Table(
    "runfold_outbox",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("token", sa.BigInteger, nullable=False, default=lambda: secrets.randbits(63)),
    sa.Column("messages", sa.LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)
"""What one batch has for the runs and quarantine topics, until it is published.

A restored database gives out its ids again, so rows that were sent are named by their random token."""

rebuilds: Final = sa.Table(
    "runfold_rebuilds",
    metadata,
    sa.Column("generation", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("switched_at", _TIME, nullable=False),
)
"""A row for each switch. A batch that was folded from what an earlier generation held is refused."""


def of_runs() -> list[sa.Table]:
    """The tables that a rebuild makes anew. One with a `run_id` that the fold does not fill needs other metadata."""
    return [table for table in metadata.sorted_tables if "run_id" in table.c]
