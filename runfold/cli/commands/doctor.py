"""`runfold doctor`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Final, Literal

import typer

from runfold.cli import options
from runfold.cli.checks import CheckResult
from runfold.cli.output import terminal

if TYPE_CHECKING:
    from runfold.log.kafka.acls import Actor

_COLORS: Final = {"ok": "green", "warning": "yellow", "fault": "bold red"}


def doctor(
    role: Annotated[
        Literal["application", "resuming-application", "worker", "server", "subscriber", "operator"] | None,
        typer.Option(case_sensitive=False, help="Also check that this user has the role's ACLs."),
    ] = None,
    group: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A subscriber's consumer group.")] = None,
    as_json: options.Json = False,
) -> None:
    """Check brokers, topics, registry, database, folder and notifications, and say how to mend each.

    It creates no topic or table, and exits with 1 if it finds a fault.
    """
    if group and role != "subscriber":
        raise typer.BadParameter("It goes with --role subscriber.", param_hint="'--group'")
    findings = []
    for finding in _findings(role, group or []):
        findings.append(finding)
        if not as_json:
            _show(finding)
    is_healthy = all(each.status != "fault" for each in findings)
    if as_json:
        terminal.print_json({"healthy": is_healthy, "findings": [each._asdict() for each in findings]})
    raise typer.Exit(0 if is_healthy else 1)


def _findings(role: "Actor | None", groups: list[str]) -> Iterator[CheckResult]:
    from runfold.cli.checks.notifications import check_notifications
    from runfold.cli.checks.registry import check_registry
    from runfold.cli.checks.storage import check_database, check_folder
    from runfold.settings import Settings, SettingsError

    try:
        settings = Settings.load()
    except SettingsError as error:
        yield CheckResult("fault", "settings", str(error))
        return
    if settings.kafka:
        from runfold.cli.checks.kafka import check_kafka

        yield from check_kafka(settings, role, groups)
    elif role == "worker":
        yield CheckResult("fault", "broker", "A worker folds from Kafka.", "Set RUNFOLD_KAFKA.")
    else:
        yield CheckResult("ok", "broker", "RUNFOLD_KAFKA is not set, so the log is embedded.")
    yield from check_registry(settings)
    yield from check_database(settings, writes=role == "worker" or not settings.kafka)
    if settings.kafka:
        from runfold.cli.checks.archive_lag import check_archive_lag

        yield from check_archive_lag(settings)
    yield from check_folder(settings)
    yield from check_notifications(settings)


def _show(finding: CheckResult) -> None:
    lead = terminal.styled((f"{finding.status:<9}", _COLORS[finding.status]))
    terminal.write_hanging(lead, terminal.styled([(f"{finding.subject}: ", "bold"), finding.detail]))
    if finding.remedy:
        terminal.say(" " * lead.cell_len, ("To mend: ", "dim"), finding.remedy)  # Unfolded, as it may be a command.
