"""Cancels a run's jobs at the provider, and records what the provider answers."""

import asyncio
from dataclasses import dataclass

import httpx2

from runfold.consumers.jobs.batches import send_about_batch
from runfold.consumers.jobs.client import UnreachableError, new_client, send
from runfold.consumers.jobs.job import Job, JobRuntime, missing_key_message, running_jobs
from runfold.consumers.jobs.leases import hint
from runfold.projections.fold.batches import is_batch
from runfold.projections.fold.status import RunStatus
from runfold.schemas import Purpose
from runfold.upstreams import Upstreams


@dataclass(frozen=True)
class JobReport:
    provider: str
    object_id: str
    state: str | None
    """How the provider says that the job ended. None if it may still be running."""
    problem: str | None = None
    """Why it may still be running."""


def cancel_jobs(runtime: JobRuntime, upstreams: Upstreams, status: RunStatus, actor: str | None) -> list[JobReport]:
    """Asks the providers to cancel each job that may be running. `ops.runs.cancel` decides who may ask."""

    async def cancel_all() -> list[JobReport]:
        async with new_client() as client:
            jobs = running_jobs(status)
            return await asyncio.gather(*(_cancel(runtime, client, job, upstreams, actor) for job in jobs))

    return asyncio.run(cancel_all())


def poll_unended(runtime: JobRuntime, reports: list[JobReport]) -> None:
    """Has a follower fetch the jobs that may still be running soon."""
    for report in reports:
        if report.state is None:
            hint(runtime.database, report.provider, report.object_id)


async def _cancel(
    runtime: JobRuntime, client: httpx2.AsyncClient, job: Job, upstreams: Upstreams, actor: str | None
) -> JobReport:
    if (upstream := job.upstream(upstreams)) is None:
        request = job.call.request
        return JobReport(job.provider, job.object_id, None, missing_key_message(request.credential, request.host))
    fetch = send_about_batch if is_batch(job.call) else send
    try:
        reply = await fetch(runtime, client, job, upstream, Purpose.CANCEL, actor=actor)
    except UnreachableError as error:
        return JobReport(job.provider, job.object_id, None, str(error))
    state = reply.state
    if state is None and not reply.retry_after:  # A job that has ended refuses a cancel, without saying how it ended.
        state = (await fetch(runtime, client, job, upstream, Purpose.POLL, actor=actor)).state
    problem = "did not answer" if reply.status is None else f"answered {reply.status}, and does not say that it ended"
    return JobReport(job.provider, job.object_id, state, None if state else f"The provider {problem}.")
