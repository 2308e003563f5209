"""An open entry, which is one program's time inside a run, and the interfaces through which it reaches its ledger."""

import os
import secrets
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from runfold.log.records import EventBatch, RunKey
from runfold.producers.privacy.redaction import Redactor, redact
from runfold.producers.privacy.scrubber import scrub
from runfold.producers.recording.clock import current_clock
from runfold.producers.recording.exceptions import message_of, traceback_of
from runfold.producers.recording.request import OutgoingRequest, SanitizedRequest
from runfold.producers.recording.serving import Attempt, Call
from runfold.producers.recording.spend import BatchCost, Hold
from runfold.producers.recording.turns import Turn
from runfold.producers.recording.withholding import is_withheld, withhold
from runfold.producers.recording.writer import StreamWriter
from runfold.schemas import Closing, Detail, Draft, Ending, Entry, Kind, Order, Request, Unknown

_REMEMBERED_TURNS = 64
_REMEMBERED_SECRETS = 32


def new_id() -> str:
    """Returns an id that is random, so that neither a fork nor a restart repeats one."""
    return secrets.token_urlsafe(9)


class ExchangeObserver(Protocol):
    """Watches an exchange in which hosted tools matter."""

    def inspect(self, draft: Draft) -> Exception | None:
        """Returns the error to raise instead of handing on this draft's frame, if there is one."""

    def ended(self, turn: Turn, status: int | None, how: Ending, error: BaseException | None) -> None:
        """Records how the exchange ended. It is called again if a reply that seemed abandoned is read on."""


class RequestGuard(Protocol):
    """Applies hosted policies and read-only restrictions to the requests that go to providers."""

    def observe(self, entry: "OpenEntry", sanitized: SanitizedRequest) -> ExchangeObserver | None:
        """Raises if a model call may not be sent. Returns an observer if its reply must be checked."""

    def observe_job(self, entry: "OpenEntry", sanitized: SanitizedRequest, created: Request) -> ExchangeObserver | None:
        """Returns an observer for a fetch of the job that `created` began, if that had a hosted policy."""

    def lacks_check(self, created: Request) -> bool:
        """Returns whether the job's hosted policy has a `check_output` that this process does not hold."""

    def admit_batch(self, entry: "OpenEntry", sanitized: SanitizedRequest) -> None:
        """Raises unless the entry's hosted policy allows every call in the batch."""

    def admit_read_only(self, entry: "OpenEntry", outgoing: OutgoingRequest) -> None:
        """Raises unless a read-only run may send the request."""


class SpendGuard(Protocol):
    """Counts requests against caps. `payer` is the entry whose run and tenant they count for."""

    def counts_call(self, payer: "OpenEntry | None", sanitized: SanitizedRequest) -> bool:
        """Returns whether `admit_call` would ask the database."""

    def admit_call(self, payer: "OpenEntry", sanitized: SanitizedRequest) -> Hold | None:
        """Returns the hold of a call that counts, or raises `SpendRefusal`."""

    def counts_other(self, payer: "OpenEntry | None", outgoing: OutgoingRequest, *, for_anyone: bool = False) -> bool:
        """Returns whether a request that is no model call counts, or with `for_anyone` whether it may."""

    def admit_other(self, payer: "OpenEntry | None", outgoing: OutgoingRequest) -> Hold:
        """Returns the hold of such a request, or raises `SpendRefusal`."""

    def follow(self, sanitized: SanitizedRequest) -> Hold:
        """Returns what counts a job's cost in place of its estimate, should this fetch show it."""

    def cost_of_batch(self, batch_id: str) -> BatchCost | None:
        """Returns None unless the batch still counts by its estimate. It waits for the database."""

    @property
    def has_unstored(self) -> bool:
        """Whether a cost is known here, and not yet to other processes."""

    def store(self) -> None:
        """Waits until the database has those costs, unless it fails."""


class HostedRules(Protocol):
    """A `HostedPolicy`, as far as producers know it: they hand it on, and a `RequestGuard` applies it.

    One that is made without arguments refuses every hosted tool.
    """

    @property
    def version(self) -> str: ...


class RecorderContext(Protocol):
    """What entries need of their ledger. `Runtime` implements it, and its identity tells one ledger from another."""

    redactor: Redactor | None

    @property
    def spend_guard(self) -> SpendGuard | None:
        return None

    @property
    def request_guard(self) -> RequestGuard: ...

    @property
    def log_name(self) -> str:
        """Equal in two processes only if they write to one log."""

    def put(self, batch: EventBatch) -> None:
        """Queues events for the local log. It takes no lock, so a finalizer or a signal handler may call it."""

    def defer(self, run_id: str, work: Callable[[], None]) -> None:
        """Has `work` done within the local log's time between commits, and before the run's next events are in it."""

    def allowed_by(self, unknown: Unknown) -> str | None:
        """Returns who has allowed this unknown type, or None if nobody has."""

    def on_stop(self, run_id: str) -> None:
        """Blocks the tools of a consequential run that has met an unknown event."""

    def clean(self, drafts: Sequence[Draft], secrets: set[str] | None = None) -> None:
        """Scrubs and then redacts, in place, events that are no part of an exchange. The hook sees no credential."""
        scrub(drafts, secrets)
        if self.redactor and any(draft.text or draft.raw for draft in drafts):
            redact(drafts, self.redactor)


