"""What the routes share: who asks, what they may give, and how they are answered."""

from collections.abc import Callable
from typing import Annotated, Final

from fastapi import Depends, Query, Request, Response
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints
from starlette.convertors import PathConvertor, register_url_convertor

from runfold.projections.views.models import View
from runfold.runtime.runtime import Runtime
from runfold.schemas.names import MAX_NAME_CHARS, checked_name
from runfold.server.access import Caller, Right

MAX_PAGE: Final = 500
MAX_REASON_CHARS: Final = 1000


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # A path's own stops at a line end.


register_url_convertor("runfold_id", _AnyText())


def _requiring(right: Right) -> Callable[[Request], Caller]:
    def caller_of(request: Request) -> Caller:
        caller: Caller = request.state.caller
        caller.require(right)
        for asked in request.query_params.getlist("tenant"):  # Also on a route that takes no such parameter.
            caller.tenant_for(asked)
        return caller

    return caller_of


Writer = Annotated[Caller, Depends(_requiring("write"))]
Reader = Annotated[Caller, Depends(_requiring("read"))]
Operator = Annotated[Caller, Depends(_requiring("operate"))]


def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


TheRuntime = Annotated[Runtime, Depends(_runtime)]


def _refreshed_runtime(runtime: TheRuntime) -> Runtime:
    runtime.refresh()
    return runtime


RefreshedRuntime = Annotated[Runtime, Depends(_refreshed_runtime)]
"""The runtime, after an embedded one has folded all that the log holds."""

Name = Annotated[str, Field(max_length=MAX_NAME_CHARS), AfterValidator(lambda name: checked_name("value", name))]


def _tenant(caller: Reader, tenant: Annotated[Name | None, Query(description="Only its own.")] = None) -> str | None:
    return caller.tenant_for(tenant)


Tenant = Annotated[str | None, Depends(_tenant)]
"""The token's tenant, else the one asked for. None is all of them."""

Cursor = Annotated[str | None, Query(max_length=2000, description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description=f"Items on a page, up to {MAX_PAGE}.")]
Everything = Annotated[bool, Query(alias="all", description="Those that need nobody too, the latest first.")]
MetBy = Annotated[Name | None, Query(description="Only those that this run has met.")]
_TIME = Annotated[AwareDatetime, Field(gt="1970-01-01T00:00:00Z", lt="9000-01-01T00:00:00Z")]
Since = Annotated[_TIME | None, Query(description="Runs that started at or after this time, with its zone.")]
Until = Annotated[_TIME | None, Query(description="Runs that started before this time, with its zone.")]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class BodyWithReason(RequestBody):
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_REASON_CHARS)]
    """It is recorded, with the token's name as the actor."""


class Cause(View):
    code: str
    message: str


class Problem(View):
    error: Cause


def json_of(view: View) -> Response:
    """Returns the JSON that the view writes itself, because a model's text may hold what UTF-8 cannot."""
    return Response(view.model_dump_json(), media_type="application/json")
