"""Asks the database on behalf of an ordinary run, which must go on whether or not it answers."""

import contextlib
import functools
import logging
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Final, TypeVar

from runfold.projections.store.database import ConnectionLostError, DatabaseError
from runfold.util.process import start_daemon

logger: Final = logging.getLogger("runfold")

TIMEOUT_S: Final = 1.7
_STALLED_TIMEOUT_S: Final = 0.02
_IDLE_S: Final = 2.0
"""How long a thread waits for another query. Starting one costs nearly as much as a query."""

_Answer = TypeVar("_Answer")
_Work = Callable[[], None]


class Lookups:
    """Runs each query on another thread, since no driver's timeout covers a lock, a silent server and a full pool.

    Once one has timed out, nobody waits again until the database has answered.
    """

    def __init__(self) -> None:
        self._overdue: Future[object] | None = None
        self._is_failing = False
        self._idle: list[queue.SimpleQueue[_Work]] = []
        """The inbox of each thread that waits for work."""

    def ask(self, query: Callable[[], _Answer], *, waits: bool = False, must_run: bool = False) -> _Answer:
        """Returns the query's answer, or raises DatabaseError if none comes in time.

        A query that was begun goes on, and may yet take effect.
        With `waits` it takes as long as it takes. With `must_run` it is begun even behind one that is overdue.
        """
        try:
            answer = _retried(query) if waits else self._in_time(query, must_run)
        except DatabaseError as error:
            if not self._is_failing:
                logger.warning("For now, runs inherit only from headers and entries made on this machine. %s", error)
            self._is_failing = True
            raise
        self._is_failing = False
        return answer

    def _in_time(self, query: Callable[[], _Answer], must_run: bool) -> _Answer:
        overdue = self._overdue
        if overdue is not None and not overdue.done() and not must_run:
            raise DatabaseError("The database has yet to answer an earlier query.")
        is_stalled = overdue is not None and (not overdue.done() or overdue.exception() is not None)
        answer: Future[_Answer] = Future()

        self._start(functools.partial(_run, query, answer))
        with contextlib.suppress(TimeoutError):
            answer.exception(_STALLED_TIMEOUT_S if is_stalled else TIMEOUT_S)
        if not answer.done():
            self._overdue = answer  # type: ignore[assignment]
            raise DatabaseError(f"The database did not answer within {TIMEOUT_S:g} s.")
        self._overdue = None
        return answer.result()

    def _start(self, work: _Work) -> None:
        """Gives the work to an idle thread, or to a new one. It takes no lock."""
        try:
            self._idle.pop().put(work)
        except IndexError:
            inbox: queue.SimpleQueue[_Work] = queue.SimpleQueue()
            inbox.put(work)
            if not start_daemon("runfold-lookup", lambda: self._serve(inbox)):
                work()

    def _serve(self, inbox: queue.SimpleQueue[_Work]) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_S)()
            except queue.Empty:
                with contextlib.suppress(ValueError):  # Somebody has just taken it, and is about to give it work.
                    self._idle.remove(inbox)
                    return
            else:
                self._idle.append(inbox)


def _run(query: Callable[[], _Answer], answer: Future[_Answer]) -> None:
    try:
        answer.set_result(_retried(query))
    except BaseException as error:
        answer.set_exception(error)


def _retried(query: Callable[[], _Answer]) -> _Answer:
    try:
        return query()
    except ConnectionLostError:  # The next try has a new connection.
        return query()
