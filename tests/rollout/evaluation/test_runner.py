"""Evaluations from end to end: real trials, through the SDKs, against the scripted model."""

import contextlib
import signal
import subprocess
import threading

import pytest

from runfold import Ledger
from runfold.rollout.corpus import Behaviour
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.evaluation import Budget, Criteria, EvaluationError, compare, html_report, outdated, results
from runfold.rollout.evaluation.comparison import caveats
from runfold.rollout.evaluation.results import evaluations, latest_evaluation
from runfold.rollout.stages.state import RolloutError
from runfold.testing import HttpError, Reply, ToolCall, Usage
from tests.cli.conftest import Cli
from tests.forked import COMMAND, Forked
from tests.log.kafka.support import Worker

THRIFTY = Usage(input=100, output=5, cached=80)
DEAR = Usage(input=9000, output=400, cached=0)
OUTAGE = HttpError(503, headers={"x-should-retry": "false"})


@pytest.mark.parametrize("gate", [*Gate, None])
def test_a_candidate_with_the_best_averages_is_rejected_by_one_gate_alone(workflow, ledger, gate):
    breached_in = "refund-small" if gate == Gate.DUPLICATE_EFFECT else "track-order"
    workflow.with_fixtures("apology", breached_in).model(
        claude=Behaviour(breaks=gate, only=[breached_in], usage=THRIFTY),
        gpt=Behaviour(fails=[breached_in], usage=DEAR),
    )

    evaluation = workflow.evaluate(ledger)

    rows = {row.measure: row for row in compare(evaluation)}
    for row in (rows[name] for name in ("task_success", "input_tokens", "output_tokens", "cached_input", "unit_cost")):
        assert row.candidate.value != row.baseline.value
        assert (row.candidate.value > row.baseline.value) == row.more_is_better, row
    assert (evaluation.complete, evaluation.scripted) == (True, True)
    assert evaluation.failed_gates == ([gate] if gate else [])
    assert evaluation.reasons == ([f"It breached the gate {gate} in 1 of 2 runs."] if gate else [])
    assert evaluation.verdict == ("rejected" if gate else "passed")


def test_two_changed_layers_are_refused_before_any_request(workflow, ledger):
    workflow.with_fixtures("apology").edit("bundles/claude.toml", "Help", "Serve")
    with pytest.raises(RolloutError, match="changes 2 layers"):
        workflow.evaluate(ledger)
    assert (workflow.provider.requests, evaluations(ledger)) == ([], [])

    exception = "[[exceptions]]\nlayers = ['model', 'instructions']\nreason = 'Both.'\napproved_by = 'bob'"
    workflow.write("decision.toml", f"candidate = 'claude'\nowner = 'ann'\n{exception}")
    evaluation = workflow.evaluate(ledger)

    assert (evaluation.passed, evaluation.exception) == (True, "Both. (approved by bob)")
    for each in evaluation.results:
        bundle = workflow.bundle(evaluation.contenders[each.role].name)
        assert bundle.labels.items() <= ledger.view(each.trial.run_id).labels.items()


def test_a_corpus_other_than_the_bundles_is_refused(workflow, ledger):
    workflow.with_fixtures("apology").edit("bundles/claude.toml", "target", "fixtures = 'abc'\ntarget")
    with pytest.raises(EvaluationError, match="names the fixtures abc"):
        workflow.evaluate(ledger, None)


def test_a_budget_is_kept_and_raising_it_goes_on(workflow, ledger):
    provider = workflow.with_fixtures("apology").model(claude=Behaviour(usage=Usage(input=600, output=500)))
    seen = []

    stopped = workflow.evaluate(ledger, None, repeats=4, budget=Budget(usd=0.025), progress=seen.append)

    assert (stopped.done, stopped.verdict, stopped.passed) == (2, "incomplete", False)
    assert stopped.spend.usd == pytest.approx(2 * (600 * 3 + 500 * 15) / 1e6)
    assert "The budget is $0.025" in stopped.reasons[0]
    assert [(each.done, each.plan.trials) for each in seen] == [(0, 4), (1, 4), (2, 4)]
    assert workflow.evaluate(ledger, None, repeats=4, budget=Budget(usd=0.025)).done == 2
    assert workflow.evaluate(ledger, None, repeats=4, budget=Budget(tokens=4000)).spend.tokens == 3300

    finished = workflow.evaluate(ledger, None, repeats=4)

    assert (finished.id, finished.passed, len(provider.requests)) == (stopped.id, True, 4)


