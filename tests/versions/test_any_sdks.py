"""What holds with whichever SDKs are installed. .ci/lowest runs this with the oldest, and with old beside new."""

import contextlib
import types

import anthropic
import openai
import pytest
from google import genai

from runfold import UnknownEventError
from runfold.schemas import Api
from runfold.schemas.errors import UsageError
from runfold.testing import HttpError, Raw, Reply, Stop
from runfold.util import versions
from runfold.workflows import converse
from tests.sdks import Sdks

WITH_HTTP_CLIENT = [Api.OPENAI_RESPONSES, Api.OPENAI_CHAT, Api.ANTHROPIC_MESSAGES]
APIS = [*WITH_HTTP_CLIENT, Api.GEMINI_GENERATE_CONTENT]
UNTAPPED = types.SimpleNamespace(
    http_client=lambda: None, async_http_client=lambda: None, genai_options=genai.types.HttpOptions
)


@pytest.fixture(params=["clients", "instrument", "transport"])
async def tapped(request, ledger, provider):
    sdks = Sdks(UNTAPPED if request.param == "instrument" else ledger, provider.url)
    if request.param == "instrument":
        ledger.instrument()
    if request.param == "transport":
        for name, sdk in (("openai", openai), ("anthropic", anthropic)):
            own = sdk.DefaultHttpxClient(transport=ledger.transport())
            setattr(sdks, name, getattr(sdks, name).copy(http_client=own))
    async with sdks.async_openai, sdks.async_anthropic, sdks.gemini.aio:  # Else they close in a later test's loop.
        yield sdks


async def call(sdks, api, streamed, sync):
    return sdks.call(api, streamed) if sync else await sdks.acall(api, streamed)


EVERY_WAY = [(api, streamed, sync) for api in APIS for streamed in (True, False) for sync in (True, False)]


@pytest.mark.anyio
async def test_each_call_is_recorded_once(ledger, provider, tapped):
    provider.responder = lambda request: Reply("said")
    async with ledger.run("w", run_id="r", consequential=True):
        for way in EVERY_WAY:
            await call(tapped, *way)
    view = ledger.wait("r")
    assert [(each.api, each.text) for each in view.calls] == [(api, "said") for api, *_ in EVERY_WAY]
    assert view.state == "completed"


@pytest.mark.anyio
async def test_a_stop_reaches_the_application_and_is_not_retried(ledger, provider, tapped):
    provider.responder = lambda request: Reply(["a", "b"], unknown="event", after=1)
    for way in EVERY_WAY:
        async with ledger.run("w", consequential=True):
            for _ in ("at the reply", "before the next request"):
                with pytest.raises(UnknownEventError):
                    await call(tapped, *way)
    assert len(provider.requests) == len(EVERY_WAY)


@pytest.mark.parametrize(("api", "sdk"), [(Api.OPENAI_RESPONSES, openai), (Api.ANTHROPIC_MESSAGES, anthropic)])
def test_an_sdk_keeps_its_own_errors_retries_and_timeouts(ledger, provider, sdks, api, sdk):
    name = sdk.__name__
    assert getattr(sdks, name).timeout == sdk.DEFAULT_TIMEOUT
    provider.script(HttpError(429, retry_after=0), Reply(), HttpError(400), Raw([], drop=True), Reply("a", delay=1))
    sdks.call(api, False)
    client = getattr(sdks, name).copy(max_retries=0)
    setattr(sdks, name, client)
    with pytest.raises(sdk.BadRequestError):
        sdks.call(api, False)
    with pytest.raises(sdk.APIConnectionError):
        sdks.call(api, False)
    own = ledger.http_client(timeout=sdk.Timeout(30, read=0.05))
    setattr(sdks, name, type(client)(api_key="x", base_url=client.base_url, max_retries=0, http_client=own))
    with pytest.raises(sdk.APITimeoutError):
        sdks.call(api, False)


def test_one_client_serves_both_sdks_with_its_headers_and_hooks(ledger, provider, sdks):
    provider.responder = lambda request: Reply()
    shared, statuses = ledger.http_client(), []
    shared.headers["x-team"] = "support"
    shared.event_hooks["response"].append(lambda response: statuses.append(response.status_code))
    sdks.openai, sdks.anthropic = sdks.openai.copy(http_client=shared), sdks.anthropic.copy(http_client=shared)
    with shared:
        for api in WITH_HTTP_CLIENT:
            sdks.call(api)
    assert [each.headers["x-team"] for each in provider.requests] == ["support"] * 3
    assert (statuses, sdks.openai.is_closed(), sdks.anthropic.is_closed()) == ([200] * 3, True, True)


@pytest.fixture
def old_genai(monkeypatch):
    installed = versions.installed
    monkeypatch.setattr(
        versions, "installed", lambda name: versions.Version("1.56.0") if name == "google-genai" else installed(name)
    )


@pytest.mark.filterwarnings("ignore:Interactions usage is experimental")
def test_the_loop_names_the_sdk_that_interactions_need(ledger, provider, sdks, old_genai):
    message = r"Interactions API needs google-genai 2\.0 or later, and 1\.56\.0 is installed"
    with ledger.run("w") as run, pytest.raises(UsageError, match=message):
        converse(run, sdks.gemini.interactions.create, model="m", input="hi")
    assert provider.requests == []


@pytest.mark.filterwarnings("ignore:CONTINUATION is not a valid")
def test_and_the_one_that_continues_a_paused_reply(ledger, provider, sdks):
    provider.script(Reply("a", stop=Stop.PAUSE), Reply("b"))
    is_old = versions.is_older("google-genai", "3.0")
    expected = pytest.raises(UsageError, match=r"needs google-genai 3\.0") if is_old else contextlib.nullcontext()
    with ledger.run("w", run_id="r") as run, expected:
        converse(run, sdks.gemini.models.generate_content, model="m", contents="hi")
    assert (ledger.wait("r").state == "completed") is not is_old
