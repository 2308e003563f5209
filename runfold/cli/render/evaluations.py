"""Shows an evaluation, for the commands that run one and those that read one."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from runfold.cli.output import layout, phrases, terminal
from runfold.cli.output.layout import Column
from runfold.cli.output.terminal import Line, Span
from runfold.schemas import RunfoldError
from runfold.util.private_files import private_opener

if TYPE_CHECKING:
    from runfold.rollout.evaluation import Evaluation
    from runfold.rollout.evaluation.comparison import Figure, Unit

Folder = Annotated[
    Path, typer.Argument(metavar="[FOLDER]", help="The workflow's folder.  [default: .]", show_default=False)
]

_STYLES: Final = {"passed": "bold green", "rejected": "bold red", "incomplete": "bold yellow"}
_MOST_FAULTS: Final = 10


def styled_verdict(evaluation: "Evaluation") -> Span:
    return f"{evaluation.verdict}{' (scripted)' * evaluation.scripted}", _STYLES[evaluation.verdict]


def evaluation_json(evaluation: "Evaluation", historical: Sequence[str]) -> dict[str, Any]:
    from runfold.rollout.evaluation.comparison import caveats, compare

    measures = [each.model_dump(mode="json") for each in compare(evaluation)]
    more = {"historical": list(historical), "measures": measures, "caveats": caveats(evaluation)}
    return evaluation.model_dump(mode="json") | more


def write_report(path: Path, evaluation: "Evaluation", historical: Sequence[str]) -> None:
    from runfold.rollout.evaluation import html_report

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8", opener=private_opener) as file:  # It quotes prompts and replies.
            file.write(html_report(evaluation, historical))
    except OSError as error:
        remedy = f"The results are kept. Write it with: runfold evaluations show {evaluation.id} --report FILE"
        raise RunfoldError(f"The report cannot be written to {path}: {error.strerror}. {remedy}") from None
    terminal.note(f"The report is in {path}.")


def print_evaluation(evaluation: "Evaluation", historical: Sequence[str], *, every_run: bool = False) -> None:
    from runfold.rollout.corpus.gates import Gate
    from runfold.rollout.evaluation import text
    from runfold.rollout.evaluation.comparison import caveats, compare
    from runfold.rollout.evaluation.results import SCRIPTED_NOTE

    sides = evaluation.contenders
    terminal.say((f"Evaluation {evaluation.id}", "bold"), f" of {evaluation.workflow}: ", styled_verdict(evaluation))
    layout.field("scripted", SCRIPTED_NOTE if evaluation.scripted else None)
    for label, lines in (("why", evaluation.reasons), ("historical", historical)):
        for line in lines:
            layout.field(label, line)
    for role, each in sides.items():
        layout.field(role, f"{each.name} {each.version}, {each.model} on {each.api}")
    layout.field("changes", ", ".join(evaluation.changed_layers))
    layout.field("exception", evaluation.exception)
    layout.field(
        "corpus", f"{evaluation.corpus_version}, {phrases.count(sum(evaluation.fixtures.values()), 'fixture')}"
    )
    for name, judge in evaluation.judges.items():
        layout.field("judge", f"{judge.title(name)} {text.needed_by(judge)}")
    layout.field("date", phrases.timestamp(evaluation.finished_at or evaluation.started_at))
    layout.field("spent", text.spent_in_all(evaluation))
    terminal.say()
    titles = [Column(role.upper()) for role in sides]
    layout.table([Column("GATE"), *titles], ([it, *(text.gate(evaluation, role, it) for role in sides)] for it in Gate))
    terminal.say()
    rows: list[list[Line]] = []
    for row in compare(evaluation):
        figures = [(row.candidate, False), (row.baseline, False), (row.difference, True)]
        cells = [_cell(figure, row.unit, signed) for figure, signed in figures if figure]
        rows.append([row.title, *(value for value, _ in cells)])
        if any(interval for _, interval in cells):
            rows.append([("  95% interval", "dim"), *((interval or "-", "dim") for _, interval in cells)])
    layout.table([Column("MEASURE"), *titles, *([Column("DIFFERENCE")] if evaluation.baseline else [])], rows)
    listed = text.worst_first(evaluation, every_run=every_run)
    if shown := listed if every_run else listed[:_MOST_FAULTS]:
        terminal.say()
        columns = [Column("RUN"), Column("BUNDLE"), Column("OUTCOME")]
        said = ([it.trial.run_id, it.role, " ".join([f"{text.outcome(it)}.", *text.notes(it)])] for it in shown)
        layout.table(columns, said)
    if len(shown) < len(listed):
        terminal.say(f"{len(listed) - len(shown):,} more fell short. The report has them all.")
    terminal.say()
    for caveat in caveats(evaluation):
        terminal.paragraph((caveat, "dim"))


def _cell(figure: "Figure", unit: "Unit", signed: bool) -> tuple[str, str]:
    from runfold.rollout.evaluation import text

    interval = "" if figure.low is None else text.interval(figure, unit, signed=signed)
    return text.value(figure, unit, signed=signed), interval
