"""Several processes share two server connections through a real PgBouncer in transaction mode."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

import infra
from runfold import Ledger
from runfold.cli.checks.storage import check_database
from runfold.consumers.rebuild.runner import rebuild
from runfold.projections.store.database import Database, DatabaseError
from runfold.settings import Settings
from runfold.workflows import ToolError
from tests.conftest import skipped_without_server
from tests.handlers.desk import Desk
from tests.log.kafka.support import Worker, accept, changed, consume, eventually, settings_for
from tests.workflows.authority.test_restore import blind_refund, pay
from tests.workflows.conftest import policy_file  # noqa: F401
from tests.workflows.shop import Shop

LEFT_IN_SESSION = """
SELECT name FROM pg_prepared_statements
UNION ALL SELECT name FROM pg_cursors WHERE is_holdable
UNION ALL SELECT name FROM pg_settings WHERE source = 'session'
UNION ALL SELECT pg_listening_channels()
UNION ALL SELECT relname::text FROM pg_class WHERE relpersistence = 't'
UNION ALL SELECT 'advisory lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


@pytest.fixture
def pooled_url(postgres_url):
    with skipped_without_server():
        pooler = infra.LocalPgBouncer(postgres_url, pool_size=2)
    with pooler:
        yield pooler.url


def left_in_sessions(url):
    """What either server connection keeps between transactions."""
    with contextlib.closing(Database(url)) as database, database.transaction() as one, database.transaction() as other:
        return [name for each in (one, other) for name in each.scalars(sa.text(LEFT_IN_SESSION))]


@pytest.mark.cold_start
def test_everything_works_through_a_small_pool(kafka, topic_prefix, pooled_url, policy_file, tmp_path):  # noqa: F811
    settings = settings_for(kafka, topic_prefix, tmp_path, database_url=pooled_url, policy=policy_file)
    shop = Shop()
    refund = blind_refund(shop)

    def pay_all(ledger):
        for order in range(6):
            with contextlib.suppress(ToolError):  # A rival has the claim.
                pay(ledger, refund, str(order), 100)

    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(contextlib.closing(Worker(settings, tmp_path)))
        ledgers = [stack.enter_context(Ledger(changed(settings, dir=tmp_path / name))) for name in "abc"]
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda each: each.view("none"), ledgers)) == [None] * 3  # They race to migrate.
            worker.await_log("Folding partitions")
            list(pool.map(pay_all, ledgers))
        assert sorted(order for _, order, _ in shop.refunds) == list("012345")

        first, desk = ledgers[0], Desk(ledgers[1])
        desk.granted()
        desk.handle()
        assert (desk.resume(lambda: desk.shop.sends).state, desk.shop.sends) == ("completed", 1)

        for run_id in ("kept", "forgotten"):
            accept(first, run_id)
            first.wait(run_id, 60)
        assert first.forget("forgotten", actor="ann", reason="Asked.").run_ids == ["forgotten"]
        rebuild(settings)
        pay_all(first)
        accept(first, "later")

        assert [first.wait(each, 60).state for each in ("later", "kept")] == ["completed"] * 2
        assert (first.view("forgotten"), shop.sends) == (None, 6)
        eventually(lambda: consume(settings, "runs", "later"))
        assert [each.status for each in check_database(settings, writes=True)] == ["ok"]
        assert worker.stop() == 0
    assert "cannot be used" not in worker.log
    assert left_in_sessions(pooled_url) == []


def test_statements_are_prepared_only_without_a_pooler_and_a_lock_holds_behind_one(postgres_url, pooled_url):
    def prepared(database):
        for _ in range(10):
            with database.reading() as connection:
                count = connection.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements"))
        return count

    with contextlib.closing(Database(postgres_url)) as direct, contextlib.closing(Database(pooled_url)) as pooled:
        assert (prepared(direct) > 0, prepared(pooled)) == (True, 0)
        with pooled.rebuild_lock() as first, pooled.rebuild_lock() as second, direct.rebuild_lock() as third:
            assert (first, second, third) == (True, False, False)
        with pooled.rebuild_lock() as later:
            assert later

    [fault] = check_database(Settings.load(database_url=f"{pooled_url}?options=-csearch_path%3Dmine"), writes=True)
    assert "ALTER ROLE" in fault.remedy
    with pytest.raises(DatabaseError, match="Remove prepare_threshold"):
        Database(f"{pooled_url}?prepare_threshold=none")
