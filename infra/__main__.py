"""Run Kafka and PostgreSQL without Docker. Their data is deleted when they stop."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from infra.errors import ServerFailed, ServerUnavailable, tail
from infra.kafka import LocalKafka
from infra.postgres import NO_SYNC, LocalPostgres
from infra.process import LocalServer


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m infra", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    for name in ("kafka", "postgres"):
        action = actions.add_parser(name, help=f"run {name} until interrupted, and print its RUNFOLD_ setting")
        action.add_argument("--port", type=_port, help="default: a free one")
        if name == "postgres":
            action.add_argument("--no-sync", action="store_true", help="never wait for the disk: not for benchmarks")
    run = actions.add_parser("run", help="start both, run a command with the RUNFOLD_TEST_ variables set, stop both")
    run.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")
    arguments = parser.parse_args()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _on_signal)
    try:
        if arguments.action == "kafka":
            with LocalKafka(arguments.port) as kafka:
                return _serve(kafka, f"RUNFOLD_KAFKA={kafka.bootstrap}")
        if arguments.action == "postgres":
            with LocalPostgres(arguments.port, settings=NO_SYNC if arguments.no_sync else None) as postgres:
                return _serve(postgres, f"RUNFOLD_DATABASE_URL={postgres.url}")
        return _run(arguments.command)
    except (ServerUnavailable, ServerFailed, OSError) as error:
        print(error, file=sys.stderr)
        return 1


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"a port is a number from 1 to 65535, not {text}")
    return int(text)


def _on_signal(number: int, frame: object) -> None:
    """Unwinds, so that the servers are stopped and their folders deleted."""
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _serve(server: LocalServer, setting: str) -> int:
    print(setting, flush=True)
    while server.pid:
        time.sleep(0.5)
    raise ServerFailed(f"{server.name} has exited. Its log ends:\n{tail(server.log_path.read_text(errors='replace'))}")


def _run(command: Sequence[str]) -> int:
    with LocalPostgres() as postgres, LocalKafka() as kafka:
        servers = {"RUNFOLD_TEST_KAFKA": kafka.bootstrap, "RUNFOLD_TEST_DATABASE_URL": postgres.url}
        with subprocess.Popen(command, env=os.environ | servers) as child:
            try:
                status = child.wait()
            finally:
                child.terminate()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
