"""One trial: start a refund, kill it or strike it with another fault, look, and recover until it ends."""

import multiprocessing.connection
import time
from dataclasses import dataclass, field, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Final

from benchmarks.crashes import participants, patches
from benchmarks.crashes.deployment import TIMEOUT_S, Deployment
from benchmarks.crashes.participants import ProcessTask
from benchmarks.crashes.payments import Payments
from benchmarks.crashes.plans import LOSSES, Case, Fault, Moment, Plan, Step
from benchmarks.crashes.processes import KILLED, exit_statuses, start
from runfold.schemas import State

_MOST_TURNS: Final = 20
_RETRY_WAIT_S: Final = 0.3


@dataclass
class TrialResult:
    plan: Plan
    kills: list[Step] = field(default_factory=list)
    """Those that happened."""
    has_fault: bool = False
    """Whether the plan's did."""
    was_in_flight: bool = False
    """The target still held a request when that fault had struck."""
    was_settled: bool = False
    """By an operator."""
    states: dict[str, str | None] = field(default_factory=dict)
    """Of each run, at the last look."""
    reasons: dict[str, str | None] = field(default_factory=dict)
    completed_unpaid: bool = False
    """At any look."""
    revoked_at: float | None = None
    error: str | None = None


class Trial:
    def __init__(self, deployment: Deployment, payments: Payments, folder: Path, plan: Plan) -> None:
        self._deployment, self._payments, self._plan, self._folder = deployment, payments, plan, folder / plan.order
        self.outcome = TrialResult(plan)
        self._run_ids = [f"{plan.order}-a", f"{plan.order}-b"] if plan.case == Case.RACE else [plan.order]
        self._entered: set[str] = set()
        self._reached: set[Moment] = set()

    def run(self) -> None:
        self._folder.mkdir()
        participants.set_policy(
            self._folder, participants.FORBIDS if self._plan.case == Case.FORBIDDEN else participants.PERMITS
        )
        self._reach(Moment.START)
        self._finish(self._run_ids)
        if not self.outcome.error and self._reach(Moment.ENDED):
            for run_id in (self._add_run(), self._plan.order):
                self._finish([run_id])
        self.outcome.has_fault |= (self._folder / participants.MAIL_FAILED).exists()
        self.outcome.was_settled = (self._folder / participants.SETTLED).exists()

    def _finish(self, pending: list[str]) -> None:
        for _ in range(_MOST_TURNS):
            tasks = [self._task(run_id, pending) for run_id in pending]
            processes = start(participants.work, tasks)
            if self._awaits_flight(processes[0]) and self._reach(Moment.IN_FLIGHT):
                tasks.append(self._task(self._add_run(), []))
                processes += start(participants.work, tasks[-1:])
            statuses = exit_statuses(processes)
            self._note(tasks, statuses)
            if participants.NEEDS_APPROVAL in statuses or (KILLED in statuses and self._plan.case == Case.DECLINED):
                self._approve()
            if participants.TRY_AGAIN in statuses:
                self._pause_or_settle()
            pending = [task.run_id for task, status in zip(tasks, statuses, strict=True) if status != 0]
            if len(self._payments.of(self._plan.order)) > 1:
                self.outcome.error = "It was paid again."
            if not pending or self.outcome.error:
                return
        self.outcome.error = f"It had not ended after {_MOST_TURNS} turns."

    def _add_run(self) -> str:
        self._run_ids = [*self._run_ids, f"{self._plan.order}-again"]
        return self._run_ids[-1]

    def _task(self, run_id: str, pending: list[str]) -> ProcessTask:
        plan, settings, deaths = self._plan, self._deployment.settings, len(self.outcome.kills)
        if settings.kafka:
            settings = settings.model_copy(update={"dir": self._folder / f"{run_id}.{deaths * plan.loses_spool}"})
        kill = plan.kills[deaths] if deaths < len(plan.kills) else None
        rival = next((each for each in pending if each != run_id and plan.case == Case.RACE), None)
        resumes, self._entered = run_id in self._entered, self._entered | {run_id}
        return ProcessTask(plan, settings, self._payments, self._folder, run_id, kill, resumes, rival)

    def _awaits_flight(self, sender: BaseProcess) -> bool:
        """Waits until the target holds a request, if a fault is to strike then.

        Returns False if the sender ends first.
        """
        if self._plan.struck_at != Moment.IN_FLIGHT or Moment.IN_FLIGHT in self._reached:
            return False
        deadline = time.monotonic() + TIMEOUT_S
        while not (self._folder / participants.IN_FLIGHT).exists():
            if multiprocessing.connection.wait([sender.sentinel], 0.05) or time.monotonic() > deadline:
                return False
        return True

    def _reach(self, moment: Moment) -> bool:
        """Notes that the trial got here, and returns whether the plan's fault struck."""
        plan, deployment, is_new = self._plan, self._deployment, moment not in self._reached
        self._reached.add(moment)
        if is_new and plan.fault == Fault.RESTORE and moment == plan.copied_at:
            with deployment.closed():
                deployment.database.copy()
        if not (is_new and moment == plan.struck_at):
            return False
        if plan.fault in LOSSES:
            with deployment.closed():
                if plan.fault == Fault.RESTORE:
                    deployment.database.restore(in_place=plan.is_in_place)
                else:
                    deployment.database.delete()
                deployment.hold_back_folding()
        else:
            patches.step_clock(self._folder)
        self.outcome.has_fault, self.outcome.was_in_flight = True, self._payments.is_holding(plan.order)
        return True

    def _approve(self) -> None:
        plan, task = self._plan, self._task("approver", [])
        grants = plan.case != Case.DECLINED and Moment.DENIED not in self._reached
        self._reach(Moment.ASKED)
        if task.kill == Step.APPROVERS_ANSWER_SAVED:
            self._note([task], exit_statuses(start(participants.approve, [task])))
        else:
            participants.answer(self._deployment.ledger, plan, grants=grants)
        self._reach(Moment.GRANTED if grants else Moment.DENIED)
        if grants and plan.case == Case.WITHDRAWN:
            participants.withdraw(self._deployment.ledger, plan)
            self._reach(Moment.DENIED)

    def _pause_or_settle(self) -> None:
        if self._plan.has_reconcile:
            time.sleep(_RETRY_WAIT_S)
        else:
            task = replace(self._task("operator", []), kill=None)
            self._note([task], exit_statuses(start(participants.operate, [task])))

    def _note(self, tasks: list[ProcessTask], statuses: list[int | None]) -> None:
        # A look just after a fault would fold the log, and use up the time in which the request is in flight.
        is_struck = KILLED in statuses and self._reach(Moment.KILLED)
        if (0 in statuses or KILLED in statuses) and not is_struck:
            self.look()
        for task, status in zip(tasks, statuses, strict=True):
            if status == KILLED and task.kill:
                self.outcome.kills.append(task.kill)
                self._after_kill(task)
            elif status not in (0, participants.NEEDS_APPROVAL, participants.TRY_AGAIN):
                self.outcome.error = "A process hung." if status is None else f"A process exited with {status}."

    def _after_kill(self, task: ProcessTask) -> None:
        if self._plan.case == Case.REVOKED_AFTER_CRASH:
            participants.set_policy(self._folder, participants.FORBIDS)
            self.outcome.revoked_at = time.time()
        if self._plan.is_careless:
            participants.claim_success(self._deployment.ledger, replace(task, run_id=self._run_ids[0]))
            self._deployment.ledger.flush()
            self.look()

    def look(self) -> None:
        """Notes each run's state.

        It reads the view before the payments, which only grow: a payment that is missing now was missing then.
        """
        for run_id in self._run_ids:
            view = self._deployment.view(run_id)
            self.outcome.states[run_id] = view.state if view else None
            self.outcome.reasons[run_id] = view.reason if view else None
            if view and view.state == State.COMPLETED and not self._payments.of(self._plan.order):
                self.outcome.completed_unpaid = True
