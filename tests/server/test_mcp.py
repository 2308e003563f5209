"""The MCP gateway, in front of a real MCP server."""

import contextlib
import json
import os
import socket
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import pytest

from runfold import Ledger
from runfold.producers.gateway import limits
from runfold.runtime import run_reader
from runfold.server.mcp import calls, model_turns, recent_calls
from runfold.testing import Reply, Stall, ToolCall
from runfold.util.config_files import FileError
from runfold.workflows import mcp_tools
from tests.server.mcp_shop import CONTRACTS, LARGE, POLICY, SECRET, SMALL, Agent, Shop, message
from tests.server.serving import LOCAL_TOKEN, client_of, server_process, serving

ACME, GLOBEX, READER, ANN = (letter * 16 for letter in "agrz")
TOKENS = f"{ACME}:writer:acme:agent,{GLOBEX}:writer:globex:rival,{READER}:reader,{ANN}:operator::ann"


@pytest.fixture
def shop(monkeypatch, tmp_path):
    (tmp_path / "mcp.toml").write_text(CONTRACTS)
    (tmp_path / "policy.cedar").write_text(POLICY)
    shop = Shop()
    with shop.running() as url:
        settings = {"RUNFOLD_MCP": tmp_path / "mcp.toml", "RUNFOLD_POLICY": tmp_path / "policy.cedar"}
        for name, value in (settings | {"SHOP_URL": url, "SHOP_TOKEN": SECRET}).items():
            monkeypatch.setenv(name, str(value))
        yield shop


@pytest.fixture
def ledger(shop):
    with Ledger() as ledger:
        yield ledger


def ask_model(url, run_id, text="Refund it.", **headers):
    body = {"model": "gpt-5", "input": text, "stream": True}
    return client_of(url, None, run=run_id, **headers).post("/openai/v1/responses", json=body)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_only_declared_tools_are_reached_and_nothing_of_the_caller_is_passed_on(ledger, gateway, shop):
    agent = Agent(gateway, LOCAL_TOKEN, run="r-1")
    agent.http.headers["Authorization"] = f"Bearer {LOCAL_TOKEN}"

    for modern in (False, True):
        status, refund = agent.ask("tools/list", modern=modern).json()["result"]["tools"]
        assert (status["name"], refund["name"]) == ("status", "refund")
        assert list(refund["inputSchema"]["properties"]) == ["order", "cents"]
        assert agent.ask("resources/list", modern=modern).json()["error"]["code"] == -32601
    assert [agent.call(name, {})["error"] for name in ("wipe", "refunds")] == ["unknown_tool"] * 2
    invalid = agent.call("status", {"order": 7})
    assert (invalid["error"], "structuredContent" in invalid["result"]) == ("invalid_arguments", False)
    assert agent.call("refund", SMALL | {"reference": "mine"})["error"] == "invalid_arguments"
    assert agent.call("status", {"order": "7"})["result"]["structuredContent"] == {"state": "shipped"}

    assert shop.called == ["status"]
    assert {value for name, value in shop.headers if name == b"authorization"} == {f"Bearer {SECRET}".encode()}
    assert not [each for each in shop.headers if b"runfold" in each[0] or LOCAL_TOKEN.encode() in each[1]]
    assert ledger.wait("r-1").reason == "write_denied"


def test_tokens_decide_the_principal_and_the_tenant(ledger, provider, shop):
    with serving(ledger, provider.url, TOKENS) as url:
        waiting = Agent(url, ACME, run="r-1", principal="admin").call("refund", LARGE)
        strangers = [Agent(url), Agent(url, READER), Agent(url, GLOBEX, run="r-1"), Agent(url, GLOBEX, tenant="acme")]
        refusals = [each.ask("tools/call", name="refund", arguments=SMALL) for each in strangers]
        ledger.approvals.grant(waiting["approval_id"], actor="bob")
        rivals = Agent(url, GLOBEX).call("refund", LARGE)
        anns = Agent(url, ANN, tenant="initech").call("refund", LARGE)
        own_grant = client_of(url, ANN).post(
            "/api/approvals/grant", json={"id": anns["approval_id"], "reason": "Mine."}
        )

    assert [each.status_code for each in refusals] == [401, 403, 403, 403]
    assert {each["status"] for each in (waiting, rivals, anns)} == {"waiting_for_approval"}
    assert "someone else must grant" in own_grant.text
    view = ledger.wait("r-1")
    assert (view.tenant, view.tools[0].decisions[0].principal, len(view.tools), shop.refunds) == (
        "acme",
        "agent",
        1,
        [],
    )


