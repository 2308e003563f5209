import asyncio
import contextlib
import re
import sqlite3

import anthropic
import httpx2
import openai
import pytest

from runfold import Ledger, UnknownEventError
from runfold.replay.json_diff import mismatches
from runfold.replay.playback import Playback, PlaybackError
from runfold.replay.playback.player import divergence
from runfold.runtime.runtime import UnknownRunError
from runfold.schemas import Api
from runfold.testing import UNKNOWN_TYPE, Embeddings, HttpError, Raw, Reply, Stall
from tests.apis import SDK_APIS
from tests.producers.adapters.sessions.wire import GPT, body, gpt_session, gpt_turn, stream
from tests.producers.tap.clouds import clients
from tests.sdks import KEY, Sdks
from tests.server.serving import client_of, serving


def record(ledger, provider, application, *replies, **options):
    provider.script(*replies)
    with ledger.run("w", run_id="r", **options):
        return application(Sdks(ledger, provider.url))


def asking(*prompts):
    return lambda sdks: [sdks.call(streamed=False, prompt=prompt).output_text for prompt in prompts]


def said(reply):
    parts = reply if isinstance(reply, list) else [reply]
    return [part.model_dump(exclude={"sdk_http_response"}) for part in parts]


def test_every_api_gives_its_sdk_the_same_replies_sync_and_async(ledger, provider, again):
    calls = [(api, streamed) for api in SDK_APIS for streamed in (True, False)]

    async def awaited(sdks):
        return [said(await sdks.acall(*call)) for call in calls]

    def application(sdks):
        return [said(sdks.call(*call)) for call in calls] + asyncio.run(awaited(sdks))

    first = record(ledger, provider, application, *(Reply(["é", str(n)], gzip=n % 3 == 0) for n in range(20)))
    playback, replaying = again()
    assert record(replaying, provider, application) == first
    assert (playback.summary().is_same, len(playback.summary().played)) == (True, 20)
    assert replaying.wait("r").state == "completed"


def test_clouds_and_agent_sessions(ledger, provider, again):
    def application(sdks):
        claudes = [client(sdks.ledger, provider.url) for client in (clients.bedrock, clients.claude_on_vertex)]
        heard = [said(list(clients.ask_claude(client))) for client in claudes]
        with sdks.openai.beta.agents.sessions.stream(GPT, input="Hi") as live:
            live.until_done()
        return heard

    session = body(gpt_session()), stream(*gpt_turn(1, "Done")), Raw(b"", 202)
    first = record(ledger, provider, application, Reply("a"), Reply("b"), *session)
    playback, replaying = again()
    assert record(replaying, provider, application) == first
    assert [call.text for call in replaying.wait("r").calls] == ["a", "b", "Done"]
    assert playback.summary().is_same


def test_errors_retries_and_headers_are_played_to_a_client_without_runfold(ledger, provider, again):
    def application(client):
        reply = client.responses.with_raw_response.create(model="m", input="hi")
        with pytest.raises(openai.NotFoundError, match="No such model"):
            client.responses.create(model="gone", input="hi")
        return reply.retries_taken, reply.headers["x-request-id"], reply.content

    replies = HttpError(429, retry_after=0.001), Raw(b"", drop=True), Reply("Hi", headers={"x-request-id": "req_7"})
    first = record(ledger, provider, lambda sdks: application(sdks.openai), *replies, HttpError(404, "No such model"))
    playback, _ = again()
    with openai.OpenAI(api_key="any", base_url=playback.environment["OPENAI_BASE_URL"]) as client:
        assert application(client) == first
    assert first[:2] == (2, "req_7")
    assert playback.summary().is_same


@pytest.mark.parametrize("fault", ["cut", "drop", "stall", "silence"])
def test_a_stream_fails_where_and_as_it_did(ledger, provider, again, fault):
    def application(sdks):
        times_out = sdks.ledger is ledger and fault in ("stall", "silence")
        heard, client = [], sdks.openai.with_options(timeout=0.3 if times_out else 30, max_retries=0)
        try:
            for event in client.responses.create(model="m", input="hi", stream=True):
                heard += [event.type]
        except (openai.OpenAIError, httpx2.HTTPError) as error:
            heard += [type(error)]
        return heard

    faults = {fault: Stall() if fault == "stall" else True}
    reply = Raw([Stall(), b"late"]) if fault == "silence" else Reply(["a", "b"], after=1, **faults)
    first = record(ledger, provider, application, reply)
    _, replaying = again()
    assert record(replaying, provider, application) == first
    assert replaying.wait("r").reason == ledger.wait("r").reason is not None


def test_a_reader_that_left_leaves_again(ledger, provider, again):
    def application(sdks):
        with sdks.start() as stream:
            return next(event.delta for event in stream if event.type.endswith("text.delta"))

    record(ledger, provider, application, Reply(["a", "b"], after=1, stall=Stall()))
    _, replaying = again()
    assert record(replaying, provider, application) == "a"
    assert replaying.wait("r").reason == "reader_left"


