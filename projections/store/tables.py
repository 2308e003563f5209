"""The tables of the projections. A test fails when they and the migrations differ."""

import secrets
from typing import Final

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

metadata: Final = sa.MetaData()

_TIME: Final = sa.DateTime(timezone=True)


def _lookup(table: str, column: str) -> sa.Index:
    given = sa.text(f"{column} IS NOT NULL")
    return sa.Index(f"runfold_{table}_by_{column}", column, sqlite_where=given, postgresql_where=given)


def _runs_by(name: str) -> sa.Index:
    given, columns = sa.text(f"{name}_id IS NOT NULL"), (f"{name}_id", "started_at", "run_id")
    return sa.Index(f"runfold_runs_by_{name}", *columns, sqlite_where=given, postgresql_where=given)


runs: Final = sa.Table(
    "runfold_runs",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("workflow", sa.Text),
    sa.Column("tenant", sa.Text),
    sa.Column("parent_run_id", sa.Text),
    sa.Column("consequential", sa.Boolean, nullable=False),
    sa.Column("labels", sa.JSON().with_variant(JSONB(), "postgresql"), nullable=False),
    sa.Column("verdict", sa.Text),
    sa.Column("started_at", _TIME, nullable=False),
    sa.Column("updated_at", _TIME, nullable=False),
    sa.Column("call_count", sa.Integer, nullable=False),
    sa.Column("bad_calls", sa.Integer, nullable=False),
    sa.Column("quarantined", sa.Integer, nullable=False),
    sa.Column("in_doubt", sa.Integer, nullable=False),
    sa.Column("input_tokens", sa.BigInteger),
    sa.Column("output_tokens", sa.BigInteger),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("sweep_at", _TIME),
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
    # In PostgreSQL a bare `user` is the current role, so a column of that name would give wrong answers in silence.
    sa.Column("session_id", sa.Text),
    sa.Column("user_id", sa.Text),
    _lookup("runs", "parent_run_id"),
    _runs_by("session"),
    _runs_by("user"),
    sa.Index("runfold_runs_by_start", "started_at", "run_id"),
    sa.Index("runfold_runs_by_state", "state", "started_at", "run_id"),
    sa.Index("runfold_runs_by_workflow", "workflow", "started_at", "run_id"),
    sa.Index("runfold_runs_by_tenant", "tenant", "started_at", "run_id"),
    sa.Index(
        "runfold_runs_to_sweep",
        "sweep_at",
        sqlite_where=sa.text("sweep_at IS NOT NULL"),
        postgresql_where=sa.text("sweep_at IS NOT NULL"),
    ),
)
"""A row is rewritten when more than its revision and time would change, so those two lag while a reply streams."""

calls: Final = sa.Table(
    "runfold_calls",
    metadata,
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
    sa.Column("span_id", sa.Text),
    sa.Column("custom_id", sa.Text),
    sa.Index("runfold_calls_by_start", "started_at"),
    _lookup("calls", "request_id"),
    _lookup("calls", "provider_object_id"),
    _lookup("calls", "trace_id"),
)
"""Model calls and other paid requests.

docs/reference/tables.md describes each column of this table and the next four.
"""

