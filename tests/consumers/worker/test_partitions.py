"""The SQL position against a topic that has changed, and a fetcher that cannot be trusted."""

import asyncio
import contextlib

import psycopg
import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import RecordsToDelete

from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.consumers.pipeline import Pipeline
from runfold.consumers.worker.partitions import PartitionConsumer
from runfold.consumers.worker.publisher import PartitionProducer
from runfold.log.kafka.clients import broker_call
from runfold.log.kafka.errors import BrokerError
from runfold.log.kafka.loop import log_stray_error
from runfold.log.kafka.reader import TopicReader, reading
from runfold.log.kafka.topics import ensure_topics
from runfold.projections.store.database import Database
from runfold.projections.store.writer import Store
from runfold.schemas.codec import encode
from tests.events import Story, records_of
from tests.forked import new_interpreter
from tests.log.kafka.support import (
    admin,
    changed,
    consume,
    eventually,
    finish,
    finished,
    produce,
    python,
    reaches,
    snapshots,
)


@pytest.fixture
def settings(settings):
    return changed(settings, partitions=1)


@pytest.fixture
def ledger(settings):
    with Ledger(settings) as ledger:
        yield ledger


@pytest.fixture
def store(settings):
    with contextlib.closing(Database(settings.projections_url)) as database:
        yield Store(database)


def test_a_dropped_batch_is_fetched_again_and_never_skipped(settings, store):
    produce(settings, finished().events)
    records, seeks = consume(settings, "events"), []

    async def fold(*batches):
        async with reading(settings, "events") as reader:
            consumer = PartitionConsumer(settings, store, reader, lambda *place: seeks.append(place))
            consumer.assign([0])
            for batch in batches:
                await consumer.fold(0, batch)
        return store.positions(settings.topic("events"))[0]

    assert asyncio.run(fold(records[:2], records[4:])) == 2
    assert seeks == [(0, 2)]
    assert asyncio.run(fold(records[1:4], records[4:])) == len(records)


@pytest.mark.parametrize("later_runs", [1, 3], ids=["shorter", "longer"])
def test_a_recreated_topic_is_folded_from_its_start(settings, ledger, later_runs, caplog):
    produce(settings, finished("old-1").events + finished("old-2").events)
    with folding(settings):
        reaches(ledger, "old-2", "completed")
    admin(settings, lambda client: client.delete_topics([settings.topic("events")]))
    eventually(lambda: settings.topic("events") not in admin(settings, lambda client: client.list_topics()))
    produce(settings, [event for number in range(later_runs) for event in finished(f"new-{number}").events])

    with folding(settings):
        reaches(ledger, "new-0", "completed")

    assert ledger.view("old-1").state == "completed"
    assert "is not as it was" in caplog.text


def test_a_recreated_topic_that_outgrew_a_running_worker_is_folded_from_its_start(settings, store, ledger, monkeypatch):
    monkeypatch.setattr("runfold.consumers.worker.partitions.VERIFY_EVERY_S", 0)
    produce(settings, finished("old").events)
    old, seeks = consume(settings, "events"), []

    def recreate():
        admin(settings, lambda client: client.delete_topics([settings.topic("events")]))
        eventually(lambda: settings.topic("events") not in admin(settings, lambda client: client.list_topics()))
        produce(settings, finished("new-1").events + finished("new-2").events)
        return consume(settings, "events")

    async def follow():
        async with reading(settings, "events") as reader:
            consumer = PartitionConsumer(settings, store, reader, lambda *place: seeks.append(place))
            consumer.assign([0])
            await consumer.fold(0, old)
            new = await asyncio.to_thread(recreate)
            await consumer.fold(0, new[len(old) :])
            assert (ledger.view("new-1"), ledger.view("new-2").state) == (None, "completed")
            tending = asyncio.create_task(consumer.maintain())
            await asyncio.to_thread(eventually, lambda: seeks)
            await consumer.fold(0, new)
            tending.cancel()

    asyncio.run(follow())

    assert (seeks[0], ledger.view("new-1").state) == ((0, 0), "completed")


def test_a_run_whose_start_retention_took_does_not_complete(settings, ledger, caplog):
    produce(settings, finished("cut").events + finished("whole").events)
    place = TopicPartition(settings.topic("events"), 0)
    admin(settings, lambda client: client.delete_records({place: RecordsToDelete(3)}))

    with folding(settings):
        reaches(ledger, "whole", "completed")

    assert ledger.view("cut").state in ("in_progress", "incomplete")
    assert caplog.text.count("Offsets 0 to 2") == 1


def test_transaction_markers_and_aborted_records_are_passed_over(settings, ledger):
    async def write(story, *, commits):
        async with AIOKafkaProducer(
            bootstrap_servers=settings.kafka, transactional_id=settings.topic_prefix
        ) as producer:
            await producer.begin_transaction()
            for event in story.events:
                await producer.send_and_wait(settings.topic("events"), encode(event), story.run_id.encode())
            await (producer.commit_transaction() if commits else producer.abort_transaction())

    silent = Story("silent")
    silent.enter(expire_after_ms=1000)
    with folding(settings):
        for story in (finished("first"), finished("aborted"), silent):
            asyncio.run(write(story, commits=story.run_id != "aborted"))

        assert reaches(ledger, "silent", "incomplete").reason == "expired"
    assert (ledger.view("first").state, ledger.view("aborted")) == ("completed", None)


