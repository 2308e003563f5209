"""How long an evaluation takes, and what its stored trials cost an application."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

from aiokafka import AIOKafkaProducer

from benchmarks.report import Comparison, WrongResultError
from benchmarks.servers import kafka_settings
from runfold import Ledger
from runfold.log.control import key_of
from runfold.log.evaluations import TRIAL
from runfold.log.kafka.moved_trials import move_trials
from runfold.log.kafka.topics import ensure_topics
from runfold.log.local import migrations
from runfold.log.local.sqlite import SqliteFile
from runfold.rollout import Bundle, Manifest, evaluate
from runfold.rollout.corpus import Behaviour, ScriptedClients, scripted_model, write_starter
from runfold.schemas import Control
from runfold.schemas.codec import encode
from runfold.settings import Settings

_MANIFEST: Final = 'workflow = "refunds"\n[targets.gpt]\napi = "openai.responses"\nmodel = "gpt-5"\n'
_DELAY_S: Final = 0.5
_EVALUATIONS, _TRIALS_EACH = 10, 5000
_UNMOVED: Final = "unmoved_trial"
"""Records of this kind are loaded as trials were before they moved."""
_FORMAT_BEFORE: Final = 6


def parallel(rounds: int) -> Iterator[Comparison]:
    """The starter corpus in parallel, against one trial at a time. The provider pauses before each piece of a reply."""
    with TemporaryDirectory() as name, Ledger(dir=Path(name, "ledger")) as ledger:
        corpus = write_starter(folder := Path(name))
        (folder / "manifest.toml").write_text(_MANIFEST)
        (folder / "bundles").mkdir()
        (folder / "bundles" / "gpt.toml").write_text('target = "gpt"\n')
        manifest = Manifest.load(folder)

        def seconds(concurrency: int, delay: float = _DELAY_S) -> float:
            with scripted_model(corpus, Behaviour(delay=delay)) as provider:
                given, began = (ledger, manifest, Bundle.named(manifest, "gpt"), None, corpus), time.perf_counter()
                if not evaluate(*given, clients=ScriptedClients(ledger, provider), concurrency=concurrency).passed:
                    raise WrongResultError("The evaluation did not pass.")
                return time.perf_counter() - began

        seconds(4, delay=0)
        alone = [seconds(1) for _ in range(rounds)]
        for concurrency in (4, 16):
            yield Comparison(f"concurrency {concurrency}", "s", [seconds(concurrency) for _ in alone], alone)


def _records(kind: str) -> Iterator[tuple[bytes, bytes]]:
    for number in range(_EVALUATIONS):
        for trial in range(_TRIALS_EACH + 1):
            name = f"ev-{number}/f-{trial}/candidate/1"
            control = Control(kind=kind if trial else "plan", name=name, value=name.ljust(900), actor="eval", at=1)
            yield key_of(control), encode(control)


def _first_entry(label: str, rounds: int, **settings: Any) -> str:
    times = []
    for _ in range(rounds + 1):
        with Ledger(**settings) as ledger:
            began = time.perf_counter()
            with ledger.run("benchmark", consequential=True):
                times.append(time.perf_counter() - began)
    return (
        f"  {label:<42} {sorted(times[1:])[rounds // 2] * 1000:,.0f} ms, and {times[0] * 1000:,.0f} ms the first time"
    )


async def _produce(settings: Settings, kind: str) -> None:
    await ensure_topics(settings, ["control"])
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka, compression_type="zstd") as producer:
        for key, value in _records(kind):
            await producer.send(settings.topic("control"), value, key)


def stored(rounds: int) -> Iterator[str]:
    """A new ledger's first consequential entry, with 50,000 trials that were stored on the control log."""
    cases = {"no trials": None, "left on the control log": _UNMOVED, "moved": TRIAL}
    for label, kind in cases.items():
        with TemporaryDirectory() as folder:
            file = SqliteFile(Path(folder, "log.db"), migrations.EMBEDDED_LOG[:_FORMAT_BEFORE], is_of_record=True)
            with contextlib.closing(file), file.transaction(writes=True) as db:
                db.executemany("INSERT INTO control (key, value) VALUES (?, ?)", _records(kind) if kind else [])
            yield _first_entry(f"embedded, {label}", rounds, dir=folder)
    for label, kind in cases.items():
        with kafka_settings() as settings:
            given = settings.model_dump(exclude_unset=True)
            if kind:
                asyncio.run(_produce(settings, kind))
            if kind == TRIAL:
                yield _first_entry("Kafka, not yet moved", rounds, **given)
                began = time.perf_counter()
                asyncio.run(move_trials(settings))
                yield f"  {'Kafka, moving them':<42} {time.perf_counter() - began:.1f} s"
            yield _first_entry(f"Kafka, {label}", rounds, **given)
