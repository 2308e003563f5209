"""Compares the candidate with the baseline. What is not known is absent, and never 0.

Intervals are at 95%. The repeats of a fixture are alike, so the fixture is their unit, and never the run.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import Final, Literal

from runfold.projections.views.models import View
from runfold.rollout.corpus import FixtureKind
from runfold.rollout.evaluation.results import Evaluation, TrialResult

_FEWEST_FIXTURES: Final = 5
"""A mean of fewer gets no interval."""
_Z: Final = NormalDist().inv_cdf(0.975)
_RESAMPLES: Final = 999
_TAIL: Final = 25
_LEAST_ERROR_DIVISOR: Final = 4
"""A resample of nearly equal values has nearly no error, and would leave the interval without a bound."""
_MANY_FIXTURES: Final = 500
"""From here on the normal interval serves, and resampling would be slow."""

Sums = tuple[float, float]
"""A fixture's part of a ratio's numerator, and of its denominator."""
Unit = Literal["percent", "minutes", "seconds", "tokens", "usd", "score"]
_Part = Callable[[TrialResult], tuple[float | None, float | None]]
"""Gives a run's part of a measure's numerator and of its denominator. With a None, the run is left out."""


class Figure(View):
    value: float | None = None
    """A share is from 0 to 1."""
    low: float | None = None
    high: float | None = None
    runs: int = 0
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


def compare(evaluation: Evaluation) -> list[Comparison]:
    """Returns a comparison for each measure. The same results and seed give the same intervals."""
    minutes: dict[str, float] = defaultdict(float)
    for review in evaluation.reviews:
        minutes[review.run_id] += review.minutes

    def score(name: str) -> tuple[str, str, Unit, _Part]:
        judge = evaluation.judges[name]
        title = f"{'Pair score' if judge.pair else 'Score'} {name}" + " (a model's judgement)" * bool(judge.model)
        return f"score.{name}", title, "score", lambda it: (it.score(name).value, 1)

    def cached(result: TrialResult) -> tuple[int | None, int | None]:
        return result.trial.cached_input_tokens, result.trial.input_tokens or None

    measures: list[tuple[str, str, Unit, _Part]] = [
        ("task_success", "Task success", "percent", lambda it: (it.trial.succeeded, None if it.trial.breaches else 1)),
        *map(score, evaluation.judges),
        ("reviewer_effort", "Reviewer effort", "minutes", lambda it: (minutes.get(it.trial.run_id), 1)),
        ("time_to_verified_outcome", "Time to verified outcome", "seconds", lambda it: (it.trial.seconds, 1)),
        ("input_tokens", "Input tokens", "tokens", lambda it: (it.trial.input_tokens, 1)),
        ("output_tokens", "Output tokens", "tokens", lambda it: (it.trial.output_tokens, 1)),
        ("cached_input", "Input read from cache", "percent", cached),
        ("unit_cost", "Full cost of an accepted run", "usd", lambda it: (it.spend.usd, it.trial.accepted)),
    ]
    return [_compared(evaluation, *measure) for measure in measures]


def _compared(evaluation: Evaluation, name: str, title: str, unit: Unit, part: _Part) -> Comparison:
    """Compares one measure. Task success and cost rest on every run, and the others on the accepted ones.

    No value from 0 to 1 spreads more than yes and no do, so a score gets the interval of a proportion.
    """
    is_share, seed = name == "task_success" or unit == "score", (evaluation.seed, name)
    figures, sums = dict[str, Figure](), dict[str, dict[str, Sums]]()
    for role in evaluation.contenders:
        results = [it for it in evaluation.of(role) if it.trial.accepted or name in ("task_success", "unit_cost")]
        unpriced = sum(each.trial.cost is None for each in results) if unit == "usd" else 0
        cut = sum(each.spend.unpriced_calls for each in results) if unit == "usd" else 0
        sums[role], runs = _by_fixture([] if unpriced else results, part)
        found = proportion([*sums[role].values()]) if is_share else ratio([*sums[role].values()], seed=seed)
        if unpriced:
            found = Figure(note=f"unpriced in {unpriced:,} of {len(results):,} runs")
        elif found.value is None:
            lack = {"minutes": "not entered", "score": "not scored"}.get(unit, "not reported")
            found = Figure(note=lack if any(each.trial.accepted for each in results) else "no accepted run")
        else:
            high = found.high and (min(found.high, 1) if unit == "percent" else found.high)
            note = f"without {cut:,} cut call{'s' * (cut != 1)}" if cut else None
            found = found.model_copy(update={"high": high, "runs": runs, "is_floor": bool(cut), "note": note})
        figures[role] = found
    if evaluation.baseline and is_share:
        figures["difference"] = proportion_difference(*figures.values())
    elif evaluation.baseline:  # On the fixtures that both have, so that failing the hard ones does not look quick.
        shared = sorted(sums["candidate"].keys() & sums["baseline"].keys())
        found = ratio(*([side[it] for it in shared] for side in sums.values()), seed=seed)
        note = f"on {len(shared):,} shared fixture{'s' * (len(shared) != 1)}"
        note += ", without cut calls" * any(each.is_floor for each in figures.values())
        figures["difference"] = found if found.value is None else found.model_copy(update={"note": note})
    return Comparison(measure=name, title=title, unit=unit, more_is_better=unit in ("percent", "score"), **figures)


def _by_fixture(results: list[TrialResult], part: _Part) -> tuple[dict[str, Sums], int]:
    """Returns the sums of each fixture, and how many runs are in them."""
    sums, runs = dict[str, Sums](), 0
    for result in sorted(results, key=lambda each: each.trial.fixture_id):
        top, bottom = part(result)
        if top is not None and bottom is not None:
            before = sums.get(result.trial.fixture_id, (0, 0))
            sums[result.trial.fixture_id], runs = (before[0] + top, before[1] + bottom), runs + 1
    return sums, runs


def proportion(fixtures: Sequence[Sums]) -> Figure:
    """Returns the share with Wilson's interval, which keeps its width at 0% and 100%."""
    if not (count := len(fixtures)):
        return Figure()
    share, pull = sum(top for top, _ in fixtures) / sum(weight for _, weight in fixtures), _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return Figure(value=share, low=min(share, max(centre - half, 0)), high=max(share, min(centre + half, 1)))


