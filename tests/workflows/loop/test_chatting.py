"""A conversation that goes on while a write waits."""

import asyncio
import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from runfold import Ledger
from runfold.log.records import LogError
from runfold.producers.recording.clock import Clock
from runfold.projections.store.conversation_tables import leases
from runfold.runtime.run_reader import RunReader
from runfold.schemas import Api, Kind
from runfold.testing import HttpError, Raw, Reply, Stall, Stop, ToolCall
from runfold.workflows import CannotResumeError, WorkflowError, aconverse
from runfold.workflows.loop import lease
from tests.apis import SDK_APIS
from tests.forked import Forked
from tests.log.kafka.support import Worker, eventually, settings_for
from tests.paths import ROOT
from tests.sdks import Sdks
from tests.workflows.loop.pairing import check, said, steps
from tests.workflows.loop.talking import ENTRY, reads, talk
from tests.workflows.shop import DONE, asks

CHAT = Api.OPENAI_CHAT
LARGE = Reply(reasoning="Hm.", tool_calls=[ToolCall("refund", {"order": "1", "cents": 90_000})])
WAITS = Reply("It still waits.")
WAITING = ("waiting_for_approval", "approval_open")
COMPLETED = ("completed", None)


@pytest.fixture
def say(ledger, provider, shop):
    """Adds a message to the run's conversation. Without one, it resumes."""
    tools = [shop.refund_tool()]

    def say(text=None, api=CHAT, *, on=ledger, tools=tools, **more):
        return talk(on, provider.url, tools, api, **{"prompt": None, "append": text} | more)

    return say


def times_told(request, words):
    return sum(words in result for result in said(request, "result"))


@pytest.mark.parametrize("api", SDK_APIS)
def test_the_customer_talks_on_and_the_refund_is_paid_and_told_once(ledger, provider, shop, say, api):
    provider.script(LARGE, WAITS, DONE, Reply("Bye."))
    approval_id = say("Refund 1", api).waiting_on.approval_id
    news = say("Any news?", api, sync=False, stream=True)
    assert (reads(news), news.text, news.waiting_on.approval_id) == (WAITING, "It still waits.", approval_id)
    assert (times_told(provider.requests[1], "waits for a person"), say(None, api).is_repeat) == (1, True)
    assert approval_id not in provider.requests[1].body.decode()

    ledger.approvals.grant(approval_id, actor="dana")
    assert reads(ledger.wait("r")) == ("waiting_for_tool", "approval_granted")
    paid = say(None, api)
    assert (reads(paid), paid.text, paid.is_repeat, shop.sends) == (COMPLETED, "It is done.", False, 1)
    heard = []
    assert (say(None, api, on_text=heard.append).is_repeat, heard, len(provider.requests)) == (True, [], 3)
    assert reads(say("Thanks", api)) == reads(ledger.wait("r")) == COMPLETED

    for request in provider.requests:
        check(request)
    assert [times_told(request, "re_1") for request in provider.requests] == [0, 0, 1, 1]
    assert said(provider.requests[3], "user") == ["Refund 1", "Any news?", "Thanks"]
    turns = [(turn.role, turn.text) for turn in ledger.conversation("r") if turn.role != "tool" and turn.text]
    assert [text for _, text in turns] == ["Refund 1", "Any news?", "It still waits.", "It is done.", "Thanks", "Bye."]


@pytest.mark.parametrize(("first", "then"), list(zip(SDK_APIS, [*SDK_APIS[1:], next(iter(SDK_APIS))], strict=True)))
def test_a_write_that_the_history_dropped_on_another_api(ledger, provider, shop, say, first, then):
    provider.script(LARGE, WAITS, DONE)
    waiting = say(api=first, prompt="Refund 1")
    assert reads(say(api=then, prompt="Any news?")) == WAITING
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert (reads(say(api=then)), reads(ledger.wait("r")), shop.sends) == (COMPLETED, COMPLETED, 1)
    check(provider.requests[2])
    assert [what for what, *_ in steps(provider.requests[2])] == ["user", "model", "call", "result"]


