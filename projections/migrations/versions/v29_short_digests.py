"""The digests by which code that lacks an optional parameter knows a call that left it at its default."""

import sqlalchemy as sa
from alembic import op

revision = "29"
down_revision = "28"


def upgrade() -> None:
    op.add_column("runfold_operations", sa.Column("short_digests", sa.Text))
    op.add_column("runfold_approvals", sa.Column("short_digests", sa.Text))
