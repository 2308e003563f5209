import functools
import itertools
import random
import typing
from datetime import UTC, datetime

import pytest

from runfold.rollout.stages.state import DeployedBundle, RolloutAction, RolloutEvent, RolloutState, Stage, evolve

NUMBERS = itertools.count()


def event(seen, act, version="new", actor="ann", **fields):
    """What an operator who saw that state writes."""
    bundle = {"name": version} if act in ("adopt", "start") else None
    said = {"id": f"e{next(NUMBERS)}", "actor": actor, "at": datetime(2026, 1, 1, tzinfo=UTC), "bundle": bundle}
    return RolloutEvent(workflow="w", act=act, after=seen.revision, version=version, **said, **fields)


def then(state, act, version="new", **fields):
    return evolve(state, event(state, act, version, **fields))


def at(stage):
    state = then(then(RolloutState(), "adopt", "old"), "start")
    while state.candidate and state.candidate.stage != stage:
        state = then(state, "advance", stage=state.candidate.stage.next, percent=5)
    return state


def race(state, *events):
    for each in events:
        state = evolve(state, each)
    return state


@pytest.mark.parametrize(("here", "there"), list(itertools.product(list(Stage)[:-1], Stage)))
def test_only_the_next_stage_can_be_reached(here, there):
    after = then(at(here), "advance", stage=there, percent=5)
    assert (after.history[-1].void is None) == (list(Stage).index(there) == list(Stage).index(here) + 1)


def test_two_operators_who_advance_at_once_move_one_stage():
    seen = at(Stage.SHADOW)
    rivals = [event(seen, "advance", actor=actor, stage="read_only", percent=n) for actor, n in (("bob", 2), ("cy", 9))]
    after = race(seen, *rivals)
    assert (after.candidate.stage, after.candidate.percent) == ("read_only", 2)
    assert after.history[-1].void == "bob acted first (advance)."


@pytest.mark.parametrize("order", [1, -1])
def test_a_rollback_beats_a_promotion_in_either_order(order):
    seen = at(Stage.CAPABILITIES)
    after = race(seen, *[event(seen, "advance", stage="promoted"), event(seen, "roll_back")][::order])
    assert (after.releases, after.candidate, after.stopped) == ((DeployedBundle("old"),), None, {"new": "rolled back"})


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_kill_beats_a_revival_that_did_not_know_of_it(order):
    seen = then(at(Stage.CANARY), "kill")
    assert race(seen, *[event(seen, "revive"), event(seen, "kill")][::order]).stopped == {"new": "killed"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_narrower_share_beats_a_wider_one(order):
    seen = at(Stage.CANARY)
    rivals = [event(seen, "share", percent=50), event(seen, "share", percent=1)]
    assert race(seen, *rivals[::order]).candidate.percent == 1


def test_a_repeated_rollback_goes_back_one_bundle_only():
    state = then(at(Stage.PROMOTED), "start", "newer")
    for stage in list(Stage)[1:]:
        state = then(state, "advance", "newer", stage=stage, percent=5)
    assert then(then(state, "roll_back", "newer"), "roll_back", "newer").stable.version == "new"


def test_rolling_back_the_baseline_ends_the_candidate_that_was_judged_against_it():
    after = then(then(at(Stage.PROMOTED), "start", "newer"), "roll_back", "new")
    assert (after.stable.version, after.candidate) == ("old", None)


def test_a_bundle_that_was_rolled_back_must_be_revived_and_then_begins_again():
    state = then(at(Stage.CANARY), "roll_back")
    assert "was rolled back" in then(state, "start").history[-1].void
    assert then(then(state, "revive"), "start").candidate.stage == "parity"


def test_each_capability_begins_a_step_of_its_own_and_stays_after_promotion():
    first = then(at(Stage.CAPABILITIES), "enable", capability="citations")
    second = then(first, "enable", capability="prompt_caching")
    assert first.candidate.step != second.candidate.step
    assert then(second, "advance", stage="promoted").stable.capabilities == ("citations", "prompt_caching")
    assert "after the canary" in then(at(Stage.CANARY), "enable", capability="citations").history[-1].void


@pytest.mark.parametrize("seed", range(20))
def test_operators_with_stale_views_never_break_the_rules(seed):
    chance, states = random.Random(seed), [at(Stage.PARITY)]
    for _ in range(150):
        seen, before = chance.choice(states[-3:]), states[-1]
        act, version = (
            chance.choice([*typing.get_args(RolloutAction), *["advance"] * 12]),
            chance.choice(["old", "new", "newer"]),
        )
        if seen.candidate and chance.random() < 0.7:
            version = seen.candidate.version
        stage = seen.candidate.stage.next if seen.candidate else Stage.CANARY
        written = event(seen, act, version, stage=stage, percent=chance.choice([1, 5, 9]), capability="citations")
        states.append(after := evolve(before, written))

        if after.stable.version not in [each.version for each in before.releases]:
            assert (before.candidate.stage, seen.revision) == ("capabilities", before.revision)
        if before.candidate and after.candidate and before.candidate.stage != after.candidate.stage:
            assert after.candidate.stage == before.candidate.stage.next
            assert (seen.revision, before.is_on, version in before.stopped) == (before.revision, True, False)
        if act == "kill" and version in seen.bundles:
            assert version in after.stopped
        assert after.stopped.get(after.stable.version) != "rolled back"
    stored = (each.model_copy(update={"void": None}) for each in states[-1].history)
    assert functools.reduce(evolve, stored, RolloutState()) == states[-1]
