"""All the hand-written Avro: the paths on which fastavro would be too slow. Property tests hold each to fastavro.

- `EventEncoder` runs in the application's process, where fastavro would cost more than all the rest of recording.
- `decode_event` reads an event's fixed fields in place.
- A `DetailReader` skips the fields of a detail that have their default, a zero byte, and has fastavro read the rest.
- `decode_delta_run` compares each record with what the one before predicts. Most events are the next short delta of
  a stream, in the same second as the last, and differ only in seq, the low bytes of the time, text, raw and frames.
"""

import functools
import io
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import fastavro
import msgspec
from msgspec.structs import astuple

from runfold.schemas import avro
from runfold.schemas.events import Draft, Event
from runfold.schemas.kinds import KINDS, Kind
from runfold.schemas.payloads import Detail

# Encoding


def _long(number: int) -> bytes:
    if not -(2**63) <= number < 2**63:
        raise OverflowError(f"{number} does not fit an Avro long.")
    number = (number << 1) ^ (number >> 63)
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)
    return bytes(out)


def _bytes(data: bytes) -> bytes:
    return (_LONGS[len(data)] if len(data) < _TABLE_SIZE else _long(len(data))) + data


def _string(text: str) -> bytes:
    data = text.encode()
    return (_LONGS[len(data)] if len(data) < _TABLE_SIZE else _long(len(data))) + data


_TABLE_SIZE: Final = 4096
_LONGS: Final = [_long(number) for number in range(_TABLE_SIZE)]
_PRESENT: Final = [b"\2" + size for size in _LONGS]
"""What precedes a nullable string or bytes of each size."""
_KIND_BYTES: Final = {kind.value: _string(kind) for kind in Kind}

_Encoder = Callable[[Any], bytes]


def _encoder(node: Any, named: dict[str, _Encoder]) -> _Encoder:
    """Returns an encoder for a type from `avro.implied`, in which a union is null or one type.

    A record's fields must be in their struct's order.
    """
    match node:
        case ["null", inner]:
            present = _encoder(inner, named)
            return lambda value: b"\2" + present(value)
        case {"type": "record", "name": name, "fields": fields}:
            encoders = [_encoder(field["type"], named) for field in fields]
            nulls = [b"\0" if isinstance(field["type"], list) else None for field in fields]
            members = list(zip(encoders, nulls, strict=True))
            named[name] = lambda record: b"".join(
                [
                    null if value is None and null else write(value)
                    for value, (write, null) in zip(astuple(record), members, strict=True)
                ]
            )
            return named[name]
        case {"type": "array", "items": items}:
            item = _encoder(items, named)
            return lambda values: _block([item(value) for value in values]) if values else b"\0"
        case {"type": "map", "values": values}:
            member = _encoder(values, named)
            return lambda pairs: _block([_string(key) + member(pairs[key]) for key in pairs]) if pairs else b"\0"
        case {"type": inner}:
            return _encoder(inner, named)
    return named[node]


def _block(items: list[bytes]) -> bytes:
    return b"".join([_long(len(items)), *items, b"\0"])


@functools.cache
def _detail_encoder() -> _Encoder:
    primitives: dict[str, _Encoder] = {
        "string": _string,
        "bytes": _bytes,
        "long": lambda number: _LONGS[number] if 0 <= number < _TABLE_SIZE else _long(number),
        "boolean": {False: b"\0", True: b"\1"}.__getitem__,
        "double": struct.Struct("<d").pack,
    }
    return _encoder(json.loads(avro.checked_in(Event)[-1])["fields"][len(_FIELDS)]["type"], primitives)


class EventEncoder:
    """Encodes the events of one stream in the newest schema, whose header it is given."""

    __slots__ = ("_head",)

    def __init__(self, header: bytes, run_id: str, stream_id: str) -> None:
        self._head = header + _string(run_id) + _string(stream_id)

    def encode(self, seq: int, at: int, drafts: Sequence[Draft]) -> list[bytes]:
        """Encodes the drafts as events from `seq` on. Raises UnicodeEncodeError for a text with a lone surrogate."""
        values: list[bytes] = []
        head, join, present, end = self._head, b"".join, _PRESENT, seq + len(drafts)
        numbers = _LONGS[seq:end] if end <= _TABLE_SIZE else map(_long, range(seq, end))
        kind, came, time, middle = "", -1, b"", b""
        for number, draft in zip(numbers, drafts, strict=True):
            if draft.at != came or draft.kind is not kind:
                if draft.at != came:
                    came, time = draft.at, _long(draft.at or at)
                kind, middle = draft.kind, _KIND_BYTES[draft.kind] + time
            text, raw, detail = draft.text, draft.raw, draft.detail
            tail = b"\0\0" if draft.frames is None else b"\0\2" + _bytes(draft.frames)
            if text and raw and detail is None:
                data = text.encode()
                if (size := len(data)) < _TABLE_SIZE and (raw_size := len(raw)) < _TABLE_SIZE:
                    values.append(join((head, number, middle, present[size], data, present[raw_size], raw, tail)))
                    continue
            said = b"\0" if text is None else b"\2" + _string(text)
            kept = b"\0" if raw is None else b"\2" + _bytes(raw)
            tail = tail if detail is None else _detail_encoder()(detail) + tail[1:]
            values.append(join((head, number, middle, said, kept, tail)))
        return values


