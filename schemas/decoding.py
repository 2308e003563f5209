"""Bytes to records, from any version of a schema and in either of the wire formats that `codec.py` names."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import fastavro
import msgspec

from runfold.schemas.codec import (
    HEADER_BYTES,
    MARKER,
    REGISTRY_HEADER_BYTES,
    _current,
    _detail_schema,
    _parsed,
    _string,
    header_of,
    own_schemas,
    registry_id,
)
from runfold.schemas.deltas import streak
from runfold.schemas.errors import RunfoldError
from runfold.schemas.events import Control, Delivery, Event, ModelEvent, Quarantined, RunEvent, RunSnapshot
from runfold.schemas.payloads import Detail
from runfold.schemas.vocabulary import MODEL_KINDS, RUN_KINDS

_TABLE_SIZE: Final = 4096
_KINDS: Final[dict[bytes, tuple[type[Event], str]]] = {
    **{_string(kind): (ModelEvent, str(kind)) for kind in MODEL_KINDS},
    **{_string(kind): (RunEvent, str(kind)) for kind in RUN_KINDS},
}

Stored = TypeVar("Stored", RunSnapshot, Quarantined, Control, Delivery)

SchemaLookup = Callable[[bytes], str | None]
"""From a header of either format to its writer schema as JSON; None if there is none. It raises if it cannot tell."""


class UndecodableError(RunfoldError):
    """The bytes are no record of ours, and never will be."""

    def __init__(self, fault: str, cause: str) -> None:
        super().__init__(cause)
        self.fault = fault


def _read_long(data: bytes, at: int) -> tuple[int, int]:
    """A number that is not negative, and where the next field starts."""
    low = data[at]
    if low & 129 == 128 and (high := data[at + 1]) < 128:  # Two bytes, as most seqs and frames' lengths take.
        return high << 6 | (low & 127) >> 1, at + 2
    number = shift = 0
    while (byte := data[at]) > 127:
        number |= (byte & 127) << shift
        shift += 7
        at += 1
        if shift > 56:
            raise ValueError("a long is too long")
    number |= byte << shift
    if number & 1:
        raise ValueError("a long is negative")
    return number >> 1, at + 1


class Decoder:
    """Reads records of any version: a field that it does not know is left out, and a missing one has its default."""

    def __init__(self, lookup: SchemaLookup | None = None) -> None:
        self._lookup = lookup
        self._schemas = {header: _parsed(text) for header, text in own_schemas().items()}
        self._header = _current(Event)[0]
        self._seconds: dict[bytes, int] = {}
        self._heads: dict[bytes, tuple[str, str]] = {}
        self._aliases: set[bytes] = set()
        """Registry headers that stand for the current event schema."""

    def event(self, value: bytes | None) -> Event:
        if self._aliases and value and value[:REGISTRY_HEADER_BYTES] in self._aliases:
            value = self._header + value[REGISTRY_HEADER_BYTES:]
        if value and value[:HEADER_BYTES] == self._header:
            try:
                return _quick_event(value, self._heads, self._seconds)
            except Exception:
                pass  # An unusual or a broken record: fastavro reads it, or says what is wrong.
        fields = self._fields(value)
        kind = fields.get("kind")
        return _typed(fields, ModelEvent if kind in MODEL_KINDS else RunEvent if kind in RUN_KINDS else Event)

    def deltas_after(self, event: Event, values: Sequence[bytes | None], place: int) -> list[Event]:
        """As many values from that place on as are plainly the next deltas of the event's stream. It never raises."""
        value = values[place] if place < len(values) else None
        header = value[: HEADER_BYTES if value[0] else REGISTRY_HEADER_BYTES] if value else b""
        return streak(event, header, values, place) if header == self._header or header in self._aliases else []

    def record(self, value: bytes | None, record: type[Stored]) -> Stored:
        return _typed(self._fields(value), record)

    def _fields(self, value: bytes | None) -> dict[str, Any]:
        if not value:
            raise UndecodableError("empty_value", "The record has no value.")
        size = HEADER_BYTES if value.startswith(MARKER) else REGISTRY_HEADER_BYTES
        if len(value) < size or (size != HEADER_BYTES and registry_id(value) is None):
            raise UndecodableError("not_avro", f"The value starts with {value[:10].hex(' ')}, which is no Avro header.")
        schema = self._schema(value[:size])
        source = io.BytesIO(value)
        source.seek(size)
        try:
            fields = fastavro.schemaless_reader(source, schema, None)
        except Exception as error:
            raise UndecodableError("bad_avro", f"The value does not follow its schema: {error!r:.200}") from error
        if source.tell() != len(value):
            raise UndecodableError("bad_avro", f"{len(value) - source.tell()} bytes follow the end of the record.")
        if not isinstance(fields, dict) or not isinstance(fields.get("kind", ""), str):
            raise UndecodableError("wrong_schema", "The writer schema is not that of a runfold record.")
        return fields

    def _schema(self, header: bytes) -> Any:
        if header not in self._schemas:
            schema_id = registry_id(header)
            name = header[len(MARKER) :].hex() if schema_id is None else f"with the registry id {schema_id}"
            text = self._lookup(header) if self._lookup else None
            if text is None:
                raise UndecodableError("unknown_schema", f"The writer schema {name} was never published.")
            try:
                self._schemas[header] = _parsed(text)
                if schema_id is not None and header_of(text) == self._header:
                    self._aliases.add(header)
            except Exception as error:
                raise UndecodableError("wrong_schema", f"The writer schema {name} is not valid Avro.") from error
        return self._schemas[header]


