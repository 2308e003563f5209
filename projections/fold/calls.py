"""Groups HTTP exchanges into calls, and works out how each call ended."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Final

from runfold.projections.fold.facts import Fact, StreamFacts
from runfold.projections.fold.order import Point, start_of
from runfold.schemas import Closing, Ending, Entry, Kind, Outcome, Purpose, Reason, Reply, Request, State, Usage
from runfold.schemas.vocabulary import BAD_STATES, RECORDED_HEADER, SEVERITY

CUTS: Final[dict[str, tuple[State, Reason]]] = {
    Ending.EOF: (State.INCOMPLETE, Reason.STREAM_CUT),
    Ending.CLOSED: (State.INCOMPLETE, Reason.READER_LEFT),
    Ending.ABANDONED: (State.INCOMPLETE, Reason.READER_LEFT),
    Ending.CANCELLED: (State.CANCELLED, Reason.READER_CANCELLED),
    Ending.BROKEN: (State.INCOMPLETE, Reason.CONNECTION_LOST),
    Ending.STOPPED: (State.INCOMPLETE, Reason.UNKNOWN_EVENT),
    Ending.WITHHELD: (State.INCOMPLETE, Reason.HOSTED_POLICY),
}
"""What an exchange that closed without a terminal event comes to, by how it closed."""

_JOB_TIMEOUT_MS: Final = Entry(workflow="").job_timeout_ms
DIED: Final = "died"
_OPEN: Final = Outcome(state=State.IN_PROGRESS, reason=Reason.CALL_OPEN)
_MISSING: Final = Outcome(state=State.IN_PROGRESS, reason=Reason.EVENTS_MISSING)
_NO_REPLY: Final = Outcome(state=State.FAILED, reason=Reason.CONNECTION_FAILED)
_UNSEEN_REQUEST: Final = Request()
_BEGAN: Final = attrgetter("stream.first_at", "stream.id")
_CERTAINTY: Final = {"final": 3, "partial": 2}

# When the exchanges of one call disagree, the report of the highest rank holds.
_FAILED_ERRAND, _LOCAL, _PENDING, _PROVIDER = range(4)


class ExchangeState:
    """What the facts of one HTTP exchange say."""

    __slots__ = (
        "closing",
        "ended_at",
        "error",
        "is_open",
        "job_ended",
        "model",
        "object_id",
        "outcome",
        "rank",
        "replayed",
        "reply",
        "request",
        "stream",
        "usage",
    )

    def __init__(self, stream: StreamFacts, *, is_dead: bool = False) -> None:
        self.stream = stream
        self.request = _UNSEEN_REQUEST
        self.reply: Reply | None = None
        self.object_id: str | None = None
        self.model: str | None = None
        self.usage: Usage | None = None
        self.error: Fact | None = None
        self.closing: Closing | None = None
        self.ended_at: int | None = None
        self.replayed = False
        status = terminal = None
        names_status = False
        for fact in stream.facts:
            detail = fact.detail
            if (outcome := detail.outcome) is not None:
                self.object_id = outcome.object_id or self.object_id
                self.model = outcome.model or self.model
                if fact.kind == Kind.STATUS:
                    status, self.replayed = outcome, self.replayed or outcome.replayed
                    if terminal and detail.item is None:  # Content followed the terminal event, and voided it.
                        terminal = self.ended_at = self.error = None
                elif fact.kind == Kind.TERMINAL:
                    names_status |= outcome.provider_status is not None
                    if not terminal or _badness(outcome) > _badness(terminal):
                        terminal, self.ended_at = outcome, fact.at
            elif fact.kind == Kind.CALL_STARTED:
                self.request = detail.request or self.request
            elif fact.kind == Kind.CALL_ANSWERED:
                self.reply = detail.reply
            elif fact.kind == Kind.USAGE and _certainty(detail.usage) >= _certainty(self.usage):
                self.usage = detail.usage
            elif fact.kind == Kind.ERROR:
                self.error = self.error or fact
            elif fact.kind == Kind.CALL_CLOSED and fact.seq == stream.last_seq:
                # A closing that events follow was a guess: the application took the stream up again.
                self.closing, self.ended_at = detail.closing, self.ended_at or fact.at
        if is_dead and self.closing is None:
            self.closing, self.ended_at = Closing(how=DIED), self.ended_at or stream.last_at
            terminal = terminal if terminal and terminal.state in BAD_STATES else None  # An error may have followed.
        self.rank, self.outcome = self._report(status, terminal)
        if self._says_nothing(terminal, names_status):
            self.rank = _FAILED_ERRAND
        self.is_open = self.closing is None and not self.request.errand
        """Whether it holds its run open. Nobody waits for an errand, since another can always be sent."""
        self.job_ended = terminal is not None and self.rank not in (_FAILED_ERRAND, _PENDING)
        if self.outcome.reason == Reason.GAP and self.request.streamed:
            self.job_ended = False  # A poll can still bring the whole of it.

    def _says_nothing(self, terminal: Outcome | None, names_status: bool) -> bool:
        """Returns whether the exchange says nothing of its job.

        An error that names neither the job nor its status is about the request that met it.
        """
        request, outcome = self.request, self.outcome
        if request.purpose == Purpose.CREATE:
            return False
        if self.rank == _PENDING:
            return request.errand
        if outcome.reason == Reason.PROVIDER_ERROR and self.error is not None and not names_status:
            return request.streamed or self.object_id is None
        if request.errand and request.streamed and outcome.reason == Reason.GAP:
            return True
        is_cut = terminal is None and not outcome.running
        was_stopped = self.closing is not None and self.closing.how in (Ending.STOPPED, Ending.WITHHELD)
        return is_cut and not was_stopped and (request.errand or not request.streamed)

    def _report(self, status: Outcome | None, terminal: Outcome | None) -> tuple[int, Outcome]:
        """Returns the outcome that the exchange reports, after its rank."""
        if self.closing is None or self.stream.has_gap:
            return _PENDING, _MISSING if self.stream.has_gap else _OPEN  # An error may yet follow a good terminal.
        how, joins = self.closing.how, self.request.purpose != Purpose.CREATE
        withheld = how in (Ending.STOPPED, Ending.WITHHELD)
        # An SDK hands on nothing of a reply that is not streamed, unless the connection holds to its end.
        was_lost = how == Ending.BROKEN and not (self.request.streamed or joins)
        if terminal is not None and not ((withheld or was_lost) and terminal.state not in BAD_STATES):
            if joins and terminal.reason == Reason.HTTP_ERROR:
                return _FAILED_ERRAND, terminal
            return _LOCAL if terminal.reason == Reason.GAP else _PROVIDER, terminal
        if status is not None and status.running and status.state != State.COMPLETED and not withheld:
            return _LOCAL, status
        if how == Ending.BROKEN and self.reply is None:
            return _FAILED_ERRAND if joins else _LOCAL, _NO_REPLY
        if how == DIED:
            return _LOCAL, Outcome(state=State.INCOMPLETE, reason=Reason.WRITER_DIED)
        state, reason = CUTS.get(how, CUTS[Ending.EOF])
        return _LOCAL, Outcome(state=state, reason=reason)

    def require_policy(self, version: str | None) -> None:
        """Discounts a job's good result, unless the hosted policy that the job began under has checked it."""
        is_unjudged = version is not None and self.request.hosted_policy != version
        if is_unjudged and self.outcome.state not in BAD_STATES and self.rank != _PENDING:
            self.rank, self.job_ended = _FAILED_ERRAND, False

    def end_job(self, outcome: Outcome) -> None:
        """Makes it the provider's word on how its job ended, which it shows together with other exchanges."""
        self.rank, self.outcome, self.job_ended = _PROVIDER, outcome, True

    @property
    def has_terminal(self) -> bool:
        return self.rank == _PROVIDER


