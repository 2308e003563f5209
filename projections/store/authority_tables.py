"""The tables that decide whether an effect may happen. They are no projection: no rebuild or retention drops them.

Times are microseconds since 1970 by the database's clock, so that executors need not agree on theirs.
"""

import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.schemas import Approval
from runfold.util.boot import boot_id

metadata: Final = sa.MetaData()

FORGETTER: Final = "runfold forget"
"""The actor that denies the approvals of a forgotten run. That is no person's word on the operation."""

operations: Final = sa.Table(
    "runfold_operations",
    metadata,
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
    # Of the latest attempt: see `runfold.workflows.authority.deadlines`.
    sa.Column("boot", sa.Text),
    sa.Column("monotonic_origin", sa.BigInteger),
    sa.Column("sender_offset", sa.BigInteger),
    sa.Column("process", sa.Text),
    sa.Column("beats", sa.BigInteger),
    sa.Column("duplicates", sa.Text),
    sa.Column("seal", sa.Text),
    sa.Column("short_digests", sa.Text),
    sa.Index("runfold_operations_by_state", "state", "updated_at"),
    sa.Index("runfold_operations_by_digest", "digest"),
    sa.Index("runfold_operations_by_key", "key", postgresql_using="hash"),  # A key can be too long for a B-tree.
)
"""`duplicates` is a JSON list of the effects' ids, while the operation's state is `duplicated` and afterwards."""

attempts: Final = sa.Table(
    "runfold_attempts",
    metadata,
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

watchers: Final = sa.Table(
    "runfold_watchers",
    metadata,
    sa.Column("subject_id", sa.Text, primary_key=True),
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Index("runfold_watchers_by_run", "run_id"),
)
"""The runs that have met an operation or an approval, and are told when it is settled."""

budgets: Final = sa.Table(
    "runfold_budgets",
    metadata,
    sa.Column("scope", sa.Text, primary_key=True),
    sa.Column("calls", sa.BigInteger, nullable=False),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("money", sa.BigInteger, nullable=False),
)

blocks: Final = sa.Table(
    "runfold_blocks",
    metadata,
    sa.Column("scope", sa.Text, primary_key=True),
    sa.Column("cause", sa.Text, primary_key=True),
    sa.Column("blocked_at", sa.BigInteger, nullable=False),
)

tenancies: Final = sa.Table(
    "runfold_tenancies",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text),
)
"""Whose each run is that a caller of the gateway has named."""

pins: Final = sa.Table(
    "runfold_pins",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("scope", sa.Text, nullable=False),
    sa.Column("read_only", sa.Boolean, nullable=False),
    sa.Column("terms", sa.Text, nullable=False),
    sa.Index("runfold_pins_by_scope", "scope"),
)
"""What binds a run of a rollout, however it is entered. A block on its scope stops its writes. A row goes when its
run is pruned or forgotten."""


approvals: Final = sa.Table(
    "runfold_approvals",
    metadata,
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
    sa.Column("reason", sa.Text),
    # Of a grant that was revoked. `actor`, `decided_at` and `reason` are then the revocation's.
    sa.Column("granted_by", sa.Text),
    sa.Column("granted_at", sa.BigInteger),
    sa.Column("grant_reason", sa.Text),
    sa.Column("seal", sa.Text),
    sa.Column("short_digests", sa.Text),
    sa.Index("runfold_approvals_by_subject", "operation_id", "version", "digest", "ordinal", unique=True),
    sa.Index("runfold_approvals_by_state", "state", "opened_at"),
)
"""A row is granted at most once, so its state is all that a decision has to compare:

    open --> granted <--> spent
      |        |  `--> expired
      `--------`----------`--> denied

An open one that has `expires_at` goes straight to expired at that time, and never has a `decided_at`.
"""

askers: Final = sa.Table(
    "runfold_approval_askers",
    metadata,
    sa.Column("approval_id", sa.Text, primary_key=True),
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("principal", sa.Text, primary_key=True),
    sa.Index("runfold_approval_askers_by_run", "run_id"),
)
"""Everyone who has asked for an approval, and so cannot grant it."""


def joined_digests(digest: str | None, short_digests: Sequence[str] | None) -> str | None:
    """Returns a row's `short_digests`. They begin with its digest, so they count for nothing once that has changed."""
    return " ".join([digest, *short_digests]) if digest and short_digests else None


class ApprovalDecision(NamedTuple):
    """One `approval_decided` event."""

    approval: Approval
    at: int
    reason: str | None

    @property
    def stream_id(self) -> str:
        """The same whoever writes it, so a run holds the decision once however often it is written."""
        return f"{self.approval.id}-{self.approval.state}"


def expiry_of(grant: Approval) -> ApprovalDecision:
    expired = Approval(id=grant.id, state="expired", actor=grant.actor, expires_at=grant.expires_at)
    return ApprovalDecision(expired, grant.expires_at or 0, None)


def was_never_decided(row: sa.Row[Any]) -> bool:
    """Returns whether the approval reached its deadline while it was open."""
    return bool(row.state == "expired" and row.decided_at is None)


