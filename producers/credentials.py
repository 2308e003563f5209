"""Keeps credentials out of the log: headers by allow-list, and keys out of URLs, bodies and error text."""

import re
from collections.abc import Iterable
from typing import Any, Final
from urllib.parse import unquote_plus

from runfold.producers.redaction import amend
from runfold.schemas import Draft, Kind

MASK: Final = "[removed]"

_KEPT_HEADERS: Final = re.compile(
    r"""content-type | content-encoding | user-agent | traceparent | retry-after(-ms)? | x-should-retry
      | (x-|apim-|x-amzn-)?request-?id | x-client-request-id | x-stainless-(retry-count|package-version)
      | anthropic-(version|beta|ratelimit-[a-z0-9-]+) | openai-(version|beta|processing-ms) | x-ratelimit-[a-z-]+
      | api-revision | x-ms-region""",
    re.VERBOSE,
)
_MAX_HEADERS: Final = 64
_MAX_VALUE_CHARS: Final = 512

_KEPT_PARAMETERS: Final = frozenset(
    {"alt", "api-version", "beta", "include", "include[]", "include_input", "last_event_id", "starting_after", "stream"}
)
_CREDENTIAL_NAME: Final = re.compile(
    r"auth(?!or(?!i[sz]))|token|key|secret|cookie|passw|credential|signature|(?<![a-z])sig(?![a-z])", re.IGNORECASE
)
# These hold the application's own ids, such as an order's, which must stay readable in prompts and tool arguments.
_BUSINESS_KEY_NAME: Final = re.compile(r"(?:idempoten[a-z]*|cache|partition|routing)[_-]?key", re.IGNORECASE)

_FIELD_NAMES: Final = (
    r"authorization(?:_?token)?|authentication|auth_?config|(?:extra_)?headers|(?:x-)?api[_-]?key(?:_?string)?"
    r"|(?:access|auth|bearer|refresh)_?token|client_?secret|password|connection_?string"
)
_SECRET_FIELD: Final = re.compile(_FIELD_NAMES, re.IGNORECASE)
# A sandbox's secrets, injected headers and variables. With a string for a value, these are somebody's labels.
_SECRET_COLLECTIONS: Final = frozenset({"domain_secrets", "transform", "env"})
_URL_FIELDS: Final = frozenset({"url", "server_url", "uri", "uris", "file_url", "image_url", "file_uri", "fileUri"})
# Below these keys lie a schema's property names or a tool's arguments, which only look like credentials.
_NOT_SETTINGS: Final = frozenset({"properties", "$defs", "arguments", "args", "response"})
_CONVERSATION: Final = frozenset({"messages", "input", "contents"})

_URL_SECRET: Final = re.compile(
    r"(?<=://)(?P<user>[^/\s@\"'\\]{1,512})(?=@)"
    r"|(?P<name>[?&][\w.-]{0,30}(?:key|token|secret|password|credential|sig|signature)=)(?P<value>[^&\s\"'\\#]+)",
    re.IGNORECASE,
)
_KEY_SHAPES: Final = re.compile(r"\bsk-[\w-]{20,}|\bAIza[\w-]{30,}|\bya29\.[\w.-]{20,}|(?<=Bearer )[\w.~+/=-]{16,}")


