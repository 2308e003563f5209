"""Shows an evaluation, for the commands that run one and those that read one."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer
from pydantic_core import to_jsonable_python

from runfold.cli.output import layout, terminal
from runfold.cli.output.layout import Column
from runfold.cli.output.terminal import Line, Span
from runfold.schemas import RunfoldError
from runfold.util.private_files import private_opener

if TYPE_CHECKING:
    from runfold.rollout.evaluation.results import Evaluation

Folder = Annotated[
    Path, typer.Argument(metavar="[FOLDER]", help="The workflow's folder.  [default: .]", show_default=False)
]

_STYLES: Final = {"passed": "bold green", "rejected": "bold red", "incomplete": "bold yellow"}
_MOST_FAULTS: Final = 10
_DERIVED: Final = ("scripted", "complete", "spend", "failed_gates", "verdict", "passed", "reasons")


def styled_verdict(evaluation: "Evaluation") -> Span:
    return f"{evaluation.verdict}{' (scripted)' * evaluation.scripted}", _STYLES[evaluation.verdict]


def summary_json(evaluation: "Evaluation") -> dict[str, Any]:
    derived = {name: to_jsonable_python(getattr(evaluation, name)) for name in _DERIVED}
    return evaluation.model_dump(mode="json", exclude={"results", "reviews"}) | derived


def evaluation_json(evaluation: "Evaluation", historical: Sequence[str]) -> dict[str, Any]:
    from runfold.rollout.evaluation.comparison import caveats, compare

    measures = [each.model_dump(mode="json") for each in compare(evaluation)]
    more = {"historical": list(historical), "measures": measures, "caveats": list(caveats(evaluation))}
    return summary_json(evaluation) | evaluation.model_dump(mode="json", include={"results", "reviews"}) | more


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
    from runfold.rollout.evaluation import report
    from runfold.rollout.evaluation.comparison import caveats, compare

    sides = evaluation.contenders
    terminal.say((f"Evaluation {evaluation.id}", "bold"), f" of {evaluation.workflow}: ", styled_verdict(evaluation))
    layout.field("scripted", report.SCRIPTED_NOTE if evaluation.scripted else None)
    for label, lines in (("why", evaluation.reasons), ("historical", historical)):
        for line in lines:
            layout.field(label, line)
    for role, each in sides.items():
        layout.field(role, f"{each.name} {each.version}, {each.model} on {each.api}")
    for label, fact in report.facts(evaluation).items():
        layout.field(label, fact)
    terminal.say()
    titles = [Column(role.upper()) for role in sides]
    gates = ([gate, *(report.gate_status(evaluation, role, gate) for role in sides)] for gate in Gate)
    layout.table([Column("GATE"), *titles], gates)
    terminal.say()
    rows: list[list[Line]] = []
    for row in compare(evaluation):
        figures = filter(None, (row.candidate, row.baseline, row.difference))
        cells = [report.value_and_interval(each, row.unit, signed=each is row.difference) for each in figures]
        rows.append([row.title, *(value for value, _ in cells)])
        if any(interval for _, interval in cells):
            rows.append([("  95% interval", "dim"), *((interval or "-", "dim") for _, interval in cells)])
    layout.table([Column("MEASURE"), *titles, *([Column("DIFFERENCE")] if evaluation.baseline else [])], rows)
    listed = [each for each in report.worst_first(evaluation) if every_run or evaluation.fell_short(each)]
    if shown := listed if every_run else listed[:_MOST_FAULTS]:
        terminal.say()
        said = ([it.trial.run_id, it.role, " ".join([f"{report.outcome(it)}.", *it.notes])] for it in shown)
        layout.table([Column("RUN"), Column("BUNDLE"), Column("OUTCOME")], said)
    if len(shown) < len(listed):
        terminal.say(f"{len(listed) - len(shown):,} more fell short. The report has them all.")
    terminal.say()
    for caveat in caveats(evaluation):
        terminal.paragraph((caveat, "dim"))
