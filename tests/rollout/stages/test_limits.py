"""A turn that ends at a limit, without an answer."""

import contextlib

import openai
import pytest

from runfold.testing import Reply, ToolCall
from runfold.workflows import tool
from tests.rollout.stages.staging import AGENT, BY, write_folder
from tests.rollout.stages.test_attached import Chat
from tests.rollout.stages.test_outcomes import Traffic

LIMIT = "a turn reached its limit without an answer"


@tool("read")
def read_note(order: str) -> str:
    return "It is on its way."


READS = Reply(tool_calls=[ToolCall("read_note", {"order": "1"})])


@pytest.fixture
def folder(tmp_path, refund):
    return write_folder(tmp_path / "refunds", [refund, read_note])


def test_a_turn_at_the_loops_limit_has_failed_unless_the_stable_side_loops_too(at, ledger, provider, refund):
    rollout, chat = at("canary", max_fault_percent=5).attach(), Chat(ledger, provider, [refund, read_note])
    provider.responder = lambda request: READS
    for run_id in ("left", "again", "third"):
        assert chat.say("Hello", run_id, {"max_turns": 2}).reason == "turn_limit"
    provider.script(READS, Reply(tool_calls=[ToolCall("refund", {"order": "1", "cents": 100})]))
    chat.say("Hello", "late", {"max_turns": 2})
    provider.responder = lambda request: Reply("Hi.")
    for run_id in ("again", "late"):
        assert chat.say("News?", run_id).state == "completed"
    provider.script(READS, Reply(tool_calls=[ToolCall("refund", {"order": "2", "cents": 9000})]))
    assert chat.say("Hello", "waits", {"max_turns": 3}).state == "waiting_for_approval"
    traffic = rollout.status().traffic
    assert (traffic.faults, traffic.pending) == (dict.fromkeys(["left", "again", "third", "late"], LIMIT), 1)

    rollout.flag(False, **BY)
    provider.script(READS, READS)
    chat.say("Hello", "stable", {"max_turns": 2})
    assert (len(rollout.status().traffic.excused), rollout.watcher.look()) == (4, None)


def test_a_loop_of_ones_own_that_gives_up_has_failed_and_one_that_hands_a_request_on_has_not(at, provider, refund):
    def loop(*names):
        def work(session):
            for name in names:
                provider.script(Reply(tool_calls=[ToolCall(name, {"order": "1"})]))
                canary.create(model="new-model", input="Hi")
                if name == "read_note":
                    read_note("1")

        return work

    canary = Traffic(at("canary"), provider, refund)
    for run_id, names in {
        "guarded": ["read_note"] * 3,
        "unguarded": ["look_up"] * 3,
        "one-round": ["look_up"],
        "asks-its-caller": ["read_note", "ask_user"],
    }.items():
        canary.rollout.serve(loop(*names), run_id=run_id, tools=[refund, read_note], **AGENT)
    canary.rollout.serve(loop("final", "final"), run_id="output", tools=[refund, read_note], output_tools=["final"])
    assert canary.report().faults == {"guarded": LIMIT, "unguarded": LIMIT}


def test_a_run_that_spends_its_own_cap_has_failed(at, ledger, provider, refund):
    def spend(session):
        with contextlib.suppress(openai.APIStatusError):
            for model in ("gpt-5", session.bundle.target.model):
                canary.create(model=model, input="Hi")

    canary = Traffic(at("canary"), provider, refund)
    canary.rollout.serve(spend, run_id="t", tools=[refund, read_note], spend_cap=0.000001)
    assert canary.report().faults == {"t": "it reads failed (spend_cap)"}
    with canary.on_stable():
        canary.rollout.serve(spend, tools=[refund, read_note], spend_cap=0.000001)
    assert list(canary.report().excused) == ["t"]
