"""A conversation that was recorded on one API goes on on another, through the real SDKs."""

import asyncio
import itertools
import json

import pytest

from runfold.producers.adapters.portable.transcript import CITATIONS, HOSTED, REASONING
from runfold.rollout.portable import Request, ToolOutput, UnsupportedError, aconverse, converse, recorded, send
from runfold.testing import HttpError, Reply, Stop, ToolCall, WebSearch
from runfold.workflows import CannotResumeError
from tests.apis import SDK_APIS
from tests.rollout.portable.rules import refusals, signature_of
from tests.rollout.portable.samples import (
    AUDIO,
    CHAT,
    FULL,
    GENERATE,
    INTERACTIONS,
    MESSAGES,
    RESPONSES,
    at,
    call,
    model,
    output,
    user,
)
from tests.workflows.loop.talking import ENTRY

ASK = Request(instructions="Be brief.", messages="Refund 1042")
RESUME = ASK.but(messages=())
# As each API's servers, or their imitators, give them.
IDS = {
    RESPONSES: ["call_" + "x" * 55 + str(n) for n in range(3)],
    CHAT: ["functions.read_note:0", "functions.read_note:1", "functions.read_note:0"],
    MESSAGES: ["toolu_01A", "toolu_01B", "toolu_01C"],
    INTERACTIONS: ["a1", "b2", "c3"],
    GENERATE: [None, None, None],
}


def thinks(api, *calls, text=""):
    return Reply(text, reasoning="Private thoughts.", signature=signature_of(api), tool_calls=calls)


def until_approval(api):
    first, second, third = IDS[api]
    notes = ToolCall("read_note", {"order": "1"}, first), ToolCall("read_note", {"order": "long"}, second)
    return thinks(api, *notes, text="Looking."), thinks(
        api, ToolCall("refund", {"order": "1042", "cents": 9000}, third)
    )


def entered(ledger, shop=None, **more):
    return ledger.run("refunds", tools=[shop.refund_tool(), *shop.other_tools()] if shop else [], **ENTRY | more)


def gist(request):
    """All that was said, without ids."""
    hidden = {"id", "call_id"}
    return [(each.role, [part.model_dump(exclude=hidden) for part in each.parts]) for each in request.messages]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(SDK_APIS, 2)))
def test_a_tool_conversation_continues_on_another_api(ledger, provider, clients, shop, source, target):
    provider.script(*until_approval(source))
    with entered(ledger, shop) as run:
        waiting = converse(run, clients, at(source), ASK)
    assert (waiting.state, shop.sends) == ("waiting_for_approval", 0)
    before = recorded(ledger, "r")
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="ana")

    provider.script(thinks(target, ToolCall("read_note", {"order": "2"})), Reply("Done."))
    with entered(ledger, shop) as run:
        outcome = converse(run, clients, at(target), RESUME)

    assert (outcome.state, outcome.text, shop.sends) == ("completed", "Done.", 1)
    assert ledger.wait("r").state == "completed"
    moved = provider.requests[2:]
    assert [(each.api, refusals(each)) for each in moved] == [(target, [])] * 2
    assert b"Private thoughts" not in moved[0].body
    assert (REASONING in outcome.caveats, moved[0].body.count(b"Be brief.")) == (True, 1)
    after = recorded(ledger, "r")
    assert gist(after)[:4] == gist(before)
    assert (after.instructions, after.tools) == (before.instructions, before.tools)
    assert [tool.name for tool in after.tools] == ["refund", "read_note", "close_account"]
    outputs = [part for each in after.messages for part in each.parts if isinstance(part, ToolOutput)]
    assert [each.is_error for each in outputs] == [False, True, False, False]
    assert json.loads(outputs[2].content) == {"id": "re_1", "cents": 9000}
    assert [each.text for each in after.messages if each.text] == ["Refund 1042", "Looking.", "Done."]


@pytest.mark.parametrize("api", SDK_APIS)
def test_the_providers_rules_can_fail(ledger, provider, clients, api, monkeypatch):
    provider.script(Reply("Hi"))
    monkeypatch.setattr("runfold.rollout.portable.renderer._with_fit_id", lambda call, taken: call)
    for package in ("gemini_interactions", "gemini_generate_content"):
        monkeypatch.setattr(f"runfold.producers.adapters.{package}.portable.UNSIGNED", "AAAA")
    bad = "a.b" * 30
    with entered(ledger) as run:
        send(run, clients, at(api), Request(messages=[user("Hi"), model(call(bad)), user(output(bad))]))
    assert refusals(provider.requests[0])


@pytest.mark.parametrize("api", SDK_APIS)
def test_what_was_rendered_is_recorded_as_it_was(ledger, provider, clients, api):
    provider.script(Reply('{"ok": true}'))
    request = FULL if api in (RESPONSES, MESSAGES) else FULL.then(user(AUDIO))
    with entered(ledger) as run:
        reply = send(run, clients, at(api), request, stream=True)

    again = recorded(ledger, "r")

    assert refusals(provider.requests[0]) == []
    parts = [
        [p.model_dump(exclude={"name"}) for m in r.messages for p in m.parts]
        for r in (again, request.then(reply.message))
    ]
    assert parts[0] == parts[1]
    assert again.but(messages=()) == request.but(messages=())