def kept_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Names must be in lower case."""
    kept = [(name[:128], value[:_MAX_VALUE_CHARS]) for name, value in headers if _KEPT_HEADERS.fullmatch(name)]
    return dict(kept[:_MAX_HEADERS])


def _names_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name)) and not _BUSINESS_KEY_NAME.search(name)


def _holds_credential(field: str, value: Any) -> bool:
    return bool(_SECRET_FIELD.fullmatch(field)) or (field in _SECRET_COLLECTIONS and isinstance(value, dict | list))


def without_keys(text: str) -> str:
    """An error's text, less what looks like a key or is a URL's credential."""
    return _KEY_SHAPES.sub(MASK, _URL_SECRET.sub(lambda match: (match["name"] or "") + MASK, text))


class Credentials:
    """Those of one request. It learns them as it removes them, and so can also remove an echo from the reply."""

    __slots__ = ("_values",)

    def __init__(self, headers: Iterable[tuple[str, str]]) -> None:
        self._values: dict[bytes, str] = {}
        for name, value in headers:
            if _names_credential(name):
                self._learn(value)

    def _learn(self, value: str) -> None:
        # Local servers take placeholders such as "not-needed", which may well occur in a reply's text.
        for word in re.split(r"[\s;,]+|=(?=[^=])", value):
            if word.isascii() and len(word) >= (8 if re.search(r"\d", word) else 20):
                self._values[word.encode()] = word

    def query(self, query: str) -> str:
        """Every parameter keeps its name. Only those known to be harmless keep their value."""
        kept = []
        for parameter in filter(None, query.split("&")):
            name, equals, value = parameter.partition("=")
            if _names_credential(name):
                self._learn(unquote_plus(value))
            kept.append(
                parameter if unquote_plus(name) in _KEPT_PARAMETERS else name + equals + MASK if equals else MASK
            )
        return "&".join(kept)

    def remove_from(self, body: Any, *, in_settings: bool = True) -> bool:
        """Masks, in place, the credentials in a request's JSON. Returns whether it held any."""
        changed = False
        if isinstance(body, list):
            for member in body:
                changed |= self.remove_from(member, in_settings=in_settings)
        elif isinstance(body, dict):
            # A conversation holds what people and models said, but may also declare an MCP server.
            in_settings = in_settings or "server_url" in body or "domain_secrets" in body
            changed |= self._remove_login(body.get("response"))
            for name, member in body.items():
                if name in _URL_FIELDS and isinstance(member, str | list):
                    body[name] = self._urls(member)
                    changed |= body[name] != member
                elif in_settings and member and _holds_credential(name, member):
                    self._learn_within(member, is_credential=not isinstance(member, dict))
                    body[name] = dict.fromkeys(member, MASK) if isinstance(member, dict) else MASK
                    changed = True
                elif isinstance(member, dict | list) and name not in _NOT_SETTINGS:
                    changed |= self.remove_from(member, in_settings=in_settings and name not in _CONVERSATION)
        return changed

    def _remove_login(self, response: Any) -> bool:
        """What a person typed into a site's sign-in form, for an agent's browser."""
        if not isinstance(response, dict) or response.get("type") != "browser_authentication":
            return False
        if not (fields := response.get("fields")):
            return False
        for field in fields if isinstance(fields, list) else ():
            if isinstance(field, dict) and isinstance(field.get("value"), str):
                self._learn(field["value"])
        response["fields"] = MASK
        return True

    def _urls(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._urls(member) for member in value]
        if not isinstance(value, str) or not value.startswith("http"):
            return value
        for match in _URL_SECRET.finditer(value):
            self._learn(match["value"] or match["user"].rpartition(":")[2])
        return without_keys(value)

    def _learn_within(self, value: Any, *, is_credential: bool) -> None:
        if isinstance(value, dict):
            for name, member in value.items():
                is_secret = is_credential if name == "value" else _names_credential(name)
                self._learn_within(member, is_credential=is_secret)
        elif isinstance(value, list):
            for member in value:
                self._learn_within(member, is_credential=is_credential)
        elif isinstance(value, str) and (is_credential or value.startswith(("Bearer ", "Basic "))):
            self._learn(value)

    def text(self, text: str) -> str:
        for value in self._values.values():
            text = text.replace(value, MASK)
        return text

    def scrub(self, drafts: list[Draft]) -> None:
        """In place: what the request's credentials are anywhere, and what looks like a key in an error."""
        frame = None
        for draft in drafts:
            text, raw = draft.text, draft.raw
            if raw is not None:
                frame = draft
            for data, value in self._values.items():
                if (raw is not None and data in raw) or (text is not None and value in text):
                    text, raw = text and text.replace(value, MASK), raw and raw.replace(data, MASK.encode())
                    amend(draft, text, raw)
            if draft.detail is not None and draft.kind in (Kind.ERROR, Kind.CALL_CLOSED):
                amend(draft, text and without_keys(text), raw)
                if draft.kind == Kind.ERROR and frame is not None and frame.raw:
                    amend(frame, frame.text, without_keys(frame.raw.decode("latin-1")).encode("latin-1"))
