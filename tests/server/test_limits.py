"""Each limit, made small where that keeps the test quick. benchmarks/gateway_limits.py measures CPU and memory."""

import contextlib
import gzip
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from runfold.producers.adapters.reader import ReplyReader
from runfold.producers.gateway import bodies, limits, proxy
from runfold.schemas import Api
from runfold.server.admission import Rate
from runfold.testing import Raw, Reply, render
from tests.server.serving import client_of, serving

CALL, MESSAGES = "/openai/v1/chat/completions", "/anthropic/v1/messages"
HEAD = f"POST {MESSAGES} HTTP/1.1\r\nHost: localhost\r\n".encode()
GZIP = {"content-encoding": "gzip"}
SSE = {"content-type": "text/event-stream"}


@pytest.fixture
def limit(monkeypatch, provider):
    provider.responder = lambda request: Reply("ok")

    def limit(**values):
        for name, value in values.items():
            monkeypatch.setattr(limits, name, value)

    return limit


def answer_to(url, sent):
    """The status and JSON of all that comes until the server closes the connection."""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as connection:
        connection.sendall(sent)
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


@pytest.mark.parametrize(
    "rest",
    [b"Cookie: " + b"c" * 500_000, b"Connection: close\r\n" + b"A: b\r\n" * 300 + b"\r\n"],
    ids=["unended", "many"],
)
def test_too_large_a_head_is_refused_in_the_providers_format(gateway, rest):
    status, body = answer_to(gateway, HEAD + rest)
    assert (status, body["type"], body["error"]["type"]) == (431, "error", "invalid_request_error")


def test_so_is_too_long_an_address(gateway):
    status, body = answer_to(gateway, f"POST {MESSAGES}?a={'a' * 70_000} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    assert (status, body["type"]) == (431, "error")


@pytest.mark.parametrize(
    "sent",
    [
        HEAD,
        HEAD + b"Content-Length: 9\r\n\r\n{",
        HEAD.replace(b"messages", b"files") + b"Content-Length: 9\r\n\r\n{",
        HEAD.replace(MESSAGES.encode(), b"/api/approvals/deny")
        + b"Runfold-Token: the-local-operators-token\r\nContent-Length: 9\r\n\r\n{",
    ],
    ids=["head", "call", "file", "api"],
)
def test_a_request_that_stalls_gets_408(gateway, limit, monkeypatch, sent):
    monkeypatch.setattr("runfold.server.protocol._LINGER_S", 0)
    limit(HEAD_S=0.5 if sent == HEAD else 30, UPLOAD_SILENCE_S=0.1)
    assert answer_to(gateway, sent)[0] == 408


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (gzip.compress(b'{"input": "%s"}' % (b"a" * 200_000)), GZIP),
        (json.dumps({"messages": [[]] * 6000}).encode(), {}),
        (json.dumps({"messages": [{"role": "tool", "content": json.dumps([0] * 6000)}]}).encode(), {}),
        (b'{"messages": "[%s0]"}' % (b"0\\u002c" * 6000), {}),
    ],
    ids=["decompressed", "values", "values in a string", "escaped"],
)
def test_a_body_over_a_limit_is_a_failed_call(ledger, provider, gateway, limit, content, headers):
    limit(MAX_BODY_BYTES=100_000, MAX_JSON_VALUES=5000)
    refused = client_of(gateway, run="r").post(CALL, content=content, headers=headers)
    assert (refused.status_code, provider.requests, ledger.wait("r").state) == (413, [], "failed")


def test_a_large_text_passes_whole_and_is_read_off_the_loop(ledger, provider, gateway, limit, monkeypatch):
    threads = set()

    def noting(work):
        return lambda *given: (threads.add(threading.current_thread().name), work(*given))[1]

    monkeypatch.setattr(proxy, "sanitized_of", noting(proxy.sanitized_of))
    monkeypatch.setattr(ReplyReader, "finish", noting(ReplyReader.finish))
    provider.responder = lambda request: Reply("b" * 300_000)
    asked = {"model": "m", "messages": [{"role": "user", "content": 'a,"{\\' * 400_000}]}
    assert client_of(gateway, run="r").post(CALL, json=asked).status_code == 200
    assert (provider.requests[0].json, ledger.wait("r").calls[0].text) == (asked, "b" * 300_000)
    assert {name.rpartition("_")[0] for name in threads} == {"runfold-gateway"}


