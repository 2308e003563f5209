"""Streamed replies and background jobs."""

import asyncio
import json

import pytest

from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.producers.adapters.registry import conversation_form
from runfold.producers.adapters.wire.streamed import frames_in
from runfold.schemas import Api
from runfold.testing import Raw, Reply, Stall, ToolCall, WebSearch, render
from runfold.workflows import CannotResumeError, converse
from tests.apis import SDK_APIS
from tests.consumers.jobs import jobs
from tests.consumers.jobs.test_poller import RESUMES
from tests.log.kafka.support import settings_for
from tests.sdks import Sdks
from tests.workflows.loop.pairing import check
from tests.workflows.loop.talking import ENTRY, KEYS, reads, talk
from tests.workflows.shop import DONE, asks

RICH = Reply(
    ["Un ", "moment…"],
    reasoning=["Hm", "m."],
    search=WebSearch("refunds"),
    tool_calls=[ToolCall("refund", {"order": "1", "cents": 90_000}, "c1")],
    id="first",
)
JOB_APIS = [Api.OPENAI_RESPONSES, Api.GEMINI_INTERACTIONS]
RUNNING = ("in_progress", "background")


@pytest.mark.parametrize("api", SDK_APIS)
def test_a_streamed_reply_goes_back_as_its_unstreamed_form_would(ledger, provider, shop, api):
    tools, sent = [shop.refund_tool()], []
    for run_id, stream in (("whole", False), ("streamed", True)):
        provider.script(RICH, DONE)
        entry = {"run_id": run_id, "tenant": run_id}
        waiting = talk(ledger, provider.url, tools, api, entry=entry, stream=stream)
        assert waiting.text == "Un moment…"
        ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
        assert talk(ledger, provider.url, tools, api, entry=entry, prompt=None, stream=stream).state == "completed"
        assert (provider.requests[-1].streamed, ledger.wait(run_id).calls[0].usage.certainty) == (stream, "final")
        sent.append(provider.requests[-1].json[KEYS[api]][:-1])
        assert sent[-1] == waiting.conversation
    assert json.dumps(sent[0], sort_keys=True).replace("_1", "_3") == json.dumps(sent[1], sort_keys=True).replace(
        "_1", "_3"
    )


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("api", SDK_APIS)
def test_text_is_handed_on_as_it_comes(ledger, provider, shop, api, sync):
    stall, heard = Stall(), []

    def on_text(text):
        heard.append(text)
        stall.release()  # The reply gets no further until its first piece is here.

    async def aon_text(text):
        await asyncio.sleep(0)
        on_text(text)

    provider.script(Reply(["One ", "moment."], tool_calls=asks().tool_calls, stall=stall, after=1), DONE)
    outcome = talk(
        ledger, provider.url, [shop.refund_tool()], api, sync=sync, stream=True, on_text=on_text if sync else aon_text
    )
    assert (reads(outcome), outcome.text, shop.sends) == (("completed", None), "It is done.", 1)
    assert ("".join(heard), ledger.wait("r").state) == ("One moment.It is done.", "completed")
    check(provider.requests[1])


def test_googles_streaming_method_is_taken_too(ledger, provider, sdks):
    provider.script(DONE)
    with ledger.run("w") as run:
        assert converse(run, sdks.gemini.models.generate_content_stream, model="m", contents="hi").text == "It is done."


@pytest.mark.parametrize("api", SDK_APIS)
def test_no_tool_runs_from_a_cut_stream_and_a_resume_sends_it_again(ledger, provider, shop, api):
    tools = [shop.refund_tool()]
    provider.script(Reply("Paying.", tool_calls=asks().tool_calls, cut=True), asks(), DONE)
    cut = talk(ledger, provider.url, tools, api, stream=True)
    assert (reads(cut), cut.text, len(cut.conversation), shop.sends) == (("incomplete", "stream_cut"), "Paying.", 1, 0)
    assert talk(ledger, provider.url, tools, api, prompt=None, stream=True).state == ledger.wait("r").state
    assert (provider.requests[0].body, shop.sends) == (provider.requests[1].body, 1)


def test_a_resend_with_other_instructions_makes_up_for_the_cut_call(ledger, provider):
    provider.script(Reply("One moment", cut=True), DONE)
    talk(ledger, provider.url, [], stream=True, instructions="Go by article 1.")
    talk(ledger, provider.url, [], prompt=None, stream=True, instructions="Go by article 2.")
    assert ledger.wait("r").state == "completed"


