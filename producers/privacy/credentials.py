"""Keeps credentials out of the log: headers by allow-list, and keys out of URLs, bodies and error text."""

import base64
import functools
import re
import string
from collections.abc import Callable, Iterable
from typing import Any, Final
from urllib.parse import unquote_plus

from runfold.producers.adapters.wire import eventstream
from runfold.producers.adapters.wire.json_text import JsonError, dump, parse_json
from runfold.producers.privacy.redaction import amend
from runfold.producers.privacy.scrubber import TOOL_KINDS, scrubbed_body, scrubbed_text
from runfold.producers.privacy.secret_patterns import MASK, without_key_formats, without_secrets
from runfold.schemas import Draft, Kind
from runfold.schemas.kinds import KindRole, kinds_with

_ERROR_KINDS: Final = kinds_with(KindRole.ERROR_TEXT)
_LOOKED_INTO: Final = _ERROR_KINDS | TOOL_KINDS | {Kind.MARKER}
_FEW_DRAFTS: Final = 8
_MAX_VALUES: Final = 64
_TAIL_CHARS: Final = 96
_NAME_CHARS: Final = string.ascii_letters + string.digits + "_-"

_KEPT_HEADERS: Final = re.compile(
    r"""content-type | content-encoding | user-agent | traceparent | retry-after(-ms)? | x-should-retry
      | (x-|apim-|x-amzn-)?request-?id | x-client-request-id | x-stainless-(retry-count|package-version)
      | anthropic-(version|beta|workspace-id|ratelimit-[a-z0-9-]+) | x-ratelimit-[a-z-]+
      | openai-(version|beta|processing-ms|organization|project)
      | api-revision | x-ms-region | x-amzn-errortype | x-runfold-scripted""",
    re.VERBOSE,
)
_MAX_HEADERS: Final = 64
_MAX_REMEMBERED_CHARS: Final = 64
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
URL_FIELDS: Final = frozenset({"url", "server_url", "uri", "uris", "file_url", "image_url", "file_uri", "fileUri"})
# Below these keys lie a schema's property names or a tool's arguments, which only look like credentials.
_NOT_SETTINGS: Final = frozenset({"properties", "$defs", "arguments", "args", "response"})
_CONVERSATION: Final = frozenset({"messages", "input", "contents"})

_URL_SECRET: Final = re.compile(
    r"(?<=://)(?P<user>[^/\s@\"'\\]{1,512})(?=@)"
    r"|(?P<name>[?&][\w.-]{0,30}(?:key|token|secret|password|credential|sig|signature)=)(?P<value>[^&\s\"'\\#]+)",
    re.IGNORECASE,
)
_PLAIN_WORD: Final = re.compile(r"[\w.~+/=:@%!#$^&*-]+")
_SIGV4: Final = re.compile(r"AWS4-\S+ Credential=([^/,\s]+).*Signature=(\w+)")
_KEY_SHAPES: Final = re.compile(r"\bsk-[\w-]{20,}|\bAIza[\w-]{30,}|\bya29\.[\w.-]{20,}|(?<=Bearer )[\w.~+/=-]{16,}")


