"""Reads a leased run, and says what its handler should be called for, or when to look again."""

import functools
import threading
import time
from dataclasses import dataclass, field
from typing import Final

import sqlalchemy as sa

from runfold.handlers.causes import Pending, is_ended_for_good, pending_in
from runfold.handlers.handler import Handler
from runfold.handlers.writers import writers_of
from runfold.log.records import LogError
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.authority_tables import approvals, blocks, decisions_in, pins, settlements, watchers
from runfold.projections.store.tables import runs
from runfold.projections.store.writer import Store
from runfold.runtime.runtime import Runtime
from runfold.schemas import Reason
from runfold.schemas.causes import CauseKind
from runfold.schemas.vocabulary import NOT_RUN
from runfold.workflows.authority.approval_records import announce_decisions
from runfold.workflows.authority.deadlines import Deadlines
from runfold.workflows.authority.operations import announce_settlements
from runfold.workflows.authority.pins import Pin
from runfold.workflows.authority.store import Phase
from runfold.workflows.guard import contracts_of

_BLOCKED_S: Final = 30.0
_BUSY_S: Final = 0.25, 5.0
"""The least and the most until a run with a live writer is looked at again. It grows with that writer's stay."""
_FOLD_POLL_S: Final = 0.02
_MAX_ANCESTORS: Final = 64
_FOR_GOOD: Final = (Reason.OWNER_CANCELLED, "forgotten", "imported")


@dataclass(frozen=True)
class Finding:
    """With neither `due` nor `look_in`, the run needs nothing more."""

    look_in: float | None = None
    due: list[Pending] = field(default_factory=list)
    status: RunStatus | None = None
    takes_over: bool = False
    ancestors: tuple[str, ...] = ()
    """The runs that it was begun inside, the outermost first."""