def test_polls_come_in_their_order(ledger, provider, again):
    def application(sdks):
        states = [sdks.openai.responses.create(model="m", input="hi", background=True).status]
        while states[-1] != "completed":
            states.append(sdks.openai.responses.retrieve("resp_1").status)
        return states

    states = ["queued", "queued", "in_progress", "completed"]
    bodies = [{"id": "resp_1", "object": "response", "status": state, "output": []} for state in states]
    record(ledger, provider, application, *(body(each) for each in bodies))
    playback, replaying = again()
    assert record(replaying, provider, application) == states
    assert playback.summary().is_same


def test_parallel_calls_and_children_get_their_own_replies_in_any_order(ledger, provider, again):
    async def gathered(sdks, prompts):
        async def one(prompt):
            async with sdks.ledger.run("child"):
                return (await sdks.acall(streamed=False, prompt=prompt)).output_text

        return await asyncio.gather(*map(one, prompts))

    provider.responder = lambda request: Reply(request.json["input"].upper())
    record(ledger, provider, lambda sdks: asyncio.run(gathered(sdks, "abcd")))
    playback, replaying = again()
    assert record(replaying, provider, lambda sdks: asyncio.run(gathered(sdks, "dbca"))) == list("DBCA")
    assert playback.summary().is_same


def test_a_request_that_differs_is_reported_and_gets_the_nearest_reply(ledger, provider, again):
    record(ledger, provider, asking("one", "Today is Monday", "three"), Reply("1"), Reply("2"), Reply("3"))
    playback, replaying = again()
    assert record(replaying, provider, asking("one", "Today is Friday")) == ["1", "2"]
    summary = playback.summary()
    assert list(map(str, summary.differences)) == [
        'request 2 (POST /v1/responses) differs at $.input: recorded "Today is Monday", sent "Today is Friday"'
    ]
    assert (summary.not_asked_for, summary.is_same) == (["request 3 (POST /v1/responses)"], False)


def test_a_request_without_an_answer_is_refused_once(ledger, provider, again):
    record(ledger, provider, asking("one"), Reply("1"))
    playback, replaying = again()
    sdks = Sdks(replaying, provider.url)
    with pytest.raises(PlaybackError, match='at the URL: recorded "POST /v1/responses", sent "POST /v1/messages"'):
        sdks.call(Api.ANTHROPIC_MESSAGES)
    with pytest.raises(PlaybackError, match=r"at \$.stream: recorded false, sent true"):
        sdks.call(prompt="one")
    asking("one")(sdks)
    with pytest.raises(PlaybackError, match="no further request"):
        asking("one")(sdks)
    with pytest.raises(anthropic.BadRequestError, match="no further request"):
        anthropic.Anthropic(api_key="any", base_url=playback.url).messages.create(model="m", max_tokens=1, messages=[])
    assert len(playback.summary().refused) == 4


@pytest.mark.parametrize(
    ("recorded", "sent", "expected"),
    [
        ({"a": 1, "b": 2}, {"b": 2.0, "a": 1}, []),
        ({"a": [1]}, {"a": [True]}, [("$.a[0]", "1", "true")]),
        ({"a b": None}, {}, [('$["a b"]', "null", None)]),
        ([], [{"x": 1}], [("$[0]", None, '{"x": 1}')]),
        ("x" * 900 + "a", "x" * 900 + "b", [("$", "..." + "x" * 40 + 'a"', "..." + "x" * 40 + 'b"')]),
        ("", KEY, [("$", '""', '"[removed]"')]),
    ],
)
def test_where_values_differ(recorded, sent, expected):
    found = [divergence("it", each) for each in mismatches(recorded, sent)]
    assert [(each.path, each.recorded, each.sent) for each in found] == expected


def test_credentials_are_no_difference_and_are_never_told(ledger, provider):
    def send(client, url, secret, prompt):
        tools = [{"type": "mcp", "server_url": "https://mcp.example", "authorization": secret}]
        asked = {"model": "m", "tools": tools, "input": prompt}
        client.post(f"{url}/v1/responses?key={secret}", json=asked, headers={"authorization": f"Bearer {secret}"})

    provider.script(Reply("1"), Reply("2"))
    with ledger.run("w", run_id="r"):
        for prompt in "ab":
            send(ledger.http_client(), provider.url, "first-secret-1", prompt)
    told = []
    with Playback(ledger._runtime, "r", on_line=told.append) as playback:
        for prompt in ("a", "my other-secret-2", "one too many"):
            send(httpx2, playback.url, "other-secret-2", prompt)
    first = playback.summary().differences[0]
    assert (first.path, first.sent) == ("$.input", '"my [removed]"')
    assert "secret-" not in f"{told} {playback.summary()}"


def masked(text):
    return re.sub(r"\d{16}", "[card]", text)


