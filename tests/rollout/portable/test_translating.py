"""A reply of one API, written back in the form of another: read by the official SDKs, and by runfold's adapters."""

import itertools
import json
import re
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
from google.genai import errors

from runfold.producers.adapters import ReplyReader, Route
from runfold.producers.adapters.portable.translator import ReplyTranslator
from runfold.producers.adapters.registry import conversation_form, portable_form
from runfold.rollout.portable import Request, render
from runfold.rollout.portable.native import translated
from runfold.schemas import Kind, Purpose
from runfold.testing import Reply, Stop, Usage
from runfold.testing import ToolCall as Asks
from runfold.testing import render as scripted
from tests.apis import SDK_APIS
from tests.rollout.portable.rules import refusals
from tests.rollout.portable.samples import CHAT, GENERATE, INTERACTIONS, LOOKUP, MESSAGES, RESPONSES, at
from tests.rollout.portable.wire import bundle, sdk_call, sent

PAIRS = list(itertools.permutations(SDK_APIS, 2))
ASKED = Request(instructions="Be kind.", messages="Where is it?", tools=[LOOKUP])
CALLS = [Asks("lookup", {"order_id": "注文", "note": None}), Asks("lookup", {})]
ANSWER = Reply(["It ", "is\n\ndata: here."], reasoning="Hm.", usage=Usage(20, 9, cached=4, reasoning=2), model="m-2")


def translator(api, target, streamed, status=200, **more):
    body = {"stream_options": {"include_usage": True}}
    return ReplyTranslator(
        api, body, "theirs", (target, {}), streamed=streamed, status=status, content_type=None, model="m", **more
    )


def written(api, target, reply, streamed):
    """Returns the translator and all that it gave."""
    made = translator(api, target, streamed)
    pieces = [made.feed(chunk) for chunk in scripted(reply, target, streamed)]
    return made, b"".join([*pieces, made.finish(clean=not reply.drop)])


def response(made, data, headers=None):
    status, headers = made.head(headers or {})
    return httpx2.Response(status, headers=headers, content=iter([data]))


def drafts_of(api, made, data):
    reader = ReplyReader(Route(api, Purpose.CREATE), {}, made.head({})[0], None)
    return reader.feed(data) + reader.finish(clean=True)


def summary(drafts):
    """Returns what an adapter made of a reply."""
    outcome = [each.detail.outcome for each in drafts if each.kind == Kind.TERMINAL][-1]
    usage = [each.detail.usage for each in drafts if each.kind == Kind.USAGE][-1:]
    assert Kind.UNKNOWN not in {each.kind for each in drafts}
    return {
        "ending": (outcome.state, outcome.reason, outcome.model),
        "text": "".join(each.text for each in drafts if each.kind in (Kind.TEXT_DELTA, Kind.REFUSAL)),
        "calls": [(each.detail.tool.name, json.loads(each.text)) for each in drafts if each.kind == Kind.TOOL_REQUEST],
        "usage": [(n.input_tokens, n.output_tokens, n.cached_input_tokens, n.reasoning_tokens) for n in usage],
    }


def through_sdk(api, answer, streamed):
    """Returns the reply's items for the next request, as the SDK's own helper for a stream puts them together."""
    arguments, form = render(ASKED.but(tools=()), at(api)), conversation_form(api)
    if not streamed:
        reply = sdk_call(api, answer, arguments)
        if api != GENERATE:  # These SDKs build their objects unchecked.
            type(reply).model_validate(form.dump(reply))
    elif api in (INTERACTIONS, GENERATE):
        more, path = ({"stream": True}, None) if api == INTERACTIONS else ({}, "models.generate_content_stream")
        frames = [form.dump(each) for each in sdk_call(api, answer, arguments | more, path)]
        assert "UNKNOWN" not in json.dumps(frames)
        return form.reply_items(form.assemble(frames))
    else:
        with sdk_call(api, answer, arguments, form.sdk_method.path.replace("create", "stream")) as stream:
            getter = {RESPONSES: "response", CHAT: "completion", MESSAGES: "message"}[api]
            reply = getattr(stream, f"get_final_{getter}")()
    return {
        RESPONSES: lambda: reply.output,
        CHAT: lambda: [reply.choices[0].message],
        MESSAGES: lambda: [{"role": "assistant", "content": reply.content}],
        INTERACTIONS: lambda: reply.steps,
        GENERATE: lambda: [reply.candidates[0].content],
    }[api]()


