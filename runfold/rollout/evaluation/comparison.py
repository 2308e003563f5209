"""Compares the candidate with the baseline. What is not known is absent, and never 0."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Final, Literal

from runfold.projections.views.models import View
from runfold.rollout.corpus import FixtureKind
from runfold.rollout.evaluation import intervals
from runfold.rollout.evaluation.intervals import Interval, Sums
from runfold.rollout.evaluation.results import BundleRole, Evaluation, TrialResult

Unit = Literal["percent", "minutes", "seconds", "tokens", "usd", "score"]
_Part = Callable[[TrialResult], Sums | None]


class Figure(View):
    value: float | None = None
    """A share is from 0 to 1."""
    low: float | None = None
    high: float | None = None
    runs: int = 0
    """How many it rests on."""
    is_floor: bool = False
    """The true value is higher."""
    note: str | None = None


class Comparison(View):
    measure: str
    title: str
    unit: Unit
    more_is_better: bool
    candidate: Figure
    baseline: Figure | None = None
    difference: Figure | None = None
    """Candidate less baseline."""


_NONE_ACCEPTED: Final = "no accepted run"


def compare(evaluation: Evaluation) -> list[Comparison]:
    """Returns a comparison for each measure. The same results and seed give the same intervals."""
    minutes: dict[str, float] = defaultdict(float)
    for review in evaluation.reviews:
        minutes[review.run_id] += review.minutes
    roles = evaluation.contenders
    clear = {role: [(it, it.trial.succeeded) for it in evaluation.of(role) if not it.trial.breaches] for role in roles}
    found = [_share("task_success", "Task success", "percent", clear, "no run cleared the gates")]
    for name, judge in evaluation.judges.items():
        scores = {role: evaluation.scores(role, name) for role in roles}
        title = f"{'Pair score' if judge.pair else 'Score'} {name}" + " (a model's judgement)" * bool(judge.model)
        found.append(_share(f"score.{name}", title, "score", scores, None if judge.pair else "not scored"))
    mean = functools.partial(_mean, evaluation)
    return [
        *found,
        mean("reviewer_effort", "Reviewer effort", "minutes", lambda it: _one(minutes.get(it.trial.run_id))),
        mean("time_to_verified_outcome", "Time to verified outcome", "seconds", lambda it: _one(it.trial.seconds)),
        mean("input_tokens", "Input tokens", "tokens", lambda it: _one(it.trial.input_tokens)),
        mean("output_tokens", "Output tokens", "tokens", lambda it: _one(it.trial.output_tokens)),
        mean("cached_input", "Input read from cache", "percent", _cached),
        _unit_cost(evaluation),
    ]


def caveats(evaluation: Evaluation) -> list[str]:
    """Returns what a reader must know before relying on the figures."""
    found = []
    if evaluation.failed_gates:
        found.append("The candidate breached a gate, so none of its averages counts in its favour.")
    for earlier, gates in evaluation.breached_before.items():
        found.append(f"This same bundle breached {', '.join(gates)} in the earlier evaluation {earlier}.")
    if breaches := evaluation.breaches("baseline"):
        found.append(f"The baseline breached {', '.join(breaches)}. Those runs are left out, except for their cost.")
    if not evaluation.complete:
        found.append("Not every trial has run, so the figures may yet change.")
    for name, judge in evaluation.judges.items():
        if lacking := sum(evaluation.lacks_score(each, name) for each in evaluation.results):
            found.append(f"The figures of {name} leave out {lacking:,} of the accepted runs, which it did not score.")
        if judge.model:
            found.append(f"The scores of {name} are a model's judgement, by {judge.model}, and it can be wrong.")
    if missing := [kind for kind in FixtureKind if kind not in evaluation.fixtures]:
        found.append(f"The corpus has no fixture of these kinds: {', '.join(missing)}.")
    if "model" in evaluation.labelled_by:
        found.append("Expected answers in the corpus are model-labelled.")
    if evaluation.policy_version is None:
        found.append("The ledger had no policy, so tools ran under the corpus's own.")
    for role in evaluation.contenders:
        if len(models := evaluation.served_models(role)) > 1:
            found.append(f"Several models answered for the {role}: {', '.join(models)}.")
    return found


def _one(value: float | None) -> Sums | None:
    return None if value is None else (value, 1)


def _cached(result: TrialResult) -> Sums | None:
    cached, given = result.trial.cached_input_tokens, result.trial.input_tokens
    return None if cached is None or not given else (cached, given)


def _by_fixture(results: Iterable[TrialResult], of: _Part) -> dict[str, Sums]:
    sums: dict[str, Sums] = {}
    for result in results:
        if (part := of(result)) is not None:
            top, bottom = sums.get(result.trial.fixture_id, (0, 0))
            sums[result.trial.fixture_id] = top + part[0], bottom + part[1]
    return dict(sorted(sums.items()))


def _figure(interval: Interval, runs: int, unit: Unit) -> Figure:
    value, low, high = interval
    high = min(high, 1) if high is not None and unit == "percent" else high
    return Figure(value=value, low=low and max(low, 0), high=high, runs=runs)


def _difference(sums: dict[BundleRole, dict[str, Sums]], seed: object) -> Figure | None:
    """Returns the candidate's figure less the baseline's, on the fixtures that both have.

    So failing the hard ones does not make a bundle look quick.
    """
    if "baseline" not in sums:
        return None
    shared = [name for name in sums["candidate"] if name in sums["baseline"]]
    found = intervals.ratio(*([side[name] for name in shared] for side in sums.values()), seed=seed)
    note = f"on {len(shared):,} shared fixture{'s' * (len(shared) != 1)}"
    return Figure(**found._asdict(), note=note) if found else Figure()


def _share(
    name: str, title: str, unit: Unit, given: Mapping[BundleRole, Sequence[tuple[TrialResult, float]]], lack: str | None
) -> Comparison:
    """Compares the means of values from 0 to 1. None spread more than yes and no do, so Wilson's interval serves."""
    found = {
        role: intervals.proportion(fmean(value for _, value in runs), len({it.trial.fixture_id for it, _ in runs}))
        for role, runs in given.items()
        if runs
    }
    figures = {it: _figure(found[it], len(given[it]), unit) if given[it] else Figure(note=lack) for it in given}
    difference = Figure(**intervals.proportion_difference(*found.values())._asdict()) if len(found) == 2 else Figure()
    return _comparison(name, title, unit, figures, difference)


