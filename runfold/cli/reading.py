"""Opening the ledger for a command that needs one. Where there is none, nothing is created."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Final

from runfold.cli import terminal
from runfold.schemas import RunfoldError

if TYPE_CHECKING:
    from runfold.backends import Backend
    from runfold.core import Core
    from runfold.projections.queries import Queries
    from runfold.workflows.office import Office
    from runfold.workflows.operating import Approvals, Operations

_WORKER_HINT: Final = "With RUNFOLD_KAFKA set, runs appear only once `runfold worker` has folded them into"


class NoLedgerError(RunfoldError):
    """An empty answer would read as "nothing went wrong", when the command merely ran in the wrong place."""


class Reader:
    def __init__(self, core: "Core") -> None:
        self._core = core

    def log(self) -> "Backend":
        if not self._has_log():
            raise self._no_ledger()
        return self._core.backend

    def queries(self) -> "Queries":
        """The projections, with all that the embedded log holds folded in. A database alone is enough."""
        core = self._core
        is_absent = core.database.is_sqlite and not Path(core.database.url.database or "").exists()
        if is_absent and core.settings.kafka:
            raise NoLedgerError(self.hinted("There is no database of runs here."))
        if self._has_log():
            core.backend.refresh()
        elif is_absent:
            raise self._no_ledger()
        return core.queries

    def approvals(self, *, acts: bool = False) -> "Approvals":
        from runfold.workflows.operating import Approvals

        return Approvals(self._office(acts))

    def operations(self, *, acts: bool = False) -> "Operations":
        from runfold.workflows.operating import Operations

        return Operations(self._office(acts))

    def _office(self, acts: bool) -> "Office":
        """An act is told to its runs, so a database alone is not enough for it."""
        if not self._core.office.is_shared:
            raise NoLedgerError(
                "With RUNFOLD_KAFKA, approvals and operations are in PostgreSQL. Set RUNFOLD_DATABASE_URL."
            )
        if acts:
            self.log()
        self.queries()
        return self._core.office

    def hinted(self, message: str) -> str:
        """A message that nothing was found, with the likeliest cause."""
        return f"{message} {_WORKER_HINT} {self._core.database}." if self._core.settings.kafka else message

    def found_nothing(self, message: str) -> None:
        terminal.note(self.hinted(message))

    def _has_log(self) -> bool:
        try:
            return bool(self._core.settings.kafka) or self._core.backend.log.file.path.exists()
        except OSError as error:
            raise NoLedgerError(f"The ledger in {self._core.settings.dir} cannot be read: {error.strerror}.") from error

    def _no_ledger(self) -> NoLedgerError:
        return NoLedgerError(
            f"There is no ledger in {self._core.settings.dir}. Set RUNFOLD_DIR to yours, or try `runfold demo`."
        )


@contextlib.contextmanager
def reading() -> Iterator[Reader]:
    from runfold.core import Core
    from runfold.settings import Settings

    core = Core(Settings.load(), None)
    try:
        yield Reader(core)
    finally:
        core.shut()
