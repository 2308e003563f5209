"""The loop's decisions. It sends and runs nothing itself, so the sync and the async loop share it."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

from runfold.producers.adapters.conversation import ConversationForm
from runfold.producers.adapters.pieces import ASSISTANT, USER, pieces_in
from runfold.producers.adapters.request_body import alternatives
from runfold.producers.adapters.requests import requested_output
from runfold.producers.adapters.wire.json_text import parse_text
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.adapters.wire.streamed import frames_in
from runfold.producers.context.current import current_entry
from runfold.producers.recording.failover import replacing
from runfold.producers.recording.turns import Turn
from runfold.projections.views.models import ToolRequestView
from runfold.schemas import Kind, Reason, State, ToolStatus
from runfold.schemas.causes import Cause, CauseKind
from runfold.workflows.context import tool_context_of
from runfold.workflows.errors import WorkflowError
from runfold.workflows.guard import contracts_of
from runfold.workflows.late_requests import may_wait
from runfold.workflows.loop.call_events import CallEvents, reply_bytes
from runfold.workflows.loop.lease import ConversationLease
from runfold.workflows.loop.outcome import Outcome, texts_of
from runfold.workflows.loop.reading import is_stream
from runfold.workflows.loop.refusals import without_refused
from runfold.workflows.loop.resume import (
    CannotResumeError,
    Restored,
    check_answer_is_latest,
    lost_turn,
    restore,
    was_handed_on,
    was_read,
)
from runfold.workflows.loop.sdks import job_fetcher, require_sdk_to_continue
from runfold.workflows.loop.steps import Ask, LoopRun, Poll, Step, Wait
from runfold.workflows.loop.tool_runs import Stop, ToolRuns, answers_to
from runfold.workflows.recorded_run import WAITING, RecordedRun, is_answer
from runfold.workflows.results import ToolResult
from runfold.workflows.tool_requests import requests_in

UNSEEN: Final = (
    "The ledger did not see the model call, so no tool was run. Give the SDK's client "
    "http_client=ledger.http_client(), ledger.async_http_client() or http_options=ledger.genai_options()."
)
_RUNNING: Final = (State.IN_PROGRESS, Reason.BACKGROUND)
_MESSAGE_LOST: Final = (State.INCOMPLETE, "message_lost")


@dataclass(frozen=True)
class LoopReply:
    """A reply, and the ledger's judgement of it."""

    state: str
    reason: str | None
    bodies: list[Json]
    requests: list[ToolRequestView]
    cut_text: str | None = None
    """The text of a stream that did not end, of which no body is made."""

    @property
    def has_ended(self) -> bool:
        """Returns whether the model has ended or paused its turn, so that the conversation goes on from this reply."""
        return is_answer(self.state, self.reason) or self.reason == Reason.PAUSED


