import asyncio
import dataclasses
import sys
from pathlib import Path

import openai
import pytest

from runfold import Ledger
from runfold.examples.refunds import workflow
from runfold.replay.playback import Playback, PlaybackError
from runfold.schemas import Api
from runfold.testing import Reply
from runfold.workflows import ApprovalRequiredError, Compensation, InDoubtError, Rejected, converse, tool
from tests.apis import SDK_APIS
from tests.sdks import KEY, Sdks, logged
from tests.workflows.shop import DONE, Refund, asks

AGENT = {"run_id": "r", "tenant": "acme", "principal": "agent", "consequential": True}


def untouchable(*arguments, **more):
    pytest.fail("A playback called the application's own code.")


def disarm(shop):
    shop.send = shop.find = untouchable


def told(result):
    return dataclasses.replace(result, request=result.request and result.request.call_id)


def test_each_outcome_is_as_it_was(ledger, provider, again, shop):
    replies = [
        asks(),
        asks(),
        asks(order="1042", cents=901),
        asks("read_note", order="1"),
        asks("close_account", customer="ann"),
        asks(order="1", cents="many"),
        asks("nothing_like_it"),
        asks(order="2", cents=9000),
    ]

    def application(ledger):
        results, sdks = [], Sdks(ledger, provider.url)
        with ledger.run("refunds", tools=[shop.refund_tool(), *shop.other_tools()], **AGENT) as run:
            for _ in replies:
                sdks.call(prompt=results[-1].content if results else "hi")
                results += map(run.execute, run.tool_requests())
        view = ledger.wait("r")
        return list(map(told, results)), view.state, [use.status for use in view.tools]

    provider.script(*replies)
    first = application(ledger)
    errors = [None, None, "conflict", None, "denied", "invalid_arguments", "unknown_tool", "approval_required"]
    assert [result.error for result in first[0]] == errors
    disarm(shop)
    playback, replaying = again()
    assert application(replaying) == first
    assert playback.summary().is_same


class Declined(Exception):
    def __init__(self, code, *, bank):
        super().__init__(f"{bank} says {code}")


@pytest.mark.parametrize("error", [Rejected("No such order."), Declined(51, bank="Alpha"), KeyError("order")])
def test_a_tool_that_raised_raises_its_class_again(ledger, again, shop, error):
    def application(ledger):
        with ledger.run("refunds", **AGENT), pytest.raises(type(error)) as raised:
            shop.refund_tool(errors={Declined: "rejected", KeyError: "rejected"})("1", 5)
        return str(raised.value)

    shop.before.append(error)
    first = application(ledger)
    disarm(shop)
    assert application(again()[1]) == first


def test_async_tools_answer_in_parallel_and_a_tools_own_calls_are_not_expected(ledger, provider, again):
    ran = []

    async def application(ledger, orders):
        @tool("read")
        async def look(order: str) -> Refund:
            ran.append(await Sdks(ledger, provider.url).acall(streamed=False))
            return Refund(id=order, cents=1)

        async with ledger.run("w", **AGENT):
            return [each.id for each in await asyncio.gather(*map(look, orders))]

    provider.responder = lambda request: DONE
    asyncio.run(application(ledger, "ab"))
    playback, replaying = again()
    assert (asyncio.run(application(replaying, "ba")), len(ran)) == (["b", "a"], 2)
    assert playback.summary().is_same


