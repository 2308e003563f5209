"""Taps the model traffic of every httpx2, httpx and boto client in the process, those that exist already included.

The tap goes around whichever transport a client picks for a request, so its own transport, proxy and TLS settings hold.
"""

import importlib.util
import logging
import threading
from collections.abc import Callable
from typing import Any, Final, Self

import httpx2

from runfold.producers.recording.recorder import Recorder
from runfold.producers.tap import _botocore, _genai, boto, sockets
from runfold.producers.tap.detection import is_for_a_provider
from runfold.producers.tap.http_libraries import CHOOSES_TRANSPORT, RECORDED
from runfold.producers.tap.transport import Tap, follows_redirect
from runfold.schemas import RunfoldError

logger: Final = logging.getLogger("runfold")

_lock: Final = threading.Lock()
_active: "Instrumentation | None" = None


class _SelectiveTap:
    """Taps only the requests to providers. The application's other traffic is not ours to record, or to refuse."""

    def __init__(self, recorder: Recorder, inner: Any) -> None:
        self._inner, self._tap = inner, Tap(recorder, inner)

    def _for(self, request: httpx2.Request) -> Any:
        is_ours = RECORDED not in request.extensions and (follows_redirect(request) or is_for_a_provider(request))
        return self._tap if is_ours and not boto.is_sending.get() else self._inner

    def handle_request(self, request: httpx2.Request) -> Any:
        return self._for(request).handle_request(request)

    async def handle_async_request(self, request: httpx2.Request) -> Any:
        return await self._for(request).handle_async_request(request)


class Instrumentation:
    """The wrappers of `ledger.instrument()`. They hold until `undo`, the end of a `with`, or the ledger's close."""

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
        sockets.install()
        sockets.instrumenting = self._recorder
        # After httpx2.alias_httpx() the two are one.
        libraries = {httpx2, importlib.import_module("httpx") if importlib.util.find_spec("httpx") else httpx2}
        for client in (each for library in libraries for each in (library.Client, library.AsyncClient)):
            self._wrap(client, CHOOSES_TRANSPORT, self._tapped)
        if importlib.util.find_spec("aiohttp"):  # Where it is installed, Google's SDK prefers it for async calls.
            self._wrap(_genai.api_client_class(), _genai.CHOOSES_AIOHTTP, self._needs_aiohttp)
        for endpoint in _botocore.endpoint_classes():
            send = getattr(endpoint, _botocore.SENDS)
            tapped = boto.tapped_send(send, lambda: self._recorder if _active is self else None)
            self._replaced.append((endpoint, _botocore.SENDS, send, tapped))
            setattr(endpoint, _botocore.SENDS, tapped)

    def _wrap(self, owner: type, name: str, change: Callable[[Any, Any], Any]) -> None:
        original = getattr(owner, name)

        def wrapper(instance: Any, *arguments: Any) -> Any:
            result = original(instance, *arguments)
            return change(instance, result) if _active is self else result

        self._replaced.append((owner, name, original, wrapper))
        setattr(owner, name, wrapper)

    def _tapped(self, client: Any, transport: Any) -> Any:
        return transport if isinstance(transport, Tap) else _SelectiveTap(self._recorder, transport)

    def _needs_aiohttp(self, client: Any, prefers_it: bool) -> bool:
        needs_it = prefers_it and _genai.needs_aiohttp(client)
        if needs_it and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A Gemini client is set up for aiohttp, so its async generateContent calls are not recorded."
            )
        return needs_it

    def undo(self) -> None:
        """Removes the wrappers. Replies that are being read are still recorded to their end."""
        global _active
        with _lock:
            if _active is self:
                _active = sockets.instrumenting = None
            for owner, name, original, wrapper in self._replaced:
                if getattr(owner, name) is wrapper:  # Else another library has wrapped ours, which now does nothing.
                    setattr(owner, name, original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