class Conversation:
    def __init__(
        self,
        run: LoopRun,
        form: ConversationForm,
        create: Callable[..., Any],
        request: Mapping[str, Any],
        max_turns: int,
        *,
        offers_tools: bool = True,
        append: Any = None,
    ) -> None:
        """Prepares the first request. Without `offers_tools`, the request already lists the run's tools."""
        entry = current_entry()
        if entry is None or entry.closed or entry.owner.run_id != run.run_id:
            raise WorkflowError("Call the loop directly inside the `with ledger.run(...)` that gave this run.")
        if type(max_turns) is not int or max_turns < 1:
            raise WorkflowError(f"max_turns is a whole number from 1, not {max_turns!r:.50}.")
        self._run, self._entry, self._form, self._max_turns = run, entry, form, max_turns
        self._tool_context, self.create, self._fetch_job = tool_context_of(entry), create, job_fetcher(form, create)
        contracts = contracts_of(run.tools)
        self._has_writes = any(each.writes for each in contracts.values())
        self._tools = ToolRuns(self._tool_context, run.run_id, contracts, self._check_lease)

        settings = dict(request)
        self._unsent: Any = settings.pop(form.key, None)
        """The conversation as the next request holds it."""
        self._links = {name: settings.pop(name) for name in form.links if name in settings}
        offered = [each.render(form.api) for each in contracts.values() if offers_tools]
        self._settings = form.with_tools(settings, offered)
        self._wire = form.wire_body(self._settings)
        if alternatives(self._wire) > 1:
            raise WorkflowError(
                "The loop takes one reply at a time, so not several choices. In a loop of your own, use "
                "run.tool_requests() and run.execute()."
            )
        self._added = [] if append is None else _messages(form, append)
        self._late: list[ToolResult] = []
        """With `_added`, the news that the next request brings the model."""
        self._history: list[Any] = []
        self._reply: Any = None
        self._replaces: str | None = None
        self._asks_for_less = False
        """Its request is known to lack part of the recorded one, so its answer does not make up for that one's."""
        self._reply_id: str | None = None
        self._answers_while_waiting = self._is_repeat = False
        self._is_mid_turn = False
        """It has resumed a paused turn. Late results wait for its end, since nothing may come between its pieces."""
        self._events = self._new_events()
        self.lease: ConversationLease | None = None
        """Whoever drives the steps releases it."""

    @property
    def run(self) -> LoopRun:
        return self._run

    @contextlib.contextmanager
    def asking(self) -> Iterator[CallEvents]:
        """Surrounds the SDK's call and the reading of its reply."""
        self._events, replaces, self._replaces = self._new_events(), self._replaces, None
        with self._events.collecting(), replacing(self._entry, replaces) if replaces else contextlib.nullcontext():
            yield self._events

    def _new_events(self) -> CallEvents:
        return CallEvents(self._run.run_id)

    def steps(self) -> Generator[Step, Any, Outcome]:
        reply, turns = (yield from self._begin()), 0
        while True:
            if reply is None:
                reply, turns = (yield from self._ask()), turns + 1
            if self._is_mid_turn and reply.reason != Reason.PAUSED and reply.has_ended:
                self._late = yield from self._tools.late((yield from self._recorded()), reply.requests)
                self._is_mid_turn = False
            items = [item for body in reply.bodies for item in self._form.reply_items(body)]
            if stop := self._stop_at(reply, turns):
                if not self._has_news or not self._can_go_past(reply):
                    self._history += items if reply.has_ended else []
                    return (yield from self._outcome(reply, stop))
                if _can_be_sent_back(reply, items):
                    self._go_on(reply, items, [])
                reply = None
                continue
            requests = reply.requests if reply.state in WAITING else []
            results, stop = yield from self._executed(requests)
            if requests and not results:  # The reply is dropped, and the model is asked again.
                reply = None
                continue
            self._late = [late for late in self._late if not any(_are_same(late, each) for each in results)]
            asked_again = self._answers_while_waiting and any(map(self._tools.waited_before, results))
            if stop and not (self._has_news or asked_again):
                self._history += items
                return (yield from self._outcome(reply, stop))
            self._go_on(reply, items, self._form.answer_items(items, answers_to(requests, results)) if results else [])
            reply = None

    def _executed(self, requests: list[ToolRequestView]) -> Generator[Step, Any, tuple[list[ToolResult], Stop | None]]:
        return self._tools.executed(requests)

    @property
    def _has_news(self) -> bool:
        return bool(self._added or self._late)

    def _can_go_past(self, reply: LoopReply) -> bool:
        """Returns whether news can follow a restored reply at which the loop would stop. Raises if a message cannot."""
        if reply.reason != Reason.BACKGROUND and reply.state not in WAITING:
            return True
        if self._added:
            cause = "a request that only you can answer" if reply.state in WAITING else "a background job"
            raise CannotResumeError(
                f"The conversation of the run {self._run.run_id!r} waits for {cause}, so the message was not sent. "
                "Send it again when that is over."
            )
        return False

    def _begin(self) -> Generator[Step, Any, LoopReply | None]:
        if self._unsent is None or self._added:
            recorded = yield from self._recorded()
            if recorded.calls or not self._added:
                return (yield from self._resume(recorded))
        elif self._has_writes and (self._entry.order.seen or self._entry.turns):
            self._tools.awaits_writes |= yield Wait(lambda: may_wait(self._tool_context, self._run.run_id))
        self._take_conversation([] if self._unsent is None else self._unsent)
        return None

    def _take_conversation(self, conversation: Any) -> None:
        self._history = self._form.as_items(conversation) if conversation != [] else []
        self._unsent = conversation if isinstance(conversation, str) else list(self._history)  # It may be spent now.

    def _recorded(self) -> Generator[Step, Any, RecordedRun]:
        """Returns the run, once no other entry is continuing its conversation."""
        if self.lease is None:
            self.lease = ConversationLease(self._tool_context, self._entry)
            yield Wait(self.lease.acquire)
        recorded: RecordedRun = yield Wait(lambda: RecordedRun(self._tool_context, self._run.run_id))
        self._tools.note_waiting(recorded.view)
        if self._entry.entry.causes:  # A handler that brings a message has its own record of them.
            self._entry.unfinished = None if self._added else lost_turn(recorded)
        return recorded

    def _check_lease(self) -> None:
        if self.lease is not None:
            self.lease.check()

    def _resume(self, recorded: RecordedRun) -> Generator[Step, Any, LoopReply | None]:
        lapsed = self.lease.lapsed_entry if self.lease else None
        dead = [*filter(None, [lapsed]), *(self._entry.order.dead if self._added else ())]
        restored: Restored = yield Wait(lambda: restore(recorded, self._form, dead))
        call, self._links = restored.call, dict(restored.carried)
        self._reply_id = recorded.call(call).created.stream.id
        self._entry.masks_credential |= restored.is_masked
        given = self._form.as_items(self._unsent) if self._unsent else []
        self._take_conversation(self._links.pop(self._form.key))
        if self._added and call.reason == Reason.PAUSED and restored.bodies:
            raise CannotResumeError(
                f"The model's turn in the run {self._run.run_id!r} is paused, so the message was not sent. Resume the "
                "run without one first."
            )
        requests = _in_order(call.tool_requests + call.approval_requests) if call.state in WAITING else []
        self._tools.doubts_writes |= not self._added and any(
            use.status != ToolStatus.SUCCEEDED for use in recorded.view.tools
        )
        self._is_mid_turn = call.reason == Reason.PAUSED and bool(restored.bodies)
        if not self._is_mid_turn:
            self._late = yield from self._tools.late(recorded, requests)
        self._answers_while_waiting = self._has_news
        is_new_job = restored.is_job and not was_handed_on(recorded, call, self._entry.id)
        if not (self._has_news or self._tools.results or is_new_job):
            check_answer_is_latest(call, recorded.view)
        kept = self._history
        if self._has_news or any(
            Cause.parse(each).kind == CauseKind.RESULT_UNTOLD for each in self._entry.entry.causes
        ):
            kept = yield Wait(lambda: without_refused(recorded, self._form, self._history, given))
        if len(kept) < len(self._history):
            self._take_conversation(kept)
            reply = None
        elif restored.is_running:
            reply = yield from self._poll(restored)
        elif restored.bodies:
            reply = LoopReply(call.state, call.reason, restored.bodies, requests)
            self._is_repeat = was_read(recorded, call, self._entry.id)
        elif is_new_job:
            reply = LoopReply(call.state, call.reason, [], [])  # Or a handler would send a failing job for ever.
        else:
            reply = None
        if reply is None or not reply.has_ended:
            # Its input may differ, by news or by the request's other arguments.
            self._replaces = None if self._asks_for_less else call.id
            self._skip_if_resent()
        return reply

    def _skip_if_resent(self) -> None:
        """Adds no message that the unanswered request ends with: its sender is trying again."""
        ending = self._history[-len(self._added) :]
        if self._added and _said(ending) == _said(self._added):
            self._history[-len(self._added) :] = []
            self._unsent = list(self._history)

    def _poll(self, restored: Restored) -> Generator[Step, Any, LoopReply]:
        if self._fetch_job is None:
            return LoopReply(*_RUNNING, [], [])
        fetch = functools.partial(self._fetch_job, restored.call.provider_object_id or "")
        return (yield from self._exchange(Poll(fetch)))

    def _ask(self) -> Generator[Step, Any, LoopReply]:
        self._take_news()
        yield Wait(self._check_lease)
        return (yield from self._exchange(Ask(self._form.sdk_arguments(self._arguments()))))

    def _take_news(self) -> None:
        if self._has_news:
            self._history, self._unsent = map(self._with_news, (self._history, self._unsent))
            self._added, self._late = [], []

    def _arguments(self) -> Json:
        return {**self._settings, **self._links, self._form.key: self._unsent}

    def stream_of(self, reply: Any) -> Any:
        """Returns the stream in what the SDK's method returned, or that itself if it holds none."""
        return self._form.stream_of(reply)

    def _with_news(self, conversation: Any) -> list[Any]:
        items = self._form.as_items(conversation) if isinstance(conversation, str) else conversation
        for result in self._late:
            items = result.added_to(items, self._form.api)
        return [*items, *self._added]

    def _exchange(self, step: Ask | Poll) -> Generator[Step, Any, LoopReply]:
        before = {turn.stream_id for turn in self._entry.latest_turns()}
        self._reply, self._is_repeat = (yield step), False
        turns = [turn for turn in self._entry.latest_turns() if turn.stream_id not in before]
        if is_stream(self._reply):  # `on_text` may have called a model too.
            turns = [turn for turn in turns if turn.stream_id in self._events.streams]
        turn = _own_turn(turns)
        if isinstance(step, Ask):
            self._reply_id = turn.stream_id
        state, reason = turn.state or State.INCOMPLETE, turn.reason
        requests = _in_order(requests_in(turn) + requests_in(turn, Kind.APPROVAL_REQUEST))
        if is_stream(self._reply):
            if not (turn.has_terminal and (is_answer(state, reason) or reason == Reason.PAUSED)):
                self._reply, goes_on = None, self._wire.get("background") and self._names_job(turn)
                stop = _RUNNING if goes_on else (state, reason or Reason.STREAM_CUT)
                return LoopReply(*stop, [], [], self._events.text)
            streams = (self._events.streams[each.stream_id] for each in turns if each.state != State.FAILED)
            bodies = [self._form.assemble(frames) for each in streams if (frames := frames_in(reply_bytes(each)))]
            self._reply = bodies[-1]
        elif self._form.is_reply(self._reply):
            bodies = [self._form.dump(self._reply)]
        else:
            raise WorkflowError(f"The loop needs the SDK's parsed reply, and got a {type(self._reply).__name__}.")
        return LoopReply(state, reason, bodies, requests)

    def _names_job(self, turn: Turn) -> bool:
        """Returns whether a background stream broke off after the provider had named its job, which then goes on."""
        outcomes = (each.detail.outcome for each in self._events.streams[turn.stream_id] if each.detail)
        return turn.reason in (None, Reason.STREAM_CUT, Reason.GAP) and any(
            each and each.object_id for each in outcomes
        )

    def _stop_at(self, reply: LoopReply, turns: int) -> Stop | None:
        """Returns how the loop stops at this reply, or None if it goes on.

        At the limit no tool runs: the model could not be told, and the open request keeps the run waiting.
        """
        if reply.state in WAITING:
            answerable = self._form.answerable
            goes_on = bool(reply.requests) and all(not answerable or each.type in answerable for each in reply.requests)
        else:
            goes_on = reply.reason == Reason.PAUSED and self._form.pause_continued_by == "loop"
            if reply.reason == Reason.PAUSED and self._form.pause_continued_by == "sdk":
                require_sdk_to_continue()
        if not goes_on:
            return reply.state, reply.reason
        return (reply.state, "turn_limit") if turns >= self._max_turns else None

    def _go_on(self, reply: LoopReply, items: list[Json], answers: list[Json]) -> None:
        self._history += [*items, *answers]
        self._links, is_held = self._form.next_links(self._links, reply.bodies[-1])
        self._unsent = answers if is_held else list(self._history)

    def _asked(self) -> Json:
        """Returns the latest request's conversation, which may end in the beginning of the output."""
        return {self._form.key: self._unsent if isinstance(self._unsent, list) else []}

    def _outcome(self, reply: LoopReply, stop: Stop) -> Generator[Step, Any, Outcome]:
        texts, output = texts_of(self._form.api, reply.bodies), None
        if stop[0] == State.COMPLETED and (wanted := requested_output(self._form.api, self._wire | self._asked())):
            judged = replace(wanted, schema=None).judge(*texts)  # The ledger has checked the schema.
            if judged.payload is not None:
                output = parse_text(judged.payload)
        if not reply.has_ended:
            self._reply_id = None
        return (yield from self._concluded(stop, reply.cut_text or texts[0], output))

    def _concluded(self, stop: Stop, text: str, output: Any) -> Generator[Step, Any, Outcome]:
        waiting_on = next((result for result in reversed(self._tools.results) if result.suspends), None)
        yield Wait(self._check_lease)
        if stop[0] == State.COMPLETED:
            undone, waiting_on = yield Wait(self._tools.undone)
            stop = undone or (_MESSAGE_LOST if self._entry.unfinished else stop)
        return Outcome(
            state=str(stop[0]),
            reason=stop[1] and str(stop[1]),
            text=text,
            output=output,
            results=self._tools.results,
            waiting_on=waiting_on,
            answer_id=self._reply_id if text else None,
            is_repeat=self._is_repeat,
            reply=self._reply,
            conversation=self._history,
        )