_Record = TypeVar("_Record", bound=msgspec.Struct)


def _typed(fields: dict[str, Any], record: type[_Record]) -> _Record:
    try:
        return msgspec.convert(fields, record, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise UndecodableError("wrong_schema", f"The record is no {record.__name__}: {error}") from error


def _ids(head: bytes) -> tuple[str, str]:
    """The run id and the stream id, which must be all that follows the header."""
    size, at = _read_long(head, HEADER_BYTES)
    run_id = head[at : at + size].decode()
    size, at = _read_long(head, at + size)
    if at + size != len(head):
        raise ValueError("the ids end elsewhere")
    return run_id, head[at:].decode()


def _quick_event(value: bytes, heads: dict[bytes, tuple[str, str]], seconds: dict[bytes, int]) -> Event:
    """An event in the current schema. It raises on anything out of the ordinary.

    A length or a seq is read in place if it takes one byte and is not negative, as bits 7 and 0 show.
    """
    size, at = (
        (byte >> 1, HEADER_BYTES + 1) if not (byte := value[HEADER_BYTES]) & 129 else _read_long(value, HEADER_BYTES)
    )
    at += size
    size, at = (byte >> 1, at + 1) if not (byte := value[at]) & 129 else _read_long(value, at)
    at += size
    if (ids := heads.get(value[:at])) is None:
        if len(heads) >= _TABLE_SIZE:
            heads.clear()
        ids = heads[value[:at]] = _ids(value[:at])
    seq, at = (byte >> 1, at + 1) if not (byte := value[at]) & 129 else _read_long(value, at)
    end = at + 1 + (value[at] >> 1)
    cls, kind = _KINDS[value[at:end]]

    at = end + 8  # A time takes eight bytes, and its upper five change about once a second.
    low, middle, high = value[end], value[end + 1], value[end + 2]
    if (time := seconds.get(value[end + 3 : at])) is not None and low & middle & high > 127 and not low & 1:
        time += (low & 127) >> 1 | (middle & 127) << 6 | (high & 127) << 13
    else:
        time, at = _read_long(value, end)
        if len(seconds) >= _TABLE_SIZE:
            seconds.clear()
        if at == end + 8:
            seconds[value[end + 3 : at]] = time >> 20 << 20

    text = raw = detail = None
    if (branch := value[at]) == 2:
        size, at = (byte >> 1, at + 2) if not (byte := value[at + 1]) & 129 else _read_long(value, at + 1)
        text = value[at : at + size].decode()
        at += size - 1
    elif branch:
        raise ValueError("no such branch")
    if (branch := value[at + 1]) == 2:
        size, at = _read_long(value, at + 2)
        raw = value[at : at + size]
        at += size - 2
    elif branch:
        raise ValueError("no such branch")
    if value[at + 2] == 2:
        detail = _detail(value, at + 3)
    elif value[at + 2] or at + 3 != len(value):
        raise ValueError("no such branch, or bytes are left over")
    return cls(ids[0], ids[1], seq, kind, time, text, raw, detail)


@functools.cache
def _members() -> list[Any]:
    """For each field of a detail, the schema of a record with that field alone."""
    schema = _detail_schema()
    return [schema | {"fields": [field]} for field in schema["fields"]]


def _detail(value: bytes, at: int) -> Detail:
    """Up to the value's end. Nearly all its fields have their default, which is a zero byte, and are passed over."""
    members, source, place = _members(), io.BytesIO(value), 0
    fields: dict[str, Any] = {}
    while rest := len(value[at:].lstrip(b"\0")):
        place += len(value) - rest - at
        source.seek(len(value) - rest)
        fields |= fastavro.schemaless_reader(source, members[place], None)  # type: ignore[arg-type]
        place, at = place + 1, source.tell()
    if place + len(value) - at != len(members):
        raise ValueError("the detail ends elsewhere")
    return _typed(fields, Detail)
