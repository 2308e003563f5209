"""Runs a conversation's tools, and says what the model is told of them and whether they stop the loop."""

import json
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, Final

from runfold.producers.adapters.conversation import APPROVAL_REQUEST, ToolAnswer
from runfold.projections.views.models import RunView, ToolRequestView, ToolUseView
from runfold.schemas import Reason, State, ToolStatus
from runfold.workflows.arguments.signatures import SchemaMismatchError
from runfold.workflows.context import ToolContext
from runfold.workflows.contracts import ToolContract
from runfold.workflows.late_requests import UNDECIDED_ERRORS, late_requests
from runfold.workflows.loop.steps import Execute, Step, Wait
from runfold.workflows.recorded_run import RecordedRun
from runfold.workflows.results import ToolResult

MAX_CONCURRENT_READS: Final = 8

Stop = tuple[str, str | None]

_SUSPENSIONS: Final[dict[str, Stop]] = {
    ToolStatus.WAITING_FOR_APPROVAL: (State.WAITING_FOR_APPROVAL, Reason.APPROVAL_OPEN),
    ToolStatus.IN_DOUBT: (State.WAITING_FOR_TOOL, Reason.EFFECT_IN_DOUBT),
    ToolStatus.UNCONFIRMED: (State.WAITING_FOR_TOOL, Reason.EFFECT_UNCONFIRMED),
}
_WAITS: Final = _SUSPENSIONS | {
    ToolStatus.APPROVED: (State.WAITING_FOR_TOOL, Reason.APPROVAL_GRANTED),
    ToolStatus.APPROVAL_EXPIRED: (State.WAITING_FOR_TOOL, Reason.APPROVAL_EXPIRED),
}
_UNDONE: Final = _WAITS | {
    ToolStatus.REFUSED: (State.INCOMPLETE, Reason.WRITE_DENIED),
    ToolStatus.FAILED: (State.INCOMPLETE, Reason.WRITE_FAILED),
}
_LATER: Final = "Its result will be given to you when there is one. Do not call it again."
_TOLD: Final[dict[str, str]] = {
    ToolStatus.WAITING_FOR_APPROVAL: f"It has not run, because it waits for a person's approval. {_LATER}",
    ToolStatus.IN_DOUBT: f"It is not yet known whether it happened. {_LATER}",
    ToolStatus.UNCONFIRMED: f"It was sent, and is not yet confirmed. {_LATER}",
    "not_run": "It has not run, because an earlier call of the same turn must wait. Call it again if it is needed.",
}


