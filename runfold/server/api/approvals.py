"""Routes that list, grant, deny and revoke approvals."""

from typing import Final

from fastapi import APIRouter, Response
from pydantic import Field

from runfold.ops.queues import APPROVALS
from runfold.projections.views.pagination import Page
from runfold.server.api.dependencies import (
    BodyWithReason,
    Cursor,
    Everything,
    Limit,
    MetBy,
    Name,
    Operator,
    Tenant,
    TheRuntime,
    json_of,
)
from runfold.workflows.authority.approvals import DEFAULT_GRANT_S, MAX_GRANT_S, Approvals, ApprovalView

router: Final = APIRouter(tags=["Approvals and operations"])


class Denial(BodyWithReason):
    id: Name


class Grant(Denial):
    expires_in: float = Field(DEFAULT_GRANT_S, gt=0, le=MAX_GRANT_S)
    """Seconds."""


@router.get("/approvals", response_model=Page[ApprovalView])
def list_approvals(
    tenant: Tenant,
    runtime: TheRuntime,
    run_id: MetBy = None,
    everything: Everything = False,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    """Lists open approvals, and expired grants that nobody has asked for again, the oldest first."""
    ids, more = APPROVALS.page(runtime, tenant, run_id, everything, cursor, limit)
    return json_of(Page[ApprovalView](items=[Approvals(runtime.tool_context).get(id) for id in ids], next=more))


@router.post("/approvals/grant", response_model=ApprovalView)
def grant(given: Grant, caller: Operator, runtime: TheRuntime) -> Response:
    """Allows one effect, and runs nothing. Whoever asked cannot grant. 409 if another has decided, or it expired."""
    APPROVALS.check_visible(runtime, caller.tenant, given.id)
    approvals = Approvals(runtime.tool_context)
    granted = approvals.grant(
        given.id, actor=caller.name, reason=given.reason, expires_in=given.expires_in, aliases=caller.aliases
    )
    return json_of(granted)


@router.post("/approvals/deny", response_model=ApprovalView)
def deny(given: Denial, caller: Operator, runtime: TheRuntime) -> Response:
    """Refuses an open approval. 409 if another has decided it."""
    APPROVALS.check_visible(runtime, caller.tenant, given.id)
    return json_of(Approvals(runtime.tool_context).deny(given.id, actor=caller.name, reason=given.reason))


@router.post("/approvals/revoke", response_model=ApprovalView)
def revoke(given: Denial, caller: Operator, runtime: TheRuntime) -> Response:
    """Takes back a grant that has not been spent, or closes one that has expired. 409 if there is none."""
    APPROVALS.check_visible(runtime, caller.tenant, given.id)
    return json_of(Approvals(runtime.tool_context).revoke(given.id, actor=caller.name, reason=given.reason))
