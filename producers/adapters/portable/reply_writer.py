"""`ReplyWriter`: how one API spells a reply that another API gave, whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Final, Literal

from runfold.producers.adapters.portable.parts import ToolCall
from runfold.producers.adapters.wire.shapes import Json
from runfold.schemas import Usage

End = Literal["done", "tools", "limit", "blocked"]

MADE_UP: Final = "runfold_"
"""In the id of a reply that the caller's provider never saw, after the API's own prefix."""


class ReplyWriter(ABC):
    """It holds the reply so far. A stream is `opening`, a `delta` for each piece of text, and `closing`.

    Its id ends with `source_id`, by which a request that names the reply is traced to it.
    """

    id_prefix: ClassVar[str]
    name_key: ClassVar[str | None] = None
    """The field of a frame that names its event, if events have names."""
    trailer: ClassVar[bytes] = b""
    """What follows the last frame of a stream that ended well."""
    has_refusals: ClassVar[bool] = False
    """A refusal has a field of its own. If not, it is text."""

    def __init__(self, request: Json, model: str, source_id: str) -> None:
        self.request, self.model, self.created = request, model, int(time.time())
        self.id, self.token = f"{self.id_prefix}{MADE_UP}{source_id}", secrets.token_hex(12)
        self.text = self.refusal = ""
        self.calls: list[ToolCall] = []
        self.usage: Usage | None = None
        self.end: End = "done"

    @abstractmethod
    def body(self) -> Json:
        """Returns the reply that has ended, as it is given unstreamed."""

    def opening(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def delta(self, text: str, *, is_first: bool) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self) -> Iterator[Json]:
        """Yields the frames that end the text, and give the tool calls, the stop and the usage."""

    def numbered(self, frame: Json) -> Json:
        """Returns the frame as it is sent, given that it is the next."""
        return frame

    def counts(self) -> tuple[int, int, int, int, int]:
        """Returns the tokens of input, cache reads, cache writes, output and reasoning. Totals hold their parts."""
        usage = self.usage or Usage()
        sent = (usage.input_tokens or 0, usage.cached_input_tokens or 0, usage.cache_write_tokens or 0)
        return *sent, usage.output_tokens or 0, usage.reasoning_tokens or 0
