"""Routes that list and retry the runs whose handler has given up."""

from typing import Annotated, Final

from fastapi import APIRouter, Query, Response

from runfold.ops.handlers import ResumptionView, given_up, retry
from runfold.projections.views.pagination import Page
from runfold.server.api.dependencies import Cursor, Limit, Name, Operator, RequestBody, Tenant, TheRuntime, json_of

router: Final = APIRouter(tags=["Handlers"])


class Retry(RequestBody):
    run_id: Name


@router.get("/handlers", response_model=Page[ResumptionView])
def list_given_up(
    tenant: Tenant,
    runtime: TheRuntime,
    run_id: Annotated[Name | None, Query(description="Only this run.")] = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    """Lists the runs whose handler has given up, the oldest first."""
    return json_of(given_up(runtime, tenant, run_id=run_id, cursor=cursor, limit=limit))


@router.post("/handlers/retry", response_model=ResumptionView)
def retry_handler(given: Retry, caller: Operator, runtime: TheRuntime) -> Response:
    """Gives a run's handler all its tries again. A resuming process then calls it. It is safe to repeat."""
    return json_of(retry(runtime, given.run_id, caller.tenant, actor=caller.name))
