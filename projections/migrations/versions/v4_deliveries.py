"""Webhook deliveries, and how far their log has been read."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "runfold_deliveries",
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("known", sa.Boolean, nullable=False),
        sa.Column("object_id", sa.Text),
        sa.Column("scheme", sa.Text, nullable=False),
        sa.Column("received_at", sa.BigInteger, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("partition", sa.Integer, nullable=False),
        sa.Column("offset", sa.BigInteger, nullable=False),
        sa.Column("run_id", sa.Text),
        sa.Column("free_at", sa.BigInteger),
    )
    op.create_index("runfold_deliveries_by_time", "runfold_deliveries", ["received_at"])
    op.create_index("runfold_deliveries_to_link", "runfold_deliveries", ["free_at"])
    op.create_table(
        "runfold_delivery_positions",
        sa.Column("source", sa.Text, primary_key=True),
        sa.Column("partition", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("next_offset", sa.BigInteger, nullable=False),
        sa.Column("last_checksum", sa.BigInteger, nullable=False),
    )
