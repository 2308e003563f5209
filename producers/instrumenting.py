"""Taps every client of the three SDKs in the process, those that exist already included.

The tap goes around whichever transport a client picks for a request, so its own transport, proxy and TLS settings hold.
"""

import importlib.util
import logging
import re
import threading
from collections.abc import Callable
from typing import Any, Final, Self

import httpx2

from runfold.producers.adapters import route
from runfold.producers.recorder import Recorder
from runfold.producers.tap import Tap
from runfold.schemas import AgentApi, RunfoldError

logger: Final = logging.getLogger("runfold")

_SDK_AGENT: Final = re.compile(r"(?:Async)?(?:Azure)?(?:OpenAI|Anthropic)|Agents/")

_lock: Final = threading.Lock()
_active: "Instrumentation | None" = None


def _is_from_an_sdk(request: httpx2.Request) -> bool:
    """The application's other traffic is not ours to record, or to refuse."""
    headers = request.headers
    if "anthropic-version" in headers or "google-genai-sdk" in headers.get("x-goog-api-client", ""):
        return True
    if _SDK_AGENT.match(headers.get("user-agent", "")):
        return True
    # Frameworks replace the user agent, and other vendors' SDKs send this header too.
    path = request.url.path.rstrip("/")
    if "x-stainless-lang" not in headers or (path.endswith("/messages") and "/anthropic/" not in path):
        return False
    # Those vendors have sessions and messages too. At these paths Anthropic's SDK names its version.
    return route(request.method, path).api not in (None, AgentApi.ANTHROPIC_SESSIONS)


class _Sorter(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, recorder: Recorder, inner: Any) -> None:
        self._inner, self._tap = inner, Tap(recorder, inner)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return (self._tap if _is_from_an_sdk(request) else self._inner).handle_request(request)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await (self._tap if _is_from_an_sdk(request) else self._inner).handle_async_request(request)


class Instrumentation:
    """In force until `undo`, the end of a `with`, or the ledger's close."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._replaced: list[tuple[type, str, Any, Any]] = []
        self._has_warned = False

    @classmethod
    def of(cls, recorder: Recorder) -> "Instrumentation":
        global _active
        with _lock:
            if _active is None:
                _active = cls(recorder)
                _active._install()
            elif _active._recorder is not recorder:
                raise RunfoldError("Another ledger instruments this process. Undo that first.")
            return _active

    def _install(self) -> None:
        for client in (httpx2.Client, httpx2.AsyncClient):
            self._wrap(client, "_transport_for_url", self._sorted)
        if importlib.util.find_spec("aiohttp"):  # Where it is installed, Google's SDK prefers it for async calls.
            from google.genai._api_client import BaseApiClient

            self._wrap(BaseApiClient, "_use_aiohttp", self._needs_aiohttp)

    def _wrap(self, owner: type, name: str, change: Callable[[Any, Any], Any]) -> None:
        original = getattr(owner, name)

        def wrapper(instance: Any, *arguments: Any) -> Any:
            result = original(instance, *arguments)
            return change(instance, result) if _active is self else result

        self._replaced.append((owner, name, original, wrapper))
        setattr(owner, name, wrapper)

    def _sorted(self, client: Any, transport: Any) -> Any:
        return transport if isinstance(transport, Tap) else _Sorter(self._recorder, transport)

    def _needs_aiohttp(self, client: Any, prefers_it: bool) -> bool:
        options = client._http_options
        is_set_up_for_it = options.aiohttp_client is not None or "ssl" in (options.async_client_args or {})
        needs_it = prefers_it and (is_set_up_for_it or client._async_httpx_client is None)
        if needs_it and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A Gemini client is set up for aiohttp, so its async generateContent calls are not recorded."
            )
        return needs_it

    def undo(self) -> None:
        """Replies that are being read are still recorded to their end."""
        global _active
        with _lock:
            if _active is self:
                _active = None
            for owner, name, original, wrapper in self._replaced:
                if getattr(owner, name) is wrapper:  # Else another library has wrapped ours, which now does nothing.
                    setattr(owner, name, original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
