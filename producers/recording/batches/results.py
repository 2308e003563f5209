"""Records a batch's results as the calls of child runs, in memory that does not grow with them.

An item's run and stream follow from its id alone. So whoever reads the results, however often and in whatever order
the provider lists them, writes events of the same identity, and the fold counts each once.
"""

import contextlib
import dataclasses
import itertools
import math
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import IO, Any, Final

from msgspec import structs

from runfold.log.records import RunKey
from runfold.producers.adapters import MAX_FRAME_BYTES, JsonError, parse_json
from runfold.producers.privacy.credentials import Credentials
from runfold.producers.recording.batches.items import custom_id_in, drafts_of, state_of
from runfold.producers.recording.batches.known import BatchRuntime, KnownBatch
from runfold.producers.recording.batches.wire import OUTPUT
from runfold.producers.recording.clock import current_clock
from runfold.producers.recording.writer import StreamWriter
from runfold.schemas import Closing, Detail, Draft, Ending, Entry, Kind, Order, RunfoldError, State, Unknown
from runfold.schemas.batches import ITEM_RUN_PREFIX, digest_of, sum_of
from runfold.schemas.payloads import BatchResults
from runfold.schemas.terms import terms_of
from runfold.schemas.vocabulary import BatchApi

ITEMS_PER_RUN: Final = 200
"""On average, since an item's digest chooses its run."""

_RUNS_IF_UNCOUNTED: Final = 256
_COMMIT_BYTES: Final = 8 << 20
_ENTRY_ID: Final = "items"
_WAITING: Final = (State.WAITING_FOR_TOOL, State.WAITING_FOR_APPROVAL)


class ResultsCutError(RunfoldError):
    """The results were not read to their end, so they must be fetched again."""


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    """Yields the lines that are not blank. One that is too long is cut short, and so is unreadable."""
    while line := (rest := file.readline(MAX_FRAME_BYTES)):
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(MAX_FRAME_BYTES)
        if line.strip():
            if not rest and _parsed(line) is None:
                raise ResultsCutError("The results end in the middle of a line.")
            yield line


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        value = parse_json(line)
    except JsonError:
        return None
    return value if isinstance(value, dict) else None


def unknown_in(runtime: BatchRuntime, batch: KnownBatch, lines: Iterable[bytes]) -> Unknown | None:
    """Returns the first unknown thing in the items that nobody has allowed. It records nothing."""
    drafts = (draft for line in lines if (value := _parsed(line)) for draft in drafts_of(batch, value, ""))
    unknowns = (draft.detail.unknown for draft in drafts if draft.detail and draft.detail.unknown)
    return next((each for each in unknowns if runtime.allowed_by(each) is None), None)


