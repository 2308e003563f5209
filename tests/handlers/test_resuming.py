"""How handlers are called: tries, turns, threads and loops."""

import asyncio
import json
import threading

import pytest
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli.app import app
from runfold.consumers.metrics.database_counts import count_in_database
from runfold.handlers.leases import Leases
from runfold.projections.store.notification_tables import notifications
from runfold.projections.store.resumption_tables import resumptions
from runfold.schemas.errors import UsageError
from runfold.testing import Reply, Stall
from tests.handlers.desk import Desk
from tests.log.kafka.support import eventually
from tests.sdks import Sdks


def runfold(*arguments):
    return CliRunner().invoke(app, list(arguments))


def fail(run):
    raise KeyError("a customer's secret")


@pytest.mark.parametrize(("work", "error"), [(fail, "KeyError"), (lambda run: None, None)])
def test_a_handler_that_gets_no_further_gives_up_and_can_be_retried(desk, caplog, work, error):
    approval_id, works = desk.granted(), [work]
    desk.handle(lambda run: works[-1](run), tries=3)

    desk.resume(desk.queue)

    [listed] = json.loads(runfold("handlers", "list", "--json").stdout)
    assert (listed["tries"], listed["error"], listed["causes"]) == (3, error, [f"approval_granted:{approval_id}"])
    assert len(desk.calls) == 3
    assert f"runfold handlers retry {desk.run_id}" in runfold("why", desk.run_id).stdout
    assert desk.run_id in runfold("handlers").stdout
    assert "secret" not in caplog.text
    metrics = {each.name: each for each in count_in_database(desk.runtime.database, "")}
    assert metrics["runfold_handlers_given_up"].value == 1

    works.append(desk.pay)
    assert [
        runfold("handlers", "retry", each, "--actor", "ann").exit_code for each in (desk.run_id, desk.run_id, "no")
    ] == [0, 0, 1]
    assert (desk.resume().state, desk.queue(), desk.shop.sends) == ("completed", [], 1)
    assert [fact.detail.act.actor for _, fact in desk.runtime.reader(desk.run_id).facts("handler_retried")] == ["ann"]


def test_a_run_leaves_the_queue_when_someone_has_dealt_with_it(any_desk):
    desk = any_desk
    desk.granted()
    desk.handle(fail, tries=1)
    desk.resume(desk.queue)
    with desk.enter() as run:
        desk.pay(run)

    assert (desk.resume(lambda: not desk.queue()).state, len(desk.calls)) == ("completed", 1)


def test_a_handler_that_fails_after_the_write_is_called_again(desk):
    desk.granted()
    desk.handle(lambda run: [desk.pay(run), len(desk.calls) > 1 or fail(run)])

    assert (desk.resume().state, desk.calls, desk.shop.sends) == ("completed", [["approval_granted"]] * 2, 1)


def test_a_handler_waits_for_an_entry_that_is_open(desk):
    desk.handle()
    desk.granted()
    desk.granted("later")
    with desk.resuming():
        with desk.enter():
            eventually(lambda: desk.shop.sends and desk.rows()[0].holder is None)
            assert [order for _, order, _ in desk.shop.refunds] == ["later"]
        eventually(lambda: desk.shop.sends == 2)


def test_an_entry_waits_for_the_handler_and_a_slow_handler_holds_up_no_other(desk):
    order, may_end = [], threading.Event()

    def work(run):
        with desk.enter(run.run_id):  # The handler's own entries do not wait for it.
            desk.pay(run)
        if run.run_id == desk.run_id:
            may_end.wait(60)
            order.append("handler")

    def write_again():
        with desk.enter():
            order.append("customer")

    desk.handle(work)
    desk.granted()
    with desk.resuming(concurrency=2):
        eventually(lambda: desk.shop.sends)
        (customer := threading.Thread(target=write_again)).start()
        desk.granted("other")
        eventually(lambda: desk.shop.sends == 2 and len(desk.ledger.view(desk.run_id).entries) == 4)
        may_end.set()
        customer.join()

    assert order == ["handler", "customer"]


def test_a_holder_that_lost_its_lease_gets_no_reply_and_runs_no_tool(desk, provider):
    sdks, stall, errors = Sdks(desk.ledger, provider.url), Stall(), []
    provider.script(Reply("Late.", stall=stall))

    def work(run):
        for step in (sdks.call, sdks.call, lambda: desk.pay(run)):
            with pytest.raises(Exception) as raised:  # noqa: PT011
                step()
            errors.append(type(raised.value.__cause__ or raised.value).__name__)

    desk.granted()
    desk.handle(work)
    with (context := desk.resuming()):
        stall.wait()
        with desk.runtime.database.transaction(writes=True) as db:
            db.execute(resumptions.update().values(holder="another", held_until=2**62))
        context._resumer._held[desk.run_id][0].renew()
        stall.release()
        eventually(lambda: len(errors) == 3)

    assert (errors, len(provider.requests), desk.shop.sends) == (["LeaseLostError"] * 3, 1, 0)


