import asyncio
import json
import re

import openai
import pytest
from google import genai

from runfold.producers.errors import UnknownEventError
from runfold.rollout.portable import Request, ToolCall, UnsupportedError, asend, converse, is_scripted, recorded, send
from runfold.rollout.targets import Clients, Target, TargetError
from runfold.testing import HttpError, Raw, Reply, Stop, Usage, WebSearch, render
from runfold.testing import ToolCall as Asks
from runfold.workflows import CannotResumeError, WorkflowError
from tests.apis import SDK_APIS
from tests.paths import ROOT
from tests.rollout.portable.samples import CHAT, FULL, GENERATE, INTERACTIONS, MESSAGES, RESPONSES, SCHEMA, at

HI = Request(messages="Hi")


@pytest.fixture
def sent(ledger, provider, clients):
    def sent(api, *answers, request=HI, sync=True, consequential=False, **how):
        async def in_a_task(run):
            async with run:
                return await asend(run, Clients(ledger), at(api), request, **how)

        provider.script(*answers)
        run = ledger.run("w", run_id="r", consequential=consequential)
        if not sync:
            return asyncio.run(in_a_task(run))
        with run:
            return send(run, clients, at(api), request, **how)

    return sent


@pytest.mark.parametrize("api", SDK_APIS)
@pytest.mark.parametrize(("stream", "sync"), [(False, True), (True, True), (True, False)])
def test_a_reply_is_the_ledgers_view_of_the_call(ledger, sent, api, stream, sync):
    answer, told = Reply(['{"ok": ', "true}"], usage=Usage(20, 9, cached=4, reasoning=2)), []

    reply = sent(api, answer, request=FULL, stream=stream, sync=sync, on_text=told.append)

    (call,) = ledger.wait("r").calls
    assert (reply.state, reply.output, reply.error, reply.scripted) == ("completed", {"ok": True}, None, True)
    assert (reply.call_id, reply.usage, call.streamed) == (call.id, call.usage, stream)
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.cached_input_tokens) == (20, 9, 4)
    assert told == (['{"ok": ', "true}"] if stream else [reply.text])


@pytest.mark.parametrize("api", SDK_APIS)
def test_each_ending_reads_the_same_on_every_api(sent, api):
    asks = [Asks("lookup", {"a": 1}, id="c1")]
    waiting = sent(api, Reply("\ud83d", tool_calls=asks))
    cut = sent(api, Reply("Hal", tool_calls=asks, cut=True), stream=True)
    dropped = sent(api, Reply("Hal", drop=True), stream=True)
    failed = sent(api, Reply("Hal", error="It broke."), stream=True)
    mismatch = sent(api, Reply('{"ok": 1}'), request=HI.but(output_schema=SCHEMA))

    assert (waiting.state, waiting.tool_calls) == (
        "waiting_for_tool",
        (ToolCall(id="c1", name="lookup", arguments={"a": 1}),),
    )
    assert (cut.state, cut.text, cut.tool_calls, cut.tool_requests) == ("incomplete", "Hal", (), ())
    assert (dropped.state, dropped.text, dropped.error.kind) == ("incomplete", "Hal", "connection")
    assert (failed.state, failed.error.message, failed.error.is_transient) == ("failed", "It broke.", True)
    assert failed.error.kind in ("provider", "unavailable")
    assert (mismatch.reason, mismatch.output, mismatch.error) == ("invalid_output", None, None)


@pytest.mark.parametrize("api", SDK_APIS)
def test_errors_have_one_vocabulary(provider, sent, api):
    cases = {
        "authentication": HttpError(401),
        "not_found": HttpError(404),
        "invalid_request": HttpError(400),
        "too_long": HttpError(400, "prompt is too long: 9 tokens > 8 maximum"),
    }
    if api != INTERACTIONS:  # Its SDK would back off for seconds.
        once = {"x-should-retry": "false"}
        cases |= {"rate_limit": HttpError(429, headers=once), "unavailable": HttpError(503, headers=once)}
        cases |= {"quota": Raw(b'{"error": {"code": "insufficient_quota", "message": "Scripted error."}}', 429, once)}
    for kind, answer in cases.items():
        reply = sent(api, answer)
        assert (reply.state, reply.error.kind, reply.error.status) == ("failed", kind, answer.status)
        assert reply.error.is_transient == (kind in ("rate_limit", "unavailable"))


def test_no_answer_is_a_timeout_or_a_broken_connection(ledger, provider):
    provider.script(Raw([5.0, b"{}"]), Raw([], drop=True))
    client = openai.OpenAI(api_key="x", base_url=provider.url, http_client=ledger.http_client(), max_retries=0)
    with ledger.run("w") as run:
        replies = [send(run, Clients(ledger, {"openai": client}), at(CHAT, timeout=wait), HI) for wait in (0.3, 30)]
    assert [each.error.kind for each in replies] == ["timeout", "connection"]


@pytest.mark.parametrize("api", [INTERACTIONS, GENERATE])
@pytest.mark.parametrize(("rest", "state"), [("true}", "completed"), ("1}", "incomplete")])
def test_output_that_gemini_gives_in_pieces_is_judged_whole(ledger, provider, clients, sent, api, rest, state):
    pieces, request = (Reply('{"ok": ', stop=Stop.PAUSE), Reply(rest)), HI.but(output_schema=SCHEMA)
    reply = sent(api, *pieces, request=request)
    provider.script(*pieces)
    with ledger.run("w") as run:
        outcome = converse(run, clients, at(api), request)

    assert (reply.state, outcome.state, ledger.wait("r").state, reply.usage.output_tokens) == (state, state, state, 10)
    assert reply.output == outcome.output == ({"ok": True} if state == "completed" else None)
    assert reply.text == '{"ok": ' + rest
    assert recorded(ledger, "r").messages[-1].text == (reply.text if state == "completed" else "Hi")


