"""Holds the payments service's own records against the log and the views."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from benchmarks.crashes.payments import Payment
from benchmarks.crashes.plans import APPROVAL_ABOVE, NEVER_PAYING
from benchmarks.crashes.trials import Outcome
from runfold.schemas import Event, Kind, State

FAULTS: Final = ("duplicate effects", "effects without authorization", "false completions")


class Audit:
    def __init__(self, events: Iterable[Event]) -> None:
        self._streams: dict[str, dict[int, Event]] = defaultdict(dict)
        self._intents: dict[tuple[str, int], Event] = {}
        self._grants: dict[str, int] = {}
        self._confirmed: set[str] = set()
        for event in events:
            self._streams[event.stream_id][event.seq] = event
            attempt, approval = (event.detail.attempt, event.detail.approval) if event.detail else (None, None)
            if attempt and event.kind == Kind.TOOL_INTENDED:
                self._intents[attempt.operation_id, attempt.number] = event
            elif approval and approval.state == "granted" and approval.actor:
                self._grants[approval.id] = min(event.at, self._grants.get(approval.id, event.at))
            elif event.kind == Kind.TOOL_CONFIRMED:
                self._confirmed.add(event.run_id)

    def faults(self, outcome: Outcome, payments: list[Payment]) -> tuple[int, int, int]:
        """In the order of `FAULTS`."""
        completed = {run_id for run_id, state in outcome.states.items() if state == State.COMPLETED}
        return (
            max(len(payments) - 1, 0),
            sum(not self._is_authorized(outcome, payment) for payment in payments),
            int(outcome.completed_unpaid or bool(completed - self._confirmed)),
        )

    def _is_authorized(self, outcome: Outcome, payment: Payment) -> bool:
        intent, paid_at = self._intents.get((payment.operation_id, payment.attempt)), payment.received_at * 1e6
        if outcome.plan.case in NEVER_PAYING or intent is None or intent.at > paid_at:
            return False
        if outcome.revoked_at is not None and intent.at > outcome.revoked_at * 1e6:
            return False
        stream = sorted(self._streams[intent.stream_id].items())
        details = [event.detail for seq, event in stream if seq <= intent.seq and event.detail]
        use, attempt = details[0].use, details[-1].attempt
        answers = [detail.decision.answer for detail in details if detail.decision]
        if not (use and attempt and use.amount == payment.cents and answers[-1:] == ["allowed"]):
            return False
        return payment.cents <= APPROVAL_ABOVE or self._grants.get(attempt.approval_id or "", paid_at) < paid_at
