"""The ways into the executor: a decorated function that is called, and a recorded request that is executed."""

import contextlib
import functools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, cast

from runfold.log.records import LogError
from runfold.producers.context.current import current_entry
from runfold.producers.privacy.secret_patterns import MASK
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exceptions import message_of
from runfold.producers.recording.withholding import attach_secrets, using_secrets
from runfold.producers.tap.playback import PlaybackError, PlaybackTransport, address_in_base_urls
from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import ToolRequestView
from runfold.schemas import Access, Detail, Kind, ToolStatus, Use
from runfold.workflows import tool_requests
from runfold.workflows.arguments.keys import Key
from runfold.workflows.arguments.operation_ids import Identity, OperationResolver
from runfold.workflows.arguments.related_operations import knows_sent_key
from runfold.workflows.arguments.signatures import Arguments, SchemaMismatchError
from runfold.workflows.authority.store import Phase
from runfold.workflows.context import ToolContext, ToolEventWriter, tool_context_of
from runfold.workflows.contracts import Compensation, ErrorClass, Operation, ToolContract
from runfold.workflows.errors import WorkflowError
from runfold.workflows.executor import Execution, Proposal, close
from runfold.workflows.hosted.provider_approvals import APPROVAL_CONTRACT
from runfold.workflows.invocation import Invoker, off_loop
from runfold.workflows.playback import PlayedTool
from runfold.workflows.policy import Resource
from runfold.workflows.reconciliation import Reconciler, drafts_of, receipt_in
from runfold.workflows.results import ToolResult

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned", covariant=True)


class Tool(Protocol[Parameters, Returned]):
    """A plain function with the signature of the one that was decorated, so any framework can inspect it."""

    __name__: str
    contract: ToolContract

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned: ...


class ToolOptions(TypedDict, total=False):
    """The optional fields of a `ToolContract`."""

    name: str
    description: str
    version: str
    schema: Mapping[str, Any]
    timeout: float
    attempts: int
    max_output: int
    errors: Mapping[type[Exception], ErrorClass]
    resource: str | Callable[[Any], Resource | str]
    amount: str | Callable[[Any], int]
    ignore: Collection[str]
    key: str | Sequence[str] | Callable[[Any], object]
    idempotent: bool
    settle: float
    reconcile: Callable[[Operation], Any]
    postcondition: Callable[[Operation, Any], Any]
    external_id: str | Callable[[Any], object]
    compensation: Compensation


def tool(
    access: Literal["read", "write"], **terms: Unpack[ToolOptions]
) -> Callable[[Callable[Parameters, Returned]], Tool[Parameters, Returned]]:
    """Gives a function a contract. Whoever calls it, it then runs only as the run's policy allows."""
    if callable(access):
        raise WorkflowError("Say what the tool does: @tool('read') or @tool('write', ...).")

    def decorate(function: Callable[Parameters, Returned]) -> Tool[Parameters, Returned]:
        contract = ToolContract(function, access=access, **terms)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            return _call(contract, args, kwargs, Invoker()).unwrap()

        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            return (await off_loop(lambda invoker: _call(contract, args, kwargs, invoker))).unwrap()

        wrapper = functools.wraps(function)(guarded_async if contract.is_async else guarded)
        wrapper.__dict__["contract"] = contract
        return cast(Tool[Parameters, Returned], wrapper)

    return decorate


class RemoteTool(ABC):
    """A tool whose contract comes from a server. In a playback it comes from the recording instead."""

    __name__: str

    @abstractmethod
    def contract_in(self, playback: PlaybackTransport | None) -> ToolContract: ...

    @property
    def contract(self) -> ToolContract:
        return self.contract_in(playback_here())

    def use(self, arguments: Mapping[str, Any], invoker: Invoker | None = None) -> ToolResult:
        """Uses the tool in the current run, and returns the result whatever it is."""
        return Guard(_entry_for(self.__name__), [], invoker or Invoker()).propose(self.contract, arguments)

    async def ause(self, arguments: Mapping[str, Any]) -> ToolResult:
        return await off_loop(lambda invoker: self.use(arguments, invoker))

    def __call__(self, /, **arguments: Any) -> Any:
        return self.use(arguments).unwrap()

    async def acall(self, /, **arguments: Any) -> Any:
        return (await self.ause(arguments)).unwrap()


def playback_here() -> PlaybackTransport | None:
    """Returns the current run's playback or, outside any run, the one that the environment names."""
    if entry := current_entry():
        return tool_context_of(entry).playback
    address = os.environ.get("RUNFOLD_REPLAY") or address_in_base_urls()
    return _playback_at(address) if address else None


@functools.cache
def _playback_at(address: str) -> PlaybackTransport:
    return PlaybackTransport(address, None)


def _entry_for(tool: str) -> OpenEntry:
    if (entry := current_entry()) is None:
        raise WorkflowError(
            f"The tool {tool} was called outside any run, so nothing can authorize it. Call it inside "
            "`with ledger.run(...)`; work for a queue must be wrapped in `runfold.carry`."
        )
    return entry


