"""Writes a reply of one API in the form of another: bytes in, bytes out, and no I/O."""

import math
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Final

from runfold.producers.adapters.portable.error_kinds import ErrorKind, error_kind
from runfold.producers.adapters.portable.parts import FUNCTION_CALLS, ID_FOR_ALL, ToolCall
from runfold.producers.adapters.portable.reply_writer import End
from runfold.producers.adapters.reader import ReplyReader
from runfold.producers.adapters.registry import APIS, portable_form
from runfold.producers.adapters.routes import Route
from runfold.producers.adapters.wire.json_text import dump, parse_text
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.providers import PROVIDERS, provider_name
from runfold.schemas import Api, Draft, Kind, Outcome, Purpose, Reason, State
from runfold.schemas.text import joined
from runfold.schemas.vocabulary import SCRIPTED_HEADER

_ENDS: Final[dict[str, End]] = {
    State.COMPLETED: "done",
    Reason.TOOL_REQUESTED: "tools",
    **dict.fromkeys((Reason.TOKEN_LIMIT, Reason.PROVIDER_LIMIT, Reason.PAUSED), "limit"),
    **dict.fromkeys((Reason.REFUSAL, Reason.CONTENT_FILTER), "blocked"),
}
"""By a call's reason, or its state if it has none. Any other ending is an error to the caller."""
_CODES: Final = {ErrorKind.TOO_LONG: "context_length_exceeded", ErrorKind.QUOTA: "insufficient_quota"}
"""OpenAI's, on which applications act. The other APIs' errors have no such codes."""
_PASSED_ON: Final = ("retry-after", "retry-after-ms", "x-should-retry", SCRIPTED_HEADER)
_REQUEST_IDS: Final = ("x-request-id", "request-id")
_RETRY_DELAY: Final = re.compile(rb'"retryDelay"\s*:\s*"(\d{1,6}(?:\.\d+)?)s"')
"""Google gives its hint in the error's body."""


