"""Notifications from the worker and the server, and the operator's commands."""

import asyncio
import os

from runfold import Ledger
from runfold.consumers.metrics.database_counts import count_in_database
from runfold.log.kafka.lag import committed_offsets
from runfold.projections.store import archive_tables, tables
from runfold.projections.store.notification_tables import notifications, notifier
from runfold.runtime.access import runtime_of
from tests.consumers.notifications.support import fail, refund, rows
from tests.forked import COMMAND, Forked
from tests.log.kafka.support import eventually, settings_for


def test_a_worker_announces_for_applications_and_not_again_after_a_restore(
    inbox, kafka, topic_prefix, postgres_url, tmp_path, start_worker, policy_file, shop
):
    settings = settings_for(kafka, topic_prefix, tmp_path, database_url=postgres_url, partitions=1)
    prelude = f"import os; os.environ.update({inbox.variables!r})"
    worker = start_worker(settings, prelude)
    with Ledger(settings, policy=policy_file) as ledger:
        worker.await_log("Folding partitions")
        fail(ledger, "r-1")
        refund(ledger, shop.refund_tool(), "r-2")
        eventually(lambda: inbox.heard() == [("approval.opened", "r-2"), ("run.failed", "r-1")])
        end = ledger.wait("r-2") and rows(ledger, tables.positions)[0].next_offset
        eventually(lambda: asyncio.run(committed_offsets(settings)) == {0: end})
        assert worker.stop() == 0

        with runtime_of(ledger).database.transaction(writes=True) as connection:  # As a backup from before has it.
            for table in (*tables.of_runs(), tables.positions, notifications, archive_tables.blocks):
                connection.execute(table.delete())
        fail(ledger, "r-3")
        start_worker(settings, prelude)
        inbox.await_run("r-3")
        assert ledger.wait("r-1").state == "failed"
        assert [row.run_id for row in rows(ledger, notifications)] == ["r-3"]


def test_an_idle_server_sends_what_other_processes_queue(inbox):
    with Forked(COMMAND, "serve", "--port", "0", env=os.environ | inbox.variables) as server:
        try:
            with Ledger() as ledger:
                eventually(lambda: rows(ledger, notifier))
                fail(ledger, "r-1")
            inbox.await_run("r-1")
        finally:
            server.kill()


def test_the_test_command_says_whether_the_receiver_took_it(inbox, cli, monkeypatch):
    assert "Set RUNFOLD_NOTIFY_URL" in cli("notifications", "test", exits=1).output
    for name, value in inbox.variables.items():
        monkeypatch.setenv(name, value)
    assert "signed Standard Webhooks" in cli("notifications", "test").output
    assert inbox.heard() == [("notification.test", None)]

    monkeypatch.delenv("RUNFOLD_NOTIFY_SECRET")
    inbox.status = 403
    assert "403 Forbidden. Notifications go out as Slack-style" in cli("notifications", "test", exits=1).output
    assert inbox.posts[-1].text.startswith("*This is a test")


def test_an_operator_sees_what_is_unsent_and_can_turn_it_off(inbox, cli, monkeypatch):
    inbox.status = 410
    with Ledger(**inbox.settings) as ledger:
        fail(ledger, "r-1")
        ledger.wait("r-1")
        counts = {each.name: each.value for each in count_in_database(runtime_of(ledger).database, "")}
    assert counts["runfold_notifications_unsent"] == 1
    assert counts["runfold_notifications_oldest_unsent_seconds"] > 0

    with monkeypatch.context() as patch:
        patch.setenv("RUNFOLD_NOTIFY_URL", inbox.url)
        listed = cli.json("notifications", "list", "--message", inbox.posts[0].id)
        findings = [each for each in cli.json("doctor")["findings"] if each["subject"] == "notifications"]
    assert (listed["is_stopped"], listed["error"]) == (True, "The receiver answered 410 Gone.")
    assert [(each["run_id"], each["state"], each["attempts"]) for each in listed["notifications"]] == [
        ("r-1", "failing", 1)
    ]
    assert [each["status"] for each in findings] == ["ok", "warning"]
    assert "hunter2" not in f"{listed} {findings}"

    assert "Dropped unsent: 1 notification." in cli("notifications", "off").output
    with Ledger() as ledger:
        fail(ledger, "r-2")
    assert cli("notifications", "list").stdout.startswith("Notifications are off.")
    assert len(inbox.posts) == 1
