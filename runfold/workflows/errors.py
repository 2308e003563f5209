"""What a tool raises to say that nothing happened, and what a guarded tool raises to its caller."""

from typing import TYPE_CHECKING

from runfold.schemas import RunfoldError
from runfold.schemas.errors import Suspension

if TYPE_CHECKING:
    from runfold.workflows.results import ToolResult


class Rejected(Exception):
    """Raise it in a tool: the target said no, nothing changed, and trying again would not help."""


class Retryable(Exception):
    """Raise it in a tool: nothing changed, and trying again may help, as after a 429."""

    def __init__(self, message: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class WorkflowError(RunfoldError):
    """A contract, a policy file or the ledger's set-up is wrong, or an operator asked for the impossible."""


class ToolError(RunfoldError):
    """A guarded tool has no output to return. `result` says why."""

    def __init__(self, result: "ToolResult") -> None:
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
