"""How a tap learns that a gateway has recorded its request in the same run, so that the run pays for it once.

The gateway always records and counts. It is the tap's copy that gives way, so no caller's claim is trusted.
"""

import hashlib
from collections.abc import Mapping

from runfold.producers.recording.entry import OpenEntry, RecorderContext
from runfold.schemas.vocabulary import RECORDED_HEADER


def mark_of(context: RecorderContext, run_id: str) -> str:
    return hashlib.sha256(ascii((context.log_name, run_id)).encode()).hexdigest()[:32]


def mark_header(context: RecorderContext, run_id: str) -> tuple[bytes, bytes]:
    return RECORDED_HEADER.encode(), mark_of(context, run_id).encode()


def is_marked(headers: Mapping[str, str], entry: OpenEntry) -> bool:
    mark = headers.get(RECORDED_HEADER)
    return mark is not None and mark == mark_of(entry.recorder_context, entry.owner.run_id)
