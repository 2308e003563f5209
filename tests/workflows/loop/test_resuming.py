"""A conversation restored from the ledger."""

import base64
import json
import re
import signal
import subprocess
import sys

import pytest

from runfold import Ledger
from runfold.schemas import Api
from runfold.testing import HttpError, Reply, Stall, ToolCall
from runfold.workflows import CannotResumeError, tool
from tests.apis import SDK_APIS
from tests.forked import Forked
from tests.log.kafka.support import Worker, eventually, settings_for
from tests.paths import ROOT
from tests.sdks import Sdks
from tests.workflows.loop.talking import ENTRY, KEYS, reads, talk
from tests.workflows.shop import DONE, asks

SIGNATURE = base64.b64encode(bytes(range(256))).decode()
LARGE = Reply(
    "Un moment…", reasoning="Hm.", signature=SIGNATURE, tool_calls=[ToolCall("refund", {"order": "1", "cents": 90_000})]
)


def test_the_manuals_example_runs(provider, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/loop.md").read_text("utf-8"), re.DOTALL)[:1]
    (tmp_path / "policy.cedar").write_text('permit (principal, action in Action::"read", resource);')
    provider.script(asks("order_status", order="1042"), Reply("It has shipped."))
    environment = {"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": provider.url + "/v1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("completed It has shipped.\n", "")
    assert provider.requests[1].json["input"][-1]["output"] == "shipped"


@pytest.mark.parametrize("api", SDK_APIS)
def test_after_an_approval_the_provider_gets_what_it_would_have_got(ledger, policy_file, provider, shop, api):
    tools = [shop.refund_tool()]
    provider.script(LARGE, DONE)
    waiting = talk(ledger, provider.url, tools, api)
    assert reads(waiting) == reads(ledger.wait("r")) == ("waiting_for_approval", "approval_open")
    with Ledger(policy=policy_file) as other:
        assert reads(talk(other, provider.url, tools, api, prompt=None)) == reads(waiting)
        assert (len(provider.requests), shop.sends) == (1, 0)
        other.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
        for sync in (False, True):
            outcome = talk(other, provider.url, tools, api, prompt=None, sync=sync)
            assert (reads(outcome), reads(other.wait("r"))) == (("completed", None),) * 2
            assert (outcome.text, len(provider.requests), shop.sends) == ("It is done.", 2, 1)
    assert provider.requests[1].json[KEYS[api]][:-1] == waiting.conversation
    if api == Api.GEMINI_GENERATE_CONTENT:  # The SDK holds it as bytes, and writes those in the URL-safe alphabet.
        sent = provider.requests[1].json["contents"][1]["parts"][-1]["thoughtSignature"]
        assert base64.urlsafe_b64decode(sent) == base64.b64decode(SIGNATURE)
    elif api != Api.OPENAI_CHAT:
        assert json.dumps(SIGNATURE).encode() in provider.requests[1].body


@pytest.mark.parametrize("api", SDK_APIS)
@pytest.mark.parametrize("script", [(None, asks(), DONE), (asks(), None, DONE)], ids=["first", "second"])
def test_a_call_that_failed_is_sent_again_byte_for_byte(ledger, provider, shop, api, script):
    provider.script(*(each or HttpError(400) for each in script))
    with pytest.raises(Exception, match="Scripted error"):
        talk(ledger, provider.url, [shop.refund_tool()], api)
    outcome, failed = talk(ledger, provider.url, [shop.refund_tool()], api, prompt=None), script.index(None)
    assert (outcome.state, ledger.wait("r").state, shop.sends) == ("completed", "completed", 1)
    assert provider.requests[failed].body == provider.requests[failed + 1].body


VICTIM = """
import os, signal, sys
from runfold import Ledger
from tests.workflows.loop.talking import talk
from tests.workflows.shop import Shop

url, policy = sys.argv[1:]
shop = Shop()
shop.after.append(lambda: os.kill(os.getpid(), signal.SIGKILL))
talk(Ledger(policy=policy), url, [shop.refund_tool(timeout=2)])
"""


def test_after_kill_9_between_the_effect_and_its_receipt(ledger, provider, shop, policy_file):
    provider.script(asks(), DONE)
    assert Forked(VICTIM, provider.url, policy_file, cwd=ROOT).wait() == -signal.SIGKILL
    landed = shop.refund_tool(reconcile=lambda operation: {"id": "re_0", "cents": 900})
    outcome = talk(ledger, provider.url, [landed], prompt=None, entry={"takes_over": True})
    assert (outcome.state, ledger.wait("r").state, shop.sends) == ("completed", "completed", 0)
    assert "re_0" in provider.requests[1].json["input"][-1]["output"]


def test_after_kill_9_during_a_model_call(ledger, provider, shop, policy_file):
    stall = Stall()
    provider.script(Reply("Lost.", stall=stall), asks(), DONE)
    with Forked(VICTIM, provider.url, policy_file, cwd=ROOT) as victim:
        try:
            stall.wait(60)
            eventually(lambda: ledger.wait("r").calls)
            assert victim.poll() is None
        finally:
            victim.kill()
    with pytest.raises(CannotResumeError, match="takes_over=True"):
        talk(ledger, provider.url, [shop.refund_tool()], prompt=None)
    outcome = talk(ledger, provider.url, [shop.refund_tool()], prompt=None, entry={"takes_over": True})
    assert (outcome.state, ledger.wait("r").state, shop.sends) == ("completed", "completed", 1)


def test_an_earlier_answer_is_not_taken_for_that_of_a_turn_that_failed_before_its_call(ledger, provider):
    provider.script(DONE, DONE)
    talk(ledger, provider.url, [])
    assert talk(ledger, provider.url, [], prompt=None).state == "completed"
    with pytest.raises(KeyError), ledger.run("refunds", **ENTRY):
        raise KeyError("before the second message was sent")

    with pytest.raises(CannotResumeError, match="may have had a message"):
        talk(ledger, provider.url, [], prompt=None)
    assert ledger.wait("r").state == "failed"
    assert (talk(ledger, provider.url, [], prompt="Again").state, ledger.wait("r").state) == ("completed", "completed")


def test_a_tools_own_model_call_is_not_the_conversation(ledger, provider, shop):
    @tool("read")
    def summarize() -> str:
        return Sdks(ledger, provider.url).call(streamed=False).output_text

    tools = [summarize, shop.refund_tool()]
    provider.script(Reply(tool_calls=[ToolCall("summarize"), *LARGE.tool_calls]), Reply("One."), Reply("Two."), DONE)
    ledger.approvals.grant(talk(ledger, provider.url, tools).waiting_on.approval_id, actor="dana")
    assert (talk(ledger, provider.url, tools, prompt=None).text, shop.sends) == ("It is done.", 1)


@pytest.mark.parametrize(
    ("settings", "prompt", "cause"),
    [
        ({"capture": "metadata"}, "hi", "not captured"),
        ({"redact": lambda text: text.replace("4111", "*")}, "Card 4111", "request was redacted"),
        ({"redact": lambda text: text.replace("moment", "*")}, "hi", "reply was redacted"),
        ({}, [{"role": "user", "content": [{"image_url": "https://example.com/a?sig=abcdefgh12"}]}], "a credential"),
    ],
)
def test_content_that_was_not_kept(clean_environment, policy_file, provider, shop, settings, prompt, cause):
    provider.script(LARGE)
    with Ledger(policy=policy_file, **settings) as ledger:
        waiting = talk(ledger, provider.url, [shop.refund_tool()], prompt=prompt)
        ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
        with pytest.raises(CannotResumeError, match=cause):
            talk(ledger, provider.url, [shop.refund_tool()], prompt=None)
    assert (shop.sends, len(provider.requests)) == (0, 1)


def test_other_runs_that_cannot_be_resumed(ledger, provider, monkeypatch):
    with pytest.raises(CannotResumeError, match=r"no model call.*`input`"):
        talk(ledger, provider.url, [], prompt=None)
    provider.script(asks())
    talk(ledger, provider.url, [], max_turns=1)
    with pytest.raises(CannotResumeError, match=r"was to openai\.responses"):
        talk(ledger, provider.url, [], Api.OPENAI_CHAT, prompt=None)
    monkeypatch.setattr(ledger._runtime.backend, "fetch", lambda *place: [])
    with pytest.raises(CannotResumeError, match="left the log"):
        talk(ledger, provider.url, [], prompt=None)


def test_on_another_machine_through_kafka(kafka, topic_prefix, postgres_url, tmp_path, policy_file, provider, shop):
    first, second = (
        settings_for(kafka, topic_prefix, tmp_path / name, database_url=postgres_url, policy=policy_file)
        for name in "ab"
    )
    prompt, tools, api = "x" * 1_200_000, [shop.refund_tool()], Api.ANTHROPIC_MESSAGES
    provider.script(LARGE, DONE)
    worker = Worker(first, tmp_path / "worker")
    try:
        worker.await_log("Folding partitions")
        with Ledger(first) as ledger:
            waiting = talk(ledger, provider.url, tools, api, prompt=prompt)
        with Ledger(second) as ledger:
            ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
            outcome = talk(ledger, provider.url, tools, api, prompt=None)
            assert (outcome.state, ledger.wait("r", 60).state, shop.sends) == ("completed", "completed", 1)
    finally:
        worker.close()
    assert provider.requests[1].json["messages"][:-1] == waiting.conversation
