"""Keeps the bodies of model calls within the limits, each alone and all together."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

from runfold.producers.adapters.wire.json_text import JsonError, parse_json
from runfold.producers.gateway import limits
from runfold.producers.gateway.errors import GatewayError
from runfold.producers.gateway.threads import off_loop
from runfold.producers.recording.compression import BodyTooLargeError, EncodingError, decompressed
from runfold.producers.recording.request import OutgoingRequest
from runfold.schemas import Purpose

Parsed = TypeVar("Parsed")

_INLINE_BYTES: Final = 8 << 10
_SMALL_BYTES: Final = 256 << 10
_UNCOUNTED_BYTES: Final = 64 << 10
_SLICE_BYTES: Final = 256 << 10
_BYTES_PER_VALUE: Final = 40
_OPENS_JSON: Final = re.compile(r"\s*+[\[{]")


def too_large() -> GatewayError:
    return GatewayError(
        413, "request_too_large", f"The body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes."
    )


def most_values(data: bytes) -> int:
    """Returns an upper bound on the JSON values in `data`.

    Each but the outermost comes after a comma or a bracket, which a string may also hold.
    """
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def values_in(data: bytes, room: int) -> int:
    """Returns about how many values recording would parse, with those of JSON inside strings.

    It stops soon after `room`.
    """
    count = _outer_values(data, room)
    try:
        waiting: list[Any] = [parse_json(data)] if count <= room else []
    except JsonError:
        return count
    while waiting and count <= room:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and _OPENS_JSON.match(value):
            count += values_in(value.encode("utf-8", "backslashreplace"), room - count)
    return count


def _outer_values(data: bytes, room: int) -> int:
    """Counts the values outside strings. It works in slices, so that no step holds the GIL for long."""
    count, in_string, escape = 0, False, b""
    for start in range(0, len(data), _SLICE_BYTES):
        piece = (escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape, parts = b"\\" * piece.endswith(b"\\"), piece.split(b'"')
        count += most_values(b"".join(parts[in_string::2]))
        in_string ^= len(parts) % 2 == 0
        if count > room:
            break
    return count


def _weight(outgoing: OutgoingRequest) -> int:
    """Returns what the body counts for among those of open calls. It refuses one that is over a limit."""
    try:
        plain = decompressed(outgoing.body, outgoing.content_encoding)
    except BodyTooLargeError:
        raise too_large() from None
    except EncodingError:
        return len(outgoing.body)  # It is passed on, and recorded as unreadable.
    if len(plain) > limits.MAX_BODY_BYTES:
        raise too_large()
    if outgoing.route.purpose is Purpose.EMBED:  # Its input is never parsed.
        return len(plain)
    pieces = (plain[start : start + _SLICE_BYTES] for start in range(0, len(plain), _SLICE_BYTES))
    values = sum(most_values(piece) + piece.count(b"\\") for piece in pieces)  # An escape may spell a comma.
    if (
        values > limits.MAX_JSON_VALUES
        and (values := values_in(plain, limits.MAX_JSON_VALUES)) > limits.MAX_JSON_VALUES
    ):
        cause = f"A model call's body may have {limits.MAX_JSON_VALUES:,} JSON values, with those in its strings."
        raise GatewayError(413, "request_too_large", cause)
    return max(len(plain), values * _BYTES_PER_VALUE)


class BodyBudget:
    """Counts the bytes of the bodies of all open calls. Use it on one event loop."""

    def __init__(self) -> None:
        self.held = 0
        self.freed = asyncio.Event()
        self.turn = asyncio.Lock()
        """Parsing takes several times a body's size, so large ones go one at a time."""

    @contextlib.contextmanager
    def reservation(self) -> Iterator["BodyReservation"]:
        reservation = BodyReservation(self)
        try:
            yield reservation
        finally:
            if reservation.size:
                self.held -= reservation.size
                self.freed.set()


class BodyReservation:
    """One call's part of `BodyBudget`."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self.size = budget, 0

    async def grow_to(self, size: int) -> None:
        """Waits until the budget has room for a body of this size. A small body never waits."""
        if size <= max(self.size, _UNCOUNTED_BYTES):
            return
        budget = self._budget
        try:
            async with asyncio.timeout(limits.ROOM_S):
                while budget.held - self.size + size > limits.MAX_OPEN_BODY_BYTES:
                    budget.freed.clear()
                    await budget.freed.wait()
        except TimeoutError:
            cause = f"The bodies of open calls may have {limits.MAX_OPEN_BODY_BYTES:,} bytes together. Try again."
            raise GatewayError(503, "overloaded", cause) from None
        budget.held, self.size = budget.held - self.size + size, size

    async def prepare(self, outgoing: OutgoingRequest, parse: Callable[[OutgoingRequest], Parsed]) -> Parsed:
        if len(outgoing.body) <= _INLINE_BYTES and not outgoing.content_encoding:
            return parse(outgoing)
        async with self._turn(is_large=len(outgoing.body) > _SMALL_BYTES or bool(outgoing.content_encoding)):
            weight = await off_loop(lambda: _weight(outgoing))
        await self.grow_to(weight)
        async with self._turn(is_large=weight > _SMALL_BYTES):
            return await off_loop(lambda: parse(outgoing))

    def _turn(self, *, is_large: bool) -> contextlib.AbstractAsyncContextManager[None]:
        return self._budget.turn if is_large else contextlib.nullcontext()
