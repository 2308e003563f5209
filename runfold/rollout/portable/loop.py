"""The ready loop for a portable request, and the handover of a conversation from one API to another."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from runfold import workflows
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.parts import Message, ToolOutput
from runfold.producers.adapters.registry import portable_form
from runfold.rollout.portable.client import Failure, Reply, ReplyCollector, for_client, tool_call
from runfold.rollout.portable.history import RunHistory
from runfold.rollout.portable.renderer import caveats, render, settings, unsupported
from runfold.rollout.portable.request import Request, ToolSpec, UnsupportedError
from runfold.rollout.targets import Clients, Target
from runfold.schemas import Reason, State
from runfold.workflows.late_requests import late_uses
from runfold.workflows.loop.call_events import CallEvents
from runfold.workflows.loop.conversation import Conversation
from runfold.workflows.loop.driver import DEFAULT_MAX_TURNS, adrive, drive
from runfold.workflows.loop.reading import OnText
from runfold.workflows.loop.resume import CannotResumeError, check_answer_is_latest, was_read
from runfold.workflows.loop.sdks import form_of
from runfold.workflows.loop.steps import LoopRun, Step, Wait
from runfold.workflows.recorded_run import RecordedRun, was_answered
from runfold.workflows.results import ToolResult


@dataclass(frozen=True, kw_only=True)
class Outcome(workflows.Outcome):
    error: Failure | None = None
    """The provider's, if the last call met one."""
    caveats: list[str] = field(default_factory=list)


class _CallFailed(Exception):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def converse(
    run: LoopRun,
    clients: Clients,
    target: Target,
    request: Request,
    *,
    max_turns: int = DEFAULT_MAX_TURNS,
    stream: bool = False,
    on_text: OnText | None = None,
) -> Outcome:
    """Calls the model and runs the run's tools, until it is done or the run must wait.

    A request without messages resumes the run's conversation, whichever API it was on.
    """
    conversation = _PortableConversation(run, clients, target, request, max_turns, stream=stream, is_async=False)
    try:
        return conversation.finished(drive(conversation, run, conversation.method, on_text))
    except _CallFailed as failed:
        return conversation.failed(failed.reply)


async def aconverse(
    run: LoopRun,
    clients: Clients,
    target: Target,
    request: Request,
    *,
    max_turns: int = DEFAULT_MAX_TURNS,
    stream: bool = False,
    on_text: OnText | None = None,
) -> Outcome:
    """Runs the loop as `converse` does, through the async client."""
    conversation = _PortableConversation(run, clients, target, request, max_turns, stream=stream, is_async=True)
    try:
        return conversation.finished(await adrive(conversation, run, conversation.method, on_text))
    except _CallFailed as failed:
        return conversation.failed(failed.reply)


def with_tools_of(run: LoopRun, request: Request) -> Request:
    named = {tool.name for tool in request.tools}
    return request.but(
        tools=[*request.tools, *(each for each in map(ToolSpec.of, run.tools) if each.name not in named)]
    )


def _with_late(request: Request | workflows.Outcome, late: list[ToolResult]) -> Request | workflows.Outcome:
    """Returns the request with each call that the conversation went on without, and its result."""
    for result in late:
        if isinstance(request, Request) and result.request and (call := tool_call(result.request)):
            output = ToolOutput(call_id=call.id, content=result.content, is_error=result.is_error)
            request = request.then(Message(role="assistant", parts=(call,)), Message(role="user", parts=(output,)))
    return request


