"""Claims a request that lets a third party write. It is itself an effect, and SDKs resend blindly."""

import contextlib
import time
from typing import Final

from msgspec import structs

from runfold.producers.errors import HostedToolError, unretried
from runfold.producers.recording.claims import HostedEffect
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.request import OPERATION_HEADER, SanitizedRequest
from runfold.projections.store.authority_tables import attempts, operations
from runfold.projections.store.database import DatabaseError, storable
from runfold.schemas import Access, Attempt, Closing, Detail, Ending, Kind, Receipt, RunfoldError, ToolStatus, Use
from runfold.workflows.authority.store import OperationRequest, Phase, Row
from runfold.workflows.context import ToolContext, ToolEventWriter
from runfold.workflows.hosted.requests import TOOL, digest_of, operation_id_of
from runfold.workflows.hosted.unclaimed import UNCLAIMED_VERSION
from runfold.workflows.invocation import in_thread
from runfold.workflows.log_check import restore_from_log
from runfold.workflows.reconciliation import drafts_of

_VERSION: Final = "2"
_LONGEST_REQUEST_S: Final = 600
_STANDS: Final[dict[str, str]] = {Phase.RUNNING: "has no reply yet", Phase.IN_DOUBT: "is in doubt"}


class ClaimedRequest:
    """A consequential run's `RequestClaim`.

    The operation is the tenant's request, in any run. Creating one claims it and logs the intent, or raises.
    """

    def __init__(
        self, tool_context: ToolContext, entry: OpenEntry, sanitized: SanitizedRequest, policy_version: str
    ) -> None:
        self._tool_context, self._entry, digest = tool_context, entry, digest_of(tool_context, entry, sanitized)
        self._subject = OperationRequest(
            operation_id=operation_id_of(digest),
            tool=TOOL,
            version=_VERSION,
            digest=digest,
            writes=True,
            amount=0,
            run_id=entry.owner.run_id,
            enclosing_run_ids=entry.enclosing_run_ids,
            workflow=entry.entry.workflow,
            tenant=entry.entry.tenant,
            principal=entry.entry.principal,
            key=None,
            arguments=None,
        )
        self._digests = [digest, digest_of(tool_context, entry, sanitized, as_sent=True)]  # Stored claims have either.
        if sanitized.former_fingerprint and sanitized.operation is None and tool_context.playback is None:
            self._digests.append(sanitized.former_fingerprint)  # A claim of the first version has this for its digest.
        try:
            self._attempt = self._claim(policy_version)
            self._event_writer: ToolEventWriter | None = self._propose()
            until = int((time.time() + _LONGEST_REQUEST_S) * 1e6)
            intent = structs.replace(self._attempt, deadline=until, settles_at=until)
            self._event_writer.write(Kind.TOOL_INTENDED, Detail(attempt=intent))
            try:
                tool_context.runtime.make_durable("A request that offers a third party's tools")
            except BaseException:
                self.ended(HostedEffect(Receipt.NOT_SENT, "unavailable"), Ending.BROKEN)
                raise
        except RunfoldError as error:
            raise unretried(HostedToolError)(str(error)) from error

    def _propose(self) -> ToolEventWriter:
        event_writer, subject = ToolEventWriter(self._entry), self._subject
        use = Use(
            tool=TOOL, access=Access.WRITE, version=_VERSION, operation_id=subject.operation_id, digest=subject.digest
        )
        event_writer.write(Kind.TOOL_PROPOSED, Detail(use=use))
        return event_writer

    def _claim(self, policy_version: str) -> Attempt:
        authority, subject = self._tool_context.authority, self._subject
        try:
            has_seen_log = restore_from_log(self._tool_context, subject, 0)
            while True:
                seen = authority.read_state(subject)
                if seen.block:
                    raise self._refused("blocked", seen.block)
                if earlier := self._earlier():
                    raise self._sent_before(earlier)
                if not has_seen_log:
                    raise self._refused("unavailable", "The log, which may show it, could not be read to its end.")
                is_free = seen.operation is None or seen.operation.state == Phase.ABSENT
                if is_free and (claim := authority.claim(subject, seen, None, policy_version, _LONGEST_REQUEST_S, 0)):
                    return Attempt(operation_id=subject.operation_id, number=claim.number, digest=subject.digest)
        except DatabaseError as error:
            raise self._refused("unavailable", "The database cannot be reached.") from error

    def _earlier(self) -> Row | None:
        """Returns an equal request that may have had an effect: this one, or one that runfold 0.1 claimed by run."""
        column = operations.c
        query = operations.select().where(column.digest.in_(self._digests), column.state != Phase.ABSENT)
        query = query.where(column.tool == TOOL, column.tenant.is_not_distinct_from(storable(self._subject.tenant)))
        is_claimed = (attempts.c.operation_id == column.id) & (attempts.c.version != UNCLAIMED_VERSION)
        query = query.where(attempts.select().where(is_claimed).exists())
        with self._tool_context.authority.transaction() as (db, _):
            return db.execute(query.limit(1)).first()

    def _sent_before(self, earlier: Row) -> RunfoldError:
        authority, run_id = self._tool_context.authority, self._subject.run_id
        stands = _STANDS.get(earlier.state, "is done")
        cause = (
            f"It was sent before, and {stands}. See: runfold operations show {earlier.id}. "
            f"If this one is new work, give it the header {OPERATION_HEADER} with a value that names that work."
        )
        if [each.run_id for each in authority.attempts_at(earlier.id)][-1:] == [run_id]:
            return _not_sent(cause)  # The run already reads as that attempt does.
        authority.watch(earlier.id, run_id)
        return self._refused("sent_before", cause)

    def _refused(self, code: str, cause: str) -> RunfoldError:
        """Records a refusal, and returns its error.

        No call is recorded for the request, so without this its run would read as its earlier calls do.
        """
        error, closing = _not_sent(cause), Closing(how=ToolStatus.REFUSED, error_type=code)
        self._propose().write(Kind.TOOL_CLOSED, Detail(closing=closing), str(error))
        return error

    @property
    def is_in_doubt(self) -> bool:
        return self._attempt.receipt == Receipt.IN_DOUBT

    def ended(self, effect: HostedEffect, how: Ending) -> None:
        """Records the effect in the log and in the database, unless it is settled already."""
        if self._attempt.receipt not in (None, Receipt.IN_DOUBT):
            return
        self._attempt = attempt = effect.on(self._attempt)
        is_done, event_writer, self._event_writer = effect.receipt == Receipt.SUCCEEDED, self._event_writer, None
        drafts = drafts_of(attempt, is_confirmed=is_done)
        if event_writer is not None:
            for draft in (*drafts, effect.closing()):
                event_writer.write(Kind(draft.kind), draft.detail or Detail())

        def store() -> None:
            with contextlib.suppress(DatabaseError):  # It then stays claimed, which is the safe side.
                self._tool_context.authority.record(attempt)
                if is_done:
                    self._tool_context.authority.confirm(attempt.operation_id, attempt.number)
                if event_writer is None:
                    self._tool_context.announce(attempt.operation_id, drafts)

        # A finalizer may interrupt a transaction, so it leaves the database to another thread.
        in_thread(store) if how == Ending.ABANDONED else store()


def _not_sent(cause: str) -> RunfoldError:
    return RunfoldError(f"A request that offers a third party's tools was not sent: {cause}")