def test_an_error_of_on_text_closes_the_stream(ledger, provider, shop):
    provider.script(Reply("Paying.", tool_calls=asks().tool_calls, stall=Stall(), after=1))
    with pytest.raises(ZeroDivisionError):
        talk(ledger, provider.url, [shop.refund_tool()], stream=True, on_text=lambda text: 1 / 0)
    assert (shop.sends, ledger.wait("r").calls[0].reason) == (0, "reader_left")


def test_text_after_an_unknown_event_is_not_handed_on(ledger, provider):
    frames = render(Reply(["Before.", "After."], unknown="event", after=1), Api.OPENAI_RESPONSES)
    provider.script(Raw(b"".join(frames), headers={"content-type": "text/event-stream"}))
    heard = []
    with pytest.raises(Exception, match="not_invented_yet"):
        talk(ledger, provider.url, [], stream=True, on_text=heard.append)
    assert "After." not in heard


@pytest.mark.parametrize("settings", [{"capture": "metadata"}, {"redact": lambda text: text.replace("moment", "*")}])
def test_a_stream_that_is_not_kept_works_and_cannot_be_resumed(
    clean_environment, policy_file, provider, shop, settings
):
    provider.script(Reply(["Un mo", "ment."], tool_calls=asks().tool_calls), RICH)
    with Ledger(policy=policy_file, **settings) as ledger:
        assert talk(ledger, provider.url, [shop.refund_tool()], stream=True).state == "waiting_for_approval"
        assert b"Un moment." in provider.requests[1].body
        with pytest.raises(CannotResumeError, match=r"not captured|redacted"):
            talk(ledger, provider.url, [shop.refund_tool()], prompt=None)


def queued(api):
    kind = {"object": "response", "output": []} if api == Api.OPENAI_RESPONSES else {"object": "interaction"}
    body = {"id": "resp_job", "status": "in_progress", "model": "m", **kind}
    return Raw(json.dumps(body).encode(), headers={"content-type": "application/json"})


def poll(ledger, provider, api):
    sdks = Sdks(ledger, provider.url)
    fetch = sdks.openai.responses.retrieve if api == Api.OPENAI_RESPONSES else sdks.gemini.interactions.get
    with ledger.run("refunds", **ENTRY):
        fetch("resp_job")


@pytest.mark.parametrize("start", ["queued", "cut stream"])
@pytest.mark.parametrize("fetched_by", ["the loop", "another"])
@pytest.mark.parametrize("api", JOB_APIS)
def test_a_job_is_sent_once_and_the_loop_goes_on_from_its_reply(ledger, provider, shop, api, fetched_by, start):
    tools, stream = [shop.refund_tool()], start != "queued"
    provider.script(Reply("Pay", id="resp_job", cut=True) if stream else queued(api), queued(api), queued(api))
    assert reads(talk(ledger, provider.url, tools, api, background=True, stream=stream)) == RUNNING
    assert reads(talk(ledger, provider.url, tools, api, prompt=None, sync=False)) == RUNNING
    with pytest.raises(CannotResumeError, match="background job, so the message was not sent"):
        talk(ledger, provider.url, tools, api, prompt=None, append="Any news?")
    provider.script(Reply("Paying.", tool_calls=asks().tool_calls, id="resp_job"), DONE)
    if fetched_by == "another":
        poll(ledger, provider, api)
    outcome = talk(ledger, provider.url, tools, api, prompt=None)
    assert (outcome.text, outcome.state, ledger.wait("r").state, shop.sends) == ("It is done.", *["completed"] * 2, 1)
    assert [request.method for request in provider.requests] == ["POST", "GET", "GET", "GET", "POST"]
    check(provider.requests[-1])


@pytest.mark.parametrize("api", JOB_APIS)
@pytest.mark.parametrize("resume", ["goes on", "repeats some", "replays", "replays and is cut"])
def test_a_stream_that_a_follower_finished_is_restored_whole(clean_environment, provider, api, resume):
    whole, cut = jobs.frames(api), jobs.cut_at(api)
    provider.script(jobs.sse(whole[:cut]), *RESUMES[resume](whole, cut))
    entry = {"run_id": "r-1"}
    with Ledger(expire_after=0.2) as ledger:
        assert reads(talk(ledger, provider.url, [], api, entry=entry, background=True, stream=True)) == RUNNING
        jobs.followed(ledger, provider)
        sent = len(provider.requests)
        first, second = (talk(ledger, provider.url, [], api, entry=entry, prompt=None) for _ in range(2))
    assert (first.state, first.text, first.is_repeat, second.is_repeat) == (
        "completed",
        "One two three four",
        False,
        True,
    )
    assert len(provider.requests) == sent


