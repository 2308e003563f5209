"""The flag, the kill switch and rollback."""

import asyncio
import concurrent.futures
import contextlib
import subprocess
import sys
import threading
import time

import pytest

from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.consumers.run_expiry import sweep
from runfold.log.records import EventBatch, LogError
from runfold.projections.store.database import Database, DatabaseError
from runfold.projections.store.writer import Store
from runfold.rollout import BundleStoppedError, Rollout, RolloutError
from runfold.rollout.stages import admin, rollback
from runfold.schemas.codec import encode
from runfold.testing import HttpError, Reply
from runfold.workflows import ApprovalRequiredError, HostedToolError, InDoubtError, ToolRefusedError
from tests.forked import Forked
from tests.rollout.stages.staging import AGENT, BY, bundle_of, put_at
from tests.rollout.stages.test_no_effects import MCP
from tests.sdks import Sdks

APPLICATION = """
import sys, time
from runfold import Ledger
from runfold.rollout import Rollout
from runfold.workflows import ToolRefusedError, tool

sent = []

@tool("write", key="order", postcondition=lambda operation, result: True)
def refund(order: str, cents: int) -> None:
    "Refund an order."
    sent.append(order)

def step(said):
    print(said, flush=True)
    sys.stdin.readline()

def in_flight(session):
    refund("1", 100)
    step(session.bundle.name)
    for _ in range(100):
        if rollout.serve(lambda each: each.role, tools=[refund]).value == "stable":
            break
        time.sleep(0.1)
    refund("2", 100)
    step(rollout.serve(lambda each: each.bundle.name, tools=[refund]).value)
    try:
        refund("3", 100)
    except ToolRefusedError as error:
        print(error.result.error, len(sent))

with Ledger() as ledger:
    rollout = Rollout(ledger, workflow="refunds", scripted=True)
    rollout.serve(in_flight, run_id="t", tools=[refund], principal="agent")
"""


@pytest.fixture(params=["embedded", "kafka"])
def any_ledger(request, surroundings, monkeypatch):
    if request.param == "kafka":
        for name, fixture in (("KAFKA", "kafka"), ("TOPIC_PREFIX", "topic_prefix"), ("DATABASE_URL", "postgres_url")):
            monkeypatch.setenv(f"RUNFOLD_{name}", request.getfixturevalue(fixture))
        monkeypatch.setenv("RUNFOLD_PARTITIONS", "2")
    with Ledger() as ledger, folding(ledger.settings) if request.param == "kafka" else contextlib.nullcontext():
        yield ledger


def test_a_kill_on_the_embedded_log_reaches_another_ledger_unasked(at, refund, monkeypatch):
    rollout = at("canary")
    monkeypatch.setattr(admin, "mirror", lambda rollout_log, version: None)
    with Ledger() as other:
        serve = Rollout(other, workflow="refunds", scripted=True).serve
        assert serve(bundle_of, tools=[refund]).value == "new"
        heard = threading.Event()
        other._runtime.controls.watch("rollout", lambda control: heard.set())
        rollout.kill("new", **BY)
        assert heard.wait(30)
        assert serve(bundle_of, tools=[refund]).value == "old"


@pytest.mark.parametrize("any_ledger", ["kafka"], indirect=True)
def test_the_flag_and_then_the_kill_switch_reach_another_process(any_ledger, folder):
    rollout = put_at(any_ledger, folder, "canary")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Forked(APPLICATION, **pipes) as process:
        try:
            assert process.stdout.readline() == "new\n"
            rollout.flag(False, **BY)
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "old\n"
            rollout.kill("new", **BY)
            assert process.communicate("\n", 60)[0] == "blocked 2\n"  # The flag let it go on, and the kill did not.
        finally:
            process.kill()


