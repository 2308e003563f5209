"""One trial: begin a run, play the customer, the approver and the operator, and watch until the run has ended."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from benchmarks.crashes.deployment import Deployment
from benchmarks.crashes.plans import SETTLE_S
from benchmarks.crashes.processes import KILLED, exit_statuses, start
from benchmarks.crashes.resuming import application
from benchmarks.crashes.resuming.application import Task
from benchmarks.crashes.resuming.journal import Act, Role
from benchmarks.crashes.resuming.plans import PAYING, Case, Plan
from benchmarks.crashes.resuming.resumers import Resumers
from runfold.runtime.access import runtime_of
from runfold.schemas import Reason, State
from runfold.workflows import WorkflowError

_LOOK_S: Final = 0.25
_OUTAGE_S: Final = 2.0
_CANCELLED_FOR_S: Final = 2.0


@dataclass
class TrialResult:
    plan: Plan
    state: str | None = None
    """At the last look."""
    reason: str | None = None
    completed_unpaid: bool = False
    """At any look."""
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        """Returns whether the run has the end that its case calls for. One that only expired has not."""
        if self.plan.case in PAYING:
            return self.state == State.COMPLETED
        if self.plan.case == Case.CANCELLED:
            return self.state == State.CANCELLED
        return (self.state, self.reason) == (State.INCOMPLETE, Reason.WRITE_DENIED)


class Trial:
    def __init__(self, deployment: Deployment, resumers: Resumers, task: Task) -> None:
        self._deployment, self._resumers, self._task = deployment, resumers, task
        self._plan, self._journal, self.outcome = task.plan, task.journal, TrialResult(task.plan)
        self._is_decided, self._has_asked = task.plan.case == Case.UNDECIDED, False

    def run(self, patience: float) -> None:
        """Plays the trial. It stops watching `patience` seconds after its own last act, or any process's in the run."""
        plan = self._plan
        self._in_a_process(application.begin, loses_spool=plan.loses_spool)
        while not self.outcome.error:
            self.look()
            if self.outcome.has_ended and (self._has_asked or not plan.news_at) and not self._is_handler_at_work():
                return
            if self.outcome.reason == Reason.APPROVAL_OPEN and not self._is_decided:
                self._answer()
            elif self.outcome.reason == Reason.EFFECT_IN_DOUBT and not plan.has_reconcile:
                with contextlib.suppress(WorkflowError):  # It may still land, or has changed.
                    self._settle()
            if not self._has_asked and self._journal.notes(plan.order, Act.AWAITS_NEWS):
                self._ask_for_news()
            if time.monotonic() > self._journal.notes(plan.order)[-1].at + patience:
                return
            time.sleep(_LOOK_S)

    def _is_handler_at_work(self) -> bool:
        """Returns whether the last handler has neither returned nor lost its process."""
        notes = self._journal.notes(self._plan.order, role=Role.HANDLER)
        if not notes or notes[-1].act in (Act.ENDED, Act.RAISED):
            return False
        return all(each.pid != notes[-1].pid for each in self._journal.notes(act=Act.KILLED))

    def _in_a_process(self, work: Callable[[Task], None], *, loses_spool: bool = False) -> None:
        """On Kafka, the process has a machine that then goes for good, or shares that of a resuming process."""
        task = self._task
        if task.settings.kafka:
            folder = task.settings.dir / (f"lost-{time.monotonic_ns()}" if loses_spool else "machine-0")
            task = replace(task, settings=task.settings.model_copy(update={"dir": folder}))
        (status,) = exit_statuses(start(work, [task]))
        if status not in (0, KILLED):
            self.outcome.error = "A process hung." if status is None else f"A process exited with {status}."

    def _ask_for_news(self) -> None:
        self._has_asked = True
        self._in_a_process(application.ask_for_news)

    def _answer(self) -> None:
        plan, ledger, self._is_decided = self._plan, self._deployment.ledger, True
        if plan.news_before:
            self._ask_for_news()
        if plan.case == Case.CANCELLED:
            ledger.cancel(plan.order, "The customer withdrew.", actor="ann")
            ledger.flush()
            self._journal.note(plan.order, Role.HARNESS, Act.CANCELLED)
        with self._resumers.down(plan.order) if plan.has_outage else contextlib.nullcontext():
            if plan.decider_dies:
                self._in_a_process(application.decide_and_die, loses_spool=True)
            else:
                application.decide(ledger, plan, self._journal)
            time.sleep(_OUTAGE_S if plan.has_outage else _CANCELLED_FOR_S if plan.case == Case.CANCELLED else 0)

    def _settle(self) -> None:
        plan, ledger = self._plan, self._deployment.ledger
        if not plan.decider_dies:
            application.settle(ledger, plan, self._task.payments)
        elif any(plan.order in each.run_ids for each in ledger.operations.list(limit=1000)):
            time.sleep(SETTLE_S)  # Until then it would be refused.
            self._in_a_process(application.decide_and_die, loses_spool=True)

    def look(self) -> None:
        """Notes the run's state. It reads that before the payments, which only grow."""
        runtime, outcome = runtime_of(self._deployment.ledger), self.outcome
        runtime.refresh()
        summary = runtime.summary(self._plan.order)
        outcome.state, outcome.reason = (summary.state, summary.reason) if summary else (None, None)
        if outcome.state == State.COMPLETED and not self._task.payments.of(self._plan.order):
            outcome.completed_unpaid = True
