"""A write is not sent while the system of record shows it, or while an attempt may still make it."""

import asyncio
import contextlib
import subprocess
import threading
import time

import pytest
import sqlalchemy as sa

from runfold import Ledger
from runfold.log.local import liveness
from runfold.projections.store.authority_tables import needs_operator, operations
from runfold.workflows import (
    ApprovalRequiredError,
    InDoubtError,
    Rejected,
    Retryable,
    ToolError,
    ToolRefusedError,
    WorkflowError,
    tool,
)
from runfold.workflows.authority import deadlines
from runfold.workflows.hosted.policy import bare_address
from tests.forked import Forked


def pay(ledger, refund, run_id="r", tenant="acme"):
    with ledger.run("refunds", run_id=run_id, tenant=tenant, principal="agent", consequential=True):
        return refund("1042", 900)


def reads(ledger, run_id="r"):
    view = ledger.wait(run_id)
    return view.state, view.reason


def change(ledger, **values):
    with ledger._runtime.database.transaction(writes=True) as db:
        db.execute(operations.update().values(values))


def test_an_effect_that_only_the_system_of_record_knows_is_not_made_again(any_ledger, policy_file, shop, tmp_path):
    with Ledger(dir=tmp_path / "elsewhere", policy=policy_file) as other:
        first = pay(other, shop.refund_tool())

    assert (pay(any_ledger, shop.refund_tool()), shop.sends) == (first, 1)
    (use,) = any_ledger.wait("r").tools
    assert (reads(any_ledger), use.external_id, use.amount) == (("completed", None), "re_1", 0)


@pytest.mark.parametrize("answer", [lambda operation: 1 / 0, lambda operation: {"data": []}])
def test_nothing_is_sent_if_reconcile_cannot_answer(ledger, shop, answer):
    with pytest.raises(ToolError, match=r"was not sent\. Its reconcile"):
        pay(ledger, shop.refund_tool(reconcile=answer))
    assert (shop.sends, ledger.operations.list(only_unsettled=False)) == (0, [])


@pytest.mark.parametrize("nothing", [list, dict, tuple, set, str, int, lambda: iter(())])
def test_anything_empty_from_reconcile_confirms_nothing(ledger, shop, nothing):
    shop.before.append(ConnectionError())
    with pytest.raises(InDoubtError):
        pay(ledger, shop.refund_tool(reconcile=lambda operation: nothing()))
    assert (reads(ledger), shop.sends) == (("waiting_for_tool", "effect_in_doubt"), 1)


def wrapped(inner):
    try:
        inner()
    except Exception as error:
        raise LookupError("No mail.") from error


@pytest.mark.parametrize("calling", [lambda inner: inner(), wrapped])
@pytest.mark.parametrize("error", [Retryable(retry_after=0), Rejected(), LookupError()])
def test_an_inner_tools_error_does_not_say_that_the_outer_one_did_nothing(ledger, shop, error, calling):
    @tool("read", attempts=1)
    def address() -> str:
        raise error

    shop.after.append(lambda: calling(address))
    refund = shop.refund_tool(errors={LookupError: "retryable"}, reconcile=None, postcondition=lambda *_: True)
    for _ in range(2):
        with pytest.raises(InDoubtError):
            pay(ledger, refund)
    assert shop.sends == 1


def test_a_write_that_does_its_own_retry_after_an_inner_error_is_believed(ledger, shop):
    @tool("read", attempts=1)
    def address() -> str:
        raise Retryable

    def look_first():
        try:
            address()
        except Retryable as error:
            raise Retryable(retry_after=0) from error

    shop.before.append(look_first)
    assert (pay(ledger, shop.refund_tool()).id, shop.sends) == ("re_1", 2)


