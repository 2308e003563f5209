"""Queues notifications, in the transaction that makes them true. `runfold.consumers.notifications` sends them."""

import hashlib
import json
import time
from collections.abc import Collection, Mapping
from typing import Final, NamedTuple

import sqlalchemy as sa

from runfold.projections.store.authority_tables import blocks
from runfold.projections.store.database import Database, among, storable
from runfold.projections.store.notification_tables import notifications, notifier
from runfold.projections.store.tables import quarantine
from runfold.schemas.demo_ids import is_demo_run

KEPT_DAYS: Final = 7
"""How long a notification is tried, and then remembered. Queueing stops when no sender has run for as long."""
KEPT: Final = KEPT_DAYS * 86_400_000_000

APPROVAL_OPENED: Final = "approval.opened"
ROLLED_BACK: Final = "rollout.rolled_back"
UNKNOWN_TYPE: Final = "unknown_type.seen"

_SILENCING: Final = ("forgotten", "imported")
_SCOPES_PER_QUERY: Final = 5000


class Notification(NamedTuple):
    type: str
    """One of `runfold.consumers.notifications.types.TYPES`."""
    key: tuple[str | int | None, ...]
    """What tells it from others of its type. The same key is queued once."""
    run_id: str | None
    data: Mapping[str, str | int | None]
    """Names, ids and codes, and never content."""
    at: int | None = None
    """When it happened, if that may be long ago. What happened before notifications were turned on is not queued."""

    @property
    def id(self) -> str:
        return "msg_" + hashlib.sha256(json.dumps([self.type, *self.key]).encode()).hexdigest()[:24]


def unknown_type(api: str | None, category: str, type: str, run_id: str | None, at: int | None) -> Notification:
    data = storable({"api": api, "category": category, "unknown_type": type})
    return Notification(UNKNOWN_TYPE, tuple(data.values()), run_id, data, at)


def queue(database: Database, connection: sa.Connection, *news: Notification) -> None:
    """Queues notifications inside the caller's writing transaction, if any process of the ledger sends them.

    Those about a forgotten or imported run, or a demo's, are left out.
    """
    if not news or (since := turned_on_at(database, connection)) is None:
        return
    now = time.time_ns() // 1000
    scopes, silent = [storable(f"run:{each.run_id}") for each in news if each.run_id], set[str]()
    for start in range(0, len(scopes), _SCOPES_PER_QUERY):
        some = among(connection, blocks.c.scope, scopes[start : start + _SCOPES_PER_QUERY])
        silent.update(connection.scalars(sa.select(blocks.c.scope).where(some, blocks.c.cause.in_(_SILENCING))))
    rows = {
        each.id: _row(each, now)
        for each in reversed(news)  # Of several with one key, the first holds.
        if (each.at is None or each.at >= max(since, now - KEPT))
        and (each.run_id is None or storable(f"run:{each.run_id}") not in silent)
        and not is_demo_run(each.run_id or "")
    }
    if rows:  # In order, so that rivals take their locks in the same order.
        connection.execute(database.insert(notifications).on_conflict_do_nothing(), [rows[id] for id in sorted(rows)])


def _row(news: Notification, now: int) -> dict[str, object]:
    row = {"id": news.id, "type": news.type, "occurred_at": min(news.at or now, now), "run_id": storable(news.run_id)}
    return row | {"data": json.dumps(storable(dict(news.data)))}


def turned_on_at(database: Database, connection: sa.Connection) -> int | None:
    """Returns since when notifications are on, or None. A process that has the address turns them on here."""
    now = time.time_ns() // 1000
    since: int | None = connection.scalar(sa.select(notifier.c.since).where(notifier.c.seen_at > now - KEPT))
    if since is not None or database.notifies_since is None:
        return since
    fresh = {"since": database.notifies_since, "seen_at": now}
    insert = database.insert(notifier).values(id=1, **fresh)
    has_lapsed = notifier.c.seen_at <= now - KEPT
    connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=fresh, where=has_lapsed))
    known = connection.execute(sa.select(*quarantine.c["api", "category", "type"]).distinct())
    if ids := sorted(unknown_type(api, category, type, None, None).id for api, category, type in known):
        rest = {"type": UNKNOWN_TYPE, "data": "{}", "occurred_at": 0, "grouped_at": 0, "sent_at": 0}
        connection.execute(database.insert(notifications).on_conflict_do_nothing(), [{"id": id} | rest for id in ids])
    return database.notifies_since


def drop_notifications(connection: sa.Connection, run_ids: Collection[str]) -> None:
    """Withdraws what is unsent about these runs. Of what was sent only the id stays, which is a digest."""
    theirs = among(connection, notifications.c.run_id, run_ids)
    connection.execute(notifications.delete().where(theirs, notifications.c.sent_at.is_(None)))
    connection.execute(notifications.update().where(theirs).values(run_id=None, data="{}"))