@pytest.mark.parametrize("settings", [{"capture": "metadata"}])
def test_the_reply_does_not_depend_on_what_the_log_keeps(ledger, sent):
    reply = sent(MESSAGES, Reply("Rain.", search=WebSearch("weather")), request=HI.but(capabilities=["hosted_search"]))
    assert (reply.text, reply.hosted_tools, reply.citations[0].url) == ("Rain.", ("web_search",), WebSearch.url)
    assert is_scripted(ledger, "r")
    with pytest.raises(CannotResumeError, match="not captured"):
        recorded(ledger, "r")


def test_concurrent_calls_in_one_run_get_their_own_replies(ledger, provider, clients):
    provider.responder = lambda request: Reply(request.json["messages"][0]["content"])

    async def all_at_once():
        async with ledger.run("w") as run:
            return await asyncio.gather(*(asend(run, clients, at(CHAT), Request(messages=str(n))) for n in range(5)))

    assert [reply.text for reply in asyncio.run(all_at_once())] == list("01234")


@pytest.mark.parametrize("api", [RESPONSES, INTERACTIONS])
def test_a_background_job_is_started_by_send_alone(ledger, clients, sent, api):
    job = HI.but(capabilities=["background"])
    reply = sent(api, Reply(stop="queued", id="job_1"), request=job)
    assert (reply.reason, reply.held.id, reply.error) == ("background", "job_1", None)
    with ledger.run("w") as run, pytest.raises(UnsupportedError, match="with send"):
        converse(run, clients, at(api), job)


def test_what_is_not_the_providers_error_is_raised(ledger, provider, sent):
    with pytest.raises(TypeError, match="temprature"):
        sent(CHAT, request=HI.but(options={CHAT: {"temprature": 1}}))
    with pytest.raises(ZeroDivisionError):
        sent(CHAT, Reply(["a", "b"]), stream=True, on_text=lambda text: 1 / 0)
    provider.script(Reply("Hi"))
    untapped = Clients(ledger, {"openai": openai.OpenAI(api_key="x", base_url=provider.url)})
    with ledger.run("w") as run, pytest.raises(WorkflowError, match="did not see"):
        send(run, untapped, at(CHAT), HI)
    with pytest.raises(WorkflowError, match="directly inside"):
        send(run, untapped, at(CHAT), HI)


@pytest.mark.parametrize("api", SDK_APIS)
def test_an_unknown_event_still_stops_a_consequential_run(sent, api):
    with pytest.raises(UnknownEventError):
        sent(api, Reply("Hi", unknown="item"), consequential=True)


def test_vertex_is_not_sent_the_setting_that_it_refuses(ledger, provider, sent):
    request = FULL.but(capabilities=["hosted_search"], output_schema=None)
    sent(GENERATE, Reply("a"), request=request)
    provider.script(Reply("b"))
    vertex = genai.Client(vertexai=True, api_key="x", http_options=ledger.genai_options(base_url=provider.url))
    with ledger.run("w") as run:
        assert send(run, Clients(ledger, {"gemini": vertex}), at(GENERATE), request).text == "b"
    assert [b"includeServerSideToolInvocations" in each.body for each in provider.requests] == [True, False]


@pytest.mark.parametrize("api", [CHAT, MESSAGES])
def test_an_upstream_gets_its_own_key_and_nothing_from_the_sdk_s_variables(ledger, provider, clients, monkeypatch, api):
    for name in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{name}_CUSTOM_HEADERS", "Authorization: Bearer foreign\nX-Gateway-Key: foreign")
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "foreign")
    monkeypatch.setenv("RUNFOLD_UPSTREAM_OTHER_URL", provider.url)
    monkeypatch.setenv("RUNFOLD_UPSTREAM_OTHER_API_KEY", "its-own-key")
    provider.script(Reply("Hi"))
    with ledger.run("w") as run:
        send(run, clients, Target(api=api, model="m", upstream="other"), HI)
    headers = str(dict(provider.requests[0].headers))
    assert ("its-own-key" in headers, "foreign" in headers) == (True, False)


def test_settings_never_stand_in_for_the_async_half_of_a_given_client(ledger, clients, sdks):
    with pytest.raises(TargetError, match="none in given_async"):
        Clients(ledger, {"openai": sdks.openai}).client(at(CHAT), is_async=True)


def test_a_run_is_scripted_only_if_a_reply_said_so(ledger, sent):
    sent(CHAT, Raw(json.dumps({"choices": []}).encode()))
    with ledger.run("w", run_id="saved") as run:
        run.ingest(render(Reply("Hi"), CHAT))
    assert (is_scripted(ledger, "r"), is_scripted(ledger, "saved")) == (True, False)


def test_the_examples_in_the_manual_run(provider, clients, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/guides/portable.md").read_text("utf-8")
    provider.script(Reply('{"refundable": true}'), Reply(tool_calls=[Asks("order_status", {"order": "1"})]))
    provider.script(HttpError(403), Reply("It has shipped."))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "receipt.png").write_bytes(b"\x89PNG")

    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {"__name__": "manual"})

    assert capsys.readouterr().out == "completed {'refundable': True} 10\ncompleted It has shipped.\n"
