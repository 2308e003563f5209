import hashlib
import json

import pytest

from runfold.producers.adapters import ReplyReader, route
from runfold.schemas import Kind
from tests.producers.adapters.wire import (
    RESPONSES,
    numbered,
    read,
    response,
    responses_event,
    responses_stream,
    said,
    text_stream,
)

CALL = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a":1}'}


def delta(text):
    return responses_event("output_text.delta", 0, delta=text)


def test_a_final_snapshot_with_null_output_erases_nothing():
    done = responses_event("output_item.done", 1, item=CALL)

    call = read(RESPONSES, responses_stream(delta("Hi"), done, final=response(output=None)))

    assert (call.text, call.requests, call.outcome.state) == ("Hi", [("c1", "f", {"a": 1})], "waiting_for_tool")


def test_the_final_snapshot_supplies_what_was_not_streamed():
    call = read(RESPONSES, responses_stream(delta("H"), final=response(said("Hi"), CALL)))

    assert (call.text, len(call.requests)) == ("Hi", 1)


def test_a_repeated_number_is_dropped_and_a_skipped_one_is_a_gap():
    created, a, b, completed = text_stream(RESPONSES, "a", "b")

    assert read(RESPONSES, [created, a, a, b, a, completed]).text == "ab"
    assert read(RESPONSES, [created, b, completed]).ending == ("incomplete", "gap")
    assert read(RESPONSES, [b, completed]).ending == ("incomplete", "gap")


def test_a_keepalive_takes_a_number():
    events = responses_stream(delta("a"), {"type": "keepalive"}, delta("b"), final=response())

    assert read(RESPONSES, events).ending == ("completed", None)


@pytest.mark.parametrize(("first", "ending"), [(5, ("completed", None)), (6, ("incomplete", "gap"))])
def test_a_resumed_stream_starts_after_its_cursor_and_restates_the_text(first, ending):
    resume = ReplyReader(route("GET", "/v1/responses/r", "stream=true&starting_after=4"), None, 200, None)
    events = numbered([delta("lo"), responses_event("completed", response=response(said("Hello")))], first)

    call = read(RESPONSES, events, using=resume)

    assert (call.ending, call.texts(Kind.TEXT_SNAPSHOT)) == (ending, ["Hello"])


@pytest.mark.parametrize(("status", "state"), [("queued", "created"), ("in_progress", "in_progress")])
def test_a_background_job_is_running_and_has_no_terminal(status, state):
    call = read(RESPONSES, response(CALL | {"status": "in_progress"}, status=status))

    (outcome,) = (draft.detail.outcome for draft in call.of(Kind.STATUS))
    assert (outcome.state, outcome.reason, outcome.running) == (state, "background", True)
    assert (call.outcome, call.requests) == (None, [])


@pytest.mark.parametrize(
    ("more", "ending"),
    [
        ({"status": "cancelled"}, ("cancelled", "provider_cancelled")),
        ({"status": "failed"}, ("failed", "provider_error")),
        ({"status": "novel"}, ("incomplete", "unknown_stop")),
        (
            {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}},
            ("incomplete", "content_filter"),
        ),
        ({"status": "incomplete", "incomplete_details": {"reason": "novel"}}, ("incomplete", "unknown_stop")),
    ],
)
def test_the_status_outranks_the_name_of_the_event(more, ending):
    call = read(RESPONSES, [responses_event("completed", response=response(**more))])

    assert call.ending == ending
    assert call.unknowns == [("stop_reason", "novel")] * (ending[1] == "unknown_stop")


@pytest.mark.parametrize("arguments", ['{"a":', '{"a":1}'])
def test_a_call_cut_by_the_token_limit_is_no_request(arguments):
    cut = CALL | {"arguments": arguments, "status": "incomplete"}

    call = read(RESPONSES, response(cut, status="incomplete", incomplete_details={"reason": "max_output_tokens"}))

    assert (call.ending, call.requests, call.fragments) == (("incomplete", "token_limit"), [], [arguments])


def test_a_call_that_was_never_finished_spoils_a_completed_response():
    added = responses_event("output_item.added", 0, item=CALL | {"arguments": ""})
    fragment = responses_event("function_call_arguments.delta", 0, delta='{"a"')

    call = read(RESPONSES, responses_stream(added, fragment, final=response()))

    assert (call.ending, call.fragments) == (("incomplete", "invalid_arguments"), ['{"a"'])


