"""Which bundle each run of a rollout began on."""

import sqlalchemy as sa
from alembic import op

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.create_table(
        "runfold_pins",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("scope", sa.Text, nullable=False),
        sa.Column("read_only", sa.Boolean, nullable=False),
        sa.Column("terms", sa.Text, nullable=False),
    )
    op.create_index("runfold_pins_by_scope", "runfold_pins", ["scope"])
