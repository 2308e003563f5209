"""Plays a recorded run to the application that made it."""

from runfold.core import Core
from runfold.schemas import RunfoldError


def serve(core: Core, run_id: str, *, port: int = 0, as_json: bool = False) -> int:
    """Prints the environment to set, plays until Ctrl-C or SIGTERM, prints the summary, and returns the exit status."""
    raise RunfoldError("This version cannot serve a run.")
