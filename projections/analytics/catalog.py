"""The prices that genai-prices bundles. It is slow to import, so that waits for the first call. Nothing is fetched.

Only this module touches the library, including its undocumented `data.providers` and the attributes of a price.
"""

import functools
import os
import re
import threading
from datetime import datetime
from typing import TYPE_CHECKING, Final, NamedTuple

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

STANDARD: Final = "standard"

_MAKERS: Final = {"openai": "openai", "anthropic": "anthropic", "gemini": "google", "bedrock": "aws"}
"""The provider that made an API, by the first word of the API's name."""
_AWS_ARN: Final = re.compile(r"^arn:[^/]+:(?:foundation-model|inference-profile)/")
_TIER_NAMES: Final = dict.fromkeys(("", "auto", "default", "on_demand", "traffic_type_unspecified"), STANDARD)

TOKEN_PRICES: Final = {
    "input_mtok": "input_tokens",
    "output_mtok": "output_tokens",
    "cache_read_mtok": "cached_input_tokens",
    "cache_write_mtok": "cache_write_tokens",
    "cache_write_1h_mtok": "cache_write_1h_tokens",
    "cache_write_12h_mtok": "cache_write_12h_tokens",
    "input_audio_mtok": "audio_input_tokens",
    "output_audio_mtok": "audio_output_tokens",
    "input_image_mtok": "input_image_tokens",
    "output_image_mtok": "output_image_tokens",
    "input_video_mtok": "input_video_tokens",
    "output_video_mtok": "output_video_tokens",
    "cache_audio_read_mtok": "cached_audio_tokens",
    "cache_image_read_mtok": "cached_image_tokens",
    "cache_video_read_mtok": "cached_video_tokens",
}
"""From the name of a price per million tokens to what it is the price of."""

_UNITS: Final = {key: (unit, 1e6) for key, unit in TOKEN_PRICES.items()} | {
    "web_searches_kcount": ("web_searches", 1e3),
    "storage_searches_kcount": ("file_searches", 1e3),
    "code_executions_kcount": ("code_executions", 1e3),
    "requests_kcount": ("requests", 1e3),
}


class Listing(NamedTuple):
    """A model in the bundled list."""

    model: "ModelInfo"
    has_tiers: bool
    """False if the price is borrowed from the model's maker, whose tiers a reseller need not share."""

    def rates(self, at: datetime, tier: str, input_tokens: int) -> dict[str, float] | None:
        """Returns the dollars for one of each unit, or None if the tier had no price at that time."""
        context = None
        if tier != STANDARD:
            names = [{key: tier} for key in ("service_tier", "processing", "speed")]
            variants = self.model.price_variants if self.has_tiers else None
            active = (each.when for each in variants or () if not each.constraint or each.constraint.active(at))
            if (context := next((when for when in active if when in names), None)) is None:
                return None
        rates = {}
        for key, price in vars(self.model.get_prices(at, context)).items():
            if price is not None and key in _UNITS:
                if steps := getattr(price, "tiers", None):  # A long prompt makes every token dearer.
                    price = next((step.price for step in reversed(steps) if input_tokens > step.start), price.base)
                unit, per = _UNITS[key]
                rates[unit] = float(getattr(price, "base", price)) / per
        return rates


def tier_named(name: str | None) -> str:
    name = (name or "").lower().removeprefix("on_demand_")
    return _TIER_NAMES.get(name, name)


# A child that was forked in the middle of another thread's import would wait for that import for ever.
_importing: Final = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )


@functools.cache
def version() -> str:
    with _importing:
        import genai_prices

    return f"genai-prices {genai_prices.__version__}"


@functools.cache
def _providers() -> dict[str, "Provider"]:
    """Returns the bundled providers. The application may have replaced the library's snapshot, so that is not used."""
    with _importing:
        from genai_prices.data import providers

    return {provider.id: provider for provider in providers}


def provider_ids() -> list[str]:
    return list(_providers())


@functools.lru_cache(maxsize=1024)
def provider_at(host: str | None, path: str | None, api: str | None) -> str | None:
    """Returns the provider at an address. An unknown host, such as a proxy, stands for the maker of its API."""
    url = f"https://{host}{path or ''}"
    known = (provider.id for provider in _providers().values() if re.match(provider.api_pattern, url))
    return next(known, None) or _MAKERS.get((api or "").partition(".")[0])


@functools.lru_cache(maxsize=1024)
def listing(provider_id: str | None, model: str) -> Listing | None:
    if (provider := _providers().get(provider_id or "")) is None:
        return None
    model = _AWS_ARN.sub("", model)
    found = provider.find_model(model.lower().removeprefix("models/"), all_providers=list(_providers().values()))
    return Listing(found, any(found is each for each in provider.models)) if found else None
