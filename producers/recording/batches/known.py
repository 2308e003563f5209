"""Finds the batch that a request is about: one that this process has met, or one that the projections hold."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Protocol

from runfold.producers.recording.batches.wire import Paths
from runfold.producers.recording.entry import RecorderContext
from runfold.schemas import Entry, Request, RunfoldError, Unknown
from runfold.schemas.batches import BatchProgress
from runfold.schemas.payloads import Batch

_REMEMBERED: Final = 1000


class BatchRuntime(RecorderContext, Protocol):
    """What recording a batch needs of its ledger."""

    def stored_batch(self, host: str | None, object_id: str) -> "KnownBatch | None": ...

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

    @property
    def paths(self) -> Paths:
        return Paths(self.created.api or "", (self.created.path or "").partition("?")[0], self.batch_id)


class KnownBatches:
    """The memory serves a process whose projections lag, or that has none."""

    def __init__(self, runtime: BatchRuntime, stop_run: Callable[[str, Unknown], None]) -> None:
        self.runtime, self.stop_run = runtime, stop_run
        self._lock = threading.Lock()
        self._met: OrderedDict[tuple[str | None, str], KnownBatch] = OrderedDict()
        self._inputs: OrderedDict[tuple[str | None, str], Batch] = OrderedDict()

    def remember_input(self, host: str | None, file_id: str, asked: Batch) -> None:
        with self._lock:
            self._inputs[host, file_id] = asked
            if len(self._inputs) > _REMEMBERED:
                self._inputs.popitem(last=False)

    def input(self, host: str | None, file_id: str | None) -> Batch | None:
        """Returns what a file says of its items, if this process uploaded it."""
        return self._inputs.get((host, file_id or ""))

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
            stored = self.runtime.stored_batch(host, object_id)
        if met is None or stored is None:
            return met or stored
        if (met.run_id, met.call_id) != (stored.run_id, stored.call_id):
            return max(met, stored, key=lambda each: each.created_at)
        if stored.progress.latest.ending:
            met.progress.add(stored.progress.latest)
        met.progress.results = met.progress.results | stored.progress.results
        return met
