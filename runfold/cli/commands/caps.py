"""`runfold caps`."""

from typing import TYPE_CHECKING, Annotated, Final

import typer

from runfold.cli import options
from runfold.cli.context import login_name, open_reader, open_runtime, refuse_in_playback
from runfold.cli.output import terminal
from runfold.cli.output.layout import Column, table
from runfold.cli.output.terminal import Line

if TYPE_CHECKING:
    from runfold.ops.caps import TenantCapView

app = typer.Typer(name="caps", help="See and change the spend caps on tenants' days.", no_args_is_help=True)

_COLUMNS: Final = (
    Column("TENANT"),
    Column("CAP", numeric=True),
    Column("TODAY", numeric=True),
    Column("FROM"),
    Column("SET BY", optional=True),
)

Tenant = Annotated[str | None, typer.Option(callback=options.name, metavar="NAME", help="This tenant.")]
Default = Annotated[bool, typer.Option("--default", help="Each tenant that has no value of its own.")]
NoTenant = Annotated[bool, typer.Option("--no-tenant", help="The runs that have no tenant, together.")]
Actor = Annotated[
    str | None, typer.Option(callback=options.name, metavar="NAME", help="Who changes it. By default, your login name.")
]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the log.")]


@app.command("list")
def list_caps(tenant: Tenant = None, as_json: options.Json = False) -> None:
    """List tenants' daily caps, and what is counted for today in UTC."""
    from runfold.ops import caps

    with open_reader() as reader:
        runtime = reader.runtime(needs_log=True)
        found, default = caps.tenant_caps(runtime, tenant), runtime.spend.tenant_caps.default()
    if as_json:
        terminal.print_json({"default_usd": default.usd, "tenants": [each.model_dump(mode="json") for each in found]})
    else:
        table(
            _COLUMNS, [["(default)", _amount(default.usd), "", default.source, default.actor or ""], *map(_row, found)]
        )


@app.command("set")
def set_cap(
    dollars: Annotated[str, typer.Argument(help="US dollars for a day in UTC, or `none` for no cap.")],
    tenant: Tenant = None,
    default: Default = False,
    no_tenant: NoTenant = False,
    actor: Actor = None,
    reason: Reason = None,
) -> None:
    """Set a daily cap. It holds in every process within a few seconds, for today too."""
    _change(dollars, tenant, default, no_tenant, actor, reason)


@app.command()
def clear(
    tenant: Tenant = None,
    default: Default = False,
    no_tenant: NoTenant = False,
    actor: Actor = None,
    reason: Reason = None,
) -> None:
    """Remove a tenant's own value, so that the default holds, or the default, so that the setting does."""
    _change(None, tenant, default, no_tenant, actor, reason)


def _change(
    dollars: str | None, tenant: str | None, default: bool, no_tenant: bool, actor: str | None, reason: str | None
) -> None:
    from runfold.ops import caps

    if (tenant is not None) + default + no_tenant != 1:
        raise typer.BadParameter("Give one of --tenant, --default and --no-tenant.")
    refuse_in_playback("changed")
    with open_runtime() as runtime:
        if default:
            caps.set_default(runtime, dollars, actor=actor or login_name(), reason=reason)
        elif dollars is None:
            caps.clear_cap(runtime, tenant, actor=actor or login_name(), reason=reason)
        else:
            caps.set_cap(runtime, tenant, dollars, actor=actor or login_name(), reason=reason)
        cap = runtime.spend.tenant_caps.default() if default else runtime.spend.tenant_caps.of(tenant)
        whose = "default daily cap" if default else f"daily cap of {tenant or 'runs without a tenant'}"
        terminal.say(f"The {whose} is {_amount(cap.usd)}, in the ledger at {runtime.database}.")


def _amount(usd: float | None) -> str:
    from runfold.schemas.terms import dollars

    return "none" if usd is None else dollars(usd)


def _row(view: "TenantCapView") -> list[Line]:
    counted = "" if view.counted_usd is None else _amount(view.counted_usd)
    return [view.tenant or "(no tenant)", _amount(view.cap_usd), counted, view.source, view.actor or ""]
