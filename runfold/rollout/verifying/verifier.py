"""Makes each probe of a target in a run of its own, and records what they found."""

from collections.abc import Callable
from concurrent.futures import wait
from datetime import UTC, datetime
from typing import Final

from pydantic import ValidationError

from runfold.ledger import Ledger
from runfold.rollout import portable
from runfold.rollout.manifest import Manifest
from runfold.rollout.targets import Clients, TargetError
from runfold.rollout.verifying.probes import PROBES, Probe, ProbeFailure
from runfold.rollout.verifying.records import TEXT, Observation, Observations, Status, observations, record
from runfold.run import open_entry_of
from runfold.schemas import RunfoldError
from runfold.schemas.text import well_formed
from runfold.workflows.invocation import in_thread

WORKFLOW: Final = "runfold.verify"
"""Probes are no work of the manifest's workflow, so they stay out of its figures."""
_CANCEL_S: Final = 10


def verify(
    ledger: Ledger,
    manifest: Manifest,
    name: str,
    clients: Clients | None = None,
    *,
    everything: bool = False,
    timeout: float = 120,
    on_probe: Callable[[str, Observation], object] | None = None,
) -> Observations:
    """Probes what the manifest requires or prefers, or `everything`. Each probe gets `timeout` seconds.

    If a plain request fails, nothing more is sent: other failures would then say nothing of their capabilities.
    """
    target, clients = manifest.target(name), clients or Clients(ledger)
    clients.client(target)  # A missing key is the user's to mend, and no finding.
    wanted = {TEXT, *(each.fact for each in manifest.requirements)}
    found: dict[str, Observation] = {}
    try:
        for fact in (fact for fact in PROBES if everything or fact in wanted):
            if fact == TEXT or found[TEXT].status == Status.SUPPORTED:
                found[fact] = _probe(ledger, manifest, name, clients, fact, timeout)
            else:
                detail = f"Not tried, because a plain request failed. {found[TEXT].detail}"
                found[fact] = found[TEXT].model_copy(update={"status": Status.INCONCLUSIVE, "detail": detail})
            if on_probe:
                on_probe(fact, found[fact])
    finally:  # What has been paid for is kept, even after Ctrl-C.
        if found:
            record(ledger, target, clients.host(target), found)
    if (known := observations(ledger, manifest, name, clients)) is None:
        raise RunfoldError(f"The observations of {name} were cleared as soon as they were recorded. Verify it again.")
    return known


def _probe(ledger: Ledger, manifest: Manifest, name: str, clients: Clients, fact: str, timeout: float) -> Observation:
    labels = {"verify.workflow": manifest.workflow, "verify.target": name, "verify.fact": fact}
    target, is_agent = manifest.targets[name], manifest.declared[name].is_agent
    experiment, shown = PROBES["background" if fact == TEXT and is_agent and manifest.required.background else fact]
    status, value, is_inexpressible = Status.SUPPORTED, None, False
    with ledger.run(WORKFLOW, labels=labels, capture="full") as run:
        probe = Probe(ledger, clients, target, run, timeout, is_agent=is_agent, first=fact == TEXT)
        probing = in_thread(lambda: experiment(probe))
        try:
            while not wait([probing], 0.05).done:  # An SDK's own timeout is for each read, and it tries again.
                probe.check_time()
            detail, value = shown.format(probing.result()), probing.result() if fact == "latency_seconds" else None
        except ProbeFailure as failure:
            status, detail = failure.status, str(failure)
        except portable.UnsupportedError as error:
            status, detail, is_inexpressible = Status.UNSUPPORTED, str(error)[:500], True
        except (TypeError, ValueError) as error:
            if isinstance(error, RunfoldError) or open_entry_of(run).turns or not target.options:
                raise
            raise TargetError(f"{manifest.path}: targets.{name}.options: {_refusal(error)}") from error
        if status != Status.SUPPORTED:
            wait([in_thread(probe.cancel_running)], _CANCEL_S)  # Whether it fails changes no finding.
        run.label({"verify.status": status})
        if status == Status.UNPROVEN:  # Or a reply that proves nothing would read completed.
            run.verdict("rejected", detail, actor="runfold")
    calls = ledger.wait(run.run_id, ledger.settings.log_timeout).calls
    return Observation(
        status=status,
        basis="api" if is_inexpressible else "observed",
        detail=well_formed(detail),
        value=value,
        at=datetime.now(UTC),
        evidence=run.run_id if calls else None,
        served_model=next((call.model for call in reversed(calls) if call.model), None),
        scripted=bool(calls) and portable.is_scripted(ledger, run.run_id),
    )


def _refusal(error: Exception) -> str:
    faults = error.errors() if isinstance(error, ValidationError) else []
    said = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in faults) or str(error)
    remedy = "Spell each as an argument of the SDK's method, and put what the SDK does not know in extra_body."
    return f"The SDK refuses them: {said.rstrip('.'):.300}. {remedy}"
