"""Every reason has an explanation, made from the run's own facts, with commands that work as printed."""

import shlex
import time

import pytest
from typer.main import get_command

from runfold.cli import app
from runfold.ops.explain import EXPLAINERS, explain
from runfold.schemas import Act, Approval, Attempt, Closing, Fault, Kind, Order, Reason, Request, payloads
from runfold.schemas.vocabulary import REASONS
from runfold.testing import Reply
from tests.cli.conftest import Cli
from tests.events import Story, finished, random_story
from tests.projections.fold.test_tools import attempt, close, propose

AWKWARD = "-it's $(a) `run`; *"


def ends(state, reason):
    return lambda entry: entry.call(model="m-7").end(state, reason)


def cut(how):
    return lambda entry: entry.call(model="m-7").say("abc").close(how)


def writes(*steps, status):
    return lambda entry: close(attempt(propose(entry), *steps), status)


def asks_approval(state):
    def write(entry):
        close(propose(entry).add(Kind.APPROVAL_OPENED, approval=Approval(id="ap_7")), "waiting_for_approval")
        if state != "open":
            entry.story.alone().add(Kind.APPROVAL_DECIDED, approval=Approval(id="ap_7", state=state, actor="ann"))

    return write


def leaves(how):
    closing = Closing(how=how, error_type="KeyError" if how == "raised" else None)
    return lambda entry: entry.verdict("accepted").add(Kind.ENTRY_CLOSED, "no order", closing=closing)


def dies(entry):
    entry.call(model="m-7").say("abc")
    entry.story.enter(takes_over=True).close()


def is_cleared_by_the_clocks_alone(entry):
    entry.events[0].detail.order = Order(clock="ours")
    ahead = entry.story.enter().verdict("accepted").close()
    ahead.events[0].detail.order = Order(clock="theirs")
    leaves("raised")(entry)
    for event in ahead.events:
        event.at += 30_000_000


def pays_twice(entry):
    writes("intent", "succeeded", status="unconfirmed")(entry)
    twice = Attempt(operation_id="op", number=1, receipt="succeeded", source="reconcile", duplicates=["re_1", "re_2"])
    entry.story.alone().add(Kind.TOOL_RECEIPT, attempt=twice)


def talks_unread(entry):
    request = Request(purpose="unread", method="WEBSOCKET", path="/v1/realtime")
    entry.add(Kind.OTHER_REQUEST, request=request, reply=payloads.Reply(status=101))


def skips(entry):
    entry.exchange()


FROM_THE_PROVIDER = {
    "failed": "http_error provider_error",
    "cancelled": "provider_cancelled",
    "incomplete": "token_limit provider_limit refusal content_filter invalid_arguments invalid_output "
    "provider_stopped unknown_stop gap items_failed items_missing",
    "in_progress": "paused",
    "waiting_for_tool": "tool_requested",
    "waiting_for_approval": "approval_requested",
}
CASES = {
    reason: (ends(state, reason), "m-7") for state, reasons in FROM_THE_PROVIDER.items() for reason in reasons.split()
} | {
    "spend_cap": (ends("failed", "spend_cap"), "Call 1 of 1 was refused"),
    "connection_failed": (lambda entry: entry.exchange().start(model="m-7").close("broken"), "m-7"),
    "stream_cut": (cut("eof"), "3 characters of text arrived"),
    "connection_lost": (cut("broken"), "m-7"),
    "reader_left": (cut("closed"), "m-7"),
    "reader_cancelled": (cut("cancelled"), "m-7"),
    "hosted_policy": (cut("withheld"), "m-7"),
    "writer_died": (dies, "m-7"),
    "background": (lambda entry: entry.call(model="m-7").running("resp_1").close(), "m-7"),
    "unknown_event": (lambda entry: entry.call().unknown("-new type").close("stopped"), "unknown event -new type"),
    "owner_cancelled": (lambda entry: entry.add(Kind.RUN_CANCELLED, act=Act()), "needs a new run"),
    "entry_raised": (leaves("raised"), 'KeyError: "no order"'),
    "rejected": (lambda entry: entry.verdict("rejected", "wrong sum"), "wrong sum"),
    "order_unproven": (is_cleared_by_the_clocks_alone, "Either a clock is wrong"),
    "expired": (lambda entry: entry.story.expire(), "billing entered it at 2023-11-14 22:13:20 UTC"),
    "entry_open": (lambda entry: None, "billing entered it"),
    "call_open": (lambda entry: entry.call(model="m-7"), "m-7"),
    "events_missing": (skips, "hold 2 events"),
    "no_evidence": (lambda entry: None, "0 tool uses"),
    "unread_traffic": (talks_unread, "the WebSocket /v1/realtime"),
    "span_open": (lambda entry: entry.span(None), "The span retrieve began"),
    "span_failed": (lambda entry: entry.span("cancelled"), "was cancelled"),
    "approval_open": (asks_approval("open"), "the approval ap_7"),
    "approval_granted": (asks_approval("granted"), "approved by ann"),
    "approval_expired": (asks_approval("expired"), "The grant expired at"),
    "effect_in_doubt": (writes("intent", status="in_doubt"), "operation op"),
    "effect_unconfirmed": (writes("intent", "succeeded", status="unconfirmed"), "operation op"),
    "effect_duplicated": (pays_twice, "re_1, re_2"),
    "tool_running": (propose, "The tool t"),
    "not_resumed": (leaves("suspended"), "The workflow refunds left"),
    "write_denied": (asks_approval("denied"), "ann denied its approval"),
    "write_failed": (writes("intent", "failed", status="failed"), "(operation op) failed"),
}
STAYS_AS_IT_IS = {"writer_died", "entry_raised", "expired", "entry_open", "not_resumed", "order_unproven"}


