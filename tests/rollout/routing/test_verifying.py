import itertools
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from runfold.producers.adapters.wire.shapes import dig
from runfold.rollout.verifying.probes import PROBES
from runfold.rollout.verifying.records import observations
from runfold.testing import Raw, Reply, render
from tests.cli.conftest import Cli
from tests.rollout.routing.world import down

STORED = {"state_owner.provider", "background", "recovery.fetch", "recovery.resume_stream", "recovery.cancel"}
LACKING = {
    "gpt": {"modalities.audio"},
    "claude": {"modalities.audio", *STORED},
    "gemini": {"trace.request_id", *STORED},
    "chat": {"tools.code_execution", *STORED},
    "steps": {"trace.request_id"},
}


@pytest.mark.parametrize("name", LACKING)
def test_every_probe_on_every_api(world, name):
    known = world.write(targets=[name]).verify(name, everything=True)

    assert list(known.facts) == list(PROBES)
    short = {fact: each.detail for fact, each in known.facts.items() if each.status != "supported"}
    assert set(short) == LACKING[name], short
    for fact, found in known.facts.items():
        if found.basis == "api":
            assert (found.status, found.evidence) == ("unsupported", None)
        else:
            assert found.scripted
            assert world.ledger.view(found.evidence).labels["verify.fact"] == fact
    assert (known.scripted, known.served_model) == (True, "m")


def test_a_200_without_evidence_proves_nothing(world):
    def answer(request):
        is_first = len(world.provider.requests) == 1
        return world.probes(request) if is_first else Reply("Certainly.", id=request.object_id or "resp_1")

    world.write(targets=["gpt"]).provider.responder = answer

    facts = world.verify(everything=True).facts

    assert [fact for fact, found in facts.items() if found.status == "supported"] == ["modalities.text"]
    assert facts["modalities.image"].status == "unproven"
    assert world.ledger.view(facts["modalities.image"].evidence).state == "failed"


@pytest.mark.parametrize(
    ("need", "change"),
    [
        ('trace = ["usage"]', {"usage": None}),
        ('tools = ["hosted_search"]', {"search": None}),
        ("citations = true", {"search": None}),
        ("prompt_caching = true", {"usage": Reply().usage}),
    ],
)
def test_a_right_answer_is_not_enough(world, need, change):
    world.write(need).provider.responder = lambda request: replace(world.probes(request), **change)
    assert [found.status for found in world.verify().facts.values()] == ["supported", "unproven"]


def test_no_cache_can_answer_for_a_target_s_latency(world):
    found = world.write("latency_seconds = 60", targets=["gpt"]).verify().facts["latency_seconds"]
    assert 0 < found.value < 60
    assert len({request.body for request in world.provider.requests}) == 4


def test_a_server_that_ignores_stream_does_not_stream(world):
    def answer(request):
        whole = render(world.probes(request), request.api, streamed=False)
        return Raw(whole, headers={"content-type": "application/json"})

    world.write("streaming = true", targets=["chat"]).provider.responder = answer
    assert [found.status for found in world.verify("chat").facts.values()] == ["supported", "unproven"]


@pytest.mark.parametrize("option", ["max_output_tokens = 500", 'tools = [{ type = "web_search" }]', "store = true"])
def test_probes_make_room_for_the_target_s_options(world, option):
    known = world.write(targets=["gpt"], more=f"options.{option}").verify()
    assert known.facts["modalities.text"].status == "supported"
    assert world.provider.requests[0].json.items() >= world.manifest.targets["gpt"].options.items()


@pytest.mark.parametrize(("name", "option"), [("gpt", "temprature"), ("gemini", "config.temprature")])
def test_an_option_that_the_sdk_refuses_gets_file_field_and_remedy(world, name, option):
    world.write(targets=[name], more=f"options.{option} = 1")
    (reason,) = Cli().json("verify", world.folder, exits=1)["targets"][name]["rejected"]
    assert reason.startswith(f"{world.manifest.path}: targets.{name}.options: The SDK refuses them")
    assert "temprature" in reason


