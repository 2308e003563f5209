"""The trials with resuming processes can fail."""

from dataclasses import replace

import pytest

from benchmarks.crashes.payments import Payment
from benchmarks.crashes.plans import Step
from benchmarks.crashes.resuming.audit import Counts, Records, audit
from benchmarks.crashes.resuming.journal import Act, Note, Role
from benchmarks.crashes.resuming.model import Said, Says
from benchmarks.crashes.resuming.plans import APIS, ROUND, Case, Control, Place, Plan, draw
from benchmarks.crashes.resuming.runner import measure
from benchmarks.crashes.resuming.summary import report
from benchmarks.crashes.resuming.trials import TrialResult

GRANTED = Plan("o", Case.GRANTED)


def test_a_round_is_seeded_and_plans_every_case_place_and_event():
    plans = draw(ROUND, seed=7)
    assert plans == draw(ROUND, seed=7) != draw(ROUND, seed=8)
    assert {plan.case for plan in plans} == set(Case)
    assert {plan.api for plan in plans} == set(APIS)
    assert {point for plan in plans for point in plan.handler_kills} > {*Place, Step.CLAIM_SAVED, Step.TARGET_COMMITTED}
    for event in ("writer_kill", "freeze", "decider_dies", "has_outage", "background", "news_before", "news_at"):
        assert any(getattr(plan, event) for plan in plans), event


def test_without_resumers_an_approved_write_stays_unsent(capsys):
    trials = measure([GRANTED], "embedded", 1, Control.NO_RESUMERS, patience=5)
    assert audit(trials[0]) == Counts(runs_that_did_not_end=1, approved_writes_left_unsent=1, results_never_told=1)
    assert not report(trials)
    assert "approved writes left unsent: 1" in capsys.readouterr().out


def test_a_handler_that_pays_by_itself_pays_twice_and_without_approval():
    plans = [replace(GRANTED, handler_kills=(Step.TARGET_COMMITTED,)), Plan("denied", Case.DENIED)]
    killed, denied = map(audit, measure(plans, "embedded", 2, Control.UNGUARDED))
    assert killed.duplicate_effects >= 1
    assert denied.effects_without_approval >= 1


def note(at, caller, act, pid=1):
    return Note(at, pid, "o", Role(caller.partition("-")[0]), caller, act, "")


def answer(at, caller, *, was_asked=False):
    return Said(at, caller, Says.PAID, was_asked, f"[end {at}]")


GRANT = note(1, "decider", Act.GRANTS)
FIRST = [note(2, "handler-a", Act.BEGAN), note(3, "handler-a", Act.PAYS)]
SECOND = note(5, "handler-b", Act.BEGAN, pid=2)
FREEZE = note(4, "handler-a", Act.FROZEN)
SOUND = Records(
    TrialResult(GRANTED, "completed"),
    [Payment(1, "o", 9000, "op", 1, 3.0)],
    [answer(6, "handler-b")],
    [GRANT, *FIRST, SECOND],
    ["Paid. [end 6]"],
)
TWO_IN_THE_LOG = ["Paid. [end 6]", "Paid. [end 7]"]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"outcome": TrialResult(GRANTED, "incomplete", "expired")}, "runs_that_did_not_end"),
        ({"outcome": TrialResult(GRANTED, "completed", completed_unpaid=True)}, "false_completions"),
        ({"notes": [*FIRST, note(4, "decider", Act.GRANTS)]}, "effects_without_approval"),
        ({"replies": []}, "results_never_told"),
        ({"said": [answer(4, "handler-a"), *SOUND.said]}, None),
        ({"said": [*SOUND.said, answer(7, "handler-b")], "replies": TWO_IN_THE_LOG}, "answers_given_twice"),
        ({"said": [*SOUND.said, answer(7, "customer", was_asked=True)], "replies": TWO_IN_THE_LOG}, None),
        ({"notes": [*SOUND.notes, note(7, "handler-a", Act.ENDED)]}, "two_handlers_at_once"),
        ({"notes": [*SOUND.notes, FREEZE, note(7, "handler-a", Act.RAISED)]}, None),
        ({"notes": [*SOUND.notes, FREEZE, note(7, "handler-a", Act.PAYS)]}, "two_handlers_at_once"),
        ({"notes": [*SOUND.notes, FREEZE], "said": [*SOUND.said, answer(7, "handler-a")]}, "two_handlers_at_once"),
        ({"notes": [*SOUND.notes, note(4, "harness", Act.CANCELLED)]}, "cancelled_runs_resumed"),
    ],
)
def test_the_audit_finds_each_fault_and_no_other(change, fault):
    records = SOUND._replace(**change)
    assert audit(records) == Counts(**{fault: 1} if fault else {})
    assert report([records]) == (fault is None)


def test_kills_that_never_strike_fail_too():
    planned = TrialResult(replace(GRANTED, handler_kills=(Place.ENTERED,)), "completed")
    assert not report([SOUND._replace(outcome=planned)])
