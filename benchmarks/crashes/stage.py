"""The ledger that trials share: embedded, or Kafka with PostgreSQL and a worker."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

import infra
from benchmarks.crashes.payments import Payments, serving
from benchmarks.report import WrongResultError
from benchmarks.servers import kafka_settings
from runfold import Ledger, RunView, Settings
from runfold.consumers.intake import Intake
from runfold.log.kafka.loop import LoopThread
from runfold.log.kafka.reader import reading
from runfold.projections.store import Store
from runfold.schemas import Event

PATIENCE_S: Final = 150.0
_LOG_TIMEOUT_S: Final = 60.0


@dataclass(frozen=True)
class Stage:
    ledger: Ledger
    payments: Payments
    folder: Path
    await_folded: Callable[[], None]

    def view(self, run_id: str) -> RunView | None:
        """With all that the log of record has now."""
        self.await_folded()
        return self.ledger.view(run_id)

    def events(self) -> list[Event]:
        """The log of record itself, whatever the projections made of it."""
        backend, events = self.ledger._core.backend, []
        intake = Intake(backend.decoder(), "audit")
        for record in backend.read(from_start=True, follow=False):
            runs, _ = intake.sort(getattr(record, "partition", 0), [record])
            events += [event for run in runs for event in run.events]
        return events


@contextlib.contextmanager
def embedded() -> Iterator[Stage]:
    with TemporaryDirectory() as name, serving(Path(name, "payments.db")) as payments:
        settings = Settings.load(dir=Path(name, "ledger"), log_timeout=_LOG_TIMEOUT_S)
        with Ledger(settings) as ledger:
            ledger.runs()  # Creates the tables.
            yield Stage(ledger, payments, Path(name), lambda: None)


@contextlib.contextmanager
def on_kafka() -> Iterator[Stage]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        topics, url = enter(kafka_settings()), enter(infra.fresh_database(enter(infra.postgres_server())))
        chosen = {"kafka": topics.kafka, "topic_prefix": topics.topic_prefix, "dir": topics.dir, "database_url": url}
        ledger = enter(Ledger(Settings.load(**chosen, log_timeout=_LOG_TIMEOUT_S)))
        ledger.runs()
        environment = os.environ | {f"RUNFOLD_{name.upper()}": str(value) for name, value in chosen.items()}
        command, log = [sys.executable, "-m", "runfold", "worker"], topics.dir / "worker.log"
        worker = enter(subprocess.Popen(command, env=environment, stderr=enter(log.open("w"))))
        stack.callback(worker.terminate)

        def await_worker(has_happened: Callable[[], bool]) -> None:
            deadline = time.monotonic() + PATIENCE_S
            while not has_happened():
                if worker.poll() is not None or time.monotonic() > deadline:
                    raise WrongResultError(f"The worker does not fold:\n{log.read_text()}")
                time.sleep(0.3)

        await_worker(lambda: "Folding partitions" in log.read_text())
        loop, opened = enter(LoopThread("ends")), reading(ledger.settings, "events")
        reader = loop.submit(opened.__aenter__()).result()
        stack.callback(lambda: loop.submit(opened.__aexit__(None, None, None)).result())
        store, topic = Store(ledger._core.database), topics.topic("events")

        def has_folded(ends: dict[int, int]) -> bool:
            positions = store.positions(topic)
            return all(positions.get(partition, 0) >= end for partition, end in ends.items())

        def await_folded() -> None:
            ends = loop.submit(reader.ends(reader.partitions)).result()
            await_worker(lambda: has_folded(ends))

        yield Stage(ledger, enter(serving(topics.dir / "payments.db")), topics.dir, await_folded)
