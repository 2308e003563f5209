"""An embedded ledger that a release wrote opens whole, and goes on."""

import contextlib
import sqlite3

import pytest

from runfold import Ledger
from runfold.workflows import ApprovalRequiredError, InDoubtError, ToolError, tool
from tests.released.support import PRICED, assert_same, command
from tests.released.write import SHOP, enter, refund_tool, shown


def states(ledger):
    return {each.run_id: (each.state, each.reason) for each in ledger.runs(limit=1000)}


def test_the_log_is_packed_in_part_and_folded_in_part(release):
    with contextlib.closing(sqlite3.connect(release / "embedded" / "log.db")) as db:
        db.execute("ATTACH ? AS projections", [str(release / "embedded" / "ledger.db")])
        [(rows, packed, end)] = db.execute("SELECT count(*), count(pieces), max(last_offset) + 1 FROM bundles")
        [(folded,)] = db.execute("SELECT next_offset FROM runfold_positions")
    assert 0 < packed < rows
    assert 0 < folded < end


def test_it_shows_what_the_release_showed(ledger, before):
    now = shown(ledger)
    for part, items in before.items():
        assert items, part
        assert_same(now[part], items, PRICED)
    for run_id in before["runs"].keys() - {"folded-in-part"}:
        assert now["runs"][run_id]["cost_usd"] == before["runs"][run_id]["cost_usd"], run_id


def test_a_rebuild_changes_no_state_and_no_claim(ledger, before):
    ledger.runs()
    report = command("rebuild")

    assert (report["changed"], report["not_in_log"], report["partly_in_log"]) == ([], [], [])
    now = shown(ledger)
    for part, items in before.items():
        assert_same(now[part], items, PRICED)


def test_the_log_alone_gives_the_same_runs(release, before):
    (release / "embedded" / "ledger.db").unlink()
    with Ledger(dir=release / "embedded") as ledger:
        now = shown(ledger)
    for part in ("runs", "allowances", "quarantined", "events"):
        assert_same(now[part], before[part], PRICED)


def test_a_paid_refund_gives_its_result_and_is_not_sent_again(ledger):
    sent = []
    with ledger.run("refunds", run_id="asked-again", **SHOP):
        assert refund_tool(sent)("paid", 700) == {"id": "refund-of-paid"}
    assert (sent, ledger.wait("asked-again").state) == ([], "completed")


def test_the_refund_of_a_forgotten_run_is_not_sent_again(ledger):
    sent = []
    with pytest.raises(ToolError, match="done earlier"), ledger.run("refunds", **SHOP):
        refund_tool(sent)("forgotten", 700)
    assert (sent, ledger.view("forgotten")) == ([], None)


def test_a_refund_in_doubt_is_not_sent_again_and_can_be_settled(ledger):
    refund = refund_tool(sent := [])
    with pytest.raises(InDoubtError), ledger.run("refunds", run_id="in-doubt", **SHOP):
        refund("in-doubt", 700)
    assert (sent, ledger.wait("in-doubt").reason) == ([], "effect_in_doubt")

    [operation] = ledger.operations.list()
    ledger.operations.settle(operation.id, "absent", actor="ann", reason="The bank has no such refund.")
    with ledger.run("refunds", run_id="in-doubt", **SHOP):
        refund("in-doubt", 700)
    assert (sent, ledger.wait("in-doubt").state) == (["in-doubt"], "completed")


def test_an_open_approval_holds_its_refund_until_it_is_granted(ledger):
    refund, [approval] = refund_tool(sent := []), ledger.approvals.list()
    with pytest.raises(ApprovalRequiredError), ledger.run("refunds", run_id="needs-approval", **SHOP):
        refund("needs-approval", 25_000)
    assert (sent, [each.id for each in ledger.approvals.list()]) == ([], [approval.id])

    ledger.approvals.grant(approval.id, actor="ann")
    with ledger.run("refunds", run_id="needs-approval", **SHOP):
        refund("needs-approval", 25_000)
        refund("needs-approval", 25_000)
    assert (sent, ledger.wait("needs-approval").state) == (["needs-approval"], "completed")


def test_its_claims_and_approvals_outlast_a_new_optional_parameter(ledger):
    sent = []

    @tool("write", key="order", amount="cents", settle=0, postcondition=lambda operation, result: True)
    def refund(order: str, cents: int, note: str = "") -> None:
        sent.append(order)

    ledger.approvals.grant(ledger.approvals.list()[0].id, actor="ann")
    with ledger.run("refunds", run_id="needs-approval", **SHOP):
        refund("needs-approval", 25_000)
    with pytest.raises(ToolError, match="done earlier"), ledger.run("refunds", **SHOP):
        refund("forgotten", 700)
    with pytest.raises(InDoubtError), ledger.run("refunds", run_id="in-doubt", **SHOP):
        refund("in-doubt", 700)
    assert (sent, ledger.wait("needs-approval").state) == (["needs-approval"], "completed")


def test_its_runs_take_new_entries_and_verdicts_and_a_rebuild_agrees(ledger, provider, before):
    enter(ledger, provider, "raised")
    enter(ledger, provider, "raised-then-returned", raises=True)
    enter(ledger, provider, "killed", takes_over=True)
    enter(ledger, provider, "new")
    ledger.verdict("rejected", "accepted", actor="bob")
    ledger.verdict("rejected-then-accepted", "rejected", actor="bob")
    ledger.flush()

    expected = {run_id: (view["state"], view["reason"]) for run_id, view in before["runs"].items()}
    expected |= dict.fromkeys(["raised", "killed", "new", "rejected"], ("completed", None))
    expected |= {"raised-then-returned": ("failed", "entry_raised"), "rejected-then-accepted": ("failed", "rejected")}
    assert states(ledger) == expected
    assert (ledger.view("raised").tenant, len(ledger.view("raised").calls)) == ("shop", 2)
    assert command("rebuild")["changed"] == []


def test_every_run_is_judged_again_from_its_stored_facts(ledger, before):
    for run_id in before["runs"]:
        ledger.cancel(run_id, actor="bob")
    ledger.flush()

    now = shown(ledger)["runs"]
    for run_id, view in before["runs"].items():
        assert now[run_id]["revision"] == view["revision"] + 1
        for part in ("entries", "calls", "tools", "verdict", "labels"):
            assert_same({run_id: now[run_id][part]}, {run_id: view[part]}, PRICED)


def test_its_export_is_imported(release, before, monkeypatch):
    monkeypatch.setenv("RUNFOLD_DIR", str(release / "elsewhere"))
    command("import", release / "export.avro")

    with Ledger() as ledger:
        runs = shown(ledger)["runs"]
    assert_same(runs, {run_id: before["runs"][run_id] for run_id in ("three-providers", "child")}, PRICED)


def test_a_run_with_old_and_new_events_is_replayed_and_exported(ledger, provider, release, monkeypatch):
    enter(ledger, provider, "three-providers")
    view = ledger.wait("three-providers")
    command("replay", "three-providers", "--verify")
    command("export", "three-providers", "--output", release / "mixed.avro")

    monkeypatch.setenv("RUNFOLD_DIR", str(release / "elsewhere"))
    command("import", release / "mixed.avro")
    with Ledger() as elsewhere:
        assert elsewhere.view("three-providers").calls == view.calls
    assert [call.text for call in view.calls] == ["In Köln.", "On its way.", "Tomorrow.", "Here."]
