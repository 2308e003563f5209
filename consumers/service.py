"""What long-running commands share: a log on stderr, and stopping on a signal."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Coroutine
from typing import Any, Final

from runfold.log.kafka.loop import log_stray_error

logger: Final = logging.getLogger("runfold")


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


async def until_signal(work: Coroutine[Any, Any, None]) -> None:
    """Runs the work until it ends, or until SIGTERM or SIGINT cancels it, once."""
    loop, working = asyncio.get_running_loop(), asyncio.create_task(work)
    loop.set_exception_handler(log_stray_error)

    def stop() -> None:
        if not working.cancelling():
            working.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        try:
            loop.add_signal_handler(number, stop)
        except NotImplementedError:  # On Windows.
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
    with contextlib.suppress(asyncio.CancelledError):
        await working
