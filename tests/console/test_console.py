"""The console, as a responder uses it."""

import json
import re

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from runfold import Ledger
from runfold.examples.refunds.workflow import POLICY
from runfold.schemas import Api
from runfold.testing import Reply, render
from runfold.workflows import ApprovalRequiredError, RunSuspendedError, tool
from tests.server.serving import hosting

OPERATOR, READER = "o" * 20, "r" * 20
TOKENS = f"{OPERATOR}:operator::bea,{READER}:reader:demo-acme"
MARKUP = '<img src=x onerror="document.title=1"><b id="injected">bold</b>'


def link(page, name):
    return page.get_by_role("link", name=name)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def rows(page):
    return page.get_by_role("table", name="Runs").locator("tbody tr")


def go(page, address):
    """As a link would, which costs less than loading the console anew."""
    follow = "href => document.body.appendChild(Object.assign(document.createElement('a'), {href})).click()"
    page.get_by_role("navigation", name="Sections").wait_for()
    page.evaluate(follow, address)


def confirm(page, name, reason):
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Reason").fill(reason)
    button(dialog, name).click()
    expect(dialog).to_have_count(0)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    button(page, "Sign in").click()


def record(ledger, run_id, reply, **options):
    with ledger.run("support", run_id=run_id, **options) as run:
        run.ingest(render(reply, Api.OPENAI_RESPONSES, streamed=True), api=Api.OPENAI_RESPONSES)
    ledger.wait(run_id)


def test_find_a_failed_run_and_release_its_event(console, ledger):
    [failed] = ledger.runs(state="failed", workflow="demo")
    page = console()
    expect(page.locator("#lag")).to_have_text("Live · up to date")

    link(page, "Failed").click()
    expect(rows(page)).to_have_count(2)
    expect(page).to_have_url("runs?state=failed")
    link(page, failed.run_id).click()
    expect(page.get_by_role("region", name="Why it has this state")).to_contain_text("not_invented_yet")

    link(page, "Open the quarantine").click()
    button(page, "Release").click()
    confirm(page, "Release", "It only reports progress.")
    expect(page.get_by_text("Released by local")).to_contain_text("It only reports progress.")
    assert (ledger.wait(failed.run_id).quarantined, failed.quarantined) == (0, 1)

    link(page, "Show all types").click()
    button(page, "Allow").click()
    confirm(page, "Allow", "Harmless.")
    assert [(each.type, each.reason) for each in ledger.quarantine.allowances()] == [("not_invented_yet", "Harmless.")]


def test_sign_in_grant_an_approval_and_settle_an_operation(console, ledger):
    [approval], [operation] = ledger.approvals.list(), ledger.operations.list()
    page = console("approvals", TOKENS)
    sign_in(page, "not a token ☃")
    expect(page.get_by_role("alert")).to_have_text("The server does not know this token.")
    assert "401" in page.errors.pop()
    sign_in(page, OPERATOR)

    button(page, "Grant").click()
    button(page.get_by_role("dialog"), "Grant").click()
    expect(page.get_by_role("dialog")).to_contain_text('"cents": 18900')
    assert ledger.approvals.get(approval.id).state == "open"
    confirm(page, "Grant", "The parcel is lost.")
    expect(page.get_by_text("Nothing waits for approval")).to_be_visible()
    granted = ledger.approvals.get(approval.id)
    assert (granted.state, granted.actor) == ("granted", "bea")

    link(page, "In doubt").click()
    button(page, "Settle").click()
    page.get_by_label("The system of record shows").select_option("done")
    page.get_by_label("Its id there").fill("re_77")
    confirm(page, "Settle", "It is on the statement.")
    settled = ledger.operations.get(operation.id)
    assert (settled.state, settled.external_id, settled.attempts[0].actor) == ("confirmed", "re_77", "bea")

    page.get_by_label("Find runs").fill("re_77")
    page.keyboard.press("Enter")
    link(page, operation.run_ids[0]).click()
    expect(page.get_by_role("list", name="Timeline")).to_contain_text("Receipt: succeeded")
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert not [url for url in page.asked if OPERATOR in url]


def test_a_tenants_reader_sees_its_own_and_can_change_nothing(console, ledger):
    page = console("runs", TOKENS)
    sign_in(page, READER)
    expect(rows(page)).to_have_count(len(ledger.runs(tenant="demo-acme")))
    link(page, "In doubt").click()
    expect(button(page, "Settle")).to_be_disabled()
    link(page, "Approvals").click()
    expect(page.get_by_text("Nothing waits for approval")).to_be_visible()


def test_any_run_id_and_label_stay_text(console, ledger):
    page, run_id = console(), f"../a//b?c=%2F#☃ {MARKUP}"
    expect(rows(page)).to_have_count(25)
    record(ledger, run_id, Reply(MARKUP, model="unheard-of"), labels={MARKUP: MARKUP})

    button(page, "1 new").click()  # It arrives without a reload.
    expect(rows(page).first).to_contain_text("unpriced")
    assert page.locator("#injected, main img").count() == 0
    link(page, run_id).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(run_id)


def test_an_approver_sees_the_exact_arguments(console, ledger):
    @tool("write", key="account", amount="cents", postcondition=lambda operation, result: True)
    def refund(account: int, to: str, cents: int) -> None: ...

    with (
        Ledger(dir=ledger.settings.dir, policy=POLICY) as guarded,
        pytest.raises(ApprovalRequiredError),
        guarded.run("w", run_id="r", principal="support-agent"),
    ):
        refund(2**53 + 1, "ann\N{RIGHT-TO-LEFT OVERRIDE}bob\N{HANGUL FILLER}\x85", 9000)

    page, spelt = console("run?id=r"), r"ann\u202ebob\u3164\u0085"
    expect(page.get_by_role("list", name="Timeline")).to_contain_text(spelt)
    link(page, "Open its approvals").click()
    expect(page.get_by_role("article")).to_have_count(1)  # The demo's is another run's.
    expect(page.locator("pre")).to_contain_text(f'"account": {2**53 + 1}')
    expect(page.locator("pre")).to_contain_text(spelt)