def _badness(outcome: Outcome) -> int:
    return SEVERITY[outcome.state]


def _certainty(usage: Usage | None) -> int:
    return 0 if usage is None else _CERTAINTY.get(usage.certainty, 1)


@dataclass(slots=True)
class Call:
    """A create request with the redirects that it followed, then the polls, resumes and cancels that joined it."""

    exchanges: list[ExchangeState]
    deciding: ExchangeState = field(init=False)
    """The exchange whose report holds."""
    standing: bool = True

    def decide(self) -> None:
        """Chooses the exchange whose report holds."""
        # Of two terminals the worse holds, and the first of equals. Of other reports, the latest.
        best, *others = self._answering()
        for exchange in others:
            later_holds = not exchange.has_terminal or _badness(exchange.outcome) > _badness(best.outcome)
            if exchange.rank > best.rank or (exchange.rank == best.rank and later_holds):
                best = exchange
        self.deciding = best
        if best.has_terminal and len(self.exchanges) > 1 and self.is_job:
            for exchange in self.exchanges:  # Silent since the job's end was fetched: its reader has died.
                exchange.is_open &= exchange.stream.last_at > best.stream.last_at

    def _answering(self) -> list[ExchangeState]:
        """Returns the exchanges, less those whose redirect was followed."""
        if len(self.exchanges) == 1:
            return self.exchanges
        redirected = {each.request.redirected_from for each in self.exchanges}
        return [each for each in self.exchanges if each.stream.id not in redirected] or self.exchanges

    @property
    def created(self) -> ExchangeState:
        """The first exchange that was answered with anything but a redirect."""
        return self._answering()[0]

    @property
    def outcome(self) -> Outcome:
        return self.deciding.outcome

    @property
    def request(self) -> Request:
        return self.exchanges[0].request

    @property
    def input_digest(self) -> str | None:
        return self.request.input_digest

    @property
    def written_input(self) -> str | None:
        """The digest of its input as the application wrote it, which is the same whichever bundle serves it."""
        return self.request.written_inputs[-1] if self.request.written_inputs else self.input_digest

    @property
    def earlier_written_inputs(self) -> list[str]:
        return self.request.written_inputs[:-1] if self.request.written_inputs else self.request.earlier_inputs

    @property
    def started_at(self) -> int:
        return self.exchanges[0].stream.first_at

    @property
    def first_output_at(self) -> int | None:
        return min((at for each in self.exchanges if (at := each.stream.first_output_at) is not None), default=None)

    @property
    def output_exchanges(self) -> list[ExchangeState]:
        """The exchanges that hold its output.

        A resume from a cursor continues the output, and any other restarts it.
        """
        found: list[ExchangeState] = []
        for exchange in self.exchanges:
            goes_on = exchange.request.purpose == Purpose.RESUME and exchange.request.cursor is not None
            if (exchange.replayed or not goes_on) and exchange.stream.first_output_at is not None:
                found = []
            found.append(exchange)
            if exchange is self.deciding and exchange.has_terminal:
                break
        return found

    @property
    def start(self) -> Point:
        return start_of(self.exchanges[0].stream)

    @property
    def end(self) -> Point | None:
        return None if (ended_at := self.ended_at) is None else Point(self.deciding.stream, ended_at)

    def last_read(self, *, until_closed: bool) -> Point:
        """Returns its end, or the latest that is known of it. A reply that was merely left open was not read on."""
        stream, closing = self.deciding.stream, self.deciding.closing
        was_read_on = until_closed and closing is not None and closing.how != Ending.ABANDONED
        return Point(stream, stream.last_at) if was_read_on or self.end is None else self.end

    @property
    def was_left(self) -> bool:
        """Whether the application stopped reading it."""
        return self.outcome.reason in (Reason.READER_LEFT, Reason.READER_CANCELLED)

    def accepted_after(self) -> list[Point] | None:
        """Returns the points that a verdict must follow to accept the call, or None if no verdict can."""
        if (end := self.end) is None:
            return None
        has_failed = self.outcome.state in BAD_STATES and not self.was_left
        return [end if has_failed and self.input_digest else self.start]

    @property
    def ended_at(self) -> int | None:
        """When it ended. None while it is open, or may be running at the provider."""
        deciding = self.deciding
        if deciding.ended_at is None or deciding.rank == _PENDING or deciding.outcome.running:
            return None
        if self.may_be_running:
            return None
        return max(deciding.ended_at, self.started_at)  # Or a clock set back would let a call replace itself.

    @property
    def is_job(self) -> bool:
        first, exchanges = self.created, self.exchanges
        if first.request.background or first.outcome.running:
            return True
        return len(exchanges) > 1 and any(each.outcome.running for each in exchanges)

    @property
    def expires_at(self) -> int:
        """When a background job is no longer followed."""
        return self.started_at + max(self.request.job_timeout_ms or _JOB_TIMEOUT_MS, 0) * 1000

    @property
    def may_be_running(self) -> bool:
        """Whether it is a background job that can be fetched, and the provider has not said that it ended."""
        return self.is_job and self.object_id is not None and not any(each.job_ended for each in self.exchanges)

    @property
    def object_id(self) -> str | None:
        return self.exchanges[0].object_id or next((each.object_id for each in self.exchanges if each.object_id), None)

    @property
    def model(self) -> str | None:
        return self.deciding.model or next((each.model for each in self.exchanges if each.model), None)

    @property
    def usage(self) -> Usage | None:
        """One snapshot, however many exchanges report one: final outranks partial, then the latest holds."""
        if len(self.exchanges) == 1:
            return self.exchanges[0].usage
        return max((each.usage for each in reversed(self.exchanges)), key=_certainty)

    def may_replace(self, other: "Call") -> bool:
        """Returns whether it could take another call's place. A warm-up answers nothing."""
        return self is not other and (not self.request.warm_up or bool(other.request.warm_up))

    @property
    def is_fetched(self) -> bool:
        """Whether the run only looked at a call that another made. The run that made a call pays for it."""
        return not any(each.request.purpose == Purpose.CREATE for each in self.exchanges)

    @property
    def is_in_gateway(self) -> bool:
        """Whether it is a tap's record of a call that the run also has from a gateway, which pays for it."""
        reply = next((each.reply for each in reversed(self.exchanges) if each.request.purpose == Purpose.CREATE), None)
        return reply is not None and RECORDED_HEADER in reply.headers

    @property
    def usage_spent(self) -> Usage | None:
        """The usage that this run pays for."""
        return None if self.is_fetched or self.is_in_gateway else self.usage


