"""An unknown event flags an ordinary run, and stops a consequential one in the application."""

import pickle

import pytest

from runfold import Ledger, UnknownEventError
from runfold.testing import UNKNOWN_TYPE, Raw, Reply, ToolCall
from tests.apis import SDK_APIS
from tests.sdks import Sdks

every_api = pytest.mark.parametrize("api", SDK_APIS)
both_modes = pytest.mark.parametrize("streamed", [True, False], ids=["stream", "body"])
ODD = Reply(["a", "b"], unknown="event", after=1)


@every_api
@both_modes
def test_an_ordinary_run_goes_on_flagged(ledger, provider, sdks, api, streamed):
    provider.script(ODD)
    with ledger.run("w", run_id="r"):
        sdks.call(api, streamed)
    view, (copy,) = ledger.wait("r"), ledger.quarantined()
    assert (view.state, view.quarantined, view.calls[0].text) == ("completed", 1, "ab")
    assert (copy.run_id, copy.api, copy.type) == ("r", api, UNKNOWN_TYPE)


@every_api
@both_modes
def test_a_consequential_run_is_stopped_and_the_sdk_does_not_retry(ledger, provider, sdks, api, streamed):
    provider.responder = lambda request: ODD
    with ledger.run("w", run_id="r", consequential=True), pytest.raises(UnknownEventError, match=UNKNOWN_TYPE):
        sdks.call(api, streamed)
    view = ledger.wait("r")
    assert (view.state, view.reason, len(provider.requests)) == ("failed", "unknown_event", 1)


@every_api
@both_modes
@pytest.mark.anyio
async def test_so_is_an_async_one(ledger, provider, sdks, api, streamed):
    provider.responder = lambda request: ODD
    async with ledger.run("w", run_id="r", consequential=True):
        with pytest.raises(UnknownEventError):
            await sdks.acall(api, streamed)
    assert (ledger.wait("r").reason, len(provider.requests)) == ("unknown_event", 1)


@pytest.mark.parametrize("compressed", [False, True])
def test_the_application_gets_what_came_before_and_nothing_after(ledger, provider, sdks, compressed):
    provider.script(Reply(["a", "b"], tool_calls=[ToolCall("refund")], unknown="event", after=1, gzip=compressed))
    seen = []
    with ledger.run("w", run_id="r", consequential=True), pytest.raises(UnknownEventError):
        seen.extend(getattr(event, "delta", event.type) for event in sdks.start())
    assert seen[-1] == "a"
    assert ledger.wait("r").calls[0].state == "incomplete"


def test_a_stopped_run_sends_nothing_more_nor_does_its_child(ledger, provider, sdks):
    provider.responder = lambda request: ODD
    with ledger.run("w", consequential=True):
        for api in SDK_APIS:
            with pytest.raises(UnknownEventError):
                sdks.call(api)
        with ledger.run("child"), pytest.raises(UnknownEventError) as stop:
            sdks.call()
    assert len(provider.requests) == 1
    assert pickle.loads(pickle.dumps(stop.value)).unknown.type == UNKNOWN_TYPE


def test_an_allowed_type_stops_nothing_and_is_still_on_record(provider, monkeypatch):
    monkeypatch.setenv("RUNFOLD_ALLOW", f"other, {UNKNOWN_TYPE}")
    provider.script(ODD)
    with Ledger() as ledger:
        with ledger.run("w", run_id="r", consequential=True):
            Sdks(ledger, provider.url).call()
        view = ledger.wait("r")
    assert (view.state, view.quarantined, view.unknown_events[0].allowed_by) == ("completed", 1, "RUNFOLD_ALLOW")


def test_an_unrecognised_post_is_refused_before_it_is_sent(ledger, provider):
    provider.responder, client = lambda request: Raw(b"{}"), ledger.http_client(base_url=provider.url)
    with ledger.run("w", run_id="r", consequential=True):
        client.post("/v1/embeddings", json={})
        client.get("/v1/anything")
        with pytest.raises(UnknownEventError, match="/v1/images/generations"):
            client.post("/v1/images/generations", json={})
    assert [request.path for request in provider.requests] == ["/v1/embeddings", "/v1/anything"]
    assert ledger.wait("r").reason == "unknown_event"


def test_an_allowed_endpoint_is_sent(provider):
    provider.script(Raw(b"{}"))
    with Ledger(allow=["/v1/images/generations"]) as ledger, ledger.run("w", consequential=True):
        assert ledger.http_client().post(provider.url + "/v1/images/generations?x=1", json={}).status_code == 200


@pytest.mark.parametrize("is_folded", [True, False])
def test_entering_again_does_not_undo_a_stop(ledger, provider, monkeypatch, is_folded):
    provider.responder = lambda request: ODD
    if not is_folded:
        monkeypatch.setattr("runfold.runtime.runtime.Runtime.stop_of", lambda self, run_id: None)
    with Ledger() as other:
        for each in (ledger, ledger, other):
            with pytest.raises(UnknownEventError), each.run("w", run_id="r", consequential=each is ledger):
                Sdks(each, provider.url).call()
    assert len(provider.requests) == 1
