"""Finds what is worth a notification: in a batch that was folded, and among the operations."""

import json
from collections.abc import Iterator
from typing import Final

import sqlalchemy as sa

from runfold.consumers.notifications.types import RUN_FAILED, WRITE_DUPLICATED, WRITE_IN_DOUBT
from runfold.projections.authority.logged_writes import TRIAL_PREFIX
from runfold.projections.fold.facts import Increment
from runfold.projections.store.authority_tables import attempts, is_in_doubt, operations
from runfold.projections.store.folded_news import FoldedNews
from runfold.projections.store.notifications import Notification, unknown_type
from runfold.projections.store.writer import PartitionBatch
from runfold.schemas import Kind, Reason, RunSnapshot, State
from runfold.schemas.batches import ITEM_RUN_PREFIX
from runfold.schemas.names import JUDGE_PREFIX

_SHADOW: Final = "~shadow"
_VERIFYING: Final = "runfold.verify"


def news_in(part: PartitionBatch) -> Iterator[FoldedNews]:
    """Yields the failures and the unknown types of a batch. The store decides which of them are new."""
    runs = (run for run, _, _ in part.snapshots if not run.run_id.startswith(ITEM_RUN_PREFIX))  # Their batch sums up.
    if failed := [run for run in runs if run.state == State.FAILED and not _is_an_experiment(run)]:
        increments = {each.run_id: each for each in part.increments}
        yield from (_failure(part.partition, run, increments[run.run_id]) for run in failed)
    for copy in part.quarantined:
        if not (unknown := copy.unknown).allowed_by:
            news = unknown_type(unknown.api, unknown.category, unknown.type, copy.run_id, copy.at)
            yield FoldedNews(news, part.partition, copy.offset)


def _is_an_experiment(run: RunSnapshot) -> bool:
    """Returns whether it is a trial, a probe, a judge's, a shadow or a child of one. Their reports count failures."""
    is_shadow = any((run_id or "").endswith(_SHADOW) for run_id in (run.run_id, run.parent_run_id))
    is_runfolds = run.workflow == _VERIFYING or (run.workflow or "").startswith(JUDGE_PREFIX)
    return is_shadow or is_runfolds or (run.tenant or "").startswith(TRIAL_PREFIX)


def _failure(partition: int, run: RunSnapshot, increment: Increment) -> FoldedNews:
    """A run may recover and fail again within one batch. Then its error, or an acceptance, is in that batch."""
    if error := run.error:
        is_new = any(stream.id == error.id for stream in increment.facts) and run.reason != Reason.EFFECT_DUPLICATED
    else:
        verdicts = (fact.detail.act for stream in increment.facts for fact in stream.facts if fact.kind == Kind.VERDICT)
        is_new = run.reason == Reason.REJECTED and any(act and act.value == "accepted" for act in verdicts)
    error_type = error.type if error else None
    data = {"workflow": run.workflow, "tenant": run.tenant, "reason": run.reason, "error_type": error_type}
    key = (run.run_id, error.id if error else run.revision)
    news = Notification(RUN_FAILED, key, run.run_id, data, run.updated_at)
    return FoldedNews(news, partition, increment.offsets[-1], unless_failed_before=not is_new)


def troubled_writes(connection: sa.Connection, now: int, grace: int, since: int) -> list[Notification]:
    """Returns the writes that are duplicated, or that have been in doubt for `grace` microseconds.

    They are looked for and not queued by their writers, because a writer that dies leaves no sign but its deadline.
    """
    column = operations.c
    began = sa.case((column.state == "running", column.deadline), else_=column.updated_at).label("began")
    is_troubled = (column.state == "duplicated") | (is_in_doubt(now) & (began <= now - grace))
    query = (
        sa.select(*column["id", "state", "attempt", "tool", "tenant", "duplicates"], attempts.c.run_id, began)
        .outerjoin(attempts, (attempts.c.operation_id == column.id) & (attempts.c.number == column.attempt))
        .where(column.state.in_(["duplicated", "in_doubt", "running"]), is_troubled, began >= since)
    )
    found = []
    for row in connection.execute(query):
        data = {"operation_id": row.id, "tool": row.tool, "tenant": row.tenant}
        if row.state == "duplicated":
            type, name, number = WRITE_DUPLICATED, "effects", len(json.loads(row.duplicates or "[]"))
        else:
            type, name, number = WRITE_IN_DOUBT, "attempt", row.attempt
        found.append(Notification(type, (row.id, number), row.run_id, data | {name: number}, row.began))
    return found