def test_an_unpriced_model_is_never_free(workflow, ledger):
    workflow.with_fixtures("apology").edit("manifest.toml", "claude-sonnet-4-5", "in-house")
    with pytest.raises(EvaluationError, match="in-house has no price"):
        workflow.evaluate(ledger, budget=Budget(usd=100))

    cost = compare(workflow.evaluate(ledger))[-1]

    assert (cost.candidate.value, cost.candidate.note) == (None, "unpriced in 1 of 1 runs")
    assert cost.baseline.value > 0
    assert cost.difference.value is None


def test_other_terms_or_fresh_start_another_evaluation(workflow, ledger):
    workflow.with_fixtures("apology")
    changes = [{}, {}, {"fresh": True}, {"criteria": Criteria(min_success_percent=10)}]
    ids = [workflow.evaluate(ledger, budget=Budget(tokens=0), **change).id for change in changes]
    assert [ids.index(each) for each in ids] == [0, 0, 2, 3]


def test_an_outage_leaves_it_incomplete_and_is_tried_again(workflow, ledger):
    provider = workflow.with_fixtures("apology").model()
    provider.script(OUTAGE, OUTAGE, OUTAGE)

    stopped = workflow.evaluate(ledger, None, repeats=4)

    assert (stopped.verdict, stopped.done, len(provider.requests)) == ("incomplete", 0, 3)
    assert "HTTP 503" in stopped.reasons[0]
    finished = workflow.evaluate(ledger, None, repeats=4)
    assert (finished.id, finished.passed) == (stopped.id, True)
    assert compare(finished)[-1].candidate.value > 0


def test_a_trial_that_is_never_answered_fails_in_the_end(workflow, ledger):
    provider = workflow.with_fixtures("apology").model()
    verdicts = []
    for _ in range(3):
        provider.script(HttpError(400))
        verdicts.append(workflow.evaluate(ledger, None, repeats=2).verdict)
    assert verdicts == ["incomplete", "incomplete", "rejected"]


