"""From a verified body to the record of its delivery."""

import json
from typing import Any, Final

from runfold.producers.privacy.credentials import without_keys
from runfold.producers.privacy.redaction import Redactor, amend, redact
from runfold.producers.recording.clock import current_clock
from runfold.producers.recording.writer import MAX_EVENT_BYTES
from runfold.producers.webhooks.signatures import SignatureHeaders
from runfold.schemas import Delivery, Draft, Kind, Webhook
from runfold.schemas.names import InvalidNameError, checked_name

UNREADABLE: Final = "unreadable_webhook"
_ENVELOPE: Final = frozenset({"id", "object", "type", "version", "status", "created_at", "timestamp"})


def delivery_of(
    provider: str,
    signature_headers: SignatureHeaders,
    scheme: str,
    body: bytes,
    *,
    kept: bytes | None,
    redactor: Redactor | None,
) -> Delivery:
    """Returns the record of a delivery. The provider has signed the body, so it is recorded even if it cannot be read.

    `kept` is as much of it as may be stored.
    """
    type_name, object_id = subject_of(provider, body)
    content = Draft(Kind.MARKER, raw=kept)
    if content.raw:
        amend(content, None, without_keys(content.raw.decode("latin-1")).encode("latin-1"))
        if redactor:
            redact([content], redactor)
        if len(content.raw or b"") > MAX_EVENT_BYTES:  # A hook can lengthen it.
            amend(content, None, None)
    return Delivery(
        webhook=Webhook(
            provider=provider,
            id=signature_headers.id,
            type=type_name or UNREADABLE,
            object_id=object_id,
            scheme=scheme,
            received_at=current_clock().now(),
        ),
        sent_at=int(signature_headers.timestamp) * 1_000_000,
        body=content.raw,
        redacted=content.detail is not None,
    )


def envelope_of(body: bytes) -> bytes | None:
    """Returns a body's ids, types and times, which any run's terms allow.

    That is the same bytes if the body has no more, and None if it cannot be read.
    """

    def naming(members: dict[str, Any]) -> dict[str, Any]:
        named = {name: value for name, value in members.items() if name in _ENVELOPE or name.endswith("_id")}
        return {name: value for name, value in named.items() if not isinstance(value, dict | list)}

    try:
        whole = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(whole, dict):
        return None
    envelope = naming(whole) | ({"data": naming(whole["data"])} if isinstance(whole.get("data"), dict) else {})
    return body if envelope == whole else json.dumps(envelope).encode()


def subject_of(provider: str, body: bytes) -> tuple[str | None, str | None]:
    """Returns the type and the object's id.

    They never come from `user_metadata`, which any customer of the provider can fill.
    """
    try:
        envelope = _members(json.loads(body))
    except (ValueError, RecursionError):
        return None, None
    data = _members(envelope.get("data"))
    if provider == "anthropic" and envelope.get("type") == "event":
        type_name = _name(data.get("type"))
        return type_name, _name(data.get(f"{(type_name or '').partition('.')[0]}_id")) or _name(data.get("id"))
    object_id = _name(data.get("id"))
    if provider == "gemini" and object_id:  # A batch may go by its resource name.
        object_id = _name(object_id.removeprefix("batches/"))
    return _name(envelope.get("type")), object_id


def _members(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _name(value: object) -> str | None:
    try:
        return checked_name("name", value)
    except InvalidNameError:
        return None
