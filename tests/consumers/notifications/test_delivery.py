"""Retries, leases, grouping and limits."""

import contextlib
import logging
import socket
import ssl
import threading

import pytest

from infra.certificates import Authority
from runfold import Ledger, Settings
from runfold.consumers.notifications import notifier
from runfold.consumers.notifications.formats import ChatFormat, Item, Message, SignedFormat
from runfold.consumers.notifications.notifier import Notifier
from runfold.consumers.notifications.queue import Queue, clear_failures
from runfold.consumers.notifications.receiver import Failure, Receiver
from runfold.consumers.notifications.status import delivery_status
from runfold.projections.store import notification_tables as tables
from runfold.projections.store.database import Database
from runfold.projections.store.notifications import KEPT, Notification, queue, unknown_type
from tests.consumers.notifications.support import PATH, Inbox, fail, now
from tests.log.kafka.support import eventually

MESSAGE = Message("msg_1", "run.failed", [Item("msg_1", 0, {"run_id": "r-1"})])


@pytest.fixture
def database(store):
    store.database.notifies_since = 0
    return store.database


def put(database, type, *run_ids):
    with database.transaction(writes=True) as connection:
        queue(database, connection, *(Notification(type, (each,), each, {"tenant": "acme"}) for each in run_ids))


def change(database, table, **values):
    with database.transaction(writes=True) as connection:
        connection.execute(table.update().values(values))


def status(database):
    with database.transaction() as connection:
        return delivery_status(connection)


def sender(database, receiver="a", format=SignedFormat):
    return Queue(database, receiver, format.grouping)


def drain(queue, **options):
    messages = []
    while message := queue.take(**options).message:
        queue.finish(message, None)
        messages.append(message)
    return messages


def test_a_message_is_retried_with_its_id_and_body_across_processes(inbox):
    inbox.status = 503
    with Ledger(**inbox.settings) as ledger:
        fail(ledger, "r-1")
    assert inbox.posts
    inbox.status = 200
    with Ledger(**inbox.settings):
        inbox.await_run("r-1")
    assert len({(post.id, post.body) for post in inbox.posts}) == 1
    assert [post.status for post in inbox.posts].count(200) == 1


def test_several_senders_send_each_notification_once(inbox, database, database_url):
    put(database, "run.failed", *map(str, range(15)))
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            own = stack.enter_context(contextlib.closing(Database(database_url)))
            stack.enter_context(contextlib.closing(Notifier(Settings.load(**inbox.settings), own))).start()
    assert sorted(int(item["run_id"]) for item in inbox.items()) == list(range(15))


def test_a_dead_senders_message_goes_to_another_when_its_lease_ends(database):
    put(database, "run.failed", "r-1")
    dead, other = sender(database), sender(database)
    message = dead.take().message
    assert other.take() == (None, True)
    change(database, tables.notifier, held_until=1)
    assert other.take().message == message
    other.finish(message, None)
    dead.finish(message, Failure("Late.", 410))
    assert (status(database).unsent, status(database).is_stopped) == (0, False)


@pytest.mark.parametrize(("format", "messages"), [(SignedFormat, 25), (ChatFormat, 1)])
def test_a_storm_is_grouped_whole_and_an_approval_goes_first_and_alone(database, format, messages):
    run_ids = [f"r-{number}" for number in range(2500)]
    put(database, "run.failed", *run_ids)
    put(database, "approval.opened", "lone")

    first, *rest = drain(sender(database, format=format))

    assert (first.type, [item.data["run_id"] for item in first.items]) == ("approval.opened", ["lone"])
    assert len(rest) == len({message.id for message in rest}) == messages
    assert sorted(item.data["run_id"] for message in rest for item in message.items) == sorted(run_ids)


def test_a_steady_stream_is_grouped_after_its_first_few(database):
    queue, sent = sender(database, format=ChatFormat), []
    for number in range(14):
        put(database, "run.failed", f"r-{number}")
        sent += drain(queue)
    put(database, "approval.opened", "lone")
    assert [len(each.items) for each in sent] == [1] * 10
    assert [each.type for each in drain(queue)] == ["approval.opened"]
    assert [len(each.items) for each in drain(queue, is_last=True)] == [4]


def test_a_group_keeps_its_members_when_it_is_retried(database):
    put(database, "run.failed", *map(str, range(30)))
    queue = sender(database)
    queue.finish(group := queue.take().message, Failure("Down.", 500))
    put(database, "run.failed", "later")
    assert group in drain(queue, is_last=True)


def test_failures_back_off_up_to_a_minute(database):
    put(database, "run.failed", "r-1")
    queue, pauses = sender(database), []
    for _ in range(8):
        queue.finish(queue.take(is_last=True).message, Failure("Down."))
        with database.transaction() as connection:
            state = connection.execute(tables.notifier.select()).one()
        pauses.append((state.retry_at - state.not_before) / 1e6)
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]
    put(database, "approval.opened", "r-2")
    assert queue.take().message is None


def test_a_refused_message_holds_up_no_other(database):
    put(database, "approval.opened", "refused")
    queue = sender(database)
    queue.finish(queue.take().message, Failure("Bad.", 400))
    put(database, "run.failed", "r-1")
    assert queue.take().message.type == "run.failed"
    assert status(database).error == "Bad."