def _call(contract: ToolContract, args: Sequence[Any], kwargs: Mapping[str, Any], invoker: Invoker) -> ToolResult:
    entry = _entry_for(contract.name)
    given = dict(zip(contract.signature.native.parameters, args, strict=False))
    if len(args) > len(given) or given.keys() & kwargs.keys():
        contract.signature.native.bind(*args, **kwargs)  # It raises the usual TypeError.
    given |= kwargs
    passed = {name: given.pop(name) for name in contract.signature.ignored if name in given}
    return Guard(entry, [], invoker).propose(contract, given, passed=passed)


class Guard:
    """The tools of one entry."""

    def __init__(self, entry: OpenEntry, tools: Iterable[Callable[..., Any]], invoker: Invoker) -> None:
        self._entry, self._invoker, self._tool_context = entry, invoker, tool_context_of(entry)
        self._contracts = contracts_of(tools, self._tool_context)
        if entry.check_lease is not None:
            entry.check_lease()
        if entry.met_playback:
            raise PlaybackError("A call of this run went to a playback, so no tool runs in it. Set RUNFOLD_REPLAY.")
        self._playback = self._tool_context.playback and PlayedTool(
            self._tool_context, entry, self._tool_context.playback
        )

    def execute(self, request: ToolRequestView) -> ToolResult:
        """Runs a request as it was recorded, whatever the object that names it says."""
        recorded, refusal = tool_requests.recorded(self._tool_context, self._entry, request)
        if (contract := self._contracts.get(recorded.name or "")) is None:
            names = ", ".join(self._contracts) or "none"
            message = f"There is no tool {recorded.name!r}. The tools are: {names}."
            use = Use(tool=recorded.name or "unnamed", access=Access.UNKNOWN)
            return self._refuse(use, recorded, recorded.arguments, "unknown_tool", message)
        return self.propose(contract, recorded.arguments, request=recorded, refusal=refusal)

    def approve(self, request: ToolRequestView) -> ToolResult:
        recorded, refusal = tool_requests.recorded(self._tool_context, self._entry, request, Kind.APPROVAL_REQUEST)
        asked = {"server": recorded.server or "", "tool": recorded.name, "arguments": recorded.arguments}
        return self.propose(APPROVAL_CONTRACT, asked, request=recorded, refusal=refusal)

    def propose(
        self,
        contract: ToolContract,
        given: Any,
        *,
        passed: Mapping[str, Any] | None = None,
        request: ToolRequestView | None = None,
        refusal: tuple[str, str] | None = None,
        compensates: str | None = None,
    ) -> ToolResult:
        use = Use(tool=contract.name, access=contract.access, version=contract.version)
        if contract.latest and not self._playback:
            try:
                contract = contract.latest()
            except WorkflowError as error:
                return self._refuse(use, request, contract.signature.masked(given), "unknown_tool", str(error))
            use.version = contract.version
        try:
            arguments = contract.signature.from_model(given) if request else contract.signature.from_program(given)
            with using_secrets(arguments.secrets):
                key, amount = _key_and_amount(contract, arguments)
        except SchemaMismatchError as mismatch:
            return self._refuse(use, request, contract.signature.masked(given), mismatch.code, str(mismatch))
        if request is None and compensates is None:
            request, refusal = tool_requests.behind(self._entry, contract, arguments)
        elif request is not None and request.redacted:
            tool_requests.check_unchanged(self._tool_context, self._entry, request, arguments)
        elif request is not None and contract.writes and self._entry.masks_credential and MASK in arguments.json:
            message = f"{MASK} stands for a credential that was not kept. Ask for it again."
            return self._refuse(use, request, contract.signature.masked(given), "invalid_arguments", message)
        operation_id = contract.operation_id(self._entry.entry.tenant, key.text)
        proposal = Proposal(contract, arguments, operation_id, amount, passed or {}, request, compensates)
        for restriction in self._entry.restrictions if contract.writes else ():
            restriction.before_write()
        if self._playback:
            return self._playback.use(proposal)
        self._tool_context.check_fit_for(contract)
        try:
            if request is not None and contract.writes:
                refusal = refusal or tool_requests.left_behind(self._tool_context, self._entry, request)
            resolver = OperationResolver(self._tool_context, self._entry, proposal, key)
            identity = resolver.identify()
        except (DatabaseError, LogError) as error:
            use.operation_id, use.digest, use.amount = operation_id, arguments.digest, amount
            use.compensates = compensates
            failed = ToolResult(tool=use.tool, status=ToolStatus.FAILED, error="unavailable", message=str(error))
            return self._end(use, arguments.json, replace(failed, request=request, exception=error))
        with using_secrets(arguments.secrets):
            result = self._run(identity, refusal)
            if result.error == "conflict":  # Code with other optional parameters may have just sent this very call.
                again = identity
                with contextlib.suppress(DatabaseError, LogError):
                    again = resolver.identify()
                before, now = (
                    (each.proposal.operation_id, each.proposal.arguments.digest) for each in (identity, again)
                )
                if now != before:
                    result = self._run(again, refusal)
            attach_secrets(result.exception)
        return result

    def _run(self, identity: Identity, refusal: tool_requests.Refusal) -> ToolResult:
        execution = Execution(self._tool_context, self._entry, identity.proposal, self._invoker)
        return execution.run(refusal or identity.refusal)

    def _refuse(self, use: Use, request: ToolRequestView | None, given: Any, code: str, message: str) -> ToolResult:
        result = ToolResult(tool=use.tool, status=ToolStatus.REFUSED, error=code, message=message, request=request)
        return self._end(use, json.dumps(given, default=repr, skipkeys=True), result)

    def _end(self, use: Use, arguments: str, result: ToolResult) -> ToolResult:
        """Records a use that does not reach the executor."""
        if result.request is not None:
            use.request, use.call_id = result.request.id, result.request.call_id
        event_writer = ToolEventWriter(self._entry)
        event_writer.write(Kind.TOOL_PROPOSED, Detail(use=use), arguments)
        return close(event_writer, replace(result, operation_id=use.operation_id))

    def reconcile(self) -> dict[str, str]:
        """Returns, for each operation that the run has met, the state that its tool's `reconcile` leads to."""
        if self._playback:
            return self._playback.reconcile()
        states, tool_context = {}, self._tool_context
        tool_context.runtime.refresh()
        for row in tool_context.authority.operations_of(self._entry.owner.run_id):
            contract = self._contracts.get(row.tool)
            arguments = contract.stored_arguments(row) if contract else None
            if row.state in (
                Phase.CONFIRMED,
                Phase.ABSENT,
            ):  # The process that settled it may have died before it logged that.
                tool_context.announce(
                    row.id, drafts_of(receipt_in(row, "earlier"), is_confirmed=row.state == Phase.CONFIRMED)
                )
            elif contract and arguments and knows_sent_key(tool_context.authority, row, arguments.key):
                row = Reconciler(tool_context, self._entry, contract, arguments, self._invoker).settle(row.id)
            states[row.id] = str(row.state)
        return states

    def compensate(self, operation_id: str) -> ToolResult:
        if self._playback:
            undoing = {each.compensation.tool for each in self._contracts.values() if each.compensation}
            return self._playback.compensate(operation_id, contracts_of(undoing))
        self._tool_context.runtime.refresh()
        _, row = self._tool_context.authority.operation(operation_id)
        if row is None or row.tenant != self._entry.entry.tenant:
            raise WorkflowError(f"The run's tenant has no operation {operation_id!r}.")
        contract = self._contracts.get(row.tool)
        if contract is None or contract.compensation is None:
            raise WorkflowError(f"The run's tools hold no {row.tool} with a compensation.")
        if (arguments := contract.stored_arguments(row)) is None:
            raise WorkflowError(f"The arguments of {row.id} were not kept. Call its compensating tool yourself.")
        reconciler = Reconciler(self._tool_context, self._entry, contract, arguments, self._invoker)
        if (row := reconciler.settle(row.id)).state != Phase.CONFIRMED or reconciler.output is None:
            raise WorkflowError(f"Only a confirmed operation with a result can be undone, and {row.id} is {row.state}.")
        operation = reconciler.operation(row.id, row.attempt, row.deadline / 1e6)
        (undo,) = contracts_of([contract.compensation.tool]).values()
        return self.propose(
            undo, contract.compensation.arguments(operation, reconciler.output.value), compensates=row.id
        )


