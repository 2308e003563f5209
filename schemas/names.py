"""What a run id, workflow, tenant or label may be. They become Kafka keys, headers and SQL index entries."""

from collections.abc import Mapping
from typing import Final

from runfold.schemas.errors import RunfoldError

MAX_NAME_CHARS: Final = 256
MAX_LABELS: Final = 64
MAX_LABEL_CHARS: Final = 1024
TWIN_LABEL: Final = "rollout.for"
JUDGE_PREFIX: Final = "judge:"
"""The prefix of the workflow of a model judge's own runs."""
MAX_STREAM_ID_BYTES: Final = 256


class InvalidNameError(RunfoldError, ValueError):
    """A name or a label that cannot be stored as it is."""


def checked_name(what: str, name: object, *, limit: int = MAX_NAME_CHARS, may_be_empty: bool = False) -> str:
    """Returns the name as a plain string. Raises InvalidNameError if it cannot be stored as it is."""
    if not isinstance(name, str):
        raise InvalidNameError(f"The {what} must be a string, not {type(name).__name__}.")
    if not name and not may_be_empty:
        raise InvalidNameError(f"The {what} is empty.")
    if len(name) > limit:
        raise InvalidNameError(f"The {what} has {len(name):,} characters; the limit is {limit:,}.")
    if "\0" in name or not (name.isascii() or name.encode("utf-8", "ignore").decode() == name):
        raise InvalidNameError(f"The {what} {name!r} holds a NUL or half a surrogate pair.")
    return str.__str__(name)


def clipped(name: str | None) -> str | None:
    """Cuts a name from another writer, which may not have checked it, to a length that any record has room for."""
    return name and str(name)[:MAX_NAME_CHARS]


def checked_labels(labels: Mapping[str, object]) -> dict[str, str]:
    """Returns the labels with values such as numbers and UUIDs as text. Raises InvalidNameError for a bad one."""
    if len(labels) > MAX_LABELS:
        raise InvalidNameError(f"{len(labels)} labels were given at once; the limit is {MAX_LABELS}.")
    return {
        checked_name("label name", name): checked_name(
            f"label {name}", value if isinstance(value, str) else str(value), limit=MAX_LABEL_CHARS, may_be_empty=True
        )
        for name, value in labels.items()
    }
