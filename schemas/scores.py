"""What a score's value may be, and how an event holds it."""

import math
import numbers
import re
from decimal import Decimal
from enum import StrEnum
from typing import Final

from runfold.schemas.names import InvalidNameError, checked_name
from runfold.schemas.payloads import Score

STREAM_PREFIX: Final = "score:"
"""Each score is alone in a stream whose id begins so. No state is derived from such a stream, whatever it holds."""

MAX_COMMENT_CHARS: Final = 10_000

_STREAM_ID: Final = re.compile(STREAM_PREFIX + r"[\w-]+", re.ASCII)

Value = bool | float | str


class ScoreType(StrEnum):
    NUMBER = "number"
    BOOLEAN = "boolean"
    CATEGORY = "category"


class ScoreSource(StrEnum):
    """Where a score came from. A reader keeps one that it does not know."""

    APPLICATION = "application"
    OPERATOR = "operator"
    FUNCTION = "function"
    """A judge's function. This and those below are given only by runfold."""
    MODEL = "model"
    """A model's judgement. The actor names the model."""
    SCRIPTED = "scripted"
    """The scripted provider, in the place of a judge's model."""


JUDGES_SOURCES: Final = (ScoreSource.FUNCTION, ScoreSource.MODEL, ScoreSource.SCRIPTED)


def is_score_stream(stream_id: str) -> bool:
    return stream_id.startswith(STREAM_PREFIX)


def is_place_of_score(stream_id: str, seq: int) -> bool:
    return seq == 0 and _STREAM_ID.fullmatch(stream_id) is not None


def score_of(name: object, value: object, source: str) -> Score:
    """Returns the payload of a score. Raises InvalidNameError if it cannot be stored as it is."""
    name = checked_name("score's name", name)
    if isinstance(value, str):
        return Score(name=name, type=ScoreType.CATEGORY.value, value=checked_name("category", value), source=source)
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():  # Its booleans are no numbers.
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, bool):
        return Score(name=name, type=ScoreType.BOOLEAN.value, value=str(value).lower(), source=source)
    if not isinstance(value, numbers.Real | Decimal):
        raise InvalidNameError(f"A score is a number, a boolean or a string, not {type(value).__name__}.")
    if (number := _finite(value)) is None:
        raise InvalidNameError(f"The score {name!r} is not a finite number that a float can hold.")
    return Score(name=name, type=ScoreType.NUMBER.value, value=repr(number), source=source)


def value_of(score: Score) -> Value | None:
    """Returns a score's value, or None if this version cannot read it."""
    match score.type:
        case ScoreType.NUMBER:
            return _finite(score.value)
        case ScoreType.BOOLEAN:
            return {"true": True, "false": False}.get(score.value)
        case ScoreType.CATEGORY:
            return score.value
    return None


def _finite(value: numbers.Real | Decimal | str) -> float | None:
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number + 0.0 if math.isfinite(number) else None  # SQLite has no negative zero.
