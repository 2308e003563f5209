"""Typed writes whose errors, checks or results say what they should not."""

import time

import pytest
from pydantic import SecretStr

from runfold.workflows import Rejected, ToolError, tool


@pytest.fixture
def policy_file(tmp_path):
    (tmp_path / "policy.cedar").write_text("permit (principal, action, resource);")
    return tmp_path / "policy.cedar"


def use(ledger, write, run_id=None, capture="full", **arguments):
    with ledger.run("support", run_id=run_id, capture=capture):
        try:
            return write(**arguments)
        except ToolError as error:
            return error.result


@pytest.mark.parametrize("capture", ["full", "metadata"])
def test_an_effect_of_other_arguments_is_a_conflict(ledger, capture):
    paid = []

    @tool("write", key="order", reconcile=lambda operation: paid and paid[0])
    def refund(order: str, cents: int) -> dict[str, int]:
        paid.append({"id": 1, "cents": cents})
        raise Rejected("It says so, and has paid.")

    with pytest.raises(Rejected):
        use(ledger, refund, "first", capture, order="1", cents=1)
    assert use(ledger, refund, "second", capture, order="1", cents=2).error == "conflict"

    assert ledger.wait("second").state == "incomplete"
    assert ledger.operations.get(ledger.view("second").tools[0].operation_id).state == (
        "confirmed" if capture == "full" else "absent"
    )
    assert [use(ledger, refund, order="1", cents=1)] == paid


def test_an_effect_that_only_the_new_arguments_find_is_theirs(ledger):
    @tool("write", key="order", reconcile=lambda operation: operation.arguments.cents == 2 and {"id": 7})
    def refund(order: str, cents: int) -> dict[str, int]:
        raise Rejected("No.")

    with pytest.raises(Rejected):
        use(ledger, refund, order="1", cents=1)
    assert use(ledger, refund, order="1", cents=2) == {"id": 7}


def test_a_check_that_misses_a_success_lets_nothing_be_sent_again_until_it_finds_it(ledger):
    sent, visible = [], {}

    @tool("write", key="order", timeout=2, settle=0, reconcile=lambda operation: visible.get(operation.arguments.order))
    def refund(order: str) -> str:
        sent.append(order)
        if sent == ["1", "2"]:
            raise ConnectionError
        return "paid"

    missed = use(ledger, refund, order="1")
    deadline = time.monotonic() + 60
    while missed.operation_id not in (result := use(ledger, refund, order="2")).message:
        assert (time.monotonic() < deadline, sent) == (True, ["1", "2"])
    assert (missed.status, result.status, sent) == ("unconfirmed", "in_doubt", ["1", "2"])

    visible["1"] = "paid"
    use(ledger, refund, order="2")
    assert sent == ["1", "2", "2"]


def test_a_secret_argument_that_a_result_repeats_is_returned_and_not_stored(ledger):
    @tool("write", key="user", postcondition=lambda operation, result: True)
    def enrol(user: str, word: SecretStr) -> str:
        return f"{user} has {word.get_secret_value()}"

    results = [use(ledger, enrol, run_id, user="ann", word="hunter-two") for run_id in ("r", "again")]

    assert (results[0], results[1].error) == ("ann has hunter-two", "already_done")
    assert ledger.wait("r").tools[0].result == "ann has [removed]"
