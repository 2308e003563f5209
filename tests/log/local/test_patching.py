"""An embedded log stores each run's history once."""

import contextlib
import random

import httpx2
import pytest

from runfold import Ledger
from runfold.log.local import compaction, damage, migrations, patching
from runfold.log.local.erasure import EmbeddedFiles
from runfold.log.local.log import LocalLog
from runfold.log.local.patching import LogPatcher
from runfold.log.local.restoring import damaged_rows
from runfold.log.local.sqlite import SqliteFile
from runfold.log.records import EventBatch, LogError, RunKey
from runfold.schemas.decoding import Decoder
from tests.log.local.test_compaction import one, paged
from tests.log.local.test_damage import DAMAGE, spoil

RUN = RunKey("r", "agent", "acme")
TURN = 3000


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "STRETCH_EVENTS", 100)
    monkeypatch.setattr(compaction, "_LEAST_SHARE_SAVED", 0)
    log = LocalLog(tmp_path / "log.db")
    yield log
    log.file.close()


def request(n, seed=0):
    """It has a new first line and a marker that moves. Its turns do not compress."""
    history = random.Random(seed).randbytes(TURN * (n + 1))
    return b"step %d" % (n * 977) + history[:-TURN] + b"cache here" + history[-TURN:]


def call(log, value, owner=RUN, deltas=0):
    """Appends a call, and returns its records."""
    end = log.end()
    log.append([EventBatch(owner, ["call_started", "marker"], [value, b"sent"])])
    for n in range(deltas):
        log.append([EventBatch(owner, ["text_delta"], [b"word %d" % n])])
    return log.read(end)


def patch(log, patcher=None):
    patcher = patcher or LogPatcher(log)
    while patcher.step(log.end()):
        pass


def loop(log, calls, **options):
    return [record for n in calls for record in call(log, request(n), **options)]


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_conversations_are_stored_once_and_read_the_same_whoever_packs_them(log, seed):
    chance, expected, patchers = random.Random(seed), [], [LogPatcher(log), LogPatcher(log), None]
    owners = [RUN, RUN, RUN, RunKey("other")]
    for n in range(20):
        for conversation in chance.sample(range(4), 4):
            expected += call(log, request(n, conversation), owners[conversation], chance.randrange(5))
            if chance.random() < 0.6:
                patch(log, chance.choice(patchers))
                compaction.pack(log, before=log.end(), to_the_end=chance.random() < 0.2)
    patch(log)

    assert log.size() == one(log, "SELECT total(length(body)) FROM bundles") < 2 * 4 * 20 * TURN
    assert one(log, "SELECT count(pieces) FROM bundles") > 0
    for limits in ({"limit": 1}, {"limit_bytes": 100_000}, {}):
        start = chance.randrange(50)
        assert paged(log, start, **limits) == expected[start:]
    offsets = sorted(chance.sample(range(log.end()), 60))
    assert log.at(offsets) == [expected[offset] for offset in offsets]


def test_a_page_stays_small_and_one_record_unpacks_no_deltas(log, monkeypatch):
    expected = loop(log, range(30), deltas=8)
    patch(log)
    compaction.pack(log, before=log.end(), to_the_end=True)
    assert sum(len(record.value) for record in log.read(200, limit_bytes=100_000)) < 200_000

    contents_of, kinds = damage.contents_of, set()
    monkeypatch.setattr(damage, "contents_of", lambda *row: kinds.update(contents_of(*row).kinds) or contents_of(*row))
    assert log.at([290]) == [expected[290]]
    assert kinds == {"call_started", "marker"}


@pytest.mark.parametrize("other", [RUN._replace(run_id="s"), RUN._replace(tenant="rival")])
def test_nothing_is_copied_from_another_run_or_tenant(log, other):
    call(log, request(9))
    call(log, request(9), other)
    patch(log)
    assert log.size() > 2 * len(request(9))


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_a_run_that_comes_back_does_not_rest_on_what_is_erased(log, when, monkeypatch):
    patcher, body_of = LogPatcher(log), patching.body_of
    end = len(loop(log, range(5)))
    patch(log, patcher)
    expected = loop(log, range(5, 9))

    def erase():
        monkeypatch.setattr(patching, "body_of", body_of)
        assert EmbeddedFiles(log).erase(["r"], before=end) == end

    if when == "before":
        erase()
    elif when == "during":
        monkeypatch.setattr(patching, "body_of", lambda *row: erase() or body_of(*row))
    patch(log, patcher)
    if when == "after":
        erase()

    assert log.read(0) == expected
    EmbeddedFiles(log).erase(["r"], before=log.end())
    assert (log.size(), one(log, "SELECT count(*) FROM bases")) == (0, 0)


