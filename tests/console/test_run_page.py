"""A run's page, its replay and a session's page, as someone who debugs a bad answer uses them."""

import base64
import contextlib
import re
import struct
import zlib
from urllib.parse import urlencode

import openai
import pytest
from playwright.sync_api import expect

from runfold import Ledger
from runfold.replay import steps
from runfold.schemas import Api
from runfold.schemas.frames import frames_of
from runfold.testing import HttpError, Reply, Stall, ToolCall, WebSearch, render
from tests.console.test_console import MARKUP, button, confirm, go, link, record
from tests.console.test_two_operators import refusal
from tests.events import finished
from tests.replay.logs import append, as_the_release_stored_them, forget_first
from tests.sdks import Sdks

WHERE = "() => [scrollY, String(getSelection()), document.activeElement.name, document.activeElement.selectionStart]"
EXPECTED_FAILURES = re.compile("status of (404|503)|ERR_FAILED")


def address(run_id, **values):
    return "run?" + urlencode({"id": run_id, **values})


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def turns(page, role=""):
    return region(page, "Conversation").locator(f".turn{role and '.'}{role}")


def moment(page, text):
    return page.locator(".moment", has=page.locator("summary b", has_text=text))


def demo_run(site, ending):
    return next(run.run_id for run in site.ledger.runs() if run.run_id.endswith(ending))


def chat(site, messages, reply, **options):
    site.provider.script(reply)
    client = Sdks(site.ledger, site.provider.url).openai.with_options(max_retries=0)
    return client.chat.completions.create(model="gpt-5", messages=messages, **options)


def said(role, content):
    return {"role": role, "content": content}


def png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head, pixels = struct.pack(">IIBBBBB", 3, 1, 8, 0, 0, 0, 0), zlib.compress(b"\0\0\x80\xff")
    image = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(image).decode()


def dollars_in(tile):
    return [float(each) for each in re.findall(r"\$([\d.]+)", tile.inner_text())]


def forgive(page):
    page.errors[:] = [each for each in page.errors if not EXPECTED_FAILURES.search(each)]


def test_a_bad_answer_is_traced_to_its_tool_and_its_session(embedded, browse):
    run_id = demo_run(embedded, "chat-2")
    page = browse(embedded.url, address(run_id))

    roles = ["Instructions", "User", "Assistant", "User", "Assistant", "Assistant"]
    expect(turns(page).get_by_role("heading")).to_have_text(roles)
    expect(turns(page).last).to_contain_text("your new boots arrive tomorrow")
    turns(page).last.get_by_text("Reasoning").click()
    expect(turns(page).last).to_contain_text("Tracking failed")
    expect(page.get_by_role("group", name="Tool track_parcel")).to_contain_text(
        re.compile('Failed.*"2054".*did not answer')
    )
    expect(region(page, "Scores")).to_contain_text(re.compile("helpfulNoby u-42.*They did not come."))

    tool = moment(page, "track_parcel")
    expect(tool).to_contain_text("The carrier's tracking service did not answer")
    tool.get_by_text("Traceback").click()
    expect(tool.locator(".failure pre")).to_contain_text("in track_parcel")
    assert [moment(page, name).get_attribute("aria-level") for name in ("retrieve", "rank")] == ["1", "2"]
    moment(page, "retrieve").locator("summary").click()
    expect(moment(page, "retrieve")).to_contain_text(re.compile("Input.*I sent them back.*Output.*Unworn boots", re.S))
    expect(page.get_by_role("main")).not_to_contain_text(re.compile("Waiting for tool|1 of 2 calls"))

    link(turns(page).last, "Raw request").click()
    expect(region(page, "Event").locator("pre")).to_contain_text("function_call_output")
    button(page, "Go to the failure").click()
    expect(region(page, "Event")).to_contain_text(re.compile("Tool closed.*in track_parcel", re.S))
    page.go_back()
    expect(tool.locator(".failure pre")).to_be_visible()

    assert link(page, "user u-42").get_attribute("href") == "runs?user=u-42&tenant=demo-acme"
    link(page, re.compile("^session")).click()
    expect(turns(page).get_by_role("heading")).to_have_text(roles)  # The second run's history is not shown again.
    expect(page.get_by_role("list", name="Runs").get_by_role("link")).to_have_text([run_id[:-1] + "1", run_id])
    total = sum(run.cost_usd for run in embedded.ledger.runs(session=run_id[:-2]))
    assert dollars_in(page.locator(".tiles dd").first) == pytest.approx([total], rel=0.01)


