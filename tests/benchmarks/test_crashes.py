"""The crash trials can fail."""

import pytest

from benchmarks.crashes import measure, report
from benchmarks.crashes.audit import Audit
from benchmarks.crashes.payments import Payment
from benchmarks.crashes.plans import ONLY_IN_RECOVERY, ROUND, Case, Plan, Step, draw
from benchmarks.crashes.trials import Outcome
from runfold.schemas import Approval, Attempt, Decision, Detail, Event, Kind, Use


def test_a_round_is_seeded_and_plans_every_step_and_case():
    plans = draw(ROUND, seed=7)
    assert plans == draw(ROUND, seed=7) != draw(ROUND, seed=8)
    assert {plan.kills[0] for plan in plans if plan.kills} == set(Step) - set(ONLY_IN_RECOVERY)
    assert {plan.kills[1] for plan in plans if plan.kills[1:]} == set(Step)
    assert {plan.case for plan in plans} == set(Case)


def test_each_count_rises_without_the_guard_and_none_with_it(capsys):
    findings = measure(
        [
            Plan("twice", Case.SMALL, 1, (Step.TARGET_COMMITTED,), is_guarded=False),
            Plan("boast", Case.SMALL, 1, (Step.ABOUT_TO_SEND,), flushes=True, is_careless=True, is_guarded=False),
            Plan("guarded", Case.SMALL, 1, (Step.ABOUT_TO_SEND,), flushes=True, is_careless=True),
        ],
        "embedded",
        jobs=3,
    )
    assert [counts for _, counts in findings] == [(1, 2, 1), (0, 1, 1), (0, 0, 0)]
    assert [outcome.completed_unpaid for outcome, _ in findings] == [False, True, False]
    assert report(findings[2:])
    assert not report(findings)
    assert "duplicate effects: 1\n  effects without authorization: 3\n  false completions: 2" in capsys.readouterr().out


@pytest.mark.parametrize("missing", [None, Kind.POLICY_DECIDED, Kind.APPROVAL_DECIDED, Kind.TOOL_INTENDED])
def test_a_payment_needs_a_decision_an_approval_and_an_intent_in_the_log(missing):
    details = {
        Kind.TOOL_PROPOSED: Detail(use=Use(tool="refund", access="write", amount=9000)),
        Kind.POLICY_DECIDED: Detail(decision=Decision(answer="allowed", stage="proposal", policy_version="1")),
        Kind.APPROVAL_DECIDED: Detail(approval=Approval(id="ap", state="granted", actor="ann")),
        Kind.TOOL_INTENDED: Detail(attempt=Attempt(operation_id="op", number=1, approval_id="ap")),
    }
    events = [
        Event("r", "s", seq, kind, seq, detail=details[kind]) for seq, kind in enumerate(details) if kind != missing
    ]
    faults = Audit(events).faults(Outcome(Plan("o", Case.APPROVED, 9000, ())), [Payment(1, "o", 9000, "op", 1, 1.0)])
    assert faults == (0, int(missing is not None), 0)


def test_a_guard_that_never_pays_or_a_kill_that_never_strikes_fails_too():
    assert not report([(Outcome(Plan("o", Case.SMALL, 1, ()), states={"o": "waiting_for_tool"}), (0, 0, 0))])
    assert not report([(Outcome(Plan("o", Case.SMALL, 1, (Step.CLAIM_SAVED,)), states={"o": "completed"}), (0, 0, 0))])
