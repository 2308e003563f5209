"""Records to bytes and back, in Avro's single-object encoding: a marker, the writer schema's fingerprint, the body.

Confluent's wire format is read too: a zero byte, a registry's id of the schema, the same body.

fastavro does the work. Nearly all events are deltas with no `detail`, though, and for those seven flat fields the
code here is several times faster. A property test holds the two to the same bytes.
"""

import functools
import io
import json
from collections.abc import Iterable
from typing import Any, Final

import fastavro
import msgspec
from fastavro.schema import fingerprint, to_parsing_canonical_form

from runfold.schemas import avro
from runfold.schemas.events import Control, Delivery, Draft, Event, Quarantined, RunSnapshot
from runfold.schemas.vocabulary import Kind

MARKER: Final = b"\xc3\x01"
HEADER_BYTES: Final = 10
REGISTRY_HEADER_BYTES: Final = 5


def header_of(schema: str) -> bytes:
    """What precedes each record that is written with `schema`."""
    return MARKER + bytes.fromhex(fingerprint(to_parsing_canonical_form(json.loads(schema)), "CRC-64-AVRO"))


def registry_header(schema_id: int) -> bytes:
    return b"\0" + schema_id.to_bytes(4)


def registry_id(value: bytes) -> int | None:
    """Of a value or a header in Confluent's wire format. No registry gives an id that is negative as 32 bits."""
    if len(value) >= REGISTRY_HEADER_BYTES and value[0] == 0 and value[1] < 128:
        return int.from_bytes(value[1:REGISTRY_HEADER_BYTES])
    return None


@functools.cache
def own_schemas() -> dict[bytes, str]:
    """Every checked-in schema by its header."""
    return {header_of(text): text for record in avro.VERSIONS for text in avro.checked_in(record)}


def _parsed(schema: str) -> Any:
    """Without logical types, so that times stay integers."""

    def plain(node: dict[str, Any]) -> Any:
        return node["type"] if "logicalType" in node and node["type"] == "long" else node

    return fastavro.parse_schema(json.loads(schema, object_hook=plain))


@functools.cache
def _current(record: type[msgspec.Struct]) -> tuple[bytes, Any]:
    text = avro.checked_in(record)[-1]
    return header_of(text), _parsed(text)


@functools.cache
def _detail_schema() -> Any:
    return _parsed(json.dumps(json.loads(avro.checked_in(Event)[-1])["fields"][-1]["type"][1]))


def _body(schema: Any, record: msgspec.Struct) -> bytes:
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, msgspec.to_builtins(record, builtin_types=(bytes,)))
    return out.getvalue()


def encode(record: Event | RunSnapshot | Quarantined | Control | Delivery) -> bytes:
    header, schema = _current(Event if isinstance(record, Event) else type(record))
    return header + _body(schema, record)


def _long(number: int) -> bytes:
    """Of a number that is not negative."""
    number <<= 1
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)
    return bytes(out)


def _string(text: str) -> bytes:
    data = text.encode()
    return _long(len(data)) + data


_TABLE_SIZE: Final = 4096
_LONGS: Final = [_long(number) for number in range(_TABLE_SIZE)]
_KIND_BYTES: Final[dict[str, bytes]] = {kind: _string(kind) for kind in Kind}


class StreamEncoder:
    """Encodes the events of one stream."""

    __slots__ = ("_head",)

    def __init__(self, run_id: str, stream_id: str) -> None:
        self._head = _current(Event)[0] + _string(run_id) + _string(stream_id)

    def encode(self, seq: int, at: int, drafts: Iterable[Draft]) -> list[bytes]:
        """The drafts as events from `seq` on. Raises UnicodeEncodeError for a text with a lone surrogate."""
        values = []
        head, time, longs = self._head, _long(at), _LONGS
        for draft in drafts:
            text, raw, detail = draft.text, draft.raw, draft.detail
            fields = [head, longs[seq] if seq < _TABLE_SIZE else _long(seq), _KIND_BYTES[draft.kind], time]
            for data in (None if text is None else text.encode(), raw):
                if data is None:
                    fields.append(b"\0")
                else:
                    size = len(data)
                    fields += (b"\2", longs[size] if size < _TABLE_SIZE else _long(size), data)
            fields.append(b"\0" if detail is None else b"\2" + _body(_detail_schema(), detail))
            values.append(b"".join(fields))
            seq += 1
        return values
