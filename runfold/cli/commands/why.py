"""`runfold why`."""

from typing import Annotated

import typer

from runfold.cli import options
from runfold.cli.context import open_reader
from runfold.cli.output import terminal
from runfold.cli.output.layout import quotation
from runfold.cli.output.phrases import listed
from runfold.schemas import RunfoldError


def why(
    run_id: Annotated[str, typer.Argument(metavar="RUN", callback=options.name, help="The run's whole id.")],
    as_json: options.Json = False,
) -> None:
    """Explain a run's state in plain words, and name the next step."""
    from runfold.ops.explain import explain
    from runfold.ops.handlers import resumption_of

    with open_reader() as reader:
        if (run := reader.queries().view(run_id)) is None:
            raise RunfoldError(reader.with_hint(f"There is no run {run_id!r}. `runfold find` looks a value up."))
        explanation = explain(run, resumption_of(reader.runtime(), run_id, run.workflow))
        if as_json:
            terminal.print_json(explanation.model_dump(mode="json"))
            return
        terminal.paragraph((explanation.headline, "bold"))
        for detail in explanation.details:
            terminal.paragraph(detail, indent=2)
        for raised in explanation.exceptions:
            error = raised.error
            terminal.say()
            terminal.say((f"Exception in {raised.source}", "bold"))
            quotation("", error.traceback or listed(error.type, error.message, between=": "))
        terminal.say()
        terminal.say(("Next", "bold") if explanation.steps else "Nothing needs to be done.")
        for step in explanation.steps:
            terminal.write_hanging(terminal.styled("  - "), terminal.styled(step.text))
            if step.command:
                terminal.say("      ", (step.command, "cyan"))
