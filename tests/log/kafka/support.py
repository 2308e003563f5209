"""Other people's clients, worker processes and waits, for tests against a real broker."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import time

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from prometheus_client.parser import text_string_to_metric_families

from runfold.log.kafka.topics import ensure_topics
from runfold.schemas import Event, RunSnapshot
from runfold.schemas.codec import encode
from runfold.schemas.decoding import Decoder
from runfold.settings import Settings
from tests import events
from tests.forked import Forked

TIMEOUT_S = 60
WORKER = "from runfold.consumers.worker.app import *; run_worker(Settings.load())"


def settings_for(kafka, prefix, folder, **more):
    defaults = {"partitions": 2, "session_timeout": 6, "dir": folder / "ledger"}
    return Settings.load(kafka=kafka, topic_prefix=prefix, **defaults | more)


def changed(settings, **changes):
    return Settings.load(**settings.model_dump(exclude_unset=True) | changes)


def environment(settings):
    chosen = settings.model_dump(exclude_unset=True, exclude_none=True)
    ambient = {name: value for name, value in os.environ.items() if not name.startswith("RUNFOLD_")}
    return ambient | {f"RUNFOLD_{name.upper()}": str(value) for name, value in chosen.items()}


def eventually(probe):
    """The first true result. A costly probe earns a longer pause, which leaves the CPU to what is waited for."""
    deadline, used = time.monotonic() + TIMEOUT_S, time.thread_time()
    while not (result := probe()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(min(max(10 * (time.thread_time() - used), 0.05), 0.25))
        used = time.thread_time()
    return result


def giving_up_on_the_tail(ledger, until):
    """Yields with ever more patience for the unfolded end of the topic, since connecting comes out of that time."""
    backend = ledger._runtime.backend
    for seconds in (0.5, 1, 2, 4, 8, 16):
        backend._settings = changed(ledger.settings, log_timeout=seconds)
        if backend._tail:
            backend._tail._settings = backend._settings
        yield
        if until():
            return
    raise AssertionError("It never happened.")


def python(settings, code, *arguments, start=Forked):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return start(code, *arguments, env=environment(settings), text=True, **pipes)


def finish(process, status=0):
    """What it wrote to stdout and stderr, less the warning that it went on while a new database was being migrated."""
    try:
        out, err = process.communicate(timeout=TIMEOUT_S)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, re.sub(r"For now, runs inherit only .* did not answer within .*\n", "", err)


class Worker:
    """A real worker process, in an empty working directory."""

    def __init__(self, settings, folder, prelude="", start=Forked):
        self.cwd, self._log = folder / "cwd", folder / "worker.log"
        self.cwd.mkdir(parents=True)
        with self._log.open("w") as log:
            self.process = start(
                f"{prelude}\n{WORKER}", env=environment(settings), cwd=self.cwd, stdout=log, stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    def await_log(self, text, times=1):
        eventually(lambda: self.log.count(text) >= times or self.process.poll() is not None)
        assert self.log.count(text) >= times, self.log

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(TIMEOUT_S)

    def close(self):
        self.stop(signal.SIGKILL)
        print(self.log)


def _get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def health(port):
    """The status and the problems, or None before the process listens."""
    with contextlib.suppress(ConnectionError):
        status, body = _get(port, "/healthz")
        return status, json.loads(body)["problems"]


def metrics(port):
    """By a sample's name, followed by its label's value if it has one."""
    with contextlib.suppress(ConnectionError):
        families = text_string_to_metric_families(_get(port, "/metrics")[1])
        return {" ".join([each.name, *each.labels.values()]): each.value for f in families for each in f.samples}
    return {}


def admin(settings, act):
    async def run():
        async with contextlib.AsyncExitStack() as stack:
            client = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
            stack.push_async_callback(client.close)
            await client.start()
            return await act(client)

    return asyncio.run(run())


def produce(settings, items, role="events", partition=None):
    """Each item is an event, or a record's key and value."""

    async def run():
        async with AIOKafkaProducer(bootstrap_servers=settings.kafka, enable_idempotence=True) as producer:
            pairs = ((item.run_id.encode(), encode(item)) if isinstance(item, Event) else item for item in items)
            topic = settings.topic(role)
            await asyncio.gather(*[await producer.send(topic, value, key, partition) for key, value in pairs])

    asyncio.run(ensure_topics(settings, [role]))
    asyncio.run(run())


def consume(settings, role, key=None):
    """All that a topic has committed."""
    topic = settings.topic(role)
    [described] = admin(settings, lambda client: client.describe_topics([topic]))
    places = [TopicPartition(topic, each["partition"]) for each in described["partitions"]]

    async def run():
        options = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
        async with AIOKafkaConsumer(bootstrap_servers=settings.kafka, **options) as consumer:
            consumer.assign(places)
            records = []
            for place, end in (await consumer.end_offsets(places)).items():
                while await consumer.position(place) < end:
                    records += (await consumer.getmany(place, timeout_ms=20)).get(place, [])
            return records

    return [record for record in asyncio.run(run()) if key is None or record.key == key.encode()]


def snapshots(settings, run_id):
    return [Decoder().record(record.value, RunSnapshot) for record in consume(settings, "runs", run_id)]


def group_offsets(settings):
    offsets = admin(settings, lambda client: client.list_consumer_group_offsets(settings.worker_group))
    return {place.partition: committed.offset for place, committed in offsets.items()}


def finished(run_id="r-1", text="Hi"):
    """A story's clock is years slow, so with the usual timeout a sweeper could expire it half way."""
    return events.finished(run_id, text, expire_after_ms=100 * 365 * 86_400_000)


def accept(ledger, run_id, **options):
    """A run of three events that completes."""
    with ledger.run("refunds", run_id=run_id, **options) as run:
        run.verdict("accepted")


def reaches(ledger, run_id, state):
    return eventually(lambda: (view := ledger.view(run_id)) and view.state == state and view)