@pytest.mark.parametrize(("api", "target"), PAIRS)
@pytest.mark.parametrize("streamed", [False, True])
def test_the_callers_adapter_reads_what_the_targets_did(api, target, streamed):
    for reply in (
        ANSWER,
        Reply("Wait.", tool_calls=CALLS),
        Reply(tool_calls=CALLS),
        Reply("Ha", stop=Stop.TOKEN_LIMIT),
    ):
        made, data = written(api, target, reply, streamed)
        theirs, ours = (
            summary(drafts_of(target, made, b"".join(scripted(reply, target, streamed)))),
            summary(drafts_of(api, made, data)),
        )
        assert ours == theirs | {"usage": [tuple(n or 0 for n in theirs["usage"][0])]}


@pytest.mark.parametrize(("api", "target"), PAIRS)
@pytest.mark.parametrize("streamed", [False, True])
def test_the_sdk_reads_tool_calls_and_their_results_reach_the_target(api, target, streamed):
    asks = [Asks(each.name, each.arguments, id=None) for each in CALLS] if target == GENERATE else CALLS
    reply = written(api, target, Reply(["Wa", "it."], tool_calls=asks), streamed)
    items = through_sdk(api, lambda _: response(*reply), streamed)

    (said,) = Request(messages=items).messages
    assert (said.text, [each.arguments for each in said.tool_calls]) == ("Wait.", [each.arguments for each in CALLS])
    assert len({each.id for each in said.tool_calls}) == 2

    results = [{"type": "tool_output", "call_id": each.id, "content": each.id} for each in said.tool_calls]
    given, key = render(ASKED.then(said, {"role": "user", "parts": results}), at(api)), portable_form(api).key
    own = len(render(ASKED, at(api))[key])
    outputs = 2 if api in (RESPONSES, CHAT, INTERACTIONS) else 1
    given[key][own:-outputs] = items
    body = sent(target, render(translated(api, given, bundle(target)), at(target)))
    assert refusals(SimpleNamespace(api=target, json=body, body=json.dumps(body).encode())) == []
    returned = Request(messages=body[portable_form(target).key]).messages[-1].parts
    assert [(each.call_id, each.content) for each in returned] == [(each.id, each.id) for each in said.tool_calls]


@pytest.mark.parametrize(("api", "target"), PAIRS)
def test_text_is_passed_on_as_it_comes(api, target):
    made = translator(api, target, streamed=True)
    for chunk in scripted(Reply(["one", "two"]), target):
        passed_on = made.feed(chunk)
        if b'"one"' in chunk:
            assert b'"one"' in passed_on
            return
    pytest.fail("No frame had the first piece.")


@pytest.mark.parametrize(("api", "target"), PAIRS)
def test_a_stream_that_is_cut_anywhere_never_ends_well(api, target):
    chunks = scripted(Reply(["Wa", "it."], tool_calls=CALLS), target)
    for count in range(len(chunks)):
        data = b"".join(chunks[:count]) + chunks[count][:20]
        made = translator(api, target, streamed=True)
        ours = drafts_of(api, made, made.feed(data) + made.finish(clean=count % 2 == 0))
        reader = ReplyReader(Route(target, Purpose.CREATE), {}, 200, None)
        ends = [each for each in reader.feed(data) + reader.finish(count % 2 == 0) if each.kind == Kind.TERMINAL]
        is_whole = bool(ends) and ends[-1].detail.outcome.state == "waiting_for_tool"
        assert summary(ours)["ending"][0] == ("waiting_for_tool" if is_whole else "failed")
        assert len(summary(ours)["calls"]) == 2 * is_whole


