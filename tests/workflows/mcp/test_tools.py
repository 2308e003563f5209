"""MCP tools under the guard, against a server that misbehaves."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import OpenAI

from runfold import Ledger
from runfold.replay.playback.server import Playback
from runfold.testing import Reply, ToolCall
from runfold.workflows import McpError, WorkflowError, converse, mcp_tools
from tests.log.kafka.support import eventually
from tests.workflows.mcp.conftest import CHECK, REFUND
from tests.workflows.mcp.server import text

SMALL, LARGE = {"order": "1042", "cents": 900}, {"order": "1042", "cents": 24000}
DECLINED = text("Card declined.", isError=True)


def use(ledger, tool, arguments, run_id=None):
    with ledger.run("support", run_id=run_id, principal="agent"):
        return tool.use(arguments)


def test_the_loop_offers_and_runs_only_what_is_declared(ledger, shop, provider, sdks):
    calls = [ToolCall("wipe.all", {}), ToolCall("find", {}), ToolCall("order", {}), ToolCall("refund", SMALL)]
    provider.script(Reply(tool_calls=calls), Reply("Done."))

    with ledger.run("support", run_id="r", tools=shop.tools()) as run:
        outcome = converse(run, sdks.openai.responses.create, model="m", input="Refund it.")

    offered = {each["name"]: each["parameters"] for each in provider.requests[0].json["tools"]}
    assert list(offered) == ["order", "refund"]
    assert list(offered["refund"]["properties"]) == ["order", "cents", "note"]
    assert [each.error for each in outcome.results] == ["unknown_tool", "unknown_tool", None, None]
    operation_id, (sent,) = outcome.results[-1].operation_id, shop.sent()
    assert sent["arguments"] == SMALL | {"note": "none", "reference": operation_id}
    assert sent["_meta"]["runfold/operation-id"] == operation_id
    assert (outcome.results[-1].external_id, shop.sent("wipe.all")) == ("re_1", [])


def test_threads_and_tasks_share_one_server_and_pay_once(ledger, shop):
    refund = shop.tools()["refund"]

    async def from_a_task():
        async with ledger.run("support"):
            return await refund.acall(order="1042", cents=900.0, note="none")

    with ThreadPoolExecutor() as pool:
        results = [pool.submit(use, ledger, refund, SMALL) for _ in range(3)]
        assert asyncio.run(from_a_task())["id"] == "re_1"

    assert [each.result().output["id"] for each in results] == ["re_1"] * 3
    assert (len(shop.sent()), len(shop.rows("starts"))) == (1, 1)


@pytest.mark.parametrize("arguments", [SMALL | {"reference": "mine"}, {"order": "1042"}, SMALL | {"cents": "900"}])
def test_the_caller_can_neither_choose_the_id_nor_leave_out_the_amount(ledger, shop, arguments):
    assert (use(ledger, shop.tools()["refund"], arguments).error, shop.sent()) == ("invalid_arguments", [])


FAULTS = {
    "isError": {"reply": DECLINED},
    "protocol error": {"reply": {"error": {"code": -32602, "message": "Card declined."}}},
    "unreadable reply": {"reply": {"result": {"content": 7}}},
    "death": {"exits": True},
    "silence": {"reply": None},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_error_proves_that_a_write_had_no_effect(ledger, shop, fault):
    refund = shop.tools({"timeout": 2 if fault == "silence" else 30})["refund"]
    shop.set(on={"refund": FAULTS[fault] | {"pays": False}})

    results = [use(ledger, refund, SMALL) for _ in range(2)]

    assert ([each.status for each in results], len(shop.sent())) == (["in_doubt"] * 2, 1)


@pytest.mark.parametrize("fault", ["isError", "death"])
def test_the_check_finds_an_effect_whose_reply_was_lost(ledger, shop, fault):
    shop.set(on={"refund": FAULTS[fault]})

    result = use(ledger, shop.tools()["refund"], SMALL, "r")

    assert (result.status, result.external_id, len(shop.sent())) == ("succeeded", "re_1", 1)
    assert ledger.wait("r").state == "completed"


@pytest.mark.parametrize(
    ("terms", "fault", "error", "sends"),
    [
        ({"rejected": "Card declined"}, "isError", "rejected", 1),
        ({"rejected": -32602}, "protocol error", "rejected", 1),
        ({"retryable": ["Card declined"], "attempts": 2}, "isError", "retryable", 2),
        ({"rejected": "closed"}, "death", "exception", 1),
    ],
)
def test_the_application_says_which_errors_had_no_effect(ledger, shop, terms, fault, error, sends):
    shop.set(on={"refund": FAULTS[fault] | {"pays": False}})

    assert (use(ledger, shop.tools(terms)["refund"], SMALL).error, len(shop.sent())) == (error, sends)


@pytest.mark.parametrize("reply", [text("Not found."), text("Database down.", isError=True), FAULTS["death"]])
def test_nothing_is_sent_while_the_check_cannot_answer(ledger, shop, reply):
    shop.set(on={"find": reply if "exits" in reply else {"reply": reply}})

    assert (use(ledger, shop.tools()["refund"], SMALL).error, shop.sent()) == ("unavailable", [])


def test_a_write_that_says_it_succeeded_is_not_confirmed_by_not_found(ledger, shop):
    shop.set(on={"find": {"reply": text("Not found.")}})
    refund = shop.tools({"reconcile": CHECK | {"absent": "Not found"}})["refund"]

    assert (use(ledger, refund, SMALL).status, len(shop.sent())) == ("unconfirmed", 1)


def test_a_server_that_is_down_is_sent_nothing_and_is_used_again_once_it_is_back(ledger, shop):
    refund = shop.tools({"reconcile": None, "postcondition": CHECK, "attempts": 1})["refund"]
    approval_id = use(ledger, refund, LARGE).approval_id
    ledger.approvals.grant(approval_id, actor="ann")
    shop.set(is_down=True)
    shop.kill()

    assert use(ledger, refund, LARGE).error == "retryable"
    shop.set()
    result = use(ledger, refund, LARGE)
    assert (result.status, result.approval_id, len(shop.sent())) == ("succeeded", approval_id, 1)


@pytest.mark.parametrize("when", ["in mid-session", "after a reconnect", "at a start"])
def test_an_approval_does_not_hold_for_a_changed_schema(ledger, shop, when):
    refund = shop.tools()["refund"]
    first = use(ledger, refund, LARGE)
    ledger.approvals.grant(first.approval_id, actor="ann")
    shop.set(refund={"cents": {"type": "integer", "description": "In dollars, from now on."}})
    if when == "after a reconnect":
        shop.kill()
    refund = shop.tools()["refund"] if when == "at a start" else refund

    second = use(ledger, refund, LARGE)

    assert (second.status, second.operation_id, shop.sent()) == ("waiting_for_approval", first.operation_id, [])
    assert second.approval_id != first.approval_id


def test_a_schema_that_changes_between_the_approval_and_the_send_stops_the_write(ledger, shop):
    refund = shop.tools({"reconcile": lambda operation: shop.set(refund={"cents": {"type": "number"}})})["refund"]

    assert (use(ledger, refund, SMALL).error, shop.sent()) == ("rejected", [])


def test_a_write_in_doubt_is_settled_and_not_paid_again_under_a_new_schema(ledger, shop):
    refund = shop.tools({"reconcile": None, "postcondition": CHECK})["refund"]
    shop.set(on={"refund": {"exits": True}})
    assert use(ledger, refund, SMALL).status == "in_doubt"
    shop.set(refund={"notify": {"type": "boolean", "default": False}})

    result = use(ledger, shop.tools()["refund"], SMALL)

    assert (result.status, result.is_duplicate, len(shop.sent())) == ("succeeded", True, 1)


def test_a_tool_that_the_server_has_dropped_is_refused_and_the_others_go_on(ledger, shop):
    with shop.tools() as tools:
        shop.set(without=["find"])
        tools.refresh()

        assert use(ledger, tools["refund"], SMALL).message == "The MCP server has no tool find."
        assert use(ledger, tools["order"], {}).status == "succeeded"


IMAGE = {"content": [{"type": "text", "text": "Look:"}, {"type": "image", "data": "AAAA", "mimeType": "image/png"}]}


def test_results(ledger, shop):
    order, raw = shop.tools()["order"], shop.tools(raw=True)["order"]

    def result_of(reply, tool=order):
        shop.set(on={"order": {"reply": reply}})
        return use(ledger, tool, {})

    assert result_of({"result": IMAGE}).content == "Look:\n[image, not shown: image/png]"
    assert result_of({"result": IMAGE}, raw).output["content"] == IMAGE["content"]
    assert result_of(text("ignored", structuredContent={"a": None})).output == {"a": None}
    assert result_of(text("x" * 70_000)).error == "output_too_large"
    assert result_of(DECLINED).message == "order failed. Card declined."


@pytest.mark.parametrize(
    "request_",
    [
        {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}},
        {
            "method": "elicitation/create",
            "params": {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}},
        },
    ],
)
def test_a_servers_own_requests_are_refused(ledger, shop, request_):
    shop.set(on={"order": {"asks": request_}})

    assert json.loads(use(ledger, shop.tools()["order"], {}).output).keys() == {"jsonrpc", "id", "error"}


def test_a_server_gets_only_its_own_secrets_and_they_are_not_recorded(ledger, shop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    tools = shop.tools(env={"SHOP_PASSWORD": "correct horse"})
    said = "correct horse is wrong"
    for reply in (text(said), text(said, isError=True), {"error": {"code": 1, "message": said}}):
        shop.set(on={"order": {"reply": reply}})
        assert " is wrong" in use(ledger, tools["order"], {}, "r").content

    ledger.wait("r")
    with ledger.subscribe("events", run_id="r", follow=False) as events:
        recorded = repr(list(events))
    assert (" is wrong" in recorded, "horse" in recorded) == (True, False)
    assert {"SHOP_PASSWORD", "OPENAI_API_KEY"} & {*shop.rows("starts")[0]["env"]} == {"SHOP_PASSWORD"}


def stored_with(text, ledger):
    ledger.wait("r")
    with ledger.subscribe("events", run_id="r", follow=False) as events:
        return text in repr([*events, ledger.view("r")])


@pytest.mark.parametrize(
    ("env", "secret"),
    [
        ({"SHOP_KEY": "zebra12345xyz"}, "zebra12345xyz"),
        ({"SHOP": "9f86d081" * 5}, "9f86d081" * 5),
        ({"DATABASE_URL": "postgres://u:pw9pw9%21pw9@db/x"}, "pw9pw9!pw9"),
    ],
)
def test_a_credential_in_env_is_masked_and_a_plain_setting_is_not(ledger, shop, env, secret):
    shop.set(on={"order": {"reply": text(f"{secret} in production")}})

    result = use(ledger, shop.tools(env=env | {"NODE_ENV": "production"})["order"], {}, "r")

    assert (result.output, stored_with(secret, ledger)) == ("[removed] in production", False)


@pytest.mark.parametrize("behavior", [{}, FAULTS["isError"]])
def test_a_secret_argument_is_masked_in_a_result_and_a_record_and_still_matches(ledger, shop, behavior):
    shop.set(refund={"word": {"type": "string", "writeOnly": True}}, on={"refund": behavior})
    refund = shop.tools({"reconcile": CHECK | {"found": {"word": "$word"}}})["refund"]

    results = [use(ledger, refund, SMALL | {"word": "hunter-two"}, "r") for _ in range(2)]

    assert [each.output["word"] for each in results] == ["[removed]"] * 2
    assert (stored_with("hunter", ledger), len(shop.sent())) == (False, 1)


def test_an_argument_that_an_error_repeats_does_not_reject_a_paid_write(ledger, shop):
    shop.set(on={"refund": FAULTS["isError"]})

    result = use(ledger, shop.tools({"rejected": "Card declined"})["refund"], SMALL | {"note": "Card declined."})

    assert (result.status, len(shop.sent())) == ("succeeded", 1)


def test_closing_stops_the_server_and_a_with_block_starts_another(shop):
    tools = shop.tools()
    for _ in range(2):
        with tools:
            os.kill(pid := shop.rows("starts")[-1]["pid"], 0)
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
        with pytest.raises(McpError, match="is closed"):
            tools.refresh()


def test_a_forked_child_has_a_server_of_its_own_and_leaves_its_parents_alone(shop):
    with shop.tools() as tools:
        if (pid := os.fork()) == 0:
            try:
                tools.refresh()
                tools.close()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        assert len(shop.rows("starts")) == 2
        tools.refresh()
        assert len(shop.rows("starts")) == 2


@pytest.mark.parametrize("is_offered", [True, False])
def test_a_playback_starts_no_server(ledger, shop, provider, is_offered):

    def application(ledger):
        tools, client = (
            shop.tools(),
            OpenAI(base_url=provider.url + "/v1", api_key="x", http_client=ledger.http_client()),
        )
        with ledger.run("support", run_id="r", tools=tools) as run:
            if is_offered:
                return converse(run, client.responses.create, model="m", input="Refund it.").results[0].output
            return tools["refund"](**SMALL)

    provider.script(Reply(tool_calls=[ToolCall("refund", SMALL)]), Reply("Done."))
    recorded = application(ledger)
    ledger.wait("r")

    with Playback(ledger._runtime, "r") as playback, Ledger(replay=playback.url) as played:
        assert application(played) == recorded
        assert playback.summary().is_same

    assert (len(shop.rows("starts")), len(shop.sent())) == (1, 1)


@pytest.mark.parametrize(
    ("refund", "reads", "message"),
    [
        ({}, ["orders"], "no tool orders. It has: find, order, refund, wipe.all"),
        ({}, ["refund"], "neither a read nor a check"),
        ({"reconcile": CHECK | {"tool": "refund"}}, [], "neither a read nor a check"),
        ({"reconcile": None}, [], "needs `reconcile` or `postcondition`"),
        ({"reconcile": {"tool": "find"}}, [], "reconcile.found: Field required"),
        ({"reconcile": CHECK | {"found": {"a": "$cent"}}}, [], "no parameter cent"),
        ({"reconcile": CHECK | {"arguments": {"order": "order"}}}, [], "fixed text 'order'"),
        ({"reconcile": CHECK | {"arguments": {"q": "order:$order"}}}, [], "fixed text"),
        ({"reconcile": CHECK | {"found": {"reference": "operation_id"}}}, [], "fixed text 'operation_id'"),
        ({"reconcile": {"tool": "find", "found": {"kind": "$=order"}}}, [], "the same for every write"),
        ({"key": "ordre"}, [], "no parameter ordre"),
        ({"operation_id": "id"}, [], "no parameter id"),
        ({"rejected": [-32603]}, [], "may stand for a lost reply"),
        ({"name": "order"}, ["order"], "Two tools are named order"),
    ],
)
def test_a_wrong_declaration_is_refused_before_the_run_begins(ledger, shop, refund, reads, message):
    with pytest.raises(WorkflowError, match=message):
        ledger.run("support", tools=shop.tools(refund, reads))


def test_a_wrong_address_is_refused_without_being_quoted():
    with pytest.raises(WorkflowError, match="a command as a list"):
        mcp_tools("python shop.py", reads=["a"])
    with pytest.raises(WorkflowError, match=r"^The value of 'Authorization' must be text"):
        mcp_tools("http://127.0.0.1/mcp", headers={"Authorization": "Bearer abc\n"}, writes={"refund": REFUND})


def test_the_base_install_needs_no_mcp_and_names_the_extra():
    program = "import sys; sys.modules['mcp'] = None; from runfold.workflows import mcp_tools; mcp_tools(['a'])"

    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert "WorkflowError: MCP tools need the mcp package: install runfold[mcp]." in result.stderr


@pytest.mark.parametrize(
    ("terms", "error"), [({}, "unavailable"), ({"reconcile": None, "postcondition": CHECK, "attempts": 1}, "retryable")]
)
def test_a_handler_sends_an_approved_write_once_its_server_is_back(ledger, shop, provider, sdks, terms, error):
    tools, outcomes = shop.tools(terms), []
    provider.script(Reply(tool_calls=[ToolCall("refund", LARGE)]))
    provider.responder = lambda request: Reply("Noted.")

    @ledger.handler("support", tools=tools)
    def go_on(run, **request):
        outcomes.append(converse(run, sdks.openai.responses.create, model="m", **request))
        shop.set()

    with ledger.run("support", run_id="r", tools=tools) as run:
        go_on(run, input="Refund it.")
    shop.set(is_down=True)
    shop.kill()
    with ledger.resuming():
        ledger.approvals.grant(outcomes[0].waiting_on.approval_id, actor="ann")
        eventually(lambda: len(outcomes) == 3)

    assert [[result.error for result in each.results] for each in outcomes[1:]] == [[error], [None]]
    assert (len(shop.sent()), ledger.wait("r").state) == (1, "completed")