def decisions_in(row: sa.Row[Any]) -> list[ApprovalDecision]:
    """Returns the decisions that an approval's row records, in the order they were made."""
    if row.state == "open":
        return []
    if was_never_decided(row):
        return [expiry_of(Approval(id=row.id, expires_at=row.expires_at))]
    if row.state != "denied":
        grant = Approval(id=row.id, state="granted", actor=row.actor, expires_at=row.expires_at)
        granted = ApprovalDecision(grant, row.decided_at, row.reason)
        return [granted, expiry_of(grant)] if row.state == "expired" else [granted]
    denied = ApprovalDecision(Approval(id=row.id, state="denied", actor=row.actor), row.decided_at, row.reason)
    if row.granted_at is None:
        return [denied]
    grant = Approval(id=row.id, state="granted", actor=row.granted_by, expires_at=row.expires_at)
    return [ApprovalDecision(grant, row.granted_at, row.grant_reason), denied]


def is_overdue(now: int) -> sa.ColumnElement[bool]:
    return approvals.c.state.in_(["open", "granted"]) & (approvals.c.expires_at <= now)


def expire(db: sa.Connection, approval_id: str, now: int) -> sa.Row[Any] | None:
    """Marks it expired if its time is up, so that no clock can bring it back. Returns the row as it then is."""
    this = approvals.c.id == approval_id
    db.execute(approvals.update().where(this, is_overdue(now)).values(state="expired"))
    return db.execute(approvals.select().where(this)).first()


def waits(now: int) -> sa.ColumnElement[bool]:
    """Returns the condition for the queue: open approvals, and expired grants whose write was neither asked for again
    nor sent. An open one leaves it when another approval has served all its runs.
    """
    later, row = approvals.alias(), approvals.c
    renewal = sa.exists().where(
        *(later.c[name] == row[name] for name in ("operation_id", "version", "digest")), later.c.ordinal > row.ordinal
    )
    sent = sa.exists().where(operations.c.id == row.operation_id, operations.c.state != "absent")
    is_open = (row.state == "open") & (row.expires_at.is_(None) | (row.expires_at > now))
    return (is_open & ~_is_superseded()) | (
        ((row.state == "expired") | is_overdue(now)) & row.decided_at.is_not(None) & ~renewal & ~sent
    )


def _is_superseded() -> sa.ColumnElement[bool]:
    """Matches an approval whose call has happened, but for version and defaults, and whose runs all know that."""
    row, done, asker, met = approvals.c, operations.c, watchers.alias(), watchers.alias()
    own, theirs = (sa.func.coalesce(each.short_digests, each.digest) for each in (row, done))
    shortest = sa.func.substr(row.short_digests, sa.func.length(row.digest) + 2, sa.func.length(row.digest))
    is_same = own.contains(done.digest) | theirs.contains(row.digest) | theirs.contains(shortest)
    has_happened = sa.exists().where(done.id == row.operation_id, done.state.in_(["confirmed", "duplicated"]), is_same)
    tried = sa.exists().where(attempts.c.operation_id == row.operation_id, attempts.c.run_id == asker.c.run_id)
    tried = tried.correlate_except(attempts)
    has_met = sa.exists().where(met.c.subject_id == row.operation_id, met.c.run_id == asker.c.run_id)
    has_learnt = tried.where(attempts.c.receipt == "succeeded") | (has_met.correlate_except(met) & ~tried)
    return has_happened & ~sa.exists().where(asker.c.subject_id == row.id, ~has_learnt)


former_ids: Final = sa.Table(
    "runfold_former_ids",
    metadata,
    sa.Column("operation_id", sa.Text, primary_key=True),
    sa.Column("tool", sa.Text, nullable=False),
    sa.Column("tenant", sa.Text),
    sa.Column("current_id", sa.Text),
    sa.Index("runfold_former_ids_by_current", "current_id", "tool", "tenant"),
)
"""`current_id` is null until the tenant next uses the tool, since only its contract can read the stored arguments.

It also holds the rows of `key_aliases.py`."""

kept_ids: Final = sa.Table(
    "runfold_kept_ids",
    metadata,
    sa.Column("current_id", sa.Text, primary_key=True),
    sa.Column("operation_id", sa.Text, nullable=False),
)
"""A key may have several former ids. Until one is claimed, every process must choose the same."""


settlements: Final = sa.Table(
    "runfold_settlements",
    metadata,
    sa.Column("operation_id", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("revision", sa.Text),
    sa.Column("outcome", sa.Text, nullable=False),
    sa.Column("external_id", sa.Text),
    sa.Column("duplicates", sa.Text),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("settled_at", sa.BigInteger, nullable=False),
    sa.Column("is_told", sa.Boolean, nullable=False),
)
"""`revision` is the operation's before it. `is_told` is whether every run that had met it has been told."""


def is_in_doubt(now: int) -> sa.ColumnElement[bool]:
    """Matches operations in doubt, and attempts that are still running past their deadline.

    An attempt that was claimed on this machine is timed by the monotonic clock, so no step of the time hides it.
    """
    column = operations.c
    by_monotonic = column.monotonic_origin + sa.literal(time.monotonic_ns() // 1000, sa.BigInteger)
    present = sa.case((column.boot == boot_id(), by_monotonic), else_=sa.literal(now, sa.BigInteger))
    return (column.state == "in_doubt") | ((column.state == "running") & (column.deadline <= present))


def needs_operator(now: int) -> sa.ColumnElement[bool]:
    """Returns the condition for an operation in the operators' queue."""
    return is_in_doubt(now) | operations.c.state.in_(["unconfirmed", "duplicated"])