def kept_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns the headers that are on the allow-list. Their names must be in lower case."""
    kept = [(name[:128], value[:_MAX_VALUE_CHARS]) for name, value in headers if _is_kept(name)]
    return dict(kept[:_MAX_HEADERS])


def _by_name(test: Callable[[str], bool]) -> Callable[[str], bool]:
    """Caches a test of names.

    Every request has the same few names. Long ones are not remembered, so that memory stays small.
    """
    remembered = functools.lru_cache(512)(test)
    return lambda name: remembered(name) if len(name) <= _MAX_REMEMBERED_CHARS else test(name)


@_by_name
def _is_kept(name: str) -> bool:
    return bool(_KEPT_HEADERS.fullmatch(name))


@_by_name
def _names_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name)) and not _BUSINESS_KEY_NAME.search(name)


def _holds_credential(field: str, value: Any) -> bool:
    return bool(_SECRET_FIELD.fullmatch(field)) or (field in _SECRET_COLLECTIONS and isinstance(value, dict | list))


def without_keys(text: str) -> str:
    """Returns an error's text, less what looks like a key or is a URL's credential."""
    return without_secrets(_without_url_keys(text))


def _without_url_keys(text: str) -> str:
    return _KEY_SHAPES.sub(MASK, _URL_SECRET.sub(lambda match: (match["name"] or "") + MASK, text))


class Credentials:
    """The credentials of one request.

    It learns them as it removes them, and so can also remove an echo from the reply. A short one without a digit
    is taken for a placeholder and left, except `with_placeholders`.
    """

    __slots__ = ("_arguments", "_drops_frames", "_is_encoded", "_shortest_word", "_values")

    def __init__(self, headers: Iterable[tuple[str, str]], *, with_placeholders: bool = False) -> None:
        self._shortest_word = 8 if with_placeholders else 20
        self._values: dict[bytes, str] = {}
        self._is_encoded = self._drops_frames = False
        self._arguments = ""
        """The end of the tool arguments that have been streamed."""
        self.learn_from(headers)

    def learn_from(self, headers: Iterable[tuple[str, str]]) -> None:
        for name, value in headers:
            if _names_credential(name):
                signed = _SIGV4.match(value)  # The rest of it is the names of headers.
                self._learn(" ".join(signed.groups()) if signed else value)
            elif value.startswith("{"):  # A gateway's configuration, such as x-portkey-config.
                found: set[str] = set()
                scrubbed_text(value, found)
                self._learn_found(found)

    def _learn_found(self, found: set[str]) -> None:
        """Remembers secrets, to remove their echoes.

        Each value costs time in every frame. One that JSON would escape, or read as a number, could break it.
        """
        for value in sorted(found):
            if len(self._values) < _MAX_VALUES and _PLAIN_WORD.fullmatch(value) and not value.isdigit():
                self._learn(value)

    def _learn(self, value: str) -> None:
        # Local servers take placeholders such as "not-needed", which may well occur in a reply's text.
        for word in re.split(r"[\s;,]+|=(?=[^=])", value):
            if word.isascii() and len(word) >= (8 if re.search(r"\d", word) else self._shortest_word):
                for form in (word, word.replace("/", "\\/")):  # JSON may escape a slash.
                    self._values[form.encode()] = form

    def query(self, query: str) -> str:
        """Returns a URL's query with its values masked.

        Every parameter keeps its name. Only those known to be harmless keep their value.
        """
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
                if name in URL_FIELDS and isinstance(member, str | list):
                    body[name] = self._urls(member)
                    changed |= body[name] != member
                elif in_settings and member and _holds_credential(name, member):
                    self._learn_within(member, is_credential=not isinstance(member, dict))
                    body[name] = dict.fromkeys(member, MASK) if isinstance(member, dict) else MASK
                    changed = True
                elif isinstance(member, dict | list) and name not in _NOT_SETTINGS:
                    changed |= self.remove_from(member, in_settings=in_settings and name not in _CONVERSATION)
        return changed

    def to_store(self, body: Any, data: bytes) -> bytes:
        """Returns a body's bytes without credentials.

        `data` is the JSON of `body`, which stays as it is: policies judge it, and it tells operations apart.
        """
        found: set[str] = set()
        if (kept := scrubbed_body(body, found)) != body:
            data = dump(kept).encode()
        data = without_key_formats(data, found)
        self._learn_found(found)
        return data

    def _remove_login(self, response: Any) -> bool:
        """Masks what a person typed into a site's sign-in form, for an agent's browser."""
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
        return _without_url_keys(value)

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

    def are_in(self, text: str) -> bool:
        return any(value in text for value in tuple(self._values.values()))

    def scrub(self, drafts: list[Draft]) -> None:
        """Removes, in place, the request's credentials anywhere, and any others in errors, arguments and results."""
        if len(drafts) >= _FEW_DRAFTS and not self._may_change(drafts):
            return
        self._scrub_tools(drafts)
        frame = None
        for draft in drafts:
            text, raw = draft.text, draft.raw
            if raw is not None:
                frame = draft
                if raw and (self._is_encoded or raw[0] <= eventstream.HIGHEST_FIRST_BYTE) and self._must_drop(raw):
                    raw = None
                    amend(draft, text, raw)
            for data, value in self._values.items():
                if (raw is not None and data in raw) or (text is not None and value in text):
                    text, raw = text and text.replace(value, MASK), raw and raw.replace(data, MASK.encode())
                    amend(draft, text, raw)
            if draft.detail is not None and draft.kind in _ERROR_KINDS:
                amend(draft, text and without_keys(text), raw)
                if draft.kind == Kind.ERROR and frame is not None and frame.raw:
                    cleaned = without_keys(frame.raw.decode("latin-1")).encode("latin-1")
                    amend(frame, frame.text, None if self._is_encoded and draft.text != text else cleaned)

    def drop_encoded_frames(self, drafts: list[Draft]) -> None:
        """Leaves out Bedrock's frames, after `scrub`. A redaction hook cannot edit them under their checksums."""
        for draft in drafts if self._is_encoded else ():
            if draft.raw:
                amend(draft, draft.text, None)

    def _scrub_tools(self, drafts: list[Draft]) -> None:
        """Removes credentials from tool arguments and results.

        Frames hold arguments in pieces and repeat them later, so a stream keeps none from a credential on.
        """
        frame = None
        for draft in drafts:
            if draft.raw:
                frame = draft
                if self._drops_frames or (draft.arguments and self._brings_secret(draft.arguments)):
                    self._drops_frames = True
                    amend(draft, draft.text, None)
            if not draft.text:
                continue
            if draft.kind == Kind.MARKER:
                if self._drops_frames or self._brings_secret(draft.text):
                    amend(draft, "", draft.raw)
                    self._drops_frames = True
                    if frame is not None:
                        amend(frame, frame.text, None)
            elif draft.kind in TOOL_KINDS:
                found: set[str] = set()
                if (text := scrubbed_text(draft.text, found)) != draft.text:
                    amend(draft, text, draft.raw)
                    self._learn_found(found)
                    if frame is not None and frame.raw:
                        amend(frame, frame.text, self._whole_reply(frame.raw))
                        self._drops_frames = frame.raw is None
                    frame = None

    def _brings_secret(self, piece: str) -> bool:
        """Returns whether this piece of streamed arguments shows a credential.

        A value that has not ended may yet turn out to be source code, as in `api_key=os.environ[...]`.
        """
        text = self._arguments + piece
        self._arguments = text if len(text) <= _TAIL_CHARS else text[-_TAIL_CHARS:].lstrip(_NAME_CHARS)
        found: set[str] = set()
        without_secrets(text, found)
        return any(
            not text.endswith(value) or text.endswith(f'"{value}') or any(map(str.isdigit, value)) for value in found
        )

    def _whole_reply(self, frame: bytes) -> bytes | None:
        try:
            return self.to_store(parse_json(frame), frame)
        except JsonError:
            return None

    def _may_change(self, drafts: list[Draft]) -> bool:
        """Looks at them all at once, which is much quicker than at each."""
        raws = [draft.raw for draft in drafts if draft.raw]
        if self._is_encoded or self._drops_frames or (raws and min(raws)[0] <= eventstream.HIGHEST_FIRST_BYTE):
            return True
        if any(draft.arguments for draft in drafts):
            return True
        if not _LOOKED_INTO.isdisjoint([draft.kind for draft in drafts if draft.text or draft.detail is not None]):
            return True
        wire, said = b"".join(raws), "".join([draft.text for draft in drafts if draft.text])
        return any(data in wire or value in said for data, value in self._values.items())

    def _must_drop(self, frame: bytes) -> bool:
        """Returns whether an encoded frame must be left out.

        Nothing can be masked inside base64 or under a checksum, so such a frame is kept whole or not at all.
        """
        self._is_encoded = True
        if any(value in frame for value in self._values):
            return True
        # Three bytes make four characters, so a value has three spellings, by where it starts.
        starts = (value[skipped:] for value in self._values for skipped in range(3))
        return any(base64.b64encode(start[: len(start) // 3 * 3]) in frame for start in starts)
