"""Trials and reviews that the release kept on the control log move to the evaluations log.

The fixture holds the release's control records after `eval --scripted --repeats 2` and `evaluations review`, and what
its `evaluations show --json` printed.
"""

import asyncio
import base64
import contextlib
import json
import sqlite3
from pathlib import Path

import pytest
from msgspec import structs

from runfold import Ledger
from runfold.cli.render.evaluations import evaluation_json
from runfold.log.control import ALLOWANCE, key_of
from runfold.log.evaluations import TRIAL
from runfold.log.kafka import control, moved_trials
from runfold.log.kafka.reader import TopicReader
from runfold.log.local import migrations
from runfold.log.local.sqlite import SqliteFile
from runfold.log.records import LogError
from runfold.rollout.evaluation.results import enter_effort, evaluations
from runfold.schemas import Control
from runfold.schemas.codec import encode
from runfold.schemas.decoding import Decoder
from tests.log.kafka.support import consume, eventually, produce, settings_for
from tests.released.support import assert_same, command

STORED = json.loads((Path(__file__).parent / "16937ac-evaluation.json").read_text())
RECORDS = [(key.encode(), base64.b64decode(value)) for key, value in STORED["control"]]
RUN = STORED["shown"]["results"][0]["trial"]["run_id"]


def assert_whole(ledger):
    (found,) = evaluations(ledger)
    assert (found.passed, len(found.results), len(found.reviews)) == (True, 2, 1)
    assert_same({"it": evaluation_json(found, [])}, {"it": STORED["shown"]}, {"historical", "measures", "caveats"})


def records_of(kind, names):
    made = (Control(kind=kind, name=name, value="", actor="ann", at=1) for name in names)
    return [(key_of(each), encode(each)) for each in made]


@pytest.mark.parametrize("version", [3, 6])
def test_an_embedded_log_is_moved_as_it_opens(tmp_path, monkeypatch, version):
    path = tmp_path / "log.db"
    file = SqliteFile(path, migrations.EMBEDDED_LOG[:version])
    with contextlib.closing(file), file.transaction(writes=True) as db:
        db.executemany("INSERT INTO control (key, value) VALUES (?, ?)", RECORDS)
    monkeypatch.setenv("RUNFOLD_DIR", str(tmp_path))

    with Ledger() as ledger, ledger.run("refunds", consequential=True):
        pass
    command("rebuild")

    with Ledger() as ledger, contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        assert_whole(ledger)
        assert [key.partition(b"/")[0] for (key,) in db.execute("SELECT key FROM control")] == [b"evaluation"]
        db.execute("DELETE FROM evaluations")
        (lost,) = evaluations(ledger)
    assert (lost.passed, lost.reasons) == (
        False,
        ["0 of 2 trials are done. The other results are lost. Evaluate again."],
    )


@pytest.fixture
def settings(kafka, topic_prefix, tmp_path):
    return settings_for(kafka, topic_prefix, tmp_path)


def opened(settings):
    return Ledger(**settings.model_dump(exclude_unset=True))


def test_a_worker_moves_them_and_applications_seek_over_them(settings, monkeypatch):
    many = records_of(TRIAL, (f"ev-other/f/candidate/{number}" for number in range(1500)))
    first, middle, last = records_of(ALLOWANCE, "abc")
    produce(settings, [first, *many, middle, *RECORDS, last], "control")
    with control.followed_controls(settings):
        eventually(lambda: consume(settings, "control", "moved/evaluations"))
    fetched, between = [], TopicReader.between

    def counting(reader, partition, start, end, *limit):
        fetched.append(end - start)
        return between(reader, partition, start, end, *limit)

    monkeypatch.setattr(TopicReader, "between", counting)
    with opened(settings) as ledger:
        ledger._runtime.controls.sync()
        assert [each.name for each in ledger._runtime.controls.list(ALLOWANCE)] == ["a", "b", "c"]
        assert (ledger._runtime.controls.list(TRIAL), sum(fetched) < 600) == ([], True)
        assert_whole(ledger)
    written = consume(settings, "control")
    compacted = {each.key: each.value for each in written}
    assert not any(value for key, value in compacted.items() if key.startswith((b"evaluation_t", b"evaluation_r")))

    # In a copy whose offsets differ, the marker would hide controls.
    copy = settings_for(settings.kafka, f"{settings.topic_prefix}-copy", settings.dir)
    produce(copy, [*records_of(ALLOWANCE, "z"), *((each.key, each.value) for each in written)], "control")
    changes = asyncio.run(read_once(copy))
    assert [each.name for each in changes.controls if each.kind == ALLOWANCE] == ["z", "a", "b", "c"]


async def read_once(settings):
    topic = control.ControlTopic(settings)
    try:
        return await topic.changes()
    finally:
        await topic.close()


def test_interrupted_and_rival_moves_lose_nothing(settings, monkeypatch):
    result = Decoder().record(RECORDS[0][1], Control)
    unfinished = structs.replace(result, at=1, value=result.value.replace('"is_final":true', '"is_final":false'))
    produce(settings, [(key_of(unfinished), encode(unfinished)), *RECORDS[1:]], "control")
    send = moved_trials._send

    async def dies_after_tombstones(producer, topic, partition, records):
        if topic == settings.topic("control"):  # A process of the release writes just before them.
            await send(producer, topic, partition, [RECORDS[0], *records])
            raise LogError("Killed.")
        await send(producer, topic, partition, records)

    with monkeypatch.context() as patch:
        patch.setattr(moved_trials, "_send", dies_after_tombstones)
        with pytest.raises(LogError, match="Killed"):
            asyncio.run(moved_trials.move_trials(settings))

    async def rivals():
        await asyncio.gather(moved_trials.move_trials(settings), moved_trials.move_trials(settings))

    asyncio.run(rivals())
    with opened(settings) as ledger:
        assert_whole(ledger)
        enter_effort(ledger, RUN, 7, actor="ann")
        copies = [(each.key, each.value) for each in consume(settings, "evaluations") if b"/@" in each.key]
        produce(settings, reversed(copies), "evaluations")  # A slow rival's.
        (found,) = evaluations(ledger)
    assert (found.passed, [each.minutes for each in found.reviews]) == (True, [7])
