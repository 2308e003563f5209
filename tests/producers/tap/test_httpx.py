"""Clients on the older httpx are tapped as those on httpx2 are."""

import asyncio
import gzip
import subprocess
import sys

import httpx
import httpx2
import pytest
import zstandard
from google import genai

from runfold.ops.runs import cancel
from runfold.producers.errors import UnknownEventError
from runfold.schemas import Api
from runfold.testing import Raw, Reply, render
from runfold.upstreams import Upstreams

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
LITELLM = {"user-agent": "litellm/1.0.0"}
SSE = {"content-type": "text/event-stream"}


@pytest.fixture(autouse=True)
def answering(provider):
    provider.responder = lambda request: Reply(["o", "k"]) if request.api else Raw(b"{}")


@pytest.mark.parametrize("consequential", [False, True])
@pytest.mark.parametrize("how", ["instrument", "transport", "own transport", "both"])
def test_each_call_is_recorded_once_sync_and_async(ledger, provider, how, consequential):
    def transport(own):
        return None if how == "instrument" else ledger.transport(own() if how == "own transport" else None)

    async def call():
        async with httpx.AsyncClient(transport=transport(httpx.AsyncHTTPTransport)) as client:
            return await client.post(url, json=CHAT | {"stream": True})

    url = provider.url + "/v1/chat/completions"
    if how in ("instrument", "both"):
        ledger.instrument()
    client = httpx.Client(transport=transport(httpx.HTTPTransport))
    with ledger.run("w", run_id="r", consequential=consequential), client:
        replies = [client.post(url, json=CHAT), asyncio.run(call())]
    view = ledger.wait("r")
    assert (view.state, [call.text for call in view.calls]) == ("completed", ["ok", "ok"])
    assert [type(reply) for reply in replies] == [httpx.Response] * 2
    assert replies[1].text.endswith("[DONE]\n\n")


def test_errors_are_the_clients_own(ledger, provider):
    client, url = httpx.Client(transport=ledger.transport()), provider.url + "/v1/chat/completions"
    provider.script(Raw(b"no gzip", headers={"content-encoding": "gzip"}))
    with ledger.run("w", run_id="r", consequential=True):
        with pytest.raises(httpx.DecodingError):
            client.post(url, json=CHAT)
        provider.close()
        with pytest.raises(httpx.TransportError):
            client.post(url, json=CHAT)
    assert [call.reason for call in ledger.wait("r").calls] == ["connection_lost", "connection_failed"]


@pytest.mark.parametrize("consequential", [False, True])
@pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_a_reply_is_read_in_whichever_encoding_the_client_takes(ledger, provider, name, compress, consequential):
    body = b"".join(render(Reply("packed"), Api.OPENAI_CHAT))
    provider.script(Raw(compress(body), headers=SSE | {"content-encoding": name}))
    with ledger.instrument(), ledger.run("w", run_id="r", consequential=consequential):
        assert httpx.post(provider.url + "/v1/chat/completions", json=CHAT | {"stream": True}).content == body
    assert [(call.state, call.text) for call in ledger.wait("r").calls] == [("completed", "packed")]


def test_a_transport_of_the_other_library_is_named(ledger, provider):
    for client, transport in ((httpx.Client, httpx2.HTTPTransport), (httpx2.Client, httpx.HTTPTransport)):
        with pytest.raises(TypeError, match=f"A client of {client.__module__} cannot use a transport of"):
            client(transport=ledger.transport(transport())).get(provider.url)


def test_a_gemini_client_that_was_given_httpx_clients(ledger, provider):
    options = {"base_url": provider.url, "httpx_client": httpx.Client(), "httpx_async_client": httpx.AsyncClient()}
    gemini = genai.Client(api_key="x", http_options=options)
    with ledger.instrument(), ledger.run("w", run_id="r"):
        list(gemini.models.generate_content_stream(model="m", contents="hi"))
        asyncio.run(gemini.aio.models.generate_content(model="m", contents="hi"))
        gemini.interactions.create(model="m", input="hi")
    assert [call.text for call in ledger.wait("r").calls] == ["ok"] * 3


