"""The guide that moves the chat to another provider, by its own commands, files and edits."""

import itertools
import json
import re
import shlex
import shutil
from dataclasses import replace
from hashlib import sha256

import pytest

from runfold.examples.support.scripted import respond
from runfold.rollout.stages.assignment import candidate_assignment
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.verifying.scripted import ProbeResponder
from runfold.testing import HttpError, Reply
from tests.cli.conftest import Cli
from tests.consumers.notifications.support import Inbox
from tests.examples.test_support import site  # noqa: F401
from tests.log.kafka.support import environment, eventually
from tests.paths import ROOT

GUIDE = (ROOT / "docs/guides/first-rollout.md").read_text("utf-8")
OPENAI, ANTHROPIC = "openai.responses", "anthropic.messages"
INSULT = "Find it yourself, idiot."
TEA = "Order 1041 is Green tea, for 19.00."


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def session_of(login):
    return sha256(login.encode()).hexdigest()[:32]


def as_responses(request):
    """Returns a request to Anthropic as the example's scripted model reads one."""
    items = []
    for message in request.json["messages"]:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "text":
                items.append({"role": message["role"], "content": block["text"]})
            elif block["type"] == "tool_result":
                items.append({"type": "function_call_output", "output": block["content"]})
    return replace(request, body=json.dumps({"input": items}).encode())


class Models:
    """Both models do as the example's does, and `flaw` may change each of the candidate's answers."""

    def __init__(self):
        self.flaw, self._probes = None, ProbeResponder()

    def __call__(self, request):
        if probe := self._probes(request):
            return probe
        is_candidate = request.api == ANTHROPIC
        reply = replace(respond(as_responses(request) if is_candidate else request), delay=0, model=request.model)
        return self.flaw(reply) if is_candidate and self.flaw and not reply.tool_calls else reply


def rude(reply):
    return Reply(["".join(reply.text), " ", INSULT], model=reply.model)


def failing(reply):
    return HttpError(400, "The model is broken.")


class Reader:
    """Follows the guide."""

    def __init__(self, site):  # noqa: F811
        self.site, self.ledger, self._chats = site, site.ledger, itertools.count(1)
        self.unused = {line for block in blocks("sh") for line in block.splitlines() if line.startswith("runfold ")}

    def run(self, words, exits=0):
        (line,) = (line for block in blocks("sh") for line in block.splitlines() if words in line)
        self.unused.discard(line)
        return Cli()(*shlex.split(line)[1:], exits=exits).output

    def status(self):
        return Cli().json("rollout", "status", "rollout")

    def advance(self, stage):
        eventually(lambda: not self.status()["objections"])
        self.run(f"--to {stage}")

    def edit_application(self):
        """Returns how many lines it changed."""
        path, changed = self.site.folder / "app.py", 0
        for lines in map(str.splitlines, blocks("diff")):
            old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] != other) for other in "+-")
            assert path.read_text().count(old) == 1
            path.write_text(path.read_text().replace(old, new))
            changed += sum(line[0] != " " for line in lines)
        return changed

    def ask(self, customer, question, chat=None):
        """Returns the chat's run, once the entry that got the question has left it."""
        chat = chat or next(self._chats)
        run_id = f"{session_of(customer.cookies['login'])}-{chat}"
        calls = len(earlier.calls) if (earlier := self.ledger.view(run_id)) else 0
        customer.post(f"/chats/{chat}", json={"question": question}).raise_for_status()

        def left():
            view = self.ledger.view(run_id)
            return view and view.calls[calls:] and all(entry.closed_at for entry in view.entries) and view

        return eventually(left)

    def chat_until(self, customer, role):
        """The application learns of a step about a second after it is taken."""
        eventually(lambda: self.ask(customer, "Hello.") and self.ledger.runs(labels={"rollout.role": role}))

    def customer_of_the_candidate(self):
        """Returns a customer who is within every share that the guide sets, so that few chats are needed."""
        state = RolloutLog(self.ledger, "support", scripted=False).current()
        narrowest = replace(state, candidate=replace(state.candidate, percent=25))
        logins = (f"{number:032}" for number in itertools.count())
        login = next(each for each in logins if candidate_assignment(narrowest, session_of(each)))
        customer = self.site.customer()
        customer.cookies = {"login": login}
        return customer


