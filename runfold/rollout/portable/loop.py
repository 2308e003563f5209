"""The ready loop for a portable request, and the handover of a conversation from one API to another."""

import contextlib
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, cast

from runfold import workflows
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.parts import Message, ToolCall, ToolOutput
from runfold.producers.adapters.registry import portable_form
from runfold.rollout.portable.client import Failure, ReplyCollector, for_client, tool_call
from runfold.rollout.portable.history import RunHistory
from runfold.rollout.portable.renderer import caveats, render, settings, unsupported
from runfold.rollout.portable.request import Request, ToolSpec, UnsupportedError
from runfold.rollout.targets import Clients, Target
from runfold.schemas import Reason, State
from runfold.workflows.late_requests import late_uses
from runfold.workflows.loop.conversation import Conversation, LoopReply
from runfold.workflows.loop.driver import DEFAULT_MAX_TURNS, adrive, drive
from runfold.workflows.loop.reading import OnText
from runfold.workflows.loop.resume import CannotResumeError, check_answer_is_latest, was_read
from runfold.workflows.loop.sdks import form_of
from runfold.workflows.loop.steps import Ask, LoopRun, Poll, Step, Wait
from runfold.workflows.recorded_run import was_answered
from runfold.workflows.results import ToolResult


@dataclass(frozen=True, kw_only=True)
class Outcome(workflows.Outcome):
    error: Failure | None = None
    """The provider's, if the last call met one."""
    caveats: list[str] = field(default_factory=list)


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
    conversation = _PortableConversation(run, clients, target, request, max_turns, stream, is_async=False)
    return cast(Outcome, drive(conversation, on_text))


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
    conversation = _PortableConversation(run, clients, target, request, max_turns, stream, is_async=True)
    return cast(Outcome, await adrive(conversation, on_text))


def with_tools_of(run: LoopRun, request: Request) -> Request:
    named = {tool.name for tool in request.tools}
    return request.but(
        tools=[*request.tools, *(each for each in map(ToolSpec.of, run.tools) if each.name not in named)]
    )


class _PortableConversation(Conversation):
    _events: ReplyCollector

    def __init__(
        self, run: LoopRun, clients: Clients, target: Target, request: Request, turns: int, stream: bool, is_async: bool
    ) -> None:
        request = with_tools_of(run, request)
        reasons = unsupported(request, target)
        if Capability.BACKGROUND in request.capabilities:
            reasons.append("The loop of a portable request follows no job. Start a background job with send.")
        if reasons:
            raise UnsupportedError(reasons)
        self._target, self._request, self._caveats = target, request, caveats(request, target)
        self._error: Failure | None = None
        method = clients.method(target, is_async=is_async, stream=stream)
        arguments = for_client(clients, target, settings(request, target), stream, is_async)
        super().__init__(run, form_of(method, target.api), method, arguments, turns, offers_tools=False)

    def _new_events(self) -> ReplyCollector:
        return ReplyCollector(self._run.run_id)

    def _exchange(self, step: Ask | Poll) -> Generator[Step, Any, LoopReply]:
        """A provider's error ends the loop as a reply does. Any other is raised again."""
        try:
            return (yield from super()._exchange(step))
        except Exception as error:
            failed = self._events.reply(error)
            self._error, self._reply, self._reply_id = failed.error, None, None
            return LoopReply(failed.state, failed.reason, [], [], failed.text)

    def steps(self) -> Generator[Step, Any, Outcome]:
        if isinstance(outcome := (yield from self._opening()), Request):
            self._unsent, self._caveats = render(outcome, self._target)[self._form.key], caveats(outcome, self._target)
        if not isinstance(outcome, workflows.Outcome):
            outcome = yield from super().steps()
        if outcome.state == State.FAILED and self._events.events:
            self._error = self._error or self._events.reply().error
        return Outcome(**vars(outcome), error=self._error, caveats=self._caveats)

    def _opening(self) -> Generator[Step, Any, Request | workflows.Outcome | None]:
        """Returns the first request, or how the loop ends without one.

        Returns None where the conversation is restored as it was on the wire, signed reasoning included.
        """
        request = self._request
        if request.messages and not request.messages[-1].tool_calls:
            return request
        recorded = yield from self._recorded()
        view = yield Wait(lambda: self._tool_context.runtime.view(self._run.run_id))
        self._tools.doubts_writes = any(use.access == "write" for use in view.tools)
        if request.messages and not view.calls:
            return request  # Rendering it says that its calls have no outputs.
        history = RunHistory(self._tool_context, view)
        last = history.last
        self._reply_id = recorded.call(last).created.stream.id
        if request.messages:
            return (yield from self._answered(request, history, []))
        if (yield Wait(lambda: self._goes_on_as_it_was(history))):
            return None
        is_over = was_answered(last) and not history.asked and last.reason != Reason.PAUSED
        if not (has_late := (yield Wait(lambda: late_uses(self._tool_context, recorded)))):
            check_answer_is_latest(last, view)
        if has_late or not is_over:
            request = yield Wait(lambda: history.resumed(self._request))
            if (late := (yield from self._tools.late(recorded, history.asked))) or not is_over:
                self._replaces = history.replaced_by(self._request)
                self._links = {name: link for name, link in self._links.items() if name == "container"}  # Sent anew.
                return (yield from self._answered(request, history, late))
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

    def _answered(
        self, request: Request, history: RunHistory, late: list[ToolResult]
    ) -> Generator[Step, Any, Request | workflows.Outcome]:
        """Runs the tools that the run's latest call still waits for, if those are what the request ends with.

        Then it adds each `late` result, with the call that the conversation went on without.
        """
        calls = request.messages[-1].tool_calls if request.messages else []
        if calls and calls == [tool_call(each) for each in history.asked]:
            blanks = tuple(ToolOutput(call_id=call.id, content="") for call in calls)
            render(request.then(Message(role="user", parts=blanks)), self._target)  # Or a result could not be sent.
            self._caveats = caveats(request, self._target)
            results, stop = yield from self._tools.executed(history.asked)
            if stop:
                return (yield from self._concluded(stop, history.text, None))
            request = request.then(Message(role="user", parts=tuple(map(_output, calls, results))))
        for result in late:
            if result.request and (call := tool_call(result.request)):
                asked = Message(role="assistant", parts=(call,))
                request = request.then(asked, Message(role="user", parts=(_output(call, result),)))
        return request


def _output(call: ToolCall, result: ToolResult) -> ToolOutput:
    return ToolOutput(call_id=call.id, content=result.content, is_error=result.is_error)