def test_the_local_operator_cannot_grant_what_its_token_asked_for(gateway):
    for token, order, status in ((LOCAL_TOKEN, "1", 400), (None, "2", 200)):
        grant = {"id": Agent(gateway, token).call("refund", LARGE | {"order": order})["approval_id"], "reason": "Fine."}
        assert client_of(gateway).post("/api/approvals/grant", json=grant).status_code == status


def test_bad_requests_are_refused_before_any_run(ledger, gateway, shop):
    def status(path="/mcp/shop", arguments=SMALL, **headers):
        request = message("tools/call", name="refund", arguments=arguments)
        return httpx2.post(
            gateway + path, headers=request["headers"] | headers, json=request["json"], timeout=60
        ).status_code

    assert status(Origin="http://evil.example") == status(Host="evil.example") == 403
    assert (status(Via="proxy"), status("/mcp/other"), status(**{"Runfold-Capture": "some"})) == (401, 404, 400)
    assert status(arguments={"order": "x" * limits.MAX_MCP_BODY_BYTES}) == 413
    assert status(arguments={"order": [0] * limits.MAX_MCP_JSON_VALUES}) == 413
    assert httpx2.get(f"{gateway}/mcp/shop", timeout=60).status_code == 405
    assert (ledger.runs(), shop.called) == ([], [])


@pytest.mark.parametrize(("capture", "name"), [("full", "mcp__shop__refund"), ("metadata", "refund")])
def test_a_run_of_model_calls_and_tool_calls_completes_only_at_its_end(ledger, provider, gateway, shop, capture, name):
    other = SMALL | {"order": "7"}
    provider.script(Reply(tool_calls=[ToolCall(name, other), ToolCall(name, LARGE)]), Reply("Both are refunded."))
    agent = Agent(gateway, run="r-1")

    ask_model(gateway, "r-1", capture=capture, workflow="support")
    assert agent.call("refund", other)["status"] == "succeeded"
    waiting = agent.call("refund", LARGE)
    assert (waiting["repeat"], ledger.wait("r-1").state) == (True, "waiting_for_approval")
    assert json.loads(waiting["result"]["content"][0]["text"]) == waiting["result"]["structuredContent"]
    assert "grant" not in waiting["message"]
    ledger.approvals.grant(waiting["approval_id"], actor="ann")
    assert ledger.wait("r-1").reason == "approval_granted"
    assert [agent.call("refund", LARGE)["duplicate"] for _ in range(2)] == [False, True]
    assert ledger.wait("r-1").reason == "tool_requested"
    ask_model(gateway, "r-1", "Here are the results.")

    view = ledger.wait("r-1")
    first, second = view.calls[0].tool_requests
    assert (view.state, view.workflow, len(shop.refunds)) == ("completed", "support", 2)
    assert [(use.request, use.call_id) for use in view.tools] == [
        (each.id, each.call_id) for each in [first] + [second] * 3
    ]
    assert ("24000" in json.dumps([[use.arguments, use.result] for use in view.tools])) == (capture == "full")


@pytest.mark.parametrize("capture", ["full", "metadata"])
@pytest.mark.parametrize("after", [None, 1])
def test_a_request_from_a_cut_stream_runs_only_once_it_is_made_again(ledger, provider, gateway, shop, capture, after):
    asks, agent = [ToolCall("refund", SMALL)], Agent(gateway, run="r-1")
    provider.script(Reply(tool_calls=asks, cut=True, after=after), Reply(tool_calls=asks))

    ask_model(gateway, "r-1", capture=capture)
    assert (agent.call("refund", SMALL)["error"], shop.refunds) == ("call_unfinished", [])
    ask_model(gateway, "r-1")
    assert agent.call("refund", SMALL)["status"] == "succeeded"