def test_edits_files_and_absent_content_are_shown_as_such(embedded, browse):
    rules = said("system", "Be brief. " * 100 + "Never guess.")
    outside = f"{embedded.provider.url}/outside.png"
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in (png(), outside)]
    history = [rules, said("user", [{"type": "text", "text": "Which is it?"}, *pictures]), said("assistant", "Grey.")]
    with embedded.ledger.run("w", run_id="edited"):
        chat(embedded, history[:2], Reply("Grey."))
        chat(embedded, [*history, said("user", "In French?")], Reply("Gris."))
        chat(embedded, [*history, said("user", "In Dutch?")], Reply("Grijs."))
        chat(
            embedded,
            [rules, said("user", "So far: it is grey."), said("assistant", "Grijs."), said("user", "Thanks.")],
            Reply("Bye."),
        )
    with embedded.ledger.run("w", run_id="bare", capture="metadata"):
        chat(embedded, history[:2], Reply("Grey."))
    embedded.ledger.wait("bare")
    page = browse(embedded.url, address("edited"))

    expect(turns(page).last).to_contain_text("Bye.")
    expect(page.get_by_role("note").locator("b")).to_have_text(["Edited", "Compacted"])
    expect(turns(page, "system")).not_to_contain_text("Never guess.")
    button(page, "Show all 1,012 characters").click()
    expect(turns(page, "system")).to_contain_text("Never guess.")
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 3)
    expect(link(page, outside)).to_be_visible()  # The fixture would notice a request for it.

    go(page, address("bare"))
    expect(page.get_by_role("note").first).to_contain_text("metadata")


def test_model_text_and_any_run_id_stay_text(embedded, browse):
    run_id, text = f"../a//b?c=%2F#☃ {MARKUP}", f"{MARKUP} javascript:alert(1) (see https://example.com/a?b=c)."
    search = WebSearch(MARKUP, url="javascript:document.title=1", title=MARKUP)
    reply = Reply(text, search=search, tool_calls=[ToolCall("pay", {"to": 2**53 + 1})], model="unheard-of")
    record(embedded.ledger, run_id, reply, labels={MARKUP: MARKUP})
    page = browse(embedded.url, address(run_id))

    expect(page.get_by_role("heading", level=1)).to_have_text(run_id)
    expect(turns(page).locator(".said")).to_have_text(text)
    expect(turns(page).locator(".citation")).to_contain_text("javascript:")
    expect(turns(page).locator(".body a")).to_have_text(["https://example.com/a?b=c"])
    expect(page.get_by_role("group", name="Tool pay")).to_contain_text(str(2**53 + 1))
    expect(page.locator(".tiles dd").first).to_contain_text("unpriced")
    page.get_by_text("Give a score").click()
    page.get_by_label("Comment").fill(MARKUP)
    button(page, "Thumbs up").click()
    expect(region(page, "Scores").locator(".said")).to_have_text(MARKUP)
    assert page.locator("#injected, main img").count() == 0
    link(page, re.compile("^Replay$")).click()
    page.get_by_role("button", name="text delta").click()
    expect(region(page, "Event").locator("pre").first).to_contain_text("<img src=x")
    assert page.locator("#injected, main img").count() == 0

    record(embedded.ledger, "refused", Reply(refusal="Run `rm -rf` first."))
    go(page, address("refused"))
    expect(region(page, "Why it has this state")).to_contain_text("Run `rm -rf` first.")
    go(page, address(embedded.ledger.runs(workflow="demo-research")[0].run_id))
    expect(link(page, "Carrier service alerts")).to_have_attribute("href", "https://example.com/carrier")


