"""Shows and changes the spend caps on tenants' days."""

from datetime import UTC, date, datetime, time

import sqlalchemy as sa

from runfold.projections.store.spend import NANO, day_scope
from runfold.projections.store.tables import calls
from runfold.projections.views.models import View
from runfold.runtime.runtime import Runtime
from runfold.runtime.spend.tenant_caps import DEFAULT, NO_CAP, key_of
from runfold.schemas.terms import checked_cap


class TenantCapView(View):
    tenant: str | None
    """None for the runs that have no tenant."""
    day: date
    cap_usd: float | None
    counted_usd: float | None
    """With the estimates of calls that have reported no usage. None if nothing was counted."""
    source: str
    """`own`, `default`, or `setting` for this process's RUNFOLD_TENANT_DAILY_CAP."""
    actor: str | None


def tenant_cap(runtime: Runtime, tenant: str | None) -> TenantCapView:
    today, cap = datetime.now(UTC).date(), runtime.spend.tenant_caps.of(tenant)
    spent = runtime.spend.totals.spent(day_scope(tenant, today))
    counted = None if spent is None else spent / NANO
    return TenantCapView(
        tenant=tenant, day=today, cap_usd=cap.usd, counted_usd=counted, source=cap.source, actor=cap.actor
    )


def tenant_caps(runtime: Runtime, only: str | None = None) -> list[TenantCapView]:
    """Returns the tenants that have a value of their own, or whose folded calls of today were counted."""
    runtime.controls.sync()
    if only is not None:
        return [tenant_cap(runtime, only)]
    tenants = {None, *runtime.spend.tenant_caps.tenants(), *_active_today(runtime)}
    views = (tenant_cap(runtime, each) for each in sorted(tenants, key=lambda tenant: tenant or ""))
    return [each for each in views if each.source == "own" or each.counted_usd is not None]


def set_cap(runtime: Runtime, tenant: str | None, usd: float | str, *, actor: str, reason: str | None = None) -> None:
    """Sets a tenant's daily cap, or that of the runs without a tenant. `none` exempts it from the default."""
    _change(runtime, key_of(tenant), usd, [tenant], actor, reason)


def clear_cap(runtime: Runtime, tenant: str | None, *, actor: str, reason: str | None = None) -> None:
    _change(runtime, key_of(tenant), None, [tenant], actor, reason)


def set_default(runtime: Runtime, usd: float | str | None, *, actor: str, reason: str | None = None) -> None:
    """Sets the cap of every tenant that has no value of its own. With None, each process's setting holds again."""
    _change(runtime, DEFAULT, usd, _active_today(runtime), actor, reason)


def _change(
    runtime: Runtime,
    key: tuple[str, str],
    usd: float | str | None,
    tenants: list[str | None],
    actor: str,
    reason: str | None,
) -> None:
    value = usd if usd is None else NO_CAP if usd == NO_CAP else repr(checked_cap("A cap", usd))
    runtime.refresh()
    runtime.controls.sync()
    for tenant in tenants if value != NO_CAP else ():
        runtime.spend.totals.include_folded(tenant, datetime.now(UTC).date())
    if value is None:
        runtime.controls.clear(*key, actor=actor, reason=reason)
    else:
        runtime.controls.set(*key, value, actor=actor, reason=reason)


def _active_today(runtime: Runtime) -> list[str | None]:
    runtime.refresh()
    since = datetime.combine(datetime.now(UTC).date(), time(), UTC)
    with runtime.database.reading() as connection:
        return list(connection.scalars(sa.select(calls.c.tenant).where(calls.c.started_at >= since).distinct()))
