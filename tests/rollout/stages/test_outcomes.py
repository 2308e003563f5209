"""Whose fault a bad run is, and what scores make of a run."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import openai
import pytest
import sqlalchemy as sa

from runfold.consumers.run_expiry import sweep
from runfold.log.records import EventBatch
from runfold.ops.scores import draft_of, give_score
from runfold.projections.store.writer import Store
from runfold.rollout import ScoreBar
from runfold.rollout.portable import UnsupportedError
from runfold.rollout.stages import outcomes
from runfold.rollout.stages import traffic as traffic_module
from runfold.rollout.stages.outcomes import is_clearly_more
from runfold.rollout.stages.traffic import judged_runs, traffic_of
from runfold.schemas.codec import encode
from runfold.schemas.scores import ScoreSource
from runfold.testing import HttpError, Reply, ToolCall, Usage
from tests.rollout.stages.staging import AGENT, BY
from tests.rollout.stages.test_attached import Chat, respond
from tests.sdks import Sdks


class Traffic:
    """Serves runs that ask their bundle's model, on one provider, and then do as they are told."""

    def __init__(self, rollout, provider, refund):
        self.rollout, self.refund, self.ledger, self.status = rollout, refund, rollout._log.ledger, None
        self.create = Sdks(self.ledger, provider.url).openai.with_options(max_retries=0).responses.create
        provider.responder = lambda request: HttpError(self.status) if self.status else Reply("Hi.")

    def serve(self, run_id=None, then=None, *, raises=None, asks=True, status=None, **options):
        def work(session):
            self.status = status
            if asks:
                self.create(model=asks if isinstance(asks, str) else session.bundle.target.model, input="Hi")
            if then:
                then(session)
            if raises:
                raise raises

        with contextlib.suppress(Exception, *([type(raises)] if raises else [])):
            self.rollout.serve(work, run_id=run_id, tools=[self.refund], **AGENT, **options)

    @contextlib.contextmanager
    def on_stable(self):
        self.rollout.flag(False, **BY)
        yield
        self.rollout.flag(True, **BY)

    def report(self):
        self.ledger._runtime.refresh()
        return traffic_of(self.rollout._log, self.rollout._log.current().candidate)


@pytest.fixture
def traffic(at, provider, refund):
    return lambda stage="canary", **bar: Traffic(at(stage, **bar), provider, refund)


def objections(canary):
    return canary.report().objections(canary.rollout._log.current().candidate.bar)


def test_what_no_model_caused_counts_for_nothing(traffic, ledger, refund):
    canary = traffic()
    canary.serve("early", asks=False, raises=KeyError())
    canary.serve("later-turn")
    canary.serve("later-turn", asks=False, raises=KeyError())
    canary.serve("title", asks="small-model", status=400)
    canary.serve("left", raises=asyncio.CancelledError())
    canary.serve("cancelled", lambda session: session.run.cancel("No longer needed."))
    canary.serve("deployed", raises=SystemExit())
    canary.serve("capped", spend_cap=0)
    for run_id in ("waits", "denied"):
        canary.serve(run_id, lambda _, order=run_id: refund(order, 9000))
    ledger.approvals.deny(ledger.wait("denied").tools[0].approval_id, **BY)
    canary.serve("denied", lambda _: refund("denied", 9000))
    canary.serve("renders", asks=False, raises=UnsupportedError("It takes no audio."))
    canary.serve("raised", raises=KeyError())
    canary.serve("slow", raises=TimeoutError())
    canary.serve("down", status=503)

    report = canary.report()
    assert report.excused == {
        "early": "it failed before it called the model",
        "later-turn": "it failed before it called the model",
        "title": "a call to another model failed",
        "left": "it was cancelled",
        "cancelled": "it was cancelled",
        "deployed": "its process ended",
        "capped": "it reached a spend cap",
        "denied": "nobody approved its write",
    }
    assert (sorted(report.faults), report.sound, report.pending) == (["down", "raised", "renders", "slow"], [], 1)


def test_a_run_that_expired_is_excused_and_counts_again_if_it_had_only_stalled(traffic, ledger):
    def stall(session):
        runtime, much_later = ledger._runtime, (time.time_ns() + 10**14) // 1000
        ledger.wait("t")
        ((_, expiry),) = sweep(Store(runtime.database), runtime.backend.log.source(), [0], much_later)
        runtime.backend.log.append([EventBatch(runtime.owner("t"), [expiry.kind], [encode(expiry)])])
        seen.extend([canary.report().excused, canary.rollout.watcher.look()])

    canary, seen = traffic(), []
    canary.serve("t", stall)
    assert (seen, canary.report().sound) == ([{"t": "its process ended"}, None], ["t"])


