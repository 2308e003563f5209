"""Works out from a run's facts why its handler should be called. It does no I/O and reads no clock.

A handler's entry names its causes, so the log itself says which have been dealt with.
"""

from collections.abc import Collection, Iterator
from typing import Final, NamedTuple

from runfold.projections.fold.calls import Call
from runfold.projections.fold.entries import EntryState
from runfold.projections.fold.evidence import Evidence
from runfold.projections.fold.order import Point, end_of, entry_id_of, start_of
from runfold.projections.fold.state_rules import state_of
from runfold.projections.fold.status import RunStatus
from runfold.projections.fold.tools import ToolUse
from runfold.projections.store.resumption_hints import SHUTDOWN_ERRORS
from runfold.schemas import Access, Entry, Kind, Reason, State, ToolStatus
from runfold.schemas.causes import Cause, CauseKind
from runfold.schemas.vocabulary import BAD_STATES
from runfold.workflows.late_requests import UNDECIDED_ERRORS
from runfold.workflows.recorded_run import is_answer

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
    found = [*reader.retries(), *reader.approvals(), *reader.writes(), *reader.results()]
    found += [*reader.jobs(), *reader.deaths()]
    return sorted({each.cause: each for each in found}.values(), key=lambda each: each.at)


def _going_on(evidence: Evidence) -> set[str]:
    """Returns the ids of the entries that did the run's own kind of work, and not just something beside it.

    That is a model call, or a write that an earlier entry had met. In a run without calls it is any write, and in one
    without writes too it is anything.
    """
    calls = {entry_id_of(each.stream) for each in evidence.exchanges if not each.request.errand}
    writes = [use for use in evidence.uses if use.proposal.access == Access.WRITE]
    if calls:
        first = {use.proposal.operation_id: entry_id_of(use.stream) for use in reversed(writes)}
        again = (use for use in writes if first[use.proposal.operation_id] != entry_id_of(use.stream))
        return calls | {entry_id_of(use.stream) for use in again}
    return {entry_id_of(each.stream) for each in writes or evidence.uses} | (
        set() if writes else {entry_id_of(each.stream) for each in evidence.spans}
    )


def _has_waited(use: ToolUse) -> bool:
    return use.closing is not None and use.closing.how in (ToolStatus.WAITING_FOR_APPROVAL, *_UNSETTLED)


