"""Ties the use of a tool to the model's request for it. A request may run only if its call ended waiting for it."""

import contextlib
import json
from typing import Any, Final

from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.turns import Turn
from runfold.projections.views.models import ToolRequestView
from runfold.schemas import Kind, ToolStatus
from runfold.workflows.arguments.signatures import Arguments
from runfold.workflows.context import ToolContext
from runfold.workflows.contracts import ToolContract
from runfold.workflows.errors import WorkflowError
from runfold.workflows.late_requests import late_requests
from runfold.workflows.recorded_run import WAITING, RecordedRun
from runfold.workflows.results import DROPPED

Refusal = tuple[str, str] | None

_CONFLICT: Final = "call_unfinished", "The model's reply gave this call with different arguments, so it may not run."


def _refusal(state: str | None) -> Refusal:
    if state in WAITING:
        return None
    return "call_unfinished", f"The model call that asked for it is {state or 'still open'}, so it may not run."


def requests_in(turn: Turn, kind: str = Kind.TOOL_REQUEST) -> list[ToolRequestView]:
    return [
        ToolRequestView(
            id=f"{turn.stream_id}/{number}",
            call_id=tool.call_id,
            name=tool.name,
            arguments=json.loads(text),
            redacted=False,
            type=tool.type,
            server=tool.server,
        )
        for number, (each, tool, text) in enumerate(turn.requests)
        if each == kind
    ]


def latest(tool_context: ToolContext, entry: OpenEntry, kind: str = Kind.TOOL_REQUEST) -> list[ToolRequestView]:
    """Returns the requests of the latest call, if it ended waiting for them.

    An entry that has made no call also gets, before those, the requests that the conversation has gone on without.
    """
    if turns := entry.latest_turns():
        if turns[-1].in_session:  # Its stream was opened before the latest send.
            settled = {call_id for turn in turns for each, call_id in turn.settled if each == kind}
            waiting = (turn for turn in turns if turn.in_session and turn.state in WAITING)
            asked = {each.call_id: each for turn in waiting for each in requests_in(turn, kind)}
            return [each for call_id, each in asked.items() if call_id not in settled]
        return requests_in(turns[-1], kind) if turns[-1].state in WAITING else []
    calls = tool_context.runtime.view(entry.owner.run_id).calls
    waiting_call = calls[-1] if calls and calls[-1].state in WAITING else None
    if kind != Kind.TOOL_REQUEST:
        return waiting_call.approval_requests if waiting_call else []
    latest = waiting_call.tool_requests if waiting_call else []
    return [*late_requests(tool_context, RecordedRun(tool_context, entry.owner.run_id), latest), *latest]


def recorded(
    tool_context: ToolContext, entry: OpenEntry, request: ToolRequestView, kind: str = Kind.TOOL_REQUEST
) -> tuple[ToolRequestView, Refusal]:
    """Returns a request as this entry's memory or else the ledger has it, and why it may not run."""
    if not isinstance(request, ToolRequestView):
        raise WorkflowError(f"Execute a request from run.tool_requests() or a view, not a {type(request).__name__}.")
    for turn in entry.latest_turns():
        if request.id.startswith(f"{turn.stream_id}/"):
            for each in requests_in(turn, kind):
                if each.id == request.id:
                    return each, _refusal(turn.state)
    for call in tool_context.runtime.view(entry.owner.run_id).calls:
        for each in call.tool_requests if kind == Kind.TOOL_REQUEST else call.approval_requests:
            if each.id == request.id:
                if each.arguments is None:
                    raise WorkflowError(f"The arguments of {each.name} were not captured. Call the tool yourself.")
                return each, _refusal(call.state)
    raise WorkflowError(f"The run {entry.owner.run_id!r} holds no tool request {request.id!r}.")


def left_behind(tool_context: ToolContext, entry: OpenEntry, request: ToolRequestView) -> Refusal:
    """Refuses a write that was asked for before the run left a stopped bundle, unless it has begun to run or wait."""
    if not (stopped_at := max((each.stopped_at or 0 for each in entry.restrictions), default=0)):
        return None
    run = RecordedRun(tool_context, entry.owner.run_id)
    if any(
        use.request == request.id and (use.approval_id or use.status != ToolStatus.REFUSED) for use in run.view.tools
    ):
        return None
    calls = (
        call
        for call in run.view.calls
        for each in (*call.tool_requests, *call.approval_requests)
        if each.id == request.id
    )
    return DROPPED if any(run.call(call).started_at < stopped_at for call in calls) else None


def check_unchanged(
    tool_context: ToolContext, entry: OpenEntry, request: ToolRequestView, arguments: Arguments
) -> None:
    """Raises unless an earlier use saw the same arguments as those read back from a redacted event."""
    uses = tool_context.runtime.view(entry.owner.run_id).tools
    if not any(use.request == request.id and arguments.are_those_of(use.digest) for use in uses):
        raise WorkflowError(f"The arguments of {request.name} were redacted in the log. Call the tool yourself.")


def behind(entry: OpenEntry, contract: ToolContract, arguments: Arguments) -> tuple[ToolRequestView | None, Refusal]:
    """Returns the request behind a direct call, if there is one.

    SDKs and frameworks hand on requests from cut streams.
    """
    turns = entry.latest_turns()
    for turn in reversed(turns):
        for tool, text in turn.conflicts:
            with contextlib.suppress(ValueError):
                if tool.name == contract.name and _are_same(contract, json.loads(text), arguments):
                    return None, _CONFLICT
        for each in requests_in(turn) if any(tool.name == contract.name for _, tool, _ in turn.requests) else ():
            with contextlib.suppress(ValueError):
                if each.name == contract.name and _are_same(contract, each.arguments, arguments):
                    return each, _refusal(turn.state)
    # Some frameworks mend arguments that were cut, or know the tool by another name.
    if turns and turns[-1].conflicts and (contract.writes or contract.name in (t.name for t, _ in turns[-1].conflicts)):
        return None, _CONFLICT
    if contract.writes and turns and turns[-1].state is not None and (turns[-1].requests or turns[-1].has_fragment):
        return None, _refusal(turns[-1].state)
    return None, None


def _are_same(contract: ToolContract, given: Any, arguments: Arguments) -> bool:
    asked = contract.signature.from_program(given)
    return (asked.json, asked.normal) == (arguments.json, arguments.normal)
