"""Answers a guarded tool from a playback. No body, reconcile, postcondition or compensation is called from here."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import structs

from runfold.producers.recording.entry import OpenEntry
from runfold.producers.tap.playback import OPERATIONS_PATH, TOOL_PATH, PlaybackError, PlaybackTransport
from runfold.schemas import Closing, Detail, Draft, Kind, Receipt, ToolStatus, Use
from runfold.workflows.authority.approval_records import open_approval
from runfold.workflows.authority.store import READ_ONLY
from runfold.workflows.context import ToolContext, ToolEventWriter
from runfold.workflows.contracts import ToolContract
from runfold.workflows.errors import WorkflowError
from runfold.workflows.executor import Proposal, name_of, subject_of
from runfold.workflows.results import ToolResult


class PlaybackQuery(msgspec.Struct, kw_only=True):
    """The use of a tool by its arguments, or the undoing of an operation."""

    tool: str | None = None
    digest: str | None = None
    arguments: str | None = None
    """The arguments, as they would be recorded."""
    call_id: str | None = None
    compensates: str | None = None
    lacks_defaults: bool = False
    """The tool's schema is not in the recording, so the recorded arguments may have more."""


class PlayedOperation(msgspec.Struct, kw_only=True):
    """The operations that a run has met so far."""

    states: dict[str, str]
    news: list[Draft]
    """What was said of them outside any use."""