def answer_images_with(world, answer):
    world.provider.responder = lambda request: answer if b"stripes" in request.body else world.probes(request)


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (down(400), "unsupported"),
        (down(403), "unsupported"),
        (down(429), "inconclusive"),
        (down(503), "inconclusive"),
        (Reply("red", error="Lost."), "inconclusive"),
        (Reply("red", stop="token_limit"), "inconclusive"),
    ],
)
def test_only_a_refusal_is_unsupported_and_only_that_undoes_a_finding(world, answer, status):
    answer_images_with(world.write('modalities = ["image"]'), answer)
    assert world.verify().facts["modalities.image"].status == status

    world.provider.responder = world.probes
    before = world.verify().facts["modalities.image"]
    answer_images_with(world, answer)
    after = world.verify().facts["modalities.image"]

    if status == "unsupported":
        assert world.route().ranked == []
    else:
        assert (after.status, after.at, after.evidence) == ("supported", before.at, before.evidence)
        assert after.retried
        assert world.route().ranked == ["gpt"]


def test_nothing_follows_a_bad_key(world):
    world.write('modalities = ["image"]\nstreaming = true').provider.script(down(401))
    assert {found.status for found in world.verify().facts.values()} == {"inconclusive"}
    assert len(world.provider.requests) == 1


@pytest.fixture
def late(monkeypatch):
    """Once it is set, the probes' clock jumps a day at each reading."""
    event, days = threading.Event(), itertools.count(1)
    clock = SimpleNamespace(monotonic=lambda: next(days) * 86_400 if event.is_set() else 0, sleep=time.sleep)
    monkeypatch.setattr("runfold.rollout.verifying.probes.time", clock)
    return event


def test_a_job_that_does_not_end_is_inconclusive_and_is_cancelled(world, late):
    def answer(request):
        if request.object_id:
            late.set()
        return Reply(stop="in_progress", id="resp_1") if world.provider.requests[1:] else world.probes(request)

    world.write("background = true").provider.responder = answer

    found = world.verify().facts["background"]

    assert (found.status, found.detail) == ("inconclusive", "The probe had not ended after 120 s.")
    assert any(request.path.endswith("/resp_1/cancel") for request in world.provider.requests)


@pytest.mark.parametrize(
    ("cancelling", "then", "status"),
    [(down(400), "in_progress", "unsupported"), (down(400), "end", "inconclusive"), (None, "in_progress", "unproven")],
    ids=["refused", "too late", "ignored"],
)
def test_a_job_that_is_not_cancelled_shows_no_cancelling(world, cancelling, then, status):
    def answer(request):
        if not request.object_id:
            return world.probes(request)
        job = Reply(id=request.object_id, **({} if then == "end" else {"stop": then}))
        return cancelling if cancelling and request.path.endswith("/cancel") else job

    world.write('recovery = ["cancel"]').provider.responder = answer
    assert world.verify().facts["recovery.cancel"].status == status


def test_a_provider_that_never_answers_does_not_hold_verify(world, late):
    over = threading.Event()
    world.write().provider.responder = lambda request: (late.set(), over.wait(60), Reply("Late."))[-1]
    try:
        (found,) = world.verify().facts.values()
        assert (found.status, found.detail) == ("inconclusive", "The probe had not ended after 120 s.")
        assert world.ledger.view(found.evidence).state != "completed"
    finally:
        over.set()


