"""Puts an evaluation's values into words, the same in the terminal and in the report."""

import math

from runfold.rollout.corpus.gates import Gate
from runfold.rollout.evaluation.comparison import Figure, Unit
from runfold.rollout.evaluation.results import BundleRole, EvaluatedJudge, Evaluation, Spend, TrialResult


def amount(value: float, unit: Unit, *, signed: bool = False) -> str:
    said = _size(abs(value), unit, signed)
    is_zero = not any(digit in said for digit in "123456789")
    return ("" if is_zero else "-" if value < 0 else "+" * signed) + said


def _size(size: float, unit: Unit, signed: bool) -> str:
    match unit:
        case "percent":
            return f"{size * 100:.1f}{' pt' if signed else '%'}"
        case "minutes":
            return f"{size:,.1f} min"
        case "seconds":
            return f"{size * 1000:.0f} ms" if size < 1 else f"{size:,.2f} s"
        case "score":
            return f"{size:.2f}"
        case "tokens":
            return f"{size:,.0f}"
        case "usd":  # Three figures, so that what is cheap does not look free.
            return f"${size:,.{min(max(2, 2 - math.floor(math.log10(size or 1))), 12)}f}"


def value(figure: Figure, unit: Unit, *, signed: bool = False) -> str:
    if figure.value is None:
        return figure.note or "-"
    return f"{'at least ' * figure.is_floor}{amount(figure.value, unit, signed=signed)}"


def interval(figure: Figure, unit: Unit, *, signed: bool = False) -> str:
    if figure.low is None or figure.high is None:
        return "" if figure.value is None else "too few fixtures for an interval"
    return f"{amount(figure.low, unit, signed=signed)} to {amount(figure.high, unit, signed=signed)}"


def spent(spend: Spend) -> str:
    if not spend.unpriced_calls:
        return amount(spend.usd, "usd")
    return f"at least {amount(spend.usd, 'usd')}" if spend.usd else "unpriced"


def spent_in_all(evaluation: Evaluation) -> str:
    return spent(evaluation.spend) + " (scripted: nothing was paid)" * evaluation.is_rehearsal


def needed_by(judge: EvaluatedJudge) -> str:
    limit = f"at most {judge.max_below_percent:g}% of runs under {judge.at_least:g}"
    return f"{judge.version}, {limit if judge.required else 'not required'}"


def gate(evaluation: Evaluation, role: BundleRole, which: Gate) -> str:
    breached, runs = evaluation.breaches(role)[which], len(evaluation.of(role))
    return f"breached in {breached:,} of {runs:,}" if breached else f"clear in {runs:,}" if runs else "not tried"


def outcome(result: TrialResult) -> str:
    if result.trial.breaches:
        return "breached " + ", ".join(dict.fromkeys(each.gate for each in result.trial.breaches))
    said = "accepted" if result.trial.accepted else "no answer" if result.trial.error else "failed the task"
    return ", ".join([said, *(f"{name} {it.error or f'{it.value:.2g}'}" for name, it in result.scores.items())])


def notes(result: TrialResult) -> list[str]:
    return result.notes or ([] if result.trial.accepted else ["The ledger no longer has its run."])


def worst_first(evaluation: Evaluation, *, every_run: bool = False) -> list[TrialResult]:
    """Returns the runs that were not accepted or that a judge faulted, the candidate's and the breaches first."""
    found = [each for each in evaluation.results if every_run or not each.trial.accepted or evaluation.faulted(each)]
    return sorted(found, key=lambda each: (each.role != "candidate", not each.trial.breaches, each.trial.accepted))
