"""`runfold runs`."""

from typing import TYPE_CHECKING, Annotated, Final

import typer

from runfold.cli import options, phrases, terminal
from runfold.cli.layout import Column, table
from runfold.cli.reading import reading
from runfold.cli.terminal import Line
from runfold.schemas.vocabulary import State

if TYPE_CHECKING:
    from runfold.projections.views import RunSummary

_COLUMNS: Final = (
    Column("RUN"),
    Column("STATE"),
    Column("AGE", numeric=True),
    Column("WORKFLOW", optional=True),
    Column("TENANT", optional=True),
    Column("CALLS", optional=True, numeric=True),
    Column("TOKENS", optional=True),
    Column("NOTE"),
)


def runs(
    state: Annotated[State | None, typer.Option("--state", metavar="STATE", help=options.one_of(State))] = None,
    workflow: options.OnlyWorkflow = None,
    tenant: options.OnlyTenant = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only runs with this label. Repeat it to need more.")
    ] = None,
    limit: options.Limit = 50,
    as_json: options.Json = False,
) -> None:
    """List runs, the latest first."""
    labels = options.labels(label)
    with reading() as reader:
        found = reader.queries().runs(state=state, workflow=workflow, tenant=tenant, labels=labels, limit=limit + 1)
        if as_json:
            terminal.print_json([run.model_dump(mode="json") for run in found[:limit]])
        elif found:
            table(_COLUMNS, map(_row, found[:limit]))
        if not found:
            reader.found_nothing("No run matches." if state or workflow or tenant or labels else "There are no runs.")
        elif len(found) > limit:
            terminal.note(f"There are more than these {limit:,}. Raise --limit to see them.")


def _row(run: "RunSummary") -> list[Line]:
    return [
        run.run_id,
        phrases.state(run.state),
        phrases.age(run.started_at),
        run.workflow or "",
        run.tenant or "",
        f"{run.call_count:,}",
        phrases.tokens(run.input_tokens, run.output_tokens),
        phrases.troubles(run),
    ]
