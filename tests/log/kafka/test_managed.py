"""What managed services refuse, played by a proxy in front of a real broker."""

import asyncio
import collections
import json

import pytest
from typer.testing import CliRunner

from infra.refusing_proxy import RefusingProxy
from runfold import Ledger
from runfold.cli.app import app
from runfold.cli.checks.kafka import check_kafka, check_topic
from runfold.consumers.inline import folding
from runfold.consumers.worker.publisher import PartitionProducer
from runfold.log.kafka import compression
from runfold.log.kafka.clients import administering
from runfold.log.kafka.errors import BrokerError
from runfold.log.kafka.inspection import Topic, configs_of
from runfold.log.kafka.topics import ensure_topics, planned
from runfold.log.kafka.webhooks import Appender
from runfold.projections.store.outbox import OutboxMessage
from runfold.schemas.decoding import Decoder
from runfold.settings import Settings
from tests.log.kafka.support import changed, consume, eventually

ARN = "arn:aws:kafka:eu-west-1:123456789012:cluster/main/0b1c-7"
LONG = "It compresses well. " * 40


@pytest.fixture
def proxy(kafka, monkeypatch):
    monkeypatch.setattr(compression, "_refused", set())
    with RefusingProxy(kafka).running() as proxy:
        yield proxy


@pytest.fixture
def managed(settings, proxy):
    return changed(settings, kafka=proxy.bootstrap, partitions=1)


@pytest.mark.parametrize(
    ("codecs", "suffix", "used"), [({"zstd": 76}, "", "gzip"), ({"zstd": 43, "gzip": 43}, ".events", "none")]
)
def test_events_arrive_once_and_in_order_in_a_compression_that_is_taken(
    settings, managed, proxy, caplog, codecs, suffix, used
):
    proxy.codecs, proxy.suffix = codecs, suffix
    with Ledger(managed) as ledger:
        with ledger.run("refunds", run_id="r-1", consequential=True) as run:
            for number in range(20):
                with ledger.span(f"step-{number}", input=LONG):
                    pass
            run.verdict("accepted")
        with folding(settings):
            assert ledger.wait("r-1", 60).state == "completed"

    streams = collections.defaultdict(list)
    for event in (Decoder().event(each.value) for each in consume(settings, "events")):
        streams[event.stream_id].append(event.seq)
    assert [each for each in streams.values() if each != list(range(len(each)))] == []
    assert sum(map(len, streams.values())) == 43
    assert (settings.topic("events"), used) in proxy.passed
    assert not [each for each in caplog.records if each.levelname != "INFO"]


class Outbox:
    """One row, as the store would give it."""

    def __init__(self, values):
        self.messages = [OutboxMessage("runs", b"r-1", value, []) for value in values]

    def unpublished(self, source, partition, limit):
        return self.messages and (1, self.messages)

    def published(self, source, partition, row):
        self.messages = []


def test_controls_webhooks_and_snapshots_each_fall_back_at_the_first_try(settings, managed, proxy):
    proxy.codecs, proxy.suffix = {"zstd": 76}, (".control", ".webhooks", ".runs")
    values = [f"{number} {LONG}".encode() for number in range(3)]

    async def deliver():
        appender = Appender(managed, "webhooks")
        for value in values:
            await appender.append(b"key", value, [])
        await appender.close()

    async def publish():
        producer = PartitionProducer(managed, Outbox(values), 0)
        assert await producer.publish()
        await producer.close()

    with Ledger(managed) as ledger:
        ledger.quarantine.allow("response.progress", actor="ann", reason=LONG[:400])
        assert [each.type for each in ledger.quarantine.allowances()] == ["response.progress"]
    for role, send in (("webhooks", deliver), ("runs", publish)):
        compression._refused.clear()
        asyncio.run(send())
        assert [each.value for each in consume(settings, role)] == values
    assert proxy.passed >= {(settings.topic(role), "gzip") for role in ("control", "webhooks", "runs")}


