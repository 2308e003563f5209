"""What the APIs share in putting a streamed reply back together."""

import contextlib
from typing import Any

from runfold.producers.adapters.wire.framing import Form, Framer
from runfold.producers.adapters.wire.json_text import JsonError, parse_json, parse_text
from runfold.producers.adapters.wire.shapes import Json
from runfold.schemas.text import joined


def frames_in(raw: bytes) -> list[Json]:
    """Returns the JSON objects of a reply's frames. The adapter has judged the rest, such as `[DONE]` or a cut."""
    framer, found = Framer(), []
    for form, _, name, data in [*framer.feed(raw), *framer.finish()]:
        with contextlib.suppress(JsonError):
            if form in (Form.EVENT, Form.BODY, Form.UNENDED_EVENT) and isinstance(value := parse_json(data), dict):
                found.append(value if "type" in value or "event_type" in value or not name else value | {"": name})
    return found


def name_of(frame: Json, key: str = "type") -> Any:
    """Returns a frame's type. Some servers give it only as the name of the server-sent event."""
    return frame.get(key) or frame.get("")


class Pieces(list[str]):
    """A string that is still growing. Joining once keeps the work linear."""


def extend(target: Json, field: str, piece: Any) -> None:
    """Adds a piece to a string field. `finished` joins the pieces."""
    if not isinstance(piece, str):
        return
    if not isinstance(held := target.get(field), Pieces):
        held = target[field] = Pieces([held] if isinstance(held, str) else [])
    held.append(piece)


def finished(value: Any) -> Any:
    """Returns a value with every string in it joined."""
    if isinstance(value, Pieces):
        return joined(value)
    if isinstance(value, dict):
        return {name: finished(each) for name, each in value.items() if name}
    return [finished(each) for each in value] if isinstance(value, list) else value


def parsed_or(pieces: list[str], otherwise: Any) -> Any:
    """Returns the JSON that the pieces spell, if they spell any."""
    try:
        return parse_text(joined(pieces))
    except JsonError:
        return otherwise


def stated(value: Any) -> Json:
    """Returns the fields of an object that are not null."""
    return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else {}
