"""A forked process cannot be told from a new one by what tests look at."""

import os
import signal
import subprocess

import pytest

from tests.forked import Forked

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_it_has_its_own_streams_arguments_environment_and_folder_and_exits_in_the_usual_way(tmp_path):
    code = """
import atexit, os, sys, threading
atexit.register(print, "at exit")
threading.Timer(0.01, print, [input(), __name__, sys.argv[1:], dict(os.environ), os.getcwd()]).start()
raise KeyError("Oops")
"""
    with Forked(code, 7, env={"A": "b"}, cwd=tmp_path, **PIPES) as process:
        out, err = process.communicate("Hi\n")

    assert out == f"Hi __main__ ['7'] {{'A': 'b'}} {tmp_path.resolve()}\nat exit\n"
    assert (process.returncode, err.splitlines()[-1]) == (1, "KeyError: 'Oops'")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program(number):
    with Forked("import os; print(os.getpid(), flush=True); input()", **PIPES) as process:
        pid = int(process.stdout.readline())
        process.send_signal(number)
        assert process.wait() == -number
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
