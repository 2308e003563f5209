"""Notifications, and the state of their delivery."""

import sqlalchemy as sa
from alembic import op

revision = "24"
down_revision = "23"


def upgrade() -> None:
    table, is_due = "runfold_notifications", sa.text("due_at IS NOT NULL")
    op.create_table(
        table,
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("occurred_at", sa.BigInteger, nullable=False),
        sa.Column("run_id", sa.Text),
        sa.Column("data", sa.Text, nullable=False),
        sa.Column("message_id", sa.Text),
        sa.Column("grouped_at", sa.BigInteger),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("sent_at", sa.BigInteger),
        sa.Column("error", sa.Text),
    )
    op.create_index(f"{table}_by_type", table, ["type", "grouped_at", "occurred_at"])
    op.create_index(f"{table}_by_message", table, ["message_id"])
    op.create_index(f"{table}_by_run", table, ["run_id"])
    op.create_index(f"{table}_due", table, ["due_at"], sqlite_where=is_due, postgresql_where=is_due)
    op.create_table(
        "runfold_notifier",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("since", sa.BigInteger, nullable=False),
        sa.Column("seen_at", sa.BigInteger, nullable=False),
        sa.Column("holder", sa.Text),
        sa.Column("held_until", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("receiver", sa.Text),
        sa.Column("failures", sa.Integer, nullable=False, server_default="0"),
        sa.Column("retry_at", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("not_before", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("error", sa.Text),
    )
    op.create_table(
        "runfold_refolds",
        sa.Column("source", sa.Text, primary_key=True),
        sa.Column("partition", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("end_offset", sa.BigInteger, nullable=False),
        sa.Column("noted_at", sa.BigInteger, nullable=False),
    )
