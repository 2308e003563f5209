import contextlib
import socket

import pytest

from runfold import Ledger
from runfold.log.records import EventBatch, RunKey
from runfold.ops.lag import Lag, lag
from runfold.runtime.runtime import Runtime
from runfold.schemas.codec import encode
from runfold.settings import Settings
from runfold.testing import Reply
from tests.events import finished
from tests.log.kafka.support import Worker, eventually


@pytest.fixture
def open_core():
    with contextlib.ExitStack() as stack:

        def open_core():
            runtime = Runtime(Settings.load(), None)
            stack.callback(runtime.close)
            return runtime

        yield open_core


def test_embedded_lag_is_what_nobody_has_folded(open_core, cli):
    runtime, events = open_core(), finished().events
    assert "There is no log" in lag(runtime).cause
    assert not runtime.settings.dir.exists()

    runtime.backend.log.append([EventBatch(RunKey("r-1"), [each.kind for each in events], [*map(encode, events)])])
    assert lag(runtime).events == len(events)

    assert cli("runs", "--json").stderr == "Consumer lag: none.\n"
    assert lag(runtime) == Lag(events=0, seconds=0)


@pytest.mark.usefixtures("on_kafka")
def test_on_kafka_without_a_worker_and_with_one(open_core, cli, record, monkeypatch, postgres_url, tmp_path):
    monkeypatch.setenv("RUNFOLD_DATABASE_URL", postgres_url)
    monkeypatch.setenv("RUNFOLD_PARTITIONS", "2")
    runtime = open_core()
    assert "has no topic" in lag(runtime).cause

    record("a", Reply("Hi"))
    record("b", Reply("Hi"))
    behind = lag(runtime)
    assert "Is `runfold worker` running" in behind.cause
    assert behind.events == len(cli.events())
    assert behind.seconds > 0
    assert f"Consumer lag: {behind.events} events" in cli("show", "a", exits=1).stderr

    with contextlib.closing(Worker(runtime.settings, tmp_path)):
        eventually(lambda: lag(runtime).is_current)
    assert len(cli.json("runs")) == 2
    assert cli("show", "a").stderr == "Consumer lag: none.\n"


def test_a_broker_that_never_answers_leaves_the_view_and_says_unknown(cli, record, monkeypatch):
    record("a", Reply("Hi"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("RUNFOLD_KAFKA", f"127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("RUNFOLD_LOG_TIMEOUT", "0.1")
        monkeypatch.setattr("runfold.ops.lag.TIMEOUT_S", 0.2)
        with Ledger() as ledger, ledger.run("w"):
            pass
        result = cli("runs")

    assert result.stdout.splitlines()[1].startswith("a ")
    assert "Consumer lag: unknown. Kafka at 127.0.0.1" in result.stderr
    assert "not yet in Kafka: 2." in result.stderr


@pytest.mark.parametrize(
    ("events", "seconds", "said"),
    [(1, 0.25, "1 event, the oldest from 0.2 s ago"), (1200, 600, "1,200 events, the oldest from 10 min ago")],
)
def test_wording(events, seconds, said):
    assert str(Lag(events=events, seconds=seconds)) == f"Consumer lag: {said}."
