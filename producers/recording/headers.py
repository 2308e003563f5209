"""The HTTP headers that name a run. Values are percent-encoded UTF-8, so that any name stays text in a header."""

import base64
import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Self
from urllib.parse import quote, unquote_to_bytes

from runfold.producers.adapters import JsonError, parse_json
from runfold.schemas import Terms
from runfold.schemas.errors import UsageError
from runfold.schemas.names import InvalidNameError, checked_labels, checked_name
from runfold.schemas.terms import checked_cap

_PLAIN: Final = "!#$&'()*+/:;<>?@[]^`|"
_SWITCH: Final = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}
_SEEN: Final = re.compile(r"([\w.-]{1,64})=(\d{1,15})", re.ASCII)
_ID: Final = re.compile(r"[\w-]{1,64}", re.ASCII)
_MAX_ORDER_CHARS: Final = 1024
_POLICY: Final = re.compile(r"(\w{1,64}):([\w=-]*)", re.ASCII)
_MAX_RULES_CHARS: Final = 4096
_MAX_HOSTED_CHARS: Final = 8192


class Origin(NamedTuple):
    """Where in a run some work was handed on. See `Order`."""

    log: str
    seen: Mapping[str, int]
    within: Sequence[str]

    def header(self) -> str:
        seen = ",".join(f"{name}={seq}" for name, seq in self.seen.items())
        return f"{self.log};{seen};{','.join(self.within)}"


@dataclass(frozen=True)
class RunHeaders:
    run_id: str | None = None
    workflow: str | None = None
    tenant: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    consequential: bool = False
    origin: Origin | None = None
    terms: Terms = field(default_factory=Terms)
    read_only: bool = False
    session: str | None = None
    user: str | None = None

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self:
        """Reads them from headers with lower-case names and Latin-1 values, as servers give them."""

        def name(header: str) -> str | None:
            text = _decoded(header, headers.get(header.lower(), ""))
            return checked_name(f"header {header}", text) if text else None

        def switch(header: str) -> bool:
            if (value := _SWITCH.get(headers.get(header.lower(), "").strip().lower())) is None:
                raise InvalidNameError(f"The header {header} is true or false.")
            return value

        if (capture := headers.get("runfold-capture", "").strip().lower()) not in ("", "full", "metadata"):
            raise InvalidNameError("The header Runfold-Capture is full or metadata.")
        hosted = _policies(headers.get("runfold-hosted", "").strip())
        labels = _labels(headers.get("runfold-labels", ""))
        return cls(
            name("Runfold-Run"),
            name("Runfold-Workflow"),
            name("Runfold-Tenant"),
            labels,
            switch("Runfold-Consequential"),
            _origin(headers.get("runfold-order", "").strip()),
            Terms(
                metadata_only=capture == "metadata",
                redacted=switch("Runfold-Redacted"),
                hosted=hosted,
                spend_cap=_cap(headers.get("runfold-spend-cap", "").strip()),
            ),
            switch("Runfold-Read-Only"),
            name("Runfold-Session"),
            name("Runfold-User"),
        )

    def headers(self) -> dict[str, str]:
        named = {"Runfold-Run": self.run_id, "Runfold-Workflow": self.workflow, "Runfold-Tenant": self.tenant}
        named |= {"Runfold-Session": self.session, "Runfold-User": self.user}
        headers = {header: encoded(value) for header, value in named.items() if value}
        if self.labels:
            headers["Runfold-Labels"] = ",".join(f"{encoded(k)}={encoded(v)}" for k, v in self.labels.items())
        if self.origin:
            headers["Runfold-Order"] = self.origin.header()
        if self.terms.metadata_only:
            headers["Runfold-Capture"] = "metadata"
        if self.terms.hosted:
            headers["Runfold-Hosted"] = _policies_header(self.terms.hosted)
        if self.terms.spend_cap is not None:
            headers["Runfold-Spend-Cap"] = repr(self.terms.spend_cap)
        switches = {"Consequential": self.consequential, "Redacted": self.terms.redacted, "Read-Only": self.read_only}
        return headers | {f"Runfold-{name}": "true" for name, is_on in switches.items() if is_on}


def encoded(text: str) -> str:
    return quote(text, safe=_PLAIN)


def _decoded(header: str, value: str) -> str:
    try:
        return unquote_to_bytes(value.strip().encode("latin-1")).decode()
    except UnicodeError:
        raise InvalidNameError(f"The header {header} is not UTF-8. Percent-encode it.") from None


def _cap(value: str) -> float | None:
    try:
        return checked_cap("The header Runfold-Spend-Cap", value) if value else None
    except UsageError as error:
        raise InvalidNameError(str(error)) from None


def _origin(value: str) -> Origin | None:
    if not value:
        return None
    log, seen, within, *rest = [*value.split(";"), "", ""]
    pairs, ids = [_SEEN.fullmatch(each) for each in seen.split(",") if each], list(filter(None, within.split(",")))
    if len(value) > _MAX_ORDER_CHARS or len(rest) != 2 or not all([*pairs, *map(_ID.fullmatch, [log, *ids])]):
        raise InvalidNameError("The header Runfold-Order is not as run.headers() gave it.")
    return Origin(log, {pair[1]: int(pair[2]) for pair in pairs if pair}, ids)


def _policies_header(hosted: Mapping[str, str]) -> str:
    """Rules too long for a header are only named. The receiver finds them in the log, or refuses all hosted tools."""
    whole = ",".join(f"{name}:{base64.urlsafe_b64encode(rules.encode()).decode()}" for name, rules in hosted.items())
    return whole if len(whole) <= _MAX_RULES_CHARS else ",".join(f"{name}:" for name in hosted)


def _policies(value: str) -> dict[str, str]:
    pairs = [_POLICY.fullmatch(each) for each in value[: _MAX_HOSTED_CHARS + 1].split(",") if each]
    with contextlib.suppress(ValueError):
        if len(value) <= _MAX_HOSTED_CHARS and all(pairs):
            return {pair[1]: base64.urlsafe_b64decode(pair[2]).decode() for pair in pairs if pair}
    raise InvalidNameError("The header Runfold-Hosted is not as run.headers() gave it.")


def _labels(value: str) -> dict[str, str]:
    """Parses NAME=VALUE with commas between, or a JSON object."""
    if value.lstrip().startswith("{"):
        try:
            return checked_labels(parse_json(value.encode("latin-1")))
        except JsonError as error:
            raise InvalidNameError(f"The header Runfold-Labels: {error}") from None
    pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise InvalidNameError("The header Runfold-Labels is NAME=VALUE with commas between, or a JSON object.")
    return checked_labels({_decoded("Runfold-Labels", k): _decoded("Runfold-Labels", v) for k, _, v in pairs})
