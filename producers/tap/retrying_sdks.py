"""Gets runfold's errors to the application through an SDK that would retry them.

The SDKs on httpx take whatever a transport raises for a lost connection: they send the request again, and in the end
raise APIConnectionError. But they let through what the response's `raise_for_status` raises, so the error waits there.
"""

import functools
from typing import Any, Final

import httpx2

from runfold.producers.tap.http_libraries import library_of
from runfold.schemas import RunfoldError

_REFUSED: Final = 403


def retries_our_errors(request: httpx2.Request) -> bool:
    return library_of(request) is not httpx2 and "x-stainless-lang" in request.headers


def response_type(request: httpx2.Request) -> Any:
    """Returns the class of the response to this request."""
    library = library_of(request)
    return _deferring(library) if retries_our_errors(request) else library.Response


def raising(request: httpx2.Request, error: RunfoldError) -> Any:
    """Returns a response that raises the error when the SDK checks its status."""
    response = _deferring(library_of(request))(_REFUSED, text=str(error))
    response.deferred_error = error
    return response


@functools.cache
def _deferring(library: Any) -> Any:
    class Response(library.Response):  # type: ignore[misc]
        deferred_error: RunfoldError | None = None
        _is_checked = False

        def raise_for_status(self) -> Any:
            self._is_checked = True
            if self.deferred_error is not None:
                raise self.deferred_error
            return super().raise_for_status()

        def read(self) -> Any:
            if self.deferred_error is None:
                try:
                    return super().read()
                except RunfoldError as error:
                    self._defer(error)
                    self.close()
            return b""

        async def aread(self) -> Any:
            if self.deferred_error is None:
                try:
                    return await super().aread()
                except RunfoldError as error:
                    self._defer(error)
                    await self.aclose()
            return b""

        def _defer(self, error: RunfoldError) -> None:
            if self._is_checked:  # The SDK is past the place where it retries.
                raise error
            self.deferred_error, self.status_code = error, _REFUSED

    return Response
