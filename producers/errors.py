"""The errors with which a consequential run fails closed inside the application."""

import sys
from typing import Final, TypeVar, cast

from runfold.schemas import RunfoldError, Unknown
from runfold.util.versions import is_older


class UnknownEventError(RunfoldError):
    """A consequential run met something that this version cannot interpret, and makes no further request."""

    def __init__(self, run_id: str, unknown: Unknown) -> None:
        self.run_id, self.unknown = run_id, unknown
        super().__init__(
            f"The consequential run {run_id!r} was stopped at the unknown {unknown.category} {unknown.type!r}. "
            "`runfold quarantine list` shows it. If it is harmless, allow its type and release the run."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return UnknownEventError, (self.run_id, self.unknown)


class HostedToolError(RunfoldError):
    """A request was not sent, or its reply was withheld, because of the tools that the provider runs."""

    def __reduce__(self) -> tuple[object, ...]:
        return HostedToolError, self.args


class LeaseLostError(RunfoldError):
    """A handler's process no longer holds its run, so the handler makes no further request and runs no tool."""

    def __reduce__(self) -> tuple[object, ...]:
        return LeaseLostError, self.args


_Error = TypeVar("_Error", bound=RunfoldError)
_TWINS: Final[dict[tuple[type, ...], type]] = {}


def unretried(error: type[_Error]) -> type[_Error]:
    """Returns the error's class in a form that no SDK retries.

    Anthropic's SDK wraps and retries whatever a transport raises, unless it is one of that SDK's own errors. So do
    older releases of OpenAI's.
    """
    sdk_errors = [getattr(sys.modules.get("anthropic"), "AnthropicError", None)]
    if is_older("openai", "3.76"):
        sdk_errors.append(getattr(sys.modules.get("openai"), "OpenAIError", None))
    bases = (error, *filter(None, sdk_errors))
    if len(bases) > 1 and bases not in _TWINS:
        _TWINS[bases] = type(error.__name__, bases, {"__module__": __name__})
    return cast(type[_Error], _TWINS.get(bases, error))


def stop_error(run_id: str, unknown: Unknown) -> UnknownEventError:
    return unretried(UnknownEventError)(run_id, unknown)