@pytest.mark.parametrize(
    ("api", "link"),
    [
        (Api.OPENAI_RESPONSES, {"previous_response_id": "before"}),
        (Api.OPENAI_RESPONSES, {"conversation": "conv_1"}),
        (Api.GEMINI_INTERACTIONS, {"previous_interaction_id": "before"}),
    ],
)
def test_where_the_provider_holds_the_conversation(ledger, provider, shop, say, api, link):
    provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1", "cents": 90_000}, "c1")], id="a"))
    provider.script(Reply("It waits.", id="b"), HttpError(400), DONE)
    waiting = say("Refund 1", api, **link)
    say("Any news?", api)
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    with pytest.raises(Exception, match="Scripted error"):
        say(None, api)
    assert (reads(say(None, api)), say(None, api).is_repeat, shop.sends) == (COMPLETED, True, 1)
    _, news, failed, told = provider.requests
    check(news, held=["c1"])
    check(told)
    assert ([what for what, *_ in steps(told)], told.body) == (["call", "result"], failed.body)
    (name,) = link
    assert [news.json[name], told.json[name]] == (["conv_1"] * 2 if name == "conversation" else ["a", "b"])


def test_a_grant_is_taken_up_by_the_next_message(ledger, provider, shop, say):
    provider.script(LARGE, WAITS, DONE)
    waiting = say("Refund 1")
    say("Any news?")
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert (reads(say("And now?")), shop.sends, say().is_repeat) == (COMPLETED, 1, True)
    assert [what for what, *_ in steps(provider.requests[2])][-3:] == ["call", "result", "user"]


def test_a_model_that_asks_again_still_answers_the_customer(ledger, provider, shop, say):
    provider.script(LARGE, LARGE, WAITS, DONE)
    waiting = say("Refund 1")
    assert say("Any news?").text == "It still waits."
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert (reads(say()), shop.sends, times_told(provider.requests[3], "re_1")) == (COMPLETED, 1, 1)
    check(provider.requests[3])


def test_a_write_that_was_asked_for_again_is_told_in_its_place(ledger, provider, shop, say):
    provider.script(LARGE, LARGE, DONE)
    waiting = say(prompt="Refund 1")
    say(prompt="Please refund 1", max_turns=1)
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert (reads(say()), shop.sends) == (COMPLETED, 1)
    assert [what for what, *_ in steps(provider.requests[2])] == ["user", "call", "result"]


def test_the_writes_behind_one_that_waits_do_not_run_before_it(provider, shop, say):
    small = ToolCall("refund", {"order": "2", "cents": 1})
    provider.script(Reply(tool_calls=[*LARGE.tool_calls, small]), WAITS)
    say("Refund both")
    say("Any news?")
    check(provider.requests[1])
    assert (shop.sends, times_told(provider.requests[1], "not_run")) == (0, 1)


def test_a_denial_and_its_reason_are_told_once(ledger, provider, shop, say):
    provider.script(LARGE, WAITS, Reply("Sorry."), Reply("Bye."))
    waiting = say("Refund 1")
    say("Any news?")
    ledger.approvals.deny(waiting.waiting_on.approval_id, actor="dana", reason="Too late.")
    assert reads(say()) == reads(say()) == ("incomplete", "write_denied")
    assert (reads(say("Thanks")), shop.sends) == (COMPLETED, 0)
    assert [times_told(request, "Too late.") for request in provider.requests] == [0, 0, 1, 1]


@pytest.mark.parametrize(("how", "sends"), [("done", 1), ("absent", 2)])
def test_a_write_in_doubt_that_is_settled_later(ledger, provider, shop, say, how, sends):
    tools = [shop.refund_tool(reconcile=None, postcondition=lambda operation, result: True, timeout=1.5, settle=0)]
    shop.before.append(ConnectionError())
    provider.script(asks(), WAITS, DONE)
    doubt = say("Refund 1042", tools=tools).waiting_on
    assert reads(say("Any news?", tools=tools)) == ("waiting_for_tool", "effect_in_doubt")
    assert (say(tools=tools).is_repeat, times_told(provider.requests[1], "not yet known")) == (True, 1)

    def is_settled():
        with contextlib.suppress(WorkflowError):  # It is not absent while it may still land.
            return ledger.operations.settle(doubt.operation_id, how, actor="ann", reason="Looked.")

    eventually(is_settled)
    assert (reads(say(tools=tools)), say(tools=tools).is_repeat, shop.sends) == (COMPLETED, True, sends)
    check(provider.requests[2])