@pytest.mark.parametrize("in_copy", [True, False], ids=["active", "idle"])
def test_a_rival_that_froze_inside_a_write_loses_the_partition(settings, postgres_url, monkeypatch, caplog, in_copy):
    monkeypatch.setattr("runfold.consumers.worker.partitions.FROZEN_AFTER_S", 1)
    settings = changed(settings, database_url=postgres_url)
    produce(settings, finished().events)
    with Ledger(settings) as ledger, contextlib.closing(psycopg.connect(postgres_url)) as rival:
        assert ledger.view("r-1") is None
        rival.execute("INSERT INTO runfold_positions VALUES (%s, 0, 1, 0)", [settings.topic("events")])
        if in_copy:
            rival.pgconn.exec_(b"COPY runfold_increments FROM STDIN")

        with folding(settings):
            reaches(ledger, "r-1", "completed")
            eventually(lambda: "had frozen inside a write" in caplog.text)


def test_a_stale_publisher_cannot_leave_an_older_snapshot_last(settings, store):
    pipeline, records = Pipeline(store, settings.topic("events"), publishes=True), records_of(finished().events)

    class Frozen(PartitionProducer):
        """Between reading the outbox and sending it, the run finishes and a successor publishes that."""

        async def _send(self, producer, messages):
            pipeline.fold(0, records, start=0)
            successor = PartitionProducer(settings, store, 0)
            assert await successor.publish()
            await successor.close()
            await super()._send(producer, messages)

    async def race():
        asyncio.get_running_loop().set_exception_handler(log_stray_error)
        await ensure_topics(settings, ["runs"])
        stale = Frozen(settings, store, 0)
        with pytest.raises(BrokerError, match="fenced"):
            await stale.publish()
        assert not await stale.publish()

    pipeline.fold(0, records[:1], start=0)
    asyncio.run(race())

    eventually(lambda: snapshots(settings, "r-1"))
    assert [each.state for each in snapshots(settings, "r-1")] == ["in_progress", "completed"]


@pytest.mark.parametrize(("fate", "cause"), [("open", "cannot be read"), ("aborted", "was not committed")])
def test_snapshots_stay_in_the_outbox_if_an_acknowledged_commit_has_no_effect(settings, store, fate, cause):
    """As when the broker drops a commit marker: the transaction stays open, until an abort takes it along."""
    Pipeline(store, settings.topic("events"), publishes=True).fold(0, records_of(finished().events), start=0)

    async def publish_twice():
        asyncio.get_running_loop().set_exception_handler(log_stray_error)
        await ensure_topics(settings, ["runs"])
        outlet = PartitionProducer(settings, store, 0)
        with pytest.MonkeyPatch.context() as patch:

            async def only_acknowledge(producer):
                if fate == "aborted":
                    await producer.abort_transaction()
                else:
                    patch.setattr(
                        "runfold.log.kafka.reader.broker_call", lambda settings: broker_call(settings, timeout)
                    )

            async def first(reader, *place, read=TopicReader.first):
                nonlocal timeout
                timeout = 0.5
                return await read(reader, *place)

            timeout = None
            patch.setattr(AIOKafkaProducer, "commit_transaction", only_acknowledge)
            patch.setattr(TopicReader, "first", first)
            with pytest.raises(BrokerError, match=cause):
                await outlet.publish()
        assert await outlet.publish()
        assert not await outlet.publish()
        await outlet.close()

    asyncio.run(publish_twice())

    assert [each.state for each in snapshots(settings, "r-1")] == ["completed"]


def test_inline_folding_needs_no_faust(settings):
    code = """
import sys
sys.modules["faust"] = None
import runfold
from runfold.consumers.inline import folding
from runfold.consumers.worker.app import run_worker
with runfold.Ledger() as ledger, folding(ledger.settings):
    with ledger.run("refunds", run_id="r-1") as run:
        run.verdict("accepted")
    print(ledger.wait("r-1").state)
try:
    run_worker(ledger.settings)
except runfold.RunfoldError as error:
    print(error)
"""
    expected = "completed\nA worker needs faust-streaming: install runfold[server].\n"

    assert finish(python(settings, code, start=new_interpreter)) == (expected, "")


def test_a_partition_that_waits_its_turn_in_a_backlog_is_not_stalled(settings, store, monkeypatch):
    produce(settings, finished().events)
    records = consume(settings, "events")

    async def stalled_for(batch_records):
        monkeypatch.setattr("runfold.consumers.worker.partitions.BATCH_RECORDS", batch_records)
        async with reading(settings, "events") as reader:
            consumer = PartitionConsumer(settings, store, reader, lambda *place: None)
            consumer.assign([0])
            await consumer.fold_all({0: records})
            consumer._note_lag(1, position=0, lag=5)
            return consumer.stalled_for()

    assert asyncio.run(stalled_for(len(records))) == 0
    assert asyncio.run(stalled_for(1000)) > 0
