"""Works out what each call or other paid request is billed for."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Final, NamedTuple

from msgspec import structs

from runfold.projections.analytics import catalog
from runfold.projections.analytics.costs import PRICED, Charge, Cost, cost_of, summed
from runfold.projections.analytics.endpoints import is_paid
from runfold.projections.analytics.hosted_uses import HostedUse, hosted_uses
from runfold.projections.analytics.pricing import BILLED, PricedUsage, Prices, PricingContext, units_in
from runfold.projections.fold.batches import is_batch
from runfold.projections.fold.calls import Call, ExchangeState
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.facts import TimedFact
from runfold.projections.fold.sessions import Session
from runfold.projections.times import to_datetime
from runfold.schemas import HostedTool, Kind, Purpose, Reason, Reply, Request, Role, Usage
from runfold.schemas.vocabulary import RECORDED_HEADER

_MAY_HAVE_RUN: Final = frozenset({408, 499, 502, 504, 524})
"""Something on the way gave up waiting, which does not stop the model."""
_ITEM_NOT_RUN: Final = frozenset({Reason.PROVIDER_ERROR, Reason.PROVIDER_CANCELLED, Reason.PROVIDER_LIMIT})
"""An item of a batch that ends so, without usage, is not billed."""
_NEVER_SENT: Final = frozenset({"ConnectError", "ConnectTimeout", "PoolTimeout"})
_UNITS_BY_AUTHORITY: Final = {
    "public_web": "web_searches",
    "provider_files": "file_searches",
    "provider_sandbox": "code_executions",
}


class Bill(NamedTuple):
    charge: Charge
    parts: list[PricedUsage]
    hosted: list[HostedUse]


def billed_requests_in(evidence: Evidence) -> list[TimedFact]:
    """Returns requests for embeddings, and those to other paid endpoints that were not held back."""
    return [
        timed
        for timed in evidence.facts(Kind.OTHER_REQUEST)
        if timed.fact.detail.outcome or _is_paid_and_unread(timed, evidence)
    ]


def _is_paid_and_unread(timed: TimedFact, evidence: Evidence) -> bool:
    if not is_paid(timed.fact.detail.request or Request()):
        return False
    return not any(fact.kind == Kind.UNKNOWN for fact in evidence.run.streams[timed.stream_id].facts)


def call_id_of(timed: TimedFact) -> str:
    return f"{timed.stream_id}/{timed.seq}"


def bill_of_call(call: Call, prices: Prices) -> Bill:
    request, usage, hosted = call.request, call.usage_spent or Usage(), hosted_uses(call)
    if isinstance(call, Session) and (tier := _tier_of_session(call)):
        usage = structs.replace(usage, service_tier=tier)
    context = _pricing_context(request, request.api, call.model, call.started_at)
    counted, is_short = _hosted_units([] if call.is_fetched or call.is_in_gateway else hosted, units_in(usage.units))
    parts = prices.parts(structs.replace(usage, units=counted | usage.units) if counted else usage, context)
    if is_short and BILLED not in usage.units:
        own = parts[0].cost
        parts[0] = parts[0]._replace(cost=summed([own, cost_of((), ["uncounted_queries"], own.price_version)]))
    return _bill(context, parts, hosted, _why_no_spend(call))


def _tier_of_session(session: Session) -> str | None:
    """Returns the speed that a session's model requests name, as its total names none. Mixed speeds have no price."""
    tiers = {usage.service_tier for each in session.seen.of(Role.USAGE) if (usage := each.fact.detail.usage)}
    return "mixed" if len(tiers) > 1 else next(iter(tiers), None)


def bill_of_request(timed: TimedFact, prices: Prices) -> Bill:
    detail = timed.fact.detail
    request = detail.request or Request()
    no_spend_reason = "rejected" if detail.usage is None and _rejects(detail.reply) else None
    if detail.reply is not None and RECORDED_HEADER in detail.reply.headers:
        no_spend_reason = "in_gateway"
    if detail.outcome is None or request.purpose == Purpose.OTHER:
        unread = PricedUsage("other", request.model, Usage(), cost_of((), ["unread_endpoint"], prices.version))
        return _bill(_pricing_context(request, None, None, timed.at), [unread], [], no_spend_reason)
    api = request.api or ("openai" if "/embeddings" in (request.path or "") else "gemini")
    context = _pricing_context(request, api, detail.outcome.model, timed.at)._replace(is_embedding=True)
    return _bill(context, prices.parts(detail.usage or Usage(), context), [], no_spend_reason)