def test_doubt_reconciling_an_approval_and_compensation(ledger, again, shop, policy_file):
    policy_file.write_text(policy_file.read_text() + 'permit (principal, action == Action::"take_back", resource);')
    undone = []

    def application(ledger, pick):
        @tool("write", key="refund", postcondition=lambda operation, result: True)
        def take_back(refund: str) -> str:
            undone.append(refund)
            return "taken"

        refund = shop.refund_tool(compensation=Compensation(take_back, pick))
        with ledger.run("refunds", tools=[refund], **AGENT) as run:
            with pytest.raises(ApprovalRequiredError):
                refund("1", 9000)
            ledger.approvals.grant(ledger.approvals.list()[0].id, actor="ann")
            with pytest.raises(InDoubtError) as doubt:
                refund("1", 9000)
            seen = [told(doubt.value.result), run.reconcile(), told(run.compensate(doubt.value.result.operation_id))]
        return seen, ledger.wait("r").state

    find, blind = shop.find, [None, None]
    shop.find = lambda operation: blind.pop() if blind else find(operation)
    shop.after.append(ConnectionError("Reset."))
    with Ledger(policy=policy_file) as recording:
        first = application(recording, lambda operation, result: {"refund": result.id})
    assert (list(first[0][1].values()), first[0][2].output, first[1]) == (["confirmed"], "taken", "completed")
    disarm(shop)
    playback, replaying = again()
    assert (application(replaying, untouchable), undone) == (first, ["re_1"])
    assert playback.summary().is_same


def test_a_tool_fails_closed_without_an_answer_or_a_server(ledger, provider, shop, policy_file):
    with ledger.run("refunds", **AGENT):
        shop.refund_tool()("1", 5)
    disarm(shop)
    refund, playback = shop.refund_tool(), Playback(ledger._runtime, "r")
    with Ledger(replay=playback.url, policy=policy_file) as replaying, replaying.run("refunds", **AGENT):
        with pytest.raises(PlaybackError, match=r"tool use 1 \(refund\) differs at \$.cents: recorded 5, sent 6"):
            refund("1", 6)
        assert refund("1", 5) == Refund(id="re_1", cents=5)
        with pytest.raises(PlaybackError, match="no further use"):
            refund("1", 5)
        playback.close()
        for attempt in (lambda: refund("1", 5), Sdks(replaying, provider.url).call):
            with pytest.raises(PlaybackError, match="does not answer"):
                attempt()
    with pytest.raises(PlaybackError, match="does not answer"):
        Ledger(replay=playback.url)
    assert provider.requests == []


@pytest.mark.parametrize("has_key", [False, True])
def test_a_real_ledger_takes_no_reply_from_a_playback(ledger, provider, again, shop, has_key):
    provider.script(asks())
    with ledger.run("refunds", **AGENT):
        Sdks(ledger, provider.url).call(streamed=False)
    url = again()[0].url
    base_url = (url if has_key else url.partition("/runfold-playback")[0]) + "/v1"
    client = openai.OpenAI(api_key=KEY, base_url=base_url, http_client=ledger.http_client())
    with ledger.run("refunds", **AGENT | {"run_id": "again"}):
        for attempt in (lambda: client.responses.create(model="m", input="hi"), lambda: shop.refund_tool()("1", 5)):
            with pytest.raises(PlaybackError, match="RUNFOLD_REPLAY"):
                attempt()
    assert shop.sends == 0


@pytest.fixture
def command(provider, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["workflow", "--model", "m", *arguments])
        workflow.main()
        return capsys.readouterr().out

    return command


@pytest.mark.parametrize(
    ("variable", "answer", "payments"),
    [("RUNFOLD_REPLAY", "grant", 1), ("RUNFOLD_REPLAY", "deny", 0), ("OPENAI_BASE_URL", "grant", 1)],
)
def test_the_example_waits_and_resumes_with_no_effect(
    command, ledger, provider, monkeypatch, variable, answer, payments
):
    provider.script(asks(order="1042", cents=24_000), Reply("Refunded."))
    first = [command("t", "Refund 1042.")]
    getattr(ledger.approvals, answer)(ledger.approvals.list()[0].id, actor="ann")
    first.append(command("t"))
    assert len(workflow.Payments(Path("payments.db")).query("SELECT * FROM refunds")) == payments
    Path("payments.db").unlink()
    before = logged(ledger), ledger.operations.list(only_unsettled=False), len(provider.requests)

    with Playback(ledger._runtime, "t") as playback:
        monkeypatch.setenv(variable, playback.environment[variable])
        assert [command("t", "Refund 1042."), command("t")] == first
    assert playback.summary().is_same
    assert not Path("payments.db").exists()
    assert (logged(ledger), ledger.operations.list(only_unsettled=False), len(provider.requests)) == before


