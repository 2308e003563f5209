"""The gateway's own errors, in the format of the provider that was called, so that its SDK raises them."""

import json
from typing import Any

from runfold.producers.adapters import route
from runfold.producers.adapters.registry import APIS
from runfold.producers.providers import OPENAI, PROVIDERS, provider_name
from runfold.schemas import RunfoldError


def provider_at(target: bytes) -> str:
    """Returns the provider whose format the caller of this path of the gateway expects."""
    upstream, _, path = target[1:2048].decode("latin-1").partition("?")[0].partition("/")
    api = route("POST", f"/{path}", "").api
    return provider_name(api) if api else upstream


class GatewayError(RunfoldError):
    """An error of the gateway's own. A status below 500 is one that no SDK retries, but for 408 and 429."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 408:
            return {"connection": "close"}
        if self.status == 429:
            return {"retry-after": "1"}
        return {"x-should-retry": "false"} if self.status < 500 else {}

    def _error(self, provider: str | None) -> dict[str, Any]:
        """Returns the error in that provider's format, or in OpenAI's for any other upstream."""
        if provider == "bedrock":
            return {"__type": self.code, "message": f"runfold: {self}"}
        return PROVIDERS.get(provider or "", OPENAI).error_body(self.status, self.code, f"runfold: {self}")

    def body(self, provider: str | None) -> bytes:
        return json.dumps(self._error(provider)).encode()

    def frame(self, api: str) -> bytes:
        """Returns the error as a frame, for a stream whose status has been sent."""
        event = APIS[api].error_event
        name, data = "event: error\n" * event.is_named, event.data(self._error(provider_name(api)), self.code)
        return f"{name}data: {json.dumps(data)}\n\n".encode()
