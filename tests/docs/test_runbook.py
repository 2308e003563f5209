"""Each incident of the runbook is made to happen, and the page's own commands must show what the page says.

An incident is a generator that yields before each `console` block of its section. Times and random ids differ from the
page's; an id that a command showed stands for the real one in later commands. `...` stands for what is left out.
"""

import contextlib
import re
import shlex
from datetime import datetime, timedelta
from pathlib import Path

import openai
import pytest
from typer.testing import CliRunner

from runfold import Ledger, UnknownEventError
from runfold.cli import app
from runfold.projections.store.notification_tables import notifications
from runfold.testing import HttpError, Reply
from runfold.workflows import InDoubtError, ToolError, tool
from tests.consumers.notifications.support import Inbox, fail, rows
from tests.handlers.desk import Desk
from tests.log.kafka.support import eventually
from tests.ops.quarantine.scene import reply_with
from tests.paths import ROOT
from tests.rollout.stages.staging import put_at, write_folder
from tests.sdks import Sdks
from tests.workflows.shop import POLICY, Shop

PAGE = ROOT / "docs/operations/runbook.md"
RANDOM_ID = r"\b[0-9a-f]{16,32}\b"
VARYING = r"(?:\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d(?:\.\d+)?|\+?\b\d[\d,.]* ?(?:ms|s|m)\b|[\d,]+ bytes"


def ask(ledger, provider, prompt, model="gpt-5"):
    client = Sdks(ledger, provider.url).openai
    return list(client.responses.create(model=model, input=prompt, stream=True))


def a_refund_in_doubt(provider):
    shop = Shop()

    @tool("write", key="order", amount="cents", postcondition=lambda operation, result: True)
    def refund(order: str, cents: int) -> None:
        shop.send(order, cents)

    shop.after.append(ConnectionError("Connection reset by peer"))
    Path("policy.cedar").write_text(POLICY)
    options = {"run_id": "ticket-881", "tenant": "acme", "principal": "agent", "consequential": True}
    with Ledger(policy="policy.cedar") as ledger:

        def work():
            with ledger.run("refunds", labels={"order": "1042"}, **options):
                provider.script(Reply("It is refundable."))
                ask(ledger, provider, "Is order 1042 refundable?")
                try:
                    refund("1042", 900)
                except ToolError as error:
                    if error.result.error != "already_done":
                        raise

        with pytest.raises(InDoubtError):
            work()
        yield
        yield
        yield
        work()
        yield
    assert shop.sends == 1


def a_new_event_type(provider):
    with Ledger() as ledger:

        def work(run_id, consequential=True):
            provider.script(reply_with("response.audit.delta"))
            with ledger.run("refunds" if consequential else "support", run_id=run_id, consequential=consequential):
                ask(ledger, provider, "Is it refundable?")

        for run_id in ("ticket-901", "ticket-902", "ticket-903"):
            with pytest.raises(UnknownEventError):
                work(run_id)
        work("chat-17", consequential=False)
        yield
        yield
        yield
        yield
        assert ledger.quarantine.allowances()  # Or it would know a second later.
        work("ticket-901")
        yield


def a_bad_release(provider):
    good, cut, refused = Reply(["Your order ", "has shipped."]), Reply("Your order ", cut=True), Reply(refusal="No.")
    releases = {"v41": ("gpt-5", [good, good]), "v42": ("gpt-5-mini", [cut, cut, refused])}
    numbers = iter(range(1, 9))
    for release, (model, replies) in releases.items():
        with Ledger(release=release) as ledger:
            for reply in replies:
                provider.script(reply)
                with ledger.run("support", run_id=f"chat-{next(numbers)}"):
                    ask(ledger, provider, "Where is my order?", model)
    yield
    yield
    yield
    yield


def a_handler_that_gave_up(provider):
    Path("policy.cedar").write_text(POLICY)
    with Ledger(policy="policy.cedar") as ledger:
        desk = Desk(ledger)
        desk.workflow, desk.run_id = "refunds", "ticket-950"
        desk.granted()
        desk.handle(lambda run: {}["customer"])
        desk.resume(desk.queue)
        yield
        yield


