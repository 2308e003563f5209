"""What is recorded of a request before it is sent."""

import contextlib
import functools
import hashlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from runfold.producers.adapters import JsonError, Route, describe, parse_json
from runfold.producers.adapters.input_digest import describe_input
from runfold.producers.adapters.requests import requested_output
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.privacy.credentials import Credentials, kept_headers
from runfold.producers.privacy.redaction import amend
from runfold.producers.recording.claims import RequestClaim
from runfold.producers.recording.compression import EncodingError, decompressed
from runfold.producers.recording.offered_tools import OfferedTool, mcp_servers_in
from runfold.schemas import Detail, Draft, Kind, Purpose, Request, RunfoldError

OPERATION_HEADER: Final = "Runfold-Operation"
HOLD_HEADER: Final = "runfold-hold"
"""A tap that has counted a request against a spend cap says so, lest a gateway count it again."""
SOCKET_KEY_HEADER: Final = "sec-websocket-key"
"""It does the same for a socket's calls, which have no headers of their own."""

_TRACEPARENT: Final = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-")
_MAX_PATH_CHARS: Final = 2048


@dataclass(slots=True)
class OutgoingRequest:
    """An HTTP request, whichever library makes it."""

    route: Route
    method: str = "POST"
    host: str | None = None
    path: str | None = None
    query: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    """With names in lower case."""
    body: bytes = b""
    """As it is on the wire."""
    is_on_socket: bool = False
    written: "OutgoingRequest | None" = None
    """The request as its caller wrote it, if a rollout's bundle has made this one of it."""
    replaces: str | None = None
    """The exchange of another bundle's whose place it takes."""
    parsed: tuple[bytes, dict[str, Any]] | None = field(default=None, repr=False, compare=False)
    """A body and its JSON, for `body_of`. It holds only while `body` is that very object."""

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path or ""

    @property
    def content_encoding(self) -> str:
        return self.headers.get("content-encoding", "")


