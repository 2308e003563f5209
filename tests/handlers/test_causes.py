"""What a handler is called for, and what it is not."""

import contextlib
import time

import pytest

from runfold import Ledger
from runfold.consumers.jobs import hint
from runfold.consumers.rebuild.runner import rebuild
from runfold.handlers import leases
from runfold.run import EntryOptions, set_entry_options
from runfold.testing import Reply
from runfold.workflows import ApprovalRequiredError, ToolError, converse
from runfold.workflows.authority import approvals, operations
from runfold.workflows.authority.pins import Pin, pinned
from tests.consumers.jobs import jobs
from tests.handlers.desk import Desk
from tests.log.kafka.support import eventually
from tests.sdks import Sdks
from tests.workflows.shop import asks


def test_a_grant_made_while_no_process_ran_is_paid_once_and_answered_once(any_desk, provider):
    desk, create = any_desk, Sdks(any_desk.ledger, provider.url).openai.responses.create
    provider.script(asks(order=desk.run_id, cents=9000), Reply("Refunded."))
    with desk.enter(tools=[desk.refund], consequential=True) as run:
        waiting = converse(run, create, model="m", input="Refund it.").waiting_on
    desk.ledger.approvals.grant(waiting.approval_id, actor="ann")
    answers = []
    desk.handle(lambda run: answers.append(converse(run, create, model="m").text))

    with desk.resuming():  # A second one, which competes.
        view = desk.resume(lambda: answers)

    assert (view.state, answers, desk.shop.sends, len(provider.requests)) == ("completed", ["Refunded."], 1, 2)
    assert [each.causes for each in view.entries] == [[], [f"approval_granted:{waiting.approval_id}"]]
    assert desk.rows() == []


def test_the_handler_gets_the_terms_and_the_principal_of_the_entry_that_asked(desk):
    options = {"session": "s", "user": "u", "capture": "metadata", "consequential": True, "labels": {"a": "b"}}
    with desk.ledger.run("outer", run_id="parent", tenant="acme"):
        desk.granted(**options)
    with desk.enter(principal="root") as run:
        run.label(seen="yes")
    desk.handle()

    with desk.ledger.run("other", principal="root", tenant="else"):  # Nothing of this is inherited.
        view = desk.resume()

    last = view.entries[-1]
    assert (last.principal, last.session, last.user, last.capture) == ("agent", "s", "u", "metadata")
    assert (view.state, view.tenant, view.parent_run_id, view.labels["a"]) == ("completed", "acme", "parent", "b")
    assert not any(each.taken_over for each in view.entries)


@pytest.mark.parametrize("asks_again", [True, False])
@pytest.mark.parametrize("act", ["deny", "revoke"])
def test_a_refusal_is_heard_once(desk, act, asks_again):
    getattr(desk.ledger.approvals, act)(desk.ask() if act == "deny" else desk.granted(), actor="bob")
    desk.handle(None if asks_again else lambda run: None)

    view = desk.resume()

    assert (desk.calls, view.reason, desk.shop.sends) == ([["approval_denied"]], "write_denied", 0)


def test_an_approval_that_nobody_decides_in_time_is_refused_and_not_asked_again(any_desk):
    desk = any_desk
    approval_id = desk.ask(approval_timeout=0.2)
    desk.handle(lambda run: [desk.pay(run), desk.pay(run)])

    view = desk.resume(lambda: desk.calls)

    assert (desk.calls, desk.refusals) == ([["approval_expired"]], ["approval_expired"] * 2)
    assert (view.state, view.reason, view.tools[0].status) == ("incomplete", "write_denied", "approval_expired")
    assert approval_id not in [each.id for each in desk.ledger.approvals.list()]
    with pytest.raises(approvals.ApprovalConflictError, match="Its deadline passed"):
        desk.ledger.approvals.grant(approval_id, actor="ann")


def test_a_grant_in_time_outlives_the_deadline_and_a_missed_deadline_outlives_the_database(desk, policy_file):
    missed, met = desk.ask(approval_timeout=0.001), desk.ask("other", approval_timeout=3600)
    grant = desk.ledger.approvals.grant(met, actor="ann", expires_in=7200)
    eventually(lambda: desk.ledger.view(desk.run_id).reason == "approval_expired")
    desk.ledger.close()
    for file in desk.ledger.settings.dir.glob("ledger.db*"):
        file.unlink()

    with Ledger(policy=policy_file) as ledger:
        assert (ledger.approvals.get(missed).state, ledger.approvals.list()) == ("expired", [])
        assert ledger.approvals.get(met).expires_at == grant.expires_at