def test_a_refusal_of_plain_batches_is_an_outage_that_loses_nothing(settings, managed, proxy):
    proxy.codecs = dict.fromkeys(("zstd", "gzip", "none"), 43)
    with Ledger(changed(managed, kafka_compression="none")) as ledger:
        with ledger.run("refunds", run_id="r-1") as run:
            run.verdict("accepted")
        eventually(lambda: "UnsupportedForMessageFormat" in (ledger.flush(0.1).cause or ""))
        proxy.codecs = {}
        assert not ledger.flush(60)

    assert len(consume(settings, "events")) == 3
    assert {codec for _, codec in proxy.passed} == {"none"}


def test_topics_lack_only_the_refused_settings_and_the_doctor_says_what_that_costs(settings, managed, proxy, caplog):
    proxy.topic_settings = {"min.insync.replicas", "max.compaction.lag.ms"}
    runs, events = settings.topic("runs"), settings.topic("events")

    def findings():
        return [(each.subject, each.detail) for each in check_kafka(managed, None, []) if each.status != "ok"]

    async def configs():
        async with administering(settings) as admin:
            return await configs_of(admin, [runs, events])

    foreseen = findings()
    asyncio.run(ensure_topics(managed, ["events"]))

    assert len(caplog.messages) == 2
    assert {("topics", each) for each in caplog.messages} <= set(foreseen)
    assert f"refuses max.compaction.lag.ms for {runs}. Without it, a forgotten" in caplog.text
    made = eventually(lambda: len(found := asyncio.run(configs())) == 2 and found)
    assert (made[runs]["cleanup.policy"], made[events]["retention.ms"]) == ("compact", str(30 * 86_400_000))
    assert "max.compaction.lag.ms is unset or above 7 days, so a forgotten" in dict(findings())[runs]


def test_no_topic_is_created_without_its_cleanup_policy(managed, proxy):
    proxy.topic_settings = {"cleanup.policy"}

    with pytest.raises(BrokerError, match="will not create it: A setting is not allowed"):
        asyncio.run(ensure_topics(managed, ["control"]))


def test_the_doctor_names_a_setting_that_the_broker_withholds():
    settings = Settings.load()
    configs = planned(settings, "events", 3).topic_configs
    del configs["min.insync.replicas"]

    [finding] = check_topic(settings, "events", Topic(6, 3, 3, [], frozenset(), configs), 3)

    assert finding.status == "warning"
    assert "Without min.insync.replicas, the broker's default decides" in finding.detail


def test_each_iam_policy_allows_what_the_roles_acls_do():
    printed = json.loads(CliRunner().invoke(app, ["topics", "--iam", ARN, "--subscriber-group", "billing"]).stdout)
    allowed = {
        role: {
            (action.removeprefix("kafka-cluster:"), arn.removeprefix("arn:aws:kafka:eu-west-1:123456789012:"))
            for statement in policy["Statement"]
            for action in statement["Action"]
            for arn in statement["Resource"]
        }
        for role, policy in printed.items()
    }

    def on(actions, kind, *names):
        return {(action, f"{kind}/main/0b1c-7{name}") for action in actions.split() for name in names}

    assert allowed["application"] == (
        on("Connect WriteDataIdempotently", "cluster", "")
        | on("DescribeTopic ReadData", "topic", "/runfold.control", "/runfold.schemas")
        | on("DescribeTopic WriteData", "topic", "/runfold.events", "/runfold.schemas")
    )
    ids = "/runfold.workers.runfold.events.*"
    assert allowed["worker"] > on("DescribeTransactionalId AlterTransactionalId", "transactional-id", ids)
    assert allowed["subscriber"] > on("DescribeGroup AlterGroup", "group", "/billing")
    assert not [action for action, _ in allowed["subscriber"] if "Write" in action]
    assert allowed["server"] > on("WriteData", "topic", "/runfold.control")
    assert allowed["operator"] > on("DescribeTopicDynamicConfiguration", "topic", "/runfold.runs")
    assert allowed["administrator"] > on("CreateTopic", "topic", "/runfold.runs")


@pytest.mark.parametrize("arguments", [["--iam", "main"], ["--iam", ARN, "--apply"], ["--iam", f"{ARN}/*"]])
def test_a_policy_needs_one_clusters_arn(arguments):
    assert CliRunner().invoke(app, ["topics", *arguments]).exit_code == 2
