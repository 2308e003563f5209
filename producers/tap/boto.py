"""Takes the Bedrock requests of boto3 and aiobotocore through the tap.

The tap is shown a copy of each signed attempt. The client's own session sends the original, so its signature, proxy,
timeouts and errors stay as they are.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, Final

import httpx2

from runfold.producers.recording.recorder import Recorder
from runfold.producers.recording.request import HOLD_HEADER
from runfold.producers.tap import _botocore
from runfold.producers.tap.boto_bodies import AsyncRawBody, Chunks, RawBody
from runfold.producers.tap.http_libraries import library_of, stream_type
from runfold.producers.tap.transport import Tap

is_sending: Final = ContextVar("runfold_boto_is_sending", default=False)
"""True beneath this tap, where another must not record the request again."""


def tapped_send(send: Callable[[Any, Any], Any], recorder: Callable[[], Recorder | None]) -> Callable[[Any, Any], Any]:
    """Returns an endpoint's method that records while `recorder` gives one. Other AWS services pass by."""

    def recording(endpoint: Any) -> Recorder | None:
        return recorder() if _botocore.is_bedrock_runtime(endpoint) and not is_sending.get() else None

    def send_sync(endpoint: Any, request: Any) -> Any:
        if (found := recording(endpoint)) is None:
            return send(endpoint, request)
        return _Attempt(functools.partial(send, endpoint), request).through(found)

    async def send_async(endpoint: Any, request: Any) -> Any:
        if (found := recording(endpoint)) is None:
            return await send(endpoint, request)
        return await _Attempt(functools.partial(send, endpoint), request).through_async(found)

    return send_async if inspect.iscoroutinefunction(inspect.unwrap(send)) else send_sync


def tap_client(client: Any, recorder: Recorder) -> bool:
    """Taps one client. Returns False if it is no client of Bedrock's runtime."""
    if not _botocore.is_bedrock_runtime(endpoint := _botocore.endpoint_of(client)):
        return False
    send = tapped_send(getattr(type(endpoint), _botocore.SENDS), lambda: recorder)
    setattr(endpoint, _botocore.SENDS, functools.partial(send, endpoint))
    return True


class _Attempt:
    """One attempt of a client's, and the transport beneath the tap that sends it."""

    def __init__(self, send: Callable[[Any], Any], request: Any) -> None:
        self._send, self._request = send, request
        self._response: Any = None
        """The client's own. There is none if a playback or the tap has answered."""
        self._source: Any = None

    def through(self, recorder: Recorder) -> Any:
        with self._as_boto_errors():
            tapped = Tap(recorder, self).handle_request(self._copy())
            if self._response is not None and tapped.stream is self._source:
                return self._response
            raw = RawBody(tapped.stream, self._response and self._response.raw)
            response = self._response or self._made("botocore", "AWSResponse", tapped)
            response.raw = raw
            if not self._request.stream_output and self._response is None:
                response.content  # noqa: B018
            elif not self._request.stream_output:
                raw.read()
            return response

    async def through_async(self, recorder: Recorder) -> Any:
        with self._as_boto_errors():
            tapped = await Tap(recorder, self).handle_async_request(self._copy())
            if (response := self._response) is None:
                response = self._made("aiobotocore", "AioAWSResponse", tapped)
                response.raw = AsyncRawBody(tapped.stream, None, self._request.url)
                if not self._request.stream_output:
                    await response.content
            elif tapped.stream is self._source:
                pass
            elif not self._request.stream_output:
                await AsyncRawBody(tapped.stream, None, self._request.url).read()
            elif _is_httpx(raw := response.raw):
                body = tapped.stream
                raw.stream = stream_type(Chunks, library_of(raw.request))(body.__aiter__, body.aclose)
            else:
                response.raw = AsyncRawBody(tapped.stream, raw, self._request.url)
            return response

    def handle_request(self, copy: httpx2.Request) -> httpx2.Response:
        with self._sending(copy):
            response = self._send(self._request)
        if not self._request.stream_output:
            return self._shown(response, httpx2.ByteStream(response.content))
        return self._shown(response, stream_type(Chunks, httpx2)(response.raw.stream, response.raw.close))

    async def handle_async_request(self, copy: httpx2.Request) -> httpx2.Response:
        with self._sending(copy):
            response = await self._send(self._request)
        if not self._request.stream_output:
            return self._shown(response, httpx2.ByteStream(await response.content))
        raw = response.raw
        chunks: Callable[[], Any] = raw.stream.__aiter__ if _is_httpx(raw) else raw.content.iter_any
        close: Callable[[], Awaitable[None] | None] = raw.stream.aclose if _is_httpx(raw) else raw.close
        return self._shown(response, stream_type(Chunks, httpx2)(chunks, close))

    @contextlib.contextmanager
    def _sending(self, copy: httpx2.Request) -> Iterator[None]:
        if HOLD_HEADER in copy.headers:  # A signature covers only the headers that it lists.
            self._request.headers[HOLD_HEADER] = copy.headers[HOLD_HEADER].encode()
        token = is_sending.set(True)
        try:
            yield
        finally:
            is_sending.reset(token)

    def _copy(self) -> httpx2.Request:
        request, body = self._request, self._request.body
        if hasattr(body, "read"):  # It can seek, since it has been signed.
            start, content = body.tell(), body.read()
            body.seek(start)
            body = content
        content = bytes(body) if isinstance(body, bytearray) else body
        return httpx2.Request(request.method, request.url, headers=list(request.headers.items()), content=content)

    def _shown(self, response: Any, body: Any) -> httpx2.Response:
        self._response, self._source = response, body
        headers = [(name.encode(), value.encode(errors="replace")) for name, value in response.headers.items()]
        return httpx2.Response(response.status_code, headers=headers, stream=body)

    def _made(self, library: str, name: str, tapped: httpx2.Response) -> Any:
        kind = getattr(importlib.import_module(f"{library}.awsrequest"), name)
        return kind(self._request.url, tapped.status_code, dict(tapped.headers), None)

    @contextlib.contextmanager
    def _as_boto_errors(self) -> Iterator[None]:
        """Raises a playback's broken connection as one that the client retries, as it did in the recorded run."""
        try:
            yield
        except httpx2.TransportError as error:
            closed = importlib.import_module("botocore.exceptions").ConnectionClosedError
            raise closed(endpoint_url=self._request.url) from error


def _is_httpx(raw: Any) -> bool:
    """Returns whether aiobotocore's session is its one for httpx, as against aiohttp."""
    return hasattr(raw, "aiter_raw")
