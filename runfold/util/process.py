"""Handles exit, SIGTERM and fork for the ledgers that are open in this process."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Final, Protocol


class Terminated(BaseException):
    """The cause that is recorded for an entry which SIGTERM ended."""


class OpenLedger(Protocol):
    def close(self, cause: BaseException | None = None, *, from_signal: bool = False) -> object: ...

    def before_fork(self) -> None: ...

    def after_fork(self, *, in_child: bool) -> None:
        """Recovers from a fork.

        It must neither start a thread nor wait. Under gevent that runs the parent's greenlets in the child.
        """


_ledgers: Final[list[OpenLedger]] = []
_forking: Final[dict[int, list[OpenLedger]]] = {}
"""The ledgers that were prepared, by the thread or greenlet that forks."""


def register(ledger: OpenLedger) -> None:
    """Has the ledger closed at exit and on SIGTERM.

    SIGTERM is handled only where nobody else does: a handler that exits in the usual way leads to `atexit`.
    """
    _ledgers.append(ledger)
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def unregister(ledger: OpenLedger) -> None:
    if ledger in _ledgers:
        _ledgers.remove(ledger)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and not _ledgers and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # A later handler may pass the signal on to this one, as a courtesy. Whether the process ends is then up to it.
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        for ledger in _ledgers.copy():
            ledger.close(Terminated("The process received SIGTERM."), from_signal=True)
    finally:
        signal.raise_signal(signal.SIGTERM)
        os._exit(128 + number)  # A container's first process is not killed by a signal that it does not handle.


@atexit.register
def _on_exit() -> None:
    for ledger in _ledgers.copy():
        ledger.close()


def idle_for_ever() -> None:
    """Blocks a thread that finds itself in a forked child, as a greenlet does. If it ended, `threading` would raise."""
    threading.Event().wait()


def start_daemon(name: str, work: Callable[[], object]) -> threading.Thread | None:
    """Returns the started thread, or None if the interpreter is exiting or the system has no thread to give."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def turns(closing_now: Callable[[], threading.Event], every: float) -> Iterator[None]:
    """Paces a background thread until its owner closes. A costly turn earns a longer pause, of up to 5 seconds.

    The owner replaces its event in a forked child, where a greenlet that has survived then stops.
    """
    closing = closing_now()
    while not closing.is_set():
        began = time.thread_time()
        yield
        closing.wait(max(every, min(20 * (time.thread_time() - began), 5)))
        if closing is not closing_now():
            idle_for_ever()


def _before_fork() -> None:
    """Prepares each ledger. Threads that fork at once take the ledgers' locks in the same order."""
    _forking[threading.get_ident()] = ledgers = _ledgers.copy()
    for ledger in ledgers:
        ledger.before_fork()


def _after_fork(in_child: bool) -> None:
    for ledger in reversed(_forking.pop(threading.get_ident(), [])):
        ledger.after_fork(in_child=in_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
