"""Chooses the recorded answer to each request, and keeps the score. It does no I/O."""

import dataclasses
import itertools
import json
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, NoReturn

from runfold.producers.privacy.credentials import without_keys
from runfold.producers.tap.playback import PlaybackError
from runfold.replay.json_diff import MISSING, Mismatch, mismatches
from runfold.replay.playback.recording import (
    PlaybackRequest,
    RecordedCall,
    RecordedItem,
    RecordedToolUse,
    Recording,
    draft_of,
    parsed,
)
from runfold.schemas import Access, Event, Kind, Receipt
from runfold.schemas.vocabulary import NO_EFFECT
from runfold.workflows.authority.store import Phase
from runfold.workflows.playback import PlaybackQuery, PlayedOperation

_MOST_LISTED: Final = 1000
_MOST_COUNTED: Final = 1000
_SHOWN_CHARS: Final = 200
_LEAD_CHARS: Final = 40


@dataclass(frozen=True)
class Divergence:
    """Where a request differs from the recorded one.

    The values are JSON text, shortened around the difference. None is no value at all.
    """

    at: str
    """The recorded request or tool use. If the recording has none to compare with, what was sent."""
    path: str
    recorded: str | None
    sent: str | None

    def __str__(self) -> str:
        return f"{self.at} differs at {self.path}: recorded {self.recorded or 'nothing'}, sent {self.sent or 'nothing'}"


def divergence(at: str, mismatch: Mismatch) -> Divergence:
    path, *values = mismatch
    texts = ["" if value is MISSING else without_keys(json.dumps(value, ensure_ascii=False)) for value in values]
    shared = next((index for index, (one, other) in enumerate(itertools.zip_longest(*texts)) if one != other), 0)
    start = max(0, shared - _LEAD_CHARS) if max(map(len, texts)) > _SHOWN_CHARS else 0
    end = start + _SHOWN_CHARS
    shown = [("..." * bool(start) + text[start:end] + "..." * (len(text) > end)) or None for text in texts]
    return Divergence(at, path, *shown)


@dataclass(frozen=True)
class PlaybackSummary:
    run_id: str
    played: list[str]
    not_asked_for: list[str]
    not_expected: list[str]
    """Not asked for either, but made while a tool ran, or by runfold itself."""
    refused: list[str]
    """Why each request that got no answer got none."""
    differences: list[Divergence]
    """The first of each request that differs, in the order they came."""
    notes: list[str]
    """What the recording lacks."""
    is_same: bool
    """Whether the application asked for all that was recorded, as it was recorded, and for nothing else."""


class Player:
    """Answers requests from a recording.

    Each item is played once. Equal requests, such as retries and polls, get their replies in the recorded order.
    """

    def __init__(self, recording: Recording, on_line: Callable[[str], None]) -> None:
        self._recording, self._on_line = recording, on_line
        self._lock = threading.RLock()
        self._waiting = sorted(recording.items, key=lambda item: not item.is_expected)
        self._played: list[RecordedItem] = []
        self._substituted: list[RecordedCall] = []
        """The calls that were played to a request that differed. With parallel calls, its own may yet come."""
        self._refused: list[str] = []
        self._differences: list[Divergence] = []
        self._reported: set[tuple[str, int]] = set()

    def call(self, asked: PlaybackRequest) -> RecordedCall:
        """Returns the recorded call for a request.

        A request that differs gets the nearest reply, so that a date in a prompt does not end the playback.
        """
        with self._lock:
            waiting = [item for item in self._waiting if isinstance(item, RecordedCall)]
            if (same := _same(asked, waiting) or _same(asked, self._substituted)) is not None:
                self._play(same)
                return same
            waiting = [each for each in waiting if each.asked.route.api and asked.route.api]
            if not waiting:
                self._differ(str(asked), ("$", MISSING, str(asked)), "The recording has no further request like it.")
            similar = [each for each in waiting if _kind(each.asked) == _kind(asked)]
            nearest = min(similar, key=lambda each: _distance(each.asked.json, asked.json)) if similar else waiting[0]
            if nearest.problem and not nearest.asked.body:
                self._play(nearest)
            mismatch = _first_mismatch(nearest.asked, asked)
            if not similar or self._recording.losses:  # Its own reply may be among what is gone.
                self._differ(nearest.name, mismatch, " ".join(self._recording.losses))
            self._note(divergence(nearest.name, mismatch))
            self._play(nearest)
            self._substituted.append(nearest)
            return nearest

    def tool(self, question: PlaybackQuery) -> RecordedToolUse:
        """Returns the recorded use of a tool. A receipt says nothing of other arguments, so those get no answer."""
        with self._lock:
            waiting = [item for item in self._waiting if isinstance(item, RecordedToolUse)]
            if same := [each for each in waiting if _answers(each, question)]:
                found = min(same, key=lambda each: each.use.call_id != question.call_id)
                self._play(found)
                return found
            name = question.tool or f"the compensation of {question.compensates}"
            sent = parsed((question.arguments or "").encode())
            similar = [(each, _arguments(each)) for each in waiting if each.use.tool == question.tool]
            if similar:
                nearest, recorded = min(similar, key=lambda each: _distance(each[1], sent))
                self._differ(
                    nearest.name, next(mismatches(recorded, sent), ("$", recorded, sent)), "The tool did not run."
                )
            cause = "The recording has no further use of it, and it did not run."
            self._differ(f"tool {name}", ("$", MISSING, sent), cause)

    def operations(self, run_id: str) -> PlayedOperation:
        """Returns the operations as the log has them just before the next request that is expected."""
        with self._lock:
            until = min((item.at for item in self._waiting if item.is_expected), default=math.inf)
            uses = [
                item for item in self._played if isinstance(item, RecordedToolUse) and item.use.access == Access.WRITE
            ]
            news = [event for event in self._recording.loose_receipts if event.at < until]
            events = [*news, *(event for use in uses for event in use.events)]
            if any(item.run_id == run_id for item in self._recording.items):  # Else its id is new at each start.
                events = [event for event in events if event.run_id == run_id]
            unreported = [each for each in news if each in events and (each.stream_id, each.seq) not in self._reported]
            self._reported.update((each.stream_id, each.seq) for each in unreported)
            return PlayedOperation(states=_states(events), news=list(map(draft_of, unreported)))

    def _play(self, item: RecordedItem) -> None:
        if item in self._waiting:
            self._waiting.remove(item)
        if item.problem:
            self.refuse(f"{item.name} cannot be played: {item.problem}.")
        self._substituted = [each for each in self._substituted if each is not item]
        if item not in self._played:
            self._played.append(item)
        self._on_line(f"played   {item.name}")

    def _note(self, found: Divergence) -> None:
        if len(self._differences) < _MOST_LISTED:
            self._differences.append(found)
        self._on_line(f"differs  {found}")

    def _differ(self, at: str, mismatch: Mismatch, consequence: str) -> NoReturn:
        self._note(found := divergence(at, mismatch))
        self.refuse(f"{found}. {consequence}".strip())

    def refuse(self, message: str) -> NoReturn:
        with self._lock:
            if len(self._refused) < _MOST_LISTED:
                self._refused.append(message)
            self._on_line(f"refused  {message}")
        raise PlaybackError(f"The playback of {self._recording.run_id!r} has no answer: {message}")

    def summary(self) -> PlaybackSummary:
        with self._lock:
            missed = [item.name for item in self._waiting if item.is_expected]
            return PlaybackSummary(
                run_id=self._recording.run_id,
                played=[item.name for item in self._played],
                not_asked_for=missed,
                not_expected=[item.name for item in self._waiting if not item.is_expected],
                refused=list(self._refused),
                differences=list(self._differences),
                notes=self._recording.notes,
                is_same=not (missed or self._refused or self._differences or self._recording.losses),
            )


