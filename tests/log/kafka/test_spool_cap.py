"""A full spool, and `runfold relay`."""

import json
import random
import signal
import socket

import pytest

from infra.process import free_port
from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.log.local.spool import Acknowledgement, Spool, SpoolFullError
from runfold.log.records import EventBatch, LogError, RunKey
from tests.forked import COMMAND
from tests.log.kafka.support import accept, changed, consume, eventually, finish, health, metrics, python, reaches


@pytest.fixture
def unreachable(settings):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield changed(settings, kafka=f"127.0.0.1:{held.getsockname()[1]}", log_timeout=0.05, spool_max_mb=0.5)


def fill(ledger):
    rng = random.Random(0)
    with ledger.run("refunds", run_id="filler") as run:
        while not ledger.flush(0.01).lost:
            run.verdict("accepted", rng.randbytes(10_000).hex())


def test_past_the_cap_loss_is_counted_and_no_run_that_lost_an_event_completes(settings, unreachable, caplog):
    with Ledger(unreachable) as ledger:
        for run_id in ("whole", "rejected-later", "entered-again"):
            accept(ledger, run_id)
        fill(ledger)
        lost = eventually(lambda: (left := ledger.flush(0.05)) and not left.buffered and left.lost)
        with pytest.raises(LogError, match="is full"):
            ledger.verdict("rejected-later", "rejected")
        accept(ledger, "entered-again")
        accept(ledger, "all-lost")
        eventually(lambda: ledger.flush(0.05).lost == lost + 7)
    assert caplog.text.count("Events are being lost") == 1
    assert "RUNFOLD_SPOOL_MAX_MB is 0.5" in caplog.text

    out, err = finish(python(settings, COMMAND, "relay", "--json"))

    drained = json.loads(out)
    assert (drained["sent"], drained["waiting"], drained["lost"]) == (len(consume(settings, "events")), 0, lost + 7)
    assert "show a gap" in err
    with Ledger(settings) as ledger, folding(settings):
        reaches(ledger, "whole", "completed")
        for run_id in ("rejected-later", "entered-again", "all-lost"):
            assert ledger.wait(run_id, 60).reason == "events_missing"
        assert ledger.wait("filler", 60).state == "in_progress"
        accept(ledger, "afterwards", consequential=True)


def test_an_entry_that_was_dropped_before_anyone_waited_is_not_reported_durable(settings, monkeypatch):
    """Kafka is up, and the spool has drained by the time of the wait. Only the count can tell."""
    with Ledger(changed(settings, log_timeout=60)) as ledger:
        runtime = ledger._runtime
        spool, make_durable = runtime.backend.log, runtime.make_durable

        def late(what):
            runtime.writer.commit(60)
            monkeypatch.undo()
            make_durable(what)

        def full(batches, synced):
            raise SpoolFullError("The spool is full.")

        monkeypatch.setattr(spool, "append", full)
        monkeypatch.setattr(runtime, "make_durable", late)
        with pytest.raises(LogError, match="spool is full"):
            accept(ledger, "dropped", consequential=True)
        accept(ledger, "next", consequential=True)


def test_the_file_stays_near_the_cap_however_many_runs_lose_events(tmp_path):
    spool = Spool(tmp_path / "spool.db", 0.5)
    spool.append([EventBatch(RunKey("known"), ["entry_opened"], [b"0"])])
    for step in range(600):
        batches = [EventBatch(RunKey(f"run-{step}-{n}", "refunds"), ["entry_opened"], [b"0"]) for n in range(20)]
        try:
            spool.append(batches)
        except SpoolFullError:
            spool.drop(batches)
    end = spool.end()
    for _ in range(2):
        spool.drop([EventBatch(RunKey("known"), ["verdict"], [b"1"])])

    assert [record.key for record in spool.read(end)] == [b"known"]
    assert spool.depth().lost > 5000
    spool.acknowledge(spool.read(0), Acknowledgement(1, {0: 1}))
    assert spool.append(batches) == end + 21
    spool.file.close()
    assert 0.45 < spool.file.path.stat().st_size / 2**20 < 0.55


def test_a_relay_says_what_it_could_not_send_and_why(unreachable):
    assert "There is no spool" in finish(python(unreachable, COMMAND, "relay"), 1)[1]
    with Ledger(unreachable) as ledger:
        accept(ledger, "r-1")

    out, err = finish(python(unreachable, COMMAND, "relay", "--timeout", "0.5"), 1)

    assert "Waiting: 3." in out
    assert unreachable.kafka in err
    assert err.count("\n") == 1


def test_a_following_relay_is_unhealthy_only_while_it_cannot_send(settings, unreachable):
    ports = free_port(), free_port()
    blind = python(changed(unreachable, metrics_address=str(ports[0])), COMMAND, "relay", "--follow")
    try:
        with Ledger(unreachable) as ledger:
            accept(ledger, "r-1")
        eventually(lambda: unreachable.kafka in str(health(ports[0])))
        assert metrics(ports[0])["runfold_spool_events"] == 3
        assert metrics(ports[0])["runfold_healthy"] == 0
        relay = python(changed(settings, metrics_address=str(ports[1])), COMMAND, "relay", "--follow")
        try:
            eventually(lambda: metrics(ports[1]).get("runfold_spool_sent_events_total") == 3)
            assert health(ports[1]) == (200, [])
        finally:
            relay.send_signal(signal.SIGTERM)
            finish(relay)
    finally:
        blind.send_signal(signal.SIGTERM)
        finish(blind)
