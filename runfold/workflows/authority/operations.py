"""How people settle operations that are in doubt, unconfirmed or duplicated."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Final, Literal

import sqlalchemy as sa
from msgspec import structs

from runfold.log.control import MAX_REASON_CHARS
from runfold.log.records import LogError
from runfold.projections.store.authority_tables import needs_operator, operations, settlements, watchers
from runfold.projections.store.database import storable
from runfold.projections.store.resumption_hints import hint
from runfold.schemas import Attempt, Detail, Draft, Kind, Reason, Receipt
from runfold.schemas.names import checked_name
from runfold.workflows.authority.operation_views import AttemptView, OperationView, revision_of, settlements_in, view_of
from runfold.workflows.authority.sender import is_sending
from runfold.workflows.authority.settlements import OPEN, LockedOperation, SettlementConflictError, SettlementRequest
from runfold.workflows.authority.store import Phase, Row
from runfold.workflows.context import ToolContext
from runfold.workflows.errors import WorkflowError
from runfold.workflows.log_check import restore_unfolded
from runfold.workflows.reconciliation import drafts_of, receipt_in

__all__ = ["AttemptView", "OperationView", "Operations", "SettlementConflictError"]

_OPEN_IN_A_RUN: Final = (Reason.EFFECT_IN_DOUBT, Reason.EFFECT_UNCONFIRMED, Reason.EFFECT_DUPLICATED)


class Operations:
    """Lists and settles operations, as `ledger.operations`."""

    def __init__(self, tool_context: ToolContext) -> None:
        self._tool_context, self._authority = tool_context, tool_context.authority

    def list(self, *, only_unsettled: bool = True, tenant: str | None = None, limit: int = 50) -> list[OperationView]:
        """Returns the operations that are in doubt, unconfirmed or duplicated, the oldest first.

        Without `only_unsettled` it returns all, the latest first.
        """
        self._tool_context.runtime.refresh()
        column = operations.c
        query = operations.select().order_by(column.updated_at if only_unsettled else column.updated_at.desc())
        query = query if tenant is None else query.where(column.tenant == storable(tenant))
        with self._authority.transaction() as (db, now):
            rows = db.execute((query.where(needs_operator(now)) if only_unsettled else query).limit(limit)).all()
            return [view_of(db, row, now) for row in rows]

    def get(self, operation_id: str) -> OperationView:
        """Returns an operation with every attempt at it, across runs, and every settlement."""
        row = self._row(operation_id)
        with self._authority.transaction() as (db, now):
            return view_of(db, row, now)

    def _row(self, operation_id: str) -> Row:
        self._tool_context.runtime.refresh()
        _, row = self._authority.operation(operation_id)
        if row is None:
            raise WorkflowError(f"There is no operation {operation_id!r}.")
        return row

    def settle(
        self,
        operation_id: str,
        outcome: Literal["done", "absent"],
        *,
        actor: str,
        reason: str,
        external_id: str | None = None,
        attempt: int | None = None,
        revision: str | None = None,
    ) -> OperationView:
        """Says what the system of record shows. `absent` lets the next call send it; this sends nothing.

        `revision` is that of the view that was looked up, and `attempt` its latest attempt's number. If either is past,
        nothing is settled. Only with the current `revision` is an attempt settled a second time. A duplicated write is
        `done`, with the id of the effect that was kept. `done` for a confirmed one, with its `revision` and another id,
        reports a second effect. It is safe to repeat.
        """
        if outcome not in ("done", "absent"):
            raise WorkflowError(f"An operation is settled as 'done' or 'absent', not {outcome!r:.50}.")
        if external_id and outcome == "absent":
            raise WorkflowError("An effect that is absent has no external id. If it has one, settle it as 'done'.")
        named = storable(checked_name("external id", external_id)) if external_id else None
        if named and not named.startswith("attempt "):  # That names a duplicate which has no id.
            named = self._tool_context.kept_id(operation_id, named)
        request = SettlementRequest(
            outcome=outcome,
            external_id=named,
            actor=storable(checked_name("actor", actor)),
            reason=self._storable(operation_id, reason),
            attempt=attempt,
            revision=revision,
        )
        restore_unfolded(self._tool_context)
        row = self._row(operation_id)
        if self._reports_second_effect(row, request):
            return self.get(row.id)
        try:
            self._decide(row, request)
        except SettlementConflictError:
            with contextlib.suppress(LogError):
                self._announce(row.id)  # The winner may have died before it announced this.
            raise
        self._announce(row.id)
        return self.get(row.id)

    def _storable(self, operation_id: str, reason: str) -> str | None:
        if not reason.strip():
            raise WorkflowError("Give a reason: what the system of record shows, and where.")
        if len(reason) > MAX_REASON_CHARS:
            raise WorkflowError(f"A reason has up to {MAX_REASON_CHARS:,} characters, not {len(reason):,}.")
        kept = self._tool_context.kept_reason(operation_id, reason)
        return storable(kept) if kept else None

    def _reports_second_effect(self, seen: Row, request: SettlementRequest) -> bool:
        if not (request.revision and request.external_id and seen.external_id not in (None, request.external_id)):
            return False
        with self._authority.transaction(writes=True) as (db, now):
            row = db.execute(operations.select().filter_by(id=seen.id).with_for_update()).one()
            if row.state != Phase.CONFIRMED or request.revision != revision_of(row, settlements_in(db, row.id)):
                return False
            if request.external_id in json.loads(row.duplicates or "[]"):
                return False
            receipt = structs.replace(receipt_in(row, "report"), external_id=request.external_id, actor=request.actor)
            self._authority.record_in(db, now, receipt)
        self._tool_context.announce(row.id, [Draft(Kind.TOOL_RECEIPT, None, Detail(attempt=receipt))])
        self._tool_context.runtime.make_durable(f"The second effect of {row.id} is recorded, but telling its runs")
        return True

    def _decide(self, seen: Row, request: SettlementRequest) -> None:
        # Both may wait, so they are asked before the row is locked.
        in_runs = set() if seen.state == Phase.DUPLICATED else self._duplicates_in_runs(seen.id)
        is_absent = request.outcome == "absent"
        is_sent = is_absent and seen.state in OPEN and is_sending(self._authority, seen, self._tool_context.folder)
        with self._authority.transaction(writes=True) as (db, now):
            row = db.execute(operations.select().filter_by(id=seen.id).with_for_update()).one()
            earlier = settlements_in(db, row.id)
            if row.state == Phase.DUPLICATED:
                duplicates = json.loads(row.duplicates)
            else:
                dealt_with = {id for each in earlier for id in json.loads(each.duplicates or "[]")}
                duplicates = [] if in_runs <= dealt_with else sorted(in_runs)
            case = LockedOperation(row, earlier, duplicates, now)
            if case.is_repeated_by(request):
                return
            case.check(request)
            if row.attempt != seen.attempt:
                raise SettlementConflictError(f"The operation {row.id} has just been sent again. Look it up again.")
            if is_sent and row.state in OPEN:
                raise WorkflowError(f"Attempt {row.attempt} at {row.id} is still being sent. Look again once it ends.")
            self._record(db, case, request)
            run_ids = db.scalars(sa.select(watchers.c.run_id).filter_by(subject_id=row.id)).all()
            hint(self._authority.database, db, run_ids)

    def _duplicates_in_runs(self, operation_id: str) -> set[str]:
        """Returns the effects that the operation's runs show to be duplicates.

        A run's log can show effects that a restored database does not know of.
        """
        tool_context, ids = self._tool_context, set[str]()
        for run_id in self._authority.watchers_of(operation_id):
            if (run := tool_context.runtime.summary(run_id)) and run.reason == Reason.EFFECT_DUPLICATED:
                ids |= set(tool_context.runtime.view(run_id).operations_duplicated.get(operation_id, ()))
        return ids

    def _record(self, db: sa.Connection, case: LockedOperation, request: SettlementRequest) -> None:
        row, is_done = case.row, request.outcome == "done"
        named = None if request.external_id in case.stand_ins else request.external_id
        values = {
            "operation_id": row.id,
            "number": max((each.number for each in case.earlier), default=0) + 1,
            "attempt": row.attempt,
            "digest": row.digest,
            "revision": revision_of(row, case.earlier),
            "outcome": request.outcome,
            "external_id": (named or row.external_id) if is_done else None,
            "duplicates": json.dumps(case.duplicates) if case.duplicates else None,
            "actor": request.actor,
            "reason": request.reason,
            "settled_at": case.now,
            "is_told": False,
        }
        settlement = db.execute(settlements.insert().values(values).returning(settlements)).one()
        if case.duplicates or row.state == Phase.CONFIRMED:  # Its attempts keep their own receipts.
            changes = {"state": Phase.CONFIRMED, "external_id": settlement.external_id, "updated_at": case.now}
            changes["duplicates"] = settlement.duplicates or row.duplicates
            if row.external_id not in (None, settlement.external_id):  # The stored result is of an undone effect.
                changes["result"] = None
            db.execute(operations.update().filter_by(id=row.id).values(changes))
        elif is_done or row.state != Phase.ABSENT:
            self._authority.record_in(db, case.now, _receipt(settlement, row.attempt))
            if is_done:
                self._authority.confirm_in(db, case.now, row.id, row.attempt)

    def _announce(self, operation_id: str) -> None:
        """Appends the operation's settlements to the runs that have met it.

        A settlement is always the same events, by their stream and time, so a run that gets it twice has it once.
        """
        with self._authority.transaction() as (db, _):
            earlier = settlements_in(db, operation_id)
        run_ids = self._authority.watchers_of(operation_id)
        if unannounced := [each for each in earlier if not each.is_told]:
            self._append(unannounced, run_ids)
            with self._authority.transaction(writes=True) as (db, _):
                theirs = settlements.update().filter_by(operation_id=operation_id)
                db.execute(theirs.where(settlements.c.number <= unannounced[-1].number).values(is_told=True))
        elif earlier and (waiting := [run_id for run_id in run_ids if self._has_open_write(run_id)]):
            self._append(earlier[-1:], waiting)

    def _has_open_write(self, run_id: str) -> bool:
        run = self._tool_context.runtime.summary(run_id)
        return run is not None and (run.in_doubt > 0 or run.reason in _OPEN_IN_A_RUN)

    def _append(self, settled: Sequence[Row], run_ids: Sequence[str]) -> None:
        tool_context, operation_id = self._tool_context, settled[0].operation_id
        senders = {each.external_id: each.number for each in self._authority.attempts_at(operation_id)}
        for each in settled:
            number = senders.get(each.external_id, each.attempt) if each.duplicates else each.attempt
            name = hashlib.sha256(f"{operation_id}/{each.number}/{each.settled_at}".encode()).hexdigest()[:16]
            for run_id in run_ids:
                drafts = drafts_of(_receipt(each, number), is_confirmed=each.outcome == "done")
                drafts[0].text = each.reason
                tool_context.runtime.append(run_id, drafts, name, each.settled_at)
        tool_context.runtime.make_durable(f"The operation {operation_id} is settled, but telling its runs")


def announce_settlements(tool_context: ToolContext, operation_id: str) -> None:
    """Tells the operation's runs of its settlements, in place of an operator who died before doing so."""
    Operations(tool_context)._announce(operation_id)


def _receipt(settlement: Row, number: int) -> Attempt:
    return Attempt(
        operation_id=settlement.operation_id,
        number=number,
        digest=settlement.digest,
        receipt=Receipt.SUCCEEDED if settlement.outcome == "done" else Receipt.ABSENT,
        source="operator",
        external_id=settlement.external_id,
        actor=settlement.actor,
        duplicates=json.loads(settlement.duplicates or "[]"),
    )
