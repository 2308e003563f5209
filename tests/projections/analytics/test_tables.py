"""What the fold writes for analysts, on SQLite and PostgreSQL."""

import random
import re

from runfold import Ledger
from runfold.consumers import judging
from runfold.consumers.rebuild.runner import rebuild
from runfold.projections.analytics import parquet, run_rows
from runfold.projections.store import tables
from runfold.projections.store.analytics_writer import Changes
from runfold.projections.times import to_datetime
from runfold.schemas import Attempt, Closing, Fault, HostedTool, Kind, Outcome, Reply, Request, Usage, Use
from runfold.settings import Settings
from runfold.testing import Reply as Scripted
from runfold.testing import render
from tests.events import START, Story, in_batches, random_story, redelivered
from tests.paths import ROOT
from tests.projections.analytics.stories import PRICES, contents, deliver, spend, used


def eventful(run_id="r-1"):
    """A 429 and its retry with a search, embeddings, and a confirmed write."""
    story = Story(run_id)
    entry = story.enter({"order": "1042"}, tenant="acme", service="shop", release="v7")
    failing = entry.exchange().start(model="small").answer(429)
    failing.add(Kind.ERROR, "SECRET", error=Fault(code="slow_down", type="rate_limit")).end("failed", "http_error")
    retry = entry.exchange().start(model="small", attempt=1, trace_id="t1", streamed=True)
    retry.add(Kind.CALL_ANSWERED, reply=Reply(status=200, request_id="req_1"))
    for status in ("in_progress", "completed"):
        tool = HostedTool(
            call_id="ws",
            name="search",
            executor="provider",
            authority="public_web",
            billable_unit="request",
            status=status,
        )
        retry.add(Kind.HOSTED_TOOL, "SECRET", hosted=tool)
    used(retry.say("SECRET").say("SECRET"), input_tokens=1000, output_tokens=2).end(model="small-1", object_id="resp_1")
    entry.exchange().add(
        Kind.OTHER_REQUEST,
        request=Request(purpose="embed", path="/v1/embeddings", model="small"),
        reply=Reply(status=200),
        outcome=Outcome(state="completed"),
        usage=Usage(certainty="final", input_tokens=500),
    )
    use = entry.exchange().add(Kind.TOOL_PROPOSED, "SECRET", use=Use(tool="refund", access="write", operation_id="op"))
    for kind, receipt in [(Kind.TOOL_INTENDED, None), (Kind.TOOL_RECEIPT, "succeeded"), (Kind.TOOL_CONFIRMED, None)]:
        use.add(kind, attempt=Attempt(operation_id="op", number=1, receipt=receipt, external_id="re_9"))
    use.add(Kind.TOOL_CLOSED, closing=Closing(how="succeeded"))
    entry.close()
    return story


def columns(rows, names):
    return [tuple(row[name] for name in names.split()) for row in rows]


def test_what_the_tables_say_of_a_run(database, pipeline):
    story = eventful()
    deliver(pipeline, story.events)
    found = contents(database)

    assert "SECRET" not in repr(found)
    assert columns(found["calls"], "attempt http_status error_code requested_model model cost_usd cost_note") == [
        (0, 429, "slow_down", "small", None, 0, "rejected"),
        (1, 200, None, "small", "small-1", 3, "unit:web_searches"),
        (0, 200, None, "small", None, 0.5, None),
    ]
    assert columns(found["calls"], "tenant provider request_id trace_id")[1] == ("acme", "openai", "req_1", "t1")
    assert columns(found["calls"], "started_at ms_to_first_output ms_to_end")[1] == (to_datetime(START + 7000), 2, 7)
    assert columns(found["usage"], "kind input_tokens units")[1:] == [
        ("call", 1000, '{"web_searches": 1}'),
        ("embeddings", 500, None),
    ]
    assert columns(found["hosted_tool_uses"], "call_id tool status") == [("s1.2", "search", "completed")]
    assert columns(found["tool_uses"], "tool status external_id attempts") == [("refund", "succeeded", "re_9", 1)]
    assert columns(found["labels"], "name value") == [("order", "1042")]
    totals = "release input_tokens cost_usd cost_status unpriced_calls ms_to_end ms_to_verified_outcome"
    assert columns(found["runs"], totals) == [("v7", 1500, 3.5, "partly", 1, 21, 19)]

    story.now += 60_000_000
    deliver(pipeline, story.alone().verdict("accepted").events)
    assert columns(contents(database)["runs"], "ms_to_end ms_to_verified_outcome") == [(21, 60_022)]