def _mean(evaluation: Evaluation, name: str, title: str, unit: Unit, of: _Part) -> Comparison:
    figures: dict[BundleRole, Figure] = {}
    sums: dict[BundleRole, dict[str, Sums]] = {}
    lack = "not entered" if name == "reviewer_effort" else "not reported"
    for role in evaluation.contenders:
        accepted = [each for each in evaluation.of(role) if each.trial.accepted]
        sums[role] = _by_fixture(accepted, of)
        figures[role] = Figure(note=lack if accepted else _NONE_ACCEPTED)
        if found := intervals.ratio(list(sums[role].values()), seed=(evaluation.seed, name)):
            figures[role] = _figure(found, sum(of(each) is not None for each in accepted), unit)
    difference = _difference(sums, (evaluation.seed, name))
    return _comparison(name, title, unit, figures, difference)


def _unit_cost(evaluation: Evaluation) -> Comparison:
    """Compares all that a bundle's runs cost, the failed and the rejected too, for each run that was accepted."""
    figures: dict[BundleRole, Figure] = {}
    sums: dict[BundleRole, dict[str, Sums]] = {}
    seed = evaluation.seed, "unit_cost"
    for role in evaluation.contenders:
        results = evaluation.of(role)
        unpriced = sum(each.trial.cost is None for each in results)
        sums[role] = {} if unpriced else _by_fixture(results, lambda each: (each.spend.usd, each.trial.accepted))
        lack = f"unpriced in {unpriced:,} of {len(results):,} runs" if unpriced else _NONE_ACCEPTED
        figures[role] = Figure(note=lack)
        if found := intervals.ratio(list(sums[role].values()), seed=seed):
            cut = sum(each.spend.unpriced_calls for each in results)
            floor = {"is_floor": True, "note": f"without {cut:,} cut call{'s' * (cut != 1)}"} if cut else {}
            figures[role] = _figure(found, len(results), "usd").model_copy(update=floor)
    difference = _difference(sums, seed)
    if difference and difference.value is not None and any(each.is_floor for each in figures.values()):
        difference = difference.model_copy(update={"note": f"{difference.note}, without cut calls"})
    return _comparison("unit_cost", "Full cost of an accepted run", "usd", figures, difference)


def _comparison(
    name: str, title: str, unit: Unit, figures: dict[BundleRole, Figure], difference: Figure | None
) -> Comparison:
    row = Comparison(measure=name, title=title, unit=unit, more_is_better=unit in ("percent", "score"), **figures)
    return row.model_copy(update={"difference": difference if "baseline" in figures else None})
