"""Takes runs out of the database, and remembers enough to keep them out."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Final, NamedTuple, TypeVar

import sqlalchemy as sa

from runfold.projections.fold.facts import StreamFacts
from runfold.projections.store import authority_tables as authority
from runfold.projections.store import outbox, tables
from runfold.projections.store.authority_erasure import erase_content
from runfold.projections.store.database import Database
from runfold.projections.store.job_tables import leases
from runfold.projections.store.notifications import drop_notifications
from runfold.projections.store.removal_tables import forgotten, markers, pruned, pruned_users, removals
from runfold.projections.store.resumption_tables import resumptions
from runfold.projections.store.stale_segments import drop_blocks, mark_forgotten
from runfold.projections.store.webhooks import deliveries, digest_of
from runfold.schemas import Webhook

PRUNED_STREAM: Final = "runfold-pruned"
IDS_AT_ONCE: Final = 2000

_EMBEDDED: Final = "log:"
_Item = TypeVar("_Item")


class Removals(NamedTuple):
    """How many transactions have forgotten runs, and how many have pruned some."""

    forgets: int = 0
    prunes: int = 0


class Forgotten(NamedTuple):
    """The runs, tenants and users that have been forgotten."""

    runs: dict[str, str | None]
    """The tenant of each forgotten run."""
    tenants: dict[str, int]
    """For each forgotten tenant, the time up to which the runs that it began are forgotten."""
    users: dict[tuple[str | None, str], int]
    """Likewise for the runs that a user entered, by tenant and `user_digest`."""

    def covers_user(self, tenant: str | None, user: str | None, entered_at: int) -> bool:
        return bool(user and self.users and entered_at <= self.users.get((tenant, user_digest(user)), -1))

    def covers(self, tenant: str | None, started_at: int, parent_run_id: str | None) -> bool:
        """Returns whether a run that no marker names is forgotten all the same, as its tenant's or as a child."""
        if tenant is not None and started_at <= self.tenants.get(tenant, -1):
            return True
        return parent_run_id is not None and parent_run_id in self.runs and tenant in (None, self.runs[parent_run_id])


def in_chunks(items: Iterable[_Item], size: int = IDS_AT_ONCE) -> Iterator[list[_Item]]:
    rest = iter(items)
    while some := list(itertools.islice(rest, size)):
        yield some


def removals_in(connection: sa.Connection) -> Removals:
    return Removals(*connection.execute(sa.select(removals.c.forgets, removals.c.prunes)).one())


def forgotten_in(connection: sa.Connection) -> Forgotten:
    whose = markers.c["tenant", "user_digest"]
    query = sa.select(*whose, sa.func.max(markers.c.until).label("until")).where(markers.c.until.is_not(None))
    latest = connection.execute(query.group_by(*whose)).all()
    return Forgotten(
        {row.run_id: row.tenant for row in connection.execute(sa.select(forgotten))},
        {row.tenant: row.until for row in latest if row.user_digest is None},
        {(row.tenant, row.user_digest): row.until for row in latest if row.user_digest is not None},
    )


def digest(run_id: str) -> bytes:
    return hashlib.sha256(run_id.encode()).digest()[:16]


def user_digest(user: str) -> str:
    """Returns what stands for a user's id wherever that must outlive the user's runs."""
    return hashlib.sha256(b"runfold user\0" + user.encode()).hexdigest()[:32]


def pruned_among(connection: sa.Connection, run_ids: Iterable[str], *, after: int = 0) -> dict[str, StreamFacts]:
    """Returns, for each pruned run among these, a stream that stands for the events it lost.

    It has a gap, so the run can never complete, and it has as many events, so the run's revision never falls.
    """
    found = {}
    for some in in_chunks(run_ids):
        ids = {digest(run_id): run_id for run_id in some}
        for row in connection.execute(sa.select(pruned).where(pruned.c.digest.in_(ids), pruned.c.number > after)):
            found[ids[row.digest]] = StreamFacts(
                PRUNED_STREAM, [(1, row.revision + 1)], row.through, row.through, None, []
            )
    return found


