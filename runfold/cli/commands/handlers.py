"""`runfold handlers`."""

from typing import TYPE_CHECKING, Annotated, Final

import typer

from runfold.cli import options
from runfold.cli.context import login_name, open_reader, refuse_in_playback
from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import Column, table
from runfold.cli.output.terminal import Line

if TYPE_CHECKING:
    from runfold.ops.handlers import ResumptionView

app = typer.Typer(name="handlers", invoke_without_command=True)

_COLUMNS: Final = (
    Column("RUN"),
    Column("WORKFLOW"),
    Column("AGE", numeric=True),
    Column("TENANT", optional=True),
    Column("TRIES", optional=True, numeric=True),
    Column("ERROR"),
    Column("CAUSES"),
)


@app.callback()
@app.command("list")
def list_given_up(
    context: typer.Context, tenant: options.OnlyTenant = None, limit: options.Limit = 50, as_json: options.Json = False
) -> None:
    """List the runs whose handler has given up, the oldest first."""
    from runfold.ops.handlers import given_up

    if context.invoked_subcommand:
        if tenant or as_json or limit != 50:
            raise typer.BadParameter(f"Put the options after `{context.invoked_subcommand}`.")
        return
    with open_reader() as reader:
        found = given_up(reader.runtime(), tenant, limit=limit)
    if as_json:
        terminal.print_json([each.model_dump(mode="json") for each in found.items])
    elif found.items:
        table(_COLUMNS, map(_row, found.items))
    if not found.items:
        terminal.note(f"No handler has given up on a run{f' of {tenant!r}' if tenant else ''}.")
    elif found.next:
        terminal.note_more(limit)


@app.command()
def retry(
    run_ids: Annotated[list[str], typer.Argument(metavar="RUN...", help="The whole id of each run.")],
    actor: Annotated[
        str | None,
        typer.Option(callback=options.name, metavar="NAME", help="Who retries. By default, your login name."),
    ] = None,
) -> None:
    """Give the handler of these runs all its tries again. It is safe to repeat."""
    from runfold.ops import handlers
    from runfold.ops.errors import NotFoundError

    refuse_in_playback("retried")
    has_failed = False
    with open_reader() as reader:
        for run_id in run_ids:
            try:
                view = handlers.retry(reader.runtime(needs_log=True), run_id, None, actor=actor or login_name())
                terminal.say(f"The next process that resumes {view.workflow} takes up the run {run_id}.")
            except NotFoundError as error:
                terminal.print_error(str(error))
                has_failed = True
    if has_failed:
        raise typer.Exit(1)


def _row(view: "ResumptionView") -> list[Line]:
    age = phrases.age(view.gave_up_at) if view.gave_up_at else ""
    causes = " ".join(view.causes)
    return [view.run_id, view.workflow, age, view.tenant or "", f"{view.tries:,}", view.error or "no progress", causes]
