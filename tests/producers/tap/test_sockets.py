"""WebSockets of the real SDKs, against the scripted provider."""

import asyncio
import contextlib
import contextvars
import json

import openai
import pytest
import websockets.sync.client
from google import genai
from openai.types.beta import BetaResponsesClientEvent, BetaResponsesServerEvent
from websockets.exceptions import ConnectionClosedError

from runfold import Ledger
from runfold.producers.adapters.openai_responses.adapter import EVENTS
from runfold.producers.errors import HostedToolError, UnknownEventError
from runfold.producers.recording.sockets import ACKNOWLEDGEMENTS, UPLOADS
from runfold.schemas import Api, Kind, RunfoldError
from runfold.testing import UNKNOWN_TYPE, HttpError, Raw, Reply, Stall, ToolCall, Usage, WebSearch, render
from runfold.workflows.hosted.policy import HostedPolicy
from tests.sdks import KEY, logged, stored_bytes
from tests.sockets import ENDINGS, ask, read_reply
from tests.workflows.shop import POLICY, Shop


def outcome(thing):
    return thing.state, thing.reason


def messages(reply):
    return [frame.partition(b"data: ")[2].strip() for frame in render(reply, Api.OPENAI_RESPONSES)]


@pytest.mark.parametrize("beta", [False, True])
def test_each_create_is_a_call_of_the_run_in_which_it_is_sent(ledger, provider, sdks, beta):
    provider.script(Reply(["Hel", "lo"], id="resp_1"), Reply("again"), Reply("other"))
    with (sdks.openai.beta if beta else sdks.openai).responses.connect() as socket:
        with ledger.run("w", run_id="a"):
            ask(socket, f"my key is {KEY}")
            ask(socket, "more", previous_response_id="resp_1")
        with ledger.run("w", run_id="b", consequential=True):
            ask(socket)
    first, second = ledger.wait("a"), ledger.wait("b")
    assert (first.state, [call.text for call in first.calls]) == ("completed", ["Hello", "again"])
    assert (second.state, [call.text for call in second.calls]) == ("completed", ["other"])
    assert (first.input_tokens, len(provider.sockets)) == (20, 1)
    assert [each.detail.request.continues for each in logged(ledger, Kind.CALL_STARTED)] == [None, "resp_1", None]
    assert KEY in provider.sockets[0].headers["authorization"]
    assert KEY.encode() not in stored_bytes(ledger)


@pytest.mark.parametrize("warm_up", [{"generate": False}, {"prompt_cache_options": {"prewarm": True}}])
def test_a_warm_up_is_no_answer_and_no_evidence(ledger, provider, sdks, warm_up):
    nothing, tool = Reply(""), Reply(tool_calls=[ToolCall("f", {})])
    stories = [
        ([(HttpError(500), {}), (nothing, warm_up)], "failed"),
        ([(tool, {}), (nothing, warm_up)], "waiting_for_tool"),
        ([(nothing, warm_up)], "incomplete"),
        ([(HttpError(500), warm_up), (Reply("a"), {})], "completed"),
        ([(Reply("a"), {}), (HttpError(500), warm_up), (nothing, warm_up)], "completed"),
    ]
    for number, (steps, state) in enumerate(stories):
        with sdks.openai.responses.connect() as socket, ledger.run("w", run_id=f"r{number}"):
            for answer, options in steps:
                provider.script(answer)
                socket.send({"type": "response.create", "model": "m", "input": "x", **options})
                read_reply(socket)
        assert ledger.wait(f"r{number}").state == state, number


