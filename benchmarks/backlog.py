"""The events that a rebuild is timed on, and the check of what it makes of them."""

import contextlib
import itertools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Final, NamedTuple

from benchmarks.replies import MEASURED_APIS, reply_of
from benchmarks.report import WrongResultError
from runfold import Ledger, Run, RunView
from runfold.log.records import Record
from runfold.producers.adapters import Route
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.projections.store.database import Database
from runfold.projections.views.queries import Queries
from runfold.run import open_entry_of
from runfold.runtime.access import runtime_of
from runfold.schemas import Api, Ending, Event, Purpose, avro
from runfold.testing import render

RUNS: Final = 1000
DELTAS: Final = 100


class Backlog(NamedTuple):
    records: list[Record]
    views: dict[str, RunView]


def recorded(folder: Path, runs: int = RUNS) -> Backlog:
    """Records the runs with an embedded ledger in that folder. Each run has one call, and the five APIs take turns."""
    with Ledger(dir=folder) as ledger:
        for number, api in zip(range(runs), itertools.cycle(MEASURED_APIS)):
            with ledger.run("support", run_id=f"run-{number}", tenant=f"t{number % 7}", labels={"n": number}) as run:
                _record_call(run, api, render(reply_of(DELTAS, seed=number), api))
        views = {f"run-{number}": ledger.wait(f"run-{number}") for number in range(runs)}
        records = runtime_of(ledger).backend.log.read(0, limit=sys.maxsize, limit_bytes=sys.maxsize)
    for number, view in enumerate(views.values()):
        if (view.state, view.calls[0].text) != ("completed", "".join(reply_of(DELTAS, seed=number).text)):
            raise WrongResultError(f"Run {view.run_id} reads {view.state} even when embedded, or lacks its text.")
    return Backlog(records, views)


def _record_call(run: Run, api: Api, frames: list[bytes]) -> None:
    """Records a call frame by frame, so that each delta has a time of its own, which `ingest` would not give it."""
    exchange = runtime_of(run).recorder.begin(
        SanitizedRequest(OutgoingRequest(Route(api, Purpose.CREATE))), open_entry_of(run)
    )
    exchange.guards = True  # So each frame is read as it comes.
    exchange.answered(200, {})
    for frame in frames:
        exchange.feed(frame)
    exchange.end(Ending.EOF)


def check(url: str, views: Mapping[str, RunView]) -> None:
    with contextlib.closing(Database(url)) as database:
        queries = Queries(database)
        if wrong := [run_id for run_id, view in views.items() if queries.view(run_id) != view]:
            raise WrongResultError(f"The views of {len(wrong)} runs are wrong, among them {wrong[0]}.")


def baseline_schema(version: int = -1) -> str:
    """Returns the events' schema without logical types, so that no baseline spends time on making datetimes."""
    text = avro.checked_in(Event)[version]
    return json.dumps(json.loads(text, object_hook=lambda node: "long" if "logicalType" in node else node))
