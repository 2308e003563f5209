"""Tries a candidate bundle beside a baseline on a frozen corpus. See `docs/guides/evaluation.md`."""

from typing import TYPE_CHECKING, Final

from runfold.util import lazy

if TYPE_CHECKING:
    from runfold.rollout.evaluation.budgets import Budget, Rate
    from runfold.rollout.evaluation.comparison import compare
    from runfold.rollout.evaluation.report import html_report
    from runfold.rollout.evaluation.results import Criteria, Evaluation, EvaluationError, EvaluationVerdict
    from runfold.rollout.evaluation.runner import Progress, evaluate
    from runfold.rollout.evaluation.staleness import outdated
    from runfold.rollout.evaluation.store import enter_effort, evaluation_named, evaluations, latest_evaluation

# Reading a verdict needs none of what runs trials.
_MODULES: Final = {
    **dict.fromkeys(("Budget", "Rate"), "budgets"),
    "compare": "comparison",
    "outdated": "staleness",
    "html_report": "report",
    **dict.fromkeys(("Criteria", "Evaluation", "EvaluationError", "EvaluationVerdict"), "results"),
    "evaluate": "runner",
    "Progress": "runner",
    **dict.fromkeys(("enter_effort", "evaluation_named", "evaluations", "latest_evaluation"), "store"),
}

__all__ = [
    "Budget",
    "Criteria",
    "Evaluation",
    "EvaluationError",
    "EvaluationVerdict",
    "Progress",
    "Rate",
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
    __getattr__ = lazy.exports(__name__, _MODULES)
