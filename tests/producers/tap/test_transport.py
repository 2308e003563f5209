"""The tap, beneath the official SDKs."""

import contextlib
import gzip
import json

import httpx2
import openai
import pytest

from runfold import Ledger
from runfold.schemas import Api, Kind
from runfold.testing import HttpError, Raw, Reply, ScriptedProvider, Stop, ToolCall, Usage, WebSearch, render
from tests.apis import SDK_APIS
from tests.sdks import Sdks, logged, reply_bytes

every_api = pytest.mark.parametrize("api", SDK_APIS)
both_modes = pytest.mark.parametrize("streamed", [True, False], ids=["stream", "body"])

FULL = Reply(["Hel", "lo"], usage=Usage(input=12, output=7, cached=4, reasoning=3), model="served")


def assert_is_the_full_reply(view, api, streamed):
    (call,) = view.calls
    assert (view.state, view.reason, view.quarantined, view.bad_calls) == ("completed", None, 0, 0)
    assert (call.api, call.streamed, call.requested_model, call.model) == (api, streamed, "m", "served")
    assert (call.text, call.http_status, call.attempt) == ("Hello", 200, 0)
    usage = call.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cached_input_tokens, usage.reasoning_tokens) == (12, 7, 4, 3)
    assert usage.certainty == "final"
    assert call.started_at < call.first_output_at <= call.ended_at


@every_api
@both_modes
def test_a_call_is_recorded(ledger, provider, sdks, api, streamed):
    provider.script(FULL)
    with ledger.run("w", run_id="r"):
        sdks.call(api, streamed)
    assert_is_the_full_reply(ledger.wait("r"), api, streamed)


@every_api
@both_modes
@pytest.mark.anyio
async def test_an_async_call_is_recorded(ledger, provider, sdks, api, streamed):
    provider.script(FULL)
    async with ledger.run("w", run_id="r"):
        await sdks.acall(api, streamed)
    assert_is_the_full_reply(ledger.wait("r"), api, streamed)


@every_api
def test_a_stream_that_the_sdk_does_not_know_was_cut_is_incomplete(ledger, provider, sdks, api):
    provider.script(Reply(["a", "b"], cut=True))
    with ledger.run("w", run_id="r"):
        sdks.call(api)
    view = ledger.wait("r")
    assert (view.state, view.reason, view.calls[0].text) == ("incomplete", "stream_cut", "ab")


@every_api
@both_modes
def test_a_broken_connection_is_incomplete(ledger, provider, sdks, api, streamed):
    provider.script(Reply(["a", "b"], drop=True))
    provider.responder = lambda request: HttpError(400)
    with ledger.run("w", run_id="r"), contextlib.suppress(Exception):
        sdks.call(api, streamed)
    view = ledger.wait("r")
    assert (view.calls[0].state, view.calls[0].reason) == ("incomplete", "connection_lost")
    assert view.calls[0].error.type == "RemoteProtocolError"
    assert view.state in ("incomplete", "failed")  # Some SDKs try again, and get the 400.


@every_api
def test_an_error_event_inside_a_200_stream_fails_the_call(ledger, provider, sdks, api):
    provider.script(Reply(["a"], error="Overloaded."))
    with ledger.run("w", run_id="r"), contextlib.suppress(Exception):
        sdks.call(api)
    view = ledger.wait("r")
    (call,) = view.calls
    assert (view.state, view.reason) == ("failed", "provider_error")
    assert (call.http_status, call.error.message) == (200, "Overloaded.")


def test_a_provider_that_cannot_be_reached_fails_the_call(ledger):
    with ScriptedProvider() as gone:
        client = Sdks(ledger, gone.url).openai.with_options(max_retries=0)
    with ledger.run("w", run_id="r"), pytest.raises(openai.APIConnectionError):
        client.responses.create(model="m", input="hi")
    view = ledger.wait("r")
    assert (view.state, view.reason, view.calls[0].error.type) == ("failed", "connection_failed", "ConnectError")


