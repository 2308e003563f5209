"""Finds out whether a verdict still holds for a bundle, or has become historical."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Any, Final

import sqlalchemy as sa

from runfold.log.records import LogError
from runfold.producers.adapters.registry import APIS
from runfold.projections.store import tables
from runfold.projections.store.removal_tables import pruned
from runfold.projections.times import to_datetime
from runfold.projections.views.queries import rows_of
from runfold.rollout import portable
from runfold.rollout.bundles import Bundle, schemas_of, tool_changes
from runfold.rollout.evaluation.decision_records import decision_for
from runfold.rollout.evaluation.results import Evaluation, EvaluationError
from runfold.rollout.manifest import Manifest
from runfold.rollout.stages.drift import as_served
from runfold.runtime.access import runtime_of
from runfold.util.config_files import digest
from runfold.workflows.policy import Question, Resource, Spent

if TYPE_CHECKING:
    from runfold.ledger import Ledger

TRIGGERS: Final = ("model_snapshot", "quarantined_event_type", "tool_schema", "policy", "retention")
"""The retest triggers that every verdict has."""

TRIGGER: Final = "evaluation_trigger"

_EXAMPLES: Final = 20


def outdated(
    ledger: "Ledger",
    manifest: Manifest | None,
    bundle: Bundle,
    evaluation: Evaluation,
    *,
    tools: Iterable[Callable[..., Any]] | None = None,
) -> list[str]:
    """Returns why the verdict is historical, or nothing. Give the application's `tools` to have those checked too.

    Without the manifest it gives only what the ledger can tell, and so nothing of the folder or the policy.
    """
    runtime_of(ledger).refresh()
    bundle = as_served(ledger, bundle, scripted=evaluation.is_rehearsal)
    differences = [] if tools is None else tool_changes(bundle.tools, schemas_of(tools))
    return [
        *_changed_meanwhile(evaluation),
        *(_triggers_met(ledger, evaluation) or _pruned_since(ledger, evaluation)),
        *_layer_changes(ledger, manifest, bundle, evaluation),
        *(f"A tool schema has changed. {each}" for each in differences),
        *([*_policy_change(ledger, evaluation), *_retention_change(manifest, evaluation)] if manifest else ()),
        *(evaluation.judge_changes(manifest.judges) if manifest else ()),
        *_retest_due(ledger, evaluation),
    ]


def policy_version(ledger: "Ledger", workflow: str) -> str | None:
    """Returns the version of the ledger's policy, if it has one.

    Every answer of a policy names its version, so it is asked about a tool that does not exist.
    """
    if (policy := runtime_of(ledger).policy) is None:
        return None
    question = Question(
        principal=None,
        tenant=None,
        workflow=workflow,
        run_id="runfold.policy_version",
        consequential=False,
        action="runfold.policy_version",
        access="read",
        resource=Resource("runfold.policy_version"),
        arguments={},
        amount=0,
        run=Spent(),
        tenant_today=Spent(),
        approved=False,
    )
    try:
        return policy.decide(question).version
    except Exception as error:
        raise EvaluationError(f"The policy did not give its version. {error}") from error


def _changed_meanwhile(evaluation: Evaluation) -> Iterator[str]:
    if len(served := evaluation.served_models("candidate")) > 1:
        yield f"The model snapshot changed during the evaluation: {', '.join(served)} each answered only a part."
    met = {version for each in evaluation.of("candidate") for version in each.trial.policy_versions}
    if evaluation.policy_version and (others := sorted(met - {evaluation.policy_version})):
        yield f"The policy changed during the evaluation, from {evaluation.policy_version} to {', '.join(others)}."


def _triggers_met(ledger: "Ledger", evaluation: Evaluation) -> list[str]:
    """Returns the retest triggers that runs have shown.

    Each goes on the control log when it is first seen, so that it outlasts those runs.
    """
    controls, prefix = runtime_of(ledger).controls, f"{evaluation.id}/"
    controls.sync()
    known = {each.name: each.value or "" for each in controls.list(TRIGGER) if each.name.startswith(prefix)}
    for trigger, found in (("model_snapshot", _new_snapshots), ("quarantined_event_type", _new_event_types)):
        for subject, reason in found(ledger, evaluation):
            if (name := f"{prefix}{trigger}/{digest(subject)}") not in known:
                known[name] = reason
                if evaluation.finished_at:  # Until then, a trial may yet meet it.
                    with contextlib.suppress(LogError):  # A reader need not be allowed to write.
                        controls.set(TRIGGER, name, reason, actor="runfold")
    return sorted(known.values())


def _pruned_since(ledger: "Ledger", evaluation: Evaluation) -> list[str]:
    """Returns an objection if later runs were pruned.

    Nothing remains of a pruned run to say which model answered it.
    """
    last = _rows(ledger, sa.select(sa.func.max(pruned.c.through).label("at")))[0]["at"]
    if last is None or evaluation.finished_at is None or to_datetime(last) <= evaluation.finished_at:
        return []
    return ["Runs that came after it have been pruned, so a new snapshot or event type cannot be ruled out."]


def _trials_of(evaluation: Evaluation) -> sa.Select[Any]:
    return sa.select(tables.labels.c.run_id).filter_by(name="evaluation", value=evaluation.id)


def _new_snapshots(ledger: "Ledger", evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """Yields each model snapshot that was not tested.

    Any call for the same model since the evaluation began counts, if it had the bundle or went to the same host.
    """
    call, tested, served = tables.calls.c, evaluation.candidate, evaluation.served_models("candidate")
    hosts = {host for each in evaluation.of("candidate") for host in each.hosts}
    labelled = sa.select(tables.labels.c.run_id).filter_by(name="bundle.version", value=tested.version)
    query = (
        sa.select(call.model, sa.func.min(call.run_id).label("run_id"))
        .where(call.started_at > evaluation.started_at, call.run_id.not_in(_trials_of(evaluation)))
        .where(call.model.not_in(served))
        .where(call.api == tested.api, call.requested_model == tested.model, call.model.is_not(None))
        .where(call.state.in_(("completed", "waiting_for_tool", "incomplete")))
        .where(sa.true() if evaluation.scripted else call.host.in_(hosts) | call.run_id.in_(labelled))
        .group_by(call.model, call.host)
        .order_by(call.model)
    )
    found = {row["model"]: row["run_id"] for row in _rows(ledger, query) if _is_same_kind(ledger, row, evaluation)}
    said = ", ".join(served) or "None"
    for model, run_id in found.items():
        yield model, f"A new model snapshot, {model:.200}, answered in the run {run_id}. {said:.200} was tested."


def _new_event_types(ledger: "Ledger", evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """Yields each event type that was quarantined since, on the bundle's API.

    A type that was there before the retest counts only while it is not allowed.
    """
    copy, since, trials = tables.quarantine.c, evaluation.started_at, _trials_of(evaluation)
    labelled = sa.select(tables.labels.c.run_id).filter_by(name="bundle.version", value=evaluation.candidate.version)
    ours = (copy.api == evaluation.candidate.api) | copy.run_id.in_(labelled)
    later = sa.select(copy.type, copy.run_id).where(ours, copy.at > since, copy.run_id.is_not(None))
    later = later.where(copy.run_id.not_in(trials))
    earlier = tables.quarantine.alias()
    was_met = (earlier.c.at <= since) | earlier.c.run_id.in_(trials)
    was_known = sa.select(earlier.c.id).where(earlier.c.type == copy.type, was_met).exists()
    later = later.where(copy.allowed_by.is_(None) | ~was_known)
    for group in _rows(ledger, later.with_only_columns(copy.type).distinct().order_by(copy.type)):
        rows = _rows(ledger, later.where(copy.type == group["type"]).distinct().order_by(copy.run_id).limit(_EXAMPLES))
        if row := next((row for row in rows if _is_same_kind(ledger, row, evaluation)), None):
            yield row["type"], f"The event type {row['type']:.200} was quarantined since, in the run {row['run_id']}."


def _layer_changes(
    ledger: "Ledger", manifest: Manifest | None, bundle: Bundle, evaluation: Evaluation
) -> Iterator[str]:
    """Yields each layer that has changed.

    `bundle` may have come from the log, and then its file says what the workflow has today.
    """
    tested, api = evaluation.candidate.layers, evaluation.candidate.api
    today = bundle
    if manifest and Bundle.path_of(manifest, bundle.name).is_file():
        today = as_served(ledger, Bundle.named(manifest, bundle.name), scripted=evaluation.is_rehearsal)
    for version in dict.fromkeys(each.layers["tools"] for each in (bundle, today)):
        if version != tested["tools"]:
            yield f"A tool schema has changed, or its wording: {version} is in use, and {tested['tools']} was tested."
    for layer, version in bundle.layers.items():
        if layer != "tools" and version != tested[layer]:
            yield f"The {layer} layer has changed: it is {version}, and {tested[layer]} was tested."
    if APIS[api].revision != evaluation.adapter_revision:
        yield f"The adapter of {api} is at revision {APIS[api].revision}, and {evaluation.adapter_revision} was tested."


def _policy_change(ledger: "Ledger", evaluation: Evaluation) -> Iterator[str]:
    now, tested = policy_version(ledger, evaluation.workflow), evaluation.policy_version
    if now is None and tested is not None:
        yield f"The policy {tested} was tested, and none is set here to compare it with. Set RUNFOLD_POLICY."
    elif now != tested:
        yield f"The policy has changed: it is {now}, and {tested or 'only that of the corpus'} was tested."


def _retention_change(manifest: Manifest, evaluation: Evaluation) -> Iterator[str]:
    if (now := manifest.retention_version) != (tested := evaluation.retention_version):
        yield f"The manifest's retention or residency has changed: it is {now}, and {tested} was tested."


def _retest_due(ledger: "Ledger", evaluation: Evaluation) -> Iterator[str]:
    record = decision_for(ledger, evaluation.workflow, evaluation.candidate.version, scripted=evaluation.scripted)
    if record and record.evaluation.id == evaluation.id and (record.retest_by or date.max) < datetime.now(UTC).date():
        yield f"The decision asked for a retest by {record.retest_by}."


def _is_same_kind(ledger: "Ledger", row: dict[str, Any], evaluation: Evaluation) -> bool:
    """Returns whether the run and the evaluation are both scripted, or both real.

    A rehearsal says nothing of a real target, and real traffic nothing of a rehearsal.
    """
    return portable.is_scripted(ledger, row["run_id"]) == evaluation.scripted


def _rows(ledger: "Ledger", query: sa.Select[Any]) -> list[dict[str, Any]]:
    with runtime_of(ledger).database.transaction() as connection:
        return rows_of(connection, query)
