"""Who is signed in to the console."""

import sqlalchemy as sa
from alembic import op

revision = "28"
down_revision = "27"


def upgrade() -> None:
    op.create_table(
        "runfold_sign_ins",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("person", sa.Text, nullable=False),
        sa.Column("opened_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
    )
