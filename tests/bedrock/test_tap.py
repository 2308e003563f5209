"""boto3 and aiobotocore, over HTTP."""

import asyncio
import contextlib
import io
import json
import re

import pytest
from aiobotocore.httpxsession import HttpxSession
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError, EventStreamError

from runfold import Ledger, RunfoldError, UnknownEventError
from runfold.replay.playback import Playback, PlaybackError
from runfold.testing import HttpError, Raw, Reply, ToolCall, render
from tests.bedrock.clients import HI, KEY_ID, MODEL, SECRET, TOKEN, ask, ask_async, async_client, client
from tests.sdks import stored_bytes

PROFILE = "arn:aws:bedrock:us-east-1:000000000000:application-inference-profile/a1"
CLAUDE_BODY = json.dumps({"max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]})
both_ways = pytest.mark.parametrize("streamed", [True, False])


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("botocore.retryhandler.delay_exponential", lambda *_, **__: 0)


def states(ledger):
    return [(call.api, call.state) for call in ledger.wait("r").calls]


def test_instrument_records_old_and_new_clients_once_and_changes_no_result(ledger, provider):
    early = client(provider.url)
    provider.script(*[Reply(["a", "b"], reasoning="Hm")] * 9)
    plain = [ask(early), ask(early, True)]
    with ledger.run("w", run_id="r"):
        with ledger.instrument():
            for each in (early, client(provider.url), ledger.boto_client(ledger.boto_client(client(provider.url)))):
                assert [ask(each), ask(each, True)] == plain
        ask(early)
    assert states(ledger) == [("bedrock.converse", "completed")] * 6


def test_other_services_are_left_alone(ledger, provider):
    provider.script(Raw(b"{}"))
    queue = client(provider.url, service="sqs")
    with ledger.instrument(), ledger.run("w", run_id="r", consequential=True):
        queue.list_queues()
    assert ledger.wait("r").other_requests == []
    with pytest.raises(RunfoldError, match="bedrock-runtime"):
        ledger.boto_client(queue)


@both_ways
def test_the_signature_holds_and_no_credential_is_stored(ledger, provider, bedrock, streamed):
    provider.script(Reply(f"Your token is {TOKEN}"), HttpError(403, f"{KEY_ID} may not, with {TOKEN}"))
    with ledger.run("w", run_id="r"):
        ask(bedrock, streamed, modelId=PROFILE)
        with pytest.raises(bedrock.exceptions.AccessDeniedException):
            ask(bedrock, streamed)

    got = provider.requests[0]
    names, signature = re.search(r"SignedHeaders=(\S+), Signature=(\w+)", got.headers["authorization"]).groups()
    again = AWSRequest("POST", provider.url + got.path, {n: got.headers[n] for n in names.split(";")}, got.body)
    again.context["timestamp"] = got.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(KEY_ID, SECRET, TOKEN), "bedrock", "us-east-1")
    assert signer.signature(signer.string_to_sign(again, signer.canonical_request(again)), again) == signature
    assert [call.requested_model for call in ledger.wait("r").calls] == [PROFILE, MODEL]
    stored = stored_bytes(ledger)
    assert [each for each in (KEY_ID, SECRET, TOKEN, signature) if each.encode() in stored] == []


@both_ways
def test_boto_retries_as_ever_and_the_retry_makes_up_for_the_call(ledger, provider, streamed):
    provider.script(HttpError(429), Raw([], drop=True), Reply("a"))
    with ledger.run("w", run_id="r"):
        ask(ledger.boto_client(client(provider.url, attempts=3)), streamed)
    view = ledger.wait("r")
    assert [(call.attempt, call.standing) for call in view.calls] == [(0, False), (1, False), (2, True)]
    assert view.state == "completed"


def test_another_api_makes_up_for_an_exception_in_the_stream(ledger, provider, bedrock, sdks):
    provider.script(Reply("a", error="It broke"), Reply("b"))
    with ledger.run("w", run_id="r"):
        with pytest.raises(EventStreamError, match="It broke"):
            ask(
                bedrock,
                True,
                messages=[{"role": "user", "content": [{"text": "hi"}, {"cachePoint": {"type": "default"}}]}],
            )
        sdks.call()
    assert (states(ledger)[0], ledger.wait("r").state) == (("bedrock.converse", "failed"), "completed")


@pytest.mark.parametrize(
    ("answer", "streamed"),
    [
        (Reply("a", tool_calls=[ToolCall("refund")], unknown="event", after=1), True),
        (Reply("a", unknown="item"), False),
        (Reply("a", stop="novel"), True),
        (Reply("a", stop="novel"), False),
        (Raw(b"<html>"), False),
    ],
)
def test_a_consequential_run_fails_closed(ledger, provider, answer, streamed):
    provider.script(answer)
    bedrock = ledger.boto_client(client(provider.url, attempts=3))
    with ledger.run("w", run_id="r", consequential=True):
        for _ in "ab":
            with pytest.raises(UnknownEventError):
                ask(bedrock, streamed)
    view = ledger.wait("r")
    assert (len(provider.requests), view.state, view.reason) == (1, "failed", "unknown_event")


def test_a_cut_stream_does_not_complete(ledger, provider, bedrock):
    provider.script(Reply("a", cut=True))
    with ledger.run("w", run_id="r", consequential=True):
        ask(bedrock, True)
    assert (ledger.wait("r").state, ledger.wait("r").reason) == ("incomplete", "stream_cut")


@pytest.mark.parametrize("consequential", [True, False])
def test_invoke_model_in_known_formats(ledger, provider, bedrock, consequential):
    provider.script(Reply("a"), Reply("b"), Reply("c"), Raw(render(Reply("d"), "openai.chat", False)))
    with ledger.run("w", run_id="r", consequential=consequential):
        body = bedrock.invoke_model(modelId=MODEL, body=io.BytesIO(CLAUDE_BODY.encode()))["body"]
        assert json.load(body)["content"][0]["text"] == "a"
        assert b'"b"' in b"".join(bedrock.invoke_model(modelId=MODEL, body=CLAUDE_BODY)["body"].iter_chunks(7))
        list(bedrock.invoke_model_with_response_stream(modelId=MODEL, body=CLAUDE_BODY)["body"])
        bedrock.invoke_model(modelId="openai.gpt-oss-20b-1:0", body=CLAUDE_BODY)["body"].read()
    assert provider.requests[0].body == CLAUDE_BODY.encode()
    assert [(call.text, call.state) for call in ledger.wait("r").calls] == [(text, "completed") for text in "abcd"]


def test_other_model_traffic_is_shown_and_a_consequential_run_refuses_it(ledger, provider, bedrock):
    provider.script(Raw(b'{"generation": "a"}'), Raw(b"{}"))
    with ledger.run("w", run_id="plain"):
        assert bedrock.invoke_model(modelId="meta.llama3", body="{}")["body"].read() == b'{"generation": "a"}'
    assert len(ledger.wait("plain").other_requests) == 1
    with ledger.run("w", run_id="r", consequential=True):
        bedrock.invoke_model(modelId="amazon.titan-embed-text-v2:0", body="{}")
        with pytest.raises(UnknownEventError):
            bedrock.invoke_model(modelId="meta.llama3", body="{}")
    assert len(provider.requests) == 2


@pytest.mark.parametrize("answer", [Raw(b"{}"), HttpError(400)])
def test_a_model_call_that_is_not_read_keeps_its_run_from_completing(ledger, provider, bedrock, answer):
    provider.script(Reply("a"), Raw(b"{}"), answer)
    with ledger.run("w", run_id="r"):
        bedrock.invoke_model(modelId=MODEL, body=CLAUDE_BODY)["body"].read()
        bedrock.invoke_model(modelId="amazon.titan-embed-text-v2:0", body="{}")
        with contextlib.suppress(bedrock.exceptions.ClientError):
            bedrock.invoke_model(modelId="meta.llama3-8b-instruct-v1:0", body="{}")
    view = ledger.wait("r")
    assert (view.state, view.reason) == ("incomplete", "unread_traffic")
    assert [each.purpose for each in view.other_requests] == ["other", "unread"]


@pytest.mark.anyio
@pytest.mark.parametrize("consequential", [True, False])
async def test_aiobotocore(ledger, provider, consequential):
    provider.script(*[Reply(["a", "b"])] * 5, HttpError(429), Reply("a", unknown="event"))
    async with async_client(provider.url) as bedrock:
        plain = [await ask_async(bedrock), await ask_async(bedrock, True)]
        ledger.instrument()
        async with ledger.run("w", run_id="r", consequential=consequential):
            assert [await ask_async(bedrock), await ask_async(bedrock, True)] == plain
            async with (await bedrock.invoke_model(modelId=MODEL, body=CLAUDE_BODY))["body"] as body:
                assert b'"ab"' in await body.read()
            with pytest.raises(bedrock.exceptions.ThrottlingException):
                await ask_async(bedrock, True)
        async with ledger.run("w", consequential=True):
            with pytest.raises(UnknownEventError):
                await ask_async(bedrock, True)
    assert [state for _, state in states(ledger)] == ["completed"] * 3 + ["failed"]


@pytest.mark.anyio
async def test_aiobotocore_on_httpx_is_recorded_once(ledger, provider):
    provider.script(Reply("a"), Reply("b"))
    ledger.instrument()
    async with async_client(provider.url, http_session_cls=HttpxSession) as bedrock, ledger.run("w", run_id="r"):
        await ask_async(bedrock)
        assert b'"b"' in await (await bedrock.invoke_model(modelId=MODEL, body=CLAUDE_BODY))["body"].read()
    assert states(ledger) == [("bedrock.converse", "completed"), ("anthropic.messages", "completed")]


def test_a_playback_gives_the_same_and_sends_nothing(ledger, provider):
    async def awaited(ledger):
        async with async_client(provider.url) as bedrock:
            return [await ask_async(ledger.boto_client(bedrock), streamed) for streamed in (True, False)]

    def application(ledger):
        bedrock = ledger.boto_client(client(provider.url, attempts=2))
        with ledger.run("w", run_id="r"):
            heard = [ask(bedrock), ask(bedrock, True), *asyncio.run(awaited(ledger))]
            with pytest.raises(ClientError) as raised:
                ask(bedrock)
        return heard, str(raised.value)

    provider.script(Raw([], drop=True), *(Reply(["é", str(n)]) for n in range(4)), HttpError(400, "Bad"))
    first = application(ledger)
    with Playback(ledger._runtime, "r") as playback, Ledger(replay=playback.url) as replaying:
        assert application(replaying) == first
        assert playback.summary().is_same
        with pytest.raises(PlaybackError):
            replaying.boto_client(client(provider.url)).converse(modelId="another", messages=HI)
        assert playback.environment["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] == playback.url
    assert len(provider.requests) == 6
