"""A person's denial is of the operation: it takes back every earlier grant, whatever its arguments, version or run."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from runfold.projections.store.authority_tables import FORGETTER, approvals, watchers

Row = sa.Row[Any]


def locked_approvals(db: sa.Connection, operation_id: str) -> Sequence[Row]:
    """Locks all the approvals of an operation, so that their decisions come one after another."""
    query = approvals.select().filter_by(operation_id=operation_id).order_by(approvals.c.opened_at, approvals.c.id)
    return db.execute(query.with_for_update()).all()


def later_denial(db: sa.Connection, approval_id: str) -> Row | None:
    """Returns a denial of the operation that followed this grant."""
    grant, denial = approvals.alias(), approvals.c
    query = approvals.select().join(grant, grant.c.operation_id == denial.operation_id).where(grant.c.id == approval_id)
    query = query.where(denial.state == "denied", denial.actor != FORGETTER, denial.decided_at > grant.c.decided_at)
    return db.execute(query.order_by(denial.decided_at, denial.opened_at.desc()).limit(1)).first()


def extend_denial(db: sa.Connection, denial: Row) -> list[Row]:
    """Revokes the operation's earlier grants, and denies the requests that the denial answers too.

    Returns the other approvals that this denial has closed, now or before. They do not get its reason, which was
    written for one run.
    """
    closed = []
    for row in locked_approvals(db, denial.operation_id):
        is_earlier_grant = row.state == "granted" and row.decided_at < denial.decided_at
        if is_earlier_grant or _goes_with(db, row, denial):
            changes = {"state": "denied", "actor": denial.actor, "decided_at": denial.decided_at, "reason": None}
            changes |= {"granted_by": row.actor, "granted_at": row.decided_at, "grant_reason": row.reason}
            closed.append(
                db.execute(approvals.update().filter_by(id=row.id).values(changes).returning(approvals)).one()
            )
        elif row.id != denial.id and (row.state, row.decided_at) == ("denied", denial.decided_at):
            closed.append(row)
    return closed


def _goes_with(db: sa.Connection, row: Row, denial: Row) -> bool:
    """Returns whether an approval in the queue has been answered by a denial.

    That is so if two of these hold: it is older than the denied one, it is for the same call, one run asked for both.
    Any other is a request of its own, which a person may still grant.
    """
    is_renewed = (row.version, row.digest) == (denial.version, denial.digest)
    waits = row.state == "open" or (row.state == "expired" and row.decided_at is not None and not is_renewed)
    if not waits or (row.decided_at or row.opened_at) > denial.decided_at:
        return False
    own, theirs = (sa.select(watchers.c.run_id).filter_by(subject_id=each.id) for each in (row, denial))
    shares_run = db.execute(own.intersect(theirs).limit(1)).first() is not None
    return sum([row.opened_at <= denial.opened_at, not digests_of(row).isdisjoint(digests_of(denial)), shares_run]) > 1


def digests_of(approval: Row) -> set[str]:
    """Returns the digests of an approval's call. Two calls share one if they differ only in defaults."""
    return {approval.digest, *(approval.short_digests or "").split()}
