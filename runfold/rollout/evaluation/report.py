"""Words an evaluation for the terminal and for its report: one HTML file, which loads nothing and runs nothing."""

import math
import re
from collections.abc import Sequence
from datetime import UTC
from typing import Final

from jinja2 import Environment, PackageLoader, StrictUndefined

from runfold.rollout.bundles import LAYERS
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.evaluation.comparison import Figure, Unit, caveats, compare
from runfold.rollout.evaluation.results import BundleRole, Evaluation, Spend, TrialResult

SCRIPTED_NOTE: Final = "The scripted provider answered. This shows that the machinery works, and nothing of any model."
_UNSEEN: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def amount(value: float, unit: Unit, *, signed: bool = False) -> str:
    size = abs(value)
    places = min(max(2, 2 - math.floor(math.log10(size or 1))), 12)  # Three figures: what is cheap must not look free.
    said = {
        "percent": f"{size * 100:.1f}{' pt' if signed else '%'}",
        "minutes": f"{size:,.1f} min",
        "seconds": f"{size * 1000:.0f} ms" if size < 1 else f"{size:,.2f} s",
        "score": f"{size:.2f}",
        "tokens": f"{size:,.0f}",
        "usd": f"${size:,.{places}f}",
    }[unit]
    return ("-" if value < 0 else "+" * signed) + said if re.search("[1-9]", said) else said


def value_and_interval(figure: Figure, unit: Unit, *, signed: bool = False) -> tuple[str, str]:
    if figure.value is None:
        return figure.note or "-", ""
    bounds = [amount(each, unit, signed=signed) for each in (figure.low, figure.high) if each is not None]
    return "at least " * figure.is_floor + amount(figure.value, unit, signed=signed), " to ".join(bounds)


def spent(spend: Spend) -> str:
    said = "at least " * bool(spend.unpriced_calls) + amount(spend.usd, "usd")
    return "unpriced" if spend.unpriced_calls and not spend.usd else said


def facts(evaluation: Evaluation) -> dict[str, str | None]:
    """Returns what the verdict rests on, beside the bundles."""
    criteria, date = evaluation.criteria, (evaluation.finished_at or evaluation.started_at).astimezone(UTC)
    drop = f", and at most {criteria.max_drop_points:g} points below the baseline's" if evaluation.baseline else ""
    judges = []
    for name, judge in evaluation.judges.items():
        limit = f"at most {judge.max_below_percent:g}% of runs under {judge.at_least:g}"
        judges.append(f"{judge.title(name)} {judge.version}, {limit if judge.required else 'not required'}")
    return {
        "changes": ", ".join(evaluation.changed_layers),
        "exception": evaluation.exception,
        "corpus": evaluation.corpus_version,
        "trials": f"{evaluation.done:,} of {evaluation.trials:,}; repeats {evaluation.repeats}, seed {evaluation.seed}",
        "needed": f"Task success of {criteria.min_success_percent:g}%{drop}",
        "judges": "; ".join(judges),
        "policy": evaluation.policy_version or "the corpus's own",
        "retention": evaluation.retention_version,
        "prices": evaluation.price_version,
        "date": f"{date:%Y-%m-%d %H:%M} UTC, by {evaluation.actor} on runfold {evaluation.runfold_version}",
        "spent": spent(evaluation.spend) + " (scripted: nothing was paid)" * evaluation.is_rehearsal,
    }


def gate_status(evaluation: Evaluation, role: BundleRole, gate: Gate) -> str:
    breached, runs = evaluation.breaches(role)[gate], len(evaluation.of(role))
    return f"breached in {breached:,} of {runs:,}" if breached else f"clear in {runs:,}" if runs else "not tried"


def outcome(result: TrialResult) -> str:
    if result.trial.breaches:
        return "breached " + ", ".join(each.gate for each in result.trial.breaches)
    said = "accepted" if result.trial.accepted else "no answer" if result.trial.error else "failed the task"
    return ", ".join([said, *(f"{name} {it.error or f'{it.value:.2g}'}" for name, it in result.scores.items())])


def worst_first(evaluation: Evaluation) -> list[TrialResult]:
    """Returns the runs: first those that fell short, and among them the candidate's and the breaches."""
    by_role = sorted(evaluation.results, key=lambda each: (each.role != "candidate", not each.trial.breaches))
    return sorted(by_role, key=evaluation.fell_short, reverse=True)


def html_report(evaluation: Evaluation, historical: Sequence[str] = ()) -> str:
    """Returns the report's HTML. `historical` is what `outdated` says of the evaluation."""
    helpers = (amount, caveats, compare, facts, Gate, gate_status, outcome, spent, value_and_interval, worst_first)
    known = {each.__name__: each for each in helpers} | {"LAYERS": LAYERS, "SCRIPTED_NOTE": SCRIPTED_NOTE}
    templates = Environment(loader=PackageLoader("runfold", ""), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("rollout/evaluation/report.html", globals=known)
    html = page.render(evaluation=evaluation, historical=historical).lstrip()
    return _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), html)
