"""Takes the content of forgotten runs out of the authority tables. Claims stay, so that no effect happens twice."""

import json
import re
import time
from collections.abc import Callable, Collection
from typing import Any, Final

import sqlalchemy as sa

from runfold.projections.store.authority_tables import (
    FORGETTER,
    approvals,
    askers,
    attempts,
    operations,
    settlements,
    watchers,
)
from runfold.projections.store.database import among
from runfold.projections.store.removal_tables import forgotten
from runfold.schemas.terms import masked_id

_STAND_IN: Final = re.compile(r"attempt \d+")


def erase_forgotten_content(connection: sa.Connection, run_ids: Collection[str]) -> None:
    """Erases the content of those of these runs that are forgotten.

    Call it after writing what the log says of runs, because Kafka keeps the events of forgotten ones.
    """
    named = sa.select(forgotten.c.run_id).where(among(connection, forgotten.c.run_id, run_ids))
    if gone := connection.scalars(named).all():
        erase_content(connection, gone, time.time_ns() // 1000)


def erase_content(connection: sa.Connection, run_ids: Collection[str], now: int) -> None:
    """Erases these runs' arguments, results, reasons and principals. What another run still waits for stays whole."""
    gone = sa.select(forgotten.c.run_id)
    met = sa.select(watchers.c.subject_id).where(watchers.c.run_id.in_(run_ids))
    awaited = sa.select(watchers.c.subject_id).where(watchers.c.run_id.not_in(gone))

    is_settled = operations.c.state.in_(["confirmed", "absent"])
    is_free = is_settled | ~awaited.where(watchers.c.subject_id == operations.c.id).exists()
    blank = operations.update().where(operations.c.id.in_(met), is_free)
    connection.execute(blank.values(key=None, arguments=None, seal=None, result=None))
    free = sa.select(operations.c.id).where(operations.c.id.in_(met), is_free)
    for owner in (operations.c.id, attempts.c.operation_id, settlements.c.operation_id):
        _mask(connection, owner, free, owner.table.c.external_id, masked_id)
    for owner in (operations.c.id, settlements.c.operation_id):
        _mask(connection, owner, free, owner.table.c.duplicates, masked_ids)
    connection.execute(
        attempts.update().where(attempts.c.operation_id.in_(met), attempts.c.run_id.in_(gone)).values(principal=None)
    )
    connection.execute(settlements.update().where(settlements.c.operation_id.in_(met)).values(reason=None))

    is_live = approvals.c.state.in_(["open", "granted", "expired"])
    is_free = ~is_live | ~awaited.where(watchers.c.subject_id == approvals.c.id).exists()
    theirs = approvals.update().where(approvals.c.id.in_(met), is_free)
    # Nobody should be asked to grant what they can no longer read.
    connection.execute(theirs.where(is_live).values(state="denied", actor=FORGETTER, decided_at=now))
    connection.execute(theirs.values(arguments=None, seal=None, reason=None, grant_reason=None))
    connection.execute(askers.delete().where(askers.c.run_id.in_(run_ids)))
    connection.execute(theirs.where(approvals.c.run_id.in_(gone)).values(principal=None))


def _mask(
    connection: sa.Connection,
    owner: sa.Column[str],
    operation_ids: sa.Select[Any],
    column: sa.Column[str],
    mask: Callable[[str, str], str],
) -> None:
    """Replaces ids with digests, which can still be compared to find a second effect."""
    rows = connection.execute(sa.select(owner, column).where(owner.in_(operation_ids), column.is_not(None))).all()
    changes = [{"whose": whose, "old": old, "new": new} for whose, old in rows if (new := mask(whose, old)) != old]
    if changes:
        these = owner.table.update().where(owner == sa.bindparam("whose"), column == sa.bindparam("old"))
        connection.execute(these.values({column: sa.bindparam("new")}), changes)


def masked_ids(operation_id: str, duplicates: str) -> str:
    """Masks the ids in a JSON list. An effect that has no id goes by its attempt, which reveals nothing."""
    names = json.loads(duplicates)
    return json.dumps(sorted({name if _STAND_IN.fullmatch(name) else masked_id(operation_id, name) for name in names}))
