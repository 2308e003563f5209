"""Lets an evaluation's model calls start only within its budget and its targets' rates."""

import contextlib
import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from runfold.producers.recording.request import SanitizedRequest
from runfold.producers.recording.spend import limited_by
from runfold.projections.analytics.pricing import Prices
from runfold.projections.store.spend import NANO, SpendStore, nanos
from runfold.rollout.evaluation.report import amount
from runfold.rollout.evaluation.results import Evaluation
from runfold.rollout.manifest import Manifest
from runfold.rollout.trials import TrialStopped
from runfold.runtime.spend.holds import Amount, Reservation

_LONGEST_THROTTLE_S: Final = 300
Rates = Mapping[str, "Rate"]


class Budget(NamedTuple):
    """The most that a whole evaluation may spend, however often it is resumed."""

    usd: float | None = None
    tokens: int | None = None

    def refusal(self, used: Amount, more: Amount) -> str | None:
        """Returns why a call that may cost `more` cannot start, or None."""
        if self.usd is not None and used.nanos + more.nanos > nanos(self.usd):
            so_far, cost = (amount(each.nanos / NANO, "usd") for each in (used, more))
            return f"The budget is ${self.usd:g}: up to {so_far} is used, and the next call may cost {cost}. Raise it."
        if self.tokens is not None and used.tokens + more.tokens > self.tokens:
            said = f"up to {used.tokens:,} are used, and the next call may take {more.tokens:,}"
            return f"The budget is {self.tokens:,} tokens: {said}. Raise it."
        return None


class Rate(NamedTuple):
    """The most that an evaluation sends to one target in a minute."""

    requests: float = math.inf
    tokens: float = math.inf


class Meter:
    """Each call reserves its worst case before it is sent, and gives back the rest when its usage is known.

    The database has the sum of both before any call leaves, so a kill loses none of it.
    """

    def __init__(
        self, plan: Evaluation, manifest: Manifest, budget: Budget, rates: Rates, prices: Prices, totals: SpendStore
    ) -> None:
        self.budget, self.rates, self.prices, self._totals = budget, rates, prices, totals
        self.stopped: str | None = None
        """Why no more jobs may begin. Those that have begun go on while their calls fit, unless it is halted."""
        self._is_halted, self._targets = False, {target.model: name for name, target in manifest.targets.items()}
        self._scopes = [f"evaluation:{plan.id}:{unit}" for unit in Amount._fields]
        known = Amount(nanos(plan.spend.usd), plan.spend.tokens)  # A restored database has less.
        self._used = known.at_least(Amount(*(totals.spent(scope) or 0 for scope in self._scopes)))
        self._costliest, self._refused, self._open = Amount(), Amount(), set[Reservation]()
        self._next_call_at, self._throttled_since = defaultdict[str, float](float), dict[str, float]()
        self._changed, self._saving = threading.Condition(), threading.Lock()

    def stop(self, reason: str, *, halt: bool = False) -> None:
        with self._changed:
            self.stopped, self._is_halted = self.stopped or reason, self._is_halted or halt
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
        call = Reservation(sanitized, made[-1] if made else None, self.prices, on_reply, self._settled)
        with self._changed:
            while True:
                if refusal := self.stopped if self._is_halted else self.budget.refusal(self._used, call.amount):
                    self._refused = call.amount
                    self.stop(refusal)
                    raise TrialStopped(refusal)
                pause = self._next_call_at[name] - time.monotonic()
                if pause <= 0 and not self.budget.refusal(self._with_open(), call.amount):
                    break
                self._changed.wait(pause if pause > 0 else None)
            rate = self.rates.get(name, Rate())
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
            if until - since > _LONGEST_THROTTLE_S:
                self.stop(f"{name} is over its rate limit for {until - since:,.0f} s. Run it again later.", halt=True)

    def _settled(self, call: Reservation) -> None:
        with self._changed:
            self._open.discard(call)
            self._used = Amount.total([self._used, call.amount])
            if any(self._refused) and not self._is_halted:  # The refusal must count the calls that were in flight.
                self.stopped = self.budget.refusal(self._used, self._refused) or self.stopped
            self._changed.notify_all()

    def _with_open(self) -> Amount:
        with self._changed:
            return Amount.total([self._used, *(each.amount for each in self._open.copy())])

    def _save(self) -> None:
        with self._saving:
            self._totals.put(dict(zip(self._scopes, self._with_open(), strict=True)))
