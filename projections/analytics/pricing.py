"""Prices usage. Whatever has no price is named, and never counted as free."""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Final, NamedTuple

from msgspec import structs

from runfold.projections.analytics import catalog
from runfold.projections.analytics.costs import Cost, cost_of, summed
from runfold.projections.times import in_utc
from runfold.schemas import Usage

BILLED: Final = "billed_nano_usd"
"""The unit in which a reply states what was charged for it."""

_COUNTS: Final = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens")
_TOKENS: Final = frozenset(catalog.TOKEN_PRICES.values())
_INSIDE: Final = (
    ("cache_write_1h_tokens", "cache_write_tokens"),
    ("cache_write_12h_tokens", "cache_write_tokens"),
    ("audio_output_tokens", "output_tokens"),
    ("output_image_tokens", "output_tokens"),
    ("output_video_tokens", "output_tokens"),
)
_MEDIA_INPUTS: Final = {
    "audio_input_tokens": "cached_audio_tokens",
    "input_image_tokens": "cached_image_tokens",
    "input_video_tokens": "cached_video_tokens",
}
"""The count of each medium's input, with the count of the part of it that was read from the cache."""
_UNIT_NAMES: Final = {"web_search_requests": "web_searches", "google_search_requests": "web_searches"}
_PAID_IN_TOKENS: Final = frozenset({"web_fetch_requests"})


class Override(NamedTuple):
    """A `[[price]]` of a prices file."""

    model: str
    provider: str | None
    host: str | None
    tier: str | None
    since: date
    tokens: Mapping[str, float]
    units: Mapping[str, float]
    """Prices by unit. These and `tokens` are in dollars for one."""


class PricingContext(NamedTuple):
    """All but the usage that decides a price."""

    provider: str | None
    model: str | None
    at: datetime
    host: str | None = None
    requested_model: str | None = None
    is_embedding: bool = False


class PricedUsage(NamedTuple):
    """The usage of a call that one model accounts for. A call's parts add up to its usage."""

    kind: str
    model: str | None
    usage: Usage
    cost: Cost
    units_usd: float | None = None
    """The share of the cost that is not for tokens."""


