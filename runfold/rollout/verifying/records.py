"""What is known of a target: observations, which are on the control log, and the manifest's declarations."""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from enum import StrEnum
from typing import Any, Final, Literal

from pydantic import ValidationError

from runfold.ledger import Ledger
from runfold.projections.views.models import View
from runfold.rollout.manifest import Manifest
from runfold.rollout.targets import Clients, Target
from runfold.runtime.access import runtime_of
from runfold.util.config_files import digest

KIND: Final = "observations"
TEXT: Final = "modalities.text"
"""Every workflow needs it, and every other probe is read in its light."""

_EVER_S: Final = 1e9
"""Only the first reading of the control log is waited for, so that routing goes on through an outage of the broker."""


class Status(StrEnum):
    SUPPORTED = "supported"
    UNSUPPORTED = "unsupported"
    """The API has no form for it, or the provider refused the request."""
    UNPROVEN = "unproven"
    """The provider answered, and the ledger holds no evidence that it did what was asked."""
    INCONCLUSIVE = "inconclusive"
    """The probe met a failure that says nothing of the capability."""


class Observation(View):
    status: Status
    basis: Literal["observed", "declared", "api"]
    """With api, nothing was sent: the request cannot be written for it."""
    detail: str
    value: Any = None
    """Of a fact that is more than yes or no, such as latency_seconds."""
    at: datetime | None = None
    evidence: str | None = None
    """The probe's run id, or the declaration's URL."""
    served_model: str | None = None
    scripted: bool = False
    stale_at: datetime | None = None
    """Worked out from the manifest when it is read."""
    retried: str | None = None
    """What kept a later probe from saying anything."""

    def is_stale(self, now: datetime | None = None) -> bool:
        return self.stale_at is not None and self.stale_at <= (now or datetime.now(UTC))


class Observations(View):
    format: Literal[1] = 1
    api: str
    model: str
    account: str | None
    region: str | None
    api_revision: str | None
    host: str | None
    at: datetime
    """Of the latest verification."""
    scripted: bool
    """Some of it came from the scripted provider."""
    served_model: str | None
    facts: dict[str, Observation]


def observations(ledger: Ledger, manifest: Manifest, name: str, clients: Clients | None = None) -> Observations | None:
    """Returns what is known of the target as it now reads, with its declarations, or None if it was never verified.

    That is what was seen at its present address, or else the latest, real ones first, and `host` says where.
    """
    target, controls = manifest.target(name), runtime_of(ledger).controls
    controls.sync(within=_EVER_S)
    prefix, host = _prefix(target), (clients or Clients(ledger)).host(target)
    found = filter(None, (_parsed(each.value) for each in controls.list(KIND) if each.name.startswith(prefix)))
    best = max(found, key=lambda each: (each.host == host, not each.scripted, each.at), default=None)
    if best is None:
        return None
    facts = {}
    for fact, seen in best.facts.items():
        is_earlier_snapshot = seen.served_model and best.served_model not in (None, seen.served_model)
        lifetime = timedelta(days=0 if is_earlier_snapshot else manifest.stale_after_days)
        facts[fact] = seen.model_copy(update={"stale_at": seen.at and seen.at + lifetime})
    return best.model_copy(update={"facts": facts | declarations(manifest, name)})


def declarations(manifest: Manifest, name: str) -> dict[str, Observation]:
    return {
        fact: Observation(
            status=Status.UNSUPPORTED if declared.value is False else Status.SUPPORTED,
            basis="declared",
            detail="Declared in the manifest, and not observed.",
            value=declared.value,
            at=datetime.combine(declared.checked, time.min, UTC) if declared.checked else None,
            evidence=declared.evidence,
            stale_at=datetime.combine(declared.expires, time.max, UTC) if declared.expires else None,
        )
        for fact, declared in manifest.declared[name].by_fact().items()
    }


def record(ledger: Ledger, target: Target, host: str | None, new: Mapping[str, Observation]) -> None:
    """Records observations on top of what was known. A probe that says nothing leaves the earlier one and its date."""
    controls, name = runtime_of(ledger).controls, _prefix(target) + (host or "")[:200]
    controls.sync()
    earlier = _parsed(control.value) if (control := controls.get(KIND, name)) else None
    facts = dict(earlier.facts) if earlier else {}
    for fact, found in new.items():
        stays = found.status == Status.INCONCLUSIVE and facts.get(fact, found).status != Status.INCONCLUSIVE
        facts[fact] = facts[fact].model_copy(update={"retried": found.detail}) if stays else found
    merged = Observations(
        **target.model_dump(include={"api", "model", "account", "region", "api_revision"}),
        host=host,
        at=datetime.now(UTC),
        scripted=any(each.scripted for each in facts.values()),
        served_model=facts[TEXT].served_model,
        facts=facts,
    )
    controls.set(KIND, name, merged.model_dump_json(), actor="runfold")


def _prefix(target: Target) -> str:
    """Returns how the names of a target's observations begin. Options count, as one can turn a capability off."""
    return f"{digest([target.identity, target.options])}/"


@functools.lru_cache(maxsize=256)
def _parsed(value: str | None) -> Observations | None:
    """Returns None for a format that this version does not know, which then vouches for nothing."""
    try:
        return Observations.model_validate_json(value or "")
    except ValidationError:
        return None
