"""The leases that say which job is due, and which follower may fetch it now."""

import secrets
from collections.abc import Iterable
from datetime import UTC
from typing import Final, NamedTuple

import sqlalchemy as sa

from runfold.consumers.jobs.job import PROVIDERS_WITH_JOBS, serves
from runfold.projections.store.clock import time_in
from runfold.projections.store.database import Database
from runfold.projections.store.job_tables import leases
from runfold.projections.store.tables import objects, runs
from runfold.upstreams import Upstreams

_FRESH: Final = {"due_at": 0, "hints": 0, "not_before": 0, "held_until": 0, "fetches": 0, "resumes": True}
_SAME_JOB: Final = sa.and_(*(objects.c[name] == leases.c[name] for name in ("provider", "object_id", "run_id")))


def hint(database: Database, provider: str, object_id: str) -> None:
    """Has a follower fetch the object soon, if it is a job that may still be running in a run that is folded."""
    if "\0" in object_id:
        return
    wanted = (objects.c.provider == provider) & (objects.c.object_id == object_id) & objects.c.running
    with database.transaction(writes=True) as connection:
        for run_id in connection.scalars(sa.select(objects.c.run_id).where(wanted).order_by("run_id")).all():
            key = {"provider": provider, "object_id": object_id, "run_id": run_id}
            insert = database.insert(leases).values(key | _FRESH | {"hints": 1})
            hinted = {"due_at": 0, "hints": leases.c.hints + 1}
            connection.execute(insert.on_conflict_do_update(index_elements=list(key), set_=hinted))


class JobKey(NamedTuple):
    provider: str
    object_id: str
    run_id: str


class Lease(NamedTuple):
    key: JobKey
    hints: int
    fetches: int
    resumes: bool


class Leases:
    """One follower's access to the table of leases. Durations are seconds."""

    def __init__(self, database: Database, upstreams: Upstreams, lasts: float) -> None:
        self._database, self._lasts, self._holder = database, lasts, secrets.token_hex(8)
        unnamed = objects.c.credential.is_(None)
        self._reachable = sa.or_(
            sa.false(),
            *(
                (objects.c.provider == provider)
                & ((objects.c.credential == upstream.name) | (unnamed & (objects.c.host == upstream.host)))
                for upstream in upstreams.values()
                for provider in PROVIDERS_WITH_JOBS
                if serves(upstream, provider)
            ),
        )

    def _in(self, seconds: float) -> sa.ColumnElement[int]:
        return time_in(self._database, seconds)

    def _is_due(self) -> sa.ColumnElement[bool]:
        now = self._in(0)
        return (leases.c.due_at <= now) & (leases.c.held_until <= now) & (leases.c.not_before <= now)

    def claim(self, limit: int) -> list[Lease]:
        """Leases the due jobs that this follower has a key for. If followers compete for a job, one gets it."""
        due = (
            sa.select(*objects.c[JobKey._fields])
            .select_from(objects.outerjoin(leases, _SAME_JOB))
            .where(objects.c.running, objects.c.created_here, self._reachable)
            .where(leases.c.run_id.is_(None) | self._is_due())
            .order_by(sa.func.coalesce(leases.c.due_at, 0))
        )
        with self._database.transaction() as connection:
            keys = sorted(JobKey(*row) for row in connection.execute(due.limit(limit)))
        if not keys:
            return []
        won = []
        with self._database.transaction(writes=True) as connection:
            for key in keys:
                held = {"holder": self._holder, "held_until": self._in(self._lasts)}
                insert = self._database.insert(leases).values(key._asdict() | _FRESH | held)
                take = insert.on_conflict_do_update(index_elements=JobKey._fields, set_=held, where=self._is_due())
                if row := connection.execute(take.returning(*leases.c["hints", "fetches", "resumes"])).first():
                    won.append(Lease(key, *row))
        return won

    def renew(self, keys: Iterable[JobKey]) -> set[JobKey]:
        """Extends the leases, and returns the keys of those that another follower has taken over."""
        return {key for key in keys if not self._change(key, held_until=self._in(self._lasts))}

    def spend_resume(self, lease: Lease) -> bool:
        """Uses up the job's one resume, so that no follower goes on from a cursor that another has passed.

        Returns whether this follower still holds the lease.
        """
        return self._change(lease.key, resumes=False)

    def release(self, lease: Lease, due_in: float | None, *, fetched: bool = False, not_for: float = 0) -> None:
        """Gives up the lease. A hint that came meanwhile keeps the job due.

        With `due_in` None, only a hint makes it due again.
        """
        answered = lease.hints if fetched or due_in is None else 0
        due_at = sa.null() if due_in is None else self._in(due_in)
        self._change(
            lease.key,
            holder=None,
            held_until=0,
            due_at=sa.case((leases.c.hints > lease.hints, 0), else_=due_at),
            hints=leases.c.hints - answered,
            not_before=self._in(not_for),
            fetches=lease.fetches + fetched,
        )

    def release_all(self) -> None:
        with self._database.transaction(writes=True) as connection:
            connection.execute(leases.update().where(leases.c.holder == self._holder).values(holder=None, held_until=0))

    def _change(self, key: JobKey, **values: object) -> bool:
        mine = [leases.c[name] == value for name, value in (*key._asdict().items(), ("holder", self._holder))]
        with self._database.transaction(writes=True) as connection:
            return bool(connection.execute(leases.update().where(*mine).values(values)).rowcount)

    def polled_elsewhere_at(self, key: JobKey) -> int | None:
        """Returns when another run last fetched the job, as a poll outside any run does."""
        same = (objects.c.provider == key.provider) & (objects.c.object_id == key.object_id)
        others = objects.join(runs, runs.c.run_id == objects.c.run_id)
        query = sa.select(runs.c.updated_at).select_from(others).where(same, ~objects.c.created_here)
        with self._database.transaction() as connection:
            at = connection.scalar(query.order_by(runs.c.updated_at.desc()).limit(1))
        return None if at is None else round(at.replace(tzinfo=at.tzinfo or UTC).timestamp() * 1e6)

    def drop_ended(self) -> None:
        """Drops the leases of jobs that have ended."""
        with self._database.transaction(writes=True) as connection:
            is_running = sa.exists().where(_SAME_JOB, objects.c.running)
            connection.execute(leases.delete().where(~is_running, leases.c.held_until <= self._in(0)))
