"""How replies end on the servers that imitate an API, route to one, or stand in front of one."""

import json

import pytest

from runfold.producers.adapters.bedrock_guardrails import ACTION, TRACE
from runfold.producers.adapters.draft_writer import MAX_VOIDED
from runfold.schemas import Kind
from tests.apis import SDK_APIS
from tests.producers.adapters.wire import (
    CHAT,
    GENERATE,
    INTERACTIONS,
    MESSAGES,
    RESPONSES,
    candidate,
    chat_call,
    chunk,
    message,
    messages_stream,
    read,
    response,
    responses_event,
    said,
    text_block,
    text_body,
    text_stream,
)

every_api = pytest.mark.parametrize("api", SDK_APIS)
COMPLETED, WAITING, FAILED = ("completed", None), ("waiting_for_tool", "tool_requested"), ("failed", "provider_error")
CUT, LIMIT, FILTERED, UNNAMED = (
    ("incomplete", reason) for reason in ("stream_cut", "token_limit", "content_filter", "unknown_stop")
)
INTERVENED = {ACTION: "INTERVENED"}


def finish(word, **beside):
    return chunk() | {"choices": [{"index": 0, "delta": {}, "finish_reason": word} | beside]}


def trace(*actions):
    found = [{"type": "PHONE", "action": action} for action in actions]
    return {TRACE: {"guardrail": {"outputs": [{"g1": {"sensitiveInformationPolicy": {"piiEntities": found}}}]}}}


@pytest.mark.parametrize(
    ("word", "ending"),
    [
        ("eos_token", COMPLETED),
        ("stop_sequence", COMPLETED),
        ("STOP", COMPLETED),
        ("model_length", LIMIT),
        ("guardrail_intervened", FILTERED),
        ("abort", ("cancelled", "provider_cancelled")),
        ("repetition", ("incomplete", "provider_stopped")),
        ("insufficient_system_resource", FAILED),
    ],
)
def test_the_words_of_other_servers(word, ending):
    for call in (read(CHAT, [chunk(content="a"), chunk(word)]), read(MESSAGES, message(stop=word))):
        assert (call.ending, call.outcome.provider_status, call.unknowns) == (ending, word, [])


@pytest.mark.parametrize(
    ("api", "event"),
    [
        (MESSAGES, {"type": "vertex_event", "usage": {"input_tokens": 9, "output_tokens": 1}}),
        (RESPONSES, {"type": "response.keep_alive"}),
        (RESPONSES, responses_event("reasoning_part.added", 0, part={"type": "reasoning_text", "text": ""})),
        (RESPONSES, responses_event("reasoning.delta", 1, delta="Hm")),
        (CHAT, {ACTION: "NONE", "amazon-bedrock-invocationMetrics": {}}),
    ],
)
def test_routine_events_are_known(api, event):
    first, *rest = text_stream(api, "a")

    call = read(api, [first, event, *rest])

    assert (call.ending, call.unknowns, call.text) == (COMPLETED, [], "a")


@pytest.mark.parametrize(
    ("beside", "ending"),
    [
        ({"native_finish_reason": "MAX_TOKENS"}, LIMIT),
        ({"native_finish_reason": "refusal"}, ("incomplete", "refusal")),
        ({"native_finish_reason": "upstream_timeout"}, FAILED),
        ({"native_finish_reason": "pause_turn"}, ("incomplete", "provider_stopped")),
        ({"provider_specific_fields": {"native_finish_reason": "RECITATION"}}, FILTERED),
        ({"content_filter_results": {"hate": {"filtered": True}}}, FILTERED),
        ({"content_filter_results": {"hate": {"filtered": False}}}, COMPLETED),
        ({"native_finish_reason": "completed"}, COMPLETED),
        ({"native_finish_reason": "end_turn"}, COMPLETED),
    ],
)
def test_what_a_choice_says_beside_stop(beside, ending):
    body = {"choices": [{"message": {"content": "a"}, "finish_reason": "stop"} | beside]}

    assert read(CHAT, body).ending == ending
    assert read(CHAT, [chunk(content="a"), finish("stop", **beside), chunk("stop")]).ending == ending
    assert read(CHAT, [chunk("stop", content="a"), finish(None, **beside)]).ending == ending


def test_groq_says_why_it_stopped_early():
    call = read(CHAT, [chunk(content="a"), chunk("stop") | {"x_groq": {"error": "over_capacity"}}])

    assert (call.ending, call.texts(Kind.ERROR)) == (FAILED, ["over_capacity"])


