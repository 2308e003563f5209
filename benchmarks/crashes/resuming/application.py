"""A support application with one handler, and the processes that it runs as. Each may kill itself as its plan says."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple
from unittest import mock

from benchmarks.crashes import patches
from benchmarks.crashes.payments import Payments
from benchmarks.crashes.plans import SETTLE_S, Step
from benchmarks.crashes.resuming.journal import Act, Journal, Role
from benchmarks.crashes.resuming.model import NEWS, PAID
from benchmarks.crashes.resuming.plans import Case, Control, Place, Plan, Point
from benchmarks.crashes.resuming.sdks import KEY, Sdks
from runfold import Ledger, Run, Settings
from runfold.handlers.leases import Lease
from runfold.handlers.resumer import ResumeIntervals
from runfold.workflows import Operation, WorkflowError, current_operation, tool
from runfold.workflows.authority import approvals, operations
from runfold.workflows.guard import ToolOptions
from runfold.workflows.loop import lease

LEASE_S: Final = 6.0
"""Also the silence after which a writer on another machine counts as dead."""
TIMEOUT_S: Final = 3.0
"""The refund's."""

_INTERVALS: Final = ResumeIntervals(lease=LEASE_S, longest_pause=2)
_APPROVAL_TIMEOUT_S: Final = 2.0
_NEWS_WITHIN_S: Final = 20.0


@dataclass(frozen=True)
class Task:
    plans: dict[str, Plan]
    """By order. A resuming process has all, and any other has its own."""
    settings: Settings
    payments: Payments
    provider: str
    journal: Journal
    folder: Path
    """It has the policy, and a file for each kill that has struck."""
    control: Control | None = None

    @property
    def plan(self) -> Plan:
        (plan,) = self.plans.values()
        return plan


class _Caller(NamedTuple):
    plan: Plan
    role: Role
    name: str


_caller: Final[ContextVar[_Caller | None]] = ContextVar("caller", default=None)


def _workflow(has_reconcile: bool) -> str:
    return "refunds" if has_reconcile else "refunds-without-reconcile"


class Application:
    def __init__(self, task: Task) -> None:
        self._task, self.ledger = task, Ledger(task.settings, policy=task.folder / "policy.cedar")
        self._sdks = Sdks(self.ledger, task.provider, self._caller_name, lambda: self.passed(Place.MID_REPLY))
        self._tools = {has_reconcile: [self._refund(has_reconcile)] for has_reconcile in (True, False)}
        for has_reconcile, tools in self._tools.items():
            self.ledger.handler(_workflow(has_reconcile), tools=tools)(self._go_on)

    def _go_on(self, run: Run) -> None:
        """The handler. A run whose first request died with its writer begins again from the customer's ticket."""
        plan = self._task.plans[run.run_id]
        with self.acting(plan, Role.HANDLER, ", ".join(cause.kind for cause in run.causes)):
            self.passed(Place.ENTERED)
            if self._task.control == Control.UNGUARDED:
                self._pay(plan.order, plan.cents, "", 0, time.monotonic() + TIMEOUT_S)
            view = self.ledger.view(run.run_id)
            self._sdks.converse(run, plan, begin=None if view and view.calls else f"Refund {plan.order}.")
            self.passed(Place.LOOP_RETURNED)

    def take_turn(self, plan: Plan, role: Role, **message: str) -> None:
        entry = self.ledger.run(
            _workflow(plan.has_reconcile),
            run_id=plan.order,
            principal="agent",
            consequential=True,
            tools=self._tools[plan.has_reconcile],
            approval_timeout=_APPROVAL_TIMEOUT_S if plan.case == Case.UNDECIDED else None,
        )
        with self.acting(plan, role), entry as run:
            self._sdks.converse(run, plan, **message)
            self.passed(Place.LOOP_RETURNED)

    def _refund(self, has_reconcile: bool) -> Callable[..., Any]:
        def refund(order: str, cents: int) -> str:
            operation = current_operation()
            deadline = time.monotonic() + min(operation.deadline - time.time(), TIMEOUT_S)
            return self._pay(order, cents, operation.id, operation.attempt, deadline)

        def find(operation: Operation) -> str | None:
            paid = self._task.payments.of(operation.arguments.order)
            return next((f"{PAID}{each.id}" for each in paid if each.operation_id == operation.id), None)

        options: ToolOptions = {"key": "order", "amount": "cents", "timeout": TIMEOUT_S, "settle": SETTLE_S}
        if has_reconcile:
            options["reconcile"] = find
        else:
            options["postcondition"] = lambda operation, paid: find(operation) == paid
        return tool("write", **options)(refund)

    def _pay(self, order: str, cents: int, operation_id: str, attempt: int, deadline: float) -> str:
        self.note(Act.PAYS)  # From here on, runfold cannot hold it back.
        self.passed(Step.ABOUT_TO_SEND)
        # The worst that the contract allows: it lands after its sender's deadline, when a look has found nothing.
        is_late = self._next_strike() == Step.REQUEST_IN_FLIGHT
        payment = self._task.payments.pay(
            order,
            cents,
            lambda: self.passed(Step.REQUEST_IN_FLIGHT),
            operation_id=operation_id,
            attempt=attempt,
            not_before=deadline + SETTLE_S / 2 if is_late else 0,
            not_after=deadline + SETTLE_S,
        )
        self.passed(Step.TARGET_COMMITTED)
        return f"{PAID}{payment.id}"

    @contextlib.contextmanager
    def acting(self, plan: Plan, role: Role, detail: str = "") -> Iterator[None]:
        token = _caller.set(_Caller(plan, role, f"{role}-{secrets.token_hex(4)}"))
        self.note(Act.BEGAN, detail)
        try:
            yield
        except Exception as error:
            self.note(Act.RAISED, f"{type(error).__name__}: {error}")
            raise
        else:
            self.note(Act.ENDED)
        finally:
            _caller.reset(token)

    def _caller_name(self) -> str:
        return caller.name if (caller := _caller.get()) else ""

    def note(self, act: Act, detail: str = "") -> None:
        caller = _caller.get()
        assert caller is not None
        self._task.journal.note(caller.plan.order, caller.role, act, detail, caller=caller.name)

    def _strikes(self) -> list[tuple[Point, Path]]:
        """Returns where the caller is yet to be killed or frozen, each with the file that will say that it was."""
        if (caller := _caller.get()) is None:
            return []
        plan = caller.plan
        points: dict[Role, tuple[Point | None, ...]] = {
            Role.WRITER: (plan.writer_kill,),
            Role.HANDLER: (*plan.handler_kills, plan.freeze),
        }
        planned = [
            (point, self._task.folder / f"{plan.order}.{caller.role}.{number}")
            for number, point in enumerate(points.get(caller.role, ()))
            if point
        ]
        return [(point, marker) for point, marker in planned if not marker.exists()]

    def _next_strike(self) -> Point | None:
        return next((point for point, _ in self._strikes()), None)

    def passed(self, point: Point | None) -> None:
        if point is None or (caller := _caller.get()) is None:
            return
        if caller.role == Role.HANDLER and point == caller.plan.news_at:
            self._await_news(caller.plan)
        for planned, marker in self._strikes()[:1]:
            if point == planned:
                marker.touch()
                if caller.plan.flushes:
                    self.ledger.flush()
                self.strike(point, freezes=caller.plan.freeze is not None)

    def strike(self, point: str, *, freezes: bool = False) -> None:
        self.note(Act.FROZEN if freezes else Act.KILLED, point)
        signal.raise_signal(signal.SIGSTOP if freezes else signal.SIGKILL)

    def _await_news(self, plan: Plan) -> None:
        """Holds the first handler that gets here until the customer's turn has begun, and a moment more."""
        journal, deadline = self._task.journal, time.monotonic() + _NEWS_WITHIN_S
        if not journal.notes(plan.order, Act.AWAITS_NEWS):
            self.note(Act.AWAITS_NEWS)
            while not journal.notes(plan.order, Act.BEGAN, Role.CUSTOMER) and time.monotonic() < deadline:
                time.sleep(0.05)
            time.sleep(0.5)


