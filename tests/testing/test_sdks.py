"""The official SDKs, and their accumulators, read what was scripted."""

import asyncio
import json

import anthropic
import openai
import pytest
from google import genai

from runfold.testing import HttpError, Reply, Stop, ToolCall, Usage, WebSearch

RICH = Reply(
    ["It is ", "sunny."],
    reasoning=["Look ", "it up."],
    signature="c2lnbmVk",
    search=WebSearch("weather", url="https://example.com/weather"),
    tool_calls=[ToolCall("refund", {"order": 1}), ToolCall("notify", '{"to": "ann"}', id="mine")],
    usage=Usage(input=100, output=30, cached=60, reasoning=20),
)
USER = [{"role": "user", "content": "hi"}]
both_modes = pytest.mark.parametrize("streamed", [False, True], ids=["body", "stream"])


@pytest.fixture
def gpt(provider):
    with openai.OpenAI(base_url=provider.url + "/v1", api_key="x") as client:
        yield client


@pytest.fixture
def claude(provider):
    with anthropic.Anthropic(base_url=provider.url, api_key="x") as client:
        yield client


@pytest.fixture
def gemini(provider):
    with genai.Client(api_key="x", http_options={"base_url": provider.url}) as client:
        yield client


def response(client, streamed):
    if not streamed:
        return client.responses.create(model="m", input="hi")
    with client.responses.stream(model="m", input="hi") as stream:
        return stream.get_final_response()