def test_an_unused_grant_that_expired_is_asked_for_once_more(desk):
    first = desk.ledger.approvals.grant(desk.ask(), actor="ann", expires_in=0.001).id
    eventually(lambda: desk.ledger.view(desk.run_id).reason == "approval_expired")
    desk.handle()

    view = desk.resume()

    assert (desk.calls, view.state) == ([["approval_expired"]], "waiting_for_approval")
    assert [each.id != first for each in desk.ledger.approvals.list()] == [True]


@pytest.mark.parametrize("outcome", ["done", "absent"])
@pytest.mark.parametrize("dies", [False, True])
def test_a_write_that_only_an_operator_can_settle_waits_for_that(ledger, monkeypatch, outcome, dies):
    desk = Desk(ledger, reconcile=None, postcondition=lambda *_: True, timeout=1.5, settle=0)
    operation_id = desk.lose_reply()
    desk.handle(lambda run: None)
    desk.resume()
    assert desk.calls == []

    def settled():
        with contextlib.suppress(operations.WorkflowError), monkeypatch.context() as patch:
            if dies:
                patch.setattr(operations.Operations, "_announce", lambda *_: None)
            return ledger.operations.settle(operation_id, outcome, actor="ann", reason="I looked.")

    eventually(settled)
    view = desk.resume()

    assert (desk.calls, view.in_doubt) == ([["write_settled"]], 0)


@pytest.mark.parametrize("how", ["calls", "reconciles"])
def test_a_write_in_doubt_is_reconciled_when_it_can_no_longer_land(ledger, how):
    is_up = []
    desk = Desk(ledger, reconcile=lambda each: desk.shop.find(each) if is_up else None, timeout=1.5, settle=1.5)
    lands_by = ledger.operations.get(desk.lose_reply()).settles_at.timestamp()
    is_up.append(True)
    times = []
    desk.handle(lambda run: [times.append(time.time()), desk.pay(run, 900) if how == "calls" else run.reconcile()])

    view = desk.resume()

    assert (desk.calls, view.state, desk.shop.sends) == ([["write_unsettled"]], "completed", 1)
    assert times[0] >= lands_by - 0.01


@pytest.mark.parametrize("polls_itself", [False, True])
def test_the_end_of_a_job_is_a_cause_unless_the_application_saw_it(desk, provider, polls_itself):
    sdks = Sdks(desk.ledger, provider.url)
    provider.script(jobs.RUNNING, jobs.DONE)
    with desk.enter():
        jobs.start(sdks)
        if polls_itself:
            sdks.openai.responses.retrieve("job_1")
    desk.handle(lambda run: None)
    desk.ledger.wait(desk.run_id)
    hint(desk.runtime.database, "openai", "job_1")  # As a webhook does, so that the follower does not wait.
    jobs.followed(desk.ledger, provider, desk.run_id)

    assert (desk.resume().state, desk.calls) == ("completed", [] if polls_itself else [["job_ended"]])


def test_a_decision_whose_author_died_before_the_log_had_it_is_not_lost(any_desk, monkeypatch):
    desk = any_desk
    approval_id = desk.ask()
    desk.handle()
    desk.resume()
    monkeypatch.setattr(approvals, "announce_decisions", lambda *_: None)
    desk.ledger.approvals.grant(approval_id, actor="ann")

    assert (desk.resume().state, desk.calls) == ("completed", [["approval_granted"]])


@pytest.mark.parametrize("how", ["folds", "rebuilds"])
def test_a_lost_database_loses_no_cause_and_repeats_none(desk, policy_file, how):
    desk.handle()
    desk.granted()
    desk.resume()
    desk.granted("late")
    desk.ledger.close()
    for file in desk.ledger.settings.dir.glob("ledger.db*"):
        file.unlink()
    if how == "rebuilds":
        rebuild(desk.ledger.settings)

    with Ledger(policy=policy_file) as desk.ledger:
        desk.runtime = desk.ledger._runtime
        desk.handle()
        desk.resume(lambda: len(desk.calls) > 1)

    assert [order for _, order, _ in desk.shop.refunds] == [desk.run_id, "late"]
    assert len(desk.calls) == 2


