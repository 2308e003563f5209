"""Puts a stream of Interactions events back together as the interaction."""

from collections.abc import Iterator, Sequence
from typing import Any

from runfold.producers.adapters.gemini_interactions.adapter import CALLS, CONTENTS, EARLIER_EVENTS, RESULTS
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json, count, objects
from runfold.producers.adapters.wire.streamed import extend, finished, name_of, parsed_or, stated


def assemble(frames: Sequence[Json]) -> Json:
    interaction: Json = {}
    steps: list[Json] = []
    by_index: dict[int, Json] = {}
    for frame in _without_repeats(frames):
        kind, index = str(name_of(frame, "event_type")), count(frame.get("index")) or 0
        match EARLIER_EVENTS.get(kind, kind):
            case "interaction.created" | "interaction.completed":
                interaction |= stated(frame.get("interaction"))
            case "step.start":
                by_index[index] = stated(frame.get("step") or frame.get("content"))
                steps.append(by_index[index])
            case "step.delta" if index in by_index:
                _apply(by_index[index], stated(frame.get("delta")))
    for step in steps:
        if pieces := step.pop("streamed_arguments", None):
            step["arguments"] = parsed_or(pieces, step.get("arguments", {}))
        if step.get("signature") == "":  # A start holds its place, and a body leaves out one that never came.
            del step["signature"]
    given = objects(interaction.get("steps") or interaction.get("outputs"))
    return interaction if len(given) >= len(steps) else interaction | {"steps": finished(steps)}


def _without_repeats(frames: Sequence[Json]) -> Iterator[Json]:
    seen: set[str] = set()
    for frame in frames:
        if frame.get("event_id"):
            if (whole := dump(frame)) in seen:
                continue
            seen.add(whole)
        yield frame


def _apply(step: Json, delta: Json) -> None:
    kind = str(delta.get("type"))
    if kind in CONTENTS and step.get("type") == kind:  # In the earlier schema a content is an output of its own.
        _extend_content(step, delta)
    elif kind in CONTENTS:
        _add_content(step.setdefault("summary" if step.get("type") == "thought" else "content", []), delta)
    elif kind == "thought_summary" and delta.get("content"):
        _add_content(step.setdefault("summary", []), stated(delta["content"]))
    elif kind == "thought_signature":
        step["signature"] = delta.get("signature") or step.get("signature", "")
    elif kind == "arguments_delta":
        extend(step, "streamed_arguments", delta.get("arguments"))
    elif "_annotation" in kind:
        annotated = kind.partition("_")[0]
        contents = (each for each in reversed([step, *objects(step.get("content"))]) if each.get("type") == annotated)
        if content := next(contents, None):
            content["annotations"] = objects(content.get("annotations")) + objects(delta.get("annotations"))
    elif kind in CALLS or kind in RESULTS:
        step |= delta


def _add_content(contents: list[Any], delta: Json) -> None:
    if contents and contents[-1].get("type") == delta.get("type") == "text":
        _extend_content(contents[-1], delta)
    else:
        contents.append(delta)


def _extend_content(content: Json, delta: Json) -> None:
    for name, value in delta.items():
        if name == "text":
            extend(content, name, value)
        else:
            content[name] = objects(content.get(name)) + objects(value) if name == "annotations" else value
