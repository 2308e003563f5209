"""Worker processes, while they and their servers come and go."""

import signal
import socket

import pytest

import infra
from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.consumers.worker.app import WorkerError, run_worker
from runfold.log.kafka import clients
from runfold.projections.store import tables
from runfold.projections.store.writer import Store
from runfold.settings import Settings, SettingsError
from tests.forked import new_interpreter
from tests.log.kafka.support import (
    accept,
    admin,
    changed,
    eventually,
    finished,
    group_offsets,
    produce,
    reaches,
    settings_for,
    snapshots,
)


def accept_and_wait(ledger, *run_ids):
    for run_id in run_ids:
        accept(ledger, run_id)
    assert [ledger.wait(run_id, 60).state for run_id in run_ids] == ["completed"] * len(run_ids)


def test_a_worker_commits_group_offsets_leaves_nothing_behind_and_a_new_database_starts_over(
    settings, postgres_server, postgres_url, start_worker
):
    first = changed(settings, database_url=postgres_url)
    worker = start_worker(first, start=new_interpreter)  # No import may log a line or leave a file.
    with Ledger(first) as ledger:
        accept_and_wait(ledger, *"abcdef")
    eventually(lambda: sum(group_offsets(first).values()) == 18)

    assert worker.stop() == 0
    assert [line.split()[3] for line in worker.log.splitlines()] == ["Joining", "Folding", "Stopped."]
    assert list(worker.cwd.iterdir()) == []
    topics = admin(settings, lambda client: client.list_topics())
    assert sum(settings.topic_prefix in name for name in topics) == 7
    assert not any("leader" in name for name in topics)

    with infra.fresh_database(postgres_server) as url, Ledger(changed(settings, database_url=url)) as ledger:
        worker = start_worker(ledger.settings)
        assert [ledger.wait(run_id, 60).revision for run_id in "abcdef"] == [3] * 6

        with ledger._runtime.database.transaction(writes=True) as connection:  # As if restored from an empty copy.
            for table in (tables.runs, tables.increments, tables.positions):
                connection.execute(table.delete())
        assert [ledger.wait(run_id, 60).revision for run_id in "abcdef"] == [3] * 6
        assert worker.stop(signal.SIGINT) == 0


def test_every_event_counts_once_through_a_kill_and_a_frozen_worker(settings, postgres_url, start_worker):
    settings = changed(settings, database_url=postgres_url)
    stories = [finished(f"r-{number}", text=str(number)) for number in range(300)]
    rounds = [[story.events[step] for story in stories] for step in range(len(stories[0].events))]
    killed, frozen = start_worker(settings), start_worker(settings)
    with Ledger(settings) as ledger:
        produce(settings, rounds[0])
        killed.await_log("Folding partitions")
        frozen.await_log("Folding partitions")
        eventually(lambda: len(ledger.runs(limit=1000)) == 300)
        produce(settings, rounds[1] + rounds[2])
        killed.stop(signal.SIGKILL)
        frozen.process.send_signal(signal.SIGSTOP)

        successor = start_worker(settings)
        produce(settings, [event for events in rounds[3:] for event in events])
        eventually(lambda: len(ledger.runs(state="completed", limit=1000)) == 300)
        assignments = frozen.log.count("Folding partitions")
        frozen.process.send_signal(signal.SIGCONT)
        frozen.await_log("Folding partitions", assignments + 1)
        accept_and_wait(ledger, *"abcdef")

        assert [ledger.view(story.run_id) for story in stories] == [story.view() for story in stories]
        with ledger._runtime.database.transaction() as connection:
            eventually(lambda: not connection.execute(tables.outbox.select()).first())
    assert {snapshots(settings, story.run_id)[-1].state for story in stories[:10]} == {"completed"}
    assert (frozen.stop(), successor.stop()) == (0, 0)


def test_a_database_outage_skips_nothing(settings, local_postgres, start_worker):
    local_postgres.start()
    settings = changed(settings, database_url=local_postgres.url)
    worker = start_worker(settings)
    with Ledger(settings) as ledger:
        accept_and_wait(ledger, "before")
        local_postgres.kill()
        produce(settings, finished("during").events)
        worker.await_log("The batch will be tried again")
        local_postgres.start()

        assert reaches(ledger, "during", "completed") == finished("during").view()
    assert worker.log.count("The batch will be tried again") == 1


def test_application_and_worker_outlast_a_broker_crash(local_kafka, tmp_path, start_worker, monkeypatch):
    monkeypatch.setattr(clients, "TIMEOUT_S", 3)
    local_kafka.properties["auto.create.topics.enable"] = "true"  # Kafka's default, which would make one partition.
    local_kafka.start()
    settings = settings_for(local_kafka.bootstrap, "runfold", tmp_path)
    worker = start_worker(settings)
    with Ledger(settings) as ledger:
        accept_and_wait(ledger, "before")
        described = admin(settings, lambda client: client.describe_topics([settings.topic("events")]))
        assert len(described[0]["partitions"]) == settings.partitions
        local_kafka.kill()
        accept(ledger, "during")
        assert ledger.flush(0.2).spooled == 3
        eventually(lambda: "cannot be used" in ledger.flush(0.2).cause)  # The wedged producer has been given up.
        local_kafka.start()

        assert [ledger.wait(run_id, 60).revision for run_id in ("before", "during")] == [3, 3]
    eventually(lambda: snapshots(settings, "during"))
    local_kafka.kill()
    assert worker.stop() == 0
    assert "Traceback" not in worker.log


def test_inline_folding_beside_a_worker_costs_no_snapshot(settings, postgres_url, start_worker):
    settings = changed(settings, database_url=postgres_url)
    with Ledger(settings) as ledger, folding(settings):
        accept_and_wait(ledger, "alone")
        assert snapshots(settings, "alone") == []

        start_worker(settings).await_log("Folding partitions")
        accept_and_wait(ledger, *"abcdef")

    for run_id in ("alone", *"abcdef"):
        eventually(lambda run_id=run_id: [each.revision for each in snapshots(settings, run_id)][-1:] == [3])


def test_a_worker_without_kafka_says_what_to_set():
    with pytest.raises(SettingsError, match="set RUNFOLD_KAFKA"):
        run_worker(Settings.load())


def test_a_worker_that_cannot_reach_kafka_says_why(caplog):
    caplog.set_level("WARNING", "runfold")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(WorkerError, match=r"Unable connect.*Check RUNFOLD_KAFKA"):
            run_worker(Settings.load(kafka=f"127.0.0.1:{held.getsockname()[1]}"))


def test_a_clean_stop_uploads_the_archive(settings, postgres_url, start_worker, tmp_path):
    settings = changed(settings, database_url=postgres_url, archive_url=str(tmp_path / "archive"))
    worker = start_worker(settings)
    with Ledger(settings) as ledger:
        accept_and_wait(ledger, *"abc")
        events = ledger._runtime.events("b")
        assert worker.stop() == 0
        said = sorted(line.split()[3] for line in worker.log.splitlines())
        assert said == ["Folding", "Joining", "Started", "Stopped."]  # It says that it started a new archive.
        progress = Store(ledger._runtime.database).progress(settings.topic("events"))
        assert sum(archived for _, archived in progress.values()) == 9

        report = ledger.forget("a", actor="ann", reason="Asked")
        assert (report.problems, report.scrubbed[-1]) == ([], settings.archive_url)
        ledger._runtime.backend.fetch = lambda *place: []  # As if the topic had dropped them.
        assert (ledger._runtime.events("b"), len(events)) == (events, 3)
