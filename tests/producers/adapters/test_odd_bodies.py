"""Bodies that hold more than one reply, or none, and counts that are no numbers."""

import json

import pytest

from runfold.producers.adapters import ReplyReader, route
from tests.apis import SDK_APIS
from tests.producers.adapters.wire import (
    CHAT,
    GENERATE,
    INTERACTIONS,
    MESSAGES,
    RESPONSES,
    chunk,
    read,
    sse,
    text_body,
    text_stream,
)

every_api = pytest.mark.parametrize("api", SDK_APIS)
GAP = ("incomplete", "gap")


def another(api):
    return sse(text_stream(api, "c", "d")).replace(b"id_1", b"id_2")


@every_api
def test_no_part_of_a_second_stream_leaves_the_first_completed(api):
    first, second = sse(text_stream(api, "a", "b")) + b"data: [DONE]\n\n" * (api is CHAT), another(api)

    for size in range(second.index(b"{") + 1, len(second) + 1):
        call = read(api, first + second[:size])
        assert (call.ending or GAP, call.text) == (GAP, "ab"), size
    assert (call.ending, call.unknowns) == (GAP, [("frame", "second_reply")])


@every_api
def test_a_cut_copy_spoils_a_whole_stream(api):
    whole = text_stream(api, "a", "b")

    assert read(api, whole + whole[:2]).ending in (GAP, ("incomplete", "stream_cut"), None)


@every_api
@pytest.mark.parametrize("kept", [3, None], ids=["cut", "whole"])
def test_two_streams_do_not_merge(api, kept):
    call = read(api, sse(text_stream(api, "a", "b", "b")[:kept]) + another(api))

    assert call.ending == GAP
    assert "c" not in call.text


@every_api
def test_a_body_after_a_reply_is_not_taken_for_part_of_it(api):
    body = json.dumps(text_body(api, "b")).replace("id_1", "id_2").encode()

    assert read(api, sse(text_stream(api, "a")) + body).ending == GAP
    assert read(api, body + b"\n" + body).ending == GAP


def test_chat_may_change_its_id_with_every_chunk_and_report_usage_after_done():
    chunks = [chunk(role="assistant", content=text) | {"id": text} for text in "abc"]
    usage = {"choices": [], "usage": {"prompt_tokens": 9}}

    call = read(CHAT, [*chunks, chunk("stop"), "[DONE]", usage])

    assert (call.ending, call.text, call.tokens[0]) == (("completed", None), "abc", 9)


@every_api
@pytest.mark.parametrize("body", [b"{}", b'{"hello": 1}', b"7", b"<html></html>"])
def test_a_whole_body_that_is_no_reply_was_not_cut(api, body):
    assert read(api, body).ending == GAP


@pytest.mark.parametrize(
    ("api", "body"), [(CHAT, {"choices": [{"message": {"content": "a"}}]}), (GENERATE, {"candidates": []})]
)
def test_a_whole_body_without_a_finish_reason_was_not_cut(api, body):
    assert read(api, body).ending == ("incomplete", "unknown_stop")


def test_a_poll_that_cannot_be_read_does_not_end_its_job():
    poll = ReplyReader(route("GET", "/v1/responses/r"), None, 200, None)

    assert read(RESPONSES, {"hello": 1}, using=poll).outcome is None


@pytest.mark.parametrize("odd", [None, "9", -1])
@pytest.mark.parametrize("addition", [0, 4])
@pytest.mark.parametrize(
    ("api", "field", "names"),
    [
        (MESSAGES, "usage", ("input_tokens", "cache_read_input_tokens", "output_tokens")),
        (INTERACTIONS, "usage", ("total_input_tokens", "total_tool_use_tokens", "total_output_tokens")),
        (GENERATE, "usageMetadata", ("promptTokenCount", "toolUsePromptTokenCount", "candidatesTokenCount")),
    ],
)
def test_an_input_count_that_is_no_number_is_null(api, field, names, addition, odd):
    counts = dict(zip(names, (odd, addition, 2), strict=True))

    assert read(api, text_body(api, "a") | {field: counts}).tokens[:2] == (None, 2)