@pytest.mark.parametrize("cut", [False, True])
def test_a_call_that_comes_before_the_replys_end_waits_for_it(provider, gateway, shop, monkeypatch, cut):
    stall, read = Stall(), model_turns._read
    provider.script(Reply(tool_calls=[ToolCall("refund", SMALL)], stall=stall, cut=cut))
    monkeypatch.setattr(model_turns, "_read", lambda *given: (read(*given), stall.release())[0])
    body = {"model": "gpt-5", "input": "Refund it.", "stream": True}

    with client_of(gateway, run="r-1").stream("POST", "/openai/v1/responses", json=body) as reply:
        lines = reply.iter_lines()
        assert any("response.output_item.done" in line for line in lines)
        result = Agent(gateway, run="r-1").call("refund", SMALL)

    assert (result["error"], len(shop.refunds)) == (("call_unfinished", 0) if cut else (None, 1))


def test_a_runs_terms_and_its_cancellation_bind_a_call(ledger, gateway, shop):
    with ledger.run("support", run_id="r-1"):
        pass
    ledger.cancel("r-1")

    assert Agent(gateway, run="r-1").call("refund", SMALL)["error"] == "blocked"
    assert Agent(gateway, run="r-2", **{"read-only": "true"}).call("refund", SMALL)["error"] == "read_only"
    assert shop.refunds == []


def test_calls_without_a_run_have_their_own_which_repeats_join(ledger, gateway, shop):
    agent = Agent(gateway)
    assert ledger.wait(agent.call("status", {})["run_id"]).state == "completed"
    assert ledger.wait(agent.call("status", {"order": 7})["run_id"]).state == "incomplete"

    first, again = agent.call("refund", LARGE), agent.call("refund", LARGE)
    ledger.approvals.deny(first["approval_id"], actor="ann", reason="Not yet.")
    denied, anew = agent.call("refund", LARGE), agent.call("refund", LARGE)
    ledger.approvals.grant(anew["approval_id"], actor="ann")
    paid = agent.call("refund", LARGE)

    assert (denied["error"], denied["repeat"], "Not yet." in denied["message"]) == ("approval_denied", False, True)
    assert first["run_id"] == again["run_id"] == denied["run_id"] != anew["run_id"] == paid["run_id"]
    assert [ledger.wait(each["run_id"]).state for each in (first, paid)] == ["incomplete", "completed"]
    assert len(shop.refunds) == 1


def test_a_grant_does_not_hold_for_a_changed_schema(ledger, gateway, shop):
    agent = Agent(gateway, run="r-1")
    ledger.approvals.grant(granted := agent.call("refund", LARGE)["approval_id"], actor="ann")
    shop.fields["cents"] = {"type": "integer", "description": "Now in dollars."}

    again = agent.call("refund", LARGE)

    assert (again["status"], again["approval_id"] != granted, shop.refunds) == ("waiting_for_approval", True, [])
    assert "Now in dollars." in agent.ask("tools/list").text


def test_a_server_that_is_down_fails_only_its_own_calls_until_it_is_back(ledger, provider, shop):
    provider.script(Reply("Hello."))
    shop.is_up = False
    with serving(ledger, provider.url) as url:
        agent = Agent(url, run="r-1")
        assert agent.ask("tools/list").json()["error"]["message"].startswith("The MCP server shop cannot be reached")
        failed = agent.call("refund", SMALL)
        assert (failed["error"], failed["repeat"], ask_model(url, "r-1").status_code) == ("unavailable", True, 200)
        assert ledger.wait("r-1").reason == "write_failed"
        shop.is_up = True
        assert (agent.call("refund", SMALL)["status"], ledger.wait("r-1").state) == ("succeeded", "completed")
        shop.is_up = False
        assert agent.call("refund", SMALL)["result"]["structuredContent"]["id"] == "re_1"


