"""How people grant, deny and revoke approvals."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Final

import sqlalchemy as sa

from runfold.projections.store.authority_tables import (
    FORGETTER,
    ApprovalDecision,
    approvals,
    askers,
    decisions_in,
    expire,
    waits,
    was_never_decided,
    watchers,
)
from runfold.projections.store.database import storable
from runfold.projections.store.removal_tables import forgotten
from runfold.projections.times import to_datetime
from runfold.projections.views.models import ApprovalDecisionView, View
from runfold.schemas.names import checked_name
from runfold.workflows.arguments.signatures import are_whole
from runfold.workflows.authority.approval_records import announce_decisions, hint_runs
from runfold.workflows.authority.denials import extend_denial, locked_approvals
from runfold.workflows.authority.operation_views import fields_of
from runfold.workflows.authority.principals import canonical_name, is_same_person
from runfold.workflows.authority.store import Row
from runfold.workflows.context import ToolContext
from runfold.workflows.errors import WorkflowError
from runfold.workflows.log_check import restore_unfolded

DEFAULT_GRANT_S: Final = 3600.0
MAX_GRANT_S: Final = 366 * 86_400.0
MAX_REASON_CHARS: Final = 10_000

_EARLIER_DENIALS_SHOWN: Final = 10
_APPLIES_TO: Final = {"granted": ("open",), "denied": ("open",), "revoked": ("granted", "expired")}


class ApprovalView(View):
    id: str
    state: str
    """open, granted, spent, expired or denied. One whose grant was revoked is denied."""
    tool: str
    version: str
    tenant: str | None
    principal: str | None
    """The first to ask."""
    asked_by: list[str]
    """All who asked. None of them can grant it."""
    arguments: Any
    """Null where content is not captured."""
    redacted: bool
    """The arguments that would run differ from these."""
    digest: str
    operation_id: str
    run_id: str
    """The first to ask, or if that is forgotten, another that has met it."""
    actor: str | None
    reason: str | None
    opened_at: datetime
    decided_at: datetime | None
    expires_at: datetime | None
    """Of its grant, or while it is open its deadline."""
    revoked_grant: ApprovalDecisionView | None
    """The grant that `actor` took back."""
    earlier_denials: list[ApprovalDecisionView]
    """Of the same operation, with any arguments: the latest 10, the latest first."""


class ApprovalConflictError(WorkflowError):
    """The approval is not as the caller saw it, and nothing was changed. `approval` is how it stands."""

    def __init__(self, message: str, approval: ApprovalView) -> None:
        super().__init__(message)
        self.approval = approval

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.approval)


class Approvals:
    """Lists and decides approvals, as `ledger.approvals`.

    The first decision holds, and to repeat one's own changes nothing.
    """

    def __init__(self, tool_context: ToolContext) -> None:
        self._tool_context = tool_context

    def list(self, *, only_open: bool = True, tenant: str | None = None, limit: int = 50) -> list[ApprovalView]:
        """Returns the queue, the oldest first: open ones, and expired grants that nobody has asked for again.

        Without `only_open` it returns all, the latest first.
        """
        self._tool_context.runtime.refresh()
        query = approvals.select().order_by(approvals.c.opened_at if only_open else approvals.c.opened_at.desc())
        query = query if tenant is None else query.where(approvals.c.tenant == storable(tenant))
        with self._tool_context.authority.transaction() as (db, now):
            rows = db.execute((query.where(waits(now)) if only_open else query).limit(limit)).all()
            return [_view(db, row, now) for row in rows]

    def get(self, approval_id: str) -> ApprovalView:
        self._tool_context.runtime.refresh()
        with self._tool_context.authority.transaction() as (db, now):
            return _view(db, _row(db, approval_id), now)

    def grant(
        self,
        approval_id: str,
        *,
        actor: str,
        reason: str | None = None,
        expires_in: float = DEFAULT_GRANT_S,
        aliases: Sequence[str] = (),
    ) -> ApprovalView:
        """Allows an open approval's one effect, for `expires_in` seconds. It runs nothing itself: a handler does.

        It is refused if the actor asked for it, under that name or one of `aliases`.
        """
        if not 0 < expires_in <= MAX_GRANT_S:
            raise WorkflowError(f"A grant lasts more than 0 seconds and at most a year, not {expires_in:g} seconds.")
        return self._decide(approval_id, "granted", actor, reason, expires_in, aliases)

    def deny(self, approval_id: str, *, actor: str, reason: str | None = None) -> ApprovalView:
        """Refuses an open approval. The model is told the reason, and not the actor."""
        return self._decide(approval_id, "denied", actor, reason)

    def revoke(self, approval_id: str, *, actor: str, reason: str | None = None) -> ApprovalView:
        """Takes back a grant that has not been spent, or closes one that has expired. The approval is then denied."""
        return self._decide(approval_id, "revoked", actor, reason)

    def _decide(
        self, approval_id: str, act: str, actor: str, reason: str | None, lasts: float = 0, aliases: Sequence[str] = ()
    ) -> ApprovalView:
        if not canonical_name(checked_name("actor", actor)):
            raise WorkflowError(f"The actor {actor!r} has no visible character. Give the name of whoever decides.")
        if reason is not None and len(reason := str(reason)) > MAX_REASON_CHARS:
            raise WorkflowError(f"The reason has {len(reason):,} characters; the limit is {MAX_REASON_CHARS:,}.")
        self._tool_context.runtime.refresh()
        restore_unfolded(self._tool_context)
        reason = self._tool_context.kept_reason(approval_id, reason)
        with self._tool_context.authority.transaction(writes=True) as (db, now):
            row = _row(db, approval_id)
            others = [each for each in locked_approvals(db, row.operation_id) if each.id != row.id]
            row = expire(db, row.id, now) or row
            if applies := row.state in _APPLIES_TO[act] and not was_never_decided(row):
                asked_by = _askers_of(db, row) if act == "granted" else []
                if any(is_same_person(name, each) for each in asked_by for name in (actor, *aliases)):
                    raise WorkflowError(f"{actor} asked for {row.id}, so someone else must grant it.")
                if act == "granted" and row.expires_at is not None and now < row.opened_at:
                    raise WorkflowError(
                        f"The clock is earlier than when {row.id} was opened, so it cannot show that the deadline is "
                        "still to come. Set the clock, and grant it again."
                    )
                # A denial takes back the grants before it, so no clock may change the order of the decisions.
                decided_at = max([now, *(each.decided_at + 1 for each in others if each.decided_at is not None)])
                changes = {"state": "denied", "actor": actor, "reason": reason, "decided_at": decided_at}
                if act == "granted":
                    changes |= {"state": "granted", "expires_at": now + int(lasts * 1e6)}
                elif act == "revoked":
                    changes |= {"granted_by": row.actor, "granted_at": row.decided_at, "grant_reason": row.reason}
                db.execute(approvals.update().where(approvals.c.id == row.id).values(storable(changes)))
                row = _row(db, row.id)
            is_denial = row.state == "denied" and row.actor != FORGETTER
            decided = [*(extend_denial(db, row) if is_denial else ()), row]
            runs = [hint_runs(self._tool_context.authority, db, each.id) for each in decided]
        # Also if it was decided before: whoever did may have died since.
        for each, run_ids in zip(decided, runs, strict=True):
            announce_decisions(self._tool_context, each, run_ids)
        if not (applies or _is_repeat(row, act, actor)):
            self._tool_context.runtime.commit()
            raise ApprovalConflictError(_conflict(row, act), self.get(row.id))
        self._tool_context.runtime.make_durable(f"The decision on {row.id} holds, but telling its runs")
        return self.get(row.id)


def _row(db: sa.Connection, approval_id: str) -> Row:
    query = approvals.select().where(approvals.c.id == storable(approval_id))
    if (row := db.execute(query).first()) is None:
        raise WorkflowError(f"There is no approval {approval_id!r}.")
    return row


def _askers_of(db: sa.Connection, row: Row) -> list[str]:
    """Returns who asked for the approval.

    That includes the askers of the operation's other approvals, since a request that is renewed is still theirs.
    """
    theirs = approvals.c.operation_id == row.operation_id
    others = [*db.scalars(sa.select(approvals.c.principal).where(theirs, approvals.c.principal.is_not(None)))]
    others += db.scalars(sa.select(askers.c.principal).where(askers.c.approval_id == approvals.c.id, theirs))
    return list(dict.fromkeys(filter(None, [row.principal, *sorted(others)])))


def _run_of(db: sa.Connection, row: Row) -> str:
    met = watchers.c.run_id
    kept = sa.select(met).where(watchers.c.subject_id == row.id, met.not_in(sa.select(forgotten.c.run_id)))
    return str(db.scalar(kept.order_by(met != row.run_id, met).limit(1)) or row.run_id)


def _is_repeat(row: Row, act: str, actor: str) -> bool:
    """Returns whether the actor has made this decision before.

    An expired grant does not count: its repeat must not read as permission to go on.
    """
    return row.state in (("granted", "spent") if act == "granted" else ("denied",)) and is_same_person(row.actor, actor)


def _conflict(row: Row, act: str) -> str:
    said = [f"The approval {row.id} is {row.state}{' already' * (row.state != 'open')}, and cannot be {act}."]
    for number, (approval, at, reason) in enumerate(decisions_in(row)):
        when = f"at {to_datetime(at):%Y-%m-%d %H:%M:%S} UTC"
        if was_never_decided(row):
            said.append(f"Its deadline passed {when}. Another run may ask again.")
        elif approval.state == "expired":
            said.append(f"That expired {when}. Resuming its run asks again.")
        else:
            verb = "revoked" if number else approval.state
            said.append(f"{approval.actor} {verb} it {when}" + (f': "{reason}"' if reason else "."))
    if row.state == "open":
        said.append("It has no grant to take back, so deny it.")
    elif row.state == "granted" and act == "denied":
        said.append("To take that grant back, revoke it.")
    return " ".join(said)


def _decision(decision: ApprovalDecision) -> ApprovalDecisionView:
    approval, at, reason = decision
    return ApprovalDecisionView(
        approval_id=approval.id, state=approval.state, actor=approval.actor, at=to_datetime(at), reason=reason
    )


def _view(db: sa.Connection, row: Row, now: int) -> ApprovalView:
    column = approvals.c
    denials = approvals.select().where(
        column.operation_id == row.operation_id,
        column.state == "denied",
        column.id != row.id,
        (column.opened_at <= row.opened_at) | (column.decided_at <= (row.decided_at or now)),
    )
    earlier = db.execute(denials.order_by(column.decided_at.desc()).limit(_EARLIER_DENIALS_SHOWN)).all()
    is_overdue = row.state in ("open", "granted") and row.expires_at is not None and row.expires_at <= now
    derived = {
        "state": "expired" if is_overdue else row.state,
        "redacted": row.arguments is not None and not are_whole(row.arguments, row.digest, row.seal),
        "run_id": _run_of(db, row),
        "asked_by": _askers_of(db, row),
        "revoked_grant": None if row.granted_at is None else _decision(decisions_in(row)[0]),
        "earlier_denials": [_decision(decisions_in(each)[-1]) for each in earlier],
    }
    if row.state == "denied":
        derived["expires_at"] = None
    return ApprovalView.model_validate(fields_of(row) | derived)
