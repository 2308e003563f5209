"""What recording costs an application: the CPU of all its threads, with the tap and without."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator
from tempfile import TemporaryDirectory
from typing import Any, Final

import anthropic
import openai
from google import genai

from benchmarks.replies import provider_process, reply_of
from benchmarks.report import Comparison, WrongResultError
from benchmarks.servers import kafka_settings
from runfold import Ledger
from runfold.backends.embedded import Embedded
from runfold.consumers.inline import folding
from runfold.schemas import Api

DELTAS: Final = 2000
GOAL: Final = 1.5

_WARM_UP_ROUNDS: Final = 2
_Stream = Callable[[], Iterable[object]]


def _streams(url: str, ledger: Ledger | None) -> dict[Api, _Stream]:
    """The plainest loop that each SDK offers. Its accumulating helpers cost more, and would flatter the tap."""
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="x", http_client=ledger.http_client() if ledger else None)
    claude = anthropic.Anthropic(base_url=url, api_key="x", http_client=ledger.http_client() if ledger else None)
    options = ledger.genai_options(base_url=url) if ledger else genai.types.HttpOptions(base_url=url)
    gemini: Any = genai.Client(api_key="x", http_options=options)
    said: Any = [{"role": "user", "content": "Hi"}]
    return {
        Api.OPENAI_RESPONSES: lambda: gpt.responses.create(model="m", input="Hi", stream=True),
        Api.OPENAI_CHAT: lambda: gpt.chat.completions.create(model="m", messages=said, stream=True),
        Api.ANTHROPIC_MESSAGES: lambda: claude.messages.create(model="m", max_tokens=9, messages=said, stream=True),
        Api.GEMINI_INTERACTIONS: lambda: gemini.interactions.create(model="m", input="Hi", stream=True),
        Api.GEMINI_GENERATE_CONTENT: lambda: gemini.models.generate_content_stream(model="m", contents="Hi"),
    }


def _read(stream: _Stream) -> None:
    if sum(1 for _ in stream()) < DELTAS:
        raise WrongResultError("The SDK did not get every delta.")


def _record(ledger: Ledger, run_id: str, stream: _Stream) -> None:
    with ledger.run("benchmark", run_id=run_id):
        _read(stream)
    if remaining := ledger.flush():
        raise WrongResultError(str(remaining))


def _cpu_ms(work: Callable[..., object], *arguments: object) -> float:
    gc.collect()
    began = time.process_time()
    work(*arguments)
    return (time.process_time() - began) * 1000


def _rounds(ledger: Ledger, rounds: int) -> Iterator[tuple[Api, list[float], list[float], list[float]]]:
    """For each API, the milliseconds of the bare SDK, of the SDK with the tap, and of the fold that follows."""
    backend = ledger._core.backend
    # The embedded fold runs once a second. Held off, it is charged to its own figure and to no other.
    fold_held = backend._folding if isinstance(backend, Embedded) else contextlib.nullcontext()
    with provider_process(DELTAS) as url:
        bare, tapped = _streams(url, None), _streams(url, ledger)
        for api in bare:
            samples = []
            for number in range(-_WARM_UP_ROUNDS, rounds):
                with fold_held:
                    sdk_ms = _cpu_ms(_read, bare[api])
                    tap_ms = _cpu_ms(_record, ledger, f"{api}/{number}", tapped[api])
                    samples.append((sdk_ms, tap_ms, _cpu_ms(backend.refresh)))
            sdk, tap, fold = map(list, zip(*samples[_WARM_UP_ROUNDS:], strict=True))
            yield api, sdk, tap, fold


def _check(ledger: Ledger, apis: Iterable[Api], rounds: int) -> None:
    text = "".join(reply_of(DELTAS).text)
    for run_id in (f"{api}/{number}" for api in apis for number in range(rounds)):
        view = ledger.wait(run_id, 120)
        if view.state != "completed" or [call.text for call in view.calls] != [text]:
            raise WrongResultError(f"Run {run_id} reads {view.state}, or lacks some of its text.")


def embedded(rounds: int) -> Iterator[Comparison]:
    """CPU of an SDK reading 2,000 deltas through the tap into the embedded log, against the bare SDK."""
    with TemporaryDirectory() as folder, Ledger(dir=folder) as ledger:
        for api, sdk, tap, fold in _rounds(ledger, rounds):
            _check(ledger, [api], rounds)
            yield Comparison(f"{api}, fold excluded", "ms", tap, sdk, at_most=GOAL)
            yield Comparison(f"{api}, fold included", "ms", [*map(sum, zip(tap, fold, strict=True))], sdk, at_most=GOAL)


def on_kafka(rounds: int) -> Iterator[Comparison]:
    """CPU of an SDK reading 2,000 deltas through the tap, the spool and the relay into Kafka, against the bare SDK."""
    with kafka_settings() as settings, Ledger(settings) as ledger:
        measured = {api: Comparison(api, "ms", tap, sdk, at_most=GOAL) for api, sdk, tap, _ in _rounds(ledger, rounds)}
        with folding(settings):
            _check(ledger, measured, rounds)
        yield from measured.values()