@pytest.mark.parametrize("api", [MESSAGES, INTERACTIONS, GENERATE])
@pytest.mark.parametrize(("name", "is_kept"), [("m", True), ("another", False)])
def test_signed_reasoning_goes_back_only_to_the_model_that_made_it(ledger, provider, clients, shop, api, name, is_kept):
    provider.script(*until_approval(api), Reply("Done."))
    with entered(ledger, shop) as run:
        ledger.approvals.grant(converse(run, clients, at(api), ASK).waiting_on.approval_id, actor="ana")
    with entered(ledger, shop) as run:
        outcome = converse(run, clients, at(api, name), RESUME)

    assert (outcome.state, refusals(provider.requests[-1])) == ("completed", [])
    assert (signature_of(api) in provider.requests[-1].body.decode()) == is_kept
    assert (REASONING in outcome.caveats) != is_kept


@pytest.mark.parametrize(("resume", "state"), [(RESUME, "completed"), (Request(), "failed")])
def test_a_move_replaces_the_failed_call_if_it_asks_as_much_and_repeats_no_write(
    ledger, provider, clients, shop, resume, state
):
    provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1", "cents": 9})]), HttpError(403), Reply("Done."))

    async def talk():
        async with entered(ledger, shop, consequential=True) as run:
            return [await aconverse(run, clients, at(api), each) for api, each in ((CHAT, ASK), (MESSAGES, resume))]

    failed, outcome = asyncio.run(talk())

    assert (failed.state, failed.error.kind, len(failed.results)) == ("failed", "permission", 1)
    assert (outcome.state, outcome.results, shop.sends) == ("completed", [], 1)
    assert b"re_1" in provider.requests[-1].body
    assert ledger.wait("r").state == state


@pytest.mark.parametrize("api", [RESPONSES, MESSAGES])
def test_what_a_resuming_request_no_longer_asks_for_is_said(ledger, provider, clients, api):
    provider.script(HttpError(403), Reply("Done."))
    with entered(ledger) as run:
        converse(run, clients, at(RESPONSES), ASK.but(capabilities=["hosted_search"], tools=[{"name": "f"}]))
        outcome = converse(run, clients, at(api), Request())
    lost = ("instructions", "hosted_search", "the tool f")
    assert outcome.caveats == [f"The recorded request had {each}, and this one does not." for each in lost]
    assert ledger.wait("r").state == "failed"


def test_new_instructions_reach_a_resumed_chat(ledger, provider, clients):
    provider.script(HttpError(403), Reply("Done."))
    with entered(ledger) as run:
        for request in (ASK, Request(instructions="Be kind.")):
            converse(run, clients, at(CHAT), request)
    assert [each["content"] for each in provider.requests[1].json["messages"]] == ["Be kind.", "Refund 1042"]


def test_a_move_waits_for_an_open_approval_and_reports_a_denied_one(ledger, provider, clients, shop):
    provider.script(*until_approval(RESPONSES), Reply("Done."))
    with entered(ledger, shop) as run:
        converse(run, clients, at(RESPONSES), ASK)
        waiting = converse(run, clients, at(MESSAGES), RESUME)
        assert (waiting.state, len(provider.requests)) == ("waiting_for_approval", 2)
        ledger.approvals.deny(waiting.waiting_on.approval_id, actor="ana", reason="No.")
        denied = converse(run, clients, at(MESSAGES), recorded(ledger, "r"))
        again = converse(run, clients, at(CHAT), RESUME)

    assert [(each.state, each.reason) for each in (denied, again)] == [("incomplete", "write_denied")] * 2
    assert (again.text, shop.sends, len(provider.requests)) == ("Done.", 0, 3)


def test_no_tool_runs_if_the_new_target_cannot_take_the_conversation(ledger, provider, clients, shop):
    provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1", "cents": 9})]))
    with entered(ledger, shop) as run:
        send(run, clients, at(CHAT), Request(messages=[user(AUDIO)]), stream=True)
        with pytest.raises(UnsupportedError, match="takes no audio"):
            converse(run, clients, at(MESSAGES), RESUME)
        assert shop.sends == 0
        provider.script(Reply("Done."))
        outcome = converse(run, clients, at(CHAT), RESUME)
    assert (outcome.state, shop.sends) == ("completed", 1)