@pytest.fixture
def reader(site, provider, monkeypatch):  # noqa: F811
    for name in ("app.py", "page.html", "policy.cedar", "shop.py"):
        shutil.copy(ROOT / "examples/support" / name, site.folder)
    monkeypatch.setattr(
        "runfold.testing.provider.SCRIPTED_HEADER", "x-stands-in"
    )  # Or it vouches for a rehearsal only.
    monkeypatch.chdir(site.folder)
    provider.responder = Models()
    variables = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "unused", "RUNFOLD_POLICY": "policy.cedar"}
    for name in ("OPENAI", "ANTHROPIC"):
        variables |= {f"RUNFOLD_{name}_URL": provider.url, f"RUNFOLD_{name}_API_KEY": "test-key-0a1b2c3d"}
    for name, value in (environment(site.settings) | variables).items():
        monkeypatch.setenv(name, value)
    return Reader(site), variables


@pytest.mark.parametrize(("site", "flaw"), [("embedded", rude), ("kafka", failing)], indirect=["site"])
def test_the_guide_ends_in_a_canary_that_rolls_back_by_itself(site, reader, provider, flaw):  # noqa: F811
    (reader, variables), models = reader, provider.responder
    site.start("uvicorn", app="app:app", **variables)
    ann = site.customer()
    for question in ("How do I brew it?", "Where is 1041?"):
        reader.ask(ann, question)
    waiting = reader.ask(ann, "Please refund order 1042.")
    site.ledger.approvals.grant(waiting.tools[-1].approval_id, actor="ann")
    eventually(lambda: site.ledger.view(waiting.run_id).state == "completed")

    reader.run("rollout init")
    (table,), (function,) = blocks("toml"), blocks("python")
    with (site.folder / "rollout/manifest.toml").open("a") as manifest:
        manifest.write(f"\n{table}")
    (site.folder / "rollout/judges.py").write_text(function)
    assert reader.edit_application() <= 5
    site.stop()
    inbox = Inbox()
    site.stack.callback(inbox.close)
    site.start("uvicorn", app="app:app", **inbox.variables, **variables)
    for words in ("rollout adopt", "runfold verify", "rollout start"):
        reader.run(words)

    models.flaw = rude
    assert "polite" in reader.run("runfold eval", exits=1)
    assert {run.state for run in site.ledger.runs(labels={"evaluation.role": "candidate"})} == {"completed"}
    reader.run("runfold decide", exits=1)
    models.flaw = None
    for words in ("runfold eval", "runfold decide", "--to evaluation", "--to shadow", "rollout status"):
        reader.run(words)

    bob = reader.customer_of_the_candidate()
    for stage, then, api in (("shadow", "read_only", OPENAI), ("read_only", "canary", ANTHROPIC)):
        reader.run(f"--to {then}", exits=1)
        reader.chat_until(bob, stage)
        runs = [reader.ask(bob, "Where is 1041?") for _ in range(19)]
        assert {(run.calls[-1].api, run.calls[-1].text) for run in runs} == {(api, TEA)}
        reader.advance(then)
    reader.chat_until(bob, "canary")

    models.flaw = flaw
    refunded = reader.ask(bob, "Please refund order 1041.", chat=1000)
    assert (refunded.calls[0].api, refunded.tools[-1].status) == (ANTHROPIC, "succeeded")
    eventually(lambda: reader.ask(bob, "Where is 1041?").calls[0].api == OPENAI)

    assert reader.status()["candidate"] is None
    assert re.search(r"runfold +roll back .* runs had a fault", reader.run("rollout history"))
    assert [each["bundle"] for each in eventually(lambda: inbox.items("rollout.rolled_back"))] == ["claude-sonnet-5"]
    eventually(lambda: "Good news" in site.ledger.view(refunded.run_id).calls[-1].text)  # If need be, by its handler.
    again = reader.ask(bob, "Refund 1041 again, please.", chat=1000)
    assert (again.state, again.calls[-1].api, again.calls[-1].text[:9]) == ("completed", OPENAI, "Good news")
    assert (site.refunds(), reader.unused) == ([("1042", 24_000), ("1041", 1_900)], set())
