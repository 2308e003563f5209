"""Bundles without files, and the official SDKs over a transport that a test answers."""

import functools
import json
import operator

import anthropic
import httpx2
import openai
import pytest
from google import genai

from runfold.producers.adapters.registry import conversation_form
from runfold.rollout.bundles import Bundle
from tests.rollout.portable.samples import at

_answering = []


def bundle(api, model="m", **fields):
    names = {"name": "b", "workflow": "w", "target_name": "t", "fixtures": "none"}
    return Bundle(target=at(api, model), adapters={}, **names, **fields)


@functools.cache
def _client(provider):
    transport, url = httpx2.MockTransport(lambda request: _answering[0](request)), "http://provider.invalid"
    if provider == "gemini":
        options = {"base_url": url, "client_args": {"transport": transport}, "retry_options": {"attempts": 1}}
        return genai.Client(api_key="k", vertexai=False, http_options=options)
    made = anthropic.Anthropic if provider == "anthropic" else openai.OpenAI
    return made(api_key="k", base_url=url, max_retries=0, http_client=httpx2.Client(transport=transport))


def sdk_call(api, answer, arguments, path=None):
    """Calls the SDK's method, or the one at `path`. `answer` gives the response to its request."""
    _answering[:] = [answer]
    method = operator.attrgetter(path or conversation_form(api).sdk_method.path)
    return method(_client(api.partition(".")[0]))(**arguments)


def sent(api, arguments):
    """Returns the body that the official SDK sends for these arguments."""
    bodies = []

    def refuse(request):
        bodies.append(json.loads(request.content))
        return httpx2.Response(400, json={"error": {"message": "Seen."}})

    with pytest.raises(Exception, match="Seen"):
        sdk_call(api, refuse, arguments)
    return bodies[0]
