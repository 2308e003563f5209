"""Finds the tool requests that a conversation has gone on without.

A request is late if its use had to wait, or its process died, and the model has not been given its result since. The
order of the run's uses and calls shows that, so it holds in any process, and without content.
"""

from collections.abc import Iterable
from typing import Final

import sqlalchemy as sa

from runfold.projections.fold.tools import CallName, ToolUse
from runfold.projections.store.authority_tables import approvals, operations, watchers
from runfold.projections.views.models import ToolRequestView, ToolUseView
from runfold.schemas import Access, Reason, ToolStatus
from runfold.schemas.vocabulary import NOT_RUN, SUSPENDING
from runfold.workflows.authority.store import Phase
from runfold.workflows.context import ToolContext
from runfold.workflows.recorded_run import RecordedRun, entry_of, was_answered

UNDECIDED_ERRORS: Final = ("unavailable", "retryable", "interrupted", "blocked", "read_only", "own_approval")
"""A use that ends in one of these has neither had an effect nor spent its grant. Another may still."""


class _LateRequest(ToolRequestView):
    @property
    def is_late(self) -> bool:
        return True


def late_uses(tool_context: ToolContext, run: RecordedRun) -> list[ToolUseView]:
    """Returns the latest use of each late request that can go on now, which one whose approval is open cannot."""
    uses = [use for use in run.view.tools if use.operation_id and use.access in (Access.READ, Access.WRITE)]
    if not uses:
        return []
    history = _History(run)
    late = list(filter(None, map(history.untold, history.by_call(uses))))
    if not (asked := [use.approval_id for use in late if use.approval_id]):
        return late
    with tool_context.authority.transaction() as (db, _):  # The projection may not have a decision yet.
        still_open = set(db.scalars(sa.select(approvals.c.id).where(approvals.c.id.in_(asked)).filter_by(state="open")))
    return [use for use in late if use.approval_id not in still_open]


def late_requests(tool_context: ToolContext, run: RecordedRun, asked: list[ToolRequestView]) -> list[ToolRequestView]:
    """Returns the late requests that can go on now, less those that are `asked` for again."""
    if not (uses := late_uses(tool_context, run)):
        return []
    calls = tool_context.runtime.view(run.view.run_id).calls
    requests = {each.id: each for call in calls for each in call.tool_requests}
    again = [requests.get(each.id, each) for each in asked]

    def is_asked_again(request: ToolRequestView) -> bool:
        same = (each for each in again if each.name == request.name and each.arguments == request.arguments)
        return any(each.id == request.id or each.arguments is not None for each in same)

    found = (requests.get(use.request or "") for use in uses)
    return [_LateRequest(**dict(each)) for each in found if each and not is_asked_again(each)]


def may_wait(tool_context: ToolContext, run_id: str) -> bool:
    """Returns whether the run has met an approval or a write that is not over. It needs no worker."""
    met = sa.select(watchers.c.subject_id).filter_by(run_id=run_id)
    undecided = sa.select(approvals.c.id).where(approvals.c.id.in_(met), approvals.c.state.notin_(["denied", "spent"]))
    unsettled = sa.select(operations.c.id).where(
        operations.c.id.in_(met), operations.c.state.in_([Phase.RUNNING, Phase.IN_DOUBT, Phase.UNCONFIRMED])
    )
    with tool_context.authority.transaction() as (db, _):
        return db.execute(sa.union_all(undecided, unsettled).limit(1)).first() is not None


class _History:
    def __init__(self, run: RecordedRun) -> None:
        self._calls = run.calls
        self._uses: dict[str, ToolUse] = {use.stream.id: use for use in run.evidence.uses}
        self._broken = {entry.id for entry in run.view.entries if entry.error or entry.taken_over}
        self._places: dict[str, list[int]] = {}
        for place, call in enumerate(self._calls):
            self._places.setdefault(entry_of(call.id), []).append(place)

    def by_call(self, uses: list[ToolUseView]) -> Iterable[list[ToolUseView]]:
        """Groups each use with those that took its place."""
        last_by_name: dict[CallName, str] = {}
        last_by_use: dict[str, str] = {}
        for use in reversed(uses):
            own = self._uses[use.id]
            last_by_use[use.id] = next((last_by_name[name] for name in own.replaced_by if name in last_by_name), use.id)
            last_by_name |= dict.fromkeys(own.names, last_by_use[use.id])
        groups: dict[str, list[ToolUseView]] = {}
        for use in uses:
            groups.setdefault(last_by_use[use.id], []).append(use)
        return groups.values()

    def untold(self, uses: list[ToolUseView]) -> ToolUseView | None:
        """Returns the last use with a request, if the model has yet to learn what came of their one operation."""
        if uses[-1].status in NOT_RUN and not uses[-1].standing:  # A verdict has accepted that it does not run.
            return None
        waiting, told = None, set[str]()
        for use in uses:
            closing = self._uses[use.id].closing
            is_final = closing is not None and closing.how not in SUSPENDING
            if closing is not None and is_final and closing.error_type in UNDECIDED_ERRORS:
                continue
            if is_final and self._was_told(use):
                if use.access == Access.WRITE and use.status == ToolStatus.SUCCEEDED:
                    return None  # It happens once, so it does not matter where the clocks put this use.
                waiting, told = None, told | {use.approval_id or ""}
            elif closing and closing.how == ToolStatus.WAITING_FOR_APPROVAL and use.approval_id in told:
                continue  # Likewise, an approval is waited for before it is decided.
            elif use.request is not None and (waiting or not is_final or self._was_cut_off(use)):
                waiting = use
        return waiting

    def _was_cut_off(self, use: ToolUseView) -> bool:
        """Returns whether a write happened in an entry that then raised or died."""
        return use.access == Access.WRITE and use.status == ToolStatus.SUCCEEDED and entry_of(use.id) in self._broken

    def _was_told(self, use: ToolUseView) -> bool:
        """Returns whether its entry called the model after it, in a request that was answered or can still be."""
        own = self._places.get(entry_of(use.id), ())
        first = next((place for place in own if self._calls[place].started_at > use.started_at), None)
        if first is None:
            return False
        for place in range(first, len(self._calls) - 1):
            call = self._calls[place]
            if was_answered(call) or call.reason in (Reason.PAUSED, Reason.BACKGROUND):
                return True
            if call.standing:  # The conversation went on without it.
                return False
        return True
