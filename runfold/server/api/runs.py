"""Routes that read, judge and cancel runs."""

from typing import Annotated, Final, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from runfold.consumers.jobs.cancel import JobReport
from runfold.ops import runs
from runfold.projections.views.models import RunView
from runfold.server.api.dependencies import (
    Operator,
    Reader,
    RequestBody,
    TheRuntime,
    Writer,
    json_of,
)

router: Final = APIRouter(tags=["Runs"])


class Verdict(RequestBody):
    verdict: Literal["accepted", "rejected"]
    reason: str | None = Field(None, max_length=10_000)
    revision: str | None = Field(None, max_length=100)
    """The run's `verdict_revision`, as the caller saw it."""


class Cancellation(RequestBody):
    reason: str | None = Field(None, max_length=10_000)


@router.post("/runs/{run_id:runfold_id}/verdict", status_code=204)
def give_verdict(run_id: str, given: Verdict, caller: Writer, runtime: TheRuntime) -> None:
    """Records the domain's judgement of a run. It is in the log of record when this returns.

    A writer's token may not overturn an operator's verdict. With `revision`, 409 if a verdict or a failure has come
    since.
    """
    is_writer = not caller.may("operate")
    runs.give_checked_verdict(
        runtime,
        run_id,
        given.verdict,
        given.reason,
        actor=caller.name,
        by_writer=is_writer,
        tenant=caller.tenant,
        revision=given.revision,
    )


@router.post("/runs/{run_id:runfold_id}/cancel")
def cancel(
    run_id: str, given: Cancellation, request: Request, caller: Operator, runtime: TheRuntime
) -> list[JobReport]:
    """Cancels a run that has not ended, and gives the provider's answer for each of its background jobs."""
    runs.read_run(runtime, run_id, visible_to=caller.tenant, wait=2)
    upstreams = request.app.state.upstreams
    return runs.cancel(
        runtime, run_id, actor=caller.name, reason=given.reason, upstreams=upstreams, tenant=caller.tenant
    ).jobs


@router.get("/runs/{run_id:runfold_id}", response_model=RunView)
def read_run(
    run_id: str,
    caller: Reader,
    runtime: TheRuntime,
    wait: Annotated[float, Query(ge=0, le=30, description="Seconds to wait for what this server recorded.")] = 2,
) -> Response:
    """Returns a run's view."""
    return json_of(runs.read_run(runtime, run_id, visible_to=caller.tenant, wait=wait))
