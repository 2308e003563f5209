"""Reads from the projections what is known of a batch."""

import sqlalchemy as sa

from runfold.producers.recording.batches.known import KnownBatch
from runfold.projections.fold.batches import is_batch, progress_of
from runfold.projections.fold.calls import Call
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.database import Database
from runfold.projections.store.provider_objects import PROVIDERS
from runfold.projections.store.tables import objects, runs
from runfold.projections.store.writer import Store
from runfold.schemas import Entry, Purpose


def known_batch(status: RunStatus, call: Call) -> KnownBatch:
    stream, states = call.exchanges[0].stream, status.evidence.entry_states
    entry = next((each.entry for each in states if each.stream.id == entry_id_of(stream)), None)
    if entry is None:  # Its opening was lost, so nothing says what may be kept.
        run = status.snapshot()
        entry = Entry(workflow=run.workflow or "", tenant=run.tenant, capture="metadata")
    progress = progress_of(call)
    return KnownBatch(
        status.run.run_id, stream.id, call.object_id or "", call.request, stream.first_at, entry, progress
    )


def stored_batch(database: Database, host: str | None, object_id: str) -> KnownBatch | None:
    query = (
        sa.select(objects.c.run_id, objects.c.call_id)
        .join(runs, runs.c.run_id == objects.c.run_id)
        .where(objects.c.provider.in_(PROVIDERS), objects.c.object_id == object_id)
        .where(objects.c.host == host, objects.c.created_here)
        .order_by(runs.c.started_at.desc())
    )
    with database.transaction() as connection:
        if (row := connection.execute(query.limit(1)).first()) is None:
            return None
    status = RunStatus(Store(database).load([row.run_id])[row.run_id])
    for call in status.evidence.calls:
        if call.exchanges[0].stream.id == row.call_id and is_batch(call) and call.request.purpose == Purpose.CREATE:
            return known_batch(status, call)
    return None
