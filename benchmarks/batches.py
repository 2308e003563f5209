"""Whether the process that follows a batch, and folds it, needs more memory for 50,000 items than for 5,000."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

import sqlalchemy as sa

from benchmarks.report import Comparison, WrongResultError
from runfold import Ledger
from runfold.consumers.jobs import following
from runfold.runtime.access import runtime_of
from runfold.testing import Batch, Reply, ScriptedProvider
from runfold.upstreams import Upstreams

GOAL: Final = 1.2

_FEW: Final = 5000
_MANY: Final = 50_000
_REPLY: Final = Reply("A sentence of the answer. " * 20, model="gpt-5")


def measure(rounds: int) -> Iterator[Comparison | str]:
    few, many = zip(*((_run(_FEW), _run(_MANY)) for _ in range(rounds)), strict=True)
    yield Comparison("peak memory, 50,000 items against 5,000", "MB", [m[0] for m in many], [f[0] for f in few], GOAL)
    yield Comparison("CPU for an item, likewise", "us", [m[1] for m in many], [f[1] for f in few])


def _run(items: int) -> list[float]:
    """Returns the peak megabytes of a fresh process, and its microseconds of CPU for an item."""
    with ScriptedProvider() as provider, TemporaryDirectory() as folder:
        provider.script(Batch({f"item-{number}": _REPLY for number in range(items)}))
        command = [sys.executable, "-m", "benchmarks.batches", provider.url, folder, str(items)]
        return [float(each) for each in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()]


def _follow(url: str, folder: str, items: int) -> None:
    upstreams = Upstreams.from_environment({"RUNFOLD_OPENAI_URL": url, "RUNFOLD_OPENAI_API_KEY": "key"})
    with Ledger(dir=folder, expire_after=2) as ledger, ledger.http_client() as client:
        with ledger.run("benchmark", run_id="r"):
            client.post(f"{url}/v1/batches", json={"input_file_id": "file-1", "endpoint": "/v1/chat/completions"})
        began, runtime = time.process_time(), runtime_of(ledger)
        with following(runtime, upstreams):
            while (run := runtime.queries.summary("r")) is None or run.state == "in_progress":
                time.sleep(0.5)
        with runtime.database.transaction() as connection:
            found = connection.scalar(sa.text("SELECT count(custom_id) FROM runfold_calls WHERE cost_usd > 0"))
        if (run.state, found) != ("completed", items):
            raise WrongResultError(f"The batch is {run.state}, with {found} of {items} items priced.")
        # getrusage would count the parent's memory too.
        peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        print(int(peak_kb) / 1024, (time.process_time() - began) / items * 1e6)


if __name__ == "__main__":
    _follow(sys.argv[1], sys.argv[2], int(sys.argv[3]))
