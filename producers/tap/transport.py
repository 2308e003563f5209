"""The transport, for httpx2 and httpx, that records what passes through it."""

import asyncio
import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Final, NamedTuple, Protocol, Self

import anyio
import httpx2

from runfold.producers.context import current
from runfold.producers.recording.embeddings import sanitized_of
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.recorder import Recorder
from runfold.producers.recording.redirects import REDIRECTS, Redirect
from runfold.producers.recording.request import HOLD_HEADER, OutgoingRequest, SanitizedRequest
from runfold.producers.recording.serving import BUNDLE_HEADER, Attempt, Call, Destination
from runfold.producers.recording.spend import Hold, SpendRefusal
from runfold.producers.tap import batches, served
from runfold.producers.tap.body import BodyDecoder, ReadAhead
from runfold.producers.tap.detection import closes_at_stop_reason
from runfold.producers.tap.http_libraries import RECORDED, library_of, stream_type
from runfold.producers.tap.network import running_loop
from runfold.producers.tap.playback import OUTCOME_HEADER, PREFIX, misdirected
from runfold.producers.tap.retrying_sdks import raising, response_type, retries_our_errors
from runfold.schemas import Ending, RunfoldError

_REDIRECTED: Final = "runfold_redirect"
"""A client copies a request's extensions to the request that follows its redirect."""


class _SyncTransport(Protocol):
    def handle_request(self, request: Any) -> Any: ...


class _AsyncTransport(Protocol):
    async def handle_async_request(self, request: Any) -> Any: ...


Transport = _SyncTransport | _AsyncTransport


class _Redirected(NamedTuple):
    redirect: Redirect
    request: "weakref.ref[httpx2.Request]"
    current: OpenEntry | None


class _PendingRequest(NamedTuple):
    outgoing: OutgoingRequest
    entry: OpenEntry | None
    follows: Redirect | None

    def sanitized(self) -> SanitizedRequest:
        if self.follows is None:
            return sanitized_of(self.outgoing)
        return self.follows.sanitized_of(self.outgoing)

    @property
    def may_be_served(self) -> bool:
        return self.entry is not None and self.entry.serving is not None and self.outgoing.route.api is not None

    def attempt(self, call: Call) -> Attempt | None:
        """Returns what a rollout's bundle sends for it. One that follows a redirect is served as the first was."""
        if self.follows is not None:
            return self.follows.attempt and self.follows.attempt.redirected(call)
        entry = self.entry
        return entry.serving.calls.first_attempt(entry, call) if entry and entry.serving else None


def follows_redirect(request: httpx2.Request) -> bool:
    """Returns whether the request follows a redirect that a tap recorded. The same request, sent again, does not."""
    redirected = request.extensions.get(_REDIRECTED)
    return redirected is not None and redirected.request() is not request