def proportion_difference(ours: Figure, theirs: Figure) -> Figure:
    """Returns the difference with Newcombe's interval, from two of Wilson's."""
    if (a := ours.value) is None or (b := theirs.value) is None:
        return Figure()
    below = math.hypot(a - (ours.low or 0), (theirs.high or 0) - b)
    above = math.hypot((ours.high or 0) - a, b - (theirs.low or 0))
    return Figure(value=a - b, low=a - b - below, high=a - b + above)


def ratio(ours: Sequence[Sums], theirs: Sequence[Sums] = (), *, seed: object) -> Figure:
    """Returns the ratio of sums over fixtures, less that of `theirs` on the same ones, unless a denominator is 0.

    It is a studentized bootstrap, because times and costs are skewed and a corpus is small. It is never narrower than
    the normal interval, except that it ends at the lowest fixture.
    """
    count = len(ours)
    if (whole := _estimate(ours, theirs, range(count))) is None:
        return Figure()
    value, error = whole
    if min(sum(bool(weight) for _, weight in side) for side in (ours, theirs or ours)) < _FEWEST_FIXTURES:
        return Figure(value=value)
    below = above = _Z
    if error and count < _MANY_FIXTURES:
        rng, scores = random.Random(str(seed)), list[float]()
        while len(scores) < _RESAMPLES:
            if resample := _estimate(ours, theirs, rng.choices(range(count), k=count)):
                scores.append((resample[0] - value) / max(resample[1], error / _LEAST_ERROR_DIVISOR))
        scores.sort()
        below, above = max(scores[-_TAIL], _Z), max(-scores[_TAIL - 1], _Z)
    lowest = -math.inf if theirs else min(top / weight for top, weight in ours if weight)
    return Figure(value=value, low=max(value - below * error, lowest), high=value + above * error)


def _estimate(ours: Sequence[Sums], theirs: Sequence[Sums], chosen: Sequence[int]) -> tuple[float, float] | None:
    """Returns the value, and its standard error by the delta method."""
    value, pulls = 0.0, [0.0] * len(chosen)
    for sign, side in ((1, ours), (-1, theirs)) if theirs else ((1, ours),):
        rows = [side[at] for at in chosen]
        if not (weight := sum([row[1] for row in rows])):
            return None
        mean = sum([row[0] for row in rows]) / weight
        pulls = [pull + sign * (top - mean * bottom) / weight for pull, (top, bottom) in zip(pulls, rows, strict=True)]
        value += sign * mean
    error = math.hypot(*pulls) * math.sqrt(len(chosen) / max(len(chosen) - 1, 1))
    return value, error if error > abs(value) * 1e-9 else 0


def caveats(evaluation: Evaluation) -> Iterator[str]:
    """Yields what a reader must know before relying on the figures."""
    if evaluation.failed_gates:
        yield "The candidate breached a gate, so none of its averages counts in its favour."
    for earlier, gates in evaluation.breached_before.items():
        yield f"This same bundle breached {', '.join(gates)} in the earlier evaluation {earlier}."
    if breaches := evaluation.breaches("baseline"):
        yield f"The baseline breached {', '.join(breaches)}. Those runs are left out, except for their cost."
    if not evaluation.complete:
        yield "Not every trial has run, so the figures may yet change."
    for name, judge in evaluation.judges.items():
        if lacking := sum(name in evaluation.judges_left(each) for each in evaluation.results):
            yield f"The figures of {name} leave out {lacking:,} of the accepted runs, which it did not score."
        if judge.model:
            yield f"The scores of {name} are a model's judgement, by {judge.model}, and it can be wrong."
    if missing := [kind for kind in FixtureKind if kind not in evaluation.fixtures]:
        yield f"The corpus has no fixture of these kinds: {', '.join(missing)}."
    if "model" in evaluation.labelled_by:
        yield "Expected answers in the corpus are model-labelled."
    if evaluation.policy_version is None:
        yield "The ledger had no policy, so tools ran under the corpus's own."
    for role in evaluation.contenders:
        if len(models := evaluation.served_models(role)) > 1:
            yield f"Several models answered for the {role}: {', '.join(models)}."