# Decoding a detail

_FIELDS: Final = [
    ("run_id", "string"),
    ("stream_id", "string"),
    ("seq", "long"),
    ("kind", "string"),
    ("at", "long"),
    ("text", ["null", "string"]),
    ("raw", ["null", "bytes"]),
]
"""What `decode_event` and `decode_delta_run` expect before an event's detail."""

DetailReader = Callable[[bytes, int], Detail]
"""Reads the detail that fills a value from a given place to its end. It raises if there is none."""


class Layout(NamedTuple):
    """How the records of one schema go on after `_FIELDS`."""

    read_detail: DetailReader
    has_frames: bool
    """Whether `frames` follows the detail, as it does from the second version on."""


def layout_of(schema: Any) -> Layout | None:
    """Returns the layout of a parsed event schema, or None if only fastavro can read its records."""
    if not isinstance(schema, dict) or schema.get("type") != "record":
        return None
    fields = [(field["name"], field["type"]) for field in schema["fields"]]
    match fields[len(_FIELDS) :]:
        case [("detail", ["null", {"type": "record"} as detail]), *last] if fields[: len(_FIELDS)] == _FIELDS:
            if last in ([], [("frames", ["null", "bytes"])]):
                return Layout(_reader_of_fields(schema, detail["fields"]), bool(last))
    return None


def _reader_of_fields(event_schema: dict[str, Any], fields: list[Any]) -> DetailReader:
    """Builds the reader from copies of the parsed event schema, which keep fastavro's private table of named types."""
    members = [event_schema | {"fields": [field]} for field in fields]
    if all(map(_zero_is_default, members)):
        return functools.partial(_read_sparse, members)
    return functools.partial(_read_whole, event_schema | {"fields": fields})


def _zero_is_default(member: dict[str, Any]) -> bool:
    """Returns whether one zero byte is all of the field, and says no more than leaving it out. A double's is not."""
    try:
        return _read_whole(member, b"\0", 0) == Detail()
    except Exception:
        return False


def _read_whole(schema: Any, value: bytes, at: int) -> Detail:
    source = io.BytesIO(value)
    source.seek(at)
    fields = fastavro.schemaless_reader(source, schema, None)
    if source.tell() != len(value):
        raise ValueError("the detail ends elsewhere")
    return msgspec.convert(fields, Detail, builtin_types=(bytes,))


def _read_sparse(members: list[Any], value: bytes, at: int) -> Detail:
    """Reads only the fields that are not zero. `members` has the schema of a record for each field alone."""
    source, place = io.BytesIO(value), 0
    fields: dict[str, Any] = {}
    while rest := len(value[at:].lstrip(b"\0")):
        place += len(value) - rest - at
        source.seek(len(value) - rest)
        fields |= fastavro.schemaless_reader(source, members[place], None)  # type: ignore[arg-type]
        place, at = place + 1, source.tell()
    if place + len(value) - at != len(members):
        raise ValueError("the detail ends elsewhere")
    return msgspec.convert(fields, Detail, builtin_types=(bytes,))


# Decoding one event

_KINDS_BY_BYTES: Final = {_string(kind): (spec.record, kind) for kind, spec in KINDS.items()}


def _read_long(data: bytes, at: int) -> tuple[int, int]:
    """Returns a number that is not negative, and where the next field starts."""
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


def _ids(head: bytes, start: int) -> tuple[str, str]:
    """Returns the run id and the stream id, which must be all that follows the header."""
    size, at = _read_long(head, start)
    run_id = head[at : at + size].decode()
    size, at = _read_long(head, at + size)
    if at + size != len(head):
        raise ValueError("the ids end elsewhere")
    return run_id, head[at:].decode()


