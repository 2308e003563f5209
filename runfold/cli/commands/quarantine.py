"""`runfold quarantine`."""

from typing import TYPE_CHECKING, Final

import typer

from runfold.cli import options, phrases, terminal
from runfold.cli.layout import Column, table
from runfold.cli.reading import reading
from runfold.cli.terminal import Line

if TYPE_CHECKING:
    from runfold.projections.views import QuarantineView

app = typer.Typer(name="quarantine", help="Look at unknown events and undecodable records.", no_args_is_help=True)

_COLUMNS: Final = (
    Column("RUN"),
    Column("AGE", numeric=True),
    Column("TYPE"),
    Column("API", optional=True),
    Column("CAUSE"),
)


@app.command("list")
def list_records(run_id: options.OnlyRun = None, limit: options.Limit = 50, as_json: options.Json = False) -> None:
    """List what is in quarantine, the latest first."""
    with reading() as reader:
        found = reader.queries().quarantined(run_id=run_id, limit=limit + 1)
        if as_json:
            terminal.print_json([each.model_dump(mode="json") for each in found[:limit]])
        elif found:
            table(_COLUMNS, map(_row, found[:limit]), prose_width=36)
        if not found:
            reader.found_nothing(f"Nothing{f' of the run {run_id!r}' if run_id else ''} is in quarantine.")
        elif len(found) > limit:
            terminal.note(f"There are more than these {limit:,}. Raise --limit to see them.")


def _row(record: "QuarantineView") -> list[Line]:
    cause = phrases.listed(record.cause, record.allowed_by and f"Allowed by {record.allowed_by}.", between=" ")
    return [record.run_id or "", phrases.age(record.at), (record.type, "yellow"), record.api or "", cause]
