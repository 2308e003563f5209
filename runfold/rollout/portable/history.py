"""A run's conversation, from the log, as a portable request."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from runfold.ledger import Ledger
from runfold.log.parts import join_parts
from runfold.producers.adapters.portable.form import Capability
from runfold.producers.adapters.portable.parts import Text
from runfold.producers.adapters.portable.settings import settings_of
from runfold.producers.adapters.portable.transcript import CITATIONS, HOSTED, REASONING, NotPortableError, Transcript
from runfold.producers.adapters.registry import model_apis, portable_form
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.privacy.secret_patterns import MASK
from runfold.producers.recording.request import fingerprint_of
from runfold.projections.views.models import CallView, RunView
from runfold.replay.playback.recording import parsed
from runfold.rollout.portable.client import says_scripted, tool_call
from runfold.rollout.portable.request import Request, UnsupportedError, refusing
from runfold.runtime.access import runtime_of
from runfold.schemas import Event, Kind, Reason, State
from runfold.schemas.text import joined
from runfold.workflows.context import ToolContext
from runfold.workflows.loop.resume import CannotResumeError, MissingFromLogError, latest_calls
from runfold.workflows.recorded_run import WAITING, conversation_calls, was_answered

_SIGNED: Final = re.compile(rb'(?<!\\)"(?:thoughtSignature|signature|encrypted_content)"\s*:\s*"[^"]')
_MADE_MEDIA: Final = re.compile(rb'(?<!\\)"inlineData"\s*:|"type"\s*:\s*"(?:image|audio|video|image_generation_call)"')


def recorded(ledger: Ledger, run_id: str | RunView, *, allow_redacted: bool = False) -> Request:
    """Returns the run's latest request and its reply. `left_behind` says what could not be kept.

    Raises `CannotResumeError` if the log lacks part of the conversation, or no portable part can hold it.
    """
    view = ledger.wait(run_id) if isinstance(run_id, str) else run_id
    return RunHistory(runtime_of(ledger).tool_context, view, allow_redacted=allow_redacted).request


def is_scripted(ledger: Ledger, run_id: str) -> bool:
    """Returns whether the scripted provider gave any reply in the run."""
    ledger.wait(run_id)
    return any(says_scripted(fact) for _, fact in runtime_of(ledger).reader(run_id).facts(Kind.CALL_ANSWERED))


class RunHistory:
    def __init__(self, tool_context: ToolContext, run: RunView, *, allow_redacted: bool = False) -> None:
        self._runtime, self._run, self._allow_redacted = tool_context.runtime, run, allow_redacted
        with self._explained():
            self._pieces = latest_calls(run, conversation_calls(run))
            self.last = self._pieces[-1]
            if self.last.reason == Reason.BACKGROUND or self.last.exchanges > 1:
                raise MissingFromLogError("its latest call is a background job")
        self.text = joined([call.text for call in self._pieces])
        self.asked = self.last.tool_requests if self.last.state in WAITING else []

    @functools.cached_property
    def request(self) -> Request:
        transcript = Transcript()
        with self._explained():
            chain, streams = self._chain()
            with refusing():
                for calls in chain:
                    body = self._read_request(transcript, calls[0].api or "", streams[calls[0].id])
                    self._read_reply(transcript, calls, [event for call in calls for event in streams[call.id][1:]])
                fields = settings_of(portable_form(self.last.api or ""), body, transcript, with_controls=False)
                return Request(**fields, **transcript.fields(transcript.opening))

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
        except (MissingFromLogError, UnsupportedError) as error:
            run_id, cause = self._run.run_id, str(error).rstrip(".")
            raise CannotResumeError(f"The conversation of the run {run_id!r} cannot be moved: {cause}.") from None

    def _chain(self) -> tuple[list[list[CallView]], dict[str, list[Event]]]:
        """Returns the calls that the provider held for the latest, and then that one, and the events of each."""
        reader, chain = self._runtime.folded(self._run.run_id), [self._pieces]
        facts = ((stream.id, fact) for stream in reader.run.streams.values() for fact in stream.facts)
        continues = {name: fact.detail.request.continues for name, fact in facts if fact.detail.request}
        earlier = reversed(self._run.calls[: self._run.calls.index(self._pieces[0])])
        while held := continues.get(chain[0][0].id):
            if not (link := next((call for call in earlier if call.provider_object_id == held), None)):
                raise MissingFromLogError(f"it continues {held}, which the provider holds and this run does not")
            chain.insert(0, [link])
        streams: dict[str, list[Event]] = {call.id: [] for calls in chain for call in calls}
        for event in join_parts(reader.events(streams)):
            streams[event.stream_id].append(event)
        return chain, streams

    def _read_request(self, transcript: Transcript, api: str, stream: list[Event]) -> Any:
        if not stream or stream[0].kind != Kind.CALL_STARTED:
            raise MissingFromLogError("one of its calls has left the log")
        if api not in model_apis():
            raise MissingFromLogError(f"its call was to {api}, which keeps the conversation itself")
        raw, detail = stream[0].raw, stream[0].detail
        if not (raw and detail and detail.request) or (body := parsed(raw)) is None:
            raise MissingFromLogError("a request was not kept whole")
        is_masked = detail.redacted and MASK in dump(body.get(portable_form(api).key))
        if is_masked or fingerprint_of(detail.request, raw) != detail.request.fingerprint:
            self._was_redacted(transcript)
        if any(body.get(name) for name in ("prompt", "cachedContent", "cached_content")):
            raise MissingFromLogError("it uses a prompt or a cache that the provider holds")
        portable_form(api).read(transcript, body)
        return body

    def _was_redacted(self, transcript: Transcript) -> None:
        if not self._allow_redacted:
            raise MissingFromLogError("part of it was redacted")
        transcript.left_behind.append("Part of the conversation was redacted.")

    def _read_reply(self, transcript: Transcript, calls: list[CallView], events: list[Event]) -> None:
        last = calls[-1]
        if last is self.last and last.state not in (State.COMPLETED, *WAITING):
            if last.reason != Reason.HTTP_ERROR and last.http_status is not None:
                transcript.left_behind.append(f"The last reply is left out: it ended {last.state} ({last.reason}).")
            return
        if any(event.detail and event.detail.redacted for event in events):
            self._was_redacted(transcript)
        raw = b"".join(event.raw or b"" for event in events)
        transcript.left_behind += [REASONING] * bool(last.reasoning or _SIGNED.search(raw))
        transcript.left_behind += [HOSTED] * any(call.hosted_tool_calls for call in calls)
        transcript.left_behind += [CITATIONS] * bool(last.citations)
        transcript.left_behind += ["Media that the model made is left out."] * bool(_MADE_MEDIA.search(raw))
        transcript.add("assistant", Text(text=joined([call.text for call in calls])))
        if last is self.last and last.approval_requests:
            raise NotPortableError("a provider's open request for approval")
        for request in last.tool_requests:
            if (call := tool_call(request)) is None:
                raise NotPortableError(f"a tool call of type {request.type}")
            transcript.add("assistant", call)
