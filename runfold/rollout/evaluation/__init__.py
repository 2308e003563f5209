"""Tries a candidate bundle beside a baseline on a frozen corpus. See `docs/evaluation.md`."""

import importlib
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from runfold.rollout.evaluation.budgets import Budget
    from runfold.rollout.evaluation.comparing import compare
    from runfold.rollout.evaluation.currency import outdated
    from runfold.rollout.evaluation.report import html_report
    from runfold.rollout.evaluation.results import Criteria, Evaluation, EvaluationError, Verdict
    from runfold.rollout.evaluation.running import evaluate
    from runfold.rollout.evaluation.shelf import enter_effort, evaluation_named, evaluations, latest_evaluation
    from runfold.rollout.evaluation.sitting import Progress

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


def __getattr__(name: str) -> Any:
    """Reading a verdict needs none of what runs trials."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
