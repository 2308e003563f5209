"""Works out from a run's facts why its handler should be called. It does no I/O and reads no clock.

A handler's entry names its causes, so the log itself says which have been dealt with.
"""

from collections.abc import Collection, Iterator
from typing import Final, NamedTuple

from runfold.projections.fold.entries import EntryState
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.order import Point, end_of, entry_id_of, start_of
from runfold.projections.fold.status import RunStatus
from runfold.projections.fold.tools import ToolUse
from runfold.projections.store.resumption_hints import SHUTDOWN_ERRORS
from runfold.schemas import Access, Entry, Kind, Reason, State, ToolStatus
from runfold.schemas.causes import Cause, CauseKind
from runfold.workflows.late_requests import UNDECIDED_ERRORS

_UNSETTLED: Final = (ToolStatus.IN_DOUBT, ToolStatus.UNCONFIRMED)
_DECIDED: Final = {"denied": CauseKind.APPROVAL_DENIED, "expired": CauseKind.APPROVAL_EXPIRED}
_UNANSWERED: Final = (
    Reason.HTTP_ERROR,
    Reason.PROVIDER_ERROR,
    Reason.CONNECTION_FAILED,
    Reason.CONNECTION_LOST,
    Reason.STREAM_CUT,
)


class Pending(NamedTuple):
    """A cause that nobody has dealt with."""

    cause: Cause
    at: int
    entry: Entry
    """The entry whose work it interrupted. The handler gets that one's authority."""
    tool: str | None = None


def is_ended_for_good(status: RunStatus) -> bool:
    """Returns whether the run is cancelled, stopped or a copy."""
    evidence = status.evidence
    is_stopped = evidence.consequential and any(
        (unknown := each.fact.detail.unknown) and unknown.allowed_by is None and not evidence.only_flags(each)
        for each in evidence.unreleased
    )
    is_cancelled = bool(evidence.facts(Kind.RUN_CANCELLED)) or (
        (status.state, status.reason) == (State.CANCELLED, Reason.PROVIDER_CANCELLED)
    )
    return is_stopped or is_cancelled or status.is_imported


def pending_in(evidence: Evidence, dead: Collection[str]) -> list[Pending]:
    """Returns the run's pending causes, the oldest first. `dead` has the ids of the entries whose writers have died."""
    reader = _Reader(evidence, dead)
    found = [*reader.retries(), *reader.approvals(), *reader.writes(), *reader.jobs(), *reader.deaths()]
    return sorted({each.cause: each for each in found}.values(), key=lambda each: each.at)


