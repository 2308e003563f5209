"""The loop through the real SDKs: what runs, what the provider is told, and what the run then reads."""

import pytest

from runfold.schemas import Api
from runfold.testing import Reply, ToolCall
from tests.workflows.loop.talking import KEYS, reads, talk
from tests.workflows.shop import DONE, asks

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
@pytest.mark.parametrize("api", list(Api))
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


@pytest.mark.parametrize("api", list(Api))
def test_an_approval_stops_the_loop_and_a_later_entry_goes_on(ledger, provider, shop, api):
    tools = [shop.refund_tool()]
    provider.script(asks(order="1042", cents=90_000), DONE)
    waiting = talk(ledger, provider.url, tools, api)
    assert reads(waiting) == reads(ledger.wait("r")) == ("waiting_for_approval", "approval_open")
    assert reads(talk(ledger, provider.url, tools, api, prompt=None)) == reads(waiting)
    assert (len(provider.requests), shop.sends) == (1, 0)
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    for _ in range(2):
        outcome = talk(ledger, provider.url, tools, api, prompt=None)
        assert (reads(outcome), reads(ledger.wait("r"))) == (("completed", None),) * 2
        assert (outcome.text, len(provider.requests), shop.sends) == ("It is done.", 2, 1)
