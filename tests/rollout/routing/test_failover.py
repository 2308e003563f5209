import asyncio
import contextlib

import pytest

from runfold import Ledger
from runfold.rollout import NoRouteError
from runfold.rollout.portable import Audio, Message, Request, ToolOutput, ToolSpec
from runfold.runtime.access import runtime_of
from runfold.testing import HttpError, Reply, ToolCall, WebSearch
from runfold.workflows import HostedPolicy
from tests.log.kafka.support import Worker, settings_for
from tests.rollout.routing.world import World, down
from tests.sdks import Sdks
from tests.workflows.shop import DONE, asks

HI, TOOLS = Request(messages="Refund order 1042."), 'tools = ["application"]'
MCP = {"type": "mcp", "server_label": "crm", "server_url": "https://crm.example.com", "require_approval": "never"}
WITH_MCP = HI.but(options={"openai.responses": {"tools": [MCP]}, "anthropic.messages": {}, "openai.chat": {}})


def enter(world, *tools, run_id="r", **options):
    options = {"consequential": True, "principal": "agent"} | options
    return world.ledger.run("refunds", run_id=run_id, tools=tools, **options)


def call(world, run, method, request=HI, **options):
    result = getattr(world.router(), method)(run, request, **options)
    return asyncio.run(result) if method.startswith("a") else result


@pytest.mark.parametrize("method", ["send", "asend", "converse", "aconverse"])
def test_a_consequential_run_that_failed_over_completes_and_shows_its_bad_calls(world, method):
    world.write(targets=["gpt", "claude", "chat"]).verified()
    world.provider.script(*[HttpError(503, retry_after=0.001)] * 3, down(429), DONE)
    with enter(world) as run:
        assert call(world, run, method).text == "It is done."

    view = world.ledger.wait("r")
    assert world.asked() == ["gpt", "gpt", "gpt", "claude", "chat"]
    assert (view.state, view.bad_calls, view.verdict) == ("completed", 4, None)
    assert view.labels == {"route.target": "chat", "route.left": "gpt (unavailable), claude (rate_limit)"}


@pytest.mark.parametrize("last", [down(), Reply(refusal="No."), Reply("It is", stop="token_limit")])
def test_it_reads_as_the_last_target_left_it(world, last):
    world.write().verified().provider.script(down(), last)
    with enter(world) as run:
        reply = call(world, run, "send")
    assert (world.ledger.wait("r").state, world.asked()) == (reply.state, ["gpt", "claude"])
    assert reply.state != "completed"


def test_a_spend_cap_is_no_outage(world):
    world.write().verified()
    with enter(world, spend_cap=0) as run:
        call(world, run, "send")
    view = world.ledger.wait("r")
    assert (view.reason, len(view.calls), world.asked()) == ("spend_cap", 1, [])


def test_a_failover_makes_up_for_no_other_call(world):
    world.write().verified().provider.script(Reply(refusal="No."), down(), DONE)
    with enter(world) as run:
        call(world, run, "send", Request(messages="Something else."))
        call(world, run, "send")
    view = world.ledger.wait("r")
    assert (view.state, view.reason, world.asked()) == ("incomplete", "refusal", ["gpt", "gpt", "claude"])


@pytest.mark.parametrize(
    ("answer", "moves"),
    [
        (down(401), True),
        (Reply("It", error="Lost."), True),
        (Reply("It", cut=True), True),
        (down(400), False),
        (Reply(refusal="No."), False),
        (Reply("It", stop="token_limit"), False),
    ],
)
def test_only_the_target_s_own_failure_is_a_cause(world, answer, moves):
    world.write("streaming = true").verified().provider.script(answer, DONE)
    with enter(world) as run:
        call(world, run, "send", stream=True)
    assert world.asked() == ["gpt", "claude"][: 1 + moves]


def stayed(world, asked=("gpt",)):
    view = world.ledger.wait("r")
    assert world.asked() == list(asked)
    assert view.state != "completed"
    return view.labels["route.stayed"]


@pytest.mark.parametrize("method", ["send", "asend", "converse", "aconverse"])
def test_not_once_text_has_been_handed_on(world, method):
    heard = []

    async def hear(text):
        heard.append(text)

    world.write("streaming = true").verified().provider.script(Reply("It", cut=True))
    with enter(world) as run:
        call(world, run, method, stream=True, on_text=hear if method.startswith("a") else heard.append)
    assert "reached the application" in stayed(world)
    assert "".join(heard) == "It"


def test_after_a_read_it_moves_and_the_write_happens_once(world, shop):
    world.write(TOOLS).verified().provider.script(asks("read_note", order="1042"), down(), asks(), DONE)
    with enter(world, shop.refund_tool(), *shop.other_tools()) as run:
        call(world, run, "converse")
    assert world.asked() == ["gpt", "gpt", "claude", "claude"]
    assert (world.ledger.wait("r").state, shop.sends) == ("completed", 1)