@pytest.mark.parametrize("modern", [False, True])
def test_a_write_is_seen_through_when_its_client_leaves_and_holds_nobody_up(ledger, gateway, shop, monkeypatch, modern):
    made, run = [], calls.ToolCall.run
    monkeypatch.setattr(calls.ToolCall, "run", lambda call: made.append(call) or run(call))
    request = message("tools/call", modern=modern, name="refund", arguments=SMALL)
    body, address = json.dumps(request["json"]), urlsplit(gateway)
    headers = {"Host": address.netloc, "Content-Type": "application/json", "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in (request["headers"] | headers).items())
    shop.may_answer.clear()

    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"POST /mcp/shop HTTP/1.1\r\nRunfold-Run: r-1\r\n{head}\r\n{body}".encode())
        assert shop.has_paid.wait(60)
    assert not modern or made[0].invoker.gone.wait(60)  # Before 2026, to leave is not to cancel.
    assert Agent(gateway).call("status", {})["status"] == "succeeded"
    assert ledger.wait("r-1").state == "waiting_for_tool"
    shop.may_answer.set()

    until(lambda: ledger.wait("r-1").state == "completed")
    assert (Agent(gateway, run="r-1").call("refund", SMALL)["duplicate"], len(shop.refunds)) == (True, 1)


def test_a_repeat_after_a_kill_in_mid_write_finds_the_effect(ledger, provider, gateway, shop, tmp_path):
    (quick := tmp_path / "quick.toml").write_text(CONTRACTS + "timeout = 6\n")
    shop.may_answer.clear()

    with server_process(provider.url, RUNFOLD_MCP=str(quick)) as server, ThreadPoolExecutor() as pool:
        Agent(server.url).ask("tools/list")
        lost = pool.submit(Agent(server.url).call, "refund", SMALL)
        assert shop.has_paid.wait(60)
        server.kill()
        assert isinstance(lost.exception(), httpx2.TransportError)
    [run] = ledger.runs()
    assert run.state == "waiting_for_tool"
    again = Agent(gateway).call("refund", SMALL)

    assert (again["run_id"], again["result"]["structuredContent"]["id"]) == (run.run_id, "re_1")
    assert (ledger.wait(run.run_id).state, len(shop.refunds)) == ("completed", 1)


def test_a_write_gets_its_grace_at_shutdown(ledger, provider, shop):
    def has_stopped_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", urlsplit(server.url).port)) != 0

    shop.may_answer.clear()
    with server_process(provider.url) as server, ThreadPoolExecutor() as pool:
        call = pool.submit(Agent(server.url, run="r-1").call, "refund", SMALL)
        assert shop.has_paid.wait(60)
        server.terminate()
        until(has_stopped_listening)
        shop.may_answer.set()
        assert (call.result()["status"], server.wait(60)) == ("succeeded", 0)
    assert ledger.wait("r-1").state == "completed"


def test_two_replicas_without_a_worker_keep_the_promises(provider, shop, kafka, topic_prefix, postgres_url, tmp_path):
    provider.script(
        Reply(tool_calls=[ToolCall("refund", SMALL)], cut=True), Reply(tool_calls=[ToolCall("refund", LARGE)])
    )
    shared = {"kafka": kafka, "topic_prefix": topic_prefix, "database_url": postgres_url, "partitions": 2}
    with contextlib.ExitStack() as stack:
        ledgers = [stack.enter_context(Ledger(dir=tmp_path / name, **shared)) for name in "ab"]
        a, b = urls = [stack.enter_context(serving(each, provider.url)) for each in ledgers]
        assert [Agent(url, run="warm").call("status", {})["status"] for url in urls] == ["succeeded"] * 2

        ask_model(a, "r-1")
        assert Agent(b, run="r-1").call("refund", SMALL)["error"] == "call_unfinished"
        ask_model(a, "r-1")
        ledgers[0].approvals.grant(Agent(b, run="r-1").call("refund", LARGE)["approval_id"], actor="ann")
        with ThreadPoolExecutor(6) as pool:
            repeats = list(pool.map(lambda url: Agent(url, run="r-1").call("refund", LARGE), urls * 3))

    assert [each["result"]["structuredContent"].get("id") for each in repeats] == ["re_1"] * 6
    assert (sorted(each["duplicate"] for each in repeats), len(shop.refunds)) == ([False] + [True] * 5, 1)


