"""`runfold resume` in processes of its own, which are killed."""

import contextlib
import signal
import subprocess

import pytest

from tests.forked import COMMAND, Forked
from tests.log.kafka.support import TIMEOUT_S, environment, eventually

APPLICATION = """
import os, pathlib, signal
from runfold import Ledger
from runfold.workflows import tool

ledger, paid = Ledger(), pathlib.Path("paid")


def note(name):
    with open(name, "a") as file:
        file.write(".")
    return len(pathlib.Path(name).read_text())


@tool("write", key="order", amount="cents", reconcile=lambda _: {"id": "re_1", "cents": 1} if paid.exists() else None)
def refund(order: str, cents: int) -> dict:
    note("paid")
    return {"id": "re_1", "cents": 1}


@ledger.handler(os.environ["WORKFLOW"], tools=[refund])
def go_on(run):
    pathlib.Path("causes").write_text(" ".join(cause.kind for cause in run.causes))
    refund(run.run_id, 900)
    if note("calls") <= int(os.environ["KILLS"]):
        os.kill(os.getpid(), signal.SIGKILL)
    note("answers")
"""
WRITER = """
import application, os, signal, sys
with application.ledger.run(os.environ["WORKFLOW"], run_id=sys.argv[1], principal="agent", consequential=True):
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "application.py").write_text(APPLICATION)
    with contextlib.ExitStack() as stack:

        def start(desk, *arguments, kills=0):
            variables = environment(desk.ledger.settings) | {"WORKFLOW": desk.workflow, "KILLS": str(kills)}
            process = Forked(*arguments, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def test_a_killed_writer_and_then_a_killed_handler_are_taken_over_without_waiting_for_expiry(any_desk, start, tmp_path):
    desk = any_desk
    assert start(desk, WRITER, desk.run_id, "9").wait(TIMEOUT_S) == -signal.SIGKILL
    resumers = [start(desk, COMMAND, "resume", name, kills=1) for name in ("application", "application.py")]

    view = eventually(lambda: (view := desk.ledger.view(desk.run_id)) and view.state == "completed" and view)
    desk.settle_down()
    for each in resumers:
        each.terminate()

    assert sorted(each.wait(TIMEOUT_S) for each in resumers) == [-signal.SIGKILL, 0]
    assert [each.taken_over for each in view.entries] == [True, True, False]
    assert [(tmp_path / name).read_text() for name in ("paid", "answers", "causes")] == [".", ".", "writer_died"]


def test_a_writer_that_a_deployment_ended_is_resumed(desk, start):
    assert start(desk, WRITER, desk.run_id, "15").wait(TIMEOUT_S) == -signal.SIGTERM
    desk.handle(lambda run: desk.pay(run, 900))

    assert (desk.resume().state, desk.calls) == ("completed", [["writer_died"]])


@pytest.mark.parametrize(
    ("module", "message"), [("absent.app", "There is no module"), ("json", "registers no handler")]
)
def test_a_wrong_module_is_named(desk, start, module, message):
    process = start(desk, COMMAND, "resume", module)

    assert (process.wait(TIMEOUT_S), message in process.stderr.read()) == (1, True)
