"""Batches, made with the official SDKs and read by the application or by a follower."""

import collections
import contextlib
import io
import itertools
import sqlite3

import openai
import pytest
import sqlalchemy as sa

from runfold import Ledger, LogError, UnknownEventError
from runfold.consumers.jobs import following, hint, poller
from runfold.consumers.jobs.job import status_of
from runfold.consumers.jobs.leases import Leases
from runfold.consumers.jobs.poller import PollIntervals
from runfold.consumers.notifications import notifier
from runfold.handlers.causes import is_ended_for_good, pending_in
from runfold.ops import runs
from runfold.producers.recording.batches import results
from runfold.producers.tap.playback import PlaybackError
from runfold.projections.store import job_tables
from runfold.projections.store.spend import NANO, run_scope
from runfold.replay.playback import Playback
from runfold.replay.playback.recording import recording_of
from runfold.testing import Batch, Embeddings, HttpError, Raw, Reply, Stall, Stop, ToolCall, Usage
from runfold.upstreams import Upstreams
from tests.consumers.jobs.jobs import FOLLOWER_KEY, QUICK, variables
from tests.consumers.notifications.support import Inbox
from tests.log.kafka.support import Worker, changed, eventually, python, settings_for
from tests.producers.webhooks.sending import SECRET, body_of, post
from tests.sdks import Sdks, logged, stored_bytes
from tests.server.serving import serving, through

FORMS = ["openai", "anthropic", "gemini_inline", "gemini_file"]
MODELS = {"openai": "gpt-5", "anthropic": "claude-sonnet-4-5", "gemini": "gemini-2.5-flash"}


def good(form="openai", text="Fine."):
    return Reply(text, usage=Usage(1000, 100), model=MODELS[form.partition("_")[0]])


def create(sdks, form, ids, endpoint="/v1/chat/completions"):
    if form == "openai":
        file = sdks.openai.files.create(file=b"{}", purpose="batch")
        return sdks.openai.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h").id
    if form == "anthropic":
        params = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
        return sdks.anthropic.messages.batches.create(requests=[{"custom_id": i, "params": params} for i in ids]).id
    source = [{"contents": "hi", "metadata": {"key": each}} for each in ids]
    if form == "gemini_file":
        source = sdks.gemini.files.upload(file=io.BytesIO(b"{}"), config={"mime_type": "application/jsonl"}).name
    return sdks.gemini.batches.create(model="m", src=source).name


def read(sdks, form, batch_id):
    if form == "openai":
        batch = sdks.openai.batches.retrieve(batch_id)
        for file_id in filter(None, [batch.output_file_id, batch.error_file_id]):
            sdks.openai.files.content(file_id)
    elif form == "anthropic":
        list(sdks.anthropic.messages.batches.results(batch_id))
    elif file_name := sdks.gemini.batches.get(name=batch_id).dest.file_name:
        sdks.gemini.files.download(file=file_name)


def start(sdks, provider, form, items, run_id="r", options=None, **scripted):
    provider.script(Batch(items, **scripted))
    with sdks.ledger.run("nightly", run_id=run_id, **options or {}):
        return create(sdks, form, list(dict(items)))


def upstreams(provider):
    return Upstreams.from_environment(variables(provider) | {"RUNFOLD_ANTHROPIC_API_KEY": FOLLOWER_KEY})


def state(ledger, run_id="r"):
    view = ledger.wait(run_id)
    return view.state, view.reason


def follow(ledger, provider, run_id="r"):
    with following(ledger._runtime, upstreams(provider), QUICK):
        eventually(lambda: ledger.wait(run_id).calls[-1].ended_at)


def items_of(ledger, run_id="r"):
    return [call for child in ledger.wait(run_id).child_run_ids for call in ledger.wait(child).calls]


