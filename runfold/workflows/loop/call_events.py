"""What the tap records of one use of an SDK's method, as it comes: its retries, and Gemini's continuations too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

from runfold.producers.context.current import current_entry
from runfold.producers.recording.exchange import ExchangeRecorder
from runfold.producers.recording.turns import listener
from runfold.schemas import Draft, Ending, Event, Kind
from runfold.schemas.text import joined
from runfold.workflows.errors import WorkflowError

_HELD_BACK: Final = (Ending.STOPPED, Ending.WITHHELD)


class CallEvents:
    """It keeps the events in memory, so it waits for no worker and no capture."""

    def __init__(self, run_id: str) -> None:
        entry = current_entry()
        if entry is None or entry.closed or entry.owner.run_id != run_id:
            raise WorkflowError("Send a request directly inside the `with ledger.run(...)` that gave this run.")
        self._entry, self._run_id = entry, run_id
        self.streams: dict[str, list[Event]] = {}
        self.events: list[Event] = []
        self.is_emitting = False
        """Whether the caller has a piece of text in hand. If it raises, this stays set."""
        self.holds_text = False
        """While it is set, no text is handed on, since the reply may yet be dropped."""
        self._emitted = 0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = listener.set(self._collect)
        try:
            yield
        except BaseException:
            self._close()
            raise
        finally:
            listener.reset(token)

    def _collect(self, stream_id: str, drafts: Sequence[Draft], at: int) -> None:
        stream = self.streams.setdefault(stream_id, [])
        for draft in drafts:
            event = Event(
                run_id=self._run_id,
                stream_id=stream_id,
                seq=len(stream),
                at=draft.at or at,
                kind=draft.kind,
                text=draft.text,
                raw=None if draft.kind == Kind.CALL_STARTED else draft.raw,
                detail=draft.detail,
            )
            stream.append(event)
            self.events.append(event)

    def _close(self) -> None:
        """Ends what the SDK left open as it raised. Google's async generateContent leaves that to the collector."""
        for exchange in list(self._entry.live):
            if isinstance(exchange, ExchangeRecorder) and exchange.turn.stream_id in self.streams:
                exchange.end(Ending.CLOSED)

    @contextmanager
    def new_text(self) -> Iterator[list[str]]:
        """Gives the pieces of text that have come since the last time, unless the run's terms held the reply back."""
        self._entry.latest_turns()
        fresh = [] if self.holds_text else self.events[self._emitted :]
        self._emitted += len(fresh)
        if any(each.detail and each.detail.closing and each.detail.closing.how in _HELD_BACK for each in fresh):
            fresh = []
        token, self.is_emitting = listener.set(None), True  # The caller may call a model itself.
        try:
            yield [event.text for event in fresh if event.kind == Kind.TEXT_DELTA and event.text]
        finally:
            listener.reset(token)
        self.is_emitting = False

    @property
    def text(self) -> str:
        return joined([event.text for event in self.events if event.kind == Kind.TEXT_DELTA and event.text])


def reply_bytes(stream: list[Event]) -> bytes:
    """Returns the body of an exchange's reply, as it was on the wire."""
    return b"".join(event.raw or b"" for event in stream if event.kind != Kind.CALL_STARTED)