@pytest.mark.parametrize("seen_from", ["this process", "another machine"])
def test_nothing_is_sent_again_while_the_first_attempt_is_running(any_ledger, shop, seen_from, monkeypatch):
    monkeypatch.setattr("runfold.workflows.authority.sender.BEAT_S", 0.5)
    shop.before.append(shop.hang)
    refund = shop.refund_tool(timeout=2, settle=0)
    with pytest.raises(InDoubtError):
        pay(any_ledger, refund)
    if seen_from == "another machine":  # Whose clock, like the database's, has stepped forward.
        change(any_ledger, boot="theirs", process="theirs:1")
        monkeypatch.setattr(deadlines.Deadlines, "__init__", late_by_an_hour(deadlines.Deadlines.__init__))

    with pytest.raises(InDoubtError):
        pay(any_ledger, refund, "second")
    assert shop.sends == 1


def test_nor_while_a_thread_of_a_cancelled_async_attempt_is_running(ledger, shop):
    shop.before.append(shop.hang)

    @tool("write", key="order", reconcile=shop.find, timeout=2, settle=0)
    async def refund(order: str, cents: int) -> dict:
        return await asyncio.to_thread(shop.send, order, cents)

    async def twice():
        for run_id in ("first", "second"):
            with pytest.raises(InDoubtError):
                async with ledger.run("refunds", run_id=run_id, principal="agent"):
                    await refund("1042", 900)
        shop.released.set()

    asyncio.run(twice())
    assert shop.sends == 1


def late_by_an_hour(init):
    def late(self, row, now):
        init(self, row, now)
        self.to_settle -= 3600

    return late


def test_another_process_sees_a_hold_until_it_is_released(tmp_path):
    name, release = liveness.hold(tmp_path)
    ask = "import sys; from runfold.log.local.liveness import *; print(is_alive(Path(), sys.argv[1]))"

    def seen():
        return Forked(ask, name, cwd=tmp_path, stdout=subprocess.PIPE, text=True).communicate()[0].strip()

    before = seen()
    release()
    assert (before, seen()) == ("True", "False")


@pytest.mark.parametrize("stepped", ["every clock of this machine", "the database's"])
def test_a_forward_step_of_a_clock_does_not_settle_an_attempt(any_ledger, shop, stepped, monkeypatch):
    shop.before.append(ConnectionError())
    with pytest.raises(InDoubtError):
        pay(any_ledger, shop.refund_tool())
    if stepped == "the database's":
        earlier = {
            name: operations.c[name] - sa.literal(3600 * 10**6) for name in ("deadline", "settles_at", "sender_offset")
        }
        change(any_ledger, boot="theirs", process=None, **earlier)
    else:
        true_ns = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: true_ns() + 3600 * 10**9)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    with pytest.raises(InDoubtError):
        pay(any_ledger, shop.refund_tool(), "second")
    assert shop.sends == 1


def test_a_first_attempt_that_lands_after_the_second_is_an_incident(any_ledger, shop):
    held = threading.Event()

    def lands_late():  # The target held the first request for longer than `settle`.
        shop.refunds.append((first.id, "1042", 900))
        held.set()

    shop.before.extend([ConnectionError(), lands_late])
    refund = shop.refund_tool(timeout=2, settle=0)
    with contextlib.suppress(InDoubtError):
        pay(any_ledger, shop.refund_tool(timeout=2, settle=0, reconcile=None, postcondition=lambda *_: True), "first")
    (first,) = any_ledger.operations.list()
    pay(any_ledger, refund)

    assert held.is_set()
    assert [reads(any_ledger, name) for name in ("first", "r")] == [("failed", "effect_duplicated")] * 2
    assert any_ledger.wait("r").operations_duplicated == {first.id: ["re_1", "re_2"]}
    assert [(each.id, each.state) for each in any_ledger.operations.list()] == [(first.id, "duplicated")]
    any_ledger.verdict("r", "accepted")
    assert (pay(any_ledger, refund, "later").id, reads(any_ledger), shop.sends) == (
        "re_2",
        ("failed", "effect_duplicated"),
        2,
    )
    any_ledger.operations.settle(first.id, "done", actor="ann", reason="Reversed re_1.", external_id="re_2")
    assert [reads(any_ledger, name) for name in ("r", "later")] == [("completed", None)] * 2