def completion(client, streamed):
    if not streamed:
        return client.chat.completions.create(model="m", messages=USER)
    with client.chat.completions.stream(model="m", messages=USER, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion()


def message(client, streamed):
    if not streamed:
        return client.messages.create(model="m", max_tokens=9, messages=USER)
    with client.messages.stream(model="m", max_tokens=9, messages=USER) as stream:
        return stream.get_final_message()


def generated(client, streamed):
    if not streamed:
        return [client.models.generate_content(model="m", contents="hi")]
    return list(client.models.generate_content_stream(model="m", contents="hi"))


@both_modes
def test_openai_responses(provider, gpt, streamed):
    provider.script(RICH)

    got = response(gpt, streamed)

    reasoning, search, said, refund, notify = got.output
    assert (got.id, got.model, got.status, got.output_text) == ("resp_1", "m", "completed", "It is sunny.")
    assert (reasoning.summary[0].text, reasoning.encrypted_content) == ("Look it up.", "c2lnbmVk")
    assert (search.action.query, got.tool_usage.web_search.num_requests) == ("weather", 1)
    assert said.content[0].annotations[0].url == "https://example.com/weather"
    assert (refund.name, json.loads(refund.arguments), notify.call_id) == ("refund", {"order": 1}, "mine")
    assert (got.usage.input_tokens, got.usage.input_tokens_details.cached_tokens) == (100, 60)
    assert (got.usage.output_tokens, got.usage.output_tokens_details.reasoning_tokens) == (30, 20)


@both_modes
def test_openai_chat(provider, gpt, streamed):
    provider.script(RICH)

    got = completion(gpt, streamed)

    said = got.choices[0].message
    refund, notify = said.tool_calls
    assert (said.content, said.reasoning_content) == ("It is sunny.", "Look it up.")
    assert said.annotations[0].url_citation.url == "https://example.com/weather"
    assert (json.loads(refund.function.arguments), notify.id) == ({"order": 1}, "mine")
    assert (got.choices[0].finish_reason, got.usage.prompt_tokens, got.usage.completion_tokens) == (
        "tool_calls",
        100,
        30,
    )


def test_chat_sends_a_chunk_without_choices_only_on_request(provider, gpt):
    provider.script(Reply("Hi"), Reply("Hi"))
    call = {"model": "m", "messages": USER, "stream": True}

    *_, plain = gpt.chat.completions.create(**call)
    *_, asked = gpt.chat.completions.create(**call, stream_options={"include_usage": True})

    assert (len(plain.choices), len(asked.choices)) == (1, 0)
    assert plain.usage.total_tokens == asked.usage.total_tokens == 15


@both_modes
def test_anthropic_messages(provider, claude, streamed):
    provider.script(RICH)

    got = message(claude, streamed)

    thinking, search, found, said, refund, notify = got.content
    assert (thinking.thinking, thinking.signature) == ("Look it up.", "c2lnbmVk")
    assert (search.input, found.tool_use_id) == ({"query": "weather"}, search.id)
    assert (said.text, [cited.url for cited in said.citations]) == ("It is sunny.", ["https://example.com/weather"])
    assert (got.stop_reason, refund.input, notify.id, notify.input) == ("tool_use", {"order": 1}, "mine", {"to": "ann"})
    assert (got.usage.input_tokens, got.usage.cache_read_input_tokens, got.usage.output_tokens) == (40, 60, 30)


def test_gemini_interactions_body(provider, gemini):
    provider.script(RICH)

    got = gemini.interactions.create(model="m", input="hi")

    thought, search, found, said, refund, notify = got.steps
    assert (thought.summary[0].text, thought.signature) == ("Look it up.", "c2lnbmVk")
    assert (search.arguments.queries, found.call_id) == (["weather"], search.id)
    assert (said.content[0].text, said.content[0].annotations[0].url) == ("It is sunny.", "https://example.com/weather")
    assert (got.status, refund.arguments, notify.id) == ("requires_action", {"order": 1}, "mine")
    assert (got.usage.total_output_tokens, got.usage.total_thought_tokens) == (10, 20)


def test_gemini_interactions_stream(provider, gemini):
    provider.script(RICH)

    events = list(gemini.interactions.create(model="m", input="hi", stream=True))

    deltas = [event.delta for event in events if event.event_type == "step.delta"]
    steps = [event.step for event in events if event.event_type == "step.start"]
    assert not [part for part in (*events, *deltas, *steps) if getattr(part, "is_unknown", False)]
    assert [delta.text for delta in deltas if delta.type == "text"] == ["It is ", "sunny."]
    assert (
        "".join(delta.arguments for delta in deltas if delta.type == "arguments_delta") == '{"order": 1}{"to": "ann"}'
    )
    assert events[-1].interaction.status == "requires_action"


@both_modes
def test_gemini_generate_content(provider, gemini, streamed):
    provider.script(RICH)

    chunks = generated(gemini, streamed)

    parts, last = [part for chunk in chunks for part in chunk.parts], chunks[-1]
    refund, notify = [part for part in parts if part.function_call]
    assert "".join(part.text for part in parts if part.thought) == "Look it up."
    assert "".join(part.text or "" for part in parts if not part.thought) == "It is sunny."
    assert (refund.function_call.args, refund.thought_signature) == ({"order": 1}, b"signed")
    assert (notify.function_call.id, last.model_version, last.candidates[0].finish_reason) == ("mine", "m", "STOP")
    assert last.candidates[0].grounding_metadata.grounding_chunks[0].web.uri == "https://example.com/weather"
    assert (last.usage_metadata.candidates_token_count, last.usage_metadata.total_token_count) == (10, 130)


def test_async_clients_read_streams(provider):
    provider.responder = lambda request: Reply(["from ", request.api])

    async def read():
        async with openai.AsyncOpenAI(base_url=provider.url + "/v1", api_key="x") as gpt:
            async with gpt.responses.stream(model="m", input="hi") as stream:
                yield (await stream.get_final_response()).output_text
            async with gpt.chat.completions.stream(model="m", messages=USER) as stream:
                yield (await stream.get_final_completion()).choices[0].message.content
        async with (
            anthropic.AsyncAnthropic(base_url=provider.url, api_key="x") as claude,
            claude.messages.stream(model="m", max_tokens=9, messages=USER) as stream,
        ):
            yield await stream.get_final_text()
        client = genai.Client(api_key="x", http_options={"base_url": provider.url})
        async with client.aio as gemini:
            events = await gemini.interactions.create(model="m", input="hi", stream=True)
            yield "".join([event.delta.text async for event in events if event.event_type == "step.delta"])
            chunks = await gemini.models.generate_content_stream(model="m", contents="hi")
            yield "".join([chunk.text async for chunk in chunks])

    async def read_all():
        return [text async for text in read()]

    assert asyncio.run(read_all()) == [
        "from openai.responses",
        "from openai.chat",
        "from anthropic.messages",
        "from gemini.interactions",
        "from gemini.generate_content",
    ]


@both_modes
def test_refusal(provider, gpt, claude, gemini, streamed):
    provider.responder = lambda request: Reply(refusal="No.")

    assert response(gpt, streamed).output[0].content[0].refusal == "No."
    assert completion(gpt, streamed).choices[0].message.refusal == "No."
    assert message(claude, streamed).stop_details.explanation == "No."
    blocked = generated(gemini, streamed)[-1].candidates[0]
    assert (blocked.finish_reason, blocked.content) == ("SAFETY", None)


def test_token_limit(provider, gpt, claude, gemini):
    provider.responder = lambda request: Reply("It is", stop=Stop.TOKEN_LIMIT)

    *_, last = gpt.responses.create(model="m", input="hi", stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert completion(gpt, False).choices[0].finish_reason == "length"
    assert message(claude, True).stop_reason == "max_tokens"
    assert gemini.interactions.create(model="m", input="hi").status == "incomplete"
    assert generated(gemini, True)[-1].candidates[0].finish_reason == "MAX_TOKENS"


def test_pause_is_reported_by_anthropic_and_continued_by_gemini(provider, claude, gemini):
    paused, rest = Reply("It is ", stop=Stop.PAUSE), Reply("sunny.")
    provider.script(paused, paused, rest, paused, rest)

    assert message(claude, True).stop_reason == "pause_turn"
    assert gemini.interactions.create(model="m", input="hi").status == "completed"
    assert generated(gemini, False)[0].text == "It is sunny."
    assert len(provider.requests) == 5


def test_a_background_job_keeps_its_id_when_polled(provider, gpt):
    provider.script(Reply(stop="queued"), Reply("Done"))

    queued = gpt.responses.create(model="m", input="hi", background=True)
    polled = gpt.responses.retrieve(queued.id)

    assert (queued.status, queued.usage) == ("queued", None)
    assert (polled.id, polled.output_text) == (queued.id, "Done")


def test_an_error_inside_a_stream(provider, gpt, claude, gemini):
    provider.responder = lambda request: Reply("It is", error="Out of luck.")

    for read, client, raised in [
        (response, gpt, openai.APIError),
        (completion, gpt, openai.APIError),
        (message, claude, anthropic.APIStatusError),
        (generated, gemini, genai.errors.ServerError),
    ]:
        with pytest.raises(raised, match="Out of luck"):
            read(client, True)
    *_, last = gemini.interactions.create(model="m", input="hi", stream=True)
    assert last.error.message == "Out of luck."


def test_http_errors_come_in_each_providers_format(provider, gpt, claude, gemini):
    provider.responder = lambda request: HttpError(401, "Bad key.")

    with pytest.raises(openai.AuthenticationError) as from_openai:
        response(gpt, True)
    with pytest.raises(anthropic.AuthenticationError) as from_anthropic:
        message(claude, False)
    with pytest.raises(genai.errors.ClientError) as from_gemini:
        generated(gemini, False)

    assert (from_openai.value.code, from_openai.value.request_id) == ("invalid_api_key", "req_1")
    assert from_anthropic.value.body["error"] == {"type": "authentication_error", "message": "Bad key."}
    assert (from_gemini.value.status, from_gemini.value.message) == ("UNAUTHENTICATED", "Bad key.")


def test_a_retry_takes_the_next_answer(provider, gpt):
    provider.script(HttpError(429, retry_after=0), Reply("Hi"))

    assert response(gpt, False).output_text == "Hi"
    assert [request.headers["x-stainless-retry-count"] for request in provider.requests] == ["0", "1"]


def test_an_unscripted_request_is_explained_and_not_retried(provider, gpt, claude, gemini):
    for call in (
        lambda: response(gpt, False),
        lambda: message(claude, True),
        lambda: gemini.interactions.create(model="m", input="hi"),
        lambda: generated(gemini, True),
    ):
        with pytest.raises(Exception, match="nothing is scripted"):
            call()

    assert len(provider.requests) == 4