def test_instrument_takes_clients_without_a_tap_and_leaves_other_sockets(ledger, provider):
    provider.responder = lambda request: Reply("ok") if request.api else Raw(b"pong")
    client, url = openai.OpenAI(api_key=KEY, base_url=provider.url + "/v1"), provider.url.replace("http", "ws")
    with ledger.run("w", run_id="r", consequential=True):
        with ledger.instrument():
            with client.responses.connect() as socket:
                ask(socket)
            with websockets.sync.client.connect(url + "/prices") as other:
                other.send("ping")
                assert other.recv() == "pong"
            with pytest.raises(UnknownEventError), ledger.run("w", run_id="child"):
                websockets.sync.client.connect(url + "/v1/realtime")
        with client.responses.connect() as socket:
            ask(socket)
    view = ledger.wait("r")
    assert (len(view.calls), view.other_requests) == (1, [])


@pytest.mark.anyio
async def test_lanes_interleave_and_each_is_answered_in_order(ledger, provider, sdks):
    stall = Stall()
    provider.script(Reply(["a", "1"], stall=stall, after=1), Reply("a2"), Reply("b"))
    async with sdks.async_openai.responses.connect() as socket:
        for run_id, lane in (("a1", "a"), ("a2", "a"), ("b", "b")):
            async with ledger.run("w", run_id=run_id, consequential=run_id == "a1"):
                await socket.response.create(model="m", input=run_id, stream_id=lane)
        ended = []
        while len(ended) < 3:
            if (event := await socket.recv()).type in ENDINGS:
                ended.append(event.stream_id)
                stall.release()
    assert ended == ["b", "a", "a"]
    for run_id in ("a1", "a2", "b"):
        view = await asyncio.to_thread(ledger.wait, run_id)
        assert (view.state, [call.text for call in view.calls]) == ("completed", [run_id])


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (HttpError(400, "previous response not found"), ("failed", "http_error")),
        (Reply("x", error="overloaded"), ("failed", "provider_error")),
        (Reply("x", cut=True), ("incomplete", "stream_cut")),
        (Reply("x", drop=True), ("incomplete", "connection_lost")),
    ],
)
def test_a_reply_that_ends_badly_never_completes(ledger, provider, sdks, answer, expected):
    provider.script(answer)
    with ledger.run("w", run_id="r"), sdks.openai.responses.connect() as socket:  # noqa: SIM117
        with contextlib.suppress(ConnectionClosedError):
            ask(socket)
    assert outcome(ledger.wait("r")) == expected


def test_a_failure_after_an_error_is_not_taken_for_the_next_reply(ledger, provider, sdks):
    failed = {"type": "response.failed", "response": {"id": "resp_1", "status": "failed"}}
    error = {"type": "error", "sequence_number": 1, "error": {"message": "no", "type": "server_error"}}
    provider.script(Raw([messages(Reply())[0], json.dumps(error).encode(), json.dumps(failed).encode()]), Reply("ok"))
    with sdks.openai.responses.connect() as socket:
        with ledger.run("w", run_id="bad"):
            ask(socket)
        with ledger.run("w", run_id="good", consequential=True):
            assert ask(socket)[-1].type == "response.failed"
            read_reply(socket)
    assert (ledger.wait("bad").state, ledger.wait("good").state) == ("failed", "completed")


@pytest.mark.parametrize("closes", [True, False])
def test_a_reply_that_is_left_midway_is_incomplete(ledger, provider, sdks, closes):
    provider.script(Reply("x", stall=Stall()))
    with sdks.openai.responses.connect() as socket:
        with ledger.run("w", run_id="r"):
            socket.response.create(model="m", input="hi")
            socket.recv()
            if closes:
                socket.close()
        assert outcome(ledger.wait("r")) == ("incomplete", "reader_left")


def test_a_reconnected_socket_is_recorded_too(ledger, provider, sdks):
    provider.script(Reply("lost", drop=True), Reply("ok"))

    def send_again(event):
        socket.response.create(model="m", input="hi")

    connecting = sdks.openai.responses.connect(on_reconnecting=send_again, initial_delay=0)
    with ledger.run("w", run_id="r"), connecting as socket:
        ask(socket)
    view = ledger.wait("r")
    assert (view.state, [call.reason for call in view.calls]) == ("completed", ["connection_lost", None])
    assert len(provider.sockets) == 2


