"""A release lifts what it names, no more, and proves nothing by itself."""

import itertools
import signal

import pytest

from runfold import Ledger, UnknownEventError
from runfold.consumers.rebuild.runner import rebuild
from runfold.log.records import LogError
from runfold.projections.store import tables
from runfold.quarantine import NoSuchRecordError, Quarantine, QuarantineError
from runfold.schemas import Kind
from runfold.testing import Raw, Reply
from runfold.webhooks import join_now, receiver
from tests.apis import SDK_APIS
from tests.log.kafka.support import eventually
from tests.ops.quarantine.scene import EMBEDDED, FLAGS, ON_KAFKA, SIGNED, reply_with
from tests.producers.webhooks import sending
from tests.sdks import Sdks, logged

pytestmark = pytest.mark.filterwarnings("ignore:a_new_reason is not a valid")


STOPPED, CUT_SHORT = ("failed", "unknown_event"), ("incomplete", "unknown_event")


def test_a_released_run_completes_only_once_its_work_is_done(scene, cli):
    scene.stop()
    assert (scene.reads(), scene.blocks()) == (STOPPED, ["unknown_event"])
    with scene.enter(), pytest.raises(UnknownEventError):
        scene.sdks.call()
    [record] = cli.json("quarantine", "list", "--run", scene.run_id)

    done = cli.json("quarantine", "release", record["id"], *FLAGS)

    run = {"run_id": scene.run_id, "state": "incomplete", "reason": "unknown_event", "still_blocked": None}
    assert done == {"ids": [record["id"]], "runs": [run], "arrived_since": 0}
    assert (scene.reads(), scene.blocks(), scene.shop.sends, len(scene.provider.requests)) == (CUT_SHORT, [], 0, 1)
    assert cli.json("quarantine", "show", record["id"])["release"].items() >= SIGNED.items()
    assert scene.refund()
    assert scene.reads() == ("completed", None)


@EMBEDDED
def test_a_reply_that_was_withheld_never_completes_its_run(scene):
    for api, streamed in itertools.product(SDK_APIS, (True, False)):
        scene.provider.script(Reply("Hi", stop="a_new_reason"))
        with scene.enter(f"{api}-{streamed}"), pytest.raises(UnknownEventError):
            scene.sdks.call(api, streamed)

    done = scene.release(type="a_new_reason")

    assert [(run.state, run.still_blocked) for run in done.runs] == [("incomplete", None)] * 2 * len(SDK_APIS)


@EMBEDDED
def test_nor_does_a_request_that_was_held_back(scene):
    scene.provider.script(Reply("Hi"), Raw(b"{}", 400), Raw(b"{}"))
    client, url = scene.ledger.http_client(), scene.provider.url + "/v1/novel?a=1"
    with scene.enter():
        scene.sdks.call()
        with pytest.raises(UnknownEventError):
            client.post(url)
    scene.quarantine.allow("/v1/novel", **SIGNED)
    scene.release()

    readings = [scene.reads()]
    for _ in range(2):
        with scene.enter():
            client.post(url)
        readings.append(scene.reads())

    assert readings == [CUT_SHORT, CUT_SHORT, ("completed", None)]


def test_the_block_stays_until_the_last_event_is_released(scene):
    scene.stop()
    junk = scene.junk(scene.run_id, b"\xff junk")

    [run] = scene.release(type=scene.type).runs

    assert "another unknown event" in run.still_blocked
    assert (scene.reads(), scene.blocks()) == (STOPPED, ["unknown_event"])
    assert [each.id for each in scene.quarantine.records(run_id=scene.run_id, only_unreleased=True).items] == [junk.id]
    assert scene.release(junk.id).runs[0].still_blocked is None
    assert scene.blocks() == []


def test_a_cancellation_keeps_its_block(scene):
    scene.stop()
    scene.ledger.cancel(scene.run_id)

    [run] = scene.release().runs

    assert (run.state, run.still_blocked) == ("cancelled", "It has another block: owner_cancelled.")
    assert scene.blocks() == ["owner_cancelled"]
    assert not scene.refund()