def test_plain_words_for_a_repeat_an_allowed_event_and_a_parent(embedded, browse):
    ledger = embedded.ledger
    with ledger.run("w", run_id="parent"):
        chat(embedded, [said("user", "Plan.")], Reply("Ask another."))
        with ledger.run("w", run_id="child"), ledger.run("w", run_id="grandchild"):
            chat(embedded, [said("user", "Do.")], Reply("Done."))
    with Ledger(dir=ledger.settings.dir, allow=frozenset({"not_invented_yet"})) as allowing:
        record(allowing, "allowed", Reply("Hi.", unknown="event"), consequential=True)
    page = browse(embedded.url, address(demo_run(embedded, "-refund")), clock=True)

    expect(page.get_by_role("group", name="Tool refund").locator(".badge")).to_have_text(
        ["Succeeded", "Repeat, not sent"]
    )
    expect(moment(page, "refund").locator(".badge")).to_have_text(
        ["Asked for approval", "Succeeded", "Repeat, not sent"]
    )
    expect(page.get_by_text("Receipt: succeeded")).to_have_count(1)
    expect(region(page, "Why it has this state")).to_contain_text("3 of 3 calls completed")
    expect(page.get_by_role("main")).not_to_contain_text("Waiting for")

    go(page, address("allowed"))
    expect(moment(page, "Unknown event").locator(".badge")).to_have_text("Allowed")

    go(page, address("parent"))
    own, below = ledger.wait("parent").cost_usd, ledger.wait("grandchild").cost_usd
    expect(tile := page.locator(".tiles dd").nth(1)).to_contain_text("in 2 runs below it")
    assert dollars_in(tile) == pytest.approx([own + below, below], rel=0.01)
    link(page, "child child").click()
    expect(region(page, "Conversation")).to_contain_text("This run called no model")
    expect(link(page, "parent parent")).to_have_attribute("href", "run?id=parent")


def test_a_score_leaves_the_state_and_a_verdict_changes_it(embedded, browse):
    record(embedded.ledger, "scored", Reply("Cut", cut=True), tenant="north")
    page = browse(embedded.url, address("scored"))
    page.get_by_text("Give a score").click()
    scores = region(page, "Scores").get_by_role("listitem")

    for number, (kind, value) in enumerate([("number", "4.5"), ("category", "tone")], 1):
        page.get_by_label("Kind").select_option(kind)
        page.get_by_label("Value").fill(value)
        page.keyboard.press("Enter")
        expect(scores).to_have_count(number)
    page.get_by_label("Kind").select_option("boolean")
    page.get_by_label("Name", exact=True).press("Enter")  # That chooses no thumb.
    page.get_by_label("Comment").fill("Wrong order.")
    page.route("**/scores", lambda route: route.abort(), times=1)
    button(page, "Thumbs down").click()
    expect(region(page, "Scores").get_by_role("alert")).to_contain_text("does not answer")
    button(page, "Thumbs down").click()
    expect(scores).to_contain_text(["rating4.5by local", "issuetoneby local", "helpfulNoby local"])
    button(page, "Thumbs up").click()
    expect(scores.last).to_contain_text("helpfulYesby local")
    view = embedded.ledger.wait("scored")
    assert [(each.value, each.comment) for each in view.scores] == [
        (4.5, None),
        ("tone", None),
        (True, "Wrong order."),
    ]
    assert view.state == "incomplete"

    why = region(page, "Why it has this state")
    why.get_by_text("more steps").click()
    button(why, "Accept").click()
    expect(page.get_by_role("dialog")).to_contain_text("RunscoredTenantnorth")
    embedded.ledger.verdict("scored", "rejected", "Harmful.", actor="bob")
    expect(region(page, "Verdict")).to_contain_text("Rejected · Harmful.by bob")
    expect(refusal(page, "Accept", "Looks fine.")).to_contain_text("bob rejected the run at")
    assert "409" in page.errors.pop()
    button(page, "Cancel").click()
    button(region(page, "Verdict"), "Accept").click()
    confirm(page, "Accept", "It said enough.")
    expect(region(page, "Verdict")).to_contain_text("Accepted · It said enough.")
    expect(page.locator("main header .badge").first).to_have_text("Completed")
    expect(page.get_by_text("The verdict made up for 1 call")).to_be_visible()

    for number in range(2):
        with embedded.ledger.run("w", run_id=f"alone-{number}", session="no history"):
            chat(embedded, [said("user", f"Question {number}.")], Reply(f"Answer {number}."))
        embedded.ledger.wait(f"alone-{number}")
    page.goto(page.url.partition("run?")[0] + "session?id=no+history")
    expect(region(page, "Conversation")).to_contain_text("Answer 1.")
    expect(region(page, "Conversation")).not_to_contain_text("Side conversation")
    forgive(page)