def test_a_reply_counts_only_in_the_run_that_made_it(database, pipeline):
    for run_id, purpose in [("made", "create"), ("polled", "poll"), ("resumed", "resume")]:
        entry = (story := Story(run_id)).enter()
        call = entry.call(model="small", purpose=purpose, target_id=None if purpose == "create" else "resp_1")
        used(call, output_tokens=40).end(model="small", object_id="resp_1")
        entry.close()
        deliver(pipeline, story.events)
        assert story.view().calls[0].usage.output_tokens == 40

    for name in ("runs", "calls", "usage"):
        rows = contents(database)[name]
        assert [sum(row[column] or 0 for row in rows) for column in ("output_tokens", "cost_usd")] == [40, 40]


def test_a_paid_request_whose_usage_is_not_read_is_unpriced(database, pipeline):
    unread, free = (None, "unpriced", 1), (0, "priced", 0)
    expected = {
        ("POST", "/v1/images/generations", 200): unread,
        ("POST", "/openai/deployments/d/audio/speech?api-version=1", 200): unread,
        ("POST", "/v1/messages/batches", 200): unread,
        ("POST", "/model/amazon.nova-pro-v1%3A0/invoke", 200): unread,
        ("POST", "/v1beta/models/imagen-4:predict", 504): unread,
        ("POST", "/v1/videos", None): unread,
        ("POST", "/v1/images/edits", 400): free,
        ("POST", "/v1/images/edits", "held back"): free,
        ("GET", "/v1/batches", 200): free,
        ("POST", "/v1/files", 200): free,
        ("POST", "/v1/publishers/anthropic/models/count-tokens:rawPredict", 200): free,
    }
    for method, path, status in expected:
        entry = (story := Story(f"{path} {status}")).enter()
        reply = Reply(status=status) if isinstance(status, int) else None
        sent = entry.exchange().add(Kind.OTHER_REQUEST, request=Request(method=method, path=path), reply=reply)
        if status == "held back":
            sent.unknown()
        entry.close()
        for event in story.events:
            deliver(pipeline, [event])
        assert story.view().cost.usd == expected[method, path, status][0]

    found = columns(contents(database)["runs"], "run_id cost_usd cost_status unpriced_calls")
    assert set(found) == {(f"{path} {status}", *cost) for (_, path, status), cost in expected.items()}


def test_calls_that_may_be_missing_are_not_free(database, pipeline):
    entry = (story := Story()).enter()
    spend(entry, "small", 1)
    spend(entry, "small", 2)
    entry.close()
    totals = "cost_usd cost_status unpriced_calls"
    delivered = []
    for stream_id, expected in [("s1", (None, "unpriced", 1)), ("s1.1", (1, "partly", 1)), ("s1.2", (3, "priced", 0))]:
        delivered += [event for event in story.events if event.stream_id == stream_id]
        deliver(pipeline, delivered)
        assert columns(contents(database)["runs"], totals) == [expected]
        assert ("events_missing" in (story.view(delivered).cost.note or "")) == (stream_id != "s1.2")