@contextlib.contextmanager
def removal_transaction(database: Database) -> Iterator[sa.Connection]:
    """Opens a transaction in which no consumer commits. One that waited for it sees the counts that it changed."""
    with database.transaction(writes=True, synced=True) as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL lock_timeout = '10s'")
            connection.exec_driver_sql(f"LOCK TABLE {tables.positions.name} IN EXCLUSIVE MODE")
        yield connection


def count_removal(connection: sa.Connection, column: str) -> int:
    counted = removals.update().values({column: removals.c[column] + 1}).returning(removals.c[column])
    return int(connection.execute(counted).scalar_one())


def delivery_keys(connection: sa.Connection, run_ids: Collection[str]) -> set[str]:
    """Returns the keys under which the webhook log has deliveries about the objects that these runs created."""
    objects = tables.objects
    created = sa.select(objects.c.provider, objects.c.object_id).where(objects.c.created_here)
    return {
        f"{provider}/{object_id}"
        for some in in_chunks(run_ids)
        for provider, object_id in connection.execute(created.where(objects.c.run_id.in_(some)))
    }


def drop_runs(connection: sa.Connection, run_ids: Collection[str]) -> None:
    """Deletes runs from every projection and the archive, with their pins.

    Each partition of theirs publishes a tombstone last.
    """
    increments, objects = tables.increments, tables.objects
    places = sa.select(increments.c.source, increments.c.partition, increments.c.run_id).distinct()
    tombstones: defaultdict[tuple[str, int], list[outbox.OutboxMessage]] = defaultdict(list)
    for source, partition, run_id in connection.execute(places.where(increments.c.run_id.in_(run_ids))):
        if not source.startswith(_EMBEDDED):
            tombstones[source, partition].append(outbox.tombstone(run_id))
    for (source, partition), messages in tombstones.items():
        outbox.enqueue(connection, source, {partition: messages})

    created = sa.select(objects.c.provider, objects.c.object_id).where(objects.c.run_id.in_(run_ids))
    is_about = sa.tuple_(deliveries.c.provider, deliveries.c.object_id).in_(created.where(objects.c.created_here))
    gone = deliveries.delete().where(deliveries.c.run_id.in_(run_ids) | (deliveries.c.run_id.is_(None) & is_about))
    copies = [
        digest_of(Webhook(provider=provider, id=id, type="", received_at=0))
        for provider, id in connection.execute(gone.returning(deliveries.c.provider, deliveries.c.id))
    ]
    for some in in_chunks(copies):
        connection.execute(tables.quarantine.delete().where(tables.quarantine.c.id.in_(some)))
    drop_blocks(connection, run_ids)
    drop_notifications(connection, run_ids)
    for table in (leases, resumptions, authority.pins, *reversed(tables.of_runs())):
        connection.execute(table.delete().where(table.c.run_id.in_(run_ids)))


def forget_runs(database: Database, connection: sa.Connection, runs: Mapping[str, str | None], now: int) -> None:
    """Drops the runs, blocks their writes and erases their content.

    `runs` has each one's tenant. It is safe to repeat.
    """
    outbox.withdraw(connection, runs)
    for some in in_chunks(sorted(runs)):
        markers = [{"run_id": run_id, "tenant": runs[run_id]} for run_id in some]
        insert = database.insert(forgotten).on_conflict_do_nothing().returning(forgotten.c.run_id)
        new = connection.scalars(insert, markers).all()
        scopes = [{"scope": f"run:{run_id}", "cause": "forgotten", "blocked_at": now} for run_id in some]
        connection.execute(database.insert(authority.blocks).on_conflict_do_nothing(), scopes)
        drop_runs(connection, some)
        connection.execute(pruned_users.delete().where(pruned_users.c.run_id.in_(some)))
        if new:
            mark_forgotten(connection, new)
        erase_content(connection, some, now)
