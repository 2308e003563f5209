"""Operations, attempts, approvals, budgets and blocks."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "runfold_operations",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("key", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("arguments", sa.Text),
        sa.Column("result", sa.Text),
        sa.Column("external_id", sa.Text),
        sa.Column("deadline", sa.BigInteger, nullable=False),
        sa.Column("settles_at", sa.BigInteger, nullable=False),
        sa.Column("updated_at", sa.BigInteger, nullable=False),
    )
    op.create_index("runfold_operations_by_state", "runfold_operations", ["state", "updated_at"])
    op.create_table(
        "runfold_attempts",
        sa.Column("operation_id", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("principal", sa.Text),
        sa.Column("policy_version", sa.Text, nullable=False),
        sa.Column("approval_id", sa.Text),
        sa.Column("amount", sa.BigInteger, nullable=False),
        sa.Column("claimed_at", sa.BigInteger, nullable=False),
        sa.Column("receipt", sa.Text),
        sa.Column("source", sa.Text),
        sa.Column("external_id", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("actor", sa.Text),
        sa.Column("settled_at", sa.BigInteger),
    )
    op.create_table(
        "runfold_approvals",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("operation_id", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("ordinal", sa.Integer, nullable=False),
        sa.Column("tenant", sa.Text),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("arguments", sa.Text),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("principal", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("actor", sa.Text),
        sa.Column("opened_at", sa.BigInteger, nullable=False),
        sa.Column("decided_at", sa.BigInteger),
        sa.Column("expires_at", sa.BigInteger),
    )
    op.create_index(
        "runfold_approvals_by_subject",
        "runfold_approvals",
        ["operation_id", "version", "digest", "ordinal"],
        unique=True,
    )
    op.create_index("runfold_approvals_by_state", "runfold_approvals", ["state", "opened_at"])
    op.create_table(
        "runfold_watchers",
        sa.Column("subject_id", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
    )
    op.create_index("runfold_watchers_by_run", "runfold_watchers", ["run_id"])
    op.create_table(
        "runfold_budgets",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("money", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "runfold_blocks",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("cause", sa.Text, primary_key=True),
        sa.Column("blocked_at", sa.BigInteger, nullable=False),
    )
    op.create_table("runfold_tenancies", sa.Column("run_id", sa.Text, primary_key=True), sa.Column("tenant", sa.Text))
