"""Works out how a batch ended, from the accounts of its results that its run holds.

A batch is one call of its run, and its items are calls of child runs. An account has counts and sums of digests, so
what the fold keeps of a batch does not grow with its items.
"""

import copy
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from runfold.projections.fold.calls import Call, ExchangeState
from runfold.projections.fold.order import Point, Timeline, start_of
from runfold.schemas import Outcome, Purpose, Reason, State
from runfold.schemas.payloads import Batch, BatchResults
from runfold.schemas.vocabulary import BAD_STATES, BATCH_APIS, BatchEnding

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


def is_batch(call: Call) -> bool:
    return call.request.api in BATCH_APIS


@dataclass(slots=True)
class BatchProgress:
    """What is known of one batch."""

    asked: Batch = field(default_factory=Batch)
    """What its request says."""
    latest: Batch = field(default_factory=Batch)
    """What the provider last said. Once that is its end, it holds."""
    results: dict[str, BatchResults] = field(default_factory=dict)
    """By source, the fullest reading."""

    @classmethod
    def of(cls, call: Call) -> "BatchProgress":
        progress = cls()
        for exchange in call.exchanges:
            progress.read(exchange)
        return progress

    def read(self, exchange: ExchangeState) -> None:
        for fact in exchange.stream.facts:
            if (batch := fact.detail.batch) and fact.detail.request:
                self.asked = batch
            elif batch:
                self.add(batch)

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


def decide_batch(call: Call) -> None:
    """Gives a batch its outcome. No one exchange says it, since different readers may each fetch a part."""
    progress, reached = BatchProgress(), None
    for place, exchange in enumerate(call.exchanges):
        if exchange.stream.has_gap or exchange.closing is None:
            continue
        progress.read(exchange)
        if (ended := progress.outcome()) is None:
            continue
        outcome = Outcome(state=ended[0], reason=ended[1], provider_status=progress.latest.status)
        if ended != reached or _has_results(exchange):
            call.exchanges[place] = ender = copy.copy(exchange)  # The original may be cached.
            ender.end_job(outcome)
            if ended != reached:
                call.deciding, reached = ender, ended


def _has_results(exchange: ExchangeState) -> bool:
    return any(fact.detail.batch and fact.detail.batch.results for fact in exchange.stream.facts)


def settle_retries(batches: list[Call], timeline: Timeline) -> None:
    """Ends the standing of each batch whose undone items, and no others, a later batch has taken up."""
    if len(batches) < 2:
        return
    progresses = [(call, BatchProgress.of(call)) for call in batches]
    by_ids: dict[str | None, list[Call]] = {}
    for call, progress in progresses:
        if call.request.purpose == Purpose.CREATE and call.object_id:
            by_ids.setdefault(progress.ids, []).append(call)
    spent: set[int] = set()
    for call, progress in progresses:
        if call.standing and call.outcome.state in BAD_STATES and (undone := progress.undone_ids):
            later = (each for each in by_ids.get(undone, ()) if id(each) not in spent)
            if retry := next((each for each in later if timeline.is_after(each.start, _seen_ended(call))), None):
                spent.add(id(retry))
                call.standing = False


def _seen_ended(call: Call) -> Point:
    """Returns when the provider was first seen to have ended the batch."""
    for exchange in call.exchanges:
        if any(fact.detail.batch and fact.detail.batch.ending for fact in exchange.stream.facts):
            return start_of(exchange.stream)
    return start_of(call.deciding.stream)
