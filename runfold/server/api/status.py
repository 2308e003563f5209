"""Routes that say who is calling, how far the consumer lags, and what waits for a person."""

import contextlib
from typing import Annotated, Final

from fastapi import APIRouter, Query, Request

from runfold.ops.lag import Lag
from runfold.ops.queues import APPROVALS, GIVEN_UP, OPERATIONS
from runfold.ops.runs import read_run
from runfold.projections.views.models import View
from runfold.quarantine import Quarantine
from runfold.runtime.runtime import UnknownRunError
from runfold.server.access import Caller
from runfold.server.api.dependencies import Name, Reader, RefreshedRuntime, TheRuntime

router: Final = APIRouter(tags=["Status"])


class Session(View):
    name: str
    """The actor that is recorded."""
    role: str
    tenant: str | None
    may_operate: bool
    tenants: list[str | None] = []
    """Those that a verified person may name in Runfold-Tenant to read. Null is all of them, without the header."""


class LagView(View):
    is_current: bool | None
    """Whether all of the log is folded. Null if that is unknown."""
    seconds: float | None
    """The age of the oldest event that is not."""
    events: int | None = None
    """How many wait. They are every tenant's, so a token with a tenant gets null, here and in `cause`."""
    cause: str | None = None


class Queues(View):
    quarantine: int
    """Records that are neither released nor allowed."""
    approvals: int
    operations: int
    handlers: int
    """Runs whose handler has given up."""


class Status(View):
    lag: LagView
    queues: Queues


@router.get("/session")
def read_session(
    request: Request,
    runtime: TheRuntime,
    prefer: Annotated[Name | None, Query(description="A tenant, for a person who has roles in several.")] = None,
    run: Annotated[Name | None, Query(description="A run, whose tenant is preferred to that.")] = None,
) -> Session:
    """Returns who is calling, and with what role."""
    caller: Caller = request.state.caller
    choices = {each.tenant: each for each in caller.choices if each.may("read")}
    if choices and "runfold-tenant" not in request.headers:
        caller = choices.get(prefer) or next(iter(choices.values()))
        if run is not None and len(choices) > 1:
            with contextlib.suppress(UnknownRunError):
                tenant = read_run(runtime, run, visible_to=None, wait=2).tenant
                caller = choices.get(tenant) or choices.get(None) or caller
    caller.require("read")
    return Session(
        name=caller.name,
        role=caller.role,
        tenant=caller.tenant,
        may_operate=caller.may("operate"),
        tenants=list(choices),
    )


@router.get("/status")
def read_status(request: Request, caller: Reader, runtime: RefreshedRuntime) -> Status:
    """Returns how far the projections are behind the log, and the size of each queue."""
    found: Lag = request.app.state.lag_gauge.read()
    is_current = None if found.events is None else found.is_current
    if caller.tenant is None:
        events = None if found.events is None else found.events + found.spooled
        behind = LagView(is_current=is_current, seconds=found.seconds, events=events, cause=found.cause)
    else:
        behind = LagView(is_current=is_current, seconds=found.seconds)
    queues = Queues(
        quarantine=sum(group.held for group in Quarantine(runtime).groups(caller.tenant)),
        approvals=APPROVALS.size(runtime, caller.tenant),
        operations=OPERATIONS.size(runtime, caller.tenant),
        handlers=GIVEN_UP.size(runtime, caller.tenant),
    )
    return Status(lag=behind, queues=queues)