def _messages(form: ConversationForm, append: Any) -> list[Any]:
    given = [append] if isinstance(append, str | Mapping) or hasattr(append, "model_dump") else append
    if not isinstance(given, list | tuple) or not given or "" in given:
        raise WorkflowError(
            f"append is a text, or a list of one or more messages, not {append!r:.50}. To resume, leave it out."
        )
    if all(not isinstance(each, str) for each in given):
        return form.as_items(list(given))
    return [item for each in given for item in form.as_items(each if isinstance(each, str) else [each])]


def _said(items: list[Any]) -> list[tuple[str, str, Any]]:
    return [piece[:3] for piece in pieces_in(USER, items)]


def _can_be_sent_back(reply: LoopReply, items: list[Json]) -> bool:
    """Returns whether a message may follow the reply. No API takes one that is empty, or has a call with no result."""
    kinds = {kind for _, kind, *_ in pieces_in(ASSISTANT, items)}
    if reply.state == State.COMPLETED:
        return bool(kinds)
    return is_answer(reply.state, reply.reason) and kinds == {"text"}


def _are_same(late: ToolResult, result: ToolResult) -> bool:
    return (late.operation_id, late.status, late.error) == (result.operation_id, result.status, result.error)


def _own_turn(turns: list[Turn]) -> Turn:
    """Returns the loop's own turn, of those that began while the SDK was called.

    Its retries and continuations come before the last.
    """
    if not turns:
        raise WorkflowError(UNSEEN)
    for turn in turns[:-1]:
        is_cut = turn.state == State.INCOMPLETE and turn.reason in (None, Reason.STREAM_CUT)
        if not (is_cut or turn.state == State.FAILED or turn.reason == Reason.PAUSED):
            raise WorkflowError(
                "Another model call ran in this entry at the same time, so the loop cannot tell which is its own. "
                "Give each conversation a `with ledger.run(...)` of its own."
            )
    return turns[-1]


def _in_order(requests: list[ToolRequestView]) -> list[ToolRequestView]:
    return sorted(requests, key=lambda request: int(request.id.rpartition("/")[2]))