class ToolRuns:
    def __init__(
        self, tool_context: ToolContext, run_id: str, contracts: dict[str, ToolContract], check: Callable[[], None]
    ) -> None:
        """`check` raises if the loop may no longer act."""
        self._tool_context, self._run_id, self._contracts, self._check = tool_context, run_id, contracts, check
        self.results: list[ToolResult] = []
        self.doubts_writes = False
        """Whether a write may have been refused, or have failed, in this conversation."""
        self.awaits_writes = False
        """Whether a write may be waiting since before this call of the loop."""
        self._waiting: set[str | None] = set()

    def note_waiting(self, run: RunView) -> None:
        self._waiting = {use.operation_id for use in run.tools if use.standing and use.status in _WAITS}
        self.awaits_writes = bool(self._waiting)

    def waited_before(self, result: ToolResult) -> bool:
        return result.suspends and result.operation_id in self._waiting

    def executed(self, requests: list[ToolRequestView]) -> Generator[Step, Any, tuple[list[ToolResult], Stop | None]]:
        """Runs the requests' tools, up to the first result that stops the loop."""
        results: list[ToolResult] = []
        for batch in self._batches(requests):
            yield Wait(self._check)
            results += yield Execute(batch)
            self.results += results[-len(batch) :]
            if stop := next(filter(None, map(_stop_for, results)), None):
                self.awaits_writes = True
                return results, stop
        self.doubts_writes |= any(result.is_error for result in results)
        return results, None

    def late(self, run: RecordedRun, asked: list[ToolRequestView]) -> Generator[Step, Any, list[ToolResult]]:
        """Runs the requests that the conversation went on without. Returns the results that are final."""
        requests: list[ToolRequestView] = yield Wait(lambda: late_requests(self._tool_context, run, asked))
        results: list[ToolResult] = []
        for request in requests:
            self.awaits_writes = True
            if self._can_run(request, run.view):
                results += (yield from self.executed([request]))[0]
        return [each for each in results if not each.suspends and each.error not in UNDECIDED_ERRORS]

    def _can_run(self, request: ToolRequestView, run: RunView) -> bool:
        """Returns whether this entry has the tool, and the log its arguments. If not, the request goes on waiting."""
        if (contract := self._contracts.get(request.name or "")) is None or request.arguments is None:
            return False
        try:
            arguments = contract.signature.from_model(request.arguments)
        except SchemaMismatchError:
            return False
        own = (use for use in run.tools if use.request == request.id)
        return not request.redacted or any(arguments.are_those_of(use.digest) for use in own)

    def undone(self) -> tuple[Stop | None, ToolResult | None]:
        """Returns the stop for a write that is not done, whatever the model says, and what it waits on."""
        if held_back := next((each for each in self.results if _is_held_back(each)), None):
            return _stop_for(held_back), None
        if not (self.doubts_writes or self.awaits_writes):
            return None, None
        standing = {use.status: use for use in RecordedRun(self._tool_context, self._run_id).view.tools if use.standing}
        for status, stop in (_UNDONE if self.doubts_writes else _WAITS).items():
            if use := standing.get(status):
                return stop, self._waiting_on(use) if status in _SUSPENSIONS else None
        return None, None

    def _waiting_on(self, use: ToolUseView) -> ToolResult:
        own = (each for each in reversed(self.results) if each.suspends and each.operation_id == use.operation_id)
        known = ToolResult(tool=use.tool, status=ToolStatus(use.status), error=use.error.code if use.error else None)
        return next(own, replace(known, operation_id=use.operation_id, approval_id=use.approval_id))

    def _batches(self, requests: list[ToolRequestView]) -> list[list[ToolRequestView]]:
        """Groups the requests that may run at once.

        Reads that follow one another run together. All else runs alone, in the model's order.
        """
        batches: list[list[ToolRequestView]] = []
        for request in requests:
            last = batches[-1] if batches else []
            if 0 < len(last) < MAX_CONCURRENT_READS and self._only_reads(last[0]) and self._only_reads(request):
                last.append(request)
            else:
                batches.append([request])
        return batches

    def _only_reads(self, request: ToolRequestView) -> bool:
        contract = self._contracts.get(request.name or "")
        return contract is not None and not contract.writes and request.type != APPROVAL_REQUEST


def answers_to(requests: list[ToolRequestView], results: list[ToolResult]) -> list[ToolAnswer]:
    """Returns an answer for every request. `results` are those of the first few, and may end in one that must wait."""
    answers = [
        _not_yet(request, each.status) if each.suspends else each.answer
        for request, each in zip(requests, results, strict=False)
    ]
    return answers + [_not_yet(request, "not_run") for request in requests[len(results) :]]


def _not_yet(request: ToolRequestView, status: str) -> ToolAnswer:
    """It is an error, since no other answer may pass for a success, or approve what a provider asked about."""
    content = json.dumps({"status": str(status), "message": _TOLD[status]})
    return ToolAnswer(request.name or "", request.call_id, content, None, True, _TOLD[status])


def _is_held_back(result: ToolResult) -> bool:
    return result.error in ("blocked", "read_only")


def _stop_for(result: ToolResult) -> Stop | None:
    return (State.INCOMPLETE, result.error) if _is_held_back(result) else _SUSPENSIONS.get(result.status)
