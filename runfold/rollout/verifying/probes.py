"""One small experiment for each fact. A status of 200 proves nothing: each looks in the ledger for its evidence."""

import contextlib
import hashlib
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from runfold.ledger import Ledger
from runfold.producers.adapters.registry import APIS, portable_form
from runfold.producers.providers import JobRoutes
from runfold.producers.recording.offered_tools import common_name
from runfold.projections.views.models import CallView
from runfold.rollout import portable
from runfold.rollout.portable import Audio, Capability, Document, ErrorKind, Image, Message, Request, ToolOutput
from runfold.rollout.portable.renderer import at, merged, nested, used_by
from runfold.rollout.targets import Clients, Target
from runfold.rollout.verifying import samples
from runfold.rollout.verifying.records import TEXT, Status
from runfold.run import Run
from runfold.runtime.access import runtime_of
from runfold.schemas import Detail, Reason, RunfoldError, State

MAX_OUTPUT_TOKENS: Final = 2048
"""Room for a model that reasons before its one word."""

_THINKING_BUDGETS: Final = ("thinking.budget_tokens", "config.thinking_config.thinking_budget")
_REFUSING_STATUSES: Final = (400, 404, 405, 422, 501)
_ANSWERED: Final = (Reason.TOOL_REQUESTED, Reason.BACKGROUND, Reason.INVALID_OUTPUT, Reason.INVALID_ARGUMENTS)
_ECHO: Final = "The codeword is {}. Reply with the codeword alone."
_SEARCH: Final = "Search the web for the latest release of Python, and name it with your source."
_CACHED_LINES: Final = 700
"""Over 4,096 tokens, which is more than providers ask of a prefix before they cache it."""
_LEAST_AUDIO_TOKENS: Final = 20


class ProbeFailure(Exception):
    """Ends a probe that will not show its capability."""

    def __init__(self, detail: str, status: Status = Status.UNPROVEN) -> None:
        super().__init__(detail)
        self.status = status


