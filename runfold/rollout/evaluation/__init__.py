"""Tries a candidate bundle beside a baseline on a frozen corpus. See `docs/guides/evaluation.md`."""

from runfold.rollout.evaluation.budgets import Budget, Rate
from runfold.rollout.evaluation.comparison import compare
from runfold.rollout.evaluation.decisions import outdated
from runfold.rollout.evaluation.report import html_report
from runfold.rollout.evaluation.results import Criteria, EvaluationError
from runfold.rollout.evaluation.runner import evaluate

__all__ = ["Budget", "Criteria", "EvaluationError", "Rate", "compare", "evaluate", "html_report", "outdated"]
