"""The official SDKs, over a transport that names each request's caller and reports the middle of each reply."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, Final

import anthropic
import httpx2
import openai
from google import genai

from benchmarks.crashes.resuming.model import CALLER_HEADER, SECOND_HALF, SENT_HEADER
from benchmarks.crashes.resuming.plans import Plan
from runfold import Ledger
from runfold.schemas import Api
from runfold.workflows import Outcome, converse

KEY: Final = "made-up-" + "0123456789abcdef" * 2

_SSL: Final = httpx2.create_ssl_context()
"""No request needs it, but each client would take a long time over one of its own."""
_KEYS: Final = {
    Api.OPENAI_CHAT: "messages",
    Api.ANTHROPIC_MESSAGES: "messages",
    Api.GEMINI_GENERATE_CONTENT: "contents",
}


class _Body(httpx2.SyncByteStream):
    def __init__(self, inner: Any, at_half: Callable[[], None]) -> None:
        self._inner, self._at_half = inner, at_half

    def __iter__(self) -> Iterator[bytes]:
        has_passed = False
        for chunk in self._inner:
            if not has_passed and (has_passed := SECOND_HALF.encode() in chunk):
                self._at_half()
            yield chunk

    def close(self) -> None:
        self._inner.close()


class _Transport(httpx2.HTTPTransport):
    def __init__(self, caller: Callable[[], str], at_half: Callable[[], None]) -> None:
        super().__init__(verify=_SSL)
        self._caller, self._at_half = caller, at_half

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.headers.update({CALLER_HEADER: self._caller(), SENT_HEADER: str(time.monotonic())})
        response = super().handle_request(request)
        response.stream = _Body(response.stream, self._at_half)
        return response


class Sdks:
    def __init__(self, ledger: Ledger, url: str, caller: Callable[[], str], at_half: Callable[[], None]) -> None:
        self._ledger, self._url, self._transport = ledger, url, _Transport(caller, at_half)

    def _options(self, path: str = "") -> dict[str, Any]:
        client = self._ledger.http_client(transport=self._transport)
        return {"base_url": self._url + path, "api_key": KEY, "http_client": client}

    @functools.cached_property
    def _openai(self) -> openai.OpenAI:
        return openai.OpenAI(**self._options("/v1"))

    @functools.cached_property
    def _anthropic(self) -> anthropic.Anthropic:
        return anthropic.Anthropic(**self._options())

    @functools.cached_property
    def _gemini(self) -> genai.Client:
        arguments = {name: {"transport": self._transport} for name in ("client_args", "async_client_args")}
        options = self._ledger.genai_options(base_url=self._url, **arguments)
        for each in (options.client_args, options.async_client_args):
            assert each is not None
            each |= {"verify": _SSL, "ssl": _SSL}
        return genai.Client(api_key=KEY, http_options=options)

    def _method(self, plan: Plan) -> Callable[..., Any]:
        match plan.api:
            case Api.OPENAI_RESPONSES:
                return self._openai.responses.create
            case Api.OPENAI_CHAT:
                return self._openai.chat.completions.create
            case Api.ANTHROPIC_MESSAGES:
                return self._anthropic.messages.create
            case Api.GEMINI_INTERACTIONS:
                return self._gemini.interactions.create
        models = self._gemini.models
        return models.generate_content_stream if plan.streams else models.generate_content

    def converse(self, run: Any, plan: Plan, *, begin: str | None = None, append: str | None = None) -> Outcome:
        """Runs the ready loop. With neither message, it goes on from the ledger."""
        request: dict[str, Any] = {"model": plan.order}
        if plan.api == Api.ANTHROPIC_MESSAGES:
            request["max_tokens"] = 99
        if plan.streams and plan.api != Api.GEMINI_GENERATE_CONTENT:
            request["stream"] = True
        if plan.background:
            request["background"] = True
        if begin:
            request[_KEYS.get(plan.api, "input")] = [_message(plan.api, begin)]
        if append:
            request["append"] = [_message(plan.api, append)]
        return converse(run, self._method(plan), **request)


def _message(api: Api, text: str) -> dict[str, Any]:
    if api == Api.GEMINI_GENERATE_CONTENT:
        return {"role": "user", "parts": [{"text": text}]}
    if api == Api.GEMINI_INTERACTIONS:
        return {"type": "user_input", "content": [{"type": "text", "text": text}]}
    return {"role": "user", "content": text}
