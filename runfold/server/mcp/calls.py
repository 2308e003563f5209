"""Makes one tool call an entry of a run, and takes it through the guard. All of this blocks, so it has a thread."""

import contextlib
import json
import logging
from dataclasses import dataclass
from typing import Any, Final

from mcp import types

from runfold.ledger import Ledger
from runfold.log.records import LogError
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.headers import RunHeaders
from runfold.projections.archive.reader import UnreachableBlocksError
from runfold.projections.store.database import DatabaseError
from runfold.run import EntryOptions, Run, open_entry_of, set_entry_options
from runfold.runtime.access import runtime_of
from runfold.schemas import Access, Detail, Kind, ToolStatus, Use
from runfold.schemas.names import clipped
from runfold.server.gateway import DEFAULT_WORKFLOW
from runfold.server.mcp.model_turns import Asked, recall_turns
from runfold.server.mcp.own_runs import OwnRuns
from runfold.server.mcp.recent_calls import RecentCalls
from runfold.server.mcp.results import call_result
from runfold.workflows.arguments.signatures import Arguments, SchemaMismatchError
from runfold.workflows.context import ToolEventWriter
from runfold.workflows.contracts import ToolContract
from runfold.workflows.errors import WorkflowError
from runfold.workflows.executor import close
from runfold.workflows.invocation import Invoker
from runfold.workflows.mcp import McpError, McpTools
from runfold.workflows.mcp.results import Json
from runfold.workflows.mcp.tools import write_replies
from runfold.workflows.results import ToolError, ToolResult

logger: Final = logging.getLogger("runfold")

_OUTAGES: Final = (LogError, DatabaseError, UnreachableBlocksError)


@dataclass(frozen=True)
class Requester:
    """Who calls, as the token and the checked headers say."""

    principal: str | None
    tenant: str | None
    headers: RunHeaders


def unusable(server: str, error: Exception) -> str:
    """Logs why a server has no usable tools, and returns what a caller is told."""
    logger.warning("RUNFOLD_MCP: servers.%s: %s", server, error)
    cause = "cannot be reached" if isinstance(error, McpError) else "does not fit its contracts"
    return f"The MCP server {server} {cause}. The log of `runfold serve` says why."


class ToolCall:
    def __init__(
        self,
        ledger: Ledger,
        server: str,
        tools: McpTools,
        requester: Requester,
        params: types.CallToolRequestParams,
        recent: RecentCalls,
    ) -> None:
        self._recent = recent
        self._ledger, self._runtime, self._server, self._requester = ledger, runtime_of(ledger), server, requester
        self._tools, self._name = {each.__name__: each for each in tools}, clipped(params.name) or "unnamed"
        self._tool = self._tools.get(params.name)
        self._given: dict[str, Any] = params.arguments or {}
        self._is_write = self._tool is not None and self._tool.writes
        self._fault: Exception | None = None
        """Why the tool has no contract."""
        self.invoker = Invoker()

    def run(self) -> types.CallToolResult:
        """Raises UsageError if the run is not the caller's to enter."""
        run_id, checked = self._requester.headers.run_id, self._checked()
        write_replies.set(replies := list[Json]())
        try:
            naming = contextlib.nullcontext(run_id) if run_id else self._own_run(checked)
            with naming as named, self._run(named) as run:
                entry = open_entry_of(run)
                result = self._use(entry, checked) if run_id or self._is_write else self._use_in_span(entry, checked)
                run_id = run.run_id
        except _OUTAGES as error:
            result = self._unavailable("", error)
        return call_result(result, run_id, self._server, is_write=self._is_write, reply=next(iter(replies), None))

    def _checked(self) -> tuple[ToolContract, Arguments] | None:
        """Returns the contract and the arguments, if they fit. If they do not, the guard will say so."""
        try:
            contract = self._tool and self._tool.contract
        except (McpError, WorkflowError) as error:
            self._fault, contract = error, None
        with contextlib.suppress(SchemaMismatchError):
            if contract:
                return contract, contract.signature.from_program(self._given)
        return None

    def _own_run(self, checked: tuple[ToolContract, Arguments] | None) -> contextlib.AbstractContextManager[str]:
        requester = self._requester
        runs = OwnRuns(self._recent, requester.principal, requester.tenant, requester.headers)
        with contextlib.suppress(SchemaMismatchError):
            if checked:
                contract, arguments = checked
                operation_id = contract.operation_id(requester.tenant, contract.key_of(arguments))
                return runs.for_call(operation_id, arguments.digest)
        return contextlib.nullcontext(runs.new())

    def _run(self, run_id: str) -> Run:
        headers = self._requester.headers
        known = self._runtime.known_runs.get(run_id, waits=True).owner if headers.run_id else None
        run = self._ledger.run(
            (known and known.workflow) or headers.workflow or DEFAULT_WORKFLOW,  # Or a header could evade a block.
            run_id=run_id,
            tenant=self._requester.tenant,
            session=headers.session,
            user=headers.user,
            labels=headers.labels,
            consequential=headers.consequential,
            principal=self._requester.principal,
        )
        set_entry_options(run, EntryOptions(headers, headers.origin if headers.run_id else None, is_proxied=True))
        return run

    def _use_in_span(self, entry: OpenEntry, checked: tuple[ToolContract, Arguments] | None) -> ToolResult:
        """A read is no evidence of finished work. Where it is all the work of its run, its span is."""
        with contextlib.suppress(ToolError), self._ledger.span(f"mcp/{self._server}"):
            if (result := self._use(entry, checked)).is_error:
                raise ToolError(result)
        return result

    def _use(self, entry: OpenEntry, checked: tuple[ToolContract, Arguments] | None) -> ToolResult:
        if self._tool is None:
            message = f"There is no tool {self._name!r}. The tools are: {', '.join(self._tools)}."
            return self._record(entry, self._unknown(message))
        if isinstance(self._fault, WorkflowError):  # No repeat mends the file.
            return self._record(entry, self._unknown(unusable(self._server, self._fault)))
        if self._fault is not None:
            return self._record(entry, self._unavailable(unusable(self._server, self._fault)))
        if self._requester.headers.run_id:
            asked = Asked(self._server, self._name, self._given, checked[1].digest if checked else None)
            try:
                recall_turns(self._recent, entry, asked, self.invoker)
            except _OUTAGES as error:
                return self._record(entry, self._unavailable(str(error), error))
        return self._tool.use(self._given, self.invoker)

    def _unknown(self, message: str) -> ToolResult:
        return ToolResult(tool=self._name, status=ToolStatus.REFUSED, error="unknown_tool", message=message)

    def _unavailable(self, message: str, error: Exception | None = None) -> ToolResult:
        status = ToolStatus.FAILED
        return ToolResult(tool=self._name, status=status, error="unavailable", message=message, exception=error)

    def _record(self, entry: OpenEntry, result: ToolResult) -> ToolResult:
        """Records a call that did not reach the guard, so that its run does not complete as if it had been made."""
        access = Access.UNKNOWN if self._tool is None else Access.WRITE if self._is_write else Access.READ
        names = json.dumps(dict.fromkeys(self._given))  # Without a schema, nothing says which values are secret.
        event_writer = ToolEventWriter(entry)
        event_writer.write(Kind.TOOL_PROPOSED, Detail(use=Use(tool=self._name, access=access)), names)
        return close(event_writer, result)
