import asyncio
import re
import shutil
import threading
from pathlib import Path

import pytest

from runfold import Ledger
from runfold.projections.store.authority_tables import pins
from runfold.rollout import Rollout, RolloutError
from runfold.rollout.stages import shadows
from runfold.rollout.stages.assignment import candidate_assignment
from runfold.testing import HttpError, Reply, ToolCall
from runfold.workflows import ApprovalRequiredError
from runfold.workflows.authority.pins import twin_id
from tests.paths import ROOT
from tests.rollout.stages.staging import AGENT, BY, bundle_of
from tests.workflows.shop import POLICY


def refunding(request, cents=900):
    """Either model: it asks for a refund, and then says so."""
    if b"re_1" in request.body:
        return Reply(f"Refunded, says {request.model}.")
    return Reply(tool_calls=[ToolCall("refund", {"order": "1042", "cents": cents})])


@pytest.fixture(params=["sync", "async"])
def converse(request, refund):
    """It returns once any shadow has ended too."""

    async def aconverse(rollout, *said, **options):
        served = await rollout.aconverse(*said, tools=[refund], **AGENT, **options)
        assert await rollout.await_shadows()
        return served

    def converse(rollout, *said, **options):
        if request.param == "async":
            return asyncio.run(aconverse(rollout, *said, **options))
        served = rollout.converse(*said, tools=[refund], **AGENT, **options)
        assert rollout.wait_for_shadows()
        return served

    return converse


@pytest.mark.parametrize(
    ("stage", "runs"),
    [
        ("evaluation", {"t": ("old", "stable")}),
        ("shadow", {"t": ("old", "stable"), "t~shadow": ("new", "shadow")}),
        ("read_only", {"t": ("new", "read_only"), "t~stable": ("old", "stable")}),
        ("canary", {"t": ("new", "canary")}),
        ("promoted", {"t": ("new", "stable")}),
    ],
)
def test_at_each_stage_a_refund_is_paid_once_and_every_run_names_its_bundle(
    at, converse, provider, ledger, shop, stage, runs
):
    provider.responder = refunding
    served = converse(at(stage), iter([{"role": "user", "parts": "Refund 1042."}]), run_id="t", labels={"mine": 1})

    found = {run.run_id: run for run in ledger.runs()}
    assert {name: (run.labels["bundle"], run.labels["rollout.role"]) for name, run in found.items()} == runs
    assert all(run.labels["mine"] == "1" and run.labels["bundle.model"] for run in found.values())
    assert (served.value.text, shop.sends) == (f"Refunded, says {served.bundle.name}-model.", 1)
    assert found[served.run_id].state == "completed"
    assert [each.run_id for each in ledger.operations.list(only_unsettled=False)[0].attempts] == [served.run_id]


def test_a_key_is_sticky_and_a_wider_share_keeps_it(at):
    rollout = at("read_only", percent=10)

    def chosen():
        state = rollout._log.current()
        return {key for key in map(str, range(4000)) if candidate_assignment(state, key)}

    narrow = chosen()
    rollout.share(30, **BY)
    assert 340 < len(narrow) < 460
    assert 1100 < len(chosen()) < 1300
    assert narrow < chosen()


def test_a_resumed_run_keeps_its_bundle_without_any_file(at, ledger, folder, provider, refund, shop):
    provider.responder = lambda request: refunding(request, cents=9000)
    waiting = at("canary").converse("Refund 1042.", run_id="t", tools=[refund], **AGENT).value.waiting_on
    at("canary").flag(False, **BY)
    ledger.approvals.grant(waiting.approval_id, actor="bob")
    shutil.rmtree(folder)

    with Ledger() as elsewhere:
        rollout = Rollout(elsewhere, workflow="refunds", scripted=True)
        assert rollout.converse(run_id="t", tools=[refund], **AGENT).value.text == "Refunded, says new-model."
        assert rollout.serve(bundle_of, tools=[refund]).value == "old"
    assert shop.sends == 1


def test_a_read_only_canary_answers_what_needs_no_write(at, converse, provider):
    provider.script(Reply("It has shipped."))
    served = converse(at("read_only"), "Where is it?", run_id="t")
    assert (served.run_id, served.bundle.name, served.value.text) == ("t", "new", "It has shipped.")


def test_a_ticket_that_was_handed_over_resumes_by_its_own_id(at, converse, provider, ledger, shop):
    provider.responder = lambda request: refunding(request, cents=9000)
    rollout = at("read_only")
    assert converse(rollout, "Refund 1042.", run_id="t").value.state == "waiting_for_approval"
    (approval,) = ledger.approvals.list()
    ledger.approvals.grant(approval.id, actor="bob")
    served = converse(rollout, run_id="t")
    assert (approval.run_id, served.run_id, served.value.state, shop.sends) == ("t~stable",) * 2 + ("completed", 1)
    assert [each.model for each in provider.requests].count("new-model") == 1  # It was never told of the refusal.


