"""What a test asks the provider to answer, in terms that belong to no one API."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any, Final, Literal, TypeAlias

AUTO: Final = "<auto>"
"""Stands for an id that the provider makes up, since `None` asks for no id at all."""

UNKNOWN_TYPE: Final = "not_invented_yet"
"""The type of the event or item that `Reply(unknown=...)` adds."""


class Stop(StrEnum):
    """Reasons to stop that each API spells in its own way."""

    TOKEN_LIMIT = "token_limit"
    PAUSE = "pause"


@dataclass(frozen=True)
class ToolCall:
    """A request that the application run a function. Arguments given as a string are sent as they are."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = AUTO


@dataclass(frozen=True)
class WebSearch:
    """A search that the provider runs itself. The reply's whole text cites its one result."""

    query: str
    url: str = "https://example.com/source"
    title: str = "Example source"


@dataclass(frozen=True)
class Usage:
    """Tokens as the ledger counts them: `input` includes `cached`, and `output` includes `reasoning`."""

    input: int = 10
    output: int = 5
    cached: int = 0
    reasoning: int = 0

    def __post_init__(self) -> None:
        if self.cached > self.input or self.reasoning > self.output:
            raise ValueError(f"{self}: input includes cached and output includes reasoning, so neither can be less.")


class Stall:
    """A place where a reply stops until the test releases it, or the provider closes."""

    def __init__(self) -> None:
        self._reached = threading.Event()
        self._released = threading.Event()

    def wait(self, timeout: float = 10) -> None:
        """Blocks until a reply has got this far."""
        if not self._reached.wait(timeout):
            raise TimeoutError(f"No reply reached the stall within {timeout} s. Was the request sent?")

    def release(self) -> None:
        """Lets the reply go on, and any later one pass."""
        self._released.set()

    def hold(self) -> None:
        """Announces that a reply has arrived, and blocks until released. The provider calls it."""
        self._reached.set()
        self._released.wait()


@dataclass(frozen=True)
class Reply:
    """A model's turn, rendered to whichever API and mode the request asks for."""

    text: str | Sequence[str] = ()
    """One delta, or a list of them. Likewise `reasoning`."""
    _: KW_ONLY
    reasoning: str | Sequence[str] = ()
    signature: str = "c2NyaXB0ZWQtc2lnbmF0dXJl"
    """Signs the reasoning. Gemini's SDK wants base64."""
    tool_calls: Sequence[ToolCall] = ()
    search: WebSearch | None = None
    refusal: str | None = None
    stop: Stop | str | None = None
    """Any other string is sent as the API's own stop reason. By default the turn ends well."""
    usage: Usage | None = Usage()
    id: str | None = AUTO
    model: str | None = None
    """By default, the model that was asked for."""

    cut: bool = False
    """End the body cleanly, without the terminal event."""
    drop: bool = False
    """Break the connection instead of sending the terminal event."""
    error: str | None = None
    """End with an error of this message, inside a reply whose status is 200."""
    stall: Stall | None = None
    after: int | None = None
    """How many deltas precede the four faults above and an unknown event. By default all content does."""
    unknown: Literal["event", "item"] | None = None
    delay: float = 0
    """Seconds before each delta."""
    gzip: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.unknown not in (None, "event", "item"):
            raise ValueError(f"unknown is 'event' or 'item', not {self.unknown!r}.")
        if self.cut + self.drop + (self.error is not None) > 1:
            raise ValueError("A reply ends in one way: choose one of cut, drop and error.")
        if self.after is not None and self.after < 0:
            raise ValueError(f"after counts deltas, so it cannot be {self.after}.")


@dataclass(frozen=True)
class HttpError:
    """An error status, with a body in the format of the provider that was called."""

    status: int
    message: str = "Scripted error."
    _: KW_ONLY
    retry_after: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    """Exact bytes. Among chunks, a `Stall` or a number of seconds holds up what follows.

    The status line leaves with the first bytes, so a leading wait holds that up too.
    """

    body: bytes | Sequence[bytes | Stall | float]
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    drop: bool = False
    """Break the connection after the last chunk. With no bytes at all, not even a status line is sent."""
    gzip: bool = False


@dataclass(frozen=True)
class Embeddings:
    """Vectors, in the format of the embeddings API that was called. `tokens` is of all the inputs together."""

    vectors: Sequence[Sequence[float]] = ((0.25, -0.5),)
    _: KW_ONLY
    tokens: int | None = 10
    gzip: bool = False


BatchItem: TypeAlias = Reply | Embeddings | HttpError | Literal["expired", "cancelled", "missing"]


@dataclass
class Batch:
    """Answers a request that creates a batch. The provider then serves its polls, its cancel and its results."""

    items: Mapping[str, BatchItem] | Sequence[tuple[str, BatchItem]]
    """By custom id. Pairs may repeat an id."""
    _: KW_ONLY
    ending: Literal["failed", "expired", "cancelled"] | None = None
    """How OpenAI or Gemini ends it. By default it ends well, whatever its items did."""
    held: bool = False
    """It runs until the test sets this to False. By default the first poll finds it ended."""
    download: Callable[[bytes], Raw] | None = None
    """Given a file of results, returns what is sent instead, such as half of it."""


Answer: TypeAlias = Reply | Embeddings | HttpError | Raw | Batch
