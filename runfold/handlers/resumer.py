"""The loop of a resuming process: it leases the runs that are due, and gives each a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import random
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from runfold.handlers import calling
from runfold.handlers.handler import Handler
from runfold.handlers.inspection import Finding, Inspector
from runfold.handlers.leases import Lease, Leases
from runfold.handlers.writers import dead_on_this_machine
from runfold.log.kafka.loop import LoopThread
from runfold.projections.store.notifications import Notification, queue
from runfold.projections.store.resumption_hints import hint
from runfold.run import Run, open_entry_of
from runfold.runtime.runtime import LedgerClosedError, Runtime
from runfold.schemas import RunfoldError
from runfold.schemas.errors import Suspension, UsageError
from runfold.workflows.loop.resume import CannotResumeError

logger: Final = logging.getLogger("runfold")

_AFTER_ERROR_S: Final = 2.0
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ResumeIntervals:
    """A resuming process's timings, in seconds."""

    tick: float = 0.2
    lease: float = 15
    scan: float = 2
    """Between two looks for writers that have died on this machine, and at the runs that were given up."""
    first_pause: float = 1
    longest_pause: float = 600
    drain: float = 20
    """How long handlers that are at work may go on once the process stops resuming."""

    def pause_after(self, tries: int) -> float:
        return min(self.first_pause * 4.0 ** min(tries - 1, 50), self.longest_pause) * random.uniform(0.8, 1)


