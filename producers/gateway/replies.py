"""Brings an exchange its reply in slices, within the limits, and off the event loop unless that is little work."""

import codecs
import functools
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Final

import anyio
import httpx2

from runfold.producers.adapters.wire import eventstream
from runfold.producers.gateway import limits
from runfold.producers.gateway.bodies import most_values
from runfold.producers.gateway.errors import GatewayError
from runfold.producers.gateway.threads import off_loop
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.tap.body import BodyDecoder
from runfold.producers.tap.http_libraries import content_decoder
from runfold.schemas import Ending, Purpose

_STORE_S: Final = 2.0
_SLICE_BYTES: Final = 64 << 10
_INLINE_BYTES: Final = 64 << 10
_INLINE_FRAMES: Final = 300
_INLINE_VALUES: Final = 2000
_BLANK_LINE: Final = re.compile(rb"\n\n|[\r\n]\r")
_SSE_INITIALS: Final = b"deir:"


class ReplyTooLargeError(GatewayError):
    def __init__(self, cause: str) -> None:
        super().__init__(422, "reply_too_large", cause)


def reply_over_limit(frames: int, size: int) -> ReplyTooLargeError | None:
    if size <= limits.MAX_REPLY_BYTES and frames <= limits.MAX_REPLY_FRAMES:
        return None
    most = f"{limits.MAX_REPLY_BYTES:,} bytes, decompressed, and {limits.MAX_REPLY_FRAMES:,} frames"
    return ReplyTooLargeError(f"The gateway reads a reply of up to {most}.")


class _Meter:
    """Measures a decompressed reply ahead of its reader. One that is no event stream counts as one frame."""

    def __init__(self) -> None:
        self.bytes = self.frames = self.values = self.frame_bytes = self.frame_values = 0
        self._first = self._last = b""

    def add(self, piece: bytes, *, is_error: bool) -> None:
        self._first = self._first or piece.lstrip(codecs.BOM_UTF8 + b" \t\r\n")[:1]
        self.bytes, self.values = self.bytes + len(piece), self.values + most_values(piece)
        if self._first and not is_error and self._first[0] <= eventstream.HIGHEST_FIRST_BYTE:
            ended, rest = [piece], b""  # That format limits its own frames.
        elif self._first and not is_error and self._first in _SSE_INITIALS:
            *ended, rest = _BLANK_LINE.split(self._last + piece)
            self._last = rest[-1:]
        else:
            ended, rest = [], piece
        if ended:
            self._extend_frame(ended[0])
            self.frames, self.frame_bytes, self.frame_values = self.frames + len(ended), 0, 0
        self._extend_frame(rest)
        if error := reply_over_limit(self.frames, self.bytes):
            raise error

    def _extend_frame(self, part: bytes) -> None:
        self.frame_bytes += len(part)
        self.frame_values += most_values(part)
        if self.frame_bytes > limits.MAX_BODY_BYTES or self.frame_values > limits.MAX_JSON_VALUES:
            most = f"{limits.MAX_BODY_BYTES:,} bytes, decompressed, and {limits.MAX_JSON_VALUES:,} JSON values"
            raise ReplyTooLargeError(f"The gateway reads a reply's frame of up to {most}.")


class ReplyFeed:
    """Feeds a reply to its exchange.

    Where a reply cannot be read on, an ordinary run's call ends as broken, and one that is guarded raises.
    """

    def __init__(self, exchange: ExchangeRecorder) -> None:
        self._exchange, self._body_decoder, self._meter = exchange, BodyDecoder(exchange, None), _Meter()
        self._decoder: Any = None
        self._is_parsed = exchange.sanitized.route.purpose is not Purpose.EMBED
        self._read_bytes = self._read_frames = self._read_values = 0
        """How far the exchange had certainly read when a thread last caught up."""

    def expect(self, headers: Mapping[str, str]) -> None:
        self._decoder = content_decoder(headers)

    async def read(self, chunk: bytes) -> AsyncIterator[bytes]:
        """Yields the frames that are now judged, if the exchange guards. An empty chunk is the end."""
        exchange = self._exchange
        if exchange.ended and not exchange.guards:
            return
        try:
            for piece in self._pieces(chunk):
                if piece is not None and self._is_parsed:
                    self._meter.add(piece, is_error=(exchange.status or 0) >= 300)
                if self._is_little(is_end=piece is None):
                    judged = self._body_decoder.read(piece)
                else:
                    judged = await off_loop(functools.partial(self._catch_up, piece))
                if judged and exchange.guards:
                    yield judged
                if exchange.ended:
                    return
        except (ReplyTooLargeError, httpx2.DecodingError) as error:
            if exchange.guards:
                raise
            await self.end(Ending.BROKEN, error)

    async def count(self, *, is_last: bool = False) -> None:
        """Stores the call's cost if what was read shows it, since the client's next call may reach another gateway."""
        exchange = self._exchange
        if exchange.hold is None or (spend := exchange.entry.recorder_context.spend_guard) is None:
            return
        if is_last:
            async for _ in self.read(b""):
                pass
        elif not exchange.guards:
            exchange.catch_up()
        if spend.has_unstored:
            with anyio.move_on_after(_STORE_S):
                await anyio.to_thread.run_sync(spend.store, abandon_on_cancel=True)

    async def end(self, how: Ending, error: BaseException | None = None) -> None:
        if self._is_little(is_end=True):
            self._exchange.end(how, error)
        else:
            await off_loop(lambda: self._exchange.end(how, error))

    def _pieces(self, chunk: bytes) -> Iterator[bytes | None]:
        """Yields the chunk decoded, in slices, and None at the end. The decoder gives at most a megabyte at a time."""
        decoder = self._decoder
        for plain in [chunk] if decoder is None else decoder.decode(chunk) if chunk else decoder.flush():
            for start in range(0, len(plain), _SLICE_BYTES):
                yield plain[start : start + _SLICE_BYTES]
        if not chunk:
            yield None

    def _is_little(self, *, is_end: bool) -> bool:
        meter = self._meter
        if not self._is_parsed:
            return self._decoder is None
        unread = meter.bytes - (0 if is_end else self._read_bytes)  # At the end, all the text may be looked at again.
        frames, values = meter.frames - self._read_frames, meter.values - self._read_values
        return unread < _INLINE_BYTES and frames < _INLINE_FRAMES and values < _INLINE_VALUES

    def _catch_up(self, piece: bytes | None) -> bytes | None:
        judged = self._body_decoder.read(piece)
        self._exchange.catch_up()
        meter = self._meter
        self._read_bytes, self._read_values = meter.bytes - meter.frame_bytes, meter.values - meter.frame_values
        self._read_frames = meter.frames
        return judged
