"""Opens the ledger for a command that needs one. Where there is none, nothing is created."""

import contextlib
import functools
import gc
import getpass
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Final

from runfold.cli.output import terminal
from runfold.schemas import RunfoldError

if TYPE_CHECKING:
    from runfold.ops.lag import Lag
    from runfold.projections.views.queries import Queries
    from runfold.runtime.backend import Backend
    from runfold.runtime.runtime import Runtime
    from runfold.settings import Settings
    from runfold.workflows.authority.approvals import Approvals
    from runfold.workflows.authority.operations import Operations
    from runfold.workflows.context import ToolContext

_WORKER_HINT: Final = "With RUNFOLD_KAFKA set, runs appear only once `runfold worker` has folded them into"


class NoLedgerError(RunfoldError):
    """There is no ledger here. An empty answer would read as "nothing went wrong" instead."""


class Reader:
    """Gives a command the parts of the ledger, each after checking that it exists."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._lag: Lag | None = None

    def runtime(self, *, needs_log: bool = False) -> "Runtime":
        """Returns the runtime after the checks of `queries`, for a command that needs more than those."""
        if needs_log:
            self.log()
        self.queries()
        return self._runtime

    def log(self) -> "Backend":
        if not self._has_log():
            raise self._no_ledger()
        return self._runtime.backend

    def runtime_with_log(self) -> "Runtime":
        """Returns the runtime, for a command that can do without the projections."""
        self.log()
        return self._runtime

    def has_database(self) -> bool:
        database = self._runtime.database
        return not database.is_sqlite or Path(database.url.database or "").exists()

    def queries(self) -> "Queries":
        """Returns the queries, with all that the embedded log holds folded in. A database alone is enough."""
        runtime = self._runtime
        is_absent = not self.has_database()
        if is_absent and runtime.settings.kafka:
            raise NoLedgerError(self.with_hint("There is no database of runs here."))
        if self._has_log():
            runtime.backend.refresh()
        elif is_absent:
            raise self._no_ledger()
        if self._lag is None:  # Before anything is read, so that what is shown is at least as new as is said.
            from runfold.ops.lag import lag

            self._lag = lag(runtime)
        return runtime.queries

    def print_lag(self, *, only_if_behind: bool = False) -> None:
        """Prints the consumer's lag once, and only if the projections were read."""
        measured, self._lag = self._lag, None
        if measured is not None and not (only_if_behind and measured.is_current):
            terminal.note(str(measured))

    def approvals(self, *, acts: bool = False) -> "Approvals":
        from runfold.workflows.authority.approvals import Approvals

        return Approvals(self._tool_context(acts))

    def operations(self, *, acts: bool = False) -> "Operations":
        from runfold.workflows.authority.operations import Operations

        return Operations(self._tool_context(acts))

    def _tool_context(self, acts: bool) -> "ToolContext":
        """Returns the tool context. A command that `acts` appends to runs, so it needs the log too."""
        if not self._runtime.tool_context.is_shared:
            raise NoLedgerError(
                "With RUNFOLD_KAFKA, approvals and operations are in PostgreSQL. Set RUNFOLD_DATABASE_URL."
            )
        if acts:
            self.log()
        self.queries()
        return self._runtime.tool_context

    def with_hint(self, message: str) -> str:
        """Returns a message that nothing was found, with the likeliest cause added."""
        return f"{message} {_WORKER_HINT} {self._runtime.database}." if self._runtime.settings.kafka else message

    def found_nothing(self, message: str) -> None:
        terminal.note(self.with_hint(message))

    def _has_log(self) -> bool:
        try:
            return bool(self._runtime.settings.kafka) or self._runtime.backend.log.file.path.exists()
        except OSError as error:
            raise NoLedgerError(
                f"The ledger in {self._runtime.settings.dir} cannot be read: {error.strerror}."
            ) from error

    def _no_ledger(self) -> NoLedgerError:
        return NoLedgerError(
            f"There is no ledger in {self._runtime.settings.dir}. Set RUNFOLD_DIR to yours, or try `runfold demo`."
        )


@functools.cache
def _freeze_imports() -> None:
    """Keeps the collector off the imported modules. Walking them again at exit would slow every command."""
    gc.freeze()


@contextlib.contextmanager
def open_runtime(settings: "Settings | None" = None) -> Iterator["Runtime"]:
    """Opens a runtime on these settings, or else on the environment's, and closes it afterwards."""
    from runfold.runtime.runtime import Runtime
    from runfold.settings import Settings

    _freeze_imports()
    with contextlib.closing(Runtime(settings or Settings.load(), None, is_command=True)) as runtime:
        yield runtime


@contextlib.contextmanager
def open_reader() -> Iterator[Reader]:
    """Opens the ledger for a command that reads it, and reports the consumer's lag afterwards."""
    from runfold.settings import Settings

    # Looking at a ledger must not replace its prices with this shell's.
    with open_runtime(Settings.load().model_copy(update={"prices": None})) as runtime:
        reader = Reader(runtime)
        try:
            yield reader
        except RunfoldError:
            reader.print_lag(only_if_behind=True)  # It may be why something was not found.
            raise
        reader.print_lag()


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise RunfoldError("This user has no login name. Say who you are with --actor.") from None


def refuse_in_playback(action: str) -> None:
    """Raises during a playback. Commands open the real ledger, so a script that is played back must not change it."""
    from runfold.producers.tap.playback import address_in_base_urls
    from runfold.settings import Settings

    if Settings.load().replay or address_in_base_urls():
        raise RunfoldError(f"Nothing is {action} during a playback. Unset the variables that it printed.")
