"""One broker with TLS, four kinds of login and an authorizer. Its users have only the ACLs that runfold gives."""

import asyncio
import contextlib
import json
import logging
import socket
import sys
import types

import pytest
from typer.testing import CliRunner

from infra.certificates import Authority
from infra.secured_kafka import SecuredKafka, unsigned_token
from runfold import Ledger
from runfold.cli.app import app
from runfold.consumers.inline import folding
from runfold.log.kafka.errors import AccessError, BrokerError
from runfold.log.kafka.reader import scan
from runfold.log.kafka.topics import ensure_topics
from runfold.projections.store import authority_tables as tables
from runfold.schemas import RunSnapshot
from runfold.schemas.decoding import Decoder
from runfold.settings import Settings
from runfold.testing import Reply
from runfold.webhooks import joining, receiver
from runfold.workflows import ToolError
from tests import events
from tests.conftest import skipped_without_server
from tests.handlers.desk import Desk
from tests.log.kafka.support import (
    Worker,
    accept,
    admin,
    changed,
    consume,
    environment,
    eventually,
    giving_up_on_the_tail,
    produce,
    reaches,
)
from tests.producers.webhooks.sending import SECRET, deliver
from tests.server import mcp_shop
from tests.server.serving import client_of, serving, through
from tests.workflows.authority.test_restore import blind_refund, pay
from tests.workflows.shop import POLICY, Shop

pytestmark = pytest.mark.xdist_group("secured")

USERS = ("admin", "app", "resumer", "worker", "server", "reader", "operator", "nobody")
PASSWORDS = {name: f"hush-{name}-4711" for name in USERS}


def runfold(settings, *arguments):
    ours = {name: value for name, value in environment(settings).items() if name.startswith("RUNFOLD_")}
    return CliRunner().invoke(app, arguments, env=ours, catch_exceptions=False)


def faults(settings, *arguments):
    result = runfold(settings, "doctor", "--json", *arguments)
    found = [each["detail"] for each in json.loads(result.stdout)["findings"] if each["status"] == "fault"]
    assert result.exit_code == bool(found)
    return found


class Cluster:
    def __init__(self, broker, folder):
        self.broker, self.folder = broker, folder
        self.open = Settings.load(kafka=broker.bootstrap, partitions=2, session_timeout=6, dir=folder / "ledger")
        self.open = changed(self.open, database_url=f"sqlite:///{folder / 'runs.db'}")

    def at(self, listener, **more):
        tls = {"kafka": self.broker.listeners[listener], "kafka_ca_file": self.broker.authority.path}
        return changed(self.open, **tls | more)

    def user(self, name, password=None, **more):
        path = self.folder / f"{name}-{password is None}"
        path.write_bytes(f"\ufeff{password or PASSWORDS[name]}\r\n".encode())
        return self.at("SCRAM", kafka_sasl="SCRAM-SHA-512", kafka_username=name, kafka_password_file=path, **more)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with skipped_without_server():
        broker = SecuredKafka(PASSWORDS)
    with broker:
        cluster = Cluster(broker, tmp_path_factory.mktemp("secured"))
        roles = "--application User:app --application User:CN=app --worker User:worker --operator User:operator"
        roles += " --subscriber User:reader --subscriber-group billing"
        roles += " --server User:server --resuming-application User:resumer"
        applied = runfold(cluster.user("admin"), "topics", "--apply", "--json", *roles.split())
        printed = runfold(cluster.open, "topics", "--json", *roles.split())
        assert json.loads(applied.stdout)["acls"] == json.loads(printed.stdout)["acls"]
        eventually(lambda: not faults(cluster.user("operator"), "--role", "operator"))
        yield cluster


def act_as_resuming_application(settings):
    """It runs a handler once an approval is granted."""
    with Ledger(settings) as ledger:
        desk = Desk(ledger)
        desk.granted()
        desk.handle()
        assert (desk.resume(lambda: desk.shop.sends).state, desk.shop.sends) == ("completed", 1)


