"""`runfold worker`: folds its share of the events topic, publishes the outbox and expires silent runs."""

import asyncio
import contextlib
import gc
import importlib.util
import logging
import signal
from typing import Final

from aiokafka import ConsumerRecord

from runfold.consumers.follower import Follower
from runfold.consumers.publisher import Publisher
from runfold.log.kafka.clients import BrokerError
from runfold.log.kafka.control import following
from runfold.log.kafka.loop import log_stray_error
from runfold.log.kafka.reader import TopicReader, reading
from runfold.log.kafka.sender import Sender
from runfold.log.kafka.topics import ensure_topics
from runfold.projections.database import Database
from runfold.projections.store import Store
from runfold.schemas import RunfoldError
from runfold.settings import Settings, SettingsError

logger: Final = logging.getLogger("runfold")

_COMMIT_EVERY_S: Final = 1.0
_LAST_COMMIT_S: Final = 2.0


class WorkerError(RunfoldError):
    """The worker cannot start or go on. All that it folded is saved, so it is safe to start another."""


def run_worker(settings: Settings) -> None:
    """Blocks until SIGTERM or SIGINT. It needs both servers to start, and waits out their outages afterwards."""
    if not settings.kafka:
        raise SettingsError("A worker folds from Kafka: set RUNFOLD_KAFKA. The embedded log needs no worker.")
    if importlib.util.find_spec("faust") is None:
        raise WorkerError("A worker needs faust-streaming: install runfold[server].")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    with contextlib.closing(Database(settings.projections_url)) as database, following(settings):
        asyncio.run(_run_until_signal(settings, Store(database)))
    logger.info("Stopped.")


async def _run_until_signal(settings: Settings, store: Store) -> None:
    loop, serving = asyncio.get_running_loop(), asyncio.create_task(_serve(settings, store))
    loop.set_exception_handler(log_stray_error)

    def stop() -> None:
        if not serving.cancelling():
            serving.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await serving


async def _serve(settings: Settings, store: Store) -> None:
    await asyncio.to_thread(store.positions, settings.topic("events"))
    sender = Sender(settings, "worker")
    try:
        await ensure_topics(settings, ["events", "schemas", "runs", "quarantine"])
        await sender.connect()  # This publishes the schemas of snapshots and quarantine copies.
    except BrokerError as error:
        raise WorkerError(f"{error} Check RUNFOLD_KAFKA, and that the brokers are up.") from error
    await sender.close()
    async with reading(settings, "events") as reader:
        await _Worker(settings, store, reader).run()


class _Worker:
    def __init__(self, settings: Settings, store: Store, reader: TopicReader) -> None:
        from runfold.consumers.faust_app import BatchApp

        self._settings, self._store = settings, store
        self._app = BatchApp(settings, self._assign, self._fold)
        self._follower = Follower(settings, store, reader, self._app.seek)
        self._publisher = Publisher(settings, store)
        self._committed: dict[int, int] = {}

    def _assign(self, partitions: set[int]) -> None:
        self._follower.assign(partitions)
        self._publisher.assign(partitions)
        self._committed = {}
        if partitions:
            topic, listed = self._settings.topic("events"), ", ".join(map(str, sorted(partitions)))
            logger.info("Folding partitions %s of %s into %s.", listed, topic, self._store.database)

    async def _fold(self, partition: int, records: list[ConsumerRecord]) -> None:
        await self._follower.fold(partition, records)
        self._publisher.ring(partition)

    async def run(self) -> None:
        # A batch is many small objects without cycles. At the default threshold the collector walks them repeatedly.
        gc.freeze()
        gc.set_threshold(100_000)
        logger.info("Joining group %s at %s.", self._settings.worker_group, self._settings.kafka)
        chores = [asyncio.create_task(self._follower.tend()), asyncio.create_task(self._keep_committing())]
        try:
            await self._app.start()
            await self._app.wait_until_stopped()
            raise self._app.crash_reason or RuntimeError("faust has stopped")
        except Exception as error:
            raise WorkerError(f"The Kafka consumer failed: {error!r}. It is safe to start the worker again.") from error
        finally:
            for chore in chores:
                chore.cancel()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._commit(), _LAST_COMMIT_S)
            await asyncio.gather(self._publisher.close(), *chores, return_exceptions=True)
            await self._app.stop()

    async def _keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            try:
                await self._commit()
            except BrokerError as error:
                logger.debug("The group's offsets were not committed. %s", error)

    async def _commit(self) -> None:
        """The group's offsets are for lag monitors. Nothing of ours rests on them."""
        if (positions := dict(self._follower.positions)) != self._committed:
            await self._app.commit_offsets(positions)
            self._committed = positions