def test_a_hand_written_loop_that_dies_between_paying_and_telling(ledger, provider, shop, say):
    provider.script(LARGE, WAITS, DONE)
    waiting = say("Refund 1")
    history = say("Any news?").conversation
    terms = ENTRY | {"tools": [shop.refund_tool()]}
    with ledger.run("refunds", **terms) as run:
        assert run.tool_requests() == []
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    with contextlib.suppress(KeyboardInterrupt), ledger.run("refunds", **terms) as run:
        assert [run.execute(request).status for request in run.tool_requests()] == ["succeeded"]
        raise KeyboardInterrupt
    with ledger.run("refunds", **terms) as run:
        (request,) = run.tool_requests()
        assert request.is_late
        messages = run.execute(request).added_to(history, CHAT)
        Sdks(ledger, provider.url).openai.chat.completions.create(model="m", messages=messages)
        assert run.tool_requests() == []
    with ledger.run("refunds", **terms) as run:
        assert run.tool_requests() == []
    check(provider.requests[2])
    assert (shop.sends, times_told(provider.requests[2], "re_1"), say().is_repeat) == (1, 1, True)


VICTIM = """
import os, signal, sys
from runfold import Ledger
from runfold.workflows import converse
from tests.workflows.loop.talking import ENTRY
from tests.workflows.shop import Shop

with Ledger(policy=sys.argv[1]).run("refunds", tools=[Shop().refund_tool()], **ENTRY) as run:
    converse(run, lambda **request: os.kill(os.getpid(), signal.SIGKILL), api="openai.chat", model="m")
"""


def test_after_kill_9_between_paying_and_telling(ledger, provider, shop, say, policy_file, monkeypatch):
    provider.script(LARGE, WAITS, DONE)
    waiting = say("Refund 1")
    say("Any news?")
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert Forked(VICTIM, policy_file, cwd=ROOT).wait() == -signal.SIGKILL
    monkeypatch.setattr(lease, "MAX_WAIT_S", 0)  # Its lease is free at once.
    assert (reads(say("Well?")), reads(ledger.wait("r")), shop.sends) == (COMPLETED, COMPLETED, 0)
    assert (times_told(provider.requests[2], "re_1"), say().is_repeat) == (1, True)


def test_an_approval_that_nobody_decided_in_time_is_told(ledger, provider, shop, say):
    provider.script(LARGE, WAITS, Reply("Sorry."))
    waiting = say(prompt="Refund 1", entry={"approval_timeout": 0.05})
    say(prompt="Any news?")
    eventually(lambda: ledger.approvals.get(waiting.waiting_on.approval_id).state == "expired")
    assert (reads(say()), say().is_repeat, shop.sends) == (("incomplete", "write_denied"), True, 0)
    assert times_told(provider.requests[2], "approval_expired") == 1


def test_a_grant_that_could_not_be_spent_is_tried_again(ledger, provider, shop, say):
    provider.script(LARGE, WAITS, DONE)
    waiting = say("Refund 1")
    say("Any news?")
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    down = say(tools=[shop.refund_tool(reconcile=lambda operation: 1 / 0)])
    assert (reads(down), len(provider.requests)) == (("incomplete", "write_failed"), 2)
    assert (reads(say()), shop.sends) == (COMPLETED, 1)


def test_a_result_waits_for_the_end_of_a_paused_turn(ledger, provider, shop, say):
    api = Api.ANTHROPIC_MESSAGES
    provider.script(LARGE, Reply("Looking.", stop=Stop.PAUSE), WAITS, DONE)
    waiting = say("Refund 1", api)
    say("Any news?", api, max_turns=1)
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert (reads(say(None, api)), shop.sends) == (COMPLETED, 1)
    assert [times_told(request, "re_1") for request in provider.requests] == [0, 0, 0, 1]


