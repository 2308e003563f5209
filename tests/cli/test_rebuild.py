"""`runfold rebuild` beside an application with an embedded ledger."""

import contextlib
import os

import pytest

from runfold.projections.store import tables
from tests.forked import COMMAND, Forked
from tests.log.kafka.support import accept


def test_it_reports_and_mends_beside_an_open_ledger(cli, ledger):
    for run_id in "abc":
        accept(ledger, run_id)
        ledger.wait(run_id)
    with ledger._runtime.database.transaction(writes=True) as connection:
        connection.execute(tables.runs.update().where(tables.runs.c.run_id != "c").values(state="failed"))

    assert [line.split() for line in cli("rebuild", "--dry-run", "-n", 1).stdout.splitlines()[1:]] == [
        line.split()
        for line in (
            "The state differs in 2 runs:",
            "RUN BEFORE AFTER",
            "a failed completed",
            "... and 1 more.",
            "This was a dry run: nothing was changed.",
        )
    ]
    with ledger.run("refunds", run_id="c"):
        report = cli.json("rebuild")
    assert (report["switched"], report["runs"]) == (True, 3)
    assert report["changed"][0] == {
        "run_id": "a",
        "before": {"state": "failed", "reason": None},
        "after": {"state": "completed", "reason": None},
    }
    assert ledger.wait("c").revision == 5
    assert "No run's state differs." in cli("rebuild").stdout


def test_a_terminal_gets_a_bar(ledger):
    accept(ledger, "a")
    ours, theirs = pytest.importorskip("pty").openpty()
    shown = b""
    with Forked(COMMAND, "rebuild", env=os.environ | {"TERM": "xterm"}, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    assert all(word in shown for word in (b"Folding", b"100%", b"3/3"))


def test_without_a_ledger_it_creates_none(cli, tmp_path):
    assert "There is no ledger" in cli("rebuild", exits=1).stderr
    assert not (tmp_path / ".runfold").exists()
