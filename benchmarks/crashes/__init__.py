"""Kill a refund with -9 at every step, and race two workers on one. docs/crashes.md has the method."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import infra
from benchmarks.crashes.actors import SETTLE_S, TIMEOUT_S
from benchmarks.crashes.audit import FAULTS, Audit
from benchmarks.crashes.plans import ONLY_IN_RECOVERY, PAYING, ROUND, Case, Plan, Step, draw
from benchmarks.crashes.stage import embedded, on_kafka
from benchmarks.crashes.trials import Outcome, Trial
from benchmarks.report import WrongResultError
from runfold.schemas import State

Finding = tuple[Outcome, tuple[int, int, int]]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks crashes", description=__doc__)
    parser.add_argument("--short", action="store_true", help=f"embedded, and every step once: {ROUND} trials")
    parser.add_argument("--log", choices=["embedded", "kafka"], help="by default both, in turn")
    parser.add_argument("--trials", type=int, help=f"for each log; by default {10 * ROUND}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=12, help="trials at a time")
    parser.add_argument("--unguarded", action="store_true", help="the control: pay without the guard, and fail")
    arguments = parser.parse_args(argv)
    count = (ROUND if arguments.short else 10 * ROUND) if arguments.trials is None else arguments.trials
    if count < 1 or arguments.jobs < 1:
        parser.error("--trials and --jobs are at least 1")
    chosen = [replace(plan, is_guarded=not arguments.unguarded) for plan in draw(count, arguments.seed)]
    is_sound = True
    for log in [arguments.log] if arguments.log else ["embedded"] if arguments.short else ["embedded", "kafka"]:
        print(f"\n{log}: {count} trials from seed {arguments.seed}, {arguments.jobs} at a time", flush=True)
        began = time.monotonic()
        try:
            is_sound &= report(measure(chosen, log, arguments.jobs))
        except (infra.ServerUnavailable, infra.ServerFailed, WrongResultError) as error:
            print(error, file=sys.stderr)
            return 1
        print(f"  took {time.monotonic() - began:.0f} s", flush=True)
    return 0 if is_sound else 1


def measure(chosen: list[Plan], log: str, jobs: int) -> list[Finding]:
    multiprocessing.set_forkserver_preload(["benchmarks.crashes.warm"])
    with (on_kafka if log == "kafka" else embedded)() as stage, ThreadPoolExecutor(jobs) as pool:
        outcomes = list(pool.map(lambda plan: Trial(stage, plan).run(), chosen))
        time.sleep(TIMEOUT_S + SETTLE_S)  # Whatever is still in flight lands, and counts.
        audit = Audit(stage.events())
        return [(each, audit.faults(each, stage.payments.of(each.plan.order))) for each in outcomes]


def report(findings: list[Finding]) -> bool:
    """Whether all is well. A guard that never pays has no faults either, so each trial must also end as it should."""
    outcomes = [outcome for outcome, _ in findings]
    hits = Counter((place, step) for each in outcomes for place, step in enumerate(each.kills))
    print(f"  {'killed after':<26}{'at first':>9}{'in recovery':>13}")
    for step in Step:
        print(
            f"  {step.replace('_', ' '):<26}{'-' if step in ONLY_IN_RECOVERY else hits[0, step]:>9}{hits[1, step]:>13}"
        )
    print(f"\n  {'case':<26}{'trials':>9}{'completed':>13}")
    for case in Case:
        ends = [_has_completed(each) for each in outcomes if each.plan.case == case]
        print(f"  {case.replace('_', ' '):<26}{len(ends):>9}{sum(ends):>13}")
    print(f"  {'all':<26}{len(outcomes):>9}{sum(map(_has_completed, outcomes)):>13}\n")

    complaints = []
    for outcome, counts in findings:
        wrongs = [name for name, count in zip(FAULTS, counts, strict=True) if count]
        if outcome.error or (outcome.plan.case in PAYING and not _has_completed(outcome)):
            wrongs.append(outcome.error or f"it ended {outcome.states}")
        if wrongs:
            complaints.append(f"{', '.join(wrongs)}: {outcome.plan}")
    planned = {(place, step) for each in outcomes for place, step in enumerate(each.plan.kills)}
    complaints += [f"No trial was killed after {step} as planned." for _, step in sorted(planned - hits.keys())]
    for complaint in complaints[:20]:
        print(f"  FAILED {complaint}")
    for place, name in enumerate(FAULTS):
        print(f"  {name}: {sum(counts[place] for _, counts in findings)}")
    return not complaints


def _has_completed(outcome: Outcome) -> bool:
    return set(outcome.states.values()) == {State.COMPLETED}