@pytest.mark.parametrize("call_id", [None, "same"])
def test_parallel_calls_with_no_ids_of_their_own_stay_distinct(call_id):
    items = [CALL | {"call_id": call_id}, {"type": "web_search_call", "id": call_id}] * 2
    events = [responses_event("output_item.done", index, item=item) for index, item in enumerate(items)]

    call = read(RESPONSES, responses_stream(*events, final=response(*items)))

    assert (len(call.requests), len(call.hosted)) == (2, 2)


@pytest.mark.parametrize(
    ("item", "asked"),
    [
        ({"type": "custom_tool_call", "name": "sql", "input": "SELECT 1"}, ("sql", "SELECT 1")),
        ({"type": "computer_call", "actions": [{"type": "wait"}]}, ("computer", [{"type": "wait"}])),
        ({"type": "shell_call", "environment": {"type": "local"}, "action": {}}, ("shell", {})),
        ({"type": "shell_call", "environment": {"type": "container_reference"}, "action": {}}, None),
        ({"type": "video_read_call", "execution": "client", "video_id": "v"}, ("video_read", {"video_id": "v"})),
        ({"type": "tool_search_call", "execution": "server", "arguments": {}}, None),
    ],
)
def test_the_item_says_who_runs_it(item, asked):
    call = read(RESPONSES, response(item | {"call_id": "c1"}))

    assert (call.requests, list(call.hosted)) == (([("c1", *asked)], []) if asked else ([], ["c1"]))


def test_mcp_calls_go_to_a_third_party_and_may_wait_for_approval():
    mcp = {"id": "m1", "name": "pay", "server_label": "bank", "arguments": "{}"}
    items = [
        {"type": "mcp_list_tools"},
        mcp | {"type": "mcp_call", "error": "No"},
        mcp | {"type": "mcp_approval_request"},
    ]

    call = read(RESPONSES, response(*items, CALL))

    assert [(t.executor, t.authority, t.status) for t in call.hosted.values()] == [
        ("third_party", "mcp:bank", "failed")
    ]
    assert call.of(Kind.APPROVAL_REQUEST)[0].detail.tool.server == "bank"
    assert call.ending == ("waiting_for_approval", "approval_requested")


def test_evidence_holds_a_digest_of_a_long_string():
    image = "A" * 20_000

    call = read(RESPONSES, response({"type": "image_generation_call", "id": "i1", "result": image}))

    digest = {"sha256": hashlib.sha256(image.encode()).hexdigest(), "size": 20_000}
    assert json.loads(call.texts(Kind.HOSTED_TOOL)[-1]) == {"result": digest}


def test_an_unknown_item_counts_once_however_often_it_appears():
    novel = {"type": "novel_call", "id": "n1"}
    events = [
        responses_event("output_item.added", 0, item=novel),
        responses_event("novel_call.thinking", 0),
        responses_event("output_item.done", 0, item=novel),
    ]

    call = read(RESPONSES, responses_stream(*events, final=response(novel, said("Hi"))))

    assert (call.unknowns, call.text) == ([("item", "novel_call")], "Hi")


def test_a_refusal_is_incomplete_and_is_no_text():
    call = read(RESPONSES, response(said("") | {"content": [{"type": "refusal", "refusal": "No"}]}))

    assert (call.ending, call.outcome.refused) == (("incomplete", "refusal"), True)
    assert (call.text, call.texts(Kind.REFUSAL)) == ("", ["No"])


def test_json_output_may_follow_commentary():
    body = response(said("Let me look."), said('{"a":1}') | {"id": "msg_2"})

    call = read(RESPONSES, body, request={"text": {"format": {"type": "json_object"}}})

    assert call.texts(Kind.STRUCTURED_PAYLOAD) == ['{"a":1}']


def test_caches_and_reasoning_are_already_inside_the_totals():
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 60},
        "output_tokens": 30,
        "output_tokens_details": {"reasoning_tokens": 20},
    }

    call = read(RESPONSES, response(usage=usage, tool_usage={"web_search": {"num_requests": 3}}))

    assert (call.tokens, call.usages[-1].units) == ((100, 30, 60, 20), {"web_search_requests": 3})


def test_a_compaction_is_billed_but_says_nothing():
    body = {
        "object": "response.compaction",
        "output": [said("Old"), {"type": "compaction"}],
        "usage": {"input_tokens": 9},
    }

    call = read(RESPONSES, body)

    assert (call.ending, call.text, call.tokens[0]) == (("completed", None), "", 9)
