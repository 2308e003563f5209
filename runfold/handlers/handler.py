"""A workflow's handler, as the application registers it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Final

from runfold.run import Run
from runfold.schemas.errors import UsageError
from runfold.schemas.names import checked_name

DEFAULT_TRIES: Final = 8
MAX_TRIES: Final = 1000


class Handler:
    def __init__(
        self, workflow: str, function: Callable[[Run], object], tools: Iterable[Callable[..., Any]], tries: int
    ) -> None:
        self.workflow, self.function = checked_name("workflow", workflow), function
        self.tools, self.tries = tools if isinstance(tools, list) else tuple(tools), tries
        """A list is read at each call, so that a lifespan can fill it once it has connected to a server."""
        if isinstance(tries, bool) or not isinstance(tries, int) or not 1 <= tries <= MAX_TRIES:
            raise UsageError(f"tries is a whole number from 1 to {MAX_TRIES:,}, not {tries!r:.50}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"The handler of {workflow!r} is a generator, and nothing would read it.")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise UsageError(f"The handler of {workflow!r} must be a function of one argument, the run.") from None
        self.is_async = any(
            map(inspect.iscoroutinefunction, (inspect.unwrap(function), function, type(function).__call__))
        )
