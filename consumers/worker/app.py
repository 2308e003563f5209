"""`runfold worker`: folds its share of the events, publishes the outbox, joins webhooks, expires runs and notifies."""

import asyncio
import contextlib
import gc
import importlib.util
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any, Final

from runfold.consumers.decoder import Record
from runfold.consumers.metrics.server import serving
from runfold.consumers.metrics.worker_health import WorkerHealth
from runfold.consumers.notifications.notifier import Notifier
from runfold.consumers.notifications.status import is_on
from runfold.consumers.retention.markers import Markers, markers_of
from runfold.consumers.retention.pruner import Pruner
from runfold.consumers.service import start_logging, until_signal
from runfold.consumers.webhooks.kafka import kafka_joiner
from runfold.consumers.worker.backfill import check_store
from runfold.consumers.worker.inbox import Inbox
from runfold.consumers.worker.pace import LONGEST_FETCH_S, load_of
from runfold.consumers.worker.partitions import PartitionConsumer
from runfold.consumers.worker.placement import OrderedOutbox
from runfold.consumers.worker.publisher import Publisher
from runfold.log.control import Controls
from runfold.log.kafka.control import followed_controls
from runfold.log.kafka.errors import AccessError, BrokerError
from runfold.log.kafka.lag import committed_offsets
from runfold.log.kafka.reader import TopicReader, reading
from runfold.log.kafka.retry import Outage
from runfold.log.kafka.sender import Sender
from runfold.log.kafka.topics import ensure_topics
from runfold.projections.analytics.price_file import load_prices
from runfold.projections.archive.reader import Archive
from runfold.projections.store.database import Database
from runfold.projections.store.folded_news import note_refolds
from runfold.projections.store.writer import Store
from runfold.schemas import RunfoldError
from runfold.settings import Settings, SettingsError

logger: Final = logging.getLogger("runfold")

_COMMIT_EVERY_S: Final = 1.0
_COMMIT_AGAIN_S: Final = 10.0
_REFUSED_S: Final = 20.0
_LAST_COMMIT_S: Final = 2.0
_STOP_S: Final = 30.0


class WorkerError(RunfoldError):
    """The worker cannot start or go on. All that it folded is saved, so it is safe to start another."""


def run_worker(settings: Settings) -> None:
    """Blocks until SIGTERM or SIGINT. It needs both servers to start, and waits out their outages afterwards."""
    if not settings.kafka:
        raise SettingsError("A worker folds from Kafka: set RUNFOLD_KAFKA. The embedded log needs no worker.")
    for module, package in (("faust", "faust-streaming"), ("uvloop", "uvloop")):
        if not (sys.modules.get(module) or importlib.util.find_spec(module)):  # Once imported, faust has no spec.
            raise WorkerError(f"A worker needs {package}: install runfold[server].")
    import uvloop  # Much of a live worker's time goes to waking up, which this loop does for less.

    load_prices(settings.prices).load()
    start_logging()
    with contextlib.closing(Database(settings.projections_url)) as database, followed_controls(settings) as controls:
        check_store(Archive.at(database, settings.archive_url), settings.topic("events"))
        health = WorkerHealth(database, settings)
        with serving(settings.metrics_address, health), _notifying(settings, database):
            uvloop.run(until_signal(_serve(settings, Store(database), health, controls)))
    logger.info("Stopped.")


@contextlib.contextmanager
def _notifying(settings: Settings, database: Database) -> Iterator[None]:
    if settings.notify_url is None:
        yield
        return
    with contextlib.closing(Notifier(settings, database)) as notifier:
        notifier.start()
        yield


async def _note_a_restore(settings: Settings, store: Store) -> None:
    """The group's offsets follow the database's. If they are ahead, what lies between has been announced before."""
    if not await asyncio.to_thread(is_on, store.database):
        return
    with contextlib.suppress(AccessError):  # Joining the group reports that.
        topic, reached = settings.topic("events"), await committed_offsets(settings)
        positions = await asyncio.to_thread(store.positions, topic)
        await asyncio.to_thread(note_refolds, store.database, topic, positions, reached)


async def _serve(settings: Settings, store: Store, health: WorkerHealth, controls: Controls) -> None:
    await asyncio.to_thread(store.positions, settings.topic("events"))
    sender = Sender(settings, "worker")
    try:
        await ensure_topics(settings, ["events", "schemas", "runs", "quarantine"])
        await sender.connect()  # This publishes the schemas of snapshots and quarantine copies.
    except AccessError:
        raise
    except BrokerError as error:
        raise WorkerError(f"{error} Check RUNFOLD_KAFKA, and that the brokers are up.") from error
    await sender.close()
    # A batch is many small objects without cycles. At the default threshold the collector walks them repeatedly.
    importlib.import_module("runfold.consumers.worker.faust_driver")
    gc.freeze()
    gc.set_threshold(100_000)
    sys.setswitchinterval(0.001)  # After each answer from a server, a thread waits this long for a busy one.
    counting = [asyncio.create_task(health.keep_counting())] if settings.metrics_address else []
    joining = asyncio.create_task(kafka_joiner(settings, store.database, controls).run())
    try:
        await _keep_working(settings, store, health, markers_of(controls))
    finally:
        for task in (*counting, joining):
            task.cancel()
        await asyncio.wait([joining])


