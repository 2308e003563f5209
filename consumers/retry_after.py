"""Reads how long a server has asked its client to wait."""

import email.utils
import math
import time
from collections.abc import Mapping
from typing import Final

_LONGEST_RETRY_AFTER_S: Final = 86400.0


def retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds to wait. The header gives seconds or a date."""
    given = headers.get("retry-after", "")
    for read in (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(given),
        lambda: email.utils.parsedate_to_datetime(given).timestamp() - time.time(),
    ):
        try:
            seconds: float = read()  # type: ignore[no-untyped-call]
        except (ValueError, OverflowError):
            continue
        if math.isfinite(seconds):
            return min(max(seconds, 0), _LONGEST_RETRY_AFTER_S)
    return 0
