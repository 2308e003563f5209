"""Tools whose writes are authorized before they are sent, are sent once, and count only when confirmed."""

from runfold.producers.errors import HostedToolError
from runfold.workflows.authority.approvals import ApprovalConflictError
from runfold.workflows.authority.settlements import SettlementConflictError
from runfold.workflows.cedar import CedarPolicy
from runfold.workflows.contracts import Compensation, Operation, ToolContract, current_operation
from runfold.workflows.errors import Rejected, Retryable, WorkflowError
from runfold.workflows.guard import tool
from runfold.workflows.hosted.policy import HostedPolicy
from runfold.workflows.loop import CannotResumeError, Outcome, aconverse, converse
from runfold.workflows.mcp import McpError, McpTools, mcp_tools
from runfold.workflows.policy import Answer, Policy, Question, Resource
from runfold.workflows.results import (
    ApprovalRequiredError,
    InDoubtError,
    RunSuspendedError,
    ToolError,
    ToolRefusedError,
    ToolResult,
)

__all__ = [
    "Answer",
    "ApprovalConflictError",
    "ApprovalRequiredError",
    "CannotResumeError",
    "CedarPolicy",
    "Compensation",
    "HostedPolicy",
    "HostedToolError",
    "InDoubtError",
    "McpError",
    "McpTools",
    "Operation",
    "Outcome",
    "Policy",
    "Question",
    "Rejected",
    "Resource",
    "Retryable",
    "RunSuspendedError",
    "SettlementConflictError",
    "ToolContract",
    "ToolError",
    "ToolRefusedError",
    "ToolResult",
    "WorkflowError",
    "aconverse",
    "converse",
    "current_operation",
    "mcp_tools",
    "tool",
]
