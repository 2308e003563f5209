"""The first guide's application, started and approved by the guide's own commands."""

import contextlib
import json
import re
import shlex
import sqlite3
import subprocess
import sys
import threading
from dataclasses import replace

import httpx2
import pytest
from playwright.sync_api import expect

from runfold import Ledger, Settings
from runfold.examples.support.scripted import respond
from runfold.testing import HttpError, Stall
from tests.console.conftest import browser  # noqa: F401
from tests.log.kafka.support import Worker, environment, eventually, settings_for
from tests.paths import ROOT

GUIDE = (ROOT / "docs/guides/chat-application.md").read_text("utf-8")
APP = "runfold.examples.support.app:app"
ASKING = "I am asking for your refund. Above 50.00, a colleague has to approve it."
WAITING = "Your refund still waits for a colleague's approval. I will write here as soon as I know."
PAID = "Good news: 240.00 for order 1042 is on its way back."


def command(start, **values):
    (line,) = re.findall(rf"^{start}.*", GUIDE, re.MULTILINE)
    words = [values.get(word, word) for word in shlex.split(line)]
    return [sys.executable, "-m", *(words[2:] if words[0] == "python" else words)]


class Site:
    def __init__(self, settings, folder, stack):
        self.settings, self.folder, self.stack = settings, folder, stack
        self.ledger = stack.enter_context(Ledger(settings))

    def start(self, start="python -m runfold.examples.support", app=APP, **variables):
        log, variables = self.folder / "app.log", environment(self.settings) | variables
        with log.open("w") as file:
            arguments = [*command(start, **{APP: app}), "--port", "0"]
            self.process = subprocess.Popen(arguments, env=variables, cwd=self.folder, stdout=file, stderr=file)
        self.stack.callback(lambda process=self.process: (process.kill(), process.wait(), print(log.read_text())))
        eventually(lambda: "running on" in log.read_text() or self.process.poll() is not None)
        (self.url,) = re.findall(r"running on (\S+)", log.read_text())

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def customer(self):
        limits = httpx2.Limits(keepalive_expiry=1)  # Uvicorn closes an idle connection after 5 s, the client's default.
        client = self.stack.enter_context(httpx2.Client(base_url=self.url, timeout=60, limits=limits))
        client.get("/").raise_for_status()
        return client

    def settled(self, state, calls):
        """Returns the only run, once nothing writes to it."""

        def view():
            runs = [self.ledger.view(run.run_id) for run in self.ledger.runs(state=state)]
            return runs and len(runs[0].calls) >= calls and runs[0]

        return eventually(view)

    def grant(self):
        (approval_id,) = {use.approval_id for use in self.settled("waiting_for_approval", 3).tools} - {None}
        arguments = command("runfold approvals grant", APPROVAL=approval_id)
        subprocess.run(arguments, env=environment(self.settings), cwd=self.folder, check=True)

    def refunds(self):
        with contextlib.closing(sqlite3.connect(self.folder / "shop.db")) as db:
            has_table = db.execute("SELECT name FROM sqlite_master").fetchone()
            return db.execute("SELECT order_id, cents FROM refunds").fetchall() if has_table else []


@pytest.fixture
def site(request, tmp_path):
    with contextlib.ExitStack() as stack:
        settings = Settings.load(dir=tmp_path / "ledger")
        if request.param == "kafka":
            kafka, prefix, database = map(request.getfixturevalue, ("kafka", "topic_prefix", "postgres_url"))
            settings = settings_for(kafka, prefix, tmp_path, database_url=database)
            stack.callback(Worker(settings, tmp_path).close)
        yield Site(settings, tmp_path, stack)


def ask(customer, question):
    return customer.post("/chats/1", json={"question": question}).raise_for_status().json()


def replies(customer, token):
    """Yields the text of each reply that has one, until the run has ended."""
    with customer.stream("GET", "/replies", params={"token": token}) as response:
        text = ""
        for line in response.raise_for_status().iter_lines():
            message = json.loads(line[5:]) if line.startswith("data:") else {}
            text += message.get("text", "")
            if message.get("type") == "stop" and text:
                yield text
                text = ""


