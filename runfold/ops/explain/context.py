"""Collects an explanation's sentences and next steps, and holds the wording that all explainers share."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Final, TypeVar

from runfold.ops.handlers import ResumptionView
from runfold.projections.views.models import ErrorView, RunView, ToolUseView, View
from runfold.schemas import Reason

_T = TypeVar("_T")


NAMED_AT_MOST: Final = 5


_QUOTED_CHARS: Final = 300


ACTOR_AND_REASON: Final = '--actor "$USER" --reason "$REASON"'


class NextStep(View):
    text: str
    command: str | None = None
    """For a POSIX shell. One that changes something reads $USER and $REASON."""
    topic: str | None = None
    """What it is about, so that a page can link to that: the name of its command, or verdict."""


@dataclass
class ExplanationContext:
    run: RunView
    resumption: ResumptionView | None = None
    """None unless its workflow has a handler."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    details: list[str] = field(default_factory=list)
    steps: list[NextStep] = field(default_factory=list)

    def add_detail(self, *sentences: str | None) -> None:
        self.details.append(" ".join(filter(None, sentences)))

    def add_step(self, text: str, command: str | None = None, *, topic: str | None = None) -> None:
        topic = command.split()[1] if command else topic
        if (step := NextStep(text=text, command=command, topic=topic)) not in self.steps:
            self.steps.append(step)

    def first_few(self, things: Sequence[_T]) -> Sequence[_T]:
        """Returns the first few, and adds a sentence if there are more."""
        if len(things) > NAMED_AT_MOST:
            self.add_detail(f"These are the first {NAMED_AT_MOST} of {len(things):,}.")
        return things[:NAMED_AT_MOST]

    def uses(self, status: str) -> Sequence[ToolUseView]:
        return self.first_few([use for use in self.run.tools if use.standing and use.status == status])

    def suggest_replay(self, text: str = "Step through what it did.") -> None:
        self.add_step(text, command_line("replay", self.run.run_id))

    def suggest_looking_again(self, text: str) -> None:
        self.add_step(text, command_line("why", self.run.run_id))

    def suggest_resuming(self, how: str = "") -> None:
        if self.run.cancelled:
            self.add_step("The run was also cancelled, so what is left of its work needs a new run.")
        elif self.resumption and self.resumption.gave_up_at:
            return  # `describe_handler` has said what to do.
        elif self.resumption and self.resumption.is_due:
            self.add_step(
                "Its handler is due. If nothing happens, check that `runfold resume` or ledger.resuming() runs."
            )
        elif self.resumption and self.run.reason in (Reason.APPROVAL_OPEN, Reason.EFFECT_IN_DOUBT):
            self.add_step("Its handler then resumes the run.")
        else:
            self.add_step(f"Have the application enter the run again, with run_id={self.run.run_id!r}{how}.")

    def suggest_accepting(self) -> None:
        if not self.run.cancelled:
            text = f"If this outcome is right, say so in Python: ledger.verdict({self.run.run_id!r}, 'accepted')."
            self.add_step(text, topic="verdict")


def command_line(words: str, *arguments: str, options: str = "") -> str:
    """Returns a quoted `runfold` command. An argument that begins with a dash goes after `--`."""
    quoted = shlex.join(arguments)
    parts = (options, "--", quoted) if any(each.startswith("-") for each in arguments) else (quoted, options)
    return " ".join(filter(None, ("runfold", words, *parts)))


def when(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def excerpt(text: str) -> str:
    return f'"{text[:_QUOTED_CHARS]}{"..." * (len(text) > _QUOTED_CHARS)}"'


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def error_of(error: ErrorView | None) -> str | None:
    if error is None:
        return None
    names = ", ".join(dict.fromkeys(filter(None, (error.type, error.code)))) or "not named"
    return f"The error is {names}{f': {excerpt(error.message)}' if error.message else '.'}"