def act_as_server(settings, provider, monkeypatch):
    """It records a call, fronts an MCP tool, takes webhooks, and serves each kind of act and a stream."""
    shop = mcp_shop.Shop()
    (policy := settings.policy.with_name("mcp.cedar")).write_text(mcp_shop.POLICY)
    (contracts := settings.policy.with_name("mcp.toml")).write_text(mcp_shop.CONTRACTS)
    with contextlib.ExitStack() as stack:
        monkeypatch.setenv("SHOP_URL", stack.enter_context(shop.running()))
        monkeypatch.setenv("SHOP_TOKEN", mcp_shop.SECRET)
        ledger = stack.enter_context(Ledger(changed(settings, mcp=contracts, policy=policy)))
        url = stack.enter_context(serving(ledger, provider.url))
        api = stack.enter_context(client_of(url))

        def post(path, **body):
            reply = api.post(f"/api/{path}", json={"reason": "Fine."} | body)
            assert reply.is_success, reply.text

        provider.script(Reply("Hi", id="resp_1"))
        through(url, run="served").call()
        agent = mcp_shop.Agent(url, run="fronted")
        asked = agent.call("refund", mcp_shop.LARGE)
        assert asked["status"] == "waiting_for_approval", asked
        post("approvals/grant", id=asked["approval_id"])
        agent.call("refund", mcp_shop.LARGE)
        assert len(shop.refunds) == 1

        ledger.wait("served", 60)
        deliver(receiver(ledger._runtime))
        deliver(receiver(ledger._runtime), "wh_stray", "response.novel", "resp_of_nobody")
        stack.enter_context(joining(ledger._runtime))
        eventually(lambda: ledger.view("served").webhooks)
        eventually(lambda: len(ledger.quarantine.records().items) == 2)

        post("quarantine/release", type="response.novel")
        post("quarantine/allow", type="response.novel")
        post("quarantine/disallow", type="response.novel")
        post("runs/served/verdict", verdict="accepted")
        assert ledger.wait("served", 60).state == "completed"
        assert api.get("/api/runs/served/conversation").is_success
        assert api.get("/api/status").is_success


def act_as_subscriber(settings):
    with Ledger(settings) as ledger:
        for topic in ("events", "runs"):
            with ledger.subscribe(topic, group="billing", from_start=True, follow=False) as items:
                assert "paid" in {each.run_id for each in items}


def act_as_operator(settings):
    signed = ("--actor", "ann", "--reason", "Asked.")
    with Ledger(settings) as ledger:
        ledger.quarantine.allow("response.progress", actor="ann", reason="Harmless.")
        ledger.verdict("paid", "rejected", actor="ann")
        assert ledger.wait("paid", 60).state != "completed"
        report = ledger.forget("served", actor="ann", reason="Asked.", dry_run=True)
        assert not [each for each in report.problems if "counted" in each]
    for command in (("runs",), ("replay", "paid"), ("forget", "paid", "--yes", *signed), ("rebuild",)):
        result = runfold(settings, *command)
        assert (result.exit_code, "denied" in result.output) == (0, False), result.output


def test_each_role_does_its_job_with_only_the_printed_acls(
    cluster, postgres_url, provider, tmp_path, monkeypatch, caplog
):
    (policy := tmp_path / "policy.cedar").write_text(POLICY)
    monkeypatch.setenv("RUNFOLD_OPENAI_WEBHOOK_SECRET", SECRET)

    def role(name):
        return cluster.user(name, dir=tmp_path / name, policy=policy, database_url=postgres_url)

    with contextlib.closing(Worker(role("worker"), tmp_path)) as worker:
        worker.await_log("Folding partitions")
        with Ledger(role("app")) as ledger:
            accept(ledger, "paid", consequential=True)
            assert ledger.wait("paid", timeout=60).state == "completed"

            produce(cluster.open, [events.finished("silent").events[0], (b"junk", b"\xc3\x01" + bytes(9))])
            assert reaches(ledger, "silent", "incomplete").reason == "expired"

        async def states():
            found = [each async for records in scan(cluster.user("reader"), "runs") for each in records]
            return {each.key: Decoder().record(each.value, RunSnapshot).state for each in found}

        eventually(lambda: asyncio.run(states()).get(b"paid") == "completed")
        eventually(lambda: consume(cluster.open, "quarantine", "junk"))

        act_as_resuming_application(role("resumer"))
        act_as_server(role("server"), provider, monkeypatch)
        act_as_subscriber(role("reader"))
        offsets = admin(cluster.open, lambda client: client.list_consumer_group_offsets("billing"))
        assert {place.topic for place in offsets} == {"runfold.events", "runfold.runs"}
        act_as_operator(role("operator"))
        assert worker.stop() == 0
    assert "denied" not in worker.log + caplog.text
    assert "hush-" not in worker.log