@pytest.mark.parametrize(("decision", "words"), [("grant", "re_1"), ("deny", "was denied")])
def test_a_clock_that_is_behind_loses_no_message_and_repeats_no_result(
    ledger, provider, say, monkeypatch, decision, words
):
    provider.script(LARGE, DONE, DONE)
    getattr(ledger.approvals, decision)(say("One").waiting_on.approval_id, actor="dana")
    with monkeypatch.context() as patch:
        now = Clock.now
        patch.setattr(Clock, "now", lambda clock: now(clock) - 60_000_000)
        say("Two")
    say("Three")
    assert (said(provider.requests[2], "user"), times_told(provider.requests[2], words)) == (["One", "Two", "Three"], 1)


def test_a_result_whose_telling_failed_and_was_dropped_is_told_again(ledger, provider, shop, say):
    provider.script(LARGE, HttpError(400), Reply("Hello."), DONE)
    ledger.approvals.grant(say("Refund 1").waiting_on.approval_id, actor="dana")
    with pytest.raises(Exception, match="Scripted error"):
        say()
    say(prompt="Hello?")
    assert (say().text, times_told(provider.requests[3], "re_1"), shop.sends) == ("It is done.", 1, 1)


def test_a_write_that_a_verdict_or_a_cancellation_has_closed_does_not_run(ledger, provider, shop, say):
    for run_id in ("accepted", "cancelled"):
        entry = {"run_id": run_id}
        provider.script(asks(order=run_id, cents=90_000), WAITS)
        waiting = say("Refund", entry=entry)
        say("Never mind", entry=entry)
        ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
        with ledger.run("refunds", **ENTRY | entry) as run:
            run.verdict("accepted") if run_id == "accepted" else run.cancel()
        assert reads(say(entry=entry)) == (COMPLETED if run_id == "accepted" else ("incomplete", "blocked"))
    assert (shop.sends, len(provider.requests)) == (0, 4)


@pytest.mark.parametrize(
    "settings",
    [{"capture": "metadata"}, {"redact": lambda text: text.replace("4111", "*")}],
    ids=["metadata", "redact"],
)
def test_without_its_arguments_a_write_is_not_run_and_nothing_reads_completed(
    clean_environment, policy_file, provider, shop, say, settings
):
    provider.script(asks(order="4111", cents=90_000), WAITS, WAITS)
    with Ledger(policy=policy_file, **settings) as ledger:
        waiting = say(on=ledger, prompt="Refund")
        assert reads(say(on=ledger, prompt="Any news?")) == WAITING
        ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
        unsent = ("waiting_for_tool", "approval_granted")
        if "redact" in settings:
            assert reads(say(on=ledger)) == unsent
        else:
            with pytest.raises(CannotResumeError, match="not captured"):
                say(on=ledger)
        assert reads(say(on=ledger, prompt="Well?")) == reads(ledger.wait("r")) == unsent
        with ledger.run("refunds", tools=[shop.refund_tool()], **ENTRY) as run:
            (request,) = run.tool_requests()
            with pytest.raises(WorkflowError, match="Call the tool yourself"):
                run.execute(request)
    assert shop.sends == 0


@pytest.mark.parametrize("again", ["Two", "One"], ids=["another", "the same"])
@pytest.mark.parametrize(
    "fault",
    [HttpError(401), HttpError(400, "Scripted error: your credit balance is too low."), Reply("Hal", cut=True)],
    ids=["failed", "unpaid", "cut"],
)
def test_a_message_whose_call_failed_is_kept_once(ledger, provider, say, fault, again):
    provider.script(fault, DONE)
    system = [{"role": "system", "content": "Be brief."}]
    try:
        assert reads(say("One", stream=True, messages=system)) == ("incomplete", "stream_cut")
    except Exception as error:
        assert "Scripted error" in str(error)  # noqa: PT017
    assert reads(say(again, messages=system)) == reads(ledger.wait("r")) == COMPLETED
    assert [each["content"] for each in provider.requests[1].json["messages"]] == list(
        dict.fromkeys(["Be brief.", "One", again])
    )


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_reply_with_a_cut_call_is_left_out_of_the_next_request(provider, shop, say, api):
    provider.script(Reply(tool_calls=[ToolCall("refund", {"order": "1"})], stop=Stop.TOKEN_LIMIT), DONE)
    assert say("One", api).state == "incomplete"
    assert (say("Two", api).text, shop.sends) == ("It is done.", 0)
    check(provider.requests[1])


