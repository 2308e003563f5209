"""Finds out whether a verdict still holds for a bundle, or has become historical."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from typing import Any, Final

import sqlalchemy as sa

from runfold.ledger import Ledger
from runfold.log.records import LogError
from runfold.producers.adapters.registry import APIS
from runfold.projections.store import tables
from runfold.projections.store.removal_tables import pruned
from runfold.projections.times import to_datetime
from runfold.rollout.bundles import Bundle, schemas_of, tool_changes
from runfold.rollout.evaluation.results import EvaluatedJudge, Evaluation, EvaluationError
from runfold.rollout.evaluation.store import decision_for
from runfold.rollout.manifest import Manifest
from runfold.rollout.portable import is_scripted
from runfold.rollout.stages.drift import as_served
from runfold.runtime.access import runtime_of
from runfold.util.config_files import digest
from runfold.workflows.policy import Question, Resource, Spent

_TRIGGER: Final = "evaluation_trigger"
_EXAMPLES: Final = 20
_Tools = Iterable[Callable[..., Any]]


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
