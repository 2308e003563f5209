"""Keeps the errors, the timeout and the retries of an application's own client while it is served through another."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

import httpx2

from runfold.producers.tap._genai import options_held_by

_SDKS: Final = ("openai", "anthropic", "google")
_TRANSPORTS: Final = ("httpx", "httpx2")
"""Google's SDK lets their errors through."""
_CONNECT_S: Final = 5
_NO_DEADLINE: Final = {"X-Server-Timeout": "600"}
"""Google's SDK would make of a timeout between bytes a deadline for the whole reply."""


def as_error_of(create: Callable[..., Any], error: Exception) -> Exception:
    """Returns what the SDK of the method `create` raises for the same failure, or else the error itself."""
    resource: Any = getattr(create, "__self__", None)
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
        made = resource._client._make_status_error(str(error), body=body, response=response)
    elif "Timeout" in type(error).__name__:  # Google's timeout between continuations has no request.
        request = getattr(error, "request", None) or httpx2.Request("POST", str(resource._client.base_url))
        made = sys.modules[own].APITimeoutError(request=request)
    elif request := getattr(error, "request", None):
        made = sys.modules[own].APIConnectionError(request=request)
    return made


def limited_like(
    create: Callable[..., Any], request: Mapping[str, Any], method: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns an SDK's `method` with the timeout and the retries that `create` would have for the request."""
    bound, keywords = (method.func, method.keywords) if isinstance(method, functools.partial) else (method, {})
    resource: Any = getattr(bound, "__self__", None)
    if (limits := _limits(own := getattr(create, "__self__", None), request)) is None:
        return method
    seconds, retries = limits
    if (sdk := type(resource).__module__.partition(".")[0]) != "google":
        client = copy.copy(resource._client)  # `with_options` would read keys and headers from the environment anew.
        client.timeout = sys.modules[sdk].Timeout(seconds, connect=min(seconds or _CONNECT_S, _CONNECT_S))
        client.max_retries = retries
        if type(own).__name__ == type(resource).__name__:  # A beta's method takes arguments that the usual one refuses.
            resource, bound = own, create
        return functools.partial(getattr(type(resource)(client), bound.__name__), **keywords)
    if not bound.__name__.startswith("generate_content"):  # Interactions takes retries only for a whole client.
        return functools.partial(method, timeout=seconds)

    def limited(config: Any, **arguments: Any) -> Any:
        given = config.http_options.model_dump(exclude_none=True) if config.http_options else {}
        options = given | {"timeout": seconds and round(seconds * 1000), "retry_options": {"attempts": retries + 1}}
        options["headers"] = _NO_DEADLINE | given.get("headers", {})
        return method(config=config.model_copy(update={"http_options": _http_options(options)}), **arguments)

    return limited


def _http_options(given: Any) -> Any:
    from google.genai import types

    return types.HttpOptions.model_validate(given or {})


def _limits(resource: Any, request: Mapping[str, Any]) -> tuple[float | None, int] | None:
    """Returns the seconds that a call waits for the next bytes, and its retries. None unless it is an SDK's method."""
    if (clients := options_held_by(resource)) is not None:
        own = _http_options(getattr(request.get("config"), "http_options", None))
        milliseconds, retry = own.timeout or clients.timeout, own.retry_options or clients.retry_options
        timeout, retries = milliseconds and milliseconds / 1000, (retry.attempts or 5) - 1 if retry else 0
    elif hasattr(getattr(resource, "_client", None), "max_retries"):
        timeout, retries = resource._client.timeout, resource._client.max_retries
    else:
        return None
    timeout = request.get("timeout") or timeout
    return getattr(timeout, "read", timeout), retries
