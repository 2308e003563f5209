"""What is announced, and what is not. Closing a ledger sends all that is queued, so absence can be asserted."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from runfold import Ledger, UnknownEventError
from runfold.cli.demo.environment import open_environment
from runfold.cli.demo.sample_runs import record_sample_runs
from runfold.cli.demo.scenarios import SCENARIOS
from runfold.consumers.notifications import notifier
from runfold.projections.store.notification_tables import notifications, refolds
from runfold.projections.store.notification_tables import notifier as notifier_table
from runfold.replay.playback.server import Playback
from runfold.runtime.access import runtime_of
from runfold.schemas import Api
from runfold.testing import Reply
from tests.consumers.notifications.support import fail, refund, rows
from tests.forked import Forked
from tests.handlers.desk import Desk
from tests.log.kafka.support import eventually, finish
from tests.ops.quarantine.scene import reply_with
from tests.sdks import Sdks
from tests.workflows.authority.test_settlements import duplicated

SCRIPT = """
import os, sys
from runfold import Ledger
from runfold.workflows import ToolError, tool

@tool("write", key="order", amount="cents", postcondition=lambda operation, result: True, timeout=1)
def refund(order: str, cents: int) -> None:
    os._exit(0)

try:
    with Ledger().run("refunds", run_id="r-1", tenant="acme", principal="agent"):
        refund("order-secret", int(sys.argv[1]))
except ToolError as error:
    print(error.result.approval_id)
