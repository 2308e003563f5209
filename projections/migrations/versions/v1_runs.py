"""Runs, their increments, log positions, quarantine and the outbox."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "1"
down_revision = None


def upgrade() -> None:
    time, swept = sa.DateTime(timezone=True), sa.text("sweep_at IS NOT NULL")
    op.create_table(
        "runfold_runs",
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
        sa.Column("started_at", time, nullable=False),
        sa.Column("updated_at", time, nullable=False),
        sa.Column("call_count", sa.Integer, nullable=False),
        sa.Column("bad_calls", sa.Integer, nullable=False),
        sa.Column("quarantined", sa.Integer, nullable=False),
        sa.Column("in_doubt", sa.Integer, nullable=False),
        sa.Column("input_tokens", sa.BigInteger),
        sa.Column("output_tokens", sa.BigInteger),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("partition", sa.Integer, nullable=False),
        sa.Column("sweep_at", time),
    )
    op.create_index("runfold_runs_by_start", "runfold_runs", ["started_at", "run_id"])
    op.create_index("runfold_runs_to_sweep", "runfold_runs", ["sweep_at"], sqlite_where=swept, postgresql_where=swept)
    op.create_table(
        "runfold_increments",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("base_revision", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("partition", sa.Integer, nullable=False),
        sa.Column("first_offset", sa.BigInteger, nullable=False),
        sa.Column("last_offset", sa.BigInteger, nullable=False),
        sa.Column("facts", sa.LargeBinary, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "runfold_positions",
        sa.Column("source", sa.Text, primary_key=True),
        sa.Column("partition", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("next_offset", sa.BigInteger, nullable=False),
        sa.Column("last_checksum", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "runfold_quarantine",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("at", time, nullable=False),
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
    )
    op.create_index("runfold_quarantine_by_time", "runfold_quarantine", ["at"])
    op.create_index("runfold_quarantine_by_run", "runfold_quarantine", ["run_id"])
    op.create_table(
        "runfold_outbox",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("partition", sa.Integer, nullable=False),
        sa.Column("token", sa.BigInteger, nullable=False),
        sa.Column("messages", sa.LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "runfold_rebuilds",
        sa.Column("generation", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("switched_at", time, nullable=False),
    )