@pytest.mark.parametrize("method", ["converse", "aconverse"])
@pytest.mark.parametrize("consequential", [True, False])
def test_not_after_a_write(world, shop, method, consequential):
    world.write(TOOLS).verified().provider.script(asks(), down())
    with enter(world, shop.refund_tool(), consequential=consequential) as run:
        assert call(world, run, method).error.kind == "unavailable"
    assert "refund may have happened" in stayed(world, ["gpt", "gpt"])
    assert shop.sends == 1


@pytest.mark.parametrize("where", ["earlier entry", "child run", "in doubt"])
def test_not_after_a_write_elsewhere_in_the_run(world, shop, where):
    refund = shop.refund_tool(
        **{"reconcile": lambda operation: operation.attempt and 1 / 0} if where == "in doubt" else {}
    )
    shop.after.extend([ConnectionError()] if where == "in doubt" else [])
    world.write().verified().provider.script(down())
    child = enter(world, run_id="child") if where == "child run" else contextlib.nullcontext()
    with contextlib.suppress(Exception), enter(world), child:
        refund("1042", 900)
    with enter(world) as run:
        call(world, run, "send")
    assert "refund may have happened" in stayed(world)


def test_a_resumed_run_keeps_its_target_and_will_not_leave_it_after_a_write(world, shop):
    world.write(TOOLS).verified().provider.script(down(), asks(), down(), DONE)
    with enter(world, shop.refund_tool()) as run:
        call(world, run, "converse")

    world.write(TOOLS, targets=["gpt"])
    with pytest.raises(NoRouteError, match="cannot leave claude"), enter(world, shop.refund_tool()) as run:
        call(world, run, "converse", Request())
    world.write(TOOLS)
    with enter(world, shop.refund_tool()) as run:
        call(world, run, "converse", Request())

    assert world.asked() == ["gpt", "claude", "claude", "claude"]
    assert (world.ledger.wait("r").state, shop.sends) == ("completed", 1)


def test_a_resumed_run_without_effects_takes_its_conversation_along(world):
    world.write(targets=["gpt"]).verified().provider.script(down())
    with enter(world) as run:
        call(world, run, "converse")
    world.write().verified().provider.script(down(), DONE)
    with enter(world) as run:
        call(world, run, "converse", Request())
    assert b"Refund order 1042." in world.provider.requests[-1].body
    assert (world.asked(), world.ledger.wait("r").state) == (["gpt", "claude"], "completed")


@pytest.mark.parametrize("options", [{}, {"consequential": False}, {"consequential": False, "capture": "metadata"}])
def test_not_after_a_request_that_let_a_third_party_write(world, options):
    world.write().verified().provider.script(down(500))
    with enter(world, **options) as run:
        call(world, run, "send", WITH_MCP)
    assert "offered crm" in stayed(world)


@pytest.mark.parametrize("capture", ["full", "metadata"])
def test_nor_if_an_earlier_entry_sent_it_past_the_router(world, capture):
    world.write().verified().provider.script(down(500), down())
    with contextlib.suppress(Exception), enter(world, consequential=False, capture=capture):
        Sdks(world.ledger, world.provider.url).openai.responses.create(model="m", input="Hi", tools=[MCP])
    with enter(world, consequential=False) as run:
        call(world, run, "send")
    assert "offered" in stayed(world, ["gpt", "gpt"])


@pytest.mark.parametrize(
    ("status", "hosted"), [(429, None), (500, HostedPolicy(read_only_mcp_servers=[MCP["server_url"]]))]
)
def test_it_moves_if_the_third_party_cannot_have_written(world, status, hosted):
    world.write().verified().provider.script(down(status), DONE)
    with enter(world, consequential=False, hosted=hosted) as run:
        call(world, run, "send", WITH_MCP)
    assert (world.asked(), world.ledger.wait("r").state) == (["gpt", "claude"], "completed")


@pytest.mark.parametrize(("status", "asked"), [(429, ["gpt", "chat"]), (500, ["gpt"])])
def test_a_request_that_was_harmless_once_is_judged_again(world, status, asked):
    world.write(targets=["gpt", "claude", "chat"]).verified()
    world.provider.script(down(429), DONE, down(), down(status), DONE)
    with enter(world, consequential=False) as run:
        for _ in range(2):
            call(world, run, "send", WITH_MCP)
    assert world.asked() == ["gpt", "claude", "claude", *asked]


def test_not_to_a_target_that_would_lack_the_request_s_tools(world):
    world.write().verified().provider.script(down(429))
    with enter(world, consequential=False) as run:
        call(world, run, "send", HI.but(options={"openai.responses": {"tools": [MCP]}}))
    assert stayed(world) == "No other target can take the request."


def test_not_after_a_tool_that_the_application_ran_unguarded(world):
    world.write(TOOLS).verified().provider.script(asks(), down())
    request = HI.but(tools=[ToolSpec(name="refund")])
    with enter(world) as run:
        reply = call(world, run, "send", request)
        output = Message(role="user", parts=[ToolOutput(call_id=reply.tool_calls[0].id, content="Refunded.")])
        call(world, run, "send", request.then(reply.message, output))
    assert "asked for refund" in stayed(world, ["gpt", "gpt"])


