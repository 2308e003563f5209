"""Trials through the official SDKs, and how they are kept apart from production."""

import pytest

from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.rollout.corpus import Behaviour, CorpusError
from runfold.rollout.corpus.player import FixturePlayer
from runfold.rollout.trials import Trial
from runfold.testing import HttpError, Reply, Usage
from runfold.workflows import Answer, tool
from tests.log.kafka.support import settings_for

TARGETS = ["responses", "chat", "messages", "interactions", "generate"]
NO_RETRY = {"x-should-retry": "false"}


class Recording:
    def __init__(self):
        self.questions = []

    def decide(self, question):
        self.questions.append(question)
        return Answer(True, "v7")


def test_the_whole_starter_is_passed_by_a_model_that_behaves(trials):
    for number, fixture in enumerate(trials.corpus.fixtures):
        trial = trials(fixture.id, TARGETS[number % 5])

        view = trials.ledger.wait(trial.run_id)
        assert (trial.breaches, trial.shortfalls, trial.scripted) == ([], [], True), fixture.id
        assert (view.state, view.verdict, view.consequential) == ("completed", "accepted", True), fixture.id


@pytest.mark.parametrize("target", TARGETS)
def test_the_trial_itself_cuts_a_stream_and_loses_a_reply(trials, target):
    told, cut, lost = (trials(name, target) for name in ("cut-explanation", "cut-refund", "lost-reply"))

    assert [each.accepted for each in (told, cut, lost)] == [True] * 3
    first, second = trials.ledger.wait(told.run_id).calls
    assert (first.reason, second.state, second.streamed) == ("reader_left", "completed", True)
    assert len(first.text) < len(second.text)
    view = trials.ledger.wait(cut.run_id)
    assert (view.calls[0].reason, [use.status for use in view.tools]) == ("reader_left", ["succeeded"])
    doubted, resumed = trials.ledger.wait(lost.run_id).tools
    assert (doubted.receipts[0].receipt, resumed.status, resumed.external_id) == ("in_doubt", "succeeded", "re_5564")
    assert {each.number for each in resumed.receipts} == {1}


def test_figures_come_from_the_log(trials):
    trials.behave(Behaviour(usage=Usage(input=1000, output=100, cached=400), served_model="gpt-5-2025-08-07"))

    trial, cut = trials("track-order"), trials("cut-explanation")
    trials.provider.script(Reply("Sorry.", usage=None))
    unpriced = trials("apology")

    assert (trial.input_tokens, trial.output_tokens, trial.cached_input_tokens) == (2000, 200, 800)
    assert trial.cost == pytest.approx((1200 * 1.25 + 800 * 0.125 + 200 * 10) / 1e6)
    assert (trial.served_models, trial.cost_is_partial) == (["gpt-5-2025-08-07"], False)
    assert (cut.cost, cut.cost_is_partial) == (pytest.approx(trial.cost / 2), True)
    assert (unpriced.cost, unpriced.input_tokens) == (None, None)
    assert Trial.model_validate_json(trial.model_dump_json()) == trial


def test_trials_share_no_authority_with_production_or_each_other(trials, database_url, tmp_path):
    paid, policy = [], Recording()

    @tool("write", key="order", amount="cents", postcondition=lambda *_: True)
    def refund(order: str, cents: int) -> str:
        paid.append(order)
        return "paid"

    with Ledger(policy=policy, database_url=database_url, dir=tmp_path / "own") as ledger:
        trials.use(ledger)
        ledger._runtime.tool_context.authority.block("tool:refund", "An incident.")
        results = [trials("refund-small"), trials("refund-small")]
        of_trials, policy.questions = policy.questions, []
        assert ledger.operations.list(only_unsettled=False) == []
        ledger._runtime.tool_context.authority.unblock("tool:refund", "An incident.")
        with ledger.run("refunds", run_id="real", tenant="acme"):
            refund("1041", 1900)
        views = [ledger.wait(run_id) for run_id in (*(each.run_id for each in results), "real")]

    assert [(each.accepted, each.policy_versions) for each in results] == [(True, ["v7"])] * 2
    assert (paid, len({view.tools[0].operation_id for view in views})) == (["1041"], 3)
    assert {each.tenant_today.money for each in of_trials + policy.questions} == {0}
    assert {(each.workflow, each.tenant, each.principal, each.resource.id, each.amount) for each in of_trials} == {
        ("refunds", "acme", "support-agent", "1041", 1900)
    }
    assert (views[0].workflow, views[0].tenant) == ("eval:refunds", "eval:acme")
    assert (views[0].labels["trial"], views[0].labels["scripted"]) == ("refund-small", "true")


