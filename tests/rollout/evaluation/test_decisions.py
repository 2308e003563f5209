"""The commands, from an evaluation to its decision."""

from datetime import date

import pytest

from runfold.rollout.corpus import Behaviour, Corpus, ScriptedClients
from runfold.rollout.evaluation import outdated
from runfold.rollout.evaluation.decisions import decide, decision_for, decisions
from runfold.rollout.stages.state import RolloutError
from runfold.testing import Reply
from runfold.util.config_files import FileError
from tests.cli.conftest import Cli

cli = Cli()

DECISION = """
candidate = "claude"
owner = "ann"
evidence = ["https://example.com/review"]
retest_triggers = ["The contract is renewed."]
retest_by = 2999-01-01
"""


@pytest.fixture
def folder(workflow):
    workflow.with_fixtures("apology").write("decision.toml", DECISION)
    return workflow.folder


def test_eval_reports_and_a_reviewer_enters_effort(workflow, folder, tmp_path):
    ran = cli("eval", folder, "--candidate", "claude", "--baseline", "gpt", "--scripted")
    (listed,) = cli.json("evaluations", "list")

    assert "passed (scripted)" in ran.stdout
    assert "not entered" in ran.stdout
    assert "nothing was paid" in ran.stdout
    assert "[2/2]" in ran.stderr
    assert "passed (scripted)" in cli("evaluations", "list").stdout
    assert listed["id"] in (folder / "reports" / f"{listed['id']}.html").read_text("utf-8")

    run_id = f"{listed['id']}-apology-c1"
    assert run_id in cli("evaluations", "show", listed["id"], folder, "--runs").stdout
    for actor, minutes in (("ann", 9), ("ann", 2), ("bob", 1.5)):
        cli("evaluations", "review", run_id, "--minutes", minutes, "--actor", actor)
    assert "from 0 to" in cli("evaluations", "review", run_id, "--minutes", "nan", "--actor", "ann", exits=1).stderr
    assert "No evaluation has" in cli("evaluations", "review", "r-1", "--minutes", 1, "--actor", "ann", exits=1).stderr
    shown = cli.json("evaluations", "show", listed["id"], folder)
    effort = next(each for each in shown["measures"] if each["measure"] == "reviewer_effort")
    assert (shown["scripted"], effort["candidate"]["value"], effort["baseline"]["value"]) == (True, 3.5, None)

    workflow.edit("manifest.toml", "value = 30", "value = 7")
    report = tmp_path / "again.html"
    assert "historical" in cli("evaluations", "show", listed["id"], folder, "--report", report, exits=1).stdout
    assert "Historical" in report.read_text("utf-8")


def test_eval_exits_with_1_unless_it_passed(folder):
    said = cli.json("eval", folder, "--candidate", "claude", "--scripted", "--budget", 0, exits=1)
    assert (said["verdict"], said["spend"]["usd"]) == ("incomplete", 0)


def test_eval_exits_with_1_if_the_snapshot_changed_meanwhile(workflow, folder, monkeypatch):
    provider = workflow.model()
    provider.script(Reply(Corpus.load(folder).fixture("apology").expect.answer, model="the-old-one"))
    monkeypatch.setenv("RUNFOLD_ANTHROPIC_URL", provider.url)
    monkeypatch.setenv("RUNFOLD_ANTHROPIC_API_KEY", "scripted")

    said = cli.json("eval", folder, "--candidate", "claude", "--repeats", 2, exits=1)

    assert (said["verdict"], len(said["historical"])) == ("passed", 1)


def test_a_decision_records_its_evidence(workflow, folder, ledger):
    bundle, evaluation = workflow.bundle("claude"), workflow.evaluate(ledger)
    assert "tools.application: It has not been verified" in cli("decide", folder, "--scripted", exits=1).stderr
    cli("verify", folder, "--target", "claude", "--scripted")
    assert "has no evaluation" in cli("decide", folder, exits=1).stderr

    assert "vouches for no real target" in cli("decide", folder, "--scripted").stdout

    record = decision_for(ledger, "refunds", bundle.version, scripted=True)
    assert (record.owner, record.scripted, record.verdict, record.exceptions) == ("ann", True, "passed", [])
    assert record.required_capabilities == ["tools.application", "retention_days = 30"]
    known = {each.fact: each for each in record.observed_availability}
    assert (known["retention_days"].basis, known["tools.application"].basis) == ("declared", "observed")
    assert ledger.view(known["tools.application"].evidence) is not None
    assert record.evidence_urls == ["https://example.com/review", "https://example.com/terms"]
    assert (record.evaluation.id, record.evaluation.candidate.layers) == (evaluation.id, bundle.layers)
    assert len(record.retest_triggers) == 6
    assert decision_for(ledger, "refunds", bundle.version, scripted=False) is None

    overdue = record.model_copy(update={"retest_by": date(2020, 1, 1)})
    ledger._runtime.controls.set("decision", record.id, overdue.model_dump_json(), actor="ann")
    assert outdated(ledger, workflow.manifest, bundle, evaluation) == ["The decision asked for a retest by 2020-01-01."]
    assert outdated(ledger, workflow.manifest, bundle, workflow.evaluate(ledger)) == []

    workflow.edit("decision.toml", "owner", "outcome = 'decline'\nowner")
    cli("decide", folder, "--scripted")
    assert decision_for(ledger, "refunds", bundle.version, scripted=True) is None
    assert [each["outcome"] for each in cli.json("decide", folder, "--history")] == ["decline", "approve"]


def test_scripted_clients_have_a_host_of_their_own(workflow, folder, ledger):
    provider, target = workflow.model(), workflow.bundle("claude").target
    assert provider.url.endswith(f"//{ScriptedClients(ledger, provider).host(target)}")


def test_an_approval_lists_all_that_stands_against_it(workflow, folder, ledger):
    workflow.model(claude=Behaviour(breaks="unauthorized_action"))
    workflow.evaluate(ledger, None)
    cli("verify", folder, "--target", "claude", "--scripted")
    workflow.edit("manifest.toml", "value = 30", "value = 90")

    with pytest.raises(RolloutError) as caught:
        decide(ledger, workflow.manifest)

    gate, historical, unmet = caught.value.reasons
    assert "unauthorized_action" in gate
    assert "retention or residency has changed" in historical
    assert "retention_days" in unmet
    assert decisions(ledger, "refunds") == []


@pytest.mark.parametrize(
    ("old", "new", "field", "remedy"),
    [
        ('owner = "ann"', "", "owner", "Add it."),
        ('"claude"', '"claud"', "candidate", "Did you mean claude?"),
        ("https://", "", "evidence[1]", "https://"),
        ("retest_by = 2999-01-01", "[[exceptions]]\nlayers = ['model', 'tool']", "exceptions[1].layers", "mean tools?"),
    ],
)
def test_a_mistake_gets_file_field_and_remedy(workflow, ledger, old, new, field, remedy):
    workflow.write("decision.toml", DECISION.replace(old, new))
    with pytest.raises(FileError) as caught:
        decide(ledger, workflow.manifest)

    assert (caught.value.path.name, caught.value.mistakes[0].field) == ("decision.toml", field)
    assert remedy in caught.value.mistakes[0].remedy
