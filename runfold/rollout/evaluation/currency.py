"""Whether a verdict still speaks for a bundle, or has become history."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Any, Final

import sqlalchemy as sa

from runfold.producers.adapters.requests import REVISIONS
from runfold.projections import tables
from runfold.projections.queries import rows_of
from runfold.rollout import portable
from runfold.rollout.bundles import Bundle
from runfold.rollout.evaluation.results import Evaluation, EvaluationError
from runfold.rollout.manifest import Manifest
from runfold.workflows.policy import Question, Resource, Spent

if TYPE_CHECKING:
    from runfold.ledger import Ledger

TRIGGERS: Final = ("model_snapshot", "quarantined_event_type", "tool_schema", "policy", "retention")
"""Those that every verdict has."""

_EXAMPLES: Final = 20


def outdated(
    ledger: "Ledger",
    manifest: Manifest,
    bundle: Bundle,
    evaluation: Evaluation,
    *,
    tools: Iterable[Callable[..., Any]] | None = None,
) -> list[str]:
    """Why the verdict is historical, or nothing. Give the application's `tools` to have those checked too."""
    ledger._core.refresh()
    differences = [] if tools is None else bundle.tool_differences(tools)
    return [
        *_snapshots(ledger, evaluation),
        *_quarantined(ledger, evaluation),
        *_layers(manifest, bundle, evaluation),
        *(f"A tool schema has changed. {each}" for each in differences),
        *_policy(ledger, evaluation),
        *_retention(manifest, evaluation),
        *_due(ledger, evaluation),
    ]


def policy_version(ledger: "Ledger", workflow: str) -> str | None:
    """Every answer of a policy names its version, so it is asked about a tool that does not exist."""
    if (policy := ledger._core._policy) is None:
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


def _snapshots(ledger: "Ledger", evaluation: Evaluation) -> Iterator[str]:
    """Any later call for the same model is a witness, if it had the bundle or went to the same host."""
    call, tested, served = tables.calls.c, evaluation.candidate, evaluation.served_models("candidate")
    hosts = {host for each in evaluation.of("candidate") for host in each.hosts}
    labelled = sa.select(tables.labels.c.run_id).filter_by(name="bundle.version", value=tested.version)
    query = (
        sa.select(call.model, sa.func.min(call.run_id).label("run_id"))
        .where(call.started_at > (evaluation.finished_at or datetime.now(UTC)), call.model.not_in(served))
        .where(call.api == tested.api, call.requested_model == tested.model, call.model.is_not(None))
        .where(call.state.in_(("completed", "waiting_for_tool")))
        .where(sa.true() if evaluation.scripted else call.host.in_(hosts) | call.run_id.in_(labelled))
        .group_by(call.model, call.host)
        .order_by(call.model)
    )
    found = {row["model"]: row["run_id"] for row in _rows(ledger, query) if _is_alike(ledger, row, evaluation)}
    for model, run_id in found.items():
        yield f"A new model snapshot, {model}, answered in the run {run_id}. {', '.join(served) or 'None'} was tested."


def _quarantined(ledger: "Ledger", evaluation: Evaluation) -> Iterator[str]:
    """On the bundle's API. A type that was there before the retest counts only while it is not allowed."""
    copy, since = tables.quarantine.c, evaluation.finished_at or datetime.now(UTC)
    labelled = sa.select(tables.labels.c.run_id).filter_by(name="bundle.version", value=evaluation.candidate.version)
    ours = (copy.api == evaluation.candidate.api) | copy.run_id.in_(labelled)
    later = sa.select(copy.type, copy.run_id).where(ours, copy.at > since, copy.run_id.is_not(None))
    earlier = tables.quarantine.alias()
    was_known = sa.select(earlier.c.id).where(earlier.c.type == copy.type, earlier.c.at <= since).exists()
    later = later.where(copy.allowed_by.is_(None) | ~was_known)
    for group in _rows(ledger, later.with_only_columns(copy.type).distinct().order_by(copy.type)):
        rows = _rows(ledger, later.where(copy.type == group["type"]).distinct().order_by(copy.run_id).limit(_EXAMPLES))
        if row := next((row for row in rows if _is_alike(ledger, row, evaluation)), None):
            yield f"The event type {row['type']} was quarantined since, in the run {row['run_id']}."


def _layers(manifest: Manifest, bundle: Bundle, evaluation: Evaluation) -> Iterator[str]:
    """`bundle` may have come from the log, and then its file says what the workflow has today."""
    tested, api = evaluation.candidate.layers, evaluation.candidate.api
    has_file = Bundle.path_of(manifest, bundle.name).is_file()
    today = Bundle.named(manifest, bundle.name) if has_file else bundle
    for version in dict.fromkeys(each.layers["tools"] for each in (bundle, today)):
        if version != tested["tools"]:
            yield f"A tool schema has changed: the tools are {version}, and {tested['tools']} were tested."
    for layer, version in bundle.layers.items():
        if layer != "tools" and version != tested[layer]:
            yield f"The {layer} layer has changed: it is {version}, and {tested[layer]} was tested."
    if REVISIONS[api] != evaluation.adapter_revision:
        yield f"The adapter of {api} is at revision {REVISIONS[api]}, and {evaluation.adapter_revision} was tested."


def _policy(ledger: "Ledger", evaluation: Evaluation) -> Iterator[str]:
    now, tested = policy_version(ledger, evaluation.workflow), evaluation.policy_version
    if now is None and tested is not None:
        yield f"The policy {tested} was tested, and none is set here to compare it with. Set RUNFOLD_POLICY."
    elif now != tested:
        yield f"The policy has changed: it is {now}, and {tested or 'only that of the corpus'} was tested."


def _retention(manifest: Manifest, evaluation: Evaluation) -> Iterator[str]:
    if (now := manifest.retention_version) != (tested := evaluation.retention_version):
        yield f"The manifest's retention or residency has changed: it is {now}, and {tested} was tested."


def _due(ledger: "Ledger", evaluation: Evaluation) -> Iterator[str]:
    from runfold.rollout.decisions import decision_for

    record = decision_for(ledger, evaluation.workflow, evaluation.candidate.version, scripted=evaluation.scripted)
    if record and record.evaluation.id == evaluation.id and (record.retest_by or date.max) < datetime.now(UTC).date():
        yield f"The decision asked for a retest by {record.retest_by}."


def _is_alike(ledger: "Ledger", row: dict[str, Any], evaluation: Evaluation) -> bool:
    """A rehearsal says nothing of a real target, and real traffic nothing of a rehearsal."""
    return portable.is_scripted(ledger, row["run_id"]) == evaluation.scripted


def _rows(ledger: "Ledger", query: sa.Select[Any]) -> list[dict[str, Any]]:
    with ledger._core.database.transaction() as connection:
        return rows_of(connection, query)
