"""The text of a run's events, kept apart from its facts: views show it, and state never depends on it."""

from collections.abc import Iterable

from runfold.schemas import Event, Kind
from runfold.schemas.text import joined

Piece = tuple[int, str, str | bytes | None]
"""An event's seq, kind and text. Text with lone surrogates is held as its WTF-8."""

Said = tuple[int, str, str | None]
"""An event's seq, kind and whole text."""


def pieces_of(events: Iterable[Event]) -> list[Piece]:
    """A citation counts even where its content was not captured."""
    return [
        (event.seq, event.kind, event.text if event.detail is None else event.detail.exact_text or event.text)
        for event in events
        if event.text is not None or event.kind == Kind.CITATION
    ]


def said_in(pieces: Iterable[Piece]) -> list[Said]:
    """The pieces of one stream in order, with each text that was split into parts whole again."""
    said: list[Said] = []
    parts: list[str] = []
    for seq, kind, stored in sorted(pieces, key=lambda piece: piece[0]):
        text = stored.decode("utf-8", "surrogatepass") if isinstance(stored, bytes) else stored
        if kind == Kind.PART:
            parts.append(text or "")
        else:
            said.append((seq, kind, joined([*parts, text or ""]) if parts else text))
            parts = []
    return said
