"""What operators see of notifications, and what they can change."""

import json
import time
from datetime import datetime
from typing import Any, Final, Literal

import sqlalchemy as sa

from runfold.consumers.notifications.queue import NEVER, is_ungrouped
from runfold.projections.store.database import Database
from runfold.projections.store.notification_tables import notifications, notifier
from runfold.projections.store.notifications import KEPT, turned_on_at
from runfold.projections.times import to_datetime
from runfold.projections.views.models import View

_row: Final = notifications.c


class NotificationView(View):
    id: str
    type: str
    state: Literal["pending", "failing", "sent"]
    run_id: str | None
    data: dict[str, Any]
    occurred_at: datetime
    message_id: str | None
    attempts: int
    error: str | None
    sent_at: datetime | None


class DeliveryStatus(View):
    is_on: bool
    unsent: int
    oldest_unsent_s: float
    error: str | None
    """Of the latest attempt at the receiver, or else at a message that it refuses."""
    is_stopped: bool
    """The receiver answered 410, so nothing is sent until an operator says so."""


def _is_unsent() -> sa.ColumnElement[bool]:
    return is_ungrouped() | _row.due_at.is_not(None)


def is_on(database: Database) -> bool:
    with database.transaction(writes=True) as connection:
        return turned_on_at(database, connection) is not None


def delivery_status(connection: sa.Connection) -> DeliveryStatus:
    now, state = time.time_ns() // 1000, connection.execute(notifier.select()).first()
    figures = sa.select(sa.func.count(), sa.func.min(_row.occurred_at), sa.func.max(_row.error)).where(_is_unsent())
    unsent, oldest, error = connection.execute(figures).one()
    return DeliveryStatus(
        is_on=state is not None and state.seen_at > now - KEPT,
        unsent=unsent,
        oldest_unsent_s=max(now - (oldest or now), 0) / 1e6,
        error=(state.error if state else None) or error,
        is_stopped=state is not None and state.not_before == NEVER,
    )


def latest_notifications(
    connection: sa.Connection, *, only_unsent: bool, run_id: str | None, message_id: str | None, limit: int
) -> list[NotificationView]:
    wanted = {name: value for name, value in (("run_id", run_id), ("message_id", message_id)) if value is not None}
    query = notifications.select().filter_by(**wanted).where(_is_unsent() if only_unsent else _row.data != "{}")
    return [
        NotificationView.model_validate(
            row._asdict()
            | {
                "state": "sent" if row.sent_at is not None else "failing" if row.error else "pending",
                "data": json.loads(row.data),
                "occurred_at": to_datetime(row.occurred_at),
                "sent_at": None if row.sent_at is None else to_datetime(row.sent_at),
            }
        )
        for row in connection.execute(query.order_by(_row.occurred_at.desc(), _row.id).limit(limit))
    ]


def turn_off(connection: sa.Connection) -> int:
    """Stops the queueing, and drops every notification. Returns how many were unsent."""
    connection.execute(notifier.delete())
    unsent = connection.execute(notifications.delete().where(_row.sent_at.is_(None))).rowcount
    connection.execute(notifications.delete())
    return unsent
