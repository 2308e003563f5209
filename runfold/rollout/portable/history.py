"""A run's conversation, from the log, as a portable request."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Final

from pydantic import ValidationError

from runfold.log.parts import join_parts
from runfold.producers.adapters import JsonError, parse_json
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.parts import Text
from runfold.producers.adapters.portable.settings import settings_of
from runfold.producers.adapters.portable.transcript import CITATIONS, HOSTED, REASONING, NotPortableError, Transcript
from runfold.producers.adapters.registry import model_apis, portable_form
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.privacy.secret_patterns import MASK
from runfold.producers.recording.request import fingerprint_of
from runfold.projections.views.models import CallView, RunView, ToolRequestView
from runfold.rollout.portable.collector import says_scripted, tool_call
from runfold.rollout.portable.request import Request
from runfold.runtime.access import runtime_of
from runfold.schemas import Event, Kind, Reason, State
from runfold.schemas.text import joined
from runfold.workflows.context import ToolContext
from runfold.workflows.loop.resume import CannotResumeError, MissingFromLogError, latest_calls
from runfold.workflows.recorded_run import conversation_calls, was_answered

if TYPE_CHECKING:
    from runfold.ledger import Ledger

_CALLS_AT_ONCE: Final = 16
_WAITING: Final = (State.WAITING_FOR_TOOL, State.WAITING_FOR_APPROVAL)
_SIGNED: Final = re.compile(rb'(?<!\\)"(?:thoughtSignature|signature|encrypted_content)"\s*:\s*"[^"]')
_MADE_MEDIA: Final = re.compile(rb'(?<!\\)"inlineData"\s*:|"type"\s*:\s*"(?:image|audio|video|image_generation_call)"')


def recorded(ledger: "Ledger", run_id: str, *, allow_redacted: bool = False) -> Request:
    """Returns the run's latest request and its reply. `left_behind` says what could not be kept.

    Raises `CannotResumeError` if the log lacks part of the conversation, or no portable part can hold it.
    """
    return RunHistory(runtime_of(ledger).tool_context, ledger.wait(run_id), allow_redacted=allow_redacted).request


def is_scripted(ledger: "Ledger", run_id: str) -> bool:
    """Returns whether the scripted provider gave any reply in the run."""
    ledger.wait(run_id)
    return any(says_scripted(fact) for _, fact in runtime_of(ledger).reader(run_id).facts(Kind.CALL_ANSWERED))


class RunHistory:
    def __init__(self, tool_context: ToolContext, run: RunView, *, allow_redacted: bool = False) -> None:
        self._tool_context, self._run, self._allow_redacted = tool_context, run, allow_redacted
        with self._explained():
            self._pieces = latest_calls(run, conversation_calls(run))
            if self._pieces[-1].reason == Reason.BACKGROUND or self._pieces[-1].exchanges > 1:
                raise MissingFromLogError("its latest call is a background job")
        self.last = self._pieces[-1]
        self._streams: dict[str, list[Event]] = {}

    def _stream(self, call: CallView) -> list[Event]:
        """Returns a call's events. One that is not of the latest is read with those just before it.

        Such a call is a link in a conversation that the provider holds, which is followed backwards.
        """
        if call.id not in self._streams:
            ids = [each.id for each in self._pieces]
            if call.id not in ids:
                ids = [each.id for each in self._run.calls]
                ids = ids[: ids.index(call.id) + 1][-_CALLS_AT_ONCE:]
            fresh: dict[str, list[Event]] = {each: [] for each in ids if each not in self._streams}
            for event in join_parts(self._tool_context.runtime.events(self._run.run_id, fresh)):
                fresh[event.stream_id].append(event)
            self._streams |= fresh
        return self._streams[call.id]

    @property
    def text(self) -> str:
        return joined([call.text for call in self._pieces])

    @property
    def asked(self) -> list[ToolRequestView]:
        return self.last.tool_requests if self.last.state in _WAITING else []

    @functools.cached_property
    def request(self) -> Request:
        with self._explained():
            transcript = Transcript()
            body = self._gather(transcript, self._pieces)
            fields = settings_of(portable_form(self.last.api or ""), body, transcript, with_controls=False)
            return Request(
                instructions=transcript.instructions_after(transcript.opening),
                messages=transcript.messages,
                left_behind=tuple(dict.fromkeys(transcript.left_behind)),
                **fields,
            )

    def resumed(self, request: Request) -> Request:
        """Returns `request` with the recorded conversation."""
        notes = [*self.request.left_behind, *self.lost_by(request)]
        return request.but(messages=self.request.messages, continues=None, left_behind=notes)

    def lost_by(self, request: Request) -> list[str]:
        """Returns a note for each thing that the recorded request asked for, and `request` does not."""
        was, tools = self.request, {tool.name for tool in request.tools}
        lost = [name for name in ("instructions", "output_schema") if getattr(was, name) and not getattr(request, name)]
        lost += sorted(was.capabilities - request.capabilities - {Capability.PROMPT_CACHING})
        lost += [f"the tool {tool.name}" for tool in was.tools if tool.name not in tools]
        return [f"The recorded request had {name}, and this one does not." for name in lost]

    def replaced_by(self, request: Request) -> str | None:
        """Returns the latest call's id, if it got no answer and `request`, resumed, asks for all that it did."""
        return None if was_answered(self.last) or self.lost_by(request) else self.last.id

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (MissingFromLogError, NotPortableError, ValidationError) as error:
            cause = str(error) if isinstance(error, MissingFromLogError) else f"it holds {error}"
            if isinstance(error, ValidationError):
                first = error.errors()[0]
                cause = f"its {error.title} has no portable {'.'.join(map(str, first['loc']))} ({first['msg']})"
            raise CannotResumeError(
                f"The conversation of the run {self._run.run_id!r} cannot be moved: {cause}."
            ) from None

    def _gather(self, transcript: Transcript, pieces: list[CallView]) -> Json:
        """Reads what the provider held first. Returns the body of the latest request."""
        chain = [pieces]
        while (held := self._held_by(chain[0][0])) is not None:
            before = self._run.calls[: self._run.calls.index(chain[0][0])]
            earlier = [call for call in before if call.provider_object_id == held]
            if not earlier:
                raise MissingFromLogError(f"it continues {held}, which the provider holds and this run does not")
            chain.insert(0, earlier[-1:])
        for calls in chain:
            if calls[0].api is None or calls[0].api not in model_apis():
                raise MissingFromLogError(f"its call was to {calls[0].api}, which keeps the conversation itself")
            body = self._body(calls[0], transcript)
            if any(body.get(name) for name in ("prompt", "cachedContent", "cached_content")):
                raise MissingFromLogError("it uses a prompt or a cache that the provider holds")
            portable_form(calls[0].api).read(transcript, body)
            self._reply(transcript, calls, is_latest=calls is pieces)
        return body

    def _started(self, call: CallView) -> Event:
        stream = self._stream(call)
        if not stream or stream[0].kind != Kind.CALL_STARTED:
            raise MissingFromLogError("one of its calls has left the log")
        return stream[0]

    def _held_by(self, call: CallView) -> str | None:
        detail = self._started(call).detail
        return detail.request.continues if detail and detail.request else None

    def _body(self, call: CallView, transcript: Transcript) -> Json:
        started = self._started(call)
        if not (started.raw and started.detail and (request := started.detail.request)):
            raise MissingFromLogError("a request was not kept whole")
        try:
            body: Json = parse_json(started.raw)
        except JsonError:
            raise MissingFromLogError("a request was not kept whole") from None
        is_masked = started.detail.redacted and MASK in dump(body.get(portable_form(call.api or "").key))
        if is_masked or fingerprint_of(request, started.raw) != request.fingerprint:
            self._was_redacted(transcript)
        return body

    def _was_redacted(self, transcript: Transcript) -> None:
        if not self._allow_redacted:
            raise MissingFromLogError("part of it was redacted")
        transcript.left_behind.append("Part of the conversation was redacted.")

    def _reply(self, transcript: Transcript, calls: list[CallView], *, is_latest: bool) -> None:
        last = calls[-1]
        if is_latest and last.state not in (State.COMPLETED, *_WAITING):
            if last.reason != Reason.HTTP_ERROR and last.http_status is not None:
                transcript.left_behind.append(f"The last reply is left out: it ended {last.state} ({last.reason}).")
            return
        events = [event for call in calls for event in self._stream(call)[1:]]
        if any(event.detail and event.detail.redacted for event in events):
            self._was_redacted(transcript)
        raw = b"".join(event.raw or b"" for event in events)
        transcript.left_behind += [REASONING] * bool(last.reasoning or _SIGNED.search(raw))
        transcript.left_behind += [HOSTED] * any(call.hosted_tool_calls for call in calls)
        transcript.left_behind += [CITATIONS] * bool(last.citations)
        transcript.left_behind += ["Media that the model made is left out."] * bool(_MADE_MEDIA.search(raw))
        transcript.add("assistant", Text(text=joined([call.text for call in calls])))
        if is_latest and last.approval_requests:
            raise NotPortableError("a provider's open request for approval")
        for request in last.tool_requests:
            if (call := tool_call(request)) is None:
                raise NotPortableError(f"a tool call of type {request.type}")
            transcript.add("assistant", call)