def test_a_redacted_run_is_compared_as_it_was_kept(provider):
    def application(sdks):
        text = sdks.call(streamed=False, prompt="Card 4111111111111111").output_text
        sdks.call(streamed=False, prompt=text)
        sdks.call(prompt="Spell it")
        return text

    with Ledger(redact=masked) as ledger:
        record(
            ledger, provider, application, Reply("Is 4111111111111111 yours?"), Reply("Yes"), Reply(["4111" * 2] * 2)
        )
        with Playback(ledger._runtime, "r") as playback, Ledger(replay=playback.url, redact=masked) as replaying:
            with pytest.raises(PlaybackError, match=r"request 3 .* its frames held text that was redacted"):
                record(replaying, provider, application)
            assert replaying.wait("r").calls[0].text == "Is [card] yours?"
    summary = playback.summary()
    assert (len(summary.played), summary.differences) == (2, [])
    assert "request 1 (POST /v1/responses) is played as it was kept" in summary.notes[1]


def test_what_cannot_be_played_says_why(ledger, provider):
    record(ledger, provider, asking("one"), Reply("1"), capture="metadata")
    with pytest.raises(PlaybackError, match="captured as metadata"):
        Playback(ledger._runtime, "r")
    with pytest.raises(UnknownRunError):
        Playback(ledger._runtime, "other")
    with ledger.run("w", run_id="empty"):
        pass
    with pytest.raises(PlaybackError, match="no model call"):
        Playback(ledger._runtime, "empty")


def test_embeddings_have_no_recorded_body(ledger, provider, again):
    def application(sdks):
        asking("one")(sdks)
        sdks.openai.embeddings.create(model="e", input="x")

    record(ledger, provider, application, Reply("1"), Embeddings())
    _, replaying = again()
    with pytest.raises(PlaybackError, match=r"embeddings\) cannot be played: only model calls"):
        record(replaying, provider, application)


def test_with_part_of_the_log_gone_only_exact_requests_are_answered(ledger, provider, again):
    record(ledger, provider, asking("one"), Reply("1"))
    ledger.wait("r")
    end = ledger._runtime.backend.log.end()
    record(ledger, provider, asking("two"), Reply("2"))
    ledger.wait("r")
    with contextlib.closing(sqlite3.connect(ledger.settings.dir / "log.db")) as db, db:
        db.execute("DELETE FROM bundles WHERE last_offset < ?", [end])
    playback, replaying = again()
    with pytest.raises(PlaybackError, match="no longer holds"):
        record(replaying, provider, asking("one"))
    assert record(replaying, provider, asking("two")) == ["2"]
    assert not playback.summary().is_same


@pytest.mark.parametrize("is_allowed", [True, False])
def test_an_unknown_event_stops_the_run_only_if_it_did(ledger, provider, again, is_allowed):
    def stops(ledger, *replies):
        try:
            record(ledger, provider, Sdks.call, *replies, consequential=True)
        except UnknownEventError:
            return True
        return False

    if is_allowed:
        ledger.quarantine.allow(UNKNOWN_TYPE, actor="ann", reason="Harmless.")
    assert stops(ledger, Reply("Hi", unknown="event")) == stops(again()[1]) == (not is_allowed)


def test_neither_a_users_transport_nor_the_gateway_reaches_the_provider(ledger, provider, again):
    record(ledger, provider, asking("hi", "hi"), Reply("1"), Reply("2"))
    _, replaying = again()
    own = replaying.http_client(transport=httpx2.HTTPTransport())
    ask = {"model": "m", "input": "hi", "stream": False}
    assert openai.OpenAI(api_key=KEY, base_url=provider.url, http_client=own).responses.create(**ask).output_text == "1"
    with replaying.instrument():
        assert openai.OpenAI(api_key=KEY, base_url=provider.url).responses.create(**ask).output_text == "2"
    with serving(replaying, provider.url) as url:
        assert client_of(url).post("/openai/v1/responses", json=ask).status_code == 503


def test_a_web_page_gets_nothing_and_a_wrong_address_is_named(ledger, provider, again):
    record(ledger, provider, asking("hi"), Reply("1"))
    playback, _ = again()
    response = httpx2.post(playback.url + "/v1/responses", json={}, headers={"origin": "null"}, timeout=60)
    assert (response.status_code, playback.summary().played) == (400, [])
    with pytest.raises(PlaybackError, match="Nothing can listen"):
        Playback(ledger._runtime, "r", port=httpx2.URL(playback.url).port)
    with pytest.raises(PlaybackError, match="RUNFOLD_REPLAY is the address"):
        Ledger(replay="yes please")


@pytest.mark.parametrize("base", ["", "/runfold-playback", "/runfold-playback/" + "0" * 32])
@pytest.mark.parametrize("path", ["/v1/responses", "/runfold/session"])
def test_another_user_of_the_machine_gets_nothing_without_the_key(ledger, provider, again, base, path):
    record(ledger, provider, asking("hi"), Reply("Private words."))
    playback, _ = again()
    response = httpx2.post(
        httpx2.URL(playback.url).copy_with(path=base + path), json={"model": "m", "input": "hi"}, timeout=60
    )
    assert (response.status_code, playback.summary().played) == (400, [])
    assert "with its key" in response.text
