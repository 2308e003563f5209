"""Real processes that skip the second or two which it takes to import runfold.

A test that is about imports needs a `new_interpreter` instead: what is imported and when, an import during an exit or
a fork, gevent's patches, an interpreter option or a `PYTHON` variable.
"""

import atexit
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys

from tests.paths import ROOT

COMMAND = "from runfold.cli import main; main()"
"""The `runfold` command."""

STAND_IN = """
import os, signal, socket, sys
status, theirs = os.pipe()
descriptors = [0, 1, 2, int(sys.argv[2]), theirs]
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], descriptors)
for each in descriptors:
    os.close(each)
if (code := int(os.read(status, 16))) < 0:
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
os._exit(code)
"""


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "tests.fork_server", str(theirs.fileno())]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()], **streams)
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours


def new_interpreter(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **options)


class Forked(subprocess.Popen):
    """Runs what `new_interpreter` would, in a fork of a process that has runfold imported.

    `pid` is that of a stand-in, which hands the streams over and ends as the program does. Signals go to the program.
    """

    def __init__(self, code, *arguments, env=None, cwd=None, **options):
        ours, theirs = socket.socketpair()
        with theirs:
            passed = _server().fileno(), theirs.fileno()
            command = [sys.executable, "-I", "-S", "-c", STAND_IN, *map(str, passed)]
            super().__init__(command, pass_fds=passed, **options)
        program = {"code": code, "arguments": [*map(str, arguments)], "cwd": os.path.abspath(cwd or ".")}
        program["environment"] = dict(os.environ if env is None else env)
        with ours, ours.makefile() as lines:
            ours.sendall(f"{json.dumps(program)}\n".encode())
            self._program_pid = int(lines.readline())

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._program_pid, number)
