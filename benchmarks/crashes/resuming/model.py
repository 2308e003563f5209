"""The scripted model. It answers from the conversation that it is sent, and keeps its own record of each request."""

import itertools
import json
import re
import time
from collections import defaultdict
from dataclasses import replace
from enum import StrEnum, auto
from typing import Final, NamedTuple

from benchmarks.crashes.resuming.plans import Plan
from runfold.testing import Reply, Request, ToolCall

NEWS: Final = "Any news?"
PAID: Final = "paid-as-"
"""Begins the refund's result."""
SECOND_HALF: Final = "[half]"
CALLER_HEADER: Final = "x-caller"
SENT_HEADER: Final = "x-sent-at"

_DONE: Final = re.compile(f"{PAID}|already_done")
"""A write that an operator settled has no result."""
_REFUSED: Final = re.compile("approval_denied|approval_expired")
_JOB_S: Final = 0.5


class Says(StrEnum):
    REFUND = auto()
    """It asks for the tool."""
    WAIT = auto()
    PAID = auto()
    REFUSED = auto()


class Said(NamedTuple):
    """One request, and what the model made of it."""

    at: float
    """When it was sent. A busy provider may get to a request after its sender has died."""
    caller: str
    says: Says
    was_asked: bool
    """The conversation held a question of the customer's that had no reply."""
    mark: str
    """Ends the reply's text, and no other's."""


class Model:
    """A responder for `ScriptedProvider`. A request names its order as the model."""

    def __init__(self, plans: list[Plan], delay: float = 0.02) -> None:
        self._delay = delay
        self._plans, self._serials = {plan.order: plan for plan in plans}, itertools.count(1)
        self._jobs: dict[str, tuple[float, Reply]] = {}
        self.said: dict[str, list[Said]] = defaultdict(list)

    def __call__(self, request: Request) -> Reply:
        if request.object_id:
            return self._job(request.object_id)
        plan, serial = self._plans[str(request.model)], next(self._serials)
        conversation = json.dumps([request.json.get(key) for key in ("input", "messages", "contents")])
        is_news_due = conversation.rfind(NEWS) > conversation.rfind("[end ")
        if _DONE.search(conversation):
            says = Says.PAID
        elif _REFUSED.search(conversation):
            says = Says.REFUSED
        else:
            says = Says.WAIT if NEWS in conversation else Says.REFUND
        sent_at, caller = float(request.headers[SENT_HEADER]), request.headers[CALLER_HEADER]
        said = Said(sent_at, caller, says, is_news_due, f"[end {serial}]")
        self.said[plan.order].append(said)
        call = ToolCall("refund", {"order": plan.order, "cents": plan.cents}, id=f"call_{serial}")
        reply = Reply(
            ["About ", "your order: ", f"{SECOND_HALF} ", f"{says}. ", said.mark],
            tool_calls=[call] if says == Says.REFUND else [],
            id=f"reply_{serial}",
            model=plan.order,
            delay=self._delay,
        )
        if not request.json.get("background"):
            return reply
        self._jobs[f"reply_{serial}"] = said.at + _JOB_S, replace(reply, delay=0)
        return self._job(f"reply_{serial}")

    def _job(self, job_id: str) -> Reply:
        ends_at, reply = self._jobs[job_id]
        return reply if time.monotonic() > ends_at else Reply(stop="in_progress", id=job_id, model=reply.model)
