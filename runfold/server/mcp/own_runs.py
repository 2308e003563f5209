"""Chooses the run of a tool call that names none.

It gets a new run, unless it repeats a call that waits. In a new run, a repeat would leave the first one waiting for
ever, and would ask again for an approval that was just denied.
"""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterator
from typing import Final

import sqlalchemy as sa

from runfold.log.records import LogError
from runfold.producers.recording.headers import RunHeaders
from runfold.projections.store.authority_tables import approvals, operations, watchers
from runfold.projections.store.conversation_tables import leases
from runfold.projections.store.database import DatabaseError
from runfold.schemas import Detail
from runfold.server.mcp.recent_calls import RecentCalls, events_to_end
from runfold.workflows.authority.store import Phase

_UNSETTLED: Final = (Phase.RUNNING, Phase.IN_DOUBT, Phase.UNCONFIRMED)
_LAST_WORDS: Final = ("approval_denied", "approval_expired", "blocked")
_RESERVED_US: Final = 600_000_000
"""How long the run of a call whose gateway died stays reserved for its repeats."""


class OwnRuns:
    """The runs that the gateway makes for one caller. Their ids begin alike."""

    def __init__(self, recent: RecentCalls, principal: str | None, tenant: str | None, headers: RunHeaders) -> None:
        caller = json.dumps([principal, tenant, headers.workflow, headers.session, headers.user])
        self._recent, self._runtime = recent, recent.runtime
        self._prefix = f"mcp-{hashlib.sha256(caller.encode()).hexdigest()[:8]}-"

    def new(self) -> str:
        return self._prefix + uuid.uuid4().hex

    @contextlib.contextmanager
    def for_call(self, operation_id: str, digest: str) -> Iterator[str]:
        """Yields the call's run. A new one is reserved while the call lasts, so its twin on any replica shares it."""
        authority, new = self._runtime.tool_context.authority, self.new()
        key = hashlib.sha256(json.dumps([self._prefix, operation_id, digest]).encode()).hexdigest()
        with authority.transaction(writes=True, synced=False) as (db, now):
            db.execute(leases.delete().where(leases.c.run == key, leases.c.held_until < now))
            insert = authority.database.insert(leases).values(
                run=key, entry_id="", holder=new, held_until=now + _RESERVED_US
            )
            unless_held = insert.on_conflict_do_update(index_elements=["run"], set_={"entry_id": ""})
            reserved: str = db.execute(unless_held.returning(leases.c.holder)).scalar_one()
        try:
            yield self._waiting_for(operation_id, digest) or reserved  # Asked second: a twin may have just ended.
        finally:
            with contextlib.suppress(DatabaseError), authority.transaction(writes=True, synced=False) as (db, _):
                db.execute(leases.delete().filter_by(run=key, holder=reserved))

    def _waiting_for(self, operation_id: str, digest: str) -> str | None:
        """Returns the run in which the same call waits for an approval or is in doubt, or has yet to hear a denial."""
        same = {"digest": digest}
        latest = approvals.select().filter_by(operation_id=operation_id, **same).order_by(approvals.c.ordinal.desc())
        with self._runtime.tool_context.authority.transaction() as (db, _):
            operation = db.execute(operations.select().filter_by(id=operation_id, **same)).first()
            approval = db.execute(latest.limit(1)).first()
            if operation is not None and operation.state in _UNSETTLED:
                subject_id = operation.id
            elif approval is not None and approval.state != "spent":
                subject_id = approval.id
            else:
                return None
            own = sa.select(watchers.c.run_id).where(watchers.c.run_id.startswith(self._prefix))
            run_ids: list[str] = sorted(db.scalars(own.filter_by(subject_id=subject_id)))
        return next((each for each in run_ids if not self._is_over(each)), None)

    def _is_over(self, run_id: str) -> bool:
        """Asks the log before the view, so that it needs no worker and misses nothing that is folded meanwhile."""
        with contextlib.suppress(LogError):
            unfolded = events_to_end(self._runtime, run_id, lambda: self._recent.of(run_id).reader)
            closings = [(event.detail or Detail()).closing for event in unfolded]
            if any(each and each.error_type in _LAST_WORDS for each in closings):
                return True
        self._runtime.refresh()
        view = self._runtime.queries.view(run_id)
        return view is not None and any(use.error and use.error.code in _LAST_WORDS for use in view.tools)