def test_two_first_calls_at_once_share_a_run_across_replicas(ledger, provider, gateway, shop, monkeypatch):
    both, enter = threading.Barrier(2), calls.ToolCall._run
    with serving(ledger, provider.url) as other, ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        patch.setattr(calls.ToolCall, "_run", lambda *given: (both.wait(60), enter(*given))[1])
        first, second = pool.map(lambda url: Agent(url).call("refund", LARGE), (gateway, other))
    ledger.approvals.grant(first["approval_id"], actor="ann")

    assert first["run_id"] == second["run_id"] == Agent(gateway).call("refund", LARGE)["run_id"]
    assert (ledger.wait(first["run_id"]).state, len(ledger.runs()), len(shop.refunds)) == ("completed", 1, 1)


def test_a_write_is_repeated_alike_from_python_and_through_the_gateway(ledger, gateway, shop):
    writes, other = tomllib.loads(CONTRACTS)["servers"]["shop"]["writes"], SMALL | {"order": "7"}

    with mcp_tools(os.environ["SHOP_URL"] + "/mcp", writes=writes) as tools, ledger.run("support"):
        first = tools["refund"](**SMALL)
        assert Agent(gateway).call("refund", SMALL)["result"]["structuredContent"] == first
        second = Agent(gateway).call("refund", other)["result"]["structuredContent"]
        assert tools["refund"](**other) == second

    assert shop.refunds == [first, second]


@pytest.mark.parametrize("word", ['"order"', '"cents"', '"refunds"'])
def test_a_file_that_does_not_fit_stops_the_start_or_else_asks_for_no_repeat(ledger, provider, shop, tmp_path, word):
    (tmp_path / "mcp.toml").write_text(CONTRACTS.replace(word, '"typo"'))
    with pytest.raises(FileError, match=r"servers\.shop: .* typo"), serving(ledger, provider.url):
        pass

    shop.is_up = False
    with serving(ledger, provider.url) as url:
        shop.is_up = True
        read, refused = Agent(url).call("status", {}), Agent(url).call("refund", SMALL)

    assert (read["status"], refused["error"], refused["repeat"]) == ("succeeded", "unknown_tool", False)


def test_a_denied_call_leaves_its_own_run_without_a_worker(provider, shop, kafka, topic_prefix, postgres_url):
    with (
        Ledger(kafka=kafka, topic_prefix=topic_prefix, database_url=postgres_url, partitions=2) as ledger,
        serving(ledger, provider.url) as url,
    ):
        first = Agent(url).call("refund", LARGE)
        ledger.approvals.deny(first["approval_id"], actor="ann", reason="Not yet.")
        denied, anew = Agent(url).call("refund", LARGE), Agent(url).call("refund", LARGE)

    assert (denied["error"], anew["error"]) == ("approval_denied", "approval_required")
    assert first["run_id"] == denied["run_id"] != anew["run_id"]


def test_no_error_shows_the_servers_address(gateway, shop):
    agent = Agent(gateway, run="r-1")
    agent.call("status", {})
    shop.is_up = False

    failures = [agent.call("status", {}), agent.call("refund", SMALL)]

    assert "the MCP server shop" in failures[0]["message"]
    assert all(each["error"] for each in failures)
    assert "127.0.0.1" not in json.dumps(failures)


def test_a_call_reads_only_what_its_run_has_gained(ledger, provider, gateway, monkeypatch):
    agent, read, counts, increments_of = Agent(gateway, run="r-1"), [], [], run_reader.increments_of
    for module in (run_reader, recent_calls):
        monkeypatch.setattr(module, "increments_of", lambda *given: read.extend(got := increments_of(*given)) or got)
    for number in range(12):
        provider.script(Reply(tool_calls=[ToolCall("status", {"order": str(number)})]))
        ask_model(gateway, "r-1")
        read.clear()
        assert agent.call("status", {"order": str(number)})["status"] == "succeeded"
        counts.append(min(each.base_revision for each in read))

    assert counts[1:] == sorted(set(counts[1:]))
    view = ledger.wait("r-1")
    assert [use.request for use in view.tools] == [call.tool_requests[0].id for call in view.calls]