@dataclass(frozen=True)
class Prices:
    overrides: tuple[Override, ...] = ()
    """A later one outranks an earlier."""
    digest: str | None = None

    @property
    def version(self) -> str:
        return f"{catalog.version()} + overrides {self.digest}" if self.digest else catalog.version()

    def load(self) -> None:
        """Imports the bundled list now, which otherwise delays the first batch that has a call."""
        catalog.version()
        catalog.provider_ids()

    def parts(self, usage: Usage, context: PricingContext) -> list[PricedUsage]:
        """Prices a call's own usage, and then each step that it ran on the side, such as an advisor's turn."""
        own = structs.replace(usage, shares=[], units=units_in(usage.units))
        others = []
        for share in usage.shares:
            counts = {name: getattr(share, name) for name in _COUNTS}
            for name, count in counts.items():
                if count and (whole := getattr(own, name)) is not None:
                    setattr(own, name, max(whole - max(count, 0), 0))
            step = Usage(certainty=usage.certainty, service_tier=usage.service_tier, **counts)
            step_context = context._replace(model=share.model, requested_model=None) if share.model else context
            others.append(self._part(share.kind, step, step_context))
        return [self._part("embeddings" if context.is_embedding else "call", own, context), *others]

    def _part(self, kind: str, usage: Usage, context: PricingContext) -> PricedUsage:
        model, tier = context.model or context.requested_model, catalog.tier_named(usage.service_tier)
        if BILLED in usage.units:
            unsure = [] if usage.certainty == "final" else ["partial_usage"]
            return PricedUsage(kind, model, usage, cost_of([usage.units[BILLED] / 1e9], unsure, self.version))
        if usage.input_tokens is None and usage.output_tokens is None:
            return PricedUsage(kind, model, usage, cost_of((), ["no_usage"], self.version))
        rates, lacking = self._rates(context, tier, usage.input_tokens or 0)
        has_token_prices = not lacking
        if usage.certainty != "final" or usage.input_tokens is None:
            lacking.append("partial_usage")
        if usage.output_tokens is None and not context.is_embedding:
            lacking.append("partial_usage")
        counts = _disjoint(usage, rates, context.provider) | ({"requests": 1} if "requests" in rates else {})
        if min(counts.values()) < 0:
            return PricedUsage(kind, model, usage, cost_of((), ["inconsistent_usage"], self.version))
        amounts = {}
        for unit, count in counts.items():
            if count and unit in rates:
                amounts[unit] = count * rates[unit]
            elif count and has_token_prices:
                lacking.append(f"unit:{unit[:64].replace(',', ' ')}")
        for_units = [amount for unit, amount in amounts.items() if unit not in _TOKENS]
        units_usd = cost_of(for_units, (), None).usd if for_units else None
        return PricedUsage(kind, model, usage, cost_of(list(amounts.values()), lacking, self.version), units_usd)

    def _rates(self, context: PricingContext, tier: str, input_tokens: int) -> tuple[dict[str, float], list[str]]:
        """Returns the dollars for one of each unit, and the reason if no token has a price."""
        # Bedrock prices by the region in the requested id, which its replies leave out.
        by_request = context.provider == "aws" and "prompt-router/" not in (context.requested_model or "")
        name = (context.requested_model if by_request else None) or context.model or context.requested_model
        listed = catalog.listing(context.provider, name) if name else None
        rates = (listed.rates(context.at, tier, input_tokens) if listed else None) or {}
        for override in self.overrides:
            if _applies(override, context) and override.tier in (None, tier):
                if override.tokens and (override.tier or catalog.STANDARD) == tier:
                    rates = {unit: rate for unit, rate in rates.items() if unit not in _TOKENS} | dict(override.tokens)
                rates.update(override.units)
        if _TOKENS.isdisjoint(rates):
            is_known = listed or any(each.tokens and _applies(each, context) for each in self.overrides)
            return rates, ["unknown_tier" if is_known and tier != catalog.STANDARD else "unknown_model"]
        if "cached_input_tokens" not in rates:
            rates = {cached: rates[medium] for medium, cached in _MEDIA_INPUTS.items() if medium in rates} | rates
        if "input_tokens" in rates:  # A list that names no price for the cache has none apart from the input's.
            rates.setdefault("cached_input_tokens", rates["input_tokens"])
            rates.setdefault("cache_write_tokens", rates["input_tokens"])
        return rates, []


BUNDLED: Final = Prices()


def price(
    usage: Usage,
    model: str,
    *,
    provider: str,
    at: datetime,
    host: str | None = None,
    is_embedding: bool = False,
    prices: Prices = BUNDLED,
) -> Cost:
    """Returns the cost of one call, by the prices in force `at` that time.

    `provider` is as in the tables: openai, google and so on.
    """
    at = in_utc(at)
    return summed(
        [part.cost for part in prices.parts(usage, PricingContext(provider, model, at, host, None, is_embedding))]
    )


def units_in(reported: Mapping[str, int]) -> dict[str, int]:
    """Returns the counts under the names that prices have, which are the same for every provider."""
    return {_UNIT_NAMES.get(name, name): count for name, count in reported.items() if name not in _PAID_IN_TOKENS}


def _disjoint(usage: Usage, rates: Mapping[str, float], provider: str | None) -> dict[str, int]:
    """Returns counts in which each token is counted exactly once."""
    counts = usage.units | {name: getattr(usage, name) or 0 for name in _COUNTS}
    counts["input_tokens"] -= counts["cached_input_tokens"] + counts["cache_write_tokens"]
    for inner, outer in _INSIDE:
        counts[outer] -= counts.get(inner, 0)
    for medium, cached in _MEDIA_INPUTS.items():
        sent, read = counts.pop(medium, 0), counts.pop(cached, 0)
        # Input without a price of its own costs as text does. Of audio, that holds only at Google.
        if sent and (medium in rates or (medium == "audio_input_tokens" and provider != "google")):
            counts[medium] = sent - read
            counts["input_tokens"] -= sent - read
        if cached in rates:
            counts[cached] = read
            counts["cached_input_tokens"] -= read
    return counts


def _applies(override: Override, context: PricingContext) -> bool:
    return (
        override.since <= context.at.date()
        and override.provider in (None, context.provider)
        and (override.host is None or fnmatch.fnmatchcase((context.host or "").lower(), override.host))
        and any(
            name and fnmatch.fnmatchcase(name.lower(), override.model)
            for name in (context.model, context.requested_model)
        )
    )
