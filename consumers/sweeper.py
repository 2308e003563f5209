"""Finds the runs whose writer has died. The clock lives here, and reaches the fold only as an event."""

import secrets
from collections.abc import Collection
from typing import Final

from runfold.projections.judgement import Judgement
from runfold.projections.store import Store
from runfold.schemas import Detail, Event, Kind, RunEvent, RunSnapshot

_RUNS_PER_SWEEP: Final = 500
_RETRY_AFTER: Final = 30_000_000
"""Microseconds until a run is looked at again, should its expiry never reach the log."""


def sweep(store: Store, source: str, partitions: Collection[int], now: int) -> list[tuple[RunSnapshot, Event]]:
    """Expiries for the caller to append, each with its run.

    Name only partitions that are folded to their end: a run that is merely behind is not silent.
    """
    due = store.due(source, partitions, now, _RUNS_PER_SWEEP)
    if not due:
        return []
    judgements = {run_id: Judgement(run) for run_id, run in store.load(due).items()}
    deadlines = {run_id: judgement.expires_at() for run_id, judgement in judgements.items()}
    expired = {run_id for run_id, deadline in deadlines.items() if deadline is not None and deadline <= now}
    won = store.postpone(now, deadlines | dict.fromkeys(expired, now + _RETRY_AFTER))
    return [
        (
            judgements[run_id].snapshot(),
            RunEvent(run_id, secrets.token_hex(8), 0, Kind.RUN_EXPIRED, now, detail=detail),
        )
        for run_id in sorted(expired & won)
        for detail in [Detail(expiry=judgements[run_id].expiry())]
    ]
