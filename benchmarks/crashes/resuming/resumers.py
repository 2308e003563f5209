"""Keeps two resuming processes running on one ledger, as a supervisor would."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Final

from benchmarks.crashes.processes import KILLED, exit_status, start
from benchmarks.crashes.resuming import application
from benchmarks.crashes.resuming.application import LEASE_S, Task
from benchmarks.crashes.resuming.journal import Act, Note, Role

_LONGEST_FREEZE_S: Final = LEASE_S * 3
_WATCH_S: Final = 0.25


class Resumers:
    def __init__(self, tasks: list[Task]) -> None:
        self._processes: dict[int, BaseProcess] = {}
        self._lock, self._outages, self._is_over = threading.Lock(), 0, False
        self.errors: list[str] = []
        self._threads = [threading.Thread(target=self._keep, args=each, daemon=True) for each in enumerate(tasks)]
        self._tasks = tasks
        for thread in self._threads:
            thread.start()

    def _keep(self, place: int, task: Task) -> None:
        while not self._is_over:
            with self._lock:
                if place not in self._processes and not (self._outages or self._is_over):
                    (self._processes[place],) = start(application.resume, [task])
            if (process := self._processes.get(place)) is None:
                time.sleep(_WATCH_S)
            elif (status := exit_status(process, _WATCH_S)) is None:
                self._thaw_if_due(process, task)
            else:
                with self._lock:
                    del self._processes[place]
                if status != KILLED:
                    self.errors.append(f"A resuming process exited with {status}.")
                    time.sleep(1)

    def _thaw_if_due(self, process: BaseProcess, task: Task) -> None:
        """Lets a frozen process go on once another has begun its handler's work.

        None may be able to: a process that froze inside a transaction holds up all that share its SQLite file.
        """
        journal = task.journal
        frozen, thawed = (
            [each for each in journal.notes(act=act) if each.pid == process.pid] for act in (Act.FROZEN, Act.THAWED)
        )
        if len(frozen) > len(thawed) and process.pid:
            note: Note = frozen[len(thawed)]
            is_replaced = journal.notes(note.order, Act.BEGAN, Role.HANDLER)[-1].at > note.at
            if is_replaced or time.monotonic() > note.at + _LONGEST_FREEZE_S:
                journal.note(note.order, Role.HARNESS, Act.THAWED, "replaced" * is_replaced, pid=process.pid)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGCONT)

    @contextlib.contextmanager
    def down(self, order: str) -> Iterator[None]:
        """Kills both processes, and starts none meanwhile."""
        with self._lock:
            self._outages += 1
            for place, process in self._processes.items():
                if process.pid and exit_status(process, 0) is None:
                    self._tasks[place].journal.note(order, Role.HARNESS, Act.KILLED, "outage", pid=process.pid)
                    process.kill()
        try:
            yield
        finally:
            with self._lock:
                self._outages -= 1

    def close(self) -> None:
        with self._lock:
            self._is_over = True
        for thread in self._threads:
            thread.join()
        for process in self._processes.values():
            process.kill()
            exit_status(process, 10)