@pytest.mark.parametrize("answer", [410, (429, {"retry-after": "3600"}), (503, {"retry-after": "1 Jan 2100 0:00 GMT"})])
@pytest.mark.parametrize("remedy", ["retry", "another address"])
def test_a_receiver_that_asks_for_a_pause_gets_it_from_every_process(inbox, database, answer, remedy):
    inbox.answers.append(answer)
    put(database, "run.failed", "r-1")
    queue = sender(database)
    queue.finish(message := queue.take().message, Receiver(Settings.load(**inbox.settings)).post(message))

    assert sender(database).take(is_last=True).message is None
    assert status(database).is_stopped == (answer == 410)
    if remedy == "retry":
        with database.transaction(writes=True) as connection:
            clear_failures(connection)
    assert drain(sender(database, "a" if remedy == "retry" else "b"), is_last=True) == [message]
    assert status(database).error is None


def test_old_notifications_go_but_a_type_stays_known(database):
    def meet():
        with database.transaction(writes=True) as connection:
            queue(database, connection, unknown_type("api", "event", "novel", "r-1", None))

    meet()
    put(database, "run.failed", "sent")
    assert len(drain(sender(database))) == 2
    put(database, "run.failed", "unsent")
    change(database, tables.notifications, occurred_at=now() - KEPT - 1)

    assert sender(database).keep_on() == 1
    meet()
    with database.transaction() as connection:
        assert [(row.run_id, row.data) for row in connection.execute(tables.notifications.select())] == [(None, "{}")]


def test_queueing_stops_when_no_sender_has_run_for_a_week(database):
    put(database, "run.failed", "r-1")
    database.notifies_since = None
    change(database, tables.notifier, seen_at=now() - KEPT - 1)
    put(database, "run.failed", "r-2")
    assert (status(database).is_on, status(database).unsent) == (False, 1)


def test_a_redirect_is_not_followed(inbox):
    inbox.answers.append((307, {"location": f"{inbox.url}/elsewhere"}))
    failure = Receiver(Settings.load(**inbox.settings)).post(MESSAGE)
    assert failure.error == "The receiver answered 307 Temporary Redirect. Redirects are not followed."
    assert [post.path for post in inbox.posts] == [PATH]


def test_an_answer_that_drips_is_cut_off_and_a_body_is_never_read(inbox):
    def endless(stream):
        stream.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not inbox.over.wait(0.01):
            stream.write(b"a" * 1000)

    inbox.answers += [inbox.drip]
    receiver = Receiver(Settings.load(**inbox.settings))
    assert receiver.post(MESSAGE, timeout=0.3) == Failure("The receiver did not answer in time.")
    eventually(lambda: inbox.posts)
    inbox.answers += [endless]
    assert receiver.post(MESSAGE) is None


def test_a_receiver_that_hangs_holds_up_neither_the_fold_nor_closing(inbox, monkeypatch):
    monkeypatch.setattr(notifier, "CLOSE_S", 0.2)
    monkeypatch.setattr(notifier, "TIMEOUT_S", 3600)
    inbox.status = inbox.drip
    with Ledger(**inbox.settings) as ledger:
        fail(ledger, "r-1")
        eventually(lambda: inbox.posts)
        fail(ledger, "r-2")
        assert ledger.wait("r-2").state == "failed"
    eventually(lambda: "runfold-notifier" not in {thread.name for thread in threading.enumerate()})
    inbox.status = 200
    Ledger(**inbox.settings).close()
    with Ledger(**inbox.settings):
        eventually(lambda: inbox.heard() == [("run.failed", "r-1"), ("run.failed", "r-2")])


@pytest.mark.parametrize("trouble", ["refuses", "echoes", "speaks no TLS", "answers 404"])
def test_the_address_is_in_no_log_error_or_file(inbox, caplog, trouble):
    caplog.set_level(logging.INFO)
    inbox.status = 404 if trouble == "answers 404" else lambda stream: stream.write(f"{PATH}\r\n\r\n".encode())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        urls = {
            "refuses": f"http://127.0.0.1:{silent.getsockname()[1]}{PATH}",
            "speaks no TLS": inbox.url.replace("http", "https"),
        }
        with Ledger(notify_url=urls.get(trouble, inbox.url)) as ledger:
            fail(ledger, "r-1")

    assert "Notifications stay queued." in caplog.text
    assert "hunter2" not in f"{caplog.text} {ledger.settings!r} {ledger.settings} {ledger.settings.model_dump_json()}"
    assert not any(b"hunter2" in file.read_bytes() for file in ledger.settings.dir.glob("*.db*"))


def test_a_proxy_is_used_as_the_environment_says(inbox, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", inbox.url.removesuffix(PATH))
    assert Receiver(Settings.load(**inbox.settings)).post(MESSAGE) is None
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert Receiver(Settings.load(**inbox.settings)).post(MESSAGE) is None
    assert [post.path for post in inbox.posts] == [inbox.url, PATH]


def test_over_tls_the_certificate_is_checked_and_the_time_is_kept(tmp_path, monkeypatch):
    authority, tls = Authority(tmp_path, "authority"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.issue("receiver"))
    with contextlib.closing(Inbox(tls)) as inbox:
        settings = Settings.load(**inbox.settings)
        assert "CERTIFICATE_VERIFY_FAILED" in Receiver(settings).post(MESSAGE).error
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
        assert Receiver(settings).post(MESSAGE) is None
        inbox.status = inbox.drip
        assert Receiver(settings).post(MESSAGE, timeout=0.3) == Failure("The receiver did not answer in time.")
