"""Where servers come from, and what tests are told when there is none."""

import os
import subprocess
import sys

import psycopg
import pytest
from sqlalchemy import make_url

from infra import ServerUnavailable, fresh_database, kafka_server


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No broker in the environment, no Docker engine, no Java."""
    monkeypatch.delenv("RUNFOLD_TEST_KAFKA", raising=False)
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))


def test_the_test_variable_outranks_the_applications(bare_machine, monkeypatch):
    monkeypatch.setenv("RUNFOLD_KAFKA", "application:9092")
    with kafka_server() as fallback:
        monkeypatch.setenv("RUNFOLD_TEST_KAFKA", "tests:9092")
    with kafka_server() as preferred:
        assert (fallback, preferred) == ("application:9092", "tests:9092")


def test_without_a_broker_each_source_says_why(bare_machine):
    with pytest.raises(ServerUnavailable, match=r"(?s)RUNFOLD_TEST_KAFKA.*No Docker engine.*Java 17"), kafka_server():
        pass


@pytest.mark.parametrize(("required", "outcome"), [("", "1 skipped"), ("1", "1 error")])
def test_a_missing_broker_skips_unless_servers_are_required(bare_machine, pytestconfig, tmp_path, required, outcome):
    (tmp_path / "test_it.py").write_text("def test_it(kafka): pass")
    variables = os.environ | {"RUNFOLD_TEST_REQUIRE_SERVERS": required, "PYTHONPATH": str(pytestconfig.rootpath)}

    command = [sys.executable, "-m", "pytest", "-ra", "-p", "tests.conftest"]
    report = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout

    assert outcome in report
    assert "No Kafka server is available" in report


def test_a_fresh_database_is_empty_and_dropped_while_in_use(postgres_url, postgres_server):
    with psycopg.connect(postgres_url) as other:
        other.execute("CREATE TABLE theirs ()")

    with fresh_database(postgres_server) as url:
        lingering = psycopg.connect(url)
        assert lingering.execute("SELECT to_regclass('theirs')").fetchone() == (None,)

    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        psycopg.connect(url)
    lingering.close()


def test_a_copy_has_the_rows_of_its_template_and_not_those_of_another_copy(postgres_server):
    with fresh_database(postgres_server) as template:
        with psycopg.connect(template) as connection:
            connection.execute("CREATE TABLE numbers AS SELECT 1 AS n")
        for _ in range(2):
            with fresh_database(postgres_server, make_url(template).database) as url, psycopg.connect(url) as copy:
                assert copy.execute("UPDATE numbers SET n = n + 1 RETURNING n").fetchall() == [(2,)]
