"""Appends records to the events topic."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from aiokafka.partitioner import DefaultPartitioner

from runfold.log.kafka import _aiokafka
from runfold.log.kafka.clients import Producer, broker_call, discard
from runfold.log.kafka.compression import with_fallback
from runfold.log.kafka.schemas import publish_schemas, start_producer
from runfold.log.kafka.settings import KafkaSettings
from runfold.log.kafka.topics import ensure_topics
from runfold.log.kafka.wire_format import WireEncoder
from runfold.log.local.spool import Acknowledgement
from runfold.log.records import Record, headers_of
from runfold.schemas.codec import HEADER_BYTES, own_schemas
from runfold.schemas.decoding import SchemaLookup

_headers: Final = functools.lru_cache(1024)(headers_of)


@functools.lru_cache(16_384)
def partition_of(key: bytes, partitions: int) -> int:
    """Returns a key's partition by murmur2, as Java's client does."""
    return int(DefaultPartitioner()(key, range(partitions), ()))


class Sender:
    """Sends events, for one task at a time.

    After any failure it makes a new producer, since the old one may be wedged.
    """

    def __init__(self, settings: KafkaSettings, purpose: str, lookup: SchemaLookup | None = None) -> None:
        """`lookup` has the schemas of records that another version of runfold wrote."""
        self._settings, self._purpose, self._topic = settings, purpose, settings.topic("events")
        self._producer: Producer | None = None
        self._encoder = WireEncoder(settings, "events", lookup)
        self._lookup = lookup
        self._published: set[bytes] = set()

    @property
    def is_connected(self) -> bool:
        return self._producer is not None

    async def connect(self, records: Sequence[Record] = ()) -> Producer:
        """Returns a producer, once the topics exist and our schemas and those of the records are published."""
        try:
            if self._producer is None:
                await ensure_topics(self._settings, ["events", "schemas"])
                self._producer = await start_producer(self._settings, self._purpose, own_schemas())
                self._published = set(own_schemas())
            if schemas := self._unpublished(records):
                await publish_schemas(self._producer, schemas)
                self._published.update(schemas)
        except BaseException:
            await self.close()
            raise
        return self._producer

    def _unpublished(self, records: Sequence[Record]) -> dict[bytes, str]:
        headers = {record.value[:HEADER_BYTES] for record in records} - self._published
        return {header: schema for header in headers if self._lookup and (schema := self._lookup(header))}

    async def send(self, records: Sequence[Record]) -> Acknowledgement:
        """Returns once every in-sync replica has them all. If it raises, any of them may have been written."""
        return await with_fallback(lambda: self._send(records))

    async def _send(self, records: Sequence[Record]) -> Acknowledgement:
        producer = await self.connect()
        await self._encoder.prepare(record.value for record in records)
        sending: dict[int, asyncio.Task[int]] = {}
        try:
            async with broker_call(self._settings):
                count = len(await producer.partitions_for(self._topic))
            shares: dict[int, list[Record]] = defaultdict(list)
            for record in records:
                shares[partition_of(record.key, count)].append(record)
            if len(shares) == 1:  # The usual round, which needs no task.
                partition = next(iter(shares))
                return Acknowledgement(count, {partition: await self._send_share(producer, partition, records)})
            for partition, share in shares.items():
                sending[partition] = asyncio.create_task(self._send_share(producer, partition, share))
            return Acknowledgement(count, dict(zip(sending, await asyncio.gather(*sending.values()), strict=True)))
        except BaseException:
            for task in sending.values():
                task.cancel()
            await self.close()
            raise

    async def _send_share(self, producer: Producer, partition: int, records: Sequence[Record]) -> int:
        """Sends one partition's records, and returns the offset after them.

        It sends whole batches, because a future for each record would cost more than all the rest.
        """
        batch = producer.create_batch()
        for record in records:
            key, value = record.key, self._encoder.framed(record.value)
            headers = _headers(record.kind, record.workflow, record.tenant)
            while batch.append(timestamp=None, key=key, value=value, headers=headers) is None:
                await self._send_batch(producer, partition, batch)
                batch = producer.create_batch()
        return await self._send_batch(producer, partition, batch)

    async def _send_batch(self, producer: Producer, partition: int, batch: _aiokafka.BatchBuilder) -> int:
        batch.close()
        async with producer.sending():
            written = await (await producer.send_batch(batch, self._topic, partition=partition))
        return int(written.offset + batch.record_count())

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await discard(producer)
