"""A PostgreSQL database that is restored from an older copy, or lost, while Kafka still shows the writes."""

import contextlib

import psycopg
import pytest
import sqlalchemy as sa

import infra
from runfold import Ledger
from runfold.consumers.inline import folding
from runfold.runtime import kafka_tail
from runfold.workflows import ApprovalRequiredError, InDoubtError, ToolError, ToolRefusedError, WorkflowError
from tests.log.kafka.support import admin, eventually, giving_up_on_the_tail, settings_for
from tests.workflows.authority.test_restore import blind_refund, pay, spent_today
from tests.workflows.shop import POLICY, Shop


class Site:
    """An application's settings, and copies of its database that PostgreSQL makes."""

    def __init__(self, settings, server, stack):
        self.settings, self._server, self._stack = settings, server, stack
        self._name = sa.make_url(settings.database_url).database

    def _clone(self, source, target):
        with psycopg.connect(self._server, autocommit=True) as connection:
            connection.execute(f'DROP DATABASE IF EXISTS "{target}" WITH (FORCE)')
            connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [source]
            )
            connection.execute(f'CREATE DATABASE "{target}" TEMPLATE "{source}"')

    def back_up(self):
        self._copy = sa.make_url(self._stack.enter_context(infra.fresh_database(self._server))).database
        self._clone(self._name, self._copy)

    def restore(self):
        self._clone(self._copy, self._name)

    def lose(self):
        self._clone("template0", self._name)


@pytest.fixture
def site(kafka, topic_prefix, postgres_server, postgres_url, tmp_path):
    (policy := tmp_path / "policy.cedar").write_text(POLICY)
    with contextlib.ExitStack() as stack:
        settings = settings_for(kafka, topic_prefix, tmp_path, database_url=postgres_url, policy=policy)
        yield Site(settings, postgres_server, stack)


def reconnect(ledger):
    """The server has ended its connections."""
    ledger._runtime.database.close()


def test_without_a_worker_an_open_ledger_pays_nothing_again_after_a_restore(site):
    shop = Shop()
    refund = blind_refund(shop)
    with Ledger(site.settings) as ledger:
        pay(ledger, refund, "kept", 100)
        site.back_up()
        reconnect(ledger)
        first = pay(ledger, refund, "lost", 200)
        shop.after.append(ConnectionError())
        with pytest.raises(InDoubtError):
            pay(ledger, refund, "doubtful", 400)
        pay(ledger, refund, "last", 800)
        site.restore()
        reconnect(ledger)

        pay(ledger, refund, "new", 1600)
        assert spent_today(ledger) == (5, 3100)
        assert [each.arguments["order"] for each in ledger.operations.list()] == ["doubtful"]
        assert pay(ledger, refund, "lost", 200) == first
        with pytest.raises(InDoubtError):
            pay(ledger, refund, "doubtful", 400)
    assert [order for _, order, _ in shop.refunds] == ["kept", "lost", "doubtful", "last", "new"]


def test_a_worker_gives_a_new_database_its_claims_back(site):
    shop = Shop()
    refund = blind_refund(shop)
    with Ledger(site.settings) as ledger:
        first = pay(ledger, refund, "paid", 300)
        shop.after.append(ConnectionError())
        with pytest.raises(InDoubtError):
            pay(ledger, refund, "doubtful", 700, run_id="doubtful")
    site.lose()
    with folding(site.settings), Ledger(site.settings) as ledger:
        eventually(lambda: spent_today(ledger) == (2, 1000) and len(ledger.operations.list()) == 1)
        ledger.operations.settle(ledger.operations.list()[0].id, "done", actor="ann", reason="The bank shows it.")
        assert pay(ledger, refund, "paid", 300, run_id="again") == first
        assert ledger.wait("again").state == "completed"
        assert ledger.wait("doubtful").in_doubt == 0
    assert shop.sends == 2


def test_a_tail_that_is_too_large_is_left_to_the_worker(site, monkeypatch, caplog):
    shop = Shop()
    with Ledger(site.settings) as ledger:
        pay(ledger, blind_refund(shop), "paid", 300)
    site.lose()
    monkeypatch.setattr(kafka_tail, "MAX_UNREAD_RECORDS", 0)
    with Ledger(site.settings) as ledger:
        for _ in giving_up_on_the_tail(ledger, until=lambda: "Is `runfold worker` running" in caplog.text):
            with pytest.raises(ToolError, match="behind the log"):
                pay(ledger, blind_refund(shop), "paid", 300)
        pay(ledger, shop.refund_tool(), "asks the shop", 100)
    with folding(site.settings), Ledger(site.settings) as ledger:
        pay(ledger, blind_refund(shop), "paid", 300)
    assert [order for _, order, _ in shop.refunds] == ["paid", "asks the shop"]


@pytest.mark.parametrize("orders", [1, 4], ids=["shorter", "longer"])
def test_a_position_in_an_earlier_topic_hides_nothing(site, orders):
    shop = Shop()
    refund, topic = blind_refund(shop), site.settings.topic("events")
    with folding(site.settings), Ledger(site.settings) as ledger:
        pay(ledger, refund, "old-1", 1, run_id="r")
        pay(ledger, refund, "old-2", 1, run_id="r")
        ledger.wait("r")
    site.back_up()
    admin(site.settings, lambda client: client.delete_topics([topic]))
    eventually(lambda: topic not in admin(site.settings, lambda client: client.list_topics()))
    with Ledger(site.settings) as ledger:
        for order in range(orders):
            pay(ledger, refund, str(order), 1, run_id="r")
    site.restore()
    with Ledger(site.settings) as ledger:
        pay(ledger, refund, "0", 1)
    assert shop.sends == 2 + orders


def test_without_a_worker_a_cancel_and_a_denial_outlast_a_restore(site):
    refund = (shop := Shop()).refund_tool()
    with Ledger(site.settings) as ledger:
        with pytest.raises(ApprovalRequiredError) as waiting:
            pay(ledger, refund, "large", 9000)
        site.back_up()
        reconnect(ledger)
        ledger.cancel("cancelled", actor="bob")
        ledger.approvals.deny(waiting.value.result.approval_id, actor="bob")
    site.restore()

    with Ledger(site.settings) as ledger:
        with pytest.raises(WorkflowError, match="bob denied"):
            ledger.approvals.grant(waiting.value.result.approval_id, actor="ann")
        with pytest.raises(ToolRefusedError, match="cancelled"):
            pay(ledger, refund, "small", 100, run_id="cancelled")
    assert shop.sends == 0
