"""`runfold verify`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runfold.cli import options
from runfold.cli.commands.route import Folder
from runfold.cli.output import layout, terminal
from runfold.cli.output.layout import Column

if TYPE_CHECKING:
    from runfold.ledger import Ledger
    from runfold.rollout import Clients, Manifest
    from runfold.rollout.verifying.records import Observation, Observations

_COLUMNS = (Column("FACT"), Column("NEED"), Column("STATUS"), Column("BASIS"), Column("DATE"), Column("EVIDENCE"))


def verify(
    folder: Folder = Path(),
    names: Annotated[
        list[str] | None, typer.Option("--target", metavar="NAME", help="Only this target. It can be repeated.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Also probe what the manifest does not ask for.")] = False,
    patience: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long each probe gets.")] = 120,
    scripted: Annotated[bool, typer.Option("--scripted", help="Rehearse against the scripted provider.")] = False,
    as_json: options.Json = False,
) -> None:
    """Probe a manifest's targets with small real requests.

    The requests are billed. It exits with 1 if a target does not meet all that the manifest requires, or if a
    probe of that got no answer, whatever was known before.
    """
    from runfold.ledger import Ledger
    from runfold.rollout import Clients, Manifest, route
    from runfold.rollout import verify as probe
    from runfold.rollout.targets import TargetError

    manifest = Manifest.load(folder)
    chosen = {name: manifest.target(name) for name in names or manifest.targets}
    reports: dict[str, Any] = {}
    found: dict[str, Observation] = {}

    def note(fact: str, observation: "Observation") -> None:
        found[fact] = observation
        if terminal.width() is not None:
            terminal.note(f"  {fact}: {observation.status}")

    with Ledger() as ledger, contextlib.ExitStack() as stack:
        clients = _rehearsal(ledger, manifest, stack) if scripted else Clients(ledger)
        for name in chosen:
            found.clear()
            try:
                known = probe(ledger, manifest, name, clients, everything=everything, timeout=patience, on_probe=note)
            except TargetError as error:
                known, reasons = None, [str(error)]
            else:
                reasons = route(ledger, manifest, clients=clients).rejected.get(name) or _unanswered(manifest, found)
            reports[name] = {"observations": known and known.model_dump(mode="json"), "rejected": reasons}
            if not as_json:
                _show(manifest, name, known, reasons)
    if as_json:
        terminal.print_json({"workflow": manifest.workflow, "targets": reports})
    if any(report["rejected"] for report in reports.values()):
        raise typer.Exit(1)


def _rehearsal(ledger: "Ledger", manifest: "Manifest", stack: contextlib.ExitStack) -> "Clients":
    from runfold.rollout import Clients
    from runfold.rollout.verifying.scripted import ProbeResponder
    from runfold.testing import HttpError, ScriptedProvider
    from runfold.upstreams import Upstream, Upstreams

    answer = ProbeResponder()
    url = stack.enter_context(ScriptedProvider(lambda request: answer(request) or HttpError(400))).url
    names = {target.upstream_name for target in manifest.targets.values()}
    return Clients(ledger, upstreams=Upstreams({name: Upstream(name, url, "scripted") for name in names}))


def _unanswered(manifest: "Manifest", found: dict[str, "Observation"]) -> list[str]:
    required = {"modalities.text", *(each.fact for each in manifest.requirements if each.level == "required")}
    return [
        f"{fact}: Nothing was learned, and the earlier result stays. {each.detail}"
        for fact, each in found.items()
        if fact in required and each.status == "inconclusive"
    ]


def _show(manifest: "Manifest", name: str, known: "Observations | None", reasons: list[str]) -> None:
    target = manifest.targets[name]
    terminal.say((name, "bold"), f"  {target.api}  {target.model}")
    if known is not None:
        layout.field("scripted", "These results come from the scripted provider." if known.scripted else None)
        for label in ("host", "account", "region", "api_revision", "served_model"):
            layout.field(label.replace("api_", "").removesuffix("_model"), getattr(known, label))
        levels = {each.fact: each.level for each in reversed(manifest.requirements)}
        rows = (_row(fact, levels.get(fact, ""), found) for fact, found in known.facts.items())
        layout.table([*_COLUMNS, Column("DETAIL")], rows)
    for reason in reasons:
        layout.field("rejected", reason)
    layout.field("accepted", None if reasons else "It meets all that is required.")
    terminal.say()


def _row(fact: str, level: str, found: "Observation") -> list[str]:
    value = ", ".join(found.value) if isinstance(found.value, list) else found.value
    detail = f"Declared as {value}." if found.basis == "declared" else found.detail
    detail += f" A later probe was inconclusive: {found.retried}" if found.retried else ""
    status = f"{found.status} (stale)" if found.is_stale() else found.status
    basis, day = "scripted" if found.scripted else found.basis, f"{found.at:%Y-%m-%d}" if found.at else ""
    return [fact, level, status, basis, day, found.evidence or "", detail]
