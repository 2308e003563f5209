"""The ids of `runfold demo`. They end in a checksum, so any process can tell a demo's run from a user's by its id."""

import re
import secrets
import zlib
from typing import Final

_RUN_ID: Final = re.compile(r"demo-([0-9a-f]{5})([0-9a-f]{3})-")


def new_demo_id() -> str:
    random = secrets.token_hex(3)[:5]
    return random + _checksum(random)


def is_demo_run(run_id: str) -> bool:
    match = _RUN_ID.match(run_id)
    return match is not None and match[2] == _checksum(match[1])


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()) % 0x1000:03x}"