"""


def run_script(inbox, policy_file, cents):
    environment = os.environ | inbox.variables | {"RUNFOLD_POLICY": str(policy_file)}
    command = [sys.executable, "-W", "error", "-c", SCRIPT, str(cents)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    out, err = finish(subprocess.Popen(command, env=environment, text=True, **pipes))
    assert err == ""
    return out.strip()


def test_a_script_that_opens_an_approval_and_exits_has_announced_it(inbox, policy_file):
    approval_id = run_script(inbox, policy_file, 9000)

    [post] = inbox.posts
    item = {"id": post.id, "timestamp": post.verified["timestamp"], "run_id": "r-1", "approval_id": approval_id}
    item |= {"tool": "refund", "workflow": "refunds", "tenant": "acme"}
    item |= {"url": "http://127.0.0.1:8400/console/approvals?run=r-1"}
    data = item | {"count": 1, "items": [item]}
    assert post.verified == {"type": "approval.opened", "timestamp": item["timestamp"], "data": data}


def test_a_write_whose_process_died_is_announced_by_another(inbox, policy_file, monkeypatch):
    monkeypatch.setattr(notifier, "DOUBT_GRACE_S", 0.1)
    run_script(inbox, policy_file, 900)
    with Ledger(**inbox.settings):
        inbox.await_run("r-1")
    assert inbox.heard() == [("write.in_doubt", "r-1")]


def test_an_approval_is_announced_once_however_many_ask(inbox, policy_file, shop, database_url):
    with Ledger(policy=policy_file, database_url=database_url, **inbox.settings) as ledger:
        asked = {refund(ledger, shop.refund_tool(), run_id).approval_id for run_id in ("r-1", "r-1", "r-2")}
        ledger.approvals.grant(*asked, actor="ann", reason="a secret reason")
    assert [(each["type"], each["approval_id"]) for each in inbox.items()] == [("approval.opened", *asked)]


def test_only_a_write_that_stays_in_doubt_is_announced(inbox, policy_file, shop, database_url, monkeypatch):
    monkeypatch.setattr(notifier, "DOUBT_GRACE_S", 600)
    with Ledger(policy=policy_file, database_url=database_url, **inbox.settings) as ledger:

        def reconcile(operation):
            if shop.refunds:  # The write is in doubt, and the notifier has a turn meanwhile.
                thread = threading.Thread(target=fail, args=(ledger, "marker"))
                thread.start()
                inbox.await_run("marker")
            return shop.find(operation)

        shop.after += [ConnectionError("secret"), ConnectionError("secret")]
        assert refund(ledger, shop.refund_tool(reconcile=reconcile), "brief", "1", 900) is None
        blind = shop.refund_tool(reconcile=None, postcondition=lambda operation, result: True)
        result = refund(ledger, blind, "stuck", "order-secret", 900)

    assert inbox.heard() == [("run.failed", "marker"), ("write.in_doubt", "stuck")]
    assert inbox.items("write.in_doubt")[0]["operation_id"] == result.operation_id
    assert b"secret" not in b"".join(post.body for post in inbox.posts)


def test_a_duplicated_write_is_announced(inbox, policy_file, shop):
    with Ledger(policy=policy_file, **inbox.settings) as ledger:
        operation = duplicated(ledger, shop)
    [item] = inbox.items("write.duplicated")
    assert (item["operation_id"], item["effects"]) == (operation.id, 2)
    assert item["run_id"] in operation.run_ids


@pytest.mark.parametrize("sees_recovery", [True, False])
def test_a_run_that_fails_again_is_announced_again(inbox, database_url, sees_recovery):
    with Ledger(database_url=database_url, **inbox.settings) as ledger:
        fail(ledger, "r-1", tenant="acme")
        ledger.wait("r-1")
        ledger.score("r-1", "helpful", 0)
        ledger.wait("r-1")
        with ledger.run("support", run_id="r-1", tenant="acme"), ledger.span("work"):
            pass
        if sees_recovery:
            assert ledger.wait("r-1").state == "completed"
        fail(ledger, "r-1", tenant="acme")

    first, second = inbox.items("run.failed")
    assert first["id"] != second["id"]
    assert second.items() >= {"tenant": "acme", "reason": "entry_raised", "error_type": "KeyError"}.items()


def test_a_rejected_run_is_announced_for_each_rejection_and_not_for_each_entry(inbox):
    with Ledger(**inbox.settings) as ledger:
        for verdicts, announced in (["rejected"], 1), ([], 1), (["accepted", "rejected"], 2):
            with ledger.run("support", run_id="r-1") as run:
                for verdict in verdicts:
                    run.verdict(verdict)
            assert ledger.wait("r-1").state == "failed"
            assert len(rows(ledger, notifications)) == announced


def test_an_unknown_type_is_announced_only_if_it_is_new(inbox, provider):
    def meet(ledger, type, run_id):
        provider.script(reply_with(type))
        with ledger.run("support", run_id=run_id):
            Sdks(ledger, provider.url).call(Api.OPENAI_RESPONSES)
        assert ledger.wait(run_id).unknown_events

    with Ledger() as ledger:
        meet(ledger, "response.old", "before")
    with Ledger(allow="response.allowed", **inbox.settings) as ledger:
        for number, type in enumerate(["response.old", "response.new", "response.new", "response.allowed"]):
            meet(ledger, type, f"r-{number}")

    [item] = inbox.items()
    assert (item["type"], item["run_id"], item["unknown_type"]) == ("unknown_type.seen", "r-1", "response.new")
    assert item["url"].endswith("/console/quarantine?type=response.new")


def test_a_handler_that_gives_up_is_announced(inbox, policy_file):
    with Ledger(policy=policy_file, **inbox.settings) as ledger:
        desk = Desk(ledger)
        desk.granted()
        desk.handle(lambda run: None, tries=1)
        desk.resume(desk.queue)
    [item] = inbox.items("handler.gave_up")
    assert (item["workflow"], item["tenant"], item["attempts"]) == (desk.workflow, "acme", 1)
    assert item["url"].endswith(f"/console/handlers?run={desk.run_id}")


def test_experiments_are_not_announced(inbox):
    with Ledger(**inbox.settings) as ledger:
        with ledger.run("support", run_id="r-1~shadow"):
            fail(ledger, "child")
        fail(ledger, "r-2~shadow")
        fail(ledger, "trial", "eval:support", tenant="eval:support")
        fail(ledger, "probe", "runfold.verify")
        fail(ledger, "canary", labels={"rollout.role": "canary"})
    assert inbox.heard() == [("run.failed", "canary")]


def test_without_an_address_no_table_grows_and_turning_on_announces_no_history(inbox, policy_file, shop):
    with Ledger(policy=policy_file) as ledger:
        fail(ledger, "old")
        refund(ledger, shop.refund_tool(), "waiting")
        duplicated(ledger, shop)
        ledger.wait("old")
        assert [rows(ledger, table) for table in (notifications, notifier_table, refolds)] == [[], [], []]
        assert "runfold-notifier" not in {thread.name for thread in threading.enumerate()}
    with Ledger(**inbox.settings) as ledger:
        ledger.score("old", "helpful", 0)
        fail(ledger, "new")
    assert inbox.heard() == [("run.failed", "new")]


def test_a_process_without_the_address_queues_for_one_that_has_it(inbox, policy_file, shop):
    Ledger(**inbox.settings).close()
    with Ledger(policy=policy_file) as ledger:
        fail(ledger, "r-1")
        refund(ledger, shop.refund_tool(), "r-2")
    assert inbox.posts == []
    Ledger(**inbox.settings).close()
    assert inbox.heard() == [("approval.opened", "r-2"), ("run.failed", "r-1")]


@pytest.mark.parametrize("mishap", ["rebuilt", "deleted", "restored", "restored under a ledger"])
def test_history_is_not_announced_again(inbox, policy_file, shop, cli, tmp_path, mishap):
    def restore():
        for file in database.parent.glob("ledger.db*"):
            file.unlink()
        if mishap != "deleted":
            shutil.copy(tmp_path / "backup.db", database)

    with Ledger(**inbox.settings) as ledger:
        fail(ledger, "first")
        database = ledger.settings.dir / "ledger.db"
    shutil.copy(database, tmp_path / "backup.db")
    with Ledger(policy=policy_file, **inbox.settings) as ledger:
        fail(ledger, "second")
        refund(ledger, shop.refund_tool(), "third")
        if mishap == "restored under a ledger":
            eventually(lambda: [bool(row.sent_at) for row in rows(ledger, notifications)] == [True] * 3)
            ledger.wait("third")
            restore()
            assert ledger.wait("second").state == "failed"
    if mishap == "rebuilt":
        cli("rebuild")
    elif mishap != "restored under a ledger":
        restore()
    with Ledger(**inbox.settings) as ledger:
        assert ledger.wait("second").state == "failed"
        fail(ledger, "fourth")

    assert sorted(item["run_id"] for item in inbox.items()) == ["first", "fourth", "second", "third"]


def test_an_imported_run_is_not_announced(inbox, provider, cli, tmp_path, monkeypatch):
    Ledger(dir=tmp_path / "other", **inbox.settings).close()
    with Ledger() as ledger:
        provider.script(reply_with("response.new"))
        with pytest.raises(UnknownEventError), ledger.run("support", run_id="r-1", consequential=True):
            Sdks(ledger, provider.url).call(Api.OPENAI_RESPONSES)
    cli("export", "r-1", "--output", tmp_path / "r-1.avro")
    monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path / "other"))
    cli("import", tmp_path / "r-1.avro")
    with Ledger(**inbox.settings) as ledger:
        assert ledger.wait("r-1").state == "failed"
    assert inbox.posts == []


def test_forgetting_withdraws_what_is_unsent_and_blanks_what_was_sent(inbox, policy_file, shop, cli):
    with Ledger(**inbox.settings) as ledger:
        fail(ledger, "sent", tenant="acme")
    with Ledger(policy=policy_file) as ledger:
        fail(ledger, "unsent", tenant="acme")
        shop.after.append(ConnectionError())
        refund(ledger, shop.refund_tool(reconcile=None, postcondition=lambda *_: True), "doubted", cents=900)
    cli("forget", "--tenant", "acme", "--yes", "--actor", "ann", "--reason", "They asked.")
    with Ledger(**inbox.settings) as ledger:
        assert [(row.run_id, row.data) for row in rows(ledger, notifications)] == [(None, "{}")]
    assert inbox.heard() == [("run.failed", "sent")]


def test_a_forked_child_sends_its_own(inbox):
    script = """
