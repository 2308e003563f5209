"""Two operators at one write."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from runfold import Ledger, LogError
from runfold.consumers.metrics.database_counts import count_in_database
from runfold.projections.store.authority_tables import operations
from runfold.schemas import Attempt, Detail, Draft, Kind
from runfold.workflows import InDoubtError, ToolError, WorkflowError
from runfold.workflows.authority.operations import SettlementConflictError
from tests.cli.conftest import Cli
from tests.sdks import logged
from tests.server.serving import client_of, serving

ANN = {"actor": "ann", "reason": "It is on the statement."}
BOB = {"actor": "bob", "reason": "I called the bank."}


def call(ledger, shop, run_id, order="77"):
    refund = shop.refund_tool(reconcile=None, postcondition=lambda *_: True, settle=0)
    with ledger.run("refunds", run_id=run_id, tenant="acme", principal="agent", consequential=True):
        return refund(order, 450)


def in_doubt(ledger, shop, *run_ids, order="77"):
    """A write whose answer was lost, and that can no longer land."""
    shop.before.append(ConnectionError())
    for run_id in run_ids or ["r"]:
        with pytest.raises(InDoubtError) as raised:
            call(ledger, shop, run_id, order)
    with ledger._runtime.database.transaction(writes=True) as db:
        db.execute(operations.update().values(deadline=1, settles_at=1))
    return ledger.operations.get(raised.value.result.operation_id)


def late_success(ledger, operation, number, external_id):
    """As an executor reports it."""
    tool_context = ledger._runtime.tool_context
    receipt = Attempt(
        operation_id=operation.id,
        number=number,
        digest=operation.attempts[0].digest,
        receipt="succeeded",
        source="executor",
        external_id=external_id,
    )
    assert tool_context.authority.record(receipt)
    tool_context.announce(operation.id, [Draft(Kind.TOOL_RECEIPT, None, Detail(attempt=receipt))])


def duplicated(ledger, shop):
    operation = in_doubt(ledger, shop, "first")
    ledger.operations.settle(operation.id, "absent", **BOB)
    call(ledger, shop, "second")
    late_success(ledger, operation, 1, "re_late")
    return ledger.operations.get(operation.id)


def told(ledger, run_id):
    ledger.wait(run_id)
    receipts = (each for each in logged(ledger) if (each.run_id, each.kind) == (run_id, Kind.TOOL_RECEIPT))
    return {
        (each.stream_id, each.seq): (each.detail.attempt.actor, each.detail.attempt.external_id, each.text)
        for each in receipts
        if each.detail.attempt.source == "operator"
    }


@pytest.mark.parametrize("second", [("done", "re_2"), ("done", "re_1"), ("done", None), ("absent", None)])
def test_the_second_operator_is_told_who_settled_what_when_and_why(any_ledger, shop, second):
    operation = in_doubt(any_ledger, shop)
    settled = any_ledger.operations.settle(operation.id, "done", external_id="re_1", **ANN)
    [first] = settled.settlements

    # Another id, by someone who has seen the settlement, reports a second effect.
    current = [] if second == ("done", "re_2") else [{"revision": settled.revision}]
    for seen in ({}, {"attempt": 1}, {"revision": operation.revision}, *current):
        with pytest.raises(SettlementConflictError) as raised:
            any_ledger.operations.settle(operation.id, second[0], external_id=second[1], **BOB, **seen)
        said = f"ann settled attempt 1 as done (re_1) at {first.settled_at:%Y-%m-%d %H:%M:%S} UTC: 'It is on the"
        assert said in str(raised.value)

    assert any_ledger.operations.get(operation.id) == settled
    assert list(told(any_ledger, "r").values()) == [("ann", "re_1", ANN["reason"])]


def test_of_operators_who_race_one_wins_and_each_run_hears_it_once(any_ledger, shop):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        desks = [stack.enter_context(Ledger(any_ledger.settings)) for _ in range(4)]
        for order in "123":
            operation = in_doubt(any_ledger, shop, f"a{order}", f"b{order}", order=order)
            barrier = threading.Barrier(4)

            def settle(n, operation=operation, barrier=barrier):
                outcome, external_id = ("done", f"re_{n}") if n % 2 else ("absent", None)
                barrier.wait()
                desks[n].operations.settle(
                    operation.id, outcome, external_id=external_id, actor=f"p{n}", reason="Seen."
                )

            errors = [each.exception() for each in [pool.submit(settle, n) for n in range(4)]]

            [won] = any_ledger.operations.get(operation.id).settlements
            assert [f"p{n}" for n, error in enumerate(errors) if error is None] == [won.actor]
            assert sum(f"{won.actor} settled attempt 1 as {won.outcome}" in str(error) for error in errors) == 3
            for run_id in operation.run_ids:
                assert list(told(any_ledger, run_id).values()) == [(won.actor, won.external_id, "Seen.")]


@pytest.mark.parametrize("outcome", ["done", "absent"])
def test_a_repeat_changes_nothing(any_ledger, shop, outcome):
    operation = in_doubt(any_ledger, shop)
    settled = any_ledger.operations.settle(operation.id, outcome, **ANN)
    any_ledger.wait("r")
    events = len(logged(any_ledger))

    for seen in ({}, {"attempt": 1}, {"revision": operation.revision}):
        assert any_ledger.operations.settle(operation.id, outcome, **ANN, **seen) == settled

    assert len(logged(any_ledger)) == events


def test_a_late_repeat_does_not_settle_the_next_attempt(any_ledger, shop):
    operation = in_doubt(any_ledger, shop)
    settle = any_ledger.operations.settle
    settle(operation.id, "absent", **ANN)
    again = in_doubt(any_ledger, shop)

    assert settle(operation.id, "absent", attempt=1, **ANN) == again
    assert settle(operation.id, "absent", revision=operation.revision, **ANN) == again
    with pytest.raises(SettlementConflictError, match="in these words"):
        settle(operation.id, "absent", **ANN)
    with pytest.raises(SettlementConflictError, match=r"at attempt 2 now\. ann settled attempt 1 as absent"):
        settle(operation.id, "done", attempt=1, **BOB)
    assert [each.attempt for each in settle(operation.id, "absent", attempt=2, **ANN).settlements] == [1, 2]


def test_a_late_repeat_does_not_disown_an_effect_that_has_landed_since(any_ledger, shop):
    operation = in_doubt(any_ledger, shop)
    any_ledger.operations.settle(operation.id, "absent", **ANN)
    late_success(any_ledger, operation, 1, "re_late")

    for who in (ANN, BOB):
        with pytest.raises(SettlementConflictError, match="is unconfirmed"):
            any_ledger.operations.settle(operation.id, "absent", attempt=1, **who)


def test_absent_is_corrected_only_by_one_who_has_seen_it(any_ledger, shop):
    operation = in_doubt(any_ledger, shop)
    absent = any_ledger.operations.settle(operation.id, "absent", **ANN)
    with pytest.raises(SettlementConflictError, match=f"give the revision {absent.revision}"):
        any_ledger.operations.settle(operation.id, "done", external_id="re_5", **BOB)

    done = any_ledger.operations.settle(operation.id, "done", external_id="re_5", revision=absent.revision, **BOB)

    assert (done.state, [each.actor for each in done.settlements]) == ("confirmed", ["ann", "bob"])
    with contextlib.suppress(ToolError):
        call(any_ledger, shop, "later")
    assert (shop.sends, any_ledger.wait("r").tools[0].status) == (1, "succeeded")


def test_a_write_that_its_executor_confirmed_gets_no_other_id(any_ledger, shop):
    call(any_ledger, shop, "r")
    [operation] = any_ledger.operations.list(only_unsettled=False)
    with pytest.raises(SettlementConflictError, match="confirmed as re_1, not as re_9"):
        any_ledger.operations.settle(operation.id, "done", external_id="re_9", **ANN)
    assert any_ledger.operations.get(operation.id) == operation


def test_a_receipt_that_the_operator_has_not_seen_keeps_its_id(any_ledger, shop):
    operation = in_doubt(any_ledger, shop)
    late_success(any_ledger, operation, 1, "re_late")
    with pytest.raises(SettlementConflictError, match="re_9 may be a second effect"):
        any_ledger.operations.settle(operation.id, "done", external_id="re_9", attempt=1, **ANN)
    assert any_ledger.operations.settle(operation.id, "done", **ANN).external_id == "re_late"


def test_forgetting_a_run_blanks_the_reason_and_keeps_the_decision(any_ledger, shop):
    operation = in_doubt(any_ledger, shop)
    any_ledger.operations.settle(operation.id, "done", **ANN)
    any_ledger.wait("r")
    any_ledger.forget("r", actor="dpo", reason="Asked for.")
    assert [(each.actor, each.reason) for each in any_ledger.operations.get(operation.id).settlements] == [
        ("ann", None)
    ]


def test_a_settlement_stands_after_the_database_is_lost(clean_environment, policy_file, shop):
    with Ledger(policy=policy_file) as ledger:
        operation = in_doubt(ledger, shop)
        ledger.operations.settle(operation.id, "absent", **ANN)
    for path in ledger.settings.dir.glob("ledger.db*"):
        path.unlink()

    with Ledger(policy=policy_file) as ledger:
        with pytest.raises(SettlementConflictError, match="ann settled attempt 1 as absent"):
            ledger.operations.settle(operation.id, "done", **BOB)
        seen = ledger.operations.get(operation.id)
        assert ledger.operations.settle(operation.id, "done", revision=seen.revision, **BOB).state == "confirmed"


def test_a_failure_inside_the_transaction_leaves_nothing(any_ledger, shop, monkeypatch):
    operation = in_doubt(any_ledger, shop)
    monkeypatch.setattr(any_ledger._runtime.tool_context.authority, "confirm_in", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        any_ledger.operations.settle(operation.id, "done", **ANN)
    assert any_ledger.operations.get(operation.id) == operation


@pytest.mark.parametrize("who", [ANN, BOB])
def test_whoever_comes_next_tells_the_runs_what_the_winner_could_not(ledger, shop, monkeypatch, who):
    def fail(*_, **__):
        raise LogError("It is down.")

    operation = in_doubt(ledger, shop)
    with monkeypatch.context() as patched:
        patched.setattr("runfold.runtime.runtime.StreamWriter", fail)
        with pytest.raises(LogError):
            ledger.operations.settle(operation.id, "done", **ANN)

    with contextlib.suppress(SettlementConflictError):
        ledger.operations.settle(operation.id, "done", **who)

    assert (list(told(ledger, "r").values()), ledger.wait("r").in_doubt) == ([("ann", None, ANN["reason"])], 0)


def test_absent_is_refused_while_the_function_still_runs(ledger, shop):
    shop.before.append(shop.hang)
    refund = shop.refund_tool(reconcile=None, postcondition=lambda *_: True, timeout=1.5, settle=0)
    with pytest.raises(InDoubtError) as raised, ledger.run("refunds", principal="agent"):
        refund("77", 450)
    while not shop.sends:
        time.sleep(0.01)
    with ledger._runtime.database.transaction(writes=True) as db:
        db.execute(operations.update().values(settles_at=1))
    with pytest.raises(WorkflowError, match=r"still being sent|may land until"):
        ledger.operations.settle(raised.value.result.operation_id, "absent", **ANN)


def test_a_duplicated_write_waits_for_an_operator_who_says_what_was_kept(any_ledger, shop):
    def gauge():
        return {each.name: each.value for each in count_in_database(any_ledger._runtime.database, "")}[
            "runfold_operations_duplicated"
        ]

    operation = duplicated(any_ledger, shop)
    assert (any_ledger.operations.list(), operation.duplicates, gauge()) == ([operation], ["re_1", "re_late"], 1)
    assert {any_ledger.wait(each).reason for each in operation.run_ids} == {"effect_duplicated"}
    for outcome, kept in (("absent", None), ("done", None), ("done", "re_other")):
        with pytest.raises(WorkflowError, match="2 effects: re_1, re_late"):
            any_ledger.operations.settle(operation.id, outcome, external_id=kept, **ANN)

    settled = any_ledger.operations.settle(operation.id, "done", external_id="re_late", **ANN)

    assert (settled.state, settled.external_id, settled.result) == ("confirmed", "re_late", None)
    assert (any_ledger.operations.list(), gauge(), any_ledger.wait("second").state) == ([], 0, "completed")
    assert [any_ledger.wait(each).operations_duplicated for each in operation.run_ids] == [{}, {}]
    assert any_ledger.operations.settle(operation.id, "done", external_id="re_late", **ANN) == settled
    with pytest.raises(SettlementConflictError, match=r"ann settled attempt 2 as done \(re_late\), of 2 effects"):
        any_ledger.operations.settle(operation.id, "done", external_id="re_1", **BOB)


def test_duplicates_that_only_the_runs_know_of_can_be_settled(ledger, shop):
    operation = duplicated(ledger, shop)
    with ledger._runtime.database.transaction(writes=True) as db:
        db.execute(operations.update().values(state="confirmed", duplicates=None))

    ledger.operations.settle(operation.id, "done", external_id="re_1", **ANN)

    assert ledger.wait("second").state == "completed"


def test_the_api_and_the_command_line_queue_compare_and_tell(ledger, shop, provider):
    operation, cli = duplicated(ledger, shop), Cli()
    asked = {"id": operation.id, "outcome": "done", "external_id": "re_1", "revision": operation.revision}
    assert "duplicated" in cli("operations").stdout
    with serving(ledger, provider.url) as url, client_of(url) as client:
        assert client.get("/api/status").json()["queues"]["operations"] == 1
        assert [each["duplicates"] for each in client.get("/api/operations").json()["items"]] == [["re_1", "re_late"]]
        flags = ["operations", "settle", operation.id, "done", "--external-id", "re_late", "--actor", "ann"]
        assert "has changed since" in cli(*flags, "--reason", "Undone.", "--revision", "old", exits=1).stderr
        shown = cli(*flags, "--reason", "The other is undone.", "--revision", operation.revision).stdout
        answer = client.post("/api/operations/settle", json=asked | {"reason": "Mine."})
    assert all(words in shown for words in ("UTC by ann", "The other is undone.", "UTC by bob", BOB["reason"]))
    assert (answer.status_code, answer.json()["error"]["code"]) == (409, "conflict")
    assert all(words in answer.text for words in ("ann settled", "The other is undone."))


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"capture": "metadata"}, None), ({"redact": lambda text: text.replace("bank", "*")}, "The *")],
)
def test_a_reason_is_stored_as_content_is(ledger, shop, options, kept):
    operation = in_doubt(ledger, shop)
    with Ledger(**options) as other:
        assert (
            other.operations.settle(operation.id, "done", actor="ann", reason="The bank").settlements[0].reason == kept
        )


def test_sql_sums_what_was_paid(any_ledger, shop):
    def rows():
        assert [any_ledger.wait(run_id) for run_id in ("lost", "met")]
        with any_ledger._runtime.database.transaction() as db:
            found = db.execute(sa.text("SELECT run_id, amount, asked_amount, from_record FROM runfold_tool_uses"))
            return sorted(map(tuple, found))

    operation = in_doubt(any_ledger, shop, "lost", "met")
    assert rows() == [("lost", 0, 450, False), ("met", 0, 450, False)]
    any_ledger.operations.settle(operation.id, "done", **ANN)
    assert rows() == [("lost", 450, 450, False), ("met", 0, 450, True)]
