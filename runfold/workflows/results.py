"""The result of using a tool, and the errors in which a guarded tool raises that result to its caller."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final

from runfold.producers.adapters.conversation import ToolAnswer
from runfold.producers.adapters.registry import conversation_form
from runfold.projections.views.models import ToolRequestView
from runfold.schemas import RunfoldError, ToolStatus
from runfold.schemas.errors import Suspension
from runfold.util.config_files import digest
from runfold.workflows.errors import WorkflowError

ERROR_CODES: Final = {
    "unknown_tool": "The run has no tool of that name.",
    "invalid_arguments": "The arguments do not fit the contract.",
    "call_unfinished": "The model call that asked for it did not end `waiting_for_tool`.",
    "blocked": "The run was stopped or cancelled, or its bundle was killed.",
    "read_only": "The run is a shadow or a read-only canary, and this could have an effect or needs an approval.",
    "denied": "The policy said no.",
    "approval_required": "The policy wants a person's approval.",
    "approval_denied": "The approver said no.",
    "approval_expired": "Nobody decided on the approval before its deadline.",
    "own_approval": "The principal granted the approval, so cannot spend it.",
    "conflict": "The operation was sent before, with other arguments or under another tenant or key.",
    "unavailable": "The log of record, the database or `reconcile` could not answer, so nothing was sent.",
    "rejected": "The target said no.",
    "retryable": "Every attempt met an error that allows another.",
    "timeout": "The tool did not return in time.",
    "exception": "The tool raised an error that its contract does not classify.",
    "invalid_output": "The result does not fit the contract's return type.",
    "output_too_large": "The result exceeds the contract's maximum.",
    "absent": "The system of record shows no effect of any attempt.",
    "unconfirmed": "The postcondition does not hold, or could not be checked.",
    "interrupted": "The caller was cancelled or interrupted.",
    "already_done": "The operation succeeded earlier, and its result was not kept.",
}
DROPPED: Final = (
    "blocked",
    "This call was not run, because the model was replaced. Nothing is wrong with it. Call it again if it is needed.",
)
"""The refusal of a write that a stopped bundle asked for, in a run that goes on with the stable one."""


class End(Exception):
    """Ends the use of a tool."""

    def __init__(self, status: ToolStatus, error: str | None = None, message: str = "") -> None:
        self.status, self.error, self.message = status, error, message


@dataclass(frozen=True, kw_only=True)
class ToolResult:
    tool: str
    status: ToolStatus
    output: Any = None
    output_json: str | None = None
    """None unless there is an output."""
    error: str | None = None
    """One of `ERROR_CODES`."""
    message: str = ""
    operation_id: str | None = None
    approval_id: str | None = None
    external_id: str | None = None
    is_duplicate: bool = False
    """The operation had already happened, and was not sent again."""
    request: ToolRequestView | None = None
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    """What the tool raised, if anything."""

    @property
    def is_error(self) -> bool:
        return self.status != ToolStatus.SUCCEEDED

    @property
    def suspends(self) -> bool:
        """Returns whether the run should wait now, instead of telling the model."""
        return self.status in (ToolStatus.WAITING_FOR_APPROVAL, ToolStatus.IN_DOUBT, ToolStatus.UNCONFIRMED)

    @property
    def content(self) -> str:
        """Returns the text to give to the model."""
        if self.output_json is not None:
            return self.output if isinstance(self.output, str) else self.output_json
        return json.dumps({"status": str(self.status), "error": self.error, "message": self.message})

    @property
    def answer(self) -> ToolAnswer:
        call_id = self.request.call_id if self.request else None
        return ToolAnswer(self.tool, call_id, self.content, self.output_json, self.is_error, self.message)

    def added_to(self, conversation: Iterable[Any], api: str) -> list[Any]:
        """Returns the conversation with the call and this result at its end, for a model that has gone on without it.

        The call gets a new id, since the first may have been answered already.
        """
        if self.request is None or not isinstance(self.request.arguments, dict):
            raise WorkflowError("Only the result of a function call from run.execute() can be added to a conversation.")
        call_id = digest([self.request.id, self.status])[:9]  # Mistral takes no other length.
        return conversation_form(api).with_result(list(conversation), call_id, self.request.arguments, self.answer)

    def unwrap(self) -> Any:
        """Returns the output. A tool that failed raises its own exception again, and all else a `ToolError`."""
        if self.output_json is not None:
            return self.output
        if self.status == ToolStatus.FAILED and self.exception is not None:
            raise self.exception
        raise _RAISES.get(self.status, ToolError)(self) from self.exception


class ToolError(RunfoldError):
    """A guarded tool has no output to return. `result` says why."""

    def __init__(self, result: ToolResult) -> None:
        super().__init__(result.message)
        self.result = result

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.result,)


class ToolRefusedError(ToolError):
    """Nothing was sent: the policy, an approver, a block or the contract said no."""


class RunSuspendedError(ToolError, Suspension):
    """The run must wait. If this leaves the run, the run reads as waiting until it is entered again."""


class ApprovalRequiredError(RunSuspendedError):
    """Nothing was sent. Once `result.approval_id` is granted, make the same call again."""


class InDoubtError(RunSuspendedError):
    """The write may have happened, or is not confirmed. Making the same call again is safe: it reconciles first."""


_RAISES: Final[dict[str, type[ToolError]]] = {
    ToolStatus.REFUSED: ToolRefusedError,
    ToolStatus.WAITING_FOR_APPROVAL: ApprovalRequiredError,
    ToolStatus.IN_DOUBT: InDoubtError,
    ToolStatus.UNCONFIRMED: InDoubtError,
}
