"""Explains the states that a run has from its uses of tools."""

from collections.abc import Callable

from runfold.ops.explain.context import ACTOR_AND_REASON, ExplanationContext, command_line, error_of, excerpt, when
from runfold.projections.views.models import ToolUseView
from runfold.schemas import Reason, ToolStatus


def _use(use: ToolUseView) -> str:
    return f"The tool {use.tool}" + (f" (operation {use.operation_id})" if use.operation_id else "")


def _because(reason: str | None) -> str:
    return f": {excerpt(reason)}" if reason else "."


def _decisions(use: ToolUseView) -> list[str]:
    said = []
    for number, each in enumerate(use.approval_decisions):
        if each.state == "expired":
            what = "The grant" if use.decided_by else "Nobody decided on it, and the approval"
            said.append(f"{what} expired at {when(each.at)}.")
        elif each.state == "granted":
            said.append(f"It was approved by {each.actor} at {when(each.at)}{_because(each.reason)}")
        else:
            act = "revoked that" if number else "denied its approval"
            said.append(f"{each.actor} {act} at {when(each.at)}{_because(each.reason)}")
    return said


def _settlement(use: ToolUseView) -> str | None:
    last = next((each for each in reversed(use.receipts) if each.source == "operator"), None)
    if last is None:
        return None
    return f"{last.actor} settled attempt {last.number} as {last.receipt} at {when(last.at)}{_because(last.reason)}"


def approval_open(context: ExplanationContext) -> None:
    askers = " or ".join(dict.fromkeys(filter(None, (entry.principal for entry in context.run.entries))))
    for use in context.uses(ToolStatus.WAITING_FOR_APPROVAL):
        approval = use.approval_id or ""
        context.add_detail(f"{_use(use)} has waited for the approval {approval} since {when(use.started_at)}.")
        if use.approval_expires_at:
            context.add_detail(f"It expires at {when(use.approval_expires_at)}, unless someone decides first.")
        context.add_step("See exactly what it would do.", command_line("approvals show", approval))
        grant = f"Grant it{f', unless you are {askers}' if askers else ''}. That runs nothing."
        context.add_step(grant, command_line("approvals grant", approval, options=ACTOR_AND_REASON))
        context.add_step("Or deny it.", command_line("approvals deny", approval, options=ACTOR_AND_REASON))
    context.suggest_resuming()


def approval_granted(context: ExplanationContext) -> None:
    for use in context.uses(ToolStatus.APPROVED):
        until = use.approval_expires_at
        expiry = f"The grant {'expires' if until > context.now else 'ran out'} at {when(until)}." if until else None
        context.add_detail(f"{_use(use)} has not run here.", *_decisions(use), expiry)
        context.add_step("See whether another run has spent it.", command_line("approvals show", use.approval_id or ""))
    context.suggest_resuming()


def approval_expired(context: ExplanationContext) -> None:
    uses = context.uses(ToolStatus.APPROVAL_EXPIRED)
    granted = [use for use in uses if use.decided_by]
    context.suggest_resuming(". It then asks for a new approval" if granted else ". The model is then told")
    for use in uses:
        context.add_detail(f"{_use(use)} has not run.", *_decisions(use))
    for use in granted:
        revoke = command_line("approvals revoke", use.approval_id or "", options=ACTOR_AND_REASON)
        context.add_step("If it is no longer wanted, close the approval.", revoke)


def other_decisions(context: ExplanationContext) -> None:
    """Adds the denials and expiries that a worse reason hides."""
    hidden = {ToolStatus.REFUSED: Reason.WRITE_DENIED, ToolStatus.APPROVAL_EXPIRED: Reason.APPROVAL_EXPIRED}
    statuses = {str(status) for status, reason in hidden.items() if reason != context.run.reason}
    uses = {use.approval_id: use for use in context.run.tools if use.status in statuses and use.approval_decisions}
    for use in context.first_few(list(uses.values())):
        context.add_detail(f"{_use(use)} did not run under the approval {use.approval_id}.", *_decisions(use))


