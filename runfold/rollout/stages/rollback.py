"""Ends the runs that are in flight on a bundle that was rolled back.

Each step looks at what is left to do, so the whole is safe to repeat after a crash. The bundle is blocked first, so
nothing here races with a new write.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Final

import sqlalchemy as sa

from runfold.ops.errors import ForbiddenError
from runfold.ops.runs import cancel
from runfold.producers.recording.entry import SystemEntry
from runfold.projections.store import tables
from runfold.projections.store.authority_tables import approvals, operations, pins, watchers
from runfold.projections.views.models import RunSummary, View
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.outcomes import IN_FLIGHT
from runfold.rollout.stages.state import RolloutEvent
from runfold.rollout.stages.traffic import await_fold
from runfold.runtime.access import runtime_of
from runfold.schemas import Entry, Reason, State
from runfold.upstreams import Upstreams
from runfold.workflows.authority.approvals import ApprovalConflictError
from runfold.workflows.authority.pins import IS_ATTACHED
from runfold.workflows.authority.store import Phase
from runfold.workflows.guard import Guard, contracts_of
from runfold.workflows.invocation import Invoker

if TYPE_CHECKING:
    from runfold.ledger import Ledger

_BLOCK_CAUSE: Final = "its bundle was stopped"
_UNSETTLED: Final = (Phase.RUNNING, Phase.IN_DOUBT, Phase.UNCONFIRMED, Phase.DUPLICATED)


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
    tool_context, mirrored = runtime_of(rollout_log.ledger).tool_context, None
    while tool_context.is_shared and mirrored != (is_stopped := version in rollout_log.current().stopped):
        (tool_context.authority.block if is_stopped else tool_context.authority.unblock)(
            rollout_log.scope(version), _BLOCK_CAUSE
        )
        mirrored = is_stopped


def finish_rollback(
    rollout_log: RolloutLog, event: RolloutEvent, tools: Iterable[Callable[..., Any]]
) -> RollbackReport:
    state, version = rollout_log.cached(), event.version or ""
    restored = state.name_of(state.releases[-1].version)
    report = RollbackReport(bundle=state.name_of(version), version=version, restored=restored, scripted=event.scripted)
    if state.releases[-1].version in state.stopped:
        report.remaining.append(f"{restored} is killed, so no run starts on it. Revive it, or roll it back too.")
    if not runtime_of(rollout_log.ledger).tool_context.is_shared:
        report.remaining.append("Its runs are in PostgreSQL. Set RUNFOLD_DATABASE_URL, and roll back again.")
        return report
    rollback = Rollback(rollout_log.ledger, rollout_log.scope(version), tools, event.actor, event.reason or "")
    return rollback.end_runs(report)


class Rollback:
    def __init__(
        self, ledger: "Ledger", scope: str, tools: Iterable[Callable[..., Any]], actor: str, reason: str
    ) -> None:
        self._ledger, self._runtime, self._tool_context = ledger, runtime_of(ledger), runtime_of(ledger).tool_context
        self._pinned = sa.select(pins.c.run_id).where(pins.c.scope == scope)
        self._ending = self._pinned.where(~IS_ATTACHED)  # An attached run goes on, with the stable bundle.
        self._tools, self._actor, self._reason = tuple(tools), actor, f"Its bundle was rolled back. {reason}"

    def end_runs(self, report: RollbackReport) -> RollbackReport:
        """Cancels the runs and their jobs, denies their approvals, and reconciles their writes, into the report."""
        if behind := await_fold(self._runtime):
            report.remaining.append(f"No run was cancelled, since one that has ended may not read so yet. {behind}")
        runs, jobs = tables.runs.c, tables.objects.c
        may_go_on = runs.state.in_(IN_FLIGHT) | (runs.reason == Reason.EXPIRED)  # An expiry is void if it does.
        unended = self._ids(sa.select(runs.run_id).where(runs.run_id.in_(self._ending), may_go_on))
        for run_id in () if behind else unended:  # Before a denial or a receipt can change how they read.
            self._ledger.cancel(run_id, self._reason, actor=self._actor)
            report.cancelled_runs.append(run_id)
        self._deny_approvals(report)
        for run_id in self._ids(sa.select(jobs.run_id).where(jobs.running, jobs.run_id.in_(self._ending))):
            self._cancel_jobs(run_id, report)
        self._reconcile(report)
        self._runtime.make_durable("The rollback holds, but telling its runs")
        return report

    def _ids(self, query: sa.Select[Any]) -> list[str]:
        return sorted({row[0] for row in self._rows(query)})

    def _rows(self, query: sa.Select[Any]) -> Sequence[sa.Row[Any]]:
        with self._tool_context.authority.transaction() as (db, _):
            return db.execute(query).all()

    def _deny_approvals(self, report: RollbackReport) -> None:
        """Denies the runs' approvals, except any that a run on another bundle waits for too."""
        met = sa.select(watchers.c.run_id).where(watchers.c.subject_id == approvals.c.id)
        ours, others = watchers.c.run_id.in_(self._ending), watchers.c.run_id.not_in(self._ending)
        live = sa.select(approvals.c.id).where(approvals.c.state.in_(["open", "granted", "expired"]))
        for approval_id in self._ids(live.where(met.where(ours).exists(), ~met.where(others).exists())):
            for decide in (self._ledger.approvals.deny, self._ledger.approvals.revoke):
                with contextlib.suppress(ApprovalConflictError):
                    decide(approval_id, actor=self._actor, reason=self._reason)
                    report.denied_approvals.append(approval_id)
                    break

    def _cancel_jobs(self, run_id: str, report: RollbackReport) -> None:
        try:
            _, jobs = cancel(
                self._runtime, run_id, actor=self._actor, reason=self._reason, upstreams=Upstreams.from_environment()
            )
        except ForbiddenError as error:
            report.remaining.append(str(error))
            return
        for job in jobs:
            if job.state == State.CANCELLED:
                report.cancelled_jobs.append(job.object_id)
            elif job.state is None:
                report.remaining.append(f"The job {job.object_id} of {run_id} may still be running. {job.problem}")

    def _reconcile(self, report: RollbackReport) -> None:
        """Reconciles the runs' unsettled writes.

        A run that still counts a write as in doubt is told of it again, even if the database has settled it.
        """
        runs = tables.runs.c
        met = sa.select(watchers.c.run_id, operations.c.id).join(operations, operations.c.id == watchers.c.subject_id)
        unsettled = self._rows(met.where(watchers.c.run_id.in_(self._pinned), operations.c.state.in_(_UNSETTLED)))
        untold = self._ids(sa.select(runs.run_id).where(runs.run_id.in_(self._pinned), runs.in_doubt > 0))
        for run_id in sorted({*untold, *(row.run_id for row in unsettled)}):
            if run := self._runtime.queries.summary(run_id):
                Guard(self._system_entry(run), self._tools, Invoker()).reconcile()
        given = contracts_of(self._tools)
        for operation in map(self._ledger.operations.get, sorted({row.id for row in unsettled})):
            if operation.state not in _UNSETTLED:
                report.settled_operations[operation.id] = operation.state
                continue
            if operation.state == Phase.DUPLICATED:
                settle = f"runfold operations settle {operation.id} done --external-id KEPT"
                report.remaining.append(
                    f"The operation {operation.id} is duplicated. Undo all effects but one, then: {settle}"
                )
                continue
            remedy = (
                f"It may land until {operation.settles_at:%Y-%m-%d %H:%M:%S} UTC. Roll back again after that"
                if operation.tool in given
                else f"Roll back again with the tool {operation.tool}"
            )
            report.remaining.append(
                f"The operation {operation.id} is {operation.state}. {remedy}, or use: runfold operations settle"
            )

    def _system_entry(self, run: RunSummary) -> SystemEntry:
        """Returns an entry for runfold's own writes.

        To enter the run would make this its latest entry, and so hide how the application's ended.
        """
        capture = "full" if self._tool_context.runtime.allows_content(run.run_id) else "metadata"
        entry = Entry(workflow=run.workflow or "", tenant=run.tenant, consequential=run.consequential, capture=capture)
        return SystemEntry(self._runtime, run.run_id, entry)
