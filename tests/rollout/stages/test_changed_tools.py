"""Refusals that a deploy of the application's tools causes, for either bundle."""

import pytest

from runfold.testing import Reply, ToolCall
from runfold.workflows import tool
from tests.rollout.stages.staging import BY
from tests.rollout.stages.test_attached import Chat


@pytest.mark.parametrize("capture", ["full", "metadata"])
def test_only_the_models_own_arguments_make_a_refusal_its_fault(at, ledger, provider, shop, refund, capture):
    @tool("write", name="refund", key="order", amount="cents", reconcile=shop.find)
    def with_reason(order: str, cents: int, reason: str):
        """Refund an order."""
        return shop.send(order, cents)

    def ask(run_id, tools, order, cents, **more):
        provider.script(Reply(tool_calls=[ToolCall("refund", {"order": order, "cents": cents, **more})]))
        return Chat(ledger, provider, tools).say("Hello", run_id, capture=capture)

    provider.responder, rollout = lambda request: Reply("Done."), at("canary").attach()
    ask("paid", [refund], "1", 100)
    ask("other-amount-before", [refund], "1", 200)
    rollout.accept_tools([with_reason], **BY)
    assert ask("again", [with_reason], "1", 100, reason="late").results[0].error == "conflict"
    ask("other-amount", [with_reason], "1", 200, reason="late")
    ask("unfit", [with_reason], "2", 100)
    faults = ["other-amount", "other-amount-before", "unfit"]
    if capture == "full":
        ask("paid-since", [with_reason], "3", 100, reason="late")
        ask("other-reason", [with_reason], "3", 100, reason="lost")
        ledger.approvals.grant(ask("waited", [refund], "4", 9000).waiting_on.approval_id, **BY)
        assert Chat(ledger, provider, [with_reason]).say(None, "waited").results[0].error == "invalid_arguments"
        faults.append("other-reason")

    traffic = rollout.status().traffic
    assert set(traffic.faults) == set(faults)
    assert traffic.excused["again"] == "the application's tools changed"
