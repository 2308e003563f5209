"""The loop that follows jobs: it leases those that are due, fetches each once, and sets when it is due again."""

import asyncio
import contextlib
import logging
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import httpx2

from runfold.consumers.jobs.batches import send_about_batch
from runfold.consumers.jobs.client import UnreachableError, new_client, send
from runfold.consumers.jobs.cursors import Cursor, cursor_of
from runfold.consumers.jobs.job import Job, JobRuntime, can_follow, running_jobs, status_of
from runfold.consumers.jobs.leases import JobKey, Lease, Leases
from runfold.projections.fold.batches import is_batch
from runfold.schemas import Purpose, Reason, RunfoldError
from runfold.upstreams import Upstreams

logger: Final = logging.getLogger("runfold")

_JOBS_AT_ONCE: Final = 64
_STREAMS_AT_ONCE: Final = 32
_CLEAN_UP_EVERY_S: Final = 600.0
_FOLDED_WITHIN_S: Final = 600.0
"""A job whose end was fetched is fetched again after this, should those events never reach the projections."""
_LACKS_CHECK: Final = (
    "The job %r of run %r is not fetched here: its hosted policy has a check_output that this process does not hold. "
    "Use ledger.following() in the application that makes the policy."
)


@dataclass(frozen=True)
class PollIntervals:
    """The follower's timings, in seconds."""

    tick: float = 0.5
    lease: float = 15
    first_pause: float = 1
    longest_pause: float = 60


