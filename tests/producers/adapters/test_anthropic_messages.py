import json

import pytest

from runfold.schemas import Kind
from tests.producers.adapters.wire import MESSAGES, block, message, messages_stream, read, text_block, tool_block

TOOL_USE = {"type": "tool_use", "id": "c0", "name": "f", "input": {}}


@pytest.mark.parametrize(
    ("stop", "ending"),
    [
        ("pause_turn", ("in_progress", "paused")),
        ("refusal", ("incomplete", "refusal")),
        ("schema_enforcement_failed", ("incomplete", "invalid_output")),
        ("novel", ("incomplete", "unknown_stop")),
        (None, ("incomplete", "unknown_stop")),
    ],
)
def test_stop_reasons(stop, ending):
    call = read(MESSAGES, messages_stream(*text_block(0, "a"), stop=stop))

    assert (call.ending, call.outcome.refused, call.outcome.provider_status) == (ending, stop == "refusal", stop)


@pytest.mark.parametrize(
    "reply",
    [
        messages_stream(*tool_block(0, '{"a":'), stop="max_tokens"),
        messages_stream(*tool_block(0, ""), stop="max_tokens"),
        messages_stream(*tool_block(0, "{}")[:-1], stop="max_tokens"),
        message(TOOL_USE | {"input": {"a": 1}}, stop="max_tokens"),
    ],
)
def test_a_call_cut_by_the_token_limit_is_no_request(reply):
    call = read(MESSAGES, reply)

    assert (call.ending, call.requests, len(call.fragments)) == (("incomplete", "token_limit"), [], 1)


def test_calls_without_input_are_requests_in_order():
    call = read(MESSAGES, messages_stream(*tool_block(0, ""), *tool_block(1, "{}"), *tool_block(2), stop="tool_use"))

    assert call.requests == [("c0", "f", {}), ("c1", "f", {}), ("c2", "f", {})]


def test_message_start_may_hold_the_whole_message():
    events = [{"type": "message_start", "message": message(TOOL_USE, stop="tool_use")}, {"type": "message_stop"}]

    assert read(MESSAGES, events).requests == [("c0", "f", {})]


@pytest.mark.parametrize("retracted", [text_block(1, "x", "y", incomplete=True), tool_block(1, '{"', incomplete=True)])
def test_a_fallback_replaces_a_retracted_block(retracted):
    fallback = block(1, {"type": "fallback", "to": {"model": "other"}})

    call = read(MESSAGES, messages_stream(*text_block(0, "a"), *retracted, *fallback, *text_block(2, "b")))

    assert (call.ending, call.text, call.outcome.model, call.requests) == (("completed", None), "ab", "other", [])


def test_a_message_may_be_opened_twice_before_its_first_block():
    whole = messages_stream(*text_block(0, "a"))

    assert read(MESSAGES, whole[:1] + whole).ending == ("completed", None)


def test_a_result_settles_its_hosted_call():
    failure = {"type": "web_fetch_tool_result_error", "error_code": "unavailable"}
    result = block(1, {"type": "web_fetch_tool_result", "tool_use_id": "c0", "content": failure})

    call = read(
        MESSAGES, messages_stream(*tool_block(0, '{"url":"u"}', type="server_tool_use", name="web_fetch"), *result)
    )

    assert (call.hosted["c0"].status, json.loads(call.texts(Kind.HOSTED_TOOL)[-1])) == ("failed", {"url": "u"})
    assert [(d.detail.tool.call_id, d.detail.tool.is_error) for d in call.of(Kind.TOOL_RESULT)] == [("c0", True)]
    assert (call.ending, call.requests) == (("completed", None), [])


def test_unknown_blocks_and_deltas_count_once_each():
    novel = {"type": "novel_delta"}
    events = [*block(0, {"type": "novel"}, novel, novel), *block(1, {"type": "text", "text": "a"}, novel, novel)]

    assert read(MESSAGES, messages_stream(*events)).unknowns == [("item", "novel"), ("delta", "novel_delta")]


def test_caches_and_compaction_are_added_to_the_totals():
    counts = {"input_tokens": 10, "cache_read_input_tokens": 200, "cache_creation_input_tokens": 30, "output_tokens": 5}
    steps = [{"type": "compaction", "input_tokens": 1000, "output_tokens": 70}, counts | {"type": "message"}]

    call = read(MESSAGES, message(usage=counts | {"iterations": steps}))

    assert (call.tokens, call.usages[-1].cache_write_tokens) == ((1240, 75, 200, None), 30)
    assert [(share.kind, share.input_tokens) for share in call.usages[-1].shares] == [("compaction", 1000)]


def test_usage_of_a_cut_stream_is_partial():
    assert [usage.certainty for usage in read(MESSAGES, messages_stream()[:1]).usages] == ["partial"]