def test_a_program_inside_the_run_may_hold_an_event_that_the_log_lacks(scene):
    scene.provider.script(reply_with(scene.type))
    with scene.enter():
        with pytest.raises(UnknownEventError):
            scene.sdks.call()
        scene.ledger.wait(scene.run_id)

        assert "still inside" in scene.release().runs[0].still_blocked
        assert scene.blocks() == ["unknown_event"]

    again = scene.release()
    assert (again.ids, again.runs[0].still_blocked, scene.blocks()) == ([], None, [])


@EMBEDDED
def test_a_writer_that_died_does_not_hold_the_block_for_ever(scene, monkeypatch):
    scene.provider.script(reply_with(scene.type))
    with scene.enter():
        with pytest.raises(UnknownEventError):
            scene.sdks.call()
        later = scene.ledger.wait(scene.run_id).updated_at.timestamp() + scene.ledger.settings.expire_after + 1
        monkeypatch.setattr("time.time_ns", lambda: int(later * 1e9))

        scene.release()

        assert scene.blocks() == []


def test_an_unknown_event_during_the_release_keeps_its_block(scene, monkeypatch):
    """Its writer sets the block at once, and its event comes too late for the release to see."""
    scene.stop()
    await_folded, during = scene.runtime.backend.await_folded, []

    def overtaken(*arguments):
        await_folded(*arguments)
        during.append(scene.blocks())
        scene.runtime.on_stop(scene.run_id)

    monkeypatch.setattr(scene.runtime.backend, "await_folded", overtaken)
    [run] = scene.release().runs

    assert [len(each) for each in during] == [1]
    assert (scene.blocks(), run.still_blocked) == (["unknown_event"], "It has another block: unknown_event.")


@ON_KAFKA
def test_a_worker_that_lags_keeps_the_block_and_a_repeat_lifts_it(scene, cli, monkeypatch):
    scene.stop()
    scene.worker.process.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setenv("RUNFOLD_LOG_TIMEOUT", "3")
            said = cli("quarantine", "release", "--run", scene.run_id, *FLAGS, exits=1).stdout
    finally:
        scene.worker.process.send_signal(signal.SIGCONT)
    assert "no worker has folded it" in said
    eventually(lambda: scene.reads() == CUT_SHORT)
    assert scene.blocks() == ["unknown_event"]

    cli("quarantine", "release", "--run", scene.run_id, *FLAGS)

    assert scene.refund()


@EMBEDDED
@pytest.mark.parametrize("crashes", [False, True])
def test_a_release_that_breaks_off_leaves_the_run_blocked_until_the_next(scene, monkeypatch, crashes):
    def fail(*_):
        raise LogError("The disk is full.")

    scene.stop()
    with monkeypatch.context() as patch:
        patch.setattr(scene.runtime, "make_durable", fail)
        if crashes:
            patch.setattr("runfold.ops.quarantine.release._Release._end_holds", fail)
        with pytest.raises(LogError):
            scene.release()
    assert len(scene.blocks()) == 1

    scene.release()

    assert scene.blocks() == []


@EMBEDDED
def test_a_repeat_appends_nothing_and_a_release_is_an_event(scene):
    [unknown] = scene.stop().unknown_events

    counts = [len(scene.release().ids) for _ in range(2)]

    [event] = logged(scene.ledger, Kind.RELEASED)
    act = event.detail.act
    assert counts == [1, 0]
    assert (act.actor, event.text, act.stream_id, act.seq) == (*SIGNED.values(), unknown.stream_id, unknown.seq)


