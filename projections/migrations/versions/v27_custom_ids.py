"""The application's id of each item of a batch."""

import sqlalchemy as sa
from alembic import op

revision = "27"
down_revision = "26"


def upgrade() -> None:
    op.add_column("runfold_calls", sa.Column("custom_id", sa.Text))
