"""The part that an approval plays in one use of a tool."""

import secrets

from runfold.projections.store.authority_tables import decisions_in, expire, was_never_decided
from runfold.schemas import Approval, Detail, Kind, ToolStatus
from runfold.workflows.authority.approval_records import add_asker, announce_decisions, hint_runs, open_approval
from runfold.workflows.authority.denials import extend_denial, later_denial
from runfold.workflows.authority.principals import is_same_person
from runfold.workflows.authority.store import AuthorityState, OperationRequest, Row
from runfold.workflows.context import ToolContext, ToolEventWriter
from runfold.workflows.results import End


class ApprovalCheck:
    def __init__(self, tool_context: ToolContext, subject: OperationRequest, event_writer: ToolEventWriter) -> None:
        self._tool_context, self._authority = tool_context, tool_context.authority
        self._subject, self._event_writer = subject, event_writer
        self.approval_id: str | None = None
        """The approval that the use relies on, waits for or was denied."""
        self.decided: Approval | None = None
        """The decision that it acted on. The use's last event names it."""

    def is_granted(self, seen: AuthorityState) -> bool:
        """Returns whether this principal may spend a grant. Nobody spends their own."""
        approval = seen.approval
        return (
            approval is not None
            and _is_usable(approval, seen.now)
            and not is_same_person(approval.actor, self._subject.principal)
        )

    def revoke_if_denied_since(self, seen: AuthorityState) -> bool:
        """Revokes a grant that a denial could not, as it was in use or the database had lost it. True if it was one."""
        if seen.approval is None or seen.approval.state != "granted":
            return False
        if (denial := self._denial_since(seen.approval.id)) is None:
            return False
        with self._authority.transaction(writes=True) as (db, _):
            closed = [(each, hint_runs(self._authority, db, each.id)) for each in extend_denial(db, denial)]
        for approval, run_ids in closed:
            announce_decisions(self._tool_context, approval, run_ids)
        return True

    def raise_if_denied_since(self) -> None:
        """Ends a use whose operation was denied after it had spent its grant, and before it was sent."""
        if self.approval_id and (denial := self._denial_since(self.approval_id)):
            raise End(ToolStatus.REFUSED, "approval_denied", f"The approval {denial.id} was denied.")

    def _denial_since(self, approval_id: str) -> Row | None:
        with self._authority.transaction() as (db, _):
            return later_denial(db, approval_id)

    def request(self, seen: AuthorityState) -> None:
        """Asks for the grant that the policy wants. It ends the use, unless the next state that is read will differ."""
        approval = seen.approval
        if approval is not None and _is_usable(approval, seen.now):
            message = f"Whoever granted the approval {approval.id} cannot spend it. It stays good for those who asked."
            raise End(ToolStatus.REFUSED, "own_approval", message)
        if approval is not None and _is_overdue(approval, seen.now):
            with self._authority.transaction(writes=True) as (db, _):
                expire(db, approval.id, seen.now)
            return
        if approval is not None and approval.state in ("denied", "expired") and approval.id in seen.watched:
            self._announce(approval)
            if approval.state == "denied":
                self.approval_id, self.decided = approval.id, decisions_in(approval)[-1].approval
                raise End(ToolStatus.REFUSED, "approval_denied", self._denial(approval))
            if was_never_decided(approval):
                self.approval_id, self.decided = approval.id, decisions_in(approval)[-1].approval
                message = f"Nobody decided on the approval {approval.id} in time, so it has expired. Nothing was done."
                raise End(ToolStatus.REFUSED, "approval_expired", message)
        if approval is None or approval.state != "open":
            timeout_ms = self._event_writer.entry.entry.approval_timeout_ms
            open_approval(self._authority, self._subject, seen, "ap_" + secrets.token_hex(6), timeout_ms)
            approval = self._authority.read_state(self._subject).approval or approval
        if approval is None:
            return
        with self._authority.transaction(writes=True) as (db, _):
            add_asker(self._authority, db, approval.id, self._subject)
        latest = self._authority.read_state(self._subject).approval
        if latest is None or (latest.id, latest.state) != (approval.id, "open"):
            return  # It was decided before this run was among its askers.
        self.approval_id = approval.id
        opened = Approval(id=approval.id, expires_at=latest.expires_at)
        self._event_writer.write(Kind.APPROVAL_OPENED, Detail(approval=opened))
        message = f"{self._subject.tool} needs an approval: runfold approvals grant {approval.id}"
        raise End(ToolStatus.WAITING_FOR_APPROVAL, "approval_required", message)

    def note_decided(self, approval: Row) -> None:
        """Notes that the use has spent this grant.

        Should it give the grant back, its run gets the decisions that follow.
        """
        self.decided = decisions_in(approval)[-1].approval
        self._authority.watch(approval.id, self._subject.run_id)
        self._announce(approval)

    def _announce(self, approval: Row) -> None:
        """Appends the decisions to this run.

        The approver appends them only to the runs that were waiting, and may have died before that.
        """
        subject = self._subject
        announce_decisions(self._tool_context, approval, [subject.run_id], with_reasons=subject.arguments is not None)

    def _denial(self, approval: Row) -> str:
        """Returns the message of a denial.

        The model reads this, and may pass it on to a customer. So it does not name the approver.
        """
        reason = self._tool_context.kept_reason(approval.id, approval.reason)
        return f"The approval {approval.id} was denied." + (f" The reason given: {reason}" if reason else "")


def _is_overdue(approval: Row, now: int) -> bool:
    return approval.state in ("open", "granted") and approval.expires_at is not None and approval.expires_at <= now


def _is_usable(approval: Row, now: int) -> bool:
    return bool(approval.state == "granted" and approval.expires_at > now)
