"""A recorded body in the shapes that botocore and aiobotocore read: those of urllib3's and aiohttp's responses."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self


class Chunks:
    """The methods of an httpx stream, over any source of chunks."""

    def __init__(self, chunks: Callable[[], Any], close: Callable[[], Any]) -> None:
        self._chunks, self._close = chunks, close

    def __iter__(self) -> Iterator[bytes]:
        chunks: Iterator[bytes] = iter(self._chunks())
        return chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks: AsyncIterator[bytes] = aiter(self._chunks())
        return chunks

    def close(self) -> None:
        self._close()

    async def aclose(self) -> None:
        if inspect.isawaitable(closing := self._close()):
            await closing


class _Buffered:
    """What is not about reading is left to `original`, the library's own response."""

    def __init__(self, body: Any, original: Any) -> None:
        self._body, self._original = body, original
        self._buffer, self._is_over = bytearray(), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def _take(self, size: int | None) -> bytes:
        size = len(self._buffer) if size is None or size < 0 else size
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken


class RawBody(_Buffered):
    def __init__(self, body: Any, original: Any) -> None:
        super().__init__(body, original)
        self._chunks = iter(body)

    def _fill(self) -> None:
        if (chunk := next(self._chunks, None)) is not None:
            self._buffer += chunk
        else:
            self.close()

    def stream(self, *_: object, **__: object) -> Iterator[bytes]:
        while self._buffer or not self._is_over:
            if self._buffer:
                yield self._take(None)
            else:
                self._fill()

    def read(self, amt: int | None = None) -> bytes:
        # It looks past the last byte asked for, so that a body read by its length is seen to end.
        while not self._is_over and (amt is None or amt < 0 or len(self._buffer) <= amt):
            self._fill()
        return self._take(amt)

    def readinto(self, target: Any) -> int:
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def readlines(self) -> list[bytes]:
        return self.read().splitlines(keepends=True)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._body.close()


class AsyncRawBody(_Buffered):
    """It is its own `content`."""

    def __init__(self, body: Any, original: Any, url: str) -> None:
        super().__init__(body, original)
        self._chunks, self.url = aiter(body), url

    @property
    def content(self) -> Self:
        return self

    async def _fill(self) -> None:
        if (chunk := await anext(self._chunks, None)) is not None:
            self._buffer += chunk
        else:
            self._is_over = True
            await self._body.aclose()

    async def iter_chunks(self) -> AsyncIterator[tuple[bytes, bool]]:
        while self._buffer or not self._is_over:
            if self._buffer:
                yield self._take(None), True
            else:
                await self._fill()

    async def read(self, n: int = -1) -> bytes:
        while not self._is_over and (n < 0 or len(self._buffer) <= n):
            await self._fill()
        return self._take(n)

    def at_eof(self) -> bool:
        return self._is_over and not self._buffer

    def close(self) -> None:
        """Closes at once, as aiohttp does. A playback's connection cannot, and is left to its pool."""
        if self._original is not None and not self._is_over:
            self._body.close()
        self._is_over = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_over = True
        await self._body.aclose()
