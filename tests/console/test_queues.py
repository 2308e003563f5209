"""What the queues and their dialogs say."""

from playwright.sync_api import expect

from runfold import Ledger
from runfold.projections.times import to_datetime
from runfold.projections.views.pagination import cursor_at
from tests.console.test_console import button, confirm, go, link
from tests.handlers.desk import Desk
from tests.ops.quarantine.scene import body_with
from tests.workflows.shop import POLICY


def test_dialogs_name_run_and_tenant(embedded, browse):
    ledger = embedded.ledger
    [approval], [operation] = ledger.approvals.list(), ledger.operations.list()
    [record] = ledger.quarantine.records("not_invented_yet").items
    page = browse(embedded.url, "approvals")
    for address, label, run_id, tenant in [
        ("approvals", "Grant", approval.run_id, approval.tenant),
        ("operations", "Settle", operation.run_ids[0], operation.tenant),
        ("quarantine?type=not_invented_yet", "Release", record.run_id, record.tenant or "None"),
        ("quarantine", "Release all", record.run_id, record.tenant or "None"),
    ]:
        go(page, address)
        button(page, label).last.click()
        expect(page.get_by_role("dialog").locator("dd")).to_have_text([run_id, tenant])
    page.keyboard.press("Escape")
    expect(button(page, "Release all").last).to_be_focused()


def test_an_allowed_event_is_not_held(embedded, browse):
    embedded.ledger.quarantine.allow("harmless", actor="ann", reason="It only reports progress.")
    with embedded.ledger.run("w", run_id="allowed", consequential=True) as run:
        run.ingest(body_with("harmless"))
    embedded.ledger.wait("allowed")
    page = browse(embedded.url, "quarantine")
    card = page.get_by_role("article").filter(has_text="harmless")

    expect(card.locator(".badge")).to_have_text("Allowed")
    expect(card).not_to_contain_text("Held")
    expect(link(page, "Quarantine").locator(".count")).to_have_text("1")  # The demo's.
    link(card, "See the records").click()
    expect(card).to_contain_text("Raw frame")
    expect(card.locator(".badge")).to_have_text("Allowed")


def test_a_change_that_gets_no_answer_says_so_and_an_emptied_page_is_not_an_empty_queue(embedded, browse):
    page = browse(embedded.url, f"approvals?cursor={cursor_at(to_datetime(0), '')}", clock=True)
    page.route("**/api/approvals/deny", lambda route: None)
    button(page, "Deny").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Reason").fill("Too much.")
    with page.expect_request("**/api/approvals/deny"):
        button(dialog, "Deny").click()
    page.clock.fast_forward(20_000)
    expect(dialog.get_by_role("alert")).to_contain_text("no answer in 20 s. The change may have been made")

    page.unroute("**/api/approvals/deny")
    confirm(page, "Deny", "Too much.")
    expect(page.get_by_text("Nothing is left on this page")).to_be_visible()
    expect(link(page, "Open the run")).to_be_visible()
    link(page, "Go to the first page").click()
    expect(page.get_by_text("Nothing waits for approval")).to_be_visible()


def test_a_handler_that_gave_up_is_retried(embedded, browse, tmp_path):
    (policy := tmp_path / "policy.cedar").write_text(POLICY)
    with Ledger(dir=embedded.ledger.settings.dir, policy=policy) as ledger:
        desk = Desk(ledger)
        desk.granted()
        desk.handle(lambda run: {}["customer"], tries=1)
        desk.resume(desk.queue)
    page = browse(embedded.url, f"run?id={desk.run_id}")

    link(page, "Open its handler's queue").click()
    expect(page.get_by_role("article")).to_contain_text("Raised KeyError")
    expect(link(page, "Given up").locator(".count")).to_have_text("1")
    button(page, "Retry").click()
    page.get_by_role("dialog").get_by_role("button", name="Retry").click()
    expect(page.get_by_role("article")).to_have_count(0)
