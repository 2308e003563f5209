"""The two blobs of a row in a local log: its events, and if it was merged from several rows, where those stood."""

import itertools
from collections.abc import Sequence
from typing import Final

import cramjam
import msgspec

Piece = tuple[int, int, int]
"""Of the events of one commit: the last offset, their number, and the time in milliseconds."""

_encode: Final = msgspec.msgpack.Encoder().encode
_decode_body: Final = msgspec.msgpack.Decoder(tuple[list[str], list[bytes]]).decode
_decode_index: Final = msgspec.msgpack.Decoder(list[list[int]]).decode


def body_of(kinds: Sequence[str], values: Sequence[bytes], level: int = 1) -> bytes:
    return bytes(cramjam.zstd.compress(_encode((kinds, values)), level))


def contents_of(body: bytes) -> tuple[list[str], list[bytes]]:
    return _decode_body(bytes(cramjam.zstd.decompress(body)))


def index_of(pieces: Sequence[Piece]) -> bytes:
    """By column, and each number as its step from the one before, which mostly takes a byte."""
    return _encode([[b - a for a, b in itertools.pairwise((0, *column))] for column in zip(*pieces, strict=True)])


def pieces_in(index: bytes) -> list[Piece]:
    lasts, counts, times = map(itertools.accumulate, _decode_index(index))
    return list(zip(lasts, counts, times, strict=True))
