"""The JSON API for runs."""

import contextlib
from typing import Annotated, Any, Final, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from runfold.consumers.following.cancelling import CancelRefusedError, JobReport, cancel_jobs
from runfold.core import UnknownRunError
from runfold.ledger import Ledger
from runfold.producers.gateway.refusals import Refusal
from runfold.projections.views import RunView, View
from runfold.schemas.names import checked_name
from runfold.server.access import Caller
from runfold.server.tenancy import no_such_run, tenant_to_append_as

router: Final = APIRouter(prefix="/api")


def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


def _ledger(request: Request) -> Ledger:
    ledger: Ledger = request.app.state.ledger
    return ledger


Calling = Annotated[Caller, Depends(_caller)]
TheLedger = Annotated[Ledger, Depends(_ledger)]


class Given(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Verdict(Given):
    verdict: Literal["accepted", "rejected"]
    reason: str | None = Field(None, max_length=10_000)


class Cancellation(Given):
    reason: str | None = Field(None, max_length=10_000)


def json_of(view: View) -> Response:
    """Views write their own JSON, because a model's text may hold what UTF-8 cannot."""
    return Response(view.model_dump_json(), media_type="application/json")


def visible_run(ledger: Ledger, caller: Caller, run_id: str, wait: float = 0) -> RunView:
    view = None
    with contextlib.suppress(TimeoutError, UnknownRunError):
        view = ledger.wait(run_id, wait) if wait else None
    if (view := view or ledger.view(run_id)) is None or not caller.sees(view.tenant):
        raise no_such_run(run_id)
    return view


@router.post("/runs/{run_id:path}/verdict", status_code=204)
def give_verdict(run_id: str, given: Verdict, caller: Calling, ledger: TheLedger) -> None:
    """The domain's judgement of a run. It is in the log of record when this returns."""
    caller.need("write")
    ledger._core.commit()
    tenant_to_append_as(ledger._core, caller, checked_name("run id", run_id), None, may_begin=False)
    ledger.verdict(run_id, given.verdict, given.reason, actor=caller.name)
    ledger._core.make_durable("A verdict")


@router.post("/runs/{run_id:path}/cancel")
def cancel(run_id: str, given: Cancellation, request: Request, caller: Calling, ledger: TheLedger) -> list[JobReport]:
    """Cancels the run's background jobs at the provider, and gives its answer for each."""
    caller.need("operate")
    visible_run(ledger, caller, run_id, wait=2)
    upstreams = request.app.state.upstreams
    try:
        return cancel_jobs(
            ledger._core, upstreams, run_id, actor=caller.name, tenant=caller.tenant, reason=given.reason
        )
    except CancelRefusedError as error:
        raise Refusal(403, "forbidden", str(error)) from error


@router.get("/runs/{run_id:path}", response_model=RunView)
def read_run(
    run_id: str,
    caller: Calling,
    ledger: TheLedger,
    wait: Annotated[float, Query(ge=0, le=30, description="Seconds to wait for what this server recorded.")] = 2,
) -> Any:
    """A run's view."""
    caller.need("read")
    return json_of(visible_run(ledger, caller, run_id, wait))
