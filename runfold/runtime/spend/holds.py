"""Follows the reply of a request that counts, and says what it has come to."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Final, NamedTuple

from runfold.consumers.retry_after import retry_after
from runfold.producers.recording.request import SanitizedRequest
from runfold.projections.analytics.bills import cost_nothing
from runfold.projections.analytics.pricing import Prices
from runfold.projections.store.spend import NANO, SpendStore, TenantDay, digest, nanos
from runfold.runtime.spend.amounts import assumed_usage, counted_usd, worst_usage
from runfold.schemas import Detail, Draft, HostedTool, Kind, Reason, Request, Usage

Price = Callable[[str | None, Usage, Iterable[HostedTool]], int]
"""Gives the amount for a served model, its usage and its hosted tools."""
Change = Callable[[SpendStore], None]

_UNPRICED_TOOL_USD: Final = 0.10
_MOST_TOKENS: Final = 10**12
"""No call counts for more, whatever its reply claims, so that the sums fit the database."""
_NOT_RUN: Final = (Reason.HTTP_ERROR, Reason.PROVIDER_ERROR, Reason.PROVIDER_LIMIT, Reason.PROVIDER_CANCELLED)


@dataclass
class RequestHold:
    """Without an id it is a fetch of a job, which counts only by settling the hold of the call that began the job."""

    id: str | None
    request: Request
    estimate: int
    day: TenantDay | None
    price: Price
    submit: Callable[[Change], None]
    _model: str | None = None
    _job: str | None = None
    _usage: Usage | None = None
    _hosted: dict[str, HostedTool] = field(default_factory=dict)
    _has_terminal: bool = False
    _is_counted: bool = False

    def see(self, kind: str, detail: Detail) -> None:
        if self._is_counted or detail.item is not None:  # An agent session reports the total of all its turns.
            return
        if (outcome := detail.outcome) is not None:
            self._model = outcome.model or self._model
            self._has_terminal |= kind != Kind.STATUS
            if self.id and self.request.background and outcome.object_id and self._job is None:
                self._job = digest(self.request.api, outcome.object_id)
                self.submit(functools.partial(SpendStore.name_job, hold_id=self.id, job=self._job))
        if detail.hosted is not None:
            self._hosted[detail.hosted.call_id] = detail.hosted
        self._usage = detail.usage or self._usage
        if self._has_terminal and self._is_final():  # The application may act on it before the reply has ended.
            self._count(self._cost)

    def end(self, status: int | None, error_type: str | None) -> None:
        if self._is_counted or self.id is None:
            return
        if self._usage is None and cost_nothing(status, error_type):
            self._count(lambda: 0)
        elif self._job is None:
            self._count(self._cost if self._is_final() else lambda: max(self._cost(), self.estimate))

    def _is_final(self) -> bool:
        return _is_final(self._usage, self.request)

    def _cost(self) -> int:
        return 0 if self._usage is None else self.price(self._model, self._usage, self._hosted.values())

    def _count(self, amount: Callable[[], int]) -> None:
        self._is_counted = True
        if (hold_id := self.id) is not None:
            self.submit(lambda store: store.settle(hold_id, amount(), self.day))
        else:
            self.submit(lambda store: store.settle_job(digest(self.request.api, self.request.target_id), amount()))


class Amount(NamedTuple):
    nanos: int = 0
    """Billionths of a dollar."""
    tokens: int = 0

    @staticmethod
    def total(amounts: Iterable["Amount"]) -> "Amount":
        return Amount(*map(sum, zip(*amounts, strict=True)))

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(*map(max, self, other))


class Reservation:
    """The hold of a call under a `call_limit`. Its `amount` is its worst case, until its final usage is settled.

    `on_reply` gets the status, and the seconds of any Retry-After. `on_settled` is called once.
    """

    id: str | None = None

    def __init__(
        self,
        sanitized: SanitizedRequest,
        previous: "Reservation | None",
        prices: Prices,
        on_reply: Callable[[int, float], None],
        on_settled: Callable[["Reservation"], None],
    ) -> None:
        self._request, self._prices, self._on_reply, self._on_settled = sanitized.request, prices, on_reply, on_settled
        self._model: str | None = None
        self._usage: Usage | None = None
        self._hosted: dict[str, HostedTool] = {}
        self._once = threading.Lock()
        self._held_tokens: int = max(previous.amount.tokens, previous._held_tokens) if previous else 0
        self.amount: Amount = self._amount_of(worst_usage(sanitized, self._held_tokens))
        self.likely_tokens = _tokens(assumed_usage(sanitized))

    def see(self, kind: str, detail: Detail) -> None:
        if detail.reply is not None:
            self._on_reply(detail.reply.status, retry_after(detail.reply.headers))
        if detail.hosted is not None:
            self._hosted[detail.hosted.call_id] = detail.hosted
        self._model = (detail.outcome and detail.outcome.model) or self._model
        self._usage = detail.usage or self._usage

    def end(self, status: int | None, error_type: str | None) -> None:
        self.settle(was_turned_away=self._usage is None and cost_nothing(status, error_type))

    def settle(self, *, was_turned_away: bool = False) -> None:
        if self._once.acquire(blocking=False):
            seen = self._amount_of(self._usage) if self._usage else Amount()
            is_known = was_turned_away or _is_final(self._usage, self._request)
            self.amount = seen if is_known else seen.at_least(self.amount)
            self._on_settled(self)

    def _amount_of(self, usage: Usage) -> Amount:
        hosted, at = self._hosted.values(), datetime.now(UTC)
        usd = counted_usd(self._request, self._model, usage, hosted, at, self._prices, _UNPRICED_TOOL_USD)
        return Amount(nanos(usd), _tokens(usage))


def _tokens(usage: Usage) -> int:
    return min(max(usage.input_tokens or 0, 0) + max(usage.output_tokens or 0, 0), _MOST_TOKENS)


def _is_final(usage: Usage | None, request: Request) -> bool:
    if usage is None or usage.certainty != "final" or usage.input_tokens is None:
        return False
    return usage.output_tokens is not None or request.api is None


@dataclass
class ItemCosts:
    """The cost of a batch's items. One that the model answered without usage counts as `unpriced`."""

    job: str
    unpriced: int
    price_for: Callable[[Request], Price]
    submit: Callable[[Change], None]
    _total: int = 0

    def add(self, drafts: Sequence[Draft]) -> None:
        details = [draft.detail for draft in reversed(drafts) if draft.detail]
        request = next((each.request for each in details if each.request), Request())
        outcomes = [each.outcome for each in details if each.outcome]
        if usage := next((each.usage for each in details if each.usage and each.usage.input_tokens is not None), None):
            hosted = {each.hosted.call_id: each.hosted for each in reversed(details) if each.hosted}
            model = next((each.model for each in outcomes if each.model), None)
            self._total += self.price_for(request)(model, usage, hosted.values())
        elif not any(each.reason in _NOT_RUN for each in outcomes):
            self._total += self.unpriced

    def settle(self, is_whole: bool | None) -> None:
        amount = nanos(self._total / NANO)
        if is_whole:
            self.submit(lambda store: store.settle_job(self.job, amount))
        else:
            self.submit(lambda store: store.revise_job(self.job, amount, may_lower=is_whole is None))
