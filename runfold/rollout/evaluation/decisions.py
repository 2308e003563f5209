"""Checks that a verdict still holds, and records who decided on it. See docs/guides/evaluation.md."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

import sqlalchemy as sa
from pydantic import AfterValidator, Field, StringConstraints, field_validator

from runfold.ledger import Ledger
from runfold.log.records import LogError
from runfold.producers.adapters.registry import APIS
from runfold.projections.store import tables
from runfold.projections.store.removal_tables import pruned
from runfold.projections.times import to_datetime
from runfold.projections.views.models import View
from runfold.rollout.bundles import LAYERS, Bundle, schemas_of, tool_changes
from runfold.rollout.evaluation import results
from runfold.rollout.evaluation.results import EvaluatedJudge, Evaluation, EvaluationError
from runfold.rollout.manifest import Manifest, checked_url
from runfold.rollout.portable import is_scripted
from runfold.rollout.routing.ranking import route
from runfold.rollout.stages.drift import as_served
from runfold.rollout.stages.state import RolloutError
from runfold.rollout.targets import Clients
from runfold.rollout.verifying.records import TEXT, declarations, observations
from runfold.runtime.access import runtime_of
from runfold.util.config_files import FileError, Mistake, Table, checked, choices, digest, file_at, read_toml
from runfold.workflows.policy import Question, Resource, Spent

FILE_NAME: Final = "decision.toml"
DECISION: Final = "decision"
_TRIGGERS: Final = ("model_snapshot", "quarantined_event_type", "tool_schema", "policy", "retention")
_TRIGGER: Final = "evaluation_trigger"
_EXAMPLES: Final = 20
_Tools = Iterable[Callable[..., Any]]
ShortText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
LongText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class LayerException(Table):
    """Lets these layers change together. It waives no gate."""

    layers: list[str]
    reason: LongText
    approved_by: ShortText

    @field_validator("layers")
    @classmethod
    def _are_several(cls, layers: list[str]) -> list[str]:
        for layer in set(layers) - set(LAYERS):
            raise ValueError(f"There is no layer {layer!r:.50}. {choices(layer, LAYERS)}")
        if len(set(layers)) < 2:
            raise ValueError("One layer needs no exception. Name all the layers that change, or remove it.")
        return [layer for layer in LAYERS if layer in layers]

    def __str__(self) -> str:
        return f"{self.reason} (approved by {self.approved_by})"


class Availability(View):
    """What was known of one required capability when the decision was made."""

    fact: str
    wanted: Any
    status: str = "unverified"
    """As `runfold verify` gives it, or stale."""
    basis: str | None = None
    """observed, or declared."""
    value: Any = None
    at: datetime | None = None
    evidence: str | None = None
    """The probe's run id, or the declaration's URL."""
    scripted: bool = False


class DecisionRecord(View):
    format: Literal[1] = 1
    id: str
    workflow: str
    candidate: str
    bundle_version: str
    outcome: Literal["approve", "decline"]
    rationale: str | None
    owner: str
    actor: str
    at: datetime
    scripted: bool
    """It rests on the scripted provider, and so vouches for no real target."""
    required_capabilities: list[str]
    observed_availability: list[Availability]
    evidence_urls: list[str]
    """The file's, and those of the manifest's declarations."""
    evaluation: results.EvaluationPlan
    verdict: results.Verdict
    exceptions: list[LayerException]
    retest_triggers: list[str]
    retest_by: date | None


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
        return checked(cls, read_toml(path := file_at(path, FILE_NAME)), path)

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
    evaluation = results.latest_evaluation(ledger, manifest.workflow, bundle.version, scripted=scripted)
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
    runtime_of(ledger).controls.set(DECISION, record.id, record.model_dump_json(), actor=record.actor)
    return record


def decisions(ledger: Ledger, workflow: str) -> list[DecisionRecord]:
    """Returns the workflow's decision records, the latest first. None is ever replaced."""
    runtime_of(ledger).controls.sync()
    records = results.parsed(DecisionRecord, runtime_of(ledger).controls.list(DECISION))
    return sorted((each for each in records if each.workflow == workflow), key=lambda each: each.at, reverse=True)


