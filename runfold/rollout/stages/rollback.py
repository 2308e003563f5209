"""Ends the runs that are in flight on a bundle that was rolled back.

Each step looks at what is left to do, so the whole is safe to repeat after a crash. The bundle is blocked first, so
nothing here races with a new write.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Final

import sqlalchemy as sa

from runfold.ops.errors import ForbiddenError
from runfold.ops.runs import cancel
from runfold.producers.recording.entry import SystemEntry
from runfold.projections.store import tables
from runfold.projections.store.authority_tables import approvals, operations, pins, watchers
from runfold.projections.views.models import View
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.outcomes import IN_FLIGHT
from runfold.rollout.stages.state import RolloutEvent
from runfold.rollout.stages.traffic import await_fold
from runfold.schemas import Entry, Reason, State
from runfold.upstreams import Upstreams
from runfold.workflows.authority.approvals import ApprovalConflictError
from runfold.workflows.authority.pins import IS_ATTACHED
from runfold.workflows.authority.store import Phase
from runfold.workflows.guard import Guard, contracts_of
from runfold.workflows.invocation import Invoker

_UNSETTLED: Final = (Phase.RUNNING, Phase.IN_DOUBT, Phase.UNCONFIRMED, Phase.DUPLICATED)
_runs, _jobs = tables.runs.c, tables.objects.c


class RollbackReport(View):
    """What one attempt at a rollback did."""

    bundle: str
    version: str
    restored: str
    """The bundle that new runs get."""
    scripted: bool
    cancelled_runs: list[str] = []
    cancelled_jobs: list[str] = []
    denied_approvals: list[str] = []
    settled_operations: dict[str, str] = {}
    """confirmed or absent, by id."""
    remaining: list[str] = []
    """What is not finished, each with its remedy. Roll back again once that is seen to."""


def mirror(rollout_log: RolloutLog, version: str) -> None:
    """Makes the database's block agree with the log.

    The block stops writes at once, where the log takes a second. Whoever changes it last has read the log's last
    word, so rivals cannot leave the two apart.
    """
    context, scope, mirrored = rollout_log.runtime.tool_context, rollout_log.scope(version), None
    while context.is_shared and mirrored != (is_stopped := version in rollout_log.current().stopped):
        (context.authority.block if is_stopped else context.authority.unblock)(scope, "its bundle was stopped")
        mirrored = is_stopped


class Rollback:
    def __init__(self, rollout_log: RolloutLog, event: RolloutEvent, tools: Iterable[Callable[..., Any]]) -> None:
        self._ledger, self._runtime, self._tools = rollout_log.ledger, rollout_log.runtime, tuple(tools)
        self._actor, self._reason = event.actor, f"Its bundle was rolled back. {event.reason or ''}"
        state, version = rollout_log.cached(), event.version or ""
        self._pinned = sa.select(pins.c.run_id).where(pins.c.scope == rollout_log.scope(version))
        self._ending = self._pinned.where(~IS_ATTACHED)  # An attached run goes on, with the stable bundle.
        name, restored = state.name_of(version), state.name_of(state.releases[-1].version)
        self._report = RollbackReport(bundle=name, version=version, restored=restored, scripted=event.scripted)
        self._remains = self._report.remaining.append
        if state.releases[-1].version in state.stopped:
            self._remains(f"{restored} is killed, so no run starts on it. Revive it, or roll it back too.")

    def finish(self) -> RollbackReport:
        """Cancels the runs and their jobs, denies their approvals, and reconciles their writes."""
        if not self._runtime.tool_context.is_shared:
            self._remains("Its runs are in PostgreSQL. Set RUNFOLD_DATABASE_URL, and roll back again.")
            return self._report
        if behind := await_fold(self._runtime):
            self._remains(f"No run was cancelled, since one that has ended may not read so yet. {behind}")
        may_go_on = _runs.state.in_(IN_FLIGHT) | (_runs.reason == Reason.EXPIRED)  # An expiry is void if it does.
        unended = self._ids(sa.select(_runs.run_id).where(_runs.run_id.in_(self._ending), may_go_on))
        for run_id in () if behind else unended:  # Before a denial or a receipt can change how they read.
            self._ledger.cancel(run_id, self._reason, actor=self._actor)
            self._report.cancelled_runs.append(run_id)
        self._deny_approvals()
        for run_id in self._ids(sa.select(_jobs.run_id).where(_jobs.running, _jobs.run_id.in_(self._ending))):
            self._cancel_jobs(run_id)
        self._reconcile()
        self._runtime.make_durable("The rollback holds, but telling its runs")
        return self._report

    def _ids(self, query: sa.Select[Any]) -> list[str]:
        with self._runtime.tool_context.authority.transaction() as (db, _):
            return sorted(set(db.scalars(query)))

    def _deny_approvals(self) -> None:
        """Denies the runs' approvals, except any that a run on another bundle waits for too."""
        met = sa.select(watchers.c.run_id).where(watchers.c.subject_id == approvals.c.id)
        ours, others = watchers.c.run_id.in_(self._ending), watchers.c.run_id.not_in(self._ending)
        live = sa.select(approvals.c.id).where(approvals.c.state.in_(["open", "granted", "expired"]))
        for approval_id in self._ids(live.where(met.where(ours).exists(), ~met.where(others).exists())):
            for decide in (self._ledger.approvals.deny, self._ledger.approvals.revoke):
                with contextlib.suppress(ApprovalConflictError):
                    decide(approval_id, actor=self._actor, reason=self._reason)
                    self._report.denied_approvals.append(approval_id)
                    break

    def _cancel_jobs(self, run_id: str) -> None:
        try:
            upstreams = Upstreams.from_environment()
            for job in cancel(self._runtime, run_id, actor=self._actor, reason=self._reason, upstreams=upstreams)[1]:
                if job.state == State.CANCELLED:
                    self._report.cancelled_jobs.append(job.object_id)
                elif job.state is None:
                    self._remains(f"The job {job.object_id} of {run_id} may still be running. {job.problem}")
        except ForbiddenError as error:
            self._remains(str(error))

    def _reconcile(self) -> None:
        """Reconciles the unsettled writes. A run that counts one as in doubt is told again, even if it is settled."""
        met = sa.select(watchers.c.run_id).join(operations, operations.c.id == watchers.c.subject_id)
        met = met.where(watchers.c.run_id.in_(self._pinned), operations.c.state.in_(_UNSETTLED))
        unsettled = self._ids(met.with_only_columns(operations.c.id))
        untold = self._ids(sa.select(_runs.run_id).where(_runs.run_id.in_(self._pinned), _runs.in_doubt > 0))
        for run in filter(None, map(self._runtime.queries.summary, sorted({*untold, *self._ids(met)}))):
            # To enter the run would make this its latest entry, and so hide how the application's ended.
            kept = "full" if self._runtime.tool_context.runtime.allows_content(run.run_id) else "metadata"
            entry = Entry(workflow=run.workflow or "", tenant=run.tenant, consequential=run.consequential, capture=kept)
            Guard(SystemEntry(self._runtime, run.run_id, entry), self._tools, Invoker()).reconcile()
        for each in map(self._ledger.operations.get, unsettled):
            said, settle = f"The operation {each.id} is {each.state}.", "runfold operations settle"
            if each.state not in _UNSETTLED:
                self._report.settled_operations[each.id] = each.state
            elif each.state == Phase.DUPLICATED:
                self._remains(f"{said} Undo all effects but one, then: {settle} {each.id} done --external-id KEPT")
            elif each.tool in contracts_of(self._tools):
                until = f"{each.settles_at:%Y-%m-%d %H:%M:%S} UTC"
                self._remains(f"{said} It may land until {until}. Roll back again after that, or use: {settle}")
            else:
                self._remains(f"{said} Roll back again with the tool {each.tool}, or use: {settle}")