def sql(ledger, query):
    ledger._runtime.refresh()
    with ledger._runtime.database.transaction() as connection:
        return [tuple(row) for row in connection.execute(sa.text(query))]


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(results, "ITEMS_PER_RUN", 3)


@pytest.mark.parametrize("form", FORMS)
def test_each_item_is_billed_once_at_the_batch_price_whoever_reads_it(ledger, provider, sdks, form):
    items = {f"i{n}": good(form, f"Answer {n}") for n in range(7)}
    batch_id = start(sdks, provider, form, items, options={"tenant": "acme"})
    assert state(ledger) == ("in_progress", "background")
    stale = status_of(ledger._runtime.database, "r")
    follow(ledger, provider)
    assert state(ledger) == ("completed", None)
    assert [str(each.cause.kind) for each in pending_in(status_of(ledger._runtime.database, "r").evidence, ())] == [
        "job_ended"
    ]

    read(sdks, form, batch_id)
    with pytest.MonkeyPatch.context() as patch:  # A second follower, whose projections lag, reads it all again.
        patch.setattr(runs, "_cancellable", lambda *_: stale)
        runs.cancel(ledger._runtime, "r", actor="ann", upstreams=upstreams(provider))

    assert state(ledger) == ("completed", None)
    assert sorted((call.custom_id, call.text) for call in items_of(ledger)) == [
        (f"i{n}", f"Answer {n}") for n in range(7)
    ]
    each = {"openai": 0.001125, "anthropic": 0.00225}.get(form, 0.000275)
    assert sql(ledger, "SELECT sum(cost_usd), sum(input_tokens), sum(unpriced_calls) FROM runfold_runs") == [
        (pytest.approx(7 * each), 7000, 0)
    ]
    assert not ledger.conversation("r")
    assert sql(ledger, "SELECT count(custom_id), min(tenant) FROM runfold_calls") == [(7, "acme")]
    assert {ledger.wait(child).state for child in ledger.wait("r").child_run_ids} == {"completed"}


@pytest.mark.parametrize("form", FORMS)
def test_the_applications_own_reading_decides_every_ending(ledger, provider, sdks, form):
    ok, failed, missing = good(form), ("incomplete", "items_failed"), ("incomplete", "items_missing")
    cases = [
        ([("b", ok)], {}, ("completed", None)),
        ([("b", HttpError(400))], {}, failed),
        ([("b", Reply("Cut", stop=Stop.TOKEN_LIMIT))], {}, failed),
        ([("b", Reply(refusal="No."))], {}, failed),
        ([("b", Reply(tool_calls=[ToolCall("look")]))], {}, ("waiting_for_tool", "tool_requested")),
        ([("b", "missing")], {}, missing),
        ([("b", ok), ("b", ok)], {}, missing),
        ([("b", "expired")], {"ending": "expired"}, ("incomplete", "provider_limit")),
        ([("b", "cancelled")], {"ending": "cancelled"}, ("cancelled", "provider_cancelled")),
    ]
    for number, (items, scripted, expected) in enumerate(cases):
        read(sdks, form, start(sdks, provider, form, [("a", ok), *items], f"r{number}", **scripted))
        assert state(ledger, f"r{number}") == expected, items
        states = collections.Counter(call.state for call in items_of(ledger, f"r{number}") if call.custom_id == "a")
        assert states == {"completed": 1}


@pytest.mark.parametrize("form", ["openai", "anthropic", "gemini_file"])
def test_a_cut_download_ends_nothing_and_is_fetched_again(ledger, provider, sdks, form):
    faults = [
        lambda body: Raw(body[:-20]),
        lambda body: Raw(body[: body.index(b"\n") + 1], drop=True),
        lambda _: Raw(b"", 500),
    ]

    def download(body):
        assert state(ledger) == ("in_progress", "background")
        return faults.pop()(body) if faults else Raw(b"".join(reversed(body.splitlines(True))), gzip=True)

    start(sdks, provider, form, dict.fromkeys("abcd", good(form)), download=download)
    follow(ledger, provider)
    assert (faults, state(ledger), len(items_of(ledger))) == ([], ("completed", None), 4)


