"""Reads an SDK's reply to its end, sync or async, and hands on its text as it comes."""

import contextlib
import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from runfold.workflows.errors import WorkflowError
from runfold.workflows.loop.call_events import CallEvents

OnText = Callable[[str], object]


def is_stream(reply: Any) -> bool:
    return isinstance(reply, Iterable | AsyncIterable) and (hasattr(reply, "close") or hasattr(reply, "aclose"))


def read(reply: Any, events: CallEvents, on_text: OnText | None) -> None:
    if is_stream(reply):
        with contextlib.closing(reply):
            for _ in reply:
                emit(events, on_text)
    emit(events, on_text)


async def aread(reply: Any, events: CallEvents, on_text: OnText | None) -> None:
    if is_stream(reply):
        try:
            async for _ in reply:
                await aemit(events, on_text)
        finally:
            if inspect.isawaitable(closing := (getattr(reply, "aclose", None) or reply.close)()):
                await closing
    await aemit(events, on_text)


def emit(events: CallEvents, on_text: OnText | None) -> None:
    if on_text is not None:
        with events.new_text() as pieces:
            for piece in pieces:
                if inspect.iscoroutine(result := on_text(piece)):
                    result.close()
                    raise WorkflowError("on_text is async. Use an async client, or a sync function.")


async def aemit(events: CallEvents, on_text: OnText | None) -> None:
    if on_text is not None:
        with events.new_text() as pieces:
            for piece in pieces:
                if inspect.isawaitable(result := on_text(piece)):
                    await result
