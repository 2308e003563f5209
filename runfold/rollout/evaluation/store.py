"""Stores evaluations: the plan on the control log, and each trial and review on the evaluations log."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final, TypeVar

from pydantic import ValidationError

from runfold.log.evaluations import REVIEW, TRIAL, by_evaluation
from runfold.projections.views.models import View
from runfold.rollout.evaluation.results import Evaluation, EvaluationError, EvaluationPlan, Review, TrialResult
from runfold.runtime.access import runtime_of
from runfold.schemas import Control
from runfold.util.config_files import digest

if TYPE_CHECKING:
    from runfold.ledger import Ledger

PLAN: Final = "evaluation"
MAX_REVIEW_MINUTES: Final = 10_000

_MOST_NOTES: Final = 10
_NOTE_CHARS: Final = 400
_Record = TypeVar("_Record", bound=View)


def evaluations(ledger: "Ledger", workflow: str | None = None) -> list[Evaluation]:
    """Returns the evaluations, the latest to start first."""
    return _with_results(ledger, [plan for plan in plans(ledger) if workflow in (None, plan.workflow)])


def evaluation_named(ledger: "Ledger", evaluation_id: str) -> Evaluation:
    """Returns the evaluation, with the notes of the runs that were not accepted, while the ledger has those runs."""
    for evaluation in _with_results(ledger, [plan for plan in plans(ledger) if plan.id == evaluation_id]):
        results = [_with_notes(ledger, evaluation, each) for each in evaluation.results]
        return evaluation.model_copy(update={"results": results})
    raise EvaluationError(f"There is no evaluation {evaluation_id!r:.80}. See: runfold evaluations list")


def latest_evaluation(
    ledger: "Ledger", workflow: str, bundle_version: str, *, scripted: bool | None = None
) -> Evaluation | None:
    """Returns the latest evaluation of that candidate, finished or not.

    Unless `scripted` chooses, a real one comes first.
    """
    wanted = [plan for plan in plans(ledger) if (plan.workflow, plan.candidate.version) == (workflow, bundle_version)]
    found = [each for each in _with_results(ledger, wanted) if scripted in (None, each.scripted)]
    return min(found, key=lambda each: each.scripted, default=None)


def enter_effort(ledger: "Ledger", run_id: str, minutes: float, *, actor: str) -> Evaluation:
    """Records how long a reviewer spent on a trial's run.

    It replaces the same reviewer's figure, and adds to another's.
    """
    if not (math.isfinite(minutes) and 0 <= minutes <= MAX_REVIEW_MINUTES):
        raise EvaluationError(f"Effort is from 0 to {MAX_REVIEW_MINUTES:,} minutes, not {minutes}.")
    for evaluation in _with_results(ledger, [plan for plan in plans(ledger) if run_id.startswith(plan.id)]):
        if any(each.is_final and each.trial.run_id == run_id for each in evaluation.results):
            review = Review(run_id=run_id, actor=actor, minutes=minutes)
            name = f"{evaluation.id}/{digest([run_id, actor])}"
            runtime_of(ledger).evaluations.set(REVIEW, name, review.model_dump_json(), actor=actor)
            return _with_results(ledger, [evaluation])[0]
    raise EvaluationError(f"No evaluation has a result from the run {run_id!r:.200}. See: runfold evaluations show ID")


def plans(ledger: "Ledger") -> list[EvaluationPlan]:
    runtime_of(ledger).check_open()
    runtime_of(ledger).controls.sync()
    found = parse_records(EvaluationPlan, runtime_of(ledger).controls.list(PLAN))
    return sorted(found, key=lambda plan: plan.started_at, reverse=True)


def save_plan(ledger: "Ledger", plan: EvaluationPlan) -> None:
    value = plan.model_dump_json(include=set(EvaluationPlan.model_fields))
    runtime_of(ledger).controls.set(PLAN, plan.id, value, actor=plan.actor)


def save_result(ledger: "Ledger", plan: EvaluationPlan, result: TrialResult) -> None:
    name = f"{plan.id}/{result.trial.fixture_id}/{result.role}/{result.repeat}"
    runtime_of(ledger).evaluations.set(TRIAL, name, result.model_dump_json(exclude={"notes"}), actor=plan.actor)


def parse_records(kind: type[_Record], controls: Iterable[Control]) -> list[_Record]:
    """Returns the controls' records. One that cannot be read raises, since it may be the one that rejects."""
    records = []
    for control in controls:
        try:
            records.append(kind.model_validate_json(control.value or ""))
        except ValidationError:
            problem = "is from a later version of runfold, or is damaged. Upgrade runfold."
            raise EvaluationError(f"The {control.kind} {control.name!r} {problem}") from None
    return records


def _with_notes(ledger: "Ledger", evaluation: Evaluation, result: TrialResult) -> TrialResult:
    if (result.trial.accepted and not evaluation.faulted(result)) or not (run := ledger.view(result.trial.run_id)):
        return result
    notes = [*(run.verdict_reason or result.trial.error or "").splitlines(), *evaluation.judges_comments(result, run)]
    return result.model_copy(update={"notes": [each[:_NOTE_CHARS] for each in notes[:_MOST_NOTES]]})


def _with_results(ledger: "Ledger", wanted: list[EvaluationPlan]) -> list[Evaluation]:
    trials, reviews = (
        by_evaluation(runtime_of(ledger).evaluations, each) if wanted else {} for each in (TRIAL, REVIEW)
    )
    found = []
    for plan in wanted:
        its = {
            "results": parse_records(TrialResult, trials[plan.id]),
            "reviews": parse_records(Review, reviews[plan.id]),
        }
        found.append(Evaluation.model_validate(dict(plan) | its))
    return found