@contextlib.contextmanager
def following(runtime: JobRuntime, upstreams: Upstreams, intervals: PollIntervals | None = None) -> Iterator[None]:
    """Follows, on a thread of its own, the jobs that these upstreams have a key for. With no key it does nothing."""
    if not can_follow(upstreams) or runtime.recorder.playback:  # A playback reaches no provider.
        yield
        return
    stop = threading.Event()
    follower = _Follower(runtime, upstreams, intervals or PollIntervals(), new_client())
    thread = threading.Thread(target=lambda: asyncio.run(follower.run(stop)), name="runfold-jobs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class _Follower:
    def __init__(
        self, runtime: JobRuntime, upstreams: Upstreams, intervals: PollIntervals, client: httpx2.AsyncClient
    ) -> None:
        self._runtime, self._upstreams, self._intervals, self._client = runtime, upstreams, intervals, client
        self._leases = Leases(runtime.database, upstreams, intervals.lease)
        self._tasks: dict[JobKey, asyncio.Task[None]] = {}
        self._streams = 0
        self._has_warned_of_check = False
        self._renewed_at = self._cleaned_up_at = time.monotonic()

    async def run(self, stop: threading.Event) -> None:
        failing = False
        async with self._client:
            while not stop.is_set():
                try:
                    await self._tick()
                    failing = False
                except Exception as error:
                    if not failing:
                        _warn("Background jobs cannot be followed for now.", error)
                    failing = True
                    if time.monotonic() - self._renewed_at > self._intervals.lease * 2 / 3:
                        await self._drop(set(self._tasks))  # Before their leases lapse.
                await asyncio.sleep(self._intervals.tick)
            await self._drop(set(self._tasks))
        with contextlib.suppress(RunfoldError):
            self._runtime.commit()
            self._leases.release_all()

    async def _tick(self) -> None:
        self._tasks = {key: task for key, task in self._tasks.items() if not task.done()}
        now = time.monotonic()
        if not self._tasks or now - self._renewed_at > self._intervals.lease / 3:
            await self._drop(await asyncio.to_thread(self._leases.renew, list(self._tasks)))
            self._renewed_at = now
        if now - self._cleaned_up_at > _CLEAN_UP_EVERY_S:
            self._cleaned_up_at = now
            await asyncio.to_thread(self._leases.drop_ended)
        await asyncio.to_thread(self._runtime.refresh)
        for lease in await asyncio.to_thread(self._leases.claim, _JOBS_AT_ONCE - len(self._tasks)):
            if lease.key not in self._tasks or self._tasks[lease.key].done():
                self._tasks[lease.key] = asyncio.create_task(self._handle(lease))

    async def _drop(self, keys: set[JobKey]) -> None:
        tasks = [self._tasks.pop(key) for key in keys]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _handle(self, lease: Lease) -> None:
        try:
            await self._fetch_if_due(lease)
        except Exception as error:
            _warn(f"The job {lease.key.object_id!r} of run {lease.key.run_id!r} cannot be fetched.", error)
            with contextlib.suppress(RunfoldError):
                pause = None if isinstance(error, UnreachableError) else self._intervals.longest_pause
                await asyncio.to_thread(self._leases.release, lease, pause)

    async def _fetch_if_due(self, lease: Lease) -> None:
        job, wait = await asyncio.to_thread(self._due_job, lease)
        if job is None or (upstream := job.upstream(self._upstreams)) is None:
            await asyncio.to_thread(self._leases.release, lease, wait)
            return
        cursor = None
        fetch = send_about_batch if is_batch(job.call) else send
        if fetch is send and lease.resumes and not lease.hints and self._streams < _STREAMS_AT_ONCE:
            self._streams += 1
            try:
                if cursor := await asyncio.to_thread(self._cursor, lease, job):
                    reply = await send(self._runtime, self._client, job, upstream, Purpose.RESUME, cursor=cursor)
            finally:
                self._streams -= 1
        if cursor is None:
            reply = await fetch(self._runtime, self._client, job, upstream, Purpose.POLL)
        if reply.status in (401, 403, 404) and cursor is None and lease.fetches < 2:
            message = "The upstream %s answers %d for the job %r of run %r. Is its key of the project that made it?"
            logger.warning(message, upstream.name, reply.status, job.object_id, job.run_id)

        intervals = self._intervals
        pause = min(intervals.first_pause * 1.5 ** min(lease.fetches, 100), intervals.longest_pause) * random.uniform(
            0.8, 1
        )
        await asyncio.to_thread(self._runtime.commit)
        await asyncio.to_thread(
            self._leases.release,
            lease,
            _FOLDED_WITHIN_S if reply.state else pause,
            fetched=True,
            not_for=max(reply.retry_after, intervals.first_pause / 2),
        )

    def _due_job(self, lease: Lease) -> tuple[Job | None, float | None]:
        """Returns the job if it is to be fetched now, and how long until it is next checked."""
        status, now = status_of(self._runtime.database, lease.key.run_id), time.time_ns() // 1000
        jobs = running_jobs(status) if status else []
        job = next((each for each in jobs if (each.provider, each.object_id) == lease.key[:2]), None)
        later = self._intervals.longest_pause
        if job is None:
            return None, later
        if now >= job.call.expires_at and not lease.hints:
            return None, None
        if job.status.reason == Reason.UNKNOWN_EVENT:  # Until it is released, each fetch would meet it again.
            return None, later if now < job.call.expires_at else None
        context, created = self._runtime.recorder.recorder_context, job.call.request
        if created.hosted_policy and context.request_guard.lacks_check(created):  # Another process may hold it.
            if not self._has_warned_of_check:
                self._has_warned_of_check = True
                logger.warning(_LACKS_CHECK, job.object_id, job.run_id)
            return None, later / 6 if now < job.call.expires_at else None
        if not lease.hints and (until := job.in_use_until(self._leases.polled_elsewhere_at(lease.key))) > now:
            return None, min((until - now) / 1e6, later / 6)
        return job, later

    def _cursor(self, lease: Lease, job: Job) -> Cursor | None:
        if not self._leases.spend_resume(lease):
            raise RunfoldError("Another follower has taken it over.")
        try:
            return cursor_of(self._runtime, job)
        except RunfoldError:  # The log cannot be read now, and a poll needs none of it.
            return None


def _warn(message: str, error: Exception) -> None:
    logger.warning("%s %s", message, error, exc_info=None if isinstance(error, RunfoldError) else error)
