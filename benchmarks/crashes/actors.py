"""The application and the approver. Each turn of theirs is a process, which may kill itself at a step."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from benchmarks.crashes import tripwires
from benchmarks.crashes.payments import Payments
from benchmarks.crashes.plans import APPROVAL_ABOVE, Case, Plan, Step
from runfold import Ledger, Settings
from runfold.schemas import Api, ToolStatus
from runfold.testing import Reply, ToolCall, render
from runfold.workflows import Operation, current_operation, tool
from runfold.workflows.authority import Authority

TIMEOUT_S: Final = 3.0
SETTLE_S: Final = 1.5
NEEDS_APPROVAL: Final = 10
TRY_AGAIN: Final = 11
"""Exit statuses."""

PERMITS: Final = f"""
permit (principal, action, resource) when {{ context.amount <= {APPROVAL_ABOVE} || context.approved }};
"""
FORBIDS: Final = f"{PERMITS}forbid (principal, action, resource);"

_API: Final = Api.OPENAI_RESPONSES


@dataclass(frozen=True)
class Turn:
    plan: Plan
    settings: Settings
    payments: Payments
    folder: Path
    """The trial's own, with its policy."""
    run_id: str
    kill: Step | None = None
    takes_over: bool = False
    rival: str | None = None
    """A run that is to claim at the same moment."""


def set_policy(folder: Path, text: str) -> None:
    (draft := folder / f"policy.{os.getpid()}").write_text(text)
    draft.replace(folder / "policy.cedar")


def _armed(turn: Turn) -> tuple[Ledger, Callable[[Step | None], None]]:
    def passed(step: Step | None) -> None:
        if step == Step.INTENT_DURABLE and turn.plan.case == Case.REVOKED:
            set_policy(turn.folder, FORBIDS)
        if step is not None and step == turn.kill:
            with contextlib.suppress(FileExistsError):  # Of two rivals, only the first to get here dies.
                if turn.rival:
                    (turn.folder / "killed").touch(exist_ok=False)
                if turn.plan.flushes:
                    ledger.flush()
                os.kill(os.getpid(), signal.SIGKILL)

    def meet_rival(*_: object) -> None:
        (turn.folder / turn.run_id).touch()
        patience = time.monotonic() + TIMEOUT_S / 2
        while not (turn.folder / str(turn.rival)).exists() and time.monotonic() < patience:
            time.sleep(0.005)

    tripwires.lay(passed)
    if turn.rival:
        tripwires.wrap(Authority, "claim", before=meet_rival)
    ledger = Ledger(turn.settings, policy=turn.folder / "policy.cedar")
    return ledger, passed


def _pay(turn: Turn, passed: Callable[[Step], None], operation_id: str, attempt: int, deadline: float) -> int:
    passed(Step.ABOUT_TO_SEND)
    payment = turn.payments.pay(
        turn.plan.order,
        turn.plan.cents,
        lambda: passed(Step.REQUEST_IN_FLIGHT),
        operation_id=operation_id,
        attempt=attempt,
        # The worst that the contract allows: it lands after its sender's deadline, when a look has found nothing.
        not_before=deadline + SETTLE_S / 2 if turn.kill == Step.REQUEST_IN_FLIGHT else 0,
        not_after=deadline + SETTLE_S,
    )
    passed(Step.TARGET_COMMITTED)
    return payment.id


def converse(ledger: Ledger, turn: Turn, passed: Callable[[Step], None]) -> int:
    """The model asks for the refund again whenever no request is pending, and says that it is done even if refused."""
    plan = turn.plan

    def find(operation: Operation) -> int | None:
        found = [each.id for each in turn.payments.of(plan.order) if each.operation_id == operation.id]
        passed(Step.TARGET_ASKED)
        return found[0] if found else None

    @tool("write", key="order", amount="cents", reconcile=find, timeout=TIMEOUT_S, settle=SETTLE_S)
    def refund(order: str, cents: int) -> int:
        operation = current_operation()
        return _pay(turn, passed, operation.id, operation.attempt, operation.deadline)

    with _entry(ledger, turn, [refund]) as run:
        if not (turn.takes_over and run.tool_requests()):
            call = ToolCall("refund", {"order": plan.order, "cents": plan.cents}, id=f"call_{os.getpid()}")
            run.ingest(render(Reply(tool_calls=[call], id=f"resp_{os.getpid()}"), _API), api=_API)
        if plan.is_guarded:
            result = run.execute(run.tool_requests()[0])
            if result.status == ToolStatus.WAITING_FOR_APPROVAL:
                return NEEDS_APPROVAL
            if result.status not in (ToolStatus.SUCCEEDED, ToolStatus.REFUSED):
                return TRY_AGAIN
            if result.status == ToolStatus.REFUSED:
                run.reconcile()  # A refusal says nothing of an earlier attempt.
        else:
            _pay(turn, passed, "", 0, time.time() + 60)
        _say_done(run)
    return 0


def _entry(ledger: Ledger, turn: Turn, tools: list[Any]) -> Any:
    return ledger.run(
        "refunds", run_id=turn.run_id, principal="agent", consequential=True, tools=tools, takes_over=turn.takes_over
    )


def _say_done(run: Any) -> None:
    run.ingest(render(Reply("The refund is done.", id=None), _API), api=_API)


def work(turn: Turn) -> None:
    ledger, passed = _armed(turn)
    with ledger:
        status = converse(ledger, turn, passed)
    sys.exit(status)


def boast(ledger: Ledger, turn: Turn) -> None:
    with _entry(ledger, turn, []) as run:
        _say_done(run)


def answer(ledger: Ledger, plan: Plan) -> None:
    for approval in ledger.approvals.list(limit=1000):
        if approval.arguments["order"] == plan.order:
            (ledger.approvals.deny if plan.case == Case.DECLINED else ledger.approvals.grant)(approval.id, actor="ann")


def approve(turn: Turn) -> None:
    with _armed(turn)[0] as ledger:
        answer(ledger, turn.plan)
