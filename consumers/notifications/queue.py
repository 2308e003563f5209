"""A sender's access to the queue: who may send now, which message is next, and what came of it."""

import hashlib
import json
import secrets
import time
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.consumers.notifications.formats import Grouping, Item, Message
from runfold.consumers.notifications.receiver import TIMEOUT_S, Failure
from runfold.consumers.notifications.types import TYPES
from runfold.projections.store.clock import time_in
from runfold.projections.store.database import Database, among
from runfold.projections.store.notification_tables import notifications, notifier
from runfold.projections.store.notifications import KEPT, UNKNOWN_TYPE, turned_on_at

LEASE_S: Final = TIMEOUT_S + 5
LONGEST_PAUSE_S: Final = 60.0
LONGEST_REFUSED_PAUSE_S: Final = 3600.0
NEVER: Final = 2**62

_MINUTE: Final = 60_000_000
_CLEARED: Final = {"failures": 0, "retry_at": 0, "not_before": 0, "error": None}
_row: Final = notifications.c


def now_in(database: Database, connection: sa.Connection) -> int:
    return connection.execute(sa.select(time_in(database))).scalar_one()


def is_ungrouped() -> sa.ColumnElement[bool]:
    return _row.type.in_(list(TYPES)) & _row.grouped_at.is_(None)


def clear_failures(connection: sa.Connection) -> None:
    """Ends every pause, so that all that is unsent is due."""
    connection.execute(notifier.update().values(_CLEARED))
    connection.execute(notifications.update().where(_row.due_at.is_not(None)).values(due_at=0))


class Turn(NamedTuple):
    message: Message | None = None
    is_taken: bool = False
    """Something is due, and another process is sending."""


