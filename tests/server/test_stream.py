"""A run as server-sent events, for the API's callers and for the holder of a reply token."""

import contextlib
import json
import logging
import socket
import time
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI
from typer.testing import CliRunner

from runfold import Ledger, sse
from runfold.asgi import ReplyStream
from runfold.cli import app as cli
from runfold.runtime.access import runtime_of
from runfold.runtime.live import follower
from runfold.schemas import Api, Kind
from runfold.schemas.errors import UsageError
from runfold.testing import Reply, ToolCall
from tests.log.kafka.support import eventually
from tests.runtime.subscriptions.test_one_run import put, story_now
from tests.server.serving import LOCAL_TOKEN, client_of, hosting, serving


@pytest.fixture(autouse=True)
def _no_lingering(monkeypatch):
    monkeypatch.setattr(follower, "LINGER_S", 0)


def events_in(lines):
    """Each event's id and data."""
    event_id = None
    for line in lines:
        if line.startswith("id: "):
            event_id = line[4:]
        elif line.startswith("data: "):
            yield event_id, json.loads(line[6:])


def get(url, path, after=None, token=None):
    with client_of(url, token=token) as client:
        return client.get(path, headers={"Last-Event-ID": after} if after else {})


def events_of(response):
    assert response.status_code == 200, response.text
    return list(events_in(response.text.splitlines()))


def shown(events):
    """The texts that a client shows after these messages."""
    texts = {}
    for _, message in events:
        match message["type"]:
            case "reset":
                texts.clear()
            case "start":
                texts.setdefault(message["reply"], "")
            case "text" | "replace" if message["reply"] in texts:
                texts[message["reply"]] = texts[message["reply"]] * (message["type"] == "text") + message["text"]
        for reply in message.get("discard", ()):
            texts.pop(reply, None)
    return list(texts.values())


def test_it_sends_what_tail_prints_and_then_says_to_stop(ledger, sdks, provider, gateway):
    provider.script(Reply(["one\n\n", "data: two"]))
    with ledger.run("chat", run_id="a/b", tenant="acme"):
        sdks.call()
    ledger.flush()
    path = "/api/runs/a%2Fb/stream"
    events = events_of(get(gateway, path, token=LOCAL_TOKEN))
    printed = CliRunner().invoke(cli, ["tail", "--no-follow", "--json"]).stdout

    assert [data for _, data in events] == list(map(json.loads, printed.splitlines()))
    assert events_of(get(gateway, path, events[2][0], LOCAL_TOKEN)) == events[3:]
    assert get(gateway, path, events[-1][0], LOCAL_TOKEN).status_code == 204
    assert get(gateway, f"{path}?from_start=false", token=LOCAL_TOKEN).status_code == 204
    assert get(gateway, path, "junk", LOCAL_TOKEN).status_code == 400
    with ledger.run("chat", run_id="a/b"), ledger.run("chat", run_id="a/stream"):
        pass
    assert events_of(get(gateway, path, events[-1][0], LOCAL_TOKEN))[0][1]["kind"] == "entry_opened"
    assert get(gateway, "/api/runs/a%2Fstream", token=LOCAL_TOKEN).json()["run_id"] == "a/stream"


def test_another_tenants_run_seems_not_to_have_begun(ledger, provider, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0)
    monkeypatch.setattr(sse, "_TICK_S", 0.01)
    token = "the-token-of-the-north"
    for run_id, tenant in (("theirs", "south"), ("unnamed", None)):
        with ledger.run("chat", run_id=run_id, tenant=tenant):
            pass
    with serving(ledger, provider.url, f"{token}:reader:north") as url, client_of(url, token=token) as north:
        for run_id in ("theirs", "none", "unnamed"):
            with north.stream("GET", f"/api/runs/{run_id}/stream") as response:
                lines = response.iter_lines()
                assert [next(lines) for _ in range(6)] == ["retry: 1000", "", ":", "", ":", ""]
                if run_id == "unnamed":
                    with ledger.run("chat", run_id=run_id, tenant="north"):
                        pass
                    assert [data["kind"] for _, data in events_in(lines)] == ["entry_opened", "entry_closed"] * 2


def test_a_reply_token_shows_the_reply_and_nothing_else(ledger, sdks, provider, gateway):
    tool = ToolCall("look", {"order": "SECRET"})
    provider.script(Reply(["Half"], error="SECRET"), Reply(["Hel", "lo"], reasoning="SECRET", tool_calls=[tool]))
    with contextlib.suppress(KeyError), ledger.run("SECRET", run_id="r-1", tenant="acme", labels={"a": "SECRET"}):
        token = ledger.reply_token("r-1")
        for _ in range(2):
            with contextlib.suppress(Exception):
                sdks.call(Api.ANTHROPIC_MESSAGES, prompt="SECRET")
        raise KeyError("SECRET")
    response = get(gateway, f"/reply?token={token}")
    events = events_of(response)

    assert "SECRET" not in response.text
    assert (shown(events), response.headers["access-control-allow-origin"]) == (["Hello"], "*")
    assert events[-1][1] | {"discard": []} == {
        "type": "end",
        "state": "failed",
        "reason": "entry_raised",
        "discard": [],
    }
    assert get(gateway, f"/reply?token={token}", events[-1][0]).status_code == 204
    assert get(gateway, "/api/runs/r-1/stream", token=token).status_code == 401
    assert get(gateway, f"/api/runs/r-1/stream?token={token}").status_code == 401