@dataclass(slots=True)
class Restriction:
    """What a rollout puts on a run, and so on its children. It changes when an attached run moves to another bundle."""

    scope: str
    """A block on it stops the run's writes."""
    read_only: bool
    halted: Callable[[], str | None] = lambda: None
    """Why no write may start now. It answers from memory."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The labels that its children get."""
    write_refused: threading.Event = field(default_factory=threading.Event)
    """Set once something was refused because the run is read-only."""
    pin_terms: str = ""
    """Set for an attached run, whose children are pinned with the same terms, so that they move with it."""
    stopped_at: int | None = None
    """When an attached run left a stopped bundle, in microseconds since 1970."""
    before_write: Callable[[], None] = lambda: None
    """Called as a write is proposed. It may wait for the database."""


class CallServing(Protocol):
    """Applies a rollout's bundle to the requests that a tap or the gateway is about to send."""

    def admit(self, outgoing: OutgoingRequest) -> None:
        """Moves the run to the stable bundle if no candidate can serve this request, such as a batch."""

    def first_attempt(self, entry: "OpenEntry", call: Call) -> Attempt | None:
        """Returns what to send for a model call, or None if that is the call itself. It may wait for the database."""


class EntryServing(Protocol):
    """How an attached rollout serves an entry, as far as the layers below it know."""

    restriction: Restriction
    calls: CallServing

    @property
    def labels(self) -> Mapping[str, str]: ...

    def begin(self, entry: "OpenEntry") -> None:
        """Takes note of the entry that has been opened."""

    def serves(self, model: object) -> bool:
        """Returns whether a call that asks for this model is the bundle's to serve."""

    def refresh(self) -> object:
        """Moves the run to the stable bundle if it must. It may wait for the log and the database."""


class OpenExchange(Protocol):
    """An HTTP exchange that has not ended."""

    idle_since: float | None

    def catch_up(self) -> None: ...

    def abandon_if_idle(self, seconds: float, *, unread_too: bool) -> None: ...

    def end(self, how: Ending, error: BaseException | None = None) -> object: ...


