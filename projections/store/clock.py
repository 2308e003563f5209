"""The database's clock, so that the holders of leases need not agree on theirs."""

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


def now_in(db: sa.Connection) -> int:
    """Returns the time of the connection's database, in microseconds since 1970."""
    if db.dialect.name == "sqlite":
        return time.time_ns() // 1000
    return int(db.exec_driver_sql("SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint").scalar_one())
