"""A chat with a handler: its customer hears of each result once, and its run reads completed only then."""

import contextlib
import json
import signal
import time

import pytest

from runfold import Ledger
from runfold.testing import HttpError, Reply
from runfold.workflows import converse, current_operation, tool
from tests.forked import Forked
from tests.handlers.desk import Desk
from tests.handlers.test_resuming import runfold
from tests.log.kafka.support import eventually
from tests.sdks import Sdks
from tests.workflows.shop import DONE, POLICY, asks

KEY = "sk-" + "a1B2" * 12
LARGE = asks(order="1", cents=9000)


class Chat(Desk):
    def __init__(self, ledger, provider):
        super().__init__(ledger)
        self.create, self.outcomes = Sdks(ledger, provider.url).openai.chat.completions.create, []

    def say(self, text, **request):
        with self.enter(tools=[self.refund]) as run:
            return converse(run, self.create, model="m", append=text, **request)

    def answer(self, run, **request):
        self.outcomes.append(converse(run, self.create, model="m", **request))

    def decide(self, act, outcome):
        getattr(self.ledger.approvals, act)(outcome.waiting_on.approval_id, actor="ann")

    @property
    def answers(self):
        return [each.text for each in self.outcomes]


@pytest.fixture
def policy_file(tmp_path):
    path = tmp_path / "policy.cedar"
    path.write_text(POLICY + 'permit (principal, action == Action::"deliver", resource);')
    return path


@pytest.fixture
def chat(ledger, provider):
    return Chat(ledger, provider)


def reads(view):
    return view.state, view.reason


def hang_up(piece):
    raise BrokenPipeError


@pytest.mark.parametrize(
    ("act", "decided", "state", "sends"),
    [("grant", "approval_granted", "completed", 1), ("deny", "write_denied", "incomplete", 0)],
)
def test_a_verdict_accepts_no_later_decision(chat, provider, act, decided, state, sends):
    provider.script(LARGE, DONE)
    waiting = chat.say("Refund 1")
    with chat.enter() as run:
        run.verdict("accepted")
    chat.decide(act, waiting)
    assert chat.ledger.wait(chat.run_id).reason == decided
    chat.handle(chat.answer)

    assert (chat.resume().state, chat.answers, chat.shop.sends) == (state, ["It is done."], sends)


def test_a_verdict_accepts_no_later_settlement(ledger):
    desk = Desk(ledger, reconcile=None, postcondition=lambda *_: True, timeout=1.5, settle=0)
    operation_id = desk.lose_reply()

    def accept():
        with desk.enter() as run:
            run.verdict("accepted")
        return reads(ledger.wait(desk.run_id))

    accept()
    eventually(lambda: ledger.operations.get(operation_id).settles_at.timestamp() < time.time())
    ledger.operations.settle(operation_id, "absent", actor="ann", reason="I looked.")

    assert (reads(ledger.wait(desk.run_id)), accept()) == (("incomplete", "write_failed"), ("completed", None))