class Inspector:
    def __init__(self, runtime: Runtime, stopping: threading.Event) -> None:
        self._runtime, self._store, self._stopping = runtime, Store(runtime.database), stopping
        self._log = runtime.backend.offset_log()

    def close(self) -> None:
        self._log.close()

    def inspect(self, run_id: str, handler: Handler, since: int) -> Finding:
        status = self.current_status(run_id)
        if status and self._tell_what_is_untold(status):
            status = self.current_status(run_id)
        if status is None or is_ended_for_good(status):
            return Finding()
        writers = writers_of(status, self._runtime.settings.dir)
        pending = [each for each in pending_in(status.evidence, writers.dead) if each.at >= since]
        if not pending:
            return Finding()
        if writers.is_any_alive:
            stay = time.time() - status.evidence.entry_states[-1].stream.first_at / 1e6
            return Finding(min(max(stay / 10, _BUSY_S[0]), _BUSY_S[1]))
        ancestors = self._ancestors(run_id)
        if (blocked := self._blocked(run_id, ancestors, pending)) is not None:
            return blocked
        waits = [(self._wait_for(each, handler), each) for each in pending]
        if due := [each for wait, each in waits if wait is not None and wait <= 0]:
            return Finding(None, due, status, bool(writers.dead), ancestors)
        return Finding(min((wait for wait, _ in waits if wait is not None), default=None))

    def current_status(self, run_id: str) -> RunStatus | None:
        """Returns the run with all that the log holds now, or None if nobody has entered it."""
        self._catch_up(run_id)
        run = self._store.load([run_id])[run_id]
        return status if run.streams and (status := RunStatus(run)).evidence.entries else None

    def _catch_up(self, run_id: str) -> None:
        """Waits for the fold. One that lags may show a cause, and not yet the entry that has dealt with it."""
        runtime = self._runtime
        runtime.refresh()
        if not runtime.settings.kafka:
            return
        deadline, spool = time.monotonic() + runtime.settings.log_timeout, runtime.backend.log
        waiting, cause = runtime.backend.undelivered(spool.end() if spool.file.path.exists() else 0, deadline)
        if waiting:
            raise LogError(f"This machine's spool may hold events of it. {cause}")
        source, partition, end = self._log.place_of(run_id.encode())
        while (at := self._store.progress(source).get(partition)) is None or at[0].offset < end:
            if time.monotonic() > deadline or self._stopping.wait(_FOLD_POLL_S):
                raise LogError(f"Partition {partition} of {source} is not folded to its end. Is a worker running?")

    def _tell_what_is_untold(self, status: RunStatus) -> bool:
        """Appends the decisions and settlements whose authors died before they did. Returns whether there were any."""
        context, run_id = self._runtime.tool_context, status.run.run_id
        uses = (use for use in status.evidence.uses if use.standing and use.status in NOT_RUN)
        states = {use.approval.id: use.approval.state for use in uses if use.approval}
        met = sa.select(watchers.c.subject_id).filter_by(run_id=run_id)
        untold = sa.select(settlements.c.operation_id).where(
            settlements.c.operation_id.in_(met), ~settlements.c.is_told
        )
        with self._runtime.database.reading() as db:
            rows = db.execute(approvals.select().where(approvals.c.id.in_(states), approvals.c.state != "open")).all()
            operation_ids = set(db.scalars(untold))
        decided = [row for row in rows if decisions_in(row)[-1].approval.state != states[row.id]]
        for row in decided:
            announce_decisions(context, row, [run_id])
        for operation_id in sorted(operation_ids):
            announce_settlements(context, operation_id)
        return bool(decided or operation_ids)

    def _ancestors(self, run_id: str) -> tuple[str, ...]:
        line = [run_id]
        with self._runtime.database.reading() as db:
            parent_of = functools.partial(
                db.scalar, sa.select(runs.c.parent_run_id).filter_by(run_id=sa.bindparam("id"))
            )
            while len(line) <= _MAX_ANCESTORS and (parent := parent_of({"id": line[-1]})) and parent not in line:
                line.append(parent)
        return tuple(reversed(line[1:]))

    def _blocked(self, run_id: str, ancestors: tuple[str, ...], pending: list[Pending]) -> Finding | None:
        """Returns what to do if the run is read-only, killed or blocked. A block that can be lifted only holds it."""
        entry = pending[-1].entry
        scopes = [f"run:{each}" for each in (run_id, *ancestors)]
        scopes += [f"tenant:{entry.tenant}", f"workflow:{entry.workflow}", *(f"tool:{each.tool}" for each in pending)]
        cancelled = sa.select(runs.c.run_id).where(
            runs.c.run_id.in_(ancestors), runs.c.reason == Reason.OWNER_CANCELLED
        )
        with self._runtime.database.reading() as db:
            row = db.execute(pins.select().filter_by(run_id=run_id)).first()
            pin = Pin(*row) if row else None
            found = db.execute(blocks.select().where(blocks.c.scope.in_([*scopes, pin.scope if pin else ""]))).all()
            if (pin and pin.read_only and not pin.is_attached) or (ancestors and db.scalar(cancelled.limit(1))):
                return Finding()
        if pin and pin.is_attached:  # It goes on under the stable bundle, in a process that has the rollout attached.
            if any(each.frees(pin) for each in self._runtime.attached.values()):
                found = [each for each in found if each.scope != pin.scope]
            elif pin.read_only:
                return Finding(_BLOCKED_S)
            pin = None
        if any(each.cause in _FOR_GOOD or (pin and each.scope == pin.scope) for each in found):
            return Finding()
        return Finding(_BLOCKED_S) if found else None

    def _wait_for(self, pending: Pending, handler: Handler) -> float | None:
        """Returns the seconds until the cause is due, or None if only an operator can move it on."""
        if pending.cause.kind != CauseKind.WRITE_UNSETTLED or pending.tool is None:
            return 0
        now, row = self._runtime.tool_context.authority.operation(pending.cause.id)
        if row is None or row.state not in (Phase.RUNNING, Phase.IN_DOUBT):
            return 0
        contract = contracts_of(handler.tools, self._runtime.tool_context).get(pending.tool)
        return None if contract and contract.reconcile is None else Deadlines(row, now).to_settle
