"""The loop through the real SDKs: what runs, what the provider is told, and what the run then reads."""

import json
import re
import threading

import openai
import pytest
from google.genai import types
from pydantic import BaseModel

from runfold.schemas import Api
from runfold.testing import HttpError, Raw, Reply, Stop, ToolCall, WebSearch
from runfold.workflows import WorkflowError, converse, tool
from runfold.workflows.hosted.policy import HostedPolicy
from tests.apis import SDK_APIS
from tests.sdks import Sdks
from tests.workflows.loop.talking import ENTRY, KEYS, reads, talk
from tests.workflows.shop import DONE, POLICY, asks

REFUND = ToolCall("refund", {"order": "1042", "cents": 900}, id="call_1")
RECEIPT = '{"id":"re_1","cents":900}'
ANSWERS = {
    Api.OPENAI_RESPONSES: {"type": "function_call_output", "call_id": "call_1", "output": RECEIPT},
    Api.OPENAI_CHAT: {"role": "tool", "tool_call_id": "call_1", "content": RECEIPT},
    Api.ANTHROPIC_MESSAGES: {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": RECEIPT, "is_error": False}],
    },
    Api.GEMINI_INTERACTIONS: {"type": "function_result", "call_id": "call_1", "name": "refund", "result": RECEIPT},
    Api.GEMINI_GENERATE_CONTENT: {
        "role": "user",
        "parts": [
            {
                "functionResponse": {
                    "id": "call_1",
                    "name": "refund",
                    "response": {"output": {"id": "re_1", "cents": 900}},
                }
            }
        ],
    },
}


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("api", SDK_APIS)
def test_a_refund(ledger, provider, shop, api, sync):
    provider.script(Reply("One moment.", reasoning="Hm.", tool_calls=[REFUND]), DONE)
    outcome = talk(ledger, provider.url, [shop.refund_tool()], api, sync=sync)
    assert (reads(outcome), outcome.text, outcome.output) == (("completed", None), "It is done.", None)
    assert (reads(ledger.wait("r")), shop.sends, outcome.results[0].external_id) == (("completed", None), 1, "re_1")
    first, second = provider.requests
    assert b'"refund"' in first.body
    assert first.json["tools"] == second.json["tools"]
    assert second.json[KEYS[api]][-1] == ANSWERS[api]
    assert outcome.conversation[:-1] == second.json[KEYS[api]]


def test_reads_run_together_and_writes_alone_in_order(ledger, provider, shop):
    together, seen = threading.Barrier(2), []

    @tool("read")
    def look(at: str) -> str:
        together.wait(20)
        seen.append((at, len(shop.refunds)))
        return at

    looks = [ToolCall("look", {"at": at}) for at in "abcd"]
    other = ToolCall("refund", {"order": "7", "cents": 1})
    for sync in (True, False):
        provider.script(Reply(tool_calls=[*looks[:2], REFUND, other, *looks[2:]]), DONE)
        talk(ledger, provider.url, [look, shop.refund_tool()], Api.OPENAI_CHAT, sync=sync)
        told = [message["content"][:12] for message in provider.requests[-1].json["messages"][2:]]
        assert told == ["a", "b", '{"id":"re_1"', '{"id":"re_2"', "c", "d"]
    assert sorted(seen[:4]) == [("a", 0), ("b", 0), ("c", 2), ("d", 2)]


@pytest.mark.parametrize("api", SDK_APIS)
def test_calls_without_ids(ledger, provider, shop, api):
    calls = [ToolCall("refund", {"order": str(cents), "cents": cents}, id=None) for cents in (11, 22)]
    provider.script(Reply(tool_calls=calls), DONE)
    assert reads(talk(ledger, provider.url, [shop.refund_tool()], api)) == ("completed", None)
    told = provider.requests[1].body
    assert 0 < told.index(b"re_1") < told.index(b"re_2")
    ids = re.findall(rb"call_[0-9a-f]{16}", told)
    assert (len(set(ids)), ids[:2]) == (0 if api == Api.GEMINI_GENERATE_CONTENT else 2, ids[2:])


@pytest.mark.parametrize(
    ("api", "reply", "reason"),
    [
        *((api, Reply(tool_calls=[REFUND], stop=Stop.TOKEN_LIMIT), "token_limit") for api in SDK_APIS),
        (Api.OPENAI_CHAT, Reply(tool_calls=[REFUND, ToolCall("refund", '{"order": "7"')]), "invalid_arguments"),
        (Api.OPENAI_RESPONSES, Reply(refusal="No.", tool_calls=[REFUND]), "refusal"),
        (Api.ANTHROPIC_MESSAGES, Reply(refusal="No."), "refusal"),
    ],
)
def test_no_tool_runs_after_a_bad_end(ledger, provider, shop, api, reply, reason):
    provider.script(reply)
    for prompt in ("Refund 1042", None):
        outcome = talk(ledger, provider.url, [shop.refund_tool()], api, prompt=prompt)
        assert reads(outcome) == reads(ledger.wait("r")) == ("incomplete", reason)
    assert (shop.sends, len(provider.requests)) == (0, 1)


