"""Retrying something that may stay broken for hours, without filling the log."""

import asyncio
import logging
from typing import Final

from runfold.schemas import RunfoldError

logger: Final = logging.getLogger("runfold")

_FIRST_PAUSE_S: Final = 0.1
_LONGEST_PAUSE_S: Final = 2.0


class Outage:
    """Warns when one begins, and notes when it ends."""

    def __init__(self, consequence: str, recovery: str) -> None:
        self._consequence, self._recovery = consequence, recovery
        self._pause = _FIRST_PAUSE_S
        self.cause: str | None = None
        """Of the latest failure, while the outage lasts."""

    async def pause_after(self, error: Exception) -> None:
        is_expected = isinstance(error, RunfoldError)
        cause = str(error) if is_expected else f"Unexpected {error!r}."
        if self.cause is None:
            logger.warning("%s %s", cause, self._consequence, exc_info=None if is_expected else error)
        self.cause = cause
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_S)

    def end(self) -> None:
        if self.cause is not None:
            logger.info("%s", self._recovery)
        self.cause, self._pause = None, _FIRST_PAUSE_S
