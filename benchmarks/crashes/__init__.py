"""Kill a refund with -9 at every step, and recover it by hand or leave it to two resuming processes.

docs/internals/crashes.md has the method.
"""

import argparse
import sys
import time
from dataclasses import replace
from typing import Final

import infra
from benchmarks.crashes import plans, runner, summary
from benchmarks.crashes.deployment import silence_restores
from benchmarks.crashes.resuming import plans as resuming_plans
from benchmarks.report import WrongResultError

_TRIALS: Final = {"manual": 500, "resuming": 200}
_SHORT: Final = {"manual": plans.ROUND, "resuming": resuming_plans.ROUND}
_JOBS: Final = 12


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks crashes", description=__doc__)
    parser.add_argument("--mode", choices=list(_TRIALS), help="who recovers a run; by default both, in turn")
    parser.add_argument("--short", action="store_true", help="embedded, and every step and fault once")
    parser.add_argument("--log", choices=["embedded", "kafka"], help="by default both, in turn")
    parser.add_argument("--trials", type=int, help="for each log; by default 500 manual and 200 resuming")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, help="trials at a time; by default 12, or 24 resuming embedded")
    manual = parser.add_argument_group("in the manual mode")
    manual.add_argument("--only", nargs="+", choices=list(plans.Fault), help="keep the trials that have these faults")
    manual.add_argument("--unguarded", action="store_true", help="a control: pay without the guard, and fail")
    manual.add_argument(
        "--without", type=plans.Safeguard, choices=list(plans.Safeguard), help="a control: switch this off, and fail"
    )
    parser.add_argument_group("in the resuming mode").add_argument(
        "--control", type=resuming_plans.Control, choices=list(resuming_plans.Control), help="do this wrong, and fail"
    )
    return parser


def main(argv: list[str]) -> int:
    arguments = (parser := _parser()).parse_args(argv)
    if any(each is not None and each < 1 for each in (arguments.trials, arguments.jobs)):
        parser.error("--trials and --jobs are at least 1")
    implied = {"manual": arguments.only or arguments.unguarded or arguments.without, "resuming": arguments.control}
    modes = [mode for mode, is_implied in implied.items() if is_implied or mode == arguments.mode]
    if len(modes) > 1:
        parser.error("--only, --unguarded and --without belong to the manual mode, and --control to the resuming mode")
    silence_restores()
    is_sound = True
    for mode in modes or _TRIALS:
        count = arguments.trials or (_SHORT if arguments.short else _TRIALS)[mode]
        for log in [arguments.log] if arguments.log else ["embedded"] if arguments.short else ["embedded", "kafka"]:
            jobs = arguments.jobs or _JOBS * (2 if (mode, log) == ("resuming", "embedded") else 1)
            began = time.monotonic()
            try:
                is_sound &= (_manual if mode == "manual" else _resuming)(arguments, count, log, jobs)
            except (infra.ServerUnavailable, infra.ServerFailed, WrongResultError) as error:
                print(error, file=sys.stderr)
                return 1
            print(f"  took {time.monotonic() - began:.0f} s", flush=True)
    return 0 if is_sound else 1


def _manual(arguments: argparse.Namespace, count: int, log: str, jobs: int) -> bool:
    chosen = [
        replace(plan, is_guarded=not arguments.unguarded, without=arguments.without)
        for plan in plans.draw(count, arguments.seed)
        if not arguments.only or plan.fault in arguments.only
    ]
    print(f"\nmanual, {log}: {len(chosen)} trials from seed {arguments.seed}, {jobs} at a time", flush=True)
    return summary.report(runner.measure(chosen, log, jobs))


def _resuming(arguments: argparse.Namespace, count: int, log: str, jobs: int) -> bool:
    from benchmarks.crashes.resuming import runner, summary  # These import the three SDKs.

    print(f"\nresuming, {log}: {count} trials from seed {arguments.seed}, {jobs} at a time", flush=True)
    return summary.report(runner.measure(resuming_plans.draw(count, arguments.seed), log, jobs, arguments.control))
