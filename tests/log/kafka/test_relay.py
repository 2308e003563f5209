"""The spool's way into Kafka, through outages, refusals, exits and forks."""

import logging
import random
import signal
import socket
import time
from collections import Counter

import pytest
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from runfold import Ledger
from runfold.log.local.spool import Spool
from runfold.log.records import EventBatch, LogError, RunKey
from runfold.schemas.decoding import Decoder
from tests.forked import new_interpreter
from tests.log.kafka.support import accept, admin, changed, consume, eventually, finish, python

ACCEPTED = ["entry_opened", "verdict", "entry_closed"]


def kinds(settings, run_id):
    return [Decoder().event(record.value).kind for record in consume(settings, "events", run_id)]


def spool_of(settings):
    return Spool(settings.dir / f"spool-{settings.topic_prefix}.db")


@pytest.fixture
def unreachable(settings):
    """The same spool, with the address of a port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield changed(settings, kafka=f"127.0.0.1:{held.getsockname()[1]}", log_timeout=0.2)


def test_an_outage_is_reported_once_and_the_next_ledger_drains_the_spool(settings, unreachable, caplog):
    with Ledger(unreachable) as ledger:
        accept(ledger, "r-1")
        eventually(lambda: "cannot be used" in ledger.flush(0.1).cause)
        remaining = ledger.flush(1)
        [warning] = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]

    assert remaining.spooled == 3
    assert unreachable.kafka in remaining.cause
    assert "Events wait in" in warning

    finish(python(settings, "import runfold; runfold.Ledger()", start=new_interpreter))

    assert kinds(settings, "r-1") == ACCEPTED
    assert spool_of(settings).read(0) == []


def test_a_consequential_run_does_not_start_in_an_outage(unreachable):
    with Ledger(unreachable) as ledger, pytest.raises(LogError, match="Kafka at"):
        accept(ledger, "r-1", consequential=True)


def test_events_linger_in_the_spool_until_somebody_waits_for_them(settings):
    with Ledger(changed(settings, kafka_linger=10)) as ledger:
        accept(ledger, "r-1")
        assert not ledger.flush()
        accept(ledger, "r-2")
        time.sleep(0.2)
        assert len(spool_of(settings).backlog()) == len(ACCEPTED)
        assert not ledger.flush(5)
    assert kinds(settings, "r-2") == ACCEPTED


def test_a_relay_that_lingers_leaves_the_spool_to_others(settings, monkeypatch):
    acknowledge, late = Spool.acknowledge, []

    def after_another_append(spool, records, receipt):
        if not late:
            late.append(spool.append([EventBatch(RunKey("r-1"), [records[-1].kind], [records[-1].value])]))
        acknowledge(spool, records, receipt)

    monkeypatch.setattr(Spool, "acknowledge", after_another_append)
    monkeypatch.setattr("runfold.log.local.spool.LEASE_S", 600)
    with Ledger(changed(settings, kafka_linger=10)) as ledger:
        accept(ledger, "r-1")
        spool = spool_of(settings)
        eventually(lambda: spool.backlog().start and spool.claim("another") is not None)
        spool.release("another")


def test_a_backlog_of_several_rounds_does_not_linger(settings, unreachable, monkeypatch):
    monkeypatch.setattr("runfold.log.kafka.relay._ROUND_RECORDS", 1)
    with Ledger(unreachable) as ledger:
        for number in range(20):
            accept(ledger, f"r-{number}")
    with Ledger(changed(settings, kafka_linger=10)) as ledger:
        accept(ledger, "last")
        eventually(lambda: not spool_of(settings).backlog())


def test_a_killed_relays_lease_is_taken_over(settings, unreachable):
    with Ledger(unreachable) as ledger:
        accept(ledger, "r-1")
    assert spool_of(settings).claim("killed") == 0

    with Ledger(settings) as ledger:
        assert not ledger.flush(60)

    assert kinds(settings, "r-1") == ACCEPTED


def test_processes_on_one_spool_deliver_every_event_in_order(settings):
    code = """
import sys, runfold
with runfold.Ledger() as ledger:
    for number in range(30):
        with ledger.run("refunds", run_id=f"{sys.argv[1]}-{number}") as run:
            run.verdict("accepted")
        assert not ledger.flush()
