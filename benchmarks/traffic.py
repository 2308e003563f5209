"""Copies of recorded runs as finished Kafka batches, so that making load takes little from what is measured."""

import asyncio
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple

from aiokafka import AIOKafkaProducer
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.default_records import DefaultRecordBatch

from benchmarks.replies import MEASURED_APIS, reply_of
from runfold import Ledger, Settings
from runfold.log.kafka.sender import partition_of
from runfold.log.records import headers_of
from runfold.producers.adapters import Route
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.run import open_entry_of
from runfold.runtime.access import runtime_of
from runfold.schemas import Api, Ending, Purpose
from runfold.testing import Reply, render

TOGETHER: Final = 4
"""Frames of a call that are recorded together: what one commit of 80 ms holds at 50 tokens a second."""

_TEMPLATE_ID: Final = "run-00000000"
_BATCH_BYTES: Final = 512 << 10


class Shape(NamedTuple):
    calls: int
    deltas: int
    """In each call."""

    def text(self, call: int) -> str:
        return "".join(reply_of(self.deltas, seed=call).text)


class Encoded(NamedTuple):
    value: bytes
    headers: list[tuple[str, bytes]]


RunChunk = tuple[int, Sequence[Encoded]]
"""A run's number, and some of its recorded events."""

Batches = list[tuple[int, BatchBuilder]]
"""Each with its partition."""


def run_id_of(number: int) -> str:
    """Returns an id as long as the recorded one, so that it can replace that in the bytes.

    Ids are not in the order of time.
    """
    return f"run-{number * 2654435761 % 2**32:08x}"


@functools.cache
def _recorded(shape: Shape, api: Api) -> list[list[Encoded]]:
    """Records a run with a commit wherever a model's pace would put one, so that deltas are joined as when live."""
    with TemporaryDirectory() as folder, Ledger(dir=folder) as ledger:
        runtime, commits = runtime_of(ledger), []
        offset = 0

        def commit() -> None:
            nonlocal offset
            ledger.flush()
            if records := runtime.backend.log.read(offset, limit=sys.maxsize, limit_bytes=sys.maxsize):
                offset = records[-1].offset + 1
                commits.append(
                    [Encoded(each.value, headers_of(each.kind, each.workflow, each.tenant)) for each in records]
                )

        with ledger.run("support", run_id=_TEMPLATE_ID, tenant="acme", labels={"order": _TEMPLATE_ID}) as run:
            for call in range(shape.calls):
                reply = reply_of(shape.deltas, seed=call)
                frames = render(Reply(reply.text, usage=reply.usage, id=f"{_TEMPLATE_ID}-{call}"), api)
                request = SanitizedRequest(OutgoingRequest(Route(api, Purpose.CREATE)))
                exchange = runtime.recorder.begin(request, open_entry_of(run))
                exchange.answered(200, {})
                for number, frame in enumerate(frames, 1):
                    exchange.feed(frame)
                    if number % TOGETHER == 0:
                        commit()
                exchange.end(Ending.EOF)
        commit()
    return commits


def commits_of(shape: Shape, number: int) -> list[list[Encoded]]:
    """Returns the events of the run with that number, commit by commit. Runs take the APIs in turn."""
    return _recorded(shape, MEASURED_APIS[number % len(MEASURED_APIS)])


def _chunks(shape: Shape, numbers: Iterable[int]) -> Iterator[RunChunk]:
    return ((number, events) for number in numbers for events in commits_of(shape, number))


def interleaved(shape: Shape, numbers: range, open_runs: int) -> Iterator[RunChunk]:
    """Yields the commits of several open runs in turn. When a run ends, the next takes its place."""
    places = [_chunks(shape, numbers[place::open_runs]) for place in range(open_runs)]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*places)))


def batches_of(chunks: Iterable[RunChunk], settings: Settings) -> Batches:
    """Returns the chunks as batches that are compressed already, and as large as the relay's."""
    batches: Batches = []
    latest: dict[int, BatchBuilder] = {}
    template_id = _TEMPLATE_ID.encode()
    for number, events in chunks:
        key = run_id_of(number).encode()
        batch = latest.get(partition := _partition_of(key, settings.partitions))
        for recorded, headers in events:
            value = recorded.replace(template_id, key)
            while batch is None or batch.append(timestamp=None, key=key, value=value, headers=headers) is None:
                if batch is not None:
                    batch._build()
                batch = latest[partition] = BatchBuilder(_BATCH_BYTES, DefaultRecordBatch.CODEC_ZSTD)
                batches.append((partition, batch))
    for batch in latest.values():
        batch._build()
    return batches


_partition_of: Final = functools.cache(partition_of)


def count_of(batches: Batches) -> int:
    return sum(batch.record_count() for _, batch in batches)


async def send(producer: AIOKafkaProducer, topic: str, batches: Batches) -> dict[int, int]:
    """Returns the offset after the last record, by partition."""
    sent = [await producer.send_batch(batch, topic, partition=partition) for partition, batch in batches]
    return {
        partition: place.offset + batch.record_count()
        for (partition, batch), place in zip(batches, await asyncio.gather(*sent), strict=True)
    }
