"""A run as an entry that resumes it sees it: all of its facts, and the content of only those calls that it asks for."""

import functools
from collections.abc import Collection
from typing import Final

from runfold.log.parts import join_parts
from runfold.producers.adapters.registry import spec_of
from runfold.projections.fold.calls import Call
from runfold.projections.fold.evidence import Evidence
from runfold.projections.views.builder import view_of
from runfold.projections.views.models import CallView, RunView, ToolUseView
from runfold.schemas import Event, Reason, State
from runfold.schemas.vocabulary import BATCH_APIS
from runfold.workflows.context import ToolContext
from runfold.workflows.errors import WorkflowError

WAITING: Final = (State.WAITING_FOR_TOOL, State.WAITING_FOR_APPROVAL)

_ANSWERED_BADLY: Final = frozenset(
    {
        Reason.REFUSAL,
        Reason.CONTENT_FILTER,
        Reason.TOKEN_LIMIT,
        Reason.PROVIDER_LIMIT,
        Reason.PROVIDER_STOPPED,
        Reason.UNKNOWN_STOP,
        Reason.INVALID_ARGUMENTS,
        Reason.INVALID_OUTPUT,
    }
)


class RecordedRun:
    """It waits until all that this ledger has written to the run is folded."""

    def __init__(self, tool_context: ToolContext, run_id: str) -> None:
        self._reader = tool_context.runtime.folded(run_id)
        if not self._reader.run.streams:
            raise WorkflowError(f"The ledger holds nothing of the run {run_id!r}. Was it forgotten?")
        self.view = view_of(self._reader.run, {})
        """Without content."""

    @functools.cached_property
    def evidence(self) -> Evidence:
        return Evidence(self._reader.run)

    @functools.cached_property
    def calls(self) -> list[CallView]:
        """Returns the calls of the run's conversation, in order.

        That is by their clocks, unless the log's last call goes on from the one that the clocks put last.
        """
        calls = conversation_calls(self.view)
        logged = sorted(calls, key=lambda call: self.call(call).exchanges[0].stream.facts[0].offset or 0)
        if not calls or logged[-1] is calls[-1]:
            return calls
        request, latest = self.call(logged[-1]).request, self.call(calls[-1])
        continues = request.continues is not None and request.continues == latest.object_id
        return logged if continues or latest.input_digest in request.earlier_inputs else calls

    def call(self, view: CallView) -> Call:
        return self._calls[view.id]

    @functools.cached_property
    def _calls(self) -> dict[str, Call]:
        return {call.exchanges[0].stream.id: call for call in self.evidence.calls}

    def streams(self, ids: Collection[str]) -> dict[str, list[Event]]:
        """Returns the events of those of these streams that can still be had whole."""
        events = self._reader.events(ids)
        found: dict[str, list[Event]] = {}
        for event in events:
            found.setdefault(event.stream_id, []).append(event)
        known = self._reader.run.streams
        return {name: join_parts(each) for name, each in found.items() if len(each) == known[name].count}


def entry_of(stream_id: str) -> str:
    return stream_id.partition(".")[0]


def conversation_calls(run: RunView) -> list[CallView]:
    """Returns the run's calls, less batches and those that a tool made."""
    uses: dict[str, list[ToolUseView]] = {}
    for use in run.tools:
        if use.request is not None:
            uses.setdefault(entry_of(use.id), []).append(use)

    def is_a_tools_own(call: CallView) -> bool:
        own = uses.get(entry_of(call.id), ())
        return any(use.started_at < call.started_at <= (use.ended_at or run.updated_at) for use in own)

    return [call for call in run.calls if call.api not in BATCH_APIS and not is_a_tools_own(call)]


def sdk_continues(call: CallView) -> bool:
    """Returns whether the SDK would continue this call by itself, if it were paused."""
    spec = spec_of(call.api)
    return bool(spec and spec.conversation and spec.conversation.pause_continued_by == "sdk")


def was_answered(call: CallView) -> bool:
    if call.reason == Reason.PAUSED:
        return not sdk_continues(call)
    return is_answer(call.state, call.reason)


def is_answer(state: str, reason: str | None) -> bool:
    """Returns whether the model has ended its turn, well or not, so that sending the request again is no remedy."""
    return state in (State.COMPLETED, *WAITING) or (state == State.INCOMPLETE and reason in _ANSWERED_BADLY)
