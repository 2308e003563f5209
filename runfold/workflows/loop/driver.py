"""Carries out a conversation's steps, sync or async."""

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, Final, Protocol, cast

from runfold.producers.adapters.conversation import APPROVAL_REQUEST, ConversationForm
from runfold.producers.adapters.registry import APIS
from runfold.producers.context.current import current_entry
from runfold.projections.views.models import ToolRequestView
from runfold.workflows.errors import WorkflowError
from runfold.workflows.invocation import in_thread
from runfold.workflows.loop.conversation import Conversation
from runfold.workflows.loop.outcome import Outcome
from runfold.workflows.loop.reading import OnText, aemit, aread, emit, read
from runfold.workflows.loop.sdks import for_streaming, form_of
from runfold.workflows.loop.steps import Ask, Emit, Execute, LoopRun, Poll, Step, Wait
from runfold.workflows.results import ToolResult

DEFAULT_MAX_TURNS: Final = 10


class LoopServing(Protocol):
    """What an attached rollout gives the loop: a conversation under the run's bundle."""

    def conversation(
        self,
        run: LoopRun,
        form: ConversationForm,
        create: Callable[..., Any],
        request: dict[str, Any],
        max_turns: int,
        *,
        append: Any,
        is_async: bool,
    ) -> Conversation: ...


def converse(
    run: LoopRun,
    create: Callable[..., Any],
    /,
    *,
    api: str | None = None,
    max_turns: int = DEFAULT_MAX_TURNS,
    append: Any = None,
    on_text: OnText | None = None,
    **request: Any,
) -> Outcome:
    """Calls the model and runs the tools that it asks for, until it is done or the run must wait.

    `create` is the SDK's own method, and `request` its arguments. Without the argument that holds the conversation,
    the run's latest conversation is restored from the ledger and goes on. `append` adds messages to that, and a
    conversation given with it is used only if the run has no call yet. `on_text` gets the model's text as it comes.
    """
    return drive(_prepared(run, create, api, max_turns, append, request, is_async=False), on_text)


def _prepared(
    run: LoopRun,
    create: Callable[..., Any],
    api: str | None,
    max_turns: int,
    append: Any,
    request: dict[str, Any],
    *,
    is_async: bool,
) -> Conversation:
    form = form_of(create, api)
    create, request = for_streaming(form, create, request)
    entry = current_entry()
    if entry and entry.serving and entry.serving.serves(request.get("model")) and APIS[form.api].portable:
        serving = cast(LoopServing, entry.serving)
        return serving.conversation(run, form, create, request, max_turns, append=append, is_async=is_async)
    return Conversation(run, form, create, request, max_turns, append=append)


def drive(conversation: Conversation, on_text: OnText | None) -> Outcome:
    steps, answer, error = conversation.steps(), None, None
    try:
        while not isinstance(step := _next(steps, answer, error), Outcome):
            try:
                error = None
                answer = (
                    _call(step, conversation, on_text)
                    if isinstance(step, Ask | Poll)
                    else _take(step, conversation.run, on_text)
                )
            except Exception as raised:
                error = raised
        return step
    finally:
        steps.close()
        if conversation.lease:
            conversation.lease.release()


async def aconverse(
    run: LoopRun,
    create: Callable[..., Any],
    /,
    *,
    api: str | None = None,
    max_turns: int = DEFAULT_MAX_TURNS,
    append: Any = None,
    on_text: OnText | None = None,
    **request: Any,
) -> Outcome:
    """Runs the loop as `converse` does, for an async client. `on_text` may be async too."""
    return await adrive(_prepared(run, create, api, max_turns, append, request, is_async=True), on_text)


async def adrive(conversation: Conversation, on_text: OnText | None) -> Outcome:
    steps, answer, error = conversation.steps(), None, None
    try:
        while not isinstance(step := _next(steps, answer, error), Outcome):
            try:
                error = None
                answer = await (
                    _acall(step, conversation, on_text)
                    if isinstance(step, Ask | Poll)
                    else _atake(step, conversation.run, on_text)
                )
            except Exception as raised:
                error = raised
        return step
    finally:
        steps.close()
        if conversation.lease:  # The thread finishes even if this task is cancelled again.
            await asyncio.wrap_future(in_thread(conversation.lease.release))


def _next(steps: Generator[Step, Any, Outcome], answer: Any, error: Exception | None) -> Step | Outcome:
    """Gives the conversation what came of its last step. It raises the error again unless it can go on."""
    try:
        return steps.send(answer) if error is None else steps.throw(error)
    except StopIteration as end:
        outcome: Outcome = end.value
        return outcome


def _call(step: Ask | Poll, conversation: Conversation, on_text: OnText | None) -> Any:
    with conversation.asking() as events:
        if inspect.iscoroutine(reply := conversation.create(**step.request) if isinstance(step, Ask) else step.fetch()):
            reply.close()
            raise WorkflowError("The client is async. Use `await aconverse(...)`.")
        reply = conversation.stream_of(reply)
        read(reply, events, on_text if isinstance(step, Ask) else None)
    return reply


async def _acall(step: Ask | Poll, conversation: Conversation, on_text: OnText | None) -> Any:
    with conversation.asking() as events:
        if not inspect.isawaitable(
            reply := conversation.create(**step.request) if isinstance(step, Ask) else step.fetch()
        ):
            raise WorkflowError("The client is sync. Use `converse(...)`, or an async client.")
        reply = conversation.stream_of(await reply)
        await aread(reply, events, on_text if isinstance(step, Ask) else None)
    return reply


def _take(step: Execute | Wait | Emit, run: LoopRun, on_text: OnText | None) -> Any:
    if isinstance(step, Emit):
        return emit(step.events, on_text)
    if isinstance(step, Wait):
        return step.work()
    if len(step.requests) == 1:
        return [_execute(run, step.requests[0])]
    futures = [in_thread(functools.partial(_execute, run, request)) for request in step.requests]
    concurrent.futures.wait(futures)
    return [future.result() for future in futures]


async def _atake(step: Execute | Wait | Emit, run: LoopRun, on_text: OnText | None) -> Any:
    if isinstance(step, Emit):
        return await aemit(step.events, on_text)
    if isinstance(step, Wait):
        return await asyncio.wrap_future(in_thread(step.work))
    results = await asyncio.gather(*(_aexecute(run, request) for request in step.requests), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _execute(run: LoopRun, request: ToolRequestView) -> ToolResult:
    return (run.approve if request.type == APPROVAL_REQUEST else run.execute)(request)


async def _aexecute(run: LoopRun, request: ToolRequestView) -> ToolResult:
    return await (run.aapprove if request.type == APPROVAL_REQUEST else run.aexecute)(request)
