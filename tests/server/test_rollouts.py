"""The routes of rollouts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from runfold.consumers.inline import folding
from runfold.projections.store.database import DatabaseError
from runfold.projections.views.sides import side_of
from runfold.rollout import Rollout
from runfold.runtime.access import runtime_of
from runfold.server import rollouts
from runfold.server.access import Access
from runfold.server.api import rollout_sides
from runfold.server.api import rollouts as routes
from runfold.server.app import Server
from runfold.testing import Reply, Usage
from runfold.upstreams import Upstreams
from runfold.workflows.authority.pins import ROLLOUT
from tests.log.kafka.support import settings_for
from tests.rollout.stages.staging import BY
from tests.server.rollout_world import RUDE, world_in
from tests.server.serving import client_of, hosting, serving, upstream_variables

ANN, READER, NORTH, EAST = (each * 20 for each in "arne")
TOKENS = f"{ANN}:operator::ann,{READER}:reader,{NORTH}:operator:north,{EAST}:reader:east"
WHICH = {"workflow": "refunds", "scripted": True}


@pytest.fixture(autouse=True)
def no_stale_answers(monkeypatch):
    monkeypatch.setattr(rollouts, "_PAUSE_FACTOR", 0)
    monkeypatch.setattr(rollouts, "PATIENCE_S", 60)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Five shadows, and then a canary at half of the runs. No test changes it."""
    with world_in(tmp_path_factory.mktemp("rollout"), min_runs=20) as world:
        for order in (1, 2, 13):
            world.ask(order)
        world.ask(2, "SOUTH")
        world.ask(4, capture="metadata")
        world.judge()
        world.to("canary", 50)
        for order in range(20, 32):
            world.ask(order)
            world.ledger.score(f"north-{order}", "stars", order)
        with serving(world.ledger, world.provider.url, TOKENS) as world.url:
            world.shadow = read(world, "rollout")["steps"][0]["candidate"]["step"]
            yield world


@pytest.fixture
def own(tmp_path):
    with world_in(tmp_path) as world, serving(world.ledger, world.provider.url, TOKENS) as world.url:
        yield world


def ask(world, path, token=READER, **params):
    with client_of(world.url, token) as client:
        return client.get(f"/api/{path}", params=WHICH | params)


def read(world, path, token=READER, **params):
    response = ask(world, path, token, **params)
    assert response.status_code == 200, response.text
    return response.json()


def kill(world, role, token=ANN, **given):
    version = role if role not in ("stable", "candidate") else read(world, "rollout")[role]["version"]
    with client_of(world.url, token) as client:
        return client.post("/api/rollout/kill", json=WHICH | {"version": version, "reason": "It is rude."} | given)


def ids_of(pairs):
    return [each["candidate"]["run"]["run_id"] for each in pairs["items"]]


def said(answer):
    return [answer["exchange"]["question"]["text"], *(turn["text"] for turn in answer["exchange"]["answer"])]


def test_shadows_are_compared_with_the_runs_that_they_shadowed(world):
    figures = read(world, "rollout/figures", step=world.shadow)
    stable, candidate = figures["sides"]["stable"], figures["sides"]["candidate"]

    assert [(each["state"], each["runs"]) for each in stable["outcomes"]] == [("completed", 5)]
    assert [(each["state"], each["runs"]) for each in candidate["outcomes"]] == [("completed", 4), ("failed", 1)]
    assert (stable["bad_calls"], candidate["bad_calls"]) == ({}, {"invalid_request_error": 1})
    # A call that was refused is free, and must not make its side look cheaper.
    assert (stable["usd_per_run"], candidate["usd_per_run"]) == pytest.approx((0.00225, 0.0045))
    assert figures["faults"]["it fails polite"] == ["SOUTH-2~shadow", "north-2~shadow"]
    scores = {each["name"]: each for each in candidate["scores"]}
    assert (scores["polite"]["source"], scores["polite"]["mean"]) == ("function", pytest.approx(1 / 3))
    assert (scores["honest"]["source"], scores["honest"]["judge"][:6]) == ("scripted", "gpt-5@")
    assert scores["polite.error"]["categories"] == {"not_captured": 1}


