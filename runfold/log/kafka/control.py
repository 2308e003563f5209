"""The control topic. Following it costs one request for its end offset a second, and a fetch only if that moved."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Final

from runfold.log.control import ALLOWANCE, Changes, Controls, LogName, decoded, key_of
from runfold.log.kafka.clients import TIMEOUT_S, discard
from runfold.log.kafka.compression import with_fallback
from runfold.log.kafka.loop import LoopThread
from runfold.log.kafka.moved_trials import Marker, is_moved, is_worth_seeking, marker_in, move_trials, unskipped
from runfold.log.kafka.reader import TopicReader, reading
from runfold.log.kafka.schemas import SchemaTopic, start_producer
from runfold.log.kafka.settings import KafkaSettings
from runfold.log.kafka.topics import ensure_topics
from runfold.log.records import LogError
from runfold.schemas import Control
from runfold.schemas.codec import encode, own_schemas
from runfold.schemas.decoding import Decoder

logger: Final = logging.getLogger("runfold")


class ControlTopic:
    """A `ControlLog`. It never uses a registry's wire format, so that a control can be set while that is down."""

    def __init__(self, settings: KafkaSettings, role: LogName = "control") -> None:
        self._settings, self._decoder, self._role = settings, Decoder(SchemaTopic(settings)), role
        self._stack = contextlib.AsyncExitStack()
        self._reader: TopicReader | None = None
        self._positions: dict[int, int] = {}

    async def changes(self) -> Changes:
        """Returns what was written since the previous call. After any failure a new client reads the whole topic."""
        try:
            if self._reader is None:
                await ensure_topics(self._settings, [self._role])
                if self._role == "evaluations":
                    await move_trials(self._settings)
                self._reader = await self._stack.enter_async_context(reading(self._settings, self._role))
            return await self._read(self._reader)
        except BaseException:
            await self.close()
            raise

    async def _read(self, reader: TopicReader) -> Changes:
        ends = await reader.ends(reader.partitions)
        are_all = not self._positions or any(ends[partition] < at for partition, at in self._positions.items())
        controls: list[Control] = []
        for partition, start in (await reader.starts(reader.partitions) if are_all else self._positions).items():
            end, marker, is_control = ends[partition], Marker(), self._role == "control"
            if is_control and is_worth_seeking(start, end):
                marker = await marker_in(reader, self._decoder, partition, start, end)
            async with contextlib.aclosing(unskipped(reader, partition, start, end, marker)) as batches:
                async for records in batches:
                    wanted = (one for one in records if not (is_control and is_moved(one)))
                    controls += [each for one in wanted for each in decoded(self._decoder, one.key, one.value)]
        self._positions = ends
        return Changes(controls, are_all)

    async def append(self, control: Control) -> None:
        await ensure_topics(self._settings, [self._role, "schemas"])
        await with_fallback(lambda: self._append(control))

    async def _append(self, control: Control) -> None:
        producer = await start_producer(self._settings, "control", own_schemas())
        try:
            async with producer.sending():
                await producer.send_and_wait(self._settings.topic(self._role), encode(control), key_of(control))
        finally:
            await discard(producer)

    async def close(self) -> None:
        self._reader, self._positions = None, {}
        await self._stack.aclose()


@contextlib.contextmanager
def followed_controls(settings: KafkaSettings) -> Iterator[Controls]:
    """Yields a worker's controls, kept current while the block runs. Allowances and outages go to its log.

    Meanwhile it moves old evaluation trials off the topic, since nobody may ever read them again.
    """
    with contextlib.closing(Controls(lambda: ControlTopic(settings), TIMEOUT_S, logging.WARNING)) as controls:
        controls.watch(ALLOWANCE, _announce)
        with LoopThread("runfold-move") as loop:
            loop.submit(_move_or_warn(settings))
            yield controls


async def _move_or_warn(settings: KafkaSettings) -> None:
    try:
        await move_trials(settings)
    except LogError as error:
        remedy = "As an operator, `runfold evaluations list` moves them."
        logger.warning("Evaluation trials on the control topic, if any, were not moved. %s %s", error, remedy)


def _announce(control: Control) -> None:
    fate = "no longer allowed" if control.value is None else "allowed"
    logger.info("The unknown type %r is %s, by %r.", control.name, fate, control.actor)