def test_a_denial_is_excused_though_nothing_resumes_the_run(at, ledger, provider, refund):
    provider.responder, rollout = respond, at("canary").attach()
    ledger.approvals.deny(Chat(ledger, provider, [refund]).say("Refund 9000").waiting_on.approval_id, **BY)
    assert (rollout.status().traffic.excused, rollout.watcher.look()) == ({"t": "nobody approved its write"}, None)


def test_an_approval_that_nobody_decides_is_excused_though_nothing_resumes_the_run(at, ledger, provider, refund):
    provider.responder, rollout = respond, at("canary").attach()
    Chat(ledger, provider, [refund]).say("Refund 9000", approval_timeout=3600)
    runtime, much_later = ledger._runtime, (time.time_ns() + 10**14) // 1000
    ledger.wait("t")
    ((_, expiry),) = sweep(Store(runtime.database), runtime.backend.log.source(), [0], much_later)
    runtime.backend.log.append([EventBatch(runtime.owner("t"), [expiry.kind], [encode(expiry)])])
    assert (rollout.status().traffic.excused, rollout.watcher.look()) == ({"t": "nobody approved its write"}, None)


def test_a_failed_turn_stays_a_fault_though_a_later_one_completes_the_run(traffic, ledger, provider, refund):
    canary = traffic()
    canary.serve("down", status=500)
    canary.serve("raised", raises=KeyError())
    canary.serve("early", asks=False, raises=KeyError())
    canary.serve("waited", lambda _: refund("1", 9000))
    ledger.approvals.grant(ledger.approvals.list()[0].id, **BY)
    canary.serve("waited", lambda _: refund("1", 9000))
    for run_id in ("down", "raised", "early"):
        canary.serve(run_id, lambda session: session.run.verdict("accepted"))
    provider.script(HttpError(500, headers={"retry-after-ms": "1"}))
    retrying = Sdks(ledger, provider.url).openai.with_options(max_retries=1).responses.create
    canary.serve("retried", lambda _: retrying(model="new-model", input="Hi"), asks=False)

    report = canary.report()
    assert report.faults == {
        "down": "an earlier turn failed after an outage",
        "raised": "an earlier turn failed after KeyError",
    }
    assert sorted(report.sound) == ["early", "retried", "waited"]
    with canary.on_stable():
        canary.serve("stable", status=503)
        canary.serve("stable", lambda session: session.run.verdict("accepted"))
    assert list(canary.report().excused) == ["down"]


@pytest.mark.parametrize("capture", ["full", "metadata"])
@pytest.mark.parametrize("streams", [False, True])
def test_an_empty_reply_is_a_fault(traffic, provider, capture, streams):
    def ask(session):
        reply = canary.create(model="new-model", input="Hi", stream=streams)
        return list(reply) if streams else reply

    canary = traffic()
    image = Reply(usage=Usage(output=1290))
    for run_id, reply in {"nothing": Reply(), "blank": Reply(""), "image": image, "words": Reply("Hi.")}.items():
        provider.script(reply)
        canary.serve(run_id, ask, asks=False, capture=capture)
    report = canary.report()
    assert (report.sound, set(report.faults.values())) == (["words", "image"], {"a turn ended with an empty reply"})


def test_an_outage_of_two_providers_at_once_is_excused(at, provider, refund):
    provider.responder, rollout = lambda request: HttpError(503, headers={"x-should-retry": "false"}), at("canary")
    for is_on in (True, False):
        rollout.flag(is_on, **BY)
        rollout.converse("Hi.", run_id=str(is_on), tools=[refund])
    assert rollout.status().traffic.excused == {"True": "the stable bundle failed too"}


def test_runs_that_are_left_waiting_for_a_tool_block_unless_the_stable_sides_are_too(traffic, provider, monkeypatch):
    def leave_waiting():
        for _ in range(6):
            provider.script(Reply(tool_calls=[ToolCall("lookup", {})]))
            canary.serve(consequential=False)

    canary = traffic()
    leave_waiting()
    assert (canary.report().pending, canary.report().unexplained) == (6, {})
    monkeypatch.setattr(traffic_module, "STUCK_MINUTES", 0)
    assert objections(canary)[0].startswith("6 more runs failed than the stable bundle's rate explains (it hangs or")
    with canary.on_stable():
        leave_waiting()
    assert canary.report().unexplained == {}


