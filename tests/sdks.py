"""One way to make a call of any API through its official SDK.

An SDK takes about a second to import, so a test's child process imports only the one that it calls.
"""

import functools

from runfold.schemas import Api, Kind
from runfold.schemas.decoding import Decoder

KEY = "sk-test-0a1b2c3d4e5f6a7b8c9d0e1f"


class Sdks:
    def __init__(self, ledger, url, model="m"):
        self.ledger, self.url, self.model = ledger, url, model

    @functools.cached_property
    def openai(self):
        import openai

        return openai.OpenAI(api_key=KEY, base_url=self.url + "/v1", http_client=self.ledger.http_client())

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(api_key=KEY, base_url=self.url, http_client=self.ledger.http_client())

    @functools.cached_property
    def async_openai(self):
        import openai

        return openai.AsyncOpenAI(api_key=KEY, base_url=self.url + "/v1", http_client=self.ledger.async_http_client())

    @functools.cached_property
    def async_anthropic(self):
        import anthropic

        return anthropic.AsyncAnthropic(api_key=KEY, base_url=self.url, http_client=self.ledger.async_http_client())

    @functools.cached_property
    def gemini(self):
        from google import genai

        return genai.Client(api_key=KEY, http_options=self.ledger.genai_options(base_url=self.url))

    def start(self, api=Api.OPENAI_RESPONSES, streamed=True, prompt="hi", *, sync=True):
        """The SDK's reply or stream, unread; with `sync=False`, an awaitable of it."""
        messages, common = [{"role": "user", "content": prompt}], {"model": self.model, "stream": streamed}
        if api == Api.ANTHROPIC_MESSAGES:
            client = self.anthropic if sync else self.async_anthropic
            return client.messages.create(max_tokens=9, messages=messages, **common)
        if api in (Api.OPENAI_RESPONSES, Api.OPENAI_CHAT):
            client = self.openai if sync else self.async_openai
            if api == Api.OPENAI_CHAT:
                return client.chat.completions.create(messages=messages, **common)
            return client.responses.create(input=prompt, **common)
        client = self.gemini if sync else self.gemini.aio
        if api == Api.GEMINI_INTERACTIONS:
            return client.interactions.create(input=prompt, **common)
        generate = client.models.generate_content_stream if streamed else client.models.generate_content
        return generate(model=self.model, contents=prompt)

    def call(self, api=Api.OPENAI_RESPONSES, streamed=True, prompt="hi"):
        reply = self.start(api, streamed, prompt)
        return list(reply) if streamed else reply

    async def acall(self, api=Api.OPENAI_RESPONSES, streamed=True, prompt="hi"):
        reply = await self.start(api, streamed, prompt, sync=False)
        return [event async for event in reply] if streamed else reply


def logged(ledger, kind=None):
    """The events in a ledger's log of record."""
    ledger.flush()
    records = ledger._runtime.backend.read(from_start=True, follow=False)
    return [event for event in map(Decoder().event, (each.value for each in records)) if kind in (None, event.kind)]


def stored_bytes(ledger):
    """All that the log holds, decompressed."""
    ledger.flush()
    return b"".join(record.value for record in ledger._runtime.backend.read(from_start=True, follow=False))


def reply_bytes(events):
    """The frames of the one call among the events."""
    start = max(event.seq for event in events if event.kind == Kind.CALL_ANSWERED)
    return b"".join(event.raw or b"" for event in events if "." in event.stream_id and event.seq > start)
