"""Lets an evaluation's model calls start only within its budget and its targets' rates."""

import contextlib
import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from runfold.producers.recording.request import SanitizedRequest
from runfold.producers.recording.spend import limited_by
from runfold.projections.analytics.pricing import Prices
from runfold.projections.store.spend import NANO, SpendStore, nanos
from runfold.rollout.evaluation.results import Evaluation, EvaluationError
from runfold.rollout.manifest import Manifest
from runfold.rollout.trials import TrialStopped
from runfold.runtime.spend.holds import Amount, Reservation

LONGEST_THROTTLE_S: Final = 300
"""A target that takes no call for longer stops the evaluation."""


@dataclass(frozen=True)
class Budget:
    """The most that a whole evaluation may spend, however often it is resumed."""

    usd: float | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        if any(limit is not None and not (math.isfinite(limit) and limit >= 0) for limit in (self.usd, self.tokens)):
            raise EvaluationError("A budget is a number of 0 or more.")

    def refusal(self, used: Amount, more: Amount) -> str | None:
        """Returns why a call that may cost `more` cannot start, or None."""
        if self.usd is not None and used.nanos + more.nanos > nanos(self.usd):
            said = f"up to ${used.nanos / NANO:,.4f} is used, and the next call may cost ${more.nanos / NANO:,.4f}"
            return f"The budget is ${self.usd:g}: {said}. Raise it to go on."
        if self.tokens is not None and used.tokens + more.tokens > self.tokens:
            said = f"up to {used.tokens:,} are used, and the next call may take {more.tokens:,}"
            return f"The budget is {self.tokens:,} tokens: {said}. Raise it to go on."
        return None


@dataclass(frozen=True)
class Rate:
    """The most that an evaluation sends to one target in a minute."""

    requests: float = math.inf
    tokens: float = math.inf

    def __post_init__(self) -> None:
        if not (self.requests >= 1 and self.tokens >= 1):
            raise EvaluationError("A rate is a number of 1 or more.")


class Meter:
    """Each call reserves its worst case before it is sent, and gives back the rest when its usage is known.

    The database has the sum of both before any call leaves, so a kill loses none of it.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        manifest: Manifest,
        budget: Budget,
        rates: Mapping[str, Rate],
        prices: Prices,
        totals: SpendStore,
    ) -> None:
        self.budget, self._rates, self._prices, self._totals = budget, rates, prices, totals
        self._targets = {target.model: name for name, target in manifest.targets.items()}
        self._scopes = [f"evaluation:{evaluation.id}:{unit}" for unit in Amount._fields]
        self._used = Amount(*(totals.spent(scope) or 0 for scope in self._scopes))
        self._used = self._used.at_least(Amount(nanos(evaluation.spend.usd), evaluation.spend.tokens))  # If restored.
        self._costliest, self._open = Amount(), set[Reservation]()
        self._next_call_at: dict[str, float] = defaultdict(float)
        self._throttled_since: dict[str, float] = {}
        self._changed, self._saving = threading.Condition(), threading.Lock()
        self.stopped: str | None = None
        """Why no more work may begin. What has begun goes on while its calls fit, unless it `is_halted`."""
        self.is_halted = False

    def stop(self, reason: str, *, halt: bool = False) -> None:
        with self._changed:
            self.stopped, self.is_halted = self.stopped or reason, self.is_halted or halt
            self._changed.notify_all()

    def has_room_for(self, jobs: int) -> bool:
        """Returns whether so many jobs are likely to finish, since one that is stopped halfway was paid for in vain."""
        return not self.budget.refusal(self._used, Amount.total([self._costliest] * jobs))

    @contextlib.contextmanager
    def calls(self, target_name: str | None = None) -> Iterator[None]:
        """Meters the calls that one job makes inside the block. Without a name, a call's model says its target."""
        made: list[Reservation] = []
        try:
            with limited_by(functools.partial(self._admit, target_name, made)):
                yield
        finally:
            for each in made:
                each.settle()
            self._costliest = self._costliest.at_least(Amount.total(each.amount for each in made))
            self._save()

    def _admit(self, target_name: str | None, made: list[Reservation], sanitized: SanitizedRequest) -> Reservation:
        name = target_name or self._targets.get(model := sanitized.request.model or "", model)
        if made:  # A stream that was cut may not be closed yet, and the job would wait for itself.
            made[-1].settle()
        on_reply = functools.partial(self._answered, name)
        call = Reservation(sanitized, made[-1] if made else None, self._prices, on_reply, self._settled)
        with self._changed:
            while True:
                if refusal := self.stopped if self.is_halted else self.budget.refusal(self._used, call.amount):
                    self.stop(refusal)
                    raise TrialStopped(refusal)
                pause = self._next_call_at[name] - time.monotonic()
                if pause <= 0 and not self.budget.refusal(self._with_open(), call.amount):
                    break
                self._changed.wait(pause if pause > 0 else None)
            rate = self._rates.get(name, Rate())
            self._next_call_at[name] = time.monotonic() + 60 * max(1 / rate.requests, call.likely_tokens / rate.tokens)
            self._open.add(call)
        made.append(call)
        self._save()
        return call

    def _answered(self, name: str, status: int, retry_after: float) -> None:
        with self._changed:
            if status != 429:
                self._throttled_since.pop(name, None)
                return
            since = self._throttled_since.setdefault(name, now := time.monotonic())
            until = now + (retry_after or max(now - since, 1))  # Without advice, each pause doubles the wait so far.
            self._next_call_at[name] = max(self._next_call_at[name], until)
            if until - since > LONGEST_THROTTLE_S:
                self.stop(f"{name} is over its rate limit for {until - since:,.0f} s. Run it again later.", halt=True)

    def _settled(self, call: Reservation) -> None:
        with self._changed:
            self._open.discard(call)
            self._used = Amount.total([self._used, call.amount])
            self._changed.notify_all()

    def _with_open(self) -> Amount:
        with self._changed:
            return Amount.total([self._used, *(each.amount for each in self._open.copy())])

    def _save(self) -> None:
        with self._saving:
            self._totals.put(dict(zip(self._scopes, self._with_open(), strict=True)))