class OpenEntry:
    """An entry that this process has open.

    Its exchanges are the streams ID.1, ID.2 and so on, and its closing event says how many there were.

    A task may outlive the entry, and a forked child may inherit it. Their calls still belong to it; but a child's
    streams get random names, and only the process that opened the entry closes it.
    """

    def __init__(self, recorder_context: RecorderContext, run_id: str, entry: Entry) -> None:
        self.recorder_context, self.entry = recorder_context, entry
        self.owner = RunKey(run_id, entry.workflow, entry.tenant, entry.consequential)
        self.id = new_id()
        self.trial_context: object | None = None
        """A trial's own `ToolContext`, in place of the ledger's. Producers only ask whether there is one."""
        self.closed = self.is_suspended = False
        self.keeps_values = entry.capture == "full"
        """Whether its spans, exceptions and scores have content. A later entry of its run may end that."""
        self.stopped_by: Unknown | None = None
        self.hosted: HostedRules | None = None
        self.enclosing_run_ids: tuple[str, ...] = ()
        """The other runs that it was entered inside, the outermost first."""
        self.spend_cap = entry.terms.spend_cap if entry.terms else None
        self.capped_by: tuple[OpenEntry, ...] = ()
        """The entries around it that have a spend cap."""
        self.is_cap_stored = self.was_capped = False
        self.restrictions: tuple[Restriction, ...] = ()
        """The restrictions of the runs around it, and then its own."""
        self.serving: EntryServing | None = None
        """Set if a rollout is attached to its workflow, and has a bundle."""
        self.check_lease: Callable[[], None] | None = None
        """Inside a handler: raises once another process may have taken its run over."""
        self.unfinished: Exception | None = None
        """Inside a handler: what its entry raises once it has returned, since the run must not read completed."""
        self.masks_credential = False
        """Whether the model has been sent a restored conversation with a mask in place of a credential."""
        self.met_playback = False
        """One of its calls was aimed at a playback, though its ledger records for real."""
        self.live: set[OpenExchange] = set()
        self.turns: deque[Turn] = deque(maxlen=_REMEMBERED_TURNS)
        self.clock = current_clock()
        self.order = Order(clock=self.clock.id)
        """What it knows of the run before it. Its opening holds this."""
        self._beat_at = self.clock.now()
        self._secrets: deque[str] = deque(maxlen=_REMEMBERED_SECRETS)
        self._unbilled_tokens = 0
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._streams = 0
        self._own = self._writer(self.id)

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    @property
    def last_seq(self) -> int:
        """Returns the seq of the latest event in its own stream."""
        return self._own.last_seq

    @property
    def is_read_only(self) -> bool:
        return any(restriction.read_only for restriction in self.restrictions)

    def mark_write_refused(self) -> None:
        for restriction in self.restrictions:
            restriction.write_refused.set()

    def open(self, labels: dict[str, str]) -> None:
        self.append(Kind.ENTRY_OPENED, Detail(entry=self.entry, labels=labels or None, order=self.order))

    def new_stream(self) -> StreamWriter:
        if self.is_inherited:
            return self._writer(f"{self.id}.{new_id()}")
        with self._lock:
            self._streams += 1
            return self._writer(f"{self.id}.{self._streams}")

    def latest_turns(self) -> list[Turn]:
        """Returns its latest model calls, with all that the application has read of them."""
        for exchange in list(self.live):
            exchange.catch_up()
        return list(self.turns.copy())

    def add_tokens(self, tokens: int) -> None:
        if not self.is_inherited:
            with self._lock:
                self._unbilled_tokens += tokens

    def take_unbilled_tokens(self) -> int:
        """Returns the tokens that its model calls have used since this was last asked."""
        if self.is_inherited:
            return 0
        self.latest_turns()
        with self._lock:
            tokens, self._unbilled_tokens = self._unbilled_tokens, 0
            return tokens

    def _writer(self, stream_id: str) -> StreamWriter:
        return StreamWriter(
            self.recorder_context.put,
            self.owner,
            stream_id,
            keeps_content=self.entry.capture == "full",
            clock=self.clock,
        )

    def append(self, kind: Kind, detail: Detail | None = None, text: str | None = None, at: int | None = None) -> None:
        """Writes an event to the entry's own stream, or to a new one if another process writes that."""
        drafts = [Draft(kind, text, detail)]
        self.recorder_context.clean(drafts)
        (self.new_stream() if self.is_inherited else self._own).write(drafts, at)

    def note_secrets(self, found: set[str]) -> None:
        """Takes note of credentials that a tool or a span was given. An exception may carry one out of that stream."""
        if found:
            self._secrets.extend(found.difference(self._secrets.copy()))

    def clean_closing(self, closing: Draft, error: BaseException | None, found: set[str]) -> None:
        """Cleans the last event of a stream whose credentials are `found`, and gives it the error's traceback."""
        if error is not None:
            found = found.union(self._secrets.copy())
        self.recorder_context.clean([closing], found)
        if error is not None and self.may_store(error):
            closing.raw = traceback_of(error, self.recorder_context.clean, found)

    def may_store(self, error: BaseException) -> bool:
        """Returns whether the error's message and traceback may be stored."""
        return self.keeps_values and not is_withheld(error)

    def stored_message(self, error: BaseException | None) -> str | None:
        return message_of(error) if error is not None and self.may_store(error) else None

    def hand_on(self, error: BaseException | None) -> None:
        """Takes note of an error that may leave the run, so that no other run stores what this one may not."""
        if not self.keeps_values:
            withhold(error)

    def beat_if_due(self) -> None:
        """Writes a heartbeat if one is due.

        A sweeper goes by the system's time, so a heartbeat bears that time once it has stepped forward.
        """
        at = self.clock.now() + max(self.clock.lag(), 0)
        if abs(at - self._beat_at) >= self.entry.expire_after_ms * 1000 // 3:
            self._beat_at = at
            self.append(Kind.HEARTBEAT, at=at)

    def close(self, error: BaseException | None) -> None:
        if self.is_inherited:
            return
        for exchange in list(self.live):
            exchange.abandon_if_idle(0, unread_too=error is not None)
        with self._lock:
            if self.closed:
                return
            self.closed = True
            left = Ending.SUSPENDED if self.is_suspended else Ending.RETURNED
            how, error_type = (left, None) if error is None else (Ending.RAISED, type(error).__name__[:256])
            closing = Closing(how=how, error_type=error_type, streams=self._streams)
        draft = Draft(Kind.ENTRY_CLOSED, self.stored_message(error), Detail(closing=closing))
        self.clean_closing(draft, error, set())
        self._own.write([draft])


class SystemEntry(OpenEntry):
    """Stands in for an entry when runfold itself fetches or cancels a job. It is never opened: its exchanges are
    streams of the run that stand alone, so none becomes the run's latest entry, and a crash leaves none open."""

    def new_stream(self) -> StreamWriter:
        return self._writer(new_id())
