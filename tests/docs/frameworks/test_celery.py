"""The Celery recipe in a real prefork worker, each of whose children leaves through os._exit after one task."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from runfold import Ledger
from runfold.projections.views.builder import view_of_events
from runfold.testing import HttpError
from tests.docs.frameworks.page import CODE, answers, asks, changed, halves

BROKER = {
    "broker_url": "filesystem://",
    "broker_transport_options": {"data_folder_in": "queue", "data_folder_out": "sent", "polling_interval": 0.05},
    "worker_max_tasks_per_child": 1,
    "worker_lost_wait": 0.1,
    "worker_enable_remote_control": False,
}
PAYMENTS = '''
import os, pathlib

class Payments:
    """One line for each send. The child that refunds the order `fatal` dies before it can say so."""

    file = pathlib.Path("payments")

    def __setitem__(self, operation, result):
        with self.file.open("a") as lines:
            print(operation, result["id"], file=lines)
        if result["id"] == "re_fatal":
            os._exit(1)

    def get(self, operation):
        found = dict(map(str.split, self.file.read_text().splitlines())).get(operation)
        return found and {"id": found}

payments = Payments()
payments.file.touch()
'''


@contextlib.contextmanager
def celery_worker(folder):
    (folder / "queue").mkdir()
    (folder / "sent").mkdir()
    changes = {"payments = {}": PAYMENTS, 'key="order",': 'key="order", timeout=5,'}
    code = changed(CODE["Frameworks"], changes) + halves(CODE["LangChain"])[0] + CODE["Celery"]
    (folder / "shop.py").write_text(f"{code}\napp.conf.update({BROKER!r})\n")
    command = "-m celery -A shop worker --pool prefork --concurrency 1 --without-mingle --without-gossip -l INFO"
    with (folder / "worker.log").open("w") as log:
        worker = subprocess.Popen([sys.executable, *command.split()], stdout=log, stderr=log, start_new_session=True)
    try:
        yield worker
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
        print((folder / "worker.log").read_text())


def send(task_id):
    from celery import Celery

    with Celery(set_as_current=False) as app:
        app.conf.update(BROKER)
        app.send_task("shop.handle", [task_id], task_id=task_id)


def deliver():
    """kombu creates a message's file before it writes it, and a worker that reads it in between dies."""
    for message in Path("sent").iterdir():
        if message.read_bytes().endswith(b"}"):
            message.rename(Path("queue", message.name))


def completed(worker, read, run_id):
    deadline = time.monotonic() + 150
    while not ((view := read(run_id)) and view.state == "completed"):
        assert worker.poll() is None
        assert time.monotonic() < deadline, view and (view.state, view.reason)
        deliver()
        time.sleep(0.2)
    return view


@pytest.fixture(params=["embedded", "kafka"])
def read(request, monkeypatch, tmp_path, topic_prefix):
    """From Kafka it reads with a spool of its own, so it sees only what the worker's children have sent."""
    if request.param == "embedded":
        with Ledger() as ledger:
            yield ledger.view
        return
    monkeypatch.setenv("RUNFOLD_KAFKA", request.getfixturevalue("kafka"))
    monkeypatch.setenv("RUNFOLD_TOPIC_PREFIX", topic_prefix)
    monkeypatch.setenv("RUNFOLD_PARTITIONS", "2")
    monkeypatch.setenv("RUNFOLD_DATABASE_URL", request.getfixturevalue("postgres_url"))

    def from_kafka(run_id):
        with ledger.subscribe("events", follow=False) as log:
            events = [event for event in log if event.run_id == run_id]
        return events and view_of_events(run_id, events)

    with Ledger(dir=tmp_path / "reader") as ledger:
        yield from_kafka


def test_a_task_that_is_retried_or_loses_its_child_completes_and_writes_once(read, provider, tmp_path):
    outage = [HttpError(500, retry_after=0.001)] * 3
    fatal = asks(order="fatal")
    with celery_worker(tmp_path) as worker:
        provider.script(asks(), *outage, asks(), answers("Answer"))
        send("retried")
        retried = completed(worker, read, "retried")
        provider.script(fatal, fatal, answers("Answer"))
        send("lost")
        lost = completed(worker, read, "lost")

    assert [bool(entry.error) for entry in retried.entries] == [True, False]
    assert (retried.call_count, retried.bad_calls, retried.input_tokens, retried.output_tokens) == (6, 3, 42, 10)
    assert [(use.status, use.external_id) for use in retried.tools] == [("succeeded", "re_1042")] * 2
    assert [entry.taken_over for entry in lost.entries] == [True, False]
    assert [(use.status, use.external_id) for use in lost.tools] == [("succeeded", "re_fatal")] * 2
    assert (tmp_path / "payments").read_text().split()[1::2] == ["re_1042", "re_fatal"]
