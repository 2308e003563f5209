"""Combines a run's terms. They only ever tighten: those in force are the strictest that any entry states."""

import contextlib
import hashlib
from collections.abc import Iterable
from typing import Final

from runfold.schemas.errors import UsageError
from runfold.schemas.payloads import Entry, Terms

MAX_SPEND_CAP: Final = 10_000_000

_MASK: Final = "sha256:"


def strictest(stated: Iterable[Terms]) -> Terms:
    result = Terms()
    for terms in stated:
        result.metadata_only |= terms.metadata_only
        result.redacted |= terms.redacted
        result.spend_cap = lowest(result.spend_cap, terms.spend_cap)
        for version, rules in terms.hosted.items():
            result.hosted[version] = result.hosted.get(version) or rules
    return result


def lowest(*caps: float | None) -> float | None:
    return min((cap for cap in caps if cap is not None), default=None)


def checked_cap(what: str, value: object) -> float:
    """Returns a spend cap in dollars, or raises `UsageError`."""
    with contextlib.suppress(ValueError):
        if 0 <= (usd := float(str(value))) <= MAX_SPEND_CAP:
            return abs(usd)
    raise UsageError(f"{what} is a number of US dollars from 0 to {MAX_SPEND_CAP:,}, not {value!r:.50}.")


def dollars(usd: float) -> str:
    whole, _, fraction = f"{usd:,.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def terms_of(entry: Entry) -> Terms:
    return entry.terms or Terms(metadata_only=entry.capture != "full")


def allows_content(terms: Terms, *, has_hook: bool) -> bool:
    return not terms.metadata_only and (has_hook or not terms.redacted)


def masked_id(operation_id: str, external_id: str) -> str:
    """Returns a digest for an effect's id that may not be stored. Two effects of one operation still differ."""
    if external_id.startswith(_MASK) and len(external_id) == len(_MASK) + 32:
        return external_id
    both = f"{operation_id}\0{external_id}".encode("utf-8", "surrogatepass")
    return _MASK + hashlib.sha256(both).hexdigest()[:32]