def test_a_turn_fetches_only_the_latest_call(ledger, provider, say, monkeypatch):
    provider.responder = lambda request: DONE
    for number in range(6):
        say(f"Message {number}")
    fetched, fetch = [], RunReader.fetch
    monkeypatch.setattr(RunReader, "fetch", lambda *given: (fetched.append(each) or each for each in fetch(*given)))
    monkeypatch.setattr(ledger._runtime.queries, "view", None)
    assert say("More").text == "It is done."
    assert [each.event.kind for each in fetched].count(Kind.CALL_STARTED) == 1


def overlap(provider, shop, say, customers, handlers):
    """The customer's turn is under way when the grant comes, and two handlers and another message meet it."""
    stall = Stall()
    provider.script(LARGE, Reply("It still waits.", stall=stall))
    provider.responder = lambda request: DONE
    waiting = say("Refund 1", on=customers)
    with ThreadPoolExecutor() as pool:
        news = pool.submit(say, "Any news?", on=customers)
        stall.wait(60)
        handlers.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
        others = [pool.submit(say, text, on=handlers) for text in (None, None, "Hello?")]
        stall.release()
        outcomes = [each.result() for each in (news, *others)]
    last = provider.requests[-1]
    check(last)
    assert (said(last, "user"), times_told(last, "re_1"), shop.sends) == (["Refund 1", "Any news?", "Hello?"], 1, 1)
    assert sum(not each.is_repeat for each in outcomes) == len(provider.requests) - 1 <= 3
    assert handlers.wait("r", 60).state == "completed"
    with handlers._runtime.database.reading() as connection:
        assert connection.execute(leases.select()).all() == []


def test_overlapping_entries_take_turns(ledger, policy_file, provider, shop, say):
    with Ledger(policy=policy_file) as other:
        overlap(provider, shop, say, ledger, other)


def test_on_two_machines_with_a_worker_that_lags(
    kafka, topic_prefix, postgres_url, tmp_path, policy_file, provider, shop, say
):
    first, second = (
        settings_for(
            kafka, topic_prefix, tmp_path / name, database_url=postgres_url, policy=policy_file, log_timeout=60
        )
        for name in "ab"
    )
    worker = Worker(first, tmp_path / "worker")
    try:
        worker.await_log("Folding partitions")
        with Ledger(first) as a, Ledger(second) as b, ThreadPoolExecutor() as pool:
            overlap(provider, shop, say, a, b)

            def answer_and_lag(request):
                provider.responder = lambda request: DONE
                worker.process.send_signal(signal.SIGSTOP)
                return Reply(["Stre", "amed."], reasoning="Hm.")

            provider.responder = answer_and_lag
            say("One", on=a, stream=True)
            two = pool.submit(say, "Two", on=b)
            with pytest.raises(TimeoutError):
                two.result(0.5)
            worker.process.send_signal(signal.SIGCONT)
            two.result()
    finally:
        worker.close()
    assert [value for *_, value in steps(provider.requests[-1])[-3:]] == ["One", "Streamed.", "Two"]


def test_an_entry_that_has_lost_its_lease_runs_no_tool(ledger, provider, shop, say, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 0.0)
    monkeypatch.setattr(lease.ConversationLease, "_keep", lambda self: None)
    stall = Stall()
    provider.script(Reply(tool_calls=asks().tool_calls, stall=stall), DONE)
    with ThreadPoolExecutor() as pool:
        frozen = pool.submit(say, "One")
        stall.wait(60)
        assert say("Two").text == "It is done."
        stall.release()
        with pytest.raises(WorkflowError, match="another has continued"):
            frozen.result()
    assert (said(provider.requests[1], "user"), shop.sends) == (["One", "Two"], 0)


