"""Measure runfold against its baselines. Without a name, all but the trials are run."""

import argparse
import importlib
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Final

import infra
from benchmarks import (
    batches,
    evaluations,
    following,
    gateway,
    growth,
    handlers,
    history,
    long_run,
    pages,
    rebuild,
    scale,
    startup,
    storage,
    tap,
    worker,
    writes,
)
from benchmarks.live import capacity, cost
from benchmarks.peers import PeerError
from benchmarks.report import Comparison, WrongResultError

BENCHMARKS: Final[dict[str, tuple[Callable[..., Iterator[Comparison | str]], int]]] = {
    "tap": (tap.long, 11),
    "tap-short": (tap.short, 11),
    "tap-paced": (tap.paced, 5),
    "tap-consequential": (tap.consequential, 9),
    "tap-kafka": (tap.on_kafka, 11),
    "tap-later-calls": (tap.later_calls, 5),
    "live": (cost.measure, 2),
    "capacity": (capacity.measure, 1),
    "worker": (worker.measure, 3),
    "rebuild": (rebuild.measure, 5),
    "gateway": (gateway.measure, 5),
    "bytes-kafka": (storage.on_kafka, 1),
    "bytes-embedded": (storage.embedded, 1),
    "bytes-history": (history.measure, 1),
    "long-run": (long_run.measure, 5),
    "batches": (batches.measure, 1),
    "more-runs": (growth.more_runs, 3),
    "pages": (pages.measure, 7),
    "following": (following.measure, 5),
    "scale": (scale.measure, 9),
    "startup": (startup.measure, 9),
    "writes": (writes.measure, 7),
    "handlers": (handlers.measure, 100),
    "parallel-trials": (evaluations.parallel, 1),
    "stored-trials": (evaluations.stored, 3),
}
"""Each with its usual number of rounds."""

TRIALS: Final = ("chaos", "crashes", "stopping", "stories")
"""These count faults instead of time, and take arguments of their own."""


def main() -> int:
    for name in list(os.environ):  # The developer's own ledger and settings take no part.
        if name.startswith("RUNFOLD_") and not name.startswith("RUNFOLD_TEST_"):
            del os.environ[name]
    if sys.argv[1:] and sys.argv[1] in TRIALS:
        status: int = importlib.import_module(f"benchmarks.{sys.argv[1]}").main(sys.argv[2:])
        return status
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", nargs="?", choices=[*BENCHMARKS, *TRIALS])
    parser.add_argument("--rounds", type=int, help="how often each side is measured")
    parser.add_argument("--runs", type=int, help=f"of scale: how many the larger ledger holds ({scale.RUNS:,})")
    arguments = parser.parse_args()
    if arguments.runs is not None and (arguments.name != "scale" or arguments.runs < scale.FEWEST_RUNS):
        parser.error(f"--runs goes with scale, and is at least {scale.FEWEST_RUNS:,}")
    sizes = {} if arguments.runs is None else {"runs": arguments.runs}
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds is at least 1")

    print(f"Python {platform.python_version()}, {os.cpu_count()} cores. Each figure: median (least to most).")
    for name in [arguments.name] if arguments.name else BENCHMARKS:
        measure, rounds = BENCHMARKS[name]
        print(f"\n{name}: {measure.__doc__}", flush=True)
        try:
            for comparison in measure(arguments.rounds or rounds, **sizes):
                print(comparison, flush=True)
        except (infra.ServerUnavailable, infra.ServerFailed, PeerError, WrongResultError) as error:
            print(error, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
