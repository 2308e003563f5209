"""Makes an HTTP client that the installed SDKs of OpenAI and Anthropic both take.

| | Takes a client of |
|---|---|
| openai 2 | httpx |
| openai 3 | either library |
| anthropic 0 | httpx |
| anthropic 1 and later | httpx2, and refuses any object whose class descends from one of httpx's |
"""

import functools
import importlib
from typing import Any, Final

import httpx2

from runfold.util.versions import is_older

_SDK_OPTIONS: Final = {"timeout": httpx2.Timeout(600, connect=5), "follow_redirects": True}


def sdk_client(options: dict[str, Any], *, is_async: bool) -> Any:
    """Returns a client with the SDKs' defaults, and these arguments of either library's."""
    name, options = "AsyncClient" if is_async else "Client", _SDK_OPTIONS | options
    if is_older("anthropic", "1"):
        return _client(importlib.import_module("httpx"), name, options)
    if is_older("openai", "3"):
        return _for_both(importlib.import_module("httpx"), name)(options)
    return _client(httpx2, name, options)


def _client(library: Any, name: str, options: dict[str, Any]) -> Any:
    return getattr(library, name)(**_with_timeout_of(library, options))


def _with_timeout_of(library: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Each library would take the other's Timeout for a number of seconds."""
    timeout = options["timeout"]
    return options | {"timeout": library.Timeout(**timeout.as_dict())} if hasattr(timeout, "as_dict") else options


@functools.cache
def _for_both(httpx: Any, name: str) -> type:
    """Returns a class of httpx2 clients that pass for httpx's too, by their `__class__`, which `isinstance` reads.

    An SDK catches only its own library's errors. So a request to an httpx URL is built and sent by an httpx client
    on the same transport.
    """

    class Timeout(httpx2.Timeout):
        __class__ = property(lambda _: httpx.Timeout)

        def __eq__(self, other: object) -> bool:
            return isinstance(other, httpx.Timeout | httpx2.Timeout) and self.as_dict() == other.as_dict()

    class Client(getattr(httpx2, name)):  # type: ignore[misc]
        __class__ = property(lambda _: getattr(httpx, name))

        def __init__(self, options: dict[str, Any]) -> None:
            super().__init__(**_with_timeout_of(httpx2, options))
            self._on_httpx = _client(httpx, name, options)

        @property
        def timeout(self) -> Timeout:
            return Timeout(super().timeout)

        @timeout.setter
        def timeout(self, timeout: Any) -> None:
            self._on_httpx.timeout = _with_timeout_of(httpx, {"timeout": timeout})["timeout"]
            getattr(httpx2, name).timeout.fset(self, httpx2.Timeout(**self._on_httpx.timeout.as_dict()))

        def build_request(self, method: str, url: Any, **options: Any) -> Any:
            if not isinstance(url, httpx.URL):
                return super().build_request(method, url, **options)
            self._on_httpx.headers = self.headers.raw
            return self._on_httpx.build_request(method, url, **options)

        def send(self, request: Any, **options: Any) -> Any:
            if self.is_closed or not isinstance(request, httpx.Request):
                return super().send(request, **options)
            self._on_httpx.event_hooks = self.event_hooks
            return self._on_httpx.send(request, **options)

    return Client
