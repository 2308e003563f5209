"""A hosted policy holds for work that the provider does later: batches and background jobs."""

import contextlib
import threading

import pytest

from runfold import Ledger
from runfold.log.records import RunKey
from runfold.ops.runs import cancel
from runfold.producers.errors import HostedToolError
from runfold.runtime.known_runs import KnownRun
from runfold.testing import Raw, Reply, WebSearch
from runfold.workflows import HostedPolicy
from tests.consumers.jobs import jobs
from tests.log.kafka.support import eventually
from tests.sdks import Sdks
from tests.server.serving import client_of, serving

EMPTY = Raw(b"{}", headers={"content-type": "application/json"})
FETCH = {"type": "web_fetch_20250910", "name": "web_fetch"}
SEARCH = HostedPolicy(tools=["web_search"], trusted_sources=["wiki.example.org"])
GOOD, BAD = "https://wiki.example.org/a", "https://rumours.example.net/a"


def anthropic_batch(sdks, *tools):
    params = {"model": "m", "max_tokens": 9, "messages": []}
    requests = [{"custom_id": "1", "params": params}, {"custom_id": "2", "params": params | {"tools": list(tools)}}]
    sdks.anthropic.messages.batches.create(requests=requests)


def gemini_batch(sdks, *tools):
    sdks.gemini.batches.create(model="m", src=[{"contents": "a"}, {"contents": "b", "config": {"tools": list(tools)}}])


def openai_batch(sdks, endpoint):
    sdks.openai.batches.create(input_file_id="file-1", endpoint=endpoint, completion_window="24h")


@pytest.mark.parametrize(
    ("policy", "send", "refusal"),
    [
        (SEARCH, anthropic_batch, None),
        (SEARCH, lambda sdks: anthropic_batch(sdks, FETCH), "'web_fetch' is not allowed"),
        (HostedPolicy(tools=["web_fetch"]), lambda sdks: anthropic_batch(sdks, FETCH), None),
        (SEARCH, gemini_batch, None),
        (SEARCH, lambda sdks: gemini_batch(sdks, {"code_execution": {}}), "'code_execution' is not allowed"),
        (SEARCH, lambda sdks: gemini_batch(sdks, {"google_search": {}}), "cannot be held to trusted_sources"),
        (SEARCH, lambda sdks: sdks.gemini.batches.create(model="m", src="files/1"), "not in its body"),
        (SEARCH, lambda sdks: openai_batch(sdks, "/v1/responses"), "not in its body"),
        (SEARCH, lambda sdks: openai_batch(sdks, "/v1/embeddings"), None),
        (None, lambda sdks: openai_batch(sdks, "/v1/responses"), None),
    ],
)
def test_a_batch_is_judged_by_all_its_calls(ledger, provider, sdks, policy, send, refusal):
    provider.script(EMPTY)
    outcome = pytest.raises(HostedToolError, match=refusal) if refusal else contextlib.nullcontext()
    with ledger.run("w", run_id="r", hosted=policy), outcome:
        send(sdks)
    assert len(provider.requests) == len(ledger.wait("r").calls) == (0 if refusal else 1)


def test_also_in_a_thread_that_outlives_the_run(ledger, provider, sdks):
    left, refusals = threading.Event(), []

    def late():
        left.wait()
        with pytest.raises(HostedToolError) as refusal:
            anthropic_batch(sdks, FETCH)
        refusals.append(refusal)

    with ledger.run("w", hosted=SEARCH):
        (thread := threading.Thread(target=late)).start()
    left.set()
    thread.join()
    assert (len(refusals), provider.requests) == (1, [])


def begin(provider, policy, url, api=jobs.APIS[0]):
    """In a ledger that is then closed, so that only the log knows the policy."""
    provider.script(jobs.RUNNING)
    provider.responder = lambda request: Reply("Found.", id="job_1", search=WebSearch("q", url))
    with Ledger() as first, first.run("w", run_id="r-1", hosted=policy):
        jobs.start(Sdks(first, provider.url), api)


