"""What the loop returns: the conversation's state, and the text of its last reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runfold.producers.adapters import ReplyReader, Route
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json
from runfold.schemas import Api, Kind, Purpose
from runfold.schemas.text import joined
from runfold.workflows.results import ToolResult


@dataclass(frozen=True, kw_only=True)
class Outcome:
    state: str
    """In the words of a run's state."""
    reason: str | None
    text: str
    """Of the model's last turn."""
    output: Any = None
    """The structured output, if the request asked for one, the model finished it and it fits the schema."""
    results: list[ToolResult] = field(default_factory=list)
    """Of the tools that this call of the loop ran, in the order that the model asked for them."""
    waiting_on: ToolResult | None = None
    """The result for which the run waits. It names the approval or the operation."""
    answer_id: str | None = None
    """Of the reply that gave `text`, and the same in every entry: a key for the write that delivers it.

    None without text, or if the reply broke off.
    """
    is_repeat: bool = False
    """The model was not called, and an earlier entry has had this text. That one may have failed to deliver it."""
    reply: Any = field(default=None, repr=False)
    """The SDK's last reply, or the JSON body that a stream adds up to. None if the loop got no whole reply itself."""
    conversation: list[Any] = field(default_factory=list, repr=False)
    """In the API's own form, with the last reply. Where the provider holds the state, only the part seen here."""


def texts_of(api: Api, bodies: Sequence[Json]) -> tuple[str, str | None]:
    """Returns all the text of the replies, and what follows the last hosted tool call, if there is one."""
    pieces: list[str] = []
    answer_start: int | None = None
    for body in bodies:
        reader, start = ReplyReader(Route(api, Purpose.CREATE), {}, 200, "application/json"), len(pieces)
        for draft in [*reader.feed(dump(body).encode()), *reader.finish(True)]:
            if draft.kind == Kind.TEXT_SNAPSHOT:
                pieces[start:], answer_start = [draft.text or ""], answer_start and min(start, answer_start)
            elif draft.kind == Kind.TEXT_DELTA:
                pieces.append(draft.text or "")
            elif draft.kind == Kind.HOSTED_TOOL or (draft.kind == Kind.TOOL_RESULT and len(pieces) == start):
                answer_start = len(pieces)
    return joined(pieces), None if answer_start is None else joined(pieces[answer_start:])
