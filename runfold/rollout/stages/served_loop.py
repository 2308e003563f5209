"""The application's own call of the tool loop, under the bundle of its attached run.

The conversation is kept in one API's form at a time, and is translated only when the next call goes to another. So
it stays as it was on the wire for as long as it stays on one API, signed reasoning included.
"""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Final, cast

from runfold.producers.adapters.portable.any_form import without_reasoning
from runfold.producers.adapters.registry import APIS, portable_form
from runfold.producers.adapters.wire.json_text import dump
from runfold.producers.adapters.wire.shapes import Json
from runfold.producers.recording.offered_tools import offers_in
from runfold.projections.views.models import ToolRequestView
from runfold.rollout.portable.client import for_client
from runfold.rollout.portable.history import RunHistory
from runfold.rollout.portable.native import application_instructions, patched, translated
from runfold.rollout.portable.renderer import arranged, render, settings
from runfold.rollout.portable.request import Request, UnsupportedError
from runfold.rollout.stages.agreement import Writes, disagreement, writes_in
from runfold.rollout.stages.assignment import FAULT_LABEL, MoveCause
from runfold.rollout.stages.attached import Serving
from runfold.rollout.stages.calls import own_instructions
from runfold.rollout.targets import Target
from runfold.run import Run, open_entry_of
from runfold.schemas import Api, Reason, State, ToolStatus
from runfold.schemas.vocabulary import BAD_STATES
from runfold.workflows.hosted.requests import TOOL as HOSTED_REQUEST
from runfold.workflows.loop.call_events import CallEvents
from runfold.workflows.loop.conversation import Conversation, LoopReply
from runfold.workflows.loop.driver import adrive, drive
from runfold.workflows.loop.other_sdk import as_error_of, limited_like
from runfold.workflows.loop.outcome import Outcome
from runfold.workflows.loop.resume import CannotResumeError
from runfold.workflows.loop.sdks import form_of
from runfold.workflows.loop.steps import Ask, Emit, Step, Wait
from runfold.workflows.loop.tool_runs import Stop
from runfold.workflows.recorded_run import WAITING, RecordedRun
from runfold.workflows.results import DROPPED, ToolResult

_WITH_SYSTEM_MESSAGES: Final = (Api.OPENAI_CHAT, Api.OPENAI_RESPONSES)
_TOLD: Final = DROPPED[1]
_UNRUN: Final = ToolResult(tool="", status=ToolStatus.REFUSED, output=_TOLD, output_json=dump(_TOLD), message=_TOLD)

Comparison = Future[Writes | None]
"""The writes that the real run's turn wanted, once it has ended. None if it ended badly without any."""


