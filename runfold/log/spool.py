"""The local log as a queue in front of Kafka: what has been delivered, who is delivering, and what was refused."""

import itertools
import sqlite3
import time
from pathlib import Path
from typing import Final, NamedTuple

from runfold.log import local
from runfold.log.records import Record
from runfold.log.sqlite import SqliteFile

LEASE_S: Final = 3.0
"""How long a relay that was killed keeps the others waiting."""

OWNERS_KEPT_S: Final = 7 * 86400
"""After this, an entry inherits from the projections alone."""

_MIGRATIONS: Final = [
    [
        "CREATE TABLE relay (delivered INTEGER NOT NULL, partitions INTEGER, holder TEXT, renewed REAL NOT NULL)",
        "INSERT INTO relay VALUES (0, NULL, NULL, 0)",
        "CREATE TABLE acked (partition INTEGER PRIMARY KEY, next_offset INTEGER NOT NULL)",
        "CREATE TABLE refused (spool_offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB NOT NULL,"
        " value BLOB NOT NULL, kind TEXT NOT NULL, workflow TEXT, tenant TEXT, cause TEXT NOT NULL, at REAL NOT NULL)",
    ]
]


class Receipt(NamedTuple):
    """What Kafka acknowledged."""

    partitions: int
    """How many the topic has."""
    next_offsets: dict[int, int]
    """By partition, the offset after our last record."""


class Spool(local.LocalLog):
    """The lease keeps events in order and saves work. Safety does not rest on it: a repeated event counts once."""

    def __init__(self, path: Path) -> None:
        versions = itertools.zip_longest(local.MIGRATIONS, _MIGRATIONS, fillvalue=())
        self.file = SqliteFile(path, [[*shared, *own] for shared, own in versions])

    def backlog(self) -> range:
        """The offsets that wait for Kafka."""
        with self.file.transaction() as db:
            return range(*db.execute("SELECT delivered, next_offset FROM relay, head").fetchone())

    def claim(self, holder: str) -> int | None:
        """Takes or renews the lease, if there is work and no live rival. Returns the offset to send from."""
        with self.file.transaction(writes=True) as db:
            # abs(): a clock that was set back must not lengthen a dead holder's lease.
            taken = db.execute(
                "UPDATE relay SET holder = :me, renewed = :now WHERE delivered < (SELECT next_offset FROM head)"
                " AND (holder IS NULL OR holder = :me OR abs(:now - renewed) > :lease)",
                {"me": holder, "now": time.time(), "lease": LEASE_S},
            )
            return int(db.execute("SELECT delivered FROM relay").fetchone()[0]) if taken.rowcount else None

    def release(self, holder: str) -> None:
        with self.file.transaction(writes=True) as db:
            db.execute("UPDATE relay SET holder = NULL WHERE holder = ?", (holder,))

    def acknowledge(self, records: list[Record], receipt: Receipt) -> None:
        """Forgets consecutive records that Kafka has, and all before them. The lease ends with the backlog."""
        first, last = records[0].offset, records[-1].offset
        with self.file.transaction(writes=True) as db:
            was_refused = db.execute("DELETE FROM refused WHERE spool_offset BETWEEN ? AND ?", (first, last)).rowcount
            # Otherwise this relay lost its lease, and its successor's receipts are the later ones.
            if _advance(db, last + 1) or was_refused:
                db.execute("UPDATE relay SET partitions = ?", (receipt.partitions,))
                db.executemany("INSERT OR REPLACE INTO acked VALUES (?, ?)", receipt.next_offsets.items())

    def receipt(self) -> Receipt | None:
        """Of everything that any process has delivered from this spool."""
        with self.file.transaction() as db:
            partitions = db.execute("SELECT partitions FROM relay").fetchone()[0]
            return partitions and Receipt(partitions, dict(db.execute("SELECT partition, next_offset FROM acked")))

    def set_aside(self, record: Record, cause: str) -> None:
        """Keeps a record that Kafka refuses, and lets those behind it pass."""
        fields = (
            record.offset,
            record.timestamp,
            record.key,
            record.value,
            record.kind,
            record.workflow,
            record.tenant,
        )
        with self.file.transaction(writes=True) as db:
            db.execute("INSERT OR IGNORE INTO refused VALUES (?,?,?,?,?,?,?,?,?)", (*fields, cause, time.time()))
            _advance(db, record.offset + 1)

    def next_refused(self, start: int) -> Record | None:
        with self.file.transaction() as db:
            row = db.execute("SELECT * FROM refused WHERE spool_offset >= ? ORDER BY 1 LIMIT 1", (start,)).fetchone()
        return row and Record(*row[:-2])

    def refusals(self, offsets: range, since: float) -> tuple[int, str | None]:
        """How many of these were set aside since a `time.time()`, and why."""
        with self.file.transaction() as db:
            count, cause = db.execute(
                "SELECT count(*), max(cause) FROM refused WHERE spool_offset >= ? AND spool_offset < ? AND at >= ?",
                (offsets.start, offsets.stop, since),
            ).fetchone()
        return count, cause

    def prune_owners(self, now: float) -> None:
        with self.file.transaction(writes=True) as db:
            db.execute("DELETE FROM owners WHERE seen_ms < ?", ((now - OWNERS_KEPT_S) * 1000,))


def _advance(db: sqlite3.Connection, end: int) -> bool:
    if not db.execute("UPDATE relay SET delivered = ? WHERE delivered < ?", (end, end)).rowcount:
        return False
    db.execute(
        "UPDATE head SET bytes = bytes - (SELECT total(length(body)) FROM bundles WHERE last_offset < ?)", (end,)
    )
    db.execute("DELETE FROM bundles WHERE last_offset < ?", (end,))
    db.execute("UPDATE relay SET holder = NULL WHERE delivered = (SELECT next_offset FROM head)")
    return True
