"""One trial: start a refund, kill it, look, and recover until it ends."""

import multiprocessing
import multiprocessing.connection
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Final

from benchmarks.crashes import actors
from benchmarks.crashes.actors import Turn
from benchmarks.crashes.plans import Case, Plan, Step
from benchmarks.crashes.stage import PATIENCE_S, Stage
from runfold.schemas import State

_KILLED: Final = -signal.SIGKILL
_MOST_TURNS: Final = 20
_REAPING: Final = threading.Lock()
"""Starting a process reaps the others, and of two threads that read one exit status the second gets 255."""


@dataclass
class Outcome:
    plan: Plan
    kills: list[Step] = field(default_factory=list)
    """Those that happened."""
    states: dict[str, str | None] = field(default_factory=dict)
    """Of each run, at the last look."""
    completed_unpaid: bool = False
    """At any look."""
    revoked_at: float | None = None
    error: str | None = None


def _statuses(act: Callable[[Turn], None], turns: list[Turn]) -> list[int | None]:
    """Each turn in a process of its own, all at once. None for one that hung."""
    processes = [multiprocessing.get_context("forkserver").Process(target=act, args=(turn,)) for turn in turns]
    with _REAPING:
        for process in processes:
            process.start()
    statuses = []
    for process in processes:
        multiprocessing.connection.wait([process.sentinel], PATIENCE_S)
        with _REAPING:
            statuses.append(process.exitcode)
        if statuses[-1] is None:
            process.kill()
    return statuses


class Trial:
    def __init__(self, stage: Stage, plan: Plan) -> None:
        self._stage, self._plan, self._folder = stage, plan, stage.folder / plan.order
        self._outcome = Outcome(plan)
        self._run_ids = [f"{plan.order}-a", f"{plan.order}-b"] if plan.case == Case.RACE else [plan.order]

    def run(self) -> Outcome:
        self._folder.mkdir()
        actors.set_policy(self._folder, actors.FORBIDS if self._plan.case == Case.FORBIDDEN else actors.PERMITS)
        pending = self._run_ids
        for number in range(_MOST_TURNS):
            turns = [self._turn(run_id, pending, takes_over=number > 0) for run_id in pending]
            statuses = _statuses(actors.work, turns)
            self._note(turns, statuses)
            if actors.NEEDS_APPROVAL in statuses or (_KILLED in statuses and self._plan.case == Case.DECLINED):
                self._approve()
            pending = [run_id for run_id, status in zip(pending, statuses, strict=True) if status != 0]
            if not pending or self._outcome.error:
                return self._outcome
        self._outcome.error = f"It had not ended after {_MOST_TURNS} turns."
        return self._outcome

    def _turn(self, run_id: str, pending: list[str], *, takes_over: bool) -> Turn:
        plan, settings, deaths = self._plan, self._stage.ledger.settings, len(self._outcome.kills)
        if settings.kafka:
            settings = settings.model_copy(update={"dir": self._folder / f"{run_id}.{deaths * plan.loses_spool}"})
        kill = plan.kills[deaths] if deaths < len(plan.kills) else None
        rival = next((each for each in pending if each != run_id), None)
        return Turn(plan, settings, self._stage.payments, self._folder, run_id, kill, takes_over, rival)

    def _approve(self) -> None:
        turn = self._turn("approver", [], takes_over=False)
        if turn.kill == Step.APPROVERS_ANSWER_SAVED:
            self._note([turn], _statuses(actors.approve, [turn]))
        else:
            actors.answer(self._stage.ledger, self._plan)

    def _note(self, turns: list[Turn], statuses: list[int | None]) -> None:
        if 0 in statuses or _KILLED in statuses:
            self._look()
        for turn, status in zip(turns, statuses, strict=True):
            if status == _KILLED and turn.kill:
                self._outcome.kills.append(turn.kill)
                self._after_kill(turn)
            elif status not in (0, actors.NEEDS_APPROVAL, actors.TRY_AGAIN):
                self._outcome.error = "A process hung." if status is None else f"A process exited with {status}."

    def _after_kill(self, turn: Turn) -> None:
        if self._plan.case == Case.REVOKED_AFTER_CRASH:
            actors.set_policy(self._folder, actors.FORBIDS)
            self._outcome.revoked_at = time.time()
        if self._plan.is_careless:
            actors.boast(self._stage.ledger, replace(turn, run_id=self._run_ids[0], takes_over=True))
            self._stage.ledger.flush()
            self._look()

    def _look(self) -> None:
        """The view before the payments, which only grow: a payment that is missing now was missing then."""
        for run_id in self._run_ids:
            view = self._stage.view(run_id)
            self._outcome.states[run_id] = view.state if view else None
            if view and view.state == State.COMPLETED and not self._stage.payments.of(self._plan.order):
                self._outcome.completed_unpaid = True
