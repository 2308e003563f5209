"""What has been counted against spend caps."""

import sqlalchemy as sa
from alembic import op

revision = "26"
down_revision = "25"


def upgrade() -> None:
    op.create_table(
        "runfold_spend",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("spent", sa.BigInteger, nullable=False),
        sa.Column("cap", sa.BigInteger),
        sa.Column("enclosing", sa.Text, nullable=False),
    )
    op.create_table(
        "runfold_spend_holds",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("scopes", sa.Text, nullable=False),
        sa.Column("amount", sa.BigInteger, nullable=False),
        sa.Column("job", sa.Text),
        sa.Column("day", sa.Text, nullable=False),
    )
    op.create_index("runfold_spend_holds_by_job", "runfold_spend_holds", ["job"])
