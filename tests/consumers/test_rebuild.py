"""Rebuilds from the embedded log, into SQLite and PostgreSQL."""

import contextlib
import random
import subprocess

import pytest
import sqlalchemy as sa

from runfold.consumers.pipeline import Pipeline
from runfold.consumers.rebuild import runner as rebuilding
from runfold.consumers.rebuild.runner import RebuildError, rebuild
from runfold.log.local.log import LocalLog
from runfold.log.records import EventBatch, RunKey
from runfold.projections.store import authority_tables, tables
from runfold.projections.views.queries import rows_of
from runfold.schemas.codec import encode
from runfold.schemas.decoding import Decoder, UndecodableError
from runfold.settings import Settings
from tests.events import Story, finished, in_batches, random_story, redelivered
from tests.forked import Forked
from tests.log.kafka.support import environment, eventually

HANG_IN_THE_SWITCH = """
import sys
from runfold.consumers.rebuild.runner import *
def progress(stage, done, total):
    if stage == "switching" and done:
        print(flush=True)
        sys.stdin.read()
rebuild(Settings.load(), progress=progress)
"""


class Site:
    """An embedded log, and a live consumer that folds only when it is told to."""

    def __init__(self, settings, store):
        self.settings, self.store, self.log = settings, store, LocalLog(settings.dir / "log.db")
        self.pipeline = Pipeline(store, self.log.source())

    def append(self, events):
        self.log.append([EventBatch(RunKey(event.run_id), [event.kind], [encode(event)]) for event in events])

    def write(self, events):
        start = self.pipeline.position(0)
        self.append(events)
        self.pipeline.fold(0, self.log.read(start), start=start)

    def cut(self, condition):
        with self.log.file.transaction(writes=True) as db:
            db.execute(f"DELETE FROM bundles WHERE {condition}")

    def sql(self, statement):
        with self.store.database.transaction(writes=True) as connection:
            connection.execute(statement)

    def spoil(self):
        self.sql(tables.runs.update().values(state="failed"))

    def dump(self, metadata=tables.metadata):
        with self.store.database.transaction() as connection:
            return {
                table.name: rows_of(connection, sa.select(table).order_by(*table.primary_key))
                for table in metadata.sorted_tables
            }

    def rebuild(self, **options):
        return rebuild(self.settings, **options)

    def is_unlocked(self):
        with self.store.database.rebuild_lock() as is_ours:
            return is_ours

    def scratch(self):
        return list(self.settings.dir.glob("rebuild-*"))


class OldDecoder(Decoder):
    """Cannot read the records that it is given."""

    def __init__(self, *unreadable):
        super().__init__()
        self.unreadable = unreadable

    def event(self, value):
        if value in self.unreadable:
            raise UndecodableError("unknown_schema", "Too new.")
        return super().event(value)


@pytest.fixture
def site(store, database_url):
    site = Site(Settings.load(database_url=database_url), store)
    with contextlib.closing(site.log.file):
        yield site


def losses(report):
    return {run_id: finding.loss for run_id, finding in report.findings.items() if finding.loss}


@pytest.mark.parametrize("seed", range(2))
def test_whatever_the_log_has_lost_every_view_stays_and_every_row_is_mended(site, queries, seed):
    rng, stories = random.Random(seed), [random_story(seed * 100 + number) for number in range(25)]
    delivery = redelivered([event for story in stories for event in story.events], rng)
    for batch in in_batches(delivery, rng, 150):
        site.write(batch)
    assert site.rebuild().findings == {}

    site.cut(f"last_offset < {rng.randrange(len(delivery) // 3, len(delivery))}")
    assert not any(finding.rewritten for finding in site.rebuild().findings.values())
    copies = queries.quarantined(limit=1000)
    site.spoil()
    report = site.rebuild()

    assert "part" in losses(report).values()
    assert [queries.view(story.run_id) for story in stories] == [story.view() for story in stories]
    assert [queries.summary(story.run_id).state for story in stories] == [story.view().state for story in stories]
    assert queries.quarantined(limit=1000) == copies
    assert not any(finding.rewritten for finding in site.rebuild().findings.values())


