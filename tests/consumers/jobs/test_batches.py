"""Batches, made with the official SDKs and read by the application or by a follower."""

import collections
import io
import sqlite3

import pytest
import sqlalchemy as sa

from runfold import Ledger
from runfold.consumers.jobs import following, hint
from runfold.consumers.jobs.job import status_of
from runfold.consumers.jobs.poller import PollIntervals
from runfold.handlers.causes import pending_in
from runfold.ops import runs
from runfold.producers.recording.batches import results
from runfold.testing import Batch, Embeddings, HttpError, Raw, Reply, Stop, ToolCall, Usage
from runfold.upstreams import Upstreams
from tests.consumers.jobs.jobs import FOLLOWER_KEY, QUICK, variables
from tests.log.kafka.support import eventually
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


def test_an_unknown_item_fails_closed_in_a_consequential_run(provider, clean_environment):
    with Ledger(allow=["/v1/batches"]) as ledger:
        sdks, items = Sdks(ledger, provider.url), {"a": Reply("Hm.", unknown="item")}
        provider.script(Batch(items))
        with ledger.run("nightly", run_id="r", consequential=True):
            read(sdks, "openai", create(sdks, "openai", "a", "/v1/responses"))
        assert state(ledger) == ("incomplete", "items_failed")
        assert [state(ledger, each) for each in ledger.wait("r").child_run_ids] == [("failed", "unknown_event")]