@pytest.mark.parametrize(("first", "run_id", "second"), [("acme", "other", None), (None, "r", "acme")])
def test_a_run_that_lost_or_changed_its_tenant_does_not_pay_again(any_ledger, shop, first, run_id, second):
    pay(any_ledger, shop.refund_tool(), tenant=first)
    with pytest.raises(ToolRefusedError, match="another tenant"):
        pay(any_ledger, shop.refund_tool(), run_id, second)
    pay(any_ledger, shop.refund_tool(), "theirs", "globex")
    assert shop.sends == 2


def test_a_tool_whose_key_has_changed_does_not_pay_again(ledger, shop):
    pay(ledger, shop.refund_tool(key=("order", "cents")))
    with pytest.raises(ToolRefusedError, match="or key"):
        pay(ledger, shop.refund_tool(key=("cents", "order")), "later")
    assert shop.sends == 1


def test_an_operator_can_report_a_second_effect(any_ledger, shop):
    pay(any_ledger, shop.refund_tool())
    (seen,) = any_ledger.operations.list(only_unsettled=False)
    terms = {"actor": "ann", "reason": "The statement has both.", "external_id": "re_0"}

    assert any_ledger.operations.settle(seen.id, "done", revision=seen.revision, **terms).state == "duplicated"
    assert (reads(any_ledger), any_ledger.wait("r").tools[0].external_id) == (("failed", "effect_duplicated"), "re_1")
    with pytest.raises(WorkflowError, match="changed since"):
        any_ledger.operations.settle(seen.id, "done", revision=seen.revision, **terms)


def ask(ledger, refund, run_id, principal="agent"):
    with pytest.raises(ApprovalRequiredError) as waiting, ledger.run("w", run_id=run_id, principal=principal):
        refund("7", 9000)
    return waiting.value.result.approval_id


def test_a_denied_run_cannot_spend_a_later_grant_to_another(any_ledger, shop):
    refund = shop.refund_tool()
    any_ledger.approvals.deny(ask(any_ledger, refund, "denied"), actor="bob")
    any_ledger.approvals.grant(ask(any_ledger, refund, "other"), actor="ann")

    with pytest.raises(ToolRefusedError, match="denied"), any_ledger.run("w", run_id="denied", principal="agent"):
        refund("7", 9000)
    with any_ledger.run("w", run_id="other", principal="agent"):
        refund("7", 9000)
    assert shop.sends == 1


def test_whoever_asked_cannot_grant_the_renewed_request(policy_file, shop):
    policy_file.write_text("permit (principal, action, resource) when { context.approved };")
    with Ledger(policy=policy_file) as ledger:
        ledger.approvals.deny(ask(ledger, shop.refund_tool(), "first", "ann"), actor="bob")
        with pytest.raises(WorkflowError, match="someone else"):
            ledger.approvals.grant(ask(ledger, shop.refund_tool(), "second", "cron"), actor="Ann")


def test_an_mcp_servers_address_is_one_however_it_is_written():
    spellings = ["https://bank.invalid/Mcp", "HTTPS://Bank.invalid:443/Mcp/", "https://bank.invalid/Mcp?key=1"]
    assert set(map(bare_address, spellings)) == {"https://bank.invalid/Mcp"}


def test_a_backward_step_of_the_clock_does_not_hide_a_dead_attempt_from_operators(any_ledger, shop):
    pay(any_ledger, shop.refund_tool())
    # As if it was claimed while the clock was an hour ahead, and its deadline has passed since.
    origin = operations.c.monotonic_origin + sa.literal(3600 * 10**6)
    deadline = origin + sa.literal(time.monotonic_ns() // 1000)
    change(any_ledger, state="running", monotonic_origin=origin, deadline=deadline)

    with any_ledger._runtime.tool_context.authority.transaction() as (db, now):
        assert len(db.execute(operations.select().where(needs_operator(now))).all()) == 1
