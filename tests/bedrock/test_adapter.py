"""The Converse adapter, against botocore's service model and the scripted dialect."""

import copy
import json
import random

import botocore.session
import pytest

from runfold.producers.adapters import ReplyReader, route
from runfold.producers.adapters.bedrock_converse import SPEC, adapter
from runfold.producers.adapters.detect import detect_api
from runfold.producers.adapters.wire import eventstream
from runfold.producers.adapters.wire.streamed import frames_in
from runfold.schemas import Kind
from runfold.testing import Reply, ToolCall, Usage, WebSearch, render
from tests.producers.adapters.test_every_api import ODD_VALUES, assert_fit_to_store, slots
from tests.producers.adapters.wire import Call

MODEL = botocore.session.get_session().get_service_model("bedrock-runtime")
BUSY = Reply(["Hé", "llo"], reasoning="Hm", search=WebSearch("q"), tool_calls=[ToolCall("f", {"a": 1}, "c")])
EXCEPTIONS = [name for name, shape in MODEL.shape_for("ConverseStreamOutput").members.items() if "Exception" in name]
both_ways = pytest.mark.parametrize("streamed", [True, False])


def binary(events):
    headers = [{":event-type": name, ":message-type": "event"} for event in events for name in event]
    return b"".join(map(eventstream.wrap, headers, (json.dumps(*event.values()).encode() for event in events)))


def read(data, request=None):
    reader = ReplyReader(route("POST", "/model/m/converse"), request or {}, 200, None)
    return Call([*reader.feed(data), *reader.finish(True)])


def rendered(reply, streamed=True):
    return b"".join(render(reply, SPEC.api, streamed))


def delta(**delta):
    return {"contentBlockDelta": {"contentBlockIndex": 0, "delta": delta}}


def answer(streamed, text="a", stop="end_turn", **metadata):
    if streamed:
        return binary([delta(text=text), {"messageStop": {"stopReason": stop}}, {"metadata": metadata}])
    return json.dumps({"output": {"message": {"content": [{"text": text}]}}, "stopReason": stop} | metadata).encode()


@pytest.mark.parametrize(
    ("shape", "known"),
    [
        ("ConverseStreamOutput", adapter.EVENTS | set(EXCEPTIONS)),
        ("ConverseOutput", {"message"}),
        ("ContentBlock", adapter.BLOCKS),
        ("ContentBlockStart", adapter.STARTS),
        ("ContentBlockDelta", adapter.DELTAS),
        ("ReasoningContentBlock", adapter.REASONING_PARTS),
        ("ReasoningContentBlockDelta", adapter.REASONING_PARTS),
        ("StopReason", adapter.STOP_REASONS),
        ("ToolUseType", {adapter.SERVER_TOOL}),
    ],
)
def test_the_service_model_has_nothing_that_the_adapter_lacks(shape, known):
    found = MODEL.shape_for(shape)
    assert set(found.enum if found.type_name == "string" else found.members) <= set(known)


@both_ways
def test_each_stop_reason(streamed):
    assert {stop: read(answer(streamed, stop=stop)).ending for stop in [*adapter.STOP_REASONS, "novel"]} == {
        "end_turn": ("completed", None),
        "stop_sequence": ("completed", None),
        "tool_use": ("waiting_for_tool", "tool_requested"),
        "max_tokens": ("incomplete", "token_limit"),
        "model_context_window_exceeded": ("incomplete", "token_limit"),
        "content_filtered": ("incomplete", "content_filter"),
        "guardrail_intervened": ("incomplete", "content_filter"),
        "malformed_model_output": ("incomplete", "invalid_output"),
        "malformed_tool_use": ("incomplete", "invalid_arguments"),
        "novel": ("incomplete", "unknown_stop"),
    }


@both_ways
def test_a_reply_gives_each_fact_once(streamed):
    call = read(rendered(BUSY, streamed))
    assert (call.text, call.texts(Kind.REASONING), call.requests) == ("Héllo", ["Hm"], [("c", "f", {"a": 1})])
    assert [(tool.authority, tool.status) for tool in call.hosted.values()] == [("public_web", "completed")]
    assert [json.loads(each)["url"] for each in call.texts(Kind.CITATION)] == ["https://example.com/source"]
    assert (call.outcome.state, call.unknowns) == ("waiting_for_tool", [])
    assert detect_api(rendered(BUSY, streamed)) == SPEC.api


