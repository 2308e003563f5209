"""Adds up what is said of a batch. Its writers and the fold must agree on that."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from runfold.schemas.payloads import Batch, BatchResults
from runfold.schemas.vocabulary import BatchEnding, Reason, State

ITEM_RUN_PREFIX: Final = "batch-items-"
"""How the ids of the child runs begin."""

_MODULUS: Final = 1 << 128
_BAD_ENDINGS: Final[dict[str, tuple[State, Reason]]] = {
    BatchEnding.FAILED: (State.FAILED, Reason.PROVIDER_ERROR),
    BatchEnding.CANCELLED: (State.CANCELLED, Reason.PROVIDER_CANCELLED),
    BatchEnding.EXPIRED: (State.INCOMPLETE, Reason.PROVIDER_LIMIT),
}


def digest_of(name: str) -> str:
    return hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def sum_of(digests: Iterable[str], *, less: Iterable[str] = ()) -> str:
    """Returns the digest of a set of ids, from those of its parts in any order."""
    return f"{(sum(map(_number, digests)) - sum(map(_number, less))) % _MODULUS:x}"


def _number(digest: str) -> int:
    try:
        return int(digest, 16)
    except ValueError:  # Another writer's mistake must not stop the fold. It matches nothing.
        return int(digest_of(digest), 16)


@dataclass(slots=True)
class BatchProgress:
    """What is known of one batch."""

    asked: Batch = field(default_factory=Batch)
    """What its request says."""
    latest: Batch = field(default_factory=Batch)
    """What the provider last said. Once that is its end, it holds."""
    results: dict[str, BatchResults] = field(default_factory=dict)
    """By source, the fullest reading."""

    def add(self, batch: Batch) -> None:
        if self.latest.ending is None:
            self.latest = batch
        if new := batch.results:
            known = self.results.get(new.source)
            if known is None or new.items > known.items:
                self.results[new.source] = new

    @property
    def total(self) -> int | None:
        return self.latest.total if self.asked.total is None else self.asked.total

    @property
    def unread(self) -> list[str]:
        """The sources that nobody has read to their end."""
        return [source for source in self.latest.sources if source not in self.results]

    @property
    def has_every_item(self) -> bool:
        """Whether the results hold each item exactly once."""
        results = self.results.values()
        if self.asked.ids is not None and self.asked.ids != sum_of(each.ids for each in results):
            return False
        return sum(each.items for each in results) == self.total and not any(each.surplus for each in results)

    @property
    def ids(self) -> str | None:
        """The digest of all its items, if their ids are known."""
        return self.asked.ids or (sum_of(each.ids for each in self.results.values()) if self.has_every_item else None)

    @property
    def undone_ids(self) -> str | None:
        """The digest of the items that failed or are missing, if that is all that is wrong and some others are good."""
        results = self.results.values()
        if self.ids is None or not any(each.good for each in results) or any(each.surplus for each in results):
            return None
        return sum_of([self.ids], less=(each.good_ids for each in results))

    def outcome(self) -> tuple[State, Reason | None] | None:
        """Returns how it ended, or None until the provider has ended it and all its results are read."""
        ending, results = self.latest.ending, self.results.values()
        if ending is None or self.unread:
            return None
        if ending != BatchEnding.FINISHED:
            return _BAD_ENDINGS.get(ending, (State.INCOMPLETE, Reason.UNKNOWN_STOP))
        if not (self.total and self.has_every_item):
            return State.INCOMPLETE, Reason.ITEMS_MISSING
        if any(each.good < each.items for each in results):
            return State.INCOMPLETE, Reason.ITEMS_FAILED
        if any(each.waiting for each in results):
            return State.WAITING_FOR_TOOL, Reason.TOOL_REQUESTED
        return State.COMPLETED, None