import os
from runfold import Ledger
with Ledger() as ledger:
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    with ledger.run("support", run_id="child") as run:
        run.verdict("rejected")
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | inbox.variables, check=True)
    with Ledger(**inbox.settings):
        inbox.await_run("child")


def test_a_playback_sends_nothing(inbox, provider):
    provider.script(Reply("Hello."))
    with Ledger(**inbox.settings) as ledger, ledger.run("support", run_id="r-1"):
        Sdks(ledger, provider.url).call(Api.OPENAI_RESPONSES)
    script = "import runfold; ledger = runfold.Ledger()\nwith ledger.run('support') as run: run.verdict('rejected')"
    with Ledger() as ledger, Playback(runtime_of(ledger), "r-1") as playback:
        environment = os.environ | inbox.variables | playback.environment
        assert Forked(script, env=environment).wait() == 0
    Ledger(**inbox.settings).close()
    assert inbox.posts == []


def test_the_demo_announces_nothing(inbox, monkeypatch):
    for name, value in inbox.variables.items():
        monkeypatch.setenv(name, value)
    with open_environment() as demo:
        runs = [demo.run_scenario(each).run for each in SCENARIOS] + record_sample_runs(demo)
        fail(demo.ledger, "demo-20270101-mine")
    assert any(run.state == "failed" for run in runs)
    assert inbox.heard() == [("run.failed", "demo-20270101-mine")]