def test_releases_survive_a_rebuild_with_or_without_a_run(scene):
    scene.stop()
    kept, *released = (
        scene.junk(run_id, f"{n} {scene.type}".encode()) for n, run_id in enumerate(["", "", scene.run_id])
    )
    scene.release(released[0].id)
    scene.release()
    with scene.runtime.database.transaction(writes=True) as db:
        for table in tables.of_runs():
            db.execute(table.delete().where(table.c.run_id == scene.run_id))

    rebuild(scene.ledger.settings)

    with Ledger() as later:
        shown = [Quarantine(later._runtime).show(each.id) for each in (kept, *released)]
    assert [each.release and each.release.actor for each in shown] == [None, "ann", "ann"]
    assert [each.released for each in shown] == [False, True, True]
    assert scene.reads() == CUT_SHORT


def test_a_tenant_sees_and_touches_only_its_own(scene):
    scene.stop()
    scene.stop(f"their-{scene.run_id}", tenant="another")
    quarantine, mine = scene.quarantine, {"tenant": scene.tenant}
    others = [*quarantine.records(scene.type, tenant="another").items, scene.junk("", scene.type.encode())]

    for record in others:
        for attempt in (
            quarantine.show,
            quarantine.recheck,
            lambda id, **more: quarantine.release(id, **more, **SIGNED),
        ):
            with pytest.raises(NoSuchRecordError):
                attempt(record.id, **mine)
    for change in (quarantine.allow, quarantine.disallow):
        with pytest.raises(QuarantineError, match="every tenant"):
            change(scene.type, **mine, **SIGNED)

    assert [(each.type, each.count) for each in quarantine.groups(**mine)] == [(scene.type, 1)]
    assert [each.run_id for each in quarantine.records(**mine).items] == [scene.run_id]
    assert [each.run_id for each in scene.release(type=scene.type, **mine).runs] == [scene.run_id]
    assert not any(quarantine.show(each.id).released for each in others)


@EMBEDDED
def test_a_bad_release_names_its_cause_and_writes_nothing(scene, cli):
    scene.flag("r", scene.type)

    for arguments, cause in [
        (FLAGS, "Say what to release"),
        (["nothing", *FLAGS], "Nothing in quarantine has the id 'nothing'"),
        (["--run", "r", "--type", "other", *FLAGS], "the type 'other' and the run 'r'"),
        (["--run", "r", "--actor", "ann", "--reason", " "], "Give a reason"),
        (["--run", "r", "--actor", "ann", "--reason", "x" * 5000], "the limit is 4,096"),
    ]:
        assert cause in cli("quarantine", "release", *arguments, exits=1).stderr
    assert logged(scene.ledger, Kind.RELEASED) == []


def test_the_reason_goes_through_the_redaction_hook(provider):
    provider.script(reply_with("novel"))
    with Ledger(redact=lambda text: text.replace("secret", "***")) as ledger:
        with ledger.run("w", run_id="r"):
            Sdks(ledger, provider.url).call()
        Quarantine(ledger._runtime).release(type="novel", actor="ann", reason="a secret")

        assert [each.text for each in logged(ledger, Kind.RELEASED)] == ["a ***"]


@EMBEDDED
def test_a_webhook_is_released_with_or_without_a_run(scene, monkeypatch):
    monkeypatch.setenv("RUNFOLD_OPENAI_WEBHOOK_SECRET", sending.SECRET)
    sending.record_call(scene.sdks, scene.provider, sending.queued(), scene.run_id, consequential=True)
    for number in (1, 2):
        sending.deliver(receiver(scene.runtime), f"wh_{number}", "response.novel", f"resp_{number}")
    join_now(scene.runtime)
    assert scene.reads() == STOPPED

    done = scene.release(type="response.novel")

    shown = {each.run_id: each for each in map(scene.quarantine.show, done.ids)}
    assert [each.release.actor for each in shown.values()] == ["ann", "ann"]
    assert shown[None].raw == sending.body_of("response.novel", "resp_2").decode()
    assert [each.still_unknown for each in scene.quarantine.recheck()] == [["response.novel"]] * 2
    assert scene.reads() == ("created", "background")
