import contextlib
import json
import socket
import sqlite3

import pytest
from aiokafka.admin import NewTopic
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli.app import app
from runfold.cli.checks.kafka import check_topic
from runfold.log.kafka.inspection import Topic
from runfold.log.kafka.topics import planned
from runfold.settings import Settings
from tests.log.kafka.support import accept, admin, eventually


def doctor(*arguments, **settings):
    """The text of the faults, by subject."""
    env = {f"RUNFOLD_{name.upper()}": str(value) for name, value in settings.items()}
    result = CliRunner().invoke(app, ["doctor", "--json", *arguments], env=env, catch_exceptions=False)
    faults = {}
    for each in json.loads(result.stdout)["findings"]:
        if each["status"] == "fault":
            faults[each["subject"]] = f"{faults.get(each['subject'], '')}{each['detail']} {each['remedy']}\n"
    assert result.exit_code == bool(faults)
    return faults


def test_an_embedded_ledger_is_checked_and_nothing_is_created(tmp_path):
    folder = tmp_path / ".runfold"
    assert doctor() == {}
    assert not folder.exists()

    with Ledger() as ledger:
        accept(ledger, "r-1")
        ledger.wait("r-1")
    assert doctor() == {}

    with contextlib.closing(sqlite3.connect(folder / "ledger.db")) as database, database:
        database.execute("UPDATE runfold_version SET version_num = '999'")
    (folder / "log.db").write_bytes(b"not a database" * 99)
    faults = doctor()
    assert "Upgrade runfold" in faults["database"]
    assert "not a database" in faults["log"]
    assert "RUNFOLD_DIR" in doctor(dir=folder / "log.db" / "below")["folder"]


def test_every_server_that_is_down_is_reported_without_its_password():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        at = f"127.0.0.1:{held.getsockname()[1]}"
        faults = doctor(kafka=at, database_url=f"postgresql://u:hush@{at}/d", registry_url=f"http://u:hush@{at}")

    assert faults.keys() == {"broker", "registry", "database"}
    assert "hush" not in str(faults)


@pytest.mark.cold_start
def test_a_worker_needs_a_database_that_it_can_write(kafka, topic_prefix, postgres_url):
    settings = {"kafka": kafka, "topic_prefix": topic_prefix}
    replica = f"{postgres_url}?options=-cdefault_transaction_read_only%3Don"

    assert doctor("--role", "worker", database_url=postgres_url, **settings) == {}
    assert "read-only" in doctor("--role", "worker", database_url=replica, **settings)["database"]


def test_topics_that_would_lose_events_are_faults_with_their_remedy(settings):
    wrong = {
        "events": {"cleanup.policy": "compact", "retention.ms": "86400000", "max.message.bytes": "1000"},
        "schemas": {"cleanup.policy": "compact,delete"},
        "runs": {"cleanup.policy": "compact", "min.insync.replicas": "2"},
        "control": {"cleanup.policy": "compact"},
    }
    made = [NewTopic(settings.topic(role), 1, 1, None, configs) for role, configs in wrong.items()]
    admin(settings, lambda client: client.create_topics(made))

    def examined(**more):
        found = doctor(kafka=settings.kafka, topic_prefix=settings.topic_prefix, **more)
        return {subject.rpartition(".")[2]: text for subject, text in found.items()}

    missing = {"webhooks", "quarantine", "evaluations"}
    eventually(lambda: examined(create_topics=False).keys() == {"events", "schemas", "runs", *missing})
    faults = examined()

    assert faults.keys() == {"events", "schemas", "runs"}
    for remedy in ("cleanup.policy=delete", "retention.ms=2592000000", "max.message.bytes=1048588"):
        assert f"--add-config {remedy}" in faults["events"]
    assert "--add-config cleanup.policy=compact" in faults["schemas"]
    assert "--add-config min.insync.replicas=1" in faults["runs"]
    assert "replication is 1, not 3" in examined(replication=3)["control"]


@pytest.mark.parametrize(
    ("replicas", "in_sync", "configs", "statuses"),
    [
        (3, 3, {"min.insync.replicas": "2", "retention.ms": "-1"}, ["ok"]),
        (3, 2, {"min.insync.replicas": "2"}, ["warning"]),
        (3, 1, {"min.insync.replicas": "2"}, ["fault"]),
        (3, 3, {"min.insync.replicas": "1"}, ["fault"]),
        (2, 2, {"min.insync.replicas": "1"}, ["fault"]),
        (3, 3, {"unclean.leader.election.enable": "true"}, ["fault"]),
        (3, 3, {"retention.bytes": "1000"}, ["warning"]),
        (3, 3, None, ["warning"]),
    ],
)
def test_durability_on_a_cluster_of_three(replicas, in_sync, configs, statuses):
    reported = configs and planned(Settings.load(), "events", 3).topic_configs | configs
    topic = Topic(6, replicas, in_sync, [], frozenset(), reported)

    assert [each.status for each in check_topic(Settings.load(), "events", topic, 3)] == statuses