class Queue:
    """One process sends at a time, so that grouping and the receiver's pauses hold for all. It has the lease only while
    it has a message in flight.
    """

    def __init__(self, database: Database, receiver: str, grouping: Grouping) -> None:
        self._database, self._receiver, self._grouping = database, receiver, grouping
        self._holder = secrets.token_hex(8)

    def keep_on(self) -> int:
        """Keeps notifications on and removes old ones. Returns how many of those were never sent."""
        with self._database.transaction(writes=True) as connection:
            turned_on_at(self._database, connection)
            now = time.time_ns() // 1000
            connection.execute(notifier.update().values(seen_at=now))
            is_old = (_row.occurred_at < now - KEPT) & (_row.occurred_at > 0)
            is_known_type = (_row.type == UNKNOWN_TYPE) & _row.sent_at.is_not(None)
            blank = {"occurred_at": 0, "run_id": None, "data": "{}", "message_id": None}
            connection.execute(notifications.update().where(is_old, is_known_type).values(blank))
            unsent = connection.execute(notifications.delete().where(is_old, _row.sent_at.is_(None))).rowcount
            connection.execute(notifications.delete().where(is_old))
            return unsent

    def take(self, *, is_last: bool = False) -> Turn:
        """Leases the next message. A process that `is_last` is closing, and waits neither to group nor to back off."""
        with self._database.reading() as connection:
            now, state = now_in(self._database, connection), connection.execute(notifier.select()).first()
            if state is None or self._is_paused(state, now, is_last) or not self._has_work(connection, now, is_last):
                return Turn()
            if self._is_taken(state, now):
                return Turn(is_taken=True)
        with self._database.transaction(writes=True) as connection:
            state, now = self._locked_state(connection)
            if state is None or self._is_paused(state, now, is_last):
                return Turn()
            if self._is_taken(state, now):
                return Turn(is_taken=True)
            message_id = self._group(connection, now, is_last) or connection.scalar(_retries(now, is_last))
            query = notifications.select().filter_by(message_id=message_id).order_by(_row.occurred_at, _row.id)
            if message_id is None or not (rows := connection.execute(query).all()):
                return Turn()
            lease = {"holder": self._holder, "held_until": now + round(LEASE_S * 1e6), "receiver": self._receiver}
            connection.execute(notifier.update().values(lease | ({} if state.receiver == self._receiver else _CLEARED)))
        items = [Item(row.id, row.occurred_at, {"run_id": row.run_id} | json.loads(row.data)) for row in rows]
        return Turn(Message(message_id, rows[0].type, items))

    def _locked_state(self, connection: sa.Connection) -> tuple[sa.Row[Any] | None, int]:
        return connection.execute(notifier.select().with_for_update()).first(), now_in(self._database, connection)

    def _is_taken(self, state: sa.Row[Any], now: int) -> bool:
        """A lease that ends too far ahead dates from before the clock was set back."""
        return state.holder not in (None, self._holder) and 0 < state.held_until - now <= (LEASE_S + 1) * 1e6

    def _is_paused(self, state: sa.Row[Any], now: int, is_last: bool) -> bool:
        backs_off = not is_last and 0 < state.retry_at - now <= (LONGEST_PAUSE_S + 1) * 1e6
        return bool(state.receiver == self._receiver and (backs_off or state.not_before > now))

    def _has_work(self, connection: sa.Connection, now: int, is_last: bool) -> bool:
        return bool(connection.scalar(sa.select(sa.exists().where(is_ungrouped()) | _retries(now, is_last).exists())))

    def _group(self, connection: sa.Connection, now: int, is_last: bool) -> str | None:
        """Makes a message of the most urgent notifications that may go now, and returns its id."""
        singles, size, gap_s = self._grouping
        for type in TYPES:
            ungrouped = sa.select(_row.id).filter_by(type=type, grouped_at=None).order_by(_row.occurred_at)
            if not (ids := connection.scalars(ungrouped.limit(size)).all()):
                continue
            recent = sa.select(_row.grouped_at).where(_row.type == type, _row.grouped_at.between(now - _MINUTE, now))
            times = connection.scalars(recent.order_by(_row.grouped_at.desc()).limit(singles)).all()
            if len(times) + len(ids) <= singles:
                ids = ids[:1]
            elif len(times) == singles and len(ids) < size and now - times[0] < gap_s * 1e6 and not is_last:
                continue
            message_id = ids[0] if len(ids) == 1 else "msg_" + hashlib.sha256("".join(ids).encode()).hexdigest()[:24]
            these = notifications.update().where(among(connection, _row.id, ids))
            connection.execute(these.values(message_id=message_id, grouped_at=now, due_at=now))
            return str(message_id)
        return None

    def finish(self, message: Message, failure: Failure | None) -> None:
        """Records an attempt, and gives up the lease."""
        with self._database.transaction(writes=True) as connection:
            state, now = self._locked_state(connection)
            unsent = (_row.message_id == message.id) & _row.sent_at.is_(None)
            attempts = (connection.scalar(sa.select(_row.attempts).where(unsent).limit(1)) or 0) + 1
            outcome: dict[str, Any] = {"sent_at": now, "due_at": None, "error": None}
            receiver: dict[str, Any] = dict(_CLEARED)
            if failure is not None:
                longest = LONGEST_REFUSED_PAUSE_S if failure.is_of_the_message else LONGEST_PAUSE_S
                outcome = {"due_at": now + _pause(attempts, longest), "error": failure.error}
                if not failure.is_of_the_message:
                    failures = (state.failures if state else 0) + 1
                    receiver = {"failures": failures, "retry_at": now + _pause(failures, LONGEST_PAUSE_S)}
                    receiver["not_before"] = NEVER if failure.is_gone else now + round(failure.retry_after * 1e6)
                    receiver["error"] = failure.error
            connection.execute(notifications.update().where(unsent).values(attempts=attempts, **outcome))
            connection.execute(notifier.update().filter_by(holder=self._holder).values(holder=None, **receiver))


def _retries(now: int, is_last: bool) -> sa.Select[Any]:
    """Returns the query for the message to try again: of those that were tried least, the most urgent."""
    due = now + round(LONGEST_PAUSE_S * 1e6) if is_last else now
    urgency = sa.case({type: place for place, type in enumerate(TYPES)}, value=_row.type)
    query = sa.select(_row.message_id).where(_row.due_at <= due, _row.due_at.is_not(None))
    return query.order_by(_row.attempts, urgency, _row.due_at).limit(1)


def _pause(failures: int, longest_s: float) -> int:
    return round(min(2.0 ** min(failures - 1, 20), longest_s) * 1e6)