def test_a_cancelled_turn_lets_go_and_its_message_is_kept(ledger, provider, say):
    stall = Stall()
    provider.script(Reply(["Hal", "f"], stall=stall, after=1), DONE)

    async def cancelled():
        create, heard = Sdks(ledger, provider.url).async_openai.chat.completions.create, asyncio.Event()

        async def turn():
            async with ledger.run("refunds", **ENTRY) as run:
                await aconverse(run, create, model="m", append="One", stream=True, on_text=lambda text: heard.set())

        task = asyncio.create_task(turn())
        await heard.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancelled())
    assert (say("Two").text, said(provider.requests[1], "user")) == ("It is done.", ["One", "Two"])


def try_to(say, *given, **more):
    try:
        say(*given, **more)
    except Exception as error:
        assert "Scripted error" in str(error)  # noqa: PT017


FILTERED = Raw(
    b'{"id":"c","object":"chat.completion","created":1,"model":"m","choices":'
    b'[{"index":0,"finish_reason":"content_filter","message":{"role":"assistant","content":"Hal"}}]}',
    headers={"content-type": "application/json"},
)


@pytest.mark.parametrize(
    ("api", "refusal"),
    [*((api, HttpError(400)) for api in SDK_APIS), (CHAT, FILTERED), (Api.ANTHROPIC_MESSAGES, Reply(refusal="No."))],
)
def test_a_chat_goes_on_without_a_refused_message(ledger, provider, say, api, refusal):
    provider.script(refusal, DONE, refusal, DONE)
    for text in ("Bad", "One", "Worse"):
        try_to(say, text, api)
    assert reads(say("Two", api)) == reads(ledger.wait("r")) == COMPLETED
    check(provider.requests[3])
    assert said(provider.requests[3], "user") == ["One", "Two"]


@pytest.mark.parametrize(("refusals", "kept"), [(1, ["Context", "One"]), (2, ["Context"])])
def test_a_message_that_failed_in_passing_outlasts_one_refusal(provider, say, refusals, kept):
    provider.script(HttpError(401), *[HttpError(413)] * refusals, DONE)
    for text in ("One", *["Bad"] * refusals, "Two"):
        try_to(say, text, prompt="Context")
    assert said(provider.requests[-1], "user") == [*kept, "Two"]


def test_a_refused_message_does_not_keep_a_result_from_the_model(ledger, provider, shop, say):
    provider.script(LARGE, HttpError(400), DONE)
    waiting = say("Refund 1")
    try_to(say, "Bad")
    ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
    assert (reads(say()), shop.sends, times_told(provider.requests[2], "re_1")) == (COMPLETED, 1, 1)
    check(provider.requests[2])
    assert said(provider.requests[2], "user") == ["Refund 1"]


@pytest.mark.parametrize("takes_over", [False, True])
def test_a_turn_that_has_not_reached_the_log_is_not_passed_over(ledger, provider, say, monkeypatch, takes_over):
    runtime, held = ledger._runtime, []
    monkeypatch.setattr(lease, "SPOOL_WAIT_S", 0)

    def down(what):
        raise LogError("Kafka is down.")

    with monkeypatch.context() as outage:

        def answer_in_an_outage(request):
            outage.setattr(runtime.writer, "put", held.append)
            outage.setattr(runtime, "make_durable", down)
            return Reply("First.")

        provider.responder = answer_in_an_outage
        say("One")
    provider.responder = lambda request: DONE
    for _ in range(2):
        with pytest.raises(CannotResumeError, match="another machine's spool"):
            say("Two")
    for batch in [] if takes_over else held:
        runtime.writer.put(batch)
    say("Two", entry={"takes_over": takes_over})
    assert [value for *_, value in steps(provider.requests[1])] == ["One", *["First."] * (not takes_over), "Two"]
