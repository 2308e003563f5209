"""Follows the reply of a request that counts, and says what it has come to."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final

from runfold.projections.analytics.bills import cost_nothing
from runfold.projections.store.spend import NANO, SpendStore, TenantDay, digest, nanos
from runfold.schemas import Detail, Draft, HostedTool, Kind, Reason, Request, Usage

Price = Callable[[str | None, Usage, Iterable[HostedTool]], int]
"""Gives the amount for a served model, its usage and its hosted tools."""
Change = Callable[[SpendStore], None]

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
        usage = self._usage
        if usage is None or usage.certainty != "final" or usage.input_tokens is None:
            return False
        return usage.output_tokens is not None or self.request.api is None

    def _cost(self) -> int:
        return 0 if self._usage is None else self.price(self._model, self._usage, self._hosted.values())

    def _count(self, amount: Callable[[], int]) -> None:
        self._is_counted = True
        if (hold_id := self.id) is not None:
            self.submit(lambda store: store.settle(hold_id, amount(), self.day))
        else:
            self.submit(lambda store: store.settle_job(digest(self.request.api, self.request.target_id), amount()))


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
