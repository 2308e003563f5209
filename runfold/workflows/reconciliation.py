"""Asks the system of record what became of an operation. Nothing here sends a write."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from msgspec import structs

from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exceptions import message_of
from runfold.producers.recording.withholding import is_withheld, masked_result
from runfold.projections.store.database import DatabaseError
from runfold.schemas import Attempt, Detail, Draft, Kind, Receipt, ToolStatus
from runfold.schemas.names import clipped
from runfold.schemas.text import well_formed
from runfold.workflows.arguments.signatures import Arguments, Output, SchemaMismatchError
from runfold.workflows.authority.deadlines import Deadlines
from runfold.workflows.authority.sender import is_sending
from runfold.workflows.authority.store import HAS_HAPPENED, Phase, Row
from runfold.workflows.context import ToolContext, ToolEventWriter
from runfold.workflows.contracts import Operation, ToolContract
from runfold.workflows.invocation import Invoker
from runfold.workflows.results import End


def drafts_of(attempt: Attempt, *, is_confirmed: bool) -> list[Draft]:
    detail = Detail(attempt=attempt)
    return [Draft(kind, None, detail) for kind in (Kind.TOOL_RECEIPT, Kind.TOOL_CONFIRMED)[: 1 + is_confirmed]]


def receipt_in(operation: Row, source: str) -> Attempt:
    """Returns what the operation's row says of its latest attempt."""
    says = {Phase.ABSENT: Receipt.ABSENT, Phase.RUNNING: Receipt.IN_DOUBT, Phase.IN_DOUBT: Receipt.IN_DOUBT}
    return Attempt(
        operation_id=operation.id,
        number=operation.attempt,
        digest=operation.digest,
        receipt=says.get(operation.state, Receipt.SUCCEEDED),
        source=source,
        external_id=operation.external_id,
        settles_at=operation.settles_at if says.get(operation.state) == Receipt.IN_DOUBT else None,
        duplicates=json.loads(operation.duplicates) if operation.state == Phase.DUPLICATED else [],
    )


class ReconcileError(Exception):
    """`reconcile` has not said whether the effect exists."""


