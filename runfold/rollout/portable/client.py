"""One call of a model."""

from typing import Any

from runfold.producers.adapters.registry import conversation_form
from runfold.producers.adapters.wire.shapes import Json
from runfold.rollout.portable.collector import ReplyCollector
from runfold.rollout.portable.renderer import caveats, render
from runfold.rollout.portable.reply import Reply
from runfold.rollout.portable.request import Request
from runfold.rollout.targets import Clients, Target
from runfold.workflows.loop.reading import OnText, aemit, aread, emit, read
from runfold.workflows.loop.steps import LoopRun


def send(
    run: LoopRun,
    clients: Clients,
    target: Target,
    request: Request,
    *,
    stream: bool = False,
    on_text: OnText | None = None,
) -> Reply:
    """Calls the model once, and runs no tool. A provider's error is a reply too.

    `on_text` gets the text as it comes. If it raises, the stream is closed and the error passes through.
    """
    call = _Call(run, clients, target, request, stream, is_async=False)
    try:
        with call.collector.collecting():
            read(call.method(**call.arguments), call.collector, on_text)
    except Exception as error:
        reply = call.reply(error)
        emit(call.collector, on_text)
        return reply
    return call.reply(None)


async def asend(
    run: LoopRun,
    clients: Clients,
    target: Target,
    request: Request,
    *,
    stream: bool = False,
    on_text: OnText | None = None,
) -> Reply:
    """Calls the model once as `send` does, through the async client."""
    call = _Call(run, clients, target, request, stream, is_async=True)
    try:
        with call.collector.collecting():
            await aread(await call.method(**call.arguments), call.collector, on_text)
    except Exception as error:
        reply = call.reply(error)
        await aemit(call.collector, on_text)
        return reply
    return call.reply(None)


def for_client(client: Any, arguments: Json) -> Json:
    """Returns the arguments as this client takes them.

    Vertex mixes functions with its own tools unasked, and refuses the setting that the Gemini API needs for it.
    """
    if getattr(client, "vertexai", False):
        arguments.get("config", {}).get("tool_config", {}).pop("include_server_side_tool_invocations", None)
    return arguments


class _Call:
    def __init__(
        self, run: LoopRun, clients: Clients, target: Target, request: Request, stream: bool, *, is_async: bool
    ) -> None:
        arguments, self.collector = render(request, target), ReplyCollector(run.run_id)
        self.arguments = for_client(clients.client(target, is_async=is_async), arguments)
        self.method = clients.method(target, is_async=is_async, stream=stream)
        self._target, self._request = target, request
        if stream:
            self.arguments |= conversation_form(target.api).stream_arguments(arguments)

    def reply(self, raised: Exception | None) -> Reply:
        return self.collector.reply(raised).model_copy(update={"caveats": tuple(caveats(self._request, self._target))})
