"""One line taps every client of the three SDKs."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest
from google import genai

from runfold import Ledger, RunfoldError, carry
from runfold.schemas import Api
from runfold.testing import Raw, Reply, ScriptedProvider
from tests.apis import SDK_APIS
from tests.sdks import Sdks


def untapped(url):
    sdks = Sdks(None, url)
    sdks.openai, sdks.async_openai = (
        each(api_key="x", base_url=url + "/v1") for each in (openai.OpenAI, openai.AsyncOpenAI)
    )
    sdks.anthropic, sdks.async_anthropic = (
        each(api_key="x", base_url=url) for each in (anthropic.Anthropic, anthropic.AsyncAnthropic)
    )
    sdks.gemini = genai.Client(api_key="x", http_options={"base_url": url})
    return sdks


@pytest.fixture(autouse=True)
def answering(provider):
    provider.responder = lambda request: Reply("ok") if request.api else Raw(b"{}")


def test_clients_that_exist_already_are_tapped_until_it_is_undone(ledger, provider):
    sdks, original = untapped(provider.url), httpx2.Client._transport_for_url

    async def call_all():
        for api in SDK_APIS:
            await sdks.acall(api)

    with ledger.run("w", run_id="r"):
        with ledger.instrument():
            assert ledger.instrument() is ledger.instrument()
            for api in SDK_APIS:
                sdks.call(api)
            asyncio.run(call_all())
        sdks.call()
    view = ledger.wait("r")
    assert [(call.api, call.state) for call in view.calls] == [(api, "completed") for api in SDK_APIS] * 2
    assert httpx2.Client._transport_for_url is original


def test_a_clients_own_transport_and_proxy_are_kept(ledger, provider):
    class Counting(httpx2.HTTPTransport):
        sent = 0

        def handle_request(self, request):
            self.sent += 1
            return super().handle_request(request)

    ledger.instrument()
    with ScriptedProvider(lambda request: Reply("proxied")) as proxy, ledger.run("w", run_id="r"):
        own = Counting(proxy=proxy.url)
        client = openai.OpenAI(api_key="x", base_url=provider.url, http_client=httpx2.Client(transport=own))
        client.responses.create(model="m", input="hi", extra_headers={"user-agent": "a framework"})
    assert (ledger.wait("r").calls[0].text, own.sent) == ("proxied", 1)


def test_no_call_is_recorded_twice(ledger, provider, sdks):
    class Around(httpx2.BaseTransport):
        def handle_request(self, request):
            return ledger.transport().handle_request(request)

    wrapped = openai.OpenAI(api_key="x", base_url=provider.url, http_client=httpx2.Client(transport=Around()))
    with ledger.instrument(), ledger.run("w", run_id="r"):
        sdks.call()
        wrapped.responses.create(model="m", input="hi")
    assert (len(ledger.wait("r").calls), len(ledger.runs())) == (2, 1)


def test_other_traffic_is_neither_recorded_nor_refused(ledger, provider):
    with ledger.instrument(), ledger.run("w", run_id="r", consequential=True):
        httpx2.post(provider.url + "/crm/interactions", json={})
        for path in ("/payments", "/v1/sessions", "/v2/messages"):
            httpx2.post(provider.url + path, json={}, headers={"x-stainless-lang": "python"})
    view = ledger.wait("r")
    assert (view.calls, view.other_requests, len(provider.requests)) == ([], [], 4)


def test_one_ledger_instruments_at_a_time_and_closing_it_ends_that(ledger):
    with Ledger() as other:
        other.instrument()
        with pytest.raises(RunfoldError, match="Another ledger"):
            ledger.instrument()
    ledger.instrument()


def test_a_run_is_carried_into_another_context_and_an_escape_is_reported(ledger, sdks, caplog):
    with ThreadPoolExecutor(3) as pool, ledger.run("w", run_id="r", consequential=True):
        list(pool.map(carry(sdks.call), [Api.OPENAI_CHAT] * 6))
        assert "outside any run" not in caplog.text
        for _ in range(2):
            contextvars.Context().run(sdks.call)
    assert len(ledger.wait("r").calls) == 6
    assert caplog.text.count("while the consequential run 'r' is open") == 1