def test_a_chat_stays_sound_while_it_goes_on_and_a_later_turn_can_give_it_a_fault(traffic):
    canary, seen = traffic(), []
    canary.serve("chat", lambda _: seen.append(canary.report().sound))
    canary.serve("chat", lambda _: seen.append(canary.report().sound), raises=KeyError())
    assert (seen, list(canary.report().faults)) == ([[], ["chat"]], ["chat"])


def test_an_outage_of_both_sides_neither_stops_a_candidate_nor_vouches_for_it(traffic):
    canary = traffic(max_fault_percent=5)
    for _ in range(5):
        canary.serve(status=503)
        canary.serve(raises=ConnectionRefusedError())
    assert len(canary.report().faults) == 10
    with canary.on_stable():
        for status in (500, 429):
            canary.serve(status=status)
            canary.serve(raises=ConnectionRefusedError())
    canary.serve("its-own", status=404)
    report = canary.report()
    assert (len(report.excused), list(report.faults), report.sound) == (10, ["its-own"], [])
    assert canary.rollout.watcher.look() is None


def test_the_stable_runs_from_before_a_long_outage_do_not_make_it_the_candidates(traffic):
    canary = traffic(max_fault_percent=5)
    with canary.on_stable():
        for status in [503, *[None] * 20]:
            canary.serve(status=status)
    for _ in range(3):
        for _ in range(3):
            canary.serve(status=503)
        with canary.on_stable():
            canary.serve(status=503)
    assert (len(canary.report().excused), canary.rollout.watcher.look()) == (9, None)


def test_a_stable_failure_from_before_does_not_excuse_a_candidate_that_fails_beside_good_runs(traffic):
    canary = traffic(max_fault_percent=5)
    with canary.on_stable():
        for status in [503, *[None] * 12]:
            canary.serve(status=status)
    for _ in range(4):
        canary.serve(status=503)
    assert canary.rollout.watcher.look().evidence["stop"]["bad"] == 4


def test_one_such_error_on_the_stable_side_does_not_excuse_a_candidate_that_always_has_it(traffic):
    canary = traffic(max_fault_percent=5)
    with canary.on_stable():
        for number in range(12):
            canary.serve(asks=False, raises=None if number else KeyError(), then=lambda s: s.run.verdict("accepted"))
    for _ in range(4):
        canary.serve(raises=KeyError())
    assert canary.rollout.watcher.look().evidence["stop"]["bad"] == 4


@pytest.mark.parametrize(
    ("counts", "is_more"),
    [((5, 10, 1, 1000), True), ((30, 200, 60, 1200), True), ((1, 1, 1, 20), False), ((35, 100, 150, 500), False)],
)
def test_the_candidates_share_must_be_clearly_higher(counts, is_more):
    assert is_clearly_more(*counts) == is_more


def test_a_shadow_that_fails_as_its_twin_does_has_no_fault(at, provider, refund):
    provider.responder, rollout = lambda request: HttpError(400), at("shadow")
    rollout.converse("Hi.", run_id="t", tools=[refund])
    assert rollout.wait_for_shadows()
    assert rollout.status().traffic.excused == {"t~shadow": "the stable bundle failed too"}


def test_an_attached_run_that_moved_is_judged_by_what_the_candidate_did(at, ledger, provider, refund):
    rollout, chat = at("read_only").attach(), Chat(ledger, provider, [refund])
    for run_id, said, failing in [
        ("answers", "Hello", ()),
        ("writes", "Refund 900", ()),
        ("fails", "Hello", ("new-model",)),
        ("both", "Hello", ("new-model", "old-model")),
    ]:
        provider.responder = lambda request, bad=failing: HttpError(400) if request.model in bad else respond(request)
        with contextlib.suppress(openai.BadRequestError):
            chat.say(said, run_id)
    report = rollout.status().traffic
    assert (report.sound, list(report.faults), list(report.excused)) == (["writes", "answers"], ["fails"], ["both"])


def test_a_models_judgement_is_named_as_such_and_outlasts_a_move(traffic, ledger):
    canary = traffic(scores=(ScoreBar(name="polite", judge="model"),))
    for run_id, actor in (("t", "gpt@1"), ("older", "gpt@0")):
        canary.serve(run_id, labels={"rollout.moved": "stopped"} if run_id == "t" else {})
        give_score(ledger._runtime, run_id, draft_of("polite", 0.0, None, actor, ScoreSource.MODEL))
    assert canary.report().faults == dict.fromkeys(["t", "older"], "it fails polite (a model's judgement)")
    assert canary.rollout.watcher.look().reason.endswith("polite (a model's judgement).")


