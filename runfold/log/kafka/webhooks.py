"""The webhooks topic. Nothing is spooled for it: a provider sends again what was not acknowledged."""

import asyncio
import contextlib
from collections.abc import Sequence

from runfold.log.kafka.clients import Producer, discard
from runfold.log.kafka.compression import with_fallback
from runfold.log.kafka.reader import TopicReader, reading
from runfold.log.kafka.schemas import start_producer
from runfold.log.kafka.settings import KafkaSettings, Role
from runfold.log.kafka.topics import ensure_topics
from runfold.log.kafka.wire_format import WireEncoder
from runfold.log.records import Record
from runfold.log.webhooks import BATCH_RECORDS, key_of
from runfold.schemas import Delivery
from runfold.schemas.codec import encode, own_schemas


class Appender:
    """Appends single records to one topic, from any number of tasks.

    A failure retires the producer, which may be wedged.
    """

    def __init__(self, settings: KafkaSettings, role: Role) -> None:
        self._settings, self._role, self._encoder = settings, role, WireEncoder(settings, role)
        self._producer: Producer | None = None
        self._connecting = asyncio.Lock()

    async def append(self, key: bytes, value: bytes, headers: list[tuple[str, bytes]]) -> None:
        """Returns once every in-sync replica has it."""
        await with_fallback(lambda: self._append(key, value, headers))

    async def _append(self, key: bytes, value: bytes, headers: list[tuple[str, bytes]]) -> None:
        async with self._connecting:
            producer = self._producer = self._producer or await self._connect()
            await self._encoder.prepare([value])
        try:
            async with producer.sending():
                topic = self._settings.topic(self._role)
                await producer.send_and_wait(topic, self._encoder.framed(value), key, headers=headers)
        except BaseException:
            if producer is self._producer:
                await self.close()
            raise

    async def _connect(self) -> Producer:
        await ensure_topics(self._settings, [self._role, "schemas"])
        return await start_producer(self._settings, "webhooks", own_schemas())

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await discard(producer)


class DeliveryTopic:
    """A `DeliveryLog` on the webhooks topic."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings, self._appender = settings, Appender(settings, "webhooks")
        self._stack = contextlib.AsyncExitStack()
        self._reader: TopicReader | None = None

    async def append(self, delivery: Delivery) -> None:
        headers = [("provider", delivery.webhook.provider.encode()), ("type", delivery.webhook.type.encode())]
        await self._appender.append(key_of(delivery).encode(), encode(delivery), headers)

    async def _opened(self) -> TopicReader:
        if self._reader is None:
            await ensure_topics(self._settings, ["webhooks"])
            self._reader = await self._stack.enter_async_context(reading(self._settings, "webhooks"))
        return self._reader

    async def spans(self) -> tuple[str, dict[int, range]]:
        reader = await self._opened()
        starts, ends = await reader.starts(reader.partitions), await reader.ends(reader.partitions)
        return self._settings.topic("webhooks"), {each: range(starts[each], ends[each]) for each in reader.partitions}

    async def read(self, partition: int, start: int, end: int) -> Sequence[Record]:
        reader = await self._opened()
        async with contextlib.aclosing(reader.between(partition, start, end, BATCH_RECORDS)) as batches:
            return [
                Record(each.offset, each.timestamp, each.key or b"", each.value or b"", "delivery", None, None)
                for each in await anext(batches, [])
            ]

    async def close(self) -> None:
        """Closes its clients. They open again on the next use."""
        self._reader = None
        await self._stack.aclose()
        await self._appender.close()