class SanitizedRequest:
    """The request without its credentials. It parses the body for itself, because it masks them in place."""

    def __init__(self, outgoing: OutgoingRequest) -> None:
        self.route, self.written = outgoing.route, outgoing.written
        self.credentials = credentials = Credentials(outgoing.headers.items())
        if written := outgoing.written:  # Its caller's key may be in the body, though another is sent.
            credentials.learn_from(written.headers.items())
            credentials.query(written.query)
        query = credentials.query(outgoing.query)
        self.fault: RunfoldError | None = None
        """Why the body cannot be read."""
        self.claim: RequestClaim | None = None
        """Set if the request lets a third party write."""
        self.operation = outgoing.headers.get(OPERATION_HEADER.lower(), "").strip() or None
        """The application's name for the work, which tells such a request from an equal one."""
        self.hold_id, self.socket_key = outgoing.headers.get(HOLD_HEADER), outgoing.headers.get(SOCKET_KEY_HEADER)
        self.json, raw, redacted, plain = None, None, False, b""
        self.former_fingerprint: str | None = None
        """Of the body with the credentials that `json` still holds. runfold 0.1 identified operations by it."""
        try:
            if outgoing.body:
                plain = decompressed(outgoing.body, outgoing.content_encoding)
                self.json, raw, redacted = _cleaned(plain, credentials)
        except (EncodingError, JsonError) as error:
            self.fault, redacted = error.with_traceback(None), True  # What cannot be read may hold credentials.
        self.body_bytes = len(plain or outgoing.body)
        needs_body = self.route.purpose is Purpose.CREATE and self.route.session is None and outgoing.path is not None
        if self.json is None and self.fault is None and (outgoing.body or needs_body):
            self.fault = JsonError("The body is not a JSON object.")
        if self.json is None and outgoing.path is not None:
            self.json = {}  # To an adapter, no request at all means a saved reply, which may start anywhere.

        self.request = request = describe(self.route, self.json)
        if request.background:
            request.wants_json = requested_output(self.route.api, self.json) is not None
        request.replaces = outgoing.replaces
        request.method, request.host = outgoing.method[:32], outgoing.host and outgoing.host[:256]
        if outgoing.path is not None:
            request.path = credentials.text(outgoing.path + "?" * bool(query) + query)[:_MAX_PATH_CHARS]
        request.headers = {
            name: credentials.text(value) for name, value in kept_headers(outgoing.headers.items()).items()
        }
        request.trace_id, request.span_id = trace_of(outgoing.headers.get("traceparent", ""))
        retries = outgoing.headers.get("x-stainless-retry-count", "")
        self.counts_retries = retries.isascii() and retries.isdigit() and len(retries) < 6
        request.attempt = int(retries) if self.counts_retries else 0

        self.draft = Draft(Kind.CALL_STARTED, None, Detail(request=request, redacted=redacted), raw)
        credentials.scrub([self.draft])
        body = self.draft.raw or outgoing.body
        if raw and (kept := credentials.to_store(self.json or parse_json(raw), raw)) != raw:
            amend(self.draft, None, kept)
            credentials.scrub([self.draft])
        if self.route.api is not None and outgoing.path is not None:
            request.fingerprint = self.former_fingerprint = fingerprint_of(request, body)
            if self.draft.raw and self.draft.raw is not body:
                request.fingerprint = fingerprint_of(request, self.draft.raw)
            # Two files may differ only in what looks like a credential in their URLs.
            describe_input(request, parse_json(plain) if redacted and self.fault is None else self.json, body)
            if written and written.body != outgoing.body:
                request.written_inputs = _inputs_of(written, unless=request.input_digest)

    @property
    def is_new_work(self) -> bool:
        """Whether it sets a model to work, unlike a poll or a saved reply."""
        return self.route.purpose in (Purpose.CREATE, Purpose.EMBED) and self.request.path is not None

    @functools.cached_property
    def mcp_servers(self) -> list[OfferedTool]:
        return mcp_servers_in(self.request.api, self.json) if self.request.path is not None else []


def body_of(outgoing: OutgoingRequest) -> dict[str, Any]:
    """Returns the request's JSON object, or an empty one if it cannot be read. It is shared, so never change it."""
    if outgoing.parsed is None or outgoing.parsed[0] is not outgoing.body:
        body = None
        with contextlib.suppress(EncodingError, JsonError):
            body = parse_json(decompressed(outgoing.body, outgoing.content_encoding))
        outgoing.parsed = outgoing.body, body if isinstance(body, dict) else {}
    return outgoing.parsed[1]


def _inputs_of(outgoing: OutgoingRequest, *, unless: str | None) -> list[str] | None:
    request = describe(outgoing.route, body := body_of(outgoing))
    describe_input(request, body, outgoing.body)
    return None if request.input_digest == unless else [*request.earlier_inputs, str(request.input_digest)]


def fingerprint_of(request: Request, body: bytes) -> str:
    """Returns the digest that identifies a request.

    The body is the one without credentials, before the redaction hook has seen it.
    """
    return hashlib.sha256(
        repr((request.api, request.purpose, request.model, request.target_id)).encode() + body
    ).hexdigest()


def _cleaned(body: bytes, credentials: Credentials) -> tuple[dict[str, Any] | None, bytes | None, bool]:
    """Returns the body parsed, the bytes to keep, and whether those differ from the wire."""
    parsed = parse_json(body)
    changed = credentials.remove_from(parsed)
    return parsed if isinstance(parsed, dict) else None, dump(parsed).encode() if changed else body, changed


def trace_of(traceparent: str) -> tuple[str | None, str | None]:
    """Returns the ids of the trace and span that the header names, or else of OpenTelemetry's active span."""
    if match := _TRACEPARENT.match(traceparent):
        return match[1], match[2]
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span is not None and (span := current_span().get_span_context()).is_valid:
        return f"{span.trace_id:032x}", f"{span.span_id:016x}"
    return None, None
