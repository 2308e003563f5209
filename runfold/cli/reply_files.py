"""Reads the replies in a file, as shells and curl save it."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from pathlib import Path
from typing import Final

from runfold.producers.adapters.wire import eventstream
from runfold.producers.adapters.wire.json_text import JsonError, parse_json
from runfold.producers.ingest.replies import IngestError, replies_of
from runfold.producers.ingest.saved_json import SavedReply
from runfold.schemas import Api

STDIN: Final = "-"
MAX_UNZIPPED_BYTES: Final = 256 << 20

_QUOTED_CHARS: Final = 30
_GZIP_MAGIC: Final = b"\x1f\x8b"
_HTTP_HEAD: Final = re.compile(r"\s*+HTTP/[\d.]+ ([1-5]\d\d)\b.*+\n(?:.*\S.*+\n)*+[ \t\r]*+(?:\n|\Z)")
"""`curl -i` writes one for each redirect, proxy and 100 Continue, and the reply's own last."""


def read_replies(name: str, api: Api | None) -> list[SavedReply]:
    """Returns the replies in a file, or on stdin."""
    if eventstream.length_of(data := _bytes_of(name)):
        return list(replies_of(data, api))
    text, status, at = _text_of(data), None, 0
    while head := _HTTP_HEAD.match(text, at):
        status, at = max(int(head[1]), 200), head.end()
    if not (start := text[at:].lstrip()[:_QUOTED_CHARS]):
        raise IngestError("Its body is empty." if status else "It is empty.")
    body = text[at:].encode()
    try:
        return [reply._replace(status=reply.status or status) for reply in replies_of(body, api)]
    except IngestError as error:
        cause = error.__cause__ or _why_undetected(body, start)
        raise IngestError(f"{cause} To record it as it is, give --api: {', '.join(Api)}.") from None


def _bytes_of(name: str) -> bytes:
    try:
        data = sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes()
    except OSError as error:
        raise IngestError(f"{error.strerror}.") from error
    if not data.startswith(_GZIP_MAGIC):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNZIPPED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise IngestError(f"It is a damaged gzip file: {error}.") from None
    if len(data) > MAX_UNZIPPED_BYTES:
        raise IngestError(f"Unzipped, it is over the limit of {MAX_UNZIPPED_BYTES >> 20} MiB. Split it.")
    return data


def _text_of(data: bytes) -> str:
    try:  # Incremental, since a stream may be cut inside its last character.
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise IngestError(
            f"It is not {error.encoding.upper()}: line {line:,} has the byte {byte:#04x}. Save it as UTF-8 text."
        ) from None


def _why_undetected(body: bytes, start: str) -> str:
    if start.startswith(("{", "[")):
        try:
            parse_json(body)
        except JsonError as error:
            return str(error)
    elif not start.startswith(("data:", "event:", "id:", "retry:", ":")):
        return f"It is neither JSON nor server-sent events: it starts with {start.splitlines()[0]!r}."
    return "It does not show which API it is a reply of."