def test_of_two_operators_who_advance_at_once_one_is_told_that_the_other_won(any_ledger, folder):
    rollout, ready = put_at(any_ledger, folder, "shadow"), threading.Barrier(2)

    def advance(actor):
        with Ledger() as own:
            rollout_log = Rollout(own, folder, scripted=True)._log
            change = rollout_log.change(
                seen := rollout_log.current(), "advance", version=seen.candidate.version, stage="read_only"
            )
            ready.wait(30)
            try:
                return rollout_log.append(change, actor, "The shadow agrees.").actor
            except RolloutError as error:
                return error.reasons[0]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        told = set(pool.map(advance, ["bob", "cy"]))
    first, second = rollout.history()[-2:]
    assert told == {first.actor, f"{first.actor} acted first (advance)."} == {first.actor, second.void}


def test_a_kill_between_the_intent_and_the_send_stops_the_write(at, ledger, refund, shop, monkeypatch):
    rollout, policy = at("canary"), ledger._runtime.tool_context.policy
    decide, asked = policy.decide, []

    def deciding(question):
        if len(asked) == 1:
            rollout.kill("new", **BY)
        asked.append(question)
        return decide(question)

    monkeypatch.setattr(policy, "decide", deciding)
    with pytest.raises(ToolRefusedError, match=r"blocked|killed"):
        rollout.serve(lambda session: refund("1", 100), tools=[refund], **AGENT)
    assert (shop.sends, ledger.operations.list(only_unsettled=False)[0].state) == (0, "absent")


def test_a_kill_holds_if_its_operator_died_before_reaching_the_database(
    at, refund, shop, ledger, provider, monkeypatch
):
    rollout = at("canary")
    monkeypatch.setattr(admin, "mirror", lambda rollout_log, version: None)

    def work(session):
        rollout.kill("new", **BY)
        with pytest.raises(HostedToolError, match="was killed"):
            Sdks(ledger, provider.url).openai.responses.create(model="m", input="Hi", tools=[MCP])
        with ledger.run("child"):
            refund("1", 100)

    with pytest.raises(ToolRefusedError, match="was killed"):
        rollout.serve(work, tools=[refund], **AGENT)
    assert (shop.sends, provider.requests, rollout.serve(bundle_of, tools=[refund]).value) == (0, [], "old")


def test_a_killed_run_does_not_go_on_by_any_door_until_it_is_revived(at, ledger, refund, shop):
    rollout = at("canary")
    rollout.serve(bundle_of, run_id="t", tools=[refund], **AGENT)
    rollout.kill("new", **BY)
    with pytest.raises(BundleStoppedError, match="new was killed"):
        rollout.serve(bundle_of, run_id="t", tools=[refund])
    with ledger.run("refunds", run_id="t", **AGENT), ledger.run("child"), pytest.raises(ToolRefusedError):
        refund("1", 100)
    rollout.revive("new", **BY)
    rollout.serve(lambda session: refund("1", 100), run_id="t", tools=[refund], **AGENT)
    assert shop.sends == 1


def test_with_the_stable_bundle_killed_no_run_starts_until_a_rollback(at, refund):
    rollout = at("promoted")
    rollout.kill("new", **BY)
    with pytest.raises(BundleStoppedError, match="No run of refunds can start"):
        rollout.serve(bundle_of, tools=[refund])
    rollout.kill("old", **BY)
    assert "old is killed, so no run starts" in rollout.roll_back("new", **BY).remaining[0]
    rollout.revive("old", **BY)
    assert rollout.roll_back("new", **BY).restored == rollout.serve(bundle_of, tools=[refund]).value == "old"
    with pytest.raises(RolloutError, match="No bundle came before old"):
        rollout.roll_back("old", **BY)


def leave_in_flight(rollout, ledger, provider, shop, refund):
    """A run that has ended, one that waits for an approval, one in doubt and one with a background job."""

    def in_doubt(session):
        shop.after.append(ConnectionError())
        shop.refund_tool(reconcile=None, postcondition=lambda *_: True)("3", 100)

    options = {"tools": [refund], **AGENT}
    rollout.serve(lambda session: refund("1", 100), run_id="done", **options)
    with pytest.raises(ApprovalRequiredError):
        rollout.serve(lambda session: refund("2", 9000), run_id="asks", **options)
    with pytest.raises(InDoubtError):
        rollout.serve(in_doubt, run_id="doubts", **options)
    provider.script(Reply(id="job_1", stop="in_progress"))
    create = Sdks(ledger, provider.url).openai.responses.create
    rollout.serve(lambda session: create(model="m", input="Hi", background=True), run_id="job", **options)
    provider.responder = lambda request: Reply(stop="cancelled")


