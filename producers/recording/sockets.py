"""Records the messages of one WebSocket to a provider. It does no I/O: the tap and the gateway bring it the messages.

A `response.create` is recorded as the streamed POST that asks for the same, and its events as that reply's frames.
"""

import dataclasses
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

import msgspec

from runfold.producers.adapters import JsonError, Route, parse_json, route
from runfold.producers.adapters.base import HEARTBEATS
from runfold.producers.adapters.openai_responses.adapter import EVENTS
from runfold.producers.adapters.openai_responses.types import OPENING_EVENTS, TERMINAL_EVENTS
from runfold.producers.adapters.wire.json_text import dump, may_be_too_deep
from runfold.producers.adapters.wire.shapes import dig, label
from runfold.producers.context import current
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.recorder import Recorder
from runfold.producers.recording.request import SOCKET_KEY_HEADER, OutgoingRequest, SanitizedRequest
from runfold.producers.recording.spend import Hold
from runfold.schemas import Api, Ending, Purpose, RunfoldError, Unknown
from runfold.schemas.vocabulary import SOCKET_METHOD

UPLOADS: Final = frozenset(f"content_part_buffer.{each}" for each in ("create", "append", "delete"))
"""The client's messages that, like the upload of a file, start no model and no tool."""
ACKNOWLEDGEMENTS: Final = frozenset(
    {f"content_part_buffer.{each}" for each in ("created", "appended", "deleted")}
    | {f"response.steer.{each}" for each in ("accepted", "pending", "failed")}
    | {f"response.inject.{each}" for each in ("created", "failed")}
)
"""The server's events that belong to no reply."""

_SWITCHED: Final = 101
_REMEMBERED_LANES: Final = 256
_REMEMBERED_STEERS: Final = 256


class ClientMessage(NamedTuple):
    """A message from the application, as a request."""

    outgoing: OutgoingRequest
    lane: str | None = None
    steers: str | None = None
    """The id of the response to which the server may now begin a successor by itself."""
    is_paid: bool = False
    """It is no call, and may set a model to work all the same."""

    def sanitized(self) -> SanitizedRequest:
        sanitized = SanitizedRequest(self.outgoing)
        sanitized.request.headers["upgrade"] = "websocket"
        return sanitized


class _Response(msgspec.Struct):
    previous_response_id: Any = None


class _Envelope(msgspec.Struct):
    type: str = ""
    stream_id: str | None = None
    status: Any = None
    sequence_number: Any = None
    response: _Response | None = None


_decode_envelope: Final = msgspec.json.Decoder(_Envelope).decode


@dataclasses.dataclass(slots=True, eq=False)
class _Call:
    exchange: ExchangeRecorder
    frames: int = 0
    size: int = 0


@dataclasses.dataclass(slots=True)
class _Lane:
    """The calls with one `stream_id`, which the server answers in order."""

    calls: deque[_Call] = dataclasses.field(default_factory=deque)
    is_trailing: bool = False
    """Events may still come of a reply that is no longer recorded."""
    withholds: bool = False
    """Nobody judges those events, so the application may not have them."""


class WithheldEventError(Exception):
    """Carries the error to raise in place of an event, and the lane of that event."""

    def __init__(self, error: Exception, lane: str | None) -> None:
        self.error, self.lane = error, lane


