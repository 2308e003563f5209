"""Checks how far the archive is behind the events topic."""

import asyncio
from collections.abc import Iterator
from typing import Final

from runfold.cli.checks import CheckResult
from runfold.cli.checks.reading import read_database
from runfold.consumers.metrics.archive_lag import archive_lag
from runfold.log.records import LogError
from runfold.projections.store.positions import positions_of
from runfold.settings import Settings

_USUAL_S: Final = 600.0
_TIMEOUT_S: Final = 5.0


def check_archive_lag(settings: Settings) -> Iterator[CheckResult]:
    """It says nothing if the database or the topic cannot be read, which their own checks report."""
    if not (progress := read_database(settings, lambda connection: positions_of(connection, settings.topic("events")))):
        return
    try:
        records, seconds = asyncio.run(archive_lag(settings, progress, _TIMEOUT_S))
    except LogError:
        return
    if not records:
        yield CheckResult("ok", "archive", "It has every record of the events topic.")
        return
    age = "of unknown age" if seconds is None else f"from {seconds / 60:,.0f} min ago"
    detail = f"It lacks {records:,} records of the events topic, the oldest {age}."
    if seconds is not None and seconds < _USUAL_S:
        yield CheckResult("ok", "archive", detail)
    else:
        remedy = "Keep `runfold worker` running. If the figure does not fall, raise the topic's retention.ms meanwhile."
        yield CheckResult("warning", "archive", f"{detail} What retention takes first cannot be replayed.", remedy)
