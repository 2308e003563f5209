"""Records a reply that was saved earlier, through the same adapters as the tap."""

import itertools
from collections.abc import Iterable
from typing import Final

from runfold.producers.adapters import MAX_FRAME_BYTES, Route, detect_api
from runfold.producers.entries import OpenEntry
from runfold.producers.packet import Outgoing, Packet
from runfold.producers.recorder import Recorder
from runfold.schemas import Api, Ending, Purpose, RunfoldError

_CHUNK_BYTES: Final = 1 << 16


class IngestError(RunfoldError, ValueError):
    """Nothing of the body was recorded."""


def api_of(body: bytes, api: str | None) -> Api:
    names = ", ".join(Api)
    if api is not None and api not in tuple(Api):
        raise IngestError(f"There is no API {api!r:.50}. Choose one of {names}.")
    if not body.strip():
        raise IngestError("The body is empty.")
    if (found := Api(api) if api else detect_api(body)) is None:
        raise IngestError(f"The body does not show which API it is a reply of. Name one of {names}.")
    return found


def ingest(recorder: Recorder, entry: OpenEntry, body: bytes | Iterable[bytes], api: str | None, status: int) -> None:
    chunks, head = iter([body] if isinstance(body, bytes) else body), bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) > MAX_FRAME_BYTES:
            break
    start = bytes(head)
    exchange = recorder.begin(Packet(Outgoing(Route(api_of(start, api), Purpose.CREATE))), entry)
    exchange.guards = False  # There is no application to protect, and the rest of the body is worth keeping.
    try:
        exchange.answered(status, {})
        for chunk in itertools.chain([start], chunks):
            for at in range(0, len(chunk), _CHUNK_BYTES):
                exchange.feed(chunk[at : at + _CHUNK_BYTES])
    except BaseException as error:
        exchange.end(Ending.BROKEN, error)
        raise
    exchange.end(Ending.EOF)