class Resumer:
    """Async handlers run on `loop`, or without one on a loop of its own. `handlers` may grow meanwhile."""

    def __init__(
        self,
        runtime: Runtime,
        handlers: Mapping[str, Handler],
        concurrency: int,
        intervals: ResumeIntervals,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._runtime, self._handlers, self._concurrency, self._intervals = runtime, handlers, concurrency, intervals
        self._loop, self._own_loop = loop, None if loop else _outside_runs(lambda: LoopThread("runfold-handlers"))
        self._stopping, self._stopped, self._wake = threading.Event(), threading.Event(), threading.Event()
        self._leases = Leases(runtime.database, runtime.settings.dir, intervals.lease)
        self._inspector = Inspector(runtime, self._stopping)
        self._since: dict[str, int] = {}
        self._held: dict[str, tuple[Lease, threading.Thread]] = {}
        self._tasks: set[concurrent.futures.Future[None]] = set()
        self._known_dead: set[tuple[str, str]] = set()
        self._scanned_at = 0.0
        self._poller = _started("runfold-resumer", self._poll)
        _started("runfold-leases", self._keep_leases)

    def stop(self) -> None:
        """Takes no more runs, and waits for the handlers at work. Those that take too long are left to others."""
        self._stopping.set()
        self._wake.set()
        deadline = time.monotonic() + self._intervals.drain
        self._poller.join(self._intervals.drain)
        for _, thread in list(self._held.values()):
            thread.join(max(deadline - time.monotonic(), 0))
        for lease, _ in list(self._held.values()):
            lease.is_lost = True
        self._stopped.set()
        for task in self._tasks.copy():
            task.cancel()
        if self._own_loop:
            self._own_loop.stop()
        self._inspector.close()
        self._leases.close()

    def _poll(self) -> None:
        is_failing = False
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self._runtime.check_open()
                self._tick()
                is_failing = False
            except LedgerClosedError:
                return
            except Exception as error:
                if not is_failing:
                    _warn("Runs cannot be resumed for now.", error)
                is_failing = True
            self._wake.wait(self._intervals.tick)

    def _tick(self) -> None:
        for workflow in self._handlers.keys() - self._since.keys():
            self._since[workflow] = self._leases.register(workflow)
        if not self._since:
            return
        self._runtime.refresh()  # An embedded log is folded and swept by whoever reads it.
        if time.monotonic() - self._scanned_at > self._intervals.scan:
            self._scan()
        if (room := self._concurrency - len(self._held)) > 0:
            for lease in self._leases.claim(list(self._since), room, but=set(self._held)):
                thread = threading.Thread(target=self._work, args=(lease,), name="runfold-handler", daemon=True)
                self._held[lease.run_id] = lease, thread
                try:
                    thread.start()
                except RuntimeError:  # The lease lapses.
                    del self._held[lease.run_id]
                    raise

    def _scan(self) -> None:
        dead, database = dead_on_this_machine(self._runtime, set(self._since)), self._runtime.database
        run_ids = {run_id for run_id, _ in dead - self._known_dead}
        if run_ids := run_ids.union(self._leases.grown_since_given_up(list(self._since))):
            with database.transaction(writes=True) as connection:
                hint(database, connection, run_ids)
        self._known_dead, self._scanned_at = dead, time.monotonic()

    def _keep_leases(self) -> None:
        while not self._stopped.wait(self._intervals.lease / 3):
            for lease, _ in list(self._held.values()):
                with contextlib.suppress(RunfoldError):  # The handler stops by itself before the lease lapses.
                    lease.renew()

    def _work(self, lease: Lease) -> None:
        try:
            while not lease.is_lost and self._step(lease):
                pass
        except Exception as error:
            if not self._stopping.is_set():
                _warn(f"The run {lease.run_id!r} cannot be resumed for now.", error)
            with contextlib.suppress(RunfoldError):
                lease.release(0 if self._stopping.is_set() else _AFTER_ERROR_S)
        finally:
            was_full = len(self._held) >= self._concurrency
            del self._held[lease.run_id]
            if was_full:
                self._wake.set()

    def _step(self, lease: Lease) -> bool:
        """Calls the handler and returns True, or gives the lease up."""
        handler = self._handlers[lease.workflow]
        finding = self._inspector.inspect(lease.run_id, handler, self._since[lease.workflow])
        if not finding.due:
            if finding.look_in is None:
                lease.finish()
            else:
                lease.release(finding.look_in)
            return False
        causes = set(map(str, calling.causes_to_call_for(finding)))
        if not causes <= lease.causes:
            lease.start_afresh()
        if lease.tries >= handler.tries or lease.has_given_up or lease.has_lasting_error:
            self._give_up(lease, finding)
        elif (wait := lease.retry_at - time.monotonic()) > 0 or self._stopping.is_set():
            lease.release(max(wait, 0))
        else:
            pause = self._intervals.pause_after(lease.tries + 1)
            lease.count_try(causes, pause)
            lease.end_try(self._call(handler, lease, finding), pause)
            return True
        return False

    def _call(self, handler: Handler, lease: Lease, finding: Finding) -> str | None:
        """Calls the handler, and returns the class of what it raised."""
        may_get_successor = False

        def is_replaced() -> bool:
            nonlocal may_get_successor
            if lease.holds():
                return False
            may_get_successor = not self._has_successor(run)
            return not may_get_successor

        try:
            run: Run = calling.entry_for(self._runtime, handler, finding, lease.check, is_replaced)
            if handler.is_async:
                self._await(calling.acall(handler, run))
            else:
                contextvars.Context().run(calling.call, handler, run)
        except Suspension:
            return None
        except BaseException as error:  # Even `sys.exit` in a handler only fails its try.
            name = type(error).__name__[:256]
            # The run has the traceback, as far as its terms allow. A log line would not obey them.
            logger.warning(
                "The handler of %r raised %s in the run %r, on try %d of %d.%s",
                *(handler.workflow, name, lease.run_id, lease.tries, handler.tries),
                f" {error}" if isinstance(error, UsageError) else "",
            )
            if may_get_successor and not self._stopped.is_set():
                self._mark_again(lease.run_id)
            if isinstance(error, CannotResumeError) and error.lack:
                lease.has_lasting_error = True
                return f"{name}: {error.lack}"
            return name
        return None

    def _mark_again(self, run_id: str) -> None:
        """Has the run looked at once more. Its next holder may have finished before this one's error was in the log."""
        self._runtime.make_durable("A handler's error")
        with self._runtime.database.transaction(writes=True) as connection:
            hint(self._runtime.database, connection, [run_id])

    def _await(self, work: Coroutine[Any, Any, None]) -> None:
        if self._loop is not None:
            task = asyncio.run_coroutine_threadsafe(work, self._loop)
        else:
            assert self._own_loop is not None
            task = self._own_loop.submit(work)
        self._tasks.add(task)
        try:
            task.result()
        finally:
            self._tasks.discard(task)

    def _has_successor(self, run: Run) -> bool:
        """Returns whether another process's handler has entered the run since this entry did."""
        with contextlib.suppress(RunfoldError):
            status = None if self._stopped.is_set() else self._inspector.current_status(run.run_id)
            states = status.evidence.entry_states if status else []
            ids = [each.stream.id for each in states if each.entry and each.entry.causes]
            return open_entry_of(run).id in ids[:-1]
        return False

    def _give_up(self, lease: Lease, finding: Finding) -> None:
        assert finding.status is not None
        database, tenant = self._runtime.database, finding.status.snapshot().tenant
        error_type = lease.error and lease.error.partition(":")[0]
        data = {"workflow": lease.workflow, "tenant": tenant, "attempts": lease.tries, "error_type": error_type}
        with database.transaction(writes=True) as connection:
            at = lease.give_up_in(connection, finding.status.run.revision)
            if is_news := at is not None and not lease.has_given_up:
                queue(database, connection, Notification("handler.gave_up", (lease.run_id, at), lease.run_id, data))
        if is_news:
            message = "The handler of %r has given up on the run %r after %d tries. See: runfold handlers list"
            logger.error(message, lease.workflow, lease.run_id, lease.tries)


def _outside_runs(work: Callable[[], _Result]) -> _Result:
    """Does the work in an empty context, so that no thread that it starts belongs to the caller's run."""
    return contextvars.Context().run(work)


def _started(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    _outside_runs(thread.start)
    return thread


def _warn(message: str, error: Exception) -> None:
    logger.warning("%s %s", message, error, exc_info=None if isinstance(error, RunfoldError) else error)
