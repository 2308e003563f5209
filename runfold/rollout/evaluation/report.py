"""Renders an evaluation as one HTML file, which loads nothing and runs nothing.

It is built as a tree, so text stays text.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import Final
from xml.etree.ElementTree import Element, tostring

from runfold.rollout.bundles import LAYERS
from runfold.rollout.corpus.gates import Gate
from runfold.rollout.evaluation import text
from runfold.rollout.evaluation.comparison import Comparison, Figure, Unit, caveats, compare
from runfold.rollout.evaluation.results import SCRIPTED_NOTE, BundleRole, Evaluation, EvaluationVerdict, TrialResult

_Node = Element | str | None
_Row = list[_Node | list[_Node]]

_TONES: Final[dict[BundleRole, str]] = {"candidate": "brand", "baseline": "plain"}
_VERDICT_TONES: Final = {
    EvaluationVerdict.PASSED: "good",
    EvaluationVerdict.REJECTED: "bad",
    EvaluationVerdict.INCOMPLETE: "warn",
}
_UNSEEN: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_REPLAY: Final = "To see what happened in one: runfold replay RUN"
_CONTENT_POLICY: Final = "default-src 'none'; style-src 'unsafe-inline'"


def html_report(evaluation: Evaluation, historical: Sequence[str] = ()) -> str:
    """Returns the report's HTML. `historical` is what `outdated` says of the evaluation."""
    names = " against ".join(each.name for each in evaluation.contenders.values())
    style = Element("style")
    sheets = files("runfold") / "console/styles/theme.css", files(__package__) / "report.css"
    style.text = "".join(sheet.read_text("utf-8") for sheet in sheets)
    head = _tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _CONTENT_POLICY}),
        _tag("title", f"{'Scripted: ' * evaluation.scripted}{evaluation.workflow}, {names}"),
        style,
    )
    when = _utc_text(evaluation.finished_at or evaluation.started_at)
    faults, every = text.worst_first(evaluation), evaluation.results
    main = _tag(
        "main",
        _tag(
            "header",
            _tag("p", f"runfold evaluation of {evaluation.workflow}", css="soft"),
            _tag("h1", names),
            _tag("p", f"{when} · ", _tag("code", evaluation.id), css="soft"),
        ),
        _notice("wait", "Scripted", [SCRIPTED_NOTE]) if evaluation.scripted else None,
        _notice("warn", "Historical until it is retested", historical) if historical else None,
        _verdict(evaluation, bool(historical)),
        _gates(evaluation),
        _measures(evaluation),
        _section("Runs that fell short", _REPLAY, _runs(evaluation, faults)) if faults else None,
        _revisions(evaluation),
        _limits(evaluation),
        _tag("section", _tag("details", _tag("summary", f"All {len(every):,} runs"), _runs(evaluation, every))),
    )
    page = _tag("html", head, _tag("body", main), lang="en")
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _tag(name: str, *children: _Node, css: str = "", **attributes: str) -> Element:
    element = Element(name, attributes | ({"class": css} if css else {}))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child:
            escaped = _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), child)
            if len(element):
                element[-1].tail = (element[-1].tail or "") + escaped
            else:
                element.text = (element.text or "") + escaped
    return element


def _table(titles: Iterable[_Node], rows: Iterable[_Row]) -> Element:
    def row(cells: _Row) -> Element:
        first, *rest = (cell if isinstance(cell, list) else [cell] for cell in cells)
        return _tag("tr", _tag("th", *first, scope="row"), *(_tag("td", *cell) for cell in rest))

    head = _tag("thead", _tag("tr", *(_tag("th", title, scope="col") for title in titles)))
    return _tag("div", _tag("table", head, _tag("tbody", *map(row, rows))), css="scroll", tabindex="0")


def _section(title: str, lead: str, *children: _Node) -> Element:
    return _tag("section", _tag("h2", title), _tag("p", lead), *children)


def _notice(tone: str, title: str, lines: Sequence[str]) -> Element:
    return _tag("div", _tag("h2", title), _tag("ul", *(_tag("li", line) for line in lines)), css=f"notice {tone}")


def _pill(label: str, tone: str) -> Element:
    return _tag("span", label, css=f"pill {tone}")


