"""Objects that providers keep, and the leases on background jobs."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    running = sa.text("running")
    op.create_table(
        "runfold_objects",
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("object_id", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("call_id", sa.Text, nullable=False),
        sa.Column("created_here", sa.Boolean, nullable=False),
        sa.Column("running", sa.Boolean, nullable=False),
        sa.Column("credential", sa.Text),
        sa.Column("host", sa.Text),
    )
    op.create_index(
        "runfold_objects_running", "runfold_objects", ["run_id"], sqlite_where=running, postgresql_where=running
    )
    op.create_table(
        "runfold_job_leases",
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("object_id", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("hints", sa.Integer, nullable=False),
        sa.Column("not_before", sa.BigInteger, nullable=False),
        sa.Column("holder", sa.Text),
        sa.Column("held_until", sa.BigInteger, nullable=False),
        sa.Column("fetches", sa.Integer, nullable=False),
        sa.Column("resumes", sa.Boolean, nullable=False),
    )