@pytest.mark.parametrize(("left", "asked"), [(["chat"], ["chat", "gemini"]), ([], ["gemini"])])
def test_a_resumed_conversation_moves_only_to_a_target_that_can_take_it(world, left, asked):
    sound = Request(messages=[Message(role="user", parts=[Audio(data=b"RIFF", media_type="audio/wav")])])
    world.write("", 'modalities = ["audio"]', ["chat"]).verified().provider.script(down())
    with enter(world) as run:
        call(world, run, "converse", sound)
    world.write("", 'modalities = ["audio"]', [*left, "claude", "gemini"]).verified()
    world.write(targets=[*left, "claude", "gemini"]).provider.script(*[down()] * len(left), DONE)
    with enter(world) as run:
        call(world, run, "converse", Request())
    assert (world.asked(), world.ledger.wait("r").state) == (asked, "completed")


def test_another_account_is_not_sent_the_first_one_s_signatures(world, shop, monkeypatch):
    monkeypatch.setenv("RUNFOLD_UPSTREAM_SECOND_URL", world.provider.url)
    monkeypatch.setenv("RUNFOLD_UPSTREAM_SECOND_API_KEY", "test-key-second")
    second = '[targets.second]\napi = "anthropic.messages"\nmodel = "m"\nupstream = "second"'
    thought = Reply(reasoning="Hm.", signature="c2lnbmVk", tool_calls=[ToolCall("read_note", {"order": "1"})])
    world.write(TOOLS, "", ["claude"], second).verified().provider.script(thought, down(), DONE)
    for request, max_turns in ((HI, 1), (Request(), 5)):
        with enter(world, *shop.other_tools()) as run:
            call(world, run, "converse", request, max_turns=max_turns)
    assert [b"c2lnbmVk" in each.body for each in world.provider.requests] == [False, True, False]
    assert world.ledger.wait("r").state == "completed"


@pytest.mark.parametrize("first", ["gemini", "steps", "chat", "claude"])
def test_a_stream_that_broke_on_any_api_is_made_up_for(world, first):
    world.write("streaming = true", "", [first, "gpt"]).verified().provider.script(Reply("It", error="Lost."), DONE)
    with enter(world) as run:
        call(world, run, "asend", stream=True)
    assert (world.asked(), world.ledger.wait("r").state) == ([first, "gpt"], "completed")


def test_a_search_is_no_effect(world):
    world.write('tools = ["hosted_search"]').verified().provider.script(
        Reply("A.", search=WebSearch("a")), down(), DONE
    )
    with enter(world) as run:
        for _ in range(2):
            call(world, run, "send", HI.but(capabilities=["hosted_search"]))
    assert (world.asked(), world.ledger.wait("r").state) == (["gpt", "gpt", "claude"], "completed")


@pytest.mark.parametrize("capability", ["server_state", "background"])
def test_not_when_the_provider_holds_state(world, capability):
    world.write("", 'state_owner = "provider"\nbackground = true', ["gpt", "steps"]).verified().provider.script(down())
    with enter(world) as run:
        call(world, run, "send", HI.but(capabilities=[capability]))
    assert f"needs {capability}" in stayed(world)


def test_not_when_the_run_has_used_provider_state(world):
    world.write().verified().provider.script(DONE, down())
    with enter(world) as run:
        Sdks(world.ledger, world.provider.url).openai.responses.create(model="m", input="Hi", previous_response_id="a")
        call(world, run, "send")
    assert "holds the conversation" in stayed(world, ["gpt", "gpt"])


@pytest.mark.anyio
async def test_each_task_s_failover_replaces_its_own_call(world):
    def answer(request):
        return down(400) if b"Wrong" in request.body else down() if request.api == "openai.responses" else DONE

    router, world.provider.responder = world.write().verified().router(), answer
    async with enter(world) as run:
        await asyncio.gather(router.asend(run, HI), router.asend(run, Request(messages="Wrong.")))
    view = world.ledger.wait("r")
    assert (view.state, [each.http_status for each in view.calls if each.standing and each.error]) == ("failed", [400])


def test_on_kafka_it_moves_only_while_the_log_can_be_read(world, kafka, topic_prefix, tmp_path):
    settings = settings_for(kafka, topic_prefix, tmp_path)
    with contextlib.closing(Worker(settings, tmp_path / "worker")) as worker, Ledger(settings) as ledger:
        worker.await_log("Folding partitions")
        world = World(ledger, world.provider, tmp_path).write().verified()
        world.provider.script(down(), DONE, down())
        with enter(world, run_id="moved") as run:
            call(world, run, "send")
        assert ledger.wait("moved").state == "completed"
    with Ledger(settings) as ledger:
        world = World(ledger, world.provider, tmp_path).write()
        assert world.route().ranked == ["gpt", "claude"]
        runtime_of(ledger).settings = settings.model_copy(update={"log_timeout": 0.5})
        with enter(world, run_id=None) as run:
            assert call(world, run, "send").state == "failed"
    assert world.asked() == ["gpt", "claude", "gpt"]