def decode_event(
    value: bytes, start: int, layout: Layout, heads: dict[bytes, tuple[str, str]], seconds: dict[bytes, int]
) -> Event:
    """Decodes the event whose `_FIELDS` begin at `start`. It raises on anything out of the ordinary.

    A length or a seq is read in place if it takes one byte and is not negative, as bits 7 and 0 show.
    """
    size, at = (byte >> 1, start + 1) if not (byte := value[start]) & 129 else _read_long(value, start)
    at += size
    size, at = (byte >> 1, at + 1) if not (byte := value[at]) & 129 else _read_long(value, at)
    at += size
    if (ids := heads.get(value[:at])) is None:
        if len(heads) >= _TABLE_SIZE:
            heads.clear()
        ids = heads[value[:at]] = _ids(value[:at], start)
    seq, at = (byte >> 1, at + 1) if not (byte := value[at]) & 129 else _read_long(value, at)
    end = at + 1 + (value[at] >> 1)
    cls, kind = _KINDS_BY_BYTES[value[at:end]]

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

    text = raw = detail = frames = None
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
    read_detail, has_frames = layout
    if (branch := value[at + 2]) == 2:
        if has_frames and value[-1]:
            raise ValueError("frames follow the detail")
        detail = read_detail(value[at + 3 : len(value) - has_frames], 0)
    elif branch:
        raise ValueError("no such branch")
    elif has_frames and value[at + 3] == 2:
        size, at = _read_long(value, at + 4)
        frames = value[at:]
        if len(frames) != size:
            raise ValueError("the frames end elsewhere")
    elif at + 3 + has_frames != len(value) or value[-1]:
        raise ValueError("no such branch, or bytes are left over")
    return cls(ids[0], ids[1], seq, kind, time, text, raw, detail, frames)


# Decoding a run of deltas

_MIDDLE: Final = struct.Struct("BBB6sB")
"""A time's three low bytes, its five others with the branch of the text, and the text's length."""

# What each of the low bytes adds to the time. None where the number would end there, or be negative.
_LOW: Final[list[Any]] = [(byte & 127) >> 1 if byte & 129 == 128 else None for byte in range(256)]
_MID: Final[list[Any]] = [(byte & 127) << 6 if byte > 127 else None for byte in range(256)]
_HIGH: Final[list[Any]] = [(byte & 127) << 13 if byte > 127 else None for byte in range(256)]

_TIMES: Final = range(1 << 48, 1 << 55)
"""The times that take eight bytes: from 1978 to 3111."""

_SHORT: Final = 64
"""A length below this takes one byte."""

_RAW_SPANS: Final = {_PRESENT[size]: size + 3 for size in range(_SHORT, _TABLE_SIZE)}
"""How many bytes `raw` takes, by the three that it starts with."""

_JOINED_STARTS: Final = {1 + len(_PRESENT[size]) + size: b"\0" + _PRESENT[size] for size in range(8, _TABLE_SIZE, 8)}
"""What lies between a joined event's `raw` and its `frames`, by how many bytes follow `raw`."""


def decode_delta_run(
    event: Event, header: bytes, layout: Layout, values: Sequence[bytes | None], place: int
) -> list[Event]:
    """Decodes the values from `place` on that continue `event` in its stream and kind, and have no detail.

    It stops at the first that it cannot be sure of, which `Decoder.event` then reads.
    """
    found: list[Event] = []
    kind, seq, run_id, stream_id, make = event.kind, event.seq, event.run_id, event.stream_id, type(event)
    if not (event.raw and event.text and len(event.text) < _SHORT and event.at in _TIMES and kind in _KIND_BYTES):
        return found
    head, kind_bytes = header + _string(run_id) + _string(stream_id), _KIND_BYTES[kind]
    second, second_bytes = event.at >> 20 << 20, _long(event.at)[3:] + b"\2"
    unpack, skip = _MIDDLE.unpack_from, _MIDDLE.size
    unjoined, joined_starts = (b"\0\0", _JOINED_STARTS) if layout.has_frames else (b"\0", {})
    try:
        for each in range(place, len(values)):
            value: Any = values[each]
            seq += 1
            start = head + (_LONGS[seq] if 0 <= seq < _TABLE_SIZE else _long(seq)) + kind_bytes
            low, mid, high, upper, size = unpack(value, at := len(start))
            if upper != second_bytes or size & 129 or value[:at] != start:
                break
            end = at + skip + (size >> 1)
            stop = end + _RAW_SPANS[value[end : end + 3]]
            if (tail := value[stop:]) == unjoined:
                frames = None
            elif tail.startswith(between := joined_starts[len(tail)]):
                frames = tail[len(between) :]
            else:
                break
            time, text = second + (_LOW[low] + _MID[mid] + _HIGH[high]), value[at + skip : end].decode()
            found.append(make(run_id, stream_id, seq, kind, time, text, value[end + 3 : stop], None, frames))
    except (struct.error, KeyError, TypeError, OverflowError, UnicodeDecodeError):
        pass
    return found