def test_a_job_that_failed_is_reported_before_it_is_sent_again(clean_environment, provider):
    api, entry = Api.OPENAI_RESPONSES, {"run_id": "r-1"}
    provider.script(queued(api), Reply(error="Broke.", id="resp_job"), DONE)
    with Ledger(expire_after=0.2) as ledger:
        talk(ledger, provider.url, [], entry=entry, background=True)
        jobs.followed(ledger, provider)
        assert (talk(ledger, provider.url, [], entry=entry, prompt=None).state, len(provider.requests)) == ("failed", 2)
        assert talk(ledger, provider.url, [], entry=entry, prompt=None).state == "completed"


def test_a_stream_is_restored_from_the_archive(
    kafka, topic_prefix, postgres_url, tmp_path, policy_file, provider, shop
):
    settings = settings_for(kafka, topic_prefix, tmp_path / "a", database_url=postgres_url, policy=policy_file)
    api, tools = Api.ANTHROPIC_MESSAGES, [shop.refund_tool()]
    provider.script(RICH, DONE)
    with folding(settings), Ledger(settings) as ledger, pytest.MonkeyPatch.context() as patch:
        waiting = talk(ledger, provider.url, tools, api, stream=True)
        ledger.approvals.grant(waiting.waiting_on.approval_id, actor="dana")
        patch.setattr(ledger._runtime.backend, "fetch", lambda *place: [])  # As if the topic had let them go.
        assert talk(ledger, provider.url, tools, api, prompt=None).state == "completed"
    assert provider.requests[1].json["messages"][:-1] == waiting.conversation


def assembled(api, *frames):
    form, raw = conversation_form(api), b"".join(b"data: %s\n\n" % json.dumps(each).encode() for each in frames)
    return form.reply_items(form.assemble(frames_in(raw + b"data: [DONE]\n\n")))


def test_chat_keeps_what_other_servers_sign():
    def chunk(**delta):
        return {"choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]}

    thought, signed = {"type": "reasoning.text", "index": 0}, {"google": {"thought_signature": "c2ln"}}
    assert assembled(
        Api.OPENAI_CHAT,
        chunk(content="", reasoning_details=[thought | {"text": "H"}]),
        chunk(reasoning_details=[thought | {"text": "m", "signature": "sig"}]),
        chunk(tool_calls=[{"id": "a", "function": {"name": "f", "arguments": "{}"}, "extra_content": signed}]),
        chunk(tool_calls=[{"id": "b", "function": {"name": "f", "arguments": ""}}]),
    ) == [
        {
            "role": "assistant",
            "reasoning_details": [thought | {"text": "Hm", "signature": "sig"}],
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}, "extra_content": signed},
                {"id": "b", "type": "function", "function": {"name": "f", "arguments": "{}"}},
            ],
        }
    ]


def test_messages_leaves_out_a_block_that_was_retracted():
    def block(text, **stop):
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        yield {"type": "content_block_stop", "index": 0, **stop}

    (message,) = assembled(Api.ANTHROPIC_MESSAGES, *block("Wrong", incomplete=True), *block("Right"))
    assert message["content"] == [{"type": "text", "text": "Right"}]


def test_generate_content_joins_partial_arguments_and_keeps_each_signature():
    parts = [
        {"text": "A"},
        {"text": "", "thoughtSignature": "MQ=="},
        {"functionCall": {"name": "f", "willContinue": True}, "thoughtSignature": "Mg=="},
        {"functionCall": {"partialArgs": [{"jsonPath": "$.city", "stringValue": "Os"}], "willContinue": True}},
        {"functionCall": {"partialArgs": [{"jsonPath": "$.city", "stringValue": "lo"}]}},
        {"text": ""},
    ]
    (content,) = assembled(Api.GEMINI_GENERATE_CONTENT, *({"candidates": [{"content": {"parts": [p]}}]} for p in parts))
    assert content["parts"] == [
        {"text": "A", "thoughtSignature": "MQ=="},
        {"functionCall": {"name": "f", "args": {"city": "Oslo"}}, "thoughtSignature": "Mg=="},
    ]
