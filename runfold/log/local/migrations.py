"""The formats of the two SQLite files. A file's version is how many steps of its list it has taken.

Each list is only ever appended to, and a step never changes. A runfold refuses a file of a later version than it knows.
"""

from typing import Final

_EVENTS: Final = [
    "CREATE TABLE head (id TEXT NOT NULL, next_offset INTEGER NOT NULL, bytes INTEGER NOT NULL)",
    "INSERT INTO head VALUES (lower(hex(randomblob(8))), 0, 0)",
    "CREATE TABLE bundles (last_offset INTEGER PRIMARY KEY, count INTEGER NOT NULL, appended_ms INTEGER NOT NULL,"
    " run_id TEXT NOT NULL, workflow TEXT, tenant TEXT, body BLOB NOT NULL)",
    "CREATE TABLE owners (run_id TEXT PRIMARY KEY, workflow TEXT, tenant TEXT, consequential INTEGER NOT NULL,"
    " seen_ms INTEGER NOT NULL) WITHOUT ROWID",
]
_CONTROLS: Final = [
    "CREATE TABLE control (position INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB NOT NULL UNIQUE, value BLOB)",
    "CREATE TABLE subscribers (name TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID",
]
_PACKING: Final = [
    "ALTER TABLE head ADD COLUMN packed INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE bundles ADD COLUMN pieces BLOB",
    "ALTER TABLE bundles ADD COLUMN stretch_end INTEGER",
]
_LATEST_ENTRY: Final = ["ALTER TABLE owners ADD COLUMN latest BLOB"]
_SCHEMAS: Final = [
    "CREATE TABLE schemas (header BLOB PRIMARY KEY, schema TEXT NOT NULL)",
    # A runfold that knows up to version 3 looks at the version only as it opens the file. One that has it open would
    # quarantine later events, or relay them without their schema. Its every read of events names this column.
    "ALTER TABLE bundles RENAME COLUMN stretch_end TO stretch_stop",
]
_PATCHES: Final = [
    "ALTER TABLE head ADD COLUMN patched INTEGER NOT NULL DEFAULT 0",
    "CREATE TABLE bases (run_id TEXT, workflow TEXT, tenant TEXT, chosen BLOB NOT NULL,"
    " PRIMARY KEY (run_id, workflow, tenant)) WITHOUT ROWID",
]
_EVALUATIONS: Final = [
    "CREATE TABLE evaluations (position INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB NOT NULL UNIQUE, value BLOB)",
    "INSERT INTO evaluations (key, value) SELECT key, value FROM control"
    " WHERE CAST(key AS TEXT) GLOB 'evaluation_trial/*' OR CAST(key AS TEXT) GLOB 'evaluation_review/*'",
    "DELETE FROM control WHERE key IN (SELECT key FROM evaluations)",
]

_RELAY: Final = [
    "CREATE TABLE relay (delivered INTEGER NOT NULL, partitions INTEGER, holder TEXT, renewed REAL NOT NULL)",
    "INSERT INTO relay VALUES (0, NULL, NULL, 0)",
    "CREATE TABLE acked (partition INTEGER PRIMARY KEY, next_offset INTEGER NOT NULL)",
    "CREATE TABLE refused (spool_offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB NOT NULL,"
    " value BLOB NOT NULL, kind TEXT NOT NULL, workflow TEXT, tenant TEXT, cause TEXT NOT NULL, at REAL NOT NULL)",
]
_CAP: Final = [
    "ALTER TABLE relay ADD COLUMN lost INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE relay ADD COLUMN bytes_when_empty INTEGER NOT NULL DEFAULT 0",
    "CREATE TABLE gaps (run_id TEXT PRIMARY KEY) WITHOUT ROWID",
]
_SENT: Final = [
    "CREATE TABLE sent (run_id TEXT NOT NULL, stream_id TEXT NOT NULL, seq INTEGER NOT NULL, at INTEGER NOT NULL,"
    " PRIMARY KEY (run_id, stream_id)) WITHOUT ROWID",
]

EMBEDDED_LOG: Final = [
    _EVENTS,
    _CONTROLS,
    _PACKING,
    _LATEST_ENTRY,
    _SCHEMAS,
    _PATCHES,
    _EVALUATIONS,
]

SPOOL: Final = [
    _EVENTS + _RELAY,
    _CONTROLS + _CAP,
    _PACKING,
    _LATEST_ENTRY,
    _SCHEMAS,
    _SENT,
]