def test_a_reader_that_dies_among_the_items_leaves_the_batch_to_the_next(ledger, provider, sdks, monkeypatch):
    batch_id = start(sdks, provider, "openai", {f"i{n}": good() for n in range(12)})
    drafts_of, left = results.drafts_of, iter(range(7))

    def dying(*arguments):
        if next(left, None) is None:
            raise sqlite3.OperationalError("disk full")
        return drafts_of(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(results, "drafts_of", dying)
        read(sdks, "openai", batch_id)
    assert state(ledger) == ("in_progress", "background")
    assert sql(ledger, "SELECT count(custom_id) FROM runfold_calls") == [(7,)]
    follow(ledger, provider)
    assert sql(ledger, "SELECT count(custom_id), sum(input_tokens) FROM runfold_calls") == [(12, 12000)]
    assert sql(ledger, "SELECT DISTINCT state FROM runfold_runs") == [("completed",)]


@pytest.mark.parametrize("form", FORMS)
def test_a_later_batch_of_exactly_the_failed_items_makes_up_for_them(ledger, provider, sdks, form):
    ok, bad = good(form), HttpError(500)
    for items, expected in [
        ({"a": ok, "b": bad, "c": bad}, "incomplete"),
        ({"b": ok}, "incomplete"),
        ({"c": bad, "b": ok}, "incomplete"),
        ({"c": ok}, "completed"),
    ]:
        read(sdks, form, start(sdks, provider, form, items))
        assert state(ledger)[0] == expected, items


def test_another_batch_that_reuses_the_ids_makes_up_for_nothing(ledger, provider, sdks):
    for item in (HttpError(500), good()):
        read(sdks, "openai", start(sdks, provider, "openai", dict.fromkeys("ab", item)))
    assert state(ledger) == ("incomplete", "items_failed")


def test_results_for_other_ids_than_were_sent_do_not_complete(ledger, provider, sdks):
    provider.script(Batch({"a": good(), "z": good()}))
    with ledger.run("nightly", run_id="r"):
        read(sdks, "anthropic", create(sdks, "anthropic", "ab"))
    assert state(ledger) == ("incomplete", "items_missing")


def test_embeddings_are_items_too(ledger, provider, sdks):
    provider.script(Batch({"a": Embeddings(tokens=7), "b": Embeddings(tokens=5)}))
    read(sdks, "openai", create(sdks, "openai", "ab", "/v1/embeddings"))
    assert sql(ledger, "SELECT DISTINCT state FROM runfold_runs") == [("completed",)]
    assert sql(ledger, "SELECT sum(input_tokens) FROM runfold_usage WHERE service_tier = 'batch'") == [(12,)]


def test_a_refused_batch_fails_and_costs_nothing(ledger, provider, sdks):
    provider.script(HttpError(400, "Too many."))
    with ledger.run("nightly", run_id="r"), pytest.raises(Exception, match="Too many"):
        create(sdks, "anthropic", "a")
    [call] = ledger.wait("r").calls
    assert (state(ledger), call.error.message, call.cost.note) == (("failed", "http_error"), "Too many.", "rejected")


@pytest.mark.anyio
async def test_an_async_client_counts_too(ledger, provider, sdks):
    provider.script(Batch({"a": good()}))
    batches = sdks.async_anthropic.messages.batches
    with ledger.run("nightly", run_id="r"):
        batch = await batches.create(requests=[{"custom_id": "a", "params": {"model": "m"}}])
        assert [each.custom_id async for each in await batches.results(batch.id)] == ["a"]
    assert state(ledger) == ("completed", None)


@pytest.mark.parametrize("form", ["openai", "anthropic", "gemini_inline"])
def test_cancel_reaches_the_provider(ledger, provider, sdks, form):
    start(sdks, provider, form, {"a": good(form)}, held=True)
    cancellation = runs.cancel(ledger._runtime, "r", actor="ann", upstreams=upstreams(provider))
    assert [report.state for report in cancellation.jobs] == ["cancelled"]
    assert state(ledger) == ("cancelled", "owner_cancelled")


def test_a_hint_has_the_batch_fetched_at_once(provider, clean_environment):
    with Ledger() as ledger:
        batch_id = start(Sdks(ledger, provider.url), provider, "openai", {"a": good()})
        ledger.wait("r")
        hint(ledger._runtime.database, "openai", batch_id)
        with following(ledger._runtime, upstreams(provider), PollIntervals(tick=0.02, first_pause=3600)):
            eventually(lambda: state(ledger) == ("completed", None))


def test_items_keep_only_what_the_batchs_run_allows(provider, clean_environment):
    items = {"a": good(text="Ann's secret")}
    with Ledger(redact=lambda text: text.replace("secret", "[gone]")) as ledger:
        sdks = Sdks(ledger, provider.url)
        read(sdks, "openai", start(sdks, provider, "openai", items, "hooked"))
        read(sdks, "openai", start(sdks, provider, "openai", items, "bare", {"capture": "metadata"}))
        batch_id = start(sdks, provider, "openai", items, "unhooked")
    with Ledger() as ledger:  # Another process, which lacks the hook.
        read(Sdks(ledger, provider.url), "openai", batch_id)
        for run_id, text in {"hooked": "Ann's [gone]", "bare": "", "unhooked": ""}.items():
            assert (state(ledger, run_id)[0], [call.text for call in items_of(ledger, run_id)]) == ("completed", [text])
            events = [event for child in ledger.wait(run_id).child_run_ids for event in ledger._runtime.events(child)]
            assert events
            assert not [event for event in events if b"secret" in (event.raw or b"")]


def test_the_gateway_records_a_batch_and_a_download_that_names_no_run(ledger, provider):
    with serving(ledger, provider.url) as url:
        for form in FORMS:
            provider.script(Batch({"a": good(form), "b": good(form)}))
            batch_id = create(through(url, run=form, tenant="acme"), form, "ab")
            assert state(ledger, form) == ("in_progress", "background")
            if form == "anthropic":  # Its SDK goes to results_url, past the gateway.
                follow(ledger, provider, form)
            else:
                read(through(url), form, batch_id)
            assert (state(ledger, form), len(items_of(ledger, form))) == (("completed", None), 2)
    assert sql(ledger, "SELECT DISTINCT tenant FROM runfold_runs") == [("acme",)]


def test_forgetting_the_run_takes_its_items_and_a_later_download_brings_none_back(ledger, provider, sdks):
    items = {"a": good(text="Ann's secret")}
    read(sdks, "openai", first := start(sdks, provider, "openai", items, "read", {"user": "ann"}))
    second = start(sdks, provider, "openai", items, "unread", {"user": "ann"})
    assert b"Ann's secret" in b"".join(event.raw or b"" for event in logged(ledger))
    ledger.forget(user="ann", no_tenant=True, actor="dpo", reason="Asked.")
    for batch_id in (first, second):
        read(sdks, "openai", batch_id)
    assert sql(ledger, "SELECT run_id FROM runfold_runs") == []
    assert b"Ann's secret" not in stored_bytes(ledger)


@pytest.fixture
def files_allowed(monkeypatch):
    monkeypatch.setenv("RUNFOLD_ALLOW", "/v1/batches,/v1/models/m:batchGenerateContent")


@pytest.mark.parametrize("form", ["openai", "gemini_file"])
def test_a_consequential_run_refuses_a_batch_whose_requests_it_cannot_see(ledger, provider, sdks, form):
    provider.script(Batch({"a": good(form)}))
    with ledger.run("nightly", run_id="r", consequential=True), pytest.raises(UnknownEventError):
        create(sdks, form, "a")
    assert [each.path for each in provider.requests if "batch" in each.path.lower()] == []


@pytest.mark.parametrize("form", FORMS)
def test_a_consequential_run_creates_and_reads_a_batch(files_allowed, ledger, provider, sdks, form):
    provider.script(Batch({"a": good(form), "b": good(form, "Long. " * 20_000)}))
    with ledger.run("nightly", run_id="r", consequential=True):
        read(sdks, form, create(sdks, form, "ab"))
    assert (state(ledger), len(items_of(ledger))) == (("completed", None), 2)


@pytest.mark.parametrize("form", FORMS)
def test_an_unknown_item_stops_a_consequential_run_and_is_withheld(files_allowed, ledger, provider, sdks, form):
    provider.script(Batch({"a": good(form), "b": Reply("Hm.", unknown="item")}))

    def read_first():
        if form == "anthropic":  # Its SDK hands out each line as it comes.
            return next(iter(sdks.anthropic.messages.batches.results(batch_id)))
        return read(sdks, form, batch_id)

    with ledger.run("nightly", run_id="r", consequential=True):
        batch_id = create(sdks, form, "ab", "/v1/responses")
        for _ in range(2):
            with pytest.raises(UnknownEventError):
                read_first()
        with pytest.raises(UnknownEventError):
            sdks.openai.responses.create(model="m", input="hi")
    assert (state(ledger), len(ledger.wait("r").unknown_events)) == (("failed", "unknown_event"), 1)
    read(sdks, form, batch_id)  # An operator still can.
    assert {call.custom_id for call in items_of(ledger)} == {"a", "b"}


@pytest.mark.anyio
async def test_an_unknown_item_that_a_follower_met_stops_the_run_too(ledger, provider, sdks):
    items = {"a": Reply("Hm.", unknown="item")}
    batch_id = start(sdks, provider, "anthropic", items, options={"consequential": True})
    follow(ledger, provider)
    assert state(ledger) == ("failed", "unknown_event")
    assert is_ended_for_good(status_of(ledger._runtime.database, "r"))
    with ledger.run("nightly", run_id="r"), pytest.raises(UnknownEventError):
        await anext(aiter(await sdks.async_anthropic.messages.batches.results(batch_id)))


def test_a_released_run_does_not_complete_on_the_unknown_item_and_an_allowed_type_passes(ledger, provider, sdks):
    items, options = {"a": Reply("Hm.", unknown="item")}, {"consequential": True}
    read(sdks, "anthropic", start(sdks, provider, "anthropic", items, options=options))
    [unknown] = ledger.wait("r").unknown_events
    ledger.quarantine.allow(unknown.type, actor="ann", reason="It is harmless.")
    ledger.quarantine.release(run_id="r", actor="ann", reason="It is harmless.")
    assert state(ledger) == ("incomplete", "items_failed")
    read(sdks, "anthropic", start(sdks, provider, "anthropic", items, "next", options))
    assert state(ledger, "next") == ("completed", None)


def test_a_consequential_run_gets_no_results_that_could_not_be_recorded(
    files_allowed, ledger, provider, sdks, monkeypatch
):
    def full(*_):
        raise OSError("disk full")

    monkeypatch.setattr(results, "drafts_of", full)
    batch_id = start(sdks, provider, "openai", {"a": good()}, options={"consequential": True})
    with ledger.run("nightly", run_id="r"), pytest.raises(LogError, match="disk full"):
        read(sdks, "openai", batch_id)
    assert state(ledger) == ("in_progress", "background")


def test_the_gateway_breaks_off_a_download_that_stops_its_run(files_allowed, ledger, provider):
    provider.script(Batch({"a": Reply("Hm.", unknown="item")}))
    with serving(ledger, provider.url) as url:
        client = through(url, run="r", consequential="true")
        batch_id = create(client, "openai", "a", "/v1/responses")
        with pytest.raises(openai.APIConnectionError):
            read(client, "openai", batch_id)
    assert state(ledger) == ("failed", "unknown_event")


def test_a_consequential_run_refuses_a_batch_that_offers_a_remote_server(ledger, provider, sdks):
    params = {"model": "m", "mcp_servers": [{"type": "url", "name": "shop", "url": "https://shop.example/mcp"}]}
    with ledger.run("nightly", run_id="r", consequential=True), pytest.raises(UnknownEventError):
        sdks.anthropic.messages.batches.create(requests=[{"custom_id": "a", "params": params}])
    assert not provider.requests


@pytest.mark.parametrize("form", ["openai", "gemini_file"])
def test_a_signed_webhook_ends_the_batch(provider, monkeypatch, form):
    name, kind = ("openai", "batch.completed") if form == "openai" else ("gemini", "batch.succeeded")
    monkeypatch.setenv(f"RUNFOLD_{name.upper()}_WEBHOOK_SECRET", SECRET)
    with Ledger() as ledger:
        body = body_of(kind, start(Sdks(ledger, provider.url), provider, form, {"a": good(form)}))
        ledger.wait("r")
        leases = Leases(ledger._runtime.database, upstreams(provider), 60)
        leases.release(*leases.claim(1), None)  # No poll is ever due.
        with following(ledger._runtime, upstreams(provider), QUICK):
            assert post(ledger.webhooks(), body, {}, f"/{name}").status_code == 400
            assert state(ledger) == ("in_progress", "background")
            assert post(ledger.webhooks(), body, path=f"/{name}").status_code == 200
            eventually(lambda: state(ledger) == ("completed", None))
        assert [(each.type, each.known) for each in ledger.wait("r").webhooks] == [(kind, True)]
        assert len(items_of(ledger)) == 1


def test_failed_items_announce_nothing_and_wake_only_the_batchs_handler(provider, monkeypatch):
    monkeypatch.setattr(notifier, "CLOSE_S", 60)  # Closing the ledger sends all that is queued.
    with contextlib.closing(Inbox()) as inbox:
        with Ledger(**inbox.settings, expire_after=0.2) as ledger:
            items = {f"i{n}": HttpError(500) for n in range(9)} | {"t": Reply(tool_calls=[ToolCall("look")])}
            start(Sdks(ledger, provider.url), provider, "openai", items)
            follow(ledger, provider)
            children = ledger.wait("r").child_run_ids
            assert [ledger.wait(each).state for each in children].count("failed") > 1
            statuses = [status_of(ledger._runtime.database, each) for each in ("r", *children)]
            assert [each.run.run_id for each in statuses if pending_in(each.evidence, ())] == ["r"]
            with contextlib.suppress(KeyError), ledger.run("nightly", run_id="later"):
                raise KeyError
            ledger.wait("later")
        assert inbox.heard() == [("run.failed", "later")]


def test_forgetting_the_run_by_its_id_takes_its_items(ledger, provider, sdks):
    read(sdks, "openai", start(sdks, provider, "openai", dict.fromkeys("abcdefg", good(text="Ann's secret"))))
    assert len(items_of(ledger)) == 7
    ledger.forget(run_id="r", actor="dpo", reason="Asked.")
    assert sql(ledger, "SELECT run_id FROM runfold_runs UNION SELECT run_id FROM runfold_calls") == []
    assert b"secret" not in b"".join(event.raw or b"" for event in logged(ledger))
    assert b"Ann's secret" not in stored_bytes(ledger)


def test_a_playback_refuses_the_batch_by_name_and_plays_no_item_as_a_reply(ledger, provider, sdks):
    def ask(client):
        return client.openai.chat.completions.create(model="m", messages=[]).choices[0].message.content

    provider.script(Reply("Direct."), Batch(dict.fromkeys("abcd", good())))
    with ledger.run("nightly", run_id="r"):
        ask(sdks)
        read(sdks, "openai", create(sdks, "openai", "abcd"))
    children = ledger.wait("r").child_run_ids
    assert recording_of(ledger._runtime, "r").run_ids == ["r", *children]
    with Playback(ledger._runtime, "r") as playback, Ledger(replay=playback.url) as again:
        client = Sdks(again, provider.url)
        assert ask(client) == "Direct."
        with pytest.raises(PlaybackError, match="no further request"):
            ask(client)
        with pytest.raises(PlaybackError, match="a batch's requests and files are not kept"):
            client.openai.batches.create(input_file_id="f", endpoint="/v1/responses", completion_window="24h")


FOLLOWER = """
import sys, time
from runfold import Ledger
from runfold.consumers.jobs import following
from runfold.consumers.jobs.poller import PollIntervals
from runfold.upstreams import Upstreams

upstreams = Upstreams.from_environment({"RUNFOLD_OPENAI_URL": sys.argv[1], "RUNFOLD_OPENAI_API_KEY": "key"})
with following(Ledger()._runtime, upstreams, PollIntervals(tick=0.05, lease=1)):
    time.sleep(300)
"""


def test_on_kafka_a_killed_follower_and_two_at_once_count_each_item_once(
    kafka, topic_prefix, postgres_url, tmp_path, provider
):
    settings = settings_for(kafka, topic_prefix, tmp_path, database_url=postgres_url)
    stalls, served = [Stall(), Stall(), Stall()], itertools.count()

    def download(body):
        return Raw([body[: len(body) // 2], stalls[min(next(served), 2)], body[len(body) // 2 :]])

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(Worker(settings, tmp_path)))
        app, *readers = (stack.enter_context(Ledger(changed(settings, dir=settings.dir / n))) for n in "abc")
        items = {f"i{n}": good() for n in range(10)}
        start(Sdks(app, provider.url), provider, "openai", items, options={"spend_cap": 50}, download=download)
        doomed = python(changed(settings, dir=settings.dir / "doomed"), FOLLOWER, provider.url)
        try:
            stalls[0].wait(60)
        finally:
            doomed.kill()
            doomed.communicate()
        stalls[0].release()

        def spent():
            app._runtime.spend.store()
            return app._runtime.spend.totals.spent(run_scope("r")) / NANO

        assert (app.wait("r", 60).state, spent()) == ("in_progress", 10)
        with contextlib.ExitStack() as followers:
            followers.enter_context(pytest.MonkeyPatch.context()).setattr(poller, "_JOBS_AT_ONCE", 1)
            for reader, stall in zip(readers, stalls[1:], strict=True):
                followers.enter_context(following(reader._runtime, upstreams(provider), PollIntervals(0.05, 600)))
                stall.wait(60)
                with app._runtime.database.transaction(writes=True) as connection:  # As if its holder were paused.
                    connection.execute(job_tables.leases.update().values(held_until=0))
            assert (app.wait("r", 60).state, sql(app, "SELECT count(custom_id) FROM runfold_calls")) == (
                "in_progress",
                [(0,)],
            )
            for stall in stalls[1:]:
                stall.release()
            eventually(lambda: app.view("r").calls[0].exchanges >= 4)  # Both downloads are folded.
        assert app.wait("r", 60).state == "completed"
        for reader in readers:
            reader.flush(60)
            reader._runtime.spend.store()
            for child in app.view("r").child_run_ids:
                view = reader.wait(child, 60)
                assert (view.state, view.quarantined) == ("completed", 0)
        totals = (
            "SELECT count(custom_id), count(DISTINCT custom_id), sum(input_tokens), sum(cost_usd) FROM runfold_calls"
        )
        [row] = sql(app, totals)
        assert (*row[:3], float(row[3]), spent()) == (10, 10, 10_000, pytest.approx(0.01125), pytest.approx(0.01125))
