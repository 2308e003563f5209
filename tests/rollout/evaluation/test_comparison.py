import math
import random

import pytest

from runfold.rollout.corpus.gates import Gate
from runfold.rollout.evaluation import Criteria, compare
from runfold.rollout.evaluation.comparison import proportion, proportion_difference, ratio
from runfold.rollout.evaluation.results import Review
from tests.rollout.evaluation.made_up import evaluation, result


def measures(*arguments, **fields):
    return {row.measure: row for row in compare(evaluation(*arguments, **fields))}


def scoring(role, successes, of=20):
    return [result(role, number, succeeded=number < successes) for number in range(of)]


@pytest.mark.parametrize("gate", Gate)
def test_winning_on_every_measure_does_not_outweigh_a_gate(gate):
    best = {"seconds": 0.1, "input_tokens": 10, "output_tokens": 1, "cached_input_tokens": 9, "cost": 0.001}
    results = [result("candidate", number, breach=gate if number == 0 else None, **best) for number in range(6)]
    results += [result("baseline", number, succeeded=number > 0, cached_input_tokens=0) for number in range(6)]
    reviews = [
        Review(run_id=f"{role}-1-1", actor="ann", minutes=it) for role, it in (("candidate", 1), ("baseline", 9))
    ]
    judged = evaluation(results, reviews=reviews)

    assert all((row.difference.value > 0) == row.more_is_better and row.difference.value for row in compare(judged))
    assert (judged.verdict, judged.failed_gates, len(judged.reasons)) == ("rejected", [gate], 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"), [(19, 20, "passed"), (18, 20, "rejected"), (16, 2, "passed"), (15, 2, "rejected")]
)
def test_task_success_has_a_floor_and_a_margin(ours, theirs, verdict):
    results = scoring("candidate", ours) + scoring("baseline", theirs)
    assert evaluation(results).verdict == verdict
    assert evaluation(results, criteria=Criteria(min_success_percent=75, max_drop_points=10)).passed


def test_what_is_incomplete_never_passes():
    results = scoring("candidate", 20) + scoring("baseline", 20)
    assert evaluation(results).passed
    assert evaluation(results[:-1]).verdict == evaluation(results, finished_at=None).verdict == "incomplete"
    assert evaluation([result("candidate", 0, breach=Gate.DATA_POLICY)], finished_at=None).verdict == "rejected"


def test_only_accepted_runs_are_averaged_and_every_run_is_paid_for():
    rows = measures(
        [
            result("candidate", 0, seconds=2, cost=1),
            result("candidate", 1, seconds=4, cost=2),
            result("candidate", 2, seconds=90, cost=3, succeeded=False),
            result("candidate", 3, seconds=90, cost=4, breach=Gate.INVALID_SCHEMA),
        ]
    )
    assert rows["task_success"].candidate.value == pytest.approx(2 / 3)
    assert rows["time_to_verified_outcome"].candidate.value == 3
    assert rows["unit_cost"].candidate.value == 5
    assert rows["unit_cost"].candidate.low is None


def test_what_is_unknown_is_absent():
    rows = measures([result("candidate", 0), result("candidate", 1, cost=None, succeeded=False)])
    absent = {name: row.candidate.note for name, row in rows.items() if row.candidate.value is None}
    assert absent == {
        "reviewer_effort": "not entered",
        "cached_input": "not reported",
        "unit_cost": "unpriced in 1 of 2 runs",
    }
    assert measures([result("candidate", 0, succeeded=False)])["unit_cost"].candidate.note == "no accepted run"


def test_failing_the_slow_fixture_does_not_make_a_bundle_quicker():
    results = [result("baseline", 0), result("baseline", 1, seconds=99)]
    results += [result("candidate", 0), result("candidate", 1, succeeded=False)]
    assert measures(results)["time_to_verified_outcome"].difference.value == 0


def test_repeats_of_the_same_fixtures_narrow_nothing_and_the_seed_decides():
    def figures(repeats, seed=0):
        results = [result("candidate", n, repeat=r + 1, seconds=n * n + 1) for n in range(8) for r in range(repeats)]
        rows = measures(results, seed=seed)
        return [
            at
            for name in ("task_success", "time_to_verified_outcome")
            for at in (rows[name].candidate.low, rows[name].candidate.high)
        ]

    assert figures(1) == figures(1) != figures(1, seed=1)
    assert figures(5) == pytest.approx(figures(1))


def test_proportions_match_newcombes_worked_example():
    def share(successes, fixtures):
        return proportion([(number < successes, 1) for number in range(fixtures)])

    one, difference = share(81, 263), proportion_difference(share(56, 70), share(48, 80))
    assert (one.low, one.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert (difference.low, difference.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_an_interval_of_skewed_values_covers_their_mean():
    chance, covered = random.Random(1), 0
    for seed in range(60):
        found = ratio([(chance.lognormvariate(0, 0.7), 1) for _ in range(12)], seed=seed)
        covered += 0 < found.low <= math.exp(0.7**2 / 2) <= found.high < found.value * 10
    assert covered >= 53
