"""Imports runfold once, and forks a process for each program that `tests.forked` sends. It never opens a ledger."""

import contextlib
import gc
import importlib
import json
import os
import socket
import sys
import threading
import types

PRELOADED = (
    "runfold.ledger",
    "runfold.cli.app",
    "runfold.consumers.worker.app",
    "runfold.consumers.worker.faust_driver",
    "runfold.server.runner",
    "alembic.command",
    "alembic.config",
    "httpx2",
    "psycopg",
    "sqlalchemy.dialects.postgresql.psycopg",
    "uvloop",
)


def serve(requests):
    """Returns, in a new process each time, the descriptors that came with a request."""
    while descriptors := socket.recv_fds(requests, 1, 5)[1]:
        if not os.fork():
            requests.close()
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def start(streams, link, status):
    """Returns the program, in the process that is to run it. This one stays behind to report how that ended."""
    with socket.socket(fileno=link) as test, test.makefile() as lines:
        program = json.loads(lines.readline())
        if child := os.fork():
            test.sendall(b"%d\n" % child)
    for number, stream in enumerate(streams):
        if not child:
            os.dup2(stream, number)
        os.close(stream)
    if child:
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)
    os.close(status)
    return program


def run(code, arguments, environment, cwd):
    """Does what `python -c` does. The interpreter then exits as usual, with its threads joined and `atexit` run."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[0] = ["-c", *arguments], ""
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(compile(code, "<string>", "exec"), vars(main))


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    assert threading.active_count() == 1, "A fork would lose a thread that an import has started."
    gc.freeze()
    *streams, link, status = serve(socket.socket(fileno=int(sys.argv[1])))
    run(**start(streams, link, status))
