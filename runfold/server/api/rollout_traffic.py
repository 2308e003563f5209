"""Routes that compare the two sides in one step of a rollout: their figures, and their answers."""

from collections.abc import Mapping
from typing import Annotated, Final

import sqlalchemy as sa
from fastapi import APIRouter, Depends, Query, Response

from runfold.conversation.exchanges import Exchange, exchange_of
from runfold.ops.errors import NotFoundError
from runfold.producers.gateway.errors import GatewayError
from runfold.projections.store import tables
from runfold.projections.store.database import storable
from runfold.projections.views.models import RunSummary, ScoreView, View
from runfold.projections.views.pagination import Page
from runfold.projections.views.sides import is_among
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.state import Step
from runfold.rollout.stages.traffic import LATEST_RUNS, TrafficReport, judged_runs, runs_in, traffic_of
from runfold.runtime.runtime import Runtime
from runfold.schemas.names import TWIN_LABEL
from runfold.server.api.dependencies import Cursor, Name, RefreshedRuntime, Tenant, json_of
from runfold.server.api.rollout_sides import Sides, sides_of
from runfold.server.api.rollouts import TheRollout, TheRollouts
from runfold.workflows.authority.pins import twin_id

router: Final = APIRouter(tags=["Rollouts"])

MAX_PAIRS: Final = 50


class Figures(View):
    sides: Sides
    faults: dict[str, list[str]]
    """The ids of the candidate's runs with a fault, by its cause, the commonest first."""
    excused: dict[str, list[str]]
    """The same for what went wrong and is not the candidate's fault."""
    traffic: TrafficReport | None
    """The runs as the bar counts them. They are every tenant's, so for one tenant this is null."""


class Answer(View):
    run: RunSummary
    exchange: Exchange | None
    """Null if the bundle's model gave no reply."""
    scores: list[ScoreView]


class Pair(View):
    candidate: Answer
    stable: Answer | None
    """The run that was shadowed, or that took the work over. Any other run of the candidate's has none."""
    fault: str | None
    excused: str | None


def _step(
    known: TheRollout, step: Annotated[Name | None, Query(description="A step's id. By default the latest.")] = None
) -> Step:
    steps = known.log.cached().steps
    if (found := steps.get(step or next(reversed([*steps]), ""))) is None:
        raise NotFoundError(f"The rollout has no step {step!r}." if step else "No candidate has had traffic yet.")
    return found


def _figures(
    known: TheRollout, step: Annotated[Step, Depends(_step)], tenant: Tenant, rollouts: TheRollouts
) -> Figures:
    key = "figures", known.log, step.candidate.step, step.until, tenant
    if (figures := rollouts.answers.get(key, lambda: _figures_of(known.log, step, tenant))) is None:
        raise GatewayError(503, "not_ready", "The runs are still being counted.")
    return figures


TheFigures = Annotated[Figures, Depends(_figures)]


@router.get("/rollout/figures", response_model=Figures)
def read_figures(figures: TheFigures) -> Response:
    """Returns both sides' outcomes, scores, cost and latency in a step, also in one that has ended.

    503 with the code `not_ready` while the first count goes on.
    """
    return json_of(figures)


@router.get("/rollout/pairs", response_model=Page[Pair])
def list_pairs(
    known: TheRollout,
    figures: TheFigures,
    tenant: Tenant,
    runtime: RefreshedRuntime,
    faults: Annotated[bool, Query(description="Only the runs with a fault.")] = False,
    lowest: Annotated[Name | None, Query(description="Only runs with this number or boolean, lowest first.")] = None,
    cursor: Cursor = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAIRS)] = 10,
) -> Response:
    """Lists the candidate's latest 1,000 runs in a step, each with its last answer and the stable bundle's to that."""
    step = figures.sides.step
    wanted = runs_in(step, known.log.workflow, tenant)
    ids = [run.run_id for run in runtime.queries.runs(limit=LATEST_RUNS, **wanted)]
    fault_of, excuse_of = (
        {run_id: cause for cause, run_ids in each.items() for run_id in run_ids}
        for each in (figures.faults, figures.excused)
    )
    ids = list(dict.fromkeys([*ids, *fault_of]))  # A run of an earlier step can have a fault in this one.
    ids = _by_score(runtime, ids, lowest) if lowest else ids
    if cursor is not None:
        ids = ids[ids.index(cursor) + 1 :] if cursor in ids else []
    ids, pairs = [each for each in ids if each in fault_of or not faults], []
    old, new = (
        known.log.bundle(known.log.cached(), each).target.model
        for each in (step.stable_version, step.candidate.version)
    )
    for run_id in ids[:limit]:
        if ours := _answer_of(runtime, run_id, tenant, new):
            twin = ours.run.labels.get(TWIN_LABEL, twin_id(run_id, "stable"))
            theirs = _answer_of(runtime, twin, tenant, old, ours.exchange)
            pairs.append(Pair(candidate=ours, stable=theirs, fault=fault_of.get(run_id), excused=excuse_of.get(run_id)))
    return json_of(Page[Pair](items=pairs, next=ids[limit - 1] if ids[limit:] else None))


def _figures_of(log: RolloutLog, step: Step, tenant: str | None) -> Figures:
    runtime = log.runtime
    runtime.refresh()
    traffic = traffic_of(log, step.candidate, runs := judged_runs(log, step.candidate))
    own = tenant and {each.run.run_id for each in runs if each.run.tenant == tenant}

    def by_cause(causes: Mapping[str, str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for run_id in (each for each in causes if own is None or each in own):
            found.setdefault(causes[run_id], []).append(run_id)
        return dict(sorted(found.items(), key=lambda each: -len(each[1])))

    return Figures(
        sides=sides_of(log, step, tenant),
        faults=by_cause(traffic.faults),
        excused=by_cause(traffic.excused),
        traffic=traffic if tenant is None else None,
    )


def _by_score(runtime: Runtime, run_ids: list[str], name: str) -> list[str]:
    score = tables.scores.c
    query = sa.select(score.run_id, sa.func.min(score.value)).group_by(score.run_id)
    query = query.where(score.run_id.in_(run_ids), score.name == storable(name), score.value.is_not(None))
    with runtime.database.reading() as connection:
        lowest = {row[0]: row[1] for row in connection.execute(query)}
    return sorted((each for each in run_ids if each in lowest), key=lowest.__getitem__)


def _answer_of(
    runtime: Runtime, run_id: str, tenant: str | None, model: str, like: Exchange | None = None
) -> Answer | None:
    run, view = runtime.queries.summary(run_id), runtime.queries.view(run_id)
    if run is None or view is None or tenant not in (None, run.tenant):
        return None
    calls = [call for call in view.calls if is_among(call.requested_model, model)]
    if calls and like is None:  # A chat that resends no history has a thread for each entry, and the last is wanted.
        began = max((each.opened_at for each in view.entries if each.opened_at <= calls[-1].started_at), default=None)
        calls = [call for call in calls if began is None or call.started_at >= began]
    call_ids = {call.id for call in calls}
    return Answer(run=run, exchange=exchange_of(runtime, run_id, call_ids, like), scores=view.scores)