@pytest.mark.parametrize("api", SDK_APIS)
def test_the_ready_loop_runs_again_in_every_api(ledger, provider, again, shop, api):
    def application(ledger):
        sdks, messages = Sdks(ledger, provider.url), [{"role": "user", "content": "Refund 1042."}]
        create, request = {
            Api.OPENAI_RESPONSES: lambda: (sdks.openai.responses.create, {"input": messages}),
            Api.OPENAI_CHAT: lambda: (sdks.openai.chat.completions.create, {"messages": messages}),
            Api.ANTHROPIC_MESSAGES: lambda: (sdks.anthropic.messages.create, {"messages": messages, "max_tokens": 9}),
            Api.GEMINI_INTERACTIONS: lambda: (sdks.gemini.interactions.create, {"input": "Refund 1042."}),
            Api.GEMINI_GENERATE_CONTENT: lambda: (sdks.gemini.models.generate_content, {"contents": "Refund 1042."}),
        }[api]()
        with ledger.run("refunds", tools=[shop.refund_tool()], **AGENT) as run:
            outcome = converse(run, create, model="m", **request)
        return outcome.text, list(map(told, outcome.results)), ledger.wait("r").state

    provider.script(asks(), DONE)
    first = application(ledger)
    disarm(shop)
    playback, replaying = again()
    assert (application(replaying), first[2], shop.sends) == (first, "completed", 1)
    assert playback.summary().is_same
    with pytest.raises(PlaybackError, match="no further request"):
        application(replaying)
    assert len(playback.summary().refused) == 1


def test_a_request_that_lets_a_third_party_write_is_played_and_not_sent(ledger, provider, again):
    def application(ledger):
        server = {
            "type": "mcp",
            "server_label": "crm",
            "server_url": "https://crm.example",
            "require_approval": "never",
        }
        with ledger.run("w", **AGENT):
            Sdks(ledger, provider.url).openai.responses.create(model="m", input="hi", tools=[server])
        return [(use.tool, use.status) for use in ledger.wait("r").tools]

    provider.script(DONE)
    first = application(ledger)
    playback, replaying = again()
    assert application(replaying) == first == [("hosted_request", "succeeded")]
    assert playback.summary().is_same


def test_a_large_result_comes_back_whole(ledger, again):
    def application(ledger, text):
        @tool("read", max_output=4_000_000)
        def fetch() -> str:
            return text()

        with ledger.run("w", **AGENT):
            fetched = fetch()
        return fetched, ledger.wait("r").tools[0].status

    assert application(ledger, lambda: "é" * 600_000) == application(again()[1], untouchable)


def test_spans_run_again_and_the_model_is_told_no_more_of_an_exception(ledger, provider, again):
    @tool("read")
    def read_note(order: str) -> str:
        """Fails."""
        raise RuntimeError("orders-db is down")

    def application(ledger):
        with ledger.run("refunds", tools=[read_note], **AGENT) as run, ledger.span("answer") as span:
            Sdks(ledger, provider.url).call()
            span.output = run.execute(*run.tool_requests()).content
        view = ledger.wait("r")
        ((answer,), (call,), (use,)) = view.spans, view.calls, view.tools
        assert call.span_id == use.span_id == answer.id
        return answer.output, use.error.message

    provider.script(asks("read_note", order="1"))
    told, shown = application(ledger)
    assert ("orders-db" in told, shown) == (False, "orders-db is down")
    assert application(again()[1]) == (told, "read_note failed. It raised RuntimeError.")
