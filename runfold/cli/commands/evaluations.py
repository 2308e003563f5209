"""`runfold evaluations`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from runfold.cli import options
from runfold.cli.context import Reader
from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import Column, table
from runfold.cli.output.terminal import Line
from runfold.cli.render.evaluations import (
    Folder,
    evaluation_json,
    print_evaluation,
    styled_verdict,
    summary_json,
    write_report,
)
from runfold.runtime.access import runtime_of

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.rollout.evaluation.results import Evaluation

app = typer.Typer(name="evaluations", help="Read evaluations, and enter reviewers' effort.", no_args_is_help=True)

_COLUMNS: Final = (
    Column("EVALUATION"),
    Column("WORKFLOW"),
    Column("CANDIDATE"),
    Column("BASELINE", optional=True),
    Column("TRIALS", optional=True, numeric=True),
    Column("STARTED", optional=True),
    Column("VERDICT"),
)


@contextlib.contextmanager
def _ledger() -> Iterator["Ledger"]:
    from runfold.ledger import Ledger

    with Ledger() as ledger:
        Reader(runtime_of(ledger)).log()
        yield ledger


@app.command("list")
def list_evaluations(
    workflow: options.OnlyWorkflow = None, limit: options.Limit = 50, as_json: options.Json = False
) -> None:
    """List evaluations, the latest first. `show` says whether a verdict is still current."""
    from runfold.rollout.evaluation.results import evaluations

    with _ledger() as ledger:
        found = evaluations(ledger, lambda plan: workflow in (None, plan.workflow))
    if as_json:
        terminal.print_json([summary_json(each) for each in found[:limit]])
    elif found:
        table(_COLUMNS, map(_row, found[:limit]))
    if not found:
        terminal.note("There is no evaluation. See: runfold eval --help")
    elif len(found) > limit:
        terminal.note_more(limit)


@app.command()
def show(
    evaluation_id: Annotated[str, typer.Argument(metavar="EVALUATION", callback=options.name, help="Its id.")],
    folder: Folder = Path(),
    every_run: Annotated[bool, typer.Option("--runs", help="List the accepted runs too.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the HTML report there.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show an evaluation, and whether its verdict has become historical.

    It exits with 1 unless the verdict passed and is current.
    """
    from runfold.rollout.bundles import Bundle
    from runfold.rollout.evaluation import EvaluationError, outdated
    from runfold.rollout.evaluation.results import evaluation_named, latest_evaluation
    from runfold.rollout.manifest import Manifest

    manifest = Manifest.load(folder)
    with _ledger() as ledger:
        evaluation = evaluation_named(ledger, evaluation_id)
        tested = evaluation.candidate
        if evaluation.workflow != manifest.workflow:
            raise EvaluationError(f"It is of {evaluation.workflow}, not {manifest.workflow}. Give that one's folder.")
        if Bundle.path_of(manifest, tested.name).is_file():
            historical = outdated(ledger, manifest, Bundle.named(manifest, tested.name), evaluation)
        else:
            historical = [f"The workflow no longer has the bundle {tested.name}."]
        latest = latest_evaluation(ledger, manifest.workflow, tested.version, scripted=evaluation.scripted)
    if latest and latest.id != evaluation.id:
        historical.append(f"The evaluation {latest.id} has replaced it.")
    if as_json:
        terminal.print_json(evaluation_json(evaluation, historical))
    else:
        print_evaluation(evaluation, historical, every_run=every_run)
    if report:
        write_report(report, evaluation, historical)
    if historical or not evaluation.passed:
        raise typer.Exit(1)


@app.command()
def review(
    run_id: Annotated[str, typer.Argument(metavar="RUN", callback=options.name, help="From `show --runs`.")],
    minutes: Annotated[float, typer.Option(metavar="N", help="How long checking and mending its result took.")],
    actor: Annotated[str, typer.Option(callback=options.name, metavar="NAME", help="Who reviewed it.")],
    as_json: options.Json = False,
) -> None:
    """Enter a reviewer's effort on one run. It replaces that reviewer's earlier figure."""
    from runfold.rollout.evaluation.results import enter_effort

    with _ledger() as ledger:
        evaluation = enter_effort(ledger, run_id, minutes, actor=actor)
    if as_json:
        terminal.print_json({"evaluation": evaluation.id, "run_id": run_id, "actor": actor, "minutes": minutes})
    else:
        terminal.say(f"Entered {minutes:g} min by {actor} on {run_id}.")
    if not any(each.trial.accepted for each in evaluation.results if each.trial.run_id == run_id):
        terminal.note("That run was not accepted, so its effort is kept and not compared.")


def _row(evaluation: "Evaluation") -> list[Line]:
    return [
        evaluation.id,
        evaluation.workflow,
        evaluation.candidate.name,
        evaluation.baseline.name if evaluation.baseline else "",
        f"{evaluation.done:,}/{evaluation.trials:,}",
        phrases.timestamp(evaluation.started_at),
        styled_verdict(evaluation),
    ]