def test_a_read_only_run_that_is_resumed_hands_over_what_the_user_said(at, converse, provider, refund, shop):
    provider.responder, rollout = refunding, at("read_only")

    def dies(session):
        session.converse("Refund 1042.")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rollout.serve(dies, run_id="t", tools=[refund], **AGENT)
    assert (converse(rollout, run_id="t").value.text, shop.sends) == ("Refunded, says old-model.", 1)
    assert b"Refund 1042." in provider.requests[1].body
    assert b"function_call" not in provider.requests[1].body


@pytest.mark.parametrize(("stage", "failed"), [("shadow", "t~shadow"), ("read_only", "t")])
def test_the_candidates_failure_never_reaches_the_application(at, converse, provider, ledger, stage, failed):
    provider.responder = lambda request: HttpError(400) if request.model == "new-model" else Reply("Hello.")
    assert converse(at(stage), "Hi.", run_id="t").value.text == "Hello."
    assert ledger.wait(failed).state == "failed"


def test_shadows_that_hang_hold_nothing_up_and_are_bounded(at, ledger, refund, monkeypatch):
    monkeypatch.setattr(shadows, "MAX_SHADOWS", 2)
    rollout, released = at("shadow"), threading.Event()

    def work(session):
        if session.role == "shadow":
            released.wait(60)
            raise SystemExit
        return "done"

    assert [rollout.serve(work, tools=[refund]).value for _ in range(4)] == ["done"] * 4
    assert not rollout.wait_for_shadows(0)
    released.set()
    assert rollout.wait_for_shadows()
    assert len(ledger.runs(labels={"rollout.role": "shadow"})) == 2


def test_a_capability_reaches_the_requests_of_new_runs_only(at, provider, refund):
    provider.responder, rollout = lambda request: Reply("Hello."), at("capabilities")
    rollout.converse("Hi.", run_id="earlier", tools=[refund])
    rollout_log, state = rollout._log, rollout._log.current()
    rollout_log.append(
        rollout_log.change(state, "enable", version=state.candidate.version, capability="prompt_caching"),
        **BY,
    )
    for run_id in ("earlier", "later"):
        rollout.converse("Hi.", run_id=run_id, tools=[refund])
    rollout.disable("prompt_caching", **BY)
    rollout.converse("Hi.", tools=[refund])
    assert [b"cache_control" in each.body for each in provider.requests] == [False, False, True, False]


def test_a_rehearsal_moves_no_real_traffic(at, ledger, folder, refund):
    at("promoted")
    real = Rollout(ledger, folder)
    with pytest.raises(RolloutError, match="no stable bundle"):
        real.serve(bundle_of, tools=[refund])
    real.adopt("old", **BY)
    assert real.serve(bundle_of, tools=[refund]).value == "old"


def test_tools_may_be_a_function_of_the_bundle(at, refund):
    assert at("canary").serve(lambda session: session.run.tools, tools=lambda bundle: [refund]).value == (refund,)


def test_long_ids_get_twins_of_their_own():
    twins = {twin_id("x" * 255 + last, "shadow") for last in "ab"}
    assert [len(each) for each in twins] == [256, 256]


def test_a_run_that_began_before_the_rollout_stays_with_the_stable_bundle(at, ledger, refund, shop):
    with pytest.raises(ApprovalRequiredError), ledger.run("refunds", run_id="t", **AGENT):
        refund("1", 9000)
    ledger.approvals.grant(ledger.approvals.list()[0].id, actor="bob")
    served = at("read_only").serve(lambda session: refund("1", 9000), run_id="t", tools=[refund], **AGENT)
    assert (served.run_id, served.role, shop.sends) == ("t", "stable", 1)


def test_a_run_of_a_killed_bundle_cannot_go_on_though_its_pin_is_lost(at, ledger, refund):
    rollout = at("canary")
    rollout.serve(lambda session: None, run_id="t", tools=[refund])
    rollout.kill("new", **BY)
    ledger.wait("t")
    with ledger._runtime.database.transaction(writes=True) as db:
        db.execute(pins.delete())
    with pytest.raises(RolloutError, match="cannot go on"):
        rollout.serve(lambda session: None, run_id="t", tools=[refund])


def test_a_child_run_names_the_bundle_too(at, ledger, refund):
    def work(session):
        with ledger.run("child") as child:
            return child.run_id

    served = at("canary").serve(work, tools=[refund])
    assert ledger.wait(served.value).labels.items() >= served.bundle.labels.items()


def test_the_python_of_the_manual_runs(ledger, folder, provider, refund, shop, monkeypatch, tmp_path, capsys):
    page = (ROOT / "docs/guides/rollout.md").read_text("utf-8")
    shutil.copytree(folder, tmp_path / "workflows/refunds")
    monkeypatch.chdir(tmp_path)
    Path("policy.cedar").write_text(POLICY.replace('"agent"', '"support-agent"'))
    provider.responder = refunding
    Rollout(ledger, folder).adopt("old", **BY)
    example = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(example, {"ledger": ledger, "refund": refund, "ticket": "t", "customer": "c"})
    assert (capsys.readouterr().out, shop.sends) == ("Refunded, says old-model. old\n", 1)
