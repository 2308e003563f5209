"""Keeps the projections in step with some partitions of the events topic, whoever does the fetching.

The SQL position is the truth. The fetcher may start anywhere, repeat batches or drop them: a batch that does not
continue the one before is checked against the topic and the database, and the fetcher is sent to the right place.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence
from typing import Final

from runfold.consumers.intake import Record
from runfold.consumers.pipeline import BehindError, Pipeline, checksum
from runfold.consumers.sweeper import sweep
from runfold.log import records as log
from runfold.log.kafka.catalog import Catalog
from runfold.log.kafka.outage import Outage
from runfold.log.kafka.reader import TopicReader
from runfold.log.kafka.sender import Sender
from runfold.log.kafka.settings import KafkaSettings
from runfold.projections.database import DatabaseError
from runfold.projections.store import Store
from runfold.schemas.codec import Decoder, encode

logger: Final = logging.getLogger("runfold")

_TEND_EVERY_S: Final = 1.0
_STALLED_S: Final = 5.0

FROZEN_AFTER_S: Final = 20.0
"""A rival that has been silent this long inside a write loses its transaction."""


class Follower:
    """`seek(partition, offset)` moves the fetcher. `reader` is for looking things up, and nobody else may use it."""

    def __init__(
        self, settings: KafkaSettings, store: Store, reader: TopicReader, seek: Callable[[int, int], None]
    ) -> None:
        self._store, self._reader, self._seek, self._topic = store, reader, seek, settings.topic("events")
        self._pipeline = Pipeline(store, self._topic, Decoder(Catalog(settings)), publishes=True)
        self._sender = Sender(settings, "sweeper")
        self._turn = asyncio.Lock()
        """Guards the pipeline and the reader's records."""
        self._reassigned = asyncio.Event()
        self._owned: frozenset[int] = frozenset()
        self._expected: dict[int, int] = {}
        """Where each partition's next batch should start. A partition without an entry has yet to be located."""
        self._moved: dict[int, float] = {}
        self._marks: dict[int, tuple[int, int]] = {}
        """A time, and the partition's end at that time. Folded to there, it shows which runs were silent then."""
        self._known_starts: dict[int, int] = {}
        self._folding = Outage("The batch will be tried again until it is folded.", "Folding again.")
        self.positions: dict[int, int] = {}
        """The SQL positions of the owned partitions, as last seen."""

    def assign(self, partitions: Collection[int]) -> None:
        self._owned, self._expected, self.positions = frozenset(partitions), {}, {}
        self._reassigned.set()

    async def fold(self, partition: int, records: Sequence[Record]) -> None:
        """It outlasts any failure. It leaves a batch unfolded only if that will come again, here or elsewhere."""
        while partition in self._owned:
            try:
                async with self._turn:
                    await self._fold(partition, records)
            except Exception as error:
                await self._folding.pause_after(error)
            else:
                self._folding.end()
                return

    async def _fold(self, partition: int, records: Sequence[Record]) -> None:
        expected = self._expected  # A rebalance replaces it, so that what is learnt here is then forgotten.
        start, end = records[0].offset, records[-1].offset + 1
        if start != expected.get(partition):
            position = await self._locate(partition)
            if end <= position or await self._reader.first(partition, position, start):
                self._move_to(expected, partition, position)
                return
            start = min(start, position)
        try:
            position = await asyncio.to_thread(self._pipeline.fold, partition, records, start=start)
        except BehindError as error:
            self._move_to(expected, partition, error.position)
            return
        expected[partition], self._moved[partition] = end, time.monotonic()
        self.positions[partition] = position

    def _move_to(self, expected: dict[int, int], partition: int, position: int) -> None:
        self._seek(partition, position)
        expected[partition], self._moved[partition] = position, time.monotonic()

    async def _locate(self, partition: int) -> int:
        """The SQL position, once it is known to be a position in the topic as it is now."""
        self._pipeline.forget()
        last = await asyncio.to_thread(self._store.last_folded, self._topic, partition)
        position = last[0] + 1 if last else 0
        start = (await self._reader.starts([partition]))[partition]
        if start < position:
            end = (await self._reader.ends([partition]))[partition]
            found = await self._reader.first(partition, position - 1, min(position, end))
            if found is None or (found.offset, checksum(found)) != last:
                logger.warning("%s:%d is not as it was when last folded. Folding it again.", self._topic, partition)
                await asyncio.to_thread(self._store.rewind, self._topic, partition)
                position = 0
        if start > max(position, self._known_starts.get(partition, 0)):
            self._known_starts[partition] = start
            logger.warning(
                "Offsets %d to %d of %s:%d were deleted before this database had them. Their runs may show a gap.",
                *(position, start - 1, self._topic, partition),
            )
        return position

    async def tend(self) -> None:
        """Until it is cancelled: notices what no batch would reveal, and expires runs."""
        outage = Outage("Trying again.", "Kafka and the database answer again.")
        evicting = asyncio.create_task(self._evict_frozen())
        try:
            while True:
                self._reassigned.clear()
                try:
                    if self._owned:
                        await self._tend(self._owned)
                except Exception as error:
                    await outage.pause_after(error)
                    continue
                outage.end()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TEND_EVERY_S):
                        await self._reassigned.wait()
        finally:
            evicting.cancel()
            await self._sender.close()

    async def _evict_frozen(self) -> None:
        """On its own, because everything else here may be waiting for the frozen rival's locks."""
        while True:
            await asyncio.sleep(FROZEN_AFTER_S / 4)
            with contextlib.suppress(DatabaseError):
                if await asyncio.to_thread(self._store.evict_frozen, FROZEN_AFTER_S):
                    logger.warning("Another consumer had frozen inside a write. Its transaction was ended.")

    async def _tend(self, partitions: frozenset[int]) -> None:
        now = time.time_ns() // 1000  # Before the ends are read: whatever was appended by now is below them.
        ends = await self._reader.ends(partitions)
        caught_up: dict[int, int] = {}
        async with self._turn:
            expected = self._expected
            positions = await asyncio.to_thread(self._store.positions, self._topic)
            for partition in sorted(partitions):
                reached = await self._check(expected, partition, positions.get(partition, 0), ends[partition])
                # A busy partition is never at its present end, so it is held to an end that it had earlier.
                then, end = self._marks.setdefault(partition, (now, ends[partition]))
                if reached is None or reached >= end:
                    del self._marks[partition]
                    if reached is not None:
                        caught_up[partition] = then
        if not caught_up:
            return
        if expiries := await asyncio.to_thread(sweep, self._store, self._topic, [*caught_up], min(caught_up.values())):
            await self._sender.send(
                [
                    log.Record(0, 0, run.run_id.encode(), encode(event), event.kind, run.workflow, run.tenant)
                    for run, event in expiries
                ]
            )

    async def _check(self, expected: dict[int, int], partition: int, position: int, end: int) -> int | None:
        """Returns an offset below which every record is folded, or None if the fetcher had to be moved."""
        is_idle = time.monotonic() - self._moved.get(partition, 0) > _STALLED_S
        is_astray = partition not in expected or position < expected[partition] or (is_idle and position > end)
        has_more = position < end and (not is_idle or await self._reader.first(partition, position, end) is not None)
        if is_astray or (is_idle and has_more and not self._is_busy()):
            self._move_to(expected, partition, await self._locate(partition))
            return None
        self.positions[partition] = position
        return position if has_more else max(position, end)

    def _is_busy(self) -> bool:
        """Then a partition that has not moved may only be waiting for its turn."""
        return self._folding.cause is not None or time.monotonic() - max(self._moved.values()) < _TEND_EVERY_S