class _Reader:
    def __init__(self, evidence: Evidence, dead: Collection[str]) -> None:
        self._evidence, self._dead, self._timeline = evidence, dead, evidence.timeline
        self._states = {each.stream.id: each for each in evidence.entry_states if each.entry}
        streams = [each.stream for each in evidence.exchanges] + [each.stream for each in evidence.uses]
        streams += [each.stream for each in evidence.spans]
        working = set(map(entry_id_of, streams))
        self._named: set[str] = set()
        self._own_starts: list[Point] = []
        """Of the application's own entries that did some work and left well."""
        for name, state in self._states.items():
            if state.entry and state.closed and not state.raised and name not in dead:
                self._named.update(state.entry.causes)
                if not state.entry.causes and name in working:
                    self._own_starts.insert(0, start_of(state.stream))

    def _pending(self, cause: Cause, at: int, entry_id: str, tool: str | None = None) -> Iterator[Pending]:
        """Yields the cause, unless its entry is not one that this workflow's handler may continue."""
        entry = state.entry if (state := self._states.get(entry_id)) else None
        is_foreign = entry is None or entry.workflow != self._evidence.entries[0].workflow
        if entry and not (is_foreign or entry.proxied or entry.imported or entry.read_only):
            yield Pending(cause, at, entry, tool)

    def _is_taken_up(self, point: Point) -> bool:
        return self._evidence.verdicts.accept(point) or any(
            self._timeline.is_after(start, point) for start in self._own_starts
        )

    def _news(self, cause: Cause, point: Point, entry_id: str, tool: str | None = None) -> Iterator[Pending]:
        """Yields a cause that is dealt with once an entry has heard of it, whatever that entry then did."""
        if str(cause) not in self._named and not self._is_taken_up(point):
            yield from self._pending(cause, point.at, entry_id, tool)

    def retries(self) -> Iterator[Pending]:
        """Yields the causes of the latest handler again, if it died, raised or got no answer from the model.

        One that lost its lease counts as the latest while its exception stands, though its successor began later.
        """
        latest_first = reversed([*self._states.values(), *self._evidence.raised])
        last = next((each for each in latest_first if each.entry and each.entry.causes), None)
        if last is None or last.entry is None or self._is_taken_up(last.left):
            return
        if last.raised or last.closed is None or last.stream.id in self._dead or self._is_unanswered(last):
            for text in last.entry.causes:
                yield from self._pending(Cause.parse(text), last.left.at, last.stream.id)

    def _is_unanswered(self, state: EntryState) -> bool:
        calls = (call for call in self._evidence.calls if call.standing and not call.is_job)
        return any(
            call.outcome.reason in _UNANSWERED and entry_id_of(call.deciding.stream) == state.stream.id
            for call in calls
        )

    def approvals(self) -> Iterator[Pending]:
        for use in self._evidence.uses:
            has_waited = use.closing is not None and use.closing.how == ToolStatus.WAITING_FOR_APPROVAL
            if not (has_waited and use.approval and use.approval_decisions and self._still_waits(use)):
                continue
            point, entry_id = self._timeline.point(use.approval_decisions[-1]), entry_id_of(use.stream)
            if kind := _DECIDED.get(use.approval.state):
                yield from self._news(Cause(kind, use.approval.id), point, entry_id, use.proposal.tool)
            else:  # Only another use of the tool deals with a grant.
                cause = Cause(CauseKind.APPROVAL_GRANTED, use.approval.id)
                yield from self._pending(cause, point.at, entry_id, use.proposal.tool)

    def _still_waits(self, use: ToolUse) -> bool:
        """Returns whether the use stands, or gave way only to uses that an outage or a cancelled task cut short."""
        if use.standing:
            return True
        subject = use.proposal.operation_id, use.proposal.digest
        same = (
            each
            for each in reversed(self._evidence.uses)
            if (each.proposal.operation_id, each.proposal.digest) == subject
        )
        last = next(same)
        is_cut_short = last.closing is not None and last.closing.error_type in UNDECIDED_ERRORS
        if not (is_cut_short and last.standing and last.status == ToolStatus.FAILED):
            return False
        return next((each for each in same if each.status != ToolStatus.FAILED), None) is use

    def writes(self) -> Iterator[Pending]:
        writes = (use for use in self._evidence.uses if use.proposal.access == Access.WRITE and use.attempts)
        for operation_id, use in {use.proposal.operation_id: use for use in writes}.items():
            if operation_id is None or use.proposal.tool == "hosted_request":  # No handler can look that up.
                continue
            entry_id, tool = entry_id_of(use.stream), use.proposal.tool
            if use.status in _UNSETTLED:
                yield from self._pending(
                    Cause(CauseKind.WRITE_UNSETTLED, operation_id), use.stream.last_at, entry_id, tool
                )
            elif use.standing and use.closing and use.closing.how in _UNSETTLED and (point := self._settled_at(use)):
                cause = Cause(CauseKind.WRITE_SETTLED, operation_id, max(use.attempts))
                yield from self._news(cause, point, entry_id, tool)

    def _settled_at(self, use: ToolUse) -> Point | None:
        """Returns when the write was settled, unless a handler found that out for itself, by `run.reconcile()`."""
        reports = [
            (each, attempt)
            for each in self._evidence.facts(Kind.TOOL_RECEIPT, Kind.TOOL_CONFIRMED)
            if (attempt := each.fact.detail.attempt) and attempt.operation_id == use.proposal.operation_id
            if each.stream_id != use.stream.id and attempt.number == max(use.attempts)
        ]
        if not reports:  # The tool has returned after all, into its own stream.
            return end_of(use.stream)
        first, attempt = reports[0]
        is_own = attempt.source != "operator" and any(
            state.closed and not state.raised and state.stream.first_at <= first.at <= state.closed.at
            for name, state in self._states.items()
            if state.entry and (state.entry.causes or name == entry_id_of(use.stream))
        )
        return None if is_own and attempt.source != "executor" else self._timeline.point(first)

    def jobs(self) -> Iterator[Pending]:
        for call in self._evidence.calls:
            enders = [each for each in call.exchanges if each.job_ended]
            if call.is_job and call.object_id and enders and all(each.request.errand for each in enders):
                cause = Cause(CauseKind.JOB_ENDED, call.object_id)
                yield from self._news(cause, end_of(enders[0].stream), entry_id_of(call.created.stream))

    def deaths(self) -> Iterator[Pending]:
        for name, state in self._states.items():
            closing = state.closed.detail.closing if state.closed else None
            was_shut_down = closing is not None and closing.error_type in SHUTDOWN_ERRORS
            has_died = name in self._dead or (was_shut_down and state in self._evidence.raised)
            if has_died and state.entry and not state.entry.causes:
                yield from self._news(Cause(CauseKind.WRITER_DIED, name), end_of(state.stream), name)
