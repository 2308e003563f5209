"""What a caller may have of a reply to a request that went to another upstream, with a key that is not the caller's."""

from typing import Final

from runfold.producers.adapters.portable.error_kinds import ErrorKind, error_kind
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.privacy.credentials import Credentials, without_keys
from runfold.producers.providers import OPENAI, PROVIDERS, provider_name
from runfold.producers.recording.request import OutgoingRequest
from runfold.schemas import Draft
from runfold.schemas.vocabulary import SCRIPTED_HEADER

Headers = list[tuple[str, str]]

_PASSED_ON: Final = frozenset(
    {"content-type", "retry-after", "retry-after-ms", "x-should-retry", "x-request-id", "request-id", SCRIPTED_HEADER}
)
"""Any other may tell of the key or its account."""
_OF_THE_KEY: Final = (ErrorKind.AUTHENTICATION, ErrorKind.PERMISSION)
_BAD_GATEWAY: Final = 502


class ForeignReply:
    """Takes whole frames or bodies, in the caller's form, so that no key lies across two."""

    def __init__(self, sent: OutgoingRequest, upstream: str) -> None:
        self._upstream, self._api, self._is_refused = upstream, str((sent.written or sent).route.api), False
        self._keys = Credentials(sent.headers.items())
        self._in_errors = Credentials(sent.headers.items(), with_placeholders=True)
        for each in (self._keys, self._in_errors):
            each.query(sent.query)

    def head(self, status: int, headers: Headers) -> tuple[int, Headers]:
        if self._is_refused:
            return _BAD_GATEWAY, [("content-type", "application/json"), ("x-should-retry", "false")]
        return status, [(name, self._in_errors.text(value)) for name, value in headers if name in _PASSED_ON]

    def masked(self, data: bytes) -> bytes:
        return self._keys.text(data.decode("latin-1")).encode("latin-1")

    def ending(self, rest: bytes, status: int, error: Draft | None) -> bytes:
        """Returns the reply's end. A caller that was told of a bad key would take it for its own."""
        if status < 400 and error is None:
            return self.masked(rest)
        said = (error and error.text) or ""
        if status >= 400 and (status in (401, 403) or error_kind(status, None, None, said) in _OF_THE_KEY):
            self._is_refused = True
            message = (
                f"runfold: The upstream {self._upstream} refused the key that runfold's settings have for it "
                f"(HTTP {status}). Your own key was not used."
            )
            provider = PROVIDERS.get(provider_name(self._api), OPENAI)
            return dump(provider.error_body(_BAD_GATEWAY, "upstream_key_refused", message)).encode()
        return without_keys(self._in_errors.text(rest.decode("latin-1"))).encode("latin-1")
