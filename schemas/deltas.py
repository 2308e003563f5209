"""Reads a streak of deltas by comparing each with what the one before predicts.

Nine events in ten are the next short delta of a stream, in the same second as the last. Such a record differs from
its neighbour only in its seq, the low bytes of its time, its text and its frame.
A property test holds this reader to fastavro.
"""

import struct
from collections.abc import Sequence
from typing import Any, Final

from runfold.schemas.codec import _KIND_BYTES, _LONGS, _PRESENT, _TABLE_SIZE, _long, _string
from runfold.schemas.events import Event

_MIDDLE: Final = struct.Struct("BBB6sB")
"""A time's three low bytes, its five others with the branch of the text, and the text's length."""

# What each of the low bytes adds to the time. None where the number would end there, or be negative.
_LOW: Final[list[Any]] = [(byte & 127) >> 1 if byte & 129 == 128 else None for byte in range(256)]
_MID: Final[list[Any]] = [(byte & 127) << 6 if byte > 127 else None for byte in range(256)]
_HIGH: Final[list[Any]] = [(byte & 127) << 13 if byte > 127 else None for byte in range(256)]

_TIMES: Final = range(1 << 48, 1 << 55)
"""Those that take eight bytes: from 1978 to 3111."""

_SHORT: Final = 64
"""A length below this takes one byte."""

_FRAME_STARTS: Final = {size + 4: _PRESENT[size] for size in range(_SHORT, _TABLE_SIZE)}
"""The three bytes before a frame, by how many follow the text."""


def streak(event: Event, header: bytes, values: Sequence[bytes | None], place: int) -> list[Event]:
    """From that place on, the values that go on from `event` in its stream and kind, without a detail.

    It stops at the first that it cannot be sure of, which `Decoder.event` then reads.
    """
    found: list[Event] = []
    kind, seq, run_id, stream_id, make = event.kind, event.seq, event.run_id, event.stream_id, type(event)
    if not (event.raw and event.text and len(event.text) < _SHORT and event.at in _TIMES and kind in _KIND_BYTES):
        return found
    head, kind_bytes = header + _string(run_id) + _string(stream_id), _KIND_BYTES[kind]
    second, second_bytes = event.at >> 20 << 20, _long(event.at)[3:] + b"\2"
    unpack, skip = _MIDDLE.unpack_from, _MIDDLE.size
    try:
        for each in range(place, len(values)):
            value: Any = values[each]
            seq += 1
            start = head + (_LONGS[seq] if 0 <= seq < _TABLE_SIZE else _long(seq)) + kind_bytes
            low, mid, high, upper, size = unpack(value, at := len(start))
            if upper != second_bytes or size & 129 or value[:at] != start or value[-1]:
                break
            end = at + skip + (size >> 1)
            if value[end : end + 3] != _FRAME_STARTS[len(value) - end]:
                break
            time, text = second + (_LOW[low] + _MID[mid] + _HIGH[high]), value[at + skip : end].decode()
            found.append(make(run_id, stream_id, seq, kind, time, text, value[end + 3 : -1]))
    except (struct.error, KeyError, TypeError, OverflowError, UnicodeDecodeError):
        pass
    return found
