"""`runfold approvals`."""

from typing import TYPE_CHECKING, Annotated, Final

import typer

from runfold.cli import options
from runfold.cli.context import open_reader
from runfold.cli.output import phrases, terminal
from runfold.cli.output.layout import Column, field, table
from runfold.cli.output.phrases import listed
from runfold.cli.output.terminal import Line
from runfold.util.durations import seconds_in

if TYPE_CHECKING:
    from runfold.workflows.authority.approvals import ApprovalView

app = typer.Typer(name="approvals", help="List, grant, deny and revoke what tools wait for.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="APPROVAL", callback=options.name, help="Its id, from `approvals list`.")]
Actor = Annotated[str, typer.Option(callback=options.name, metavar="NAME", help="Who decides. It is recorded.")]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Why. It is recorded.")]

_COLUMNS: Final = (
    Column("APPROVAL"),
    Column("STATE"),
    Column("AGE", numeric=True),
    Column("TENANT"),
    Column("PRINCIPAL", optional=True),
    Column("RUN", optional=True),
    Column("CALL"),
)


@app.command("list")
def list_approvals(
    everything: Annotated[bool, typer.Option("--all", help="Decided ones too, the latest first.")] = False,
    tenant: options.OnlyTenant = None,
    limit: options.Limit = 50,
    as_json: options.Json = False,
) -> None:
    """List open approvals and expired grants, the oldest first."""
    with open_reader() as reader:
        found = reader.approvals().list(only_open=not everything, tenant=tenant, limit=limit + 1)
    if as_json:
        terminal.print_json([each.model_dump(mode="json") for each in found[:limit]])
    elif found:
        table(_COLUMNS, map(_row, found[:limit]), prose_width=36)
    if not found:
        terminal.note(f"There is no {'' if everything else 'open '}approval{f' for {tenant!r}' if tenant else ''}.")
    elif len(found) > limit:
        terminal.note_more(limit)


@app.command()
def show(approval_id: Id, as_json: options.Json = False) -> None:
    """Show exactly what an approval allows."""
    with open_reader() as reader:
        _print(reader.approvals().get(approval_id), as_json)


@app.command()
def grant(
    approval_id: Id,
    actor: Actor,
    reason: Reason = None,
    expires_in: Annotated[str, typer.Option(metavar="TIME", help="How long it lasts, as 90s, 15m, 8h or 2d.")] = "1h",
    as_json: options.Json = False,
) -> None:
    """Allow one effect, with exactly these arguments. This runs nothing."""
    if (seconds := seconds_in(expires_in)) is None:
        raise typer.BadParameter(
            f"{expires_in!r} is not a time such as 90s, 15m, 8h or 2d.", param_hint="'--expires-in'"
        )
    with open_reader() as reader:
        granted = reader.approvals(acts=True).grant(approval_id, actor=actor, reason=reason, expires_in=seconds)
    _print(granted, as_json)
    if granted.state == "granted":
        terminal.note(
            f"Nothing has run yet. The run {granted.run_id} goes on when its handler or the application resumes it."
        )


@app.command()
def deny(approval_id: Id, actor: Actor, reason: Reason = None, as_json: options.Json = False) -> None:
    """Refuse an open approval. The model is told the reason, and not the actor."""
    with open_reader() as reader:
        _print(reader.approvals(acts=True).deny(approval_id, actor=actor, reason=reason), as_json)


@app.command()
def revoke(approval_id: Id, actor: Actor, reason: Reason = None, as_json: options.Json = False) -> None:
    """Take back a grant that has not been spent, or close one that has expired."""
    with open_reader() as reader:
        _print(reader.approvals(acts=True).revoke(approval_id, actor=actor, reason=reason), as_json)


def _arguments(approval: "ApprovalView") -> str:
    if approval.arguments is None:
        return "(the arguments were not recorded)"
    return listed(phrases.as_json(approval.arguments), approval.redacted and "(redacted)", between=" ")


def _row(approval: "ApprovalView") -> list[Line]:
    return [
        approval.id,
        phrases.state(approval.state),
        phrases.age(approval.opened_at),
        approval.tenant or "",
        approval.principal or "",
        approval.run_id,
        listed(approval.earlier_denials and "(denied before)", approval.tool, _arguments(approval), between=" "),
    ]


def _print(approval: "ApprovalView", as_json: bool) -> None:
    if as_json:
        terminal.print_json(approval.model_dump(mode="json"))
        return
    terminal.say((f"Approval {approval.id}", "bold"))
    field("state", phrases.state(approval.state))
    field("tool", f"{approval.tool}, version {approval.version}")
    field("arguments", _arguments(approval))
    field("digest", approval.digest)
    field("tenant", approval.tenant)
    field("principal", listed(*approval.asked_by))
    field("operation", approval.operation_id)
    field("asked", f"{phrases.timestamp(approval.opened_at)} in the run {approval.run_id}")
    for denial in approval.earlier_denials:
        field("earlier", f"{denial.approval_id} {phrases.approval_decision(denial)}")
    if approval.revoked_grant:
        field("revoked", phrases.approval_decision(approval.revoked_grant))
    if approval.decided_at:
        field("decided", f"{phrases.timestamp(approval.decided_at)} by {approval.actor}")
    field("reason", approval.reason)
    if approval.expires_at:
        field("expired" if approval.state == "expired" else "expires", phrases.timestamp(approval.expires_at))
