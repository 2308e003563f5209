"""One use of a tool, from proposal to confirmation.

    validate -> ask the log -> authorize -> (approval) -> reconcile
    -> claim -> intent -> authorize again -> effect -> receipt -> confirm

A crash after the claim leaves the operation in doubt. Whoever meets it next reconciles first and retries second.
"""

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Final

from msgspec import structs

from runfold.log.records import LogError
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exceptions import message_of
from runfold.producers.recording.withholding import is_withheld
from runfold.projections.store.database import DatabaseError
from runfold.projections.views.models import ToolRequestView
from runfold.schemas import Approval, Attempt, Closing, Detail, Kind, Reason, Receipt, State, ToolStatus, Use
from runfold.workflows.approval_check import ApprovalCheck
from runfold.workflows.arguments.signatures import Arguments
from runfold.workflows.authority.deadlines import Deadlines
from runfold.workflows.authority.sender import AttemptSender
from runfold.workflows.authority.store import (
    HAS_HAPPENED,
    READ_ONLY,
    AuthorityState,
    Claim,
    OperationRequest,
    Phase,
    Row,
)
from runfold.workflows.authorization import ALLOWED, DENIED, Authorizer
from runfold.workflows.context import ToolContext, ToolEventWriter
from runfold.workflows.contracts import ToolContract, running
from runfold.workflows.hosted.read_only import refusal_for
from runfold.workflows.invocation import CallTimeoutError, Invoker
from runfold.workflows.log_check import restore_from_log
from runfold.workflows.nested_errors import is_from_inner_tool, note_handed_on
from runfold.workflows.policy import Spent
from runfold.workflows.reconciliation import ReconcileError, Reconciler, receipt_in
from runfold.workflows.results import DROPPED, End, ToolResult

MAX_RETRY_WAIT_S: Final = 60.0
_FIRST_RETRY_WAIT_S: Final = 0.25
_POLL_S: Final = 0.05
_LONGEST_POLL_S: Final = 1.0
_DENIALS: Final = ("denied", "approval_denied")


@dataclass(frozen=True)
class Proposal:
    contract: ToolContract
    arguments: Arguments
    operation_id: str
    amount: int
    passed: Mapping[str, Any] = field(default_factory=dict)
    """The parameters that the contract ignores."""
    request: ToolRequestView | None = None
    compensates: str | None = None
    short_digests: tuple[str, ...] = ()
    """The other digests that the call goes by: see `arguments/defaults.py`."""
    aliases: tuple[str, ...] = ()
    """What code with another form of the key finds the operation by: see `arguments/related_operations.py`."""
    find_rival: Callable[[str], str | None] = lambda _: None
    """Given the operation's id, returns that of another which such code has claimed for the same call."""


class _TooLate(Exception):
    """The attempt's deadline passed before it was sent."""


