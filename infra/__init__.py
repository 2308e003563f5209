"""Real Kafka and PostgreSQL servers for tests, benchmarks and development. Not part of the wheel."""

from infra.errors import ServerFailed, ServerUnavailable
from infra.kafka import LocalKafka
from infra.postgres import LocalPostgres
from infra.servers import fresh_database, kafka_server, postgres_server

__all__ = [
    "LocalKafka",
    "LocalPostgres",
    "ServerFailed",
    "ServerUnavailable",
    "fresh_database",
    "kafka_server",
    "postgres_server",
]