@pytest.mark.parametrize("act", ["grant", "deny"])
def test_what_the_application_dealt_with_itself_is_no_cause(any_desk, act):
    desk = any_desk
    getattr(desk.ledger.approvals, act)(desk.ask(), actor="ann")
    desk.handle()
    with desk.enter() as run, desk.resuming():
        desk.pay(run)

    desk.resume()

    assert (desk.calls, desk.shop.sends) == ([], int(act == "grant"))


def test_a_grant_stays_a_cause_while_an_outage_keeps_its_write_from_being_sent(ledger):
    outages = [ConnectionError(), ConnectionError()]

    def find(operation):
        if outages:
            raise outages.pop()
        return desk.shop.find(operation)

    def pay(run):
        with contextlib.suppress(ToolError):
            desk.pay(run)

    desk = Desk(ledger, reconcile=find)
    desk.granted()
    with desk.enter() as run:
        pay(run)
    desk.handle(pay)

    assert (desk.resume().state, desk.calls, desk.shop.sends) == ("completed", [["approval_granted"]] * 2, 1)


def test_a_cause_that_arrives_during_the_handler_gets_a_call_of_its_own(desk):
    with desk.enter():
        for order in (desk.run_id, "second"):
            with contextlib.suppress(ApprovalRequiredError):
                desk.refund(order, 9000)
    first, second = desk.ledger.approvals.list()
    desk.ledger.approvals.grant(first.id, actor="ann")
    desk.handle(lambda run: [desk.pay(run), desk.ledger.approvals.deny(second.id, actor="ann")])

    desk.resume()

    assert desk.calls == [["approval_granted"], ["approval_denied"]]


def test_a_first_deployment_wakes_no_old_run_and_a_long_outage_loses_none(desk, monkeypatch):
    desk.granted()
    monkeypatch.setattr(leases, "LOOK_BACK_S", 0)
    desk.handle()
    with desk.resuming():
        desk.settle_down()
    desk.granted("new")

    desk.resume()

    assert [order for _, order, _ in desk.shop.refunds] == ["new"]


@pytest.mark.parametrize("what", ["cancelled", "parent cancelled", "killed", "shadow", "proxied", "forgotten"])
def test_these_runs_are_not_resumed(desk, what):
    context = desk.runtime.tool_context
    set_entry_options(run := desk.enter(), EntryOptions(is_proxied=what == "proxied"))
    with desk.ledger.run("outer", run_id="parent"), pytest.raises(ApprovalRequiredError) as waiting, run:
        desk.refund(desk.run_id, 9000)
    desk.ledger.approvals.grant(waiting.value.result.approval_id, actor="ann")
    if what.endswith("cancelled"):
        desk.ledger.cancel("parent" if what.startswith("parent") else desk.run_id)
    elif what in ("killed", "shadow"):
        pinned(context, Pin(desk.run_id, "bundle:b", what == "shadow", ""))
        context.authority.block("bundle:b" if what == "killed" else "bundle:other", "killed")
    elif what == "forgotten":
        desk.ledger.forget(desk.run_id, actor="ann", reason="Asked.")
    desk.handle()

    with desk.resuming():
        desk.settle_down()

    assert (desk.calls, desk.rows()) == ([], [])


def test_a_shared_approval_is_listed_under_the_run_that_is_not_forgotten(desk):
    for run_id in ("first", "second"):
        with contextlib.suppress(ApprovalRequiredError), desk.enter(run_id):
            desk.refund("shared", 9000)
    assert [each.run_id for each in desk.ledger.approvals.list()] == ["first"]

    desk.ledger.forget("first", actor="ann", reason="Asked.")

    assert [each.run_id for each in desk.ledger.approvals.list()] == ["second"]


@pytest.mark.parametrize(("timeout", "refusal"), [(0.001, "Its deadline passed"), (3600, "Set the clock")])
def test_a_slow_clock_lifts_no_deadline(desk, monkeypatch, timeout, refusal):
    approval_id, now = desk.ask(approval_timeout=timeout), time.time_ns
    eventually(lambda: timeout > 1 or desk.ledger.view(desk.run_id).reason == "approval_expired")
    monkeypatch.setattr(time, "time_ns", lambda: now() - 120 * 10**9)

    with pytest.raises(approvals.WorkflowError, match=refusal):
        desk.ledger.approvals.grant(approval_id, actor="ann")
