"""What people do: decide approvals, and settle operations that are in doubt."""

import hashlib
from datetime import datetime
from typing import Any, Final, Literal

import sqlalchemy as sa
from msgspec import structs

from runfold.projections.authority_tables import approvals, operations
from runfold.projections.database import storable
from runfold.projections.viewing import parsed
from runfold.projections.views import View, moment
from runfold.schemas import Approval, Detail, Draft, Kind, Receipt
from runfold.schemas.names import checked_name
from runfold.workflows.authority import Phase, Row
from runfold.workflows.errors import WorkflowError
from runfold.workflows.office import Office
from runfold.workflows.settling import drafts_of, receipt_in

DEFAULT_GRANT_S: Final = 3600.0
MAX_GRANT_S: Final = 366 * 86_400.0


class ApprovalView(View):
    id: str
    state: str
    """open, granted, spent, expired or denied."""
    tool: str
    version: str
    tenant: str | None
    principal: str | None
    arguments: Any
    """Null where content is not captured."""
    redacted: bool
    """The arguments that would run differ from these."""
    digest: str
    operation_id: str
    run_id: str
    """The first to ask."""
    actor: str | None
    opened_at: datetime
    decided_at: datetime | None
    expires_at: datetime | None


class AttemptView(View):
    number: int
    run_id: str
    digest: str
    version: str
    principal: str | None
    policy_version: str
    approval_id: str | None
    amount: int
    claimed_at: datetime
    receipt: str | None
    source: str | None
    external_id: str | None
    error: str | None
    actor: str | None
    settled_at: datetime | None


class OperationView(View):
    id: str
    state: str
    """running, in_doubt, unconfirmed, confirmed or absent."""
    tool: str
    tenant: str | None
    key: str | None
    arguments: Any
    result: Any
    external_id: str | None
    deadline: datetime
    settles_at: datetime
    """Until then its latest attempt may still land."""
    updated_at: datetime
    attempts: list[AttemptView]
    run_ids: list[str]
    """Every run that has met it."""


def _fields(row: Row) -> dict[str, Any]:
    fields: dict[str, Any] = row._asdict()
    for name, value in fields.items():
        if value is not None and (name.endswith("_at") or name == "deadline"):
            fields[name] = moment(value)
        elif name in ("arguments", "result"):
            fields[name] = parsed(value)
    return fields


class Approvals:
    """`ledger.approvals`."""

    def __init__(self, office: Office) -> None:
        self._office = office

    def list(self, *, only_open: bool = True, tenant: str | None = None, limit: int = 50) -> list[ApprovalView]:
        """Open ones the oldest first; all, the latest first."""
        query = approvals.select().order_by(approvals.c.opened_at if only_open else approvals.c.opened_at.desc())
        query = query.where(approvals.c.state == "open") if only_open else query
        query = query if tenant is None else query.where(approvals.c.tenant == storable(tenant))
        with self._office.authority.transaction() as (db, now):
            return [_approval(row, now) for row in db.execute(query.limit(limit))]

    def get(self, approval_id: str) -> ApprovalView:
        with self._office.authority.transaction() as (db, now):
            row = db.execute(approvals.select().where(approvals.c.id == storable(approval_id))).first()
        if row is None:
            raise WorkflowError(f"There is no approval {approval_id!r}.")
        return _approval(row, now)

    def grant(
        self, approval_id: str, *, actor: str, reason: str | None = None, expires_in: float = DEFAULT_GRANT_S
    ) -> ApprovalView:
        """Allows one effect, with exactly these arguments, for `expires_in` seconds. It runs nothing itself."""
        if not 0 < expires_in <= MAX_GRANT_S:
            raise WorkflowError(f"A grant lasts more than 0 seconds and at most a year, not {expires_in:g} seconds.")
        return self._decide(approval_id, "granted", actor, reason, expires_in)

    def deny(self, approval_id: str, *, actor: str, reason: str | None = None) -> ApprovalView:
        """It also takes back a grant that has not been spent."""
        return self._decide(approval_id, "denied", actor, reason, None)

    def _decide(
        self, approval_id: str, state: str, actor: str, reason: str | None, lasts: float | None
    ) -> ApprovalView:
        before = self.get(approval_id)
        if checked_name("actor", actor) == before.principal and state == "granted":
            raise WorkflowError(f"{actor} asked for {approval_id}, so someone else must grant it.")
        with self._office.authority.transaction(writes=True) as (db, now):
            expires_at = None if lasts is None else now + int(lasts * 1e6)
            undecided = (approvals.c.id == approval_id) & approvals.c.state.in_(["open", "granted"])
            update = approvals.update().where(undecided)
            changed = db.execute(
                update.values(state=state, actor=actor, decided_at=now, expires_at=expires_at)
            ).rowcount
        after = self.get(approval_id)
        if not changed and after.state != state:  # The same again is allowed, to tell runs that missed it.
            raise WorkflowError(f"The approval {approval_id} is {after.state} already, and cannot be {state}.")
        decided = Approval(id=approval_id, state=state, actor=after.actor, expires_at=expires_at)
        self._office.announce(approval_id, [Draft(Kind.APPROVAL_DECIDED, reason, Detail(approval=decided))])
        self._office.make_durable(f"The decision on {approval_id} holds, but telling its runs")
        return after


