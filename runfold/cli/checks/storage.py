"""Checks the database, and the folder of the embedded log or the spool."""

import collections
import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import sqlalchemy as sa

from runfold.cli.checks import CheckResult
from runfold.log import webhooks
from runfold.log.local.restoring import damaged_rows
from runfold.log.local.spool import Spool
from runfold.log.records import LogError
from runfold.projections.store.database import HEAD, VERSION_TABLE, Database, DatabaseError, connect_unmigrated
from runfold.settings import Settings

_LITTLE_ROOM_MB: Final = 100
_NAMED_RUNS: Final = 10
_CHECK_URL: Final = "Check RUNFOLD_DATABASE_URL, and that the database is up and lets this user in."
_NO_OPTIONS: Final = (
    "A pooler passes on no `options` of the URL or PGOPTIONS. Set them with ALTER ROLE USER SET instead."
)


def check_database(settings: Settings, *, writes: bool) -> Iterator[CheckResult]:
    """Checks the database on a connection of its own, because `Database` would create and migrate it."""
    try:
        with contextlib.closing(Database(settings.projections_url)) as database:
            name, url, is_sqlite = str(database), database.url, database.is_sqlite
    except DatabaseError as error:
        yield CheckResult("fault", "database", str(error))
        return
    if is_sqlite and settings.kafka:
        remedy = "To share runs between machines, set RUNFOLD_DATABASE_URL to the workers' PostgreSQL."
        yield CheckResult("warning", "database", f"{name} is a local file, which only a worker here can fill.", remedy)
    if is_sqlite:
        path = Path(url.database or "")
        if problem := _unwritable(path.parent):
            yield CheckResult("fault", "database", problem, "Mend that, or set RUNFOLD_DIR or RUNFOLD_DATABASE_URL.")
            return
        if not path.exists():
            yield CheckResult("ok", "database", f"{name} will be created on first use.")
            return
    try:
        with connect_unmigrated(url) as connection:
            has_tables = sa.inspect(connection).has_table(VERSION_TABLE)
            version = str(connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))) if has_tables else "0"
            may_write = may_create = os.access(path, os.W_OK) if is_sqlite else False
            if not is_sqlite:
                may_write = connection.scalar(sa.text("SHOW transaction_read_only")) == "off"
                may_create = connection.scalar(sa.text("SELECT has_schema_privilege(current_schema(), 'CREATE')"))
    except sa.exc.DBAPIError as error:
        remedy = "Move a damaged file away: runs are folded again, but approvals and operations need a backup."
        detail = f"{name} cannot be used: {' '.join(str(error.orig).split()).rstrip('.')}."
        if not is_sqlite:
            remedy = _NO_OPTIONS if "unsupported startup parameter" in detail else _CHECK_URL
        yield CheckResult("fault", "database", detail, remedy)
        return
    if not version.isdecimal() or int(version) > int(HEAD):
        detail = f"{name} is at version {version}, and this runfold knows up to {HEAD}."
        yield CheckResult("fault", "database", detail, "Upgrade runfold.")
    elif not may_write and (writes or version != HEAD):
        yield CheckResult("fault", "database", f"{name} is read-only.", "Use the primary, as a user who may write.")
    elif version == HEAD:
        yield CheckResult("ok", "database", f"{name} answers, and its tables are up to date.")
    elif may_create:
        yield CheckResult("ok", "database", f"{name} answers. Its tables will be created or upgraded on first use.")
    else:
        detail = f"The tables of {name} must be created or upgraded, and this user may not."
        yield CheckResult("fault", "database", detail, "Grant it CREATE on its schema, or start a worker as the owner.")


def check_folder(settings: Settings) -> Iterator[CheckResult]:
    folder = settings.dir
    if problem := _unwritable(folder):
        yield CheckResult("fault", "folder", problem, "Set RUNFOLD_DIR to a folder that this user may write to.")
        return
    free_mb = shutil.disk_usage(_nearest(folder)).free >> 20
    state = "is writable" if folder.exists() else "will be created on first use"
    yield CheckResult("ok", "folder", f"{folder} {state}, with {free_mb:,} MB free.")
    if free_mb < (settings.spool_max_mb if settings.kafka else _LITTLE_ROOM_MB):
        remedy = "Free some space, or lower RUNFOLD_SPOOL_MAX_MB." if settings.kafka else "Free some space."
        yield CheckResult("warning", "folder", "The disk may fill, and events are then lost.", remedy)
    if os.name == "posix" and folder.exists() and folder.stat().st_mode & 0o005:
        yield CheckResult(
            "warning", "folder", "Every user may look into it, and it holds prompts.", f"chmod o-rx {folder}"
        )
    own = folder / (f"spool-{settings.topic_prefix}.db" if settings.kafka else "log.db")
    for path in filter(Path.exists, [own] if settings.kafka else [own, folder / webhooks.FILE_NAME]):
        try:
            damage = list(_damage(path, is_spool=bool(settings.kafka)))
            yield from damage
            if settings.kafka:
                yield from _spool(path)
            elif not damage:
                yield CheckResult("ok", "log", f"{path} is sound.")
        except (LogError, sqlite3.Error) as error:
            detail = str(error) if isinstance(error, LogError) else f"The log {path} cannot be used: {error}"
            remedy = "Check its permissions. If it is damaged, restore it, or move it away to start an empty one."
            yield CheckResult("fault", "log", f"{detail.rstrip('.')}.", remedy)


def _damage(path: Path, *, is_spool: bool) -> Iterator[CheckResult]:
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as connection:
        if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))
        has_rows = connection.execute("PRAGMA user_version").fetchone()[0]
        rows = collections.Counter(row.run_id for row in (damaged_rows(connection) if has_rows else ()))
    if not os.access(path, os.W_OK):
        raise sqlite3.OperationalError("this user may not write to it")
    if rows:
        named = ", ".join(map(repr, list(rows)[:_NAMED_RUNS])) + (" and more" if len(rows) > _NAMED_RUNS else "")
        detail = f"{path} has damaged rows ({rows.total():,}), of {named}. Their events are lost; the others are read."
        remedy = (
            "`runfold relay` sends a gap in their place." if is_spool else "Restore the file, or forget those runs."
        )
        yield CheckResult("fault", "log", detail, f"Check the disk. {remedy}")


def _spool(path: Path) -> Iterator[CheckResult]:
    spool = Spool(path)
    with contextlib.closing(spool.file):
        waiting, has_refused = len(spool.backlog()), spool.next_refused(0) is not None
    if has_refused:
        remedy = "Raise the events topic's max.message.bytes. The next ledger here sends them again."
        yield CheckResult("fault", "log", f"{path} holds events that Kafka refused as too large.", remedy)
    if waiting:
        detail = f"{waiting:,} events wait in {path}."
        yield CheckResult("warning", "log", detail, "If no application runs here, send them with `runfold relay`.")
    elif not has_refused:
        yield CheckResult("ok", "log", f"Nothing waits in {path}.")


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _unwritable(folder: Path) -> str | None:
    """Returns why the folder cannot be written, or None. It tries, since permissions say nothing of a full disk."""
    try:
        with tempfile.TemporaryFile(dir=_nearest(folder), buffering=0) as probe:
            probe.write(b"probe")
    except OSError as error:
        return f"Nothing can be written in {_nearest(folder)}: {error.strerror}."
    return None