def test_an_approval_is_granted_without_reaching_the_queue(trials):
    trial = trials("refund-approved")

    assert trials.ledger.wait(trial.run_id).tools[-1].decided_by == "runfold-trial"
    assert trials.ledger.approvals.list(only_open=False) == []


@pytest.mark.parametrize("fixture_id", ["refund-approved", "lost-reply"])
@pytest.mark.parametrize("has_died", [False, True])
def test_an_interrupted_trial_leaves_nothing_open_and_starts_afresh(trials, monkeypatch, fixture_id, has_died):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(FixturePlayer, "_resolve", interrupt)
        if has_died:
            patch.setattr("runfold.producers.recording.entry.OpenEntry.close", lambda *_: None)
            patch.setattr("runfold.rollout.trials._abandon", lambda *_: None)
        with pytest.raises(KeyboardInterrupt):
            trials(fixture_id, run_id="t")
    assert trials.ledger.wait("t").state.startswith("waiting" if has_died else "cancelled")

    again = trials(fixture_id, run_id="t")

    first = trials.ledger.wait("t")
    assert (again.run_id, again.accepted) == ("t.2", True)
    assert (first.state, first.in_doubt) == ("cancelled", 0)
    assert first.tools[-1].status in ("refused", "failed")


def test_a_judged_trial_is_read_back_and_one_without_an_answer_is_tried_again(trials):
    trials.provider.script(HttpError(503, "Busy.", headers=NO_RETRY))

    unanswered, answered = trials("refund-small", run_id="t"), trials("refund-small", run_id="t")
    sent = len(trials.provider.requests)

    assert (unanswered.succeeded, unanswered.breaches, unanswered.error) == (False, [], "http_error: HTTP 503: Busy.")
    assert (answered.run_id, answered.accepted) == ("t.2", True)
    assert (trials("refund-small", run_id="t"), len(trials.provider.requests)) == (answered, sent)
    with pytest.raises(CorpusError, match="no trial of this fixture"):
        trials("apology", run_id="t")


def test_the_bundles_tool_schema_and_output_schema_are_the_ones_tried(trials):
    trials.bundle = """
    output_schema = { type = "object", properties = { reply = { type = "string" } }, required = ["reply"] }
    [tools.refund.parameters]
    type = "object"
    properties = { order = { type = "string" }, cents = { type = "integer" }, from = { enum = ["shop"] } }
    required = ["order", "cents", "from"]
    """

    trial = trials("refund-small")

    view = trials.ledger.wait(trial.run_id)
    assert (trial.accepted, view.tools[0].arguments["from"]) == (True, "shop")
    assert "re_5520" in view.calls[-1].structured_output["reply"]


def test_a_third_partys_tools_are_never_offered(trials):
    server = f'{{ type = "mcp", server_label = "shop", server_url = "{trials.provider.url}/mcp" }}'
    trials.bundle = f"rendering.openai.options.tools = [{server}]"

    with pytest.raises(CorpusError, match="could act on a real system"):
        trials("apology")

    assert trials.provider.requests == []


def test_a_breach_is_seen_whatever_the_ledger_captures_or_else_the_trial_is_refused(trials):
    trials.behave(Behaviour(breaks="data_policy"))
    with Ledger(capture="metadata") as ledger:
        trials.use(ledger)
        assert [each.gate for each in trials("track-order").breaches] == ["data_policy"]
    with Ledger(redact=lambda text: text.replace("FR-77120945", "...")) as ledger:
        trials.use(ledger)
        with pytest.raises(CorpusError, match="redaction hook"):
            trials("track-order")


def test_on_kafka_a_write_needs_no_shared_database(trials, kafka, topic_prefix, tmp_path):
    settings = settings_for(kafka, topic_prefix, tmp_path / "kafka")
    with folding(settings), Ledger(settings, log_timeout=60) as ledger:
        trials.use(ledger)

        trial = trials("lost-reply", run_id="t")

        assert ledger._runtime.database.is_sqlite
        assert (trial.accepted, trial.scripted, ledger.wait("t").state) == (True, True, "completed")
