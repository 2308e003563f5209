"""The schemas topic, which makes the log describe itself: each writer schema as JSON, under its fingerprint in hex.

A schema that is used with a registry is there under `id-` and its id too.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Final

from runfold.log.kafka.clients import Producer, broker_call, discard
from runfold.log.kafka.compression import with_fallback
from runfold.log.kafka.loop import LoopThread
from runfold.log.kafka.reader import scan
from runfold.log.kafka.registry import registry_of
from runfold.log.kafka.settings import KafkaSettings
from runfold.schemas.codec import MARKER, registry_id

_MISS_S: Final = 2.0


def key_of(header: bytes) -> bytes:
    schema_id = registry_id(header)
    return (header[len(MARKER) :].hex() if schema_id is None else f"id-{schema_id}").encode()


async def publish_schemas(producer: Producer, schemas: Mapping[bytes, str]) -> None:
    """Publishes schemas without looking first, so that a writer needs no right to read.

    Compaction removes the repeats.
    """
    topic = producer.settings.topic("schemas")
    async with producer.sending():
        sent = [await producer.send(topic, text.encode(), key_of(header)) for header, text in schemas.items()]
        await asyncio.gather(*sent)


async def start_producer(settings: KafkaSettings, purpose: str, schemas: Mapping[bytes, str]) -> Producer:
    """Returns a producer that has published the schemas, and so has found a compression that the cluster takes."""

    async def attempt() -> Producer:
        producer = Producer(settings, purpose)
        try:
            async with broker_call(settings):
                await producer.start()
            await publish_schemas(producer, schemas)
        except BaseException:
            await discard(producer)
            raise
        return producer

    return await with_fallback(attempt)


class SchemaTopic:
    """A `SchemaLookup`. It blocks, and raises LogError unless the topic, and then any registry, have answered."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings, self._registry = settings, registry_of(settings)
        self._schemas: dict[bytes, bytes | None] = {}
        self._missed: dict[bytes, float] = {}

    def __call__(self, header: bytes) -> str | None:
        key, now = key_of(header), time.monotonic()
        if not self._schemas.get(key) and self._missed.get(key, now) <= now:
            with LoopThread("runfold-schemas") as loop:
                self._schemas = loop.submit(self._read()).result()
            if not self._schemas.get(key) and self._registry and (schema_id := registry_id(header)) is not None:
                self._schemas[key] = (self._registry.schema(schema_id) or "").encode(errors="replace")
            self._missed = {other: until for other, until in self._missed.items() if until > now}
            self._missed[key] = time.monotonic() + _MISS_S
        text = self._schemas.get(key)
        return text.decode(errors="replace") if text else None

    async def _read(self) -> dict[bytes, bytes | None]:
        return {record.key: record.value async for records in scan(self._settings, "schemas") for record in records}
