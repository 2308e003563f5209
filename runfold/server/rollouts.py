"""The ledger's rollouts, as a server knows them, and the recent answers to what is slow to work out of them."""

import concurrent.futures
import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, NoReturn, TypeVar

from runfold.ledger import Ledger
from runfold.rollout.stages.admin import RolloutAdmin
from runfold.rollout.stages.log import RolloutLog
from runfold.rollout.stages.rollout import Rollout
from runfold.rollout.stages.state import RolloutError
from runfold.rollout.targets import Clients
from runfold.runtime.access import runtime_of
from runfold.workflows.authority.pins import ROLLOUT
from runfold.workflows.invocation import in_thread

Value = TypeVar("Value")

PATIENCE_S: Final = 3.0
"""The longest that a request waits for the control log, or for an answer that is being worked out."""

_PAUSE_FACTOR: Final = 4
_MOST_ANSWERS: Final = 64
_STANDS_IN_S: Final = 60


class KnownRollout(NamedTuple):
    log: RolloutLog
    admin: RolloutAdmin
    """It has the workflow's folder only if the server was given that."""


class Rollouts:
    def __init__(self, ledger: Ledger, served: Iterable[Rollout]) -> None:
        self._ledger, self._served = ledger, {(each.workflow, each.scripted): each for each in served}
        self._known: dict[str, KnownRollout] = {}
        self.answers = RecentAnswers()

    def all(self, *, is_patient: bool = False) -> list[KnownRollout]:
        """Returns every rollout on the control log, by workflow, the real one before its rehearsal."""
        controls, found = runtime_of(self._ledger).controls, dict[str, KnownRollout]()
        controls.sync(timeout=None if is_patient else PATIENCE_S)
        for control in controls.in_order(ROLLOUT):
            prefix = control.name.partition("/")[0]
            with contextlib.suppress(ValueError, LookupError, TypeError):  # Any other of its events names it too.
                found[prefix] = self._known.get(prefix) or self._known.setdefault(prefix, self._named_in(control.value))
        return sorted(found.values(), key=lambda each: (each.log.workflow, each.log.scripted))

    def _named_in(self, event: str | None) -> KnownRollout:
        fields = json.loads(event or "")
        log = RolloutLog(self._ledger, str(fields["workflow"]), scripted=bool(fields.get("scripted")))
        served = self._served.get((log.workflow, log.scripted))
        return KnownRollout(log, served or RolloutAdmin(log, Clients(self._ledger), _no_folder))


def _no_folder() -> NoReturn:
    raise RolloutError("The server was not given the workflow's folder.")


@dataclass
class _Answer:
    work: concurrent.futures.Future[Any] | None = None
    value: Any = None
    found_at: float = -math.inf
    fresh_until: float = -math.inf


class RecentAnswers:
    """Works each answer out in one thread, however many ask, and for at most a fifth of the time."""

    def __init__(self) -> None:
        self._lock, self._answers = threading.Lock(), dict[Hashable, _Answer]()

    def get(self, key: Hashable, work: Callable[[], Value]) -> Value | None:
        """Returns the answer, or if that takes too long a recent one, or else None."""
        with self._lock:
            answer = self._answers[key] = self._answers.pop(key, _Answer())
            if len(self._answers) > _MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]
            if answer.work is None or (answer.work.done() and time.monotonic() > answer.fresh_until):
                answer.work = in_thread(lambda: _work_out(answer, work))
            future = answer.work
        if concurrent.futures.wait([future], PATIENCE_S).done:
            future.result()
        elif time.monotonic() - answer.found_at > _STANDS_IN_S:
            return None
        value: Value | None = answer.value
        return value


def _work_out(answer: _Answer, work: Callable[[], object]) -> None:
    began, answer.fresh_until = time.monotonic(), -math.inf
    try:
        answer.value = work()
    except BaseException:
        answer.value = None
        raise
    answer.found_at = now = time.monotonic()
    answer.fresh_until = now + _PAUSE_FACTOR * (now - began)
