"""One way to run the loop on any API."""

import asyncio

from runfold.schemas import Api
from runfold.workflows import aconverse, converse
from tests.apis import SDK_APIS
from tests.sdks import Sdks

KEYS = dict.fromkeys(SDK_APIS, "input") | {
    Api.OPENAI_CHAT: "messages",
    Api.ANTHROPIC_MESSAGES: "messages",
    Api.GEMINI_GENERATE_CONTENT: "contents",
}
ENTRY = {"run_id": "r", "tenant": "acme", "principal": "agent", "consequential": True}


def method(sdks, api, sync=True):
    if api == Api.ANTHROPIC_MESSAGES:
        return (sdks.anthropic if sync else sdks.async_anthropic).messages.create
    if api in (Api.OPENAI_RESPONSES, Api.OPENAI_CHAT):
        client = sdks.openai if sync else sdks.async_openai
        return client.chat.completions.create if api == Api.OPENAI_CHAT else client.responses.create
    client = sdks.gemini if sync else sdks.gemini.aio
    return client.interactions.create if api == Api.GEMINI_INTERACTIONS else client.models.generate_content


def talk(ledger, url, tools, api=Api.OPENAI_RESPONSES, *, prompt="Refund 1042", sync=True, entry=None, **request):
    """Without a prompt, it resumes."""
    sdks = Sdks(ledger, url)
    request = {"model": "m"} | ({"max_tokens": 9} if api == Api.ANTHROPIC_MESSAGES else {}) | request
    if "offers" in request:
        request["tools"] = request.pop("offers")
    if prompt is not None:
        request[KEYS[api]] = [{"role": "user", "content": prompt}] if KEYS[api] == "messages" else prompt
    run = ledger.run("refunds", tools=tools, **ENTRY | (entry or {}))

    async def in_a_task():
        async with run:
            return await aconverse(run, method(sdks, api, sync=False), **request)

    if not sync:
        return asyncio.run(in_a_task())
    with run:
        return converse(run, method(sdks, api), **request)


def reads(outcome_or_view):
    return outcome_or_view.state, outcome_or_view.reason