class _PortableConversation(Conversation):
    def __init__(
        self,
        run: LoopRun,
        clients: Clients,
        target: Target,
        request: Request,
        max_turns: int,
        *,
        stream: bool,
        is_async: bool,
    ) -> None:
        request = with_tools_of(run, request)
        reasons = unsupported(request, target)
        if Capability.BACKGROUND in request.capabilities:
            reasons.append("The loop of a portable request follows no job. Start a background job with send.")
        if reasons:
            raise UnsupportedError(reasons)
        self._target, self._request, self._caveats = target, request, caveats(request, target)
        self.method = clients.method(target, is_async=is_async, stream=stream)
        self.collector, form = ReplyCollector(run.run_id), form_of(self.method, target.api)
        arguments = for_client(clients.client(target, is_async=is_async), settings(request, target))
        arguments |= form.stream_arguments(arguments) if stream else {}
        super().__init__(run, form, arguments, max_turns, offers_tools=False)

    def _new_events(self) -> ReplyCollector:
        self.collector = ReplyCollector(self._run.run_id)
        return self.collector

    @contextlib.contextmanager
    def asking(self) -> Iterator[CallEvents]:
        try:
            with super().asking() as events:
                yield events
        except Exception as error:
            raise _CallFailed(self.collector.reply(error)) from error

    def steps(self) -> Generator[Step, Any, workflows.Outcome]:
        request = self._request
        if request.messages and not request.messages[-1].tool_calls:
            return (yield from self._from(request))
        recorded = yield from self._recorded()
        view = yield Wait(lambda: self._tool_context.runtime.view(self._run.run_id))
        self._tools.doubts_writes = any(use.access == "write" for use in view.tools)
        if request.messages and not view.calls:
            return (yield from self._from(request))  # Which says that its calls have no outputs.
        history = RunHistory(self._tool_context, view)
        last = history.last
        self._reply_id = recorded.call(last).created.stream.id
        if not request.messages:
            if (yield Wait(lambda: self._goes_on_as_it_was(history))):
                return (yield from super().steps())  # As it was on the wire, signed reasoning included.
            is_over = was_answered(last) and not history.asked and last.reason != Reason.PAUSED
            if not (yield Wait(lambda: late_uses(self._tool_context, recorded))):
                check_answer_is_latest(last, view)
                if is_over:
                    return (yield from self._over(history, recorded))
            request = yield Wait(lambda: history.resumed(self._request))
            late = yield from self._tools.late(recorded, history.asked)
            if is_over and not late:
                return (yield from self._over(history, recorded))
            self._replaces = history.replaced_by(self._request)
            self._links = {name: link for name, link in self._links.items() if name == "container"}  # All is sent anew.
            return (yield from self._from(_with_late((yield from self._answered(request, history)), late)))
        return (yield from self._from((yield from self._answered(request, history))))

    def _over(self, history: RunHistory, recorded: RecordedRun) -> Generator[Step, Any, workflows.Outcome]:
        last = history.last
        self._is_repeat = was_read(recorded, last, self._entry.id)
        output = last.structured_output if last.state == State.COMPLETED else None
        return (yield from self._concluded((last.state, last.reason), history.text, output))

    def _goes_on_as_it_was(self, history: RunHistory) -> bool:
        last, request = history.last, self._request
        if (last.api, last.requested_model) != (self._target.api, self._target.model):
            return False
        with contextlib.suppress(CannotResumeError):  # What is not portable can still go back where it came from.
            if portable_form(self._target.api).instructions_in_messages:
                if request.instructions and request.instructions != history.request.instructions:
                    return False
                request = request.but(instructions=history.request.instructions)
            self._caveats += (lost := history.lost_by(request))
            self._asks_for_less = bool(lost)
        return True

    def _answered(self, request: Request, history: RunHistory) -> Generator[Step, Any, Request | workflows.Outcome]:
        """Runs the tools that the run's latest call still waits for, if those are what the request ends with."""
        calls = request.messages[-1].tool_calls if request.messages else []
        if not calls or calls != [tool_call(each) for each in history.asked]:
            return request

        def with_outputs(outputs: list[tuple[str, bool]]) -> Request:
            pairs = zip(calls, outputs, strict=True)
            parts = [ToolOutput(call_id=call.id, content=content, is_error=bad) for call, (content, bad) in pairs]
            return request.then(Message(role="user", parts=tuple(parts)))

        render(with_outputs([("", False)] * len(calls)), self._target)  # No tool runs whose result could not be sent.
        self._caveats = caveats(request, self._target)
        results, stop = yield from self._tools.executed(history.asked)
        if stop:
            return (yield from self._concluded(stop, history.text, None))
        return with_outputs([(result.content, result.is_error) for result in results])

    def _from(self, request: Request | workflows.Outcome) -> Generator[Step, Any, workflows.Outcome]:
        if not isinstance(request, Request):
            return request
        self._unsent = render(request, self._target)[self._form.key]
        self._caveats = caveats(request, self._target)
        return (yield from super().steps())

    def finished(self, outcome: workflows.Outcome) -> Outcome:
        has_failed = outcome.state == State.FAILED and bool(self.collector.events)
        return Outcome(
            **vars(outcome), error=self.collector.reply().error if has_failed else None, caveats=self._caveats
        )

    def failed(self, reply: Reply) -> Outcome:
        return Outcome(
            state=reply.state,
            reason=reply.reason,
            text=reply.text,
            results=self._tools.results,
            conversation=self._history,
            error=reply.error,
            caveats=self._caveats,
        )
