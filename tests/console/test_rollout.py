"""A rollout's page, from its shadows to the end of its canary."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from runfold.server import rollouts
from runfold.workflows import tool
from tests.console.test_console import button, confirm, go, link
from tests.rollout.stages.staging import BY
from tests.server.rollout_world import MARKUP, world_in
from tests.server.serving import serving

OPERATOR, READER = "o" * 20, "r" * 20
TOKENS = f"{OPERATOR}:operator::bea,{READER}:reader:north"
PAGE = "rollout?workflow=refunds&scripted=true"


@tool("read")
def track(order: str) -> str:
    """Find a parcel."""
    return "On its way."


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "PATIENCE_S", 60)
    with world_in(tmp_path) as world, serving(world.ledger, world.provider.url, TOKENS) as world.url:
        yield world


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def figure(page, name):
    return page.get_by_role("table", name="Both sides").get_by_role("row").filter(has_text=name).get_by_role("cell")


def test_an_operator_finds_a_rude_shadow_and_kills_the_canary(world, browse):
    world.ask(1)
    world.ask(2)
    world.judge()
    page = browse(world.url, "rollouts", OPERATOR)
    expect(page.get_by_role("row").filter(has_text="refunds")).to_contain_text("rehearsal")
    link(page, "refunds").press("Enter")

    expect(page.get_by_role("list", name="Stages").locator("[aria-current]")).to_have_text("Shadow 100%")
    expect(figure(page, "Cost for each run")).to_have_text(["$0.00225", "$0.0045", "+100%"])
    expect(figure(page, "a judge's function")).to_have_text(["\N{EN DASH} not scored", "0.5 2 runs", ""])
    expect(figure(page, "a scripted judgement").nth(1)).to_have_text("1 2 runs")
    for text in ("Blocked", "1 of 2 runs had a fault", "Not checked", "No watcher is alive"):
        expect(region(page, "Next stage")).to_contain_text(text)

    link(page, "See their answers").click()
    expect(page.get_by_role("article")).to_contain_text("Fault: it fails polite")
    expect(region(page, "Stable")).to_contain_text("Order 2 comes on Friday.")
    expect(region(page, "Candidate")).to_contain_text(MARKUP)
    assert page.locator("#injected").count() == 0

    world.to("canary")
    world.rollout.accept_tools([track], **BY)
    world.ask(3, tools=[track])
    link(page, "north-2~shadow").click()
    link(page, "rollout refunds").click()
    steps = page.get_by_role("navigation", name="Step")
    expect(steps.locator("[aria-current]")).to_have_text("Shadow · 100%")
    link(steps, "Canary").click()
    expect(figure(page, "Completed").nth(1)).to_have_text("100% 1 of 1")
    expect(region(page, "History")).to_contain_text("Accepted changed tools for both sides")
    expect(page.get_by_role("group", name="Candidate bundle")).to_contain_text("track")

    expect(button(page, "Kill old")).to_have_count(0)
    button(page, "Kill new").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text(world.rollout.status().candidate.version)
    confirm(page, "Kill new", "It is rude.")
    expect(page.get_by_role("note").filter(has_text="new is killed")).to_be_visible()
    expect(button(page, "Kill new")).to_have_count(0)
    last = world.rollout.history()[-1]
    assert (last.act, last.actor, last.reason) == ("kill", "bea", "It is rude.")

    world.rollout.revive("new", **BY)
    for tenant in "abcd":
        world.ask(2, tenant, tools=[track])
    world.judge()
    assert world.rollout.watcher.look()
    told = page.get_by_role("note").filter(has_text="Automatically rolled back new")
    expect(told).to_contain_text("Too many faults")
    expect(page.get_by_role("note")).to_have_count(1)  # The database has the stop too.
    expect(page.get_by_role("list", name="Faults by cause").get_by_role("listitem")).to_have_text(
        "it fails politelatest4"
    )


def test_the_evidence_is_in_words_and_a_kill_that_the_database_lacks_can_be_repeated(world, browse, monkeypatch):
    log, version = world.rollout._log, world.rollout.status().candidate.version
    evidence = {
        "parity": {"target": "new", "model": "claude", "verified": "2026-03-04T05:06:07.891234+00:00"},
        "evaluation": "ev-12ab",
        "runs": {"step": "abc", "sound": 20, "faults": 1, "excused": 0, "pending": 2},
    }
    log.append(log.change(log.current(), "share", version=version, percent=50, evidence=evidence), **BY)
    log.append(log.change(log.current(), "kill", version=version), **BY)  # Its process dies before the second write.
    monkeypatch.setattr("runfold.server.api.rollouts._SECOND_WRITE_S", 0)
    page = browse(world.url, PAGE, OPERATOR)
    told = ["claude · 2026-03-04 05:06:07 UTC", "ev-12ab", "20 sound · 1 with a fault · 2 pending"]
    expect(region(page, "History").get_by_role("definition")).to_have_text(told)
    assert link(page, "ev-12ab").get_attribute("href").endswith("runs?label=evaluation%3Dev-12ab")

    expect(page.get_by_role("note").first).to_contain_text("The database lacks the stop of new")
    button(page, "Repeat the kill").press("Enter")
    confirm(page, "Repeat the kill", "Again.")
    expect(page.get_by_role("note")).to_have_count(1)
    expect(page.get_by_role("note")).to_contain_text("new is killed")

    monkeypatch.setattr(log.runtime, "tool_context", replace(log.runtime.tool_context, is_shared=False))
    page.reload()
    expect(page.get_by_role("note").first).to_contain_text("cannot tell if the database has the stop of new")


def test_a_tenants_reader_sees_its_own_runs_on_a_phone_and_no_button(world, browse):
    world.ask(1)
    world.ask(3, "south")
    page = browse(world.url, PAGE, READER, viewport={"width": 360, "height": 700}, color_scheme="dark")
    expect(figure(page, "Completed")).to_have_text(["100% 1 of 1", "100% 1 of 1"])
    expect(region(page, "Next stage")).to_contain_text("Not known")
    expect(region(page, "Bundles").locator("button, summary")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    link(page, "Answers").click()
    expect(page.get_by_role("article")).to_contain_text("Where is order 1?")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    link(page, "With a fault").click()
    expect(page.get_by_text("No run has a fault")).to_be_visible()

    go(page, "rollout?workflow=other")
    expect(page.get_by_role("alert")).to_contain_text("There is no rollout of the workflow 'other'.")
    assert all("404" in each for each in page.errors)
    page.errors.clear()