@pytest.mark.parametrize(
    ("name", "option", "path", "limit"),
    [
        ("gpt", "max_output_tokens = 100000", ["max_output_tokens"], 2048),
        ("chat", "max_tokens = 100000", ["max_tokens"], 2048),
        ("gemini", "config.max_output_tokens = 60000", ["generationConfig", "maxOutputTokens"], 2048),
        ("claude", 'thinking = { type = "enabled", budget_tokens = 4000 }', ["max_tokens"], 6048),
    ],
)
def test_a_probe_s_output_is_bounded_whatever_the_target_s_options(world, name, option, path, limit):
    known = world.write(targets=[name], more=f"options.{option}").verify(name)
    assert known.facts["modalities.text"].status == "supported"
    assert dig(world.provider.requests[0].json, *path) == limit


@pytest.mark.parametrize(("need", "exits"), [("required", 1), ("preferred", 0)])
def test_the_command_fails_if_it_learned_nothing_of_what_is_required(world, need, exits):
    world.write(**{need: 'modalities = ["image"]'}, targets=["gpt"]).verified()
    answer_images_with(world, down(429))
    Cli()("verify", world.folder, exits=exits)

    world.provider.responder = lambda request: down(401)
    reasons = Cli().json("verify", world.folder, exits=1)["targets"]["gpt"]["rejected"]
    assert reasons[0].startswith("modalities.text: Nothing was learned")
    assert world.route().ranked == ["gpt"]


def test_observations_go_stale_with_time_and_with_a_new_snapshot(world):
    world.write("streaming = true", targets=["gpt"]).verified()
    now = datetime.now(UTC)
    assert world.route(now=now + timedelta(days=29)).ranked == ["gpt"]
    assert all("is stale" in each for each in world.route(now=now + timedelta(days=31)).rejected["gpt"])

    world.provider.responder = lambda request: replace(world.probes(request), model="m-2")
    world.write(targets=["gpt"]).verified().write("streaming = true", targets=["gpt"])
    (reason,) = world.route().rejected["gpt"]
    assert reason.startswith("streaming: The observation of m on ")


@pytest.mark.parametrize("field", ["account", "region", "api_revision", "upstream", "options.user"])
def test_observations_say_nothing_of_a_changed_target(world, field):
    world.write(targets=["gpt"]).verified().write(targets=["gpt"], more=f'{field} = "other"')
    assert observations(world.ledger, world.manifest, "gpt") is None


def test_scripted_evidence_never_vouches_for_a_real_target(world, monkeypatch):
    assert world.write(targets=["gpt"]).verified().route().choices["gpt"].scripted
    monkeypatch.delenv("RUNFOLD_OPENAI_URL")
    assert "against the scripted provider" in world.route().rejected["gpt"][0]


def test_the_commands(world, monkeypatch):
    declared = '[declared.gpt]\nretention_days = { value = 0, evidence = "https://example.com/dpa" }'
    cli, folder = Cli(), world.write("retention_days = 30", "streaming = true", more=declared).folder
    assert "has not been verified" in cli("route", folder, exits=1).stdout

    shown = cli("verify", folder, "--target", "gpt").stdout
    assert "come from the scripted provider" in shown
    assert "declared  -           https://example.com/dpa" in shown
    monkeypatch.delenv("RUNFOLD_ANTHROPIC_API_KEY")
    report = cli.json("verify", folder, exits=1)["targets"]
    assert report["gpt"]["observations"]["facts"]["retention_days"]["basis"] == "declared"
    assert "RUNFOLD_ANTHROPIC_API_KEY" in report["claude"]["rejected"][0]

    assert "1. gpt" in cli("route", folder).stdout
    routing = cli.json("route", folder)
    assert routing["choices"] == {
        "gpt": {"met": ["streaming"], "unmet": [], "declared": ["retention_days"], "scripted": True}
    }
    assert "Did you mean gpt?" in cli("verify", folder, "--target", "gtp", exits=1).stderr

    world.provider.requests.clear()
    assert cli.json("verify", folder, "--scripted", exits=1)["targets"]["claude"]["observations"]["scripted"]
    assert (world.provider.requests, cli.json("route", folder)["ranked"]) == ([], ["gpt"])
