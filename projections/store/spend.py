"""Counts spend against caps, in transactions that every process of a ledger shares.

A transaction locks a hold first, and then totals in the order of their scopes, so none can deadlock.
"""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.projections.store.database import Database, storable
from runfold.projections.store.notifications import Notification, queue
from runfold.projections.store.spend_tables import holds, totals
from runfold.projections.store.tables import calls
from runfold.schemas.terms import MAX_SPEND_CAP, dollars

CAP_REACHED: Final = "spend_cap.reached"
NANO: Final = 10**9

_KEPT: Final = timedelta(days=35)
"""How long a past day's total is kept, and a hold that nobody has settled. The hold's amount stays counted."""


def nanos(usd: float) -> int:
    """Returns billionths of a dollar. No amount is larger than the largest cap, whatever a reply claims."""
    return round(min(max(usd, 0), MAX_SPEND_CAP) * NANO)


def digest(*names: str | None) -> str:
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]


def run_scope(run_id: str) -> str:
    return f"run:{digest(run_id)}"


def day_scope(tenant: str | None, day: date) -> str:
    return f"day:{day}:{digest(tenant)}"


class TenantDay(NamedTuple):
    tenant: str | None
    day: date
    cap: int

    @property
    def scope(self) -> str:
        return day_scope(self.tenant, self.day)


class Reached(NamedTuple):
    """A cap that allows no further call."""

    scope: str
    cap: int
    spent: int


class SpendStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with self._database.transaction(writes=True) as connection:
            if not self._database.is_sqlite:
                connection.exec_driver_sql("SET LOCAL statement_timeout = '10s'")
            yield connection

    def cap_run(self, run_id: str, cap: int, enclosing_run_ids: Collection[str]) -> None:
        """Sets or lowers a run's cap, and ties the run to the capped runs around it.

        A run that had no cap begins with the cost of its calls that are folded.
        """
        scope = run_scope(run_id)
        with self._transaction() as connection:
            around = sa.select(totals).where(totals.c.scope.in_([run_scope(each) for each in enclosing_run_ids]))
            rows = connection.execute(around).all() if enclosing_run_ids else []
            enclosing = {each for row in rows for each in (row.scope, *row.enclosing.split())}
            if not (own := _locked(connection, [scope])):
                spent = _folded_cost(connection, calls.c.run_id == storable(run_id))
                first = self._database.insert(totals).values(scope=scope, spent=spent, cap=cap, enclosing="")
                connection.execute(first.on_conflict_do_nothing())
                own = _locked(connection, [scope])
            tied = " ".join(sorted(enclosing.union(own[0].enclosing.split()) - {scope}))
            if cap < own[0].cap or tied != own[0].enclosing:
                connection.execute(
                    totals.update().filter_by(scope=scope).values(cap=min(cap, own[0].cap), enclosing=tied)
                )

    def include_folded(self, tenant: str | None, day: date) -> None:
        """Raises a day's total to the cost of its folded calls, since nothing is counted while a tenant has no cap."""
        scope, since = day_scope(tenant, day), datetime.combine(day, time(), UTC)
        with self._database.reading() as connection:
            spent = _folded_cost(connection, (calls.c.tenant == storable(tenant)) & (calls.c.started_at >= since))
        insert = self._database.insert(totals).values(scope=scope, spent=spent, enclosing="")
        raised = insert.on_conflict_do_update(
            index_elements=["scope"], set_={"spent": spent}, where=totals.c.spent < spent
        )
        with self._transaction() as connection:
            connection.execute(raised)

    def spent(self, scope: str) -> int | None:
        with self._database.reading() as connection:
            spent: int | None = connection.scalar(sa.select(totals.c.spent).filter_by(scope=scope))
        return spent

    def hold(
        self,
        hold_id: str,
        amount: int,
        run_id: str | None,
        day: TenantDay | None,
        *,
        replaces: str | None,
        may_refuse: bool,
        job: str | None = None,
        replaces_job: str | None = None,
    ) -> Reached | None:
        """Counts a call's estimate, or returns a cap that has been reached.

        `replaces` is the hold that a tap made for the same call. This one takes its place, and its scopes.
        With `replaces_job`, that is any one hold that was made with this `job`.
        """
        with self._transaction() as connection:
            earlier = _taken(connection, holds.c.id == replaces) if replaces else None
            earlier = earlier or (_taken(connection, _one_of(replaces_job)) if replaces_job else None)
            refunded, refund = (set(earlier.scopes.split()), earlier.amount) if earlier else (set(), 0)
            scopes = set(refunded)
            if run_id is not None:
                enclosing = connection.scalar(sa.select(totals.c.enclosing).filter_by(scope=run_scope(run_id)))
                scopes.update([run_scope(run_id), *(enclosing or "").split()])
            if day is not None:
                scopes.add(day.scope)
                first = self._database.insert(totals).values(scope=day.scope, spent=0, enclosing="")
                connection.execute(first.on_conflict_do_nothing())
            rows = _locked(connection, scopes)
            _add(connection, refunded, -refund)
            for row in rows if may_refuse else ():
                is_day, spent = day is not None and row.scope == day.scope, row.spent - refund * (row.scope in refunded)
                if (cap := day.cap if day and is_day else row.cap) is not None and spent >= cap:
                    if day and is_day:
                        self._announce(connection, day)
                    return Reached(row.scope, cap, spent)
            if scopes:
                _add(connection, scopes, amount)
                today = str(datetime.now(UTC).date())
                connection.execute(
                    holds.insert().values(id=hold_id, scopes=" ".join(scopes), amount=amount, job=job, day=today)
                )
        return None

    def settle(self, hold_id: str, amount: int, day: TenantDay | None) -> None:
        """Counts a call's cost in place of its estimate. It is safe to repeat."""
        self._settle(holds.c.id == hold_id, amount, day)

    def settle_job(self, job: str, amount: int) -> None:
        """Counts a job's cost in place of its estimate, if no other fetch has."""
        self._settle(_one_of(job), amount, None)

    def _settle(self, which: sa.ColumnElement[bool], amount: int, day: TenantDay | None) -> None:
        with self._transaction() as connection:
            if (held := _taken(connection, which)) is not None:
                rows, more = _locked(connection, held.scopes.split()), amount - held.amount
                _add(connection, held.scopes.split(), more)
                if day is not None and any(row.scope == day.scope and row.spent + more >= day.cap for row in rows):
                    self._announce(connection, day)

    def is_held(self, job: str) -> bool:
        with self._database.reading() as connection:
            return connection.scalar(sa.select(holds.c.id).filter_by(job=job).limit(1)) is not None

    def name_job(self, hold_id: str, job: str) -> None:
        with self._transaction() as connection:
            connection.execute(holds.update().filter_by(id=hold_id).values(job=job))

    def drop_past(self, today: date) -> None:
        oldest = today - _KEPT
        with self._transaction() as connection:
            connection.execute(holds.delete().where(holds.c.day < str(oldest)))
            connection.execute(totals.delete().where(totals.c.cap.is_(None), totals.c.scope < f"day:{oldest}"))

    def _announce(self, connection: sa.Connection, day: TenantDay) -> None:
        data = {"tenant": day.tenant, "day": str(day.day), "cap": dollars(day.cap / NANO)}
        queue(self._database, connection, Notification(CAP_REACHED, (day.scope, day.cap), None, data))


def _one_of(job: str) -> sa.ColumnElement[bool]:
    return holds.c.id == sa.select(holds.c.id).filter_by(job=job).limit(1).scalar_subquery()


def _taken(connection: sa.Connection, which: sa.ColumnElement[bool]) -> sa.Row[Any] | None:
    return connection.execute(holds.delete().where(which).returning(holds)).first()


def _locked(connection: sa.Connection, scopes: Collection[str]) -> list[sa.Row[Any]]:
    query = sa.select(totals).where(totals.c.scope.in_(scopes)).order_by(totals.c.scope)
    return list(connection.execute(query.with_for_update()))


def _add(connection: sa.Connection, scopes: Collection[str], amount: int) -> None:
    if amount and scopes:
        connection.execute(totals.update().where(totals.c.scope.in_(scopes)).values(spent=totals.c.spent + amount))


def _folded_cost(connection: sa.Connection, which: sa.ColumnElement[bool]) -> int:
    return nanos(connection.scalar(sa.select(sa.func.sum(calls.c.cost_usd)).where(which)) or 0)
