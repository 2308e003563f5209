"""Reads a session: its runs in order, and their totals. Equal ids in two tenants are two sessions."""

from datetime import datetime
from typing import Any, Final

import sqlalchemy as sa
from pydantic import ConfigDict

from runfold.ops.errors import NotFoundError
from runfold.ops.tenancy import without_other_tenants
from runfold.projections.store import tables
from runfold.projections.views.models import RunSummary
from runfold.projections.views.pagination import Page, cursor_at, place_of
from runfold.projections.views.queries import rows_of
from runfold.runtime.runtime import Runtime
from runfold.schemas.errors import UsageError
from runfold.schemas.names import checked_name

_RUN: Final = tables.runs.c
_NAMED_TENANTS: Final = 10
_MAX_USERS: Final = 100


class SessionView(Page[RunSummary]):
    """A page of a session's runs, the earliest to start first. The other fields are of the whole session.

    A child is a run of its parent's session, and no run's figures include its children's, so each counts once.
    """

    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    tenant: str | None
    users: list[str]
    """The users of its runs, up to 100."""
    started_at: datetime
    updated_at: datetime
    ended_at: datetime | None
    """When the work of its runs ended, which no verdict or score moves. Null while one has not ended."""
    run_count: int
    call_count: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    """The sum of what could be priced. Null if nothing could."""
    unpriced_calls: int
    """Calls that `cost_usd` lacks, wholly or in part."""


def read_session(
    runtime: Runtime, session: str, *, tenant: str | None, cursor: str | None, limit: int, visible_to: str | None = None
) -> SessionView:
    """Returns a session, or raises NotFoundError.

    Without a tenant it is the session that has none, or else that of the only tenant with this id.
    """
    session = checked_name("session", session)
    with runtime.database.reading() as connection:
        tenant = visible_to or tenant or _only_tenant(connection, session)
        own = _of_session(session, tenant)
        (totals,) = rows_of(connection, _totals().where(*own))
        if not totals["run_count"]:
            raise _no_such_session(session)
        users = sa.select(_RUN.user_id).where(*own, (_RUN.user_id + "").is_not(None)).distinct()
        totals["users"] = connection.scalars(users.order_by(_RUN.user_id).limit(_MAX_USERS)).all()
        query = sa.select(tables.runs).where(*own).order_by(_RUN.started_at, _RUN.run_id).limit(limit + 1)
        if cursor is not None:
            query = query.where(sa.tuple_(_RUN.started_at, _RUN.run_id) > place_of(cursor))
        rows = rows_of(connection, query)
    items = without_other_tenants(runtime, visible_to, [RunSummary.model_validate(row) for row in rows[:limit]])
    if (usd := totals["cost_usd"]) is not None:  # A zero beside an unknown is not shown.
        totals["cost_usd"] = round(usd, 12) if usd or not totals["unpriced_calls"] else None
    after = cursor_at(items[-1].started_at, items[-1].run_id) if len(rows) > limit else None
    return SessionView(id=session, tenant=tenant, items=items, next=after, **totals)


def run_ids_of(runtime: Runtime, session: str, *, tenant: str | None) -> list[str]:
    """Returns the ids of all the runs that `read_session` lists, or raises NotFoundError."""
    with runtime.database.reading() as connection:
        own = _of_session(checked_name("session", session), tenant or _only_tenant(connection, session))
        run_ids = connection.scalars(sa.select(_RUN.run_id).where(*own).order_by(_RUN.started_at, _RUN.run_id)).all()
    if not run_ids:
        raise _no_such_session(session)
    return list(run_ids)


def _of_session(session: str, tenant: str | None) -> tuple[sa.ColumnElement[bool], ...]:
    # The `+ ""` keeps SQLite on the session's index, which is the narrow one.
    return _RUN.session_id == session, (_RUN.tenant + "").is_not_distinct_from(tenant)


def _no_such_session(session: str) -> NotFoundError:
    return NotFoundError(f"There is no session {session!r}, or it has not been folded yet.")


def _totals() -> sa.Select[*tuple[Any, ...]]:
    counts = ("call_count", "input_tokens", "output_tokens", "unpriced_calls")
    return sa.select(
        sa.func.count().label("run_count"),
        sa.func.min(_RUN.started_at).label("started_at"),
        sa.func.max(_RUN.updated_at).label("updated_at"),
        sa.case((sa.func.count(_RUN.ended_at) == sa.func.count(), sa.func.max(_RUN.ended_at))).label("ended_at"),
        sa.func.sum(_RUN.cost_usd).label("cost_usd"),
        *(sa.func.sum(_RUN[name]).label(name) for name in counts),
    )


def _only_tenant(connection: sa.Connection, session: str) -> str | None:
    tenants = set(connection.scalars(sa.select(_RUN.tenant + "").where(_RUN.session_id == session).distinct()))
    if None in tenants or not tenants:
        return None
    if len(tenants) > 1:
        some = ", ".join(map(repr, sorted(tenants)[:_NAMED_TENANTS]))
        raise UsageError(f"{len(tenants):,} tenants have a session {session!r}, such as {some}. Name the tenant.")
    return str(tenants.pop())
