"""Registers the commands, and holds what applies to all of them.

Only this file subclasses typer's and click's command classes. tests/cli/test_app.py covers that.
"""

import importlib
import pkgutil
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from runfold.cli import commands
from runfold.cli.output import terminal
from runfold.schemas import RunfoldError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Prints an error that was raised on purpose as one line. Any other is a bug, and keeps its traceback."""
        try:
            return super().invoke(ctx)
        except (RunfoldError, TimeoutError) as error:
            terminal.print_error(str(error) or "Timed out.")
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        terminal.say(f"runfold {version('runfold')}")
        raise typer.Exit


@app.callback()
def _runfold(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A run ledger for LLM workflows: a run reads completed only when the log proves it.

    The ledger is the folder RUNFOLD_DIR (default .runfold), or Kafka and a database with RUNFOLD_KAFKA and
    RUNFOLD_DATABASE_URL. To see it work, run: runfold demo
    """


# Each module is a command, by the function of its own name, or a group of them, by its `app`.
for _found in pkgutil.iter_modules(commands.__path__):
    _module = importlib.import_module(f"{commands.__name__}.{_found.name}")
    if hasattr(_module, "app"):
        app.add_typer(_module.app)
    else:
        app.command(_found.name.rstrip("_"))(getattr(_module, _found.name))