def test_feedback_has_an_allowance_and_a_least_count_and_clears_no_fault(traffic, ledger):
    thumbs = ScoreBar(name="thumbs", passing=("up",), max_below_percent=10, min_count=3)
    canary = traffic(max_fault_percent=50, scores=(thumbs, ScoreBar(name="accuracy", at_least=0.7)))
    bar = canary.rollout._log.current().candidate.bar
    for run_id in "abcde":
        canary.serve(run_id)
    canary.serve("failed", raises=KeyError())
    for run_id, name, value, actor in [
        ("a", "thumbs", "up", "x"),
        ("failed", "thumbs", "up", "x"),
        ("b", "accuracy", 0.9, "x"),
        ("b", "accuracy", 0.6, "y"),
    ]:
        ledger.score(run_id, name, value, actor=actor)
    assert canary.report().faults == {
        "failed": "it reads failed (entry_raised) after KeyError",
        "b": "it fails accuracy",
    }
    assert canary.report().objections(bar) == ["2 of the 3 runs that this step needs have thumbs."]

    ledger.score("c", "thumbs", "down")
    assert canary.report().objections(bar) == ["1 of 3 runs fail thumbs, over the 10% allowed."]
    assert canary.rollout.watcher.look() is None
    for run_id in "fghi":
        canary.serve(run_id)
    for run_id in "bdefghi":
        ledger.score(run_id, "thumbs", "down")
    assert canary.rollout.watcher.look().evidence["stop"]["name"] == "thumbs"


def test_an_excuse_covers_only_its_own_failure(traffic, ledger, provider, refund):
    canary = traffic()
    canary.serve("denied", lambda _: refund("1", 9000))
    ledger.approvals.deny(ledger.wait("denied").tools[0].approval_id, **BY)
    canary.serve("denied", lambda _: refund("1", 9000))
    canary.serve("denied", raises=KeyError())
    canary.serve("cancelled", status=404)
    canary.serve("cancelled", lambda session: session.run.cancel("No longer needed."), asks=False)
    for run_id in ("empty-first", "empty-last", "outage"):
        for is_empty in {"empty-first": (True, False), "empty-last": (False, True), "outage": (False,)}[run_id]:
            provider.script(Reply("") if is_empty else HttpError(503))
            canary.serve(run_id)
    with canary.on_stable():
        canary.serve(status=503)

    report = canary.report()
    assert report.excused == {"outage": "the stable bundle failed too"}
    assert sorted(report.faults) == ["cancelled", "denied", "empty-first", "empty-last"]


def test_a_hand_over_hides_no_earlier_turn_and_adds_none_of_the_stable_bundles(at, ledger, provider, refund):
    provider.responder, rollout, chat = respond, at("read_only").attach(), Chat(ledger, provider, [refund])
    provider.script(Reply(""))
    for run_id in ("empty", "sound"):
        chat.say("Hello", run_id)
        chat.say("Refund 900", run_id)
    provider.script(HttpError(400))
    chat.say("Hello", "failed")
    provider.script(Reply(""), HttpError(400), HttpError(400))
    chat.say("News?", "sound")
    for _ in range(2):
        with pytest.raises(openai.BadRequestError):
            chat.say("News?", "failed")

    report = rollout.status().traffic
    assert (report.sound, sorted(report.faults)) == (["sound"], ["empty", "failed"])


def test_an_outage_is_compared_with_the_stable_runs_that_were_active_then(traffic, monkeypatch):
    monkeypatch.setattr(outcomes, "_NEIGHBOURS", 2)
    canary = traffic()
    with canary.on_stable():
        for run_id in ("old", "newer", "newest"):
            canary.serve(run_id)
    canary.serve("t", status=503)
    assert list(canary.report().faults) == ["t"]
    canary.serve("old", status=503)
    assert list(canary.report().excused) == ["t"]


def test_the_search_for_stable_runs_reads_a_call_at_most_twice_however_many_faults_there_are(traffic, ledger):
    canary, read = traffic(max_fault_percent=50), []
    with canary.on_stable():
        canary.serve("stable", status=503)
    for _ in range(6):
        canary.serve(status=503)
    ledger._runtime.refresh()

    def note(connection, statement, multiparams, given, options):
        if given.keys() == {"since", "until"}:
            read.append(given)

    sa.event.listen(sa.Engine, "before_execute", note)
    try:
        assert len(canary.report().excused) == 6  # The one stable run lies beyond five other faults.
    finally:
        sa.event.remove(sa.Engine, "before_execute", note)
    for run in ledger.runs():
        assert 1 <= sum(each["since"] <= run.started_at <= each["until"] for each in read) <= 2


