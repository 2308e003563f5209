"""How a consequential run fails closed inside the application."""

import functools
import sys

from runfold.schemas import RunfoldError, Unknown


class UnknownEventError(RunfoldError):
    """A consequential run met something that this version cannot interpret, and makes no further request."""

    def __init__(self, run_id: str, unknown: Unknown) -> None:
        self.run_id, self.unknown = run_id, unknown
        super().__init__(
            f"The consequential run {run_id!r} was stopped at the unknown {unknown.category} {unknown.type!r}. "
            f"`runfold quarantine list` shows it. If it is harmless, add {unknown.type!r} to RUNFOLD_ALLOW."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return UnknownEventError, (self.run_id, self.unknown)


def stop_error(run_id: str, unknown: Unknown) -> UnknownEventError:
    """Anthropic's SDK wraps and retries whatever a transport raises, unless it is one of that SDK's own errors."""
    sdk_error = getattr(sys.modules.get("anthropic"), "AnthropicError", None)
    return (_also(sdk_error) if sdk_error else UnknownEventError)(run_id, unknown)


@functools.cache
def _also(sdk_error: type[Exception]) -> type[UnknownEventError]:
    return type(UnknownEventError.__name__, (UnknownEventError, sdk_error), {"__module__": __name__})
