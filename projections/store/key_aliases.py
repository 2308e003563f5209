"""The aliases by which code with other parameters finds an operation: see `runfold.workflows.arguments`.

They are hashes, and are rows of `former_ids`. An operation has several, so a row's id is the operation's and the alias.
"""

from collections.abc import Collection
from typing import Final

import sqlalchemy as sa

from runfold.projections.store.authority_tables import former_ids
from runfold.projections.store.database import Database, storable

_PREFIX: Final = "alias "


def file_aliases(
    database: Database, db: sa.Connection, operation_id: str, tool: str, aliases: Collection[str] | None
) -> None:
    rows = [
        storable({"operation_id": operation_id + alias, "tool": tool, "current_id": _PREFIX + alias})
        for alias in sorted(aliases or ())
    ]
    if rows:
        db.execute(database.insert(former_ids).on_conflict_do_nothing(), rows)


def is_filed(db: sa.Connection, alias: str) -> bool:
    return db.scalar(sa.select(former_ids.c.tool).filter_by(current_id=_PREFIX + alias).limit(1)) is not None


def operations_under(db: sa.Connection, aliases: Collection[str]) -> set[str]:
    if not aliases:
        return set()
    query = sa.select(*former_ids.c["operation_id", "current_id"])
    rows = db.execute(query.where(former_ids.c.current_id.in_([_PREFIX + alias for alias in aliases])))
    return {both.removesuffix(filed.removeprefix(_PREFIX)) for both, filed in rows}


def aliases_of(db: sa.Connection, operation_id: str) -> list[str]:
    both = former_ids.c.operation_id  # An alias is hexadecimal, so this range holds in any collation.
    query = sa.select(former_ids.c.current_id).where(both > operation_id, both < operation_id + "g")
    return [each.removeprefix(_PREFIX) for each in db.scalars(query.where(former_ids.c.current_id.startswith(_PREFIX)))]
