"""A handler that stalls past its lease, and goes on while or after another process takes its place."""

import contextlib
import threading
from dataclasses import replace

import pytest

from runfold import Ledger, Run
from runfold.handlers.causes import pending_in
from runfold.handlers.resumer import Resumer
from runfold.projections.fold.status import RunStatus
from runfold.projections.store.resumption_tables import resumptions
from runfold.projections.store.writer import Store
from runfold.run import EntryOptions, Resumption, set_entry_options
from runfold.schemas.causes import Cause
from runfold.workflows.authority.store import Authority
from runfold.workflows.executor import Execution
from tests.handlers.desk import QUICK, Desk
from tests.log.kafka.support import eventually


@pytest.fixture
def other(desk, monkeypatch):
    """Another process, to which the first looks dead."""
    monkeypatch.setattr("runfold.handlers.writers.liveness.is_alive", lambda folder, process: None)
    with Ledger(desk.ledger.settings) as ledger:
        other = Desk(ledger)
        other.workflow, other.run_id = desk.workflow, desk.run_id
        yield other


@contextlib.contextmanager
def stalled(desk, has_stalled):
    """Resumes until the handler has stalled, and lets its lease lapse unnoticed. Yields whether it is over."""
    with (context := desk.resuming(replace(QUICK, lease=3600))):
        eventually(has_stalled)
        lease, thread = context._resumer._held[desk.run_id]
        context._resumer._concurrency = 0
        with desk.runtime.database.transaction(writes=True) as db:
            db.execute(resumptions.update().filter_by(run_id=desk.run_id).values(held_until=0))
        lease._renewed_at = 0, 0
        yield lambda: not thread.is_alive()


@pytest.mark.parametrize("sees_successor", [True, False])
def test_an_error_after_the_successor_has_finished_does_not_leave_the_run_failed(
    desk, other, monkeypatch, sees_successor
):
    thawed = threading.Event()
    if not sees_successor:  # As if it looked just before the successor entered.
        monkeypatch.setattr(Resumer, "_has_successor", lambda *_: False)
    desk.granted()
    desk.handle(lambda run: [thawed.wait(60), 1 / 0])
    other.handle()
    with stalled(desk, lambda: desk.calls) as is_over:
        assert other.resume(lambda: other.calls).state == "completed"
        thawed.set()
        eventually(is_over)

    assert other.resume().state == "completed"
    assert (other.shop.sends, len(other.calls)) == (1, 1 if sees_successor else 2)


@pytest.mark.parametrize("stalls_before", [(Execution, "__init__"), (Authority, "claim")], ids=["proposal", "claim"])
def test_a_write_that_was_begun_under_the_lease_is_not_sent_without_it(desk, other, monkeypatch, stalls_before):
    thawed, arrivals, first = threading.Event(), [], []

    def hold(owner, name, wait):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: [wait(), method(*args, **kwargs)][1])

    def stall_the_first():
        arrivals.append(threading.current_thread())
        if arrivals[-1] is arrivals[0]:
            thawed.wait(60)

    def let_the_first_claim():
        if arrivals and threading.current_thread() is not arrivals[0]:
            thawed.set()
            eventually(first[0])

    desk.granted()
    hold(*stalls_before, stall_the_first)
    hold(Authority, "claim", let_the_first_claim)
    desk.handle()
    other.handle()
    with stalled(desk, lambda: arrivals) as is_over:
        first.append(is_over)
        view = other.resume(lambda: other.calls)

    assert (desk.shop.sends, other.shop.sends, view.state) == (0, 1, "completed")


def test_one_that_wrote_again_after_its_successor_began_and_then_died_is_taken_over_again(desk, other, monkeypatch):
    thawed, ended = threading.Event(), threading.Event()
    desk.granted()
    desk.handle(lambda run: [thawed.wait(60), run.label(woke=True), desk.calls.append("woke"), ended.wait(60)])
    other.handle(
        lambda run: [thawed.set(), eventually(lambda: "woke" in desk.calls), desk.ledger.flush(), other.pay(run)]
    )
    with stalled(desk, lambda: desk.calls):
        try:
            view = other.resume(lambda: other.calls)
        finally:
            ended.set()

    assert (view.state, other.shop.sends, len(other.calls)) == ("completed", 1, 2)


def test_a_handler_that_lost_its_lease_while_entering_is_not_called(desk, other, monkeypatch):
    thawed, arrivals, make_ready = threading.Event(), [], Run._make_ready
    desk.granted()
    monkeypatch.setattr(
        Run, "_make_ready", lambda run: [make_ready(run), arrivals.append(run), len(arrivals) == 1 and thawed.wait(60)]
    )
    desk.handle()
    other.handle()
    with stalled(desk, lambda: arrivals) as is_over:
        other.resume(lambda: other.calls)
        thawed.set()
        eventually(is_over)

    assert (other.resume().state, desk.calls, len(other.calls)) == ("completed", [], 1)


@pytest.mark.parametrize("causes", [["approval_granted:ap_1"], []], ids=["handler", "application"])
def test_a_writer_that_dies_after_a_turn_has_overlapped_it_is_taken_over(desk, causes):
    entered, ended = threading.Event(), threading.Event()

    def linger():
        run = desk.enter()
        if causes:
            resumption = Resumption(tuple(map(Cause.parse, causes)), (), lambda: None, lambda: False)
            set_entry_options(run, EntryOptions(resumption=resumption))
        with run:
            entered.set()
            ended.wait(60)

    (thread := threading.Thread(target=linger)).start()
    try:
        assert entered.wait(60)
        with desk.enter():
            desk.refund(desk.run_id, 900)
        first = desk.ledger.wait(desk.run_id).entries[0].id
        status = RunStatus(Store(desk.runtime.database).load([desk.run_id])[desk.run_id])
    finally:
        ended.set()
        thread.join()

    assert pending_in(status.evidence, dead=()) == []
    assert [str(each.cause) for each in pending_in(status.evidence, dead={first})] == (
        causes or [f"writer_died:{first}"]
    )