def test_any_delivery_gives_the_rows_that_the_whole_run_gives(database, pipeline):
    rng = random.Random(8)
    shuffled, in_order = (
        [eventful(), *map(random_story, range(12))],
        [eventful("r-2"), *map(random_story, range(12, 18))],
    )
    batches = list(in_batches(redelivered([event for story in shuffled for event in story.events], rng), rng, 30))
    for batch in batches + list(in_batches([event for story in in_order for event in story.events], rng, 3)):
        deliver(pipeline, batch)
        if rng.random() < 0.1:
            pipeline.invalidate_cache()

    found = contents(database)
    runs = {row["run_id"]: row for row in found.pop("runs")}
    for story in shuffled + in_order:
        status = story.status()
        totals, expected = run_rows.rows_of_run(status, status.snapshot(), PRICES)
        assert totals._asdict().items() <= runs[story.run_id].items()
        for name, rows in found.items():
            ours = [row for row in rows if row["run_id"] == story.run_id]
            assert len(ours) == len(expected[f"runfold_{name}"])
            assert [row for row in ours if row not in expected[f"runfold_{name}"]] == []


def test_a_long_run_writes_only_its_newest_call_and_deltas_are_not_judged(pipeline, monkeypatch):
    story, saved, billed = Story(), [], []
    entry = story.enter({"a": "b"})
    for _ in range(20):
        spend(entry, "small", 1)
    call = entry.call(model="small").say("first")
    deliver(pipeline, story.events)
    save, bill = Changes.save, run_rows.bill_of_call
    monkeypatch.setattr(Changes, "save", lambda self, *rest: saved.append(self) or save(self, *rest))
    monkeypatch.setattr(run_rows, "bill_of_call", lambda *each: billed.append(each) or bill(*each))

    with monkeypatch.context() as patch:
        patch.setattr(judging, "RunStatus", None)
        deliver(pipeline, call.say("more").say("more").events[-2:])
    deliver(pipeline, used(call, output_tokens=1).end().events[-3:])

    assert saved[0] == Changes()
    assert {table: len(rows) for table, rows in saved[1].added.items()} == {tables.calls: 1, tables.usage: 1}
    assert (len(billed), saved[1].cleared) == (1, [])


def test_values_that_no_index_could_hold_stop_nothing(database, pipeline):
    story, rng = Story(), random.Random(1)
    long = "".join(chr(rng.randrange(0x10000, 0x30000)) for _ in range(1024))
    entry = story.enter({"long": long, "a\0": "1", "a\ufffd": "2"}, tenant=long)
    used(entry.call(model="a\0", trace_id=long, attempt=2**62), input_tokens=2**63 - 1).end(object_id=long)
    deliver(pipeline, story.events)
    found = contents(database)
    assert {row["value"] for row in found["labels"]} == {long, "2"}
    assert columns(found["calls"], "requested_model trace_id") == [("a\ufffd", long[:512])]


def test_rows_that_outlived_their_runs_facts_are_replaced(database, pipeline):
    deliver(pipeline, eventful().events)
    before = contents(database)
    with database.transaction(writes=True) as connection:
        connection.execute(tables.increments.delete())
    pipeline.invalidate_cache()
    deliver(pipeline, eventful().events)
    assert contents(database) == before


def test_a_rebuild_restores_the_rows_and_then_finds_nothing_to_do(database, database_url):
    settings = Settings.load(database_url=database_url)
    with Ledger(settings) as ledger, ledger.run("support", labels={"order": "1"}) as run:
        run.ingest(render(Scripted("Hi", model="gpt-4o"), "openai.chat"), api="openai.chat")
    before = contents(database)
    with database.transaction(writes=True) as connection:
        connection.execute(tables.labels.delete())
        connection.execute(tables.usage.update().values(cost_usd=None))

    assert len(rebuild(settings).findings) == 1
    assert contents(database) == before
    assert before["usage"][0]["cost_usd"] > 0
    assert rebuild(settings).findings == {}


def test_the_manual_describes_each_column_and_no_other():
    page = (ROOT / "docs/reference/tables.md").read_text("utf-8")
    shared, *sections = (
        (text.split()[0], set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)))))
        for text in page.split("\n## ")
    )
    actual = {table.name: {column.name for column in each} for table, each in parquet.COLUMNS.items()}
    assert dict(sections) == {name: each - shared[1] for name, each in actual.items()}
    assert shared[1] <= set().union(*actual.values())
