"""How a consequential run fails closed inside the application."""

import functools
import sys
from typing import TypeVar, cast

from runfold.schemas import RunfoldError, Unknown


class UnknownEventError(RunfoldError):
    """A consequential run met something that this version cannot interpret, and makes no further request."""

    def __init__(self, run_id: str, unknown: Unknown) -> None:
        self.run_id, self.unknown = run_id, unknown
        super().__init__(
            f"The consequential run {run_id!r} was stopped at the unknown {unknown.category} {unknown.type!r}. "
            "`runfold quarantine list` shows it. If it is harmless, allow its type."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return UnknownEventError, (self.run_id, self.unknown)


class HostedToolError(RunfoldError):
    """A request was not sent, or its reply was withheld, because of the tools that the provider runs."""

    def __reduce__(self) -> tuple[object, ...]:
        return HostedToolError, self.args


_Error = TypeVar("_Error", bound=RunfoldError)


def unretried(error: type[_Error]) -> type[_Error]:
    """Anthropic's SDK wraps and retries whatever a transport raises, unless it is one of that SDK's own errors."""
    sdk_error = getattr(sys.modules.get("anthropic"), "AnthropicError", None)
    return cast(type[_Error], _also((error, sdk_error))) if sdk_error else error


@functools.cache
def _also(bases: tuple[type, type]) -> type:
    return type(bases[0].__name__, bases, {"__module__": __name__})


def stop_error(run_id: str, unknown: Unknown) -> UnknownEventError:
    return unretried(UnknownEventError)(run_id, unknown)
