"""Rendered frames fit the SDKs' types, and faults land where they were asked for."""

import json
import subprocess
import sys

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest
from google.genai import interactions, types
from pydantic import TypeAdapter

from runfold.schemas import Api
from runfold.testing import UNKNOWN_TYPE, Reply, Stop, ToolCall, Usage, WebSearch, render
from tests.apis import SDK_APIS

BODY_AND_EVENT_TYPES = {
    Api.OPENAI_RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    Api.OPENAI_CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    Api.ANTHROPIC_MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    Api.GEMINI_INTERACTIONS: (interactions.Interaction, interactions.InteractionSSEEvent),
    Api.GEMINI_GENERATE_CONTENT: (types.GenerateContentResponse, types.GenerateContentResponse),
}
TERMINALS = {
    Api.OPENAI_RESPONSES: b"response.completed",
    Api.OPENAI_CHAT: b'"finish_reason":"',
    Api.ANTHROPIC_MESSAGES: b"message_stop",
    Api.GEMINI_INTERACTIONS: b"interaction.completed",
    Api.GEMINI_GENERATE_CONTENT: b"finishReason",
}
every_api = pytest.mark.parametrize("api", SDK_APIS)


def payloads(frames):
    data = [frame.partition(b"data: ")[2].strip() for frame in frames]
    return [text for text in data if text not in (b"[DONE]", b'{"type":"ping"}')]


@every_api
def test_frames_and_bodies_fit_the_sdk_types(api):
    body_type, event_type = map(TypeAdapter, BODY_AND_EVENT_TYPES[api])
    for reply in (
        Reply(["a", "b"], reasoning="c", search=WebSearch("d"), tool_calls=[ToolCall("f", {"x": 1})]),
        Reply(refusal="No."),
        Reply("a", stop=Stop.TOKEN_LIMIT),
    ):
        parsed = [event_type.validate_json(payload) for payload in payloads(render(reply, api))]
        parsed.append(body_type.validate_json(*render(reply, api, streamed=False)))

        assert "Unknown" not in repr(parsed)  # Interactions parses what does not fit as Unknown...


@every_api
def test_a_cut_keeps_the_content_and_loses_the_terminal(api):
    whole, cut = render(Reply(["one", "two"]), api), render(Reply(["one", "two"], cut=True), api)

    assert cut == whole[: len(cut)]
    assert b"two" in b"".join(cut)
    assert TERMINALS[api] in b"".join(whole)
    assert TERMINALS[api] not in b"".join(cut)


@every_api
def test_after_counts_deltas(api):
    frames = render(Reply(["alpha", "beta"], reasoning="hm", cut=True, after=2), api)

    assert b"alpha" in frames[-1]
    assert b"beta" not in b"".join(frames)


@every_api
@pytest.mark.parametrize("unknown", ["event", "item"])
@pytest.mark.parametrize("streamed", [False, True])
def test_something_unknown_leaves_the_rest_whole(api, unknown, streamed):
    wire = b"".join(render(Reply("Hi", unknown=unknown), api, streamed))

    assert UNKNOWN_TYPE.encode() in wire
    assert b'"Hi"' in wire
    assert not streamed or TERMINALS[api] in wire


def test_sequence_numbers_have_no_gap_around_faults():
    frames = render(Reply(["a", "b"], unknown="event", error="x", after=1), "openai.responses")

    assert [json.loads(payload)["sequence_number"] for payload in payloads(frames)] == list(range(len(frames)))


@every_api
def test_ids_and_usage_can_be_left_out(api):
    full = b"".join(render(Reply(tool_calls=[ToolCall("f")]), api))
    bare = b"".join(render(Reply(tool_calls=[ToolCall("f", id=None)], usage=None), api))

    for present in ([b"call_1_0", b"toolu_1_0"], [b"_tokens", b"TokenCount"]):
        assert any(word in full for word in present)
        assert not any(word in bare for word in present)


def test_generate_content_withholds_a_call_with_broken_arguments():
    [body] = render(Reply(tool_calls=[ToolCall("f", '{"x": ')]), Api.GEMINI_GENERATE_CONTENT, streamed=False)

    assert json.loads(body)["candidates"] == [{"finishReason": "MALFORMED_FUNCTION_CALL", "index": 0}]


def test_awkward_text_survives():
    deltas = ["\x00", "\ud83d", "\ude00", "\u2028", "\r\n"]

    events = [json.loads(payload.decode()) for payload in payloads(render(Reply(deltas), Api.OPENAI_RESPONSES))]

    assert [event["delta"] for event in events if "delta" in event] == deltas


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Reply(cut=True, drop=True), "one of cut, drop and error"),
        (lambda: Reply(unknown=True), "'event' or 'item'"),
        (lambda: Reply(after=-1), "counts deltas"),
        (lambda: Usage(input=1, cached=2), "input includes cached"),
        (lambda: render(Reply("a", cut=True, after=2), Api.OPENAI_CHAT), "only 1 deltas"),
        (lambda: render(Reply(stop=Stop.PAUSE), Api.OPENAI_CHAT), "cannot pause"),
    ],
)
def test_an_impossible_reply_is_refused(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()


def test_importing_the_package_loads_no_sdk():
    code = "import sys, runfold.testing; print({'openai', 'anthropic', 'google.genai'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
