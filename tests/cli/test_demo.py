import dataclasses
import json
import os
import shlex

import pytest

from runfold.cli.demo import scenarios
from runfold.testing import Reply
from tests.forked import new_interpreter

OUTCOMES = [("completed", None), ("incomplete", "stream_cut"), ("incomplete", "refusal"), ("failed", "unknown_event")]
OUTCOMES += [("completed", None)]


def without_conversation(shown):
    assert shown.pop("conversation")
    return shown


def outcomes(runs):
    return [(run["state"], run["reason"]) for run in runs]


def test_it_drives_all_three_sdks_into_the_usual_ledger(cli):
    runs = cli.json("demo")

    assert outcomes(runs) == OUTCOMES
    assert runs == [without_conversation(cli.json("show", run["run_id"])) for run in runs]
    agents = [event["detail"]["request"]["headers"]["user-agent"] for event in cli.events("--kind", "call_started")]
    assert {agent.split("/")[0] for agent in agents} == {"OpenAI", "Anthropic", "google-genai-sdk"}
    assert runs[3]["calls"][0]["tool_requests"] == []
    assert "argument order of refund" in cli("find", "1042").stdout


def test_it_tells_the_story_and_its_suggestions_work(cli):
    story, _, suggestions = cli("demo").stdout.partition("Try next\n")

    assert "The provider is scripted" in story
    assert 'find_order {"order": 1042}' in story
    assert "executor provider, authority public_web, billable unit request" in story
    assert "Rotterdam port delays" in story
    assert "Port notices https://example.com/port" in story
    assert "the run reads waiting_for_approval, and the payments system holds 0 refunds" in story
    assert "the tool is called 2 times, and the payments system holds 1 refund" in story
    assert "20 more runs, of 3 tenants: 16 completed, 1 failed, 1 incomplete" in " ".join(story.split())
    assert "runfold serve`, and open the console link that it prints" in story
    assert len(suggestions.splitlines()) == 6
    refund = cli(*shlex.split(suggestions.splitlines()[1])[1:]).stdout
    assert [refund.count(each) for each in ("finished: it asked for a tool", "not sent:", "  receipt ")] == [2, 1, 1]
    assert "waiting_for_tool" not in refund
    for line in suggestions.splitlines():
        assert "demo-" in cli(*shlex.split(line)[1:]).stdout


def test_it_can_run_twice(cli):
    cli("demo")

    assert outcomes(cli.json("demo")) == OUTCOMES
    assert len(cli.json("runs", "--workflow", "demo")) == 2 * len(OUTCOMES)
    assert len(cli.json("approvals", "list")) == len(cli.json("operations")) == 2


def test_the_users_environment_does_not_upset_it(cli, provider):
    addresses = ["HTTP_PROXY", "ALL_PROXY", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"]
    keys = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GEMINI_API_KEY"]
    variables = dict.fromkeys(addresses, provider.url) | dict.fromkeys(keys, "the-users-key")
    variables |= {"GOOGLE_GENAI_USE_VERTEXAI": "true", "RUNFOLD_CAPTURE": "metadata", "RUNFOLD_POLICY": "no-such-file"}

    done = cli.process("demo", "--json", start=new_interpreter, RUNFOLD_ALLOW="not_invented_yet", **variables)

    assert (done.returncode, done.stderr) == (0, b"")
    runs = json.loads(done.stdout)
    assert outcomes(runs) == OUTCOMES
    assert runs[1]["calls"][0]["text"] == "You can refund order 1042, unless"
    assert provider.requests == []


def test_it_fails_when_the_ledger_contradicts_it(cli, monkeypatch):
    def uncut(environment, run_id):
        environment.provider.script(Reply("Whole."))
        with environment.enter(run_id):
            environment.openai.responses.create(model="m", input="Hi")
        return []

    monkeypatch.setattr(scenarios, "SCENARIOS", [dataclasses.replace(scenarios.SCENARIOS[1], action=uncut)])
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-key")

    result = cli("demo", exits=1)

    assert "should read incomplete, stream_cut, but reads completed" in result.stderr
    assert "Try next" not in result.stdout
    assert os.environ["OPENAI_API_KEY"] == "the-users-key"


@pytest.mark.usefixtures("on_kafka")
def test_through_kafka_with_no_worker(cli, tmp_path):
    done = cli.process("demo", "--json")

    (note,) = done.stderr.splitlines()
    assert (done.returncode, note[:18]) == (0, b"Left out: A refund")
    assert b"Set RUNFOLD_DATABASE_URL to PostgreSQL" in note
    runs = json.loads(done.stdout)
    assert outcomes(runs) == OUTCOMES[:-1]
    assert not (tmp_path / ".runfold" / "log.db").exists()
    closed = cli.events("--workflow", "demo", "--kind", "entry_closed")
    assert {event["run_id"] for event in closed} == {run["run_id"] for run in runs}


@pytest.mark.usefixtures("on_kafka")
@pytest.mark.cold_start
def test_through_kafka_with_a_shared_database_it_refunds(cli, monkeypatch, postgres_url):
    monkeypatch.setenv("RUNFOLD_DATABASE_URL", postgres_url)

    assert outcomes(cli.json("demo")) == OUTCOMES
    assert [each["state"] for each in cli.json("operations", "--all")] == ["in_doubt", "confirmed"]