def test_it_has_fewer_than_80_lines():
    assert len((ROOT / "examples/support/app.py").read_text("utf-8").splitlines()) < 80


@pytest.mark.parametrize("site", ["embedded", "kafka"], indirect=True)
def test_a_refund_that_is_approved_later_is_paid_once_and_answered_once(site):
    site.start()
    ann, bob = site.customer(), site.customer()
    open_page = replies(ann, ask(ann, "Please refund order 1042."))
    assert next(open_page) == ASKING
    ask(ann, "Any news?")
    assert (next(open_page), site.refunds()) == (WAITING, [])

    site.grant()

    assert list(open_page) == [PAID]
    run = site.settled("completed", 4)
    assert (site.refunds(), len(run.calls)) == ([("1042", 24_000)], 4)
    assert "a person approves" in run.spans[0].output
    assert run.session not in (None, ann.cookies["login"])
    history = ann.get("/chats/1").json()
    assert [each["text"] for each in history["questions"]] == ["Please refund order 1042.", "Any news?"]
    assert list(replies(ann, history["token"])) == [ASKING, WAITING, PAID]

    assert bob.get("/chats/1").json()["questions"] == []
    assert list(replies(bob, ask(bob, "Where is 1041?"))) == ["Order 1041 is Green tea, for 19.00."]
    assert httpx2.get(f"{site.url}/chats/1", cookies={"login": run.session}).json()["questions"] == []
    assert httpx2.get(f"{site.url}/chats/1").status_code == 422

    assert list(replies(ann, ask(ann, "Refund 1042 again.")))[3:] == [ASKING, PAID]
    assert site.refunds() == [("1042", 24_000)]


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_an_answer_that_fails_does_not_cut_the_customers_next_request(site, provider):
    fails = threading.Event()

    def responder(request):
        if b"Break" in request.body and fails.wait(60):
            return HttpError(400)
        return replace(respond(request), delay=0)

    provider.responder = responder
    site.start("uvicorn", OPENAI_BASE_URL=provider.url + "/v1", OPENAI_API_KEY="unused")
    ann = site.customer()
    token = ask(ann, "Please refund order 1042.")
    waiting = site.settled("waiting_for_approval", 1)
    ann.post("/chats/2", json={"question": "Break."}).raise_for_status()
    open_page = replies(ann, token)
    assert next(open_page) == ASKING

    fails.set()
    eventually(lambda: "BadRequestError" in (site.folder / "app.log").read_text())
    site.ledger.approvals.grant(waiting.tools[-1].approval_id, actor="ann")

    assert list(open_page) == [PAID]
    assert len(site.ledger.runs(state="failed")) == 1


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_the_page_survives_a_reload_and_shows_the_late_answer(site, provider, browser):  # noqa: F811
    stall, question = Stall(), "Please refund order 1042. <b>Now</b>"

    def stalling(request):
        reply = replace(respond(request), delay=0)
        return replace(reply, stall=stall, after=3) if "".join(reply.text) == ASKING else reply

    provider.responder = stalling
    site.start("uvicorn", OPENAI_BASE_URL=provider.url + "/v1", OPENAI_API_KEY="unused")
    with browser.new_page(viewport={"width": 700, "height": 480}) as page:
        errors, lines = [], page.locator("#chat p")
        page.on("pageerror", errors.append)

        def send(text):
            page.get_by_label("Your message").fill(text)
            page.get_by_role("button", name="Send").click()

        page.goto(site.url)
        send(question)
        expect(lines).to_have_text([question, "I am asking"])
        page.reload()
        expect(lines).to_have_text([question, "I am asking"])
        stall.release()
        expect(lines).to_have_text([question, ASKING])
        send("Any news?")
        expect(lines).to_have_text([question, ASKING, "Any news?", WAITING])

        site.grant()

        expect(lines).to_have_text(whole := [question, ASKING, "Any news?", WAITING, PAID])
        page.reload()
        expect(lines).to_have_text(whole)
        page.screenshot(path=site.folder / "chat.png")

    assert (errors, site.refunds()) == ([], [("1042", 24_000)])
