"""Moves the trials and reviews that earlier versions kept on the control topic to the evaluations topic.

They are copied, and then get tombstones. Compaction may take weeks to remove them, so a last record, the marker, names
the long stretches of offsets that readers can seek over. Each step can be repeated, also by two processes at once.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncGenerator, Sequence
from typing import Final, NamedTuple

from aiokafka import ConsumerRecord
from msgspec import structs

from runfold.log.control import decoded, key_of
from runfold.log.evaluations import REVIEW, TRIAL, moved_name
from runfold.log.kafka.clients import Producer, discard
from runfold.log.kafka.compression import with_fallback
from runfold.log.kafka.reader import BATCH_RECORDS, TopicReader, reading
from runfold.log.kafka.schemas import SchemaTopic, start_producer
from runfold.log.kafka.settings import KafkaSettings
from runfold.log.kafka.topics import ensure_topics
from runfold.schemas import Control
from runfold.schemas.codec import encode, own_schemas
from runfold.schemas.decoding import Decoder

_MOVED_KEYS: Final = (f"{TRIAL}/".encode(), f"{REVIEW}/".encode())
_MARKER: Final = Control(kind="moved", name="evaluations", actor="runfold", at=0)
_SHORTEST_SKIP: Final = 1000
"""Fewer records are read sooner than a seek is made."""
_MARKER_WITHIN: Final = 500
"""Readers look for the marker so far from the end. Once it lies further back, the next move writes another."""
_SENT_TOGETHER: Final = 2000


class Marker(NamedTuple):
    offset: int = -1
    """Where it lies. All before it has been moved."""
    skips: Sequence[tuple[int, int]] = ()


def is_moved(record: ConsumerRecord) -> bool:
    return bool(record.key and record.key.startswith(_MOVED_KEYS))


async def marker_in(reader: TopicReader, decoder: Decoder, partition: int, start: int, end: int) -> Marker:
    """Returns the marker near the end of the range, or one that says nothing."""
    found = Marker()
    async with contextlib.aclosing(reader.between(partition, max(start, end - _MARKER_WITHIN), end)) as batches:
        async for records in batches:
            for record in (each for each in records if each.key == key_of(_MARKER)):
                for control in decoded(decoder, record.key, record.value):
                    with contextlib.suppress(ValueError, TypeError):
                        marker = Marker(**json.loads(control.value or ""))
                        # In a copy of the topic the offsets may differ, and a seek would then lose controls.
                        found = marker if marker.offset == record.offset else found
    return found


async def unskipped(
    reader: TopicReader, partition: int, start: int, end: int, marker: Marker
) -> AsyncGenerator[list[ConsumerRecord], None]:
    """Yields the records of a range, but for the stretches that the marker names."""
    for stop, resume in (*marker.skips, (end, end)):
        if start < stop:
            limit = min(stop - start, BATCH_RECORDS)
            async with contextlib.aclosing(reader.between(partition, start, stop, limit)) as batches:
                async for records in batches:
                    yield records
        start = max(start, resume)


def is_worth_seeking(start: int, end: int) -> bool:
    return end - start > _SHORTEST_SKIP


async def move_trials(settings: KafkaSettings) -> None:
    """Returns once all are moved, or raises LogError. If there are none, it only reads."""
    await ensure_topics(settings, ["control"])
    async with reading(settings, "control") as reader:
        for partition in reader.partitions:
            await with_fallback(lambda partition=partition: _move(settings, reader, partition))  # type: ignore[misc]


async def _move(settings: KafkaSettings, reader: TopicReader, partition: int) -> None:
    decoder, topic, producer = Decoder(SchemaTopic(settings)), settings.topic("control"), None
    start, end = (await reader.starts([partition]))[partition], (await reader.ends([partition]))[partition]
    marker, kept = await marker_in(reader, decoder, partition, start, end), [start - 1]
    try:
        while True:
            # A tombstone proves no copy: a process that is not upgraded may have written just before it.
            values, uncleared = dict[bytes, Control](), set[bytes]()
            async with contextlib.aclosing(unskipped(reader, partition, start, end, marker)) as batches:
                async for records in batches:
                    kept += [each.offset for each in records if not is_moved(each)]
                    for record in (each for each in records if is_moved(each) and each.offset > marker.offset):
                        uncleared.discard(record.key)
                        for control in decoded(decoder, record.key, record.value) if record.value else ():
                            values[record.key] = structs.replace(control, name=moved_name(control))
                            uncleared.add(record.key)
            if values:
                if producer is None:
                    await ensure_topics(settings, ["evaluations", "schemas"])
                    producer = await start_producer(settings, "control", own_schemas())
                copies = [(key_of(each), encode(each)) for each in values.values()]
                await _send(producer, settings.topic("evaluations"), None, copies)
                await _send(producer, topic, partition, [(key, None) for key in uncleared])
            elif producer is None:
                return
            else:
                skips = [(a + 1, b) for a, b in itertools.pairwise([*kept, end]) if b - a > _SHORTEST_SKIP]
                value = encode(structs.replace(_MARKER, value=json.dumps(Marker(end, skips)._asdict())))
                async with producer.sending():
                    if (await producer.send_and_wait(topic, value, key_of(_MARKER), partition)).offset == end:
                        return
            start, end = end, (await reader.ends([partition]))[partition]
    finally:
        if producer is not None:
            await discard(producer)


async def _send(
    producer: Producer, topic: str, partition: int | None, records: Sequence[tuple[bytes, bytes | None]]
) -> None:
    for first in range(0, len(records), _SENT_TOGETHER):
        async with producer.sending():
            some = records[first : first + _SENT_TOGETHER]
            await asyncio.gather(*[await producer.send(topic, value, key, partition) for key, value in some])