def test_an_unknown_event_stops_a_consequential_run_unseen_and_the_socket_serves_the_next(ledger, provider, sdks):
    provider.script(Reply(["a", "b"], unknown="event", after=1), Reply("next", unknown="event"))
    seen = []
    with sdks.openai.responses.connect() as socket:
        with ledger.run("w", run_id="stopped", consequential=True):
            socket.response.create(model="m", input="hi")
            with pytest.raises(UnknownEventError):
                seen.extend(event.type for event in socket)
            with pytest.raises(UnknownEventError):
                ask(socket)
        with ledger.run("w", run_id="ordinary"):
            events = ask(socket)
    assert seen[-1] == "response.output_text.delta"
    assert events[0].type == "response.created"
    assert any(UNKNOWN_TYPE in event.type for event in events)
    assert outcome(ledger.wait("stopped")) == ("failed", "unknown_event")
    assert (ledger.wait("ordinary").state, len(provider.requests)) == ("completed", 2)


def test_an_unknown_event_between_replies_stops_a_consequential_run(ledger, provider, sdks):
    provider.script(Raw([*messages(Reply("ok")), b'{"type": "session.moved"}']))
    with ledger.run("w", run_id="r", consequential=True), sdks.openai.responses.connect() as socket:
        ask(socket)
        with pytest.raises(UnknownEventError, match=r"session\.moved"):
            socket.recv()
    assert outcome(ledger.wait("r")) == ("failed", "unknown_event")


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_guarded_tool_runs_only_for_a_request_whose_reply_ended(provider, tmp_path, is_cut):
    provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1", "cents": 5}, "c1")], cut=is_cut), Reply("done"))
    (policy := tmp_path / "policy.cedar").write_text(POLICY)
    shop = Shop()
    with Ledger(policy=policy) as ledger:
        client = openai.OpenAI(api_key=KEY, base_url=provider.url + "/v1", http_client=ledger.http_client())
        with client.responses.connect() as socket, ledger.run("w", run_id="r", principal="agent", consequential=True):
            ask(socket)
            with pytest.raises(RunfoldError) if is_cut else contextlib.nullcontext():
                shop.refund_tool()("1", 5)
                ask(socket, [{"type": "function_call_output", "call_id": "c1", "output": "ok"}])
        view = ledger.wait("r")
    assert (view.state, shop.sends) == (("incomplete", 0) if is_cut else ("completed", 1))
    assert is_cut or view.tools[0].call_id == "c1"


def test_a_spend_cap_stops_the_next_call(ledger, provider, sdks):
    provider.script(Reply("ok", usage=Usage(input=50_000, output=10_000)))
    with sdks.openai.responses.connect() as socket, ledger.run("w", run_id="r", spend_cap=1):
        ask(socket)
        with pytest.raises(RunfoldError, match="spend cap"):
            ask(socket, "more")
    assert (outcome(ledger.wait("r")), len(provider.requests)) == (("failed", "spend_cap"), 1)


def test_a_hosted_policy_judges_requests_and_replies_and_refuses_what_is_unread(ledger, provider, sdks):
    provider.script(Reply("x", search=WebSearch("q")))
    with sdks.openai.responses.connect() as socket, ledger.run("w", run_id="r", hosted=HostedPolicy()):
        with pytest.raises(HostedToolError):
            ask(socket, tools=[{"type": "web_search"}])
        with pytest.raises(HostedToolError):
            sdks.openai.realtime.connect(model="m").enter()
        assert (provider.requests, len(provider.sockets)) == ([], 1)
        with pytest.raises(HostedToolError):
            ask(socket)
    assert ledger.wait("r").calls[0].reason == "hosted_policy"


