"""Marks runs for a look by a resuming process, in the transaction that stores what may be a cause."""

from collections.abc import Collection, Iterable, Mapping
from typing import Final

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.facts import Fact, StreamFacts
from runfold.projections.store.clock import time_in
from runfold.projections.store.database import Database, among, storable
from runfold.projections.store.resumption_tables import resumptions
from runfold.projections.store.tables import runs
from runfold.schemas import Access, Kind, RunSnapshot, State
from runfold.schemas.vocabulary import SUSPENDING

GRACE_S: Final = 0.25
"""An application that decides and then enters the run itself has this long to be seen there."""

SHUTDOWN_ERRORS: Final = ("Terminated", "LedgerClosedError")
"""What an entry raises when its process is told to end."""

_LAG: Final = 3_600_000_000
"""Microseconds. A hint for older events bears their time, so that a log that is folded again wakes no old run."""

_CUTTING_SHORT: Final = (*SHUTDOWN_ERRORS, "unavailable", "retryable", "interrupted")


def may_hold_cause(streams: Iterable[StreamFacts]) -> bool:
    """Returns whether these new facts of a run may give its handler something to do."""
    return any(_may_be_cause(stream.id, fact) for stream in streams for fact in stream.facts)


def may_leave_untold(evidence: Evidence, snapshot: RunSnapshot, before: RunSnapshot | None) -> bool:
    """Returns whether a run with a write has gone wrong, so that the model may not have answered the result."""
    has_gone_wrong = snapshot.state == State.FAILED or snapshot.bad_calls > (before.bad_calls if before else 0)
    return has_gone_wrong and (
        evidence.history.uses.has_write or any(use.proposal.access == Access.WRITE for use in evidence.uses)
    )


def _may_be_cause(stream_id: str, fact: Fact) -> bool:
    kind, detail = fact.kind, fact.detail
    if detail.closing is not None and kind != Kind.CALL_CLOSED:
        return detail.closing.how in SUSPENDING or detail.closing.error_type in _CUTTING_SHORT
    if kind in (Kind.TOOL_RECEIPT, Kind.TOOL_CONFIRMED, Kind.CALL_CLOSED):
        return "." not in stream_id  # It came from outside the run's entries: a settlement, or a follower's poll.
    if detail.entry is not None:
        return bool(detail.entry.causes)  # A restored database may lack the row of a handler that is at work.
    return kind in (Kind.APPROVAL_DECIDED, Kind.RUN_EXPIRED, Kind.RELEASED)


def hint_folded(database: Database, connection: sa.Connection, folded: Mapping[str, tuple[str, int]]) -> None:
    """Marks the runs of a batch. Each is given with its workflow and the time of its latest event."""
    due_at = connection.execute(sa.select(time_in(database, GRACE_S))).scalar_one()
    rows = [
        {"run_id": run_id, "workflow": storable(workflow), "due_at": min(due_at, at + _LAG)}
        for run_id, (workflow, at) in sorted(folded.items())
    ]
    connection.execute(_counted(database.insert(resumptions)), rows)


def hint(database: Database, connection: sa.Connection, run_ids: Collection[str]) -> None:
    """Marks those of the runs that have been folded. Any other is marked when it is."""
    known = sa.select(runs.c.run_id, runs.c.workflow, time_in(database, GRACE_S)).order_by(runs.c.run_id)
    known = known.where(among(connection, runs.c.run_id, run_ids), runs.c.workflow.is_not(None))
    connection.execute(_counted(database.insert(resumptions).from_select(["run_id", "workflow", "due_at"], known)))


def copy_hints(database: Database, connection: sa.Connection, fresh: sa.Connection, run_ids: Collection[str]) -> None:
    """Takes over the marks that a rebuild's own fold has made for these runs."""
    marked = fresh.execute(sa.select(*resumptions.c["run_id", "workflow", "due_at"]).order_by("run_id"))
    if rows := [row._asdict() for row in marked if row.run_id in run_ids]:
        connection.execute(_counted(database.insert(resumptions)), rows)


def _counted(insert: postgresql.Insert | sqlite.Insert) -> sa.Insert:
    again = {"due_at": insert.excluded.due_at, "hints": resumptions.c.hints + 1}
    return insert.on_conflict_do_update(index_elements=["run_id"], set_=again)
