"""What a judge is shown of a run."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from runfold.conversation.models import Turn
from runfold.conversation.turns import ABSENCES
from runfold.projections.views.models import RunView, ToolUseView

MAX_CHARS: Final = 200_000
"""The most that a model is sent of one run. Nothing is cut to fit, since the fault may be in what was cut."""


class NoScore(Exception):
    """The judge gives no score. `cause` is one word without content, and the message may have some."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Subject:
    """What a judge's function is given."""

    turns: list[Turn]
    answers: list[str]
    """The text of each reply in this run, without those that came with its history."""
    answer: str
    """The last of them."""
    tools: list[ToolUseView]
    view: RunView

    def transcript(self) -> list[dict[str, Any]]:
        """Returns the turns for a model, without the ids, models and reasoning that would tell whose they are."""
        found = [
            {
                "role": turn.role if turn.state or turn.role != "assistant" else "earlier_assistant",
                "parts": [
                    part.model_dump(include={"type", "text", "name", "is_error", "result"}, exclude_defaults=True)
                    for part in turn.parts
                    if part.type != "reasoning"
                ],
            }
            for turn in self.turns
        ]
        if len(json.dumps(found, ensure_ascii=False)) > MAX_CHARS:
            raise NoScore("too_long", f"The conversation has over {MAX_CHARS:,} characters.")
        return found


def subject_of(view: RunView, turns: list[Turn], *, allow_redacted: bool, like: Subject | None = None) -> Subject:
    """Returns the conversations that the bundle's model answered in, without side calls such as one for a title.

    With `like`, only the replies to the messages that were answered there count, since a shadow may miss some turns.
    """
    for turn in turns:
        if turn.absent and turn.absent != "at_provider":
            raise NoScore(turn.absent, ABSENCES[turn.absent])
        if turn.redacted and not allow_redacted:
            raise NoScore("redacted", "A redaction hook may have changed it. To judge it so, set allow_redacted.")
    model = view.labels.get("bundle.model", "").rpartition("@")[0].rpartition("/")[2]
    asked = {call.id for call in view.calls if (call.requested_model or "").rpartition("/")[2] == model}
    threads = {turn.thread for turn in turns if turn.call_id in asked}
    turns = [turn for turn in turns if turn.thread in threads or not threads]
    if like:
        answered = {number for number, turn in _numbered(like.turns) if turn.state}
        turns = [
            turn if number in answered else turn.model_copy(update={"state": None})
            for number, turn in _numbered(turns)
            if number <= max(answered)
        ]
    if not (replies := [turn for turn in turns if turn.state and turn.parts]):
        raise NoScore("no_answer", "No model said anything in the run.")
    answers = [turn.text for turn in replies if turn.text]
    return Subject(turns, answers, answers[-1] if answers else "", view.tools, view)


def _numbered(turns: list[Turn]) -> Iterator[tuple[int, Turn]]:
    """Returns each turn with the number of the user's messages up to it."""
    return zip(itertools.accumulate(int(turn.role == "user") for turn in turns), turns, strict=True)
