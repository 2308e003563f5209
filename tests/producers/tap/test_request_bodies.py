"""A compressed request is read as a plain one, and a guarded run refuses a body that cannot be read."""

import contextlib
import gzip
import json
import zlib

import cramjam
import pytest
import zstandard

from runfold.producers.errors import HostedToolError
from runfold.producers.recording.compression import MAX_BODY_BYTES, BodyTooLargeError, decompressed
from runfold.schemas import Kind
from runfold.testing import HttpError, Reply
from runfold.workflows import HostedPolicy
from tests.restricted import as_read_only
from tests.sdks import logged, stored_bytes
from tests.server.serving import client_of, serving

PATH = "/v1/chat/completions"
SERVER = {"type": "mcp", "server_label": "crm", "server_url": "https://crm.example.com", "require_approval": "never"}
BODY = json.dumps({"model": "m-7", "messages": [{"role": "user", "content": "Größe?"}]}).encode()
ENCODINGS = [
    ("gzip", gzip.compress),
    ("GZIP", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda body: zlib.compress(body, wbits=-15)),
    ("zstd", zstandard.compress),
    ("br", lambda body: bytes(cramjam.brotli.compress(body, level=1))),
    ("gzip, identity, zstd", lambda body: zstandard.compress(gzip.compress(body))),
]
UNREADABLE = {
    "not gzip, deflate": ("lzma", BODY),
    "not valid gzip": ("gzip", gzip.compress(BODY)[:-6]),
    "more content encodings": ("gzip,gzip,gzip", gzip.compress(gzip.compress(gzip.compress(BODY)))),
    "Not valid JSON": ("identity", b"model=m"),
    "not a JSON object": ("identity", b"[" + BODY + b"]"),
    "nested deeper": ("identity", b'{"a":' * 300 + b"1" + b"}" * 300),
    "larger than the limit": ("zstd", zstandard.compress(b" " * (1 << 20)) * 50_000),
}


@pytest.fixture(autouse=True)
def answering(provider):
    provider.responder = lambda request: Reply("ok")


@pytest.fixture(params=["tap", "gateway"])
def post(request, ledger, provider):
    """Sends a body in the run `r`."""

    def tapped(body, encoding, consequential=False, path=PATH):
        with ledger.run("w", run_id="r", consequential=consequential), contextlib.suppress(HostedToolError):
            ledger.http_client().post(provider.url + path, content=body, headers={"content-encoding": encoding})

    def proxied(body, encoding, consequential=False, path=PATH):
        client = client_of(url, run="r", consequential=str(consequential))
        client.post("/openai" + path, content=body, headers={"content-encoding": encoding})

    with serving(ledger, provider.url) if request.param == "gateway" else contextlib.nullcontext() as url:
        yield proxied if url else tapped


def test_it_is_recorded_as_the_plain_one_and_sent_as_it_came(ledger, provider, post):
    sent = [(name, compress(BODY)) for name, compress in [("identity", bytes), *ENCODINGS]]
    for name, body in sent:
        post(body, name, consequential=True)
    assert [(each.headers["content-encoding"], each.body) for each in provider.requests] == sent
    started = logged(ledger, Kind.CALL_STARTED)
    assert [(event.raw, event.detail.request.model) for event in started] == [(BODY, "m-7")] * len(sent)
    assert len({event.detail.request.fingerprint for event in started}) == 1
    assert ledger.wait("r").state == "completed"


def test_it_is_guarded_and_cleared_of_credentials(ledger, provider, post):
    body = gzip.compress(json.dumps({"model": "m", "tools": [SERVER | {"authorization": "crm-secret-1234"}]}).encode())
    provider.script(HttpError(500))
    for _ in range(2):
        post(body, "gzip", consequential=True, path="/v1/responses")
    assert len(provider.requests) == 1
    assert b"crm-secret-1234" not in stored_bytes(ledger)


def test_compressed_embeddings_name_their_model(ledger, provider, post):
    provider.script(HttpError(400))
    post(gzip.compress(b'{"model": "e-3", "input": "a"}'), "gzip", path="/v1/embeddings")
    assert [each.model for each in ledger.wait("r").other_requests] == ["e-3"]


@pytest.mark.parametrize(("name", "compress"), [ENCODINGS[at] for at in (2, 4, 5)])
def test_the_limit_is_exact(name, compress):
    assert len(decompressed(compress(bytes(MAX_BODY_BYTES)), name)) == MAX_BODY_BYTES
    with pytest.raises(BodyTooLargeError):
        decompressed(compress(bytes(MAX_BODY_BYTES + 1)), name)


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_consequential_run_does_not_send_it_or_complete(ledger, provider, post, cause):
    post(BODY, "identity", consequential=True)
    post(*reversed(UNREADABLE[cause]), consequential=True)
    assert (len(provider.requests), ledger.wait("r").state) == (1, "incomplete")
    assert cause in logged(ledger, Kind.TOOL_CLOSED)[0].text


@pytest.mark.parametrize("cause", UNREADABLE)
def test_nor_does_a_run_under_a_hosted_policy_or_a_shadow_but_an_ordinary_one_does(ledger, provider, cause):
    def send():
        name, body = UNREADABLE[cause]
        ledger.http_client().post(provider.url + PATH, content=body, headers={"content-encoding": name})

    shadow = as_read_only(ledger.run("w"))
    for run in (ledger.run("w", hosted=HostedPolicy()), shadow):
        with run, pytest.raises(HostedToolError, match=cause):
            send()
    assert provider.requests == []
    with ledger.run("w", run_id="r"):
        send()
    assert (len(provider.requests), ledger.wait("r").state) == (1, "completed")


def test_the_gateways_limit_holds_for_the_decompressed_body(ledger, provider):
    name, body = UNREADABLE["larger than the limit"]
    with serving(ledger, provider.url) as url:
        reply = client_of(url, run="r").post("/openai" + PATH, content=body, headers={"content-encoding": name})
    assert (reply.status_code, provider.requests, ledger.wait("r").state) == (413, [], "failed")
