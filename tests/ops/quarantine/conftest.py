"""One ledger for each kind of log. A file's tests on Kafka share a worker, so each makes up names of its own."""

import contextlib
import uuid

import pytest

import infra
from runfold import Ledger
from runfold.settings import Settings
from tests.cli.conftest import Cli
from tests.log.kafka.support import Worker, environment, settings_for
from tests.ops.quarantine.scene import Scene
from tests.workflows.shop import POLICY


@pytest.fixture(scope="module")
def served(kafka, postgres_server, postgres_template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with infra.fresh_database(postgres_server, postgres_template) as url:
        settings = settings_for(kafka, f"runfold-test-{uuid.uuid4().hex[:12]}", folder, database_url=url)
        with contextlib.closing(Worker(settings, folder)) as worker:
            worker.await_log("Folding partitions")
            yield settings, worker


@pytest.fixture(params=["embedded", "kafka"])
def scene(request, clean_environment, monkeypatch, tmp_path, provider):
    settings, worker = request.getfixturevalue("served") if request.param == "kafka" else (Settings.load(), None)
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path / "ledger"))
    (tmp_path / "policy.cedar").write_text(POLICY)
    with Ledger(policy=tmp_path / "policy.cedar") as ledger:
        yield Scene(ledger, provider, worker)


@pytest.fixture
def cli():
    return Cli()