def test_the_turn_limit_leaves_the_run_waiting(ledger, provider, shop):
    tools = [shop.refund_tool(), *shop.other_tools()]
    provider.script(asks("read_note", order="1"), asks(), DONE)
    assert reads(talk(ledger, provider.url, tools, max_turns=2)) == ("waiting_for_tool", "turn_limit")
    assert (ledger.wait("r").state, shop.sends) == ("waiting_for_tool", 0)
    assert (talk(ledger, provider.url, tools, prompt=None, max_turns=1).state, shop.sends) == ("completed", 1)


def test_a_model_that_says_it_is_done_after_its_write_was_denied(ledger, provider, shop):
    provider.script(asks("close_account", customer="c"), DONE)
    for prompt in ("Close it", None):
        outcome = talk(ledger, provider.url, shop.other_tools(), prompt=prompt)
        assert reads(outcome) == reads(ledger.wait("r")) == ("incomplete", "write_denied")
    assert json.loads(provider.requests[1].json["input"][-1]["output"])["error"] == "denied"


def test_a_write_in_doubt_is_not_told_to_the_model(ledger, provider, shop):
    shop.before.append(ConnectionError())
    provider.script(Reply(tool_calls=[REFUND, ToolCall("refund", {"order": "7", "cents": 1})]))
    outcome = talk(ledger, provider.url, [shop.refund_tool(settle=3600)])
    assert reads(outcome) == reads(ledger.wait("r")) == ("waiting_for_tool", "effect_in_doubt")
    assert (outcome.waiting_on.status, shop.sends, len(provider.requests)) == ("in_doubt", 1, 1)


def test_a_cancelled_run_asks_the_model_no_more(ledger, provider, shop):
    provider.responder = lambda request: ledger.cancel("r") or asks()
    assert reads(talk(ledger, provider.url, [shop.refund_tool()])) == ("incomplete", "blocked")
    assert (shop.sends, len(provider.requests)) == (0, 1)


def test_a_paused_turn_is_sent_back_as_it_is(ledger, provider):
    provider.script(Reply(search=WebSearch("q"), stop=Stop.PAUSE), Reply(stop=Stop.PAUSE, search=WebSearch("r")), DONE)
    assert reads(talk(ledger, provider.url, [], Api.ANTHROPIC_MESSAGES, max_turns=2)) == ("in_progress", "turn_limit")
    assert reads(ledger.wait("r")) == ("in_progress", "paused")
    assert talk(ledger, provider.url, [], Api.ANTHROPIC_MESSAGES, prompt=None).state == ledger.wait("r").state
    _, first, second = provider.requests[2].json["messages"]
    assert [block["type"] for block in first["content"]] == ["server_tool_use", "web_search_tool_result"]
    assert (second["role"], ledger.wait("r").state) == ("assistant", "completed")


class Count(BaseModel):
    n: int


SCHEMA = Count.model_json_schema()
FORMATS = {
    Api.OPENAI_RESPONSES: {"text": {"format": {"type": "json_schema", "name": "c", "schema": SCHEMA}}},
    Api.OPENAI_CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}}},
    Api.ANTHROPIC_MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    Api.GEMINI_INTERACTIONS: {"response_format": {"type": "text", "mime_type": "application/json", "schema": SCHEMA}},
    Api.GEMINI_GENERATE_CONTENT: {"config": {"response_mime_type": "application/json", "response_schema": Count}},
}


@pytest.mark.parametrize("api", SDK_APIS)
def test_structured_output(ledger, provider, api):
    provider.script(Reply('{"n": 1}'), Reply('{"n": "one"}'))
    assert talk(ledger, provider.url, [], api, **FORMATS[api]).output == {"n": 1}
    assert talk(ledger, provider.url, [], api, prompt=None, **FORMATS[api]).output == {"n": 1}
    outcome, view = talk(ledger, provider.url, [], api, **FORMATS[api]), ledger.wait("r")
    assert (reads(outcome), reads(view), outcome.output) == (("incomplete", "invalid_output"),) * 2 + (None,)
    assert view.calls[-1].error.message == "The output does not fit the request's schema: $.n fails `type`."


@pytest.mark.parametrize("api", [Api.GEMINI_INTERACTIONS, Api.GEMINI_GENERATE_CONTENT])
@pytest.mark.parametrize(("rest", "output", "state"), [("1}", {"n": 1}, "completed"), ("[]}", None, "incomplete")])
def test_output_that_gemini_continues_is_checked_whole(ledger, provider, api, rest, output, state):
    provider.script(Reply('{"n": ', stop=Stop.PAUSE), Reply(rest))
    for prompt in ("Count", None):
        outcome = talk(ledger, provider.url, [], api, prompt=prompt, **FORMATS[api])
        assert (outcome.output, outcome.state, ledger.wait("r").state) == (output, state, state)


