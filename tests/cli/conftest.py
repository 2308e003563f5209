"""The command line, in this process and in one of its own."""

import json
import os
import subprocess

import pytest
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli import app
from runfold.schemas import Api
from runfold.testing import render
from tests.forked import COMMAND, Forked

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


class Cli:
    def __call__(self, *arguments, exits=0, stdin=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def events(self, *arguments):
        return [json.loads(line) for line in self("tail", "--no-follow", "--json", *arguments).stdout.splitlines()]

    def process(self, *arguments, start=Forked, **variables):
        with start(COMMAND, *arguments, env=os.environ | variables, **PIPES) as process:
            try:
                output = process.communicate()
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, *output)

    def terminal(self, *arguments, columns=80, **variables):
        """What a terminal of that width receives."""
        pty = pytest.importorskip("pty")
        ours, theirs = pty.openpty()
        environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        environment |= {"COLUMNS": str(columns), "TERM": "xterm"} | variables
        with Forked(COMMAND, *arguments, env=environment, stdout=theirs) as process:
            os.close(theirs)
            received = b""
            try:
                while chunk := os.read(ours, 65536):
                    received += chunk
            except OSError:  # Linux reports the other end's close as EIO.
                pass
        os.close(ours)
        assert process.returncode == 0
        return received.decode().replace("\r\n", "\n")


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture
def start():
    """Starts a command with pipes, and ends it after the test."""
    processes = []

    def start(*arguments):
        processes.append(Forked(COMMAND, *arguments, **PIPES))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def record():
    """Records scripted replies as the calls of one run."""

    def record(run_id, *replies, workflow="support", api=Api.OPENAI_RESPONSES, **options):
        with Ledger() as ledger, ledger.run(workflow, run_id=run_id, **options) as run:
            for reply in replies:
                run.ingest(render(reply, api, streamed=True), api=api)

    return record


@pytest.fixture
def on_kafka(monkeypatch, kafka, topic_prefix):
    monkeypatch.setenv("RUNFOLD_KAFKA", kafka)
    monkeypatch.setenv("RUNFOLD_TOPIC_PREFIX", topic_prefix)
    monkeypatch.setenv("RUNFOLD_PARTITIONS", "3")
