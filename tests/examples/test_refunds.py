import sys
from pathlib import Path

import pytest

from runfold import Ledger
from runfold.examples.refunds import workflow
from runfold.testing import Reply, ToolCall


@pytest.fixture
def command(provider, monkeypatch, tmp_path, capsys):
    """Each use opens a ledger of its own, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["workflow", "--model", "m", *arguments])
        workflow.main()
        return capsys.readouterr().out

    return command


def asks(order, cents):
    return Reply(tool_calls=[ToolCall("refund", {"order": order, "cents": cents})])


def paid():
    return [row["cents"] for row in workflow.Payments(Path("payments.db")).query("SELECT cents FROM refunds")]


def test_it_has_under_100_lines():
    assert len(Path(workflow.__file__).read_text().splitlines()) < 100


def test_a_small_refund_is_paid_once_across_tickets(command, provider):
    for ticket in ("t-1", "t-2"):
        provider.script(asks("1041", 1900), Reply("Refunded."))
        assert command(ticket, "Refund 1041.") == f"Refunded.\nThe run {ticket} reads completed.\n"
    assert paid() == [1900]


@pytest.mark.parametrize(("answer", "state", "cents"), [("grant", "completed", [24_000]), ("deny", "incomplete", [])])
def test_a_large_refund_waits_for_a_person(command, provider, answer, state, cents):
    provider.script(asks("1042", 24_000), Reply("Refunded."))
    said = command("t", "Refund 1042.")
    with Ledger() as ledger:
        (approval,) = ledger.approvals.list()
        assert (said.split()[6], said.split()[-1], paid()) == ("grant", "waiting_for_approval.", [])
        assert approval.id in said
        getattr(ledger.approvals, answer)(approval.id, actor="ann")
    assert command("t").endswith(f"reads {state}.\n")
    assert paid() == cents


def test_more_than_the_order_cost_is_not_paid_whatever_the_model_says(command, provider):
    provider.script(asks("1041", 1901), Reply("Refunded."))
    assert command("t", "Refund 1041.").endswith("reads incomplete.\n")
    assert paid() == []