@pytest.mark.parametrize("any_desk", ["kafka"], indirect=True)
def test_a_holder_that_thaws_on_another_machine_spoils_nothing(any_desk, tmp_path):
    frozen, thawed = any_desk, threading.Event()
    frozen.granted()
    frozen.handle(lambda run: [thawed.wait(60), frozen.pay(run), frozen.calls.append("answered")])
    with (context := frozen.resuming()), Ledger(frozen.ledger.settings, dir=tmp_path / "elsewhere") as ledger:
        eventually(lambda: frozen.calls)
        lease, _ = context._resumer._held[frozen.run_id]
        other = Desk(ledger)
        other.workflow, other.run_id = frozen.workflow, frozen.run_id
        other.handle()
        with lease._renewing:  # It renews nothing, and its lease lapses.
            with ledger._runtime.database.transaction(writes=True) as db:
                db.execute(resumptions.update().filter_by(run_id=frozen.run_id).values(held_until=0))
            assert other.resume(lambda: other.calls).entries[1].taken_over
            lease._renewed_at = 0, 0
        thawed.set()

    assert (frozen.ledger.wait(frozen.run_id).state, frozen.rows()) == ("completed", [])
    assert (frozen.shop.sends, other.shop.sends, len(frozen.calls), len(other.calls)) == (0, 1, 1, 1)


def test_giving_up_is_notified_once(desk):
    desk.runtime.database.notifies_since = 0
    desk.granted()
    desk.handle(fail, tries=2)
    desk.resume(desk.queue)
    desk.ledger.score(desk.run_id, "helpful", 0)
    with desk.resuming():
        eventually(lambda: desk.rows()[0].revision == desk.ledger.view(desk.run_id).revision)

    with desk.runtime.database.transaction() as db:
        [row] = db.execute(notifications.select().filter_by(type="handler.gave_up")).all()
    data = {"workflow": desk.workflow, "tenant": "acme", "attempts": 2, "error_type": "KeyError"}
    assert (row.run_id, json.loads(row.data), len(desk.calls)) == (desk.run_id, data, 2)


def test_of_rivals_one_gets_the_lease_and_a_dead_holder_loses_it_at_once(database_url, policy_file):
    with Ledger(policy=policy_file, database_url=database_url) as ledger:
        desk = Desk(ledger)
        desk.granted()
        first, second = (Leases(desk.runtime.database, ledger.settings.dir, 600) for _ in range(2))
        [held] = eventually(lambda: first.claim([desk.workflow], 1, but=()))
        assert second.claim([desk.workflow], 1, but=()) == []

        first.close()
        assert len(second.claim([desk.workflow], 1, but=())) == 1
        held.renew()
        assert held.is_lost
        second.close()


@pytest.mark.anyio
@pytest.mark.parametrize("is_async_context", [True, False])
async def test_an_async_handler_runs_on_the_loop_that_resumes(desk, is_async_context):
    loops = []

    async def register_and_wait():
        @desk.ledger.handler(desk.workflow)
        async def go_on(run):
            await asyncio.to_thread(desk.pay, run)
            loops.append(asyncio.get_running_loop())

        await asyncio.to_thread(eventually, lambda: loops)

    desk.granted()
    if is_async_context:
        async with desk.resuming():
            await register_and_wait()
    else:
        with desk.resuming():
            await register_and_wait()

    assert (loops[0] is asyncio.get_running_loop()) == is_async_context
    assert desk.ledger.wait(desk.run_id).state == "completed"


def test_mistakes_are_named(desk):
    ledger = desk.ledger
    desk.handle()
    for mistake, message in [
        (desk.handle, "has a handler already"),
        (lambda: ledger.handler(fail), "Name the workflow"),
        (lambda: ledger.handler("w")(lambda: None), "one argument"),
        (lambda: ledger.handler("w")(lambda run: (yield)), "generator"),
        (lambda: ledger.handler("w", tries=0)(fail), "tries is"),
        (lambda: ledger.resuming(concurrency=0), "concurrency is"),
        (lambda: ledger.run("w", approval_timeout=0), "approval_timeout is"),
    ]:
        with pytest.raises(UsageError, match=message):
            mistake()
