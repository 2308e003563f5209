"""Simulates rollouts through the rule that the watcher applies, with a look after every run."""

import argparse
import bisect
import random
import statistics

from runfold.rollout.stages.stopping import breach, first_runs


def stopped_after(are_bad: list[bool], allowed: float) -> int | None:
    """Returns the first look that stops it. Every later one would too, so the looks can be searched by halves."""
    if breach(are_bad, allowed) is None:
        return None
    return bisect.bisect(range(len(are_bad) + 1), False, key=lambda seen: breach(are_bad[:seen], allowed) is not None)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks stopping", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--max-fault-percent", type=float, default=5)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args(arguments)
    allowed, draw = given.max_fault_percent, random.Random(given.seed).random
    if given.rollouts < 1 or not 0 < allowed < 100:
        parser.error("--rollouts is at least 1, and --max-fault-percent is between 0 and 100")
    first, shares = first_runs(allowed), []
    for percent, good, runs in [
        (allowed, 0, 100 * first),
        (3 * allowed, 0, first),
        (2 * allowed, 0, 10 * first),
        (3 * allowed, 20 * first, 5 * first),
    ]:
        rate = percent / 100
        rollouts = ([False] * good + [draw() < rate for _ in range(runs)] for _ in range(given.rollouts))
        stops = [after - good for each in rollouts if (after := stopped_after(each, allowed))]
        shares.append(len(stops) / given.rollouts)
        case = f"{percent:g}% of faults{f' after {good:,} good runs' * bool(good)}"
        median = f", at a median of {statistics.median(stops):g} runs" if stops else ""
        print(f"{case}: {shares[-1]:.2%} stopped within {runs:,} runs{median}", flush=True)
    return int(shares[0] >= 0.05 or shares[1] < 0.95)
