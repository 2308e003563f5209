"""Fixtures for every test: a clean environment, a scripted provider and real servers."""

import contextlib
import fcntl
import os
import signal
import uuid
from collections import Counter

import pytest

import infra
from runfold import Ledger
from runfold.producers.recording import continuations
from runfold.testing import ScriptedProvider
from tests.quick import cold_start, frozen_heap, migrate, quick_start  # noqa: F401
from tests.sdks import Sdks

# Many tests start processes. Where this is set, each of them would compile the SDKs afresh, for seconds.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

AMBIENT_PREFIXES = ("RUNFOLD_", "OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "AWS_")
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Workers import each file in turn. Side by side, each would compile it and its imports in a fresh checkout."""
    descriptor = os.open(collector.path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return (yield)
    finally:
        os.close(descriptor)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker ends alone: the examples' few long tests, then by number."""
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.parent.name != "examples", -sizes[item.path], item.path))


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """No test sees the developer's settings, keys or proxies, or writes to their ledger."""
    for name in list(os.environ):
        is_ambient = name.upper().startswith(AMBIENT_PREFIXES) or name.upper() in PROXY_VARIABLES
        if is_ambient and not name.startswith("RUNFOLD_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path / ".runfold"))
    continuations._latest.clear()  # Each scripted provider gives out the same continuation tokens.


@pytest.fixture
def provider():
    with ScriptedProvider() as provider:
        yield provider


@pytest.fixture
def ledger(clean_environment):
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def sdks(ledger, provider):
    """The official SDKs, tapped by `ledger` and pointed at `provider`."""
    return Sdks(ledger, provider.url)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextlib.contextmanager
def skipped_without_server():
    try:
        yield
    except infra.ServerUnavailable as error:
        if os.environ.get("RUNFOLD_TEST_REQUIRE_SERVERS") == "1":
            pytest.fail(f"RUNFOLD_TEST_REQUIRE_SERVERS is set. {error}", pytrace=False)
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def kafka():
    """The bootstrap address of a broker that all tests share."""
    with skipped_without_server(), infra.kafka_server() as bootstrap:
        yield bootstrap


@pytest.fixture
def topic_prefix():
    return f"runfold-test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def postgres_server():
    with skipped_without_server(), infra.postgres_server(syncs=False) as url:
        yield url


@pytest.fixture(scope="session")
def postgres_template(postgres_server):
    """The name of a database that the real migrations made, for `infra.fresh_database` to copy."""
    with infra.fresh_database(postgres_server) as url:
        yield migrate(url).url.database


@pytest.fixture
def postgres_url(request, postgres_server, postgres_template):
    """A new database for this test alone. It has runfold's tables already, unless the test is marked `cold_start`."""
    template = "template0" if request.node.get_closest_marker("cold_start") else postgres_template
    with infra.fresh_database(postgres_server, template) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def local_kafka():
    """A broker for this test alone to configure, stop and kill. Call its `start`."""
    with skipped_without_server():
        server = infra.LocalKafka()
    with contextlib.closing(server):
        yield server


@pytest.fixture
def local_postgres():
    """A database server for this test alone to configure, stop and kill. Call its `start`."""
    with skipped_without_server():
        server = infra.LocalPostgres()
    with contextlib.closing(server):
        yield server


@pytest.fixture
def local_seaweed(monkeypatch, clean_environment):
    """An S3 server for this test alone, with its endpoint and keys in the environment. Call its `start`."""
    with skipped_without_server():
        server = infra.LocalSeaweed()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(server):
        yield server
