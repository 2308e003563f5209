"""Where a request can go, and the official SDK that takes it there."""

import functools
import importlib
import operator
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, JsonValue

from runfold.ledger import Ledger
from runfold.producers.adapters.registry import conversation_form
from runfold.producers.providers import provider_name
from runfold.producers.tap._genai import http_options_of
from runfold.runtime.access import runtime_of
from runfold.schemas import Api, RunfoldError
from runfold.upstreams import Upstream, Upstreams
from runfold.util.config_files import Table, choices, digest
from runfold.workflows.loop.sdks import require_sdk_for

_Given = Mapping[str, Any] | None


class TargetError(RunfoldError):
    """No client can be made for a target."""


class Target(Table):
    """A model behind one API, in one account and region."""

    api: Api
    model: str = Field(min_length=1, max_length=256)
    upstream: str | None = None
    """The name in settings of its address and key. By default the API's provider."""
    account: str | None = None
    region: str | None = None
    api_revision: str | None = None
    options: dict[str, JsonValue] = {}
    """Arguments of the SDK's method, passed on as they are."""

    @property
    def provider(self) -> str:
        return provider_name(self.api)

    @property
    def upstream_name(self) -> str:
        return self.upstream or self.provider

    @property
    def identity(self) -> str:
        """What is observed of one target says nothing of another whose identity differs."""
        return digest([self.api, self.model, self.upstream_name, self.account, self.region, self.api_revision])


class Clients:
    """Tapped SDK clients, made from settings on first use.

    `given` and `given_async` hold your own tapped clients by upstream name, as Azure, Vertex and Bedrock need.
    `upstreams` stands in for those of the settings.
    """

    def __init__(
        self, ledger: Ledger, given: _Given = None, given_async: _Given = None, *, upstreams: Upstreams | None = None
    ) -> None:
        self._upstreams = upstreams
        self._ledger, self._given = ledger, {False: dict(given or {}), True: dict(given_async or {})}
        self._made: dict[tuple[str, str, str | None, bool], Any] = {}

    def client(self, target: Target, *, is_async: bool = False) -> Any:
        name = target.upstream_name
        if name in self._given[is_async]:
            return self._given[is_async][name]
        if name in self._given[not is_async]:  # The one in settings may be another cloud, with other terms.
            if target.provider == "gemini":
                return self._given[not is_async][name]
            lacking = "given_async" if is_async else "given"
            raise TargetError(f"The upstream {name} has a client of yours, but none in {lacking}. Give both.")
        if (key := (name, target.provider, target.api_revision, is_async)) not in self._made:
            if name not in (upstreams := self._known(name)):
                remedy = f"A new one needs RUNFOLD_UPSTREAM_{name.upper().replace('-', '_')}_URL."
                raise TargetError(f"There is no upstream {name!r} in settings. {choices(name, upstreams)} {remedy}")
            self._made[key] = self._new(target, upstreams[name], is_async)
        return self._made[key]

    def host(self, target: Target) -> str | None:
        """Returns the host that a target's requests would go to, with any port, or None if that is not known here."""
        name = target.upstream_name
        if client := self._given[False].get(name) or self._given[True].get(name):
            url = http_options_of(client).base_url if target.provider == "gemini" else client.base_url
        elif upstream := self._known(name).get(name):
            url = upstream.url
        else:
            return None
        return urlsplit(str(url)).netloc.rpartition("@")[2].lower()

    def method(self, target: Target, *, is_async: bool = False, stream: bool = False) -> Callable[..., Any]:
        """Returns the SDK's method that calls the model. With `stream`, it returns a stream."""
        require_sdk_for(target.api)
        client = self.client(target, is_async=is_async)
        if is_async and target.provider == "gemini":
            client = client.aio
        sdk_method = conversation_form(target.api).sdk_method
        streaming = sdk_method.streaming if stream else None
        path = f"{sdk_method.path.rpartition('.')[0]}.{streaming}" if streaming else sdk_method.path
        method: Callable[..., Any] = operator.attrgetter(path)(client)
        return functools.partial(method, stream=True) if stream and not streaming else method

    def _known(self, wanted: str) -> Upstreams:
        return self._upstreams or Upstreams.from_environment()

    def _new(self, target: Target, upstream: Upstream, is_async: bool) -> Any:
        """Makes a client. The key is the upstream's own, so that one provider's key never goes to another address."""
        ledger, url, revision = self._ledger, upstream.url, target.api_revision
        key = "playback" if runtime_of(ledger).recorder.playback else upstream.key  # A responder need have no key.
        if key is None:
            stem = upstream.name if upstream.provider else f"upstream_{upstream.name.replace('-', '_')}"
            raise TargetError(f"The upstream {upstream.name} has no key. Set RUNFOLD_{stem.upper()}_API_KEY.")
        if target.provider == "gemini":
            from google import genai

            options = ledger.genai_options(base_url=url, api_version=revision)
            return genai.Client(api_key=key, vertexai=False, http_options=options)
        sdk, is_openai = importlib.import_module(target.provider), target.provider == "openai"
        kind = getattr(sdk, ("Async" if is_async else "") + ("OpenAI" if is_openai else "Anthropic"))
        http = ledger.async_http_client() if is_async else ledger.http_client()
        client = kind(base_url=f"{url}/{revision or 'v1'}" if is_openai else url, api_key=key, http_client=http)
        if is_openai and upstream.provider != "openai":
            client.organization = client.project = None
        # The SDK adds those in OPENAI_CUSTOM_HEADERS or ANTHROPIC_CUSTOM_HEADERS, which may hold another address's key.
        client._custom_headers = {"anthropic-version": revision} if revision and not is_openai else {}
        return client