def test_merging_does_not_bring_back_patches_on_what_is_erased(log, monkeypatch):
    end = len(loop(log, range(3), deltas=20))
    patch(log)
    compaction.pack(log, before=end, to_the_end=True)
    expected, index_of = loop(log, range(3, 6), deltas=20), compaction.index_of
    patch(log)
    monkeypatch.setattr(
        compaction, "index_of", lambda it: [EmbeddedFiles(log).erase(["r"], before=end), index_of(it)][1]
    )
    compaction.pack(log, before=log.end(), to_the_end=True)
    assert log.read(0) == expected


def test_a_step_that_fails_at_its_commit_changes_nothing(log):
    patcher, expected = LogPatcher(log), loop(log, range(6))
    size = log.size()
    with log.file.transaction(writes=True) as db:
        db.execute("CREATE TRIGGER fails BEFORE UPDATE ON head BEGIN SELECT RAISE(ABORT, 'full'); END")
    with pytest.raises(LogError, match="full"):
        patch(log, patcher)
    assert one(log, "SELECT total(length(body)) FROM bundles") == size
    with log.file.transaction(writes=True) as db:
        db.execute("DROP TRIGGER fails")
    patch(log, patcher)
    assert (log.read(0), log.size() < size / 2) == (expected, True)


@pytest.mark.parametrize("change", [*DAMAGE, "tenant = 'other'"])
def test_what_rests_on_a_damaged_row_is_reported_and_later_calls_are_whole(log, change):
    patcher, written = LogPatcher(log), loop(log, range(4))
    patch(log, patcher)
    spoil(log.file.path, change, "last_offset = 3")
    written += loop(log, range(4, 7))
    patch(log, patcher)

    found = log.read(0)
    lost = [record for record in found if record not in written]
    assert [record.offset for record in lost] == [3, 4, 6]
    assert {Decoder().event(record.value).detail.unknown.type for record in lost} == {"damaged_row"}
    assert log.at(range(log.end())) == found
    with log.file.transaction() as db:
        assert [row.last for row in damaged_rows(db)] == [3, 5, 7]


def test_rows_that_an_earlier_format_packed_are_patched(log):
    earlier = LocalLog(log.file.path)
    earlier.file = SqliteFile(log.file.path, migrations.EMBEDDED_LOG[:5], is_of_record=True)
    with contextlib.closing(earlier.file):
        expected = loop(earlier, range(40), deltas=20)
        for _ in range(3):
            compaction.pack(earlier, before=earlier.end(), to_the_end=True)
        size = earlier.size()
        patch(log)
        with pytest.raises(LogError, match="Upgrade runfold"):
            earlier.read(0)
    assert (paged(log, 0), log.size() < size / 2) == (expected, True)


def test_requests_in_parts_from_a_new_ledger_each_turn_are_stored_once(tmp_path):
    chance, bodies, sizes = random.Random(0), [], []
    turns = [chance.randbytes(450_000).hex()]
    reply = {"id": "resp_1", "object": "response", "status": "completed", "output": []}
    provider = httpx2.MockTransport(lambda sent: bodies.append(sent.content) or httpx2.Response(200, json=reply))
    for n in range(4):
        turns.append(chance.randbytes(1000).hex())
        with Ledger(dir=tmp_path) as ledger, ledger.run("agent", run_id="r"):
            body = {
                "model": "m",
                "instructions": "step " * n,
                "input": [{"role": "user", "content": it} for it in turns],
            }
            ledger.http_client(transport=provider).post("http://127.0.0.1/v1/responses", json=body)
        sizes.append((tmp_path / "log.db").stat().st_size)

    assert sizes[-1] < sizes[0] + 50_000
    with Ledger(dir=tmp_path, database_url=f"sqlite:///{tmp_path}/new.db") as ledger:
        assert ledger.wait("r").state == "completed"
        raw = b"".join(event.raw or b"" for event in ledger._runtime.events("r"))
    assert [body in raw for body in bodies] == [True] * 4