def decision_for(ledger: Ledger, workflow: str, version: str, *, scripted: bool) -> DecisionRecord | None:
    """Returns the bundle's latest decision, if that approves it."""
    found = [it for it in decisions(ledger, workflow) if (it.bundle_version, it.scripted) == (version, scripted)]
    return found[0] if found and found[0].outcome == "approve" else None


def outdated(
    ledger: Ledger, manifest: Manifest | None, bundle: Bundle, evaluation: Evaluation, *, tools: _Tools | None = None
) -> list[str]:
    """Returns why the verdict is historical, or nothing. Give the application's `tools` to have those checked too.

    Without the manifest it gives only what the ledger can tell, and so nothing of the folder or the policy.
    """
    runtime_of(ledger).refresh()
    bundle, found = as_served(ledger, bundle, scripted=evaluation.is_rehearsal), []
    if len(served := evaluation.served_models("candidate")) > 1:
        found.append(f"The model snapshot changed during the evaluation: {', '.join(served)} each answered a part.")
    met = {version for each in evaluation.of("candidate") for version in each.trial.policy_versions}
    if (policy := evaluation.policy_version) and (others := sorted(met - {policy})):
        found.append(f"The policy changed during the evaluation, from {policy} to {', '.join(others)}.")
    found += _triggers_met(ledger, evaluation)
    found += _changes(ledger, manifest, bundle, evaluation)
    if tools is not None:
        found += [f"A tool schema has changed. {each}" for each in tool_changes(bundle.tools, schemas_of(tools))]
    record = decision_for(ledger, evaluation.workflow, evaluation.candidate.version, scripted=evaluation.scripted)
    if record and record.evaluation.id == evaluation.id and (record.retest_by or date.max) < datetime.now(UTC).date():
        found.append(f"The decision asked for a retest by {record.retest_by}.")
    return found


def policy_version(ledger: Ledger, workflow: str) -> str | None:
    """Returns the version of the ledger's policy. Every answer names it, so it is asked about a tool that is none."""
    policy, name = runtime_of(ledger).policy, "runfold.policy_version"
    who: dict[str, Any] = {"principal": None, "tenant": None, "workflow": workflow, "run_id": name}
    what: dict[str, Any] = {"action": name, "access": "read", "resource": Resource(name), "arguments": {}, "amount": 0}
    question = Question(**who, **what, run=Spent(), tenant_today=Spent(), consequential=False, approved=False)
    try:
        return None if policy is None else policy.decide(question).version
    except Exception as error:
        raise EvaluationError(f"The policy did not give its version. {error}") from error


def _triggers_met(ledger: Ledger, evaluation: Evaluation) -> list[str]:
    """Returns the triggers that runs have shown. Each goes on the control log when first seen, to outlast those runs.

    A rehearsal says nothing of a real target, and real traffic nothing of a rehearsal.
    """
    controls, prefix = runtime_of(ledger).controls, f"{evaluation.id}/"
    controls.sync()
    known = {each.name: each.value or "" for each in controls.list(_TRIGGER) if each.name.startswith(prefix)}
    with runtime_of(ledger).database.transaction() as connection:
        signs = list(_signs_of_change(connection, evaluation))
        last_pruned = connection.scalar(sa.select(sa.func.max(pruned.c.through)))
    for trigger, run_id, reason in signs:
        if (name := prefix + trigger) not in known and is_scripted(ledger, run_id) == evaluation.scripted:
            known[name] = reason
            if evaluation.finished_at:  # Until then, a trial may yet meet it.
                with contextlib.suppress(LogError):  # A reader need not be allowed to write.
                    controls.set(_TRIGGER, name, reason, actor="runfold")
    if not known and last_pruned and evaluation.finished_at and to_datetime(last_pruned) > evaluation.finished_at:
        return ["Runs that came after it have been pruned, so a new snapshot or event type cannot be ruled out."]
    return sorted(known.values())