def _approval(row: Row, now: int) -> ApprovalView:
    has_expired = row.state == "granted" and row.expires_at <= now
    is_redacted = row.arguments is not None and hashlib.sha256(row.arguments.encode()).hexdigest() != row.digest
    derived = {"state": "expired" if has_expired else row.state, "redacted": is_redacted}
    return ApprovalView.model_validate(_fields(row) | derived)


class Operations:
    """`ledger.operations`."""

    def __init__(self, office: Office) -> None:
        self._office, self._authority = office, office.authority

    def list(self, *, only_unsettled: bool = True, tenant: str | None = None, limit: int = 50) -> list[OperationView]:
        """Those that are in doubt or unconfirmed, the oldest first; or all, the latest first."""
        column = operations.c
        query = operations.select().order_by(column.updated_at if only_unsettled else column.updated_at.desc())
        query = query if tenant is None else query.where(column.tenant == storable(tenant))
        with self._authority.transaction() as (db, now):
            is_overdue = (column.state == Phase.RUNNING) & (column.deadline <= now)
            unsettled = sa.or_(column.state.in_([Phase.IN_DOUBT, Phase.UNCONFIRMED]), is_overdue)
            rows = db.execute((query.where(unsettled) if only_unsettled else query).limit(limit)).all()
        return [self._view(row, now) for row in rows]

    def get(self, operation_id: str) -> OperationView:
        """With every attempt at it, across runs."""
        now, row = self._row(operation_id)
        return self._view(row, now)

    def _row(self, operation_id: str) -> tuple[int, Row]:
        now, row = self._authority.operation(operation_id)
        if row is None:
            raise WorkflowError(f"There is no operation {operation_id!r}.")
        return now, row

    def _view(self, row: Row, now: int) -> OperationView:
        fields = _fields(row)
        fields["state"] = Phase.IN_DOUBT.value if row.state == Phase.RUNNING and row.deadline <= now else row.state
        fields["attempts"] = [_fields(each) for each in self._authority.attempts_at(row.id)]
        return OperationView.model_validate(fields | {"run_ids": sorted(self._authority.watchers_of(row.id))})

    def settle(
        self,
        operation_id: str,
        outcome: Literal["done", "absent"],
        *,
        actor: str,
        reason: str,
        external_id: str | None = None,
        attempt: int | None = None,
    ) -> OperationView:
        """Says what the system of record shows. `absent` lets the next call send it; this sends nothing.

        `attempt` is the number of the one that was looked up. If there has been another since, nothing is settled.
        """
        if outcome not in ("done", "absent"):
            raise WorkflowError(f"An operation is settled as 'done' or 'absent', not {outcome!r:.50}.")
        if not reason.strip():
            raise WorkflowError("Give a reason: what the system of record shows, and where.")
        if external_id and outcome == "absent":
            raise WorkflowError("An effect that is absent has no external id. If it has one, settle it as 'done'.")
        now, row = self._row(operation_id)
        if attempt not in (None, row.attempt):
            raise WorkflowError(f"The operation {operation_id} is at attempt {row.attempt} now. Look it up again.")
        is_done, wanted = outcome == "done", Phase.CONFIRMED if outcome == "done" else Phase.ABSENT
        if row.state == Phase.CONFIRMED and not is_done:
            raise WorkflowError(f"The operation {operation_id} is confirmed. To undo it, compensate it.")
        if not is_done and row.state in (Phase.RUNNING, Phase.IN_DOUBT) and now < row.settles_at:
            until = f"{moment(row.settles_at):%Y-%m-%d %H:%M:%S} UTC"
            raise WorkflowError(f"Attempt {row.attempt} at {operation_id} may land until {until}. Look again then.")
        receipt = structs.replace(
            receipt_in(row, "operator"),
            receipt=Receipt.SUCCEEDED if is_done else Receipt.ABSENT,
            actor=checked_name("actor", actor),
            external_id=checked_name("external id", external_id) if external_id else row.external_id,
        )
        if row.state != wanted:  # The same again is allowed, to tell runs that missed it.
            is_taken = self._authority.record(receipt) and (not is_done or self._authority.confirm(row.id, row.attempt))
            if not is_taken:
                raise WorkflowError(f"The operation {operation_id} has changed meanwhile. Look at it again.")
        drafts = drafts_of(receipt, is_confirmed=is_done)
        drafts[0].text = reason
        self._office.announce(row.id, drafts)
        self._office.make_durable(f"The operation {operation_id} is settled, but telling its runs")
        return self.get(operation_id)
