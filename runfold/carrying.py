"""Takes the current run where context variables do not go by themselves."""

import contextvars
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def carry(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function`, bound to the run that is current now: `pool.map(carry(work), items)`. Threads may share it."""
    context = contextvars.copy_context()

    @functools.wraps(function)
    def carried(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return context.copy().run(function, *args, **kwargs)

    return carried