KILLED = """
import os, signal, sys
from runfold import Ledger

ledger = Ledger()
with ledger.run(sys.argv[1], run_id=sys.argv[2], tenant="acme", principal="agent"):
    ledger.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("how", ["raises", "raises, and the handler nests an entry", "is killed"])
def test_a_handler_pays_and_tells_but_hides_no_turn_that_was_lost(chat, provider, how):
    provider.script(LARGE, Reply("It waits."), DONE, Reply("Here I am."))
    waiting = chat.say("Refund 1")
    chat.say("Any news?")
    chat.decide("grant", waiting)
    if how == "is killed":
        assert Forked(KILLED, chat.workflow, chat.run_id).wait() == -signal.SIGKILL
    else:
        with contextlib.suppress(ValueError), chat.enter():
            raise ValueError

    def answer(run):
        with chat.enter() if "nests" in how else contextlib.nullcontext():
            pass
        chat.answer(run)

    chat.handle(answer)

    assert (reads(chat.resume()), chat.answers, chat.shop.sends) == (("failed", "entry_raised"), ["It is done."], 1)
    if how == "is killed":
        assert reads(chat.outcomes[0]) == ("incomplete", "message_lost")
        assert ["may have had a message" in each.error for each in chat.queue()] == [True]
    chat.say("Hello?")
    assert (chat.resume(lambda: not chat.queue()).state, len(chat.calls)) == ("completed", 1)


@pytest.mark.parametrize(("tries", "state", "queued"), [(3, "completed", 0), (2, "waiting_for_tool", 1)])
def test_a_handler_at_its_turn_limit_is_called_again(chat, provider, tries, state, queued):
    provider.script(LARGE, asks(order="2", cents=1), asks(order="3", cents=1), DONE)
    chat.decide("grant", chat.say("Refund 1"))
    chat.handle(lambda run: chat.answer(run, max_turns=1), tries=tries)

    assert (chat.resume().state, len(chat.calls), len(chat.queue()), chat.shop.sends) == (state, tries, queued, tries)


def test_a_handler_that_pays_and_leaves_the_model_waiting_gives_up(chat, provider):
    provider.script(asks(order=chat.run_id, cents=9000))
    chat.decide("grant", chat.say("Refund it"))
    chat.handle(tries=2)

    assert (chat.resume().reason, len(chat.queue()), chat.shop.sends) == ("tool_requested", 1, 1)


@pytest.mark.parametrize("work", ["span", "write", "call"])
def test_other_work_does_not_deal_with_a_denial(chat, provider, work):
    provider.script(LARGE, *[Reply("Hello.")] * (work == "call"), Reply("Sorry."))
    chat.decide("deny", chat.say("Refund 1"))
    with chat.enter(), chat.ledger.span("load_history"):
        if work == "write":
            chat.refund("other", 1)
        elif work == "call":
            chat.create(model="m", messages=[{"role": "user", "content": "Hi"}])
    chat.handle(chat.answer)

    chat.resume()

    assert (chat.calls, chat.answers) == ([["approval_denied"]], ["Sorry."])


@pytest.mark.parametrize("act", ["grant", "deny", None])
@pytest.mark.parametrize("ending", ["hangs up", "is refused", "is answered"])
def test_a_result_that_a_turn_left_untold_is_told(chat, provider, act, ending):
    provider.script(LARGE if act else asks(), HttpError(400) if ending == "is refused" else Reply("It"), DONE)
    if act:
        chat.decide(act, chat.say("Refund 1"))
    with contextlib.suppress(Exception):
        chat.say("Any news?", stream=True, on_text=hang_up if ending == "hangs up" else None)
    chat.handle(chat.answer)

    chat.resume()

    told = ([], []) if ending == "is answered" else ([["result_untold"]], ["It is done."])
    assert (chat.calls, chat.answers, chat.shop.sends) == (*told, int(act != "deny"))


@pytest.mark.parametrize("fails", ["before", "after"])
def test_an_answer_is_delivered_once_by_its_id(chat, provider, fails):
    provider.script(LARGE, DONE)
    sent = {}

    @tool("write", key="answer_id", reconcile=lambda operation: sent.get(operation.id, [None])[0])
    def deliver(answer_id: str, text: str) -> dict[str, str]:
        """Send the customer an answer."""
        sent.setdefault(current_operation().id, []).append({"id": text})
        return {"id": text}

    def answer(run):
        chat.answer(run, stream=True)
        if fails == "after" or len(chat.calls) > 1:
            deliver(chat.outcomes[-1].answer_id, chat.outcomes[-1].text)
        if len(chat.calls) == 1:
            raise OSError

    waiting = chat.say("Refund 1")
    chat.decide("grant", waiting)
    chat.handle(answer)

    assert (chat.resume().state, list(sent.values())) == ("completed", [[{"id": "It is done."}]])
    assert ([each.is_repeat for each in chat.outcomes], waiting.answer_id) == ([False, True], None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"capture": "metadata"}, "not captured"), ({"redact": lambda text: text.replace("4111", "*")}, "was redacted")],
)
def test_a_handler_gives_up_at_once_on_a_conversation_that_is_not_kept(
    clean_environment, policy_file, provider, settings, cause
):
    provider.script(LARGE)
    with Ledger(policy=policy_file, **settings) as ledger:
        chat = Chat(ledger, provider)
        chat.decide("grant", chat.say("Card 4111"))
        chat.handle(chat.answer)
        chat.resume()

        assert [(each.tries, cause in each.error) for each in chat.queue()] == [(1, True)]
        assert cause in " ".join(runfold("why", chat.run_id).stdout.split())


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_goes_on_past_a_pasted_key_and_no_write_gets_its_mask(chat, provider, stream):
    provider.script(Reply(f"You sent {KEY} to me."), LARGE, asks(order="[removed]", cents=1), DONE)
    chat.say(f"My key is {KEY}", stream=stream)
    chat.decide("grant", chat.say("Refund 1", stream=stream))
    chat.handle(chat.answer)

    chat.resume()

    assert ([order for _, order, _ in chat.shop.refunds], chat.answers) == (["1"], ["It is done."])
    assert [each.error for each in chat.outcomes[0].results] == [None, "invalid_arguments"]
    sent = json.dumps(provider.requests[-1].json)
    assert (KEY in sent, "My key is [removed]" in sent) == (False, True)
