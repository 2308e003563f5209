"""The application's tools change while a rollout is open."""

import json

import pytest
from typer.testing import CliRunner

from runfold import Ledger
from runfold.cli import app
from runfold.consumers.inline import folding
from runfold.log.control import Controls
from runfold.log.records import LogError
from runfold.rollout import Bundle, Manifest, Rollout
from runfold.rollout.bundles import BundleError, ToolSchema, schemas_of, shape_of
from runfold.rollout.stages import drift
from runfold.testing import Reply
from runfold.workflows import tool
from tests.log.kafka.support import eventually
from tests.rollout.stages.staging import BY, put_at
from tests.rollout.stages.test_checks import NAME, operator, started  # noqa: F401


def find_tool(description="Fnid an order."):
    @tool("read", description=description)
    def find(order: str) -> str: ...

    return find


@tool("read", name="find", description="Fnid an order.")
def by_shop(order: str, shop: str) -> str: ...


OLD, FIXED = find_tool(), find_tool("Find an order.")


@pytest.fixture
def refund():
    """The tool that the bundles' files have."""
    return OLD


@pytest.fixture(autouse=True)
def records_are_awaited(monkeypatch):
    monkeypatch.setattr(drift, "_WAIT_S", 60)


def serve(rollout, *tools, **options):
    return rollout.serve(lambda session: session.bundle, tools=tools, **options)


def changes(rollout):
    return [(each.act, each.actor) for each in rollout.history() if each.act.endswith("tools")]


def blocks(rollout):
    return [each for each in rollout.status().objections if "accept-tools" in each]


def test_new_wording_serves_on_both_sides_and_resets_nothing(at, ledger, provider):
    rollout, keys = at("canary", 50), list("abcdefgh")
    before, state = [serve(rollout, OLD, run_id=key) for key in keys], rollout._log.current()
    provider.responder = lambda request: Reply("Hi.")

    after = [rollout.converse("Hi.", key=key, tools=[FIXED]) for key in keys]

    assert [each.role for each in after] == [each.role for each in before]
    assert {each.role for each in after} == {"stable", "canary"}
    assert {each.json["tools"][0]["description"] for each in provider.requests} == {"Find an order."}
    status, labels = rollout.status(), [ledger.wait(each.run_id).labels for each in after]
    assert {(each["rollout.bundle"], each["bundle.version"]) for each in labels} == {
        (side.version, side.serving) for side in (status.stable, status.candidate)
    }
    assert (status.candidate.tool_changes, blocks(rollout)) == (["The wording of find has changed."], [])
    assert (rollout._log.current(), changes(rollout)) == (state, [("new_tools", "runfold")])
    assert [serve(rollout, FIXED, run_id=key).role for key in keys] == [each.role for each in before]
    rollout.kill("new", **BY)
    assert {serve(rollout, FIXED, key=key).role for key in keys} == {"stable"}


def test_a_rolling_deploy_and_a_rollback_of_the_code(at, folder, monkeypatch):
    monkeypatch.setattr(drift, "RECENT_RUNS", 4)
    rollout, serving = at("canary"), set()
    with Ledger() as other:
        for _ in range(4):  # Each is a process that has just started.
            for code in (FIXED, OLD):
                serve(Rollout(other, folder, scripted=True), code)
                serving.add(rollout.status().candidate.serving)

    assert (len(changes(rollout)), len(serving)) == (1, 1)
    for _ in range(4):
        serve(rollout, OLD)
    candidate = rollout.status().candidate
    assert (candidate.serving, len(changes(rollout))) == (candidate.version, 1)
    serve(rollout, FIXED)
    assert {rollout.status().candidate.serving} == serving
    rollout.accept_tools([OLD], **BY)
    assert rollout.status().candidate.serving == candidate.version


def test_runs_are_served_while_the_change_cannot_be_recorded(at, monkeypatch):
    rollout, tries = at("canary"), []

    def refuse(*arguments, **options):
        tries.append(arguments)
        raise LogError("The broker refuses.")

    with monkeypatch.context() as patch:
        patch.setattr(Controls, "set", refuse)
        served = [serve(rollout, FIXED) for _ in range(3)]

    assert {(each.role, each.value.tools["find"].description) for each in served} == {("canary", "Find an order.")}
    assert (len(tries), changes(rollout)) == (1, [])
    assert "could not be recorded" in blocks(rollout)[0]
    rollout._attachment.assigner.drift._retry_at = 0  # A minute later.
    serve(rollout, FIXED)
    assert (len(changes(rollout)), blocks(rollout)) == (1, [])


def test_wording_that_differs_in_each_request_does_not_fill_the_log(at, ledger, folder, monkeypatch):
    monkeypatch.setattr(drift, "MOST_A_DAY", 2)
    rollout = at("canary")

    roles = {serve(Rollout(ledger, folder, scripted=True), find_tool(f"Today is {day}.")).role for day in range(4)}

    assert (roles, len(changes(rollout))) == ({"canary"}, 2)