@pytest.mark.parametrize(
    ("api", "link", "given", "then"),
    [
        (Api.OPENAI_RESPONSES, "previous_response_id", "old", "new"),
        (Api.OPENAI_RESPONSES, "conversation", "conv_1", "conv_1"),
        (Api.GEMINI_INTERACTIONS, "previous_interaction_id", "old", "new"),
    ],
)
def test_state_that_the_provider_holds(ledger, provider, shop, api, link, given, then):
    provider.script(Reply(tool_calls=[REFUND], id="new"), DONE)
    talk(ledger, provider.url, [shop.refund_tool()], api, max_turns=1, **{link: given})
    assert talk(ledger, provider.url, [shop.refund_tool()], api, prompt=None).state == "completed"
    assert [each.json[link] for each in provider.requests] == [given, then]
    assert provider.requests[1].json["input"] == [ANSWERS[api]]


def test_anthropics_beta_with_a_thread(ledger, provider, sdks, shop):
    provider.script(Reply(tool_calls=[REFUND], id="msg_1"), DONE)
    request = {"model": "m", "max_tokens": 9, "messages": iter([{"role": "user", "content": "hi"}])}
    with ledger.run("w", tools=[shop.refund_tool()], **ENTRY) as run:
        converse(run, sdks.anthropic.beta.messages.create, thread={"type": "create"}, **request)
    first, second = (each.json for each in provider.requests)
    assert (len(first["messages"]), second["messages"]) == (1, [ANSWERS[Api.ANTHROPIC_MESSAGES]])
    assert second["thread"] == {"type": "continue", "previous_message_id": "msg_1"}


def test_googles_sdk_runs_no_function_by_itself(ledger, provider, shop):
    ran = []

    def unguarded(order: str) -> None:
        ran.append(order)

    config = types.GenerateContentConfig(tools=[unguarded])
    provider.script(asks("unguarded", order="1"), DONE)
    outcome = talk(ledger, provider.url, [shop.refund_tool()], Api.GEMINI_GENERATE_CONTENT, config=config)
    assert (ran, outcome.results[0].error, config.tools) == ([], "unknown_tool", [unguarded])


@pytest.mark.parametrize("sync", [True, False])
def test_a_providers_approval_request_goes_through_the_policy(ledger, provider, policy_file, sync):
    server = {
        "type": "mcp",
        "server_label": "crm",
        "server_url": "https://crm.example.com",
        "authorization": "s3cr3t-99",
    }
    asking = {"type": "mcp_approval_request", "server_label": "crm", "arguments": "{}"}
    output = [asking | {"id": name, "name": name} for name in ("wipe", "note")]
    body = {"id": "resp_1", "object": "response", "status": "completed", "output": output}
    provider.script(Raw(json.dumps(body).encode(), headers={"content-type": "application/json"}), DONE)
    rule = 'permit (principal, action, resource == McpTool::"crm/note") when { context.approved };'
    policy_file.write_text(POLICY + rule)
    options = {"sync": sync, "entry": {"hosted": HostedPolicy(mcp_servers=[server["server_url"]])}, "offers": [server]}
    waiting = talk(ledger, provider.url, [], **options)
    assert (waiting.state, len(provider.requests)) == ("waiting_for_approval", 1)
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert reads(talk(ledger, provider.url, [], prompt=None, **options)) == reads(ledger.wait("r"))
    sent = provider.requests[1].json
    answers = [(each["approval_request_id"], each["approve"]) for each in sent["input"][-2:]]
    assert (answers, sent["tools"]) == ([("wipe", False), ("note", True)], [server])


def test_an_sdks_retry_is_not_a_turn(ledger, provider, shop):
    provider.script(HttpError(429, headers={"retry-after-ms": "1"}), asks(), DONE)
    assert talk(ledger, provider.url, [shop.refund_tool()], max_turns=2).state == ledger.wait("r").state == "completed"


def test_misuse_is_refused_and_no_tool_runs(ledger, provider, shop):
    provider.responder, sdks = lambda request: asks(), Sdks(ledger, provider.url)
    create, untapped = sdks.openai.responses.create, openai.OpenAI(api_key="k", base_url=provider.url)

    def twice(**request):
        create(**request)
        return create(**request)

    with ledger.run("w", tools=[shop.refund_tool()], **ENTRY) as run:
        for method, more, message in [
            (untapped.responses.create, {}, r"did not see.*ledger\.http_client"),
            (sdks.async_openai.responses.create, {}, "aconverse"),
            (sdks.openai.completions.create, {}, "cannot tell which API"),
            (create, {"api": "cohere"}, "no API"),
            (create, {"extra_body": {"n": 2}}, "not several choices"),
            (create, {"append": []}, "one or more messages"),
            (create, {"max_turns": 0}, "max_turns"),
            (twice, {"api": "openai.responses"}, "Another model call"),
        ]:
            with pytest.raises(WorkflowError, match=message):
                converse(run, method, model="m", input="hi", **more)
    with pytest.raises(WorkflowError, match="directly inside"):
        converse(run, create, model="m", input="hi")
    assert shop.sends == 0
