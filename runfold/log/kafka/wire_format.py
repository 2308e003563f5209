"""Confluent's wire format, put on a value on its way to Kafka. Spools and outboxes hold single-object encoding."""

import asyncio
from collections.abc import Iterable

from runfold.log.kafka.clients import discard
from runfold.log.kafka.registry import registry_of, subject_of
from runfold.log.kafka.schemas import start_producer
from runfold.log.kafka.settings import KafkaSettings, Role
from runfold.schemas.codec import HEADER_BYTES, own_schemas, registry_header
from runfold.schemas.decoding import SchemaLookup


class WireEncoder:
    """Puts one topic's values into the wire format. Without a registry it changes nothing."""

    def __init__(self, settings: KafkaSettings, role: Role, lookup: SchemaLookup | None = None) -> None:
        """`lookup` has the schemas of values that another version of runfold wrote."""
        self._lookup = lookup
        self._settings, self._subject = settings, subject_of(settings.topic(role))
        self._registry = registry_of(settings)
        self._headers: dict[bytes, bytes] = {}

    async def prepare(self, values: Iterable[bytes]) -> None:
        """Learns the id of each value's schema, or raises LogError. The registry is asked once for each."""
        if self._registry is None:
            return
        for header in {value[:HEADER_BYTES] for value in values} - self._headers.keys():
            if schema := own_schemas().get(header) or (self._lookup and self._lookup(header)):
                framed = registry_header(await asyncio.to_thread(self._registry.ensure, self._subject, schema))
                await self._publish(framed, schema)
                self._headers[header] = framed

    def framed(self, value: bytes) -> bytes:
        if self._headers and (header := self._headers.get(value[:HEADER_BYTES])):
            return header + value[HEADER_BYTES:]
        return value

    async def _publish(self, header: bytes, schema: str) -> None:
        """Publishes a schema under its id, so that a worker without the setting or the registry still reads the record.

        By a producer of its own: an open transaction on the schemas topic would hide later schemas from readers.
        """
        await discard(await start_producer(self._settings, "schemas", {header: schema}))
