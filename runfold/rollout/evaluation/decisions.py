"""Checks and records who decided to move a workflow to a bundle, and on what.

docs/guides/evaluation.md describes the file and the record.
"""

import os
import secrets
from collections.abc import Iterator
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final, Self

from pydantic import AfterValidator, Field

from runfold.rollout.bundles import Bundle
from runfold.rollout.evaluation import store
from runfold.rollout.evaluation.decision_records import (
    KIND,
    Availability,
    DecisionOutcome,
    DecisionRecord,
    LayerException,
    LongText,
    ShortText,
)
from runfold.rollout.evaluation.results import Evaluation, EvaluationPlan
from runfold.rollout.evaluation.staleness import TRIGGERS, outdated
from runfold.rollout.manifest import Manifest, checked_url
from runfold.rollout.routing import route
from runfold.rollout.stages.drift import as_served
from runfold.rollout.targets import Clients
from runfold.rollout.verifying.records import TEXT, declarations, observations
from runfold.runtime.access import runtime_of
from runfold.schemas import RunfoldError
from runfold.util.config_files import FileError, Mistake, Table, checked, choices, read_toml

if TYPE_CHECKING:
    from runfold.ledger import Ledger

FILE_NAME: Final = "decision.toml"


class DecisionError(RunfoldError):
    """The evidence does not bear the decision out. Nothing was recorded."""

    def __init__(self, lead: str, *reasons: str) -> None:
        super().__init__(" ".join([lead, *reasons]))
        self.reasons = list(reasons)


class LayerError(DecisionError):
    """A candidate changes more than one layer, and the decision has no exception for that."""


class Decision(Table):
    """The contents of decision.toml."""

    candidate: ShortText
    """The name of a bundle."""
    owner: ShortText
    outcome: DecisionOutcome = "approve"
    rationale: LongText | None = None
    evidence: list[Annotated[LongText, AfterValidator(checked_url)]] = Field([], max_length=20)
    exceptions: list[LayerException] = Field([], max_length=5)
    retest_triggers: list[ShortText] = Field([], max_length=20)
    """What the owner is to watch, beside the triggers that runfold watches."""
    retest_by: date | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Loads the decision from the file, or from the folder that holds decision.toml."""
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        return checked(cls, read_toml(path), path)

    @classmethod
    def found(cls, manifest: Manifest) -> Self | None:
        """Returns the workflow's decision, if it has one."""
        return cls.load(manifest.folder) if (manifest.folder / FILE_NAME).exists() else None


def check_layers(candidate: Bundle, baseline: Bundle, decision: Decision | None) -> LayerException | None:
    """Returns the exception under which several layers change, or None if at most one does.

    Raises LayerError if there is no such exception.
    """
    return _exception_for(candidate, baseline.name, candidate.changed_from(baseline), decision)


def decide(
    ledger: "Ledger",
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
    now = datetime.now(UTC)
    evaluation = store.latest_evaluation(ledger, manifest.workflow, bundle.version, scripted=scripted)
    if evaluation is None:
        raise DecisionError(f"{bundle.name} has no evaluation at its version {bundle.version}.", "See: runfold eval")
    availability = _availability(ledger, manifest, bundle, clients)
    if decision.outcome == "approve":
        if evaluation.baseline:
            _exception_for(bundle, evaluation.baseline.name, evaluation.changed_layers, decision)
        objections = [*evaluation.reasons, *outdated(ledger, manifest, bundle, evaluation)]
        if decision.retest_by and decision.retest_by < now.date():
            objections.append(f"Its retest_by, {decision.retest_by}, has passed. Give a later date.")
        if objections := objections + list(_target_objections(ledger, manifest, bundle, evaluation, clients)):
            raise DecisionError(f"{bundle.name} cannot be approved on the evaluation {evaluation.id}.", *objections)
    declared = [each.evidence for each in manifest.declared[bundle.target_name].by_fact().values()]
    record = DecisionRecord(
        **{name: getattr(decision, name) for name in ("outcome", "rationale", "owner", "exceptions", "retest_by")},
        id=f"dec-{secrets.token_hex(5)}",
        workflow=manifest.workflow,
        candidate=bundle.name,
        bundle_version=bundle.version,
        actor=actor or decision.owner,
        at=now,
        scripted=evaluation.scripted,
        required_capabilities=[str(each) for each in manifest.requirements if each.level == "required"],
        observed_availability=availability,
        evidence_urls=list(dict.fromkeys([*decision.evidence, *declared])),
        evaluation=EvaluationPlan(**{name: getattr(evaluation, name) for name in EvaluationPlan.model_fields}),
        verdict=evaluation.verdict,
        retest_triggers=list(dict.fromkeys([*TRIGGERS, *decision.retest_triggers])),
    )
    runtime_of(ledger).controls.set(KIND, record.id, record.model_dump_json(), actor=record.actor)
    return record


def _exception_for(
    candidate: Bundle, baseline: str, changed: list[str], decision: Decision | None
) -> LayerException | None:
    if len(changed) < 2:
        return None
    for exception in decision.exceptions if decision and decision.candidate == candidate.name else ():
        if set(changed) <= set(exception.layers):
            return exception
    layers = ", ".join(f'"{layer}"' for layer in changed)
    raise LayerError(
        f"{candidate.name} changes {len(changed)} layers of {baseline}: {', '.join(changed)}.",
        f'Change one at a time, or give {FILE_NAME} candidate = "{candidate.name}" and an [[exceptions]] with '
        f"layers = [{layers}], a reason and approved_by.",
    )


def _availability(ledger: "Ledger", manifest: Manifest, bundle: Bundle, clients: Clients | None) -> list[Availability]:
    seen = observations(ledger, manifest, bundle.target_name, clients)
    facts = seen.facts if seen else declarations(manifest, bundle.target_name)
    required = {each.fact: each.wanted for each in manifest.requirements if each.level == "required"}
    found = []
    for fact, wanted in ({TEXT: True} | required).items():
        known = facts[fact].model_dump() if fact in facts else {"status": "unverified"}
        if fact in facts and facts[fact].is_stale():
            known["status"] = "stale"
        found.append(Availability(fact=fact, wanted=wanted, **known))
    return found


def _target_objections(
    ledger: "Ledger", manifest: Manifest, bundle: Bundle, evaluation: Evaluation, clients: Clients | None
) -> Iterator[str]:
    name, seen = bundle.target_name, observations(ledger, manifest, bundle.target_name, clients)
    if seen and seen.scripted and not evaluation.scripted:
        yield f"{name} was verified on the scripted provider, which vouches for no real target. See: runfold verify"
        return
    found = route(ledger, manifest, bundle.request("Hello."), clients=clients, any_host=evaluation.scripted)
    yield from (f"The target {name}: {each}" for each in found.rejected.get(name, []))