def parts_of_reply(
    request: Request, model: str | None, usage: Usage, hosted: Iterable[HostedTool], at: datetime, prices: Prices
) -> list[PricedUsage]:
    """Prices a reply that has not been folded."""
    api = request.api or ("openai" if "/embeddings" in (request.path or "") else "gemini")
    context = _pricing_context(request, api, model, 0)._replace(at=at, is_embedding=request.api is None)
    counted, _ = _hosted_units([HostedUse(tool, 0, False) for tool in hosted], units_in(usage.units))
    return prices.parts(structs.replace(usage, units=counted | usage.units), context)


def cost_nothing(status: int | None, error_type: str | None) -> bool:
    """Returns whether a request that reported no usage was turned away, or never sent."""
    return error_type in _NEVER_SENT if status is None else _rejects(Reply(status=status))


def _pricing_context(request: Request, api: str | None, model: str | None, at: int) -> PricingContext:
    return PricingContext(
        catalog.provider_at(request.host, request.path, api), model, to_datetime(at), request.host, request.model
    )


def _bill(
    context: PricingContext, parts: list[PricedUsage], hosted: list[HostedUse], no_spend_reason: str | None
) -> Bill:
    if no_spend_reason:
        nothing = Cost(0.0, PRICED, no_spend_reason, parts[0].cost.price_version)
        parts = [part._replace(cost=nothing, units_usd=None) for part in parts]
    cost = parts[0].cost if no_spend_reason or len(parts) == 1 else summed([part.cost for part in parts])
    return Bill(Charge(context.provider, cost), parts, hosted)


def _why_no_spend(call: Call) -> str | None:
    """Returns why a call cost nothing, or None if it may have cost something."""
    if call.is_fetched:
        return "fetched"
    if call.is_in_gateway:
        return "in_gateway"
    if call.request.custom_id and call.usage is None and call.outcome.reason in _ITEM_NOT_RUN:
        return "rejected"
    sends = [each for each in call.exchanges if each.request.purpose == Purpose.CREATE]
    if (usage := call.usage) and (usage.input_tokens or usage.output_tokens):
        return None
    if all(_rejects(each.reply) for each in sends):
        return "rejected"
    if is_batch(call) and call.object_id:
        return "in_items"
    return "not_sent" if all(map(_was_never_sent, sends)) else None


def _rejects(reply: Reply | None) -> bool:
    return reply is not None and reply.status >= 300 and reply.status not in _MAY_HAVE_RUN


def _was_never_sent(exchange: ExchangeState) -> bool:
    return exchange.reply is None and exchange.closing is not None and exchange.closing.error_type in _NEVER_SENT


def _hosted_units(uses: list[HostedUse], reported: dict[str, int]) -> tuple[dict[str, int], bool]:
    """Returns what the provider charges for and has not counted, and whether that is only a lower bound."""
    counts: Counter[str] = Counter()
    is_short = False
    for tool, _, is_error in uses:
        if tool.executor == "application" or tool.status == "denied":
            continue
        if tool.name.startswith("image_generation"):  # Another model makes the image, with tokens of its own.
            unit, is_counted = "image_generations", "image_output_tokens" in reported
        elif tool.billable_unit == "tokens":
            continue
        else:
            is_own = tool.executor == "provider"
            unit = (_UNITS_BY_AUTHORITY.get(tool.authority) if is_own else None) or f"{tool.name}_requests"
            is_counted = unit in reported or f"{tool.name}_requests" in reported
        has_failed = (is_error or tool.status == "failed") and tool.billable_unit != "container"
        if not (is_counted or has_failed):
            counts[unit] += 1
            is_short |= tool.billable_unit == "query"  # One use may run several, which only its content shows.
    return dict(counts), is_short
