"""What belongs to no run, such as allowances: the latest `Control` of each kind and name, kept current by a thread."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Final, Literal, NamedTuple, Protocol

from runfold.log.kafka.loop import LoopThread
from runfold.log.local.log import LocalLog, save_schemas
from runfold.log.records import LogError, LogPosition
from runfold.schemas import Control
from runfold.schemas.codec import HEADER_BYTES, encode
from runfold.schemas.decoding import Decoder, UndecodableError
from runfold.schemas.names import InvalidNameError, checked_name

logger: Final = logging.getLogger("runfold")

ALLOWANCE: Final = "allowance"
"""Its name is an unknown type that stops no consequential run."""

MAX_REASON_CHARS: Final = 4096
MAX_VALUE_CHARS: Final = 100_000

_KIND: Final = re.compile(r"[a-z][a-z0-9_]{0,63}")
_POLL_S: Final = 1.0
_LEAST_PAUSE_S: Final = 0.1

Listener = Callable[[Control], object]
LogName = Literal["control", "evaluations"]
"""The table or the topic. Every application loads the first, so what grows with use belongs in the second."""


class Changes(NamedTuple):
    controls: list[Control]
    """In the order written."""
    are_all: bool
    """They are the whole log, so whatever they leave out is gone."""


class ControlLog(Protocol):
    """The log of controls. Its methods run on one event loop, and raise LogError."""

    async def changes(self) -> Changes:
        """Returns what was written since the previous call, up to the log's present end."""

    async def append(self, control: Control) -> None: ...

    async def close(self) -> None: ...


def key_of(control: Control) -> bytes:
    return f"{control.kind}/{control.name}".encode()


def decoded(decoder: Decoder, key: bytes | None, value: bytes | None) -> list[Control]:
    """Returns the record's control.

    The list is empty for a record that is no control, or whose key would make compaction keep something else than we
    do.
    """
    if value is None:
        kind, _, name = (key or b"").decode(errors="replace").partition("/")
        return [Control(kind=kind, name=name, actor="", at=0)]
    try:
        control = decoder.record(value, Control)
    except UndecodableError as error:
        logger.debug("A record of the control log is passed over. %s", error)
        return []
    return [control] if key_of(control) == key else []


def local_controls(log: LocalLog, kind: str) -> list[Control]:
    """Returns the controls of one kind that are set in the embedded log now."""
    with log.file.transaction() as db:
        keys = (f"{kind}/".encode(), f"{kind}0".encode())  # 0 follows the slash.
        rows = db.execute("SELECT key, value FROM control WHERE key >= ? AND key < ?", keys).fetchall()
    decoder = Decoder(log.schema)
    return [each for key, value in rows for each in decoded(decoder, key, value) if each.value is not None]


class LocalControlLog:
    """A table of the embedded log."""

    def __init__(self, log: LocalLog, table: LogName = "control") -> None:
        self._log, self._file, self._decoder, self._table = log, log.file, Decoder(log.schema), table
        self._reached = LogPosition("", 0)

    async def changes(self) -> Changes:
        if self._file.inodes.is_gone():
            self._reached = LogPosition("", 0)
            return Changes([], are_all=True)
        [end] = self._log.positions(f"SELECT coalesce(max(position), 0) FROM {self._table}")
        start = self._reached.offset if self._reached.is_reached_by(end) else 0
        with self._file.transaction() as db:
            query = f"SELECT * FROM {self._table} WHERE position > ? ORDER BY position"
            rows = db.execute(query, (start,)).fetchall()
        self._reached = end._replace(offset=rows[-1][0] if rows else start)
        return Changes([each for _, key, value in rows for each in decoded(self._decoder, key, value)], not start)

    async def append(self, control: Control) -> None:
        value = encode(control)
        with self._file.transaction(writes=True, synced=True) as db:
            save_schemas(db, [value[:HEADER_BYTES]])
            db.execute(f"REPLACE INTO {self._table} (key, value) VALUES (?, ?)", (key_of(control), value))

    async def close(self) -> None:
        """Does nothing, because the file is the ledger's."""