def test_a_client_ends_with_the_views_text_from_any_position(ledger, gateway):
    story = story_now()
    entry = story.enter()
    entry.call(input_digest="q").say("cut").close("broken")
    entry.call(input_digest="q").say("a").add(Kind.TEXT_SNAPSHOT, "A").say("\U0001f600").end()
    entry.call(input_digest="job", background=True).say("b").running("j").close("broken")
    entry.call(purpose="resume", target_id="j", cursor="1", streamed=True).say("c").running("j").close("broken")
    entry.call(purpose="poll", target_id="j").say("bcd").end(object_id="j")
    entry.call(input_digest="hosted").say("SECRET").close("withheld")
    entry.close()
    path = f"/reply?token={ledger.reply_token('r-1')}"
    with client_of(gateway, token=None) as client, client.stream("GET", path) as response:
        put(ledger, story.events[:16])
        live = events_in(response.iter_lines())
        events = [next(live) for _ in range(9)]
        put(ledger, story.events[16:])
        events += live

    assert shown(events) == ["A\U0001f600", "bcd"] == [call.text for call in ledger.view("r-1").calls[1:3]]
    assert "SECRET" not in repr(events)
    for count in range(1, len(events)):
        assert shown(events[:count] + events_of(get(gateway, path, events[count - 1][0]))) == shown(events)
    anew = events_of(get(gateway, path, "5-0-0-0-0"))
    assert (anew[0][1], shown(events + anew)) == ({"type": "reset"}, shown(events))


def test_a_token_is_bound_to_its_key_run_tenant_and_time(ledger, gateway, tmp_path, monkeypatch):
    monkeypatch.setattr(sse, "_TICK_S", 0.01)
    early, short = ledger.reply_token("r-1", tenant="rival"), ledger.reply_token("none", expires_in=120)
    with client_of(gateway, token=None) as client, client.stream("GET", f"/reply?token={short}") as response:
        later = SimpleNamespace(time=lambda: time.time() + 120, monotonic=time.monotonic)
        for module in ("runfold.sse", "runfold.runtime.live.tokens"):
            monkeypatch.setattr(f"{module}.time", later)
        response.read()
    assert [data for _, data in events_of(response)] == [{"type": "expired"}]
    with ledger.run("chat", run_id="r-1", tenant="acme"):
        good = ledger.reply_token("r-1")
    with Ledger(dir=tmp_path / "other") as stranger, Ledger() as restarted:
        foreign, shared = stranger.reply_token("r-1", tenant="acme"), restarted.reply_token("r-1")
    spliced = f"{good.partition('.')[0]}.{early.partition('.')[2]}"
    tokens = {good: 200, shared: 200, early: 403, short: 401, foreign: 401, spliced: 401, "": 401, "%ff.x": 401}

    assert {token: get(gateway, f"/reply?token={token}").status_code for token in tokens} == tokens
    for wrong in ({"tenant": "rival"}, {"expires_in": 0}, {"expires_in": float("nan")}, {"expires_in": 1e9}):
        with pytest.raises(UsageError):
            ledger.reply_token("r-1", **wrong)


@pytest.mark.parametrize("shared", ["database_url", "reply_secret"])
def test_another_machine_verifies_it(tmp_path, postgres_url, shared):
    setting = {shared: postgres_url if shared == "database_url" else "s" * 32}
    with Ledger(dir=tmp_path / "a", **setting) as here, Ledger(dir=tmp_path / "b", **setting) as there:
        assert runtime_of(there).reply_tokens.claims_of(here.reply_token("r-1")).run_id == "r-1"


def test_an_application_serves_it_and_logs_no_token(ledger, caplog, monkeypatch):
    app = FastAPI()
    app.add_route("/reply", ReplyStream(ledger))
    with ledger.run("chat", run_id="r-1") as run:
        run.verdict("accepted")
    token = ledger.reply_token("r-1")
    monkeypatch.setattr(uvicorn.Config, "configure_logging", lambda self: None)
    monkeypatch.setattr(logging.getLogger("uvicorn.access"), "propagate", True)
    with caplog.at_level(logging.INFO, "uvicorn.access"), hosting(app) as url:
        [(_, end)] = events_of(get(url, f"/reply?token={token}"))

    [logged] = {record.getMessage() for record in caplog.records if record.name == "uvicorn.access"}
    assert (end["state"], logged.partition(" - ")[2]) == ("completed", '"GET /reply HTTP/1.1" 200')


def test_followers_are_limited_and_one_that_stops_reading_is_dropped(ledger, gateway, monkeypatch):
    monkeypatch.setattr(sse, "MAX_FOLLOWERS", 1)
    monkeypatch.setattr(sse, "SEND_TIMEOUT_S", 0.2)
    story, runtime = story_now(), runtime_of(ledger)
    call = story.enter().call()
    head = f"GET /api/runs/r-1/stream HTTP/1.1\r\nHost: x\r\nRunfold-Token: {LOCAL_TOKEN}\r\n\r\n"
    for has_left in (True, False):
        with socket.create_connection(("127.0.0.1", int(gateway.rpartition(":")[2]))) as connection:
            connection.sendall(head.encode())
            assert connection.recv(12).endswith(b"200")
            assert get(gateway, "/api/runs/r-1/stream", token=LOCAL_TOKEN).status_code == 503
            assert "retry: 5000" in get(gateway, f"/reply?token={ledger.reply_token('r-1')}").text
            if not has_left:
                for _ in range(8):
                    call.say("\0" * 500_000)
                put(ledger, story.events)
                eventually(lambda: not runtime.subscriptions)
        eventually(lambda: not (runtime.subscriptions or sse._places._total))
