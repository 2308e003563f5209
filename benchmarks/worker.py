"""How fast one worker folds a backlog from Kafka into PostgreSQL."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Final

import infra
from benchmarks.replies import reply_of
from benchmarks.report import Comparison, WrongResultError
from benchmarks.servers import kafka_settings
from runfold import Ledger, RunView, Settings
from runfold.log.kafka.sender import Sender
from runfold.log.records import Record
from runfold.projections.database import Database
from runfold.projections.queries import Queries
from runfold.projections.store import Store
from runfold.schemas import Api
from runfold.testing import render

RUNS: Final = 1000
DELTAS: Final = 100
GOAL: Final = 4

_RUN_WORKER: Final = "from runfold.consumers.worker import Settings, run_worker; run_worker(Settings.load())"
_POLL_S: Final = 0.02


def _recorded() -> tuple[list[Record], dict[str, RunView]]:
    """The adapters' events for each run, dealt out in turn so that all runs are open at once; and the right views."""
    with TemporaryDirectory() as folder, Ledger(dir=folder) as ledger:
        for number, api in zip(range(RUNS), itertools.cycle(Api)):
            with ledger.run("support", run_id=f"run-{number}", tenant=f"t{number % 7}", labels={"n": number}) as run:
                run.ingest(render(reply_of(DELTAS, seed=number), api), api=api)
        views = {f"run-{number}": ledger.wait(f"run-{number}") for number in range(RUNS)}
        by_run: dict[bytes, list[Record]] = {}
        for record in ledger._core.backend.log.read(0, limit=sys.maxsize, limit_bytes=sys.maxsize):
            by_run.setdefault(record.key, []).append(record)
    for number, view in enumerate(views.values()):
        if (view.state, view.calls[0].text) != ("completed", "".join(reply_of(DELTAS, seed=number).text)):
            raise WrongResultError(f"Run {view.run_id} reads {view.state} even when embedded, or lacks its text.")
    return [record for turn in itertools.zip_longest(*by_run.values()) for record in turn if record], views


async def _fill(settings: Settings, records: list[Record]) -> dict[int, int]:
    sender = Sender(settings, "benchmark")
    try:
        return (await sender.send(records)).next_offsets
    finally:
        await sender.close()


class _Child:
    def __init__(self, settings: Settings, arguments: list[str], **more: str) -> None:
        chosen = {"kafka": settings.kafka, "topic_prefix": settings.topic_prefix, "dir": settings.dir, **more}
        env = os.environ | {f"RUNFOLD_{name.upper()}": str(value) for name, value in chosen.items()}
        self.process = subprocess.Popen([sys.executable, *arguments], env=env, stderr=subprocess.PIPE, text=True)

    def when_it_says(self, text: str) -> float:
        said = []
        for line in self.process.stderr or ():
            if text in line:
                return time.perf_counter()
            said.append(line)
        raise WrongResultError(f"A process ended early:\n{''.join(said)}")

    def close(self) -> None:
        self.process.terminate()
        self.process.communicate()


def _worker_seconds(settings: Settings, group: str, url: str, ends: dict[int, int]) -> float:
    with (
        contextlib.closing(Database(url)) as database,
        contextlib.closing(_Child(settings, ["-c", _RUN_WORKER], group=group, database_url=url)) as child,
    ):
        store, topic = Store(database), settings.topic("events")
        store.positions(topic)
        began = child.when_it_says("Folding partitions")
        while store.positions(topic) != ends:
            if child.process.poll() is not None:
                raise WrongResultError(f"The worker ended early:\n{child.process.communicate()[1]}")
            time.sleep(_POLL_S)
        return time.perf_counter() - began


def _faust_seconds(settings: Settings, group: str, total: int) -> float:
    with contextlib.closing(_Child(settings, ["-m", "benchmarks.plain_faust", str(total)], group=group)) as child:
        began = child.when_it_says("Decoding.")
        return child.when_it_says("Decoded.") - began


def _check(url: str, views: dict[str, RunView]) -> None:
    with contextlib.closing(Database(url)) as database:
        queries = Queries(database)
        if wrong := [run_id for run_id, view in views.items() if queries.view(run_id) != view]:
            raise WrongResultError(f"The worker's views of {len(wrong)} runs are wrong, among them {wrong[0]}.")


def measure(rounds: int) -> Iterator[Comparison]:
    """One worker folding 1,000 interleaved runs into PostgreSQL, against a plain faust agent that only decodes."""
    with kafka_settings() as settings, infra.postgres_server() as server:
        records, views = _recorded()
        ends, ours, baseline = asyncio.run(_fill(settings, records)), [], []
        for number in range(rounds):
            group = f"{settings.topic_prefix}-{number}"
            with infra.fresh_database(server) as url:
                ours.append(len(records) / _worker_seconds(settings, f"{group}-worker", url, ends))
                _check(url, views)
            baseline.append(len(records) / _faust_seconds(settings, f"{group}-faust", len(records)))
        yield Comparison(f"{len(records):,} events", "events/s", ours, baseline, at_least=GOAL)
