"""Measures what the events topic holds beyond given positions."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from runfold.log.kafka import _aiokafka
from runfold.log.kafka.clients import administering, broker_call, discard, new_consumer
from runfold.log.kafka.errors import BrokerError
from runfold.log.kafka.reader import TopicReader
from runfold.log.kafka.settings import KafkaSettings


@dataclass
class TopicLag:
    records: int
    oldest_ms: int | None = None
    trouble: str | None = None
    """Why the oldest record could not be read."""


async def topic_lag(settings: KafkaSettings, positions: Mapping[int, int], timeout: float) -> TopicLag:
    """Returns how much the events topic holds beyond the positions.

    Read the positions first: then one that is past its partition's end is not merely newer than the end.
    """
    topic, deadline = settings.topic("events"), time.monotonic() + timeout
    consumer = new_consumer(settings, "lag", wait_ms=5)
    try:
        async with broker_call(settings, timeout):
            await consumer.start()
            if not (partitions := await _aiokafka.existing_partitions(consumer, topic)):
                raise BrokerError(f"Kafka at {settings.kafka} has no topic {topic} that this user may see.")
            reader = TopicReader(settings, topic, consumer, partitions)
            starts, ends = await reader.starts(partitions), await reader.ends(partitions)
        if any(position > ends.get(partition, 0) for partition, position in positions.items()):
            raise BrokerError(f"The database is folded past the end of {topic}: the topic was cut back or replaced.")
        waiting = {each: range(max(starts[each], positions.get(each, 0)), ends[each]) for each in partitions}
        found = TopicLag(sum(map(len, waiting.values())))
        try:
            async with broker_call(settings, max(deadline - time.monotonic(), 0.001)):
                await _date(found, reader, waiting)
        except BrokerError as error:
            found.trouble = f"Their age is unknown. {error}"
    finally:
        await discard(consumer)
    return found


async def _date(found: TopicLag, reader: TopicReader, waiting: Mapping[int, range]) -> None:
    times = []
    for partition, offsets in waiting.items():
        if offsets and (first := await reader.first(partition, offsets.start, offsets.stop)):
            times.append(first.timestamp)
        else:  # A transaction's markers take offsets, and are never folded.
            found.records -= len(offsets)
    found.oldest_ms = min(times, default=None)


async def committed_offsets(settings: KafkaSettings) -> dict[int, int]:
    """Returns how far the workers' group last said it had folded each partition of the events topic."""
    async with administering(settings) as admin:
        found = await admin.list_consumer_group_offsets(settings.worker_group)
    return {place.partition: each.offset for place, each in found.items() if place.topic == settings.topic("events")}