def a_receiver_that_is_gone(provider):
    with contextlib.closing(Inbox()) as inbox, pytest.MonkeyPatch.context() as patch:
        for name, value in inbox.variables.items():
            patch.setenv(name, value)
        inbox.answers.append(410)
        with Ledger() as ledger:
            fail(ledger, "ticket-950")
            eventually(lambda: any(row.error for row in rows(ledger, notifications)))
        yield
        yield
        with Ledger():
            inbox.await_run("ticket-950")


def a_canary_that_was_rolled_back(provider):
    with Ledger() as ledger:
        rollout = put_at(ledger, write_folder(Path("refunds"), []), "canary", scripted=False, max_fault_percent=5)
        provider.responder = lambda request: HttpError(404)
        for number in range(4):
            with contextlib.suppress(openai.NotFoundError):
                rollout.serve(lambda _: ask(ledger, provider, "Hi.", "new-model"), run_id=f"ticket-{960 + number}")
        assert rollout.watcher.look()
    yield
    yield


INCIDENTS = {
    "Was order 1042 refunded?": a_refund_in_doubt,
    "Every consequential run has failed since 02:10": a_new_event_type,
    "Replies are cut or refused since the last release": a_bad_release,
    "A handler has given up": a_handler_that_gave_up,
    "A candidate was rolled back": a_canary_that_was_rolled_back,
    "Notifications have stopped arriving": a_receiver_that_is_gone,
}


def blocks_by_title():
    sections = (each.partition("\n") for each in PAGE.read_text("utf-8").split("\n## ")[1:])
    return {title: blocks for title, _, text in sections if (blocks := re.findall(r"```console\n(.*?)```", text, re.S))}


def plain(line):
    return " ".join(re.sub(VARYING, "TIME", line).split())


class Shell:
    def __init__(self):
        self.variables, self.ids = {"USER": "ann"}, {}
        self.began = f"{datetime.now().astimezone() - timedelta(minutes=1):%H:%M}"

    def run(self, line, expected):
        line = re.sub(RANDOM_ID, lambda match: self.ids[match[0]], line)
        line = re.sub(r"(?<=--since )\d\d:\d\d", self.began, line)  # The page's own may pass during the incident.
        words = [re.sub(r"\$(\w+)", lambda match: self.variables[match[1]], word) for word in shlex.split(line)]
        if words[0] == "export":
            self.variables.update(word.split("=", 1) for word in words[1:])
            return
        assert words[0] == "runfold"
        result = CliRunner().invoke(app, words[1:], env=self.variables, catch_exceptions=False)
        print(f"$ {line}\n{result.output}", end="")
        assert result.exit_code == 0
        assert expected, "The page must say what a command shows."
        shown = map(plain, result.stdout.splitlines())
        for wanted in map(plain, expected):
            parts = (re.escape(part.strip()) for part in wanted.split("..."))
            pattern = re.sub(RANDOM_ID, f"({RANDOM_ID})".replace("\\", "\\\\"), ".*".join(parts))
            match = next(filter(None, (re.fullmatch(pattern, each) for each in shown)), None)
            assert match, f"`{line}` does not show this, or not in this order: {wanted}"
            self.ids.update(zip(re.findall(RANDOM_ID, wanted), match.groups(), strict=True))


def test_the_page_has_these_incidents():
    assert list(blocks_by_title()) == list(INCIDENTS)


@pytest.mark.parametrize("title", INCIDENTS)
def test_an_incident(title, provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = Shell()
    with contextlib.closing(INCIDENTS[title](provider)) as incident:
        for block, _ in zip(blocks_by_title()[title], incident, strict=True):
            for entry in re.split(r"^\$ ", block, flags=re.M)[1:]:
                line, *expected = entry.splitlines()
                shell.run(line, [each for each in expected if each.strip() not in ("", "...")])
