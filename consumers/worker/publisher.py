"""Moves the outbox to the runs and quarantine topics, so that no stale worker leaves an older snapshot last.

Each partition of the events topic has one transactional id, and the order is fixed:

1. Start a producer under that id, which fences every earlier one.
2. Read the oldest rows of the outbox.
3. Send them in one transaction, and commit it.
4. Read one of them back from each partition, as a subscriber would.
5. Delete them, and go on at 2.

After any failure the rows are dropped from memory and it begins at 1. So a worker that was frozen can only commit
rows that it read after its successor's last commit. A crash between 3 and 5 repeats messages, in their order.

Step 4 is there because a commit is acknowledged before its markers reach the partitions, and a broker can drop the
marker of a partition that has no leader just then (KAFKA-20734). The id's next abort would take those records along.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection
from typing import Final

from aiokafka.structs import RecordMetadata

from runfold.log.kafka.clients import TIMEOUT_S, Producer, broker_call, discard
from runfold.log.kafka.compression import with_fallback
from runfold.log.kafka.errors import BrokerError
from runfold.log.kafka.reader import TopicReader, reading
from runfold.log.kafka.retry import Outage
from runfold.log.kafka.settings import ROLES, KafkaSettings, Role
from runfold.log.kafka.wire_format import WireEncoder
from runfold.projections.store.outbox import OutboxMessage
from runfold.projections.store.writer import Store

_GATHER_S: Final = 0.2
"""The pause between two transactions of a partition. Each costs several requests, so a busy partition shares them."""

_LONGEST_GATHER_S: Final = 1.0
_GATHER_FACTOR: Final = 20
"""The pause is this many times what the last transaction took.

That grows when the worker is short of CPU, and then the fold comes first.
"""

_ROWS: Final = 1000
"""The most rows of the outbox in one transaction. A row has the messages of one batch."""

_POLL_S: Final = 2.0
"""Nothing wakes the publisher for rows that another consumer of the same database wrote."""


class Publisher:
    def __init__(self, settings: KafkaSettings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._wakeups: dict[int, asyncio.Event] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._running: set[asyncio.Task[None]] = set()
        self.load = 0.0
        """The least pause after a transaction, as a share of the longest."""

    def assign(self, partitions: Collection[int]) -> None:
        for partition in self._tasks.keys() - partitions:
            del self._wakeups[partition]
            self._tasks.pop(partition).cancel()
        for partition in partitions - self._tasks.keys():
            self._wakeups[partition] = wakeup = asyncio.Event()
            self._tasks[partition] = task = asyncio.create_task(self._serve(partition, wakeup))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    def wake(self, partition: int) -> None:
        if wakeup := self._wakeups.get(partition):
            wakeup.set()

    async def close(self) -> None:
        """Stops publishing. What is left in the outbox goes out with the partition's next owner."""
        self.assign(())
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _serve(self, partition: int, wakeup: asyncio.Event) -> None:
        producer = PartitionProducer(self._settings, self._store, partition)
        outage = Outage(f"Snapshots of partition {partition} wait in the outbox.", "Snapshots are published again.")
        try:
            while True:
                wakeup.clear()
                began = time.monotonic()
                try:
                    has_published = await producer.publish()
                except Exception as error:
                    await outage.pause_after(error)
                    continue
                outage.end()
                least = max(_GATHER_S, self.load * _LONGEST_GATHER_S)
                pause = min(max(_GATHER_FACTOR * (time.monotonic() - began), least), _LONGEST_GATHER_S)
                if not has_published:
                    pause = least
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_S):
                            await wakeup.wait()
                await asyncio.sleep(0 if producer.is_behind else pause)
        finally:
            await producer.close()


class PartitionProducer:
    """Publishes one partition's outbox."""

    def __init__(self, settings: KafkaSettings, store: Store, partition: int) -> None:
        self._settings, self._store, self._partition = settings, store, partition
        self._source = settings.topic("events")
        self._producer: Producer | None = None
        self._encoders = {role: WireEncoder(settings, role) for role in ROLES}
        self._readers: dict[Role, TopicReader] = {}
        self._closing = contextlib.AsyncExitStack()
        self.is_behind = False
        """The last transaction was so large that waiting for more would gain nothing."""

    async def publish(self) -> bool:
        """Sends one transaction. Returns whether there was anything to send."""
        return await with_fallback(self._publish)

    async def _publish(self) -> bool:
        self.is_behind = False
        try:
            if (producer := self._producer) is None:
                if not await asyncio.to_thread(self._store.unpublished, self._source, self._partition, 1):
                    return False
                producer = await self._fence()
            if not (rows := await asyncio.to_thread(self._store.unpublished, self._source, self._partition, _ROWS)):
                return False
            await self._send(producer, rows[1])
            await asyncio.to_thread(self._store.published, self._source, self._partition, rows[0])
            self.is_behind = len(rows[1]) >= _ROWS
            return True
        except BaseException:
            await self.close()
            raise

    async def _fence(self) -> Producer:
        self._producer = Producer(
            self._settings,
            "publisher",
            transactional_id=f"{self._settings.worker_group}.{self._source}.{self._partition}",
            transaction_timeout_ms=int(4 * TIMEOUT_S * 1000),
        )
        async with broker_call(self._settings):
            await self._producer.start()
        return self._producer

    async def _send(self, producer: Producer, messages: list[OutboxMessage]) -> None:
        for role in {each.topic for each in messages}:
            await self._encoders[role].prepare(each.value for each in messages if each.topic == role and each.value)
        async with producer.sending(3 * TIMEOUT_S):
            await producer.begin_transaction()
            sent = [
                await producer.send(
                    self._settings.topic(each.topic),
                    each.value and self._encoders[each.topic].framed(each.value),
                    each.key,
                    headers=each.headers,
                )
                for each in messages
            ]
            written = await asyncio.gather(*sent)  # aiokafka would commit a transaction of which a batch had failed.
            await producer.commit_transaction()
        lasts = {(each.topic, place.partition): place for each, place in zip(messages, written, strict=True)}
        for (role, _), place in lasts.items():
            await self._read_back(role, place)

    async def _read_back(self, role: Role, place: RecordMetadata) -> None:
        if role not in self._readers:
            self._readers[role] = await self._closing.enter_async_context(reading(self._settings, role))
        lead = f"Kafka acknowledged a transaction, but offset {place.offset} of {place.topic}:{place.partition}"
        try:
            found = await self._readers[role].first(place.partition, place.offset, place.offset + 1)
        except BrokerError as error:
            if not isinstance(error.__cause__, TimeoutError):
                raise
            raise BrokerError(f"{lead} cannot be read: a transaction is open there, or the broker is down.") from error
        if found is None:
            raise BrokerError(f"{lead} was not committed.")

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        self._readers = {}
        async with self._closing:
            if producer is not None:
                await discard(producer)
