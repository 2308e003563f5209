"""Finds the model's request behind a tool call. The model call was another entry, and maybe of another server.

It reads the log and not the projections, so a worker that lags hides no cut stream.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from msgspec import structs

from runfold.log.parts import join_parts
from runfold.producers.recording.entry import OpenEntry
from runfold.producers.recording.turns import Turn
from runfold.runtime.run_reader import RunReader
from runfold.schemas import Draft, Ending, Event, Kind
from runfold.schemas.vocabulary import BAD_STATES
from runfold.server.mcp.recent_calls import RecentCalls, events_to_end, is_call
from runfold.workflows.invocation import Invoker

END_WAIT_S: Final = 10.0
"""How long a tool call waits for the end of a reply that has asked for the tool. Some clients call before it."""

_LAG_WAIT_S: Final = 2.0
"""How long it waits for another process's open reply to show a request. The client may be ahead of the log."""
_UNKNOWN: Final = "null"


class Asked(NamedTuple):
    server: str
    tool: str
    arguments: Mapping[str, Any]
    digest: str | None
    """That of the arguments, if they fit the contract."""


def recall_turns(recent: RecentCalls, entry: OpenEntry, asked: Asked, invoker: Invoker) -> None:
    """Gives the entry the run's latest model calls, as if it had made them. Raises LogError or DatabaseError."""
    began, run_id = time.monotonic(), entry.owner.run_id
    while True:
        # Asked first: a reply of this process that is open now is read as far as its client has it.
        own = {turn.stream_id for each in recent.runtime.recorder.entries_of(run_id) for turn in each.latest_turns()}
        calls = _read(recent, run_id)
        turns = [_turn_of(events, asked.server, asked.tool, entry) for events in calls.streams]
        waited = time.monotonic() - began
        is_settled = waited >= _patience(turns, asked.tool, own, calls.digests)
        if is_settled or invoker.gone.wait(min(0.05 + waited / 4, 0.5)):
            _assume_arguments(turns, asked, calls.digests)
            entry.turns.extend(turns)
            return


def _patience(turns: list[Turn], tool: str, own: set[str], digests: dict[str, str | None]) -> float:
    """Returns for how many seconds in all it is worth waiting for an open reply."""
    for turn in reversed(turns):
        ids = [f"{turn.stream_id}/{n}" for n, (_, each, _) in enumerate(turn.requests) if each.name == tool]
        if any(each not in digests for each in ids):
            return END_WAIT_S if turn.state is None else 0
        if turn is turns[-1] and turn.state is None and turn.stream_id not in own:
            return _LAG_WAIT_S
    return 0


@dataclass
class _Calls:
    streams: list[list[Event]] = field(default_factory=list)
    """The events of each of the latest calls, in the order they began."""
    digests: dict[str, str | None] = field(default_factory=dict)
    """By a request's id, the digest of the arguments of the use that took it up."""


def _read(recent: RecentCalls, run_id: str) -> _Calls:
    found, unwanted, digests = dict[str, list[Event]](), set[str](), dict[str, str | None]()

    def reader() -> RunReader:
        nonlocal unwanted, digests
        folded, unwanted, digests = recent.of(run_id)
        return folded

    for event in events_to_end(recent.runtime, run_id, reader):
        if event.kind == Kind.TOOL_PROPOSED and event.detail:
            if (use := event.detail.use) and use.request:
                digests[use.request] = use.digest
        elif event.stream_id not in unwanted:
            found.setdefault(event.stream_id, []).append(event)
    streams = [join_parts(events) for events in found.values()]
    calls = sorted((each for each in streams if each and is_call(each[0].detail)), key=lambda each: each[0].at)
    return _Calls(calls, digests)


def _turn_of(events: list[Event], server: str, tool: str, entry: OpenEntry) -> Turn:
    """Returns what the entry that made the call remembered of it, with this tool under its own name."""
    turn = Turn(events[0].stream_id)
    for event in events:
        if (detail := event.detail) is None:  # Without content, any marker may have been the start of a request.
            turn.has_fragment |= event.kind == Kind.MARKER and (event.text is not None or not entry.keeps_values)
            continue
        name = (detail.tool and detail.tool.name) or ""
        if detail.tool and (name.endswith(f"__{tool}") or name == f"{server}_{tool}"):  # As clients prefix them.
            detail = structs.replace(detail, tool=structs.replace(detail.tool, name=tool))
        turn.update(Draft(event.kind, None if detail.redacted else event.text), detail)
    if (last := events[-1]).kind == Kind.CALL_CLOSED and last.detail and last.detail.closing:
        turn.close(was_stopped=last.detail.closing.how in (Ending.STOPPED, Ending.WITHHELD))
    return turn


def _assume_arguments(turns: list[Turn], asked: Asked, digests: dict[str, str | None]) -> None:
    """Takes one request whose arguments were not stored to have had these.

    It is the first that is free in the latest turn with any, or the one that the same call took up before.
    """
    unknown = [
        (turn, number, f"{turn.stream_id}/{number}")
        for turn in reversed(turns)
        for number, (kind, each, text) in enumerate(turn.requests)
        if (kind, each.name, text) == (Kind.TOOL_REQUEST, asked.tool, _UNKNOWN)
    ]
    repeated = [each for each in unknown if asked.digest and digests.get(each[2]) == asked.digest]
    free = [each for each in unknown if each[2] not in digests and each[0] is unknown[0][0]]
    is_new = free and not (repeated and (repeated[0][0] is free[0][0] or free[0][0].state in BAD_STATES))
    for turn, number, _ in (free if is_new else repeated)[:1]:
        turn.requests[number] = (*turn.requests[number][:2], json.dumps(asked.arguments))