def test_it_tells_what_the_log_lacks_and_keeps_other_sources(site, queries, deliver):
    gone, cut, headless, foreign = map(finished, ["gone", "cut", "headless", "foreign"])
    gone.alone().unknown()
    deliver([*foreign.events, (None, b"stray")])
    site.write(gone.events + cut.events[:4] + headless.events[:2])
    site.write(cut.events[4:])
    site.sql(tables.increments.delete().where(tables.increments.c.run_id == "headless"))
    site.append(headless.events[2:])
    site.cut(f"last_offset < {len(gone.events) + 6}")
    site.spoil()

    assert losses(site.rebuild()) == {"gone": "all", "foreign": "all", "cut": "part", "headless": "start"}
    assert [queries.view(story.run_id) for story in (gone, cut, foreign)] == [gone.view(), cut.view(), foreign.view()]
    assert queries.summary("headless").state == "in_progress"
    assert {copy.run_id for copy in queries.quarantined()} == {"gone", None}
    assert site.store.positions("events") == {0: len(foreign.events) + 1}


def test_a_log_that_was_cut_back_and_grew_again_costs_no_run(site, queries):
    first, second = finished("a"), finished("b")
    site.write(first.events)
    site.cut("true")
    with site.log.file.transaction(writes=True) as db:
        db.execute("UPDATE head SET next_offset = 0")
    site.append(second.events)
    assert losses(site.rebuild()) == {"a": "all"}
    assert (queries.view("a"), queries.view("b")) == (first.view(), second.view())


def test_a_record_that_can_now_be_read_leaves_quarantine_and_the_old_cache_is_fenced(site, queries):
    story = finished(consequential=True)
    site.pipeline = Pipeline(site.store, site.log.source(), OldDecoder(encode(story.events[3])))
    site.write(story.events)
    [finding] = site.rebuild().findings.values()
    assert (finding.before, finding.after) == (("failed", "unknown_event"), ("completed", None))
    assert queries.quarantined() == []

    story.alone().verdict("accepted")  # The position and the revision are what the consumer has cached.
    site.write(story.events[-1:])
    assert (queries.summary("r-1").state, queries.view("r-1")) == ("completed", story.view())


def test_a_revision_does_not_fall_when_an_unreadable_record_proves_to_be_a_repeat(site, queries):
    story = finished()
    site.write(story.events)
    site.pipeline = Pipeline(site.store, site.log.source(), OldDecoder(encode(story.events[3])))
    site.write([story.events[3]])
    revision = len(story.events) + 1
    site.rebuild()
    for read in (queries.summary("r-1"), queries.view("r-1")):
        assert (read.revision, read.quarantined) == (revision, 0)
    assert site.rebuild().findings == {}

    story.alone().verdict("accepted")
    site.write(story.events[-1:])
    assert queries.summary("r-1").revision == revision + 1


@pytest.mark.parametrize("dry_run", [False, True])
def test_what_is_folded_during_a_rebuild_counts_once_and_is_no_change(site, queries, dry_run):
    story = finished()
    rest = iter(story.events)
    site.write([next(rest)])

    def progress(stage, done, total):
        if (stage != "switching" or not done) and (event := next(rest, None)):
            site.write([event])

    report = site.rebuild(progress=progress, dry_run=dry_run)
    assert (report.findings, report.records) == ({}, site.log.end())
    site.write(list(rest) + story.events)
    assert queries.view("r-1") == story.view()


def test_retention_that_overtakes_a_rebuild_costs_neither_events_nor_the_position(site, queries):
    story = finished()
    site.write(story.events[:3])
    site.spoil()

    def progress(stage, done, total):
        if (stage, done) == ("switching", 0):
            site.write(story.events[3:])
            site.cut("true")

    site.rebuild(progress=progress)
    assert queries.view("r-1") == story.view()
    assert site.store.positions(site.log.source()) == {0: len(story.events)}


