"""One try of a judge, which can neither hold up nor end its caller."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from runfold.producers.recording.request import SanitizedRequest
from runfold.producers.recording.spend import Hold, call_limit
from runfold.rollout.judges.subjects import NoScore


class Attempt(threading.Thread):
    """Its name keeps it out of the caller's run. It keeps the caller's limit on calls, an evaluation's budget."""

    def __init__(self, work: Callable[[], Any], seconds: float) -> None:
        super().__init__(name="runfold-judge", daemon=True)
        self._work, self._seconds, self._limit = work, seconds, call_limit.get()
        self._deadline = time.monotonic() + seconds
        self._value: Any = None
        self._error: BaseException | None = None

    def result(self) -> Any:
        """Returns what the work does. Raises what the limit raised, or else NoScore for any failure."""
        self.start()
        while self.is_alive():
            if (left := self._deadline - time.monotonic()) <= 0:
                raise NoScore("timeout", f"It took over {self._seconds:g} s.")
            self.join(min(left, self._seconds))
        if self._error is not None:
            raise self._error
        return self._value

    def run(self) -> None:
        call_limit.set(self._admit if self._limit else None)
        try:
            self._value = self._work()
        except BaseException as error:
            said = error if isinstance(error, NoScore) else NoScore("raised", f"{type(error).__name__}: {error!s}")
            self._error = self._error or said

    def _admit(self, request: SanitizedRequest) -> Hold:
        """Waits for the limit, which does not count as the judge's time."""
        assert self._limit
        left, self._deadline = self._deadline - time.monotonic(), math.inf
        try:
            return self._limit(request)
        except Exception as refusal:
            self._error = refusal  # The SDK may report it as an error of the connection.
            raise
        finally:
            self._deadline = time.monotonic() + left
