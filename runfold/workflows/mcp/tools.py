"""Turns the declared tools of an MCP server into contracts, and keeps those in step with the server."""

import asyncio
import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar

import pydantic

from runfold.producers.tap.playback import PlaybackTransport
from runfold.workflows.contracts import Operation, ToolContract, current_operation
from runfold.workflows.errors import Rejected, Retryable, WorkflowError
from runfold.workflows.guard import RemoteTool, playback_here
from runfold.workflows.mcp.address import Address, Server
from runfold.workflows.mcp.checks import arguments_named, effect_in, fault_in, filled
from runfold.workflows.mcp.declarations import Check, Read, Write
from runfold.workflows.mcp.results import Json, McpError, NotSentError, field_at, parsed, text_in, value_in
from runfold.workflows.mcp.signs import begins_error
from runfold.workflows.playback import recorded_definition

if TYPE_CHECKING:
    from runfold.workflows.mcp.connection import Connection

_Declared = TypeVar("_Declared", bound=Read)

OPERATION_ID_META: Final = "runfold/operation-id"
_FIRST_LISTING_S: Final = 65.0
_MAX_ERROR_CHARS: Final = 2_000
_GRACE_S: Final = 0.05
"""A call outlasts its attempt by this, so that the executor is the one to say that it timed out."""

write_replies: Final[ContextVar[list[Json] | None]] = ContextVar("runfold_mcp_write_replies", default=None)
"""Collects the whole reply to a write for the gateway. What is stored of a write is its value, whoever sent it."""


def mcp_tools(
    server: Server,
    *,
    reads: Iterable[str] | Mapping[str, Read | Mapping[str, Any]] = (),
    writes: Mapping[str, Write | Mapping[str, Any]] | None = None,
    headers: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    raw: bool = False,
) -> "McpTools":
    """Returns the declared tools of an MCP server, which is a URL or a command, for the `tools` of a run.

    It connects on first use. docs/guides/mcp.md explains the declarations.
    """
    try:
        from runfold.workflows.mcp.connection import Connection
    except ModuleNotFoundError as error:
        raise WorkflowError(f"MCP tools need the mcp package: install runfold[mcp]. {error}.") from None
    if isinstance(reads, str) or not isinstance(writes or {}, Mapping):
        raise WorkflowError("`reads` is a list of names, and `writes` gives each name its key and its check.")
    readers = reads if isinstance(reads, Mapping) else dict.fromkeys(reads, Read())
    reading = {name: _checked(Read, name, terms) for name, terms in readers.items()}
    writing = {name: _checked(Write, name, terms) for name, terms in (writes or {}).items()}
    checks = {check.tool for terms in writing.values() for check in terms.checks}
    if both := sorted(writing.keys() & {*reading, *checks}):
        raise WorkflowError(f"The tool {both[0]} is a write, so it can be neither a read nor a check.")
    if not (reading or writing):
        raise WorkflowError("Name the server's tools in `reads` and `writes`. An undeclared tool does not run.")
    return McpTools(Connection(Address(server, headers, env, cwd)), reading | writing, raw=raw)


def _checked(kind: type[_Declared], name: str, terms: object) -> _Declared:
    try:
        return terms if type(terms) is kind else kind.model_validate(terms if isinstance(terms, Mapping) else None)
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise WorkflowError(f"The MCP tool {name} is declared wrongly. {faults}") from None


class McpTools:
    """The declared tools of one server. A `with` block connects at its start, and closes at its end."""

    def __init__(self, connection: "Connection", declared: Mapping[str, Read], *, raw: bool) -> None:
        self._connection = connection
        tools = [McpTool(self, connection, name, terms, raw=raw) for name, terms in declared.items()]
        self._tools = {each.__name__: each for each in tools}
        if twins := [each.__name__ for each in tools if self._tools[each.__name__] is not each]:
            raise WorkflowError(f"Two tools are named {twins[0]}. Give one another `name`.")

    def __iter__(self) -> Iterator["McpTool"]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __getitem__(self, name: str) -> "McpTool":
        return self._tools[name]

    def refresh(self) -> None:
        """Reads the server's tools anew. Raises McpError, or WorkflowError if one has never been fit for use."""
        listing = self._connection.list_tools(_FIRST_LISTING_S)
        faults = []
        for each in self:
            try:
                each.update(listing)
            except WorkflowError as error:
                faults += [] if each.listed else [error]  # Else the others go on, and a use of this one is refused.
        if faults:
            raise faults[0]

    def close(self) -> None:
        """Ends the session, and stops a server that it started. Only a new `with` block connects again."""
        self._connection.close()

    def __enter__(self) -> Self:
        self._connection.reopen()
        try:
            if playback_here() is None:
                self.refresh()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)