def test_a_canary_is_compared_with_the_stable_runs_of_its_period_alone(world, monkeypatch):
    sides = read(world, "rollout/figures")["sides"]
    runs = world.ledger.runs(workflow="refunds", limit=12)
    for side, role in (("stable", "stable"), ("candidate", "canary")):
        orders = [int(run.run_id[6:]) for run in runs if run.labels["rollout.role"] == role]
        [stars] = sides[side]["scores"]
        assert (sides[side]["runs"], stars["judge"]) == (len(orders), None)
        assert stars["mean"] == pytest.approx(sum(orders) / len(orders))

    monkeypatch.setattr(rollout_sides, "MAX_STABLE_RUNS", 1)
    latest = next(place for place, run in enumerate(runs) if run.labels["rollout.role"] == "stable")
    capped = rollout_sides.Sides.model_validate(read(world, "rollout/figures")["sides"])
    assert (capped.since, capped.stable.runs, capped.candidate.runs) == (runs[latest].started_at, 1, latest)


def test_pairs_have_both_answers_in_pages_and_the_bad_ones_are_found(world):
    first = read(world, "rollout/pairs", step=world.shadow, limit=3)
    rest = read(world, "rollout/pairs", step=world.shadow, limit=3, cursor=first["next"])
    assert ids_of(first) + ids_of(rest) == [
        f"{each}~shadow" for each in ("north-4", "SOUTH-2", "north-13", "north-2", "north-1")
    ]
    assert rest["next"] is None

    uncaptured, rude = first["items"][0], rest["items"][0]
    assert said(rude["stable"]) == ["Where is order 2?", "Order 2 comes on Friday."]
    assert (said(rude["candidate"]), rude["fault"]) == (["Where is order 2?", RUDE], "it fails polite")
    assert said(uncaptured["stable"]) == said(uncaptured["candidate"]) == ["", ""]

    faulty = read(world, "rollout/pairs", step=world.shadow, faults=True)
    assert ids_of(faulty) == ["SOUTH-2~shadow", "north-13~shadow", "north-2~shadow"]
    lowest = read(world, "rollout/pairs", lowest="stars")
    assert ids_of(lowest) == sorted(ids_of(read(world, "rollout/pairs", limit=50)))[:10]
    assert {each["stable"] for each in lowest["items"]} == {None}


def test_a_tenant_sees_only_its_own_and_cannot_kill(world):
    paths = ("rollouts", "rollout", "rollout/figures", "rollout/pairs")
    assert [path for path in paths if "SOUTH" in ask(world, path, NORTH, step=world.shadow).text] == []
    assert all("SOUTH" in ask(world, path, step=world.shadow).text for path in paths[2:])

    figures = read(world, "rollout/figures", NORTH, step=world.shadow)
    assert (figures["sides"]["stable"]["runs"], figures["sides"]["candidate"]["runs"], figures["traffic"]) == (
        4,
        4,
        None,
    )
    assert {(each["actor"], each["reason"]) for each in read(world, "rollout", NORTH)["history"]} == {(None, None)}
    assert ask(world, "rollout/checks", NORTH).status_code == 403
    assert read(world, "rollouts", EAST)["items"] == []
    assert {ask(world, path, EAST).status_code for path in paths[1:]} == {404}
    assert [kill(world, "candidate", token).status_code for token in (NORTH, READER)] == [403, 403]
    assert read(world, "rollout")["candidate"]["stopped"] is None


def test_a_tenant_that_names_another_is_refused_and_a_token_without_one_may_choose(world):
    paths = ("rollouts", "rollout", "rollout/checks", "rollout/figures", "rollout/pairs", "status", "runs/north-1")
    assert {ask(world, path, NORTH, tenant=name).status_code for path in paths for name in ("south", "none")} == {403}

    for path in ("rollout/figures", "rollout/pairs"):
        chosen, own = (ask(world, path, token, step=world.shadow, tenant="north") for token in (READER, NORTH))
        assert (chosen.status_code, own.status_code, "SOUTH" in chosen.text) == (200, 200, False)


def test_a_server_without_the_folder_says_what_it_left_out(world):
    checks, whole = read(world, "rollout/checks"), world.rollout.status()
    assert checks["objections"] == [each for each in whole.objections if not each.startswith("The target new")]
    assert len(checks["objections"]) < len(whole.objections)
    assert (len(checks["unchecked"]), whole.unchecked, checks["is_watched"]) == (2, [], False)


@pytest.mark.parametrize(
    ("path", "params", "status"),
    [
        ("rollout", {"workflow": "other"}, 404),
        ("rollout", {"scripted": False}, 404),
        ("rollout", {"scripted": False, "run": "north-1"}, 200),
        ("rollout/figures", {"step": "none"}, 404),
        ("rollout/pairs", {"limit": 51}, 400),
        ("rollout/pairs", {"cursor": "\0", "lowest": "none"}, 200),
    ],
)
def test_what_is_asked_for_must_exist(world, path, params, status):
    assert ask(world, path, **params).status_code == status


