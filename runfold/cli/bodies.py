"""Reading a saved reply, and refusing one that was changed in the saving. Nothing is guessed or converted."""

import codecs
import re
import sys
from pathlib import Path
from typing import Final

from runfold.producers.adapters.jsontext import JsonError, parse_json
from runfold.producers.ingest import IngestError, api_of
from runfold.schemas import Api

STDIN: Final = "-"

_QUOTED_CHARS: Final = 30
_WRAPPINGS: Final = (
    (re.compile(rb"\x1f\x8b"), "It is compressed with gzip. Pipe it through `gunzip`, or use `curl --compressed`."),
    (re.compile(rb"\x28\xb5\x2f\xfd"), "It is compressed with zstd. Pipe it through `zstd -d`."),
    (
        re.compile(rb"\xff\xfe|\xfe\xff|\0[^\0]\0|[^\0]\0[^\0]\0"),
        "It is UTF-16, as PowerShell's `>` writes, and a reply is UTF-8. Save it with `curl -o`, or convert it.",
    ),
    (
        re.compile(rb"(?:\xef\xbb\xbf)?\s*HTTP/\d"),
        "It starts with HTTP headers, as `curl -i` writes. Keep only the body, and give the status as --status.",
    ),
)


def read_body(name: str, api: Api | None) -> tuple[bytes, Api]:
    """The bytes of a file or of stdin, and the API that they are a reply of."""
    try:
        body = sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes()
    except OSError as error:
        raise IngestError(f"{error.strerror}.") from error
    for pattern, cause in _WRAPPINGS:
        if pattern.match(body):
            raise IngestError(cause)
    try:
        text, _ = codecs.utf_8_decode(body, "strict", False)  # A stream may be cut inside its last character.
    except UnicodeDecodeError as error:
        line = body.count(b"\n", 0, error.start) + 1
        raise IngestError(f"It is not UTF-8: line {line:,} has the byte {body[error.start]:#04x}.") from None
    start = text.removeprefix("\ufeff").lstrip()[:_QUOTED_CHARS]
    if not start:
        raise IngestError("It is empty.")
    try:
        return body, api_of(body, api)
    except IngestError:
        cause = _why_undetected(body, start)
        raise IngestError(f"{cause} To record it as it is, give --api: {', '.join(Api)}.") from None


def _why_undetected(body: bytes, start: str) -> str:
    if start.startswith(("{", "[")):
        try:
            parse_json(body)
        except JsonError as error:
            return str(error)
    elif not start.startswith(("data:", "event:", "id:", "retry:", ":")):
        return f"It is neither JSON nor server-sent events: it starts with {start.splitlines()[0]!r}."
    return "It does not show which API it is a reply of."
