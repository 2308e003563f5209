"""Amazon's binary event stream, in which Bedrock sends Converse's events as JSON, and InvokeModel's as base64.

A message is its length, the length of its headers, a CRC-32 of those two, the headers, a payload, and a CRC-32 of all.
"""

import base64
import json
import struct
import zlib
from collections.abc import Mapping
from typing import Final

from runfold.producers.adapters.wire.json_text import MAX_FRAME_BYTES, JsonError, parse_json
from runfold.producers.adapters.wire.shapes import dig
from runfold.schemas import RunfoldError

CONTENT_TYPE: Final = "application/vnd.amazon.eventstream"
TYPE_PREFIX: Final = "bedrock."
"""It begins the `type` of an event that is named by its header. The event itself is under `payload`."""
PRELUDE_BYTES: Final = 12
HIGHEST_FIRST_BYTE: Final = MAX_FRAME_BYTES >> 24
"""A message starts with its length, and so with a byte that starts no text."""

_CRC_BYTES: Final = 4
_BYTES, _STRING = 6, 7
_FIXED_SIZES: Final = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""Of a header's value, by its type."""


class Damaged(RunfoldError):
    """The bytes are no sound message."""


def length_of(data: bytes | bytearray) -> int | None:
    """Returns the length of the message that `data` starts with, or None if that start is no sound prelude."""
    if len(data) < PRELUDE_BYTES:
        return None
    length, header_bytes, crc = struct.unpack_from(">III", data)
    is_sound = zlib.crc32(data[:8]) == crc and PRELUDE_BYTES + header_bytes + _CRC_BYTES <= length <= MAX_FRAME_BYTES
    return int(length) if is_sound else None


def unwrap(message: bytes) -> tuple[str, bytes]:
    """Returns the name and data that the event would have as a server-sent one."""
    if length_of(message) != len(message):
        raise Damaged("its length cannot be trusted, so the rest of the reply is kept unread")
    if zlib.crc32(message[:-_CRC_BYTES]) != int.from_bytes(message[-_CRC_BYTES:]):
        raise Damaged("its checksum does not match")
    payload_at = PRELUDE_BYTES + int.from_bytes(message[4:8])
    headers, payload = _headers(message[PRELUDE_BYTES:payload_at]), message[payload_at:-_CRC_BYTES]
    try:
        value = parse_json(payload)
    except JsonError:
        value = None
    kind = headers.get(":message-type", "")
    if kind in ("exception", "error"):
        error = {
            "type": headers.get(":exception-type") or headers.get(":error-code"),
            "message": headers.get(":error-message") or dig(value, "message") or dig(value, "Message"),
        }
        return "error", json.dumps({"type": "error", "error": error}).encode()
    name = headers.get(":event-type", "") if kind == "event" else kind
    if (kind, name) != ("event", "chunk"):
        event = payload if kind == "event" and value is not None else b"null"
        return "", b'{"type":%s,"payload":%s}' % (json.dumps(TYPE_PREFIX + name).encode(), event)
    try:
        data = base64.b64decode(dig(value, "bytes"), validate=True)
    except (TypeError, ValueError):
        data = b""
    if not data.strip():
        raise Damaged("its chunk holds no event in base64")
    return name, data


def _headers(data: bytes) -> dict[str, str]:
    """Returns the headers whose values are strings."""
    headers, at = {}, 0
    try:
        while at < len(data):
            type_at = at + 1 + data[at]
            name, kind, start = data[at + 1 : type_at], data[type_at], type_at + 1
            if kind in (_BYTES, _STRING):
                start, size = start + 2, int.from_bytes(data[start : start + 2])
            else:
                size = _FIXED_SIZES[kind]
            at = start + size
            if kind == _STRING:
                headers[name.decode(errors="replace")] = data[start:at].decode(errors="replace")
    except LookupError:
        at = -1
    if at != len(data):
        raise Damaged("its headers cannot be read")
    return headers


def wrap(headers: Mapping[str, str], payload: bytes) -> bytes:
    head = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name, _STRING, len(value)) + value
        for name, value in ((name.encode(), value.encode()) for name, value in headers.items())
    )
    lengths = struct.pack(">II", PRELUDE_BYTES + len(head) + len(payload) + _CRC_BYTES, len(head))
    message = lengths + zlib.crc32(lengths).to_bytes(_CRC_BYTES) + head + payload
    return message + zlib.crc32(message).to_bytes(_CRC_BYTES)


def exception(kind: str, message: str) -> bytes:
    """Returns the message on which a client raises."""
    headers = {":exception-type": kind, ":content-type": "application/json", ":message-type": "exception"}
    return wrap(headers, json.dumps({"message": message}).encode())