class ReplyTranslator:
    """Text is passed on as it comes. Tool calls and the stop wait for the end, when the adapter has judged the reply.

    `target` is the API that answers and the body that it was sent. `status` and `content_type` are its reply's.
    `source_id` ends the id that the caller gets. `model` is the target's, where only its path names it.
    `as_array` streams one JSON array, as generateContent does without `alt=sse`.
    """

    def __init__(
        self,
        api: str,
        body: Json,
        source_id: str,
        target: tuple[str, Json],
        *,
        streamed: bool,
        status: int,
        content_type: str | None,
        model: str = "",
        as_array: bool = False,
    ) -> None:
        self._api, self._as_array, self._is_stream = api, as_array, streamed and status < 300
        self._reader = ReplyReader(Route(Api(target[0]), Purpose.CREATE), target[1], status, content_type)
        self.writer = portable_form(api).writer(body, target[1].get("model") or model, source_id)
        self._status = 200 if status < 300 else 502 if status < 400 else 503 if status == 529 else status
        self._outcome: Outcome | None = None
        self._error: Draft | None = None
        self._pieces: dict[str, list[str]] = {Kind.TEXT_DELTA: [], Kind.REFUSAL: []}
        self._retry_after: dict[str, str] = {}
        self._calls: list[Draft] = []
        self._restated: str | None = None
        self._is_open = self._has_frames = False
        self.must_break = False
        """After `finish`: the stream ends in an error that the caller's SDK would not raise. Break the connection."""

    def head(self, headers: Mapping[str, str]) -> tuple[int, dict[str, str]]:
        """Returns the status and headers for the caller, given the target's. Unless it streams, `finish` first."""
        given = {name.lower(): value for name, value in headers.items()}
        kept = self._retry_after | {name: given[name] for name in _PASSED_ON if name in given}
        kept |= {name: given[found] for found in given.keys() & _REQUEST_IDS for name in _REQUEST_IDS}
        is_sse = self._is_stream and not self._as_array
        return self._status, kept | {"content-type": "text/event-stream" if is_sse else "application/json"}

    def feed(self, chunk: bytes) -> bytes:
        """Returns what can be sent, given the next decompressed bytes of the target's reply."""
        return self._take(self._reader.feed(chunk))

    def finish(self, clean: bool) -> bytes:
        """Returns the rest. `clean` is a real EOF, as against a broken connection."""
        sent, writer = self._take(self._reader.finish(clean)), self.writer
        ending = (self._outcome.reason or self._outcome.state) if self._outcome else Reason.STREAM_CUT
        said = joined(self._pieces[Kind.TEXT_DELTA])
        writer.text = said if self._restated is None else self._restated
        if ending not in _ENDS:
            return sent + self._failure(ending)
        if self._is_stream and not writer.text.startswith(said):
            return sent + self._failure("text_retracted")
        writer.end, refusal = _ENDS[ending], joined(self._pieces[Kind.REFUSAL])
        if writer.end == "tools":
            try:
                writer.calls = _calls_of(self._calls)
            except ValueError:
                return sent + self._failure(Reason.INVALID_ARGUMENTS)
        if writer.has_refusals:
            writer.refusal = refusal
        else:
            writer.text += refusal
        if not self._is_stream:
            return dump(writer.body()).encode()
        rest = writer.delta(writer.text[len(said) :], is_first=not said) if writer.text != said else ()
        return sent + self._frames([*rest, *writer.closing()]) + self._trailer(writer.trailer)

    def _take(self, drafts: list[Draft]) -> bytes:
        texts = self._pieces[Kind.TEXT_DELTA]
        known = len(texts)
        for draft in drafts:
            detail = draft.detail
            if self._status >= 400 and (delay := _RETRY_DELAY.search(draft.raw or b"")):
                self._retry_after = {"retry-after": str(math.ceil(float(delay[1])))}
            if draft.kind == Kind.TEXT_SNAPSHOT:
                self._restated = draft.text or ""
            elif draft.kind == Kind.TEXT_DELTA and self._restated is not None:
                self._restated += draft.text or ""
            elif draft.kind in self._pieces and draft.text:
                self._pieces[draft.kind].append(draft.text)
            elif draft.kind == Kind.TOOL_REQUEST:
                self._calls.append(draft)
            elif draft.kind == Kind.ERROR:
                self._error = draft
            elif detail and detail.usage:
                self.writer.usage = detail.usage
            elif detail and detail.outcome:
                self._outcome = detail.outcome if draft.kind == Kind.TERMINAL else None  # A status voids a terminal.
                self.writer.model = detail.outcome.model or self.writer.model
        if not self._is_stream:
            return b""
        deltas = (self.writer.delta(texts[index], is_first=not index) for index in range(known, len(texts)))
        return self._frames([*self._opening(), *(frame for frames in deltas for frame in frames)])

    def _opening(self) -> Iterable[Json]:
        was_open, self._is_open = self._is_open, True
        return () if was_open else self.writer.opening()

    def _frames(self, frames: Iterable[Json], name: str | None = None) -> bytes:
        lines = []
        for frame in map(self.writer.numbered, frames):
            if self._as_array:
                lines.append(f"{',' if self._has_frames else '['}{dump(frame)}\n")
            else:
                event = name or frame.get(self.writer.name_key or "")
                lines.append(f"event: {event}\n" * bool(event) + f"data: {dump(frame)}\n\n")
            self._has_frames = True
        return "".join(lines).encode()

    def _trailer(self, of_events: bytes) -> bytes:
        return b"]" if self._as_array else of_events

    def _failure(self, cause: str) -> bytes:
        fault = self._error.detail.error if self._error and self._error.detail else None
        code = str((fault and (fault.code or fault.type)) or cause)
        message = (self._error and self._error.text) or f"runfold: The model's reply did not end well ({cause})."
        status = self._status if self._status >= 400 else 502
        code = _CODES.get(error_kind(status, fault.type if fault else None, code, message), code)
        error = PROVIDERS[provider_name(self._api)].error_body(status, code, message)
        if not self._is_stream:
            self._status = status
            return dump(error).encode()
        event = APIS[self._api].error_event
        self.must_break = not event.is_raised
        return self._frames([event.data(error, code)], "error" if event.is_named else None) + self._trailer(b"")


def _calls_of(drafts: list[Draft]) -> list[ToolCall]:
    """Returns the calls, each with an id of its own that every API takes back. Raises `ValueError`."""
    calls: dict[str, ToolCall] = {}
    for draft, tool in ((each, each.detail.tool) for each in drafts if each.detail and each.detail.tool):
        if tool.type not in FUNCTION_CALLS:
            raise ValueError(f"A call of type {tool.type} is no function's.")
        is_fit = tool.call_id not in calls and ID_FOR_ALL.fullmatch(tool.call_id or "")
        call_id = str(tool.call_id) if is_fit else f"call_{secrets.token_hex(12)}"
        calls[call_id] = ToolCall(id=call_id, name=tool.name or "", arguments=parse_text(draft.text or "{}"))
    if not calls:
        raise ValueError("The reply asks for a tool, and names none.")
    return list(calls.values())
