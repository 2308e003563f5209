"""Makes a reply from what the tap recorded of a call. It folds in memory, so it waits for no worker and no capture."""

from typing import Final

from runfold.producers.adapters.portable.error_kinds import ErrorKind, error_kind
from runfold.producers.adapters.portable.parts import FUNCTION_CALLS, ToolCall
from runfold.projections.fold.facts import Fact
from runfold.projections.views.builder import view_of_events
from runfold.projections.views.models import CallView, ToolRequestView, UsageView
from runfold.rollout.portable.reply import Failure, Reply
from runfold.rollout.portable.request import Held
from runfold.schemas import Api, Event, Reason, RunfoldError, State
from runfold.schemas.text import joined
from runfold.schemas.vocabulary import BAD_STATES, SCRIPTED_HEADER
from runfold.workflows.errors import WorkflowError
from runfold.workflows.loop.call_events import CallEvents
from runfold.workflows.loop.conversation import UNSEEN

_COUNTS: Final = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "reasoning_tokens")


class ReplyCollector(CallEvents):
    def reply(self, raised: Exception | None = None) -> Reply:
        """Returns the reply.

        What the SDK raised is raised again, unless it is only its way to say that the call ended badly.
        """
        self._entry.latest_turns()
        calls = view_of_events(self._run_id, self.events).calls if self.events else []
        if raised is not None:
            is_ours = isinstance(raised, RunfoldError) or isinstance(raised.__cause__, RunfoldError)
            if is_ours or self.is_emitting or not calls or calls[-1].state not in BAD_STATES:
                raise raised
        if not calls:
            raise WorkflowError(UNSEEN)
        last = calls[-1]
        pieces = [*(call for call in calls[:-1] if call.reason == Reason.PAUSED), last]
        asked = last.tool_requests if last.state in (State.WAITING_FOR_TOOL, State.WAITING_FOR_APPROVAL) else []
        request = next(each.detail.request for each in self.streams[last.id] if each.detail and each.detail.request)
        is_held = request.stored and last.provider_object_id and last.state != State.FAILED
        return Reply(
            state=last.state,
            reason=last.reason,
            text=joined([call.text for call in pieces]),
            refusal=last.refusal,
            output=last.structured_output if last.state == State.COMPLETED else None,
            tool_calls=tuple(filter(None, map(tool_call, asked))),
            tool_requests=tuple(asked),
            hosted_tools=tuple(each.name for call in pieces for each in call.hosted_tool_calls),
            citations=tuple(each for call in pieces for each in call.citations),
            usage=_total([call.usage for call in calls if call is last or call.usage.certainty != "unknown"]),
            error=_failure(last, raised),
            model=last.model,
            held=Held(api=Api(last.api or ""), id=last.provider_object_id or "") if is_held else None,
            call_id=last.id,
            scripted=any(map(says_scripted, self.events)),
        )


def says_scripted(event: Event | Fact) -> bool:
    return bool(event.detail and event.detail.reply and SCRIPTED_HEADER in event.detail.reply.headers)


def tool_call(request: ToolRequestView) -> ToolCall | None:
    """Returns a request as a portable call, or None for what is no function, such as computer use.

    Where the provider gave no id, the ledger's serves.
    """
    if request.type not in FUNCTION_CALLS or not request.name or not isinstance(request.arguments, dict):
        return None
    return ToolCall(id=request.call_id or request.id, name=request.name, arguments=request.arguments)


def _total(usages: list[UsageView]) -> UsageView:
    counts = {name: [n for each in usages if (n := getattr(each, name)) is not None] for name in _COUNTS}
    units = {name: sum(each.units.get(name, 0) for each in usages) for usage in usages for name in usage.units}
    certainty = "final" if all(each.certainty == "final" for each in usages) else "partial"
    sums = {name: sum(each) if each else None for name, each in counts.items()}
    return usages[-1].model_copy(update={**sums, "units": units, "certainty": certainty}) if usages[1:] else usages[0]


def _failure(call: CallView, raised: Exception | None) -> Failure | None:
    error, status = call.error, call.http_status
    if call.reason == Reason.INVALID_OUTPUT or (raised is None and call.state != State.FAILED):
        return None
    code = (error.code or error.type) if error else None
    message = (error.message if error else None) or call.reason or call.state
    if call.provider_status is None and (status or 200) < 300 and (status is None or call.state != State.FAILED):
        kind = ErrorKind.TIMEOUT if "Timeout" in str(code) else ErrorKind.CONNECTION
    else:
        kind = error_kind(status, error.type, error.code, message) if error else error_kind(status, None, None, "")
    return Failure(kind=kind, message=message, status=status, code=code)
