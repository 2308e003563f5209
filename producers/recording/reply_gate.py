"""Stands between a bundle's reply and its caller: holds back what a rollout must judge first, and translates."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, Generic, Literal, TypeVar

from runfold.producers.adapters import ReplyReader, describe
from runfold.producers.recording.foreign_replies import ForeignReply, Headers
from runfold.producers.recording.request import OutgoingRequest, body_of
from runfold.producers.recording.turns import Turn
from runfold.schemas import Draft, Kind, RunfoldError, Unknown
from runfold.schemas.kinds import KindRole, kinds_with

if TYPE_CHECKING:
    from runfold.producers.adapters.portable.translator import ReplyTranslator

TranslatorFor = Callable[[int, str | None, str], "ReplyTranslator"]
"""Given a reply's status, content type and exchange."""
Successor = TypeVar("Successor")
Holds = Literal["nothing", "tool_requests", "tool_requests_and_head", "everything"]
"""A head that is held passes with the first text. Until then, another reply can take this one's place.

A stream's last events always wait for the review, because an SDK stops reading once it has them.
"""

_REQUEST_KINDS: Final = kinds_with(KindRole.REQUEST)
_TEXT_KINDS: Final = (Kind.TEXT_DELTA, Kind.REASONING)
_LAST_KINDS: Final = (Kind.TERMINAL, Kind.ERROR)
_REDIRECTS: Final = range(300, 400)
_OF_THE_WIRE: Final = ("content-encoding", "content-length", "transfer-encoding")


class BrokenReplyError(RunfoldError):
    """A reply cannot be passed on, for a cause that the caller's SDK would not raise by itself."""


class ReplyGate(Generic[Successor]):
    """Does no I/O, and takes decompressed bytes. `sent` is the request.

    `upstream` names where that went, unless it has the caller's own address and key.

    `review` is called once the reply has ended, with any error. It returns what is to take the reply's place, which it
    may only if nothing `has_passed`, or None to let the rest pass, or it raises.
    """

    def __init__(
        self,
        sent: OutgoingRequest,
        holds: Holds,
        review: Callable[["ReplyGate[Successor]", Exception | None], Successor | None],
        translator: TranslatorFor | None = None,
        upstream: str | None = None,
    ) -> None:
        self._sent, self.body, self._holds, self._review = sent, body_of(sent), holds, review
        self._translator_for, self._foreign = translator, ForeignReply(sent, upstream) if upstream else None
        self._is_streamed = describe(sent.route, self.body).streamed
        self.restart("")

    def restart(self, stream_id: str) -> None:
        """Takes note of the exchange that is begun. After a redirect there is another."""
        self.turn, self.status, self.has_passed = Turn(stream_id), 0, False
        self.unknown: list[Unknown] = []
        self._error: Draft | None = None
        self._reader: ReplyReader | None = None
        self._translator: ReplyTranslator | None = None
        self._held, self._passable, self._holds_rest, self._has_text = bytearray(), 0, False, False

    def begin(self, status: int, headers: Headers) -> bytes | None:
        """Takes the reply's head, and returns what `feed` does."""
        if status in _REDIRECTS and self._foreign:  # The caller would follow it with its own key.
            raise BrokenReplyError("The bundle's upstream redirects the call. Give its final address in settings.")
        self.status, self._headers = status, [each for each in headers if each[0] not in _OF_THE_WIRE]
        content_type = dict(headers).get("content-type")
        self._reader = ReplyReader(self._sent.route, self.body, status, content_type)
        if self._translator_for is not None:
            self._translator = self._translator_for(status, content_type, self.turn.stream_id)
        return self.feed(b"")

    @property
    def head(self) -> tuple[int, Headers]:
        """The caller's status and headers, once `feed` or `end` has returned bytes."""
        status, headers = self.status, self._headers
        if self._translator:
            status, translated = self._translator.head(dict(headers))
            headers = list(translated.items())
        return self._foreign.head(status, headers) if self._foreign else (status, headers)

    def feed(self, chunk: bytes) -> bytes | None:
        """Returns what the caller may have now, or None while it may not even have the head."""
        assert self._reader is not None
        self._held += chunk
        self._read(self._reader.feed(chunk))
        awaits_text = self._holds == "tool_requests_and_head" and not self._has_text
        if self._holds == "everything" or awaits_text or not self._is_streamed or self.status >= 300:
            return None
        passed, self.has_passed = bytes(self._held[: self._passable]), True
        del self._held[: self._passable]
        self._passable = 0
        passed = self._translator.feed(passed) if self._translator else passed
        return self._foreign.masked(passed) if self._foreign else passed

    def _read(self, drafts: list[Draft]) -> None:
        frame = 0
        for draft in drafts:
            if draft.raw is not None:
                self._passable, frame = self._passable + frame, len(draft.raw)
            is_request = bool(draft.arguments) or draft.kind in _REQUEST_KINDS
            self._holds_rest |= draft.kind in _LAST_KINDS or (is_request and self._holds != "nothing")
            self._error = draft if draft.kind == Kind.ERROR else self._error
            self._has_text |= draft.kind in _TEXT_KINDS
            if self._holds_rest:
                frame = 0
            if draft.detail and draft.detail.unknown:
                self.unknown.append(draft.detail.unknown)
            elif draft.detail:
                self.turn.update(draft, draft.detail)
        self._passable += frame

    def end(self, error: Exception | None) -> "bytes | Successor":
        """Returns the rest, or what takes the reply's place, or raises. It waits as long as `review` does."""
        if error is None and self.status in _REDIRECTS:
            return bytes(self._held)
        self._read(self._reader.finish(error is None) if self._reader else [])
        self.turn.close(was_stopped=False)
        if (successor := self._review(self, error)) is not None:
            return successor
        if error is not None:
            raise error
        rest = bytes(self._held)
        if translator := self._translator:
            rest = translator.feed(rest) + translator.finish(True)
            if translator.must_break:
                raise BrokenReplyError("The model's reply did not end well.")
        return self._foreign.ending(rest, self.status, self._error) if self._foreign else rest
