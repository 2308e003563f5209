"""Runs a process's shadows beside the real work, which never waits for one and never sees one fail."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Final

from runfold.producers.context import current, spans
from runfold.producers.recording.turns import listener
from runfold.rollout.stages.assignment import MOVED_LABEL, RunRole
from runfold.run import Run
from runfold.runtime.runtime import Runtime
from runfold.schemas import RunfoldError
from runfold.workflows.invocation import in_thread

logger: Final = logging.getLogger("runfold")

MAX_SHADOWS: Final = 16
"""The most shadows at once in a process. A run that would be one more gets none."""
_CLOSING_WAIT_S: Final = 5.0

_Shadow = concurrent.futures.Future[None] | asyncio.Task[None]


class Shadows:
    def __init__(self, runtime: Runtime) -> None:
        self._running: set[_Shadow] = set()
        self._open: set[Run] = set()
        self._lock, self._runtime = threading.Lock(), runtime

    def start(self, run: Callable[[], Run | None], work: Callable[[Run], object]) -> None:
        """Calls `work` in a thread, inside the entry that `run` returns, which is no child of the real run."""

        def shadow() -> None:
            _leave_real_run()
            if entry := run():
                with entry, self.watching(entry):
                    work(entry)

        self.spawn(shadow)

    def astart(self, run: Callable[[], Run | None], work: Callable[[Run], Awaitable[object]]) -> None:
        """Does what `start` does, in a task on the running asyncio loop."""

        async def shadow() -> None:
            _leave_real_run()
            if entry := await asyncio.to_thread(run):
                async with entry:
                    with self.watching(entry):
                        await work(entry)

        self.aspawn(shadow)

    def spawn(self, work: Callable[[], object]) -> None:
        def shadow() -> None:
            with suppress_failure():
                work()

        self._add(lambda: in_thread(shadow))

    def aspawn(self, work: Callable[[], Awaitable[object]]) -> None:
        async def shadow() -> None:
            with suppress_failure((Exception, SystemExit)):  # From a task, an exit would stop the application's loop.
                await work()

        self._add(lambda: asyncio.get_running_loop().create_task(shadow()))

    def _add(self, start: Callable[[], _Shadow]) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # No thread or task to be had.
            if len(self._running) < MAX_SHADOWS:
                self._runtime.before_closing.add(self._close)
                self._running.add(shadow := start())
                shadow.add_done_callback(self._running.discard)

    @contextlib.contextmanager
    def watching(self, run: Run, role: RunRole = "shadow") -> Iterator[None]:
        """Ends a shadow as cancelled if its task is, or if the ledger closes first."""
        self._open.update([run] if role == "shadow" else [])
        try:
            yield
        except asyncio.CancelledError:
            self._abandon(run)
            raise
        finally:
            self._open.discard(run)

    def _abandon(self, run: Run) -> None:
        if run in self._open:
            with contextlib.suppress(RunfoldError):
                run.label({MOVED_LABEL: "stopped"})  # So that it does not count against the candidate.
                run.cancel("Its process ended before it did.", actor="runfold")

    def wait(self, timeout: float) -> bool:
        threads = [each for each in self._running.copy() if isinstance(each, concurrent.futures.Future)]
        return not concurrent.futures.wait(threads, timeout).not_done

    async def await_(self, timeout: float) -> bool:
        loop = asyncio.get_running_loop()
        tasks = [each for each in self._running.copy() if isinstance(each, asyncio.Task) and each.get_loop() is loop]
        return not (tasks and (await asyncio.wait(tasks, timeout=timeout))[1])

    def _close(self) -> None:
        self.wait(_CLOSING_WAIT_S)
        for run in self._open.copy():
            self._abandon(run)


def _leave_real_run() -> None:
    """Takes this thread or task out of the real run. The application's own context variables stay."""
    listener.set(None)
    current.links.set(())
    spans.scopes.set(())


@contextlib.contextmanager
def suppress_failure(kinds: tuple[type[BaseException], ...] = (Exception,)) -> Iterator[None]:
    """Logs and suppresses the exception of a run without effects. The ledger has its failure."""
    try:
        yield
    except kinds as error:
        logger.info("A candidate's run without effects raised %s.", type(error).__name__)
