"""A run's terms, as its folded events state them."""

from collections.abc import Iterable
from datetime import datetime
from typing import Final, NamedTuple

import sqlalchemy as sa

from runfold.projections.fold.facts import StreamFacts
from runfold.projections.store.database import Database, storable
from runfold.projections.store.recent_facts import facts_since
from runfold.projections.store.removal_tables import forgotten
from runfold.projections.store.spend import NANO, run_scope
from runfold.projections.store.spend_tables import totals
from runfold.projections.store.tables import runs
from runfold.schemas import Terms
from runfold.schemas.terms import strictest, terms_of

_REMEMBERED: Final = 10_000
_RUN: Final[sa.Executable] = sa.union_all(
    sa.select(
        *runs.c["workflow", "tenant", "consequential", "started_at", "session_id", "user_id"],
        sa.false().label("is_forgotten"),
        sa.cast(sa.null(), sa.BigInteger).label("cap"),
    ).filter_by(run_id=sa.bindparam("run_id")),
    sa.select(sa.null(), sa.null(), sa.false(), sa.null(), sa.null(), sa.null(), sa.true(), sa.null()).where(
        forgotten.c.run_id == sa.bindparam("run_id")
    ),
    sa.select(sa.null(), sa.null(), sa.false(), sa.null(), sa.null(), sa.null(), sa.false(), totals.c.cap).where(
        totals.c.scope == sa.bindparam("scope")
    ),
)
"""One query for all, since most runs that are looked up are new, and have no such row."""


def terms_in(streams: Iterable[StreamFacts]) -> Terms:
    details = [fact.detail for stream in streams for fact in stream.facts]
    hooks = Terms(redacted=any(each.request.redacting for each in details if each.request and not each.request.errand))
    return strictest([hooks, *(terms_of(each.entry) for each in details if each.entry)])


class StoredTerms(NamedTuple):
    workflow: str | None
    tenant: str | None
    consequential: bool
    terms: Terms
    session: str | None = None
    user: str | None = None
    spend_cap: float | None = None
    """It is known before the run is folded."""


class TermsReader:
    """Reads runs' terms. It remembers how far it has read each run, so that re-entering a run does not reread it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._read: dict[tuple[str, datetime], tuple[int, Terms]] = {}

    def of(self, run_id: str) -> StoredTerms | None:
        """Returns a run's terms, or None if it is unknown.

        A forgotten run has lost its own, so it keeps no more content.
        """
        if storable(run_id) != run_id:
            return None
        with self._database.reading() as connection:
            found = connection.execute(_RUN, {"run_id": run_id, "scope": run_scope(run_id)}).all()
            cap = next((row.cap / NANO for row in found if row.cap is not None), None)
            if (run := next((row for row in found if not row.is_forgotten and row.cap is None), None)) is None:
                terms = Terms(metadata_only=any(row.is_forgotten for row in found))
                return StoredTerms(None, None, False, terms, spend_cap=cap) if found else None
            revision, terms = self._read.get(key := (run_id, run.started_at), (0, Terms()))
            streams, revision = facts_since(connection, run_id, revision)
        terms = strictest([terms, terms_in(streams)])
        if len(self._read) >= _REMEMBERED:
            self._read.clear()
        self._read[key] = revision, terms
        return StoredTerms(run.workflow, run.tenant, run.consequential, terms, run.session_id, run.user_id, cap)