def _utc_text(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _sides(evaluation: Evaluation) -> list[_Node]:
    return [
        _tag("span", f"{role.title()}: {each.name}", css=f"key {_TONES[role]}")
        for role, each in evaluation.contenders.items()
    ]


def _verdict(evaluation: Evaluation, is_historical: bool) -> Element:
    clear = f"{evaluation.candidate.name} cleared every gate in {len(evaluation.of('candidate')):,} runs."
    tone = "plain" if is_historical else _VERDICT_TONES[evaluation.verdict]
    return _notice(tone, evaluation.verdict.title(), evaluation.reasons or [f"{clear} It meets every limit."])


def _gates(evaluation: Evaluation) -> Element:
    def cell(role: BundleRole, gate: Gate) -> Element:
        tone = "bad" if evaluation.breaches(role)[gate] else "good" if evaluation.of(role) else "plain"
        return _pill(text.gate(evaluation, role, gate), tone)

    rows: list[_Row] = [
        [gate.replace("_", " ").capitalize(), *(cell(role, gate) for role in evaluation.contenders)] for gate in Gate
    ]
    lead = "One breach in one run rejects the candidate, whatever its averages."
    return _section("Hard gates", lead, _table(["Gate", *_sides(evaluation)], rows))


def _measures(evaluation: Evaluation) -> Element:
    def row(each: Comparison) -> _Row:
        sides = [figure for figure in (each.candidate, each.baseline) if figure]
        cells: _Row = [each.title, *(_figure(figure, each.unit) for figure in sides), _plot(sides)]
        if change := each.difference:
            is_clear = change.low is not None and change.high is not None and not change.low <= 0 <= change.high
            tone = "good" if ((change.value or 0) > 0) == each.more_is_better else "bad"
            counts = is_clear and evaluation.complete and not evaluation.failed_gates
            cells.append(_figure(change, each.unit, tone=tone if counts else "", signed=True))
        return cells

    titles = ["Measure", *_sides(evaluation), "Interval, from 0", *(["Difference"] if evaluation.baseline else [])]
    lead = (
        "Task success is among the runs that cleared the gates. The rest are means over accepted runs, which also did "
        "the task, and their cost carries that of every failed run. Intervals are at 95%, over fixtures."
    )
    return _section("Measures", lead, _table(titles, map(row, compare(evaluation))))


def _figure(figure: Figure, unit: Unit, *, tone: str = "", signed: bool = False) -> list[_Node]:
    said = text.value(figure, unit, signed=signed)
    if figure.value is None:
        return [_tag("span", said, css="soft")]
    runs = f"{figure.runs:,} run{'s' * (figure.runs != 1)}" if figure.runs else None
    basis = ", ".join(filter(None, [runs, figure.note]))
    lines = text.interval(figure, unit, signed=signed), basis
    css = f"figure toned {tone}" if tone else "figure"
    return [_tag("span", said, css=css), *(_tag("small", line) for line in lines if line)]


def _plot(figures: Sequence[Figure]) -> Element | None:
    """Returns a plot of the intervals. It repeats the cells beside it, so a screen reader passes over it."""
    if not (top := max(figure.high or figure.value or 0 for figure in figures)):
        return None
    plot = Element("svg", {"class": "plot", "aria-hidden": "true"})
    for figure, tone, y in zip(figures, _TONES.values(), ("11", "27"), strict=False):
        if figure.value is not None:
            bounds = (figure.value if each is None else each for each in (figure.low, figure.value, figure.high))
            low, value, high = (f"{each / top * 92 + 2:.1f}%" for each in bounds)
            marks = Element("line", x1=low, x2=high, y1=y, y2=y), Element("circle", cx=value, cy=y, r="5")
            plot.extend([Element("line", x1="2%", x2="94%", y1=y, y2=y), _tag("g", *marks, css=tone)])
    return plot


def _runs(evaluation: Evaluation, results: Iterable[TrialResult]) -> Element:
    def row(each: TrialResult) -> _Row:
        is_good = each.trial.accepted and not evaluation.faulted(each)
        return [
            [each.trial.fixture_id, _tag("small", f"{each.role}, {each.trial.kind.replace('_', ' ')}")],
            _pill(text.outcome(each), "bad" if each.trial.breaches else "good" if is_good else "warn"),
            [text.amount(each.trial.seconds, "seconds"), _tag("small", text.spent(each.spend))],
            [*(_tag("p", note) for note in text.notes(each)), _tag("small", _tag("code", each.trial.run_id))],
        ]

    return _table(["Fixture", "Outcome", "Time and cost", "Run"], map(row, results))


def _revisions(evaluation: Evaluation) -> Element:
    sides = evaluation.contenders
    rows: list[_Row] = [
        ["Bundle", *(_tag("code", each.version) for each in sides.values())],
        ["Target", *(each.target_name for each in sides.values())],
        ["Served by", *(", ".join(evaluation.served_models(role)) or "-" for role in sides)],
    ]
    for layer in LAYERS:
        title = [f"{layer.title()} ", _pill("changed", "brand") if layer in evaluation.changed_layers else None]
        rows.append([title, *(_tag("code", each.layers[layer]) for each in sides.values())])
    criteria, count = evaluation.criteria, sum(evaluation.fixtures.values())
    drop = f", and at most {criteria.max_drop_points:g} points below the baseline's" if evaluation.baseline else ""
    facts = {
        "Exception": evaluation.exception,
        "Corpus": f"{evaluation.corpus_version}, {count:,} fixtures",
        "Trials": f"{evaluation.done:,} of {evaluation.trials:,}; repeats {evaluation.repeats}, seed {evaluation.seed}",
        "Needed": f"Task success of {criteria.min_success_percent:g}%{drop}",
        **{f"Judge {name}": text.needed_by(judge) for name, judge in evaluation.judges.items()},
        "Policy": evaluation.policy_version or "the corpus's own",
        "Retention": evaluation.retention_version,
        "Spent": text.spent_in_all(evaluation),
        "Prices": evaluation.price_version,
        "runfold": evaluation.runfold_version,
        "Started": f"{_utc_text(evaluation.started_at)} by {evaluation.actor}",
        "Finished": evaluation.finished_at and _utc_text(evaluation.finished_at),
    }
    terms = (part for name, fact in facts.items() if fact for part in (_tag("dt", name), _tag("dd", fact)))
    lead = "The verdict holds for these, and for no others."
    return _section("Revisions", lead, _table(["Layer", *_sides(evaluation)], rows), _tag("dl", *terms))


def _limits(evaluation: Evaluation) -> Element:
    lead = "This is about these bundles on this corpus, on this date. It ranks no provider."
    return _section("Limits", lead, _tag("ul", *(_tag("li", each) for each in caveats(evaluation)), css="listed"))