class SocketRecorder:
    """Records one socket. Threads may share it.

    `check_reply` is given a reply's count of frames and bytes so far, and returns the error if that is too much.
    """

    def __init__(
        self,
        recorder: Recorder,
        host: str,
        target: str,
        headers: Mapping[str, str],
        check_reply: Callable[[int, int], Exception | None] = lambda frames, size: None,
    ) -> None:
        self._lock = threading.RLock()
        self._lanes: dict[str | None, _Lane] = {}
        self._recorder, self._check_reply = recorder, check_reply
        path, _, query = target.partition("?")
        self.handshake = OutgoingRequest(Route(purpose=Purpose.UNREAD), SOCKET_METHOD, host, path, query, headers)
        self.handshake.is_on_socket = True
        self.route = found = route("POST", path, query)
        self.is_read = found.api == Api.OPENAI_RESPONSES and found.purpose is Purpose.CREATE and not found.compaction
        self.reply_headers: Mapping[str, str] = {}
        self._noted: weakref.WeakKeyDictionary[OpenEntry, set[str | None]] = weakref.WeakKeyDictionary()
        self._noted_outside_runs: set[str | None] = set()
        self._steered: deque[str] = deque(maxlen=_REMEMBERED_STEERS)
        self._latest: OpenEntry | None = None
        self._readers = 0

    def name_key(self, key: str) -> None:
        """Takes the handshake's Sec-WebSocket-Key, by which a tap and a gateway count the socket's calls once."""
        self.handshake.headers = {**self.handshake.headers, SOCKET_KEY_HEADER: key}

    def read(self, message: bytes) -> ClientMessage | None:
        """Returns what a client's message asks for, or None if it only uploads content."""
        if not self.is_read:
            return ClientMessage(self.handshake)
        try:
            event = parse_json(message)
        except JsonError:
            event = None
        kind, lane = label(dig(event, "type")), dig(event, "stream_id")
        lane = lane if isinstance(lane, str) else None
        if kind in UPLOADS:
            return None
        if kind != "response.create":
            steers = label(dig(event, "previous_response_id"))
            only_stops = (kind or "").endswith((".cancel", ".interrupt"))
            return ClientMessage(self._unread(kind or "unreadable"), lane, steers, not only_stops)
        body = {name: value for name, value in event.items() if name not in ("type", "stream_id")} | {"stream": True}
        outgoing = dataclasses.replace(self.handshake, route=self.route, method="POST", body=dump(body).encode())
        return ClientMessage(outgoing, lane)

    def _unread(self, kind: str) -> OutgoingRequest:
        return dataclasses.replace(self.handshake, path=f"{self.handshake.path}#{kind}", query="")

    def admit_unread(self, outgoing: OutgoingRequest, entry: OpenEntry | None) -> None:
        """Raises if the run may have no traffic that nobody reads."""
        self._recorder.admit(outgoing, entry)
        restricting = entry or current.restricting(self._recorder.recorder_context)
        if restricting is not None and restricting.hosted is not None:
            sanitized = SanitizedRequest(outgoing)
            sanitized.fault = RunfoldError("runfold cannot read this WebSocket traffic.")
            restricting.recorder_context.request_guard.admit_batch(restricting, sanitized)

    def note_unread(self, outgoing: OutgoingRequest, entry: OpenEntry | None, hold: Hold | None = None) -> None:
        """Records, once for each entry, that it has had such traffic. Without a `hold`, a spend cap may refuse it."""
        noted = self._noted_outside_runs if entry is None else self._noted.setdefault(entry, set())
        if outgoing.path not in noted:
            if hold is None and not self.is_read and self._recorder.counts_other(outgoing, entry):
                hold = self._recorder.hold_other(outgoing, entry)
            noted.add(outgoing.path)
            with self._recorder.other(outgoing, entry, hold) as answered:
                answered(_SWITCHED, self.reply_headers)
        elif hold is not None:
            hold.end(_SWITCHED, None)

    def pass_unread(self, message: ClientMessage, entry: OpenEntry | None) -> None:
        """Admits and records a message that is no call. Under a spend cap it may wait for the database."""
        self.admit_unread(message.outgoing, entry)
        counts = message.is_paid and self._recorder.counts_other(message.outgoing, entry)
        hold = self._recorder.hold_other(message.outgoing, entry) if counts else None
        self.note_unread(message.outgoing, entry, hold)
        if self.is_read:
            self._latest = entry or self._latest
        if message.steers is not None:
            self._steered.append(message.steers)

    def expect(self, lane: str | None, exchange: ExchangeRecorder) -> None:
        """Takes a call that is the next to be sent."""
        with self._lock:
            if len(self._lanes) > _REMEMBERED_LANES:
                self._lanes = {name: each for name, each in self._lanes.items() if each.calls or each.is_trailing}
            self._lanes.setdefault(lane, _Lane()).calls.append(_Call(exchange))
            self._latest, exchange.idle_since = exchange.entry, None if self._readers else time.monotonic()

    def count_reader(self, change: int) -> None:
        """Notes that the application has begun (1) or ceased (-1) to wait for a message."""
        with self._lock:
            self._readers += change
            since = None if self._readers else time.monotonic()
            for call in self._calls():
                call.exchange.idle_since = since

    def _calls(self) -> list[_Call]:
        return [call for lane in self._lanes.values() for call in lane.calls]

    @property
    def open_calls(self) -> int:
        return len(self._calls())

    def received(self, message: bytes, reader: Callable[[], OpenEntry | None] = lambda: None) -> bool:
        """Records a server's message, and returns whether the application may have it. `reader` gives its run.

        It raises `WithheldEventError` at the message that stops a reply. The rest of that reply is dropped.
        """
        try:
            event = _Envelope() if may_be_too_deep(message) else _decode_envelope(message)
        except (msgspec.DecodeError, ValueError):
            event = _Envelope()
        if event.type in ACKNOWLEDGEMENTS:
            return True
        with self._lock:
            try:
                return self._route_event(event, message, reader)
            except Exception as error:
                raise WithheldEventError(error, event.stream_id) from None

    def _route_event(self, event: _Envelope, message: bytes, reader: Callable[[], OpenEntry | None]) -> bool:
        lane, kind = self._lanes.get(event.stream_id) or _Lane(), event.type
        is_rejection = kind == "error" and (event.sequence_number is None or event.status is not None)
        if is_rejection and (waiting := next((each for each in lane.calls if not each.frames), None)):
            return self._feed(lane, waiting, event, message)
        if kind == "response.created" or (kind == "response.queued" and not lane.calls):
            lane.is_trailing = False
        if lane.is_trailing:
            lane.is_trailing = kind not in TERMINAL_EVENTS and kind != "error"
            return not lane.withholds
        if lane.calls and not self._is_successor(event, lane.calls[0]):
            is_early = kind in HEARTBEATS and not lane.calls[0].frames
            return is_early or self._feed(lane, lane.calls[0], event, message)
        if kind == "error" or kind in HEARTBEATS:
            return True
        if kind not in EVENTS and event.stream_id is None and self._calls():
            self._feed_all(event, message)
        else:
            self._stray(lane, event, reader() or self._latest)
        return True

    def _is_successor(self, event: _Envelope, call: _Call) -> bool:
        """Returns whether the event opens a reply that the server began by itself, ahead of this call."""
        parent = event.response and event.response.previous_response_id
        is_steered = event.type in OPENING_EVENTS and not call.frames and parent in self._steered
        return is_steered and call.exchange.sanitized.request.continues != parent

    def _feed_all(self, event: _Envelope, message: bytes) -> None:
        """Gives an unknown event that names no lane to the reply of each, since it may be about any."""
        errors = []
        for lane in [each for each in self._lanes.values() if each.calls]:
            try:
                self._feed(lane, lane.calls[0], event, message)
            except RunfoldError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _stray(self, lane: _Lane, event: _Envelope, entry: OpenEntry | None) -> None:
        """Deals with an event that no call has asked for."""
        is_reply = event.type in EVENTS
        if is_reply and event.type not in TERMINAL_EVENTS:
            self._lanes[event.stream_id], lane.is_trailing, lane.withholds = lane, True, True
        if entry is not None:
            if entry.entry.consequential or not is_reply:
                kind = SanitizedRequest(self.handshake).credentials.text(event.type)[:256] or "unreadable"
                unknown = Unknown(category="event", type=kind, api=Api.OPENAI_RESPONSES.value)
                self._recorder.meet_unknown(entry, unknown, "It came on a WebSocket, outside any call's reply.")
            if is_reply:
                self.admit_unread(self._unread("response"), entry)
                self.note_unread(self._unread("response"), entry)
        lane.withholds = False

    def _feed(self, lane: _Lane, call: _Call, event: _Envelope, message: bytes) -> bool:
        exchange, is_first = call.exchange, not call.frames
        call.frames, call.size = call.frames + 1, call.size + len(message)
        is_last = event.type in TERMINAL_EVENTS or event.type == "error"
        is_refused = is_first and event.type == "error"
        error: Exception | None = None
        try:
            if exchange.entry.check_lease is not None:
                exchange.entry.check_lease()
            if exchange.ended and exchange.guards:
                raise RunfoldError("The ledger was closed, so a consequential run's reply can no longer be judged.")
            if too_much := self._check_reply(call.frames, call.size):
                if exchange.guards:
                    raise too_much
                exchange.end(Ending.BROKEN, too_much)
            elif is_refused and type(event.status) is int and 400 <= event.status < 600:
                exchange.answered(event.status, {**self.reply_headers, "content-type": "application/json"})
                exchange.feed(message)
            else:
                if is_first:
                    exchange.answered(200, {**self.reply_headers, "content-type": "text/event-stream"})
                    exchange.idle_since = None if self._readers else exchange.idle_since
                exchange.feed(b"data: " + b"\ndata: ".join(message.splitlines()) + b"\n\n")
            if is_last:
                exchange.end(Ending.EOF)
            error = exchange.error
        except Exception as raised:
            exchange.end(Ending.BROKEN, error := raised)
        if exchange.ended:
            lane.calls.remove(call)
            if not is_refused:  # An error in mid-reply may be followed by `response.failed`.
                lane.is_trailing = event.type not in TERMINAL_EVENTS
                lane.withholds = error is not None
        if error is not None:
            raise error
        return True

    def forget(self, exchange: ExchangeRecorder, error: BaseException) -> None:
        """Ends a call that could not be sent."""
        with self._lock:
            for lane in self._lanes.values():
                lane.calls = deque(call for call in lane.calls if call.exchange is not exchange)
        exchange.end(Ending.BROKEN, error)

    def end(self, how: Ending, error: BaseException | None = None) -> None:
        """Ends the calls that are open. What still comes of their replies is not recorded."""
        with self._lock:
            for lane in self._lanes.values():
                while lane.calls:
                    exchange = lane.calls.popleft().exchange
                    lane.withholds = exchange.guards or (lane.is_trailing and lane.withholds)
                    lane.is_trailing = True
                    exchange.end(how, error)

    def __del__(self) -> None:
        self.end(Ending.ABANDONED)
