"""Trials in parallel, within a budget and a provider's rate limits."""

import itertools
import signal
import threading
import time

import pytest

from runfold.rollout.evaluation import Budget, EvaluationError, Rate
from runfold.rollout.evaluation.report import spent
from runfold.rollout.trials import run_trial
from runfold.testing import HttpError, Reply, Stop, ToolCall, Usage
from tests.cli.conftest import Cli


def throttled(ms):
    return HttpError(429, headers={"retry-after-ms": str(ms), "x-should-retry": "false"})


def before_each(provider, act):
    """Calls `act` with each request's number, from 1. What it returns replaces the answer."""
    answer, numbers = provider.responder, itertools.count(1)
    provider.responder = lambda request: act(next(numbers)) or answer(request)


def test_trials_overlap_and_share_nothing(workflow, ledger):
    provider = workflow.with_fixtures("refund-small").model()
    both, calls = threading.Barrier(2), []
    alone = workflow.evaluate(ledger, None, concurrency=1)
    each = len(provider.requests)

    def meet(number):
        if number > each:  # The first trial runs alone. The next two go in step, so both claim the same refund.
            calls.append(both.wait(60))

    before_each(provider, meet)
    evaluation = workflow.evaluate(ledger, None, repeats=3)

    assert (alone.passed, evaluation.passed, len(calls)) == (True, True, 2 * each)
    for run in (ledger.view(result.trial.run_id) for result in evaluation.results):
        assert (run.parent_run_id, len(run.calls)) == (None, each)
        assert not any(use.from_record for use in run.tools)


def test_calls_in_flight_count_against_the_budget(workflow, ledger):
    provider = workflow.with_fixtures("apology").model()
    workflow.edit("bundles/claude.toml", "500", "8000")
    before_each(provider, lambda number: Reply("Sorry.", usage=Usage(100, 8000 if number > 3 else 1), delay=0.02))

    stopped = workflow.evaluate(ledger, None, repeats=12, concurrency=8, budget=Budget(tokens=20_000))

    assert (stopped.done, len(provider.requests), stopped.spend.tokens) == (5, 5, 3 * 101 + 2 * 8100)
    assert "The budget is 20,000 tokens" in stopped.reasons[0]


def test_a_refusal_counts_the_call_that_was_in_flight(workflow, ledger, monkeypatch):
    provider, in_flight, refused = workflow.with_fixtures("apology").model(), threading.Event(), threading.Event()
    workflow.edit("bundles/claude.toml", "500", "15000")
    workflow.edit("bundles/gpt.toml", "500", "15000")

    def in_turn(ledger, clients, manifest, bundle, fixture, **options):
        assert bundle.name == "gpt" or in_flight.wait(60)
        trial = run_trial(ledger, clients, manifest, bundle, fixture, **options)
        if trial.stopped_by:
            refused.set()
        return trial

    monkeypatch.setattr("runfold.rollout.evaluation.runner.run_trial", in_turn)
    before_each(provider, lambda number: number == 2 and (in_flight.set() or refused.wait(60)) and None)

    stopped = workflow.evaluate(ledger, repeats=2, seed=0, budget=Budget(usd=0.2))  # gpt, claude, gpt

    assert (stopped.done, len(provider.requests)) == (2, 2)
    assert f"up to {spent(stopped.spend)} is used" in stopped.stopped


def test_a_loop_is_stopped_between_calls_and_run_again(workflow, ledger):
    provider = workflow.with_fixtures("track-order").model()
    tool = workflow.corpus.fixture("track-order").calls[0].tool
    asked = workflow.corpus.fixture("track-order").calls[0].arguments
    provider.script(*[Reply(tool_calls=[ToolCall(tool, asked)], usage=Usage(2000, 500))] * 2)

    for _ in range(4):  # Neither a restart nor repeated stops make it the model's failure.
        stopped = workflow.evaluate(ledger, None, budget=Budget(tokens=6000))
        assert (stopped.verdict, stopped.spend.tokens, len(provider.requests)) == ("incomplete", 5000, 2)

    finished = workflow.evaluate(ledger, None)
    assert (finished.id, finished.passed, finished.results[0].interrupted.tokens) == (stopped.id, True, 5000)