class McpTool(RemoteTool):
    """One guarded tool. Call it with its arguments by name, or await `acall`."""

    def __init__(self, owner: McpTools, connection: "Connection", name: str, terms: Read, *, raw: bool) -> None:
        self._owner, self._connection, self._name, self._terms, self._raw = owner, connection, name, terms, raw
        self._write = terms if isinstance(terms, Write) else None
        self.__name__ = terms.name or re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
        self._known: tuple[Json, ToolContract] | None = None
        self._played: tuple[str, ToolContract] | None = None

    def __repr__(self) -> str:
        return f"<MCP tool {self.__name__}>"

    @property
    def writes(self) -> bool:
        return self._write is not None

    @property
    def listed(self) -> Json:
        """Returns the server's latest usable definition, which is empty before the first listing."""
        return self._known[0] if self._known else {}

    def contract_in(self, playback: PlaybackTransport | None) -> ToolContract:
        if playback is not None:
            if self._played is None or self._played[0] != playback.url:
                description, schema = recorded_definition(playback, self.__name__, self._named())
                self._played = playback.url, self._contract(description, schema, {})
            return self._played[1]
        if self._known is None:
            try:
                self._owner.refresh()
            except WorkflowError:
                if not self.listed:  # Else the fault is another tool's.
                    raise
        assert self._known is not None
        return self._known[1]

    def update(self, listing: Mapping[str, Json]) -> ToolContract:
        """Returns the contract by this listing. Raises WorkflowError if the declaration does not fit that."""
        checks = self._write.checks if self._write else []
        for name in (self._name, *(check.tool for check in checks)):
            if name not in listing:
                others = "" if self._known else f" It has: {', '.join(sorted(listing))[:1000] or 'none'}."
                raise WorkflowError(f"The MCP server has no tool {name}.{others}")
        listed, known = listing[self._name], self._known
        if known is None or json.dumps(known[0]) != json.dumps(listed):
            description = self._terms.description or listed.get("description") or ""
            known = self._known = listed, self._contract(description, self._offered(listed["inputSchema"]), listed)
        return known[1]

    def _latest(self) -> ToolContract:
        with contextlib.suppress(McpError):  # The ledger may hold the result, and a send would list again.
            return self.update(self._connection.list_tools(self._terms.timeout))
        return self.contract_in(None)

    def _named(self) -> list[str]:
        """Returns the arguments that the declaration names."""
        named: list[object] = [self._terms.resource]
        if write := self._write:
            named += [*([] if callable(write.key) else write.key), write.amount]
            named += arguments_named([[check.arguments, check.found, check.absent or ""] for check in write.checks])
        return list(dict.fromkeys(each for each in named if isinstance(each, str)))

    def _offered(self, schema: Json) -> Json:
        """Returns the schema without the operation's id.

        It requires what the declaration names, so that no default of the server's decides which write a call is.
        """
        hidden = self._write and self._write.operation_id
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return schema  # The contract says what is wrong with it.
        if hidden and hidden not in properties:
            raise WorkflowError(f"The tool {self.__name__}: it has no parameter {hidden}.")
        required = [*required, *(name for name in self._named() if name not in required)]
        return schema | {
            "properties": {name: each for name, each in properties.items() if name != hidden},
            "required": [name for name in required if name != hidden],
        }

    def _contract(self, description: str, schema: Json, listed: Json) -> ToolContract:
        def call(**arguments: Any) -> Any:
            return self._send(listed, arguments)

        terms = self._terms
        options: Json = {name: getattr(terms, name) for name in ("version", "timeout", "attempts", "max_output")}
        if write := self._write:
            options |= {name: getattr(write, name) for name in ("key", "amount", "idempotent", "settle")}
            options |= {"reconcile": write.reconcile, "postcondition": write.postcondition}
            options["external_id"] = write.external_id if callable(write.external_id) else self._external_id
            if isinstance(write.reconcile, Check):
                options["reconcile"] = functools.partial(self._find, write.reconcile)
            if isinstance(check := write.postcondition, Check):
                options["postcondition"] = lambda operation, _: self._find(check, operation)
        contract = ToolContract(
            call,
            access="write" if write else "read",
            name=self.__name__,
            description=description,
            schema=schema,
            resource=terms.resource,
            latest=self._latest,
            **options,
        )
        if strangers := [name for name in self._named() if name not in contract.signature.names]:
            raise WorkflowError(f"The tool {self.__name__}: it has no parameter {', '.join(strangers)}.")
        parameters = [*contract.signature.names, *([write.operation_id] if write and write.operation_id else [])]
        for each in write.checks if write else ():
            if fault := fault_in(each, parameters):
                raise WorkflowError(f"The tool {self.__name__}: {fault}")
        return contract

    def _send(self, listed: Json, arguments: Json) -> Any:
        def accept(listing: Mapping[str, Json]) -> None:
            if listing.get(self._name, {}).get("inputSchema") != listed["inputSchema"]:
                raise Rejected("Its schema has just changed, so it was not sent. Call it again.")

        operation, write, mask = current_operation(), self._write, self._connection.masked
        if write and write.operation_id:
            arguments[write.operation_id] = operation.id
        try:
            result = self._connection.call(
                self._name,
                arguments,
                operation.deadline + _GRACE_S,
                meta={OPERATION_ID_META: operation.id} if write else None,
                accept=accept if write else None,
            )
        except NotSentError as error:
            raise Retryable(str(error)) from None
        except McpError as error:
            raise self._classified(McpError(mask(str(error)), error.code), "", arguments) from None
        if result.get("isError"):
            said = mask(text := text_in(result))[:_MAX_ERROR_CHARS] or "It gave an error without a text."
            raise self._classified(McpError(said), text, arguments)
        if write and (replies := write_replies.get()) is not None:
            replies.append(self._masked_whole(result))
        return self._masked_whole(result) if self._raw and not write else mask(value_in(result))

    def _masked_whole(self, result: Json) -> Json:
        """Leaves the protocol's own words and binary data, which may hold a secret's letters by chance."""

        def block(fields: Json) -> Json:
            kept: Json = {name: fields[name] for name in ("type", "mimeType", "data", "blob") if name in fields}
            kept |= {"resource": block(fields["resource"])} if "resource" in fields else {}
            return {name: kept[name] if name in kept else mask(each) for name, each in fields.items()}

        mask = self._connection.masked
        return {name: list(map(block, each)) if name == "content" else mask(each) for name, each in result.items()}

    def _classified(self, error: McpError, text: str, arguments: Json) -> Exception:
        """Returns the error as the executor should take it. Only the application can say that a write had no effect."""
        if self._write is None:
            return Rejected(str(error))
        given = list(arguments.values())
        for kind, signs in ((Rejected, self._write.rejected), (Retryable, self._write.retryable)):
            if any(begins_error(sign, text, given) if isinstance(sign, str) else sign == error.code for sign in signs):
                return kind(str(error))
        return error

    def _find(self, check: Check, operation: Operation) -> Json | None:
        def accept(listing: Mapping[str, Json]) -> None:
            if check.tool not in listing:  # Its "not found" would be about the tool.
                raise McpError(f"The MCP server has no tool {check.tool}.")

        arguments, deadline = filled(check.arguments, operation), time.time() + self._terms.timeout
        try:  # It is judged unmasked: a mask would hide an effect that holds a secret.
            record = effect_in(self._connection.call(check.tool, arguments, deadline, accept=accept), check, operation)
        except McpError as error:
            raise McpError(self._connection.masked(str(error))[:_MAX_ERROR_CHARS], error.code) from None
        shown: Json | None = self._connection.masked(record)
        is_too_large = shown and len(json.dumps(shown)) > self._terms.max_output
        return {"found_by": check.tool} if is_too_large else shown  # Its size must not unsay the effect.

    def _external_id(self, output: Any) -> object:
        assert self._write is not None
        with contextlib.suppress(LookupError):
            return field_at(parsed(output), self._write.external_id)
        return None
