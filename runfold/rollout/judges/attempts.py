"""One try of a judge, which can neither hold up nor end its caller."""

import concurrent.futures
import contextvars
import math
import time
import traceback
from collections.abc import Callable
from typing import Any, Final

from runfold.producers.recording.request import SanitizedRequest
from runfold.producers.recording.spend import Hold, call_limit
from runfold.rollout.judges.subjects import NoScore
from runfold.workflows.invocation import in_thread

_MOST_OVERDUE: Final = 4


def attempt(work: Callable[[], Any], seconds: float, overdue: set[object]) -> Any:
    """Returns what the work does, outside the caller's run but under its limit on calls, an evaluation's budget.

    It raises what the limit raised, or else NoScore for any failure. `overdue` has the tries that have not returned.
    """
    if len(overdue) >= _MOST_OVERDUE:  # Python cannot end a thread.
        raise NoScore("timeout", f"It has not returned from {len(overdue)} earlier runs.")
    limit, deadline, refusals = call_limit.get(), time.monotonic() + seconds, list[Exception]()

    def admit(request: SanitizedRequest) -> Hold:
        """Waits for the limit, which does not count as the judge's time."""
        nonlocal deadline
        assert limit
        left, deadline = deadline - time.monotonic(), math.inf
        try:
            return limit(request)
        except Exception as refusal:
            refusals.append(refusal)  # The SDK may report it as an error of the connection.
            raise
        finally:
            deadline = time.monotonic() + left

    (context := contextvars.Context()).run(call_limit.set, admit if limit else None)
    future = context.run(in_thread, work)
    while not concurrent.futures.wait([future], min(deadline - time.monotonic(), seconds)).done:
        if time.monotonic() >= deadline:
            overdue.add(future)
            future.add_done_callback(overdue.discard)
            raise NoScore("timeout", f"It took over {seconds:g} s.")
    if (error := future.exception()) is None:
        return future.result()
    if refusals or isinstance(error, NoScore):
        raise refusals[0] if refusals else error
    raise NoScore("raised", "".join(traceback.format_exception_only(error)).strip())