async def _keep_working(settings: Settings, store: Store, health: WorkerHealth, markers: Markers) -> None:
    """Runs the worker, with a new set of Kafka clients whenever the old ones fail or stop making progress."""
    outage, has_worked = Outage("Trying again.", "Kafka answers again."), False
    while True:
        try:
            if not has_worked:
                await _note_a_restore(settings, store)
            async with reading(settings, "events") as reader:
                outage.end()
                cause = await _Worker(settings, store, reader, markers).run(health, has_worked=has_worked)
        except BrokerError as error:
            await outage.pause_after(error)
            continue
        has_worked = True
        health.rebuilding(cause)
        logger.warning("%s Rebuilding the Kafka clients.", cause)
        await asyncio.sleep(1)


class _Worker:
    def __init__(self, settings: Settings, store: Store, reader: TopicReader, markers: Markers) -> None:
        from runfold.consumers.worker.faust_driver import BatchApp

        self._settings, self._store = settings, store
        self._inbox = Inbox()
        self._app = BatchApp(settings, self._assign, self._inbox, lambda: self._consumer.until_positioned())
        days = settings.retention_days
        pruner = None if days is None else Pruner(store, settings.topic("events"), days)
        self._consumer = PartitionConsumer(
            settings, store, reader, self._seek, markers, pruner, load_prices(settings.prices), settings.archive_url
        )
        self._publisher = Publisher(settings, OrderedOutbox(store.database))
        self._committed: dict[int, int] = {}

    def _assign(self, partitions: set[int]) -> None:
        self._consumer.assign(partitions)
        self._publisher.assign(partitions)
        self._committed = {}
        if partitions:
            topic, listed = self._settings.topic("events"), ", ".join(map(str, sorted(partitions)))
            logger.info("Folding partitions %s of %s into %s.", listed, topic, self._store.database)

    def _seek(self, partition: int, offset: int) -> None:
        self._inbox.drop(partition)
        self._app.seek(partition, offset)

    async def _fold(self, parts: dict[int, list[Record]]) -> None:
        await self._consumer.fold_all(parts)
        for partition in parts:
            self._publisher.wake(partition)
        self._set_pace()

    def _set_pace(self) -> None:
        self._publisher.load = load = load_of(self._consumer.count_streaming())
        self._app.gather_s = load * LONGEST_FETCH_S

    async def run(self, health: WorkerHealth, *, has_worked: bool) -> str:
        """Returns why its clients are of no more use. A consumer that has never worked is misconfigured, and raises."""
        logger.info("Joining group %s at %s.", self._settings.worker_group, self._settings.kafka)
        health.watch(self._consumer, lambda: self._app.joining_since)
        maintaining = asyncio.create_task(self._consumer.maintain())
        committing = asyncio.create_task(self._keep_committing())
        consuming, watching = asyncio.create_task(self._consume()), asyncio.create_task(health.until_wedged())
        folding = asyncio.create_task(self._inbox.serve(self._fold))
        try:
            done, _ = await asyncio.wait(
                [consuming, watching, folding, committing], return_when=asyncio.FIRST_COMPLETED
            )
            if consuming in done and not (has_worked or self._app.has_joined):
                raise WorkerError(f"{consuming.result()} It is safe to start the worker again.")
            return "Folding was interrupted." if folding.cancelled() else str(done.pop().result())
        finally:
            await self._stop([maintaining, committing, consuming, watching, folding])

    async def _consume(self) -> str:
        try:
            await self._app.start()
            await self._app.wait_until_stopped()
            raise self._app.crash_reason or RuntimeError("faust has stopped")
        except Exception as error:
            return f"The Kafka consumer failed: {error!r}."

    async def _stop(self, tasks: list[asyncio.Task[Any]]) -> None:
        for task in tasks:
            task.cancel()
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._commit(), _LAST_COMMIT_S)
        await asyncio.gather(self._publisher.close(), *tasks, return_exceptions=True)
        _, stuck = await asyncio.wait([asyncio.create_task(self._app.stop())], timeout=_STOP_S)
        self._consumer.assign(())
        await self._publisher.close()  # A last rebalance may have given it partitions again.
        if stuck:  # Its heartbeats could keep the partitions from any successor.
            raise WorkerError("The Kafka consumer does not stop. It is safe to start the worker again.")

    async def _keep_committing(self) -> str:
        """Returns if commits keep failing while all else works.

        Then the group has dropped this worker, and its consumer does not rejoin. It would fold only its old partitions.
        """
        accepted_at = repeated_at = time.monotonic()
        failures = 0
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            self._set_pace()  # The replies may have stopped without another batch.
            if time.monotonic() - repeated_at > _COMMIT_AGAIN_S:  # So that an idle worker notices too.
                self._committed, repeated_at = {}, time.monotonic()
            try:
                await self._commit()
            except Exception as error:
                logger.debug("The group's offsets were not committed. %s", error)
                if self._app.joining_since is None and self._consumer.failure is None:
                    failures += 1  # One alone may span a freeze, or the start of an outage.
                    if failures > 2 and time.monotonic() - accepted_at > _REFUSED_S:
                        return f"The group has taken no offsets from this worker for {_REFUSED_S:g} s. {error}"
                    continue
            accepted_at, failures = time.monotonic(), 0

    async def _commit(self) -> None:
        """Commits the group's offsets. They are for lag monitors and `_note_a_restore`. No position rests on them."""
        if (positions := dict(self._consumer.positions)) != self._committed:
            await self._app.commit_offsets(positions)
            self._committed = positions
