"""A verdict becomes historical, and a retest makes it current."""

import dataclasses
import shutil

import pytest

from runfold import Ledger
from runfold.ops.forget import prune
from runfold.producers.adapters.registry import APIS
from runfold.rollout import portable
from runfold.rollout.corpus import Behaviour, ScriptedClients
from runfold.rollout.evaluation import outdated
from runfold.rollout.evaluation.results import latest_evaluation, save_plan
from runfold.testing import Reply
from runfold.workflows import tool


@pytest.fixture
def ledger(workflow, tmp_path):
    workflow.with_fixtures("apology")
    with Ledger(policy=shutil.copy(workflow.folder / "corpus/policy.cedar", workflow.folder)) as ledger:
        yield ledger


@pytest.fixture
def reasons(workflow, ledger):
    """Of the latest evaluation, or of a new one."""
    tested = []

    def reasons(*, retest=False, **options):
        if retest or not tested:
            tested[:] = workflow.bundle("claude"), workflow.evaluate(ledger, None)
            assert tested[1].passed
        return outdated(ledger, workflow.manifest, *tested, **options)

    assert reasons() == []
    return reasons


def in_production(workflow, ledger, reply, name="claude"):
    bundle = workflow.bundle(name)
    workflow.provider.script(reply)
    with ledger.run("refunds", labels=bundle.labels) as run:
        portable.send(run, ScriptedClients(ledger, workflow.provider), bundle.target, bundle.request("Hi"), stream=True)


def test_a_new_model_snapshot(workflow, ledger, reasons):
    in_production(workflow, ledger, Reply("Hi"))
    in_production(workflow, ledger, Reply("Hi", model="gpt-5-2027"), "gpt")
    assert reasons() == []

    in_production(workflow, ledger, Reply("Hi", model="claude-sonnet-4-5-2027"))

    (reason,) = reasons()
    assert "A new model snapshot, claude-sonnet-4-5-2027" in reason
    workflow.model(claude=Behaviour(served_model="claude-sonnet-4-5-2027"))
    assert reasons(retest=True) == []


def test_a_snapshot_that_refuses_is_a_new_one_too(workflow, ledger, reasons):
    in_production(workflow, ledger, Reply(refusal="No.", model="another"))
    assert "A new model snapshot, another" in reasons()[0]


@pytest.mark.parametrize("was_seen", [True, False])
def test_removing_the_runs_that_showed_a_trigger_restores_no_verdict(workflow, ledger, reasons, was_seen):
    assert (prune(ledger._runtime, 1e-12).runs, reasons()) == (1, [])
    in_production(workflow, ledger, Reply("Hi", model="another", unknown="event"))
    if was_seen:
        before = reasons()
        ledger.forget(ledger.runs()[0].run_id, actor="ann", reason="Asked.")
        assert (len(before), reasons()) == (2, before)
    else:
        assert prune(ledger._runtime, 1e-12).runs == 1
        assert "have been pruned" in reasons()[0]
    assert reasons(retest=True) == []


def test_what_changes_during_an_evaluation(workflow, ledger):
    def change(progress):
        if progress.done == 1:
            in_production(workflow, ledger, Reply("Hi", model="in-production", unknown="event"))
            workflow.provider.script(Reply("Sorry.", model="in-a-trial"))

    evaluation = workflow.evaluate(ledger, None, repeats=2, progress=change)
    first = evaluation.results[0]
    evaluation.results[0] = first.model_copy(
        update={"trial": first.trial.model_copy(update={"policy_versions": ["b"]})}
    )

    within, policy, beside, event = outdated(ledger, workflow.manifest, workflow.bundle("claude"), evaluation)

    assert "snapshot changed during the evaluation: claude-sonnet-4-5, in-a-trial" in within
    assert "policy changed during the evaluation" in policy
    assert "A new model snapshot, in-production" in beside
    assert "was quarantined" in event


def test_a_quarantined_event_type(workflow, ledger, reasons):
    strange = Reply("Hi", unknown="event")
    in_production(workflow, ledger, strange, "gpt")
    assert reasons() == []

    in_production(workflow, ledger, strange)
    name = ledger.quarantined()[0].type
    ledger.quarantine.allow(name, actor="ann", reason="It is harmless.")

    (reason,) = reasons()
    assert f"The event type {name} was quarantined" in reason
    assert reasons(retest=True) == []
    in_production(workflow, ledger, strange)
    assert reasons() == []


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("bundles/claude.toml", "[rendering", "[tools.track]\n[rendering", "A tool schema has changed"),
        ("policy.cedar", "permit", "forbid", "The policy has changed"),
        ("manifest.toml", "retention_days = 30", "retention_days = 60", "retention or residency has changed"),
        ("manifest.toml", "value = 30", "value = 7", "retention or residency has changed"),
    ],
)
def test_a_changed_tool_schema_policy_or_retention(workflow, reasons, file, old, new, said):
    workflow.edit(file, old, new)

    (reason,) = reasons()
    assert said in reason
    assert reasons(retest=True) == []


def test_the_applications_tools_and_an_upgraded_adapter(reasons, monkeypatch):
    @tool("read")
    def track(order: str) -> str: ...

    assert reasons(tools=[]) == []
    assert "A tool schema has changed" in reasons(tools=[track])[0]
    monkeypatch.setitem(APIS, "anthropic.messages", dataclasses.replace(APIS["anthropic.messages"], revision="99"))
    assert "is at revision 99" in reasons()[0]


def test_a_policy_that_cannot_be_compared_is_not_taken_for_the_same(workflow, ledger):
    evaluation = workflow.evaluate(ledger, None)
    with Ledger() as without:
        (reason,) = outdated(without, workflow.manifest, workflow.bundle("claude"), evaluation)
    assert "Set RUNFOLD_POLICY" in reason


def test_a_rehearsal_neither_replaces_nor_outdates_a_real_verdict(workflow, ledger):
    bundle, rehearsal = workflow.bundle("claude"), workflow.evaluate(ledger, None)
    save_plan(ledger, rehearsal.model_copy(update={"id": "ev-real", "is_rehearsal": False}))
    later = workflow.evaluate(ledger, None)
    in_production(workflow, ledger, Reply("Hi", model="another", unknown="event"))

    real = latest_evaluation(ledger, "refunds", bundle.version)

    assert (real.id, latest_evaluation(ledger, "refunds", bundle.version, scripted=True).id) == ("ev-real", later.id)
    assert outdated(ledger, workflow.manifest, bundle, real) == []
    assert len(outdated(ledger, workflow.manifest, bundle, later)) == 2
