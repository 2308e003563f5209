"""`runfold resume`."""

import contextlib
import importlib
import os
import signal
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from runfold.cli.output import terminal
from runfold.schemas.errors import UsageError


def resume(
    module: Annotated[
        str, typer.Argument(metavar="MODULE", help="What registers the handlers, such as app.refunds or refunds.py.")
    ],
    concurrency: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="The most handlers at once.")] = 16,
) -> None:
    """Import a module, and call its handlers in the runs that can go on.

    It runs until SIGTERM or Ctrl-C, and then lets the handlers at work finish. Any number may run. With a provider's
    key in RUNFOLD_*_API_KEY, it follows background jobs too.
    """
    from runfold.consumers.jobs import following
    from runfold.consumers.service import start_logging
    from runfold.ledger import ledgers_with_handlers
    from runfold.upstreams import Upstreams

    _import(module)
    if not (ledgers := ledgers_with_handlers()):
        raise UsageError(f"Importing {module} registers no handler on an open ledger. Use @ledger.handler(WORKFLOW).")
    start_logging()
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with contextlib.ExitStack() as stack:
        for ledger, runtime, workflows in ledgers:
            stack.enter_context(ledger)
            runtime.queries.runs(limit=1)  # A database that cannot be used is an error now, and only a warning later.
            stack.enter_context(following(runtime, Upstreams.from_environment()))
            stack.enter_context(ledger.resuming(concurrency=concurrency))
            terminal.note(f"Resuming the runs of {', '.join(workflows)} in {runtime.database}.")
        while not stop.wait(1):
            pass


def _import(name: str) -> ModuleType:
    """Imports a module by its name, from the working directory, or by its file. Its own errors keep their traceback."""
    folder = os.getcwd()
    if name.endswith(".py"):
        if not (path := Path(name)).is_file():
            raise UsageError(f"There is no file {name}.")
        folder, name = str(path.resolve().parent), path.stem
    name = name.partition(":")[0]  # As a server is given app:ledger.
    if not name or name.startswith(".") or os.sep in name:
        raise UsageError(f"{name!r} is neither a module's name, such as app.refunds, nor a .py file.")
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {name} in {folder}, or among the installed packages.") from None
        raise
