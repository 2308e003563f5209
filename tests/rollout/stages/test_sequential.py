"""The chances that the rule stops a candidate, worked out exactly."""

import random
from collections import defaultdict

import pytest

from runfold.rollout.stages.stopping import FAULT_ERROR, SCORE_ERROR, boundary, breach, cusum, first_runs


def early_chance(rate, allowed, error=FAULT_ERROR):
    going = [1.0]
    for most in boundary(allowed, error):
        going = [same * (1 - rate) + fewer * rate for same, fewer in zip([*going, 0], [0, *going], strict=True)][:most]
    return 1 - sum(going)


def late_chance(allowed, error=FAULT_ERROR):
    """At most: the chance that a sum which begins at a run reaches the limit, times the runs of the horizon."""
    (if_good, if_bad, limit), rate = cusum(allowed, error), allowed / 100
    going, reached, seen = {0: 1.0}, 0.0, 0
    while sum(going.values()) > 1e-13:
        before, going, seen = going, defaultdict(float), seen + 1
        for count, chance in before.items():
            for bad, share in ((count, 1 - rate), (count + 1, rate)):
                if (total := bad * if_bad + (seen - bad) * if_good) >= limit:
                    reached += chance * share
                elif total > 0:
                    going[bad] += chance * share
    return reached * 100 * first_runs(allowed)


def test_the_default_bar_stops_under_5_percent_of_sound_candidates_and_95_of_those_with_three_times_the_faults():
    assert round(early_chance(0.05, 5), 4) == 0.0407
    assert round(early_chance(0.15, 5), 4) == 0.9526
    assert late_chance(5) < 0.001
    assert [boundary(5, FAULT_ERROR)[runs - 1] for runs in (4, 20, 50, 100)] == [4, 6, 8, 10]


@pytest.mark.parametrize(("allowed", "error"), [(4, FAULT_ERROR), (10, FAULT_ERROR), (20, SCORE_ERROR), (60, 0.001)])
def test_another_bar_keeps_its_error(allowed, error):
    assert error / 2 < early_chance(allowed / 100, allowed, error) + late_chance(allowed, error) < error


@pytest.mark.parametrize("allowed", [0.5, 1, 2, 3, 4, 4.9, 6, 10, 30])
def test_another_bar_stops_three_times_its_faults_within_its_first_runs(allowed):
    assert early_chance(3 * allowed / 100, allowed) > 0.95


def test_a_long_good_record_is_no_credit():
    draw = random.Random(21).random
    assert breach([False] * 2000 + [True] * 12, 5) is None
    assert breach([False] * 2000 + [True] * 13, 5) == (13, 13)
    assert all(breach([False] * 2000 + [draw() < 0.15 for _ in range(800)], 5) for _ in range(20))


def test_a_bad_run_that_is_given_as_good_makes_no_breach():
    draw = random.Random(21).random
    for _ in range(200):
        runs = [draw() < 0.08 for _ in range(200)]
        assert breach(runs, 5) or not breach([is_bad and draw() < 0.9 for is_bad in runs], 5)


def test_the_boundary_is_only_for_the_first_runs_and_a_bar_of_none_stops_at_one():
    assert (breach([True] * 4, 5), breach([True] * 4, 5, are_first=False)) == ((4, 4), None)
    assert (breach([False] * 9, 0), breach([False, True], 0)) == (None, (1, 2))


def test_it_stops_at_the_first_run_that_reaches_the_boundary():
    draw, limits = random.Random(21).random, boundary(5, FAULT_ERROR)
    for _ in range(200):
        runs = [draw() < 0.1 for _ in limits]
        reached = ((most, seen) for seen, most in enumerate(limits, 1) if sum(runs[:seen]) >= most)
        assert breach(runs, 5) == next(reached, None)
