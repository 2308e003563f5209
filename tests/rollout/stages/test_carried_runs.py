"""Chats that outlast the step in which they began."""

import pytest

from runfold import Ledger
from runfold.rollout import ScoreBar
from runfold.rollout.stages import stopping
from tests.rollout.stages.staging import BY, put_at
from tests.rollout.stages.test_outcomes import Traffic
from tests.rollout.stages.test_watcher import judged  # noqa: F401


def objections(canary):
    return [each.partition(",")[0] for each in canary.report().objections(canary.rollout._log.current().candidate.bar)]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_fault_counts_in_the_step_in_which_it_happens(surroundings, request, database, folder, provider, refund):
    with Ledger(database_url=request.getfixturevalue("postgres_url") if database == "postgres" else None) as ledger:
        bar = {"max_fault_percent": 30, "scores": (ScoreBar(name="thumbs"),)}
        canary = Traffic(put_at(ledger, folder, "canary", **bar), provider, refund)
        for run_id in ("fails", "disliked", "was-disliked", "idle"):
            canary.serve(run_id)
        canary.serve("had-failed", status=400)
        ledger.score("was-disliked", "thumbs", False)
        put_at(ledger, folder, "capabilities")
        for run_id in ("disliked", "was-disliked", "had-failed", "new"):
            canary.serve(run_id)
        assert objections(canary) == ["1 of the 2 runs that this step needs have been judged."]

        canary.serve("newer")
        ledger.score("disliked", "thumbs", False)
        assert (list(canary.report().faults), objections(canary)) == (["disliked"], [])
        canary.serve("fails", status=400)
        assert (canary.report().sound, objections(canary)) == (["newer", "new"], ["2 of 6 runs had a fault"])


def test_good_carried_runs_hide_no_fault_of_the_steps_own(at, ledger, provider, refund):
    thumbs = ScoreBar(name="thumbs", max_below_percent=30)
    canary = Traffic(at("canary", max_fault_percent=30, scores=(thumbs,)), provider, refund)
    for stage in ("canary", "capabilities"):
        at(stage)
        for run_id in "abc":
            canary.serve(run_id)
            ledger.score(run_id, "thumbs", True)
    canary.serve("new")
    canary.serve("fails", status=400)
    ledger.score("new", "thumbs", False)
    assert objections(canary) == ["1 of 2 runs had a fault", "1 of 1 runs fail thumbs"]


def test_a_later_turn_is_judged_whatever_step_the_chat_began_in(judged, at):  # noqa: F811
    rollout, say = judged("canary")
    say("t", "Hi.")
    rollout.watcher.judge()
    at("capabilities")
    say("t", "You idiot.")
    assert (rollout.watcher.judge(), rollout.status().traffic.faults) == (1, {"t": "it fails polite"})


def test_after_a_revival_an_old_chat_counts_by_what_it_does_then(at, provider, refund):
    canary = Traffic(rollout := at("canary", max_fault_percent=5), provider, refund)
    for run_id in "abcd":
        canary.serve(run_id, status=400)
    for act in (rollout.kill, rollout.revive):
        act("new", **BY)
    for run_id in "abcd":
        canary.serve(run_id)
    assert rollout.watcher.look() is None
    for run_id in "abcd":
        canary.serve(run_id, status=400)
    assert rollout.watcher.look().reason.startswith("4 of 4 runs")


def test_a_chat_from_before_the_runs_that_are_read_counts_when_it_goes_on(at, provider, refund, monkeypatch):
    monkeypatch.setattr(stopping, "_MOST_RUNS", 2)
    canary = Traffic(rollout := at("canary"), provider, refund)
    for run_id in "abc":
        canary.serve(run_id)
    canary.serve("a", status=400)
    assert rollout.watcher.look().reason.startswith("1 of 3 runs")