def test_an_application_that_cannot_read_events_waits_for_the_worker_to_write(cluster, postgres_url, tmp_path, caplog):
    (policy := tmp_path / "policy.cedar").write_text(POLICY)
    shop, application = Shop(), cluster.user("app", dir=tmp_path / "app", policy=policy, database_url=postgres_url)
    with Ledger(changed(cluster.open, dir=tmp_path / "other", policy=policy, database_url=postgres_url)) as other:
        first = pay(other, blind_refund(shop), "7", 900)
        with other._runtime.database.transaction(writes=True) as connection:
            tables.metadata.drop_all(connection)
            tables.metadata.create_all(connection)
    with Ledger(application) as ledger:
        for _ in giving_up_on_the_tail(ledger, until=lambda: "may not read the topic" in caplog.text):
            with pytest.raises(ToolError, match="behind the log"):
                pay(ledger, blind_refund(shop), "7", 900)
    with folding(changed(cluster.open, database_url=postgres_url)), Ledger(application) as ledger:
        pay(ledger, blind_refund(shop), "8", 100)
        assert (pay(ledger, blind_refund(shop), "7", 900), shop.sends) == (first, 2)


@pytest.mark.parametrize("login", ["plain", "mtls", "callable", "named", "async"])
def test_each_kind_of_login_delivers_and_no_debug_log_shows_it(cluster, tmp_path, monkeypatch, caplog, login):
    token = unsigned_token("app")

    async def later():
        return token

    monkeypatch.setitem(sys.modules, "company", types.SimpleNamespace(token=lambda: (token, 900_000)))
    if login == "plain":
        settings = cluster.at("PLAIN", kafka_sasl="plain", kafka_username="app", kafka_password=PASSWORDS["app"])
    elif login == "mtls":
        certificate, key = cluster.broker.authority.issue("app", "hush-key")
        settings = cluster.at("MTLS", kafka_cert_file=certificate, kafka_key_file=key, kafka_key_password="hush-key")
    else:
        callback = {"callable": lambda: token, "named": "company:token", "async": later}[login]
        settings = cluster.at("OAUTH", kafka_sasl="OAUTHBEARER", kafka_token_callback=callback)

    with caplog.at_level(logging.DEBUG, "aiokafka"), Ledger(settings, dir=tmp_path) as ledger:
        accept(ledger, login)
        assert not ledger.flush(60)

    assert "ProduceRequest" in caplog.text
    assert "SaslAuthenticate" not in caplog.text
    assert "hush-" not in caplog.text + repr(settings)
    assert len(consume(cluster.open, "events", login)) == 3


def test_a_wrong_password_is_one_line_from_worker_doctor_and_flush(cluster, tmp_path, caplog):
    settings, said = cluster.user("app", "hush-wrong", dir=tmp_path / "app"), "rejects the user name or password"

    with contextlib.closing(Worker(settings, tmp_path)) as worker:
        assert worker.process.wait(60) == 1
    [fault] = faults(settings)
    command = runfold(settings, "topics", "--apply")
    with Ledger(settings, log_timeout=0.1) as ledger:
        accept(ledger, "r-1")
        eventually(lambda: said in caplog.text)
        cause = ledger.flush(0.1).cause

    assert command.stderr.splitlines() == [f"runfold: {fault}"]
    assert cause == fault
    assert said in fault
    assert fault in worker.log.splitlines()[-1]
    assert "hush-" not in worker.log + fault + caplog.text


def _fails():
    raise RuntimeError("hush-in-the-message")