def recorded_definition(playback: PlaybackTransport, tool: str, names: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns the description and schema with which a tool was offered to a model. If it never was, any call fits."""
    if definition := playback.offered.get(tool):
        return definition["description"], definition["schema"]
    return "", {"properties": {name: {} for name in names}, "additionalProperties": True}


class PlayedTool:
    """Answers for an entry's tools.

    The recorded events go into the playback's own ledger, whose view then reads as the run's did.
    """

    def __init__(self, tool_context: ToolContext, entry: OpenEntry, playback: PlaybackTransport) -> None:
        self._tool_context, self._entry, self._playback = tool_context, entry, playback

    def use(self, proposal: Proposal) -> ToolResult:
        contract, arguments, request = proposal.contract, proposal.arguments, proposal.request
        query = PlaybackQuery(
            tool=contract.name,
            digest=arguments.digest,
            arguments=self._tool_context.storable(self._entry, arguments.json),
            call_id=request.call_id if request else None,
            lacks_defaults=contract.latest is not None and contract.name not in self._playback.offered,
        )
        use = Use(tool=contract.name, access=contract.access, request=request.id if request else None)
        drafts = self._ask(query, use)
        result = replace(_result(contract, drafts), request=request)
        self._write(drafts, use)
        if result.status == ToolStatus.WAITING_FOR_APPROVAL and result.approval_id:  # The application may grant it.
            authority, subject = self._tool_context.authority, subject_of(self._tool_context, self._entry, proposal)
            seen = authority.read_state(subject)
            if seen.approval is None or seen.approval.id != result.approval_id:
                open_approval(authority, subject, seen, result.approval_id)
        return result

    def compensate(self, operation_id: str, contracts: Mapping[str, ToolContract]) -> ToolResult:
        use = Use(tool="compensation", access="write")
        drafts = self._ask(PlaybackQuery(compensates=operation_id), use)
        name = _use_in(drafts).tool
        if name not in contracts:
            raise WorkflowError(f"The recorded run undid {operation_id} with {name}, which no tool here names.")
        result = _result(contracts[name], drafts)
        self._write(drafts, use)
        return result

    def reconcile(self) -> dict[str, str]:
        played = msgspec.convert(
            self._playback.ask(OPERATIONS_PATH, {"run_id": self._entry.owner.run_id}), PlayedOperation
        )
        for draft in played.news:
            ToolEventWriter(self._entry).write(Kind(draft.kind), draft.detail or Detail(), draft.text)
        self._tool_context.runtime.commit()
        return played.states

    def _ask(self, query: PlaybackQuery, use: Use) -> list[Draft]:
        try:
            return msgspec.convert(self._playback.ask(TOOL_PATH, msgspec.to_builtins(query)), list[Draft])
        except PlaybackError as error:  # Frameworks catch a tool's errors, and the run must not then read completed.
            closing = Detail(closing=Closing(how=ToolStatus.FAILED, error_type="unavailable"))
            self._write(
                [Draft(Kind.TOOL_PROPOSED, None, Detail(use=use)), Draft(Kind.TOOL_CLOSED, str(error), closing)], use
            )
            raise

    def _write(self, drafts: list[Draft], use: Use) -> None:
        event_writer = ToolEventWriter(self._entry)
        for draft in drafts:
            detail = draft.detail or Detail()
            if detail.use:  # It names the model's request by a stream, which is another here.
                detail = structs.replace(detail, use=structs.replace(detail.use, request=use.request))
            event_writer.write(Kind(draft.kind), detail, draft.text)
            if detail.closing and detail.closing.error_type == READ_ONLY.code:
                self._entry.mark_write_refused()
        self._tool_context.runtime.commit()


def _use_in(drafts: list[Draft]) -> Use:
    return next(draft.detail.use for draft in drafts if draft.detail and draft.detail.use)


def _result(contract: ToolContract, drafts: list[Draft]) -> ToolResult:
    """Returns the result that the drafts record. The last of the drafts closes the use."""
    fields: dict[str, Any] = {"tool": contract.name, "operation_id": _use_in(drafts).operation_id}
    said = stored = None
    for draft in drafts:
        detail = draft.detail or Detail()
        if detail.approval:
            fields["approval_id"] = detail.approval.id
        if (attempt := detail.attempt) and draft.kind == Kind.TOOL_INTENDED:
            fields |= {"is_duplicate": False, "approval_id": attempt.approval_id}
        elif attempt and draft.kind == Kind.TOOL_RECEIPT:
            fields["external_id"] = attempt.external_id
            if attempt.source == "earlier":
                fields["is_duplicate"] = attempt.receipt != Receipt.ABSENT
            if attempt.receipt == Receipt.SUCCEEDED:
                stored = draft.text or stored
            elif attempt.source == "executor":
                said = draft.text
    last = drafts[-1]
    closing = (last.detail and last.detail.closing) or Closing(how=ToolStatus.FAILED)
    if closing.how == ToolStatus.SUCCEEDED and closing.error_type is None:
        if (output := contract.signature.stored_output(stored)) is None:
            raise PlaybackError(
                f"The recorded result of {contract.name} does not fit its return type: it was redacted or not kept, "
                "or the type has changed. The tool did not run."
            )
        fields |= {"output": output.value, "output_json": output.json}
    exception = _exception(closing.exception, said)
    status = ToolStatus(closing.how)
    return ToolResult(status=status, error=closing.error_type, message=last.text or "", exception=exception, **fields)


def _exception(name: str | None, message: str | None) -> Exception | None:
    """Returns an exception of a class that this process has loaded, with only its message. Nothing is imported."""
    kind = next((each for each in _family(Exception) if _is_named(each, name)), None) if name else None
    if kind is None:
        return None
    arguments = () if message is None else (message,)
    with contextlib.suppress(Exception):
        if str(error := kind(*arguments)) == (message or ""):
            return error
    # Its constructor wants more than the message, or adds to it.
    try:
        members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": kind.__module__}
        twin: type[Exception] = type(kind.__name__, (kind,), members)
        return twin(*arguments)
    except TypeError:
        return None


def _is_named(kind: type[Exception], name: str) -> bool:
    """Returns whether a class has the recorded name.

    runfold's own classes match by their name alone, because their modules differ between versions.
    """
    if name.startswith("runfold.") and kind.__module__.startswith("runfold."):
        return kind.__qualname__ == name.rpartition(".")[2]
    return name_of(kind) == name


def _family(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for each in type.__subclasses__(kind):
        yield from _family(each)
