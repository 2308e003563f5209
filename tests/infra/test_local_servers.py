"""The local servers keep their data through a crash, and explain a failure to start."""

import asyncio
import os
import socket
import subprocess
import sys

import psycopg
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from infra import ServerFailed


async def produce(bootstrap, topic, value):
    admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap)
    await admin.start()
    await admin.create_topics([NewTopic(topic, 1, 1)])
    await admin.close()
    async with AIOKafkaProducer(bootstrap_servers=bootstrap, acks="all", compression_type="zstd") as producer:
        await producer.send_and_wait(topic, value)


async def consume(bootstrap, topic):
    options = {"bootstrap_servers": bootstrap, "group_id": topic, "auto_offset_reset": "earliest"}
    async with AIOKafkaConsumer(topic, **options) as consumer:
        return (await asyncio.wait_for(consumer.getone(), 30)).value


def test_kafka_keeps_a_record_through_a_crash(local_kafka):
    local_kafka.start()
    asyncio.run(produce(local_kafka.bootstrap, "kept", b"value"))

    local_kafka.kill()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", local_kafka.port))
    local_kafka.start()

    assert asyncio.run(consume(local_kafka.bootstrap, "kept")) == b"value"


def test_kafka_names_a_bad_property(local_kafka):
    local_kafka.properties["num.partitions"] = "many"

    with pytest.raises(ServerFailed, match=r"num\.partitions"):
        local_kafka.start()


def test_postgres_keeps_a_row_through_a_crash_and_a_restart(local_postgres):
    local_postgres.start()
    with psycopg.connect(local_postgres.url) as connection:
        connection.execute("CREATE TABLE kept AS SELECT length('😀') AS characters")

    local_postgres.kill()
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(local_postgres.url)
    local_postgres.start()
    local_postgres.restart()

    with psycopg.connect(local_postgres.url) as connection:
        assert connection.execute("SELECT characters FROM kept").fetchall() == [(1,)]
        assert connection.execute("SHOW fsync").fetchone() == ("on",)
    assert local_postgres.log_path.read_text().count("automatic recovery") == 1


def test_a_taken_port_is_named_and_nothing_is_left(local_postgres):
    taken = socket.create_server(("127.0.0.1", local_postgres.port))

    with taken, pytest.raises(ServerFailed, match="already in use"), local_postgres:
        pass

    assert not local_postgres.directory.exists()


@pytest.mark.usefixtures("local_postgres")
def test_a_foreground_server_prints_its_setting_and_stops_on_sigterm(pytestconfig):
    command = [sys.executable, "-m", "infra", "postgres", "--no-sync"]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True) as server:
        try:
            name, _, url = server.stdout.readline().strip().partition("=")
            assert name == "RUNFOLD_DATABASE_URL"
            with psycopg.connect(url) as connection:
                assert connection.execute("SHOW fsync").fetchone() == ("off",)
        finally:
            server.terminate()

    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(url)


@pytest.mark.usefixtures("local_kafka", "local_postgres")
def test_run_lends_both_servers_and_returns_the_status(pytestconfig):
    script = """
import os, socket, psycopg
host, port = os.environ["RUNFOLD_TEST_KAFKA"].split(":")
socket.create_connection((host, port))
psycopg.connect(os.environ["RUNFOLD_TEST_DATABASE_URL"])
raise SystemExit(7)
"""
    command = [sys.executable, "-m", "infra", "run", "--", sys.executable, "-c", script]
    without_servers = {name: value for name, value in os.environ.items() if not name.startswith("RUNFOLD_")}

    assert subprocess.run(command, cwd=pytestconfig.rootpath, env=without_servers).returncode == 7
