"""`runfold decide`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runfold.cli import options
from runfold.cli.context import Reader, refuse_in_playback
from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import Column, field, table
from runfold.cli.render.evaluations import Folder
from runfold.runtime.access import runtime_of

if TYPE_CHECKING:
    from runfold.rollout.evaluation.decisions import Availability, DecisionRecord


def decide(
    folder: Folder = Path(),
    actor: Annotated[
        str | None, typer.Option(callback=options.name, metavar="NAME", help="Who records it. By default its owner.")
    ] = None,
    scripted: Annotated[bool, typer.Option("--scripted", help="Rest it on the scripted provider's results.")] = False,
    history: Annotated[bool, typer.Option("--history", help="Record nothing, and show the earlier ones.")] = False,
    as_json: options.Json = False,
) -> None:
    """Record decision.toml with the ledger's evidence.

    An approval is refused unless the candidate's verdict passed and is current, and its target was verified.
    """
    from runfold.ledger import Ledger
    from runfold.rollout.evaluation.decisions import decide as record_decision
    from runfold.rollout.evaluation.decisions import decisions
    from runfold.rollout.manifest import Manifest

    refuse_in_playback("decided")
    manifest = Manifest.load(folder)
    with Ledger() as ledger:
        Reader(runtime_of(ledger)).log()
        if history:
            records = decisions(ledger, manifest.workflow)
        else:
            records = [record_decision(ledger, manifest, actor=actor, scripted=scripted)]
    if as_json:
        plain = [record.model_dump(mode="json") for record in records]
        terminal.print_json(plain if history else plain[0])
    for record in () if as_json else records:
        _show(record)
    if not records:
        terminal.note(f"There is no decision on {manifest.workflow}.")


def _show(record: "DecisionRecord") -> None:
    plan = record.evaluation
    terminal.say((f"Decision {record.id}", "bold"), f" on {record.workflow}: {record.outcome} {record.candidate}")
    field("scripted", "It rests on the scripted provider, and vouches for no real target." if record.scripted else None)
    field("owner", record.owner)
    field("recorded", f"{phrases.timestamp(record.at)} by {record.actor}")
    field("rationale", record.rationale)
    field("bundle", f"{record.bundle_version}: " + ", ".join(f"{it} {at}" for it, at in plan.candidate.layers.items()))
    against = plan.baseline and f"against {plan.baseline.name} {plan.baseline.version}"
    field("evaluation", phrases.listed(plan.id, record.verdict, against, f"corpus {plan.corpus_version}"))
    for earlier, gates in plan.breached_before.items():
        field("breached", f"{', '.join(gates)}, in the earlier evaluation {earlier}")
    field("required", ", ".join(record.required_capabilities))
    for exception in record.exceptions:
        field("exception", f"{', '.join(exception.layers)}: {exception}")
    for url in record.evidence_urls:
        field("evidence", url)
    field("retest on", ", ".join(record.retest_triggers))
    field("retest by", str(record.retest_by or ""))
    columns = [Column("CAPABILITY"), Column("STATUS"), Column("BASIS"), Column("DATE"), Column("EVIDENCE")]
    table(columns, map(_row, record.observed_availability))
    terminal.say()


def _row(known: "Availability") -> list[str]:
    basis = "scripted" if known.scripted else known.basis or ""
    return [known.fact, known.status, basis, f"{known.at:%Y-%m-%d}" if known.at else "", known.evidence or ""]