class ResultsRecorder:
    """Records one source. Setting `stop` ends that after the current child run."""

    def __init__(
        self, runtime: BatchRuntime, batch: KnownBatch, source: str, credentials: Credentials, stop: threading.Event
    ) -> None:
        self._runtime, self._batch, self._credentials, self._stop = runtime, batch, credentials, stop
        self._results = BatchResults(source=source)
        self.unknown: Unknown | None = None
        """The first that nobody has allowed."""
        self._name = digest_of(repr((batch.run_id, batch.call_id, source)))[:16]
        # Where there is a file of errors, its items cost nothing, and say nothing of the others.
        is_paid = source == OUTPUT or OUTPUT not in batch.progress.latest.sources
        self._cost = spend.cost_of_batch(batch.batch_id) if is_paid and (spend := runtime.spend_guard) else None

    def record(self, lines: Iterable[bytes], *, by_place: bool) -> BatchResults:
        """Returns the account of the lines, once their items are in the local log.

        With `by_place` an item is identified by its place, since its key need not be unique.
        """
        total = self._batch.progress.total
        runs = math.ceil(total / ITEMS_PER_RUN) if total else _RUNS_IF_UNCOUNTED
        with contextlib.closing(sqlite3.connect("")) as sorter:  # A temporary file without a name.
            sorter.execute("CREATE TABLE items (run, digest, id, line, UNIQUE (run, digest))")
            for place, line in enumerate(lines):
                if (value := _parsed(line)) is None:
                    self._results.surplus += 1
                    continue
                custom_id, placed = custom_id_in(self._batch.created.api, value), digest_of(f"{self._name}/{place}")
                if custom_id is None and self._batch.created.api != BatchApi.GEMINI:
                    self._results.surplus += 1
                    continue
                named = placed if custom_id is None else digest_of(custom_id)
                digest = placed if by_place else named
                row = int(digest, 16) % runs, digest, named, line
                self._results.surplus += (
                    1 - sorter.execute("INSERT OR IGNORE INTO items VALUES (?,?,?,?)", row).rowcount
                )
            rows = sorter.execute("SELECT run, digest, id, line FROM items ORDER BY run, digest")
            for number, items in itertools.groupby(rows, itemgetter(0)):
                if self._stop.is_set():
                    raise ResultsCutError("The reader was stopped.")
                self._record_run(f"{ITEM_RUN_PREFIX}{self._name}-{number}", items)
        if self._cost is not None:
            self._cost.settle(self._is_whole())
        return self._results

    def _is_whole(self) -> bool | None:
        known, read = self._batch.progress, self._results
        progress = dataclasses.replace(known, results=known.results | {read.source: read})
        if progress.unread:
            return None if read.items else False
        return sum(each.items for each in progress.results.values()) >= (progress.total or 1)

    def _entry(self) -> Entry:
        """Returns a child's entry, under the terms that the batch's run has now. No handler continues it."""
        batch, own = self._batch, self._batch.entry
        keeps = own.capture == "full" and self._runtime.allows_content(batch.run_id)
        redacted = terms_of(own).redacted or self._runtime.redactor is not None
        return Entry(
            workflow=own.workflow,
            tenant=own.tenant,
            consequential=own.consequential,
            parent_run_id=batch.run_id,
            capture="full" if keeps else "metadata",
            service=own.service,
            release=own.release,
            output_tools=own.output_tools,
            terms=structs.replace(terms_of(own), metadata_only=not keeps, redacted=redacted),
            user=own.user,
            read_only=True,
        )

    def _record_run(self, run_id: str, items: Iterable[tuple[int, str, str, bytes]]) -> None:
        runtime, batch, entry, clock = self._runtime, self._batch, self._entry(), current_clock()
        owner, at = RunKey(run_id, entry.workflow, entry.tenant, entry.consequential), clock.now()
        keeps, unsaved = entry.capture == "full", 0
        own = StreamWriter(runtime.put, owner, _ENTRY_ID, keeps_content=False)
        opening = Detail(entry=entry, labels={"runfold.batch": batch.batch_id}, order=Order(clock=clock.id))
        own.write([Draft(Kind.ENTRY_OPENED, None, opening)], at)
        for _, digest, named, line in items:
            drafts = drafts_of(batch, parse_json(line), digest)
            self._allow(drafts)
            if self._cost is not None:
                self._cost.add(drafts)
            self._count(named, state_of(drafts, entry.output_tools, is_consequential=entry.consequential))
            if keeps:
                self._credentials.scrub(drafts)
                runtime.clean(drafts)
            # They share one time, so that none counts as the turn that follows another.
            StreamWriter(runtime.put, owner, f"{_ENTRY_ID}.i{digest}", keeps_content=keeps).write(drafts, at)
            if (unsaved := unsaved + len(line)) > _COMMIT_BYTES:
                unsaved = 0
                runtime.commit_or_raise("An item of a batch")
        own.write([Draft(Kind.ENTRY_CLOSED, None, Detail(closing=Closing(how=Ending.RETURNED)))], at)
        parent = RunKey(batch.run_id, entry.workflow, entry.tenant, entry.consequential)
        started = Draft(Kind.CHILD_STARTED, None, Detail(child_run_id=run_id))
        StreamWriter(runtime.put, parent, run_id, keeps_content=False).write([started], max(at, batch.created_at))
        runtime.commit_or_raise("An item of a batch")

    def _allow(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if draft.detail is None or (unknown := draft.detail.unknown) is None:
                continue
            if actor := self._runtime.allowed_by(unknown):
                draft.detail = structs.replace(draft.detail, unknown=structs.replace(unknown, allowed_by=actor))
            else:
                self.unknown = self.unknown or unknown

    def _count(self, digest: str, state: str) -> None:
        results = self._results
        results.items, results.ids = results.items + 1, sum_of([results.ids, digest])
        if state == State.COMPLETED or state in _WAITING:
            results.good, results.good_ids = results.good + 1, sum_of([results.good_ids, digest])
            results.waiting += state != State.COMPLETED
