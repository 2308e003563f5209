"""How soon a handler is called after a grant, and what a resuming process costs while nothing is due."""

import contextlib
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from benchmarks.crashes.deployment import TIMEOUT_S, Deployment, embedded, on_kafka
from benchmarks.crashes.participants import PERMITS
from benchmarks.live.cpu import cpu_seconds
from benchmarks.report import WrongResultError
from runfold import Ledger, Run, Settings
from runfold.schemas import State
from runfold.workflows import ApprovalRequiredError, tool

GOAL_S: Final = 2

_IDLE_S: Final = 20.0
_CENTS: Final = 9000


@tool("write", key="order", amount="cents", postcondition=lambda operation, result: True)
def _refund(order: str, cents: int) -> str:
    return order


def _resume(settings: Settings, parent: Connection) -> None:
    with Ledger(settings) as ledger:

        @ledger.handler("refunds", tools=[_refund])
        def go_on(run: Run) -> None:
            called_at = time.monotonic()
            _refund(run.run_id, _CENTS)
            parent.send((run.run_id, called_at))

        with ledger.resuming():
            parent.send(None)
            parent.poll(None)  # Until the parent closes its end.


@contextlib.contextmanager
def _resuming(settings: Settings) -> Iterator[tuple[int, Connection]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_resume, args=(settings, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield process.pid or 0, ours
    finally:
        ours.close()
        process.join()


def _ask(ledger: Ledger, run_id: str) -> str:
    """Leaves a run waiting, and returns its approval's id."""
    try:
        with ledger.run("refunds", run_id=run_id, principal="agent", consequential=True):
            _refund(run_id, _CENTS)
    except ApprovalRequiredError as error:
        return str(error.result.approval_id)
    raise WrongResultError("A refund needed no approval.")


def _figures(deployment: Deployment, policy: Path, grants: int) -> str:
    settings, rng, waits = deployment.settings.model_copy(update={"policy": policy}), random.Random(1), []
    elsewhere = settings.model_copy(update={"dir": settings.dir / "resuming"}) if settings.kafka else settings
    with Ledger(settings) as ledger, _resuming(elsewhere) as (pid, handled):
        approvals = {f"order-{number}": _ask(ledger, f"order-{number}") for number in range(grants)}
        ledger.flush()
        deployment.await_folded()
        time.sleep(2)  # It looks at each new run once.
        before = cpu_seconds(pid)
        time.sleep(_IDLE_S)
        idle = (cpu_seconds(pid) - before) / _IDLE_S
        for run_id, approval_id in approvals.items():
            time.sleep(rng.uniform(0.1, 0.5))  # Or each grant would meet the same phase of the polling.
            began = time.monotonic()
            ledger.approvals.grant(approval_id, actor="ann")
            if not handled.poll(TIMEOUT_S) or (called := handled.recv())[0] != run_id:
                raise WrongResultError(f"The next handler after its grant was not that of {run_id}.")
            waits.append(called[1] - began)
    deployment.await_folded()
    if len(deployment.ledger.runs(state=State.COMPLETED, limit=grants)) != grants:
        raise WrongResultError("A run did not complete.")
    median, p95 = statistics.median(waits), sorted(waits)[-(-grants * 95 // 100) - 1]
    return (
        f"median {median:.2f} s, 95th percentile {p95:.2f} s, longest {max(waits):.2f} s; "
        f"goal under {GOAL_S} s: {'met' if median < GOAL_S else 'MISSED'}; idle, {idle:.1%} of a core"
    )


def measure(rounds: int) -> Iterator[str]:
    """From calling `grant` to the first line of the handler in another process, with a grant for each round."""
    for label, log in (("embedded", embedded), ("Kafka and PostgreSQL", on_kafka)):
        with TemporaryDirectory() as folder, log() as make, contextlib.ExitStack() as stack:
            (policy := Path(folder, "policy.cedar")).write_text(PERMITS)
            yield f"  {label:<22} {_figures(make(stack), policy, rounds)}; load average {os.getloadavg()[0]:.1f}"