def test_what_a_response_says_beside_completed():
    assert read(RESPONSES, response(said("a"), incomplete_details={"reason": "content_filter"})).ending == FILTERED
    assert read(RESPONSES, response(said("a") | {"status": "incomplete"})).ending == ("incomplete", "provider_stopped")


@pytest.mark.parametrize("api", [MESSAGES, CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("report", "ending"),
    [
        (INTERVENED, FILTERED),
        (INTERVENED | trace("ANONYMIZED", "BLOCKED"), FILTERED),
        (INTERVENED | trace("ANONYMIZED"), COMPLETED),
        ({ACTION: "NONE"}, COMPLETED),
    ],
)
def test_a_guardrail_reports_in_any_frame(api, report, ending):
    events = text_stream(api, "a", "b", "c")

    assert read(api, text_body(api, "a") | report).ending == ending
    for place in range(len(events)):
        call = read(api, [*events[:place], events[place] | report, *events[place + 1 :]])
        assert (call.ending, call.outcome.refused, call.text) == (ending, ending == FILTERED, "abc"), place
    assert read(api, [*events, report]).ending == ending


def test_without_a_trace_only_a_mask_in_a_body_rules_out_a_block():
    assert read(MESSAGES, text_body(MESSAGES, "Call {PHONE}.") | INTERVENED).ending == COMPLETED
    assert read(MESSAGES, [*text_stream(MESSAGES, "Call {PHONE}. ", "Sorry."), INTERVENED]).ending == FILTERED


@pytest.mark.parametrize("early", ["stop", "length", "tool_calls"])
def test_content_voids_a_finish_reason_and_is_kept(early):
    events = [chunk(early, reasoning="Hm"), chunk(content="[1,"), chunk(content="2]")]
    request = {"response_format": {"type": "json_object"}}

    call = read(CHAT, [*events, chunk("stop")], request=request, clean=False)

    assert (call.ending, call.text, call.texts(Kind.STRUCTURED_PAYLOAD)) == (COMPLETED, "[1,2]", ["[1,2]"])
    assert read(CHAT, events).ending == CUT
    assert read(CHAT, [*events, "[DONE]"]).ending == UNNAMED


def test_a_safety_block_is_not_voided():
    assert read(CHAT, [chunk("content_filter"), chunk(content="a"), chunk("stop")]).ending == FILTERED
    assert read(GENERATE, [candidate(finish="SAFETY"), candidate({"text": "a"}, finish="STOP")]).ending == FILTERED


@pytest.mark.parametrize("clean", [True, False])
def test_a_stop_on_every_chunk_needs_done(clean):
    events = [chunk("stop", content=text) for text in "abcdefghijklmn"]

    assert read(CHAT, events, clean=clean).ending == CUT
    assert read(CHAT, [*events, chunk("stop")], clean=clean).ending == CUT
    assert read(CHAT, [*events, "[DONE]"], clean=clean).ending == COMPLETED


def test_arguments_go_on_after_an_early_stop():
    events = [chat_call('{"a"', "f", index=0, id="c"), chunk("stop"), chat_call(":1", index=0), chat_call("}", index=0)]

    call = read(CHAT, [*events, chunk("tool_calls")])

    assert (call.ending, call.requests) == (WAITING, [("c", "f", {"a": 1})])
    assert (read(CHAT, events).ending, read(CHAT, events).requests) == (CUT, [])


def test_a_block_voids_a_stop_reason():
    start, stop_reason, message_stop = messages_stream()
    late = text_block(0, "a", "b")

    assert read(MESSAGES, [start, stop_reason, *late, message_stop]).ending == UNNAMED
    assert read(MESSAGES, [start, stop_reason, *late, stop_reason, message_stop]).ending == COMPLETED
    assert read(MESSAGES, [start, *late[:-1], stop_reason, late[-1], message_stop]).ending == COMPLETED


@pytest.mark.parametrize(("api", "ends"), [(RESPONSES, 1), (INTERACTIONS, 1), (MESSAGES, 2)])
def test_content_voids_a_terminal_event(api, ends):
    events = [each | {"sequence_number": None} for each in text_stream(api, "a")]
    content, ending = events[1:-ends], events[-ends:]

    call = read(api, events + content)

    assert (call.ending, call.text) == (CUT, "aa")
    assert read(api, events + (content + ending) * MAX_VOIDED).ending == COMPLETED
    assert read(api, events + (content + ending) * (MAX_VOIDED + 1)).ending == ("incomplete", "gap")


@pytest.mark.parametrize(
    ("ids", "roles"), [("1122", "----"), ("1122", "r---"), ("1111", "r-r-"), ("1122", "rrrr"), ("1112", "r--r")]
)
def test_a_changed_id_or_a_repeated_role_is_the_same_reply(ids, roles):
    events = [*(chunk(content=text) for text in "abc"), chunk("stop")]
    for event, object_id, role in zip(events, ids, roles, strict=True):
        event["id"], event["choices"][0]["delta"]["role"] = object_id, "assistant" if role == "r" else None

    call = read(CHAT, events)

    assert (call.ending, call.text, call.outcome.object_id) == (COMPLETED, "abc", "1")


@pytest.mark.parametrize("ids", ["1234", "1122", "1112"])
def test_generate_content_may_change_its_id(ids):
    events = [*(candidate({"text": text}) for text in "abc"), candidate({"text": "d"}, finish="STOP")]

    call = read(GENERATE, [event | {"responseId": each} for event, each in zip(events, ids, strict=True)])

    assert (call.ending, call.text, call.outcome.object_id) == (COMPLETED, "abcd", "1")


@pytest.mark.parametrize("api", [RESPONSES, MESSAGES, INTERACTIONS])
def test_an_opening_may_come_again_under_another_id_before_any_content(api):
    events = text_stream(api, "a")

    call = read(api, [json.loads(json.dumps(events[0]).replace("id_1", "id_0")), *events])

    assert (call.ending, call.text) == (COMPLETED, "a")


@pytest.mark.parametrize("numbers", [[-1] * 5, [7] * 5, [0, 1, 2, 2, 3], [0, 1, 2, 3, 0]])
def test_different_events_may_share_a_number(numbers):
    events = text_stream(RESPONSES, "ha", "ha", "!")

    call = read(RESPONSES, [event | {"sequence_number": n} for event, n in zip(events, numbers, strict=True)])

    assert (call.ending, call.text, call.tokens[1]) == (COMPLETED, "haha!", 2)


def test_a_replay_with_other_padding_is_dropped():
    *events, completed = text_stream(RESPONSES, "a", "b", "c")

    assert read(RESPONSES, [*events, *(each | {"obfuscation": "x"} for each in events), completed]).text == "abc"


def limited(api, limit):
    return {
        RESPONSES: {"max_output_tokens": limit},
        CHAT: {"max_completion_tokens": limit},
        MESSAGES: {"max_tokens": limit},
        INTERACTIONS: {"generation_config": {"max_output_tokens": limit}},
        GENERATE: {"generationConfig": {"maxOutputTokens": limit}},
    }[api]


@every_api
@pytest.mark.parametrize(("limit", "ending"), [(1, COMPLETED), (2, LIMIT), (3, COMPLETED)])
def test_output_that_equals_the_limit_was_cut(api, limit, ending):
    assert read(api, text_stream(api, "a", "b"), request=limited(api, limit)).ending == ending


def test_the_limit_and_the_usage_may_come_from_anywhere():
    usage = {"choices": [], "usage": {"completion_tokens": 6}}
    two = [chunk("stop", content="a"), chunk("stop", index=1), usage]

    assert read(CHAT, [two[0], usage, "[DONE]"], request={"max_tokens": 6}).ending == LIMIT
    assert [read(CHAT, two, request={"max_tokens": n, "n": 2}).ending for n in (3, 6)] == [LIMIT, COMPLETED]
    assert read(RESPONSES, response(max_output_tokens=4, usage={"output_tokens": 4})).ending == LIMIT


def test_a_stop_sequence_or_anthropic_itself_may_end_on_the_last_token():
    own = message(model="claude-haiku-4-5", usage={"output_tokens": 4, "cache_creation_input_tokens": 0})
    bodies = [message(stop="stop_sequence", usage={"output_tokens": 4}), own, own | {"model": "qwen"}]

    assert [read(MESSAGES, body, request={"max_tokens": 4}).ending for body in bodies] == [COMPLETED, COMPLETED, LIMIT]


@every_api
def test_a_client_that_closes_at_done_is_not_the_cause(api):
    call = read(api, [*text_stream(api, "a", "b")[:-1], "[DONE]"], clean=False)

    assert call.ending == (UNNAMED if api is CHAT else CUT)


def test_done_does_not_end_a_background_job():
    events = [*text_stream(RESPONSES, "a")[:-1], "[DONE]"]

    assert read(RESPONSES, events, request={"background": True}).outcome is None