class _Reader:
    def __init__(self, evidence: Evidence, dead: Collection[str]) -> None:
        self._evidence, self._dead, self._timeline = evidence, dead, evidence.timeline
        self._states = {each.stream.id: each for each in evidence.entry_states if each.entry}
        self._working = working = _going_on(evidence)
        self._named: set[str] = set()
        self._own_starts: list[Point] = []
        """Of the application's own entries that went on with the run's work and left well."""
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

    def _is_taken_up(self, state: EntryState, point: Point) -> bool:
        """Returns whether a verdict or a later entry of the application has dealt with what the entry left there.

        An entry that began while it lived has not taken over from it, so the run would expire.
        """
        if self._evidence.verdicts.accept(point):
            return True
        is_followed = any(self._timeline.is_after(start, point) for start in self._own_starts)
        return is_followed and state.stream.id not in self._dead

    def _news(self, cause: Cause, point: Point, entry_id: str, tool: str | None = None) -> Iterator[Pending]:
        """Yields a cause, unless a handler has returned from it or a verdict has accepted it."""
        if str(cause) not in self._named and not self._evidence.verdicts.accept(point):
            yield from self._pending(cause, point.at, entry_id, tool)

    def retries(self) -> Iterator[Pending]:
        """Yields the causes of the latest handler again, if it died, raised or got no answer from the model.

        One that lost its lease may have gone on after its successor began. It counts as the latest while its exception
        stands, or if it has then died, since only an entry that follows all its events takes over from it.
        """
        dead = (state for name, state in self._states.items() if name in self._dead)
        latest_first = reversed([*self._states.values(), *self._evidence.raised, *dead])
        last = next((each for each in latest_first if each.entry and each.entry.causes), None)
        if last is None or last.entry is None or self._is_taken_up(last, last.left):
            return
        if last.raised or last.closed is None or last.stream.id in self._dead or self._is_unanswered(last):
            for text in last.entry.causes:
                yield from self._pending(Cause.parse(text), last.left.at, last.stream.id)

    def _is_unanswered(self, state: EntryState) -> bool:
        calls = (call for call in self._evidence.calls if call.standing and not call.is_job)
        return self._stopped_halfway(state) or any(
            call.outcome.reason in _UNANSWERED and entry_id_of(call.deciding.stream) == state.stream.id
            for call in calls
        )

    def _stopped_halfway(self, state: EntryState) -> bool:
        """Returns whether it left the model's turn open, as at the turn limit, with nothing else to wait for."""
        call = self._evidence.calls[-1] if self._evidence.calls else None
        if call is None or not call.standing or call.outcome.reason not in (Reason.TOOL_REQUESTED, Reason.PAUSED):
            return False
        if entry_id_of(call.deciding.stream) == state.stream.id:
            uses = (use for use in self._evidence.uses if entry_id_of(use.stream) == state.stream.id)
            if not any(use.stream.first_at > call.started_at for use in uses):
                return True
        elif self._timeline.is_after(call.start, state.left):
            return False
        return state_of(self._evidence)[1] == call.outcome.reason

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
        names = set(use.replaced_by)
        same = (each for each in reversed(self._evidence.uses) if each is use or not names.isdisjoint(each.names))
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

    def results(self) -> Iterator[Pending]:
        """Yields the writes that the model asked for, and whose turn broke off before it had answered their result."""
        writes: dict[str, list[ToolUse]] = {}
        for use in self._evidence.uses:
            if use.proposal.access == Access.WRITE and use.proposal.operation_id:
                writes.setdefault(use.proposal.operation_id, []).append(use)
        for operation_id, uses in writes.items():
            use, name = uses[-1], entry_id_of(uses[-1].stream)
            state = self._states.get(name)
            if not (state and state.entry) or state.entry.causes or self._has_died(state):
                continue  # `retries` and `deaths` have those.
            if use.closing is None or _has_waited(use) or use.closing.error_type in UNDECIDED_ERRORS:
                continue
            is_news = use.status == ToolStatus.SUCCEEDED or any(map(_has_waited, uses))
            if is_news and any(each.proposal.request for each in uses) and self._is_untold(use, state):
                cause = Cause(CauseKind.RESULT_UNTOLD, operation_id)
                yield from self._news(cause, end_of(use.stream), name, use.proposal.tool)

    def _is_untold(self, use: ToolUse, state: EntryState) -> bool:
        """Returns whether its entry raised or a call followed, and the model has not answered since."""
        has_broken_off = state.raised
        for call in reversed(self._evidence.calls):
            if self._timeline.is_after(call.start, end_of(use.stream)):
                if call.outcome.state not in BAD_STATES or is_answer(call.outcome.state, call.outcome.reason):
                    return False
                has_broken_off = True
        return has_broken_off

    def jobs(self) -> Iterator[Pending]:
        for call in self._evidence.calls:
            enders = [each for each in call.exchanges if each.job_ended]
            is_fetched = call.is_job and enders and all(each.request.errand for each in enders)
            if is_fetched and call.object_id and not self._has_gone_on_from(call, end_of(enders[0].stream)):
                cause = Cause(CauseKind.JOB_ENDED, call.object_id)
                yield from self._news(cause, end_of(enders[0].stream), entry_id_of(call.created.stream))

    def _has_gone_on_from(self, job: Call, end: Point) -> bool:
        """Returns whether a call after the job's end continues its conversation or sends it again."""
        return any(
            call.request.continues == job.object_id
            or call.request.replaces == job.exchanges[0].stream.id
            or (job.input_digest and job.input_digest in (call.input_digest, *call.request.earlier_inputs))
            for call in self._evidence.calls
            if self._timeline.is_after(call.start, end)
        )

    def _has_died(self, state: EntryState) -> bool:
        closing = state.closed.detail.closing if state.closed else None
        was_shut_down = closing is not None and closing.error_type in SHUTDOWN_ERRORS
        return state.stream.id in self._dead or state.is_dead or (was_shut_down and state in self._evidence.raised)

    def deaths(self) -> Iterator[Pending]:
        for name, state in self._states.items():
            if self._has_died(state) and state.entry and not state.entry.causes and not self._is_redone(state):
                yield from self._news(Cause(CauseKind.WRITER_DIED, name), end_of(state.stream), name)

    def _is_redone(self, dead: EntryState) -> bool:
        """Returns whether the application has gone on with its work, or has taken its place on purpose."""
        successors = (
            each
            for name, each in self._states.items()
            if each.entry and not each.entry.causes and (each.entry.takes_over or name in self._working)
        )
        end = end_of(dead.stream)
        return self._is_taken_up(dead, end) or (
            dead.is_dead
            and any(self._timeline.is_after(start_of(each.stream), end, ignoring_overlap=True) for each in successors)
        )