def denied(view):
    return {rule for use in view.tools for each in use.decisions if each.answer == "denied" for rule in each.rules}


@pytest.mark.parametrize("api", jobs.APIS)
@pytest.mark.parametrize(("url", "state"), [(GOOD, "completed"), (BAD, "incomplete")])
def test_a_follower_judges_what_it_fetches(provider, monkeypatch, api, url, state):
    monkeypatch.setenv("RUNFOLD_EXPIRE_AFTER", "1")
    begin(provider, SEARCH, url, api)
    with Ledger() as ledger, ledger.instrument():
        view = jobs.followed(ledger, provider)
        assert (view.state, denied(view)) == (state, {"trusted_sources"} if url == BAD else set())
        assert len(ledger.runs()) == 1


@pytest.mark.parametrize("run_id", ["r-1", "another", None])
def test_so_does_the_application_wherever_it_polls(ledger, provider, sdks, run_id):
    begin(provider, SEARCH, BAD)
    run = ledger.run("w", run_id=run_id) if run_id else contextlib.nullcontext()
    with run, pytest.raises(HostedToolError, match="not trusted"):
        sdks.openai.responses.retrieve("job_1")
    assert ledger.wait("r-1").state == ("incomplete" if run_id == "r-1" else "in_progress")


def test_a_later_entry_without_the_policy_gets_a_good_result(ledger, provider, sdks):
    begin(provider, SEARCH, GOOD)
    with ledger.run("w", run_id="r-1"):
        assert sdks.openai.responses.retrieve("job_1").output_text == "Found."
    assert ledger.wait("r-1").state == "completed"


def test_so_do_the_gateway_and_a_cancel_that_comes_too_late(ledger, provider):
    begin(provider, SEARCH, BAD)
    cancel(ledger._runtime, "r-1", upstreams=jobs.upstreams(provider), actor="ann")
    assert denied(ledger.wait("r-1")) == {"trusted_sources"}
    with serving(ledger, provider.url) as url:
        assert client_of(url, run="r-1").get("/openai/v1/responses/job_1").status_code == 422


def test_a_result_that_nobody_could_judge_does_not_complete_the_run(ledger, provider, sdks, monkeypatch):
    begin(provider, SEARCH, BAD)
    ledger._runtime.tool_context.job_policies._database = (
        None  # As on Kafka, on another machine without the projections.
    )
    monkeypatch.setattr(ledger._runtime.known_runs, "get", lambda run_id, **_: KnownRun(RunKey(run_id)))
    with ledger.run("w", run_id="r-1"):
        sdks.openai.responses.retrieve("job_1")
    assert ledger.wait("r-1").state == "in_progress"


def objects_to_all(tool, evidence):
    return "No."


def test_a_follower_finds_a_check_by_its_name(provider, monkeypatch):
    monkeypatch.setenv("RUNFOLD_EXPIRE_AFTER", "1")
    begin(provider, HostedPolicy(tools=["web_search"], check_output=objects_to_all), GOOD)
    with Ledger() as ledger:
        assert denied(jobs.followed(ledger, provider)) == {"check_output"}


def test_one_that_lacks_the_check_leaves_the_job_to_the_application(provider, monkeypatch, caplog):
    monkeypatch.setenv("RUNFOLD_EXPIRE_AFTER", "1")
    policy = HostedPolicy(tools=["web_search"], check_output=lambda tool, evidence: None)
    begin(provider, policy, GOOD)
    with Ledger() as ledger:
        with jobs.followers(ledger, provider):
            eventually(lambda: "is not fetched here" in caplog.text)
        assert jobs.asked(provider) == ["create"]
        with ledger.run("w", run_id="r-1", hosted=policy):
            Sdks(ledger, provider.url).openai.responses.retrieve("job_1")
        assert ledger.wait("r-1").state == "completed"