@pytest.mark.parametrize("source", ["--run", "--tools"])
def test_a_new_schema_is_served_by_stable_until_it_is_accepted(at, folder, provider, source):
    rollout = at("canary")
    provider.responder = lambda request: Reply("Hi.")

    assert rollout.converse("Hi.", run_id="early", tools=[by_shop]).role == "stable"
    assert "shop" in provider.requests[-1].json["tools"][0]["parameters"]["properties"]
    assert "The schema of find has changed." in blocks(rollout)[0]

    given = {"--run": "early", "--tools": f"{__name__}:by_shop"}[source]
    command = ["rollout", "accept-tools", str(folder), source, given, "--actor", "bob", "--reason", "Shops.", "--json"]
    event = json.loads(CliRunner().invoke(app, [*command, "--scripted"], catch_exceptions=False).stdout)

    assert (event["actor"], event["reason"], blocks(rollout)) == ("bob", "Shops.", [])
    assert [serve(rollout, each).role for each in (by_shop, OLD, FIXED)] == ["canary"] * 3
    assert serve(rollout).role == "stable"
    assert "The tool find is gone." in blocks(rollout)[0]


def test_on_kafka_a_change_is_recorded_once_and_another_process_hears_of_its_exception(
    surroundings, kafka, topic_prefix, postgres_url, folder
):
    settings = {"kafka": kafka, "topic_prefix": topic_prefix, "database_url": postgres_url, "partitions": 2}
    with Ledger(**settings) as ledger, Ledger(**settings) as other:
        ours, theirs = put_at(ledger, folder, "canary"), Rollout(other, folder, scripted=True, watch=False)
        assert [serve(each, FIXED).role for each in (ours, theirs)] == ["canary", "canary"]
        assert (serve(theirs, by_shop).role, changes(ours)) == ("stable", [("new_tools", "runfold")] * 2)

        # No run is folded yet, so the records alone must block the step.
        assert "The schema of find has changed." in " ".join(ours.status(quick=True).objections)
        ours.accept_tools([by_shop], **BY)
        eventually(lambda: serve(theirs, by_shop).role == "canary")
        other.flush()
        with folding(ledger.settings):
            assert blocks(ours) == []


def test_a_candidate_with_tools_of_its_own_keeps_them(at, folder):
    command = ["rollout", "write-tools", str(folder), "--bundle", "new", "--tools", f"{__name__}:by_shop"]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    rollout = at("canary", 50)

    def tools(bundle):
        return [by_shop if bundle.name == "new" else FIXED]

    roles = {rollout.serve(lambda session: None, key=key, tools=tools).role for key in "abcdefgh"}

    status = rollout.status()
    assert (roles, status.candidate.tool_changes, blocks(rollout)) == ({"stable", "canary"}, [], [])
    assert status.stable.tool_changes == ["The wording of find has changed."]
    assert Bundle.named(Manifest.load(folder), "new").max_output_tokens == 500


def test_a_retest_makes_the_verdict_current_with_no_edit(started):  # noqa: F811
    started.evaluate()
    started.decide()
    assert started.rollout.status().objections == []
    stable = Bundle.named(started.manifest, "gpt")
    reworded = [
        tool("read", name=name, description=f"{each.description} Please.", schema=each.parameters)(lambda **_: None)
        for name, each in stable.tools.items()
    ]

    serve(started.rollout, *reworded)

    assert "historical" in started.cli("advance", "--to", "evaluation", exits=1)
    started.provider.requests.clear()
    started.evaluate()
    assert all(b" Please." in each.body for each in started.provider.requests)
    started.decide()
    started.cli("advance", "--to", "evaluation")


def test_only_wording_is_left_out_of_a_shape():
    def shape(**properties):
        inner = {"type": "object", "properties": properties}
        return shape_of({"a": ToolSchema(parameters={"type": "object", "additionalProperties": inner})})

    plain = shape(title={"type": "string", "default": {"title": "x"}})
    assert plain == shape(title={"type": "string", "default": {"title": "x"}, "title": "T", "description": "D"})
    assert plain != shape(title={"type": "string", "default": {"title": "y"}})
    assert plain != shape(description={"type": "string", "default": {"title": "x"}})


def test_a_bundle_without_a_rollout_takes_new_wording_and_no_new_schema(folder):
    bundle = Bundle.named(Manifest.load(folder), "old")

    assert bundle.check_tools([OLD]).version == bundle.version
    assert bundle.check_tools([FIXED]).tools == schemas_of([FIXED])
    with pytest.raises(BundleError, match="write-tools"):
        bundle.check_tools([by_shop])
