"""Connections to SQLite or PostgreSQL, and keeping the tables at this version."""

import contextlib
import math
import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, cast

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from runfold.schemas import RunfoldError
from runfold.schemas.text import well_formed
from runfold.util.file_lock import try_lock
from runfold.util.inodes import Inodes, checkpoint
from runfold.util.private_files import make_private_file

HEAD: Final = str(len(list(Path(__file__).parents[1].glob("migrations/versions/v*.py"))))
"""The newest migration. It is counted here so that Alembic, which is slow to import, is only needed to upgrade."""

VERSION_TABLE: Final = "runfold_version"
_MIGRATION_LOCK: Final = 0x72756E666F6C64
_REBUILD_LOCK: Final = _MIGRATION_LOCK + 0x100
_SQLITE_TIMEOUT_S: Final = 30.0
_TRUSTED_S: Final = 2.0
"""A connection that was used this recently is not pinged. If the server has closed it, its socket shows that."""


class DatabaseError(RunfoldError):
    """The database cannot be used now. Nothing of the transaction that met this was saved."""


class ConnectionLostError(DatabaseError):
    """A connection that had been working has ended. The server may well be up."""


def parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):
        raise DatabaseError(
            "The database URL is not of the form postgresql://USER@HOST/NAME or sqlite:///PATH."
        ) from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        if "prepare_threshold" in url.query:  # psycopg would get it as text, and fail on a later statement.
            raise DatabaseError("Remove prepare_threshold from the database URL. Behind a pooler nothing is prepared.")
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        raise DatabaseError(f"Projections live in PostgreSQL or SQLite, and the URL names {url.drivername}.")
    if url.database in (None, "", ":memory:"):
        raise DatabaseError("A SQLite database must be a file, as in sqlite:///runs.db.")
    return url.set(drivername="sqlite", database=str(Path(os.path.expanduser(url.database or "")).absolute()))


def storable(value: Any) -> Any:
    """Replaces what PostgreSQL's text cannot hold, such as NUL. The log and the view keep the original."""
    if isinstance(value, str):
        return well_formed(value).replace("\0", "\ufffd")
    if isinstance(value, dict):
        return {storable(key): storable(member) for key, member in value.items()}
    return value


