"""The context in which a process calls handlers."""

import asyncio
from collections.abc import Mapping
from typing import Final

import anyio

from runfold.handlers.handler import Handler
from runfold.handlers.resumer import ResumeIntervals, Resumer
from runfold.runtime.runtime import Runtime
from runfold.schemas.errors import UsageError

MAX_CONCURRENCY: Final = 1000


class Resuming:
    """`Ledger.resuming` makes it, for `with` or `async with`."""

    def __init__(self, runtime: Runtime, handlers: Mapping[str, Handler], concurrency: int) -> None:
        if isinstance(concurrency, bool) or not isinstance(concurrency, int) or not 1 <= concurrency <= MAX_CONCURRENCY:
            raise UsageError(f"concurrency is a whole number from 1 to {MAX_CONCURRENCY:,}, not {concurrency!r:.50}.")
        if not runtime.tool_context.is_shared:
            raise UsageError(
                "Handlers need the database that the workers write. With RUNFOLD_KAFKA, set RUNFOLD_DATABASE_URL to "
                "PostgreSQL."
            )
        self._runtime, self._handlers, self._concurrency = runtime, handlers, concurrency
        self.intervals = ResumeIntervals()
        """For tests and trials, which set it before they enter."""
        self._resumer: Resumer | None = None

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._runtime.check_open()
        if self._resumer is not None:
            raise UsageError("This context has been entered already. Call ledger.resuming() again.")
        if not self._runtime.recorder.playback:  # A playback keeps nothing, so nothing in it waits.
            self._resumer = Resumer(self._runtime, self._handlers, self._concurrency, self.intervals, loop)

    def __enter__(self) -> None:
        self._start(None)

    async def __aenter__(self) -> None:
        self._start(asyncio.get_running_loop())

    def __exit__(self, *exception: object) -> None:
        resumer, self._resumer = self._resumer, None
        if resumer is not None:
            resumer.stop()

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.__exit__)