def test_a_kill_names_its_version_and_spares_a_candidate_that_was_promoted(own, monkeypatch):
    own.to("canary")
    own.ask(1)
    own.ask(3)
    version = read(own, "rollout")["candidate"]["version"]
    assert (kill(own, "new").status_code, kill(own, version, reason=" ").status_code) == (404, 400)
    own.to("promoted")
    assert "new is the stable bundle now" in kill(own, version).json()["error"]["message"]
    canary = read(own, "rollout")["steps"][-2]["candidate"]["step"]
    own.ask(5)
    assert [read(own, "rollout/figures", step=canary)["sides"][each]["runs"] for each in ("stable", "candidate")] == [
        0,
        2,
    ]

    def fail(*_):
        raise DatabaseError("db.internal is down.")

    with monkeypatch.context() as patch:
        patch.setattr(runtime_of(own.ledger).tool_context.authority, "block", fail)
        lacking = kill(own, version, is_stable=True)
    assert (lacking.status_code, lacking.json()["error"]["code"]) == (503, "kill_incomplete")
    assert "db.internal" not in lacking.text
    monkeypatch.setattr(routes, "_SECOND_WRITE_S", 0.2)
    assert read(own, "rollout/checks")["unblocked"] == [version]

    last = kill(own, version, is_stable=True).json()["history"][-1]
    assert (last["act"], last["actor"], last["reason"]) == ("kill", "ann", "It is rude.")
    assert read(own, "rollout/checks")["unblocked"] == []


def test_the_database_is_said_to_lack_a_kill_only_if_that_is_known(own, monkeypatch):
    runtime, version = runtime_of(own.ledger), own.rollout.status().candidate.version
    block, is_blocked = runtime.tool_context.authority.block, routes.is_blocked
    has_logged, has_looked = threading.Event(), threading.Event()

    def block_after_a_look(*args):
        has_logged.set()
        has_looked.wait(60)
        block(*args)

    def said():
        checks = read(own, "rollout/checks")
        return checks["unblocked"], checks["unconfirmed"]

    monkeypatch.setattr(routes, "_SECOND_WRITE_S", 60)
    monkeypatch.setattr(runtime.tool_context.authority, "block", block_after_a_look)
    monkeypatch.setattr(routes, "is_blocked", lambda *args: (is_blocked(*args), has_looked.set())[0])
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(own.rollout.kill, "new", **BY)
        assert has_logged.wait(60)
        assert said() == ([], [])
        killing.result()

    def revive_before_the_look(*args):
        if own.rollout.status(quick=True).stopped:
            own.rollout.revive("new", **BY)
        return is_blocked(*args)

    monkeypatch.setattr(routes, "is_blocked", revive_before_the_look)
    assert said() == ([], [])

    own.rollout.kill("new", **BY)
    monkeypatch.setattr(runtime, "tool_context", replace(runtime.tool_context, is_shared=False))
    assert said() == ([], [version])


def test_a_chat_shows_the_turn_that_the_candidate_answered(own):
    for order in (1, 3):
        own.ask(order, run_id="chat")
    own.rollout.flag(False, **BY)
    own.ask(5, run_id="chat")
    [pair] = read(own, "rollout/pairs")["items"]
    assert said(pair["stable"]) == ["Where is order 3?", "Order 3 comes on Friday."]
    assert said(pair["candidate"]) == ["Where is order 3?", "Good news: order 3 is due on Friday."]
    assert pair["stable"]["exchange"]["has_more"]

    own.rollout.flag(True, **BY)
    own.to("canary")
    own.ask(2, run_id="moved")
    own.judge()
    own.rollout.roll_back("new", **BY)
    own.ask(7, run_id="moved")
    own.ledger.score("moved", "helpful", True)
    [pair], side = read(own, "rollout/pairs")["items"], read(own, "rollout/figures")["sides"]["candidate"]
    assert said(pair["candidate"]) == ["Where is order 2?", RUDE]
    assert side["outcomes"] == [{"state": "completed", "reason": None, "moved": "stopped", "runs": 1}]
    assert {each["name"]: each["mean"] for each in side["scores"]} == {"honest": 1, "polite": 0}


