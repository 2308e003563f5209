"""A test of whether too many runs are bad, which holds however often it is looked at.

To tell the allowed share from three times as much within the first runs takes nearly all the error there is. So those
get an exact boundary, and later ones a CUSUM, to which a long good record gives no credit.
"""

import functools
import math
from collections.abc import Sequence
from typing import Final

FAULT_ERROR: Final = 0.047
SCORE_ERROR: Final = 0.003
"""The chances to stop a sound candidate: for its faults, and for all the scores with an allowance of their own."""

_EARLY_SHARE: Final = 45 / 47
_HORIZONS: Final = 100
"""The error holds for this many times the first runs."""


def first_runs(allowed_percent: float) -> int:
    """Returns how many runs it takes to tell the allowed share from three times as much, from 100 to 6,000."""
    return 100 if allowed_percent >= 5 else math.ceil(600 / max(allowed_percent, 0.1))


@functools.lru_cache(64)
def boundary(allowed_percent: float, error: float) -> list[int]:
    """Returns how many bad runs stop a candidate, after each of the first runs.

    It follows the distribution of the count among sound candidates that are still going. It cuts the top off as soon
    as the error allows, which is spent by the square of the runs so far.
    """
    rate, runs, going, spent, limits = allowed_percent / 100, first_runs(allowed_percent), [1.0], 0.0, []
    for seen in range(1, runs + 1):
        going = [same * (1 - rate) + fewer * rate for same, fewer in zip([*going, 0], [0, *going], strict=True)]
        if spent + going[-1] <= error * _EARLY_SHARE * (seen / runs) ** 2:
            spent += going.pop()
        limits.append(len(going))
    return limits


def cusum(allowed_percent: float, error: float) -> tuple[float, float, float]:
    """Returns what a good run and a bad one add to the log-likelihood ratio, and the sum that stops a candidate.

    A sum begins only at a bad run. By Ville's inequality, one begins and reaches h with a chance of at most
    worse * exp(-h) for each run.
    """
    rate = allowed_percent / 100
    worse, horizon = min(3 * rate, (1 + rate) / 2), _HORIZONS * first_runs(allowed_percent)
    limit = math.log(horizon * worse / (error * (1 - _EARLY_SHARE)))
    return math.log((1 - worse) / (1 - rate)), math.log(worse / rate), limit


def breach(
    are_bad: Sequence[bool], allowed_percent: float, error: float = FAULT_ERROR, *, are_first: bool = True
) -> tuple[int, int] | None:
    """Returns how many runs of how many in a row were bad, if that is too many.

    To give a bad run as a good one never makes a breach, so a run whose end is not known can be given as good.
    """
    if not allowed_percent:
        return (sum(are_bad), len(are_bad)) if any(are_bad) else None
    bad = 0
    for seen, (is_bad, most) in enumerate(zip(are_bad, boundary(allowed_percent, error), strict=False), 1):
        if (bad := bad + is_bad) >= most and are_first:
            return bad, seen
    if_good, if_bad, limit = cusum(allowed_percent, error)
    bad = seen = 0
    for is_bad in are_bad:
        bad, seen = bad + is_bad, seen + 1
        if (total := bad * if_bad + (seen - bad) * if_good) <= 0:
            bad = seen = 0
        elif total >= limit:
            return bad, seen
    return None
