"""Under gevent a thread is a greenlet, so whatever waits in a forked child runs the parent's greenlets there."""

from runfold import Ledger
from runfold.settings import Settings
from tests.forked import new_interpreter
from tests.log.kafka.support import finish, python

PROGRAM = """
import os, sys
from gevent import monkey
monkey.patch_all()
import gevent, subprocess
from runfold import Ledger

ledger = Ledger()

def job(name):
    with ledger.run("jobs", run_id=name) as run:
        with open(sys.argv[1], "a") as journal:
            print(name, file=journal)
        run.verdict("accepted")

def hold_the_log():
    with ledger._runtime.backend.log.file.transaction():
        gevent.sleep(0.05)

job("first")
ledger.wait("first")
"""


def run(program, tmp_path):
    _, err = finish(python(Settings.load(), PROGRAM + program, journal := tmp_path / "journal", start=new_interpreter))
    assert err == ""
    return sorted(journal.read_text().split())


def test_a_subprocess_runs_no_greenlet_twice_even_if_the_log_is_busy(tmp_path):
    program = """
work = [gevent.spawn(hold_the_log)]
for name in "ab":
    work += [gevent.spawn(subprocess.run, ["true"], check=True), gevent.spawn_later(0.05, job, name)]
gevent.joinall(work, raise_error=True)
gevent.joinall([gevent.spawn(subprocess.run, ["true"]), gevent.spawn(job, "c")], raise_error=True)
"""
    assert run(program, tmp_path) == ["a", "b", "c", "first"]


def test_a_forked_child_records_and_leaves_the_parents_events_to_it(tmp_path):
    program = """
with ledger.run("jobs", run_id="parent") as run:
    run.verdict("accepted")
    if not (child := os.fork()):
        job("child")
        gevent.sleep(1.1)  # Long enough for each of the parent's threads to wake.
        os._exit(bool(ledger.flush()))
    assert os.waitpid(child, 0)[1] == 0
"""
    assert run(program, tmp_path) == ["child", "first"]
    with Ledger() as ledger:
        assert [ledger.view(run_id).state for run_id in ("parent", "child")] == ["completed"] * 2
        kinds = [record.kind for record in ledger._runtime.backend.log.read(0) if record.key == b"parent"]
        assert sorted(kinds) == ["child_started", "entry_closed", "entry_opened", "verdict"]


def test_no_fork_hook_starts_a_thread():
    program = """
import os, threading, runfold
ledger = runfold.Ledger()
with ledger.run("jobs"):
    pass
if not (child := os.fork()):
    os._exit(threading.active_count())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert finish(python(Settings.load(), program))[0] == "1\n"
