"""The rules that hold for all five APIs."""

import copy
import json
import random

import msgspec
import pytest

from runfold.producers.adapters import registry
from runfold.schemas import Detail, Kind
from tests.apis import SDK_APIS
from tests.producers.adapters.wire import (
    CHAT,
    GENERATE,
    GOOD_STATES,
    INTERACTIONS,
    MESSAGES,
    RESPONSES,
    busy_stream,
    read,
    sse,
    text_body,
    text_stream,
)

pytestmark = pytest.mark.parametrize("api", SDK_APIS)

ODD_VALUES = [None, True, -1, 2**70, 1.5, "", "\ud800" * 999, "text", "error", [], [None], [{}], {}, {"type": []}]
ASKS_FOR_JSON = {
    RESPONSES: {"text": {"format": {"type": "json_schema"}}},
    CHAT: {"response_format": {"type": "json_object"}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema"}}},
    INTERACTIONS: {"response_format": {"type": "text", "mime_type": "application/json"}},
    GENERATE: {"generationConfig": {"responseMimeType": "application/json"}},
}


def test_a_stream_gives_each_fact_once(api):
    call = read(api, busy_stream(api))

    assert call.ending == ("waiting_for_tool", "tool_requested")
    assert (call.outcome.object_id, call.outcome.model) == ("id_1", "m")
    assert (call.text, call.texts(Kind.REASONING), call.requests) == ("Héllo", ["Hm"], [("c3", "f", {"a": 1})])
    assert [tool.authority for tool in call.hosted.values()] == ([] if api is CHAT else ["public_web"])
    (citation,) = map(json.loads, call.texts(Kind.CITATION))
    assert [citation[key] for key in ("url", "title", "start", "end")] == ["https://example.org/", "T", 0, 5]
    assert (call.tokens, call.usages[-1].certainty, call.unknowns) == ((9, 2, None, None), "final", [])


def test_no_prefix_of_a_finished_stream_ends_well(api):
    data = sse(busy_stream(api)).rstrip()
    for length in range(len(data)):
        call = read(api, data[:length])

        assert (call.outcome, call.unknowns) == (None, []), length


def test_a_plain_delta_is_one_bare_draft(api):
    events = text_stream(api, "a", "b", "c")
    extra = len(read(api, text_stream(api, *"abcdefgh")).drafts) - len(read(api, events).drafts)

    assert extra == 5
    assert all(draft.detail is None and draft.raw for draft in read(api, events).of(Kind.TEXT_DELTA)[1:])


def test_awkward_text_comes_out_exactly(api):
    call = read(api, text_stream(api, "a\0\u2028\x85", "b\ud83d", "\ude00", "\udc00c\ud83d", "d", "\ud83d"), size=1)

    assert call.texts(Kind.TEXT_DELTA) == ["a\0\u2028\x85", "b", "😀", "\udc00c", "\ud83dd", "\ud83d"]
    assert call.ending == ("completed", None)


def test_an_error_inside_a_good_status_fails_the_call(api):
    error = {"error": {"message": "Busy", "code": "overloaded"}}
    tag = {RESPONSES: {"type": "error"}, MESSAGES: {"type": "error"}, INTERACTIONS: {"event_type": "error"}}
    *start, end = text_stream(api, "a")

    for events in ([*start, error | tag.get(api, {}), end], [*start, end, error | tag.get(api, {})]):
        call = read(api, events)

        assert (call.ending, call.text) == (("failed", "provider_error"), "a")
        assert [(draft.text, draft.detail.error.code) for draft in call.of(Kind.ERROR)] == [("Busy", "overloaded")]


def test_heartbeats_mean_nothing(api):
    first, *rest = text_stream(api, "a")

    call = read(api, [first, {"type": "ping"}, {"type": "keepalive"}, *rest, "[DONE]"])

    assert (call.ending, call.unknowns) == (("completed", None), [])


def test_an_unknown_event_is_flagged_and_is_no_gap(api):
    first, *rest = text_stream(api, "a")

    call = read(api, [first, {"type": "novel"}, *rest])

    assert (call.ending, call.text, call.unknowns) == (("completed", None), "a", [("event", "novel")])


@pytest.mark.parametrize("damage", [(b'"LOST"', b"7"), (b'"LOST"', b'"LO'), (b'"LOST"', b'"\xff"')])
def test_a_malformed_frame_is_a_gap_and_reading_goes_on(api, damage):
    call = read(api, sse(text_stream(api, "a", "LOST", "b")).replace(*damage))

    assert (call.ending, call.text) == (("incomplete", "gap"), "ab")
    assert [category for category, _ in call.unknowns] == ["frame"]


def test_a_missing_id_does_not_matter(api):
    call = read(api, sse(text_stream(api, "a", "b")).replace(b'"id_1"', b"null"))

    assert (call.ending, call.text, call.outcome.object_id) == (("completed", None), "ab", None)


def test_a_reported_zero_differs_from_no_usage(api):
    zeros = sse(text_stream(api, "a")).replace(b'okens": 9', b'okens": 0').replace(b'Count": 9', b'Count": 0')

    assert read(api, zeros).tokens == (0, 2, None, None)
    assert read(api, text_body(api, "a")).usages == []


def test_json_output_is_a_payload_only_if_asked_for_and_valid(api):
    asked = ASKS_FOR_JSON[api]

    assert read(api, text_stream(api, '{"a"', ":1}"), request=asked).texts(Kind.STRUCTURED_PAYLOAD) == ['{"a":1}']
    assert read(api, text_stream(api, '{"a"', ":1}")).texts(Kind.STRUCTURED_PAYLOAD) == []
    assert read(api, text_stream(api, '{"a"'), request=asked).ending == ("incomplete", "invalid_output")
    assert read(api, busy_stream(api), request=asked).outcome.state == "waiting_for_tool"


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from slots(value[key])


def mutants(api, how_many):
    for seed in range(how_many):
        dice = random.Random(seed)
        events = copy.deepcopy(busy_stream(api) if seed % 4 else [text_body(api, "a")])
        for _ in range(dice.randint(1, 3)):
            if places := [slot for event in events for slot in slots(event)]:
                holder, key = dice.choice(places)
                holder[key] = copy.deepcopy(dice.choice(ODD_VALUES))
        if seed % 5 == 0:
            events.insert(dice.randrange(len(events)), dice.choice(events))
        yield seed, sse(events) if seed % 4 else json.dumps(events[0]).encode()


def assert_fit_to_store(call, seed):
    assert ("frame", "adapter_error") not in call.unknowns, (seed, call.texts(Kind.UNKNOWN))
    for draft in call.drafts:
        assert draft.text is None or type(draft.text) is str, seed
        if draft.detail is not None:
            # MessagePack refuses lone surrogates and huge integers, and decoding checks every field's type.
            packed = msgspec.msgpack.encode(draft.detail)
            assert msgspec.msgpack.decode(packed, type=Detail) == draft.detail, seed
            assert len(packed) < 4096, seed
    if call.outcome is not None and call.outcome.state in GOOD_STATES:
        before_end = call.drafts[: call.drafts.index(call.of(Kind.TERMINAL)[0])]
        assert not any(d.kind == Kind.UNKNOWN and d.detail.unknown.category == "frame" for d in before_end), seed


def test_odd_shapes_give_drafts_that_are_fit_to_store(api):
    for seed, data in mutants(api, 600):
        assert_fit_to_store(read(api, data), seed)


def test_damaged_bytes_give_the_same_drafts_under_any_chunking(api):
    for seed in range(150):
        dice = random.Random(seed)
        data = bytearray(sse(busy_stream(api)) if seed % 3 else json.dumps(busy_stream(api)).encode())
        for _ in range(dice.randint(1, 6)):
            at = dice.randrange(len(data))
            data[at : at + dice.randint(0, 9)] = bytes(dice.choices(b'\r\n\r\n"\\{}[]:,\xff\0a', k=dice.randint(0, 4)))

        call = read(api, bytes(data))

        assert_fit_to_store(call, seed)
        assert read(api, bytes(data), size=dice.randint(1, 200)).drafts == call.drafts, seed


def test_a_fault_in_an_adapter_costs_only_the_proof(api, monkeypatch):
    monkeypatch.setattr(registry.APIS[api].adapter, "body", lambda self, body: 1 / 0)

    call = read(api, text_body(api, "a"))

    assert (call.ending, call.unknowns) == (("incomplete", "gap"), [("frame", "adapter_error")])
