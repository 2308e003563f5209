"""The gateway, between real clients and the scripted provider."""

import gzip
import json
import socket
import time

import httpx2
import pytest

from runfold.schemas import Api, Kind
from runfold.testing import UNKNOWN_TYPE, HttpError, Raw, Reply, ScriptedProvider, Stall, ToolCall, render
from tests.apis import SDK_APIS
from tests.sdks import KEY, logged, stored_bytes
from tests.server.serving import client_of, serving, through

RESPONSES, STREAM = "/openai/v1/responses", {"model": "m", "stream": True}


def test_the_python_sdks_work_through_it(ledger, provider, gateway):
    provider.responder = lambda request: Reply(["Hel", "lo"])
    sdks = through(gateway, run="r 1/%C3%A9", workflow="chat", tenant="acme", labels="order=1042, note=a%2Cb")
    for api in SDK_APIS:
        for streamed in (True, False):
            assert "Hel" in repr(sdks.call(api, streamed))
    view = ledger.wait("r 1/é")
    assert (view.state, view.workflow, view.tenant, len(view.entries)) == ("completed", "chat", "acme", 10)
    assert view.labels == {"order": "1042", "note": "a,b"}
    assert [(call.api, call.text) for call in view.calls] == [(api, "Hello") for api in SDK_APIS for _ in "ab"]
    assert all(KEY in "".join(request.headers.values()) for request in provider.requests)
    assert not any(name.startswith("runfold-") for request in provider.requests for name in request.headers)
    assert KEY.encode() not in stored_bytes(ledger)


def test_the_reply_names_the_run_and_the_api_takes_a_verdict(provider, gateway):
    provider.script(Reply("ok"))
    client = client_of(gateway, labels='{"order": 7}')
    run_id = client.post(RESPONSES, json=STREAM).headers["runfold-run"]
    assert client.get(f"/api/runs/{run_id}").json()["state"] == "completed"
    assert client.post(f"/api/runs/{run_id}/verdict", json={"verdict": "rejected", "reason": "no"}).status_code == 204
    view = client.get(f"/api/runs/{run_id}").json()
    assert (view["state"], view["workflow"], view["labels"]) == ("failed", "gateway", {"order": "7"})
    assert client.post("/api/runs/absent/verdict", json={"verdict": "accepted"}).status_code == 404
    assert "verdict" in client.post(f"/api/runs/{run_id}/verdict", json={"verdict": "fine"}).json()["error"]["message"]


def test_bytes_status_and_headers_pass_unchanged(ledger, provider, gateway):
    wire = gzip.compress(b"".join(render(Reply("ok"), Api.OPENAI_CHAT)))
    limits = {"x-ratelimit-remaining-tokens": "7", "retry-after": "3", "content-encoding": "gzip"}
    provider.script(Raw(wire, 203, limits))
    target, body = "/openai/deployments/a%2Fb/chat/completions?api-version=1&x=%20", b'{ "model" : "m" }'
    client = client_of(gateway, run="r")
    with client.stream(
        "POST", f"/local-llm{target}", content=body, headers={"accept-encoding": "br, gzip"}
    ) as response:
        assert (response.status_code, b"".join(response.iter_raw())) == (203, wire)
    (request,) = provider.requests
    assert {name: response.headers[name] for name in limits} == limits
    assert (request.body, request.headers["accept-encoding"], "content-type" in request.headers) == (
        body,
        "gzip",
        False,
    )
    assert logged(ledger, Kind.CALL_STARTED)[0].detail.request.path.startswith(target.partition("&")[0])
    assert ledger.wait("r").calls[0].text == "ok"


def test_an_sdk_retries_through_it(ledger, provider, gateway):
    provider.script(HttpError(429, headers={"retry-after-ms": "1"}), Reply("ok"))
    through(gateway, run="r", consequential="true").call()
    view = ledger.wait("r")
    assert (view.state, [call.http_status for call in view.calls]) == ("completed", [429, 200])


def test_it_buffers_nothing_and_a_client_that_leaves_closes_the_upstream(ledger):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        first = b"".join(render(Reply(["a", "b"], cut=True, after=1), Api.OPENAI_RESPONSES))
        with serving(ledger, f"http://127.0.0.1:{listener.getsockname()[1]}") as url:
            caller = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)
            head = f"POST {RESPONSES} HTTP/1.1\r\nhost: localhost\r\nrunfold-run: r\r\ncontent-length: 2\r\n\r\n{{}}"
            caller.sendall(head.encode())
            upstream, _ = listener.accept()
            upstream.settimeout(60)
            upstream.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(first), first))
            received = b""
            while first[-40:] not in received:
                received += caller.recv(65_536)
            caller.close()
            while upstream.recv(65_536):  # The request, then the end of the connection.
                pass
            upstream.close()
    view = ledger.wait("r")
    assert (view.state, view.reason, view.calls[0].text) == ("incomplete", "reader_left", "a")