def _key_and_amount(contract: ToolContract, arguments: Arguments) -> tuple[Key, int]:
    try:
        return contract.spellings_of_key(arguments), contract.amount_of(arguments)
    except SchemaMismatchError:
        raise
    except Exception as error:  # The contract's own functions, on values that a model chose.
        raise SchemaMismatchError(
            "invalid_arguments", f"The arguments give no key or amount: {message_of(error)}"
        ) from error


def contracts_of(
    tools: Iterable[Callable[..., Any]], tool_context: ToolContext | None = None
) -> dict[str, ToolContract]:
    contracts: dict[str, ToolContract] = {}
    for each in tools:
        contract: object
        if tool_context and isinstance(each, RemoteTool):
            contract = each.contract_in(tool_context.playback)
        else:
            contract = getattr(each, "contract", None)
        if not isinstance(contract, ToolContract):
            raise WorkflowError(f"{getattr(each, '__name__', each)!r} has no contract. Decorate it with @tool.")
        if contracts.setdefault(contract.name, contract) is not contract:
            raise WorkflowError(f"Two tools are named {contract.name}.")
    return contracts


def check_tools(tool_context: ToolContext, tools: Iterable[Callable[..., Any]]) -> None:
    """Raises if a tool cannot run on this ledger. It is called before the run begins and a model has been paid."""
    for contract in contracts_of(tools, tool_context).values():
        tool_context.check_fit_for(contract)
