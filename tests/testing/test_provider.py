"""The provider as an HTTP server: what it records, and the faults that only a connection can show."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from runfold.schemas import Api
from runfold.testing import Raw, Reply, Stall, render

STREAM = {"model": "scripted-model", "stream": True}


@pytest.fixture
def http(provider):
    with httpx2.Client(base_url=provider.url) as client:
        yield client


def test_requests_are_recorded(provider, http):
    provider.script(Reply("Hi"))

    http.post("/prefix/v1/messages?beta=true", content=iter([b'{"model"', b': "m"}']), headers={"X-Mine": "1"})

    [request] = provider.requests
    assert (request.method, request.path, request.query) == ("POST", "/prefix/v1/messages", {"beta": "true"})
    assert (request.headers["x-mine"], request.json, request.api) == ("1", {"model": "m"}, Api.ANTHROPIC_MESSAGES)


def test_raw_is_sent_exactly_on_one_kept_connection(provider, http):
    provider.script(Raw([], 204), Raw([b"data: a", b"", b"\xff"], 418, {"X-Mine": "1"}))

    empty, odd = http.delete("/v1/files/f"), http.get("/anything")

    assert (empty.status_code, odd.status_code, odd.content) == (204, 418, b"data: a\xff")
    assert (odd.headers["x-mine"], odd.headers["content-type"]) == ("1", "text/event-stream")
    assert empty.extensions["network_stream"] is odd.extensions["network_stream"]


@pytest.mark.parametrize("reply", [Reply("Hi", gzip=True), Reply("Hi", cut=True), Reply("Hi", gzip=True, cut=True)])
def test_the_body_is_what_render_gives(provider, http, reply):
    provider.script(reply)

    got = http.post("/v1/responses", json=STREAM)

    assert got.content == b"".join(render(reply, Api.OPENAI_RESPONSES))
    assert (got.headers.get("content-encoding") == "gzip") == reply.gzip


@pytest.mark.parametrize("streamed", [False, True])
def test_a_drop_breaks_the_connection_after_the_status(provider, http, streamed):
    provider.script(Reply("Hi", drop=True))

    with http.stream("POST", "/v1/responses", json={"stream": streamed}) as got:
        assert got.status_code == 200
        with pytest.raises(httpx2.RemoteProtocolError):
            got.read()


@pytest.mark.parametrize("gzip", [False, True])
def test_a_stall_holds_back_the_rest_until_released(provider, http, gzip):
    stall = Stall()
    provider.script(Reply(["first", "second"], stall=stall, after=1, gzip=gzip))

    with http.stream("POST", "/v1/messages", json=STREAM) as got, ThreadPoolExecutor() as pool:
        lines = got.iter_lines()
        assert any("first" in line for line in lines)
        rest = pool.submit("".join, lines)
        stall.wait()
        with pytest.raises(TimeoutError):
            rest.result(0.1)
        stall.release()
        assert "second" in rest.result(10)


def test_a_stall_that_nothing_reaches_says_so():
    with pytest.raises(TimeoutError, match="No reply reached"):
        Stall().wait(0.01)


def test_closing_ends_a_stalled_request_and_stops_listening(provider, http):
    stall = Stall()
    provider.script(Reply("Hi", stall=stall))

    with ThreadPoolExecutor() as pool:
        pending = pool.submit(http.post, "/v1/messages", json={})
        stall.wait()
        provider.close()
        assert isinstance(pending.exception(2), httpx2.RemoteProtocolError)
    with pytest.raises(httpx2.ConnectError):
        http.get("/")


@pytest.mark.parametrize("streamed", [False, True])
def test_each_delta_is_delayed(provider, http, streamed):
    provider.script(Reply(["a", "b", "c"], delay=0.05))
    began = time.monotonic()

    http.post("/v1/messages", json={"stream": streamed})

    assert time.monotonic() - began >= 0.15


def test_a_client_that_leaves_makes_no_noise(provider, http, capfd):
    provider.script(Reply(["a"] * 20, delay=0.005))

    with http.stream("POST", "/v1/messages", json=STREAM):
        pass
    time.sleep(0.2)

    assert capfd.readouterr().err == ""


def test_concurrent_requests_get_their_own_answers_and_ids(provider, http):
    provider.responder = lambda request: Reply(request.json["input"])

    with ThreadPoolExecutor(20) as pool:
        got = list(pool.map(lambda n: http.post("/v1/messages", json={"input": str(n)}).json(), range(60)))

    assert [message["content"][0]["text"] for message in got] == [str(n) for n in range(60)]
    assert len({message["id"] for message in got}) == 60


@pytest.mark.parametrize(
    ("responder", "cause"),
    [
        (lambda request: 1 / 0, "ZeroDivisionError"),
        (lambda request: None, "not None"),
        (lambda request: Reply("Hi"), "Script a Raw"),
    ],
)
def test_a_mistake_in_the_responder_reaches_the_caller(provider, http, responder, cause):
    provider.responder = responder

    got = http.post("/v1/embeddings", json={})

    assert got.status_code == 400
    assert cause in got.json()["error"]["message"]