@pytest.mark.parametrize("api", SDK_APIS)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "reply",
    [Reply("Ha", cut=True), Reply("Ha", error="It broke."), Reply(tool_calls=[Asks("lookup", '{"a":')])],
    ids=["cut", "error", "arguments"],
)
def test_the_sdk_raises_for_a_reply_that_failed(api, streamed, reply):
    made, data = written(api, RESPONSES if api == CHAT else CHAT, reply, streamed)
    assert made.must_break == (streamed and api == INTERACTIONS)
    assert summary(drafts_of(api, made, data))["ending"][0] == "failed"
    if not made.must_break:
        with pytest.raises(Exception, match=reply.error or "did not end well"):
            through_sdk(api, lambda _: response(made, data, {"x-should-retry": "false"}), streamed)


@pytest.mark.parametrize(("api", "target"), PAIRS)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_refusal_is_no_normal_stop(api, target, streamed):
    made, data = written(api, target, Reply(refusal="I will not."), streamed)
    state, reason, _ = summary(drafts_of(api, made, data))["ending"]
    assert state == "incomplete"
    assert INTERACTIONS in (api, target) or reason in ("refusal", "content_filter")


@pytest.mark.parametrize(("api", "target"), [(CHAT, RESPONSES), (RESPONSES, CHAT)])
def test_openais_helpers_read_a_refusal(api, target):
    reply = written(api, target, Reply(refusal="I will not."), streamed=True)
    (message,) = through_sdk(api, lambda _: response(*reply), streamed=True)
    assert (message if api == CHAT else message.content[0]).refusal == "I will not."


@pytest.mark.parametrize(
    ("api", "raised"),
    [(CHAT, openai.RateLimitError), (MESSAGES, anthropic.RateLimitError), (GENERATE, errors.ClientError)],
)
def test_a_providers_error_keeps_its_status_and_its_hint(api, raised):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "2.5s"}]
    error = {"error": {"code": 429, "message": "Slow down.", "status": "RESOURCE_EXHAUSTED", "details": details}}
    made = translator(api, INTERACTIONS, streamed=True, status=429)
    data = made.feed(json.dumps(error).encode()) + made.finish(clean=True)

    assert made.head({"Set-Cookie": "a"}) == (429, {"retry-after": "3", "content-type": "application/json"})
    assert made.head({"Retry-After": "9"})[1]["retry-after"] == "9"
    with pytest.raises(raised, match="Slow down"):
        through_sdk(api, lambda _: response(made, data), streamed=True)


def test_openais_callers_get_the_code_that_they_act_on():
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "prompt is too long: 9 > 8"}}
    made = translator(CHAT, MESSAGES, streamed=False, status=400)
    data = made.feed(json.dumps(error).encode()) + made.finish(clean=True)
    assert json.loads(data)["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("target", SDK_APIS[1:])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_has_one_id_which_ends_as_it_was_given(target, streamed):
    _, data = written(RESPONSES, target, Reply("Hi", id="other"), streamed)
    assert set(re.findall(rb'"(resp_\w+)"', data)) == {b"resp_runfold_theirs"}


def test_generate_content_streams_an_array_if_asked():
    made = translator(GENERATE, CHAT, streamed=True, as_array=True)
    chunks = json.loads(made.feed(b"".join(scripted(ANSWER, CHAT))) + made.finish(clean=True))
    assert [each["candidates"][0].get("finishReason") for each in chunks] == [None, None, "STOP"]


def test_text_that_the_target_takes_back_fails_the_stream():
    data = b"".join(scripted(Reply("Yes"), RESPONSES)).replace(b'"delta":"Yes"', b'"delta":"No"')
    made = translator(CHAT, RESPONSES, streamed=True)
    assert summary(drafts_of(CHAT, made, made.feed(data) + made.finish(clean=True)))["ending"][0] == "failed"
