"""Fork, exit, signals, and several processes on one folder."""

import signal
import subprocess
import textwrap
import time

import pytest

from runfold.testing import Reply
from tests.forked import Forked, new_interpreter
from tests.log.kafka import support
from tests.sdks import logged

PRELUDE = """
import os, signal, sys, time
import runfold.log.writer
from runfold import Ledger

runfold.log.writer.GROUP_S = 3600  # Only leaving a run, exit and SIGTERM commit.
ledger = Ledger()
client = ledger.http_client(base_url=sys.argv[1])

def call(text):
    client.post("/v1/responses", json={"input": text, "stream": True})
"""


@pytest.fixture
def start(provider):
    provider.responder = lambda request: Reply(list(request.json["input"]))
    started = []

    def start(code, *arguments, by=Forked):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(by(PRELUDE + textwrap.dedent(code), provider.url, *arguments, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    assert support.finish(process, status)[1] == ""


@pytest.mark.cold_start
def test_exit_commits_what_is_buffered(ledger, start):
    finish(start('ledger.run("w", run_id="r").__enter__(); call("buffered")', by=new_interpreter))
    view = ledger.wait("r")
    assert (view.state, view.calls[0].state, view.calls[0].text) == ("failed", "completed", "buffered")


INSIDE_A_RUN = """
with ledger.run("w", run_id="r"):
    call("buffered")
    if sys.argv[2:]:
        ledger.flush()
    print(flush=True)
    time.sleep(100)
"""


def test_sigterm_commits_what_is_buffered_and_still_ends_the_process(ledger, start):
    process = start(INSIDE_A_RUN)
    process.stdout.readline()
    assert ledger.view("r") is None
    process.terminate()
    finish(process, -signal.SIGTERM)
    view = ledger.wait("r")
    assert (view.state, view.entries[0].error.type, view.calls[0].text) == ("failed", "Terminated", "buffered")


def test_the_applications_own_sigterm_handler_is_left_in_charge(ledger, start):
    process = start("signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))" + INSIDE_A_RUN)
    process.stdout.readline()
    process.terminate()
    finish(process, 3)
    assert ledger.wait("r").calls[0].text == "buffered"


def test_a_run_whose_writer_was_killed_expires(ledger, start, monkeypatch):
    monkeypatch.setenv("RUNFOLD_EXPIRE_AFTER", "0.3")
    process = start(INSIDE_A_RUN, "flush")
    process.stdout.readline()
    process.kill()
    process.wait()
    while (view := ledger.view("r")).state == "in_progress":
        time.sleep(0.05)
    assert (view.state, view.reason, view.calls[0].text) == ("incomplete", "expired", "buffered")


def test_a_fork_after_the_ledger_opened_neither_repeats_nor_loses_an_event(ledger, start):
    code = """
    with ledger.run("w", run_id="before"):
        call("before")
    ledger.view("before")
    with ledger.run("w", run_id="shared") as shared:
        call("buffered")
        children = []
        for number in range(3):
            if pid := os.fork():
                children.append(pid)
                continue
            call(f"child {number}")
            shared.label({f"child {number}": "here"})
            if number == 0:
                sys.exit()  # It unwinds through its parent's run.
            with ledger.run("w", run_id=f"own {number}"):
                call("own")
            assert ledger.wait(f"own {number}").state == "completed"
            os._exit(0)
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
        call("after")
    """
    quiet = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)"
    finish(start(quiet + textwrap.dedent(code), by=new_interpreter))
    view, events = ledger.wait("shared"), logged(ledger)
    assert sorted(call.text for call in view.calls) == ["after", "buffered", "child 0", "child 1", "child 2"]
    assert (view.state, len(view.labels), sorted(view.child_run_ids)) == ("completed", 3, ["own 1", "own 2"])
    assert len({(event.run_id, event.stream_id, event.seq) for event in events}) == len(events)


def test_a_call_outside_any_run_survives_an_abrupt_exit(ledger, start):
    finish(start('call("alone"); os._exit(0)'))
    assert [run.state for run in ledger.runs()] == ["completed"]


def test_several_processes_share_a_new_folder(ledger, start):
    code = """
    for number in range(15):
        with ledger.run("w", run_id=f"{sys.argv[2]} {number}") as run:
            call(run.run_id)
        with ledger.run("w", run_id="shared"):
            call("x")
        assert ledger.wait(run.run_id).calls[0].text == run.run_id
    """
    for process in [start(code, name) for name in "abcd"]:
        finish(process)
    runs = ledger.runs(limit=100)
    assert [run.state for run in runs] == ["completed"] * 61
    assert (ledger.wait("shared").call_count, ledger.wait("shared").input_tokens) == (60, 600)
    assert sum(run.revision for run in runs) == len(logged(ledger))
