"""What makes up for a bad call, through the SDKs, with no content stored."""

import asyncio
import contextlib
import itertools

import pytest

from runfold.ops.explain import explain
from runfold.producers.adapters.input_digest import describe_input
from runfold.schemas import Api, Request
from runfold.testing import HttpError, Raw, Reply, Stall, Stop
from tests.apis import SDK_APIS
from tests.events import Story

CUT, GOOD = Reply(["half", " of"], cut=True), Reply("Whole.")
either_kind = pytest.mark.parametrize("consequential", [False, True])


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def state_after(ledger, provider):
    def run(*steps, consequential=False):
        with ledger.run("w", capture="metadata", consequential=consequential) as entry:
            for answer, body in steps:
                provider.script(answer)
                path = "/v1/messages" if "messages" in body else "/v1/responses"
                ledger.http_client().post(provider.url + path, json={"model": "m", "stream": True} | body)
        return ledger.wait(entry.run_id).state

    return run


@either_kind
@pytest.mark.parametrize(("first", "second"), list(itertools.pairwise([*SDK_APIS, Api.OPENAI_RESPONSES])))
def test_a_fallback_to_another_api_does_and_an_unrelated_call_does_not(
    ledger, provider, sdks, first, second, consequential
):
    for run_id, prompt in (("same", "Translate A."), ("other", "Translate B.")):
        provider.script(HttpError(400), GOOD)
        with ledger.run("w", run_id=run_id, capture="metadata", consequential=consequential):
            with contextlib.suppress(Exception):
                sdks.call(first, prompt="Translate A.")
            sdks.call(second, prompt=prompt)

    assert [ledger.wait(name).state for name in ("same", "other")] == ["completed", "failed"]


@either_kind
def test_a_good_call_does_not_make_up_for_one_that_began_after_it(state_after, consequential):
    assert state_after((GOOD, {"input": "q"}), (CUT, {"input": "q"}), consequential=consequential) == "incomplete"


@either_kind
def test_a_conversation_that_goes_on_does_only_in_an_ordinary_run(state_after, consequential):
    later = {"input": [user("q"), assistant("half"), user("Go on.")]}
    for steps in (
        [(CUT, {"input": "q"}), (GOOD, later)],
        [(CUT, {"input": "q", "conversation": "c1"}), (GOOD, {"input": "And?", "conversation": "c1"})],
    ):
        assert state_after(*steps, consequential=consequential) == ("incomplete" if consequential else "completed")


def test_a_prefilled_continuation_does(state_after):
    limit = Reply("a", stop=Stop.TOKEN_LIMIT)
    turns = [[user("q")], [user("q"), assistant("a")], [user("q"), assistant("aa")]]
    steps = [(answer, {"messages": each}) for answer, each in zip([limit, limit, GOOD], turns, strict=True)]
    assert state_after(*steps, consequential=True) == "completed"


def schema_of(field):
    return {"text": {"format": {"type": "json_schema", "schema": {"properties": {field: {}}}}}}


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ({"instructions": "Document 1"}, {"instructions": "Document 2"}),
        ({"previous_response_id": "a"}, {"previous_response_id": "b"}),
        ({"prompt": {"id": "p", "variables": {"n": "1"}}}, {"prompt": {"id": "p", "variables": {"n": "2"}}}),
        ({"input": [user("q"), assistant("One:")]}, {"input": [user("q"), assistant("Two:")]}),
        ({"input": [user([{"type": "input_file", "file_id": "a"}])]}, {"input": [user([{"file_id": "b"}])]}),
        ({"input": [user("shared"), user("a")]}, {"input": [user("shared"), user("b"), user("c")]}),
        [{"input": [user([{"type": "input_file", "file_url": f"https://files.invalid/get?token={n}"}])]} for n in "ab"],
        (schema_of("dates"), schema_of("names")),
        ({"documents": ["a"]}, {"documents": ["b"]}),
        ({"tool_choice": {"name": "classify"}}, {"tool_choice": {"name": "extract"}}),
        ({"tools": [{"vector_store_ids": ["a"]}]}, {"tools": [{"vector_store_ids": ["b"]}]}),
        tuple({"input": [user([{"uri": "https://v.invalid", "video_metadata": {"start": n}}])]} for n in (1, 2)),
    ],
)
def test_inputs_that_differ_anywhere_are_unrelated(state_after, bad, good):
    assert state_after((CUT, {"input": "q"} | bad), (Reply("{}"), {"input": "q"} | good)) == "incomplete"


@either_kind
@pytest.mark.parametrize("first_wins", [True, False])
def test_the_winner_of_a_hedge_does(ledger, provider, sdks, consequential, first_wins):
    stalls = [Stall(), Stall(), Stall()]
    provider.script(*(Reply("Whole.", stall=stall) for stall in stalls))

    async def hedge():
        async with ledger.run("w", run_id="r", consequential=consequential):
            tasks = []
            for api, stall in zip((Api.OPENAI_CHAT, Api.ANTHROPIC_MESSAGES, Api.OPENAI_RESPONSES), stalls, strict=True):
                tasks.append(asyncio.create_task(sdks.acall(api, streamed=False)))
                await asyncio.to_thread(stall.wait)
            stalls[0 if first_wins else -1].release()
            await tasks[0 if first_wins else -1]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    asyncio.run(hedge())
    view = ledger.wait("r")
    assert (view.state, view.bad_calls) == ("completed", 2)


