"""Brings the exchange of a batch the bytes of its reply, as the application reads them."""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Final

import anyio
import httpx2

from runfold.producers.recording.batches.exchanges import BatchCreation, BatchExchange
from runfold.producers.recording.batches.uploads import BatchUpload
from runfold.producers.tap.http_libraries import content_decoder, library_of, stream_type
from runfold.schemas import Ending

_CHUNK_BYTES: Final = 1 << 16


class BatchFeed:
    """Decodes a reply for its exchange."""

    def __init__(self, exchange: BatchExchange, status: int, headers: Mapping[str, str], library: Any = httpx2) -> None:
        self.exchange, self._library, self._decoder = exchange, library, content_decoder(headers, library)
        exchange.answered(status, headers)

    def read(self, chunk: bytes | None) -> None:
        """None is the end of the body, which may take long."""
        decoder = self._decoder
        try:
            plain = (chunk or b"") if decoder is None else decoder.flush() if chunk is None else decoder.decode(chunk)
            for piece in [plain] if isinstance(plain, bytes) else plain:
                self.exchange.feed(piece)
        except self._library.DecodingError as error:  # The application is about to meet that itself.
            self._decoder = None
            self.exchange.end(Ending.BROKEN, error)
        if chunk is None:
            self.exchange.end(Ending.EOF)


def tapped(request: httpx2.Request, response: httpx2.Response, exchange: BatchExchange, *, guards: bool = False) -> Any:
    """Returns a response whose body is recorded when it has been read to its end.

    With `guards` the application gets none of it before that, and none at all if the exchange has an error.
    """
    library, headers, source = library_of(request), response.headers, response.stream
    if response.is_stream_consumed:
        source = library.ByteStream(response.content)
        kept = [each for each in headers.raw if each[0].lower() not in (b"content-encoding", b"content-length")]
        headers = library.Headers(kept)
    feed = BatchFeed(exchange, response.status_code, headers, library)
    body = stream_type(_HeldBody if guards else _Body, library)(source, feed)
    return library.Response(response.status_code, headers=headers, stream=body, extensions=response.extensions)


def create(transport: Any, request: httpx2.Request, creation: BatchCreation) -> Any:
    """Sends the request that creates a batch. Its reply is read at once, so that the batch's id is always recorded."""
    with _ended(creation, request):
        response = tapped(request, transport.handle_request(request), creation)
        with contextlib.closing(response.stream):
            response.stream = library_of(request).ByteStream(b"".join(response.stream))
        return response


async def create_async(transport: Any, request: httpx2.Request, creation: BatchCreation) -> Any:
    with _ended(creation, request):
        response = tapped(request, await transport.handle_async_request(request), creation)
        async with contextlib.aclosing(response.stream):
            response.stream = library_of(request).ByteStream(b"".join([chunk async for chunk in response.stream]))
        return response


@contextlib.contextmanager
def _ended(creation: BatchCreation, request: httpx2.Request) -> Iterator[None]:
    creation.sent(request.content)
    try:
        yield
    except BaseException as error:
        creation.end(Ending.BROKEN if isinstance(error, Exception) else Ending.CANCELLED, error)
        raise


@contextlib.contextmanager
def uploading(request: httpx2.Request, upload: BatchUpload | None) -> Iterator[None]:
    """Shows the upload, if there is one, the request's body as it is sent."""
    source = request.stream
    if upload is not None:
        request.stream = stream_type(_Upload, library_of(request))(source, upload)
    try:
        yield
    finally:
        request.stream = source


class _Upload:
    def __init__(self, source: Any, upload: BatchUpload) -> None:
        self._source, self._upload = source, upload

    def __iter__(self) -> Iterator[bytes]:
        self._upload.begin()
        for chunk in self._source:
            self._upload.sent(chunk)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._upload.begin()
        async for chunk in self._source:
            self._upload.sent(chunk)
            yield chunk


class _Body:
    def __init__(self, source: Any, feed: BatchFeed) -> None:
        self._source, self._feed = source, feed

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._source:
                self._feed.read(chunk)
                yield chunk
        except Exception as error:
            self._feed.exchange.end(Ending.BROKEN, error)
            raise
        self._feed.read(None)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._source:
                self._feed.read(chunk)
                yield chunk
        except Exception as error:
            self._feed.exchange.end(Ending.BROKEN, error)
            raise
        await anyio.to_thread.run_sync(self._feed.read, None)

    def close(self) -> None:
        self._feed.exchange.end(Ending.CLOSED)
        self._source.close()

    async def aclose(self) -> None:
        self._feed.exchange.end(Ending.CLOSED)
        await self._source.aclose()


class _HeldBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        with tempfile.SpooledTemporaryFile(_CHUNK_BYTES) as held:
            for chunk in super().__iter__():
                held.write(chunk)
            yield from self._released(held)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with tempfile.SpooledTemporaryFile(_CHUNK_BYTES) as held:
            async for chunk in super().__aiter__():
                held.write(chunk)
            for chunk in self._released(held):
                yield chunk

    def _released(self, held: "tempfile.SpooledTemporaryFile[bytes]") -> Iterator[bytes]:
        if (error := self._feed.exchange.error) is not None:
            raise error
        held.seek(0)
        while chunk := held.read(_CHUNK_BYTES):
            yield chunk
