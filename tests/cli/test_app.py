"""What holds for every command."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from runfold import Ledger
from runfold.testing import Reply

READERS = [
    ["runs"],
    ["show", "r-1"],
    ["tail"],
    ["quarantine", "list"],
    ["approvals", "list"],
    ["operations"],
    ["handlers"],
]


def test_version(cli):
    assert cli("--version").stdout == f"runfold {version('runfold')}\n"


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "runfold", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    loaded = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"openai", "anthropic", "google", "sqlalchemy", "aiokafka", "faust", "pydantic", "httpx2"}


@pytest.mark.parametrize("command", READERS, ids=" ".join)
def test_reading_where_there_is_no_ledger_says_so_and_creates_nothing(cli, tmp_path, command):
    result = cli(*command, "--json", exits=1)

    assert f"There is no ledger in {tmp_path / '.runfold'}." in result.stderr
    assert result.stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_a_database_alone_can_be_read(cli, record, monkeypatch, tmp_path, database_url):
    monkeypatch.setenv("RUNFOLD_DATABASE_URL", database_url)
    record("r-1", Reply("Hi"))
    monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path / "elsewhere"))

    assert cli.json("show", "r-1")["state"] == "completed"
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("command", "variables", "cause"),
    [
        ("runs", {"RUNFOLD_CAPTURE": "some"}, b"RUNFOLD_CAPTURE"),
        ("runs", {"RUNFOLD_DATABASE_URL": "mysql://db"}, b"PostgreSQL or SQLite"),
        ("worker", {}, b"set RUNFOLD_KAFKA"),
    ],
)
def test_an_error_is_one_line(cli, command, variables, cause):
    done = cli.process(command, **variables)

    [line] = done.stderr.splitlines()
    assert line.startswith(b"runfold: ")
    assert cause in line
    assert (done.returncode, done.stdout) == (1, b"")


def test_a_damaged_ledger_is_one_line(cli, tmp_path):
    (tmp_path / ".runfold").mkdir()
    (tmp_path / ".runfold" / "log.db").write_text("Not a database. " * 100)

    [line] = cli("runs", exits=1).stderr.splitlines()

    assert "log.db" in line


def test_a_bug_is_not_dressed_up_as_an_error(cli, monkeypatch):
    monkeypatch.setattr(Ledger, "__enter__", lambda self: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        cli("ingest")
