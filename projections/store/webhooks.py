"""Webhook deliveries in SQL: one row for each id, however often it came. A rebuild leaves these tables alone."""

import hashlib
from collections.abc import Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa
from msgspec import structs

from runfold.projections.store import tables
from runfold.projections.store.database import Database, storable
from runfold.projections.store.notifications import queue, unknown_type
from runfold.projections.store.rows import quarantine_row
from runfold.projections.times import in_utc, to_micros
from runfold.schemas import Quarantined, Webhook

metadata: Final = sa.MetaData()

deliveries: Final = sa.Table(
    "runfold_deliveries",
    metadata,
    sa.Column("provider", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("known", sa.Boolean, nullable=False),
    sa.Column("object_id", sa.Text),
    sa.Column("scheme", sa.Text, nullable=False),
    sa.Column("received_at", sa.BigInteger, nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("partition", sa.Integer, nullable=False),
    sa.Column("offset", sa.BigInteger, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("free_at", sa.BigInteger),
    sa.Index("runfold_deliveries_by_time", "received_at"),
    sa.Index("runfold_deliveries_to_link", "free_at"),
)
"""`run_id` is set once the log has the link. Until then, `free_at` is the time from which a joiner may claim it."""

positions: Final = sa.Table(
    "runfold_delivery_positions",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("partition", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("next_offset", sa.BigInteger, nullable=False),
    sa.Column("last_checksum", sa.BigInteger, nullable=False),
)


class Position(NamedTuple):
    next_offset: int
    last_checksum: int


class NewDelivery(NamedTuple):
    webhook: Webhook
    known: bool
    offset: int


class DeliveryMatch(NamedTuple):
    """A delivery, and the run that it is about."""

    webhook: Webhook
    known: bool
    run_id: str
    workflow: str | None
    tenant: str | None
    updated_at: int


def digest_of(webhook: Webhook) -> str:
    """Returns an id that is the same for every repeat of a delivery, in any process. It must never change."""
    return hashlib.sha256(f"{webhook.provider}/{webhook.id}".encode()).hexdigest()[:32]


class DeliveryStore:
    def __init__(self, database: Database) -> None:
        self.database = database

    def positions(self, source: str) -> dict[int, Position]:
        with self.database.transaction() as connection:
            rows = connection.execute(sa.select(positions).where(positions.c.source == source))
            return {row.partition: Position(row.next_offset, row.last_checksum) for row in rows}

    def new_among(self, received: Sequence[NewDelivery]) -> list[NewDelivery]:
        """Returns the deliveries that have no row yet."""
        ids = [storable(each.webhook.id) for each in received]
        providers = {storable(each.webhook.provider) for each in received}
        query = sa.select(deliveries.c.provider, deliveries.c.id)
        with self.database.transaction() as connection:
            rows = connection.execute(query.where(deliveries.c.provider.in_(providers), deliveries.c.id.in_(ids)))
            held = {tuple(row) for row in rows}
        return [each for each in received if (each.webhook.provider, each.webhook.id) not in held]

    def save(
        self,
        place: tuple[str, int],
        before: Position | None,
        after: Position,
        received: Sequence[NewDelivery],
        copies: Sequence[Quarantined],
        now: int,
    ) -> bool:
        """Saves deliveries and copies with the new position.

        If the old position is gone it saves nothing, and returns False.
        """
        key, insert = {"source": place[0], "partition": place[1]}, self.database.insert
        if before is None:
            move: sa.Insert | sa.Update = insert(positions).values(key | after._asdict()).on_conflict_do_nothing()
        else:
            move = positions.update().filter_by(**key, **before._asdict()).values(after._asdict())
        rows = [
            storable(structs.asdict(webhook))
            | key
            | {"known": known, "offset": offset, "free_at": now if webhook.object_id else None}
            for webhook, known, offset in sorted(received, key=lambda each: (each.webhook.provider, each.webhook.id))
        ]
        with self.database.transaction(writes=True) as connection:
            if connection.execute(move.returning(positions.c.partition)).first() is None:
                return False
            if rows:
                connection.execute(insert(deliveries).on_conflict_do_nothing(), rows)
            for copy in copies:
                connection.execute(insert(tables.quarantine).on_conflict_do_nothing(), quarantine_row(copy))
            unknowns = [(copy.unknown, copy.at) for copy in copies if not copy.unknown.allowed_by]
            news = (unknown_type(each.api, each.category, each.type, None, at) for each, at in unknowns)
            queue(self.database, connection, *news)
        return True

    def has_run(self, webhook: Webhook) -> bool:
        subject = storable({"provider": webhook.provider, "object_id": webhook.object_id or ""})
        with self.database.transaction() as connection:
            return connection.execute(sa.select(tables.objects).filter_by(**subject).limit(1)).first() is not None

    def claim(self, since: int, now: int, until: int, limit: int) -> list[DeliveryMatch]:
        """Claims the deliveries that have a run and became free between `since` and `now`. One joiner gets each."""
        objects, runs = tables.objects, tables.runs
        owner = (
            sa.select(objects.c.run_id)
            .join(runs, runs.c.run_id == objects.c.run_id)
            .where(objects.c.provider == deliveries.c.provider, objects.c.object_id == deliveries.c.object_id)
            .order_by(objects.c.created_here.desc(), runs.c.started_at.desc(), runs.c.run_id)
            .limit(1)
            .scalar_subquery()
        )
        query = sa.select(deliveries, owner.label("owner"))
        query = query.where(deliveries.c.free_at.between(since, now), owner.is_not(None))
        with self.database.transaction() as connection:
            rows = connection.execute(query.order_by(deliveries.c.provider, deliveries.c.id).limit(limit)).all()
        if not rows:
            return []
        matches = []
        with self.database.transaction(writes=True) as connection:
            for row in rows:
                unclaimed = deliveries.update().filter_by(provider=row.provider, id=row.id, free_at=row.free_at)
                run = connection.execute(sa.select(runs).filter_by(run_id=row.owner)).first()
                if run and connection.execute(unclaimed.values(free_at=until)).rowcount:
                    webhook = Webhook(**{name: getattr(row, name) for name in Webhook.__struct_fields__})
                    micros = to_micros(in_utc(run.updated_at))
                    matches.append(DeliveryMatch(webhook, row.known, run.run_id, run.workflow, run.tenant, micros))
        return matches

    def linked(self, matches: Sequence[DeliveryMatch]) -> None:
        """Records that the log has these links.

        The run's own unknown event replaces a quarantine copy that had no run.
        """
        with self.database.transaction(writes=True) as connection:
            for match in matches:
                row = deliveries.update().filter_by(provider=match.webhook.provider, id=match.webhook.id)
                connection.execute(row.values(run_id=match.run_id, free_at=None))
                if not match.known:
                    connection.execute(tables.quarantine.delete().filter_by(id=digest_of(match.webhook), run_id=None))
