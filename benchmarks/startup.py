"""How long runfold takes to load."""

import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Final

from benchmarks.report import Comparison

_BASELINE: Final = ("-c", "import openai")
_COMMANDS: Final = {
    "import runfold": (("-c", "import runfold"), 1.0),
    "runfold --help": (("-m", "runfold", "--help"), 1.0),
    "from runfold import Ledger": (("-c", "from runfold import Ledger"), 1.0),
}
"""Each with its goal. `import runfold` loads next to nothing, so the last is what an application pays."""


def _ms(arguments: tuple[str, ...]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - began) * 1000


def measure(rounds: int) -> Iterator[Comparison]:
    """A new interpreter loading runfold, against one that runs `import openai`."""
    for label, (arguments, goal) in _COMMANDS.items():
        pairs = [(_ms(arguments), _ms(_BASELINE)) for _ in range(rounds + 1)][1:]  # The first writes the bytecode.
        yield Comparison(label, "ms", [ours for ours, _ in pairs], [theirs for _, theirs in pairs], at_most=goal)
