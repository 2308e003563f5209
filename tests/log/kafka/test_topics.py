import asyncio
import json
import re
import socket
import subprocess

import pytest
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from typer.testing import CliRunner

from runfold.cli.app import app
from runfold.log.kafka.errors import BrokerError
from runfold.log.kafka.schemas import SchemaTopic
from runfold.log.kafka.settings import ROLES
from runfold.log.kafka.topics import ensure_topics, planned
from runfold.schemas.decoding import Decoder
from runfold.settings import Settings, SettingsError
from tests.log.kafka.support import admin, changed, eventually


def described(settings, role):
    """Partitions, cleanup policy and retention."""
    name = settings.topic(role)
    eventually(lambda: name in admin(settings, lambda client: client.list_topics()))
    [topic] = admin(settings, lambda client: client.describe_topics([name]))
    [reply] = admin(settings, lambda client: client.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)]))
    configs = {entry[0]: entry[1] for entry in reply.resources[0][-1]}
    return len(topic["partitions"]), configs["cleanup.policy"], int(configs["retention.ms"])


def test_missing_topics_are_created_and_existing_ones_are_left_alone(settings):
    settings = changed(settings, topic_retention_days=2, topic_names=f"runs={settings.topic_prefix}-snapshots")
    theirs = NewTopic(settings.topic("webhooks"), 3, 1, None, {"retention.ms": "777000"})
    admin(settings, lambda client: client.create_topics([theirs]))

    asyncio.run(ensure_topics(settings, ROLES))

    assert settings.topic("runs").endswith("-snapshots")
    assert {role: described(settings, role) for role in ROLES} == {
        "events": (2, "delete", 172_800_000),
        "webhooks": (3, "delete", 777_000),
        "quarantine": (1, "delete", 172_800_000),
        "runs": (2, "compact", -1),
        "control": (1, "compact", -1),
        "schemas": (1, "compact", -1),
        "evaluations": (1, "compact", -1),
    }


@pytest.mark.parametrize(("brokers", "replication", "in_sync"), [(1, 1, "1"), (2, 2, "1"), (3, 3, "2"), (9, 3, "2")])
def test_replication_fits_the_cluster(brokers, replication, in_sync):
    topic = planned(Settings.load(), "events", brokers)

    assert (topic.replication_factor, topic.topic_configs["min.insync.replicas"]) == (replication, in_sync)


def test_a_topic_that_cannot_be_created_is_named_with_the_brokers_reason(settings):
    with pytest.raises(BrokerError, match=r"no topic .*\.events.*replication factor.*RUNFOLD_REPLICATION"):
        asyncio.run(ensure_topics(changed(settings, replication=99), ["events"]))


def test_a_schema_lookup_that_cannot_reach_the_broker_does_not_condemn_the_record():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        decoder = Decoder(SchemaTopic(Settings.load(kafka=f"127.0.0.1:{held.getsockname()[1]}")))

        with pytest.raises(BrokerError):
            decoder.event(b"\xc3\x01" + bytes(9))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("KAFKA", "kafka://broker:9092", "no scheme"),
        ("KAFKA", "broker:99999", "HOST:PORT"),
        ("TOPIC_NAMES", "event=x", "RUNFOLD_TOPIC_NAMES"),
        ("TOPIC_NAMES", "events", "RUNFOLD_TOPIC_NAMES"),
        ("TOPIC_NAMES", "runs=runfold.events", "two roles"),
        ("PARTITIONS", "0", "RUNFOLD_PARTITIONS"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(monkeypatch, name, value, message):
    monkeypatch.setenv(f"RUNFOLD_{name}", value)

    with pytest.raises(SettingsError, match=message):
        Settings.load()


def test_no_topic_is_created_when_that_is_turned_off(settings):
    with pytest.raises(BrokerError, match=r"RUNFOLD_CREATE_TOPICS is off.*`runfold topics`"):
        asyncio.run(ensure_topics(changed(settings, create_topics=False), ["events"]))

    assert settings.topic("events") not in admin(settings, lambda client: client.list_topics())


def test_the_script_asks_for_what_the_json_lists_whatever_a_principal_is_called():
    principal = "User:CN=o'neil $(echo x), O=A;B"
    arguments, env = ["topics", "--worker", principal], {"RUNFOLD_KAFKA": "broker:9092"}
    script = CliRunner().invoke(app, [*arguments, "--shell"], env=env).stdout
    plan = json.loads(CliRunner().invoke(app, [*arguments, "--json"], env=env).stdout)
    show = "show() { printf '%s\\t' \"$@\"; echo; }\n" + re.sub(r"(?m)^kafka-", "show kafka-", script)

    ran = subprocess.run(["sh", "-c", show, "sh", "--command-config", "a b"], capture_output=True, text=True)

    commands = [line.split("\t") for line in ran.stdout.splitlines()]
    assert {tuple(words[1:5]) for words in commands} == {
        ("--bootstrap-server", "broker:9092", "--command-config", "a b")
    }
    for topic, words in zip(plan["topics"], commands, strict=False):
        assert {f"--topic={topic['name']}", *(f"--config={k}={v}" for k, v in topic["configs"].items())} <= set(words)
    for acl in plan["acls"]:
        wanted = {
            f"--allow-principal={principal}",
            f"--operation={acl['operation']}",
            f"--{acl['resource']}={acl['name']}",
        }
        [words] = [words for words in commands if wanted <= set(words)]
        assert ("--resource-pattern-type=prefixed" in words) == acl["is_prefix"]


@pytest.mark.parametrize(
    "arguments", [["--worker", "fold"], ["--worker", "User:a\nb"], ["--subscriber", "User:a"], ["--shell", "--apply"]]
)
def test_a_plan_that_makes_no_sense_is_refused(arguments):
    assert CliRunner().invoke(app, ["topics", *arguments]).exit_code == 2