def test_a_url_that_is_signed_anew_is_the_same_input(state_after):
    def signed(second):
        url = f"https://s3.invalid/a.png?X-Amz-Date={second}&X-Amz-Signature=f{second}"
        return {"input": [user([{"type": "input_image", "image_url": url}])]}

    assert state_after((CUT, signed(1)), (GOOD, signed(2))) == "completed"


def test_compacting_an_input_does_not_answer_it(ledger, provider):
    provider.script(HttpError(400), Raw(b'{"id": "c", "object": "response.compaction", "output": []}'))
    with ledger.run("w", run_id="r"):
        for path in ("/v1/responses", "/v1/responses/compact"):
            ledger.http_client().post(provider.url + path, json={"model": "m", "input": "q"})
    view = ledger.wait("r")
    assert (view.state, view.calls[-1].state) == ("failed", "completed")


def test_the_sdks_retries_of_a_hedges_loser_are_made_up_for_too():
    story = Story()
    entry = story.enter()
    loser, winner = (entry.call(input_digest="q", fingerprint=name) for name in "lw")
    winner.end()
    loser.end("failed", "http_error")
    for attempt in (1, 2):
        entry.call(input_digest="q", fingerprint="l", attempt=attempt).end("failed", "http_error")
    entry.close()
    assert story.reads() == ("completed", None)


def test_a_whole_body_on_a_connection_that_then_breaks_never_reached_the_application():
    story = Story()
    entry = story.enter()
    entry.call(streamed=False).terminal().close("broken")
    entry.close()
    assert story.reads() == ("incomplete", "connection_lost")


def test_a_verdict_does_not_accept_a_failure_that_came_after_it(ledger, provider, sdks):
    provider.script(Reply(["a", "b"], cut=True))
    with ledger.run("w", run_id="r") as run:
        stream = sdks.start()
        run.verdict("accepted")
        list(stream)
    assert ledger.wait("r").reason == "stream_cut"
    ledger.verdict("r", "accepted")
    assert ledger.wait("r").state == "completed"


@pytest.mark.parametrize("last", [CUT, GOOD])
def test_why_says_made_up_for_only_if_something_did(ledger, state_after, last):
    state_after((CUT, {"input": "q"}), (last, {"input": "q"}))
    told = explain(ledger.view(ledger.runs()[0].run_id))
    assert any("made up for" in line for line in told.details) == (last is GOOD)


def digests(api, body):
    describe_input(request := Request(api=api), body, b"")
    return request.input_digest, request.earlier_inputs


def test_one_conversation_has_one_digest_on_every_api():
    image, arguments = "iVBO+/==", '{"b": 2, "a": 1}'
    url = "data:image/png;base64," + image
    bodies = {
        Api.OPENAI_RESPONSES: {
            "instructions": "Be brief.",
            "input": [
                user([{"type": "input_text", "text": "q"}, {"type": "input_image", "image_url": url}]),
                {"type": "reasoning", "id": "rs_1"},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments},
                {"type": "function_call_output", "call_id": "1", "output": "ok"},
            ],
        },
        Api.OPENAI_CHAT: {
            "messages": [
                {"role": "developer", "content": "Be brief."},
                user([{"type": "text", "text": "q"}, {"type": "image_url", "image_url": {"url": url}}]),
                assistant(None) | {"tool_calls": [{"id": "2", "function": {"name": "f", "arguments": arguments}}]},
                {"role": "tool", "tool_call_id": "2", "content": "ok"},
            ]
        },
        Api.ANTHROPIC_MESSAGES: {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                user([{"type": "text", "text": "q"}, {"type": "image", "source": {"type": "base64", "data": image}}]),
                assistant([{"type": "tool_use", "id": "3", "name": "f", "input": {"a": 1, "b": 2}}]),
                user([{"type": "tool_result", "tool_use_id": "3", "content": [{"type": "text", "text": "ok"}]}]),
            ],
        },
        Api.GEMINI_GENERATE_CONTENT: {
            "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
            "contents": [
                {"role": "user", "parts": [{"text": "q"}, {"inlineData": {"data": "iVBO-_=="}}]},
                {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"a": 1, "b": 2}}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"output": "ok"}}}]},
            ],
        },
        Api.GEMINI_INTERACTIONS: {
            "system_instruction": "Be brief.",
            "input": [
                {"type": "user_input", "content": [{"type": "text", "text": "q"}, {"type": "image", "data": image}]},
                {"type": "function_call", "id": "5", "name": "f", "arguments": {"a": 1, "b": 2}},
                {"type": "function_result", "call_id": "5", "result": "ok"},
            ],
        },
    }
    found = {api: digests(api, body) for api, body in bodies.items()}
    assert found == dict.fromkeys(bodies, found[Api.OPENAI_CHAT])


@pytest.mark.parametrize("odd", [None, 1, True, "\ud800", [], [[]], {}, {"type": []}, {"name": {}}, [{"type": {}}]])
@pytest.mark.parametrize("field", ["role", "type", "content", "parts", "tool_calls", "functionCall", "output", "text"])
def test_no_shape_of_a_request_breaks_its_digest(field, odd):
    for kind in ({}, {"role": "tool"}, {"role": "user"}, {"type": "function_call_output"}, {"type": "tool_use"}):
        assert digests(Api.OPENAI_CHAT, {"system": odd, "messages": [kind | {field: odd}, odd]})[0]
