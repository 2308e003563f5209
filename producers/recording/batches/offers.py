"""The model calls inside a request that creates a batch."""

from collections.abc import Mapping
from typing import Any, Final

from runfold.producers.adapters.registry import APIS
from runfold.producers.adapters.wire.shapes import objects
from runfold.producers.recording.offered_tools import OfferedTool, offers_in

_TAKE_NO_TOOLS: Final = ("/embeddings", "/moderations", "/v1/completions", "/images/generations", "/images/edits")


def offers_in_batch(body: Mapping[str, Any]) -> list[OfferedTool] | None:
    """Returns the tools that a batch's calls offer, or None if the calls cannot be read, as in a file, a bucket or a
    table.
    """
    if isinstance(endpoint := body.get("endpoint"), str):  # OpenAI's.
        return [] if endpoint.endswith(_TAKE_NO_TOOLS) else None
    for spec in reversed(APIS.values()):  # Gemini's form is the more specific, so it goes before Anthropic's.
        if (calls := spec.batch_calls(body)) is not None:
            if len(objects(calls)) < len(calls):
                return None
            return list(dict.fromkeys(offer for call in calls for offer in offers_in(spec.api, call)))
    return None
