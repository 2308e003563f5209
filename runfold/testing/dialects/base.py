"""What every dialect provides, and the spelling that they share."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Final, Protocol, TypeAlias

from runfold.schemas import Api
from runfold.testing.script import AUTO, Reply, ToolCall

Json: TypeAlias = dict[str, Any]

CREATED_AT: Final = 1_767_225_600
"""2026-01-01, fixed so that a reply always renders to the same bytes."""


class Delta(dict[str, Any]):
    """An event with a piece of text, reasoning, refusal or arguments: what `Reply.delay` and `Reply.after` count."""


class ReceivedRequest(Protocol):
    """What a dialect reads of the request that it answers."""

    @property
    def json(self) -> Any: ...
    @property
    def model(self) -> str | None: ...
    @property
    def object_id(self) -> str | None: ...


class Dialect(ABC):
    """One reply in one API. A stream is `opening`, `content`, then `ending` or `failure`."""

    api: ClassVar[Api]
    path: ClassVar[re.Pattern[str]]
    """The end of the API's paths. It may have the groups `model` and `id`."""
    id_prefix: ClassVar[str]
    call_prefix: ClassVar[str] = "call_"
    request_id_header: ClassVar[str | None] = None
    stream_type: ClassVar[str] = "text/event-stream"
    trailer: ClassVar[bytes | None] = None
    """A last frame that is not JSON."""

    def __init__(self, reply: Reply, request: ReceivedRequest | None = None, serial: int = 1) -> None:
        self.reply, self.request, self.serial = reply, request, serial
        self.id = reply.id
        if reply.id == AUTO:
            self.id = (request and request.object_id) or f"{self.id_prefix}{serial}"
        self.model = reply.model or (request and request.model) or "scripted-model"
        self.text_deltas, self.reasoning_deltas = _deltas(reply.text), _deltas(reply.reasoning)
        self.text, self.reasoning = "".join(self.text_deltas), "".join(self.reasoning_deltas)

    @property
    def continuation_token(self) -> str:
        """Returns a token that is new for each reply, because Google's SDK stops at one that it has sent."""
        return base64.b64encode(b"go-on %d" % self.serial).decode()

    @abstractmethod
    def body(self) -> Json:
        """Returns the whole reply, not streamed."""

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def content(self) -> Iterator[Json]: ...

    @abstractmethod
    def ending(self) -> list[Json]: ...

    @abstractmethod
    def failure(self, message: str) -> list[Json]:
        """Returns the events that end a stream in an error."""

    @abstractmethod
    def unknown_event(self) -> Json: ...

    @abstractmethod
    def frame(self, event: Json, position: int) -> bytes: ...

    @staticmethod
    @abstractmethod
    def error_body(status: int, message: str) -> Json: ...

    @staticmethod
    def error_headers(status: int) -> dict[str, str]:
        return {}

    def failed_body(self, message: str) -> Json:
        """Returns a failure that is not streamed, and yet has status 200."""
        return self.error_body(500, message)

    @staticmethod
    def with_cursors(frames: list[bytes]) -> list[bytes]:
        """Returns the frames as a background job streams them, each with a cursor to resume from."""
        return frames

    @staticmethod  # noqa: B027
    def add_code_execution(body: Json, code: str, printed: str) -> None:
        """Puts a run of the provider's code tool at the start of a whole reply, if the API has such a tool."""

    def call_id(self, index: int, key: str = "id") -> Json:
        """Returns the id field of a tool call, or no field."""
        given = self.reply.tool_calls[index].id
        if given is None:
            return {}
        return {key: f"{self.call_prefix}{self.serial}_{index}" if given == AUTO else given}


def _deltas(text: str | Sequence[str]) -> Sequence[str]:
    if isinstance(text, str):
        return [text] if text else []
    return text


def encode(value: Json) -> bytes:
    # A lone surrogate has no UTF-8 form, and its backslash form is the JSON escape that providers send.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")


def named_frame(name: str, event: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), encode(event))


def arguments_text(call: ToolCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(dict(call.arguments))


def arguments_value(call: ToolCall) -> Any:
    """Returns a call's arguments for a field that holds an object. Text that does not parse stays text."""
    try:
        return json.loads(arguments_text(call))
    except ValueError:
        return call.arguments


def halves(text: str) -> list[str]:
    """Splits arguments in two, since they stream in fragments that are no JSON on their own."""
    middle = len(text) // 2
    return [half for half in (text[:middle], text[middle:]) if half]
