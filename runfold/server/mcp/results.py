"""What an MCP client is shown: a tool's definition, and the result of a call."""

import json
import logging
import re
from typing import Any, Final

from mcp import types

from runfold.log.records import LogError
from runfold.projections.archive.reader import UnreachableBlocksError
from runfold.projections.store.database import DatabaseError
from runfold.schemas import ToolStatus
from runfold.workflows.mcp import McpTool
from runfold.workflows.mcp.results import Json, as_result
from runfold.workflows.results import ToolResult

logger: Final = logging.getLogger("runfold")

RESULT_META: Final = "runfold/result"

_ADDRESS: Final = re.compile(r"the MCP server (\S+?)\.?(?:\s|$)")
_LOCATION: Final = r"https?://[^\s'\"]*[^\s'\".,)]|\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?"
_REPEAT: Final = "Repeat the call later with exactly the same arguments. It takes effect at most once."
_WHILE_WAITING: Final = {
    ToolStatus.WAITING_FOR_APPROVAL: "Nothing was done yet: {} waits for a person's approval.",
    ToolStatus.IN_DOUBT: "{} may or may not have happened, so do not do it another way.",
    ToolStatus.UNCONFIRMED: "{} was sent and is not confirmed yet, so do not do it another way.",
}
"""The executor's own words name operators' commands, which a model with a shell would try."""


def definition_of(tool: McpTool) -> types.Tool:
    """Returns the tool as its contract has it. The hints are the declaration's, never the server's own."""
    contract = tool.contract
    return types.Tool(
        name=contract.name,
        title=tool.listed.get("title"),
        description=contract.description or None,
        input_schema=contract.signature.schema,
        # A write's result may come from its check, in another shape.
        output_schema=None if contract.writes else tool.listed.get("outputSchema"),
        annotations=types.ToolAnnotations(read_only_hint=not contract.writes, idempotent_hint=True),
    )


def call_result(
    result: ToolResult, run_id: str | None, server: str, *, is_write: bool, reply: Json | None
) -> types.CallToolResult:
    """Returns the server's result, or else the guard's. Both have the guard's fields in `_meta`.

    `reply` is the server's answer to a write that this call sent. Any other write has only its stored value.
    """
    fields: dict[str, Any] = {
        "status": str(result.status),
        "error": result.error,
        "message": _message(result, server),
        "repeat": result.suspends or result.error in ("unavailable", "retryable", "interrupted"),
        "run_id": run_id,
        "operation_id": result.operation_id,
        "approval_id": result.approval_id,
        "duplicate": result.is_duplicate and not result.is_error,
    }
    if result.output_json is not None:
        whole = (reply or as_result(result.output)) if is_write else result.output
        shown = {name: whole[name] for name in ("content", "structuredContent") if name in whole}
    else:
        shown = {"content": [{"type": "text", "text": json.dumps(fields, ensure_ascii=False)}]}
        if is_write:  # A read may have an output schema, to which some clients hold even an error.
            shown["structuredContent"] = fields
    return types.CallToolResult.model_validate(shown | {"isError": result.is_error, "_meta": {RESULT_META: fields}})


def _message(result: ToolResult, server: str) -> str | None:
    if result.suspends:
        return f"{_WHILE_WAITING[result.status].format(result.tool)} {_REPEAT}"
    if isinstance(result.exception, LogError | DatabaseError | UnreachableBlocksError):  # It names hosts and paths.
        logger.warning("%s", result.exception)
        return f"{result.tool} was not sent, as the log or the database cannot be reached. {_REPEAT}"
    return _without_address(result.message, server) or None


def _without_address(message: str, server: str) -> str:
    """Returns a connection's error with the server under its name at the gateway. The run's record has its address."""
    if (named := _ADDRESS.search(message)) is None:
        return message
    names = "|".join(map(re.escape, (named[1], re.sub(r":\d+$", "", named[1]))))
    return re.sub(rf"{_LOCATION}|(?<![\w.-])(?:{names})(?![\w-])", server, message)
