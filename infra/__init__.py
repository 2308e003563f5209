"""Real Kafka, PostgreSQL, PgBouncer and S3 servers for tests, benchmarks and development. Not part of the wheel."""

from infra.errors import ServerFailed, ServerUnavailable
from infra.kafka import LocalKafka
from infra.pgbouncer import LocalPgBouncer
from infra.postgres import LocalPostgres
from infra.seaweed import LocalSeaweed
from infra.servers import fresh_database, kafka_server, postgres_server

__all__ = [
    "LocalKafka",
    "LocalPgBouncer",
    "LocalPostgres",
    "LocalSeaweed",
    "ServerFailed",
    "ServerUnavailable",
    "fresh_database",
    "kafka_server",
    "postgres_server",
]
