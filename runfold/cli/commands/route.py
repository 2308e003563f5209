"""`runfold route`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from runfold.cli import options
from runfold.cli.output import layout, terminal

Folder = Annotated[Path, typer.Argument(metavar="[FOLDER]", help="The workflow's folder, or its manifest.")]


def route(folder: Folder = Path(), as_json: options.Json = False) -> None:
    """Rank a manifest's targets, and say why any is rejected.

    It goes by what `runfold verify` recorded, and sends nothing. It exits with 1 if every target is rejected.
    """
    from runfold.ledger import Ledger
    from runfold.rollout import Manifest, route

    manifest = Manifest.load(folder)
    with Ledger() as ledger:
        found = route(ledger, manifest)
    if as_json:
        terminal.print_json({"workflow": manifest.workflow, **dataclasses.asdict(found)})
    else:
        for place, (name, choice) in enumerate(found.choices.items(), 1):
            target = manifest.targets[name]
            terminal.say((f"{place}. {name}", "bold"), f"  {target.api}  {target.model}")
            layout.field("scripted", "Its evidence comes from the scripted provider." if choice.scripted else None)
            layout.field("meets", "; ".join(choice.met))
            layout.field("declared", ", ".join(choice.declared))
            for reason in choice.unmet:
                layout.field("misses", reason)
        for name, reasons in found.rejected.items():
            target = manifest.targets[name]
            terminal.say((name, "bold"), f"  {target.api}  {target.model}")
            for reason in reasons:
                layout.field("rejected", reason)
    if not found.ranked:
        raise typer.Exit(1)
