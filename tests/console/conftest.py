"""Chromium at a real server.

`console` and `ledger` give a test its own copy of what `runfold demo` leaves. `embedded` and `on_kafka` are each one
ledger and server for a whole file, which costs less, and `site` is each of the two in turn. `browse` opens any server.
"""

import contextlib
import os
import shutil
import signal
import uuid

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

import infra
from runfold import Ledger
from runfold.cli import app
from runfold.testing import ScriptedProvider
from tests.conftest import skipped_without_server
from tests.log.kafka.support import Worker, settings_for
from tests.server.serving import LOCAL_TOKEN, serving

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 30_000


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its thread has an event loop, which other tests would meet."""
    with skipped_without_server():
        if not (path := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
            raise infra.ServerUnavailable("Put `chromium-headless-shell` or `chromium` on PATH, to drive the console.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@contextlib.contextmanager
def no_ambient_settings():
    """For fixtures that start before `clean_environment`."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RUNFOLD_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with no_ambient_settings():
        result = CliRunner().invoke(app, ["demo"], env={"RUNFOLD_DIR": str(folder)}, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder


@pytest.fixture
def ledger(demo_folder, tmp_path):
    with Ledger(dir=shutil.copytree(demo_folder, tmp_path / "demo")) as ledger:
        yield ledger


@pytest.fixture
def browse(browser):
    """Opens a server's console. The test fails if a request leaves its origin, or an error is left in `page.errors`.

    With `clock`, time still flows, and `page.clock` can move it on.
    """
    with contextlib.ExitStack() as stack:
        pages = []

        def browse(url, address="", token=LOCAL_TOKEN, clock=False, **options):
            page = stack.enter_context(browser.new_context(base_url=f"{url}/console/", **options)).new_page()
            page.origin, page.errors, page.asked = url, [], []
            page.set_default_timeout(PATIENCE_MS)
            page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
            page.on("pageerror", lambda error: page.errors.append(str(error)))
            page.on("request", lambda request: page.asked.append(request.url))
            pages.append(page)
            if clock:
                page.clock.install()
            page.goto(f"{url}/console/{address}" + (f"#token={token}" if token else ""))
            return page

        yield browse
        for page in pages:
            assert page.errors == []
            asked = [url for url in page.asked if not url.startswith(f"blob:{page.origin}/")]
            assert {url.partition("/console/")[0].partition("/api/")[0] for url in asked} == {page.origin}


@pytest.fixture
def own_server(ledger, provider):
    with contextlib.ExitStack() as stack:
        yield lambda tokens: stack.enter_context(serving(ledger, provider.url, tokens))


@pytest.fixture
def console(own_server, browse):
    """Opens the console of `ledger`. The page closes before its server does."""

    def console(address="", tokens=None, **options):
        return browse(own_server(tokens), address, None if tokens else LOCAL_TOKEN, **options)

    return console


class Site:
    """A ledger, the `url` of its server, and the `provider` behind that server's gateway."""

    def __init__(self, ledger, provider, url, worker):
        self.ledger, self.provider, self.url, self.worker = ledger, provider, url, worker

    @contextlib.contextmanager
    def held_back(self):
        """The worker folds nothing meanwhile. The embedded ledger has none, and goes on."""
        with contextlib.ExitStack() as stack:
            if self.worker:
                self.worker.process.send_signal(signal.SIGSTOP)
                stack.callback(self.worker.process.send_signal, signal.SIGCONT)
            yield


@contextlib.contextmanager
def site_of(ledger, worker=None):
    with ledger, ScriptedProvider() as provider, serving(ledger, provider.url) as url:
        yield Site(ledger, provider, url, worker)


@pytest.fixture(scope="module")
def embedded(demo_folder, tmp_path_factory):
    """It starts with the demo's runs."""
    with no_ambient_settings():
        ledger = Ledger(dir=shutil.copytree(demo_folder, tmp_path_factory.mktemp("embedded") / "demo"))
    with site_of(ledger) as site:
        yield site


@pytest.fixture(scope="module")
def on_kafka(kafka, postgres_server, postgres_template, tmp_path_factory):
    """It starts empty. The worker keeps its partitions however long a test holds it back."""
    folder, prefix = tmp_path_factory.mktemp("kafka"), f"runfold-test-{uuid.uuid4().hex[:12]}"
    with infra.fresh_database(postgres_server, postgres_template) as url:
        with no_ambient_settings():
            settings = settings_for(kafka, prefix, folder, database_url=url, session_timeout=120)
        with contextlib.closing(Worker(settings, folder)) as worker:
            worker.await_log("Folding partitions")
            with site_of(Ledger(settings), worker) as site:
                yield site


@pytest.fixture(params=["embedded", "on_kafka"])
def site(request):
    return request.getfixturevalue(request.param)
