"""Checks the settings and the queue of notifications. It sends nothing, and never shows the address."""

from collections.abc import Iterator
from typing import Final

from runfold.cli.checks import CheckResult
from runfold.cli.checks.reading import read_database
from runfold.consumers.notifications.formats import format_of
from runfold.consumers.notifications.status import delivery_status
from runfold.settings import Settings

_SUBJECT: Final = "notifications"
_USUAL_S: Final = 120.0


def check_notifications(settings: Settings) -> Iterator[CheckResult]:
    if settings.notify_url is not None:
        detail = f"They go out as {format_of(settings).name}, with links to {settings.console_url}."
        if settings.kafka and settings.database_url is None:
            remedy = "Give RUNFOLD_NOTIFY_URL to the workers, or set RUNFOLD_DATABASE_URL."
            yield CheckResult("warning", _SUBJECT, "Without the database, an application on Kafka sends none.", remedy)
        else:
            yield CheckResult("ok", _SUBJECT, f"{detail} To try that, run `runfold notifications test`.")
    elif settings.notify_secret is not None:
        yield CheckResult("warning", _SUBJECT, "There is a secret and no address.", "Set RUNFOLD_NOTIFY_URL.")
    if (status := read_database(settings, delivery_status)) is None:
        return
    if not (status.is_stopped or (status.unsent and status.error) or status.oldest_unsent_s > _USUAL_S):
        return
    detail = f"{status.unsent:,} are unsent, the oldest from {status.oldest_unsent_s / 60:,.0f} min ago."
    if status.error:
        remedy = "Mend the receiver or its address, and run `runfold notifications retry`."
    else:
        remedy = "Keep a process with RUNFOLD_NOTIFY_URL running, or run `runfold notifications off`."
    yield CheckResult("warning", _SUBJECT, f"{detail} {status.error or ''}".strip(), remedy)
