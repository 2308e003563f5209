"""A file in which a trial's processes note what they do. A note outlasts a kill, and runfold has no part in it."""

import itertools
import json
import os
import threading
import time
from collections import defaultdict
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple


class Role(StrEnum):
    WRITER = auto()
    """The process that begins the run."""
    HANDLER = auto()
    CUSTOMER = auto()
    """A process that brings the customer's "Any news?"."""
    DECIDER = auto()
    HARNESS = auto()


class Act(StrEnum):
    BEGAN = auto()
    ENDED = auto()
    RAISED = auto()
    PAYS = auto()
    AWAITS_NEWS = auto()
    KILLED = auto()
    FROZEN = auto()
    THAWED = auto()
    CANCELLED = auto()
    GRANTS = auto()


class Note(NamedTuple):
    at: float
    """On the monotonic clock, which all processes share."""
    pid: int
    order: str
    role: str
    caller: str
    """Names one entry into the run."""
    act: str
    detail: str


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._read = path, threading.Lock(), 0
        self._notes: dict[tuple[str | None, str | None], list[Note]] = defaultdict(list)
        """By order and act, where None stands for any."""
        path.touch()

    def __reduce__(self) -> tuple[object, ...]:
        return Journal, (self._path,)

    def note(self, order: str, role: Role, act: Act, detail: str = "", *, caller: str = "", pid: int = 0) -> None:
        line = json.dumps(Note(time.monotonic(), pid or os.getpid(), order, role, caller, act, detail))
        with self._path.open("ab", buffering=0) as file:  # One write, so lines do not mix.
            file.write(f"{line}\n".encode())

    def notes(self, order: str | None = None, act: Act | None = None, role: Role | None = None) -> list[Note]:
        with self._lock:
            if self._path.stat().st_size > self._read:
                self._read_on()
            return [each for each in self._notes[order, act] if role in (None, each.role)]

    def _read_on(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            note = Note(*json.loads(line))
            for key in itertools.product((None, note.order), (None, note.act)):
                self._notes[key].append(note)
