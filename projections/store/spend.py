"""Counts spend against caps, in transactions that every process of a ledger shares.

A transaction locks a hold first, and then totals in the order of their scopes, so none can deadlock.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from runfold.projections.store.database import Database, storable
from runfold.projections.store.notifications import Notification, queue
from runfold.projections.store.spend_tables import holds, totals
from runfold.projections.store.tables import calls, labels, runs
from runfold.schemas import Reason
from runfold.schemas.terms import MAX_SPEND_CAP, dollars
from runfold.schemas.vocabulary import BATCH_APIS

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
    """The estimates are those of a job and of a batch that began before a cap did."""

    def __init__(self, database: Database, job_estimate: int, batch_estimate: int) -> None:
        self._database, self._job_estimate, self._batch_estimate = database, job_estimate, batch_estimate

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with self._database.transaction(writes=True) as connection:
            if not self._database.is_sqlite:
                connection.exec_driver_sql("SET LOCAL statement_timeout = '10s'")
            yield connection

    def cap_run(self, run_id: str, cap: int, enclosing_run_ids: Collection[str]) -> None:
        """Sets or lowers a run's cap, and ties the run to the capped runs around it.

        A run that had no cap begins with what is folded of it and of the runs inside it.
        """
        scope = run_scope(run_id)
        with self._transaction() as connection:
            around = sa.select(totals).where(totals.c.scope.in_([run_scope(each) for each in enclosing_run_ids]))
            rows = connection.execute(around).all() if enclosing_run_ids else []
            enclosing = {each for row in rows for each in (row.scope, *row.enclosing.split())}
            if not (own := _locked(connection, [scope])):
                which = calls.c.run_id.in_(_with_descendants(run_id))
                spent = _folded_cost(connection, which)
                first = self._database.insert(totals).values(scope=scope, spent=spent, cap=cap, enclosing="")
                if connection.scalar(first.on_conflict_do_nothing().returning(totals.c.scope)):
                    _add(connection, [scope], self._hold_open_jobs(connection, which, scope)[0])
                own = _locked(connection, [scope])
            tied = " ".join(sorted(enclosing.union(own[0].enclosing.split()) - {scope}))
            if cap < own[0].cap or tied != own[0].enclosing:
                connection.execute(
                    totals.update().filter_by(scope=scope).values(cap=min(cap, own[0].cap), enclosing=tied)
                )

    def include_folded(self, tenant: str | None, day: date) -> None:
        """Raises a day's total to the cost of its folded calls, since nothing is counted while a tenant has no cap."""
        scope, since = day_scope(tenant, day), datetime.combine(day, time(), UTC)
        which = (calls.c.tenant == storable(tenant)) & (calls.c.started_at >= since)
        with self._database.reading() as connection:
            folded = _folded_cost(connection, which)
        with self._transaction() as connection:
            new, earlier = self._hold_open_jobs(connection, which, scope)
            first = self._database.insert(totals).values(scope=scope, spent=0, enclosing="")
            connection.execute(first.on_conflict_do_nothing())
            spent = _locked(connection, [scope])[0].spent
            _add(connection, [scope], new + max(folded + earlier - spent, 0))

    def _hold_open_jobs(self, connection: sa.Connection, which: sa.ColumnElement[bool], scope: str) -> tuple[int, int]:
        """Has the jobs and batches among these calls count for a scope, when their cost becomes known.

        Returns what they hold beyond their folded cost: of those that are new to the scope, and of the others.
        """
        is_open = calls.c.reason.in_([Reason.BACKGROUND.value, Reason.ITEMS_MISSING.value])
        query = sa.select(calls.c.run_id, calls.c.api, calls.c.provider_object_id, calls.c.cost_usd)
        query = query.where(which, is_open, calls.c.provider_object_id.is_not(None))
        jobs: dict[str, tuple[int, int]] = {}
        for run_id, api, object_id, usd in connection.execute(query).all():
            if api in BATCH_APIS:
                items = _folded_cost(connection, calls.c.run_id.in_(_item_runs(run_id, object_id)))
                jobs[digest(None, object_id)] = items, items or self._batch_estimate
            elif not usd:
                jobs[digest(api, object_id)] = 0, self._job_estimate
        new, earlier, today = 0, 0, str(datetime.now(UTC).date())
        for job, (folded, estimate) in sorted(jobs.items()):
            if (held := connection.execute(sa.select(holds).where(_one_of(job)).with_for_update()).first()) is None:
                hold_id = secrets.token_urlsafe(16)
                connection.execute(holds.insert().values(id=hold_id, scopes=scope, amount=estimate, job=job, day=today))
                new += estimate - folded
            elif scope in held.scopes.split():
                earlier += held.amount - folded
            else:
                connection.execute(holds.update().filter_by(id=held.id).values(scopes=f"{held.scopes} {scope}"))
                new += held.amount - folded
        return new, earlier

    def spent(self, scope: str) -> int | None:
        with self._database.reading() as connection:
            spent: int | None = connection.scalar(sa.select(totals.c.spent).filter_by(scope=scope))
        return spent

    def put(self, amounts: Mapping[str, int]) -> None:
        """Sets the totals of scopes that only one process counts."""
        with self._transaction() as connection:
            for scope, spent in sorted(amounts.items()):
                row = self._database.insert(totals).values(scope=scope, spent=spent, enclosing="")
                connection.execute(row.on_conflict_do_update(index_elements=["scope"], set_={"spent": spent}))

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

    def revise_job(self, job: str, amount: int, *, may_lower: bool) -> None:
        """Counts what a part of a batch's results has cost, and leaves the batch for a fuller reading to settle."""
        with self._transaction() as connection:
            held = connection.execute(sa.select(holds).where(_one_of(job)).with_for_update()).first()
            if held is not None and (may_lower or amount > held.amount):
                connection.execute(holds.update().filter_by(id=held.id).values(amount=amount))
                _locked(connection, held.scopes.split())
                _add(connection, held.scopes.split(), amount - held.amount)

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


def _with_descendants(run_id: str) -> sa.Select[Any]:
    tree = sa.select(runs.c.run_id).filter_by(run_id=storable(run_id)).cte(recursive=True)
    tree = tree.union(sa.select(runs.c.run_id).where(runs.c.parent_run_id == tree.c.run_id))
    return sa.select(tree.c.run_id)


def _item_runs(run_id: str, batch_id: str) -> sa.Select[Any]:
    children = (
        sa.select(runs.c.run_id).where(runs.c.parent_run_id == run_id).join(labels, labels.c.run_id == runs.c.run_id)
    )
    return children.where(labels.c.name == "runfold.batch", labels.c.value == batch_id)


def _folded_cost(connection: sa.Connection, which: sa.ColumnElement[bool]) -> int:
    return nanos(connection.scalar(sa.select(sa.func.sum(calls.c.cost_usd)).where(which)) or 0)
