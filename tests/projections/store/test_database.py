"""URLs and migrations, on SQLite and PostgreSQL."""

import contextlib
import subprocess
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from runfold.projections import migrations
from runfold.projections.store import (
    archive_tables,
    authority_tables,
    conversation_tables,
    job_tables,
    key_tables,
    notification_tables,
    removal_tables,
    resumption_tables,
    spend_tables,
    tables,
    webhooks,
)
from runfold.projections.store.database import HEAD, VERSION_TABLE, Database, DatabaseError
from runfold.projections.views.queries import Queries
from tests.forked import Forked

pytestmark = pytest.mark.cold_start

MIGRATE_ON_CUE = """
import sys, alembic.command, alembic.config
from runfold.projections.store.database import Database
database = Database(sys.argv[1])
print(flush=True)
sys.stdin.read()
with database.transaction():
    pass
"""


@contextlib.contextmanager
def connected(url):
    with contextlib.closing(Database(url)) as database, database.transaction(writes=True) as connection:
        yield connection


def test_the_migrations_build_the_tables(database_url):
    with connected(database_url) as connection:
        options = {"version_table": VERSION_TABLE, "compare_type": True}
        both = [tables.metadata, authority_tables.metadata, job_tables.metadata, webhooks.metadata]
        both += [removal_tables.metadata, archive_tables.metadata, key_tables.metadata]
        both += [notification_tables.metadata, resumption_tables.metadata, conversation_tables.metadata]
        both += [spend_tables.metadata]
        assert {each.metadata for each in (authority_tables, authority_tables, authority_tables)} == {both[1]}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), both) == []
        # Alembic compares neither, and bulk inserts go by the order.
        for table in (table for metadata in both for table in metadata.sorted_tables):
            found = sa.Table(table.name, sa.MetaData(), autoload_with=connection)
            assert found.columns.keys() == table.columns.keys()
            assert found.primary_key.columns.keys() == table.primary_key.columns.keys()


def test_head_is_the_newest_migration():
    assert ScriptDirectory(Path(migrations.__file__).parent).get_heads() == [HEAD]


def test_several_processes_migrate_at_once(database_url):
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [stack.enter_context(Forked(MIGRATE_ON_CUE, database_url, **pipes)) for _ in range(3)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
    assert [process.returncode for process in processes] == [0, 0, 0]
    with connected(database_url) as connection:
        assert connection.exec_driver_sql(f"SELECT * FROM {VERSION_TABLE}").all() == [(HEAD,)]


@pytest.mark.parametrize("version", ["999", "2b"])
def test_a_newer_database_is_refused(database_url, version):
    with connected(database_url) as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '{version}'")
    with pytest.raises(DatabaseError, match=f"at version {version}.*Upgrade runfold"), connected(database_url):
        pass


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2"])
def test_a_plain_postgres_url_works(postgres_url, scheme):
    with connected(f"{scheme}://{postgres_url.partition('://')[2]}") as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.runs)) == 0


@pytest.mark.parametrize(
    ("url", "cause"), [("runs.db", "not of the form"), ("mysql:///runs", "names mysql"), ("sqlite://", "be a file")]
)
def test_a_url_that_cannot_work_is_refused_with_the_cause(url, cause):
    with pytest.raises(DatabaseError, match=cause):
        Database(url)


def test_an_error_names_the_database_without_its_password(postgres_url):
    url = sa.make_url(postgres_url).set(username="nobody", password="hunter2", database="absent")
    with pytest.raises(DatabaseError, match="absent cannot be used") as raised, connected(url.render_as_string(False)):
        pass
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["absent", "a\0b", "\ud800"])
def test_a_name_that_no_run_has_finds_nothing(database_url, name):
    with contextlib.closing(Database(database_url)) as database:
        queries = Queries(database)
        assert queries.view(name) is queries.summary(name) is None
        assert queries.quarantined(run_id=name) == []
        assert queries.runs(workflow=name, labels={name: name}) == []


def test_a_failed_bulk_insert_raises_the_error_of_sqlalchemy(database_url):
    """PostgreSQL's COPY goes around SQLAlchemy, and the writer finds a conflict by the class of its error."""
    row = ("r", 0, "events", 0, 0, 0, b"", b"", None, None, None)
    database = Database(database_url)
    with pytest.raises(sa.exc.IntegrityError), database.transaction(writes=True) as connection:
        database.append(connection, tables.increments, [row, row])
    database.close()
