"""WebSockets through the gateway, between the real SDK and the scripted provider."""

import contextlib
import json
import time

import openai
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from runfold.producers.gateway import limits
from runfold.testing import UNKNOWN_TYPE, Raw, Reply, Stall
from tests.log.kafka.support import eventually
from tests.sdks import KEY, stored_bytes
from tests.server.serving import serving
from tests.sockets import ask, read_reply

WRITER, READER = "w" * 20, "r" * 20


def client(url, **headers):
    named = {f"Runfold-{name.title()}": value for name, value in headers.items()}
    return openai.OpenAI(api_key=KEY, base_url=url + "/openai/v1", default_headers=named)


def refusal(url, path="/openai/v1/responses", **headers):
    with pytest.raises(InvalidStatus) as raised, connect(url.replace("http", "ws") + path, additional_headers=headers):
        pass
    return raised.value.response.status_code, bytes(raised.value.response.body)


def test_calls_on_a_socket_are_entries_of_the_named_run(ledger, provider, gateway):
    provider.script(Reply(["Hel", "lo"]), Reply("x" * 100_000))
    with client(gateway, run="r", tenant="acme").responses.connect() as socket:
        assert ask(socket)[-1].response.output_text == "Hello"
        assert ask(socket, "y" * 100_000, stream_id="side")[-1].stream_id == "side"
        view = ledger.wait("r")
    assert (view.state, view.tenant, len(view.entries), view.calls[0].text) == ("completed", "acme", 2, "Hello")
    [handshake] = provider.sockets
    assert KEY in handshake.headers["authorization"]
    assert not any(name.startswith("runfold-") for name in handshake.headers)
    assert KEY.encode() not in stored_bytes(ledger)


def test_either_side_may_leave_in_mid_reply(ledger, provider, gateway):
    provider.script(Reply("x", stall=Stall()), Reply("x", cut=True), Reply("x", drop=True))
    with client(gateway, run="reader_left").responses.connect() as socket:
        socket.response.create(model="m", input="hi")
        socket.recv()
    with client(gateway, run="stream_cut").responses.connect() as socket:
        ask(socket)
    with client(gateway, run="connection_lost").responses.connect() as socket, pytest.raises(ConnectionClosedError):
        ask(socket)
    for reason in ("reader_left", "stream_cut", "connection_lost"):
        view = ledger.wait(reason)
        assert (view.state, view.reason) == ("incomplete", reason)


def test_a_consequential_run_gets_an_error_in_place_of_an_unknown_event(ledger, provider, gateway):
    provider.script(Reply("x", unknown="event"))
    with client(gateway, run="r", consequential="true").responses.connect() as socket:
        events = ask(socket, stream_id="a")
        assert ledger.wait("r").reason == "unknown_event"
        [again] = ask(socket)
    assert not any(UNKNOWN_TYPE in event.type for event in events)
    assert (events[-1].error.code, events[-1].stream_id) == ("unknown_event", "a")
    assert (again.status, len(provider.requests)) == (422, 1)


def test_other_paths_pass_unread_or_are_refused(ledger, provider, gateway):
    provider.script(Raw(b'{"type": "response.done"}'))
    with client(gateway, run="ordinary").realtime.connect(model="m") as socket:
        socket.response.create()
        assert socket.recv().type == "response.done"
    eventually(lambda: ledger.wait("ordinary").reason == "unread_traffic")  # The gateway leaves after its client.
    status, body = refusal(gateway, "/gemini/ws/live", **{"Runfold-Run": "r", "Runfold-Consequential": "true"})
    assert (status, json.loads(body)["error"]["code"], len(provider.sockets)) == (422, 422, 1)
    assert ledger.wait("r").state == "failed"


def test_a_handshake_is_checked_as_any_request_is(ledger, provider, gateway):
    assert refusal(gateway, Origin="https://example.com")[0] == 403
    assert refusal(gateway, **{"Runfold-Consequential": "maybe"})[0] == 400
    assert refusal(gateway, "/api/runs")[0] == 403
    provider.script(Reply("ok"))
    with serving(ledger, provider.url, f"{WRITER}:writer:acme,{READER}:reader") as url:
        assert (refusal(url)[0], refusal(url, **{"Runfold-Token": READER})[0]) == (401, 403)
        assert provider.sockets == []
        with client(url, token=WRITER, tenant="other").responses.connect() as socket:
            assert ask(socket)[0].status == 403
        with client(url, token=WRITER, run="r").responses.connect() as socket:
            ask(socket)
    assert (ledger.wait("r").tenant, len(provider.requests)) == ("acme", 1)


def test_an_upstreams_refusal_is_passed_on(ledger, provider, gateway):
    with serving(ledger, gateway, f"{WRITER}:writer") as url:  # The first gateway is this one's upstream.
        status, body = refusal(url, "/openai/openai/v1/responses", **{"Runfold-Token": WRITER, "Origin": "https://a.b"})
    assert (status, b"no other site" in body) == (403, True)


def test_calls_on_a_socket_count_against_the_limits(ledger, provider, gateway, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS_PER_TOKEN", 2)
    monkeypatch.setattr(limits, "MAX_JSON_VALUES", 1000)
    provider.script(Reply("x", stall=(stall := Stall())), Reply("y"))
    with client(gateway, run="r").responses.connect() as socket:
        socket.response.create(model="m", input="hi")
        assert (ask(socket, stream_id="b")[-1].status, len(provider.requests) <= 1) == (429, True)
        stall.release()
        read_reply(socket)
        assert ask(socket)[-1].type == "response.completed"
        with contextlib.suppress(ConnectionClosedError):
            ask(socket, metadata={str(each): "x" for each in range(2000)})
    view = ledger.wait("r")
    assert (view.state, len(view.calls), len(provider.requests)) == ("failed", 3, 2)


def test_a_client_that_does_not_read_holds_the_upstream_back(ledger, provider, gateway):
    flooded, count = Stall(), 1500  # More than the kernel's buffers hold.
    provider.script(Raw([*[b"x" * 65_536] * count, flooded]))
    with connect(gateway.replace("http", "ws") + "/openai/v1/realtime", max_queue=1, compression=None) as socket:
        socket.send("go")
        socket.recv()
        with pytest.raises(TimeoutError):
            flooded.wait(1)
        for _ in range(count - 1):
            socket.recv()
        flooded.wait()


def test_a_message_over_the_size_limit_is_a_failed_call_of_its_run(ledger, provider, gateway):
    provider.script(Reply("ok"))
    headers = {"Runfold-Run": "r"}
    with connect(gateway.replace("http", "ws") + "/openai/v1/responses", additional_headers=headers) as socket:
        socket.send('{"type": "response.create", "model": "m"}')
        while "response.completed" not in socket.recv():
            pass
        socket.socket.sendall(b"\x81\xff" + (limits.MAX_BODY_BYTES + 1).to_bytes(8) + b"mask")  # A frame's head.
        with pytest.raises(ConnectionClosedError, match="1009"):
            socket.recv()
    while len((view := ledger.wait("r")).calls) < 2:
        time.sleep(0.02)
    assert (view.state, view.reason) == ("failed", "http_error")