class Database:
    """A SQLite or PostgreSQL database. It connects, and migrates, on first use."""

    def __init__(self, url: str) -> None:
        self.url = parse_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.inodes = Inodes(Path(self.url.database or ""))
        """Watches a SQLite file. If that is deleted or replaced, the next transaction opens what is at the path."""
        self.notifies_since: int | None = None
        """Set in a process that sends notifications: the time from which it wants them, should they be off."""
        self._engine = self._sqlite_engine() if self.is_sqlite else self._postgresql_engine()
        self._migrated = False
        # A SQLite connection must not cross a fork, so a fork waits on this until none is in use.
        self._lock = threading.RLock()

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string(hide_password=True)

    def _sqlite_engine(self) -> sa.Engine:
        def connect() -> sqlite3.Connection:
            with self.inodes.opening():
                return open_file()

        def open_file() -> sqlite3.Connection:
            path = Path(self.url.database or "")
            make_private_file(path)
            connection = sqlite3.connect(path, _SQLITE_TIMEOUT_S, isolation_level=None, check_same_thread=False)
            deadline = time.monotonic() + _SQLITE_TIMEOUT_S
            while True:
                try:
                    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA user_version")
                    return connection
                except sqlite3.Error as error:  # The switch to WAL does not wait for a process that is making it too.
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        connection.close()
                        raise
                    time.sleep(0.01)

        return sa.create_engine(self.url, creator=connect, hide_parameters=True)

    def _postgresql_engine(self) -> sa.Engine:
        # Without these a server that vanished, or a frozen client that holds a lock, would stall others for hours.
        defaults = {"connect_timeout": 5, "keepalives_idle": 20, "keepalives_interval": 5, "tcp_user_timeout": 40_000}
        try:
            engine = sa.create_engine(
                self.url,
                connect_args={name: value for name, value in defaults.items() if name not in self.url.query},
                hide_parameters=True,
                pool_use_lifo=True,
            )
        except ImportError as error:
            raise DatabaseError("PostgreSQL needs psycopg: install runfold[server].") from error
        _test_after_a_pause(engine)
        sa.event.listen(engine, "connect", _prepare_only_if_direct, insert=True)
        return engine

    @contextlib.contextmanager
    def transaction(self, *, writes: bool = False, synced: bool = False) -> Iterator[sa.Connection]:
        """Opens a transaction. With `synced`, SQLite's commit outlives a power cut, as PostgreSQL's does."""
        with self._explained(), self._lock if self.is_sqlite or not self._migrated else contextlib.nullcontext():
            self._leave_if_changed()
            if not self._migrated:
                self._migrate()
            with self._begin(writes, synced) as connection:
                yield connection
            if writes and self.inodes.have_changed():
                raise DatabaseError(f"The database {self} was deleted or replaced during a write.")

    def _leave_if_changed(self) -> None:
        if self.inodes.have_changed():
            self._migrated = False
            self.inodes.close_stale(self._checkpoint, self._engine.dispose)

    def _checkpoint(self) -> bool:
        with contextlib.closing(self._engine.raw_connection()) as pooled:
            return checkpoint(cast(sqlite3.Connection, pooled.driver_connection))

    def _disconnect(self) -> None:
        with contextlib.suppress(sqlite3.Error, OSError):
            self._leave_if_changed()
        self._engine.dispose()
        self.inodes.closed()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Opens a connection for plain queries.

        In PostgreSQL each sees its own moment anyway, so no transaction is begun.
        """
        if self.is_sqlite or not self._migrated:
            with self.transaction() as connection:
                yield connection
        else:
            with self._explained(), self._engine.connect() as connection:
                yield connection.execution_options(isolation_level="AUTOCOMMIT")

    def writing_once(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """Opens a connection for one statement that writes. In PostgreSQL that is a transaction by itself."""
        return self.transaction(writes=True) if self.is_sqlite else self.reading()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.IntegrityError:
            raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, sqlite3.Error, OSError) as error:
            cause = " ".join(str(getattr(error, "orig", error)).split())
            kind = ConnectionLostError if getattr(error, "connection_invalidated", False) else DatabaseError
            raise kind(f"The database {self} cannot be used: {cause}") from error

    @contextlib.contextmanager
    def rebuild_lock(self) -> Iterator[bool]:
        """Tries to take the rebuild lock, and yields whether it did.

        The lock blocks no reader or writer, and ends with the process however that dies.
        """
        with contextlib.ExitStack() as stack:
            with self._explained():
                if self.is_sqlite:
                    is_ours = stack.enter_context(try_lock(Path(f"{Path(self.url.database or '').resolve()}-lock")))
                else:
                    session = stack.enter_context(self._engine.connect())
                    # A transaction's lock, because a session's would not hold behind a pooler.
                    session.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                    is_ours = bool(session.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_REBUILD_LOCK))))
                    stack.callback(_roll_back, session)
            yield is_ours

    @contextlib.contextmanager
    def _begin(self, writes: bool, synced: bool = False) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            if self.is_sqlite:
                if writes:
                    connection.exec_driver_sql(f"PRAGMA synchronous={'FULL' if synced else 'NORMAL'}")
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            elif writes:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '20s'")
            yield connection

    def _migrate(self) -> None:
        with self._begin(writes=False) as connection:
            version = self._version(connection)
        if version != HEAD:
            from alembic import command, config

            settings = config.Config()
            settings.set_main_option("script_location", "runfold.projections:migrations")
            with self._begin(writes=True) as connection:
                if not self.is_sqlite:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                settings.attributes.update(connection=connection, version_table=VERSION_TABLE)
                with _alembic_lock:
                    command.upgrade(settings, "head")
        self._migrated = True

    def _version(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table(VERSION_TABLE):
            return None
        version: str | None = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
        if version is not None and not (version.isdecimal() and int(version) <= int(HEAD)):
            raise DatabaseError(
                f"The database {self} is at version {version}, and this runfold knows up to {HEAD}. Upgrade runfold."
            )
        return version

    def insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        """Returns an insert that can say what to do on a conflict."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def append(self, connection: sa.Connection, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
        """Inserts rows of plain values, in the table's column order, by the fastest way there is."""
        if self.is_sqlite:
            slots = ", ".join("?" * len(table.columns))
            connection.exec_driver_sql(f"INSERT INTO {table.name} VALUES ({slots})", list(rows))
            return
        driver, statement = connection.dialect.loaded_dbapi, f"COPY {table.name} FROM STDIN (FORMAT BINARY)"
        try:
            with connection.connection.cursor() as cursor, cursor.copy(statement) as copy:  # type: ignore[attr-defined]
                copy.set_types([_POSTGRESQL_TYPES[type(column.type)] for column in table.columns])
                for row in rows:
                    copy.write_row(row)
        except driver.Error as error:
            raise sa.exc.DBAPIError.instance(statement, None, error, driver.Error) from error

    def before_fork(self) -> None:
        if self.is_sqlite:
            self._lock.acquire()
            self._disconnect()
            self._migrated = False  # The file that is opened next may be another.

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._lock = threading.RLock()
            self._engine.dispose(close=False)
        elif self.is_sqlite:
            self._lock.release()

    def close(self) -> None:
        with self._lock if self.is_sqlite else contextlib.nullcontext():  # A silent server may hold up its holder.
            self._disconnect()


