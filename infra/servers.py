"""How tests and benchmarks obtain a server: from the environment, else from Docker, else from this machine."""

import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import psycopg
from psycopg import sql
from sqlalchemy import make_url

from infra.containers import kafka_container, postgres_container
from infra.errors import ServerUnavailable
from infra.kafka import LocalKafka
from infra.postgres import NO_SYNC, LocalPostgres


def kafka_server() -> AbstractContextManager[str]:
    """Gives a broker's bootstrap address. Others may be using it, so give topics a prefix of their own."""
    return _first_of(
        "Kafka", _from_environment("RUNFOLD_TEST_KAFKA", "RUNFOLD_KAFKA"), kafka_container(), _local_kafka()
    )


def postgres_server(*, syncs: bool = True) -> AbstractContextManager[str]:
    """Gives a URL whose user may create databases. Pass it to `fresh_database`.

    `syncs` applies to a server that is started as a local process.
    """
    return _first_of(
        "PostgreSQL", _from_environment("RUNFOLD_TEST_DATABASE_URL"), postgres_container(), _local_postgres(syncs)
    )


@contextmanager
def fresh_database(server_url: str, template: str = "template0") -> Iterator[str]:
    """Yields the plain `postgresql://` URL of a new database, which is dropped afterwards even if still in use.

    It is empty, or a copy of the database named `template`, to which nobody may be connected.
    """
    server, name = make_url(server_url).set(drivername="postgresql"), f"runfold_test_{uuid.uuid4().hex[:12]}"

    def execute(statement: sql.SQL) -> None:
        with psycopg.connect(server.render_as_string(hide_password=False), autocommit=True) as connection:
            connection.execute(statement.format(name=sql.Identifier(name), template=sql.Identifier(template)))

    execute(sql.SQL("CREATE DATABASE {name} TEMPLATE {template} ENCODING 'UTF8'"))
    try:
        yield server.set(database=name).render_as_string(hide_password=False)
    finally:
        execute(sql.SQL("DROP DATABASE IF EXISTS {name} WITH (FORCE)"))


@contextmanager
def _first_of(name: str, *sources: AbstractContextManager[str]) -> Iterator[str]:
    causes = []
    with ExitStack() as stack:
        for source in sources:
            try:
                address = stack.enter_context(source)
            except ServerUnavailable as error:
                causes.append(f"\n- {error}")
            else:
                yield address
                return
    raise ServerUnavailable(f"No {name} server is available:{''.join(causes)}")


@contextmanager
def _from_environment(*variables: str) -> Iterator[str]:
    address = next(filter(None, map(os.environ.get, variables)), None)
    if address is None:
        raise ServerUnavailable(f"The environment has no {' or '.join(variables)}.")
    yield address


@contextmanager
def _local_kafka() -> Iterator[str]:
    with LocalKafka() as kafka:
        yield kafka.bootstrap


@contextmanager
def _local_postgres(syncs: bool) -> Iterator[str]:
    with LocalPostgres(settings=None if syncs else NO_SYNC) as postgres:
        yield postgres.url
