"""An event loop on a thread of its own, for Kafka clients inside somebody else's process."""

import asyncio
import concurrent.futures
import contextlib
import logging
import selectors
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Final, Self, TypeVar

from runfold.util.process import idle_for_ever, start_daemon

logger: Final = logging.getLogger("runfold")

_STOP_S: Final = 2.0
_Result = TypeVar("_Result")

_inherited: Final[list[object]] = []
"""What a forked child got from its parent. Held here, it runs no finalizer that would touch a shared socket."""


def log_stray_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Logs an unhandled error of an event loop at debug level.

    A client that is given up leaves failed futures behind. Their cause has been reported by then.
    """
    logger.debug("%s", context["message"], exc_info=context.get("exception"))


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # An epoll set lives in the kernel, where a forked child could remove its parent's sockets. poll has no set.
        super().__init__(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self.set_exception_handler(log_stray_error)
        self.is_disowned = False

    def _process_events(self, event_list: Any) -> None:
        """Parks a disowned loop, first thing after each wait.

        Under gevent a child has this loop too, on its parent's sockets.
        """
        if self.is_disowned:
            idle_for_ever()
        super()._process_events(event_list)  # type: ignore[misc]

    def run_in_executor(self, executor: Any, func: Callable[..., _Result], *args: Any) -> asyncio.Future[_Result]:  # type: ignore[override]
        """Runs the function on a new thread.

        Python's thread pools refuse work once the interpreter exits, just when the last flush resolves a name.
        """
        outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()

        def work() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(func(*args))
                except Exception as error:
                    outcome.set_exception(error)

        if not start_daemon("runfold-blocking", work):
            work()
        return asyncio.wrap_future(outcome, loop=self)


class LoopThread:
    """An event loop on a daemon thread, which never holds up an exit."""

    def __init__(self, name: str) -> None:
        self._loop = _Loop()
        self._is_stopped = False
        if (thread := start_daemon(name, self._run)) is None:
            self._loop.close()
            raise RuntimeError("the interpreter is exiting, or the system has no thread to give")
        self._thread = thread

    def _run(self) -> None:
        with contextlib.closing(self._loop) as loop:
            loop.run_forever()
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=_STOP_S / 2))
            loop.run_until_complete(loop.shutdown_asyncgens())

    def submit(self, work: Coroutine[Any, Any, _Result]) -> concurrent.futures.Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call_soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # It has stopped.
            self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        """Cancels its tasks, and gives them a moment to close their connections."""
        if not self._is_stopped:
            self._is_stopped = True
            self.call_soon(self._loop.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join(_STOP_S)

    def disown(self, *clients: object) -> None:
        """Gives the loop up in a forked child, where the thread does not exist and the sockets are the parent's."""
        self._is_stopped = self._loop.is_disowned = True
        _inherited.append((self, clients))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
