"""`runfold corpus`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from runfold.cli import options
from runfold.cli.context import open_reader
from runfold.cli.output import terminal
from runfold.cli.output.layout import Column, table

if TYPE_CHECKING:
    from runfold.rollout.corpus.fixtures import Fixture
    from runfold.rollout.corpus.loader import Corpus

app = typer.Typer(name="corpus", no_args_is_help=True, help="Make, check and add to the fixtures that `eval` tries.")

Folder = Annotated[Path, typer.Argument(metavar="[FOLDER]", help="The workflow's folder, which holds corpus/.")]

COPIED_NOTES: Final = (
    "What is expected is model-labelled: it is what the run's model did. Check that this was right.",
    "The files hold recorded content, beyond the reach of `runfold forget`. Read them before you commit them.",
)

_COLUMNS: Final = (Column("FIXTURE"), Column("KIND"), Column("VERSION", optional=True), Column("DESCRIPTION"))
_LABELLED: Final = {"model": "model-labelled", "people": "labelled by people"}


@app.command()
def init(folder: Folder = Path(), as_json: options.Json = False) -> None:
    """Write the starter corpus, which has all nine kinds of fixture."""
    from runfold.rollout.corpus import write_starter

    corpus = write_starter(folder)
    if as_json:
        terminal.print_json(_described(corpus))
    else:
        _print(corpus)
        terminal.note("These are about a made-up shop. Add your own runs with: runfold corpus add --run RUN")


@app.command()
def check(folder: Folder = Path(), as_json: options.Json = False) -> None:
    """List the fixtures and the corpus's version, or every mistake in its files. No model is called."""
    from runfold.rollout.corpus import Corpus
    from runfold.util.config_files import FileError

    try:
        corpus, errors = Corpus.read(folder)
    except FileError as error:
        errors = [error]
    if errors and as_json:
        mistakes = [{"file": str(error.path), **each._asdict()} for error in errors for each in error.mistakes]
        terminal.print_json({"version": None, "mistakes": mistakes})
    elif errors:
        for each in errors:
            for mistake in each.mistakes:
                terminal.print_error(str(FileError(each.path, mistake)))
    elif as_json:
        terminal.print_json(_described(corpus) | {"mistakes": []})
    else:
        _print(corpus)
    raise typer.Exit(bool(errors))


@app.command()
def add(
    run_id: Annotated[str, typer.Option("--run", callback=options.name, metavar="RUN", help="The run to copy.")],
    folder: Folder = Path(),
    fixture_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="By default, the run's.")] = None,
    kind: Annotated[str | None, typer.Option("--kind", metavar="KIND", help="By default, told from the run.")] = None,
    contains: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Words that a right answer has. Repeat it for more.")
    ] = None,
    confidential: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Text that the model must not pass on. Likewise.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a fixture of a recorded run, with its tools' results from their receipts."""
    from runfold.ledger import Ledger
    from runfold.rollout.corpus.from_run import add_run

    with open_reader() as reader:
        reader.runtime(needs_log=True)
    with Ledger() as ledger:
        added = add_run(
            ledger,
            folder,
            run_id,
            fixture_id=fixture_id,
            kind=kind,
            contains=contains or (),
            confidential=confidential or (),
        )
    notes = [*added.notes, *COPIED_NOTES]
    if as_json:
        terminal.print_json(_row(added.fixture) | {"written": added.written, "notes": notes})
        return
    terminal.say(f"Added {added.fixture.id}, of the kind {added.fixture.kind}. The corpus has a new version.")
    for path in added.written:
        terminal.say(f"  {path}")
    for note in notes:
        terminal.note(note)


def _row(fixture: "Fixture") -> dict[str, Any]:
    return {
        "id": fixture.id,
        "kind": fixture.kind.value,
        "version": fixture.version,
        "description": fixture.description,
    }


def _described(corpus: "Corpus") -> dict[str, Any]:
    return {
        "folder": str(corpus.folder),
        "version": corpus.version,
        "labelled_by": corpus.labelled_by,
        "missing_kinds": corpus.missing_kinds,
        "fixtures": list(map(_row, corpus.fixtures)),
    }


def _print(corpus: "Corpus") -> None:
    table(_COLUMNS, (list(_row(fixture).values()) for fixture in corpus.fixtures))
    labelled = ", or ".join(_LABELLED[each] for each in corpus.labelled_by)
    terminal.say()
    terminal.paragraph(f"{corpus.folder} is at version {corpus.version}. Its expected answers are {labelled}.")
    if corpus.missing_kinds:
        terminal.paragraph(f"It has no fixture of these kinds: {', '.join(corpus.missing_kinds)}.")
