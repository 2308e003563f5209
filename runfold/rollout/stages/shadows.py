"""Runs a process's shadows beside the real work, which never waits for one and never sees one fail."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any, Final

from runfold.run import Run
from runfold.runtime.runtime import Runtime
from runfold.schemas import RunfoldError
from runfold.workflows.authority.pins import MOVED_LABEL
from runfold.workflows.invocation import in_thread

logger: Final = logging.getLogger("runfold")

MAX_SHADOWS: Final = 16
"""The most shadows at once in a process. A run that would be one more gets none."""
_CLOSING_WAIT_S: Final = 5.0


class Shadows:
    def __init__(self, runtime: Runtime) -> None:
        self._running: dict[concurrent.futures.Future[None] | asyncio.Task[None], list[Run]] = {}
        """Each has its run, once that is made."""
        self._lock, self._runtime = threading.Lock(), runtime

    def start(self, make: Callable[[], Run], work: Callable[[Run], Any], *, is_async: bool) -> None:
        """Calls `work` inside the entry that `make` returns, in a thread or in a task on the running asyncio loop."""
        made: list[Run] = []

        def shadow() -> None:
            made.append(make())
            with made[0] as run:
                work(run)

        async def ashadow() -> None:
            with contextlib.suppress(SystemExit):  # From a task, an exit would stop the application's loop.
                made.append(await asyncio.to_thread(make))
                async with made[0] as run:
                    try:
                        await work(run)
                    except asyncio.CancelledError:
                        _abandon(run)
                        raise

        with self._lock, contextlib.suppress(RuntimeError):  # No thread or task to be had.
            if len(self._running) < MAX_SHADOWS:
                self._runtime.before_closing.add(self._close)
                started = asyncio.create_task(ashadow()) if is_async else in_thread(shadow)
                self._running[started] = made
                started.add_done_callback(self._ended)

    def _ended(self, shadow: concurrent.futures.Future[None] | asyncio.Task[None]) -> None:
        del self._running[shadow]
        if not shadow.cancelled() and (error := shadow.exception()):
            logger.info("A shadow raised %s.", type(error).__name__)

    def wait(self, timeout: float = 60) -> bool:
        """Waits for the shadows of sync work, and returns whether all have ended."""
        threads = [each for each in self._running.copy() if isinstance(each, concurrent.futures.Future)]
        return not concurrent.futures.wait(threads, timeout).not_done

    async def await_(self, timeout: float = 60) -> bool:
        """Waits for the shadows of async work on this loop, and returns whether all have ended."""
        loop = asyncio.get_running_loop()
        tasks = [each for each in self._running.copy() if isinstance(each, asyncio.Task) and each.get_loop() is loop]
        return not (tasks and (await asyncio.wait(tasks, timeout=timeout))[1])

    def _close(self) -> None:
        self.wait(_CLOSING_WAIT_S)
        for shadow, runs in self._running.copy().items():
            if runs and not shadow.done():
                _abandon(runs[0])


def _abandon(shadow: Run) -> None:
    with contextlib.suppress(RunfoldError):
        shadow.label({MOVED_LABEL: "stopped"})  # So that it does not count against the candidate.
        shadow.cancel("Its process ended before it did.", actor="runfold")
