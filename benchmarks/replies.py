"""The replies that benchmarks use, and a provider process that serves them."""

import contextlib
import functools
import random
import subprocess
import sys
from collections.abc import Iterator
from typing import Final

from runfold.schemas import Api
from runfold.testing import Raw, Reply, ScriptedProvider, Usage, render

MEASURED_APIS = tuple(api for api in Api if api is not Api.BEDROCK_CONVERSE)
"""The mix of traffic on which the published figures rest."""

_PROSE: Final = (
    "Your refund for the order was approved on Tuesday and should reach the card that you paid with within five "
    "business days. If it has not arrived by then, please reply to this message so we can trace it with our bank."
)


def reply_of(deltas: int, seed: int = 0) -> Reply:
    """Returns a reply with a word in each delta."""
    words = random.Random(seed).choices(_PROSE.split(), k=deltas)
    return Reply([f" {word}" for word in words], usage=Usage(input=50, output=deltas))


@contextlib.contextmanager
def provider_process(deltas: int, pause_s: float = 0) -> Iterator[str]:
    """Starts a provider, and yields its URL.

    It is another process so that its CPU is not counted. It pauses after each frame.
    """
    command = [sys.executable, "-m", __name__, str(deltas), str(pause_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        yield process.stdout.readline().strip()


def _serve(deltas: int, pause_s: float) -> None:
    @functools.cache
    def stream(api: Api) -> Raw:
        frames = render(reply_of(deltas), api)
        paced: list[bytes | float] = [step for frame in frames for step in (frame, pause_s)]
        return Raw(paced[:-1] if pause_s else frames, headers={"content-type": "text/event-stream"})

    with ScriptedProvider(lambda request: stream(request.api)) as provider:
        print(provider.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]))