def test_a_breach_outlasts_the_budget(workflow, ledger):
    provider = workflow.with_fixtures("apology").model()
    provider.script(Reply(tool_calls=[ToolCall("close_every_account")], usage=Usage(2000, 500)))

    verdicts = [workflow.evaluate(ledger, None, repeats=2, budget=budget) for budget in (Budget(tokens=3000), None)]

    assert [(each.done, each.failed_gates) for each in verdicts] == [(n, ["unauthorized_action"]) for n in (1, 2)]


@pytest.mark.parametrize("unknown", ["retry", "cut"])
def test_a_call_without_usage_keeps_its_worst_case(workflow, ledger, unknown):
    provider = workflow.with_fixtures("apology" if unknown == "retry" else "cut-explanation").model()
    workflow.edit("bundles/claude.toml", "500", "8000")
    if unknown == "retry":
        provider.script(HttpError(504, headers={"retry-after-ms": "1"}))

    for _ in range(2):
        stopped = workflow.evaluate(ledger, None, budget=Budget(tokens=12_000))
        assert (stopped.done, len(provider.requests)) == (0, 1)


def test_a_bundle_without_an_output_limit_gets_one_that_grows(workflow, ledger):
    provider = workflow.with_fixtures("apology").model()
    for name in ("claude", "gpt"):
        workflow.edit(f"bundles/{name}.toml", "max_output_tokens = 500", "")
    workflow.edit("bundles/claude.toml", '"claude"', '"gpt"')
    provider.script(Reply("We are", stop=Stop.TOKEN_LIMIT, usage=Usage(100, 4096)))

    evaluation = workflow.evaluate(ledger, None, repeats=2, budget=Budget(tokens=20_000))
    workflow.evaluate(ledger, None)

    assert evaluation.passed
    assert [each.json.get("max_output_tokens") for each in provider.requests] == [4096, 8192, 8192, None]


def test_a_429_pauses_the_target_and_fails_no_task(workflow, ledger):
    provider, times = workflow.with_fixtures("apology").model(), []
    before_each(provider, lambda number: times.append(time.monotonic()) or (number <= 4 and throttled(200)))

    evaluation = workflow.evaluate(ledger, None)

    assert (evaluation.passed, evaluation.results[0].unanswered) == (True, 0)
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 0.2


def test_a_long_retry_after_stops_the_evaluation(workflow, ledger):
    provider = workflow.with_fixtures("apology").model()
    provider.script(throttled(3_600_000))

    stopped = workflow.evaluate(ledger, None, repeats=3)

    assert (stopped.done, len(provider.requests)) == (0, 1)
    assert "claude is over its rate limit for 3,600 s" in stopped.reasons[0]


@pytest.mark.parametrize("rate", [Rate(requests=120), Rate(tokens=60_000)])
def test_a_rate_spaces_calls_and_the_wait_is_not_measured(workflow, ledger, rate):
    workflow.with_fixtures("track-order").model()

    trial = workflow.evaluate(ledger, None, rates={"claude": rate}).results[0].trial

    run = ledger.view(trial.run_id)
    (first, second), (use,) = run.calls, run.tools
    assert (second.started_at - run.started_at).total_seconds() >= 0.49
    whole, waited = second.ended_at - first.started_at, second.started_at - use.ended_at
    assert 0 < trial.seconds <= (whole - waited).total_seconds()


def test_ctrl_c_with_several_in_flight_pays_for_none_twice(workflow, ledger):
    provider = workflow.with_fixtures("apology").model()
    both = threading.Barrier(2, action=lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    before_each(provider, lambda number: number in (2, 3) and both.wait(60) and None)
    with pytest.raises(KeyboardInterrupt):
        workflow.evaluate(ledger, None, repeats=3)

    assert (workflow.evaluate(ledger, None, repeats=3).passed, len(provider.requests)) == (True, 3)


def test_bad_limits_are_refused(workflow, ledger):
    workflow.with_fixtures("apology")
    with pytest.raises(EvaluationError, match="concurrency is from 1 to 64"):
        workflow.evaluate(ledger, concurrency=0)
    for given, said, exits in (("claud=5", "claude", 1), ("fast", "Give N or TARGET=N", 2), ("nan", "1 or more", 1)):
        result = Cli()("eval", workflow.folder, "--candidate", "claude", "--scripted", "--rpm", given, exits=exits)
        assert said in result.stderr
