import pytest

from runfold.producers.adapters import ReplyReader, route
from runfold.schemas import Kind
from tests.producers.adapters.wire import (
    INTERACTIONS,
    interaction,
    interactions_stream,
    read,
    sse,
    step,
    text_body,
    text_stream,
)

CALL = {"type": "function_call", "id": "c1", "name": "f", "arguments": {}}


@pytest.mark.parametrize(
    ("status", "ending"),
    [
        ("requires_continuation", ("in_progress", "paused")),
        ("budget_exceeded", ("incomplete", "provider_limit")),
        ("cancelled", ("cancelled", "provider_cancelled")),
        ("failed", ("failed", "provider_error")),
        ("novel", ("incomplete", "unknown_stop")),
        ("in_progress", None),
    ],
)
def test_the_last_event_ends_the_stream_whatever_the_status(status, ending):
    assert read(INTERACTIONS, interactions_stream(final=interaction(status=status))).ending == ending


def test_a_status_update_is_no_terminal():
    assert read(INTERACTIONS, [{"event_type": "interaction.status_update", "status": "completed"}]).outcome is None


def test_the_earlier_schema():
    events = [
        {"event_type": "interaction.start", "interaction": {"id": "id_1"}},
        {"event_type": "content.start", "index": 0, "content": {"type": "text"}},
        {"event_type": "content.delta", "index": 0, "delta": {"type": "text", "text": "Hi"}},
        {"event_type": "content.start", "index": 1, "content": {"type": "function_call"}},
        {"event_type": "content.delta", "index": 1, "delta": CALL},
        {"event_type": "content.stop", "index": 1},
        {"event_type": "interaction.complete", "interaction": {"status": "requires_action"}},
    ]
    body = {"status": "requires_action", "outputs": [{"type": "text", "text": "Hi"}, CALL]}

    for call in (read(INTERACTIONS, events), read(INTERACTIONS, body)):
        assert (call.text, call.requests, call.unknowns) == ("Hi", [("c1", "f", {})], [])


@pytest.mark.parametrize("deltas", [[], [{"type": "arguments_delta", "arguments": '{"a":'}]])
def test_a_call_cut_by_the_token_limit_is_no_request(deltas):
    call = read(INTERACTIONS, interactions_stream(*step(0, CALL, *deltas), final=interaction(status="incomplete")))

    assert (call.ending, call.requests) == (("incomplete", "token_limit"), [])


def test_inputs_are_no_text_and_an_answered_call_is_no_request():
    question = {"type": "user_input", "content": [{"type": "text", "text": "Q"}]}

    call = read(INTERACTIONS, interaction(question, CALL, {"type": "function_result", "call_id": "c1"}))

    assert (call.ending, call.text, call.requests) == (("completed", None), "", [])


def test_steps_in_the_last_event_repeat_nothing():
    steps = [{"type": "novel"}, {"type": "url_context_call", "id": "h"}, *text_body(INTERACTIONS, "Hi")["steps"], CALL]
    events = [event for index, each in enumerate(steps) for event in step(index, each)]

    call = read(INTERACTIONS, interactions_stream(*events, final=interaction(*steps)))

    assert (call.text, len(call.requests), len(call.hosted), call.unknowns) == ("Hi", 1, 1, [("item", "novel")])


def test_a_resumed_stream_may_begin_inside_a_step():
    resume = ReplyReader(route("GET", "/v1/interactions/i", "stream=true&last_event_id=e"), None, 200, None)
    events = [*text_stream(INTERACTIONS, "lo")[2:-1], interactions_stream(final=text_body(INTERACTIONS, "Hello"))[-1]]

    call = read(INTERACTIONS, sse(events), using=resume)

    assert (call.texts(Kind.TEXT_DELTA), call.text, call.ending) == (["lo"], "Hello", ("completed", None))


def test_a_redelivered_event_is_dropped():
    events = [event | {"event_id": f"e{number}"} for number, event in enumerate(text_stream(INTERACTIONS, "a", "a"))]

    assert read(INTERACTIONS, events[:3] + events[2:]).text == "aa"


def test_the_request_says_who_runs_tool_search():
    body = interaction({"type": "tool_search_call", "id": "c1", "arguments": {"q": "x"}})
    client = {"tools": [{"type": "tool_search", "execution": "client"}]}

    assert read(INTERACTIONS, body, request=client).requests == [("c1", "tool_search", {"q": "x"})]
    assert list(read(INTERACTIONS, body).hosted) == ["c1"]


def test_thoughts_and_tool_prompts_are_added_to_the_totals():
    counts = {"input": 100, "cached": 60, "tool_use": 7, "output": 10, "thought": 20}

    call = read(INTERACTIONS, interaction(usage={f"total_{name}_tokens": n for name, n in counts.items()}))

    assert call.tokens == (107, 30, 60, 20)