def assert_all_is_ended(ledger, shop):
    runs = {name: ledger.wait(name) for name in ("done", "asks", "doubts", "job")}
    assert [run.state for run in runs.values()] == ["completed", "cancelled", "cancelled", "cancelled"]
    assert (runs["doubts"].in_doubt, runs["job"].calls[0].state) == (0, "cancelled")
    assert (ledger.approvals.list(), ledger.operations.list(), shop.sends) == ([], [], 2)


def test_a_rollback_ends_all_that_is_in_flight(any_ledger, folder, provider, shop, refund):
    rollout = put_at(any_ledger, folder, "canary")
    leave_in_flight(rollout, any_ledger, provider, shop, refund)

    end_runs = rollout.roll_back("new", tools=[refund], **BY)

    assert (end_runs.cancelled_runs, end_runs.cancelled_jobs, end_runs.remaining) == (
        ["asks", "doubts", "job"],
        ["job_1"],
        [],
    )
    assert (len(end_runs.denied_approvals), list(end_runs.settled_operations.values())) == (1, ["confirmed"])
    assert_all_is_ended(any_ledger, shop)
    again = rollout.serve(lambda session: (bundle_of(session), refund("3", 100).id), tools=[refund], **AGENT)
    assert (again.value, shop.sends) == (("old", "re_2"), 2)
    with pytest.raises(BundleStoppedError, match="in a new run"):
        rollout.serve(bundle_of, run_id="asks", tools=[refund])


