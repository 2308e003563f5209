import contextlib
import os

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from runfold import Ledger
from runfold.consumers.tracing.exporter import SpanSender
from runfold.consumers.tracing.spans import spans_of
from runfold.projections.fold.facts import RunFacts
from runfold.projections.fold.reducer import fold
from runfold.projections.times import to_datetime
from runfold.settings import Settings
from runfold.testing import Embeddings, Reply, ToolCall, Usage
from tests.events import Story, random_story
from tests.forked import COMMAND
from tests.log.kafka.support import Worker, eventually, finish, python
from tests.projections.fold.test_tools import close, propose
from tests.projections.views.collector import Collector
from tests.sdks import Sdks
from tests.workflows.shop import POLICY, Shop

SECRET = "do-not-export"


@pytest.fixture(autouse=True)
def collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with contextlib.closing(Collector()) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "60")
        yield collector


def ids_of(span):
    context = span.get_span_context()
    return f"{context.trace_id:032x}", f"{context.span_id:016x}"


def test_an_applications_run_joins_its_trace(cli, collector, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=platform")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=staging")
    (policy := tmp_path / "policy.cedar").write_text(POLICY)
    asking = [ToolCall("refund", {"order": SECRET, "cents": 900})]
    provider.script(
        Reply(SECRET, tool_calls=asking, model="gpt-4o", id="resp_1", usage=Usage(input=90, output=7, cached=60)),
        Embeddings(),
        Reply(SECRET, error=SECRET),
    )
    tracer, options = TracerProvider().get_tracer("shop"), {"tenant": "acme", "principal": "agent"}
    options |= {"session": "chat-1", "user": "u-42"}
    with Ledger(policy=policy, service="shop", release="1.2") as ledger:
        sdks = Sdks(ledger, provider.url)
        with tracer.start_as_current_span("POST") as outer, ledger.run("refunds", run_id="r", **options):
            sdks.call(prompt=SECRET)
            Shop().refund_tool()(SECRET, 900)
            sdks.openai.embeddings.create(model="e", input=SECRET)
            with tracer.start_as_current_span("answer") as inner, contextlib.suppress(Exception):
                sdks.call("anthropic.messages", prompt=SECRET)
        view = ledger.wait("r")

    result = cli("spans", "r")

    run, first, second, tool = collector.spans
    assert (result.stdout, run.trace in result.stderr) == ("Sent 4 spans.\n", True)
    assert [span.name for span in collector.spans] == [
        "invoke_workflow refunds",
        "chat m",
        "chat m",
        "execute_tool refund",
    ]
    assert (run.trace, run.parent) == ids_of(outer)
    assert (first.trace, first.parent) == (tool.trace, tool.parent) == (run.trace, run.id)
    assert (second.trace, second.parent, second.links) == (*ids_of(inner), [run.id])
    for span, seen in zip(collector.spans, (view, *view.calls, *view.tools), strict=True):
        assert [to_datetime(nanos // 1000) for nanos in span.times] == [seen.started_at, seen.ended_at]
    assert [span.failed for span in collector.spans] == [True, False, True, False]
    assert (
        first.attributes.items()
        >= {
            "gen_ai.provider.name": "openai",
            "gen_ai.response.model": "gpt-4o",
            "gen_ai.response.id": "resp_1",
            "gen_ai.usage.input_tokens": 90,
            "gen_ai.usage.output_tokens": 7,
            "gen_ai.usage.cache_read.input_tokens": 60,
            "runfold.cost.usd": view.calls[0].cost.usd,
        }.items()
    )
    assert (second.attributes["gen_ai.provider.name"], run.attributes["error.type"]) == ("anthropic", "provider_error")
    assert tool.attributes["runfold.operation_id"] == view.tools[0].operation_id
    whose = {"session.id": "chat-1", "gen_ai.conversation.id": "chat-1", "user.id": "u-42"}
    assert all(span.attributes.items() >= whose.items() for span in collector.spans)
    assert run.events["embeddings"]["gen_ai.request.model"] == "e"
    assert (run.resource["service.name"], run.resource["service.version"]) == ("shop", "1.2")
    assert run.resource["deployment.environment.name"] == "staging"
    used = {name for span in collector.spans for name in span.attributes if name.startswith("gen_ai.")}
    used.discard("gen_ai.usage.cache_write.input_tokens")  # The package has no constant for this newer name.
    assert used <= {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
    [request] = collector.requests
    assert (request.path, request.headers["x-team"]) == ("/v1/traces", "platform")
    assert SECRET.encode() not in request.body

    cli("spans", "r")
    assert [(span.trace, span.id) for span in collector.spans[4:]] == [
        (each.trace, each.id) for each in collector.spans[:4]
    ]


def spans(story):
    return spans_of(fold(story.events, RunFacts(story.run_id)), {}, Resource({}))


def test_a_run_that_waits_sends_what_has_ended_and_keeps_its_trace():
    story = Story()
    entry = story.enter()
    entry.call(trace_id="0" * 32, span_id="0" * 16).end()
    assert spans(story) == []
    close(propose(entry), "waiting_for_approval")
    entry.close()
    early = spans(story)

    later = story.enter()
    later.call(trace_id="a" * 32, span_id="b" * 16).end()
    later.close("raised")
    run, first, second, tool = spans(story)

    assert [span.context for span in early] == [first.context, tool.context]
    assert (run.parent, first.parent, second.context.trace_id) == (None, run.context, int("a" * 32, 16))


@pytest.mark.parametrize(
    ("host", "server"),
    [("api.test", ("api.test", 443)), ("llm.test:8000", ("llm.test", 8000)), ("[::1]:81", ("::1", 81))],
)
def test_the_server_is_a_host_and_a_port(host, server):
    entry = (story := Story()).enter()
    entry.call(host=host).end(provider_status="stop")
    entry.close()
    found = spans(story)[1].attributes
    assert (found["server.address"], found["server.port"]) == server
    assert [*found["gen_ai.response.finish_reasons"]] == ["stop"]


def test_an_http_status_is_no_finish_reason():
    entry = (story := Story()).enter()
    entry.call().end("failed", reason="http_error", provider_status="429")
    entry.close()
    assert "gen_ai.response.finish_reasons" not in spans(story)[1].attributes


def test_any_run_can_be_sent(deliver, store, collector):
    stories = [random_story(seed) for seed in range(40)] + [odd := Story("odd")]
    odd.now = 200_000_000_000_000_000
    odd.enter(labels={"\0": "\0"}).call(trace_id="not hex", span_id="1").say("cut")
    odd.expire()
    deliver([event for story in stories for event in story.events])

    with contextlib.closing(SpanSender(store.database)) as sender:
        made = [span for each in sender.spans([story.run_id for story in stories]).values() for span in each]
        sender.send(made)
        sender.send(made)

    ended = [view for story in stories if (view := story.view()).ended_at]
    calls = [call for view in ended for call in view.calls if call.ended_at or call.reason == "expired"]
    assert collector.runs() == sorted(view.run_id for view in ended)
    assert len({span.id for span in collector.spans}) == len(collector.spans) >= len(ended) + len(calls)
    assert "odd" in collector.runs()
    assert all(span.times[0] <= span.times[1] for span in collector.spans)


@pytest.fixture(params=["embedded", "kafka"])
def published(request, monkeypatch, tmp_path):
    """Waits until a run's snapshot can be read."""

    def published(run_id):
        with Ledger() as ledger, ledger.subscribe("runs", state="completed") as snapshots:
            next(snapshot for snapshot in snapshots if snapshot.run_id == run_id)

    with contextlib.ExitStack() as stack:
        if request.param == "kafka":
            request.getfixturevalue("on_kafka")
            monkeypatch.setenv("RUNFOLD_DATABASE_URL", request.getfixturevalue("postgres_url"))
            monkeypatch.setenv("RUNFOLD_PARTITIONS", "2")
            stack.enter_context(contextlib.closing(Worker(Settings.load(), tmp_path)))
        yield published


def test_a_group_goes_on_where_it_left_off_and_outlasts_the_collector(cli, collector, record, published, monkeypatch):
    record("a", Reply("Hi"))
    published("a")
    collector.status = 503
    with monkeypatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.7")  # Less than the exporter's first pause.
        assert "did not take the spans" in cli("spans", "--catch-up", exits=1).stderr

    collector.status = 403  # The exporter does not repeat this, so the follower must.
    refused = len(collector.requests)
    prelude = "from runfold.consumers.tracing import exporter; exporter.PAUSE_S = 0.1"
    follower = python(Settings.load(), f"{prelude}\n{COMMAND}", "spans", "--follow")
    try:
        eventually(lambda: len(collector.requests) > refused)
        record("b", Reply("Hi"))
        collector.status = 200
        eventually(lambda: collector.runs() == ["a", "b"])
    finally:
        follower.terminate()
    assert finish(follower)[0] == "Sent 4 spans.\n"

    record("c", Reply("Hi"))
    published("c")
    assert cli.json("spans", "--catch-up") == {"spans": 2}
    assert collector.runs() == ["a", "b", "c"]


def test_mistakes(cli, collector, record, monkeypatch):
    record("a", Reply("Hi"))

    assert "no run 'b', so nothing was sent" in cli("spans", "a", "b", exits=1).stderr
    assert "Give runs" in cli("spans", exits=2).stderr
    assert "A group is" in cli("spans", "--follow", "--group", "a b", exits=1).stderr
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    assert "only as http/protobuf" in cli("spans", "a", exits=1).stderr
    assert collector.requests == []


def test_an_imported_copy_is_not_sent_again(cli, collector, record, tmp_path, monkeypatch):
    record("a", Reply("Hi"))
    cli("export", "a", "--output", file := str(tmp_path / "a.avro"))
    monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path / "laptop"))
    cli("import", file)

    assert "imported copy" in cli("spans", "a").stderr
    assert (cli("spans", "--catch-up").stdout, collector.spans) == ("Sent 0 spans.\n", [])


def test_the_runs_own_spans_are_the_parents_of_what_began_in_them(cli, collector, ledger, provider, sdks):
    provider.script(Reply(), Reply())
    tracer = TracerProvider().get_tracer("shop")
    with tracer.start_as_current_span("POST") as post, ledger.run("chat", run_id="r"), ledger.span("answer"):
        with contextlib.suppress(KeyError), ledger.span("retrieve", input=SECRET):
            raise KeyError(SECRET)
        sdks.call()
        with tracer.start_as_current_span("rank") as rank, ledger.span("rerank"):
            sdks.call()
    ledger.wait("r")

    cli("spans", "r")

    run, answer, retrieve, rerank, *_ = collector.spans
    assert [span.name for span in (answer, retrieve, rerank)] == ["answer", "retrieve", "rerank"]
    parents = [ids_of(post)[1], run.id, answer.id, ids_of(rank)[1], answer.id, rerank.id]
    assert [span.parent for span in collector.spans] == parents
    assert {span.trace for span in collector.spans} == {ids_of(post)[0]}
    assert retrieve.attributes["error.type"] == "KeyError"
    assert SECRET not in repr(collector.spans)
