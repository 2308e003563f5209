"""Routes that explain and replay a run. Its id is in the query, where clients leave `..` and `//` alone."""

from datetime import datetime
from typing import Annotated, Any, Final

from fastapi import APIRouter, Query, Response
from pydantic import ConfigDict

from runfold.ops.explain import Explanation, explain
from runfold.ops.handlers import resumption_of
from runfold.ops.runs import read_run
from runfold.ops.tenancy import no_such_run, steps_without_other_tenants, without_other_tenants
from runfold.projections.views.models import RunView, View
from runfold.projections.views.pagination import Page
from runfold.replay.failure import failure_step, first_step
from runfold.replay.steps import Replay
from runfold.runtime.runtime import Runtime
from runfold.schemas.names import checked_name
from runfold.server.api.dependencies import Limit, Name, Reader, TheRuntime, json_of

router: Final = APIRouter(tags=["Replay"])

RunId = Annotated[Name, Query(description="The run's id.")]


class ExplainedRun(View):
    run: RunView
    why: Explanation


class StepView(View):
    index: int
    """From 0. A step whose record is gone keeps its number, and is left out."""
    at: datetime
    stream_id: str
    seq: int
    kind: str
    summary: str
    state: str | None
    """The run's, after this event. Null where the notes say that it is not known."""
    reason: str | None
    text: str | None
    detail: Any
    raw: str | None
    """The provider's frame or the request's body."""
    raw_base64: str | None = None
    """In place of `raw`, if that is no UTF-8."""
    partition: int
    offset: int


class Stretch(View):
    """Consecutive steps that leave the run in one state."""

    state: str | None
    steps: int


class StepNumber(View):
    index: int


class Steps(Page[StepView]):
    model_config = ConfigDict(use_attribute_docstrings=True)

    total: int
    stretches: list[Stretch]
    """Of the whole run."""
    notes: list[str]
    """What this page lacks, such as records that retention has removed."""


@router.get("/why", response_model=ExplainedRun)
def explain_run(
    run: RunId,
    caller: Reader,
    runtime: TheRuntime,
    step: Annotated[int | None, Query(ge=0, description="As it stood just after this step.")] = None,
) -> Response:
    """Returns a run's view, with its state in plain words and the next steps."""
    if step is None:
        view = read_run(runtime, run, visible_to=caller.tenant)
    else:
        replay = _replay(runtime, run, caller.tenant)
        [view] = without_other_tenants(runtime, caller.tenant, [replay.view_at(step)])
    resumption = resumption_of(runtime, view.run_id, view.workflow) if step is None else None
    return json_of(ExplainedRun(run=view, why=explain(view, resumption)))


@router.get("/steps", response_model=Steps)
def list_steps(
    run: RunId,
    caller: Reader,
    runtime: TheRuntime,
    cursor: Annotated[int, Query(ge=0, description="The first step's index, as `next` gives it.")] = 0,
    limit: Limit = 100,
) -> Response:
    """Lists a run's events in order, each with its raw frame and the state after it.

    A page ends early once it holds 4 MiB of texts and frames.
    """
    return json_of(page_of_steps(runtime, run, caller.tenant, cursor, limit))


@router.get("/step")
def find_step(
    run: RunId,
    caller: Reader,
    runtime: TheRuntime,
    at: Annotated[Name, Query(description="`failure`, or the id of a call, a tool use, a span or an entry.")],
) -> StepNumber:
    """Returns the number of the step at which a run went wrong, or at which a part of it began."""
    replay = _replay(runtime, run, caller.tenant)
    if at == "failure":
        return StepNumber(index=failure_step(replay, read_run(runtime, run, visible_to=caller.tenant)))
    return StepNumber(index=first_step(replay, at))


def page_of_steps(runtime: Runtime, run_id: str, tenant: str | None, cursor: int, limit: int) -> Steps:
    replay = _replay(runtime, run_id, tenant)
    steps, after = replay.page(cursor, limit)
    stretches = replay.timeline.stretches()
    alike = {each: Stretch(state=each[0], steps=each[1]) for each in set(stretches)}  # A loop repeats a few.
    page = {
        "items": [step.as_json() for step in steps_without_other_tenants(runtime, tenant, steps)],
        "next": None if after is None else str(after),
        "total": replay.total,
        "stretches": [alike[each] for each in stretches],
        "notes": replay.notes(),
    }
    return Steps.model_validate(page)


def _replay(runtime: Runtime, run_id: str, tenant: str | None) -> Replay:
    runtime.refresh()
    if (owner := runtime.queries.owner(checked_name("run id", run_id))) is None or tenant not in (None, owner[1]):
        raise no_such_run(run_id)
    return Replay(runtime, run_id)
