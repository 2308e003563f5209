"""Records what happens to an approval: its opening and its askers in the tables, and its decisions in each run."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from runfold.projections.store.authority_tables import approvals, askers, decisions_in, joined_digests, watchers
from runfold.projections.store.database import storable
from runfold.projections.store.key_aliases import file_aliases
from runfold.projections.store.notifications import APPROVAL_OPENED, Notification, queue
from runfold.projections.store.removal_tables import forgotten
from runfold.projections.store.resumption_hints import hint
from runfold.projections.store.writer import Store
from runfold.schemas import Detail, Draft, Kind
from runfold.workflows.authority.store import Authority, AuthorityState, OperationRequest, Row
from runfold.workflows.context import ToolContext


def open_approval(
    authority: Authority,
    subject: OperationRequest,
    seen: AuthorityState,
    approval_id: str,
    timeout_ms: int | None = None,
) -> None:
    """Opens an approval, unless a rival has just done so. Read the state again to learn whose is open."""
    names = ("operation_id", "version", "digest", "tenant", "tool", "arguments", "seal", "run_id", "principal")
    with authority.transaction(writes=True) as (db, now):
        row = {name: getattr(subject, name) for name in names} | {"id": approval_id, "state": "open"}
        row |= {"ordinal": seen.approval.ordinal + 1 if seen.approval else 1, "opened_at": now}
        row |= {"short_digests": joined_digests(subject.digest, subject.short_digests)}
        row |= {"expires_at": now + timeout_ms * 1000 if timeout_ms else None}
        insert = authority.database.insert(approvals).values(storable(row)).on_conflict_do_nothing()
        if db.execute(insert.returning(approvals.c.id)).first():
            add_asker(authority, db, approval_id, subject)  # Or a crash here would let the run ask past a denial.
            file_aliases(authority.database, db, subject.operation_id, subject.tool, subject.aliases)
            data: dict[str, str | None] = {"approval_id": approval_id, "tool": subject.tool}
            data |= {"workflow": subject.workflow, "tenant": subject.tenant}
            queue(authority.database, db, Notification(APPROVAL_OPENED, (approval_id,), subject.run_id, data))


def add_asker(authority: Authority, db: sa.Connection, approval_id: str, subject: OperationRequest) -> None:
    """Notes a run that asks for the approval. That run then gets its decisions, and its principal cannot grant it."""
    authority.watch_in(db, approval_id, subject.run_id)
    if subject.principal is not None:
        row = {"approval_id": approval_id, "run_id": subject.run_id, "principal": subject.principal}
        db.execute(authority.database.insert(askers).on_conflict_do_nothing(), storable(row))


def hint_runs(authority: Authority, db: sa.Connection, approval_id: str) -> Sequence[str]:
    """Has the handlers look at the runs that have met an approval, and returns those, to be told of its decision."""
    met = sa.select(watchers.c.run_id).where(watchers.c.subject_id == approval_id)
    run_ids: Sequence[str] = db.scalars(met.where(watchers.c.run_id.not_in(sa.select(forgotten.c.run_id)))).all()
    hint(authority.database, db, run_ids)
    return run_ids


def announce_decisions(
    tool_context: ToolContext, approval: Row, run_ids: Iterable[str], *, with_reasons: bool = True
) -> None:
    """Appends to each run the decisions that its projection does not show yet.

    If the projection merely lags, the copy has the first event's identity.
    """
    tool_context.runtime.refresh()
    for run_id in run_ids:
        held = _states_held(tool_context, run_id, approval.id)
        for decision in decisions_in(approval):
            if decision.approval.state not in held:
                detail = Detail(approval=decision.approval)
                draft = Draft(Kind.APPROVAL_DECIDED, decision.reason if with_reasons else None, detail)
                tool_context.runtime.append(run_id, [draft], decision.stream_id, decision.at)


def _states_held(tool_context: ToolContext, run_id: str, approval_id: str) -> set[str]:
    run = Store(tool_context.authority.database).load([run_id])[run_id]
    facts = (fact for stream in run.streams.values() for fact in stream.facts if fact.kind == Kind.APPROVAL_DECIDED)
    return {decided.state for fact in facts if (decided := fact.detail.approval) and decided.id == approval_id}