"""
    with Ledger(settings) as ledger:
        ledger.runs()  # Creating the tables could take longer than a run waits for them, and it would say so.
    for process in [python(settings, code, name) for name in "abc"]:
        assert finish(process) == ("", "")

    seen = {}
    for record in consume(settings, "events"):
        seen.setdefault(record.key, {})[record.value] = Decoder().event(record.value).kind
    # A process that exits while it sends the others' events leaves those to be sent again, so repeats are allowed.
    assert [list(kinds.values()) for kinds in seen.values()] == [ACCEPTED] * 90


def test_parent_and_children_all_deliver_after_a_fork(settings):
    code = """
import gc, os, sys, runfold
ledger = runfold.Ledger()
def accept(run_id):
    with ledger.run("refunds", run_id=run_id) as run:
        run.verdict("accepted")
for number in range(3):
    accept(f"parent-{number}")  # The first fork comes while the relay is starting.
    if not (child := os.fork()):
        gc.collect()
        accept(f"child-{number}")
        sys.exit(bool(ledger.flush()))
    assert os.waitpid(child, 0)[1] == 0
    accept(f"later-{number}")
    assert not ledger.flush()
"""
    quiet = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)"
    _, err = finish(python(settings, quiet + code, start=new_interpreter))

    assert err == ""
    assert Counter(record.key.decode() for record in consume(settings, "events")) == {
        f"{who}-{number}": 3 for who in ("parent", "child", "later") for number in range(3)
    }


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("os.kill(os.getpid(), 15); time.sleep(60)", -signal.SIGTERM)])
def test_buffered_events_reach_kafka_when_the_process_ends(settings, ending, status):
    code = "import os, time, runfold; run = runfold.Ledger().run('w', run_id='r-1'); run.__enter__(); run.label(a=1);"
    by_name = changed(settings, kafka=settings.kafka.replace("127.0.0.1", "localhost"))  # Resolved while exiting.

    _, err = finish(python(by_name, code + ending, start=new_interpreter), status)

    assert err == ""
    assert len(kinds(settings, "r-1")) == 3


def test_a_refused_record_is_set_aside_and_sent_once_the_limit_is_raised(settings, caplog):
    topic = settings.topic("events")
    admin(settings, lambda client: client.create_topics([NewTopic(topic, 1, 1, None, {"max.message.bytes": "5000"})]))
    with Ledger(settings) as ledger:
        with ledger.run("refunds", run_id="large") as run:
            run.verdict("accepted", random.Random(3).randbytes(20_000).hex())
        remaining = ledger.flush()
        accept(ledger, "small", consequential=True)

    assert remaining.spooled == 1
    assert "max.message.bytes" in remaining.cause
    assert "run large will show a gap" in caplog.text
    assert (kinds(settings, "large"), kinds(settings, "small")) == (["entry_opened", "entry_closed"], ACCEPTED)

    raised = ConfigResource(ConfigResourceType.TOPIC, topic, {"max.message.bytes": "1000000"})
    admin(settings, lambda client: client.alter_configs([raised]))

    def resent():
        with Ledger(settings) as ledger:
            accept(ledger, "next")
        return "verdict" in kinds(settings, "large")

    eventually(resent)
    assert spool_of(settings).next_refused(0) is None


def test_the_log_can_be_read_from_its_start_or_followed(settings):
    with Ledger(settings) as ledger:
        backend = ledger._runtime.backend
        assert list(backend.read(from_start=True, follow=False)) == []
        accept(ledger, "r-1")
        ledger.flush()
        following, decoder = backend.read(from_start=True, follow=True), backend.decoder()

        assert [decoder.event(each.value).kind for each in backend.read(from_start=True, follow=False)] == ACCEPTED
        assert list(backend.read(from_start=False, follow=False)) == []
        assert [next(following).key for _ in ACCEPTED] == [b"r-1"] * 3
        accept(ledger, "r-2")
        assert [next(following).key for _ in ACCEPTED] == [b"r-2"] * 3
    assert list(following) == []


def test_aiokafka_is_not_imported_until_there_is_something_to_send(settings):
    code = "import sys, runfold; runfold.Ledger().close(); assert 'aiokafka' not in sys.modules"
    finish(python(settings, code, start=new_interpreter))
