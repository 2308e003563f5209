"""Cursors, with which a list goes on from where the last page ended, at the same cost however deep that is."""

import base64
from datetime import datetime
from typing import Generic, TypeVar

import msgspec
from pydantic import ConfigDict, Field

from runfold.projections.store.database import storable
from runfold.projections.times import to_datetime, to_micros
from runfold.projections.views.models import View
from runfold.schemas import RunfoldError

Item = TypeVar("Item")


class CursorError(RunfoldError, ValueError):
    """A cursor is not one that a page gave."""


class Page(View, Generic[Item]):
    # `Page[X]` has no source, and pydantic's search for it takes seconds in a process with many modules.
    # A subclass whose fields have docstrings turns this on again.
    model_config = ConfigDict(use_attribute_docstrings=False)

    items: list[Item]
    next: str | None = Field(description="The cursor of the page after this one. Null on the last.")


def cursor_at(at: datetime, key: str) -> str:
    """Returns a cursor for a list that is ordered by a time, and then by a unique key."""
    micros = to_micros(at)
    return base64.urlsafe_b64encode(msgspec.msgpack.encode((micros, key))).decode().rstrip("=")


def place_of(cursor: str) -> tuple[datetime, str]:
    try:
        micros, key = msgspec.msgpack.decode(base64.urlsafe_b64decode(cursor + "=="), type=tuple[int, str])
        return to_datetime(micros), storable(key)
    except (ValueError, OverflowError, msgspec.DecodeError):
        raise CursorError(f"{cursor!r:.60} is not a cursor that a page gave. Leave it out to start anew.") from None
