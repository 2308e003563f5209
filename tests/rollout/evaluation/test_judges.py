"""Judges in an evaluation: the verdict, the budget, resuming, and what is shown."""

import json
import re

import pytest
from typer.testing import CliRunner

from runfold.cli import app
from runfold.rollout.evaluation import Budget, compare, html_report, outdated
from runfold.rollout.evaluation.results import EvaluatedJudge, Evaluation
from runfold.rollout.judges import JudgeError, Judgement
from runfold.testing import HttpError
from tests.paths import ROOT
from tests.rollout.evaluation.conftest import MANIFEST
from tests.rollout.evaluation.made_up import evaluation, result
from tests.rollout.evaluation.test_report import Page

FUNCTION = '[judges.polite]\nfunction = "judges.py:polite"\n'
RUBRIC = '[judges.kind]\nrubric = "It is kind."\ntarget = "claude"\n'
JUDGE = EvaluatedJudge(version="1", pair=False, required=True, at_least=0.5)


def judged(workflow, tables, body="return True"):
    workflow.with_fixtures("return-window", "track-order")
    workflow.write("manifest.toml", MANIFEST + tables)
    workflow.write("judges.py", f"def polite(run, other=None):\n    {body}\n")
    return workflow


def scored(*values, judge=JUDGE, **fields):
    given = [Judgement(error=each) if isinstance(each, str) else Judgement(value=each) for each in values]
    results = [result("candidate", number, **fields) for number in range(len(given))]
    results = [it.model_copy(update={"scores": {"polite": each}}) for it, each in zip(results, given, strict=True)]
    return evaluation(results, judges={"polite": judge})


def test_the_verdict_follows_the_scores_and_no_score_undoes_a_gate():
    assert scored(0, *[0.5] * 19).verdict == "passed"
    assert scored(0, *[1] * 18).reasons == ["1 of 19 runs scored under 0.5 for polite, over the 5% allowed."]
    assert scored(1, "timeout").verdict == "incomplete"
    assert scored(1, "no_answer").verdict == "passed"
    assert scored("no_answer").verdict == "rejected"
    assert scored(0, "timeout", judge=JUDGE.model_copy(update={"required": False})).verdict == "passed"
    assert scored(1, 1, breach="data_policy").verdict == "rejected"
    (row,) = (each for each in compare(scored(*[1] * 10)) if each.measure == "score.polite")
    assert (row.candidate.value, row.candidate.low) == (1, pytest.approx(0.7225, abs=1e-4))


def test_a_scripted_judge_makes_the_evaluation_scripted():
    real = scored(1, scripted=False)
    assert not real.scripted
    stored = json.loads(real.model_dump_json())
    stored["results"][0]["scores"]["polite"]["scripted"] = True
    assert Evaluation.model_validate(stored).scripted


def test_a_rude_candidate_with_perfect_states_is_rejected(ledger, workflow):
    body = "return run.view.labels['bundle'] == 'gpt', '<b>Rude</b> \\ud800\\x00'"
    found = judged(workflow, FUNCTION, body).evaluate(ledger)
    assert all(each.trial.accepted for each in found.results)
    assert found.reasons == ["2 of 2 runs scored under 0.5 for polite, over the 5% allowed."]
    (row,) = (each for each in compare(found) if each.measure == "score.polite")
    assert (row.candidate.value, row.baseline.value, row.difference.value) == (0, 1, -1)
    page = Page(html_report(found))
    assert "polite: <b>Rude</b>" in page.text
    assert "b" not in page.tags


def test_pairs_are_of_one_fixture_and_repeat(ledger, workflow):
    body = "return '-b'.join(run.view.run_id.rsplit('-c', 1)) == other.view.run_id"
    found = judged(workflow, FUNCTION + "pair = true", body).evaluate(ledger, repeats=2)
    assert [each.score("polite").value for each in found.of("candidate")] == [1] * 4
    assert (found.verdict, [each.scores for each in found.of("baseline")]) == ("passed", [{}] * 4)


def test_missing_scores_are_given_on_resuming_and_no_trial_is_repeated(ledger, workflow):
    provider = judged(workflow, RUBRIC).model()
    answer = provider.responder
    provider.responder = lambda request: HttpError(400) if b"It is kind" in request.body else answer(request)
    first = workflow.evaluate(ledger)
    assert first.verdict == "incomplete"
    assert "The judge kind gave no score to 2 of its runs" in first.reasons[-1]

    provider.responder, sent = answer, len(provider.requests)
    second = workflow.evaluate(ledger)
    assert (second.id, second.verdict, len(provider.requests) - sent) == (first.id, "passed", 4)
    assert second.spend.tokens > first.spend.tokens
    assert "a model's judgement, by claude-sonnet-4-5" in Page(html_report(second)).text

    def historical():
        return outdated(ledger, workflow.manifest, workflow.bundle("claude"), second)

    assert historical() == []
    workflow.write("manifest.toml", MANIFEST + RUBRIC.replace("kind.", "brief.") + FUNCTION)
    assert historical() == ["The judge kind or its limit has changed.", "The judge polite is new."]


def test_a_judges_call_needs_room_in_the_budget(ledger, workflow):
    provider = judged(workflow, RUBRIC).model()
    stopped = workflow.evaluate(ledger, baseline=None, budget=Budget(tokens=4000))
    assert (stopped.done, stopped.verdict) == (2, "incomplete")
    assert "The budget is 4,000 tokens" in stopped.stopped
    assert not [each for each in provider.requests if b"It is kind" in each.body]
    assert not [each for it in stopped.results for each in ledger.wait(it.trial.run_id).scores]
    assert workflow.evaluate(ledger, baseline=None, budget=Budget(tokens=20_000)).verdict == "passed"


def test_a_judge_that_cannot_work_is_refused_before_anything_is_sent(ledger, workflow):
    provider = judged(workflow, FUNCTION, "return (").model()
    with pytest.raises(JudgeError, match=r"(?s)polite cannot work.*SyntaxError"):
        workflow.evaluate(ledger)
    workflow.write("manifest.toml", MANIFEST + RUBRIC.replace("claude", "gpt"))
    with pytest.raises(JudgeError, match="lets no content go to gpt"):
        workflow.evaluate(ledger)
    assert provider.requests == []


def test_the_guide_runs(workflow, monkeypatch):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guides/judges.md").read_text("utf-8"), re.DOTALL))
    judged(workflow, blocks["toml"]).edit("manifest.toml", "retention_days = 30\n", "")
    workflow.write("judges.py", blocks["python"])
    monkeypatch.chdir(workflow.folder)
    done = CliRunner().invoke(app, blocks["sh"].split()[1:])
    assert done.exit_code == 0, done.output
    assert re.search(r"Score polite +1\.00 +1\.00 +0\.00\n +95% interval +0\.34 to 1\.00", done.output)
    assert re.search(r"Pair score clearer \(a model's judgement\) +0\.50", done.output)
    run_id = re.search(r"ev-\w+", done.output)[0] + "-track-order-c1"
    assert "honest=1 (a scripted judgement) by gpt-5@" in CliRunner().invoke(app, ["show", run_id]).output