@pytest.mark.parametrize("api", [RESPONSES, INTERACTIONS])
def test_what_the_provider_held_is_put_together_from_the_run(ledger, provider, clients, api):
    provider.script(Reply(tool_calls=[ToolCall("lookup", id="a")]), Reply("Shipped."), Reply("Yes."))
    stored = ASK.but(capabilities=["server_state"])
    with entered(ledger) as run:
        first = send(run, clients, at(api), stored)
        second = send(run, clients, at(api), stored.but(messages=[user(output("a"))], continues=first.held))
    with entered(ledger, run_id="other") as run:
        send(run, clients, at(api), stored.but(continues=second.held))

    assert b"Refund 1042" not in provider.requests[1].body
    assert recorded(ledger, "r").messages == ASK.then(first.message, user(output("a")), second.message).messages
    with pytest.raises(CannotResumeError, match="which the provider holds and this run does not"):
        recorded(ledger, "other")


@pytest.mark.parametrize("api", [RESPONSES, MESSAGES, INTERACTIONS, GENERATE])
def test_what_stays_behind_is_said(ledger, provider, clients, api):
    provider.script(Reply("It rains.", reasoning="Hm.", search=WebSearch("weather")))
    option = {INTERACTIONS: {"generation_config": {"seed": 1}}, GENERATE: {"config": {"seed": 1}}}.get(
        api, {"service_tier": "auto"}
    )
    with entered(ledger) as run:
        send(run, clients, at(api, **option), ASK.but(capabilities=["hosted_search"]))

    request = recorded(ledger, "r")

    left = "service_tier" if "service_tier" in option else "seed"
    assert request.left_behind == (REASONING, HOSTED, CITATIONS, f"These options of {api} are left out: {left}.")
    assert request.capabilities == {"hosted_search"}


def test_a_reply_that_ended_badly_is_not_passed_on(ledger, provider, clients):
    provider.script(Reply("Half", tool_calls=[ToolCall("lookup")], stop=Stop.TOKEN_LIMIT))
    with entered(ledger) as run:
        send(run, clients, at(MESSAGES), ASK)
    request = recorded(ledger, "r")
    assert request.messages == ASK.messages
    assert request.left_behind == ("The last reply is left out: it ended incomplete (token_limit).",)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"role": "user", "content": [{"type": "input_file", "file_id": "file-1"}]}, "uploaded to the provider"),
        ({"type": "compaction", "encrypted_content": "AA=="}, "an item of type compaction"),
        ({"type": "function_call_output", "call_id": "a", "output": "x"}, "output without its call"),
        ({"type": "function_call", "call_id": "a", "name": "f", "arguments": "{"}, "not JSON"),
        ({"type": "function_call", "call_id": "a", "name": "f", "arguments": "[]"}, "no portable arguments"),
    ],
)
def test_what_the_model_must_know_is_never_left_out(ledger, provider, sdks, item, cause):
    provider.script(Reply("Hi"))
    with entered(ledger):
        sdks.openai.responses.create(model="m", input=[item])
    with pytest.raises(CannotResumeError, match=cause):
        recorded(ledger, "r")


@pytest.mark.parametrize("settings", [{"redact": lambda text: text.replace("1042", "N")}])
def test_redacted_content_moves_only_when_allowed(ledger, provider, clients):
    provider.script(Reply("Order 1042 is refunded."))
    with entered(ledger) as run:
        assert send(run, clients, at(CHAT), ASK).text == "Order 1042 is refunded."
    with pytest.raises(CannotResumeError, match="redacted"):
        recorded(ledger, "r")
    request = recorded(ledger, "r", allow_redacted=True)
    assert [each.text for each in request.messages] == ["Refund N", "Order N is refunded."]
    assert request.left_behind == ("Part of the conversation was redacted.",)


def test_an_earlier_answer_is_not_returned_for_a_turn_that_failed_before_its_call(ledger, provider, clients):
    provider.script(Reply("First answer."))
    with entered(ledger) as run:
        converse(run, clients, at(RESPONSES), ASK)
    with pytest.raises(KeyError), entered(ledger):
        raise KeyError("before the second message was sent")

    with pytest.raises(CannotResumeError, match="may have had a message"), entered(ledger) as run:
        converse(run, clients, at(MESSAGES), RESUME)
    assert ledger.wait("r").state == "failed"


@pytest.mark.parametrize("target", SDK_APIS)
def test_a_write_that_the_conversation_went_on_without_moves_with_it(ledger, provider, clients, shop, target):
    heard = []
    provider.script(until_approval(CHAT)[1], Reply("It waits."), Reply(["Do", "ne."]))
    with entered(ledger, shop) as run:
        waiting = converse(run, clients, at(CHAT), ASK, stream=True)
        assert converse(run, clients, at(CHAT), ASK.then("Any news?")).state == "waiting_for_approval"
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="ana")
    for is_repeat in (False, True):
        with entered(ledger, shop) as run:
            outcome = converse(run, clients, at(target), RESUME, stream=True, on_text=heard.append)
        assert (outcome.state, outcome.is_repeat, "".join(heard), shop.sends) == ("completed", is_repeat, "Done.", 1)
    assert (refusals(provider.requests[2]), provider.requests[2].body.count(b"re_1")) == ([], 1)