def _signs_of_change(connection: sa.Connection, evaluation: Evaluation) -> Iterator[tuple[str, str, str]]:
    """Yields the trigger, a run that showed it and the reason, for what came since the evaluation began.

    A snapshot counts in any call for the same model that had the bundle or went to the same host. An event type counts
    on the bundle's API or in its runs, but one that was there before the retest only while it is not allowed.
    """
    call, copy, earlier = tables.calls.c, tables.quarantine.c, tables.quarantine.alias().c
    tested, served, since = evaluation.candidate, evaluation.served_models("candidate"), evaluation.started_at
    trials = sa.select(tables.labels.c.run_id).filter_by(name="evaluation", value=evaluation.id)
    labelled = sa.select(tables.labels.c.run_id).filter_by(name="bundle.version", value=tested.version)
    hosts = {host for each in evaluation.of("candidate") for host in each.hosts}
    calls = sa.select(call.model, sa.func.min(call.run_id)).where(call.started_at > since, call.run_id.not_in(trials))
    calls = calls.where(call.api == tested.api, call.requested_model == tested.model, call.model.not_in(served))
    calls = calls.where(call.model.is_not(None), call.state.in_(("completed", "waiting_for_tool", "incomplete")))
    calls = calls if evaluation.scripted else calls.where(call.host.in_(hosts) | call.run_id.in_(labelled))
    for model, run_id in connection.execute(calls.group_by(call.model, call.host)).all():
        said = f"A new model snapshot, {model:.200}, answered in the run {run_id}."
        yield f"model_snapshot/{digest(model)}", run_id, f"{said} {', '.join(served) or 'None':.200} was tested."
    was_known = sa.exists().where(earlier.type == copy.type, (earlier.at <= since) | earlier.run_id.in_(trials))
    later = sa.select(copy.run_id).where(copy.at > since, copy.run_id.is_not(None), copy.run_id.not_in(trials))
    later = later.where((copy.api == tested.api) | copy.run_id.in_(labelled), copy.allowed_by.is_(None) | ~was_known)
    for kind in connection.scalars(later.with_only_columns(copy.type).distinct()).all():
        for run_id in connection.scalars(later.filter_by(type=kind).distinct().order_by(copy.run_id).limit(_EXAMPLES)):
            said = f"The event type {kind:.200} was quarantined since, in the run {run_id}."
            yield f"quarantined_event_type/{digest(kind)}", run_id, said


def _changes(ledger: Ledger, manifest: Manifest | None, bundle: Bundle, evaluation: Evaluation) -> Iterator[str]:
    layers, api, policy = evaluation.candidate.layers, evaluation.candidate.api, evaluation.policy_version
    leads = {name: f"The {name} layer has changed: it is" for name in layers}
    leads["tools"] = "A tool schema has changed, or its wording: the tools are"
    versions = [(leads[name], now, layers[name]) for name, now in bundle.layers.items()]
    versions.append((f"The adapter of {api} is at revision", APIS[api].revision, evaluation.adapter_revision))
    if manifest:
        if Bundle.path_of(manifest, bundle.name).is_file():  # `bundle` may have come from the log.
            today = as_served(ledger, Bundle.named(manifest, bundle.name), scripted=evaluation.is_rehearsal)
            versions.append((leads["tools"], today.layers["tools"], layers["tools"]))
        if now := policy_version(ledger, evaluation.workflow):
            versions.append(("The policy has changed: it is", now, policy or "only that of the corpus"))
        elif policy:
            yield f"The policy {policy} was tested, and none is set here to compare it with. Set RUNFOLD_POLICY."
        lead = "The manifest's retention or residency has changed: it is"
        versions.append((lead, manifest.retention_version, evaluation.retention_version))
        for name, judge in EvaluatedJudge.among(manifest.judges, has_baseline=bool(evaluation.baseline)).items():
            if judge.required and judge != evaluation.judges.get(name):
                yield f"The judge {name} {'or its limit has changed' if name in evaluation.judges else 'is new'}."
    yield from (f"{lead} {now}, and {old} was tested." for lead, now, old in dict.fromkeys(versions) if now != old)