def test_it_never_expires_a_run(site, queries):
    story = Story()
    story.enter(expire_after_ms=1)
    site.append(story.events)
    site.rebuild()
    assert (queries.summary("r-1").state, site.log.end()) == ("in_progress", 1)
    assert site.store.due(site.log.source(), [0], story.now + 10**6, 10) == ["r-1"]


def test_damaged_rows_are_replaced_unless_the_log_cannot(site, queries):
    story = finished()
    site.write(story.events)
    for damage in ({"facts": b"\1junk"}, {"content": b"\0\x05"}):
        site.sql(tables.increments.update().values(damage))
        site.rebuild()
        assert queries.view("r-1") == story.view()

    site.sql(tables.increments.update().values(facts=b""))
    site.cut("last_offset < 2")
    before = site.dump()
    with pytest.raises(RebuildError, match="'r-1' and base_revision 0 is damaged"):
        site.rebuild()
    assert (site.dump(), site.scratch()) == (before, [])


def test_a_dry_run_and_a_killed_rebuild_change_nothing_and_two_at_once_are_refused(site, queries):
    site.write(finished().events)
    site.spoil()
    before = site.dump()
    report = site.rebuild(dry_run=True)
    assert (report.generation, report.findings["r-1"].after.state, site.dump()) == (None, "completed", before)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Forked(HANG_IN_THE_SWITCH, env=environment(site.settings), **pipes) as other:
        assert other.stdout.readline()
        assert site.dump() == before
        with pytest.raises(RebuildError, match=r"Another rebuild of .* is running"):
            site.rebuild()
        other.kill()
    eventually(site.is_unlocked)
    assert site.dump() == before
    assert len(site.scratch()) == 1

    assert site.rebuild().generation == 1
    assert (queries.summary("r-1").state, site.scratch()) == ("completed", [])


def test_views_grants_and_authority_survive(site):
    site.write(finished().events)
    site.spoil()
    numbers = {"attempt": 1, "deadline": 1, "settles_at": 1, "updated_at": 1}
    site.sql(authority_tables.operations.insert().values(id="o", tool="t", state="claimed", digest="d", **numbers))
    site.sql(sa.text("CREATE VIEW states AS SELECT state FROM runfold_runs"))
    is_sqlite, authority = site.store.database.is_sqlite, site.dump(authority_tables.metadata)
    if not is_sqlite:
        site.sql(sa.text("GRANT SELECT ON runfold_runs TO PUBLIC"))
    site.rebuild()
    assert site.dump(authority_tables.metadata) == authority
    with site.store.database.transaction() as connection:
        assert connection.scalar(sa.text("SELECT * FROM states")) == "completed"
        assert is_sqlite or connection.scalar(sa.text("SELECT has_table_privilege('public', 'runfold_runs', 'SELECT')"))


def test_any_table_with_a_run_id_is_rebuilt(site, monkeypatch):
    columns = sa.Column("run_id", sa.Text, primary_key=True), sa.Column("number", sa.Integer, primary_key=True)
    for run_id in ("old", "whole"):
        site.write(finished(run_id).events)
    site.cut("run_id = 'old'")
    extra = sa.Table("runfold_extra", tables.metadata, *columns)
    scratch = rebuilding._scratch

    @contextlib.contextmanager
    def scratch_with_extra(*arguments):
        with scratch(*arguments) as database:
            with database.transaction(writes=True) as connection:
                extra.create(connection)
                connection.execute(extra.insert().values(run_id="whole", number=2))
            yield database

    monkeypatch.setattr(rebuilding, "_scratch", scratch_with_extra)
    try:
        site.sql(sa.schema.CreateTable(extra))
        site.sql(extra.insert().values([(run_id, 1) for run_id in ("old", "whole")]))
        site.rebuild()
        after = site.dump()
    finally:
        tables.metadata.remove(extra)
    assert after["runfold_extra"] == [{"run_id": "old", "number": 1}, {"run_id": "whole", "number": 2}]
    assert {row["run_id"] for rows in after.values() for row in rows if "run_id" in row} == {"old", "whole"}
