"""Tries a candidate bundle beside a baseline on a frozen corpus. See `docs/evaluation.md`."""

from typing import TYPE_CHECKING, Final

from runfold import lazy

if TYPE_CHECKING:
    from runfold.rollout.evaluation.budgets import Budget
    from runfold.rollout.evaluation.comparing import compare
    from runfold.rollout.evaluation.currency import outdated
    from runfold.rollout.evaluation.report import html_report
    from runfold.rollout.evaluation.results import Criteria, Evaluation, EvaluationError, Verdict
    from runfold.rollout.evaluation.running import evaluate
    from runfold.rollout.evaluation.shelf import enter_effort, evaluation_named, evaluations, latest_evaluation
    from runfold.rollout.evaluation.sitting import Progress

# Reading a verdict needs none of what runs trials.
_HOMES: Final = {
    "Budget": "budgets",
    "compare": "comparing",
    "outdated": "currency",
    "html_report": "report",
    **dict.fromkeys(("Criteria", "Evaluation", "EvaluationError", "Verdict"), "results"),
    "evaluate": "running",
    "Progress": "sitting",
    **dict.fromkeys(("enter_effort", "evaluation_named", "evaluations", "latest_evaluation"), "shelf"),
}

__all__ = [
    "Budget",
    "Criteria",
    "Evaluation",
    "EvaluationError",
    "Progress",
    "Verdict",
    "compare",
    "enter_effort",
    "evaluate",
    "evaluation_named",
    "evaluations",
    "html_report",
    "latest_evaluation",
    "outdated",
]

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _HOMES)