def parsed(line):
    """The values that the command line takes from it."""
    program, *words = shlex.split(line)
    command = get_command(app)
    while words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
        if not words:
            break
    assert program == "runfold"
    assert not hasattr(command, "commands")
    return command.make_context("runfold", words).params


def test_every_documented_reason_has_an_explanation_and_a_case():
    assert set(Reason) == set(REASONS) == set(EXPLAINERS) == set(CASES)


@pytest.mark.parametrize("reason", CASES)
def test_it_tells_this_runs_facts_and_a_step_that_can_be_taken(reason):
    (write, fact), story = CASES[reason], Story(AWKWARD)
    write(entry := story.enter(consequential=True, service="billing"))
    if reason not in STAYS_AS_IT_IS:
        entry.close()

    told = explain(story.view())

    assert told.reason == reason
    assert fact in " ".join(told.details)
    assert told.steps
    for values in (parsed(step.command) for step in told.steps if step.command):
        assert values.get("run_id", AWKWARD) == AWKWARD
        assert values.get("type") in (None, "-new type")


def test_a_providers_error_is_quoted_and_cut():
    story = Story()
    entry = story.enter()
    call = entry.exchange().start().answer(429).add(Kind.ERROR, "Slow down. " * 100, error=Fault(code="rate_limit"))
    call.end("failed", "http_error")
    entry.close()

    detail, _ = explain(story.view()).details

    assert 'The HTTP status was 429. The error is rate_limit: "Slow down.' in detail
    assert len(detail) < 500


def test_a_completed_run_says_what_proves_it_and_what_went_wrong_on_the_way():
    assert explain(finished().view()).steps == []
    story = Story()
    entry = story.enter()
    entry.call().unknown().close()
    entry.call().end()
    entry.close()

    told = explain(story.view())

    assert told.headline == "The run r-1 completed."
    assert told.details == [
        "Every entry has left, and no event is missing. 1 of 2 calls completed.",
        "Another call made up for 1 call that ended badly.",
        "It holds 1 unknown event that did not stop it.",
    ]


def test_a_write_in_doubt_is_named_whatever_the_state():
    story = Story()
    entry = story.enter()
    writes("intent", status="in_doubt")(entry)
    entry.close("raised")

    told = explain(story.view())

    assert told.reason == "entry_raised"
    assert told.steps[0].command == "runfold operations show op"


def advice(story):
    return " ".join(f"{step.text} {step.command}" for step in explain(story.view()).steps)


@pytest.mark.parametrize(("lands_in", "is_advised"), [(3600, False), (-3600, True), (None, False)])
def test_absent_is_advised_only_once_the_attempt_cannot_land(lands_in, is_advised):
    story = Story()
    entry = story.enter()
    until = lands_in and int((time.time() + lands_in) * 1e6)
    intent = Attempt(operation_id="op", number=1, digest="d", settles_at=until)
    close(propose(entry).add(Kind.TOOL_INTENDED, attempt=intent), "in_doubt")
    entry.close()

    assert ("settle op absent" in advice(story), "settle op done" in advice(story)) == (is_advised, True)


@pytest.mark.parametrize("reason", CASES)
def test_a_cancelled_run_is_neither_resumed_nor_accepted_nor_granted(reason):
    story = Story()
    CASES[reason][0](story.enter(consequential=True))
    story.alone().add(Kind.RUN_CANCELLED, act=Act())

    assert not any(words in advice(story) for words in ("enter the run again", "verdict(", "approvals grant"))


def test_a_verdict_is_advised_only_where_it_changes_something():
    stories = [random_story(seed) for seed in range(150)]
    for reason, (write, _) in CASES.items():
        stories.append(story := Story())
        write(entry := story.enter(consequential=True))
        if reason not in STAYS_AS_IT_IS:
            entry.close()
    advised = [story for story in stories if "verdict(" in advice(story)]
    assert len(advised) > 20
    for story in advised:
        before = story.reads()
        story.now = max(event.at for event in story.events) + 1_000_000
        story.alone().add(Kind.VERDICT, act=Act(value="accepted"))
        assert story.reads() != before


def test_a_write_that_was_settled_is_not_called_doubtful():
    story = Story()
    entry = story.enter()
    closing = Closing(how="in_doubt", error_type="timeout")
    attempt(propose(entry), "intent").add(Kind.TOOL_CLOSED, "It may or may not have happened.", closing=closing)
    entry.close()
    absent = Attempt(operation_id="op", number=1, receipt="absent", source="operator", actor="ola")
    story.alone().add(Kind.TOOL_RECEIPT, "Not in the bank's list.", attempt=absent)

    (detail,) = explain(story.view()).details

    assert "may not" not in detail
    assert "ola settled attempt 1 as absent at 2023" in detail
    assert "Not in the bank's list." in detail


def test_a_reason_from_a_later_version():
    assert (
        "does not know the reason 'novel'"
        in explain(finished().view().model_copy(update={"reason": "novel"})).details[0]
    )


def test_any_run_that_has_not_completed_has_facts_and_a_next_step():
    for told in (explain(random_story(seed).view()) for seed in range(150)):
        assert told.details
        assert told.steps or told.state == "completed"


def test_on_the_command_line_recorded_text_stays_text(ledger, provider, sdks):
    provider.script(Reply(refusal="No.\x1b[2J\nNext"))
    with ledger.run("w", run_id="r"):
        sdks.call()
    cli = Cli()

    assert r'The refusal is "No.\x1b[2J\nNext"' in cli("why", "r").stdout
    assert cli.json("why", "r") == explain(ledger.wait("r")).model_dump(mode="json")
    assert "There is no run 'other'" in cli("why", "other", exits=1).stderr
