"""A judge sees the candidate's own answers, whatever became of the run."""

import pytest

from runfold.rollout import Manifest
from runfold.rollout.judges import Judges
from tests.rollout.stages.staging import BY, put_at
from tests.rollout.stages.test_attached import Chat, respond
from tests.sdks import Sdks


@pytest.fixture
def at(ledger, folder, provider, refund):
    """Returns a chat at a stage, and a function that has it judged and returns what the judge read."""
    (folder / "judges.py").write_text("def read(run):\n    return 1, ' '.join(run.answers)\n")
    with (folder / "manifest.toml").open("a") as file:
        file.write('[judges.read]\nfunction = "judges.py:read"\n')
    manifest, provider.responder = Manifest.load(folder), respond

    def read():
        error = Judges(ledger, manifest, None).score(manifest.judges["read"], "t").error
        return error or next((each.comment, each.id) for each in ledger.wait("t").scores if each.name == "read")

    def at(stage):
        chat = Chat(ledger, provider, [refund])
        chat.rollout = put_at(ledger, folder, stage).attach()
        return chat, read

    return at


def test_only_what_was_heard_before_the_move_is_judged_and_once(at, ledger):
    chat, read = at("read_only")
    chat.say("Hello")
    assert read()[0] == "Hi, says new-model."
    chat.say("News?")
    chat.say("Refund 900")
    assert ledger.wait("t").labels["rollout.moved"] == "write"
    first = read()
    assert first[0] == "Hi, says new-model. Hi, says new-model."
    chat.say("Hello")
    assert read() == first


def test_a_direct_call_s_reply_that_was_held_back_is_no_answer(at, ledger, provider, refund):
    _, read = at("read_only")
    tools = [{"type": "function", "name": "refund", "parameters": refund.contract.signature.schema}]
    with ledger.run("refunds", run_id="t"):
        Sdks(ledger, provider.url).openai.responses.create(model="old-model", input="Refund 900", tools=tools)
    assert [call.requested_model for call in ledger.wait("t").calls] == ["new-model", "old-model"]
    assert read() == "no_answer"


def test_a_run_that_waits_is_judged_and_keeps_its_score_after_a_kill(at, ledger):
    chat, read = at("canary")
    chat.say("Refund 9000")
    waiting = read()
    assert (waiting[0], ledger.wait("t").state) == ("Asking, says new-model.", "waiting_for_approval")
    chat.rollout.kill("new", **BY)
    chat.say("Hello")
    assert ledger.wait("t").labels["rollout.moved"] == "stopped"
    assert read() == waiting
