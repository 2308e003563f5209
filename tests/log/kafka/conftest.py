import contextlib
import itertools
import uuid

import pytest

import infra
from runfold import Ledger
from tests.log.kafka.support import Worker, settings_for


@pytest.fixture
def settings(kafka, topic_prefix, tmp_path):
    """Topics for this test alone, and SQLite."""
    return settings_for(kafka, topic_prefix, tmp_path)


@pytest.fixture
def start_worker(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda settings, prelude="", **options: stack.enter_context(
            contextlib.closing(Worker(settings, tmp_path / f"worker-{next(numbers)}", prelude, **options))
        )


@pytest.fixture(scope="module")
def served(kafka, postgres_server, postgres_template, tmp_path_factory):
    """Topics and a PostgreSQL database that one worker serves for a whole file."""
    folder = tmp_path_factory.mktemp("served")
    with infra.fresh_database(postgres_server, postgres_template) as url:
        settings = settings_for(kafka, f"runfold-test-{uuid.uuid4().hex[:12]}", folder, database_url=url)
        with contextlib.closing(Worker(settings, folder)) as worker:
            worker.await_log("Folding partitions")
            yield settings


@pytest.fixture
def ledger(served):
    with Ledger(served) as ledger:
        yield ledger
