"""Which runs are meant, what they hold at providers, and making sure that the projections know them all."""

import time
from collections.abc import Collection, Iterator
from typing import Final

import sqlalchemy as sa

from runfold.core import Core
from runfold.forgetting.holdings import held_by
from runfold.forgetting.views import HeldObject
from runfold.log.history import whole
from runfold.log.records import LogError
from runfold.projections import tables
from runfold.projections.database import Database
from runfold.projections.evidence import Evidence
from runfold.projections.removing import in_chunks
from runfold.projections.store import Store
from runfold.schemas import Kind
from runfold.workflows.pinning import TWIN_LABEL

_RUNS_AT_ONCE: Final = 200
_POLL_S: Final = 0.1
_PLAYED: Final = {"path": None, "note": "A playback reaches no provider. The object is the recorded run's."}


def catch_up(core: Core) -> tuple[str, list[int]]:
    """Until the projections hold all that the log of record does now. Returns its name and partitions."""
    settings = core.settings
    remaining = core.flush(settings.log_timeout)
    if remaining.buffered or remaining.spooled:
        raise LogError(f"Nothing was changed, because the log of record lacks events of this machine. {remaining}")
    core.backend.refresh()
    if not settings.kafka:
        return core.backend.log.source(), [0]

    from runfold.consumers.inline import folding
    from runfold.consumers.rereading import rereading

    with rereading(settings) as (log, _):
        extents, store = log.extents(), Store(core.database)

    def behind() -> int:
        positions = store.positions(log.source)
        return sum(max(span.stop - max(positions.get(at, 0), span.start), 0) for at, span in extents.items())

    if lag := behind():
        with folding(settings):  # No worker need be running.
            moved_at = time.monotonic()
            while lag:
                time.sleep(_POLL_S)
                if (now := behind()) < lag:
                    lag, moved_at = now, time.monotonic()
                elif time.monotonic() - moved_at > 3 * settings.log_timeout:
                    raise TimeoutError(f"Nothing was changed, because {lag} records of {log.source} stay unfolded.")
    return log.source, list(extents)


def with_children(database: Database, runs: dict[str, str | None]) -> dict[str, str | None]:
    """Each with its tenant. A child of another tenant is that tenant's, and is left out.

    The runs that a rollout made of one request hold the same words, so each counts as a child of the other.
    """
    column, label, found, parents = tables.runs.c, tables.labels.c, dict(runs), list(runs)
    query, is_twin = sa.select(column.run_id, column.tenant), label.name == TWIN_LABEL
    links = [
        (query, column.parent_run_id),
        (query.where(is_twin, label.run_id == column.run_id), label.value),
        (query.where(is_twin, label.value == column.run_id), label.run_id),
    ]
    with database.transaction() as connection:
        while parents:
            rows = [
                row
                for some in in_chunks(parents)
                for linked, kin in links
                for row in connection.execute(linked.add_columns(kin.label("kin")).where(kin.in_(some)))
                if row.run_id not in found and row.tenant in (None, found[row.kin])
            ]
            found |= {row.run_id: found[row.kin] for row in rows}
            parents = [row.run_id for row in rows]
    return found


def objects_of(core: Core, run_ids: Collection[str], *, reads_all: bool) -> Iterator[HeldObject]:
    """The log is read only for a run with a hosted tool, unless it `reads_all`: no other has made a container."""
    for some in in_chunks(run_ids, _RUNS_AT_ONCE):
        for run in Store(core.database).load(some).values():
            if run.streams:
                has_hosted = any(mark.kind == Kind.HOSTED_TOOL for each in run.streams.values() for mark in each.marks)
                for held in held_by(Evidence(run), whole(core.events(run.run_id)) if has_hosted or reads_all else ()):
                    yield held.model_copy(update=_PLAYED) if core.recorder.playback else held