class Probe:
    """The experiments, of which one is made in `run`. Each sends through the SDK, and raises `ProbeFailure`."""

    def __init__(
        self, ledger: Ledger, clients: Clients, target: Target, run: Run, timeout: float, *, is_agent: bool, first: bool
    ) -> None:
        self._runtime, self._clients, self._run = runtime_of(ledger), clients, run
        self._target, self._form, self._is_agent = target, portable_form(target.api), is_agent
        # A key that lacks a permission is the account's answer, once a plain request has gone through.
        self._refusals = {ErrorKind.INVALID_REQUEST, ErrorKind.NOT_FOUND, *([] if first else [ErrorKind.PERMISSION])}
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._word = samples.codeword()

    def echo(self, **fields: Any) -> CallView:
        self._word = samples.codeword()  # A new one each time, or a proxy's cache could answer.
        return self._says(self._ask(_ECHO.format(self._word), **fields))

    def image(self) -> None:
        colours = random.sample(list(samples.COLOURS), 4)
        picture = Image(data=samples.stripes(colours), media_type="image/png")
        question = f"Name the four stripes from left to right, and say nothing else. Use: {', '.join(samples.COLOURS)}."
        named = re.findall("|".join(samples.COLOURS), self._ask([_user(picture, question)]).text.lower())
        _expect(named == colours, "The reply does not name the image's stripes.")

    def audio(self) -> int:
        """Probes audio input. Models describe a bare tone badly, so the evidence is that it was counted as input."""
        question, sound = "Describe any sound in five words.", Audio(data=samples.tone(4), media_type="audio/wav")
        with_sound, silent = (self._ask(each).usage.input_tokens for each in ([_user(sound, question)], question))
        added = with_sound - silent if with_sound and silent else 0
        _expect(added >= _LEAST_AUDIO_TOKENS, "The audio was not counted among the input tokens.")
        return added

    def document(self, *capabilities: Capability) -> CallView:
        page = Document(data=samples.page(self._word), media_type="application/pdf", name="probe.pdf")
        call = self._ask([_user(page, "What is the codeword in the document?")], *capabilities)
        return self._says(call, "The reply lacks the word that is in the PDF.")

    def structured_output(self) -> None:
        field = {"answer": {"type": "string", "enum": [self._word]}}
        schema = {"type": "object", "properties": field, "required": ["answer"], "additionalProperties": False}
        call = self._ask("Answer in JSON.", output_schema=schema)
        _expect(call.structured_output == {"answer": self._word}, "The output does not fit the schema.")

    def streaming(self) -> None:
        headers = next((each.reply.headers for each in self._details(self.echo(stream=True)) if each.reply), {})
        _expect("stream" in headers.get("content-type", ""), "The reply came whole, and was no stream.")

    def application_state(self) -> None:
        noted = {"role": "assistant", "parts": "Noted."}
        call = self._ask([_user(f"The codeword is {self._word}."), noted, _user("Reply with the codeword alone.")])
        sent = next(each.request for each in self._details(call) if each.request)
        _expect(not sent.stored and sent.state_owner == "application", "The target's options have it stored.")
        self._says(call)

    def provider_state(self) -> None:
        self._ask(_ECHO.format(self._word), Capability.SERVER_STATE)
        _expect(self._reply.held, "The reply has no id to go on from.")
        call = self._ask("Reply with the codeword again.", Capability.SERVER_STATE, continues=self._reply.held)
        self._says(call, "It did not remember the earlier turn.")

    def tools(self) -> None:
        key = samples.codeword()
        parameters = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
        tools = [{"name": "look_up", "description": "Finds a codeword.", "parameters": parameters}]
        first = _user(f"Call look_up once with the key {key}, then reply with the codeword alone.")
        asked = [(each.name, each.arguments) for each in self._ask([first], tools=tools).tool_requests]
        is_right = self._reply.tool_calls and asked == [("look_up", {"key": key})]
        _expect(is_right, "The model did not ask for the tool as it was told to.")
        output = _user(ToolOutput(call_id=self._reply.tool_calls[0].id, content=f"The codeword is {self._word}."))
        self._says(self._ask([first, self._reply.message, output], tools=tools), "The reply lacks the tool's output.")

    def search(self) -> None:
        call = self._ask(_SEARCH, Capability.HOSTED_SEARCH)
        is_cited = not self._form.shows_searches and any(each.url for each in call.citations)
        _expect(_ran(call, "web_search") or is_cited, "The reply shows no search.")

    def code(self) -> None:
        question = f"Run code to find the SHA-256 of the ASCII text {self._word}, and reply with it in hex."
        call = self._ask(question, Capability.CODE_EXECUTION)
        _expect(_ran(call, "code_execution"), "The reply shows no code that ran.")
        digits = hashlib.sha256(self._word.encode()).hexdigest()[:16]
        _expect(digits in call.text.lower(), "Code ran, and the reply lacks the right hash.")

    def background(self) -> None:
        object_id, pause = self._begin(_ECHO.format(self._word), Capability.BACKGROUND), 0.25
        while self._fetch(object_id).reason == Reason.BACKGROUND:
            self.check_time()
            time.sleep(pause := min(pause * 2, 4))
        self._says(self._answered())

    def citations(self) -> None:
        """Probes citations: of a given document where the API cites those, and otherwise of what a search found."""
        if self._form.cites_documents:
            call = self.document(Capability.CITATIONS)
        else:
            call = self._ask(_SEARCH, Capability.HOSTED_SEARCH, Capability.CITATIONS)
        _expect(call.citations, "The reply cites nothing.")

    def caching(self) -> int:
        filler = "\n".join(f"Shelf {number} holds {number * 7 % 90 + 10} jars." for number in range(_CACHED_LINES))
        for _ in range(3):
            usage = self._ask(_ECHO.format(self._word), Capability.PROMPT_CACHING, instructions=filler).usage
            if usage.cached_input_tokens:
                return usage.cached_input_tokens
        raise ProbeFailure("The same long prompt was sent 3 times, and nothing came from a cache.")

    def latency(self) -> float:
        calls = [self.echo() for _ in range(3)]
        return round(max(((each.ended_at or each.started_at) - each.started_at).total_seconds() for each in calls), 3)

    def resend(self) -> None:
        calls = [self._says(self._ask(_ECHO.format(self._word))) for _ in range(2)]
        sent = next(each.request for each in self._details(calls[-1]) if each.request)
        _expect(sent.state_owner == "application", "The target's options add each request to a conversation.")

    def stored(self) -> None:
        call = self._fetch(self._begin(_ECHO.format(self._word), Capability.SERVER_STATE))
        _expect(self._says(call).exchanges > 1, "The fetch did not join the call.")

    def resume(self) -> None:
        arguments = portable.render(self._request(_ECHO.format(self._word), [Capability.BACKGROUND]), self._target)
        with self._stored_replies() as (replies, routes):
            with replies.create(**arguments, stream=True) as stream:
                cursor = getattr(next(iter(stream)), routes.cursor_field, None)
            object_id, fetch = self._latest().provider_object_id, getattr(replies, routes.sdk_fetch)
            _expect(None not in (object_id, cursor), "The stream's first event has no cursor to resume from.")
            with fetch(object_id, stream=True, **{routes.cursor_parameter: cursor}) as rest:
                for _ in rest:
                    self.check_time()
        _expect(self._says(self._answered()).exchanges > 1, "The resumed stream did not join the call.")

    def cancel(self) -> None:
        object_id = self._begin("Count from 1 to 300 in words.", Capability.BACKGROUND)
        try:
            self.cancel_running()
        except ProbeFailure:
            if self._fetch(object_id).reason == Reason.BACKGROUND:  # A job that has ended is refused too.
                raise
        call = self._latest() if self._latest().state == State.CANCELLED else self._fetch(object_id)
        _expect(call.reason != Reason.BACKGROUND, "The job went on after it was cancelled.")
        _expect(call.state == State.CANCELLED, "The job ended before it could be cancelled.", Status.INCONCLUSIVE)

    def _says(self, call: CallView, otherwise: str = "The reply lacks the codeword.") -> CallView:
        _expect(self._word in call.text.lower(), otherwise)
        return call

    def _request(self, messages: Any, capabilities: Iterable[Capability], **fields: Any) -> Request:
        """Returns a request that makes room for the target's own options, as the workflow's requests must.

        An output limit among them is lowered to the probes' own, which leaves room for a budget of thinking.
        """
        self.check_time()
        options, lowered = self._form.normalized(self._target.options), dict[str, Any]()
        named = {*capabilities, *used_by(self._form, options) - {Capability.BACKGROUND, Capability.MANAGED_AGENTS}}
        limit = MAX_OUTPUT_TOKENS + max(0, *(at(options, path) or 0 for path in _THINKING_BUDGETS))
        for path, name in self._form.reserved.items():
            if name == "max_output_tokens" and (own := at(options, path)):
                lowered = merged(lowered, nested(path, min(own, limit)))
        if self._is_agent:
            named.add(Capability.MANAGED_AGENTS)
        elif not lowered:
            fields["max_output_tokens"] = limit
        return Request(messages=messages, capabilities=frozenset(named), options={self._target.api: lowered}, **fields)

    def check_time(self, text: str = "") -> None:
        """Raises once the probe's time is over. As a stream's `on_text`, it closes the stream then."""
        if time.monotonic() > self._deadline:
            raise ProbeFailure(f"The probe had not ended after {self._timeout:g} s.", Status.INCONCLUSIVE)

    def _ask(self, messages: Any, *capabilities: Capability, stream: bool = False, **fields: Any) -> CallView:
        """Sends a request, and returns the recorded call. Raises `ProbeFailure` unless the provider answered."""
        request, watch = self._request(messages, capabilities, **fields), self.check_time
        self._reply = portable.send(self._run, self._clients, self._target, request, stream=stream, on_text=watch)
        if error := self._reply.error:
            said = f"{error.kind}{f' ({error.status})' if error.status else ''}: {error.message:.300}"
            raise ProbeFailure(said, Status.UNSUPPORTED if error.kind in self._refusals else Status.INCONCLUSIVE)
        return self._answered()

    def _latest(self) -> CallView:
        calls = self._runtime.view(self._run.run_id).calls
        _expect(calls, "The ledger saw no call. Tap the client that was given.", Status.INCONCLUSIVE)
        return calls[-1]

    def _answered(self) -> CallView:
        call = self._latest()
        if call.state != State.COMPLETED and call.reason not in _ANSWERED:
            raise ProbeFailure(f"The call ended {call.state} ({call.reason}).", Status.INCONCLUSIVE)
        return call

    def _details(self, call: CallView) -> list[Detail]:
        return [fact.detail for fact in self._runtime.reader(self._run.run_id).run.streams[call.id].facts]

    @contextlib.contextmanager
    def _stored_replies(self) -> Iterator[tuple[Any, JobRoutes]]:
        """Yields the SDK's resource for stored replies, and its routes. What it raises is judged by its HTTP status."""
        if (routes := APIS[self._target.api].jobs) is None:
            raise portable.UnsupportedError([f"{self._target.api} cannot fetch a reply by its id."])
        try:
            yield getattr(self._clients.client(self._target), routes.collection), routes
        except (ProbeFailure, RunfoldError, TimeoutError):
            raise
        except Exception as error:
            status = getattr(error, "status_code", None) or getattr(error, "code", None)
            verdict = Status.UNSUPPORTED if status in _REFUSING_STATUSES else Status.INCONCLUSIVE
            said = f"The provider answered {status}." if isinstance(status, int) else f"{type(error).__name__}."
            raise ProbeFailure(said, verdict) from error

    def _begin(self, prompt: str, capability: Capability) -> str:
        """Has the provider begin a reply that it stores, and returns its id."""
        arguments = portable.render(self._request(prompt, [capability]), self._target)
        with self._stored_replies() as (replies, _):
            object_id = str(replies.create(**arguments).id)
        if self._answered().reason != Reason.BACKGROUND and capability == Capability.BACKGROUND:
            raise ProbeFailure("The provider answered at once, and began no job.")
        return object_id

    def _fetch(self, object_id: str) -> CallView:
        with self._stored_replies() as (replies, routes):
            getattr(replies, routes.sdk_fetch)(object_id)
        return self._latest()

    def cancel_running(self) -> None:
        """Cancels any job that is running, which would go on being billed."""
        if (call := self._latest()).reason == Reason.BACKGROUND:
            with self._stored_replies() as (replies, _):
                replies.cancel(call.provider_object_id)


