"""One SDK's error as another's, for an application that catches its own SDK's and is served through another."""

import sys
from collections.abc import Callable
from typing import Any, Final

_SDKS: Final = ("openai", "anthropic", "google")
_TRANSPORTS: Final = ("httpx", "httpx2")
"""Google's SDK lets their errors through."""


def as_error_of(create: Callable[..., Any], error: Exception) -> Exception:
    """Returns what the SDK of the method `create` raises for the same failure, or else the error itself."""
    resource = getattr(create, "__self__", None)
    own, other = (type(each).__module__.partition(".")[0] for each in (resource, error))
    if own == other or own not in _SDKS or other not in _SDKS + _TRANSPORTS:
        return error
    response: Any = getattr(error, "response", None)
    body = getattr(error, "body", None) or getattr(error, "details", None)
    status = getattr(response, "status_code", None)
    if own == "google":
        from google.genai import errors

        if status is None:
            return error
        kind = errors.ClientError if 400 <= status < 500 else errors.ServerError if status >= 500 else errors.APIError
        return kind(status, body or {}, response)
    made: Exception = error
    if status is not None:
        made = resource._client._make_status_error(str(error), body=body, response=response)  # type: ignore[union-attr]
    elif request := getattr(error, "request", None):
        name = "APITimeoutError" if "Timeout" in type(error).__name__ else "APIConnectionError"
        made = getattr(sys.modules[own], name)(request=request)
    return made