@pytest.mark.parametrize("options", [{"capture": "metadata"}, {"redact": lambda text: text.replace("Secret", "*")}])
def test_capture_and_redaction_hold(provider, options):
    provider.script(Reply(["a Sec", "ret"]))
    with Ledger(**options) as ledger:
        client = openai.OpenAI(api_key=KEY, base_url=provider.url + "/v1", http_client=ledger.http_client())
        with ledger.run("w", run_id="r"), client.responses.connect() as socket:
            ask(socket, "my Secret")
        assert ledger.wait("r").state == "completed"
        assert b"Secret" not in stored_bytes(ledger)


def test_a_socket_that_a_run_opens_and_hands_on_is_unread_in_that_run(ledger, provider, sdks):
    provider.script(Reply("ok"), Raw(b"{}"))
    with ledger.run("w", run_id="r"), sdks.openai.realtime.connect(model="m") as socket:
        sdks.call()
        contextvars.Context().run(socket.response.create)
    assert ledger.wait("r").reason == "unread_traffic"


def test_realtime_is_unread_until_a_verdict_accepts_it(ledger, provider, sdks):
    provider.script(Reply("ok"), Raw(b'{"type": "response.done"}'))
    with sdks.openai.realtime.connect(model="m") as socket:
        with ledger.run("w", run_id="ordinary"):
            sdks.call()
            socket.response.create()
            assert socket.recv().type == "response.done"
        with ledger.run("w", run_id="consequential", consequential=True):
            for use in (socket.response.create, socket.recv, sdks.openai.realtime.connect(model="m").enter):
                with pytest.raises(UnknownEventError, match="/v1/realtime"):
                    use()
    view = ledger.wait("ordinary")
    assert outcome(view) == ("incomplete", "unread_traffic")
    assert [(each.purpose, each.path[:12]) for each in view.other_requests] == [("unread", "/v1/realtime")]
    ledger.verdict("ordinary", "accepted")
    assert ledger.wait("ordinary").state == "completed"
    assert outcome(ledger.wait("consequential")) == ("failed", "unknown_event")
    assert (len(provider.requests), len(provider.sockets)) == (2, 1)


def test_steering_is_unread_and_its_successor_is_not_taken_for_a_call(ledger, provider, sdks):
    opening = {"type": "response.created", "response": {"id": "resp_2", "previous_response_id": "resp_1"}}
    successor = Raw([json.dumps(opening).encode(), *messages(Reply("steered"))[1:]])
    provider.script(Reply("one", id="resp_1"), successor, Reply("two"))
    with ledger.run("w", run_id="r"), sdks.openai.responses.connect() as socket:
        ask(socket)
        socket.response.steer(input="shorter", previous_response_id="resp_1")
        ask(socket, "another")
        read_reply(socket)
    view = ledger.wait("r")
    assert (view.reason, [call.text for call in view.calls]) == ("unread_traffic", ["one", "two"])


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore:.*xperimental")
@pytest.mark.parametrize("instruments", [False, True])
async def test_geminis_sockets_are_refused_before_they_connect(ledger, provider, instruments):
    options = {"base_url": provider.url} if instruments else ledger.genai_options(base_url=provider.url)
    client = genai.Client(api_key=KEY, http_options=options).aio
    with ledger.instrument() if instruments else contextlib.nullcontext():
        for run_id, connect in (("live", client.live.connect(model="m")), ("gi", client.interactions.connect("i"))):
            with pytest.raises(Exception, match=r"unknown endpoint|setup failed"):
                async with ledger.run("w", run_id=run_id, consequential=True), connect:
                    pass
            assert outcome(await asyncio.to_thread(ledger.wait, run_id)) == ("failed", "unknown_event")
    assert provider.sockets == []
    assert KEY.encode() not in stored_bytes(ledger)


def test_every_event_of_the_sdk_is_accounted_for():
    def tags(union):
        return {each.model_fields["type"].annotation.__args__[0] for each in union.__args__[0].__args__}

    assert tags(BetaResponsesServerEvent) - EVENTS == ACKNOWLEDGEMENTS
    assert tags(BetaResponsesClientEvent) - UPLOADS == {"response.create", "response.steer", "response.inject"}
