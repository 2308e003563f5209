"""Starts the processes of trials, as forks of one that has imported and tried all that they need."""

import multiprocessing
import multiprocessing.connection
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Final, TypeVar

from benchmarks.crashes.deployment import TIMEOUT_S

KILLED: Final = -signal.SIGKILL

_REAPING: Final = threading.Lock()
"""Starting a process reaps the others, and of two threads that read one exit status the second gets 255."""
_Task = TypeVar("_Task")


def preload() -> None:
    multiprocessing.set_forkserver_preload(["benchmarks.crashes.preload"])


def start(target: Callable[[_Task], None], tasks: list[_Task]) -> list[BaseProcess]:
    """Starts each task in a process of its own, all at once."""
    context = multiprocessing.get_context("forkserver")
    processes: list[BaseProcess] = [context.Process(target=target, args=(task,)) for task in tasks]
    with _REAPING:
        for process in processes:
            process.start()
    return processes


def exit_status(process: BaseProcess, timeout: float) -> int | None:
    """Returns the process's exit status, or None if it still runs after `timeout` seconds."""
    multiprocessing.connection.wait([process.sentinel], timeout)
    with _REAPING:
        return process.exitcode


def exit_statuses(processes: list[BaseProcess]) -> list[int | None]:
    """Returns the processes' exit statuses, with None for one that hung."""
    statuses = []
    for process in processes:
        statuses.append(exit_status(process, TIMEOUT_S))
        if statuses[-1] is None:
            process.kill()
    return statuses