def name_of(kind: type[BaseException]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"[:256]


def close(event_writer: ToolEventWriter, result: ToolResult, approval: Approval | None = None) -> ToolResult:
    raised = None if result.exception is None else name_of(type(result.exception))
    dropped = (result.error, result.message) == DROPPED or None
    closing = Closing(how=result.status, error_type=result.error, exception=raised, dropped=dropped)
    event_writer.write(Kind.TOOL_CLOSED, Detail(closing=closing, approval=approval), result.message, result.exception)
    return result


def subject_of(tool_context: ToolContext, entry: OpenEntry, proposal: Proposal) -> OperationRequest:
    contract, arguments = proposal.contract, proposal.arguments
    stored = tool_context.storable(entry, arguments.json)
    return OperationRequest(
        operation_id=proposal.operation_id,
        tool=contract.name,
        version=contract.version,
        digest=arguments.digest,
        writes=contract.writes,
        amount=proposal.amount,
        run_id=entry.owner.run_id,
        enclosing_run_ids=entry.enclosing_run_ids,
        workflow=entry.entry.workflow,
        tenant=entry.entry.tenant,
        principal=entry.entry.principal,
        key=contract.key_of(arguments) if stored == arguments.json else None,
        arguments=stored,
        seal=arguments.seal,
        short_digests=proposal.short_digests,
        aliases=proposal.aliases,
    )


class Execution:
    """Takes one proposal through the steps above."""

    def __init__(self, tool_context: ToolContext, entry: OpenEntry, proposal: Proposal, invoker: Invoker) -> None:
        contract, arguments = proposal.contract, proposal.arguments
        tool_context.check_fit_for(contract)
        self._tool_context, self._entry, self._proposal, self._invoker = tool_context, entry, proposal, invoker
        self._contract, self._authority = contract, tool_context.authority
        self._subject = subject_of(tool_context, entry, proposal)
        self._check_lease()  # A proposal that follows the successor's would take the place of that.
        self._event_writer = ToolEventWriter(entry)
        self._authorizer = Authorizer(tool_context.policy, entry, contract, arguments, self._event_writer)
        self._reconciler = Reconciler(tool_context, entry, contract, arguments, invoker, self._event_writer)
        self._tries = self._projected_tokens = 0
        self._open_attempt = False
        """Whether an attempt that this use made or met may have had an effect that is not confirmed."""
        self._has_waited = self._is_duplicate = False
        self._has_seen_log: bool | None = None
        """Whether its latest look reached the log's end. None before the first."""
        self._poll_s = _POLL_S
        self._noted: tuple[Attempt, str | None] | None = None
        self._approvals = ApprovalCheck(tool_context, self._subject, self._event_writer)
        self._external_id: str | None = None
        self._exception: BaseException | None = None
        self._failure = End(ToolStatus.FAILED, "absent", "No attempt had an effect.")

    def run(self, refusal: tuple[str, str] | None = None) -> ToolResult:
        """Carries the use to its end.

        `refusal` is the code and message of a reason not to, if the caller already knows one.
        """
        proposal, subject, request = self._proposal, self._subject, self._proposal.request
        use = Use(
            tool=subject.tool,
            access=self._contract.access,
            version=subject.version,
            operation_id=subject.operation_id,
            digest=subject.digest,
            short_digests=list(subject.short_digests if subject.writes else subject.short_digests[:1]) or None,
            aliases=list(subject.aliases) or None,
            request=request.id if request else None,
            call_id=request.call_id if request else None,
            amount=subject.amount,
            compensates=proposal.compensates,
        )
        self._event_writer.write(Kind.TOOL_PROPOSED, Detail(use=use), proposal.arguments.json)
        try:
            if refusal:
                raise End(ToolStatus.REFUSED, *refusal)
            self._consult_projection()
            while True:
                self._step(self._read_state())
        except End as end:
            return self._close(end)
        except (DatabaseError, LogError) as error:
            self._exception = error
            return self._close(self._cut_short("unavailable", str(error)))
        except BaseException as error:
            self._close(self._cut_short("interrupted", f"{type(error).__name__} interrupted the tool."))
            raise

    def _read_state(self) -> AuthorityState:
        """Reads the authority's state.

        A write asks the log first, and again whenever it looks free: the database may be restored at any time.
        """
        subject = self._subject
        if not subject.writes:
            return self._authority.read_state(subject)
        if self._has_seen_log is not None:
            seen = self._authority.read_state(subject)
            if seen.operation is not None and seen.operation.state != Phase.ABSENT:
                return seen
        self._has_seen_log = restore_from_log(self._tool_context, subject, self._contract.settle)
        return self._authority.read_state(subject)

    def _check_lease(self) -> None:
        """Raises if this is a handler that has lost its run, which it may have while it waited for the database."""
        if self._entry.check_lease is not None:
            self._entry.check_lease()

    def _cut_short(self, code: str, message: str) -> End:
        return End(ToolStatus.IN_DOUBT if self._open_attempt else ToolStatus.FAILED, code, message)

    def _close(self, end: End) -> ToolResult:
        if end.error == "blocked" and self._is_dropped(end.message):
            end = End(end.status, *DROPPED)
        output = self._reconciler.output if end.status == ToolStatus.SUCCEEDED else None
        result = ToolResult(
            tool=self._subject.tool,
            status=end.status,
            output=output.value if output else None,
            output_json=output.json if output else None,
            error=end.error,
            message=end.message,
            operation_id=self._subject.operation_id,
            approval_id=self._approvals.approval_id,
            external_id=self._external_id,
            is_duplicate=self._is_duplicate,
            request=self._proposal.request,
            exception=None if end.status == ToolStatus.SUCCEEDED else self._exception,
        )
        close(self._event_writer, result, self._approvals.decided)
        if result.exception is not None:
            note_handed_on(result.exception)
        if end.error == READ_ONLY.code:
            self._entry.mark_write_refused()
        self._tool_context.runtime.commit()
        return result

    def _is_dropped(self, block: str) -> bool:
        """Returns whether a model's write was refused for its bundle's sake, in a run that can move to another."""
        movable = (each for each in self._entry.restrictions if each.pin_terms)
        is_models_write = self._proposal.request is not None and self._subject.writes
        return is_models_write and any(block == each.halted() or block.startswith(f"{each.scope} ") for each in movable)

    def _consult_projection(self) -> None:
        """Refuses a run that its projection shows to be stopped.

        That may lag, so it is never what allows. But it knows of records and entries that no block was set for.
        """
        self._raise_if_blocked(None)
        if tokens := self._entry.take_unbilled_tokens():
            self._authority.add_tokens(self._subject.run_id, tokens)
        if run := self._tool_context.runtime.summary(self._subject.run_id):
            self._projected_tokens = (run.input_tokens or 0) + (run.output_tokens or 0)
            if run.state == State.CANCELLED and run.reason == Reason.OWNER_CANCELLED:
                self._raise_if_blocked("The run was cancelled.")
            if run.state == State.FAILED and run.reason == Reason.UNKNOWN_EVENT:
                self._raise_if_blocked("The run holds an unknown event.")

    def _raise_if_blocked(self, block: str | None) -> None:
        if (unknown := self._entry.stopped_by) is not None:
            block = f"The run was stopped at the unknown {unknown.category} {unknown.type!r}."
        if block:
            raise End(ToolStatus.REFUSED, "blocked", block)
        if self._contract.access != "read" and (refusal := refusal_for(self._entry)):
            raise End(ToolStatus.REFUSED, *refusal)
        if self._invoker.gone.is_set():
            raise self._cut_short("interrupted", "The caller was cancelled.")

    def _step(self, seen: AuthorityState) -> None:
        """Ends the use, or moves it on so that the next state that is read differs."""
        operation = seen.operation if self._subject.writes else None
        if operation is not None and operation.state != Phase.ABSENT:
            if operation.digest != self._subject.digest:
                self._meet_another(operation)
            else:
                self._meet_again(operation, seen)
            return
        if operation is not None and operation.id in seen.watched and not self._tries:
            # If a process died between the database and the log, this run lacks the receipt.
            self._reconciler.append_to_runs(Kind.TOOL_RECEIPT, receipt_in(operation, "earlier"))
        self._open_attempt = self._is_duplicate = False
        self._reconciler.output = self._reconciler.obstacle = None
        if self._tries >= self._contract.attempts:
            raise self._failure
        self._raise_if_blocked(seen.block)
        if self._approvals.revoke_if_denied_since(seen) or not self._authorize(seen):
            return
        if self._subject.writes:
            self._require_log()
        if self._subject.writes and not self._tries and self._is_made_elsewhere(seen):
            return
        # The local clocks start before the database's, so this executor gives up before anyone gives up on it.
        started, contract, version = (time.monotonic(), time.time()), self._contract, self._authorizer.answer.version
        with contextlib.closing(AttemptSender(self._tool_context.folder)) as sender:
            approval_id = self._approvals.approval_id
            claim = self._authority.claim(
                self._subject, seen, approval_id, version, contract.timeout, contract.settle, sender.name
            )
            if claim is None:
                return
            self._tries += 1
            if approval_id and seen.approval:
                self._approvals.note_decided(seen.approval)
            if self._subject.writes:
                sender.beat(self._authority, self._subject.operation_id, claim.number, contract.settle)
            wait = self._attempt(claim, started, sender)
        self._invoker.gone.wait(wait)

    def _require_log(self) -> None:
        if not self._has_seen_log and (self._contract.reconcile is None or self._approvals.approval_id):
            cause = (
                "The database is behind the log, and may not know of an earlier send or denial. Is a worker running? "
                "If the database was lost, run `runfold rebuild`."
            )
            raise End(ToolStatus.FAILED, "unavailable", f"{self._subject.tool} was not sent. {cause}")

    def _is_made_elsewhere(self, seen: AuthorityState) -> bool:
        """Returns whether `reconcile` finds an effect before the first send.

        The claims table shows no effect, but it may be new or restored. An effect that is found is entered in it.
        """
        subject, tool = self._subject, self._subject.tool
        if other := self._authority.under_another_id(subject, is_keyed_by_name=not callable(self._contract.key)):
            message = f"{tool} was sent with these arguments as {other}, under another tenant or key."
            raise End(ToolStatus.REFUSED, "conflict", message)
        if self._contract.reconcile is None:
            return False
        attempts = self._authority.attempts_at(subject.operation_id) if seen.operation else []
        try:
            receipt = self._reconciler.find_unclaimed(
                subject.operation_id, seen.operation.attempt if seen.operation else 0
            )
        except ReconcileError as error:
            if not (attempts and attempts[-1].source == "operator"):  # Else a person has looked in its place.
                raise End(ToolStatus.FAILED, "unavailable", f"{tool} was not sent. {error}") from error
            receipt = self._reconciler.output = self._reconciler.obstacle = None
        if receipt is None:
            self._raise_if_blocked(None)
            return False
        if self._authority.claim(replace(subject, amount=0), seen, None, self._authorizer.answer.version, 0, 0):
            self._reconciler.record(receipt)
        self._approvals.approval_id = None
        return True

    def _authorize(self, seen: AuthorityState) -> bool:
        answer = self._ask("proposal", seen.run, seen.tenant_today, has_approval=self._approvals.is_granted(seen))
        if self._entry.is_read_only and self._authorizer.relies_on_approval:  # It would ask a person, or spend a grant.
            raise End(ToolStatus.REFUSED, *READ_ONLY)
        if answer == ALLOWED:
            relied_on = seen.approval if self._authorizer.relies_on_approval else None
            self._approvals.approval_id = relied_on.id if relied_on else None
            return True
        self._approvals.request(seen)
        return False

    def _ask(self, stage: str, run: Spent, tenant_today: Spent, *, has_approval: bool) -> str:
        run = replace(run, tokens=max(run.tokens, self._projected_tokens))
        answer = self._authorizer.ask(stage, run, tenant_today, has_approval=has_approval)
        if answer == DENIED or (answer != ALLOWED and stage == "effect"):
            reason = self._authorizer.answer.reason or ("" if answer == DENIED else "It needs an approval now.")
            raise End(ToolStatus.REFUSED, "denied", f"The policy denies {self._subject.tool}. {reason}".strip())
        return answer

    def _meet_another(self, operation: Row) -> None:
        """Handles an operation that was sent with other arguments.

        These may take their place only if that had no effect.
        """
        theirs = self._contract.stored_arguments(operation)
        if theirs is not None and operation.state not in HAS_HAPPENED:
            reconciler = Reconciler(self._tool_context, self._entry, self._contract, theirs, self._invoker)
            if reconciler.settle(operation.id).state == Phase.ABSENT:
                return
        raise End(
            ToolStatus.REFUSED, "conflict", f"The operation {operation.id} was sent before, with other arguments."
        )

    def _meet_again(self, operation: Row, seen: AuthorityState) -> None:
        """Handles a write that was sent before with these arguments, by this use or another."""
        reconciler = self._reconciler
        if not self._open_attempt:
            # Its result is not for just anyone. But its approval and its budget have been spent already.
            self._raise_if_blocked(seen.block)
            self._ask("proposal", Spent(), Spent(), has_approval=True)
            self._authority.watch(operation.id, self._subject.run_id)
            self._open_attempt = self._is_duplicate = True
            self._note(operation)
            return
        if operation.state == Phase.RUNNING and (left := Deadlines(operation, seen.now).to_deadline) > 0:
            wait = min(self._poll_s, left)
            self._poll_s = min(self._poll_s * 2, _LONGEST_POLL_S)
            if self._invoker.gone.wait(wait):
                raise self._cut_short("interrupted", "The caller was cancelled.")
            return
        operation = reconciler.settle(operation.id)
        if operation.state == Phase.ABSENT or operation.digest != self._subject.digest:
            return
        self._external_id = reconciler.plain_ids.get(operation.external_id, operation.external_id)
        if self._is_duplicate:
            self._note(operation)
        if operation.state in HAS_HAPPENED:
            if not reconciler.has_logged_confirmation:
                self._event_writer.write(Kind.TOOL_CONFIRMED, Detail(attempt=receipt_in(operation, "earlier")))
            if reconciler.output is None:
                raise End(ToolStatus.SUCCEEDED, "already_done", "It was done earlier, and its result was not kept.")
            raise End(ToolStatus.SUCCEEDED)
        advice = f"Call it again, or see: runfold operations show {operation.id}"
        code, cause = reconciler.obstacle or ("unconfirmed", "Nothing says what came of it.")
        if operation.state == Phase.UNCONFIRMED:
            raise End(ToolStatus.UNCONFIRMED, code, f"{self._subject.tool} is not confirmed. {cause} {advice}")
        wait = Deadlines(operation, seen.now).to_settle
        if self._contract.reconcile and 0 < wait <= self._contract.timeout and not self._has_waited:
            self._has_waited = True
            if not self._invoker.gone.wait(wait + _POLL_S):
                return
        raise End(ToolStatus.IN_DOUBT, code, f"{self._subject.tool} may or may not have happened. {cause} {advice}")

    def _note(self, operation: Row) -> None:
        """Writes to this run the receipt of an attempt that was not its own, if that is new."""
        receipt, output = receipt_in(operation, "earlier"), self._reconciler.output
        result = (output.json if output else operation.result) if receipt.receipt == Receipt.SUCCEEDED else None
        if (receipt, result) != self._noted:
            self._noted = receipt, result
            self._event_writer.write(Kind.TOOL_RECEIPT, Detail(attempt=receipt), result)

    def _attempt(self, claim: Claim, started: tuple[float, float], sender: AttemptSender) -> float:
        """Makes one claimed attempt, and returns how long to wait before the next."""
        subject, contract, reconciler = self._subject, self._contract, self._reconciler
        attempt = Attempt(
            operation_id=subject.operation_id, number=claim.number, digest=subject.digest, source="executor"
        )
        self._has_waited = False
        try:
            if subject.writes:
                deadline = int((started[1] + contract.timeout) * 1e6)
                intent = structs.replace(
                    attempt, source=None, approval_id=self._approvals.approval_id, deadline=deadline
                )
                intent.settles_at = deadline + int(contract.settle * 1e6)
                self._event_writer.write(Kind.TOOL_INTENDED, Detail(attempt=intent))
                self._tool_context.runtime.make_durable(f"The intent of {subject.tool}")
            self._ask("effect", claim.run, claim.tenant_today, has_approval=self._approvals.approval_id is not None)
            self._raise_if_blocked(self._authority.block_on(subject))
            self._approvals.raise_if_denied_since()
            if rival := self._proposal.find_rival(subject.operation_id):
                raise End(ToolStatus.REFUSED, "conflict", f"{subject.tool} was sent as {rival}, under another key.")
            self._check_lease()
        except BaseException as error:
            code = error.error if isinstance(error, End) else "unavailable"
            self._record(structs.replace(attempt, receipt=Receipt.NOT_SENT, error=code), is_final=code in _DENIALS)
            raise

        self._open_attempt, self._exception = subject.writes, None
        try:
            left = started[0] + contract.timeout - time.monotonic()
            result = self._invoker.invoke(lambda: self._send(claim.number, started, sender), max(left, 0))
        except Exception as error:
            return self._failed(attempt, error, started[0])
        self._record(reconciler.take_result(attempt, result))
        if not subject.writes:
            raise End(ToolStatus.FAILED, *reconciler.obstacle) if reconciler.obstacle else End(ToolStatus.SUCCEEDED)
        return 0

    def _send(self, number: int, started: tuple[float, float], sender: AttemptSender) -> Any:
        """Calls the tool, in its own thread or task. The look at the clocks is the last thing before the call."""
        contract, deadline = self._contract, started[1] + self._contract.timeout
        running.set(self._reconciler.operation(self._subject.operation_id, number, deadline))

        def call() -> Any:
            # A monotonic clock stands still while its machine sleeps, and a wall clock can be set back.
            if time.monotonic() >= started[0] + contract.timeout or time.time() >= deadline:
                raise _TooLate("Its deadline passed before it could be sent.")
            return contract.function(**self._proposal.passed, **self._proposal.arguments.values)

        async def call_on_loop() -> Any:
            with sender.running():
                return await call()

        if contract.is_async:
            return call_on_loop()
        with sender.running():
            return call()

    def _failed(self, attempt: Attempt, error: Exception, started: float) -> float:
        """Records an attempt that raised, and returns the wait. A read, or a classified error, left no effect."""
        is_ours, tool = isinstance(error, CallTimeoutError | _TooLate), self._subject.tool
        kind = None if is_ours else self._contract.class_of(error)  # No `errors` can say that a timeout had no effect.
        if self._subject.writes and is_from_inner_tool(error, started):
            kind = None
        code = "timeout" if is_ours else kind or "exception"
        self._exception = None if is_ours else error
        # An error that the contract does not classify may hold anything, so the model is only told its type.
        message = None if is_withheld(error) and self._entry.keeps_values else message_of(error)
        cause = (message if kind or is_ours else None) or f"It raised {type(error).__name__}."
        self._failure = End(ToolStatus.FAILED, code, f"{tool} failed. {cause}")
        if self._subject.writes and not (kind or isinstance(error, _TooLate)):
            self._reconciler.obstacle = code, cause
            self._record(structs.replace(attempt, receipt=Receipt.IN_DOUBT, error=code), message)
            if isinstance(error, CallTimeoutError):
                error.future.add_done_callback(lambda future: self._landed_late(attempt, future))
            return 0
        receipt = Receipt.NOT_SENT if isinstance(error, _TooLate) else Receipt.FAILED
        self._record(structs.replace(attempt, receipt=receipt, error=code), message, is_final=kind == "rejected")
        self._open_attempt = False
        if not (kind == "retryable" or isinstance(error, _TooLate)) or self._tries >= self._contract.attempts:
            raise self._failure
        asked = getattr(error, "retry_after", None)
        wait = asked if isinstance(asked, int | float) else _FIRST_RETRY_WAIT_S * 2 ** min(self._tries - 1, 7)
        if wait > MAX_RETRY_WAIT_S:
            raise self._failure
        return float(wait)

    def _record(self, attempt: Attempt, message: str | None = None, *, is_final: bool = False) -> None:
        if self._subject.writes:
            self._reconciler.record(attempt, message, is_final=is_final)
        else:
            output, attempt = self._reconciler.output, structs.replace(attempt, number=self._tries, external_id=None)
            self._event_writer.write(Kind.TOOL_RECEIPT, Detail(attempt=attempt), output.json if output else message)

    def _landed_late(self, attempt: Attempt, future: Future[Any]) -> None:
        """Records the result of a sync tool that was overdue and has returned after all."""
        if future.exception() is None:
            reconciler = Reconciler(
                self._tool_context, self._entry, self._contract, self._proposal.arguments, Invoker()
            )
            with contextlib.suppress(DatabaseError):  # It stays in doubt.
                reconciler.record(reconciler.take_result(attempt, future.result()))
                if not self._invoker.has_loop:  # Async hooks belong to a loop that may be gone.
                    reconciler.settle(attempt.operation_id)