def test_a_rollback_that_died_at_each_step_in_turn_is_finished_by_the_same_again(
    at, ledger, provider, shop, refund, monkeypatch
):
    rollout = at("canary")
    leave_in_flight(rollout, ledger, provider, shop, refund)
    for step in ("mirror", "finish", "_deny_approvals", "_cancel_jobs", "_reconcile"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
            patch.setattr(admin if step == "mirror" else rollback.Rollback, step, lambda *_: sys.exit())
            rollout.roll_back("new", tools=[refund], **BY)

    assert rollout.roll_back("new", tools=[refund], **BY).remaining == []
    assert_all_is_ended(ledger, shop)
    third = rollout.roll_back("new", tools=[refund], **BY)
    assert (third.restored, third.cancelled_runs, third.cancelled_jobs, third.denied_approvals) == ("old", [], [], [])


def test_without_a_worker_nothing_is_judged_or_cancelled_by_what_was_last_folded(
    surroundings, kafka, topic_prefix, postgres_url, folder, refund
):
    with Ledger(kafka=kafka, topic_prefix=topic_prefix, database_url=postgres_url, partitions=2) as ledger:
        rollout = put_at(ledger, folder, "canary")
        rollout.serve(bundle_of, tools=[refund])
        ledger.flush()
        ledger._runtime.settings = ledger.settings.model_copy(update={"log_timeout": 0.5})
        assert "The latest runs are not folded" in rollout.status().objections[0]
        assert "No run was cancelled" in rollout.roll_back("new", **BY).remaining[0]


def test_a_rollback_says_what_it_could_not_end(at, ledger, provider, shop, refund):
    rollout = at("canary")
    leave_in_flight(rollout, ledger, provider, shop, refund)
    provider.responder = lambda request: HttpError(500)
    job, operation = rollout.roll_back("new", **BY).remaining
    assert "job_1 of job may still be running" in job
    assert "is in_doubt. Roll back again with the tool refund" in operation


def test_an_approval_that_the_stable_bundle_waits_for_too_stays_open(at, ledger, refund):
    rollout = at("canary")
    for is_on in (True, False):
        rollout.flag(is_on, **BY)
        with pytest.raises(ApprovalRequiredError):
            rollout.serve(lambda session: refund("1", 9000), run_id=f"t-{is_on}", tools=[refund], **AGENT)
    end_runs = rollout.roll_back("new", **BY)
    assert (end_runs.cancelled_runs, end_runs.denied_approvals, len(ledger.approvals.list())) == (["t-True"], [], 1)


def test_an_event_that_cannot_be_read_stops_runs_since_it_may_be_a_kill(at, ledger, refund):
    rollout = at("canary")
    ledger._runtime.controls.set("rollout", rollout._log._prefix + "1", '{"format": 2}', actor="later")
    with pytest.raises(RolloutError, match="later version of runfold"):
        rollout.serve(bundle_of, tools=[refund])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_run_that_the_rollback_did_not_see_neither_answers_nor_completes(at, ledger, refund, monkeypatch, is_async):
    rollout = at("canary")
    monkeypatch.setattr(rollback.Rollback, "finish", lambda self: None)  # As if it were still in a spool.

    def work(session):
        rollout.roll_back("new", **BY)
        session.run.verdict("accepted")

    options = {"run_id": "t", "tools": [refund]}
    with pytest.raises(BundleStoppedError, match="rolled back meanwhile"):  # noqa: PT012
        if is_async:
            asyncio.run(rollout.aserve(lambda session: asyncio.to_thread(work, session), **options))
        rollout.serve(work, **options)
    assert ledger.wait("t").state == "cancelled"


def test_a_run_that_only_stalled_is_cancelled_though_it_reads_expired(at, ledger, refund):
    rollout, runtime = at("canary"), ledger._runtime
    rollout.serve(bundle_of, run_id="t", tools=[refund])
    with ledger.run("refunds", run_id="t") as run:
        ledger.wait("t")
        much_later = (time.time_ns() + 10**14) // 1000
        ((_, expiry),) = sweep(Store(runtime.database), runtime.backend.log.source(), [0], much_later)
        runtime.backend.log.append([EventBatch(runtime.owner("t"), [expiry.kind], [encode(expiry)])])
        assert ledger.wait("t").reason == "expired"
        rollout.roll_back("new", **BY)
        run.verdict("accepted")
    assert ledger.wait("t").state == "cancelled"


def test_without_the_database_no_run_starts_and_a_kill_still_holds(at, ledger, refund, monkeypatch):
    rollout = at("canary")

    def is_down(*_, **__):
        raise DatabaseError("It is down.")

    with monkeypatch.context() as patch:
        patch.setattr(Database, "transaction", is_down)
        with pytest.raises(DatabaseError, match="It is down"):
            rollout.serve(pytest.fail, tools=[refund])
        with pytest.raises(DatabaseError, match="The log has the kill"):
            rollout.kill("new", **BY)
    assert rollout.serve(bundle_of, tools=[refund]).value == "old"


def test_a_kill_from_a_machine_without_the_database_says_so(surroundings, kafka, topic_prefix, folder):
    with Ledger(kafka=kafka, topic_prefix=topic_prefix, partitions=2) as ledger:
        rollout = put_at(ledger, folder, "parity")
        with pytest.raises(DatabaseError, match=r"The log has the kill.* Set RUNFOLD_DATABASE_URL"):
            rollout.kill("new", **BY)


def test_without_the_control_log_no_write_and_no_run_starts(at, ledger, refund, shop, monkeypatch):
    rollout, controls = at("canary"), ledger._runtime.controls

    async def is_down():
        raise LogError("It is down.")

    def work(session):
        monkeypatch.setattr(controls._log, "changes", is_down)
        monkeypatch.setattr(controls, "_timeout", 0.2)
        with pytest.raises(LogError):
            controls.sync()
        controls._as_of -= 60
        with pytest.raises(Exception, match="control log cannot be read"):
            refund("1", 100)

    rollout.serve(work, tools=[refund], **AGENT)
    with pytest.raises(LogError, match="control log cannot be read"):
        rollout.serve(pytest.fail, tools=[refund])
    assert shop.sends == 0
