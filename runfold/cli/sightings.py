"""Records of the log as `runfold tail` shows them."""

import base64
from dataclasses import dataclass
from typing import Any, Final

import msgspec

from runfold.cli import phrases
from runfold.cli.terminal import Span
from runfold.consumers.intake import Intake, Record
from runfold.projections.views import moment
from runfold.schemas import Detail, Event, Kind
from runfold.schemas.payloads import Payload
from runfold.schemas.text import exact

_TEXT_CHARS: Final = 200
_KIND_STYLES: Final[dict[str, str]] = {Kind.UNKNOWN: "bold yellow", Kind.ERROR: "red", Kind.TERMINAL: "bold"}

_GIST: Final = {
    "entry": ("workflow", "tenant", "consequential", "parent_run_id"),
    "request": ("api", "purpose", "model", "attempt"),
    "reply": ("status", "request_id"),
    "outcome": ("state", "reason", "object_id"),
    "usage": ("input_tokens", "output_tokens", "certainty"),
    "tool": ("name", "is_error"),
    "hosted": ("name", "status"),
    "error": ("type", "code"),
    "unknown": ("category", "type", "allowed_by"),
    "closing": ("how", "error_type"),
    "act": ("value", "actor"),
    "use": ("tool", "access", "operation_id", "amount", "compensates"),
    "decision": ("answer", "stage", "principal", "policy_version"),
    "approval": ("id", "state", "actor"),
    "attempt": ("operation_id", "number", "receipt", "source", "external_id", "error", "actor", "approval_id"),
}
"""The fields of each payload that earn a place on a line. `--json` has them all."""


@dataclass(frozen=True)
class Sighting:
    event: Event
    """For a record that cannot be read, the unknown event that the fold puts in its place."""
    workflow: str | None
    tenant: str | None
    partition: int
    offset: int

    @property
    def is_undecodable(self) -> bool:
        detail = self.event.detail
        return bool(detail and detail.unknown and detail.unknown.category == "record")

    def as_json(self) -> dict[str, Any]:
        event = self.event
        return {
            "at": moment(event.at).isoformat(timespec="microseconds").replace("+00:00", "Z"),
            "run_id": event.run_id or None,
            "stream_id": event.stream_id,
            "seq": event.seq,
            "kind": event.kind,
            "workflow": self.workflow,
            "tenant": self.tenant,
            "text": exact(event.text, event.detail),
            "detail": _plain(event.detail),
            **_raw(event.raw),
            "undecodable": self.is_undecodable,
            "partition": self.partition,
            "offset": self.offset,
        }

    def as_line(self) -> list[Span]:
        event = self.event
        kind = "undecodable" if self.is_undecodable else event.kind
        text = exact(event.text, event.detail)
        said = None if text is None else phrases.clipped(text, _TEXT_CHARS)
        return [
            (f"{moment(event.at):%H:%M:%S.%f}"[:-3], "dim"),
            f"  {event.run_id or '-'}  ",
            (f"{kind:<16}", _KIND_STYLES.get(event.kind, "cyan")),
            "  ",
            phrases.listed(*_gist(event.detail), said and f"| {said}", between=" "),
        ]


def sight(intake: Intake, record: Record) -> Sighting:
    """The consumers' own intake reads it, so that `tail` and the fold agree on what is undecodable."""
    partition = getattr(record, "partition", 0)
    arrivals, strays = intake.sort(partition, [record])
    if strays:
        stray = strays[0]
        event = Event(
            "", stray.stream_id or "", 0, Kind.UNKNOWN, stray.at, stray.cause, None, Detail(unknown=stray.unknown)
        )
    else:
        event = arrivals[0].events[0]
    return Sighting(event, _header(record, "workflow"), _header(record, "tenant"), partition, record.offset)


def _header(record: Record, name: str) -> str | None:
    """Kafka's headers are the embedded log's columns."""
    if not hasattr(record, "headers"):
        return getattr(record, name, None)
    value: bytes | None = dict(record.headers).get(name)
    return None if value is None else value.decode(errors="replace")


def _plain(value: object) -> object:
    """With every field, where msgspec would leave out those at their defaults. Absent payloads are left out."""
    if isinstance(value, Payload):
        fields = msgspec.structs.asdict(value)
        if isinstance(value, Detail):
            fields = {name: each for name, each in fields.items() if each and name != "exact_text"}
        return {name: _plain(each) for name, each in fields.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else msgspec.to_builtins(value)


def _raw(raw: bytes | None) -> dict[str, str | None]:
    try:
        return {"raw": None if raw is None else raw.decode()}
    except UnicodeDecodeError:
        return {"raw": None, "raw_base64": base64.b64encode(raw or b"").decode()}


def _gist(detail: Detail | None) -> list[str]:
    if detail is None:
        return []
    pairs = [(name, getattr(getattr(detail, part), name, None)) for part, names in _GIST.items() for name in names]
    pairs += [("child", detail.child_run_id), *(detail.labels or {}).items()]
    return [name if value is True else f"{name}={value}" for name, value in pairs if value]
