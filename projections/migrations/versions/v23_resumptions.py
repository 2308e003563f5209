"""The runs that a handler may have to resume, and since when each workflow has had a handler."""

import sqlalchemy as sa
from alembic import op

revision = "23"
down_revision = "22"


def upgrade() -> None:
    op.create_table(
        "runfold_resumptions",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("workflow", sa.Text, nullable=False),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("hints", sa.Integer, nullable=False, server_default="0"),
        sa.Column("holder", sa.Text),
        sa.Column("held_until", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("causes", sa.Text, nullable=False, server_default="[]"),
        sa.Column("tries", sa.Integer, nullable=False, server_default="0"),
        sa.Column("retry_at", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("error", sa.Text),
        sa.Column("gave_up_at", sa.BigInteger),
        sa.Column("revision", sa.BigInteger),
    )
    op.create_index("runfold_resumptions_by_due", "runfold_resumptions", ["workflow", "due_at"])
    given_up = sa.text("gave_up_at IS NOT NULL")
    op.create_index(
        "runfold_resumptions_given_up",
        "runfold_resumptions",
        ["gave_up_at"],
        sqlite_where=given_up,
        postgresql_where=given_up,
    )
    op.create_table(
        "runfold_handlers",
        sa.Column("workflow", sa.Text, primary_key=True),
        sa.Column("since", sa.BigInteger, nullable=False),
    )
