"""Finds the batch that a request is about: one that this process has met, or one that the projections hold."""

import contextlib
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Final, Protocol

import sqlalchemy as sa

from runfold.producers.recording.batches.wire import Paths
from runfold.producers.recording.entry import RecorderContext
from runfold.projections.fold.batches import BatchProgress, is_batch
from runfold.projections.fold.calls import Call
from runfold.projections.fold.order import entry_id_of
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.database import Database
from runfold.projections.store.tables import objects, runs
from runfold.projections.store.writer import Store
from runfold.schemas import Entry, Purpose, Request, RunfoldError

_REMEMBERED: Final = 1000


class BatchRuntime(RecorderContext, Protocol):
    """What recording a batch needs of its ledger."""

    database: Database

    def refresh(self) -> None: ...

    def commit_or_raise(self, what: str) -> None: ...

    def allows_content(self, run_id: str) -> bool: ...


@dataclass(frozen=True)
class KnownBatch:
    run_id: str
    call_id: str
    batch_id: str
    created: Request
    created_at: int
    entry: Entry
    """The entry that created it."""
    progress: BatchProgress

    @classmethod
    def of(cls, status: RunStatus, call: Call) -> "KnownBatch":
        stream, states = call.exchanges[0].stream, status.evidence.entry_states
        entry = next((each.entry for each in states if each.stream.id == entry_id_of(stream)), None)
        if entry is None:  # Its opening was lost, so nothing says what may be kept.
            run = status.snapshot()
            entry = Entry(workflow=run.workflow or "", tenant=run.tenant, capture="metadata")
        progress = BatchProgress.of(call)
        return cls(status.run.run_id, stream.id, call.object_id or "", call.request, stream.first_at, entry, progress)

    @property
    def paths(self) -> Paths:
        return Paths(self.created.api or "", (self.created.path or "").partition("?")[0], self.batch_id)


class KnownBatches:
    """The memory serves a process whose projections lag, or that has none."""

    def __init__(self, runtime: BatchRuntime) -> None:
        self.runtime = runtime
        self._lock = threading.Lock()
        self._met: OrderedDict[tuple[str | None, str], KnownBatch] = OrderedDict()

    def remember(self, batch: KnownBatch) -> None:
        with self._lock:
            for object_id in (batch.batch_id, *filter(None, batch.progress.latest.sources.values())):
                self._met[batch.created.host, object_id] = batch
            while len(self._met) > _REMEMBERED:
                self._met.popitem(last=False)

    def find(self, host: str | None, object_id: str) -> KnownBatch | None:
        """Returns the batch at that host which has this id, or a file of results with it. It may wait."""
        met, stored = self._met.get((host, object_id)), None
        with contextlib.suppress(RunfoldError):  # The application's request must go on.
            stored = self._stored(host, object_id)
        if met is None or stored is None:
            return met or stored
        if (met.run_id, met.call_id) != (stored.run_id, stored.call_id):
            return max(met, stored, key=lambda each: each.created_at)
        if stored.progress.latest.ending:
            met.progress.add(stored.progress.latest)
        met.progress.results = met.progress.results | stored.progress.results
        return met

    def _stored(self, host: str | None, object_id: str) -> KnownBatch | None:
        query = (
            sa.select(objects.c.run_id, objects.c.call_id)
            .join(runs, runs.c.run_id == objects.c.run_id)
            .where(objects.c.provider.in_(("openai", "anthropic", "gemini")), objects.c.object_id == object_id)
            .where(objects.c.host == host, objects.c.created_here)
            .order_by(runs.c.started_at.desc())
        )
        self.runtime.refresh()
        with self.runtime.database.transaction() as connection:
            if (row := connection.execute(query.limit(1)).first()) is None:
                return None
        status = RunStatus(Store(self.runtime.database).load([row.run_id])[row.run_id])
        for call in status.evidence.calls:
            if call.exchanges[0].stream.id == row.call_id and is_batch(call) and call.request.purpose == Purpose.CREATE:
                return KnownBatch.of(status, call)
        return None
