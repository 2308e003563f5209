"""Approvals, and operations in doubt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Final, Literal

import sqlalchemy as sa
from fastapi import APIRouter, Query, Response
from pydantic import Field

from runfold.core import Core
from runfold.producers.gateway.refusals import Refusal
from runfold.projections.authority_tables import approvals, operations, watchers
from runfold.projections.paging import Page, cursor_at, place_of
from runfold.projections.views import moment
from runfold.server.access import Caller
from runfold.server.api.asking import Cursor, Limit, Name, Operating, Reasoned, Tenant, TheLedger, json_of
from runfold.workflows.authority import Phase
from runfold.workflows.operating import DEFAULT_GRANT_S, MAX_GRANT_S, ApprovalView, OperationView

router: Final = APIRouter(tags=["Approvals and operations"])

Everything = Annotated[bool, Query(alias="all", description="Those that need nobody too, the latest first.")]
MetBy = Annotated[Name | None, Query(description="Only those that this run has met.")]


@dataclass(frozen=True)
class Queue:
    noun: str
    table: sa.Table
    time: sa.Column[int]
    waits: Callable[[int], sa.ColumnElement[bool]]
    """Which rows need a person, at this time."""

    def _of(self, tenant: str | None) -> sa.ColumnElement[bool]:
        return sa.true() if tenant is None else self.table.c.tenant == tenant

    def size(self, core: Core, tenant: str | None) -> int:
        with core.office.authority.transaction() as (db, now):
            counted = sa.select(sa.func.count()).select_from(self.table).where(self.waits(now), self._of(tenant))
            return db.execute(counted).scalar_one()

    def page(
        self, core: Core, tenant: str | None, run_id: str | None, everything: bool, cursor: str | None, limit: int
    ) -> tuple[list[str], str | None]:
        """Ids, and the next cursor."""
        order = self.time, self.table.c.id
        query = sa.select(*order).where(self._of(tenant)).limit(limit + 1)
        if run_id is not None:
            query = query.where(self.table.c.id.in_(sa.select(watchers.c.subject_id).filter_by(run_id=run_id)))
        if cursor is not None:
            at, id = place_of(cursor)
            place = (at - moment(0)) // at.resolution, id
            query = query.where(sa.tuple_(*order) < place if everything else sa.tuple_(*order) > place)
        with core.office.authority.transaction() as (db, now):
            latest_first = query.order_by(*(column.desc() for column in order))
            rows = db.execute(latest_first if everything else query.where(self.waits(now)).order_by(*order)).all()
        more = cursor_at(moment(rows[limit - 1][0]), rows[limit - 1][1]) if len(rows) > limit else None
        return [row.id for row in rows[:limit]], more

    def check_visible(self, core: Core, caller: Caller, id: str) -> None:
        """Another tenant's looks like none."""
        with core.database.transaction() as db:
            if not db.scalar(sa.select(self.table.c.id).where(self.table.c.id == id, self._of(caller.tenant))):
                raise Refusal(404, "not_found", f"There is no {self.noun} {id!r}.")


def _is_unsettled(now: int) -> sa.ColumnElement[bool]:
    is_overdue = (operations.c.state == Phase.RUNNING) & (operations.c.deadline <= now)
    return operations.c.state.in_([Phase.IN_DOUBT, Phase.UNCONFIRMED]) | is_overdue


APPROVALS: Final = Queue("approval", approvals, approvals.c.opened_at, lambda now: approvals.c.state == "open")
OPERATIONS: Final = Queue("operation", operations, operations.c.updated_at, _is_unsettled)


class Denial(Reasoned):
    id: Name


class Grant(Denial):
    expires_in: float = Field(DEFAULT_GRANT_S, gt=0, le=MAX_GRANT_S)
    """Seconds."""


class Settlement(Reasoned):
    id: Name
    outcome: Literal["done", "absent"]
    """What the system of record shows. After absent, the next call sends it again."""
    external_id: Name | None = None
    attempt: int | None = Field(None, ge=1, le=2**31)
    """The number of the attempt that was looked up. If there has been another since, nothing is settled."""


@router.get("/approvals", response_model=Page[ApprovalView])
def list_approvals(
    tenant: Tenant,
    ledger: TheLedger,
    run_id: MetBy = None,
    everything: Everything = False,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    """Open approvals, the oldest first."""
    ids, more = APPROVALS.page(ledger._core, tenant, run_id, everything, cursor, limit)
    return json_of(Page[ApprovalView](items=[ledger.approvals.get(id) for id in ids], next=more))


@router.post("/approvals/grant", response_model=ApprovalView)
def grant(given: Grant, caller: Operating, ledger: TheLedger) -> Response:
    """Allows one effect, with exactly these arguments. It runs nothing, and whoever asked cannot grant."""
    APPROVALS.check_visible(ledger._core, caller, given.id)
    granted = ledger.approvals.grant(given.id, actor=caller.name, reason=given.reason, expires_in=given.expires_in)
    return json_of(granted)


@router.post("/approvals/deny", response_model=ApprovalView)
def deny(given: Denial, caller: Operating, ledger: TheLedger) -> Response:
    """Refuses it, or takes back a grant that has not been spent."""
    APPROVALS.check_visible(ledger._core, caller, given.id)
    return json_of(ledger.approvals.deny(given.id, actor=caller.name, reason=given.reason))


@router.get("/operations", response_model=Page[OperationView])
def list_operations(
    tenant: Tenant,
    ledger: TheLedger,
    run_id: MetBy = None,
    everything: Everything = False,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    """Writes that are in doubt or unconfirmed, the oldest first."""
    ids, more = OPERATIONS.page(ledger._core, tenant, run_id, everything, cursor, limit)
    return json_of(Page[OperationView](items=[ledger.operations.get(id) for id in ids], next=more))


@router.post("/operations/settle", response_model=OperationView)
def settle(given: Settlement, caller: Operating, ledger: TheLedger) -> Response:
    """Says what became of a write. It sends nothing."""
    OPERATIONS.check_visible(ledger._core, caller, given.id)
    settled = ledger.operations.settle(
        given.id,
        given.outcome,
        actor=caller.name,
        reason=given.reason,
        external_id=given.external_id,
        attempt=given.attempt,
    )
    return json_of(settled)