class Controls:
    """Follows the control log.

    `get` and `list` answer from memory and never wait; `sync` first makes sure of it. Any use starts the thread.

    While the log cannot be read, what was last read holds. That is logged once for each outage, at `level`.
    """

    def __init__(self, open_log: Callable[[], ControlLog], timeout: float, level: int = logging.DEBUG) -> None:
        self._open_log, self._timeout, self._level = open_log, timeout, level
        self._latest: dict[tuple[str, str], Control] = {}
        self._cleared: dict[tuple[str, str], Control] = {}
        self._listeners: list[tuple[str, Listener]] = []
        self._is_closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._thread: LoopThread | None = None
        self._log: ControlLog | None = None
        self._wakeup, self._has_read = asyncio.Event(), threading.Event()
        self._as_of = -math.inf
        """We have all that was written before this `time.monotonic()`."""
        self._cause: str | None = None

    def start(self) -> None:
        if self._thread is None:
            with self._lock, contextlib.suppress(RuntimeError, OSError):  # No thread to be had: the next use tries.
                if self._thread is None and not self._is_closed:
                    self._thread = LoopThread("runfold-control")
                    self._thread.submit(self._follow())

    def get(self, kind: str, name: str) -> Control | None:
        self.start()
        return self._latest.get((kind, name))

    def list(self, kind: str) -> list[Control]:
        """Returns the controls of a kind that are set, sorted by name."""
        self.start()
        return [control for key, control in sorted(self._latest.copy().items()) if key[0] == kind]

    def cleared(self, kind: str) -> Sequence[Control]:
        """Returns, sorted by name, the record that last cleared each name, unless that was a tombstone.

        It may have been set since.
        """
        self.start()
        return [control for key, control in sorted(self._cleared.copy().items()) if key[0] == kind and control.actor]

    def in_order(self, kind: str) -> Sequence[Control]:
        """Returns a kind's controls in the order of the log, which every reader agrees on if no name of the kind is
        written twice.
        """
        self.start()
        return [control for key, control in self._latest.copy().items() if key[0] == kind]

    def watch(self, kind: str, listener: Listener) -> Callable[[], None]:
        """Calls the listener with each change that is read from now on; `value` is None if it was cleared.

        It runs on the thread that follows the log, so it must be quick and must not call `set`, `clear` or `sync`.
        Call `list` afterwards for what was read before. Returns what ends the watch.
        """
        self._listeners.append((kind, listener))
        self.start()
        return lambda: self._listeners.remove((kind, listener))

    def set(self, kind: str, name: str, value: str = "", *, actor: str, reason: str | None = None) -> Control:
        """Returns once the log of record has it and this process has read it back, or raises LogError."""
        return self._write(
            kind, name, checked_name("value", value, limit=MAX_VALUE_CHARS, may_be_empty=True), actor, reason
        )

    def clear(self, kind: str, name: str, *, actor: str, reason: str | None = None) -> Control:
        """Clears a control, and waits as `set` does.

        It writes a record and no tombstone, so that who cleared it, and why, outlives compaction.
        """
        return self._write(kind, name, None, actor, reason)

    def _write(self, kind: str, name: str, value: str | None, actor: str, reason: str | None) -> Control:
        if not _KIND.fullmatch(kind):
            raise InvalidNameError(f"A control's kind is up to 64 of a-z, 0-9 and _, not {kind!r:.100}.")
        control = Control(
            kind=kind,
            name=checked_name(f"{kind}'s name", name),
            value=value,
            actor=checked_name("actor", actor),
            reason=None if reason is None else checked_name("reason", reason, limit=MAX_REASON_CHARS),
            at=time.time_ns() // 1000,
        )
        writing = self._running().submit(self._append(control))
        try:
            writing.result(self._timeout)
        except (TimeoutError, concurrent.futures.CancelledError):
            writing.cancel()
            cause = self._cause or "The log of record did not answer in time."
            raise LogError(f"The {kind} {name!r} may not have been changed; it is safe to repeat. {cause}") from None
        self.sync()
        return control

    async def _append(self, control: Control) -> None:
        await self._opened().append(control)

    def sync(self, *, within: float = 0, timeout: float | None = None, retries: bool = True) -> None:
        """Waits until we have all that was written up to `within` seconds ago, or raises LogError.

        Without `retries` it raises as soon as the latest try to read has failed.
        """
        now = time.monotonic()
        wanted, deadline = now - within, now + (self._timeout if timeout is None else timeout)
        while True:
            has_read = self._has_read
            if self._as_of >= wanted:
                return
            if (remaining := deadline - time.monotonic()) <= 0 or (self._cause and not retries):
                raise LogError(f"The control log cannot be read. {self._cause or 'It did not answer in time.'}")
            self._running().call_soon(self._wakeup.set)
            has_read.wait(min(remaining, _POLL_S))

    def _running(self) -> LoopThread:
        self.start()
        if self._thread is None or self._is_closed:
            raise LogError("The control log is not followed: the ledger is closed, or no thread can be started.")
        return self._thread

    def _opened(self) -> ControlLog:
        self._log = self._log or self._open_log()
        return self._log

    async def _follow(self) -> None:
        try:
            while True:
                self._wakeup.clear()
                began = time.monotonic()
                try:
                    self._apply(await self._opened().changes())
                except Exception as error:
                    if self._cause is None:
                        logger.log(self._level, "Controls stay as they were last read. %s", error)
                    self._cause = str(error)
                    await asyncio.sleep(_LEAST_PAUSE_S)
                else:
                    self._as_of, self._cause = began, None
                    has_read, self._has_read = self._has_read, threading.Event()
                    has_read.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S):
                        await self._wakeup.wait()
        finally:
            if self._log is not None:
                await self._log.close()

    def _apply(self, changes: Changes) -> None:
        """Applies only the last change of each name, so that a value that was since replaced never holds, even for a
        moment.
        """
        news = {(control.kind, control.name): control for control in changes.controls}
        for kind, name in {*self._latest, *self._cleared} - news.keys() if changes.are_all else ():
            news[kind, name] = Control(kind=kind, name=name, actor="", at=0)
        for key, control in news.items():
            if control.value is None:
                self._cleared[key] = control
            if self._latest.get(key) == (None if control.value is None else control):
                continue
            if control.value is None:
                del self._latest[key]
            else:
                self._latest[key] = control
            for listener in [listener for kind, listener in self._listeners.copy() if kind == control.kind]:
                try:
                    listener(control)
                except Exception:
                    logger.exception("A listener failed on the %s %r.", control.kind, control.name)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._thread is not None:
            self._thread.stop()

    def after_fork_in_child(self) -> None:
        """Gives up the parent's thread. What was read stays. The next use starts a thread of the child's own."""
        if self._thread is not None:
            self._thread.disown(self._log)
        self._start_afresh()
