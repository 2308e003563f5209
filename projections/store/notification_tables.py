"""Notifications, and the state of their delivery. It is no projection: a rebuild leaves it alone.

Times are microseconds since 1970. Those of leases and retries are by the database's clock.
"""

from typing import Final

import sqlalchemy as sa

metadata: Final = sa.MetaData()

_IS_DUE: Final = sa.text("due_at IS NOT NULL")

notifications: Final = sa.Table(
    "runfold_notifications",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("occurred_at", sa.BigInteger, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("data", sa.Text, nullable=False),
    sa.Column("message_id", sa.Text),
    sa.Column("grouped_at", sa.BigInteger),
    sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
    sa.Column("due_at", sa.BigInteger),
    sa.Column("sent_at", sa.BigInteger),
    sa.Column("error", sa.Text),
    sa.Index("runfold_notifications_by_type", "type", "grouped_at", "occurred_at"),
    sa.Index("runfold_notifications_by_message", "message_id"),
    sa.Index("runfold_notifications_by_run", "run_id"),
    sa.Index("runfold_notifications_due", "due_at", sqlite_where=_IS_DUE, postgresql_where=_IS_DUE),
)
"""A row joins a message just before its first attempt, and stays in it, so a retry has the same id. It has a `due_at`
from then until it is sent. A row that was sent stays for a while, so that the same news is not queued again."""

notifier: Final = sa.Table(
    "runfold_notifier",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("since", sa.BigInteger, nullable=False),
    sa.Column("seen_at", sa.BigInteger, nullable=False),
    sa.Column("holder", sa.Text),
    sa.Column("held_until", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("receiver", sa.Text),
    sa.Column("failures", sa.Integer, nullable=False, server_default="0"),
    sa.Column("retry_at", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("not_before", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("error", sa.Text),
)
"""One row, once a process has had RUNFOLD_NOTIFY_URL. By it every process knows to queue notifications.

`since` is when they were turned on, and `seen_at` when a sender last ran. The last five columns are about the receiver
whose address has the digest `receiver`: `retry_at` is runfold's own backoff, and `not_before` what the receiver asked.
"""

refolds: Final = sa.Table(
    "runfold_refolds",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("partition", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("end_offset", sa.BigInteger, nullable=False),
    sa.Column("noted_at", sa.BigInteger, nullable=False),
)
"""How far each partition had been folded before the database was restored. What lies before that is no news.

A log that is cut back gives out its offsets again, so that holds only for what happened before `noted_at`.
"""
