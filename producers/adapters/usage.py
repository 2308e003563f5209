"""Each API's token counts in one form: caches inside the input, reasoning inside the output."""

from typing import Any, Final

from runfold.producers.adapters.shapes import Json, count, dig, label, objects
from runfold.schemas import Usage, UsageShare

_MAX_ENTRIES: Final = 256
_OUTSIDE_ANTHROPIC_TOTALS: Final = ("compaction", "advisor_message")


def of_responses(response: Json) -> Usage:
    counts, tools = response.get("usage"), response.get("tool_usage")
    written = dig(counts, "input_tokens_details", "cache_write_tokens_details")
    return Usage(
        input_tokens=_at(counts, "input_tokens"),
        output_tokens=_at(counts, "output_tokens"),
        cached_input_tokens=_at(counts, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=_at(counts, "input_tokens_details", "cache_write_tokens"),
        reasoning_tokens=_at(counts, "output_tokens_details", "reasoning_tokens"),
        service_tier=label(response.get("service_tier")),
        units=_units(
            web_search_requests=dig(tools, "web_search", "num_requests"),
            image_input_tokens=dig(tools, "image_gen", "input_tokens"),
            image_output_tokens=dig(tools, "image_gen", "output_tokens"),
            cache_write_12h_tokens=dig(written, "ttl_12h_tokens"),
        ),
    )


def of_chat(chunk: Json) -> Usage:
    counts = chunk.get("usage") or dig(chunk, "x_groq", "usage")
    return Usage(
        input_tokens=_at(counts, "prompt_tokens"),
        output_tokens=_at(counts, "completion_tokens"),
        cached_input_tokens=_at(counts, "prompt_tokens_details", "cached_tokens"),
        cache_write_tokens=_at(counts, "prompt_tokens_details", "cache_write_tokens"),
        reasoning_tokens=_at(counts, "completion_tokens_details", "reasoning_tokens"),
        service_tier=label(chunk.get("service_tier")),
        units=_units(
            audio_input_tokens=dig(counts, "prompt_tokens_details", "audio_tokens"),
            audio_output_tokens=dig(counts, "completion_tokens_details", "audio_tokens"),
        ),
    )


def of_messages(counts: Json) -> Usage:
    steps = [step for step in objects(counts.get("iterations")) if step.get("type") in _OUTSIDE_ANTHROPIC_TOTALS]
    shares = [_share(step) for step in steps[:_MAX_ENTRIES]]
    everything = [_share(counts), *shares]
    return Usage(
        input_tokens=_plus(*(each.input_tokens for each in everything)),
        output_tokens=_plus(*(each.output_tokens for each in everything)),
        cached_input_tokens=_total(*(each.cached_input_tokens for each in everything)),
        cache_write_tokens=_total(*(each.cache_write_tokens for each in everything)),
        reasoning_tokens=_at(counts, "output_tokens_details", "thinking_tokens"),
        service_tier=label(counts.get("service_tier")),
        units=_units(
            web_search_requests=dig(counts, "server_tool_use", "web_search_requests"),
            web_fetch_requests=dig(counts, "server_tool_use", "web_fetch_requests"),
            cache_write_1h_tokens=dig(counts, "cache_creation", "ephemeral_1h_input_tokens"),
        ),
        shares=shares,
    )


def of_interactions(interaction: Json) -> Usage:
    counts = interaction.get("usage")
    grounding = objects(dig(counts, "grounding_tool_count"))[:_MAX_ENTRIES]
    return Usage(
        input_tokens=_plus(_at(counts, "total_input_tokens"), _at(counts, "total_tool_use_tokens")),
        output_tokens=_with_thoughts(counts, "total_output_tokens", "total_thought_tokens"),
        cached_input_tokens=_at(counts, "total_cached_tokens"),
        reasoning_tokens=_at(counts, "total_thought_tokens"),
        service_tier=label(interaction.get("service_tier")),
        units=_units(
            audio_seconds=dig(counts, "total_audio_seconds"),
            audio_video_seconds=dig(counts, "total_audio_video_seconds"),
            standby_seconds=dig(counts, "total_standby_seconds"),
            **{f"{label(tool.get('type')) or 'grounding'}_requests": tool.get("count") for tool in grounding},
        ),
    )


def of_generate_content(counts: Json) -> Usage:
    return Usage(
        input_tokens=_plus(_at(counts, "promptTokenCount"), _at(counts, "toolUsePromptTokenCount")),
        output_tokens=_with_thoughts(counts, "candidatesTokenCount", "thoughtsTokenCount"),
        cached_input_tokens=_at(counts, "cachedContentTokenCount"),
        reasoning_tokens=_at(counts, "thoughtsTokenCount"),
        service_tier=label(counts.get("serviceTier") or counts.get("trafficType")),
    )


def _share(counts: Json) -> UsageShare:
    read, written = _at(counts, "cache_read_input_tokens"), _at(counts, "cache_creation_input_tokens")
    return UsageShare(
        kind=label(counts.get("type")) or "message",
        model=label(counts.get("model")),
        input_tokens=_plus(_at(counts, "input_tokens"), read, written),
        output_tokens=_at(counts, "output_tokens"),
        cached_input_tokens=read,
        cache_write_tokens=written,
    )


def _at(counts: Any, *keys: str) -> int | None:
    return count(dig(counts, *keys))


def _plus(main: int | None, *additions: int | None) -> int | None:
    """Without the main count, the additions alone would pass for the whole."""
    return None if main is None else _total(main, *additions)


def _with_thoughts(counts: Any, output: str, thoughts: str) -> int | None:
    """Google leaves the output's count out when the model only thought."""
    if isinstance(counts, dict) and output not in counts:
        return _at(counts, thoughts) or None
    return _plus(_at(counts, output), _at(counts, thoughts))


def _total(*counts: int | None) -> int | None:
    reported = [each for each in counts if each is not None]
    return sum(reported) if reported else None


def _units(**counts: Any) -> dict[str, int]:
    return {name: number for name, value in counts.items() if (number := count(value))}
