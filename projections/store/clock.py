"""The database's clock inside a statement, so that the holders of leases need not agree on theirs."""

import time

import sqlalchemy as sa

from runfold.projections.store.database import Database


def time_in(database: Database, seconds: float = 0) -> sa.ColumnElement[int]:
    """Returns the time that many seconds from now, in microseconds since 1970."""
    span = round(seconds * 1e6)
    if database.is_sqlite:
        return sa.literal(time.time_ns() // 1000 + span, sa.BigInteger)
    now = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()) * 1_000_000, sa.BigInteger)
    return now + sa.literal(span, sa.BigInteger)