@pytest.mark.parametrize("api", [Api.OPENAI_RESPONSES, Api.ANTHROPIC_MESSAGES, Api.GEMINI_INTERACTIONS])
@pytest.mark.parametrize("consequential", [False, True])
def test_an_sdk_retry_is_a_call_of_its_own_and_is_marked(ledger, provider, sdks, api, consequential):
    provider.script(HttpError(429, headers={"retry-after-ms": "1"}), Reply("ok"))
    with ledger.run("w", run_id="r", consequential=consequential):
        sdks.call(api)
    view = ledger.wait("r")
    assert [(call.state, call.http_status, call.attempt) for call in view.calls] == [
        ("failed", 429, 0),
        ("completed", 200, 1),
    ]
    assert (view.state, view.bad_calls) == ("completed", 1)


def test_a_call_outside_any_run_gets_one_that_its_retries_share(ledger, provider, sdks):
    provider.script(HttpError(500, headers={"retry-after-ms": "1"}), Reply("ok"), Reply("again"))
    sdks.call()
    sdks.call()
    runs = [(run.workflow, run.state, run.call_count) for run in ledger.runs()]
    assert runs == [("adhoc", "completed", 1), ("adhoc", "completed", 2)]


def test_pause_turn_is_in_progress_until_the_turn_is_sent_back(ledger, provider, sdks):
    provider.script(Reply("Searching", stop=Stop.PAUSE), Reply("Done"))
    with ledger.run("w", run_id="r"):
        sdks.call(Api.ANTHROPIC_MESSAGES)
    assert (ledger.wait("r").state, ledger.wait("r").reason) == ("in_progress", "paused")
    with ledger.run("w", run_id="r"):
        sdks.call(Api.ANTHROPIC_MESSAGES)
    assert ledger.wait("r").state == "completed"


def test_parallel_calls_to_one_tool_without_ids_stay_apart(ledger, provider, sdks):
    provider.script(Reply(tool_calls=[ToolCall("f", {"n": 1}, id=None)] * 2))
    with ledger.run("w", run_id="r"):
        sdks.call(Api.GEMINI_GENERATE_CONTENT)
    view = ledger.wait("r")
    assert view.state == "waiting_for_tool"
    assert [(each.call_id, each.name, each.arguments) for each in view.calls[0].tool_requests] == [
        (None, "f", {"n": 1})
    ] * 2


@every_api
@both_modes
@pytest.mark.parametrize("stop", [Stop.TOKEN_LIMIT, None])
def test_arguments_that_were_cut_are_no_tool_request(ledger, provider, sdks, api, streamed, stop):
    provider.script(Reply(tool_calls=[ToolCall("refund", '{"amount": 10')], stop=stop))
    with ledger.run("w", run_id="r"), contextlib.suppress(ValueError):  # An SDK may refuse them too.
        sdks.call(api, streamed)
    view = ledger.wait("r")
    assert (view.state, view.calls[0].tool_requests) == ("incomplete", [])


@pytest.mark.parametrize("api", [Api.OPENAI_RESPONSES, Api.ANTHROPIC_MESSAGES, Api.GEMINI_INTERACTIONS])
def test_a_hosted_tool_is_no_function_call(ledger, provider, sdks, api):
    provider.script(Reply("It is sunny.", search=WebSearch("weather in Oslo")))
    with ledger.run("w", run_id="r"):
        sdks.call(api)
    (call,) = ledger.wait("r").calls
    (hosted,) = call.hosted_tool_calls
    assert (call.state, call.tool_requests, len(call.citations)) == ("completed", [], 1)
    assert (hosted.executor, hosted.authority) == ("provider", "public_web")
    assert hosted.billable_unit
    assert "weather in Oslo" in json.dumps(hosted.evidence)


def test_a_true_zero_is_not_no_usage_and_ids_may_be_missing_or_reused(ledger, provider, sdks):
    provider.script(Reply("a", usage=Usage(0, 0), id="same"), Reply("b", usage=None, id="same"), Reply("c", id=None))
    with ledger.run("w", run_id="r"):
        for _ in range(3):
            sdks.call(Api.OPENAI_CHAT)
    calls = ledger.wait("r").calls
    assert [(call.provider_object_id, call.text, call.usage.input_tokens, call.usage.certainty) for call in calls] == [
        ("same", "a", 0, "final"),
        ("same", "b", None, "unknown"),
        (None, "c", 10, "final"),
    ]