def calls_of(exchanges: list[ExchangeState]) -> list[Call]:
    """Returns the calls in the order they began.

    Where a provider id was reused, a poll joins the latest call begun before it.
    """
    followers = {source: each for each in exchanges if (source := each.request.redirected_from)}
    if followers:
        ids = {each.stream.id for each in exchanges}
        firsts = [each for each in exchanges if each.request.redirected_from not in ids]
        chains = {each.stream.id: _redirects_from(each, followers) for each in firsts}
        chained = {each.stream.id for chain in chains.values() for each in chain}
        exchanges = firsts + [each for each in exchanges if each.stream.id not in chained]
    else:
        chains = {}
    creates = sorted([each for each in exchanges if each.request.purpose == Purpose.CREATE], key=_BEGAN)
    calls = [Call(chains.get(each.stream.id, [each])) for each in creates]
    if len(creates) < len(exchanges):
        others = [each for each in exchanges if each.request.purpose != Purpose.CREATE]
        calls = _joined_by(calls, [Call(chains.get(each.stream.id, [each])) for each in others])
    for call in calls:
        call.decide()
    return calls


def _redirects_from(first: ExchangeState, followers: dict[str, ExchangeState]) -> list[ExchangeState]:
    chain = [first]
    while (follower := followers.get(chain[-1].stream.id)) is not None:
        chain.append(follower)
    return chain


def _joined_by(created: list[Call], others: list[Call]) -> list[Call]:
    calls = list(created)
    by_id = {(call.request.api, call.created.object_id): call for call in reversed(created)}
    for call in sorted([*created, *others], key=beginning):
        request = call.request
        if request.purpose == Purpose.CREATE:
            by_id[request.api, call.created.object_id] = call
        elif request.target_id and (known := by_id.get((request.api, request.target_id))):
            known.exchanges += call.exchanges
            for exchange in call.exchanges:
                exchange.require_policy(known.request.hosted_policy)
        else:
            calls.append(call)
            by_id[request.api, request.target_id] = call
    return sorted(calls, key=beginning)


def beginning(call: Call) -> tuple[int, str]:
    """Returns the key by which calls are in the order they began."""
    stream = call.exchanges[0].stream
    return stream.first_at, stream.id
