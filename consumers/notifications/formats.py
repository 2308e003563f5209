"""Writes a message as a signed Standard Webhook, or as text for a Slack-style incoming webhook."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple, Protocol
from urllib.parse import quote, urlsplit

from standardwebhooks import Webhook

from runfold.consumers.notifications.types import TYPES
from runfold.projections.times import to_datetime
from runfold.settings import Settings

_SLACK_HOSTS: Final = ("hooks.slack.com", "hooks.slack-gov.com")
_LINES: Final = 20
_LINES_CHARS: Final = 12_000
"""Mattermost takes 16,383 characters, and Slack 40,000."""
_VALUE_CHARS: Final = 100
_STARTS_A_LINK: Final = re.compile(r"@|:(?=//)|\b(?:www(?=\.)|mailto(?=:))", re.IGNORECASE)


class Item(NamedTuple):
    """One notification."""

    id: str
    occurred_at: int
    data: Mapping[str, Any]


class Message(NamedTuple):
    """What one request carries: notifications of one type, the oldest first."""

    id: str
    type: str
    items: Sequence[Item]


class Grouping(NamedTuple):
    singles: int
    """How many notifications of a type go alone in a minute. With more than that, they go in groups."""
    size: int
    """The most in a group."""
    gap_s: float
    """The time from one group of a type to the next, unless that is full."""


class Format(Protocol):
    name: str
    grouping: Grouping

    def request(self, message: Message) -> tuple[dict[str, str], bytes]:
        """Returns the headers and the body."""


def format_of(settings: Settings) -> Format:
    url, secrets = settings.notify_url, settings.notify_secret
    if secrets is None or (url and urlsplit(url.get_secret_value()).hostname in _SLACK_HOSTS):
        return ChatFormat(settings.console_url)
    return SignedFormat(settings.console_url, secrets.get_secret_value().split())


def _link(console: str, page: str, data: Mapping[str, Any]) -> str:
    values = defaultdict(str, {name: quote(str(value), safe="") for name, value in data.items() if value is not None})
    return f"{console}/console/{page.format_map(values)}"


class SignedFormat:
    name = "signed Standard Webhooks"
    grouping = Grouping(singles=20, size=100, gap_s=10)

    def __init__(self, console: str, secrets: Sequence[str]) -> None:
        self._console, self._signers = console, [Webhook(secret) for secret in secrets]

    def request(self, message: Message) -> tuple[dict[str, str], bytes]:
        page = TYPES[message.type].page
        items = [
            {"id": item.id, "timestamp": to_datetime(item.occurred_at).isoformat()}
            | dict(item.data)
            | {"url": _link(self._console, page, item.data)}
            for item in message.items
        ]
        data = items[0] | {"count": len(items), "items": items}
        body = json.dumps({"type": message.type, "timestamp": data["timestamp"], "data": data}, separators=(",", ":"))
        now = datetime.now(UTC)
        headers = {
            "webhook-id": message.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(message.id, now, body) for signer in self._signers),
        }
        return headers, body.encode()


class ChatFormat:
    name = "Slack-style messages"
    grouping = Grouping(singles=10, size=10_000, gap_s=30)

    def __init__(self, console: str) -> None:
        self._console = console

    def request(self, message: Message) -> tuple[dict[str, str], bytes]:
        body = {"text": self._text(message), "parse": "none", "unfurl_links": False, "unfurl_media": False}
        return {"webhook-id": message.id}, json.dumps(body).encode()

    def _text(self, message: Message) -> str:
        kind, items = TYPES[message.type], message.items
        if len(items) == 1:
            return f"*{kind.one}*\n{self._line(kind.page, items[0])}"
        lines, room = [], _LINES_CHARS
        for item in items[:_LINES]:
            if (room := room - len(line := f"• {self._line(kind.page, item)}")) < 0:
                break
            lines.append(line)
        if more := len(items) - len(lines):
            lines.append(f"…and {more:,} more: `runfold notifications list --message {message.id}`")
        return "\n".join([f"*{len(items):,} {kind.many}* {self._anchor(kind.list_page, {}, 'See all')}", *lines])

    def _line(self, page: str, item: Item) -> str:
        fields = [
            f"{name.removesuffix('_id').replace('_', ' ')} {_as_text(str(value))}"
            for name, value in item.data.items()
            if value not in (None, "")
        ]
        return f"{', '.join(fields)} {self._anchor(page, item.data, 'Open in the console')}".strip()

    def _anchor(self, page: str, data: Mapping[str, Any], label: str) -> str:
        return f"<{_link(self._console, page, data)}|{label}>"


def _as_text(value: str) -> str:
    """Returns a code span that the value cannot leave, and in which it is no mention and no link."""
    value = value if len(value) <= _VALUE_CHARS else value[: _VALUE_CHARS - 1] + "…"
    is_hidden = (unicodedata.category(each).startswith(("C", "Zl", "Zp")) for each in value)
    value = "".join("\ufffd" if hidden else each for each, hidden in zip(value, is_hidden, strict=True))
    value = _STARTS_A_LINK.sub("\\g<0>\u2060", value.replace("`", "'"))
    return "`" + value.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") + "`"
