"""One call of a model, and its reply. That is folded in memory, so it waits for no worker and no capture."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from runfold.producers.adapters.portable.error_kinds import ErrorKind, error_kind
from runfold.producers.adapters.portable.parts import FUNCTION_CALLS, Message, Text, ToolCall, Value
from runfold.producers.adapters.registry import conversation_form
from runfold.producers.adapters.wire.shapes import Json
from runfold.projections.fold.facts import Fact
from runfold.projections.fold.status import total
from runfold.projections.views.builder import view_of_events
from runfold.projections.views.models import CallView, CitationView, ToolRequestView, UsageView
from runfold.rollout.portable.renderer import caveats, render
from runfold.rollout.portable.request import Held, Request
from runfold.rollout.targets import Clients, Target
from runfold.run import Run
from runfold.schemas import Api, Event, Reason, RunfoldError, State
from runfold.schemas.text import joined
from runfold.schemas.vocabulary import BAD_STATES, SCRIPTED_HEADER
from runfold.workflows.errors import WorkflowError
from runfold.workflows.loop.call_events import CallEvents
from runfold.workflows.loop.conversation import UNSEEN
from runfold.workflows.loop.reading import OnText, aemit, aread, emit, read
from runfold.workflows.recorded_run import WAITING


class Failure(Value):
    """An error of the provider's, or of the way there. `code` is the provider's own word."""

    kind: ErrorKind
    message: str
    status: int | None = None
    code: str | None = None

    @property
    def is_transient(self) -> bool:
        """Returns whether the same request may succeed later. That does not say that it had no effect."""
        return self.kind in ("rate_limit", "unavailable", "timeout", "connection", "provider")


class Reply(Value):
    """What came of one call, whichever API it went to, in the words of the call's view."""

    state: str
    reason: str | None = None
    text: str = ""
    refusal: str = ""
    output: Any = None
    """The structured output, if the call completed and it fits the schema."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_requests: tuple[ToolRequestView, ...] = ()
    """The same, for `run.execute`. Only a call that ended waiting for them has either."""
    hosted_tools: tuple[str, ...] = ()
    citations: tuple[CitationView, ...] = ()
    usage: UsageView = UsageView()
    error: Failure | None = None
    model: str | None = None
    held: Held | None = None
    """For `Request.continues`, if the provider stored it."""
    call_id: str | None = None
    scripted: bool = False
    caveats: tuple[str, ...] = ()

    @property
    def message(self) -> Message | None:
        """Returns the reply as a message for `Request.then`, or None if the model said nothing."""
        parts: tuple[Text | ToolCall, ...] = (*([Text(text=self.text)] if self.text else []), *self.tool_calls)
        return Message(role="assistant", parts=parts) if parts else None


def send(
    run: Run, clients: Clients, target: Target, request: Request, *, stream: bool = False, on_text: OnText | None = None
) -> Reply:
    """Calls the model once, and runs no tool. A provider's error is a reply too, but one of `on_text` is raised."""
    call, collector = prepared(clients, target, request, stream=stream), ReplyCollector(run.run_id)
    try:
        with collector.collecting():
            read(call(), collector, on_text)
    except Exception as error:
        reply = collector.reply(error, caveats(request, target))
        emit(collector, on_text)
        return reply
    return collector.reply(None, caveats(request, target))


async def asend(
    run: Run, clients: Clients, target: Target, request: Request, *, stream: bool = False, on_text: OnText | None = None
) -> Reply:
    """Calls the model once as `send` does, through the async client."""
    call, collector = prepared(clients, target, request, stream=stream, is_async=True), ReplyCollector(run.run_id)
    try:
        with collector.collecting():
            await aread(await call(), collector, on_text)
    except Exception as error:
        reply = collector.reply(error, caveats(request, target))
        await aemit(collector, on_text)
        return reply
    return collector.reply(None, caveats(request, target))


def prepared(
    clients: Clients, target: Target, request: Request, *, stream: bool = False, is_async: bool = False
) -> Callable[[], Any]:
    """Returns the SDK's method with its arguments. Raises `UnsupportedError` or `TargetError`."""
    arguments = for_client(clients, target, render(request, target), stream, is_async)
    return functools.partial(clients.method(target, is_async=is_async, stream=stream), **arguments)


def for_client(clients: Clients, target: Target, arguments: Json, stream: bool, is_async: bool) -> Json:
    """Vertex mixes functions with its own tools unasked, and refuses the setting that the Gemini API needs for it."""
    if getattr(clients.client(target, is_async=is_async), "vertexai", False):
        arguments.get("config", {}).get("tool_config", {}).pop("include_server_side_tool_invocations", None)
    return arguments | (conversation_form(target.api).stream_arguments(arguments) if stream else {})


class ReplyCollector(CallEvents):
    def reply(self, raised: Exception | None = None, notes: Iterable[str] = ()) -> Reply:
        """What the SDK raised is raised again, unless it is only its way to say that the call ended badly."""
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
        asked = last.tool_requests if last.state in WAITING else []
        request = next(each.detail.request for each in self.streams[last.id] if each.detail and each.detail.request)
        held_id = last.provider_object_id if request.stored and last.state != State.FAILED else None
        return Reply(
            **last.model_dump(include={"state", "reason", "refusal", "model"}),
            text=joined([call.text for call in pieces]),
            output=last.structured_output if last.state == State.COMPLETED else None,
            tool_calls=tuple(filter(None, map(tool_call, asked))),
            tool_requests=tuple(asked),
            hosted_tools=tuple(each.name for call in pieces for each in call.hosted_tool_calls),
            citations=tuple(each for call in pieces for each in call.citations),
            usage=_total([call.usage for call in calls if call is last or call.usage.certainty != "unknown"]),
            error=_failure(last, raised),
            held=Held(api=Api(last.api or ""), id=held_id) if held_id else None,
            call_id=last.id,
            scripted=any(map(says_scripted, self.events)),
            caveats=tuple(notes),
        )


def says_scripted(event: Event | Fact) -> bool:
    return bool(event.detail and event.detail.reply and SCRIPTED_HEADER in event.detail.reply.headers)


def tool_call(request: ToolRequestView) -> ToolCall | None:
    """Returns None for what is no function, such as computer use. The ledger's id stands in for a missing one."""
    if request.type not in FUNCTION_CALLS or not request.name or not isinstance(request.arguments, dict):
        return None
    return ToolCall(id=request.call_id or request.id, name=request.name, arguments=request.arguments)


def _total(usages: list[UsageView]) -> UsageView:
    counts = [name for name in UsageView.model_fields if name.endswith("_tokens")]
    sums = {name: total(getattr(each, name) for each in usages) for name in counts}
    units = {name: sum(each.units.get(name, 0) for each in usages) for usage in usages for name in usage.units}
    certainty = "final" if all(each.certainty == "final" for each in usages) else "partial"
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
