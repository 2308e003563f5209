"""Reads the database on a connection of its own, because `Database` would create and migrate it."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from runfold.projections.store.database import Database, DatabaseError, connect_unmigrated
from runfold.settings import Settings

_Answer = TypeVar("_Answer")


def read_database(settings: Settings, query: Callable[[sa.Connection], _Answer]) -> _Answer | None:
    """Returns None if the database cannot be read, which its own check reports."""
    try:
        database = Database(settings.projections_url)
        database.close()
        if database.is_sqlite and not Path(database.url.database or "").exists():
            return None
        with connect_unmigrated(database.url) as connection:
            return query(connection)
    except (DatabaseError, sa.exc.DBAPIError):
        return None