@dataclass
class Reconciler:
    """Takes one operation as far as the evidence goes. With an `event_writer`, its own run's events go there."""

    tool_context: ToolContext
    entry: OpenEntry
    contract: ToolContract
    arguments: Arguments
    invoker: Invoker
    event_writer: ToolEventWriter | None = None
    output: Output | None = None
    obstacle: tuple[str, str] | None = None
    """The error code and message of what last kept it from going further."""
    has_logged_confirmation: bool = False
    plain_ids: dict[str, str] = field(default_factory=dict)
    """The effects' ids as the tool gave them, by the form in which they are stored."""

    def operation(self, operation_id: str, number: int, deadline: float) -> Operation:
        contract, tenant, arguments = self.contract, self.entry.entry.tenant, self.arguments
        return Operation(
            operation_id, contract.name, tenant, contract.key_of(arguments), arguments.named, number, deadline
        )

    def settle(self, operation_id: str) -> Row:
        """Reconciles and confirms the operation as far as it can, and returns it as it then is."""
        now, row = self._read(operation_id)
        operation = self.operation(row.id, row.attempt, row.deadline / 1e6)
        if row.state == Phase.ABSENT or (row.state == Phase.RUNNING and Deadlines(row, now).to_deadline > 0):
            return row
        if row.digest != self.arguments.digest:  # A rival has sent it since, and these arguments prove nothing of that.
            return row
        if row.arguments != self.arguments.json and (sent := self.contract.stored_arguments(row)):
            operation = replace(operation, arguments=sent.named)  # The target knows the spelling that it was sent.
        self.output = self.output or self.contract.signature.whole_output(row.result)
        # Without a postcondition, to be found is the confirmation. So it needs a look even after a good receipt.
        must_look = self.output is None or (row.state not in HAS_HAPPENED and not self.contract.postcondition)
        is_found = must_look and self._look(operation, row, now)
        _, row = self._read(operation_id)
        is_same = row.digest == self.arguments.digest
        if is_same and row.state == Phase.UNCONFIRMED and self._holds(operation, is_found=is_found):
            if self.tool_context.authority.confirm(row.id, row.attempt):
                self.append_to_runs(
                    Kind.TOOL_CONFIRMED, receipt_in(row, "executor" if self.event_writer else "reconcile")
                )
                self.has_logged_confirmation = True
            _, row = self._read(operation_id)
        return row

    def _read(self, operation_id: str) -> tuple[int, Row]:
        now, row = self.tool_context.authority.operation(operation_id)
        if row is None:
            raise LookupError(f"The database no longer has the operation {operation_id}.")
        return now, row

    def find_unclaimed(self, operation_id: str, attempts: int) -> Attempt | None:
        """Returns, before a send, the receipt of an effect of which the ledger knows nothing.

        Raises `ReconcileError`, or `End` if an attempt with other arguments may have made the effect.
        """
        operation = self.operation(operation_id, attempts, time.time())
        if (found := self._reconcile(operation)) is None:
            return None
        if attempts and self._may_be_from_other_arguments(operation_id):
            message = f"The operation {operation_id} has an effect, and was sent before with other arguments."
            raise End(ToolStatus.REFUSED, "conflict", message)
        unclaimed = Attempt(
            operation_id=operation_id, number=attempts + 1, digest=self.arguments.digest, source="reconcile"
        )
        if (receipt := self.take_result(unclaimed, found)).error and self.obstacle:
            raise ReconcileError(f"Its reconcile gave neither a result nor None. {self.obstacle[1]}")
        return receipt

    def _may_be_from_other_arguments(self, operation_id: str) -> bool:
        """Returns whether an effect that was just found may be that of an attempt that was taken to have had none.

        If only one set of arguments was sent, and they find it too, their attempt gets the receipt.
        """
        _, row = self._read(operation_id)
        attempts = self.tool_context.authority.attempts_at(operation_id)
        sent = {each.digest for each in attempts if each.receipt != Receipt.NOT_SENT}
        if sent <= {self.arguments.digest}:
            return False
        if row.state != Phase.ABSENT or sent != {row.digest} or not (theirs := self.contract.stored_arguments(row)):
            return True
        other = Reconciler(self.tool_context, self.entry, self.contract, theirs, self.invoker)
        if (found := other._reconcile(other.operation(row.id, row.attempt, row.deadline / 1e6))) is None:
            return False
        other.record(other.take_result(receipt_in(row, "reconcile"), found))
        other.settle(row.id)
        return True

    def _misses_an_effect(self, row: Row) -> bool:
        """Returns whether `reconcile` does not find the tool's latest unconfirmed success either."""
        known = self.tool_context.authority.latest_unconfirmed(row.tool, row.tenant)
        if known is None or (theirs := self.contract.stored_arguments(known)) is None:
            return False
        other = Reconciler(self.tool_context, self.entry, self.contract, theirs, self.invoker)
        with contextlib.suppress(ReconcileError):
            if other._reconcile(other.operation(known.id, known.attempt, known.deadline / 1e6)) is not None:
                return False
        cause = f"Its reconcile does not find {known.id} either, which succeeded, so it cannot show an absence."
        self.obstacle = "unconfirmed", cause
        return True

    def _reconcile(self, operation: Operation) -> object | None:
        """Returns what `reconcile` finds.

        Where an earlier version spelt the key otherwise, the effect may go by that version's id.
        """
        found, key = self._ask(operation), self.arguments.former_key
        if found is None and key is not None:
            former_id = self.contract.operation_id(operation.tenant, key)
            return self._ask(replace(operation, id=former_id, key=key)) if former_id != operation.id else None
        return found

    def _ask(self, operation: Operation) -> object | None:
        """Calls `reconcile`, and returns None if it finds nothing, which a search may say with anything empty."""
        reconcile = self.contract.reconcile
        try:
            found = self.invoker.invoke(lambda: reconcile and _listed(reconcile(operation)), self.contract.timeout)
            return _listed(found) or None
        except Exception as error:
            raise ReconcileError(f"Its reconcile failed: {_described(error)}") from error

    def _look(self, operation: Operation, row: Row, now: int) -> bool:
        is_open = row.state in (Phase.RUNNING, Phase.IN_DOUBT)
        if self.contract.reconcile is None:
            return False
        # Asked first, since an answer says nothing of what lands after it.
        has_settled = is_open and (self.contract.idempotent or self._has_settled(row, now))
        try:
            found = self._reconcile(operation)
        except ReconcileError as error:
            self.obstacle = self.obstacle or ("unconfirmed", str(error))
            return False
        attempt = structs.replace(receipt_in(row, "reconcile"), receipt=Receipt.ABSENT, settles_at=None, duplicates=[])
        if found is None:
            if has_settled and (self.contract.idempotent or not self._misses_an_effect(row)):
                self.record(attempt)
            elif not is_open:
                self.obstacle = self.obstacle or ("unconfirmed", "Its reconcile does not find the effect.")
            return False
        had_output = self.output is not None
        attempt = self.take_result(attempt, found)
        is_another = bool(row.external_id and attempt.external_id and row.external_id != attempt.external_id)
        is_another = is_another and not self._operator_settled(row)
        if is_open or is_another or (row.state == Phase.UNCONFIRMED and self.output and not had_output):
            self.record(attempt)
        return attempt.error is None

    def _operator_settled(self, row: Row) -> bool:
        return bool(
            row.state == Phase.CONFIRMED and self.tool_context.authority.attempts_at(row.id)[-1].source == "operator"
        )

    def _has_settled(self, row: Row, now: int) -> bool:
        if Deadlines(row, now).to_settle > 0:
            return False
        if is_sending(self.tool_context.authority, row, self.tool_context.folder):
            self.obstacle = "unconfirmed", f"Attempt {row.attempt} is still running."
            return False
        now, latest = self._read(row.id)  # It may have ended just now.
        return bool(latest.attempt == row.attempt and Deadlines(latest, now).to_settle <= 0)

    def take_result(self, attempt: Attempt, result: object) -> Attempt:
        """Returns the receipt for a result. The effect has happened, whether or not the result fits the contract."""
        error = external_id = None
        try:
            output = self.contract.signature.output(result, self.contract.max_output)
            self.output, self.obstacle, result = self.output or output, None, output.value
        except SchemaMismatchError as mismatch:
            error, self.obstacle = mismatch.code, (mismatch.code, str(mismatch))
        with contextlib.suppress(Exception):  # The user's picker, on a result that may have drifted.
            external_id = clipped(well_formed(self.contract.external_id_of(result) or "") or None)
        if external_id is not None:
            kept = self.tool_context.kept_id(attempt.operation_id, external_id, self.entry)
            self.plain_ids[kept] = external_id
            external_id = kept
        return structs.replace(attempt, receipt=Receipt.SUCCEEDED, external_id=external_id, error=error)

    def _holds(self, operation: Operation, *, is_found: bool) -> bool:
        postcondition, output = self.contract.postcondition, self.output
        if postcondition is None or output is None:
            return is_found
        try:
            if self.invoker.invoke(lambda: postcondition(operation, output.value), self.contract.timeout):
                return True
            self.obstacle = "unconfirmed", "Its postcondition does not hold."
        except Exception as error:
            self.obstacle = "unconfirmed", f"Its postcondition failed: {_described(error)}"
        return False

    def record(self, attempt: Attempt, message: str | None = None, *, is_final: bool = False) -> None:
        """Records a receipt in the database, and then in the log: if the process dies between the two, the run only
        stays in doubt for longer.
        """
        result = self.output.json if self.output and attempt.receipt == Receipt.SUCCEEDED else None
        shown = result and masked_result(result, self.arguments.secrets)
        is_kept = shown is not None and self.tool_context.storable(self.entry, shown) == result
        try:
            is_taken = self.tool_context.authority.record(
                attempt, result if is_kept else None, is_final=is_final, is_idempotent=self.contract.idempotent
            )
        except DatabaseError:
            if self.event_writer is not None:  # Whoever settles it will want the external id.
                self.event_writer.write(Kind.TOOL_RECEIPT, Detail(attempt=attempt), result or message)
            raise
        if is_taken:
            self.append_to_runs(Kind.TOOL_RECEIPT, attempt, result or message)

    def append_to_runs(self, kind: Kind, attempt: Attempt, text: str | None = None) -> None:
        """Appends an event to the runs that have met the operation.

        Other runs get no content, since their capture level may be another.
        """
        detail, informed = Detail(attempt=attempt), []
        if self.event_writer is not None:
            self.event_writer.write(kind, detail, text)
            informed.append(self.entry.owner.run_id)
        if attempt.receipt != Receipt.IN_DOUBT:
            self.tool_context.announce(attempt.operation_id, [Draft(kind, None, detail)], but=informed)


def _listed(found: object) -> object:
    return list(found) if isinstance(found, Iterator) else found


def _described(error: BaseException) -> str:
    message = None if is_withheld(error) else message_of(error)
    return f"{type(error).__name__}: {message or 'no message'}"
