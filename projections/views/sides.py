"""Sums up one side of a comparison: runs that are given by id, with the model calls that are being compared."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Final

import sqlalchemy as sa

from runfold.projections.store import tables
from runfold.projections.store.database import among
from runfold.projections.views.conditions import run_dimension
from runfold.projections.views.filters import LABEL
from runfold.projections.views.models import View
from runfold.projections.views.score_figures import MAX_NAMES, MAX_VALUES
from runfold.schemas.scores import ScoreSource
from runfold.schemas.vocabulary import BAD_STATES

_runs, _calls, _scores = tables.runs.c, tables.calls.c, tables.scores.c
_OF_PEOPLE: Final = (ScoreSource.APPLICATION.value, ScoreSource.OPERATOR.value)


class Outcome(View):
    state: str
    reason: str | None
    moved: str | None
    """Why the other side took these runs over, so that the state is its doing."""
    runs: int


class SideScore(View):
    """The scores of one name from one source, and from one version of a judge."""

    name: str
    source: str
    judge: str | None
    """The model or function that gave them, and its version. Null for the application's and operators' scores."""
    runs: int
    mean: float | None
    """The mean of its numbers. Null if it has none."""
    share: float | None
    """The share of its booleans that are true, from 0 to 1. Null if it has none."""
    categories: dict[str, int]
    """How many runs have each, the commonest first."""


class Latency(View):
    """By nearest rank."""

    p50_ms: float
    p95_ms: float


class Side(View):
    runs: int
    outcomes: list[Outcome]
    """The commonest first."""
    scores: list[SideScore]
    calls: int
    """The ended calls, of these runs and their children, that asked for one of the compared models."""
    bad_calls: dict[str, int]
    """Those that ended badly, by their error, or else their reason."""
    usd_per_run: float | None
    """What those calls cost, for each run that got an answer or was charged. Null if nothing could be priced."""
    unpriced_calls: int
    """Calls that `usd_per_run` lacks, wholly or in part."""
    call_latency: Latency | None
    """From request to the end of the reply, of the calls that this side's own model answered."""
    run_latency: Latency | None
    """The sum of those times in a run. Tools and approvals take no part in it."""


def side_of(connection: sa.Connection, run_ids: Sequence[str], model: str, other_model: str, moved_label: str) -> Side:
    """Returns the runs' figures.

    A run with `moved_label` fell back on the other side. It pays for that, but is not timed by it. People's scores of
    it may be of either side's words, and are left out. A judge scores only what was said before the move.
    """
    each = sa.select(_runs.run_id, _runs.state, _runs.reason, run_dimension(LABEL + moved_label).label("moved"))
    runs = connection.execute(each.where(among(connection, _runs.run_id, run_ids))).all()
    outcomes = sorted(Counter(run[1:] for run in runs).items(), key=lambda each: (-each[1], str(each[0])))
    calls = [each for each in _ended_calls(connection, run_ids) if is_among(each.requested_model, model, other_model)]
    answered = [each for each in calls if each.state not in BAD_STATES and is_among(each.requested_model, model)]
    ms_by_run, bad_calls = (
        defaultdict[str, float](float),
        Counter(each.cause for each in calls if each.state in BAD_STATES),
    )
    for call in answered:
        ms_by_run[call.owner] += call.ms_to_end
    usd, unpriced = sum(each.cost_usd or 0 for each in calls), sum(each.cost_status != "priced" for each in calls)
    payers = {each.owner for each in calls if each.cost_usd or each.state not in BAD_STATES}
    return Side(
        runs=len(runs),
        outcomes=[
            Outcome(state=state, reason=reason, moved=moved, runs=count) for (state, reason, moved), count in outcomes
        ],
        scores=_scores_of(connection, run_ids, [run.run_id for run in runs if run.moved]),
        calls=len(calls),
        bad_calls=dict(bad_calls.most_common(MAX_VALUES)),
        usd_per_run=usd / len(payers) if usd or (payers and not unpriced) else None,
        unpriced_calls=unpriced,
        call_latency=_latency([each.ms_to_end for each in answered]),
        run_latency=_latency(ms_by_run.values()),
    )


def _ended_calls(connection: sa.Connection, run_ids: Sequence[str]) -> list[sa.Row[Any]]:
    cause = sa.func.coalesce(_calls.error_code, _calls.error_type, _calls.reason, _calls.state).label("cause")
    ended = sa.select(cause, *_calls["requested_model", "state", "ms_to_end", "cost_usd", "cost_status"])
    ended = ended.where(_calls.ms_to_end.is_not(None))
    own = ended.add_columns(_calls.run_id.label("owner")).where(among(connection, _calls.run_id, run_ids))
    childrens = ended.add_columns(_runs.parent_run_id.label("owner")).where(
        among(connection, _runs.parent_run_id, run_ids)
    )
    counted, childrens = set(run_ids), childrens.add_columns(_calls.run_id).where(_calls.run_id == _runs.run_id)
    return [*connection.execute(own), *(each for each in connection.execute(childrens) if each.run_id not in counted)]


def is_among(requested_model: str | None, *models: str) -> bool:
    """An SDK may add a path to a model's name, or drop one."""
    return (requested_model or "").rpartition("/")[2] in (each.rpartition("/")[2] for each in models)


def _latency(times: Collection[float]) -> Latency | None:
    if not (ranked := sorted(times)):
        return None
    p50, p95 = (ranked[math.ceil(len(ranked) * percent / 100) - 1] for percent in (50, 95))
    return Latency(p50_ms=p50, p95_ms=p95)


def _scores_of(connection: sa.Connection, run_ids: Sequence[str], moved: Sequence[str]) -> list[SideScore]:
    judge = sa.case((_scores.source.in_(_OF_PEOPLE), sa.null()), else_=_scores.actor).label("judge")
    is_ours = _scores.source.not_in(_OF_PEOPLE) | ~among(connection, _scores.run_id, moved)
    score = sa.select(tables.scores, judge).where(among(connection, _scores.run_id, run_ids), is_ours).subquery().c
    keys, runs = score["name", "source", "judge"], sa.func.count(score.run_id.distinct()).label("runs")
    by_name = sa.select(*keys, runs).group_by(*keys).order_by(runs.desc(), *keys)
    by_category = by_name.add_columns(score.category).where(score.type == "category").group_by(score.category)
    categories = defaultdict[tuple[Any, ...], dict[str, int]](dict)
    for row in connection.execute(by_category.order_by(score.category)):
        if len(counted := categories[row[:3]]) < MAX_VALUES:
            counted[row.category] = row.runs
    mean, share = (sa.func.avg(score.value).filter(score.type == kind) for kind in ("number", "boolean"))
    rows = connection.execute(by_name.add_columns(mean.label("mean"), share.label("share")).limit(MAX_NAMES))
    found = [SideScore(**row._mapping, categories=categories[row[:3]]) for row in rows]
    return sorted(found, key=lambda each: (each.name, each.source, each.judge or ""))
