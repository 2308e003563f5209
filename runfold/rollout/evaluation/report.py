"""Words an evaluation for the terminal and for its report: one HTML file, which loads nothing and runs nothing."""

import html
import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC
from importlib.resources import files
from typing import Final

from runfold.rollout.bundles import LAYERS
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.evaluation.comparison import Comparison, Figure, Unit, caveats, compare
from runfold.rollout.evaluation.results import BundleRole, Evaluation, Spend, TrialResult

SCRIPTED_NOTE: Final = "The scripted provider answered. This shows that the machinery works, and nothing of any model."
_TONES: Final = {"passed": "good", "rejected": "bad", "incomplete": "warn", "breached": "bad", "clear": "good"}
_UNSEEN: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_HEAD: Final = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
_LEADS: Final = {
    "Hard gates": "One breach in one run rejects the candidate, whatever its averages.",
    "Measures": "Task success is among the runs that cleared the gates. The rest are means over accepted runs, which "
    "also did the task, and their cost carries that of every failed run. Intervals are at 95%, over fixtures.",
    "Revisions": "The verdict holds for these, and for no others.",
    "Limits": "This is about these bundles on this corpus, on this date. It ranks no provider.",
    "Runs": "Those that fell short come first. To see what happened in one: runfold replay RUN",
}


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


class _Html(str):
    """Markup. Any other string is escaped, so text stays text."""


def html_report(evaluation: Evaluation, historical: Sequence[str] = ()) -> str:
    """Returns the report's HTML. `historical` is what `outdated` says of the evaluation."""
    sides, verdict = evaluation.contenders, evaluation.verdict
    names = " against ".join(each.name for each in sides.values())
    titles = [f"{role.title()}: {each.name}" for role, each in sides.items()]
    reasons = evaluation.reasons or ["The candidate cleared every gate, and meets every limit."]
    gates = [[gate, *(_pill(gate_status(evaluation, role, gate)) for role in sides)] for gate in Gate]
    measures = [_measure(row, evaluation.complete and not evaluation.failed_gates) for row in compare(evaluation)]
    revisions = [
        ["Bundle", *(_tag("code", each.version) for each in sides.values())],
        ["Served by", *(", ".join([it.target_name, *evaluation.served_models(role)]) for role, it in sides.items())],
        *([layer.title(), *(_tag("code", each.layers[layer]) for each in sides.values())] for layer in LAYERS),
    ]
    terms = [_tag("div", _tag("dt", name.title()), _tag("dd", it)) for name, it in facts(evaluation).items() if it]
    runs = [_run(each, evaluation.fell_short(each)) for each in worst_first(evaluation)]
    main = _tag(
        "main",
        _tag("header", _tag("p.soft", f"Evaluation {evaluation.id} of {evaluation.workflow}"), _tag("h1", names)),
        _notice("wait", "Scripted", [SCRIPTED_NOTE]) if evaluation.scripted else "",
        _notice("warn", "Historical until it is retested", historical) if historical else "",
        _notice("plain" if historical else _TONES[verdict], verdict.title(), reasons),
        _section("Hard gates", _table(["Gate", *titles], gates)),
        _section("Measures", _table(["Measure", *titles, *["Difference"] * bool(evaluation.baseline)], measures)),
        _section("Revisions", _table(["Layer", *titles], revisions), _tag("dl", *terms)),
        _section("Limits", _tag("ul.listed", *(_tag("li", each) for each in caveats(evaluation)))),
        _section("Runs", _table(["Fixture", "Outcome", "Time and cost", "Run"], runs)),
    )
    sheets = files("runfold") / "console/styles/theme.css", files(__package__) / "report.css"
    style = _tag("style", *(_Html(sheet.read_text("utf-8")) for sheet in sheets))
    title = _tag("title", f"{'Scripted: ' * evaluation.scripted}{evaluation.workflow}, {names}")
    return f'<!doctype html>\n<html lang="en"><head>{_HEAD}{title}{style}</head><body>{main}</body></html>\n'


def _tag(selector: str, *children: str, attributes: str = "") -> _Html:
    """Returns an element. `selector` is its name and its classes, as in CSS."""
    name, *classes = selector.split(".")
    attributes += f' class="{" ".join(classes)}"' if classes else ""
    escaped = "".join(each if isinstance(each, _Html) else html.escape(each) for each in children)
    visible = _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), escaped)
    return _Html(f"<{name}{attributes}>{visible}</{name}>")


def _table(titles: Iterable[str], rows: Iterable[Sequence[str]]) -> _Html:
    head = _tag("thead", _tag("tr", *(_tag("th", title) for title in titles)))
    body = _tag("tbody", *(_tag("tr", _tag("th", row[0]), *(_tag("td", it) for it in row[1:])) for row in rows))
    return _tag("div.scroll", _tag("table", head, body), attributes=' tabindex="0"')


def _section(title: str, *children: str) -> _Html:
    return _tag("section", _tag("h2", title), _tag("p", _LEADS[title]), *children)


def _notice(tone: str, title: str, lines: Sequence[str]) -> _Html:
    return _tag(f"div.notice.{tone}", _tag("h2", title), _tag("ul", *(_tag("li", line) for line in lines)))


def _pill(said: str, usual_tone: str = "plain") -> _Html:
    return _tag(f"span.pill.{_TONES.get(said.split()[0], usual_tone)}", said)


def _measure(row: Comparison, counts: bool) -> list[str]:
    """Returns the row's cells. A difference is coloured if it `counts` and its interval leaves out 0."""
    cells = [row.title]
    for figure in filter(None, (row.candidate, row.baseline, row.difference)):
        value, interval = value_and_interval(figure, row.unit, signed=figure is row.difference)
        if figure.value is None:
            cells.append(_tag("span.soft", value))
            continue
        is_clear = counts and figure is row.difference and not (figure.low or 0) <= 0 <= (figure.high or 0)
        tone = ".toned.good" if (figure.value > 0) == row.more_is_better else ".toned.bad"
        runs = f"{figure.runs:,} run{'s' * (figure.runs != 1)}" if figure.runs else None
        lines = filter(None, [interval or "too few fixtures for an interval", runs, figure.note])
        cells.append(_tag("div", _tag("span.figure" + tone * is_clear, value), *(_tag("small", it) for it in lines)))
    return cells


def _run(result: TrialResult, fell_short: bool) -> list[str]:
    return [
        _tag("div", result.trial.fixture_id, _tag("small", f"{result.role}, {result.trial.kind.replace('_', ' ')}")),
        _pill(outcome(result), "warn" if fell_short else "good"),
        _tag("div", amount(result.trial.seconds, "seconds"), _tag("small", spent(result.spend))),
        _tag("div", *(_tag("p", note) for note in result.notes), _tag("small", _tag("code", result.trial.run_id))),
    ]