def test_a_settlement_does_not_reach_an_attempt_that_was_made_while_it_was_typed(console, ledger):
    sent = []

    @tool("write", key="order", amount="cents", postcondition=lambda operation, result: False)
    def refund(order: str, cents: int) -> None:
        sent.append(order)

    def send():
        with pytest.raises(RunSuspendedError), guarded.run("w", run_id="r", principal="support-agent"):
            refund("7", 100)

    with Ledger(dir=ledger.settings.dir, policy=POLICY) as guarded:
        send()
        page = console("run?id=r")
        link(page, "Open its operations").click()
        button(page, "Settle").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_label("The system of record shows").select_option("absent")
        dialog.get_by_label("Reason").fill("It is not there.")
        ledger.operations.settle(ledger.wait("r").tools[0].operation_id, "absent", actor="bea", reason="Not there.")
        send()

        button(dialog, "Settle").click()

        expect(dialog.get_by_role("alert")).to_contain_text("is at attempt 2 now")
        send()
    assert sent == ["7", "7"]
    assert "409" in page.errors.pop()


def test_a_server_that_hangs_does_not_read_as_live(console):
    page, held = console("api"), []
    page.clock.install()
    page.reload()
    expect(page.locator("#lag")).to_have_text("Live · up to date")
    page.route("**/api/status", lambda route: held.append(route))
    with page.expect_request("**/api/status"):
        page.clock.run_for(3000)
    page.clock.run_for(12_000)
    expect(page.locator("#lag")).to_have_text("Offline · lag unknown")


def test_long_lists_are_paged(console, ledger):
    record(ledger, "long", Reply("Hi."))
    for number in range(30):
        with ledger.run("bulk", run_id=f"bulk-{number}"):
            pass
    page = console()
    link(page, "Next page").click()
    expect(rows(page)).to_have_count(6)
    page.get_by_label("Workflow").fill("support")
    page.keyboard.press("Enter")
    expect(rows(page)).to_have_count(1)
    page.go_back()
    expect(rows(page)).to_have_count(6)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_page_draws_and_fits(console, ledger, scheme, width):
    page = console(color_scheme=scheme, viewport={"width": width, "height": 800})
    refund = ledger.runs(state="waiting_for_tool")[0].run_id
    for address, text in {
        "runs?state=cancelled": "No run matches",
        "runs?find=2051": "http error",
        f"run?id={refund}": "Receipt: in doubt",
        f"run?id={refund}&step=3": "The run after step 3",
        "quarantine": "not_invented_yet",
        "approvals?all=true": "Spent",
        "operations": "Attempt 1",
        "operations?run=mistyped": "None matches",
        "handlers": "No handler has given up",
        "api": "/api/approvals/grant",
        "charts": "calls unpriced",
    }.items():
        go(page, address)
        expect(page.get_by_role("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address

    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.findall(r"\d+", paper)[0]) > 128) == (scheme == "light")
    button(page, "Switch between light and dark").click()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != paper


def test_trouble_is_said(console):
    page = console("run?id=nothing")
    expect(page.get_by_role("alert")).to_contain_text("There is no run 'nothing'")
    link(page.get_by_role("navigation", name="Sections"), "Runs").click()
    expect(rows(page)).to_have_count(25)
    page.context.set_offline(True)
    expect(page.locator("#lag")).to_have_text("Offline · lag unknown")
    expect(page.get_by_text("This may be out of date")).to_be_visible()
    page.close()
    page.errors[:] = [each for each in page.errors if not re.search("404|ERR_INTERNET_DISCONNECTED", each)]


@pytest.mark.parametrize("tokens", [None, TOKENS])
def test_another_site_can_neither_act_nor_frame(console, ledger, tokens):
    [approval], page = ledger.approvals.list(), console("approvals", tokens)
    if tokens:
        sign_in(page, OPERATOR)
    expect(button(page, "Grant")).to_be_enabled()
    target, body = f"{page.origin}/api/approvals/grant", json.dumps({"id": approval.id, "reason": "x"})
    markup = f"""<iframe src="{page.origin}/console/approvals"></iframe>
        <form method="post" enctype="text/plain" action="{target}">
        <input name='{body[:-2]}' value='"}}'><button>Send</button></form>"""

    with hosting(HTMLResponse(markup)) as elsewhere, page.context.new_page() as other:
        other.goto(elsewhere)
        assert other.frames[1].url.startswith("chrome-error:")
        send = "([url, options]) => fetch(url, options).then(() => 'sent', () => 'stopped')"
        options = {"method": "POST", "body": body, "credentials": "include"}
        assert other.evaluate(send, [target, options | {"headers": {"Content-Type": "application/json"}}]) == "stopped"
        other.evaluate(send, [target, options | {"mode": "no-cors"}])
        with other.expect_response(target) as answer:
            button(other, "Send").click()
        assert answer.value.status == 401
        expect(other.locator("body")).to_contain_text('"error"')  # Closing a page while it navigates can hang.

    assert ledger.approvals.get(approval.id).state == "open"


def test_the_token_of_the_printed_link_leaves_the_address_and_stays_in_the_tab(console):
    page = console("runs?state=failed")
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
    assert page.url == f"{page.origin}/console/runs?state=failed"
    page.reload()
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
