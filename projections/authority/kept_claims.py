"""The claims of forgotten runs, as their markers keep them. No database restores those from the runs' events."""

from collections.abc import Collection, Iterable, Iterator
from typing import Final

import msgspec
import sqlalchemy as sa

from runfold.projections.authority.merge import FINAL_STATES, UNLOGGED
from runfold.projections.store.authority_erasure import masked_ids
from runfold.projections.store.authority_tables import attempts, operations, watchers
from runfold.projections.store.database import Database, storable
from runfold.projections.store.key_aliases import aliases_of, file_aliases
from runfold.projections.store.removal import in_chunks
from runfold.schemas import Receipt

_LANDED: Final = (*FINAL_STATES, "unconfirmed")


class KeptClaim(msgspec.Struct, array_like=True):
    """An operation that had an effect or may have had one. It holds no content."""

    id: str
    tenant: str | None
    tool: str
    state: str
    attempt: int
    digest: str
    deadline: int
    settles_at: int
    updated_at: int
    duplicates: str | None
    run_id: str
    """The run of its latest attempt. `version` is that attempt's too."""
    version: str
    short_digests: str | None = None
    aliases: list[str] | None = None


def claims_of(connection: sa.Connection, run_ids: Collection[str]) -> Iterator[KeptClaim]:
    is_latest = (attempts.c.operation_id == operations.c.id) & (attempts.c.number == operations.c.attempt)
    names = [name for name in KeptClaim.__struct_fields__ if name != "aliases"]
    columns = [(operations if name in operations.c else attempts).c[name] for name in names]
    query = sa.select(*columns).join_from(operations, attempts, is_latest).where(operations.c.state != "absent")
    seen: set[str] = set()
    for some in in_chunks(run_ids):
        met = sa.select(watchers.c.subject_id).where(watchers.c.run_id.in_(some))
        for row in connection.execute(query.where(operations.c.id.in_(met))).all():
            if (claim := msgspec.convert(tuple(row), KeptClaim)).id not in seen:
                seen.add(claim.id)
                claim.state = claim.state if claim.state in _LANDED else "in_doubt"
                claim.duplicates = claim.duplicates and masked_ids(claim.id, claim.duplicates)
                claim.aliases = aliases_of(connection, claim.id) or None
                yield claim


def restore_claims(database: Database, connection: sa.Connection, claims: Iterable[KeptClaim]) -> None:
    """Writes the claims of which the tables know less, as when they are new or from an earlier copy."""
    for claim in claims:
        row = storable(msgspec.structs.asdict(claim))
        run_id, version = row.pop("run_id"), row.pop("version")
        file_aliases(database, connection, claim.id, claim.tool, row.pop("aliases"))
        is_older = operations.c.attempt < claim.attempt
        if claim.state in FINAL_STATES:
            is_older |= operations.c.state.not_in(FINAL_STATES)
        put = database.insert(operations).values(row)
        put = put.on_conflict_do_update(index_elements=["id"], set_=row, where=is_older)
        if connection.execute(put.returning(operations.c.id)).first() is None:
            continue
        receipt = {"receipt": Receipt.SUCCEEDED if claim.state in _LANDED else Receipt.IN_DOUBT, "source": "earlier"}
        receipt["settled_at"] = row["updated_at"]
        attempt = {"operation_id": row["id"], "number": claim.attempt, "run_id": run_id, "digest": row["digest"]}
        attempt |= {"version": version, "policy_version": UNLOGGED, "amount": 0, "claimed_at": claim.updated_at}
        put = database.insert(attempts).values(attempt | receipt)
        connection.execute(put.on_conflict_do_update(index_elements=["operation_id", "number"], set_=receipt))
        watcher = {"subject_id": row["id"], "run_id": run_id}
        connection.execute(database.insert(watchers).on_conflict_do_nothing(), watcher)
