"""What a call counts for against a cap: an estimate before its usage is known, and its cost afterwards."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Final

from msgspec import structs

from runfold.producers.adapters.registry import spec_of
from runfold.producers.adapters.wire.shapes import dig
from runfold.producers.recording.request import SanitizedRequest
from runfold.projections.analytics.bills import parts_of_reply
from runfold.projections.analytics.costs import PRICED
from runfold.projections.analytics.pricing import Prices
from runfold.schemas import HostedTool, Purpose, Request, Usage

UNPRICED_INPUT_USD: Final = 15 / 1e6
UNPRICED_OUTPUT_USD: Final = 75 / 1e6
ASSUMED_OUTPUT_TOKENS: Final = 4096

_BYTES_PER_TOKEN: Final = 3
_PROMPT_OVERHEAD_TOKENS: Final = 500
"""What a provider adds to a request, such as its instructions for using tools."""
_FILE_BYTES: Final = 6000
"""An inline image or file counts as this much text, since its length in base64 says little of its tokens."""
_MAX_TOKENS: Final = 10**9
_DISCOUNTED_TIERS: Final = ("batch", "flex")
"""Without a price of their own, these count at the standard one."""
_NO_TOKEN_PRICE: Final = frozenset({"unknown_model", "unknown_tier", "inconsistent_usage"})


def assumed_usage(sanitized: SanitizedRequest) -> Usage:
    """Returns the usage of a reply that is as long as the request allows."""
    output = 0
    if sanitized.route.purpose is not Purpose.EMBED:
        spec = spec_of(sanitized.route.api)
        limit = spec.output_limit(sanitized.json) if spec else None
        output = min(limit, _MAX_TOKENS) if limit and limit > 0 else ASSUMED_OUTPUT_TOKENS
    size = max(sanitized.body_bytes - _excess_of_files(sanitized.json), 1)
    return Usage(certainty="final", input_tokens=math.ceil(size / _BYTES_PER_TOKEN), output_tokens=output)


def worst_usage(sanitized: SanitizedRequest, held_tokens: int) -> Usage:
    """Returns `assumed_usage` with a token for every byte, as no tokenizer makes more, and at the tier asked for.

    `held_tokens` count if the provider holds the conversation. Files and hosted tools may still take more.
    """
    assumed = assumed_usage(sanitized)
    added = _PROMPT_OVERHEAD_TOKENS + held_tokens * (sanitized.request.state_owner == "provider")
    tier = "priority" if dig(sanitized.json, "service_tier") == "priority" else None
    given = (assumed.input_tokens or 0) * _BYTES_PER_TOKEN + added
    return structs.replace(assumed, input_tokens=given, service_tier=tier)


def _excess_of_files(body: Any) -> int:
    excess, values = 0, [body]
    while values:
        if isinstance(value := values.pop(), dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        elif isinstance(value, str) and len(value) > _FILE_BYTES and value.isascii() and " " not in value:
            excess += len(value) - _FILE_BYTES
    return excess


def counted_usd(
    request: Request,
    model: str | None,
    usage: Usage,
    hosted: Iterable[HostedTool],
    at: datetime,
    prices: Prices,
    unpriced_usd: float,
) -> float:
    """Returns the cost of this usage. Tokens without a price cost the rates above, and anything else `unpriced_usd`."""
    usd = 0.0
    parts = parts_of_reply(request, model, usage, tools := list(hosted), at, prices)
    if usage.service_tier in _DISCOUNTED_TIERS and "unknown_tier" in (parts[0].cost.note or ""):
        parts = parts_of_reply(request, model, structs.replace(usage, service_tier=None), tools, at, prices)
    for part in parts:
        usd += part.cost.usd or 0
        notes = set() if part.cost.status == PRICED else set((part.cost.note or "").split(","))
        if notes & _NO_TOKEN_PRICE:
            usd += max(part.usage.input_tokens or 0, 0) * UNPRICED_INPUT_USD
            usd += max(part.usage.output_tokens or 0, 0) * UNPRICED_OUTPUT_USD
        if any(note.startswith("unit:") for note in notes):
            usd += unpriced_usd
    return usd
