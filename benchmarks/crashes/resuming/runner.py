"""Runs trials side by side, on a few ledgers that each have two resuming processes."""

import contextlib
import queue
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from benchmarks.crashes.deployment import Deployment, embedded, on_kafka
from benchmarks.crashes.participants import PERMITS, set_policy
from benchmarks.crashes.payments import serving
from benchmarks.crashes.plans import SETTLE_S
from benchmarks.crashes.processes import preload
from benchmarks.crashes.resuming.application import LEASE_S, TIMEOUT_S, Task
from benchmarks.crashes.resuming.audit import Records, replies_in
from benchmarks.crashes.resuming.journal import Act, Journal
from benchmarks.crashes.resuming.model import Model
from benchmarks.crashes.resuming.plans import Control, Plan
from benchmarks.crashes.resuming.resumers import Resumers
from benchmarks.crashes.resuming.trials import Trial
from benchmarks.report import WrongResultError
from runfold.testing import ScriptedProvider

PATIENCE_S: Final = 60.0

_TRIALS_A_LEDGER: Final = 4
"""At a time. Each kill also takes the handlers of the others, so with many more hardly any would get to its end."""
_QUIET_S: Final = 2.5
"""Longer than the trials' back-off, so that a handler which is still to be called again has been."""


def measure(
    plans: list[Plan], log: str, jobs: int, control: Control | None = None, patience: float = PATIENCE_S
) -> list[Records]:
    preload()
    with contextlib.ExitStack() as stack:
        enter, model = stack.enter_context, Model(plans)
        folder, make = Path(enter(TemporaryDirectory())), enter((on_kafka if log == "kafka" else embedded)())
        set_policy(folder, PERMITS)
        payments, journal = enter(serving(folder / "payments.db")), Journal(folder / "journal")
        provider, jobs = enter(ScriptedProvider(model)), min(jobs, len(plans))
        stacks = [enter(contextlib.ExitStack()) for _ in range(-(-jobs // _TRIALS_A_LEDGER))]
        with ThreadPoolExecutor(len(stacks)) as starting:
            deployments = list(starting.map(make, stacks))
        places, all_resumers = queue.SimpleQueue[tuple[Deployment, Resumers, Task]](), []
        for deployment in deployments:
            settings = deployment.settings.model_copy(update={"expire_after": LEASE_S})
            task = Task(
                {plan.order: plan for plan in plans}, settings, payments, provider.url, journal, folder, control
            )
            all_resumers.append((deployment, enter(contextlib.closing(Resumers(list(_two(task))))), task))
        for place in all_resumers * _TRIALS_A_LEDGER:
            places.put(place)

        def run(plan: Plan) -> Trial:
            deployment, resumers, task = place = places.get()
            try:
                (trial := Trial(deployment, resumers, replace(task, plans={plan.order: plan}))).run(patience)
                return trial
            finally:
                places.put(place)

        stack.callback((pool := ThreadPoolExecutor(jobs)).shutdown, cancel_futures=True)
        trials = list(pool.map(run, plans))
        _await_quiet(journal)
        deadline = time.monotonic() + TIMEOUT_S + SETTLE_S
        while any(payments.is_holding(plan.order) for plan in plans) and time.monotonic() < deadline:
            time.sleep(0.2)  # Whatever is still in flight lands, and counts.
        for deployment, resumers, _ in all_resumers:
            if resumers.errors:
                raise WrongResultError(resumers.errors[0])
            deployment.await_folded()
        for trial in trials:
            trial.look()  # Its run must read the same after all that has followed.
        replies = replies_in(event for deployment in deployments for event in deployment.events())
        return [
            Records(
                trial.outcome,
                payments.of(plan.order),
                model.said[plan.order],
                [note for note in journal.notes() if note.order == plan.order or note.act == Act.FROZEN],
                replies.get(plan.order, []),
            )
            for plan, trial in zip(plans, trials, strict=True)
        ]


def _two(task: Task) -> Iterator[Task]:
    """Yields the tasks of a ledger's resuming processes. On Kafka, each has a folder of its own, as a machine has."""
    for number in range(0 if task.control == Control.NO_RESUMERS else 2):
        folder = task.settings.dir / f"machine-{number}" if task.settings.kafka else task.settings.dir
        yield replace(task, settings=task.settings.model_copy(update={"dir": folder}))


def _await_quiet(journal: Journal) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < min(journal.notes()[-1].at + _QUIET_S, deadline):
        time.sleep(0.1)
