"""Every use of the private parts of Google's SDK, which is slow to import and so is loaded only on use."""

from typing import Any, Final

CHOOSES_AIOHTTP: Final = "_use_aiohttp"
"""The method by which an API client decides to send an async call through aiohttp, and so past the tap."""


def api_client_class() -> type:
    from google.genai._api_client import BaseApiClient

    return BaseApiClient


def needs_aiohttp(api_client: Any) -> bool:
    """Returns whether an API client is set up for aiohttp, or has nothing else to send an async call with."""
    options = api_client._http_options
    session = getattr(options, "aiohttp_client", None)  # Early releases take none.
    is_set_up_for_it = session is not None or "ssl" in (options.async_client_args or {})
    return is_set_up_for_it or api_client._async_httpx_client is None


def http_options_of(client: Any) -> Any:
    """Returns the `HttpOptions` of a `genai.Client`, with the SDK's defaults filled in."""
    return client._api_client._http_options


def options_held_by(part: Any) -> Any:
    """Returns the `HttpOptions` of the client that a part of the SDK belongs to, or None if it holds no client."""
    return getattr(getattr(part, "_api_client", None), "_http_options", None)


def contents_of(conversation: Any) -> list[Any]:
    """Returns a list of `Content`, by the SDK's one reading of the many forms that `contents` may take."""
    from google.genai import _transformers

    return list(_transformers.t_contents(conversation))