def suggest_settling(context: ExplanationContext, operation: str) -> None:
    """Adds the steps that settle an operation. An attempt that may still land cannot be settled as absent."""
    uses = [use for use in context.run.tools if use.operation_id == operation]
    context.add_step(
        "See its attempts, then look it up in the system of record.", command_line("operations show", operation)
    )
    context.add_step(
        "If it is there, say so.", command_line("operations settle", operation, "done", options=ACTOR_AND_REASON)
    )
    statuses = {use.status for use in uses}
    until = next((use.settles_at for use in reversed(uses) if use.settles_at), None)
    is_in_doubt = operation in context.run.operations_in_doubt
    if is_in_doubt and until and until > context.now:
        context.suggest_looking_again(f"If it is not, it may still land until {when(until)}. Look again after that.")
    elif ToolStatus.RUNNING in statuses:
        context.suggest_looking_again("If it is not, its sender may still be at work. Look again once that has ended.")
    elif is_in_doubt and until is None:
        context.add_step(
            "If it is not, settle it as absent once the time that its attempts show for landing has passed."
        )
    else:
        then = "" if context.run.cancelled else " The next call then sends it again."
        context.add_step(
            f"If it is not, say that.{then}",
            command_line("operations settle", operation, "absent", options=ACTOR_AND_REASON),
        )


def unsettled(status: str, outcome: str) -> Callable[[ExplanationContext], None]:
    def explainer(context: ExplanationContext) -> None:
        for use in context.uses(status):
            effect = f"Its id there is {use.external_id}." if use.external_id else None
            context.add_detail(
                f"{_use(use)} began at {when(use.started_at)}, and {outcome}.", effect, error_of(use.error)
            )
            suggest_settling(context, use.operation_id or "")
        # Only an operator settles a provider's write: a resume would be refused, or send it again.
        if any(use.standing and use.status == status and use.tool != "hosted_request" for use in context.run.tools):
            context.suggest_resuming()

    return explainer


def effect_duplicated(context: ExplanationContext) -> None:
    for operation, ids in context.first_few(list(context.run.operations_duplicated.items())):
        context.add_detail(f"The operation {operation} had the effects {', '.join(ids)}.")
        context.add_step("See its attempts, and undo all effects but one.", command_line("operations show", operation))
        kept = f'--external-id "$KEPT" {ACTOR_AND_REASON}'
        context.add_step(
            "Then say which one you kept.", command_line("operations settle", operation, "done", options=kept)
        )


def tool_running(context: ExplanationContext) -> None:
    for use in context.uses(ToolStatus.RUNNING):
        context.add_detail(f"{_use(use)} began at {when(use.started_at)}, and has not ended.")
    context.suggest_looking_again("Look again once it has.")


def not_resumed(context: ExplanationContext) -> None:
    entry = next(each for each in reversed(context.run.entries) if each.standing)
    context.add_detail(
        f"The workflow {entry.workflow} left at {when(entry.closed_at or context.run.updated_at)} to wait."
    )
    for use in context.run.tools[-1:]:
        context.add_detail(f"{_use(use)} now stands as {use.status}.", _settlement(use))
        if use.status == ToolStatus.SUCCEEDED and use.result is None and _settlement(use):
            context.add_detail(
                "It has no result. Without a reconcile, calling it again raises ToolError with already_done."
            )
            context.suggest_accepting()
    context.suggest_resuming()
    context.suggest_accepting()


def unsuccessful_write(status: str, outcome: str) -> Callable[[ExplanationContext], None]:
    def explainer(context: ExplanationContext) -> None:
        for use in context.uses(status):
            decision = use.decisions[-1] if use.decisions and use.decisions[-1].answer == "denied" else None
            rules = f", by {', '.join(decision.rules)}" if decision and decision.rules else ""
            is_denied = use.status == ToolStatus.REFUSED and use.approval_state == "denied"
            context.add_detail(
                f"{_use(use)} {outcome} at {when(use.ended_at or use.started_at)}.",
                f"The policy {decision.policy_version} denied it{rules}." if decision else None,
                *(_decisions(use) if is_denied else ()),
                None if is_denied else error_of(use.error),  # It would still ask for the grant.
                _settlement(use),
            )
            if use.error and use.error.code == "sent_before":
                context.add_step("See whether the equal request is in doubt.", command_line("operations"))
                context.add_step("If this one is new work, send it with the header Runfold-Operation.")
        context.add_step("See its arguments, decisions and receipts.", command_line("show", context.run.run_id))
        context.suggest_accepting()

    return explainer