def test_a_poll_joins_its_background_call(ledger, provider, sdks):
    provider.script(Reply(stop="queued", usage=None, id="resp_1"), Reply("Done"), Reply("Done"))
    with ledger.run("w", run_id="r"):
        sdks.openai.responses.create(model="m", input="hi", background=True)
    assert (ledger.wait("r").state, ledger.wait("r").reason) == ("created", "background")
    with ledger.run("w", run_id="r"):
        sdks.openai.responses.retrieve("resp_1")
        sdks.openai.responses.retrieve("resp_1")
    view = ledger.wait("r")
    assert (view.state, view.input_tokens) == ("completed", 10)
    assert [(call.text, call.exchanges) for call in view.calls] == [("Done", 3)]


def test_the_application_gets_the_bytes_of_the_wire_and_the_log_keeps_the_frames(ledger, provider):
    body = b"".join(render(Reply(["a", "b"]), Api.OPENAI_RESPONSES))
    wire = gzip.compress(body)
    provider.script(Raw([wire[:7], wire[7:]], headers={"content-encoding": "gzip", "x-request-id": "req_1"}))
    with ledger.run("w", run_id="r"), ledger.http_client().stream("POST", provider.url + "/v1/responses") as response:
        assert b"".join(response.iter_raw()) == wire
    assert ledger.wait("r").calls[0].request_id == "req_1"
    assert reply_bytes(logged(ledger)) == body


def test_a_body_that_cannot_be_decompressed_is_the_applications_error(ledger, provider):
    provider.script(Raw(b"not gzip", headers={"content-encoding": "gzip"}))
    with ledger.run("w", run_id="r"), pytest.raises(httpx2.DecodingError):
        ledger.http_client().post(provider.url + "/v1/responses", json={})
    assert ledger.wait("r").state == "incomplete"


def test_a_transport_that_returns_a_read_response_is_tapped_too(ledger):
    (body,) = render(Reply("cached"), Api.OPENAI_CHAT, streamed=False)
    headers = {"content-encoding": "gzip"}
    cache = httpx2.MockTransport(lambda request: httpx2.Response(200, headers=headers, content=gzip.compress(body)))
    with ledger.run("w", run_id="r"):
        response = httpx2.Client(transport=ledger.transport(cache)).post("http://127.0.0.1/chat/completions", json={})
    assert response.content == body
    assert ledger.wait("r").calls[0].text == "cached"


def test_the_recorded_request_says_what_was_asked_and_by_whom(provider):
    provider.script(Reply("ok"))
    trace = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    with Ledger(service="shop", release="1.2") as ledger, ledger.run("w"):
        create = Sdks(ledger, provider.url).openai.responses.create
        create(model="m", input="hi", previous_response_id="resp_0", extra_headers={"traceparent": trace})
        (event,) = logged(ledger, Kind.CALL_STARTED)
    request = event.detail.request
    assert event.raw == provider.requests[0].body
    assert (request.host, request.path) == (provider.url.removeprefix("http://"), "/v1/responses")
    assert (request.service, request.release, request.trace_id) == ("shop", "1.2", "a" * 32)
    assert (request.state_owner, request.continues, request.stored) == ("provider", "resp_0", True)
    assert len(request.fingerprint) == 64


def test_another_endpoint_leaves_one_event_without_bodies(ledger, provider, sdks):
    provider.responder = lambda request: Raw(b'{"data": []}', headers={"content-type": "application/json"})
    sdks.openai.models.list()
    with ledger.run("w", run_id="r"):
        sdks.openai.models.list()
    (event,) = logged(ledger, Kind.OTHER_REQUEST)
    (other,) = ledger.wait("r").other_requests
    assert (event.raw, event.text) == (None, None)
    assert (other.method, other.path, other.http_status) == ("GET", "/v1/models", 200)
    assert [run.run_id for run in ledger.runs()] == ["r"]


def test_a_fault_of_the_recorder_does_not_reach_an_ordinary_run(ledger, provider, sdks, monkeypatch):
    provider.script(Reply(["a", "b"]))
    monkeypatch.setattr("runfold.producers.adapters.ReplyReader.feed", lambda self, chunk: 1 / 0)
    with ledger.run("w", run_id="r"):
        events = sdks.call()
    assert events[-1].response.output_text == "ab"
    assert ledger.wait("r").state == "incomplete"