@pytest.mark.parametrize("streams", [False, True])
def test_a_reader_that_leaves_is_no_fault_and_one_that_crashes_is(at, ledger, provider, refund, streams):
    provider.responder, rollout, chat = respond, at("canary").attach(), Chat(ledger, provider, [refund])
    for run_id, error in {"left": ConnectionResetError, "back": ConnectionAbortedError, "crashed": ValueError}.items():
        with pytest.raises(error):
            chat.say("Hello", run_id, {"stream": streams, "on_text": Mock(side_effect=error)})
    chat.say("News?", "back")
    report = rollout.status().traffic
    assert (list(report.faults), "left" in report.excused) == (["crashed"], True)


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
@pytest.mark.parametrize("goes_on", [False, True])
def test_an_excuse_that_only_the_candidate_earns_blocks_it_and_then_stops_it(traffic, error, goes_on):
    def cut_short(run_id):
        canary.serve(run_id, raises=error())
        if goes_on:
            canary.serve(run_id, lambda session: session.run.verdict("accepted"))

    canary = traffic(max_fault_percent=5)
    for run_id in "ab":
        canary.serve(run_id)
    for run_id in "cdef":
        cut_short(run_id)
    assert (canary.report().faults, canary.rollout.watcher.look()) == ({}, None)
    assert objections(canary)[0].startswith("4 more runs failed than the stable bundle's rate explains (it")
    with canary.on_stable():
        for _ in range(8):
            canary.serve()
    for run_id in "gh":
        cut_short(run_id)
    assert canary.rollout.watcher.look().reason.endswith("far more often than on the stable side.")


def test_users_who_leave_as_they_did_before_a_share_of_100_percent_neither_block_nor_stop(traffic, monkeypatch):
    def serve():
        for error in (None, ConnectionResetError(), None, asyncio.CancelledError()):
            canary.serve(raises=error)

    monkeypatch.setattr(outcomes, "_PERIOD", timedelta(0))
    canary = traffic(max_fault_percent=5)
    with canary.on_stable():
        serve()
    serve()
    serve()
    assert (len(canary.report().excused), objections(canary), canary.rollout.watcher.look()) == (4, [], None)


def test_one_stable_failure_spares_the_candidate_a_rollback_and_does_not_let_it_advance(traffic):
    canary = traffic(max_fault_percent=5)
    with canary.on_stable():
        for status in (None, None, None, None, 503):
            canary.serve(status=status)
    for status in (503, 503, 503, 503, 503, None, None):
        canary.serve(status=status)
    assert (canary.report().unexplained, canary.rollout.watcher.look()) == ({"an outage": 4}, None)
    assert "(an outage). As faults they would break the bar" in objections(canary)[0]
    with canary.on_stable():
        for _ in range(8):
            canary.serve(status=503)
    assert objections(canary) == []


def test_runs_that_hang_block(traffic, monkeypatch):
    monkeypatch.setattr(traffic_module, "STUCK_MINUTES", 0)
    canary, meeting = traffic(), threading.Barrier(6, timeout=60)
    with ThreadPoolExecutor(5) as pool:
        for _ in range(5):
            pool.submit(canary.serve, then=lambda _: (meeting.wait(), meeting.wait()))
        meeting.wait()
        meanwhile = canary.report().unexplained
        meeting.wait()
    assert (meanwhile, canary.report().unexplained) == ({"it hangs or waits for a tool": 5}, {})


def test_a_conflict_is_a_fault_only_if_the_other_write_came_before_the_request(at, ledger, provider, refund):
    def ask(run_id, order, cents):
        provider.script(Reply(tool_calls=[ToolCall("refund", {"order": order, "cents": cents})]))
        return Chat(ledger, provider, [refund]).say("Hello", run_id)

    provider.responder, rollout = lambda request: Reply("Done."), at("canary").attach()
    waiting = ask("raced", "1", 9000).waiting_on
    ask("paid", "1", 100)
    ledger.approvals.grant(waiting.approval_id, **BY)
    assert Chat(ledger, provider, [refund]).say(None, "raced").results[0].error == "conflict"
    ask("late", "1", 200)
    report = rollout.status().traffic
    assert list(report.faults) == ["late"]
    assert report.excused == {"raced": "its request was valid when the model made it"}


def test_an_excused_run_awaits_its_judge_though_its_words_were_not_captured(traffic):
    canary = traffic(scores=(ScoreBar(name="polite", judge="function"),))
    canary.serve(raises=asyncio.CancelledError(), capture="metadata")
    assert len(canary.report().excused) == 1
    assert judged_runs(canary.rollout._log, canary.rollout._log.current().candidate)[0].is_to_be_scored
