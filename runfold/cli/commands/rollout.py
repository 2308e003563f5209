"""`runfold rollout`."""

import contextlib
import pkgutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runfold.cli import options
from runfold.cli.commands.corpus import COPIED_NOTES
from runfold.cli.context import Reader, refuse_in_playback
from runfold.cli.output import terminal
from runfold.cli.render.rollout import print_event, print_history, print_rollback, print_status
from runfold.runtime.access import runtime_of
from runfold.schemas import RunfoldError

if TYPE_CHECKING:
    from runfold.rollout import Rollout, ScoreBar

app = typer.Typer(name="rollout", help="Move a workflow to another bundle in stages, or back.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="[FOLDER]", help="The workflow's, with its manifest.toml.")]
Actor = Annotated[str, typer.Option(callback=options.name, metavar="NAME", help="Who acts. It is recorded.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why. It is recorded.")]
File = Annotated[str, typer.Option("--bundle", metavar="NAME", help="From bundles/NAME.toml.")]
Known = Annotated[str, typer.Option("--bundle", metavar="NAME", help="Its name or version, from `rollout status`.")]
Capability = Annotated[str, typer.Option(metavar="NAME", help="Such as prompt_caching or hosted_search.")]
Scripted = Annotated[bool, typer.Option("--scripted", help="The rehearsal on the scripted provider, not real traffic.")]
Workflow = Annotated[
    str | None, typer.Option(callback=options.name, metavar="NAME", help="Its name, so that no folder is needed.")
]
Reconciling = Annotated[
    list[str] | None,
    typer.Option("--tools", metavar="MODULE:NAME", help="A guarded tool or a list of them, for writes in doubt."),
]
ToolsInCode = Annotated[list[str] | None, typer.Option(metavar="MODULE:NAME", help="A guarded tool or a list of them.")]
ToolsInRun = Annotated[
    str | None, typer.Option("--run", callback=options.name, metavar="RUN", help="Or those of its latest request.")
]

_HERE = Path()


@contextlib.contextmanager
def _rollout(
    folder: Path, scripted: bool, workflow: str | None = None, *, judges: bool = False, is_first: bool = False
) -> Iterator["Rollout"]:
    """Opens the rollout. Only a command that `judges` reads the policy, so a broken one cannot stop `kill`."""
    from runfold.ledger import Ledger
    from runfold.rollout import Rollout
    from runfold.workflows.policy import NoPolicy

    refuse_in_playback("rolled out")
    with Ledger(policy=None if judges else NoPolicy()) as ledger:
        rollout = Rollout(ledger, folder, workflow=workflow, scripted=scripted)
        if not is_first:
            Reader(runtime_of(ledger)).log()
        yield rollout


@app.command()
def status(
    folder: Folder = _HERE, workflow: Workflow = None, scripted: Scripted = False, as_json: options.Json = False
) -> None:
    """Show the bundles, the stage, and what stands in the way of the next."""
    from runfold.workflows.cedar_files import PolicyFileError

    try:
        with _rollout(folder, scripted, workflow, judges=True) as rollout:
            found = rollout.status()
    except PolicyFileError as error:
        with _rollout(folder, scripted, workflow) as rollout:
            found = rollout.status()
        found = found.model_copy(update={"objections": [str(error), *found.objections]})
    print_status(found, as_json)


@app.command()
def history(
    folder: Folder = _HERE, workflow: Workflow = None, scripted: Scripted = False, as_json: options.Json = False
) -> None:
    """List every act, with its actor and reason. --json has the evidence."""
    with _rollout(folder, scripted, workflow) as rollout:
        print_history(rollout.history(), as_json)


@app.command()
def adopt(
    folder: Folder = _HERE,
    *,
    bundle: File,
    actor: Actor,
    reason: Reason,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Name the bundle that the workflow runs today."""
    with _rollout(folder, scripted, is_first=True) as rollout:
        print_event(rollout, rollout.adopt(bundle, actor=actor, reason=reason), as_json)


@app.command()
def start(
    folder: Folder = _HERE,
    *,
    bundle: File,
    actor: Actor,
    reason: Reason,
    min_runs: Annotated[int, typer.Option(metavar="N", help="Runs that each step with traffic needs.")] = 20,
    max_fault_percent: Annotated[float, typer.Option(metavar="N", help="Of those, how many may have a fault.")] = 5,
    score: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,KEY=VALUE...]",
            help="A score that the bar requires. Keys: at_least, passing, max_below_percent, min_count.",
        ),
    ] = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Make a bundle the candidate, if its target shows parity."""
    scores = list(map(_score_bar, score or ()))
    with _rollout(folder, scripted, judges=True) as rollout:
        event = rollout.start(
            bundle, actor=actor, reason=reason, min_runs=min_runs, max_fault_percent=max_fault_percent, scores=scores
        )
        print_event(rollout, event, as_json)


@app.command()
def advance(
    folder: Folder = _HERE,
    *,
    to: Annotated[
        str, typer.Option(metavar="STAGE", help="evaluation, shadow, read_only, canary, capabilities or promoted.")
    ],
    actor: Actor,
    reason: Reason,
    percent: Annotated[
        float | None, typer.Option(metavar="N", help="Of keys. By default 10 for shadow, and 5 for a canary.")
    ] = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Go to the next stage, if the ledger has the evidence."""
    with _rollout(folder, scripted, judges=True) as rollout:
        print_event(rollout, rollout.advance(to, actor=actor, reason=reason, percent=percent), as_json)


@app.command()
def share(
    folder: Folder = _HERE,
    *,
    percent: Annotated[float, typer.Option(metavar="N", help="Of keys.")],
    actor: Actor,
    reason: Reason,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Change the candidate's share. Widening a canary needs evidence."""
    with _rollout(folder, scripted, judges=True) as rollout:
        print_event(rollout, rollout.share(percent, actor=actor, reason=reason), as_json)


@app.command()
def enable(
    folder: Folder = _HERE,
    *,
    capability: Capability,
    actor: Actor,
    reason: Reason,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Give the candidate one provider-specific capability."""
    with _rollout(folder, scripted, judges=True) as rollout:
        print_event(rollout, rollout.enable(capability, actor=actor, reason=reason), as_json)


@app.command()
def disable(
    folder: Folder = _HERE,
    *,
    capability: Capability,
    actor: Actor,
    reason: Reason,
    workflow: Workflow = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Take a capability from the candidate's new runs."""
    with _rollout(folder, scripted, workflow) as rollout:
        print_event(rollout, rollout.disable(capability, actor=actor, reason=reason), as_json)


@app.command()
def flag(
    folder: Folder = _HERE,
    *,
    on: Annotated[bool, typer.Option("--on/--off", help="Off, every new run gets the stable bundle.")],
    actor: Actor,
    reason: Reason,
    workflow: Workflow = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Turn the candidate's traffic off or on. Runs in flight go on."""
    with _rollout(folder, scripted, workflow) as rollout:
        print_event(rollout, rollout.flag(on, actor=actor, reason=reason), as_json)


@app.command()
def kill(
    folder: Folder = _HERE,
    *,
    bundle: Known,
    actor: Actor,
    reason: Reason,
    workflow: Workflow = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Stop a bundle: no new run, and no further write by those in flight."""
    with _rollout(folder, scripted, workflow) as rollout:
        print_event(rollout, rollout.kill(bundle, actor=actor, reason=reason), as_json)


@app.command()
def revive(
    folder: Folder = _HERE,
    *,
    bundle: Known,
    actor: Actor,
    reason: Reason,
    workflow: Workflow = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Undo a kill, or let a bundle that was rolled back start again."""
    with _rollout(folder, scripted, workflow) as rollout:
        print_event(rollout, rollout.revive(bundle, actor=actor, reason=reason), as_json)


@app.command()
def rollback(
    folder: Folder = _HERE,
    *,
    bundle: Known,
    actor: Actor,
    reason: Reason,
    tools: Reconciling = None,
    workflow: Workflow = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Restore the bundle before this one, and end this one's runs.

    It exits with 1 while anything remains, and is safe to repeat.
    """
    given = [tool for name in tools or () for tool in _tools_in(name)]
    with _rollout(folder, scripted, workflow) as rollout:
        report = rollout.roll_back(bundle, actor=actor, reason=reason, tools=given)
    print_rollback(report, as_json)
    if report.remaining:
        terminal.note("The rollback holds. Repeat it once what remains is seen to.")
        raise typer.Exit(1)


@app.command()
def watch(
    folder: Folder = _HERE, *, tools: Reconciling = None, workflow: Workflow = None, scripted: Scripted = False
) -> None:
    """Have the candidate's runs judged, and roll it back if it breaks its bar, until interrupted.

    Every process that serves the rollout does the same. This is for those that are short-lived.
    """
    from runfold.workflows.guard import contracts_of

    contracts_of(given := [tool for name in tools or () for tool in _tools_in(name)])
    with _rollout(folder, scripted, workflow) as rollout, contextlib.suppress(KeyboardInterrupt):
        if not rollout.history():
            raise RunfoldError(
                f"This ledger has no such rollout of {rollout.workflow!r}. A rehearsal needs --scripted."
            )
        if not rollout.watcher.start(given):
            raise RunfoldError("With RUNFOLD_KAFKA, a rollout needs PostgreSQL in RUNFOLD_DATABASE_URL.")
        terminal.note(f"Watching the rollout of {rollout.workflow}. Press Ctrl-C to stop.")
        while True:
            time.sleep(3600)


def _score_bar(text: str) -> "ScoreBar":
    from pydantic import ValidationError

    from runfold.rollout import ScoreBar

    name, *pairs = map(str.strip, text.split(","))
    fields: dict[str, Any] = dict(pair.partition("=")[::2] for pair in pairs)
    if "=" in name or fields.keys() - {"at_least", "passing", "max_below_percent", "min_count"}:
        raise typer.BadParameter(
            "Give a name, then any of at_least, passing, max_below_percent and min_count, as in "
            "thumbs,passing=up/fine,max_below_percent=20.",
            param_hint="--score",
        )
    if "passing" in fields:
        fields["passing"] = fields["passing"].split("/")
    try:
        return ScoreBar(name=name, **fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise typer.BadParameter(f"{first['loc'][0]}: {first['msg']}.", param_hint="--score") from None


@app.command()
def init(
    workflow: Annotated[str, typer.Argument(callback=options.name, metavar="WORKFLOW", help="Its runs are read.")],
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where its files go.")] = _HERE,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Today's, if the runs use several.")] = None,
    candidate: Annotated[str | None, typer.Option(metavar="API:MODEL", help="Also write a bundle on this.")] = None,
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="Who answers for the candidate.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a workflow's manifest, bundle and corpus from its recorded runs.

    It overwrites nothing, and calls no model.
    """
    from runfold.ledger import Ledger
    from runfold.rollout import Corpus, Manifest
    from runfold.rollout.init_folder import init_folder

    with Ledger() as ledger, _writing(folder):
        Reader(runtime_of(ledger)).log()
        notes = [*init_folder(ledger, workflow, folder, model, candidate, owner), *COPIED_NOTES]
    bundles, fixtures = list(Manifest.load(folder).targets), [each.id for each in Corpus.load(folder).fixtures]
    if as_json:
        terminal.print_json({"folder": str(folder), "bundles": bundles, "fixtures": fixtures, "notes": notes})
        return
    terminal.say(f"{folder} has a manifest, the bundles {', '.join(bundles)}, and fixtures: {len(fixtures)}.")
    for note in notes:
        terminal.note(note)


@app.command()
def accept_tools(
    folder: Folder = _HERE,
    *,
    tools: ToolsInCode = None,
    run_id: ToolsInRun = None,
    actor: Actor,
    reason: Reason,
    workflow: Workflow = None,
    scripted: Scripted = False,
    as_json: options.Json = False,
) -> None:
    """Record the exception under which both sides serve with changed, added or removed tools."""
    given = _tools_given(tools, run_id)
    with _rollout(folder, scripted, workflow) as rollout:
        print_event(rollout, rollout.accept_tools(given, actor=actor, reason=reason), as_json)


@app.command()
def write_tools(folder: Folder = _HERE, *, bundle: File, tools: ToolsInCode = None, run_id: ToolsInRun = None) -> None:
    """Write the application's tools into a bundle's file. A rollout that has begun needs no such edit."""
    from runfold.rollout import Manifest, init_folder
    from runfold.rollout.bundles import schemas_of

    schemas = schemas_of(_tools_given(tools, run_id))
    with _writing(folder):
        init_folder.write_tools(Manifest.load(folder), bundle, schemas)
    terminal.say(f"The tools of {bundle} are now: {', '.join(schemas) or 'none'}.")


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunfoldError(f"{folder} cannot be written: {error.strerror or error}.") from None


def _tools_given(names: list[str] | None, run_id: str | None) -> list[Any]:
    from runfold.ledger import Ledger
    from runfold.rollout.portable import recorded
    from runfold.workflows.policy import NoPolicy

    if bool(names) == bool(run_id):
        raise RunfoldError("Say where the tools are, with either --tools or --run.")
    if run_id is None:
        return [tool for name in names or () for tool in _tools_in(name)]
    with Ledger(policy=NoPolicy()) as ledger:
        return list(recorded(ledger, run_id, allow_redacted=True).tools)


def _tools_in(name: str) -> list[Callable[..., Any]]:
    if "" not in sys.path:
        sys.path.append("")
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the application's code.
        raise RunfoldError(f"Nothing was changed. {name} cannot be imported: {type(error).__name__}: {error}") from None
    return list(found) if isinstance(found, Iterable) else [found]