def test_an_upstream_that_breaks_breaks_the_reply(ledger, provider, gateway):
    provider.script(Reply(["a", "b"], drop=True))
    with pytest.raises(httpx2.RemoteProtocolError):
        client_of(gateway, run="r").post(RESPONSES, json=STREAM)
    view = ledger.wait("r")
    assert (view.reason, view.calls[0].text) == ("connection_lost", "ab")


def test_an_upstream_that_is_down_is_a_502(ledger):
    with ScriptedProvider() as gone:
        pass
    with serving(ledger, gone.url) as url:
        response = client_of(url, run="r").post("/anthropic/v1/messages", json={})
    assert (response.status_code, response.json()["error"]["type"]) == (502, "api_error")
    assert ledger.wait("r").reason == "connection_failed"


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_consequential_run_fails_closed_in_the_providers_format(ledger, provider, gateway, api):
    odd = Reply(["a", "b"], tool_calls=[ToolCall("refund")], unknown="event", after=1, gzip=True)
    provider.responder = lambda request: odd
    for streamed in (True, False):
        sdks, seen = through(gateway, run=f"r{streamed}", consequential="true"), []
        with pytest.raises(Exception) as raised:  # noqa: PT011 - each SDK has its own
            seen.extend(sdks.start(api, streamed))
        assert UNKNOWN_TYPE in f"{raised.value} {seen[-1:]}"
        assert "refund" not in repr(seen)
        with pytest.raises(Exception, match="was stopped"):
            through(gateway, run=f"r{streamed}").call(api, streamed)
        assert ledger.wait(f"r{streamed}").reason == "unknown_event"
    assert len(provider.requests) == 2


def test_other_endpoints_are_streamed_through(ledger, provider, gateway):
    provider.responder = lambda request: Raw(b"stored")
    assert client_of(gateway).post("/openai/v1/files", content=b"x" * 300_000).text == "stored"
    assert (len(provider.requests[0].body), ledger.runs()) == (300_000, [])
    assert client_of(gateway, run="r").get("/openai/v1/models").text == "stored"
    assert [each.path for each in ledger.wait("r").other_requests] == ["/v1/models"]
    refused = client_of(gateway, consequential="true").post("/openai/v1/images/generations", json={})
    assert (refused.status_code, len(provider.requests)) == (422, 2)


@pytest.mark.parametrize(
    ("headers", "status", "message"),
    [
        ({"Runfold-Consequential": "ture"}, 400, "true or false"),
        ({"Runfold-Labels": "order"}, 400, "NAME=VALUE"),
        ({"Runfold-Labels": "{"}, 400, "Not valid JSON"),
        ({"Runfold-Run": "%00"}, 400, "NUL"),
        ({"Runfold-Run": "%ff"}, 400, "not UTF-8"),
        ({"Runfold-Run": "x" * 300}, 400, "the limit is 256"),
        ({"Origin": "https://example.com"}, 403, "no other site"),
        ({"Host": "rebound.example.com"}, 403, "loopback name"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(ledger, provider, gateway, headers, status, message):
    response = client_of(gateway, token=None).post(RESPONSES, json=STREAM, headers=headers)
    assert (response.status_code, provider.requests, ledger.runs()) == (status, [], [])
    assert message in response.json()["error"]["message"]


def test_a_body_over_the_limit_is_refused(provider, gateway, monkeypatch):
    monkeypatch.setattr("runfold.producers.gateway.limits.MAX_BODY_BYTES", 100)
    for content in (b"x" * 101, iter([b"x" * 60] * 2)):
        assert client_of(gateway).post(RESPONSES, content=content).status_code == 413
    assert provider.requests == []


def test_a_slow_client_has_not_abandoned_its_reply(ledger, provider, gateway):
    provider.script(reply := Reply(["a", "b"], stall=Stall(), after=1))
    with client_of(gateway, run="r").stream("POST", RESPONSES, json=STREAM) as response:
        reply.stall.wait()
        while not logged(ledger, Kind.TEXT_DELTA):
            time.sleep(0.01)
        assert ledger.wait("r").reason == "call_open"
        reply.stall.release()
        assert json.loads(response.read().rpartition(b"data: ")[2])["type"] == "response.completed"
