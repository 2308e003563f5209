"""A lock between processes, on every system. It is SQLite's lock on an empty file."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from runfold.util.private_files import make_private_file


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether it took the lock, without waiting. The lock ends with the process, however that dies."""
    make_private_file(path)
    with contextlib.closing(sqlite3.connect(path, 0, isolation_level=None)) as file:
        try:
            is_ours = bool(file.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE"))
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            is_ours = False
        yield is_ours