def _stranger(cluster):
    certificate, key = Authority(cluster.folder, "other").issue("app")
    return cluster.at("MTLS", kafka_cert_file=certificate, kafka_key_file=key)


def _oauth(callback):
    return lambda c: c.at("OAUTH", kafka_sasl="OAUTHBEARER", kafka_token_callback=callback)


MISTAKES = {
    "plain password": (
        lambda c: c.at("PLAIN", kafka_sasl="PLAIN", kafka_username="app", kafka_password="hush-wrong"),
        "rejects the user name or password",
    ),
    "one broker down": (
        lambda c: c.user("app", "hush-wrong", kafka=f"{c.broker.listeners['SCRAM']},{c.closed}"),
        "rejects the user name or password",
    ),
    "untrusted": (lambda c: c.user("app", kafka_ca_file=None), "not trusted.*RUNFOLD_KAFKA_CA_FILE"),
    "host name": (
        lambda c: c.user("app", kafka=c.broker.listeners["SCRAM"].replace("127.0.0.1", "localhost")),
        "certificate is for another host.*localhost",
    ),
    "mechanism": (lambda c: changed(c.user("app"), kafka_sasl="PLAIN"), "does not offer PLAIN"),
    "no client certificate": (lambda c: c.at("MTLS"), "RUNFOLD_KAFKA_CERT_FILE"),
    "foreign client certificate": (_stranger, "RUNFOLD_KAFKA_CERT_FILE"),
    "no sasl": (lambda c: c.at("SCRAM"), "RUNFOLD_KAFKA_SASL"),
    "no tls": (lambda c: c.at("SCRAM", kafka_ca_file=None), "RUNFOLD_KAFKA_TLS"),
    "needless sasl": (
        lambda c: c.user("app", kafka=c.broker.bootstrap, kafka_ca_file=None, kafka_tls=False),
        "does not use SASL",
    ),
    "expired token": (_oauth(lambda: unsigned_token("app", -600)), "rejects the token"),
    "garbage token": (_oauth(lambda: "hush-garbage"), "rejects the token"),
    "failing callback": (_oauth(_fails), "TOKEN_CALLBACK raised RuntimeError"),
    "empty callback": (_oauth(lambda: None), "TOKEN_CALLBACK must return a token"),
    "missing callback": (_oauth("no_such_module:token"), "TOKEN_CALLBACK cannot be imported"),
    "no acls": (lambda c: c.user("nobody"), "no topic runfold.events that this user may see.*`runfold topics`"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_with_its_remedy(cluster, mistake):
    make, said = MISTAKES[mistake]

    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        cluster.closed = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(BrokerError, match=said) as caught:
            asyncio.run(ensure_topics(make(cluster), ["events"]))

    assert "hush-" not in str(caught.value)
    assert "\n" not in str(caught.value)


def test_an_application_cannot_read_events_or_grant_itself_more(cluster):
    async def read():
        return [records async for records in scan(cluster.user("app"), "events")]

    produce(cluster.open, events.finished("private").events)

    with pytest.raises(AccessError, match=r"topic \(runfold.events\) is denied"):
        asyncio.run(read())
    assert "Alter on the cluster" in runfold(cluster.user("operator"), "topics", "--apply", "--worker", "User:x").stderr


def test_the_doctor_knows_who_has_which_role(cluster):
    assert faults(cluster.user("app"), "--role", "application") == []
    assert faults(cluster.user("worker"), "--role", "worker") == []
    assert faults(cluster.user("server"), "--role", "server") == []
    assert faults(cluster.user("reader"), "--role", "subscriber", "--group", "billing") == []
    assert faults(cluster.user("reader"), "--role", "subscriber", "--group", "runfold.workers") == [
        "This user lacks Read on the group runfold.workers."
    ]
    assert faults(cluster.user("operator"), "--role", "worker") == [
        "This user lacks Write on the topic runfold.quarantine.",
        "This user lacks Write on the topic runfold.runs.",
        "This user lacks Read on the group runfold.workers.",
        "This user lacks Write on the transactional-id runfold.workers.runfold.events.*.",
    ]
    assert faults(cluster.user("nobody")) == ["This user may not see it."] * 3