class Tap(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """The recording transport.

    The run is that of the context in which a request is sent, wherever its reply is read.
    """

    def __init__(self, recorder: Recorder, inner: Transport) -> None:
        self._recorder = recorder
        self._inner: Any = recorder.playback or inner

    @property
    def recorder(self) -> Recorder:
        return self._recorder

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Google's SDK copies its options, and a transport in them.

    def handle_request(self, request: Any) -> Any:
        if not hasattr(self._inner, "handle_request"):
            raise TypeError(f"A sync client cannot use the async transport {type(self._inner).__name__}.")
        if served.is_building.get():
            raise served.BuiltRequest(request, self._inner)
        with _outermost(request) as is_outermost:
            if not is_outermost:
                return self._inner.handle_request(request)
            try:
                pending = self._pending(request)
                if not pending.may_be_served:
                    return self._record(request, pending)
                pending.outgoing.body = request.read()
                if (attempt := pending.attempt(self._call(request, pending))) is None:
                    return self._record(request, pending)
                return served.respond(request, attempt, functools.partial(self._send, request, pending))
            except SpendRefusal as refusal:
                return _refused(request, pending.outgoing, refusal)
            except RunfoldError as error:
                if retries_our_errors(request):
                    return raising(request, error)
                raise

    async def handle_async_request(self, request: Any) -> Any:
        if not hasattr(self._inner, "handle_async_request"):
            raise TypeError(f"An async client cannot use the sync transport {type(self._inner).__name__}.")
        if served.is_building.get():
            raise served.BuiltRequest(request, self._inner)
        with _outermost(request) as is_outermost:
            if not is_outermost:
                return await self._inner.handle_async_request(request)
            try:
                pending = self._pending(request)
                if not pending.may_be_served:
                    return await self._record_async(request, pending)
                pending.outgoing.body = await request.aread()
                call = self._call(request, pending)._replace(is_async=True)
                if (attempt := await anyio.to_thread.run_sync(pending.attempt, call)) is None:
                    return await self._record_async(request, pending)
                return await served.arespond(request, attempt, functools.partial(self._send_async, request, pending))
            except SpendRefusal as refusal:
                return _refused(request, pending.outgoing, refusal)
            except RunfoldError as error:
                if retries_our_errors(request):
                    return raising(request, error)
                raise

    def _call(self, request: httpx2.Request, pending: _PendingRequest) -> Call:
        origin = f"{request.url.scheme}://{pending.outgoing.host}"
        return Call(pending.outgoing, Destination(origin, self._inner, library_of(request)))

    def _send(self, request: httpx2.Request, pending: _PendingRequest, attempt: Attempt, sent: httpx2.Request) -> Any:
        tap, pending = self._for_attempt(pending, attempt, sent)
        return self._noting_redirect(attempt, request, sent, tap._record(sent, pending))

    async def _send_async(
        self, request: httpx2.Request, pending: _PendingRequest, attempt: Attempt, sent: httpx2.Request
    ) -> Any:
        tap, pending = self._for_attempt(pending, attempt, sent)
        return self._noting_redirect(attempt, request, sent, await tap._record_async(sent, pending))

    def _for_attempt(
        self, pending: _PendingRequest, attempt: Attempt, sent: httpx2.Request
    ) -> tuple["Tap", _PendingRequest]:
        sent.extensions[RECORDED] = True
        follows = None if attempt.outgoing.replaces else pending.follows
        tap = Tap(self._recorder, attempt.destination.transport)
        return tap, _PendingRequest(attempt.outgoing, pending.entry, follows)

    def _noting_redirect(self, attempt: Attempt, request: httpx2.Request, sent: httpx2.Request, response: Any) -> Any:
        if response.status_code in REDIRECTS:
            self._note(request, dataclasses.replace(sent.extensions[_REDIRECTED].redirect, attempt=attempt))
        return response

    def _record(self, request: httpx2.Request, pending: _PendingRequest) -> Any:
        outgoing, entry, _ = pending
        if outgoing.route.is_read or outgoing.route.batch:
            outgoing.body = request.read()
        self._admit(outgoing, entry)
        if not outgoing.route.is_read:
            hold = self._recorder.hold_other(outgoing, entry) if self._recorder.counts_other(outgoing, entry) else None
            _name_hold(request, hold)
            if creation := self._recorder.begin_batch(outgoing, entry, hold):
                return batches.create(self._inner, request, creation)
            with self._other(request, pending, hold) as answered:
                return answered(self._inner.handle_request(request))
        exchange = self._recorder.begin(pending.sanitized(), entry)
        _name_exchange(request, exchange)
        try:
            response = self._inner.handle_request(request)
            if self._is_misdirected(OUTCOME_HEADER in response.headers, entry):
                response.close()
                raise misdirected()
        except BaseException as error:
            exchange.end(_ending(error), error)
            raise
        return self._tapped(request, response, outgoing, exchange)

    async def _record_async(self, request: httpx2.Request, pending: _PendingRequest) -> Any:
        outgoing, entry, _ = pending
        if outgoing.route.is_read or outgoing.route.batch:
            outgoing.body = await request.aread()
        self._admit(outgoing, entry)
        if not outgoing.route.is_read:
            hold = await hold_other_async(self._recorder, outgoing, entry)
            _name_hold(request, hold)
            if creation := self._recorder.begin_batch(outgoing, entry, hold):
                return await batches.create_async(self._inner, request, creation)
            with self._other(request, pending, hold) as answered:
                return answered(await self._inner.handle_async_request(request))
        exchange = await begin_async(self._recorder, pending.sanitized(), entry)
        _name_exchange(request, exchange)
        try:
            response = await self._inner.handle_async_request(request)
            if self._is_misdirected(OUTCOME_HEADER in response.headers, entry):
                await response.aclose()
                raise misdirected()
        except BaseException as error:
            exchange.end(_ending(error), error)
            raise
        return self._tapped(request, response, outgoing, exchange)

    def _pending(self, request: httpx2.Request) -> _PendingRequest:
        ours, theirs = library_of(request), library_of(self._inner)
        if ours is not theirs and isinstance(self._inner, theirs.HTTPTransport | theirs.AsyncHTTPTransport):
            raise TypeError(f"A client of {ours.__name__} cannot use a transport of {theirs.__name__}.")
        outgoing, entry, follows = served.outgoing_of(request), self._recorder.current(), None
        if self._is_misdirected(outgoing.target.startswith(PREFIX), entry):
            raise misdirected()
        if follows_redirect(request):
            redirected: _Redirected = request.extensions[_REDIRECTED]
            outgoing.route = redirected.redirect.route_of(outgoing.route)
            if redirected.current is entry:  # Else the application has taken the request into another run.
                follows = redirected.redirect
                entry = follows.entry or entry
        if entry and entry.serving and any(name.startswith("runfold-") for name in outgoing.headers):
            request.headers[BUNDLE_HEADER] = "applied"  # It is on its way to a gateway, which must not do so again.
            outgoing.headers = {**outgoing.headers, BUNDLE_HEADER: "applied"}
        return _PendingRequest(outgoing, entry, follows)

    def _batch_entry(self, outgoing: OutgoingRequest, entry: OpenEntry | None) -> OpenEntry | None:
        """Returns the entry whose hosted policy holds, if this creates a batch.

        A thread may have outlived that entry.
        """
        if not outgoing.route.batch or outgoing.method != "POST":
            return None
        entry = entry or current.restricting(self._recorder.recorder_context)
        return entry if entry is not None and entry.hosted is not None else None

    def _admit(self, outgoing: OutgoingRequest, entry: OpenEntry | None) -> None:
        self._recorder.admit(outgoing, entry)
        if restricting := self._batch_entry(outgoing, entry):
            restricting.recorder_context.request_guard.admit_batch(restricting, SanitizedRequest(outgoing))

    @contextlib.contextmanager
    def _other(
        self, request: httpx2.Request, pending: _PendingRequest, hold: Hold | None
    ) -> Iterator[Callable[[httpx2.Response], Any]]:
        """Records a request that is no model call. What it yields takes the response, and returns it."""
        outgoing, entry = dataclasses.replace(pending.outgoing, body=b""), pending.entry
        upload = self._recorder.upload_for_batch(outgoing)
        with self._recorder.other(outgoing, entry, hold) as record, batches.uploading(request, upload):

            def answered(response: httpx2.Response) -> Any:
                record(response.status_code, response.headers)
                if response.status_code in REDIRECTS:
                    self._note(request, Redirect(outgoing))
                elif fetch := upload or self._recorder.fetch_of_batch(outgoing):
                    return batches.tapped(request, response, fetch, guards=bool(entry and entry.entry.consequential))
                return response

            yield answered

    def _note(self, request: httpx2.Request, redirect: Redirect) -> None:
        request.extensions[_REDIRECTED] = _Redirected(redirect, weakref.ref(request), self._recorder.current())

    def _tapped(
        self, request: httpx2.Request, response: httpx2.Response, outgoing: OutgoingRequest, exchange: ExchangeRecorder
    ) -> Any:
        """Returns a response whose body is recorded.

        It is a new one, because a transport may return one that it has read already, as a cache or a mock does.
        """
        exchange.answered(response.status_code, response.headers)
        if response.status_code in REDIRECTS:
            self._note(request, Redirect.of(outgoing, exchange))
        library, headers, source = library_of(request), response.headers, response.stream
        if was_read := response.is_stream_consumed:
            source = library.ByteStream(response.content)
        kind = ReadAhead if closes_at_stop_reason(request, outgoing.route) else BodyDecoder
        body_decoder = kind(exchange, None if was_read else headers, library)
        body = stream_type(_Body, library)(source, exchange, self._recorder, body_decoder)
        if body_decoder.hands_on_decoded or (was_read and "content-encoding" in headers):
            headers = library.Headers(
                [each for each in headers.raw if each[0].lower() not in (b"content-encoding", b"content-length")]
            )
        return response_type(request)(
            response.status_code, headers=headers, stream=body, extensions=response.extensions
        )

    def _is_misdirected(self, is_playback: bool, entry: OpenEntry | None) -> bool:
        """Returns whether a real ledger has met a playback.

        A recorded reply would have a real ledger run its tools a second time.
        """
        if not is_playback or self._recorder.playback is not None:
            return False
        if entry is not None:
            entry.met_playback = True
        return True

    def close(self) -> None:
        if hasattr(self._inner, "close"):
            self._inner.close()

    async def aclose(self) -> None:
        if hasattr(self._inner, "aclose"):
            await self._inner.aclose()


@contextlib.contextmanager
def _outermost(request: httpx2.Request) -> Iterator[bool]:
    """Yields whether this is the first tap that the request meets.

    One tap may lie beneath another, and a call is recorded once.
    """
    is_first = RECORDED not in request.extensions
    request.extensions[RECORDED] = True
    try:
        yield is_first
    finally:
        if is_first:
            request.extensions.pop(RECORDED, None)


async def begin_async(
    recorder: Recorder,
    sanitized: SanitizedRequest,
    entry: OpenEntry | None,
    given_up: Callable[[], Ending] = lambda: Ending.CANCELLED,
) -> ExchangeRecorder:
    """Begins an exchange without blocking the event loop.

    The thread that claims a request cannot be cancelled, so what it begins must still be ended.
    """
    if not recorder.may_wait(sanitized, entry):
        return recorder.begin(sanitized, entry)
    if running_loop() is None:  # Trio waits for a thread before it cancels.
        return await anyio.to_thread.run_sync(recorder.begin, sanitized, entry)
    begun = asyncio.ensure_future(asyncio.to_thread(recorder.begin, sanitized, entry))
    try:
        return await asyncio.shield(begun)
    except asyncio.CancelledError:
        with anyio.CancelScope(shield=True), contextlib.suppress(RunfoldError):
            (await begun).end(given_up(), httpx2.ConnectError("The request was given up before it was sent."))
        raise


async def hold_other_async(recorder: Recorder, outgoing: OutgoingRequest, entry: OpenEntry | None) -> Hold | None:
    if not recorder.counts_other(outgoing, entry):
        return None
    return await anyio.to_thread.run_sync(recorder.hold_other, outgoing, entry)


def _name_exchange(request: httpx2.Request, exchange: ExchangeRecorder) -> None:
    _name_hold(request, exchange.hold)
    if on_begin := request.extensions.pop(served.ON_BEGIN, None):
        on_begin(exchange.turn.stream_id)


def _name_hold(request: httpx2.Request, hold: Hold | None) -> None:
    if hold is not None and hold.id is not None:
        request.headers[HOLD_HEADER] = hold.id


def _refused(request: httpx2.Request, outgoing: OutgoingRequest, refusal: SpendRefusal) -> Any:
    library, (headers, body) = library_of(request), refusal.reply(outgoing)
    return library.Response(refusal.status, headers=headers, stream=library.ByteStream(body))


def _ending(error: BaseException) -> Ending:
    if isinstance(error, GeneratorExit):
        return Ending.CLOSED
    return Ending.BROKEN if isinstance(error, Exception) else Ending.CANCELLED


class _Body:
    """A reply's body, recorded as it is read.

    An ordinary run gets each chunk as it came. A consequential run gets whole frames, once they are judged.
    """

    def __init__(self, source: Any, exchange: ExchangeRecorder, recorder: Recorder, body_decoder: BodyDecoder) -> None:
        self._source, self._exchange, self._recorder, self._body_decoder = source, exchange, recorder, body_decoder

    def __iter__(self) -> Iterator[bytes]:
        exchange, read, monotonic = self._exchange, self._body_decoder.read_chunk, time.monotonic
        check_lease = exchange.entry.check_lease
        try:
            exchange.idle_since = None
            for chunk in self._source:
                if check_lease is not None:
                    check_lease()
                if passed := read(chunk):
                    exchange.idle_since = monotonic()
                    yield passed
                    exchange.idle_since = None
                if exchange.error is not None:
                    raise exchange.error
            if passed := self._body_decoder.read(None):
                yield passed
            if exchange.error is not None:
                raise exchange.error
        except BaseException as error:
            self._interrupted(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        exchange, read, monotonic = self._exchange, self._body_decoder.read_chunk, time.monotonic
        check_lease = exchange.entry.check_lease
        try:
            exchange.idle_since = None
            async for chunk in self._source:
                if check_lease is not None:
                    check_lease()
                if passed := read(chunk):
                    exchange.idle_since = monotonic()
                    yield passed
                    exchange.idle_since = None
                if exchange.error is not None:
                    raise exchange.error
            if passed := self._body_decoder.read(None):
                yield passed
            if exchange.error is not None:
                raise exchange.error
        except BaseException as error:
            self._interrupted(error)
            raise

    def _interrupted(self, error: BaseException) -> None:
        self._exchange.end(_ending(error), None if isinstance(error, GeneratorExit) else error)

    def close(self) -> None:
        self._exchange.end(Ending.CLOSED)
        self._source.close()
        if self._exchange.entry.closed:  # Nobody will leave a run after this call, and the process may end abruptly.
            self._recorder.commit()

    async def aclose(self) -> None:
        self._exchange.end(Ending.CLOSED)
        await self._source.aclose()

    def __del__(self) -> None:
        self._exchange.end(Ending.ABANDONED)