usage: Final = sa.Table(
    "runfold_usage",
    metadata,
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

hosted_tool_uses: Final = sa.Table(
    "runfold_hosted_tool_uses",
    metadata,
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

tool_uses: Final = sa.Table(
    "runfold_tool_uses",
    metadata,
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
    sa.Column("asked_amount", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("from_record", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("span_id", sa.Text),
    _lookup("tool_uses", "operation_id"),
    _lookup("tool_uses", "external_id"),
)

spans: Final = sa.Table(
    "runfold_spans",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("span_id", sa.Text, primary_key=True),
    sa.Column("parent_span_id", sa.Text),
    sa.Column("tenant", sa.Text),
    sa.Column("workflow", sa.Text),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("error_type", sa.Text),
    sa.Column("started_at", _TIME, nullable=False),
    sa.Column("ended_at", _TIME),
    sa.Column("ms_to_end", sa.Double),
)

labels: Final = sa.Table(
    "runfold_labels",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
    # A value can be longer than an entry of a PostgreSQL B-tree.
    sa.Index("runfold_labels_by_value", "value", postgresql_using="spgist"),
)

scores: Final = sa.Table(
    "runfold_scores",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("score_id", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text),
    sa.Column("workflow", sa.Text),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("value", sa.Double),
    sa.Column("category", sa.Text),
    sa.Column("actor", sa.Text),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("scored_at", _TIME, nullable=False),
    sa.Index("runfold_scores_by_name", "name", "scored_at"),
)
"""The scores that hold. `value` has a number, or 1 or 0 for a boolean, and is null for a category."""

run_users: Final = sa.Table(
    "runfold_run_users",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("user_digest", sa.Text, primary_key=True),
    sa.Column("entered_at", _TIME, nullable=False),
    sa.Index("runfold_run_users_by_user", "user_digest"),
)
"""Every user that a run's entries name, and when each first entered. By it a forget marker finds a user's runs."""

request_ids: Final = sa.Table(
    "runfold_request_ids",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("exchange_id", sa.Text, primary_key=True),
    sa.Column("request_id", sa.Text, nullable=False),
    sa.Index("runfold_request_ids_by_value", "request_id"),
)
"""The ids of polls, resumes, cancels, a session's later turns, and requests that are no call. `find` reads it."""

arguments: Final = sa.Table(
    "runfold_arguments",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, primary_key=True),
    sa.Column("tool", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Index("runfold_arguments_by_value", "value"),
)
"""The short strings and the numbers that tools were given or asked for. This is content. `find` reads it."""

increments: Final = sa.Table(
    "runfold_increments",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("base_revision", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("first_offset", sa.BigInteger, nullable=False),
    sa.Column("last_offset", sa.BigInteger, nullable=False),
    sa.Column("facts", sa.LargeBinary, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
    sa.Column("steps", sa.Integer),
    sa.Column("states", sa.LargeBinary),
    sa.Column("records", sa.LargeBinary),
)
"""What one batch added to one run. Rows are only ever inserted, so what an event writes does not grow with its run,
and two consumers that start from the same revision of a run collide on the key. The last three columns are its
outline, which a row lacks if `steps` is null."""

objects: Final = sa.Table(
    "runfold_objects",
    metadata,
    sa.Column("provider", sa.Text, primary_key=True),
    sa.Column("object_id", sa.Text, primary_key=True),
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("call_id", sa.Text, nullable=False),
    sa.Column("created_here", sa.Boolean, nullable=False),
    sa.Column("running", sa.Boolean, nullable=False),
    sa.Column("credential", sa.Text),
    sa.Column("host", sa.Text),
    sa.Index("runfold_objects_running", "run_id", sqlite_where=sa.text("running"), postgresql_where=sa.text("running")),
)
"""What providers keep of a run's calls. `provider_objects.StoredObject` describes a row."""

positions: Final = sa.Table(
    "runfold_positions",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("partition", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("next_offset", sa.BigInteger, nullable=False),
    sa.Column("last_checksum", sa.BigInteger, nullable=False),
    sa.Column("resume_offset", sa.BigInteger),
    sa.Column("archived_offset", sa.BigInteger, nullable=False, server_default="0"),
)
"""`positions.Position` describes a row. `resume_offset` is null when it is `next_offset`."""

quarantine: Final = sa.Table(
    "runfold_quarantine",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("at", _TIME, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("stream_id", sa.Text),
    sa.Column("seq", sa.BigInteger),
    sa.Column("api", sa.Text),
    sa.Column("category", sa.Text, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("allowed_by", sa.Text),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("offset", sa.BigInteger, nullable=False),
    sa.Column("key", sa.LargeBinary),
    sa.Column("value", sa.LargeBinary),
    sa.Index("runfold_quarantine_by_time", "at"),
    sa.Index("runfold_quarantine_by_run", "run_id"),
)

outbox: Final = sa.Table(
    "runfold_outbox",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("token", sa.BigInteger, nullable=False, default=lambda: secrets.randbits(63)),
    sa.Column("messages", sa.LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)
"""What one batch has for the runs and quarantine topics, until it is published.

A restored database gives out its ids again, so rows that were sent are named by their random token."""

rebuilds: Final = sa.Table(
    "runfold_rebuilds",
    metadata,
    sa.Column("generation", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("switched_at", _TIME, nullable=False),
)
"""A row for each switch. A batch that was folded from what an earlier generation held is refused."""

prices: Final = sa.Table(
    "runfold_prices",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("overrides", sa.Text, nullable=False),
)
"""One row, with what the latest prices file set, or none."""


def of_runs() -> list[sa.Table]:
    """Returns the tables that a rebuild makes anew.

    A table with a `run_id` that the fold does not fill needs other metadata.
    """
    return [table for table in metadata.sorted_tables if "run_id" in table.c]