def test_a_side_counts_only_the_compared_models_and_no_unknown_price_as_zero(ledger, provider, sdks):
    provider.responder = lambda request: Reply("Yes.", usage=Usage(1000, 100))
    with ledger.run("w", run_id="a"):
        for model in ("unheard-of", "unheard-of", "gpt-5-mini"):
            sdks.openai.responses.create(model=model, input="Well?")
        with ledger.run("helper", run_id="child"):
            sdks.openai.responses.create(model="gpt-5", input="Well?")
    times = [each.ended_at - each.started_at for each in ledger.wait("a").calls[:2]]
    times = [each.total_seconds() * 1000 for each in times]
    with runtime_of(ledger).database.reading() as db:
        alone, helped = (side_of(db, ["a"], "unheard-of", other, "moved") for other in ("none", "gpt-5"))

    assert (alone.calls, alone.usd_per_run, alone.unpriced_calls) == (2, None, 2)
    assert (helped.calls, helped.usd_per_run, helped.unpriced_calls) == (3, pytest.approx(0.00225), 2)
    found = helped.call_latency.p50_ms, helped.call_latency.p95_ms, helped.run_latency.p50_ms
    assert found == pytest.approx((min(times), max(times), sum(times)), abs=0.01)


def test_forgotten_answers_go_and_one_unreadable_rollout_hides_no_other(own):
    own.ask(1)
    own.ask(3, "south")
    assert len(ids_of(read(own, "rollout/pairs"))) == 2
    own.ledger.forget(tenant="south", **BY)
    assert "order 3" not in (pairs := ask(own, "rollout/pairs")).text.lower()
    assert ids_of(pairs.json()) == ["north-1~shadow"]

    Rollout(own.ledger, own.folder).adopt("old", **BY)
    controls = runtime_of(own.ledger).controls
    controls.set(ROLLOUT, controls.in_order(ROLLOUT)[-1].name + "x", '{"format": 2}', actor="ann")
    real, rehearsal = read(own, "rollouts")["items"]
    assert (real["scripted"], rehearsal["scripted"], rehearsal["stage"]) == (False, True, "shadow")
    assert "Upgrade runfold" in real["problem"]


def test_a_slow_answer_is_worked_out_once_and_the_one_before_stands_in(monkeypatch):
    answers, released, calls = rollouts.RecentAnswers(), threading.Event(), []

    def slow():
        calls.append(1)
        released.wait(60)
        return "new"

    assert answers.get("key", lambda: "old") == "old"
    with monkeypatch.context() as patch:
        patch.setattr(rollouts, "PATIENCE_S", 0)
        assert [answers.get("key", slow), answers.get("key", slow), answers.get("other", released.wait)] == [
            "old",
            "old",
            None,
        ]
    monkeypatch.setattr(rollouts, "_PAUSE_FACTOR", 10**9)
    released.set()
    assert (answers.get("key", slow), answers.get("key", slow), calls) == ("new", "new", [1])


def test_on_kafka_with_the_folder_and_then_without_a_worker(kafka, topic_prefix, postgres_url, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "_USUAL_LAG_S", 0)
    settings = settings_for(kafka, topic_prefix, tmp_path, database_url=postgres_url)
    with world_in(tmp_path, settings) as world:
        with folding(settings):
            world.ask(2)
            world.ledger.wait("north-2~shadow")
            world.judge()
            world.ledger.score("north-2", "tone", "warm")
            world.ledger.wait("north-2~shadow")
            world.to("canary")
            world.ask(1)
            world.ledger.wait("north-2")
            world.ledger.wait("north-1")
        world.ask(3)
        world.ledger.flush()
        upstreams = Upstreams.from_environment(upstream_variables(world.provider.url))
        runtime_of(world.ledger).attached.clear()  # The server attaches it.
        with hosting(Server(world.ledger, upstreams, Access(TOKENS, None), [world.rollout])) as world.url:
            shadow = read(world, "rollout")["steps"][0]["candidate"]["step"]
            assert read(world, "rollout/figures", step=shadow)["sides"]["stable"]["scores"][0]["categories"] == {
                "warm": 1
            }
            assert ids_of(read(world, "rollout/pairs", step=shadow, lowest="polite")) == ["north-2~shadow"]
            assert read(world, "rollout/figures")["sides"]["candidate"]["runs"] == 1
            checks = read(world, "rollout/checks")
            assert ("Is the worker running?" in checks["objections"][0], checks["unchecked"]) == (True, [])
            assert kill(world, "candidate").json()["candidate"]["stopped"] == "killed"