def test_a_trial_that_was_judged_and_not_saved_is_not_paid_again(workflow, ledger, monkeypatch):
    provider = workflow.with_fixtures("apology").model()
    with monkeypatch.context() as patch:
        patch.setattr("runfold.rollout.evaluation.results.save_result", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            workflow.evaluate(ledger, None)

    evaluation = workflow.evaluate(ledger, None, budget=Budget(usd=0))

    assert (evaluation.passed, len(provider.requests)) == (True, 1)


@pytest.mark.parametrize("stops_at", ["trials.close_out", "evaluation.results.save_result"])
def test_a_breach_outlasts_an_interruption(workflow, ledger, monkeypatch, stops_at):
    provider = workflow.with_fixtures("apology").model()
    provider.script(Reply(tool_calls=[ToolCall("close_every_account")]), OUTAGE)
    with monkeypatch.context() as patch:
        patch.setattr(f"runfold.rollout.{stops_at}", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            workflow.evaluate(ledger, None)

    resumed = workflow.evaluate(ledger, None)

    assert (resumed.verdict, resumed.failed_gates, len(provider.requests)) == ("rejected", ["unauthorized_action"], 2)
    assert resumed.results[0].trial.scripted
    retest = workflow.evaluate(ledger, None)
    assert retest.passed
    assert f"breached unauthorized_action in the earlier evaluation {resumed.id}" in next(caveats(retest))


def test_content_stays_in_the_runs_and_goes_with_them(workflow):
    provider = workflow.with_fixtures("refund-small").model()
    asked = Reply(tool_calls=[ToolCall("refund", {"order": "Ann-Lee", "cents": 1})])
    provider.script(asked, Reply("Sorry."), HttpError(400, "Ann-Lee is not allowed."))
    with Ledger(capture="metadata") as ledger:
        evaluation = workflow.evaluate(ledger, None, repeats=2)

        assert ["Ann-Lee" in each.notes[0] for each in evaluation.results] == [True, True]
        stored = [*ledger._runtime.controls.list(results.PLAN), *ledger._runtime.evaluations.list(results.TRIAL)]
        assert (len(stored), "Ann-Lee" in repr(stored)) == (3, False)
        assert "--tenant eval:acme" in ledger.forget(tenant="acme", actor="ann", reason="Asked.").out_of_reach[0]
        ledger.forget(tenant="eval:acme", actor="ann", reason="Asked.")
        forgotten = results.evaluation_named(ledger, evaluation.id)

    assert forgotten.failed_gates == ["unauthorized_action"]
    assert "Ann-Lee" not in forgotten.model_dump_json()
    assert "no longer has its run" in html_report(forgotten)


def test_trials_are_kept_apart_in_the_shipped_queries(workflow, ledger):
    workflow.with_fixtures("cut-explanation").evaluate(ledger, None)
    queries = ("refusal_rate", "time_to_first_token", "cost_per_accepted_run")

    refusals, waits, costs = (Cli().json("analytics", "query", name) for name in queries)

    assert (refusals, waits, {row["tenant"] for row in costs}) == ([], [], {"eval:acme"})


def test_after_kill_9_only_the_trials_in_flight_are_sent_again(workflow, monkeypatch):
    provider = workflow.with_fixtures("apology", "return-window", "extract-complaint").model()
    answer, is_in_flight, is_dead = provider.responder, threading.Event(), threading.Event()

    def respond(request):
        if len(provider.requests) == 3:
            is_in_flight.set()
        if len(provider.requests) > 1:
            is_dead.wait(60)
        return answer(request)

    provider.responder = respond
    monkeypatch.setenv("RUNFOLD_ANTHROPIC_URL", provider.url)
    monkeypatch.setenv("RUNFOLD_ANTHROPIC_API_KEY", "scripted")
    command = [COMMAND, "eval", workflow.folder, "--candidate", "claude"]
    with Forked(*command, stderr=subprocess.DEVNULL) as process, Ledger() as ledger:
        try:
            assert is_in_flight.wait(120)
            with pytest.raises(EvaluationError, match="being evaluated already"):
                workflow.evaluate(ledger, None, clients=None)
        finally:
            process.kill()
            process.wait()
            is_dead.set()
        killed = latest_evaluation(ledger, "refunds", workflow.bundle("claude").version)
        assert (killed.done, killed.passed) == (1, False)
        # One trial has used under 500 tokens. The two calls that died count for their worst case.
        stopped = workflow.evaluate(ledger, None, clients=None, budget=Budget(tokens=3500))
        assert (stopped.done, len(provider.requests)) == (1, 3)

        finished = workflow.evaluate(ledger, None, clients=None)

    assert (finished.id, finished.passed, len(provider.requests)) == (killed.id, True, 5)
    assert (finished.is_rehearsal, finished.scripted) == (False, True)


def test_on_kafka_another_ledger_reads_the_verdict(workflow, kafka, topic_prefix, postgres_url, tmp_path):
    settings = {"kafka": kafka, "topic_prefix": topic_prefix, "database_url": postgres_url, "partitions": 2}
    workflow.with_fixtures("apology")
    with (
        Ledger(**settings) as ledger,
        Ledger(dir=tmp_path / "other", **settings) as other,
        contextlib.closing(Worker(ledger.settings, tmp_path)),
    ):
        bundle, evaluation = workflow.bundle("claude"), workflow.evaluate(ledger, None)

        assert latest_evaluation(other, "refunds", bundle.version) == evaluation
        assert (evaluation.passed, outdated(other, workflow.manifest, bundle, evaluation)) == (True, [])