def test_a_reply_grows_and_leaves_the_reader_in_place(site, browse):
    ledger, stall = site.ledger, Stall()
    reply = Reply(["Your order ", "ships ", "today."], stall=stall, after=1)
    with ledger.run("w", run_id="live"):
        with ledger.span("retrieve", input="boots"):
            chat(site, [said("user", "Hello.\n" * 25)], Reply("Hi."))
        ledger.wait("live")
        page = browse(site.url, address("live"), clock=True)
        expect(turns(page)).to_have_count(2)
        moment(page, "retrieve").locator("summary").click()
        page.get_by_text("Give a score").click()

        with site.held_back():
            button(page, "Thumbs up").click()
            expect(region(page, "Scores").get_by_role("listitem")).to_contain_text(
                "not yet processed" if site.worker else "by local"
            )
            history = [said("user", "Hello.\n" * 25), said("assistant", "Hi."), said("user", "When?")]
            chunks = chat(site, history, reply, stream=True)
            next(chunk for chunk in chunks if chunk.choices[0].delta.content)
            growing = turns(page, "assistant").nth(1)
            expect(growing).to_contain_text(re.compile("In progress.*Your order $"))
            growing.locator(".said span").evaluate(
                "span => getSelection().setBaseAndExtent(span.firstChild, 5, span.firstChild, 10)"
            )
            page.evaluate("scrollTo(0, 200)")
            before = page.evaluate(WHERE)
            assert before[:2] == [200, "order"]
            stall.release()
            list(chunks)
            expect(growing.locator(".said")).to_have_text("Your order ships today.")
            assert page.evaluate(WHERE) == before

        ledger.wait("live")
        page.clock.run_for(2000)
        expect(turns(page).locator(".said")).to_contain_text(["Hello.", "Hi.", "When?", "Your order ships today."])
        expect(growing).not_to_contain_text("In progress")
        assert page.evaluate("String(getSelection())") == "order"
        page.get_by_label("Comment").fill("So far so good")
        page.keyboard.press("ArrowLeft")
        before = page.evaluate(WHERE)

    ledger.wait("live")
    page.clock.run_for(2000)
    expect(page.locator("main header .badge").first).to_have_text("Completed")
    expect(region(page, "Scores").get_by_role("listitem")).to_contain_text(["helpfulYesby local"])
    expect(turns(page)).to_have_count(4)
    expect(moment(page, "retrieve").locator("pre")).to_have_text("boots")
    assert page.evaluate(WHERE) == before
    assert before[2:] == ["comment", 13]


def test_a_long_run_is_followed_without_its_past(embedded, browse):
    stall = Stall()
    with embedded.ledger.run("w", run_id="busy") as run:
        for _ in range(11):
            run.ingest(render(Reply("Before."), Api.OPENAI_RESPONSES), api=Api.OPENAI_RESPONSES)
        embedded.ledger.wait("busy")
        page = browse(embedded.url, "api")
        with page.expect_response("**/stream?from_start=false"):
            go(page, address("busy"))
        expect(turns(page).last).to_contain_text("Before.")
        page.route("**/api/conversation?*", lambda route: None)  # Only the stream can bring the next reply.
        chunks = chat(embedded, [said("user", "Now?")], Reply(["Now ", "then."], stall=stall, after=1), stream=True)
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
        expect(turns(page).last).to_contain_text("Now ")
        stall.release()
        list(chunks)


def test_a_long_conversation_is_paged_and_recovers_from_a_failed_request(embedded, browse):
    history = [said(("user", "assistant")[number % 2], f"Turn {number}.") for number in range(321)]
    with embedded.ledger.run("w", run_id="long-chat"):
        chat(embedded, history, Reply("The end."))
    embedded.ledger.wait("long-chat")
    page = browse(embedded.url, "api", clock=True)
    page.route("**/api/conversation?*", lambda route: route.fulfill(status=503), times=1)
    go(page, address("long-chat"))

    expect(region(page, "Conversation").get_by_role("alert")).to_contain_text("status 503")
    page.clock.run_for(2000)
    expect(turns(page)).to_have_count(100)
    button(page, "Show more").click()
    expect(turns(page)).to_have_count(200)
    button(page, "Show all").click()
    expect(turns(page).locator(".said")).to_have_text([each["content"] for each in history] + ["The end."])
    forgive(page)