def among(connection: sa.Connection, column: sa.ColumnElement[str], values: Collection[str]) -> sa.ColumnElement[bool]:
    """Returns `column IN values`, without inspecting each value as `in_` does.

    PostgreSQL takes one array, so that it can keep the statement's plan.
    """
    if connection.dialect.name == "sqlite":
        return column.in_(sa.bindparam(None, list(values), column.type, expanding=True))
    return column == sa.any_(sa.bindparam(None, list(values), postgresql.ARRAY(sa.Text)))


def among_ids(column: sa.ColumnElement[str], *, is_sqlite: bool) -> sa.ColumnElement[bool]:
    """Returns what `among` does, for a statement that is built once and takes the values as its parameter `ids`."""
    if is_sqlite:
        return column.in_(sa.bindparam("ids", expanding=True))
    return column == sa.any_(sa.bindparam("ids", type_=postgresql.ARRAY(sa.Text)))


def connect_unmigrated(url: sa.URL) -> sa.Connection:
    """Opens a connection of its own for a look at the database, which `Database` would create and migrate."""
    options: dict[str, Any] = {}
    if url.get_backend_name() != "sqlite":
        options = {"prepare_threshold": None} | ({} if "connect_timeout" in url.query else {"connect_timeout": 5})
    return sa.create_engine(url, connect_args=options, poolclass=sa.NullPool).connect()


def _prepare_only_if_direct(connection: Any, record: Any) -> None:
    """Turns prepared statements off behind a pooler, where the next transaction may get another server session.

    A pooler must route cancellations itself, so the process id that it gives at login is not the server's.
    """
    [process_id] = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
    connection.rollback()
    if process_id != connection.info.backend_pid:
        connection.prepare_threshold = None


def _test_after_a_pause(engine: sa.Engine) -> None:
    """Tests each connection that is taken, and pings only one that has been idle. `pool_pre_ping` would ping all."""

    @sa.event.listens_for(engine, "checkin")
    def note(connection: Any, record: Any) -> None:
        record.info["used_at"] = time.monotonic()

    @sa.event.listens_for(engine, "checkout")
    def test(connection: Any, record: Any, proxy: Any) -> None:
        try:
            if time.monotonic() - record.info.get("used_at", math.inf) > _TRUSTED_S:
                engine.dialect.do_ping(connection)
            else:  # Neither waits. The first may only read the server's last words, and the second finds the end.
                connection.pgconn.consume_input()
                connection.pgconn.consume_input()
        except engine.dialect.loaded_dbapi.Error as error:
            raise sa.exc.InvalidatePoolError from error


def _roll_back(connection: sa.Connection) -> None:
    with contextlib.suppress(sa.exc.DBAPIError):  # A connection that is lost holds nothing.
        connection.rollback()


_alembic_lock: Final = threading.Lock()  # Alembic keeps the migration in progress in module globals.

_POSTGRESQL_TYPES: Final[Mapping[type, str]] = {
    sa.Text: "text",
    sa.BigInteger: "int8",
    sa.Integer: "int4",
    sa.LargeBinary: "bytea",
    sa.Boolean: "bool",
    sa.Double: "float8",
    sa.DateTime: "timestamptz",
}
