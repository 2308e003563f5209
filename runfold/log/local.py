"""The log on this machine: the log of record when embedded, and the spool in front of Kafka otherwise.

A row holds one run's events from one commit, compressed together. Every event still has its own offset.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import cramjam
import msgspec

from runfold.log.records import Bundle, Owner, Record
from runfold.log.sqlite import SqliteFile

MIGRATIONS: Final = [
    [
        "CREATE TABLE head (id TEXT NOT NULL, next_offset INTEGER NOT NULL, bytes INTEGER NOT NULL)",
        "INSERT INTO head VALUES (lower(hex(randomblob(8))), 0, 0)",
        "CREATE TABLE bundles (last_offset INTEGER PRIMARY KEY, count INTEGER NOT NULL, appended_ms INTEGER NOT NULL,"
        " run_id TEXT NOT NULL, workflow TEXT, tenant TEXT, body BLOB NOT NULL)",
        "CREATE TABLE owners (run_id TEXT PRIMARY KEY, workflow TEXT, tenant TEXT, consequential INTEGER NOT NULL,"
        " seen_ms INTEGER NOT NULL) WITHOUT ROWID",
    ],
    [
        "CREATE TABLE control (position INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB NOT NULL UNIQUE, value BLOB)",
        "CREATE TABLE subscribers (name TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID",
    ],
]

_BUNDLE_BYTES: Final = 1 << 20
_encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder(tuple[list[str], list[bytes]]).decode


class LocalLog:
    def __init__(self, path: Path) -> None:
        self.file = SqliteFile(path, MIGRATIONS)

    def source(self) -> str:
        """What projections call this log. A new file has a new name, so an old position is never applied to it."""
        with self.file.transaction() as db:
            return "log:" + str(db.execute("SELECT id FROM head").fetchone()[0])

    def end(self) -> int:
        """The offset that the next event gets."""
        with self.file.transaction() as db:
            return int(db.execute("SELECT next_offset FROM head").fetchone()[0])

    def append(self, bundles: Sequence[Bundle], *, synced: bool = False) -> int:
        """All or none. Returns the log's end."""
        now = time.time_ns() // 1_000_000
        packed = [(bundle.owner, count, body) for bundle in bundles for count, body in _packed(bundle)]
        with self.file.transaction(writes=True, synced=synced) as db:
            end: int = db.execute("SELECT next_offset FROM head").fetchone()[0]
            rows = []
            for owner, count, body in packed:
                end += count
                rows.append((end - 1, count, now, owner.run_id, owner.workflow, owner.tenant, body))
            db.executemany("INSERT INTO bundles VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            db.executemany(
                "INSERT INTO owners VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET"
                " workflow = coalesce(workflow, excluded.workflow), tenant = coalesce(tenant, excluded.tenant),"
                " consequential = max(consequential, excluded.consequential), seen_ms = excluded.seen_ms",
                [(*bundle.owner, now) for bundle in bundles if "entry_opened" in bundle.kinds],
            )
            size = sum(len(body) for _, _, body in packed)
            db.execute("UPDATE head SET next_offset = ?, bytes = bytes + ?", (end, size))
        return end

    def read(self, start: int, limit: int = 20_000, limit_bytes: int = 16 << 20) -> list[Record]:
        """Records from offset `start` on, up to the end of the row in which a limit is reached."""
        records: list[Record] = []
        with self.file.transaction() as db:
            rows = db.execute("SELECT * FROM bundles WHERE last_offset >= ? ORDER BY last_offset", (start,))
            for last, count, appended_ms, run_id, workflow, tenant, body in rows:
                data, key = bytes(cramjam.zstd.decompress(body)), run_id.encode()
                records += [
                    Record(offset, appended_ms, key, value, kind, workflow, tenant)
                    for offset, kind, value in zip(range(last - count + 1, last + 1), *_decode(data), strict=True)
                    if offset >= start
                ]
                limit_bytes -= len(data)
                if len(records) >= limit or limit_bytes <= 0:
                    break
            rows.close()
        return records

    def owner(self, run_id: str) -> Owner | None:
        """What earlier entries that came through this log said of a run."""
        with self.file.transaction() as db:
            row = db.execute(
                "SELECT workflow, tenant, consequential FROM owners WHERE run_id = ?", (run_id,)
            ).fetchone()
        return Owner(run_id, row[0], row[1], bool(row[2])) if row else None


def _packed(bundle: Bundle) -> list[tuple[int, bytes]]:
    """The count and body of each row. Rows stay small, so that a reader's memory does."""
    cuts, size = [0], 0
    if sum(map(len, bundle.values)) > _BUNDLE_BYTES:
        for place, value in enumerate(bundle.values):
            if size >= _BUNDLE_BYTES:
                cuts.append(place)
                size = 0
            size += len(value)
    return [
        (stop - start, bytes(cramjam.zstd.compress(_encode((bundle.kinds[start:stop], bundle.values[start:stop])), 1)))
        for start, stop in zip(cuts, [*cuts[1:], len(bundle.values)], strict=True)
        if stop > start
    ]