def test_a_stream_assembles_to_its_body():
    assert SPEC.conversation.assemble(frames_in(rendered(BUSY))) == json.loads(rendered(BUSY, False))
    pieces = binary([delta(reasoningContent={"redactedContent": piece}) for piece in ("YQ==", "Yg==")])
    (block,) = SPEC.conversation.assemble(frames_in(pieces))["output"]["message"]["content"]
    assert block == {"reasoningContent": {"redactedContent": "YWI="}}


def test_no_prefix_before_the_stop_reason_ends():
    data = b"".join(render(BUSY, SPEC.api)[:-1])
    assert [length for length in range(0, len(data), 7) if read(data[:length]).outcome] == []


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_an_exception_in_a_stream_fails_the_call(name):
    for frame in (eventstream.exception(name, "No"), binary([{name: {"message": "No"}}])):
        for data in (binary([delta(text="a")]) + frame, answer(True) + frame):
            call = read(data)
            assert (call.outcome.state, call.of(Kind.ERROR)[0].detail.error.type) == ("failed", name)


@both_ways
@pytest.mark.parametrize(
    ("actions", "state"), [(["ANONYMIZED"], "completed"), (["ANONYMIZED", "BLOCKED"], "incomplete"), ([], "incomplete")]
)
def test_a_guardrail_that_only_masked_is_no_block(streamed, actions, state):
    trace = {"guardrail": {"outputAssessments": {"g": [{"action": action} for action in actions]}}}
    call = read(answer(streamed, stop="guardrail_intervened", trace=trace))
    assert (call.outcome.state, call.outcome.refused) == (state, state != "completed")


@both_ways
def test_usage_and_structured_output(streamed):
    usage = {"inputTokens": 1, "outputTokens": 2, "cacheReadInputTokens": 30, "cacheWriteInputTokens": 400}
    usage["cacheDetails"] = [{"ttl": "1h", "inputTokens": 300}, {"ttl": "5m", "inputTokens": 100}]
    got = read(answer(streamed, usage=usage, serviceTier={"type": "flex"})).usages[-1]
    assert (got.input_tokens, got.cached_input_tokens, got.cache_write_tokens) == (431, 30, 400)
    assert (got.units, got.service_tier, got.certainty) == ({"cache_write_1h_tokens": 300}, "flex", "final")
    form = {"type": "json_schema", "structure": {"jsonSchema": {"schema": '{"required": ["a"]}'}}}
    asked = {"outputConfig": {"textFormat": form}}
    assert read(answer(streamed, '{"a":1}'), asked).texts(Kind.STRUCTURED_PAYLOAD) == ['{"a":1}']
    assert read(answer(streamed, '{"b":1}'), asked).ending == ("incomplete", "invalid_output")
    spent = rendered(Reply("a", usage=Usage(9, 5)), streamed)
    assert read(spent, {"inferenceConfig": {"maxTokens": 5}}).ending == ("incomplete", "token_limit")


@pytest.mark.parametrize(("stop", "requests"), [("tool_use", [("c", "f", {})]), ("max_tokens", [])])
def test_a_call_without_input_stands_only_before_a_good_stop(stop, requests):
    start = {"contentBlockStart": {"start": {"toolUse": {"toolUseId": "c", "name": "f"}}}}
    assert read(binary([start, {"contentBlockStop": {}}, {"messageStop": {"stopReason": stop}}])).requests == requests


def test_odd_shapes_give_drafts_that_are_fit_to_store():
    stream = [{each["type"].removeprefix("bedrock."): each["payload"]} for each in frames_in(rendered(BUSY))]
    for seed in range(400):
        dice = random.Random(seed)
        events = copy.deepcopy(stream) if seed % 3 else [json.loads(rendered(BUSY, False))]
        holder, key = dice.choice([slot for event in events for slot in slots(event)])
        holder[key] = copy.deepcopy(dice.choice(ODD_VALUES))
        assert_fit_to_store(read(binary(events) if seed % 3 else json.dumps(events[0]).encode()), seed)
