"""A request as the provider received it, and what it asks for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from runfold.schemas import Api
from runfold.testing.dialects import DIALECTS


@dataclass(frozen=True)
class Request:
    """A request as the provider received it. Header names are in lower case."""

    method: str
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    body: bytes
    is_socket_call: bool = False
    """It is a `response.create` on a WebSocket."""

    @cached_property
    def json(self) -> Any:
        """Returns the parsed body, or `None` if it is not JSON."""
        try:
            return json.loads(self.body)
        except ValueError:
            return None

    @property
    def api(self) -> Api | None:
        """Returns the API that the path belongs to, after any prefix."""
        return next((dialect.api for dialect in DIALECTS.values() if dialect.path.search(self.path)), None)

    @property
    def streamed(self) -> bool:
        return (
            self.is_socket_call
            or self._field("stream") is True
            or self.query.get("stream") == "true"
            or self.path.endswith((":streamGenerateContent", ":streamRawPredict", "/invoke-with-response-stream"))
            or self.path.endswith("/converse-stream")
        )

    @property
    def model(self) -> str | None:
        return unquote(self._from_path("model") or "") or self._field("model")

    @property
    def object_id(self) -> str | None:
        """Returns the response or interaction that a poll, resume or cancel names."""
        return self._from_path("id")

    def _field(self, name: str) -> Any:
        return self.json.get(name) if isinstance(self.json, dict) else None

    def _from_path(self, name: str) -> str | None:
        match = DIALECTS[self.api].path.search(self.path) if self.api else None
        return match.groupdict().get(name) if match else None
