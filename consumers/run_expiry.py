"""Finds the runs whose writer has died, and approvals that nobody decided on or spent in time.

The clock lives here, and reaches the fold only as an event.
"""

import secrets
from collections.abc import Collection
from typing import Final

from runfold.log.records import EventBatch, RunKey, batch_of
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.authority_tables import ApprovalDecision, decisions_in, expire, expiry_of
from runfold.projections.store.clock import now_in
from runfold.projections.store.database import Database
from runfold.projections.store.writer import Store
from runfold.schemas import Approval, Detail, Event, Kind, RunEvent, RunSnapshot

_RUNS_PER_SWEEP: Final = 500
_RETRY_AFTER: Final = 30_000_000
"""Microseconds until a run is looked at again, should its expiry never reach the log."""


def sweep(store: Store, source: str, partitions: Collection[int], now: int) -> list[tuple[RunSnapshot, Event]]:
    """Returns expiries for the caller to append, each with its run.

    Name only partitions that are folded to their end: a run that is merely behind is not silent.
    """
    due = store.due(source, partitions, now, _RUNS_PER_SWEEP)
    if not due:
        return []
    statuses = {run_id: RunStatus(run) for run_id, run in store.load(due).items()}
    next_looks, events = {}, {}
    for run_id, status in statuses.items():
        events[run_id], next_looks[run_id] = _look_at(store.database, status, now)
    won = store.postpone(now, next_looks)
    return [(statuses[run_id].snapshot(), event) for run_id in sorted(won) for event in events[run_id]]


def expiry_batches(expiries: list[tuple[RunSnapshot, Event]]) -> list[EventBatch]:
    """Returns what `sweep` found, in the form that a log takes."""
    return [batch_of(RunKey(run.run_id, run.workflow, run.tenant), [event]) for run, event in expiries]


def _look_at(database: Database, status: RunStatus, now: int) -> tuple[list[Event], int | None]:
    """Returns the events that are due, and when to look again."""
    run_id, retry_at = status.run.run_id, now + _RETRY_AFTER
    events: list[Event] = []
    looks = []
    if (deadline := status.silent_at()) is not None:
        looks.append(deadline if deadline > now else retry_at)
        if deadline <= now:
            detail = Detail(expiry=status.expiry())
            events.append(RunEvent(run_id, secrets.token_hex(8), 0, Kind.RUN_EXPIRED, now, detail=detail))
    for grant, expires_at in status.unspent_grants():
        if expires_at > now:
            looks.append(expires_at)
        elif end := _end_of(database, grant, now):
            looks.append(retry_at)
            if end.approval.state not in ("granted", "open"):
                detail = Detail(approval=end.approval)
                events.append(
                    RunEvent(run_id, end.stream_id, 0, Kind.APPROVAL_DECIDED, end.at, end.reason, detail=detail)
                )
    return events, min(looks, default=None)


def _end_of(database: Database, grant: Approval, now: int) -> ApprovalDecision | None:
    """Returns the latest decision on an overdue approval, or None if another run has spent it.

    The approval's row has the last word, by the clock that set its expiry. Without a row nothing can spend it.
    """
    with database.transaction(writes=True) as db:
        if not database.is_sqlite:
            now = now_in(db)
        row = expire(db, grant.id, now)
    if row is not None and row.state == grant.state == "open" and row.expires_at is not None:
        return ApprovalDecision(grant, now, None)  # By the database's clock it has a moment left.
    if row is None or row.state == "open":
        return expiry_of(grant)
    return None if row.state == "spent" else decisions_in(row)[-1]