def _same(asked: PlaybackRequest, calls: list[RecordedCall]) -> RecordedCall | None:
    """Returns the call with the same request.

    The fingerprint is of the body before redaction. Without it, the sanitized bodies must be equal as JSON.
    """
    calls = [each for each in calls if each.asked.route == asked.route]
    if asked.route.api is None:
        end = str(asked).rpartition("/")[2]
        return next((each for each in calls if str(each.asked).rpartition("/")[2] == end), None)
    exact = (each for each in calls if each.asked.fingerprint == asked.fingerprint)
    equal = (each for each in calls if next(mismatches(each.asked.json, asked.json), None) is None)
    return next(exact, None) or next(equal, None)


def _kind(asked: PlaybackRequest) -> tuple[object, ...]:
    """Returns the kind of a request. Within one kind, an SDK can read the reply to another request."""
    is_streamed = asked.route.streamed or (isinstance(asked.json, dict) and asked.json.get("stream") is True)
    return dataclasses.replace(asked.route, model=None, cursor=None), is_streamed


def _first_mismatch(recorded: PlaybackRequest, sent: PlaybackRequest) -> Mismatch:
    in_url = "the URL", f"{recorded.method} {recorded.path}", f"{sent.method} {sent.path}"
    return in_url if recorded.route != sent.route else next(mismatches(recorded.json, sent.json), in_url)


def _arguments(use: RecordedToolUse) -> Any:
    return parsed((use.events[0].text or "").encode(errors="replace"))


def _answers(each: RecordedToolUse, question: PlaybackQuery) -> bool:
    if question.compensates or each.use.tool != question.tool:
        return question.compensates is not None and each.use.compensates == question.compensates
    is_equal = question.arguments is not None and each.events[0].text == question.arguments
    if question.lacks_defaults and question.arguments is not None:
        is_equal = _is_part_of(parsed(question.arguments.encode()), _arguments(each))
    return is_equal or each.use.digest == question.digest


def _is_part_of(sent: Any, recorded: Any) -> bool:
    if isinstance(sent, dict) and isinstance(recorded, dict):
        return all(name in recorded and _is_part_of(each, recorded[name]) for name, each in sent.items())
    if isinstance(sent, list) and isinstance(recorded, list):
        return len(sent) == len(recorded) and all(map(_is_part_of, sent, recorded))
    return type(sent) is type(recorded) and bool(sent == recorded)


def _states(events: list[Event]) -> dict[str, str]:
    states: dict[str, str] = {}
    for event in sorted(events, key=lambda each: (each.at, each.seq)):
        attempt = event.detail.attempt if event.detail else None
        if attempt is None or states.get(attempt.operation_id) == Phase.CONFIRMED:
            continue
        if event.kind == Kind.TOOL_CONFIRMED:
            state = Phase.CONFIRMED
        elif attempt.receipt == Receipt.SUCCEEDED:
            state = Phase.UNCONFIRMED
        else:
            state = Phase.ABSENT if attempt.receipt in NO_EFFECT else Phase.IN_DOUBT
        states[attempt.operation_id] = state.value
    return states


def _distance(recorded: Any, sent: Any) -> int:
    return len(list(itertools.islice(mismatches(recorded, sent), _MOST_COUNTED)))
