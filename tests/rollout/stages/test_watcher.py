"""The watcher: judging, the automatic rollback, and its notification."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import sys
import threading
import types

import pytest
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli import app
from runfold.consumers.inline import folding
from runfold.consumers.notifications import notifier
from runfold.rollout import Manifest, Rollout, RolloutError
from runfold.rollout.stages import admin, stopping, watcher
from runfold.rollout.stages.state import TrafficCriteria
from runfold.rollout.stages.watcher import is_watched
from runfold.testing import HttpError, Reply, ToolCall, WebSearch
from runfold.util.config_files import FileError
from runfold.workflows import ApprovalRequiredError
from runfold.workflows.hosted.policy import HostedPolicy
from tests.consumers.notifications.support import Inbox
from tests.log.kafka.support import eventually
from tests.ops.quarantine.scene import reply_with
from tests.rollout.stages.staging import AGENT, BY, put_at
from tests.rollout.stages.test_attached import Chat, respond
from tests.rollout.stages.test_outcomes import Traffic

JUDGE = """
import sys

def polite(run):
    getattr(sys, "judge_may_go", None) and sys.judge_may_go.wait(60)
    return 1 / ("?" not in run.answer) and "idiot" not in run.answer
"""


@pytest.fixture(autouse=True)
def prompt(monkeypatch):
    for module in (watcher, notifier):
        monkeypatch.setattr(module, "LOOK_EVERY_S", 0.05)


@pytest.fixture
def inbox():
    with contextlib.closing(Inbox()) as inbox:
        yield inbox


def rollbacks(rollout):
    return [each for each in rollout.history() if each.act == "roll_back" and not each.void]


def cli(*arguments, exits=0):
    result = CliRunner().invoke(app, ["rollout", *map(str, arguments), "--scripted"])
    assert result.exit_code == exits, result.output
    return " ".join(result.output.replace("│", "").split())


@pytest.fixture
def judged(ledger, folder, provider, refund, monkeypatch):
    """Starts a candidate whose manifest has a judge. It says what it is told to, and the stable bundle is polite."""

    def start(stage, *options, watch=False):
        (folder / "judges.py").write_text(JUDGE)
        with (folder / "manifest.toml").open("a") as file:
            file.write('[judges.polite]\nfunction = "judges.py:polite"\n')
        Rollout(ledger, folder, scripted=True).adopt("old", **BY)
        monkeypatch.setattr(admin.RolloutAdmin, "_check_parity", lambda *_: ())
        cli("start", folder, "--bundle", "new", "--actor", "ann", "--reason", "Try it.", *options)
        rollout = put_at(ledger, folder, stage, watch=watch)

        def say(run_id, answer):
            reply = Reply(answer) if isinstance(answer, str) else answer
            provider.responder = lambda request: reply if request.model == "new-model" else Reply("Hi.")
            rollout.converse("Hello.", run_id=run_id, tools=[refund])
            assert rollout.wait_for_shadows()

        return rollout, say

    return start


def test_a_faulty_canary_rolls_back_with_nobody_there(surroundings, inbox, folder, provider, shop, refund):
    def lose_the_reply(session):
        shop.after.append(ConnectionError())
        shop.refund_tool(reconcile=None, postcondition=lambda *_: True)("1", 100)

    with Ledger(**inbox.settings) as ledger:
        canary = Traffic(rollout := put_at(ledger, folder, "canary", watch=True, max_fault_percent=5), provider, refund)
        canary.serve("doubts", lose_the_reply)
        assert ledger.wait("doubts").in_doubt == 1
        assert rollout.watcher.look() is None
        eventually(lambda: not rollout.status().traffic.warnings)
        for _ in range(4):
            canary.serve(status=400)

        (told,) = eventually(lambda: inbox.items("rollout.rolled_back"))
        eventually(lambda: ledger.wait("doubts").cancelled and not ledger.wait("doubts").in_doubt)
        again = rollout.serve(lambda session: (session.bundle.name, refund("1", 100).id), tools=[refund], **AGENT)
        (event,) = rollbacks(rollout)
    assert (again.value, shop.sends, event.actor) == (("old", "re_1"), 1, "runfold")
    assert told["cause"] == "4 of 5 runs had a fault, most often that it reads failed (entry_raised) after HTTP 400."
    assert (told["workflow"], told["bundle"], len(inbox.items("rollout.rolled_back"))) == ("refunds", "new", 1)
    assert not any(thread.is_alive() for thread in rollout.watcher._threads)


def test_an_attached_chat_goes_on_after_the_rollback_with_its_approval(ledger, folder, provider, shop, refund):
    rollout, chat = put_at(ledger, folder, "canary", watch=True).attach(), Chat(ledger, provider, [refund])
    provider.responder = respond
    with contextlib.suppress(ApprovalRequiredError):
        chat.say("Refund 9000")
    provider.responder = lambda request: HttpError(400)
    with contextlib.suppress(Exception):
        chat.say("Hello", run_id="fails")
    eventually(lambda: float("inf") in rollout.watcher._finish_at.values())

    provider.responder, (approval,) = respond, ledger.approvals.list()
    ledger.approvals.grant(approval.id, **BY)
    assert (chat.say().text, shop.sends) == ("Refunded, says old-model.", 1)
    assert list(rollout.watcher._tools) == ["refund"]


def test_of_rivals_one_rolls_back_and_old_evidence_stops_no_new_start(
    at, ledger, folder, provider, refund, monkeypatch
):
    canary = Traffic(rollout := at("read_only"), provider, refund)
    canary.serve(then=lambda session: session.role == "read_only" and 1 / 0)
    stale = rollout._log.current()
    rivals = [Rollout(ledger, folder, scripted=True).watcher for _ in range(3)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert len(list(filter(None, pool.map(lambda each: each.look(), rivals)))) == 1

    rollout.revive("new", **BY)
    bundle = rollout._log.bundle(stale, stale.candidate.version).as_logged()
    rollout._log.append(rollout._log.change(rollout._log.current(), "start", bar=stale.candidate.bar, **bundle), **BY)
    at("canary")
    assert rivals[0].look() is None
    late = rollout._log.change(stale, "roll_back", version=bundle["version"], evidence={"stop": {}})
    with pytest.raises(RolloutError, match="acted first"):
        rollout._log.append(late, "runfold", "It was slow to write this.")
    assert len(rollbacks(rollout)) == 1


def test_counts_go_on_across_steps_and_begin_again_when_a_killed_candidate_is_revived(at, provider, refund):
    canary = Traffic(rollout := at("canary", max_fault_percent=5), provider, refund)
    for _ in range(3):
        canary.serve(status=400)
    assert rollout.watcher.look() is None
    at("capabilities")
    canary.serve(status=400)
    assert watcher.stop_for(rollout._log, canary.report() and rollout._log.current()).bad == 4
    for act in (rollout.kill, rollout.revive):
        act("new", **BY)
        assert rollout.watcher.look() is None


def test_another_process_finishes_a_rollback_and_tells_a_chat_once(surroundings, inbox, folder, provider, refund):
    with Ledger(notify_url=inbox.url) as ledger:
        canary = Traffic(rollout := put_at(ledger, folder, "canary"), provider, refund)
        canary.serve("asks", lambda _: refund("1", 9000))
        canary.serve(raises=KeyError("the customer's secret"))
        rollout.watcher._announce = lambda event: sys.exit()
        with pytest.raises(SystemExit):
            rollout.watcher.look()
    for _ in range(2):
        with Ledger(notify_url=inbox.url) as ledger:
            (other := Rollout(ledger, workflow="refunds", scripted=True).watcher).start()
            eventually(lambda other=other: float("inf") in other._finish_at.values())
            assert (ledger.wait("asks").state, ledger.approvals.list()) == ("cancelled", [])
            eventually(lambda: any("rolled back" in post.text for post in inbox.posts))
    (text,) = {post.id: post.text for post in inbox.posts if "rolled back" in post.text}.values()
    assert text.startswith("*A candidate was rolled back*\nworkflow `refunds`, bundle `new`, cause `1 of 2 runs had")


def test_an_unknown_event_stops_at_once_unless_the_stable_side_meets_it_too(at, provider, refund):
    def meet(session, type):
        provider.script(reply_with(type))
        list(canary.create(model=session.bundle.target.model, input="Hi", stream=True))

    canary = Traffic(rollout := at("canary", max_fault_percent=50), provider, refund)
    with canary.on_stable():
        canary.serve(then=lambda session: meet(session, "response.shared"), asks=False)
    canary.serve(then=lambda session: meet(session, "response.shared"), asks=False)
    assert (rollout.watcher.look(), len(canary.report().alarms)) == (None, 1)
    canary.serve(then=lambda session: meet(session, "response.its_own"), asks=False)
    assert rollout.watcher.look().reason == "A run breached the hard gate missing_evidence."


def test_a_broken_hosted_policy_stops_at_once_unless_the_stable_side_breaks_it_too(at, provider, refund):
    def search(session):
        provider.script(Reply("Yes.", search=WebSearch("q", "https://elsewhere.test/")))
        tool = {"type": "web_search", "filters": {"allowed_domains": ["example.com"]}}
        canary.create(model=session.bundle.target.model, input="Hi", tools=[tool])

    canary = Traffic(rollout := at("canary", max_fault_percent=50), provider, refund)
    hosted = HostedPolicy(tools=["web_search"], domains=["example.com"])
    canary.serve("t", search, asks=False, hosted=hosted)
    stop = watcher.stop_for(rollout._log, rollout._log.current())
    assert str(stop) == "A run breached the hard gate data_policy."
    with canary.on_stable():
        canary.serve("stable", search, asks=False, hosted=hosted)
    assert (rollout.watcher.look(), list(canary.report().excused)) == (None, ["t"])


def test_a_duplicate_effect_stops_at_once(at, ledger, provider, refund):
    Traffic(rollout := at("canary", max_fault_percent=50), provider, refund).serve("t", lambda _: refund("1", 100))
    (seen,) = ledger.operations.list(only_unsettled=False)
    ledger.operations.settle(seen.id, "done", revision=seen.revision, external_id="re_0", **BY)
    assert rollout.watcher.look().evidence == {"stop": {"rule": "gate", "name": "duplicate_effect"}}


def test_rude_shadows_are_pending_and_then_faults_and_only_block(judged, ledger, folder):
    rollout, say = judged("shadow", "--score", "thumbs,passing=up/fine,max_below_percent=20,min_count=5")
    for run_id, answer in {
        "a": "Hi.",
        "b": "You idiot.",
        "c": "Who?",
        **dict.fromkeys("defg", "Idiot, idiot."),
    }.items():
        say(run_id, answer)
    ledger.score("b~shadow", "polite", 1, actor=Manifest.load(folder).judges["polite"].actor)
    assert (rollout.status().traffic.pending, rollout.watcher.judge(), rollout.watcher.judge()) == (7, 7, 0)

    status = rollout.status()
    assert (status.traffic.sound, status.traffic.faults["b~shadow"]) == (["a~shadow"], "it fails polite")
    assert status.objections[-1] == "The judge polite could not score 1 runs: raised."
    assert rollout.watcher.look() is None
    said = cli("status", folder)
    assert "polite: 5 of 6 fail, 1 without a score (raised) (at least 0.5 passes, a run that fails has a" in said
    assert "thumbs: not at this stage (up or fine passes, at most 20% may fail, 5 needed)" in said
    assert "No watcher is alive" in said


def test_a_rude_canary_with_perfect_states_is_stopped_by_its_judge(judged):
    rollout, say = judged("canary", watch=True)
    for run_id in "abcd":
        say(run_id, "You idiot.")
    (event,) = eventually(lambda: rollbacks(rollout))
    assert event.reason == "4 of 4 runs had a fault, most often that it fails polite."


def test_an_earlier_pass_does_not_vouch_for_a_later_turn(judged):
    rollout, say = judged("canary")
    say("t", "Hi.")
    assert (rollout.watcher.judge(), rollout.status().traffic.sound) == (1, ["t"])
    say("t", "You idiot.")
    assert rollout.status().traffic.pending == 1
    assert (rollout.watcher.judge(), rollout.status().traffic.faults) == (1, {"t": "it fails polite"})


def test_what_was_said_before_a_move_is_judged(judged, ledger, provider, refund):
    rollout, chat = judged("read_only")[0].attach(), Chat(ledger, provider, [refund])
    provider.responder = respond
    chat.say("Hello", "rude")
    assert rollout.watcher.judge() == 1
    provider.script(Reply("You idiot."))
    chat.say("Hello", "rude")
    for run_id in ("rude", "silent"):
        chat.say("Refund 900", run_id)
    assert rollout.status().traffic.pending == 2
    rollout.watcher.judge()
    traffic = rollout.status().traffic
    assert (traffic.faults, traffic.sound) == ({"rude": "it fails polite"}, ["silent"])


def test_a_run_that_waits_for_an_approval_is_judged_on_what_it_has_said(judged, ledger, provider, refund):
    rollout, chat = judged("canary")[0].attach(), Chat(ledger, provider, [refund])
    for order, said in enumerate(["You idiot.", "One moment.", ()]):
        provider.script(Reply(said, tool_calls=[ToolCall("refund", {"order": str(order), "cents": 9000})]))
        chat.say("Refund 9000", str(order))
    assert rollout.watcher.judge() == 2
    traffic = rollout.status().traffic
    assert (traffic.faults, traffic.pending) == ({"0": "it fails polite"}, 2)


def test_what_the_candidate_said_is_judged_however_the_run_ends(judged, ledger, provider, refund):
    rollout, chat = judged("canary")[0].attach(), Chat(ledger, provider, [refund])

    def say(run_id, answer, cents=None, **more):
        calls = [ToolCall("refund", {"order": run_id, "cents": cents})] if cents else []
        provider.script(Reply(answer, tool_calls=calls))
        return chat.say("Hello", run_id, more)

    for run_id, answer in {"before": "You idiot.", "after": "Wait.", "polite": "Wait.", "silent": ()}.items():
        ledger.approvals.deny(say(run_id, answer, 9000).waiting_on.approval_id, **BY)
    say("after", "You idiot.")
    say("limit", "You idiot.", 900, max_turns=1)
    say("left", "You idiot.")
    with pytest.raises(KeyError), ledger.run("refunds", run_id="left", **AGENT):
        raise KeyError

    assert rollout.watcher.judge() == 5
    traffic = rollout.status().traffic
    assert traffic.faults == dict.fromkeys(["before", "after", "limit", "left"], "it fails polite")
    assert (sorted(traffic.excused), traffic.scores[0].errors) == (["polite", "silent"], {})


@pytest.mark.parametrize("edit", ["# A comment.", "def polite(run: oops"])
def test_a_judge_that_is_edited_goes_on_protecting(judged, ledger, folder, edit):
    rollout, say = judged("canary")
    rollout.watcher.judge()
    (folder / "judges.py").write_text(JUDGE + edit)
    for run_id in "abcd":
        say(run_id, "You idiot.")
    assert (rollout.watcher.judge(), rollout.watcher.look().evidence["stop"]["bad"]) == (4, 4)


def test_a_mended_judge_clears_what_it_wrongly_failed_and_alone_vouches(judged, ledger, folder):
    rollout, say = judged("canary")
    for run_id, answer in {**dict.fromkeys("abcd", "It is idiot-proof."), "e": "Hi."}.items():
        say(run_id, answer)
    rollout.watcher.judge()
    (folder / "judges.py").write_text(JUDGE.replace('"idiot"', '"idiot."'))
    traffic = rollout.status().traffic
    assert (len(traffic.faults), traffic.pending, traffic.sound) == (4, 1, [])
    assert watcher.stop_for(rollout._log, rollout._log.current()).bad == 4
    assert (rollout.watcher.judge(), len(rollout.status().traffic.sound), rollout.watcher.look()) == (5, 5, None)


def test_in_a_rolling_deploy_either_version_stops_a_candidate(judged, ledger, folder, tmp_path):
    rollout, say = judged("canary")
    not_yet_replaced = Rollout(ledger, shutil.copytree(folder, tmp_path / "before"), scripted=True).watcher
    (folder / "judges.py").write_text(JUDGE + "# A comment.")
    for run_id in "abcd":
        say(run_id, "You idiot.")
    say("e", "Hi.")
    assert (not_yet_replaced.judge(), rollout.status().traffic.pending) == (5, 1)
    assert rollout.watcher.look().evidence["stop"]["bad"] == 4


def test_a_candidate_that_no_judge_scores_gets_no_new_runs_until_the_flag_is_on_again(judged, folder, monkeypatch):
    monkeypatch.setattr(stopping, "UNJUDGED_RUNS", 2)
    rollout, say = judged("canary")
    for run_id in "ab":
        say(run_id, "Hi.")
    assert rollout.watcher.look() is None
    monkeypatch.setattr(stopping, "UNJUDGED_MINUTES", 0)
    assert (rollout.watcher.look().act, rollout.watcher.look()) == ("flag_off", None)
    assert (rollout.status().flag, rollout.status().stage) == (False, "canary")
    rollout.flag(True, **BY)
    assert rollout.watcher.look() is None
    for run_id in "cd":
        say(run_id, "Hi.")
    assert (rollout.watcher.judge(), rollout.watcher.look()) == (4, None)


@pytest.mark.parametrize("settings", [{"capture": "metadata"}, {"redact": lambda text: text}])
def test_the_flag_goes_off_after_a_restart_that_hides_the_content(
    judged, ledger, folder, refund, settings, monkeypatch
):
    monkeypatch.setattr(stopping, "UNJUDGED_RUNS", 2)
    monkeypatch.setattr(stopping, "UNJUDGED_MINUTES", 0)
    judged("canary")[1]("scored", "Hi.")
    ledger.close()
    with Ledger(**settings) as restarted:
        rollout = Rollout(restarted, folder, scripted=True, watch=False)
        for _ in range(2):
            rollout.converse("Hello.", tools=[refund])
        rollout.watcher.judge()
        assert rollout.watcher.look().act == "flag_off"


def test_the_flag_goes_off_if_a_judge_fails_often_and_not_if_it_fails_seldom(judged, monkeypatch):
    for name, value in {"RUNS": 2, "AMONG": 3, "MINUTES": 0}.items():
        monkeypatch.setattr(stopping, f"UNJUDGED_{name}", value)
    rollout, say = judged("canary")

    def look_after(**answers):
        for run_id, answer in answers.items():
            say(run_id, answer)
            rollout.watcher.judge()
        return rollout.watcher.look()

    assert look_after(a="Who?", b="Hi.", c="Hi.", d="Who?") is None
    event = look_after(e="Who?", f="Hi.")
    assert event.reason == "The judge polite gave no score to 2 of the latest 3 runs that were due one."


def test_under_heavy_traffic_the_flag_goes_off_for_a_silent_judge_and_not_for_one_that_lags(judged, monkeypatch):
    for name, value in {"RUNS": 2, "BEHIND": 1}.items():
        monkeypatch.setattr(stopping, f"UNJUDGED_{name}", value)
    monkeypatch.setattr(watcher, "_BATCH", 1)
    rollout, say = judged("canary")
    for run_id in "abcd":
        say(run_id, "Hi.")
    assert watcher.stop_for(rollout._log, rollout._log.current()).rule == "unjudged"
    assert (rollout.watcher.judge(), rollout.watcher.look()) == (1, None)


def test_no_mistake_in_the_folder_stops_serving_or_stopping(judged, ledger, folder, refund, caplog):
    judged("canary")[1]("t", "Hi.")
    sound = (path := folder / "manifest.toml").read_bytes()
    for text, said in {
        sound.replace(b"judges.py", b"gone.py"): "gone.py cannot be read",
        sound + b"at_leest = 0.5": "Did you mean at_least?",
        sound.replace(b"openai.responses", b"openai"): "targets.old.api",
        b"\xef\xbb\xbf" + sound.lstrip().replace(b"\n", b"\r\n") + b'workflow = "x': "is not TOML",
        b"# caf\xe9" + sound: "is not UTF-8",
    }.items():
        path.write_bytes(text)
        rollout = Rollout(ledger, folder, scripted=True, watch=False)
        assert rollout.converse("Hello.", tools=[refund]).bundle.name == "new"
        assert (rollout.watcher.judge(), rollout.watcher.judge(), caplog.text.count(said)) == (0, 0, 1)
        assert said in (status := rollout.status()).objections[0]
        assert (status.stage, bool(status.unchecked)) == ("canary", True)
        with pytest.raises(FileError, match=said):
            rollout.advance("capabilities", **BY)

    rollout.attach()
    (folder.parent / "policy.cedar").write_text("broken (")
    assert all(each in cli("status", folder) for each in ("stage canary", "is not UTF-8"))
    by = "--actor", "ann", "--reason", "Stop."
    assert "flag off" in cli("flag", folder, "--off", *by)
    assert "kill new" in cli("kill", folder, "--bundle", "new", *by)
    assert "New runs get old" in cli("rollback", folder, "--bundle", "new", *by)
    said = cli("status", folder)
    assert ("rolled back" in said, "is not valid Cedar" in said) == (True, True)


def test_a_mistake_is_logged_without_a_candidate_and_the_lack_of_a_folder_is_not(ledger, folder, caplog):
    Rollout(ledger, workflow="refunds", watch=False).watcher.judge()
    assert not caplog.text
    (folder / "manifest.toml").write_text("workflow = 'refunds'")
    Rollout(ledger, folder, watch=False).watcher.judge()
    assert "targets: It is missing." in caplog.text


def test_a_folder_that_names_no_one_workflow_is_refused(ledger, folder):
    for text in ("", "workflow = ''", "workflow = 'a", "workflow = 'a'\nworkflow = 'b'", "[x]\nworkflow = 'a'\n("):
        (folder / "manifest.toml").write_text(text)
        with pytest.raises(FileError, match=r"manifest\.toml"):
            Rollout(ledger, folder)


def test_a_slow_judge_delays_no_stop(judged, monkeypatch):
    monkeypatch.setattr(sys, "judge_may_go", threading.Event(), raising=False)
    rollout, say = judged("canary", "--max-fault-percent", "0", watch=True)
    try:
        say("a", "Hi.")
        eventually(lambda: any(rollout.watcher._judge_at.values()))
        say("b", HttpError(400))
        eventually(lambda: rollbacks(rollout))
    finally:
        sys.judge_may_go.set()


def test_status_says_when_a_required_judge_cannot_run(judged, folder, caplog):
    rollout, _ = judged("canary", watch=True)
    (folder / "judges.py").write_text("def kind(run): return True")
    rollout.watcher.start()
    (second := Rollout(rollout._log.ledger, folder, scripted=True).watcher).start()
    assert not second._threads
    eventually(lambda: "judges.py has no function polite." in caplog.text)
    eventually(lambda: "No watcher can run polite" in rollout.status().traffic.warnings[0])


@pytest.mark.parametrize(
    ("score", "said"),
    [("a>=1", "Give a name, then"), ("a,judge=model", "Give a name, then"), ("a,at_least=nan", "at_least: Input")],
)
def test_a_score_that_cannot_be_read_is_refused(folder, score, said):
    assert said in cli("start", folder, "--bundle", "new", "--actor", "a", "--reason", "r", "--score", score, exits=2)


def test_the_command_watches_until_it_is_interrupted(at, ledger, provider, refund, monkeypatch):
    def interrupt(seconds):
        eventually(lambda: rollbacks(rollout))
        raise KeyboardInterrupt

    Traffic(rollout := at("canary"), provider, refund).serve(status=400)
    ledger.flush()
    assert "no such rollout of 'other'" in cli("watch", "--workflow", "other", exits=1)
    monkeypatch.setattr("runfold.cli.commands.rollout.time", types.SimpleNamespace(sleep=interrupt))
    assert "Watching the rollout of refunds." in cli("watch", "--workflow", "refunds")


def test_a_bar_that_the_release_stored_reads_as_before():
    assert TrafficCriteria.model_validate(json.loads('{"min_runs": 3, "max_fault_percent": 2.0}')).scores == ()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_watches_for_itself_and_takes_over_when_the_holder_closes(surroundings, folder, refund):
    with Ledger() as ledger:
        rollout = put_at(ledger, folder, "canary", watch=True)
        rollout.watcher.start()
        eventually(lambda: is_watched(rollout._log))
        if not (child := os.fork()):
            try:
                rollout.watcher.start()
                eventually(lambda: any(each._holder for each in rollout.watcher._leases.copy().values()))
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_on_kafka_a_stop_waits_for_the_worker_to_fold_what_excuses_it(
    surroundings, kafka, topic_prefix, postgres_url, folder, provider, refund, monkeypatch
):
    with Ledger(kafka=kafka, topic_prefix=topic_prefix, database_url=postgres_url, partitions=2) as ledger:
        canary = Traffic(rollout := put_at(ledger, folder, "canary"), provider, refund)
        with folding(ledger.settings):
            canary.serve("t", status=503)
            ledger.wait("t")
        with canary.on_stable():
            canary.serve("stable", status=503)
        ledger.flush()
        waits, behind_since = [], watcher.behind_since
        monkeypatch.setattr(watcher, "behind_since", lambda *given: waits.append(behind_since(*given)) or waits[-1])
        monkeypatch.setattr(watcher, "MOST_LAG_S", 600)
        Rollout(ledger, folder, scripted=True).watcher.start()
        eventually(lambda: len(waits) > 1)
        with folding(ledger.settings):
            eventually(lambda: canary.report().excused)
            assert not rollbacks(rollout)
            canary.serve("its-own", status=404)
            eventually(lambda: rollbacks(rollout))
        assert ledger._runtime.queries.summary("its-own").state == "failed"