@pytest.mark.parametrize(
    ("path", "headers", "body", "calls"),
    [
        ("/v1beta/models/m:generateContent", {}, {"contents": []}, 1),
        ("/v1/responses", {}, {"model": "m", "input": "hi"}, 1),
        ("/v1/responses", LITELLM, {}, 1),
        ("/v1/messages", {"anthropic-version": "2023-06-01"}, {}, 1),
        ("/v1/messages", {}, {"to": "+15550100", "text": "hi"}, 0),
        ("/survey/responses", {}, {"model": "Pixel", "stars": 4}, 0),
        ("/payroll/batches", {}, {"requests": []}, 0),
        ("/api/public/ingestion", LITELLM, {"batch": []}, 0),
    ],
)
def test_only_a_providers_traffic_is_taken(ledger, provider, path, headers, body, calls):
    with ledger.instrument(), ledger.run("w", run_id="r", consequential=True):
        httpx.post(provider.url + path, json=body, headers=headers)
    view = ledger.wait("r")
    assert (len(view.calls), view.other_requests, len(provider.requests)) == (calls, [], 1)


def test_a_consequential_run_refuses_a_call_of_litellms_that_no_adapter_reads(ledger, provider):
    with ledger.instrument(), pytest.raises(UnknownEventError), ledger.run("w", consequential=True):
        httpx.post(provider.url + "/model/amazon.nova-pro-v1/invoke", json={}, headers=LITELLM)
    assert provider.requests == []


@pytest.mark.parametrize("consequential", [False, True])
@pytest.mark.parametrize(("events", "state"), [(None, "completed"), (-1, "incomplete")])
def test_litellm_leaves_at_the_stop_reason_so_the_rest_is_read_for_it(ledger, provider, consequential, events, state):
    body = b"".join(render(Reply("ok"), Api.ANTHROPIC_MESSAGES)[:events])
    chunks = [body[at : at + 7] for at in range(0, len(body), 7)]
    server = httpx.MockTransport(lambda request: httpx.Response(200, headers=SSE, content=iter(chunks)))
    client = httpx.Client(transport=ledger.transport(server), headers=LITELLM)
    stream = client.stream("POST", provider.url + "/v1/messages", json=CHAT | {"stream": True})
    with ledger.run("w", run_id="r", consequential=consequential), stream as reply:
        assert any("end_turn" in line for line in reply.iter_lines())
    assert ledger.wait("r").state == state


def test_the_ledgers_own_requests_about_a_job_are_not_taken(ledger, provider, sdks, monkeypatch):
    monkeypatch.setenv("RUNFOLD_OPENAI_URL", provider.url)
    monkeypatch.setenv("RUNFOLD_OPENAI_API_KEY", "x")
    provider.responder = lambda request: Reply(id="resp_1", stop="in_progress")
    with ledger.run("w", run_id="r"):
        sdks.openai.responses.create(model="m", input="hi", background=True)
    with ledger.instrument():
        cancel(ledger._runtime, "r", upstreams=Upstreams.from_environment(), actor="ann")
        ledger.cancel("r")
        ledger.forget("r", actor="ann", reason="Asked to.")
    assert [each.method for each in provider.requests] == ["POST", "POST", "GET", "POST", "DELETE"]
    assert ledger.runs() == []


@pytest.mark.parametrize("first", ["sys.modules['httpx'] = None", "httpx2.alias_httpx()"])
def test_httpx_may_be_absent_or_an_alias(provider, first):
    program = f"""
import sys, httpx2
{first}
from runfold import Ledger
with Ledger() as ledger, ledger.instrument():
    with ledger.run("w", run_id="r"):
        httpx2.post("{provider.url}/v1/chat/completions", json={CHAT})
    print(len(ledger.wait("r").calls))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1\n"