def test_replay_opens_at_the_failure_and_shows_the_run_as_it_stood(embedded, browse):
    run_id = demo_run(embedded, "-unknown")
    kinds = [frame.kind for each in embedded.ledger._runtime.events(run_id) for frame in frames_of(each)]
    page = browse(embedded.url, address(run_id))
    event, timeline = region(page, "Event"), page.get_by_role("list", name="Timeline")

    link(page, re.compile("^Replay$")).click()
    expect(page).to_have_url(address(run_id, step=kinds.index("unknown")))
    expect(timeline).to_contain_text("Unknown event")
    page.get_by_role("slider").press("ArrowLeft")
    expect(event.locator(".badge")).to_have_text("In progress")
    expect(timeline).not_to_contain_text("Unknown")
    expect(timeline).to_contain_text("Refunding order 1042.")
    page.reload()
    button(page, "Next step").click()
    expect(event.locator("pre").first).to_contain_text("event: not_invented_yet")

    # The run is in progress until its entry leaves, so the state alone would name that step.
    go(page, address(demo_run(embedded, "-cut")))
    page.set_viewport_size({"width": 375, "height": 667})
    link(page, "Replay it from the failure").click()
    expect(event.get_by_role("heading", level=2)).to_have_text("Call closed")
    expect(event.get_by_role("heading", level=2)).to_be_in_viewport()
    with embedded.ledger.run("w", run_id="retried"):
        with contextlib.suppress(openai.RateLimitError):
            chat(embedded, [said("user", "Hi.")], HttpError(429, "Slow down."))
        chat(embedded, [said("user", "Hi.")], Reply("Hello."))
    assert embedded.ledger.wait("retried").state == "completed"
    go(page, address("retried", step=0))
    button(page, "Go to the failure").click()
    expect(event).to_contain_text("Slow down.")


def test_replay_pages_and_never_shows_a_frame_under_another_number(embedded, browse, monkeypatch):
    record(embedded.ledger, "long", Reply([f"word{number} " for number in range(260)]))
    texts = [frame.text for each in embedded.ledger._runtime.events("long") for frame in frames_of(each)]
    monkeypatch.setattr(steps, "PAGE_BYTES", 5000)  # Pages end early.
    page, held = browse(embedded.url, address("long", step=99999), clock=True), []
    event, slider = region(page, "Event"), page.get_by_role("slider")
    expect(event).to_contain_text("Entry closed")

    page.route("**/api/steps?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/steps?*"):
        slider.press("Home")
    expect(page.get_by_text(f"Step 0 of {len(texts) - 1}")).to_be_visible()
    expect(event).to_have_text("")
    page.clock.run_for(4000)
    expect(event).to_contain_text("The server is slow to answer")
    slider.fill("150")
    expect(event.locator(".said")).to_have_text(texts[150])
    held[0].continue_()
    button(page, "Earlier steps").click()
    expect(event.locator(".said")).to_have_text(texts[149])

    page.route("**/api/steps?*", lambda route: route.abort(), times=1)
    button(page, "Later steps").click()
    expect(event.get_by_role("alert")).to_contain_text("does not answer")
    page.clock.run_for(2000)
    expect(event.locator(".said")).to_have_text(texts[index := int(slider.input_value())])
    expect(page.get_by_role("heading", name=f"The run after step {index}")).to_be_visible()
    assert index > 150
    forgive(page)


def test_steps_without_a_record_or_a_state_say_so(console, ledger):
    end = ledger._runtime.backend.log.end()
    append(ledger, finished().events)
    forget_first(ledger, end + 4)
    as_the_release_stored_them(ledger)
    page = console("run?id=r-1&step=0")
    expect(region(page, "Event")).to_contain_text("no longer kept")
    page.get_by_role("slider").fill("4")
    expect(region(page, "Event")).to_contain_text("Run after itnot known")
    expect(page.get_by_text("The log no longer holds 4 of")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("have left the log")
    forgive(page)


def test_all_of_it_fits_a_phone(embedded, browse):
    run_id, wide = demo_run(embedded, "chat-2"), "w" * 200
    with embedded.ledger.run("w", run_id=wide, session=wide, user=wide), embedded.ledger.span(wide, input=wide):
        chat(embedded, [said("user", wide)], Reply(wide, tool_calls=[ToolCall(wide[:60], {wide: wide})]))
    embedded.ledger.wait(wide)
    page = browse(embedded.url, "api", color_scheme="dark", viewport={"width": 360, "height": 800})
    for each, text in {
        address(run_id): "arrive tomorrow",
        address(wide): "Arguments",
        address(run_id, at="failure"): "The run after step",
        f"session?id={wide}": "Arguments",
    }.items():
        go(page, each)
        expect(page.get_by_role("main")).to_contain_text(text)
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        expect(page.locator("details[open] > summary:only-child")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, each