def test_values_are_counted_alike_wherever_the_slices_fall(monkeypatch):
    rng = random.Random(7)
    for _ in range(200):
        monkeypatch.setattr(bodies, "_SLICE_BYTES", rng.randint(1, 9))
        texts = ["a" + "".join(rng.choices('\\",[{a', k=rng.randint(0, 8))) for _ in range(rng.randint(1, 6))]
        assert bodies.values_in(json.dumps(texts).encode(), 100) == len(texts)


@pytest.mark.parametrize(
    "flood",
    [b"data: " + b"a" * 300_000, b":\n\n" * 3000, b"data: [" + b"0," * 40_000, (b":" + b"a" * 9000 + b"\n\n") * 100],
    ids=["frame", "frames", "values", "bytes"],
)
def test_a_reply_over_a_limit_never_reads_completed(ledger, provider, gateway, limit, flood):
    limit(MAX_BODY_BYTES=100_000, MAX_REPLY_FRAMES=2000, MAX_JSON_VALUES=5000, MAX_REPLY_BYTES=500_000)
    first, *rest = render(Reply(["a", "b"]), Api.OPENAI_CHAT)
    plain = b"".join([first, flood, b"\n\n", *rest])
    provider.responder = lambda request: Raw(gzip.compress(plain), headers=SSE | GZIP)
    assert client_of(gateway, run="ordinary").post(CALL, json={"stream": True}).content == plain
    guarded = client_of(gateway, run="guarded", consequential="true").post(CALL, json={"stream": True})
    assert "The gateway reads a reply" in guarded.text
    assert "[DONE]" not in guarded.text
    assert {ledger.wait(run).state for run in ("ordinary", "guarded")} <= {"failed", "incomplete"}


@contextlib.contextmanager
def one_call_open(provider, client, body):
    release = threading.Event()
    provider.responder = lambda request: (len(provider.requests) > 1 or release.wait(60)) and Reply("ok")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.post, CALL, json=body)
        while not provider.requests:
            time.sleep(0.01)
        try:
            yield
        finally:
            release.set()
        assert call.result().status_code == 200


@pytest.mark.parametrize(("name", "status"), [("MAX_OPEN_REQUESTS_PER_TOKEN", 429), ("MAX_OPEN_REQUESTS", 503)])
def test_open_requests_are_limited(provider, gateway, limit, name, status):
    limit(**{name: 1})
    with one_call_open(provider, client := client_of(gateway), {}):
        assert [client.post(CALL, json={}).status_code, client.get("/healthz").status_code] == [status, 200]


def test_large_bodies_share_their_room_and_small_ones_need_none(provider, gateway, limit):
    limit(MAX_OPEN_BODY_BYTES=150_000, ROOM_S=0.05)
    with one_call_open(provider, client := client_of(gateway), large := {"input": "a" * 100_000}):
        assert [client.post(CALL, json=body).status_code for body in (large, {})] == [503, 200]
        limit(ROOM_S=30)
    assert client.post(CALL, json=large).status_code == 200


def test_each_token_has_its_own_rate_and_bad_ones_share_one(ledger, provider, limit):
    limit(REQUESTS_PER_S=0, REQUEST_BURST=2, BAD_TOKENS_PER_S=0, BAD_TOKEN_BURST=2)
    with serving(ledger, provider.url, f"{'a' * 20}:writer,{'b' * 20}:writer") as url:
        got = [client_of(url, token=letter * 20).post(MESSAGES, json={}) for letter in "xyzaaab"]
    assert [each.status_code for each in got] == [401, 401, 429, 200, 200, 429, 200]
    assert (got[5].json()["error"]["type"], got[5].headers["retry-after"]) == ("rate_limit_error", "1")


def test_a_rate_refills_up_to_its_burst():
    rate = Rate(per_second=2, burst=2)
    assert "".join("ny"[rate.allows(now)] for now in (9, 9, 9, 9.5, 9.5, 99, 99, 99)) == "yynynyyn"
