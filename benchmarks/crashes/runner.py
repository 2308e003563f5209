"""Runs trials side by side. Most share one ledger. One that would harm the others has a ledger to itself meanwhile."""

import contextlib
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.crashes.audit import Audit
from benchmarks.crashes.deployment import Deployment, embedded, on_kafka
from benchmarks.crashes.participants import mail_of
from benchmarks.crashes.payments import serving
from benchmarks.crashes.plans import LOSSES, SETTLE_S, Plan
from benchmarks.crashes.processes import preload
from benchmarks.crashes.summary import AuditedTrial
from benchmarks.crashes.trials import Trial


def _is_alone(plan: Plan, log: str) -> bool:
    """Returns whether the trial needs a ledger to itself.

    An embedded ledger whose clock has stepped expires every run in it. On Kafka, that is up to the worker.
    """
    return plan.fault in LOSSES or (bool(plan.step_s) and log == "embedded")


def measure(plans: list[Plan], log: str, jobs: int) -> list[AuditedTrial]:
    preload()
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        folder, make = Path(enter(TemporaryDirectory())), enter((on_kafka if log == "kafka" else embedded)())
        payments = enter(serving(folder / "payments.db"))
        spares = min(sum(_is_alone(plan, log) for plan in plans), (jobs + 1) // 2)
        stacks = [enter(contextlib.ExitStack()) for _ in range(1 + spares)]
        with ThreadPoolExecutor(len(stacks)) as starting:
            deployments = list(starting.map(make, stacks))
        free = queue.SimpleQueue[Deployment]()
        for deployment in deployments[1:]:
            free.put(deployment)

        def run(plan: Plan) -> Trial:
            deployment = free.get() if _is_alone(plan, log) else deployments[0]
            try:
                (trial := Trial(deployment, payments, folder, plan)).run()
                if trial.outcome.error:
                    print(f"  {plan.order}: {trial.outcome.error}", flush=True)  # The report may be far off.
                return trial
            finally:
                if deployment is not deployments[0]:
                    free.put(deployment)

        together, alone = ThreadPoolExecutor(jobs), ThreadPoolExecutor(spares or 1)
        for pool in (together, alone):
            stack.callback(pool.shutdown, cancel_futures=True)
        started = [(alone if _is_alone(plan, log) else together).submit(run, plan) for plan in plans]
        trials = [each.result() for each in started]
        deadline = time.monotonic() + max((plan.timeout_s for plan in plans), default=0) + SETTLE_S
        while any(payments.is_holding(plan.order) for plan in plans) and time.monotonic() < deadline:
            time.sleep(0.2)  # Whatever is still in flight lands, and counts.
        audit, audited = Audit(event for deployment in deployments for event in deployment.events()), []
        for trial in trials:
            trial.look()  # Its runs must read the same after the losses of the trials that followed it.
            outcome, paid = trial.outcome, payments.of(trial.outcome.plan.order)
            counts = audit.counts(outcome, paid, len(payments.of(mail_of(outcome.plan))))
            audited.append(AuditedTrial(outcome, counts, len(audit.only_crashed(outcome, paid))))
        return audited
