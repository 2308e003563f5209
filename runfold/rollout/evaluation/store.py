"""Keeps plans and decisions on the control log, and each trial and review on the evaluations log."""

from collections.abc import Callable, Iterable
from typing import Final, TypeVar

from pydantic import ValidationError

from runfold.ledger import Ledger
from runfold.log.evaluations import REVIEW, TRIAL, by_evaluation
from runfold.projections.views.models import View
from runfold.rollout.evaluation import results
from runfold.rollout.evaluation.results import Evaluation, EvaluationError, EvaluationPlan, Review, TrialResult
from runfold.rollout.judges import ERROR_SUFFIX
from runfold.runtime.access import runtime_of
from runfold.schemas import Control
from runfold.schemas.scores import JUDGES_SOURCES
from runfold.util.config_files import digest

PLAN: Final = "evaluation"
DECISION: Final = "decision"
_MOST_MINUTES: Final = 10_000
_MOST_NOTES: Final = 10
_NOTE_CHARS: Final = 400
_Record = TypeVar("_Record", bound=View)


def evaluations(ledger: Ledger, only: Callable[[EvaluationPlan], bool] = lambda plan: True) -> list[Evaluation]:
    """Returns the evaluations, the latest to start first."""
    runtime = runtime_of(ledger)
    runtime.check_open()
    runtime.controls.sync()
    plans = filter(only, _parsed(EvaluationPlan, runtime.controls.list(PLAN)))
    if not (wanted := sorted(plans, key=lambda plan: plan.started_at, reverse=True)):
        return []
    trials, reviews = by_evaluation(runtime.evaluations, TRIAL), by_evaluation(runtime.evaluations, REVIEW)
    return [
        Evaluation(**dict(it), results=_parsed(TrialResult, trials[it.id]), reviews=_parsed(Review, reviews[it.id]))
        for it in wanted
    ]


def evaluation_named(ledger: Ledger, evaluation_id: str) -> Evaluation:
    """Returns the evaluation, with notes on the runs that fell short. Those are content, so only a run has them."""
    for found in evaluations(ledger, lambda plan: plan.id == evaluation_id):
        noted = [_with_notes(ledger, found, each) if found.fell_short(each) else each for each in found.results]
        return found.model_copy(update={"results": noted})
    raise EvaluationError(f"There is no evaluation {evaluation_id!r:.80}. See: runfold evaluations list")


def latest_evaluation(ledger: Ledger, workflow: str, version: str, scripted: bool | None = None) -> Evaluation | None:
    """Returns the candidate's latest evaluation, finished or not. Unless `scripted` chooses, a real one comes first."""
    found = evaluations(ledger, lambda plan: (plan.workflow, plan.candidate.version) == (workflow, version))
    return min((each for each in found if scripted in (None, each.scripted)), key=lambda it: it.scripted, default=None)


def decisions(ledger: Ledger, workflow: str) -> list[results.DecisionRecord]:
    """Returns the workflow's decision records, the latest first. None is ever replaced."""
    runtime_of(ledger).controls.sync()
    records = _parsed(results.DecisionRecord, runtime_of(ledger).controls.list(DECISION))
    return sorted((each for each in records if each.workflow == workflow), key=lambda each: each.at, reverse=True)


def decision_for(ledger: Ledger, workflow: str, version: str, *, scripted: bool) -> results.DecisionRecord | None:
    """Returns the bundle's latest decision, if that approves it."""
    found = [it for it in decisions(ledger, workflow) if (it.bundle_version, it.scripted) == (version, scripted)]
    return found[0] if found and found[0].outcome == "approve" else None


def enter_effort(ledger: Ledger, run_id: str, minutes: float, *, actor: str) -> Evaluation:
    """Records how long a reviewer spent on a run. It replaces that reviewer's figure, and adds to another's."""
    if not 0 <= minutes <= _MOST_MINUTES:
        raise EvaluationError(f"Effort is from 0 to {_MOST_MINUTES:,} minutes, not {minutes}.")
    review = Review(run_id=run_id, actor=actor, minutes=minutes).model_dump_json()
    for found in evaluations(ledger, lambda plan: run_id.startswith(plan.id)):
        if any(each.is_final and each.trial.run_id == run_id for each in found.results):
            runtime_of(ledger).evaluations.set(REVIEW, f"{found.id}/{digest([run_id, actor])}", review, actor=actor)
            return found
    raise EvaluationError(f"No evaluation has a result from the run {run_id!r:.200}. See: runfold evaluations show ID")


def save_plan(ledger: Ledger, plan: EvaluationPlan, **changes: object) -> None:
    value = plan.model_copy(update=changes).model_dump_json(include=set(EvaluationPlan.model_fields))
    runtime_of(ledger).controls.set(PLAN, plan.id, value, actor=plan.actor)


def save_result(ledger: Ledger, plan: EvaluationPlan, result: TrialResult) -> None:
    name = f"{plan.id}/{result.trial.fixture_id}/{result.role}/{result.repeat}"
    runtime_of(ledger).evaluations.set(TRIAL, name, result.model_dump_json(exclude={"notes"}), actor=plan.actor)


def _parsed(kind: type[_Record], controls: Iterable[Control]) -> list[_Record]:
    """Returns the controls' records. One that cannot be read raises, since it may be the one that rejects."""
    records = []
    for control in controls:
        try:
            records.append(kind.model_validate_json(control.value or ""))
        except ValidationError:
            problem = "is from a later version of runfold, or is damaged. Upgrade runfold."
            raise EvaluationError(f"The {control.kind} {control.name!r} {problem}") from None
    return records


def _with_notes(ledger: Ledger, evaluation: Evaluation, result: TrialResult) -> TrialResult:
    if not (run := ledger.view(result.trial.run_id)):
        return result.model_copy(update={"notes": ["The ledger no longer has its run."]})
    notes = (run.verdict_reason or result.trial.error or "").splitlines()
    faulting = {(name, evaluation.judges[name].version) for name in evaluation.faulted(result)}
    for score in (each for each in run.scores if each.comment and each.source in JUDGES_SOURCES):
        if (score.name.removesuffix(ERROR_SUFFIX), (score.actor or "").rpartition("@")[2]) in faulting:
            notes.append(f"{score.name}: {score.comment}")
    return result.model_copy(update={"notes": [each[:_NOTE_CHARS] for each in notes[:_MOST_NOTES]]})