class ServedConversation(Conversation):
    def __init__(
        self, serving: Serving, *arguments: Any, is_async: bool, append: Any = None, real: Comparison | None = None
    ) -> None:
        """The `arguments` are a conversation's. A shadow has the `real` run's comparison, and its tools listed."""
        super().__init__(*arguments, offers_tools=real is None, append=append)
        self._serving, self._is_async, self._real = serving, is_async, real
        self._own_form, self._own_create, self._own_settings = self._form, self.create, self._settings
        is_streaming_method = getattr(self.create, "__name__", "") == self._form.sdk_method.streaming
        self._streams = bool(self._settings.get("stream")) or is_streaming_method
        self._is_users_turn = bool(self._added) or self._unsent is not None
        if self._unsent is not None:
            self._take_conversation(self._unsent)
        self._instructions = self._given_instructions = self._said()
        """The application's own."""
        self._asked_version: str | None = None
        """Of the bundle that gave the latest reply. None for one that was restored."""
        self._translated: Request | None = None
        self._writes, self._handed_over = Writes(), Writes()
        self._comparison: Comparison | None = None

    @contextlib.contextmanager
    def asking(self) -> Iterator[CallEvents]:
        token = own_instructions.set(self._instructions or "")
        try:
            with super().asking() as events:
                events.holds_text = self._serving.hands_over
                yield events
        finally:
            own_instructions.reset(token)

    def steps(self) -> Generator[Step, Any, Outcome]:
        outcome = None
        try:
            outcome = yield from super().steps()
        finally:
            is_sound = outcome is not None and outcome.state not in BAD_STATES and outcome.reason != "turn_limit"
            writes = self._writes if self._writes or is_sound else None
            if self._comparison:
                self._comparison.set_result(writes)
            if self._handed_over:
                self._compare(self._handed_over, writes)
        if self._real is not None:
            is_held_back = outcome.reason in ("read_only", Reason.WRITE_DENIED)  # In this turn, or an earlier one.
            ending = None if is_sound or is_held_back else f"it ended {outcome.state} ({outcome.reason})"
            self._compare(self._writes, (yield Wait(self._real.result)), ending)
        if self._form is not self._own_form:
            if self._asked_version is None and outcome.state == State.COMPLETED:  # Its answer was only restored.
                view = yield Wait(lambda: self._tool_context.runtime.view(self._run.run_id))
                outcome = replace(outcome, output=view.calls[-1].structured_output)
            with contextlib.suppress(UnsupportedError):  # It ends with a reply that no API would take back.
                return replace(outcome, conversation=self._in_own_form(outcome.conversation))
        return outcome

    def _compare(self, ours: Writes, theirs: Writes | None, ending: str | None = None) -> None:
        if theirs is not None and (fault := ending or disagreement(ours, theirs)):
            self._serving.label({FAULT_LABEL: fault})

    def _recorded(self) -> Generator[Step, Any, RecordedRun]:
        """Returns the run, and takes on the form of its latest call, in which that is restored."""
        recorded = yield from super()._recorded()
        api = recorded.calls[-1].api if recorded.calls else None
        if api in APIS and api != self._form.api and APIS[api].portable:
            self._instructions = self._instructions or self._own((yield Wait(self._recorded_instructions)))
            self._form, self._links, self._unsent = form_of(self.create, api), {}, None
        return recorded

    def _recorded_instructions(self) -> str | None:
        with contextlib.suppress(CannotResumeError):  # Restoring it then says why.
            view = self._tool_context.runtime.view(self._run.run_id)
            return RunHistory(self._tool_context, view).request.instructions
        return None

    def _said(self) -> str | None:
        form = portable_form(self._form.api)
        return form.instructions_in(form.unpacked(self._arguments()))

    def _own(self, said: str | None) -> str | None:
        """Returns the application's instructions, from those that a bundle may have made of them in an earlier turn."""
        own = application_instructions(said, self._serving.bundles)
        is_replaced = own in (each.instructions_for("\0") for each in self._serving.bundles)
        return (self._given_instructions or own) if is_replaced else own

    def _in_own_form(self, items: list[Any]) -> list[Any]:
        """Returns a conversation in the application's form, with its instructions. It may end anywhere."""
        api, form = self._own_form.api, portable_form(self._own_form.api)
        is_apart = api not in _WITH_SYSTEM_MESSAGES or self._own_settings.get("instructions") or not self._instructions
        opening = [] if is_apart else [{"role": "system", "content": self._instructions}]
        if not items:
            return opening
        messages, _ = arranged(Request().but(messages=items).messages, continues=True)
        return [*opening, *form.arguments(Request(messages=tuple(messages)), "")[form.key]]

    def _ask(self) -> Generator[Step, Any, LoopReply]:
        """Asks the run's bundle, and then the stable one if the run must move."""
        serving = self._serving
        if self._added and self._form is not self._own_form:
            try:
                self._added = _appended(self._added, self._form.api)
            except UnsupportedError:
                self._as_the_applications()
        self._take_news()
        arguments = (yield Wait(lambda: serving.prepare(self._under_bundle))) or self._as_the_applications()
        if serving.assignment.moved and offers_in(self._form.api, arguments):
            yield Wait(self._check_none_in_doubt)
        self._start_shadow()
        yield Wait(self._check_lease)
        hands_over, self._asked_version = serving.hands_over, serving.assignment.version
        try:
            reply = yield from self._exchange(Ask(self._form.sdk_arguments(arguments)))
        except Exception as error:
            if not hands_over:
                if self.create is self._own_create or (own := as_error_of(self._own_create, error)) is error:
                    raise
                raise own from error
            cause: MoveCause = "unsupported" if serving.restriction.write_refused.is_set() else "failure"
        else:
            wanted = writes_in(self._run.tools, reply.requests)
            is_usable = reply.state in (State.COMPLETED, *WAITING) or reply.reason in (Reason.PAUSED, Reason.BACKGROUND)
            if not hands_over or (is_usable and not wanted):
                self._writes, self._events.holds_text = self._writes | wanted, False
                yield Emit(self._events)
                return reply
            self._handed_over, cause = wanted, "write" if wanted else "failure"
        yield Wait(lambda: serving.move_to_stable(cause))
        self._replaces = next(reversed(self._events.streams), None)
        return (yield from self._ask())

    def _check_none_in_doubt(self) -> None:
        """A system message that a bundle replaced is lost to the log, so a request may not be recognised again."""
        uses = RecordedRun(self._tool_context, self._run.run_id).view.tools
        if any(use.tool == HOSTED_REQUEST and use.standing and use.status == ToolStatus.IN_DOUBT for use in uses):
            raise CannotResumeError(
                f"A provider's tool may have run in the run {self._run.run_id!r}, which has since moved to another "
                "bundle. Nothing was sent. Settle it first: runfold operations"
            )

    def _as_the_applications(self) -> Json:
        """Takes on the application's form and client, and returns the arguments that it would send."""
        if self._form is not self._own_form:
            self._form, self._links = self._own_form, {}
            self._take_conversation(self._in_own_form(self._history))
        self._settings, self.create = self._own_settings, self._own_create
        self._wire = self._form.wire_body(self._settings)
        return self._arguments()

    def _under_bundle(self) -> Json:
        """Takes on the form and the client of the bundle's target, and returns the next call's arguments."""
        serving, own_api = self._serving, self._own_form.api
        bundle, target, clients = serving.bundle, serving.bundle.target, serving.clients
        is_same_bundle = self._asked_version == serving.assignment.version
        if self._form is self._own_form:
            self._instructions = self._own(self._said())
        if not (is_same_bundle or serving.keeps_reasoning):
            self._history, self._unsent = map(without_reasoning, (self._history, self._unsent))
        if target.api == own_api:
            arguments = self._as_the_applications()
            release = serving.assigner.release_for(self._own_settings.get("model"))
            if release is None or release.target.upstream_name != target.upstream_name:
                if self._links or self._wire.get("background"):
                    raise UnsupportedError(["A stored conversation or a job stays at the application's upstream."])
                self._take_client(target)
                arguments = portable_form(own_api).for_other_client(arguments)
            arguments = self._form.with_tools(patched(arguments, bundle, instructions=self._instructions or ""), [])
            self._wire = self._form.wire_body(arguments)
            return arguments
        if self._form is self._own_form:
            self._translated = translated(own_api, self._saying(self._instructions), bundle)
        elif not (is_same_bundle and self._translated):
            instructions = bundle.instructions_for(self._instructions)
            self._translated = translated(own_api, self._own_settings, bundle).but(instructions=instructions)
        self._take_client(target)
        request, form = self._translated, form_of(self.create, target.api)
        arguments = for_client(clients, target, settings(request, target), self._streams, self._is_async)
        if form is not self._form:
            messages = request.messages or Request().but(messages=self._history).messages
            conversation = render(request.but(messages=messages), target)[form.key]
            self._form, self._links = form, {}
            self._take_conversation(conversation)
        self._settings = form.with_tools(arguments, [])
        self._wire = form.wire_body(self._settings)
        return self._saying(request.instructions)

    def _take_client(self, target: Target) -> None:
        method = self._serving.clients.method(target, is_async=self._is_async, stream=self._streams)
        self.create = limited_like(self._own_create, self._own_settings, method)

    def _saying(self, instructions: str | None) -> Json:
        """Returns the arguments with these instructions. A restored system message has those of an earlier turn."""
        return portable_form(self._form.api).saying(self._arguments(), instructions, is_body=False)

    def _executed(self, requests: list[ToolRequestView]) -> Generator[Step, Any, tuple[list[ToolResult], Stop | None]]:
        """Runs the requests up to a write that is dropped. Unless another came before it, so is the whole reply."""
        writes, results = [each for each in requests if writes_in(self._run.tools, [each])], list[ToolResult]()
        while rest := requests[len(results) :]:
            if rest[0] in writes and (yield Wait(functools.partial(self._is_dropped, rest[0]))):
                if rest[0] is not writes[0]:
                    return [*results, *(replace(_UNRUN, tool=each.name or "", request=each) for each in rest)], None
                self._replaces = self._reply_id
                return [], None
            reads = list(itertools.takewhile(lambda each: each not in writes, rest))
            done, stop = yield from self._tools.executed(reads or rest[:1])
            if stop and stop[1] in ("blocked", "read_only") and (yield Wait(self._serving.refresh)):
                del self._tools.results[-len(done) :]
                self._tools.doubts_writes = True  # The refusal stands, unless the same write is asked for again.
                continue
            results += done
            if stop:
                return results, stop
        return results, None

    def _is_dropped(self, write: ToolRequestView) -> bool:
        """Returns whether its bundle may not write, and it has neither asked for an approval nor maybe been sent."""
        (serving := self._serving).refresh()
        asked = self._asked_version
        if not (serving.hands_over or (asked != serving.assignment.version if asked else serving.assignment.moved)):
            return False
        uses = RecordedRun(self._tool_context, self._run.run_id).view.tools
        return not any(u.request == write.id and (u.approval_id or u.status != ToolStatus.REFUSED) for u in uses)

    def _start_shadow(self) -> None:
        """Has the candidate answer the user's turn too, from the real conversation so far."""
        serving, is_first = self._serving, self._asked_version is None
        is_own_run = self._run.run_id == serving.entry.owner.run_id
        if not (serving.shadow and is_first and self._is_users_turn and is_own_run):
            return
        if self._links.get("conversation") or self._wire.get("background"):
            return
        real = self._comparison = Comparison()
        form, history = self._own_form, list(self._history)
        written = self._saying(self._instructions) if self._form is form else None

        def shadow(run: Run) -> Any:
            request = written or self._own_settings | {form.key: self._in_own_form(history)}
            own = cast(Serving, open_entry_of(run).serving)
            conversation = ServedConversation(
                own, run, form, self._own_create, request, self._max_turns, is_async=self._is_async, real=real
            )
            return (adrive if self._is_async else drive)(conversation, None)

        serving.start_shadow(shadow, is_async=self._is_async)


def _appended(items: list[Any], api: str) -> list[Any]:
    """Returns new messages in an API's form. Raises `UnsupportedError` unless they are there all that they were."""
    if (request := Request().but(messages=items)).instructions or request.left_behind:
        raise UnsupportedError(["They hold more than messages."])
    return list(render(request, Target(api=Api(api), model="any"))[portable_form(api).key])
