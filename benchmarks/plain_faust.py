"""A baseline of the worker: a faust agent as its manual would have it, which decodes each record and does no more."""

import asyncio
import io
import json
import os
import sys
from collections.abc import AsyncIterable

import fastavro
import faust

from runfold.schemas.codec import HEADER_BYTES
from runfold.settings import Settings


async def _decode(settings: Settings, schema_text: str, total: int) -> None:
    schema = fastavro.parse_schema(json.loads(schema_text))
    app = faust.App(
        settings.worker_group,
        broker=[f"kafka://{server}" for server in str(settings.kafka).split(",")],
        datadir=settings.dir / "faust",
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
    )

    async def decode(values: AsyncIterable[bytes]) -> None:
        count = 0
        async for value in values:
            if not count:
                print("Decoding.", file=sys.stderr, flush=True)
            fastavro.schemaless_reader(io.BytesIO(value[HEADER_BYTES:]), schema, None)
            count += 1
            if count == total:
                print("Decoded.", file=sys.stderr, flush=True)
                os._exit(0)

    app.agent(app.topic(settings.topic("events"), key_serializer="raw", value_serializer="raw"))(decode)
    await app.start()
    await app.wait_until_stopped()


if __name__ == "__main__":
    asyncio.run(_decode(Settings.load(), sys.argv[1], int(sys.argv[2])))