def _expect(condition: object, otherwise: str, status: Status = Status.UNPROVEN) -> None:
    if not condition:
        raise ProbeFailure(otherwise, status)


def _user(*parts: object) -> Message:
    return Message.model_validate({"role": "user", "parts": parts})


def _ran(call: CallView, tool: str) -> bool:
    return any(common_name(each.name) == tool and not each.is_error for each in call.hosted_tool_calls)


def _traced(what: str, read: Callable[[CallView], object]) -> tuple[Callable[[Probe], None], str]:
    lacking = f"The reply does not report {what}."
    return lambda probe: _expect(read(probe.echo()) is not None, lacking), f"The reply reports {what}."


PROBES: Final[dict[str, tuple[Callable[[Probe], object], str]]] = {
    TEXT: (Probe.echo, "It repeated a random word."),
    "modalities.image": (Probe.image, "It named four random stripes in order."),
    "modalities.audio": (Probe.audio, "4 seconds of audio added {} input tokens."),
    "modalities.document": (Probe.document, "It read a random word from a PDF."),
    "structured_output": (Probe.structured_output, "It gave a random value that only the schema held."),
    "streaming": (Probe.streaming, "A stream ran to the provider's terminal event."),
    "state_owner.application": (Probe.application_state, "It followed the request's own turns, without storing them."),
    "state_owner.provider": (Probe.provider_state, "It remembered a random word from a turn that was not sent again."),
    "tools.application": (Probe.tools, "It asked for a tool with the right arguments, and used its output."),
    "tools.hosted_search": (Probe.search, "The reply shows a search by the provider."),
    "tools.code_execution": (Probe.code, "Code ran, and gave the hash of a random word."),
    "background": (Probe.background, "A job outlived its request, and its result was fetched."),
    "citations": (Probe.citations, "The reply holds a citation."),
    "prompt_caching": (Probe.caching, "{:,} input tokens were read from the cache."),
    "trace.request_id": _traced("a request id", lambda call: call.request_id),
    "trace.served_model": _traced("the model that served it", lambda call: call.model),
    "trace.usage": _traced("final usage", lambda call: call.usage.certainty == "final" or None),
    "trace.cached_tokens": _traced("cached tokens", lambda call: call.usage.cached_input_tokens),
    "trace.reasoning_tokens": _traced("reasoning tokens", lambda call: call.usage.reasoning_tokens),
    "latency_seconds": (Probe.latency, "The slowest of 3 one-line replies took {:g} s."),
    "recovery.resend": (Probe.resend, "The same request was answered twice, without state at the provider."),
    "recovery.fetch": (Probe.stored, "A stored reply was fetched by its id."),
    "recovery.resume_stream": (Probe.resume, "A stream was dropped after its first event, and resumed to its end."),
    "recovery.cancel": (Probe.cancel, "A running job was cancelled."),
}
"""Each fact's experiment, and what it has shown if it returns. That has a place for any number that it returns."""
