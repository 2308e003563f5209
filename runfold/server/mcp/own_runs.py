"""Chooses the run of a tool call that names none.

It gets a new run, unless it repeats a call that waits. In a new run, a repeat would leave the first one waiting for
ever, and would ask again for an approval that was just denied.
"""

import hashlib
import json
import uuid
from typing import Final

import sqlalchemy as sa

from runfold.producers.recording.headers import RunHeaders
from runfold.projections.store.authority_tables import approvals, operations, watchers
from runfold.runtime.runtime import Runtime
from runfold.workflows.authority.store import Phase

_UNSETTLED: Final = (Phase.RUNNING, Phase.IN_DOUBT, Phase.UNCONFIRMED)
_LAST_WORDS: Final = ("approval_denied", "blocked")


class OwnRuns:
    """The runs that the gateway makes for one caller. Their ids begin alike."""

    def __init__(self, runtime: Runtime, principal: str | None, tenant: str | None, headers: RunHeaders) -> None:
        caller = json.dumps([principal, tenant, headers.workflow, headers.session, headers.user])
        self._runtime, self._prefix = runtime, f"mcp-{hashlib.sha256(caller.encode()).hexdigest()[:8]}-"

    def new(self) -> str:
        return self._prefix + uuid.uuid4().hex

    def waiting_for(self, operation_id: str, digest: str) -> str | None:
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
        self._runtime.refresh()
        view = self._runtime.queries.view(run_id)
        return view is not None and any(use.error and use.error.code in _LAST_WORDS for use in view.tools)
