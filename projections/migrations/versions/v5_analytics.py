"""The tables for analysts. A rebuild fills them for runs that were folded before."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"

_TIME = sa.DateTime(timezone=True)


def _lookup(table: str, column: str) -> sa.Index:
    given = sa.text(f"{column} IS NOT NULL")
    return sa.Index(f"runfold_{table}_by_{column}", column, sqlite_where=given, postgresql_where=given)


def upgrade() -> None:
    for column in (
        sa.Column("service", sa.Text),
        sa.Column("release", sa.Text),
        sa.Column("ended_at", _TIME),
        sa.Column("ms_to_end", sa.Double),
        sa.Column("verified_at", _TIME),
        sa.Column("ms_to_verified_outcome", sa.Double),
        sa.Column("cost_usd", sa.Double),
        sa.Column("cost_status", sa.Text, nullable=False, server_default="unpriced"),
        sa.Column("unpriced_calls", sa.Integer, nullable=False, server_default="0"),
        sa.Column("price_version", sa.Text),
    ):
        op.add_column("runfold_runs", column)
    op.execute("UPDATE runfold_runs SET unpriced_calls = call_count")
    for name in ("state", "workflow", "tenant"):
        op.create_index(f"runfold_runs_by_{name}", "runfold_runs", [name, "started_at", "run_id"])
    op.create_table(
        "runfold_calls",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("call_id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text),
        sa.Column("workflow", sa.Text),
        sa.Column("purpose", sa.Text, nullable=False),
        sa.Column("provider", sa.Text),
        sa.Column("api", sa.Text),
        sa.Column("host", sa.Text),
        sa.Column("requested_model", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("refused", sa.Boolean, nullable=False),
        sa.Column("streamed", sa.Boolean, nullable=False),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        sa.Column("http_status", sa.BigInteger),
        sa.Column("error_code", sa.Text),
        sa.Column("error_type", sa.Text),
        sa.Column("request_id", sa.Text),
        sa.Column("provider_object_id", sa.Text),
        sa.Column("trace_id", sa.Text),
        sa.Column("service", sa.Text),
        sa.Column("release", sa.Text),
        sa.Column("started_at", _TIME, nullable=False),
        sa.Column("first_output_at", _TIME),
        sa.Column("ended_at", _TIME),
        sa.Column("ms_to_first_output", sa.Double),
        sa.Column("ms_to_end", sa.Double),
        sa.Column("input_tokens", sa.BigInteger),
        sa.Column("output_tokens", sa.BigInteger),
        sa.Column("cost_usd", sa.Double),
        sa.Column("cost_status", sa.Text, nullable=False),
        sa.Column("cost_note", sa.Text),
        sa.Column("price_version", sa.Text, nullable=False),
        sa.Index("runfold_calls_by_start", "started_at"),
        _lookup("calls", "request_id"),
        _lookup("calls", "provider_object_id"),
        _lookup("calls", "trace_id"),
    )
    op.create_table(
        "runfold_usage",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("call_id", sa.Text, primary_key=True),
        sa.Column("part", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text),
        sa.Column("workflow", sa.Text),
        sa.Column("provider", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("started_at", _TIME, nullable=False),
        sa.Column("certainty", sa.Text, nullable=False),
        sa.Column("service_tier", sa.Text),
        sa.Column("input_tokens", sa.BigInteger),
        sa.Column("output_tokens", sa.BigInteger),
        sa.Column("cached_input_tokens", sa.BigInteger),
        sa.Column("cache_write_tokens", sa.BigInteger),
        sa.Column("reasoning_tokens", sa.BigInteger),
        sa.Column("units", sa.Text),
        sa.Column("cost_usd", sa.Double),
        sa.Column("units_cost_usd", sa.Double),
        sa.Column("cost_status", sa.Text, nullable=False),
        sa.Column("cost_note", sa.Text),
        sa.Column("price_version", sa.Text, nullable=False),
    )
    op.create_table(
        "runfold_hosted_tool_uses",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("call_id", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("tenant", sa.Text),
        sa.Column("workflow", sa.Text),
        sa.Column("provider", sa.Text),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("provider_call_id", sa.Text, nullable=False),
        sa.Column("executor", sa.Text, nullable=False),
        sa.Column("authority", sa.Text, nullable=False),
        sa.Column("billable_unit", sa.Text, nullable=False),
        sa.Column("status", sa.Text),
        sa.Column("is_error", sa.Boolean, nullable=False),
        sa.Column("started_at", _TIME, nullable=False),
    )
    op.create_table(
        "runfold_tool_uses",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("use_id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text),
        sa.Column("workflow", sa.Text),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("version", sa.Text),
        sa.Column("access", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("operation_id", sa.Text),
        sa.Column("external_id", sa.Text),
        sa.Column("attempts", sa.BigInteger, nullable=False),
        sa.Column("amount", sa.BigInteger, nullable=False),
        sa.Column("compensates", sa.Text),
        sa.Column("policy_answer", sa.Text),
        sa.Column("approval_state", sa.Text),
        sa.Column("decided_by", sa.Text),
        sa.Column("error_code", sa.Text),
        sa.Column("started_at", _TIME, nullable=False),
        sa.Column("ended_at", _TIME),
        sa.Column("ms_to_end", sa.Double),
        _lookup("tool_uses", "operation_id"),
        _lookup("tool_uses", "external_id"),
    )
    op.create_table(
        "runfold_labels",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
        sa.Index("runfold_labels_by_value", "value", postgresql_using="spgist"),
    )
    op.create_table(
        "runfold_request_ids",
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("exchange_id", sa.Text, primary_key=True),
        sa.Column("request_id", sa.Text, nullable=False),
        sa.Index("runfold_request_ids_by_value", "request_id"),
    )
