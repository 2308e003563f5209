"""Puts a stream of Responses events back together as the response."""

from collections.abc import Sequence

from runfold.producers.adapters.wire.shapes import Json, count
from runfold.producers.adapters.wire.streamed import name_of


def assemble(frames: Sequence[Json]) -> Json:
    """Returns the terminal event's response. Some servers leave its output empty, and send the items only once."""
    response: Json = {}
    done: dict[int, Json] = {}
    for frame in frames:
        if isinstance(frame.get("response"), dict):
            response = frame["response"]
        elif name_of(frame) == "response.output_item.done" and isinstance(frame.get("item"), dict):
            index = count(frame.get("output_index"))
            done[len(done) if index is None else index] = frame["item"]
    return response if response.get("output") else response | {"output": [done[index] for index in sorted(done)]}
