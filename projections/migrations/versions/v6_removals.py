"""Forgotten and pruned runs, and deletions that are owed at a provider."""

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.create_table(
        "runfold_removals",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("forgets", sa.BigInteger, nullable=False),
        sa.Column("prunes", sa.BigInteger, nullable=False),
    )
    op.execute("INSERT INTO runfold_removals VALUES (1, 0, 0)")
    op.create_table(
        "runfold_forget_markers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text),
        sa.Column("until", sa.BigInteger),
    )
    op.create_table("runfold_forgotten", sa.Column("run_id", sa.Text, primary_key=True), sa.Column("tenant", sa.Text))
    op.create_table(
        "runfold_pruned",
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("through", sa.BigInteger, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "runfold_deletions",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("object_id", sa.Text, primary_key=True),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("object", sa.Text, nullable=False),
    )
