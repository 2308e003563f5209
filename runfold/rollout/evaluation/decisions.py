"""Checks and records who decided to move a workflow to a bundle, and on what. See docs/guides/evaluation.md."""

import secrets
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, Field

from runfold.ledger import Ledger
from runfold.rollout.bundles import Bundle
from runfold.rollout.evaluation import store
from runfold.rollout.evaluation.results import Availability, DecisionRecord, LayerException, LongText, ShortText
from runfold.rollout.evaluation.staleness import outdated
from runfold.rollout.manifest import Manifest, checked_url
from runfold.rollout.routing.ranking import route
from runfold.rollout.stages.drift import as_served
from runfold.rollout.stages.state import RolloutError
from runfold.rollout.targets import Clients
from runfold.rollout.verifying.records import TEXT, declarations, observations
from runfold.runtime.access import runtime_of
from runfold.util.config_files import FileError, Mistake, Table, checked, choices, read_toml

FILE_NAME: Final = "decision.toml"
_TRIGGERS: Final = ("model_snapshot", "quarantined_event_type", "tool_schema", "policy", "retention")


class Decision(Table):
    """The contents of decision.toml."""

    candidate: ShortText
    owner: ShortText
    outcome: Literal["approve", "decline"] = "approve"
    rationale: LongText | None = None
    evidence: list[Annotated[LongText, AfterValidator(checked_url)]] = Field([], max_length=20)
    exceptions: list[LayerException] = Field([], max_length=5)
    retest_triggers: list[ShortText] = Field([], max_length=20)
    """What the owner is to watch, beside the triggers that runfold watches."""
    retest_by: date | None = None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Loads the decision from the file, or from the folder that holds decision.toml."""
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        return checked(cls, read_toml(path), path)

    @classmethod
    def found(cls, manifest: Manifest) -> Self | None:
        return cls.load(manifest.folder) if (manifest.folder / FILE_NAME).exists() else None


def check_layers(candidate: str, baseline: str, changed: list[str], decision: Decision | None) -> str | None:
    """Returns the exception under which several layers change, or None if at most one does. Raises if there is none."""
    if len(changed) < 2:
        return None
    for exception in decision.exceptions if decision and decision.candidate == candidate else ():
        if set(changed) <= set(exception.layers):
            return str(exception)
    layers = ", ".join(f'"{layer}"' for layer in changed)
    raise RolloutError(
        f"{candidate} changes {len(changed)} layers of {baseline}: {', '.join(changed)}.",
        f'Change one at a time, or give {FILE_NAME} candidate = "{candidate}" and an [[exceptions]] with '
        f"layers = [{layers}], a reason and approved_by.",
    )


def decide(
    ledger: Ledger,
    manifest: Manifest,
    decision: Decision | None = None,
    *,
    actor: str | None = None,
    scripted: bool | None = None,
    clients: Clients | None = None,
) -> DecisionRecord:
    """Records the decision, by default the workflow's file, with what the ledger knows of its candidate today.

    An approval needs a verdict that passed and is current, and a target that was seen to have all that is required.
    """
    if decision is None:
        decision, names = Decision.load(manifest.folder), [it.stem for it in manifest.folder.glob("bundles/*.toml")]
        if names and decision.candidate not in names:
            problem, remedy = f"There is no bundle {decision.candidate!r:.60}.", choices(decision.candidate, names)
            raise FileError(manifest.folder / FILE_NAME, Mistake("candidate", problem, remedy))
    bundle = as_served(ledger, Bundle.named(manifest, decision.candidate), scripted=bool(scripted))
    evaluation = store.latest_evaluation(ledger, manifest.workflow, bundle.version, scripted=scripted)
    if evaluation is None:
        raise RolloutError(f"{bundle.name} has no evaluation at its version {bundle.version}.", "See: runfold eval")
    now, target = datetime.now(UTC), bundle.target_name
    seen = observations(ledger, manifest, target, clients)
    if decision.outcome == "approve":
        if evaluation.baseline:
            check_layers(bundle.name, evaluation.baseline.name, evaluation.changed_layers, decision)
        against = [*evaluation.reasons, *outdated(ledger, manifest, bundle, evaluation)]
        if decision.retest_by and decision.retest_by < now.date():
            against.append(f"Its retest_by, {decision.retest_by}, has passed. Give a later date.")
        if seen and seen.scripted and not evaluation.scripted:
            said = f"{target} was verified on the scripted provider, which vouches for no real target."
            against.append(f"{said} See: runfold verify")
        else:
            routed = route(ledger, manifest, bundle.request("Hello."), clients=clients, any_host=evaluation.scripted)
            against += [f"The target {target}: {each}" for each in routed.rejected.get(target, [])]
        if against:
            raise RolloutError(f"{bundle.name} cannot be approved on the evaluation {evaluation.id}.", *against)
    required = [each for each in manifest.requirements if each.level == "required"]
    wanted = {TEXT: True} | {each.fact: each.wanted for each in required}
    facts = seen.facts if seen else declarations(manifest, target)
    known = {name: {**it.model_dump(), "status": "stale" if it.is_stale() else it.status} for name, it in facts.items()}
    declared = [each.evidence for each in manifest.declared[target].by_fact().values()]
    record = DecisionRecord(
        **decision.model_dump(exclude={"evidence", "retest_triggers"}),
        id=f"dec-{secrets.token_hex(5)}",
        workflow=manifest.workflow,
        bundle_version=bundle.version,
        actor=actor or decision.owner,
        at=now,
        scripted=evaluation.scripted,
        required_capabilities=[str(each) for each in required],
        observed_availability=[Availability(fact=it, wanted=wanted[it], **known.get(it, {})) for it in wanted],
        evidence_urls=list(dict.fromkeys([*decision.evidence, *declared])),
        evaluation=evaluation,
        verdict=evaluation.verdict,
        retest_triggers=list(dict.fromkeys([*_TRIGGERS, *decision.retest_triggers])),
    )
    runtime_of(ledger).controls.set(store.DECISION, record.id, record.model_dump_json(), actor=record.actor)
    return record