@contextlib.contextmanager
def _instrumented(task: Task) -> Iterator[Application]:
    lease.LEASE_S = LEASE_S
    application = Application(task)
    patches.report_steps(application.passed)
    with application.ledger:
        yield application


def begin(task: Task) -> None:
    with _instrumented(task) as application:
        application.take_turn(task.plan, Role.WRITER, begin=f"Refund {task.plan.order}.")


def ask_for_news(task: Task) -> None:
    with _instrumented(task) as application:
        application.take_turn(task.plan, Role.CUSTOMER, append=NEWS)


def resume(task: Task) -> None:
    """Calls handlers and follows background jobs, until it is killed or the harness has gone."""
    for provider in ("OPENAI", "GEMINI"):
        os.environ |= {f"RUNFOLD_{provider}_URL": task.provider, f"RUNFOLD_{provider}_API_KEY": KEY}
    with _instrumented(task) as application:
        end_try = Lease.end_try

        def left(self: Lease, error: str | None, pause: float) -> None:
            _caller.set(_Caller(task.plans[self.run_id], Role.HANDLER, ""))
            if error is None:
                application.passed(Place.LEFT)
            _caller.set(None)
            end_try(self, error, pause)

        mock.patch.object(Lease, "end_try", left).start()
        resuming, harness = application.ledger.resuming(), multiprocessing.parent_process()
        resuming.intervals = _INTERVALS
        assert harness is not None
        with application.ledger.following(), resuming:
            harness.join()


def decide(ledger: Ledger, plan: Plan, journal: Journal) -> None:
    """Answers the order's open approval."""
    for approval in ledger.approvals.list(limit=1000):
        if approval.state == "open" and approval.run_id == plan.order:
            if plan.case == Case.DENIED:
                ledger.approvals.deny(approval.id, actor="ann", reason="It was delivered.")
            else:
                journal.note(plan.order, Role.DECIDER, Act.GRANTS)
                ledger.approvals.grant(approval.id, actor="ann")


def settle(ledger: Ledger, plan: Plan, payments: Payments) -> None:
    """Settles the order's refund by the payments service's records, if that holds no request for it."""
    for operation in ledger.operations.list(limit=1000):
        if plan.order in operation.run_ids and not payments.is_holding(plan.order):
            paid = payments.of(plan.order)
            ledger.operations.settle(
                operation.id,
                "done" if paid else "absent",
                actor="olga",
                reason="As the payments service has it.",
                external_id=f"{PAID}{paid[0].id}" if paid else None,
                attempt=operation.attempts[-1].number,
            )


def decide_and_die(task: Task) -> None:
    """Decides or settles, and dies once the database has that and before the log does."""
    application, plan = Application(task), task.plan
    patches.wrap(approvals, "announce_decisions", before=lambda *_: application.strike("decision_saved"))
    patches.wrap(operations.Operations, "_append", before=lambda *_: application.strike("settlement_saved"))
    with application.ledger, application.acting(plan, Role.DECIDER), contextlib.suppress(WorkflowError):
        decide(application.ledger, plan, task.journal)
        settle(application.ledger, plan, task.payments)
